"""``addgals stats`` with ``--select``, and its angular statistics."""

import io
import shlex
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np
import pytest

import addgals_gpu as ag
from addgals_gpu import stats
from addgals_gpu.cli.commands import app
from addgals_gpu.demo.files import write_halo_list
from addgals_gpu.io.catalogs.healpix_directory import write_pixel_directory
from addgals_gpu.stats import randoms
from tests.support.sky_samples import create_sky_catalog

FOOTPRINT = "ra=359:1,dec=-1:1"
SKY = create_sky_catalog(2000, FOOTPRINT)
EDGES, BINS = np.array([0.05, 0.2, 0.5]), "--edges 0.05,0.2,0.5 --jackknife 4"


def measure_table(arguments):
    with redirect_stdout(output := io.StringIO()):
        app(["stats", *shlex.split(arguments)], standalone_mode=False)
    text = output.getvalue()
    return np.genfromtxt(io.StringIO(text), delimiter=",", names=True) if text else None


def write_csv(path, columns):
    rows = np.column_stack(list(columns.values()))
    np.savetxt(path, rows, delimiter=",", header=",".join(columns), comments="")


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(randoms, "_RANDOM_COUNT_RANGE", (10_000, 10_000))
    ag.write_catalog(SKY, "sky.h5")


def test_lenses_and_sources_have_separate_selections():
    selections = '--lens-select "redshift < 0.13" --source-select "redshift > 0.15"'
    measure_table(
        f"gammat sky.h5 {selections} --source-select g_r>0.5 --shear reduced {BINS} -o t.h5"
    )
    sources = SKY[(SKY["redshift"] > 0.15) & (SKY["g_r"] > 0.5)]
    reduced = {f"g{n}": sources[f"gamma{n}"] / (1 - sources["kappa"]) for n in (1, 2)}
    sources = ag.Catalog(sources[["ra", "dec"]].columns | reduced)
    expected = stats.tangential_shear(SKY[SKY["redshift"] < 0.13], sources, EDGES, jackknife=4)
    table = ag.read_catalog("t.h5")
    np.testing.assert_allclose(table["gamma_x"], expected.gamma_x.value)
    np.testing.assert_allclose(table["gamma_t_covariance"], expected.gamma_t.covariance)
    assert table.attrs["settings"]["cross_select"] == ["redshift > 0.15", "g_r>0.5"]
    assert table.label("theta").unit == "deg"


def test_tomographic_bins_are_cross_correlated_in_any_unit():
    selections = "--select redshift<0.15 --cross-select redshift>=0.15"
    table = measure_table(f"xipm sky.h5 {selections} --edges 3,12,30 --angle-unit arcmin")
    is_near = SKY["redshift"] < 0.15
    expected = stats.shear_correlation(SKY[is_near], EDGES, other=SKY[~is_near])
    np.testing.assert_allclose(table["xi_minus"], expected.xi_minus.value, rtol=1e-6)
    np.testing.assert_allclose(table["theta"], 60 * expected.theta, rtol=1e-6)


def test_tables_of_other_programs_give_the_same_result():
    expected = measure_table(f"xipm sky.h5 --select g_r<1 --weights r_delta {BINS}")
    columns = {"RA": SKY["ra"], "Dec": SKY["dec"], "W": SKY["r_delta"], "Colour": SKY["g_r"]}
    nullable = np.where(SKY["g_r"] < 1, SKY["gamma1"], np.nan)
    write_csv("plain.csv", columns | {"G1": nullable, "G2": SKY["gamma2"]})
    buzzard = {"GAMMA1": SKY["gamma1"], "GAMMA2": -SKY["gamma2"], "TRA": SKY["ra"]}
    write_csv("buzzard.csv", columns | buzzard)
    for name in "plain.csv", "buzzard.csv", "buzzard.csv --shear shear":
        actual = measure_table(f"xipm {name} --select Colour<1 --weights W {BINS}")
        np.testing.assert_allclose(actual.tolist(), expected.tolist(), rtol=1e-6)


def test_bins_below_the_lensing_resolution_are_flagged(caplog):
    ag.write_catalog(replace(SKY, attrs=SKY.attrs | {"lensing": {"min_angle": 6}}), "lensed.h5")
    for statistic in "gammat", "xipm":
        assert measure_table(f"{statistic} lensed.h5 {BINS}")["resolved"].tolist() == [0, 1]
    assert "1 of 2 bins start below 0.1 deg" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        "sky.h5",
        "masked",
        "masked --randoms masked/randoms --select dec>0",
        "table.csv --footprint ra=359:1,dec=-1:1",
        "sky.h5 --select 'dec > 0.2 and g_r > 0.5'",
        "sky.h5 --select dec>-0.2 --cross-select dec<0.2",
    ],
)
def test_uniform_points_are_uncorrelated_with_their_randoms(options):
    from addgals_gpu.sky.footprints import Mask

    mask = Mask.from_pixels(
        256, ag.parse_footprint("ra=359.3:0.7,dec=-0.7:0.7").list_pixels(256)[0]
    )
    if "masked" in options:
        with write_pixel_directory("masked", mask, randoms=5) as writer:
            writer.add_rows(SKY[mask.contains(randoms.compute_unit_vectors(SKY["ra"], SKY["dec"]))])
    write_csv("table.csv", SKY[["ra", "dec"]].columns)
    np.testing.assert_allclose(measure_table(f"wtheta {options} {BINS}")["w"], 0, atol=0.025)


def test_selection_cuts_the_randoms_of_a_three_dimensional_statistic():
    cosmology = "--cosmology Om0=0.3,h=0.7 --edges 2,5 --jackknife 0"
    write_csv("table.csv", SKY[["ra", "dec", "redshift"]].columns)
    write_csv(
        "randoms.csv", create_sky_catalog(6000, FOOTPRINT, 1)[["ra", "dec", "redshift"]].columns
    )
    for cross in "", "--cross-select redshift<0.16":
        selection = f"--select 'dec > 0 and redshift < 0.13' {cross}"
        table = measure_table(f"xi table.csv --randoms randoms.csv {selection} {cosmology}")
        assert abs(table["xi"]) < 0.1


def test_select_equals_the_dedicated_options(simulation):
    particles, halos = simulation
    ag.write_catalog(ag.populate(particles, halos), "box.h5")
    write_halo_list(halos, "halos.list")
    for command, options, condition in [
        ("luminosity-function box.h5 --min -22 --max -19", "--mag-limit -20", "mag_r < -20"),
        ("clf box.h5 --halos halos.list", "--min-mass 3e13", "halo_mass >= 3e13"),
        ("mass-function halos.list", "--max-mass 5e13", "halo_mass < 5e13"),
        ("wp box.h5", "--no-central", "not central"),
    ]:
        expected = measure_table(f"{command} {options}").tolist()
        np.testing.assert_array_equal(
            measure_table(f"{command} --select '{condition}'").tolist(), expected
        )
    with pytest.raises(ag.InputError, match="changes the sample's volume"):
        measure_table("xi box.h5 --select position[0]<20")
    with pytest.raises(ag.InputError, match="is a periodic box"):
        measure_table("wtheta box.h5")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("wtheta table.csv", "pass --footprint or --randoms"),
        ("xipm table.csv", "run addgals lens"),
        ("wtheta sky.h5 --footprint ra=0:1,dec=-1:1", "lie outside the footprint"),
        ("wtheta sky.h5 --footprint ra=355:5,dec=-1:1", "must cover the same part of the sky"),
        ("wtheta sky.h5 --select 'dec > 0 or central'", "may use only dec and ra"),
        ("wtheta sky.h5 --select mag_i<22", "sky.h5 has no column mag_i; did you mean mag_r"),
        ("wtheta sky.h5 --randoms sky.h5 --random-ratio 2", "do not apply with --randoms"),
        ("wtheta sky.h5 --random-ratio 1e9", "the limit is 200,000,000"),
        ("gammat sky.h5 --shear intrinsic", "no column e1_true"),
        ("xipm sky.h5 --min 5", "angles in deg: the bins must increase"),
        ("xipm sky.h5 --randoms sky.h5", "--randoms does not apply to xipm"),
        ("gammat sky.h5 --source-select redshift>3", "no row has redshift > 3"),
    ],
)
def test_rejects_invalid_input(arguments, message):
    write_csv("table.csv", SKY[["ra", "dec"]].columns)
    with pytest.raises(ag.InputError, match=message):
        measure_table(arguments)
