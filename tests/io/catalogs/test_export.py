"""Every band, the observed redshift and the cosmology reach GCRCatalogs."""

import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
import yaml
from astropy.cosmology import Planck18
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal

import addgals_gpu as ag
from tests.support.mocks import draw_lightcone_galaxies
from tests.support.photometry import add_lensing_columns

# In a subprocess, since the reader changes astropy's cosmologies.
READER = """
import numpy, yaml
from GCRCatalogs.base_config import load_catalog_from_config_dict
reader = load_catalog_from_config_dict(yaml.safe_load(open("out/gcr.yaml")))
bands = reader.get_catalog_info("bands")
names = [name for quantities in bands.values() for name in quantities.values()]
names += ["galaxy_id", "redshift_true", "truth/Z_OBS", "mag_true_u_lsst", "Mag_true_r_des_z01"]
distance = reader.cosmology.comoving_distance(2).value
numpy.savez("read.npz", distance=distance, **reader.get_quantities(names))
"""


@pytest.fixture(scope="module")
def galaxies():
    return ag.assign_seds(*draw_lightcone_galaxies(600, z_max=0.8), backend="cpu")


def replace_cosmology(catalog, cosmology):
    return replace(catalog, attrs=catalog.attrs | {"cosmology": asdict(cosmology)})


def read_config(directory):
    return yaml.safe_load((directory / "gcr.yaml").read_text("utf-8"))


def test_gcr_catalogs_reads_every_band(galaxies, tmp_path):
    surveys = ["des", "lsst-y1", "euclid", "roman", "vhs"]
    source = replace_cosmology(galaxies, ag.Cosmology.like(Planck18))
    expected = ag.observe(source, surveys, bands="galex-nuv", band_shift=0)
    for _ in range(2):
        ag.export_catalog(expected, tmp_path / "out", nside=4, overwrite=True)
    subprocess.run([sys.executable, "-c", READER], cwd=tmp_path, check=True)
    actual = dict(np.load(tmp_path / "read.npz"))
    assert actual.pop("distance") == pytest.approx(Planck18.comoving_distance(2).value, rel=1e-9)
    actual = {name: values[np.argsort(actual["galaxy_id"])] for name, values in actual.items()}

    listed_columns = set()
    for band, quantities in read_config(tmp_path / "out")["bands"].items():
        for kind, quantity in quantities.items():
            listed_columns.add(column := f"{'mag' if kind == 'standard_name' else kind}_{band}")
            assert_array_equal(actual[quantity], expected[column], quantity)
    assert listed_columns == set(expected) - set(galaxies)
    for quantity, column in {
        "mag_i_lsst": "mag_lsst_y1_i",
        "mag_true_u_lsst": "mag_true_lsst_y1_u",
        "mag_H_wfirst": "mag_roman_f158",
        "mag_Ks_vista": "mag_vhs_ks",
        "mag_Y_des": "mag_des_dr2_y",
        "redshift_true": "redshift",
        "truth/Z_OBS": "redshift_obs",
    }.items():
        assert_array_equal(actual[quantity], expected[column], quantity)
    shifted = ag.absolute_magnitudes(galaxies["sed_coeffs"], "des_dr2_r", band_shift=0.1)[:, 0]
    assert_allclose(actual["Mag_true_r_des_z01"], shifted + 5 * np.log10(Planck18.h), atol=1e-4)


def test_survey_selects_among_shared_filters(galaxies, tmp_path, caplog):
    observed = ag.observe(galaxies, ["lsst-y1", "lsst-y10", "des-dr2", "des-y5"])
    with pytest.raises(ag.InputError, match=r"exactly one survey.*des_dr2, des_y5"):
        ag.export_catalog(observed, tmp_path / "rejected")
    ag.export_catalog(observed, tmp_path / "des", survey="des-y5", nside=1)
    assert "lsst_y1, lsst_y10 share filters" in caplog.text
    assert list(read_config(tmp_path / "des")["catalog_path_template"]) == ["truth"]
    ag.export_catalog(observed, tmp_path / "both", survey=["des-y5", "lsst-y10"], nside=1)
    truth, auxiliary = (fits.getdata(tmp_path / f"both/{n}.4.fits") for n in ("galaxies", "auxmag"))
    assert_array_equal(truth["FLUX"][:, 0], truth["FLUX_DES_Y5_G"])
    assert_array_equal(auxiliary["LMAG"][:, 14], truth["MAG_LSST_Y10_I"])
    assert (auxiliary["LMAG"][:, :11] == 99).all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"w0": -0.7}, "w0 = -0.7"), ({"wa": 0.3}, "wa = 0.3"), ({"Ode0": 0.6}, "Omega_k = 0.1")],
)
def test_only_parquet_stores_other_cosmologies(galaxies, tmp_path, parameters, message):
    cosmology = ag.Cosmology(0.3, 0.7, **parameters)
    source = replace_cosmology(galaxies, cosmology)
    with pytest.raises(ag.InputError, match=f"{message}.*--format parquet"):
        ag.export_catalog(source, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    ag.export_catalog(source, tmp_path / "out", format="parquet", nside=1)
    stored = ag.read_catalog(tmp_path / "out/galaxies.4.parquet").attrs["cosmology"]
    assert ag.Cosmology(**stored) == cosmology


@pytest.mark.parametrize("command", ["stats wp out", "info out", "export out -o other"])
def test_commands_reject_an_exported_directory_by_name(galaxies, tmp_path, run_in_process, command):
    ag.export_catalog(galaxies, tmp_path / "out", nside=1)
    with pytest.raises(SystemExit, match="out was written by addgals export"):
        run_in_process(command)


def test_parquet_export_is_read_as_galaxies(galaxies, tmp_path):
    ag.export_catalog(galaxies, path := tmp_path / "flat.parquet")
    assert "position_x" in ag.read_catalog(path)
    actual = ag.read_galaxies(path)
    assert set(actual) == set(galaxies)
    for name in galaxies:
        assert_array_equal(actual[name], galaxies[name], name, strict=True)
        assert actual.label(name) == galaxies.label(name)


def test_gcr_catalogs_reads_shears_and_ellipticities_in_the_same_signs(galaxies, tmp_path):
    expected = ag.observe(ag.assign_shapes(add_lensing_columns(galaxies)), ["des", "vhs"])
    ag.export_catalog(expected, tmp_path / "out", nside=4)
    columns = {name: name for name in ("ra", "dec", "ra_true", "dec_true", "size", "size_true")}
    columns |= {f"ellipticity_{i}{kind}": f"e{i}{kind}" for i in "12" for kind in ("", "_true")}
    columns |= {"shear_1": "gamma1", "shear_2": "gamma2", "shear_2_treecorr": "gamma2"}
    columns |= {"convergence": "kappa", "magnification": "magnification"}
    columns |= {"truth/LMAG/1": "mag_true_des_dr2_r", "mag_r_des": "mag_des_dr2_r"}
    columns |= {"truth/FIBRE_MAG_VHS_J": "fibre_mag_vhs_j", "truth/SERSIC": "sersic_index"}
    reflected = {"shear_2_phosim": "gamma2", "truth/W": "rotation", "truth/GAMMA2_IA": "gamma2_ia"}
    unlensed = {"mag_true_r_des": "mag_true_des_dr2_r", "mag_true_J_vista": "mag_true_vhs_j"}
    names = ["galaxy_id", *columns, *reflected, *unlensed]
    script = (
        READER.partition("bands = ")[0] + f"numpy.savez('read', **reader.get_quantities({names}))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    actual = dict(np.load(tmp_path / "read.npz"))
    actual = {name: values[np.argsort(actual["galaxy_id"])] for name, values in actual.items()}
    for quantity, column in columns.items():
        assert_array_equal(actual[quantity], expected[column], quantity)
    for quantity, column in reflected.items():
        assert_array_equal(actual[quantity], -expected[column], quantity)
    without_lensing = ag.observe(galaxies, ["des", "vhs"])
    for quantity, column in unlensed.items():
        assert_allclose(actual[quantity], without_lensing[column], atol=1e-5, err_msg=quantity)
