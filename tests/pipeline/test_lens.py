"""``addgals lens`` and `lens`: their inputs, their maps, and what they reject."""

import os
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("astropy")
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from numpy.testing import assert_allclose, assert_array_equal

import addgals_gpu as ag
from addgals_gpu.lensing import sweep
from addgals_gpu.sky.coordinates import angles_to_pixels, compute_unit_vectors
from addgals_gpu.stages import driver
from addgals_gpu.tiling.checkpoints import DiskStore
from tests.support.cones import compute_ra_dec
from tests.support.galaxies import assert_same_catalogs
from tests.support.lensing_inputs import FOOTPRINT, OPTIONS, Z_MAX, assert_same_lensing
from tests.support.paths import FORMATS

pytestmark = pytest.mark.usefixtures("lensing_files")

LENS = "lens --resolution 10 --shell-width 60 --backend cpu"
COMMAND = f"{LENS} galaxies.h5 --particles cone.h5"


def lens(galaxies, particles="cone.h5", **options):
    return ag.lens(galaxies, particles, **OPTIONS | {"backend": "cpu"} | options)


@pytest.fixture(scope="module")
def lensed(lensing_directory):
    return lens(lensing_directory / "galaxies.h5", lensing_directory / "cone.h5")


def draw_sources(count, redshift):
    """Return a table of uniform sources in `FOOTPRINT`, at one `redshift`."""
    rng, sines = np.random.default_rng(0), np.sin(np.radians([20, 30]))
    ra, dec = rng.uniform(-5, 5, count), np.degrees(np.arcsin(rng.uniform(*sines, count)))
    return Table({"ra": ra, "dec": dec, "redshift": np.full(count, redshift)})


def test_command_changes_only_the_coordinates(run_in_process, lensed):
    output = run_in_process(f"{COMMAND} -o out.h5")
    assert "trust angles above" in output
    assert "no buffer" not in output
    before, after = ag.read_catalog("galaxies.h5"), ag.read_catalog("out.h5")
    assert_same_catalogs(after, lensed)
    for name in before:
        assert_array_equal(after[f"{name}_true" if name in ("ra", "dec") else name], before[name])
    directions = [compute_unit_vectors(c["ra"], c["dec"]) for c in (before, after)]
    deflection = 60 * np.degrees(np.linalg.norm(np.subtract(*directions), axis=1))
    attrs = after.attrs["lensing"]
    assert 0 < attrs["max_deflection"] == pytest.approx(deflection.max(), abs=1e-3)
    assert attrs["min_angle"] > attrs["resolution"] == 10
    assert not list(Path().glob("*.work"))


def test_lensing_twice_equals_lensing_once(lensed):
    aligned = lens("galaxies.h5", alignment_amplitude=2, method="born")
    assert aligned["gamma1_ia"].std() > 0
    assert not np.array_equal(aligned["kappa"], lensed["kappa"])
    assert_same_catalogs(lens(aligned), lensed)


def test_rows_do_not_depend_on_each_other(lensed, monkeypatch):
    monkeypatch.setattr(driver, "_TASK_CHUNK_SIZE", 100)
    monkeypatch.setattr(sweep, "_BATCH_SIZE", 70)
    rows = np.random.default_rng(0).permutation(len(lensed))[::3]
    assert_same_lensing(lens(ag.read_catalog("galaxies.h5")[rows]), lensed[rows])
    assert len(lens(ag.read_catalog("galaxies.h5")[:0])["kappa"]) == 0


def test_backends_agree(lensed, backend):
    actual = lens(ag.read_catalog("galaxies.h5")[:50], backend=backend, resolution=60)
    expected = lens(ag.read_catalog("galaxies.h5")[:50], resolution=60)
    for name in "kappa", "gamma1", "gamma2":
        assert_allclose(actual[name], expected[name], atol=1e-3 * expected[name].std())


def test_shapes_are_lensed_in_either_order():
    halos = ag.open_halo_lightcone("cone.h5", ag.open_lightcone("cone.h5")).read()
    galaxies = ag.assign_seds("galaxies.h5", halos, backend="cpu")
    first = lens(ag.assign_shapes(galaxies, backend="cpu"), alignment_amplitude=1)
    second = ag.assign_shapes(lens(galaxies, alignment_amplitude=1), backend="cpu")
    for name in "size", "e1", "e2":
        assert_array_equal(first[name], second[name])
        assert not np.array_equal(first[name], first[f"{name}_true"])


def test_shapes_of_an_unlensed_table_are_intrinsic():
    sources = draw_sources(50, 0.07)
    sources["size"], sources["e1"], sources["e2"] = 2.0, 0.0, 0.0
    actual = lens(sources)
    assert_array_equal(actual["size_true"], 2)
    shear = np.hypot(actual["gamma1"], actual["gamma2"])
    assert_allclose(actual["size"], 2 / (1 - actual["kappa"] - shear), rtol=1e-5)
    assert_allclose(actual["e2"], actual["gamma2"] / (1 - actual["kappa"]), rtol=1e-5)
    assert_same_catalogs(lens(actual)[["size", "e1", "e2"]], actual[["size", "e1", "e2"]])


def test_accepts_tables_of_angles_or_of_positions(run_in_process, lensed):
    names = ["ra_true", "dec_true", "redshift"]
    Table([lensed[name] for name in names], names=["RA", "DEC", "Z"]).write("angles.csv")
    Table(lensed["position"], names=list("xyz")).write("positions.fits")
    for path in "angles.csv", "positions.fits":
        run_in_process(f"{LENS} {path} --particles cone.h5 -o out.h5 --overwrite")
        actual = ag.read_catalog("out.h5")
        for name in "position", *names:
            assert_allclose(actual[name], lensed[name], rtol=1e-6, atol=1e-6)
        for name in "kappa", "gamma1", "gamma2":
            assert np.corrcoef(actual[name], lensed[name])[0, 1] > 0.99
        assert_same_lensing(lens(actual), actual)


def test_cosmology_option_describes_the_table_of_galaxies(run_in_process, lensed):
    cosmology = ag.open_lightcone("cone.h5").cosmology
    Table(lensed["position"][:50] / cosmology.h, names=list("xyz")).write("table.csv")
    command = f"{LENS} table.csv --length-unit Mpc --particles cone.h5 --cosmology h={cosmology.h}"
    run_in_process(f"{command},Om0={cosmology.Om0} -o out.h5")
    assert_allclose(ag.read_catalog("out.h5")["redshift"], lensed["redshift"][:50], rtol=1e-5)
    with pytest.raises(SystemExit, match="different cosmologies"):
        run_in_process(f"{command},Om0=0.2 -o other.h5")


def test_accepts_a_table_of_particles(run_in_process, lensed):
    cone = ag.open_lightcone("cone.h5")
    Table(cone.read(0, cone.count).position, names=list("xyz")).write("table.fits")
    output = run_in_process(
        f"{LENS} galaxies.h5 --particles table.fits -o out.h5 --particle-mass {cone.particle_mass} "
        f"--cosmology {str(cone.cosmology).replace(' ', '')} --input-footprint {FOOTPRINT} "
        f"--input-redshifts 0:{Z_MAX}"
    )
    assert np.corrcoef(ag.read_catalog("out.h5")["kappa"], lensed["kappa"])[0, 1] > 0.9
    assert "table.fits has no buffer" in output


def test_accepts_released_files(run_in_process):
    with tarfile.open(FORMATS / "survey-1.tar.xz") as archive:
        archive.extractall(filter="data")
    run_in_process(f"{LENS} pixels-1 --particles lightcone-1.h5 --resolution 100 -o sky")
    before, after = ag.read_catalog("pixels-1"), ag.read_catalog("sky")
    assert_array_equal(np.sort(after["ra_true"]), np.sort(before["ra"]))
    assert after["gamma1"].std() > 0
    assert len(ag.read_catalog("sky/randoms")) == len(before)


def test_lensing_drops_stale_magnitudes(caplog):
    halos = ag.open_halo_lightcone("cone.h5", ag.open_lightcone("cone.h5")).read()
    galaxies = ag.assign_seds("galaxies.h5", halos, backend="cpu")
    assert "mag_sdss_dr8_r" not in lens(ag.observe(galaxies, "sdss-dr8", backend="cpu"))
    assert "are dropped" in caplog.text
    with pytest.raises(ag.InputError, match="is cut on magnitudes"):
        lens(ag.observe(galaxies, "sdss-dr8", limits={"r": 17}, incomplete=True, backend="cpu"))


@pytest.mark.usefixtures("strong_gravity")
def test_counts_in_a_map_follow_their_slope():
    """Counts with the slope s = d log N / dm change by the factor μ^(2.5 s - 1)."""
    sources = lens(draw_sources(40_000, 0.078), map_redshifts=0.078, map_prefix="map", resolution=8)
    kappa, header = fits.getdata("map_kappa_z0.078.fits", header=True)
    pixel_area = abs(header["CDELT1"] * header["CDELT2"])
    area = ag.parse_footprint(FOOTPRINT).area
    assert np.isfinite(kappa).sum() * pixel_area == pytest.approx(area, rel=0.02)
    assert (header["ZSOURCE"], header["MINANGLE"]) == (0.078, sources.attrs["lensing"]["min_angle"])
    rows, columns = WCS(header).world_to_array_index_values(sources["ra"], sources["dec"])
    threshold = np.nanquantile(kappa, 0.85)
    is_behind_lens = kappa[rows, columns] > threshold
    map_magnification = (1 - kappa[kappa > threshold]) ** -2
    assert map_magnification.mean() > 1.1
    for slope in 0, 0.4, 0.8:
        actual = np.sum(sources["magnification"][is_behind_lens] ** (2.5 * slope))
        expected = len(sources) / area * pixel_area * np.sum(map_magnification ** (2.5 * slope - 1))
        assert actual == pytest.approx(expected, rel=0.04)


def test_spherical_geometry_writes_a_healpix_map(run_in_process):
    healpy = pytest.importorskip("healpy")
    pytest.importorskip("ducc0")
    draw_sources(500, 0.07).write("sources.fits")
    arguments = "sources.fits --particles cone.h5 --geometry sphere --resolution 60 -o out.fits"
    run_in_process(f"{LENS} {arguments} --map-redshift 0.07,0.03")
    sources, kappa = ag.read_catalog("out.fits"), healpy.read_map("out_kappa_z0.07.fits", nest=True)
    assert [entry["redshift"] for entry in sources.attrs["lensing"]["maps"]] == [0.07, 0.03]
    nside = healpy.get_nside(kappa)
    is_seen = ~healpy.mask_bad(kappa)
    assert is_seen.mean() == pytest.approx(ag.parse_footprint(FOOTPRINT).fraction, rel=0.1)
    pixels = angles_to_pixels(sources["ra"], sources["dec"], nside)
    rows = is_seen[pixels]
    assert np.corrcoef(kappa[pixels[rows]], sources["kappa"][rows])[0, 1] > 0.9
    assert not np.array_equal(healpy.read_map("out_kappa_z0.03.fits", nest=True), kappa)


def test_map_replaces_only_an_equal_map():
    options = {"map_redshifts": [0.05], "map_prefix": "map", "resolution": 60}
    sources = draw_sources(3, 0.01)
    for _ in range(2):
        lens(sources, **options)
    with pytest.raises(ag.InputError, match=r"map_kappa_z0\.05\.fits: the output exists"):
        lens(sources, method="born", **options)
    lens(sources, method="born", overwrite=True, **options)
    assert fits.getval("map_kappa_z0.05.fits", "METHOD") == "born"


def test_interrupted_command_resumes_at_its_checkpoint(run_in_process, lensed, monkeypatch):
    monkeypatch.setattr(sweep, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(sweep, "_CHECKPOINT_COST_RATIO", 0)
    put, written = DiskStore.put, []

    def interrupt_once(store, name, record, **options):
        if "-plane-" in name:
            written.append(int(name[-1]))
            if written.count(3) == 1 and written[-1] == 3:
                raise KeyboardInterrupt
        put(store, name, record, **options)

    monkeypatch.setattr(DiskStore, "put", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_in_process(f"{COMMAND} -o out.h5")
    run_in_process(f"{COMMAND} -o out.h5")
    assert written[-5:] == [1, 2, 3, 3, 4]
    assert_same_catalogs(ag.read_catalog("out.h5"), lensed)
    assert not list(Path().glob("*.work"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observer": (9, 9, 9)}, "from another lightcone than other.h5"),
        ({"seed": 1}, "from another lightcone than other.h5"),
        ({"z_max": 0.05}, "other.h5 ends at .* lacks matter"),
        ({"footprint": "ra=0:5,dec=20:30"}, "has galaxies outside ra=0:5,dec=20:30"),
        ({"z_min": 0.02}, "starts at z = 0.02 .* between the observer"),
    ],
)
def test_rejects_other_lightcone(options, message):
    defaults = {"z_max": Z_MAX, "footprint": FOOTPRINT, "buffer": 0}
    ag.build_lightcone("snapshot.hdf5", "other.h5", **defaults | options)
    with pytest.raises(ag.InputError, match=message):
        lens("galaxies.h5", "other.h5")
    if "another lightcone" in message:
        galaxies = ag.read_catalog("galaxies.h5")
        with pytest.raises(ag.InputError, match=message):
            lens(galaxies[np.argsort(galaxies["redshift"])[-6:]], "other.h5")


def test_rejects_invalid_galaxies():
    galaxies = ag.read_catalog("galaxies.h5")
    cosmology = galaxies.attrs["cosmology"] | {"Om0": 0.25}
    ra, dec = compute_ra_dec(galaxies["position"] + 1)
    cases = {
        "different cosmologies: Omega_m is 0.25": replace(
            galaxies, attrs=galaxies.attrs | {"cosmology": cosmology}
        ),
        "is a periodic box": replace(galaxies, attrs={"box_size": 45.0}),
        "not in the direction": replace(
            galaxies, columns=galaxies.columns | {"ra": ra, "dec": dec}
        ),
        "no column redshift": galaxies[["ra", "dec"]],
        "redshift": Table({"ra": [0.0], "dec": [25.0], "redshift": [-0.1]}),
        "dec": Table({"ra": [0.0], "dec": [95.0], "redshift": [0.05]}),
    }
    for message, invalid in cases.items():
        with pytest.raises(ag.InputError, match=message):
            lens(invalid)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--particles cone.h5 --resolution 0.001", r"needs .* --resolution .* would fit"),
        ("--particles cone.h5 --memory 100MB", "the memory limit"),
        ("--particles cone.h5 --method paper", "must be rays or born"),
        ("--particles cone.h5 --map-redshift 0.5", "a map at z = 0.5 .* ends at z = 0.08"),
        ("--particles cone.h5 --map-redshift 0", "a map's redshift"),
        ("--particles cone.h5 --alignment-amplitude 1e9", "alignment amplitude must lie"),
        ("--particles cone.h5 --particles cone.h5", "redshifts must increase"),
        ("--particles snapshot.hdf5", "not a lightcone .* YAML file"),
        ("--particles galaxies.h5", "galaxies.h5 is not a lightcone of particles"),
        ("--particles missing.h5", "missing.h5: No such file"),
        ("--particles cone.h5 -o cone.h5 --overwrite", "is an input"),
    ],
)
def test_rejects_option(run_in_process, arguments, message):
    expected = sorted(os.listdir())
    with pytest.raises(SystemExit, match=message):
        run_in_process(f"{LENS} galaxies.h5 -o out.h5 {arguments}")
    assert sorted(os.listdir()) == expected
