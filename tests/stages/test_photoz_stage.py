"""`addgals photoz`: its training set, its bins, its n(z) and its errors."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import addgals_gpu as ag
from addgals_gpu.backend import CPU_BACKEND
from addgals_gpu.catalog import ChunkedCatalog, slice_chunks
from addgals_gpu.photometry import photo_z
from addgals_gpu.stages import driver, photoz
from tests.support.mocks import draw_lightcone_galaxies
from tests.support.run_command import BOX, CONE

COLUMNS = ["redshift_phot", "redshift_phot_err", "tomographic_bin"]


@pytest.fixture(autouse=True)
def use_few_trees(monkeypatch):
    monkeypatch.setattr(photo_z, "_MAX_TREE_COUNT", 12)


@pytest.fixture(scope="module")
def galaxies():
    with_seds = ag.assign_seds(*draw_lightcone_galaxies(3000), backend="cpu")
    return ag.observe(with_seds, "sdss-dr8", backend="cpu")


def estimate_redshifts(galaxies, **options):
    return ag.estimate_photo_z(galaxies, **{"training_size": 1000, "backend": "cpu"} | options)


def replace_columns(catalog, **columns):
    return replace(catalog, columns=catalog.columns | columns)


def assert_same_outputs(actual, expected):
    for name in COLUMNS:
        assert_array_equal(actual[name], expected[name], strict=True)


def assert_table_counts_the_bins(catalog):
    table = catalog.tables["nz"]
    assert_array_equal(table["z_max"][:-1], table["z_min"][1:])
    assert table["z_max"][-1] > catalog["redshift"][catalog["tomographic_bin"] >= 0].max()
    for index in range(len(catalog.attrs["photo_z"]["bin_edges"]) - 1):
        redshift = catalog["redshift"][catalog["tomographic_bin"] == index].astype(float)
        expected = np.histogram(redshift, [0, *table["z_max"]])[0]
        assert_array_equal(table[f"count_{index}"], expected)


@pytest.mark.parametrize("suffix", ["h5", "fits", "parquet"])
def test_command_writes_equal_bins_and_their_true_redshifts(run_in_process, galaxies, suffix):
    ag.write_catalog(galaxies, "in.h5")
    run_in_process(f"photoz in.h5 --training-size 1000 -o out.{suffix}")
    actual = ag.read_catalog(f"out.{suffix}")
    assert list(actual) == [*galaxies, *COLUMNS]
    assert_allclose(np.bincount(actual["tomographic_bin"]), [750] * 4, atol=3)
    assert_table_counts_the_bins(actual)
    residual = actual["redshift_phot"] - actual["redshift"]
    assert residual.std() < 0.8 * actual["redshift"].std()
    assert np.mean(abs(residual) < actual["redshift_phot_err"]) == pytest.approx(0.683, abs=0.05)


def test_options_choose_the_edges_the_bands_and_the_sample(run_in_process, galaxies):
    ag.write_catalog(galaxies, "in.h5")
    options = "--bins 0.18,0.22,0.25 --band G --band sdss-dr8-r --training-size 300 --seed 2"
    run_in_process(f"photoz in.h5 {options} -o out.h5")
    actual, edges = ag.read_catalog("out.h5"), [0.18, 0.22, 0.25]
    assert actual.attrs["photo_z"] == {
        **{"bands": ["sdss_dr8_g", "sdss_dr8_r"], "training_size": 300, "fold_count": 2},
        **{"bin_edges": edges, "seed": 2},
    }
    above = [actual["redshift_phot"] >= edge for edge in edges]
    expected = np.select(above[::-1], [-1, 1, 0], -1)
    assert_array_equal(actual["tomographic_bin"], expected)
    assert above[2].any()
    assert not above[0].all()
    assert_table_counts_the_bins(actual)
    # Nothing else of the catalogue enters the estimate.
    names = [f"{kind}_sdss_dr8_{band}" for kind in ("flux", "flux_err") for band in "gr"]
    bare = galaxies[["id", "redshift", *names]]
    options = {"bands": "sdss-dr8", "bins": edges, "training_size": 300}
    assert_same_outputs(estimate_redshifts(bare, **options, seed=2), actual)
    other = estimate_redshifts(bare, **options, seed=3)
    assert (other["redshift_phot"] != actual["redshift_phot"]).mean() > 0.99


@pytest.mark.parametrize(("training_size", "has_ids"), [(100, True), (1000, False)])
def test_own_redshift_does_not_enter_an_estimate(galaxies, training_size, has_ids):
    # Without IDs each galaxy is there twice, and its duplicate must not train it either.
    rows = np.arange(200) if has_ids else np.arange(400) % 200
    expected = estimate_redshifts(galaxies[rows], training_size=training_size)
    for row in range(2):
        changed = replace_columns(
            galaxies[rows], redshift=galaxies["redshift"][rows] + (rows == row)
        )
        actual = estimate_redshifts(changed, training_size=training_size)
        assert (actual["redshift_phot"] != expected["redshift_phot"]).any()  # it trains others
        for name in COLUMNS[:2]:
            assert actual[name][row] == expected[name][row]


@pytest.mark.parametrize("has_ids", [True, False])
def test_order_and_chunks_do_not_matter(galaxies, monkeypatch, has_ids):
    monkeypatch.setattr(photoz, "_MIN_SAMPLE_SIZE", 100)
    galaxies = galaxies[[name for name in galaxies if has_ids or name != "id"]]
    order = np.random.default_rng(0).permutation(len(galaxies))
    expected, shuffled = estimate_redshifts(galaxies, training_size=200), galaxies[order]
    source = ChunkedCatalog.from_chunks(
        shuffled[:0], len(shuffled), lambda: slice_chunks([shuffled.columns], 271)
    )
    stage = photoz.PhotoZStage(training_size=200)
    actual = driver.apply_stages([stage], source, CPU_BACKEND).collect()
    assert_same_outputs(actual, expected[order])
    assert_table_counts_the_bins(actual)


def test_backends_agree_with_missing_fluxes(galaxies, backend):
    names = [name for name in galaxies if name.startswith("flux_sdss")]
    rows = np.arange(200)
    galaxies = replace_columns(
        galaxies[rows],
        **{
            n: np.where(rows % (i + 4) == 0, np.nan, galaxies[n][rows]) for i, n in enumerate(names)
        },
    )
    expected = estimate_redshifts(galaxies, training_size=100)
    assert np.flatnonzero(np.isnan(expected["redshift_phot"])).tolist() == [0]
    assert np.flatnonzero(expected["tomographic_bin"] < 0).tolist() == [0]
    actual = estimate_redshifts(galaxies, training_size=100, backend=backend)
    assert_allclose(actual["redshift_phot"], expected["redshift_phot"], atol=5e-3)
    assert_table_counts_the_bins(actual)


def test_tiled_run_equals_the_command(addgals, monkeypatch):
    monkeypatch.setattr(driver, "_TASK_CHUNK_SIZE", 100)
    text = CONE + "observe: {surveys: sdss, limits: {r: 16.9}, incomplete: true}\n"
    addgals("run run.yaml --workers 1", text + "photo_z: {bins: 3, training_size: 60}\n")
    addgals("photoz sky --bins 3 --training-size 60 -o expected")
    actual, expected = ag.read_sky_folder("sky"), ag.read_sky_folder("expected")
    assert len(actual) > 200
    assert_same_outputs(actual, expected)
    assert_table_counts_the_bins(actual)


def test_new_observation_drops_the_redshifts_and_their_table(galaxies, caplog):
    estimated = estimate_redshifts(galaxies[:200], training_size=100)
    assert_same_outputs(ag.observe(estimated, bands="galex-nuv", backend="cpu"), estimated)
    actual = ag.observe(estimated, "vhs", limits={"J": 19}, incomplete=True, backend="cpu")
    assert {*COLUMNS, "nz", "photo_z"}.isdisjoint([*actual, *actual.tables, *actual.attrs])
    assert "such as redshift_phot" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("noiseless.h5", r"noiseless\.h5 has no noisy fluxes.*addgals observe"),
        ("box.h5", r"box\.h5 has no column redshift; .* require a lightcone"),
        ("few.h5", r"few\.h5 has 49 galaxies .* at least 50"),
        ("negative.h5", r"redshift of negative\.h5 reaches -99"),
        ("in.h5 --band w1", "w1 must name one noisy band.*sdss_dr8_u"),
        ("in.h5 --band r", "require 2 to 32 noisy bands, not 1"),
        ("in.h5 --bins 0", "at least 1"),
        ("in.h5 --bins 1000", "at most 100"),
        ("in.h5 --bins 0.5", "a count like 4, or edges"),
        ("in.h5 --bins 0.5,0.2", "must increase"),
        ("in.h5 --bins 0.5,nan", "one finite number"),
        ("in.h5 --training-size 5", "at least 50"),
        ("in.h5 --training-size 1000000000", "at most 2,000,000"),
    ],
)
def test_rejects_invalid_input(run_in_process, galaxies, tmp_path, arguments, message):
    path, galaxies = arguments.split()[0], galaxies[:60]
    catalogs = {
        "noiseless.h5": galaxies[[name for name in galaxies if "flux" not in name]],
        "box.h5": galaxies[[name for name in galaxies if name != "redshift"]],
        "few.h5": galaxies[:49],
        "negative.h5": replace_columns(galaxies, redshift=np.full(60, -99.0)),
    }
    ag.write_catalog(catalogs.get(path, galaxies), path)
    with pytest.raises(SystemExit, match=message):
        run_in_process(f"photoz {arguments} -o out.h5")
    assert not (tmp_path / "out.h5").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOX + "observe: {surveys: sdss, redshift: 0.2}\n", "photo_z requires a lightcone"),
        (CONE + "observe: {bands: sdss_r0}\n", "the run has no noisy fluxes"),
        (CONE, "name a --survey"),
    ],
)
def test_dry_run_rejects_a_run_without_redshifts_or_noise(addgals, text, message):
    with pytest.raises(SystemExit, match=message):
        addgals("run run.yaml --dry-run", text + "photo_z: true\n")
