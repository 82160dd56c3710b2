"""Every option of `stats` and `report` changes the result or is rejected."""

import inspect
import io
import os
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import addgals_gpu as ag
from addgals_gpu.cli.commands import app
from addgals_gpu.cli.stats import report, stats
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.report import page
from addgals_gpu.stats import randoms as stats_randoms
from addgals_gpu.stats import sky_pairs
from addgals_gpu.stats.registry import STATISTICS
from tests.support.sky_samples import create_sky_catalog

COMMAND = get_command(app)
# They act on the output or on the device, or name the input, and have their own tests.
NOT_IN_RESULT = {"statistic", "file", "catalog", "output", "quiet", "backend"}
# Values that contradict the catalogue, or that only other formats could use.
HINT_OPTIONS = {
    "columns": "--columns x=px",
    "box_size": "--box-size 90",
    "redshift": "--redshift 1",
    "cosmology": "--cosmology Om0=0.4,h=0.7",
    "particle_mass": "--particle-mass 1e9",
    "mass_definition": "--mass-definition 500c",
    "length_unit": "--length-unit kpc/h",
    "mass_unit": "--mass-unit Msun",
    "velocity_unit": "--velocity-unit m/s",
}
STATS_OPTIONS = HINT_OPTIONS | {
    "select": "--select halo_mass>3e13",
    "cross_select": "--cross-select mag_r<-20",
    "angle_unit": "--angle-unit arcmin",
    "shear": "--shear ellipticity",
    "exact": "--pixels",
    "footprint": "--footprint ra=0:2,dec=0:2.1",
    "random_ratio": "--random-ratio 3",
    "mag_limit": "--mag-limit -20",
    "mag_bright": "--mag-bright -21",
    "min_mass": "--min-mass 3e13",
    "max_mass": "--max-mass 5e13",
    "colour": "--colour red",
    "central": "--central",
    "low": "--min 0.45",
    "high": "--max 0.9",
    "bins": "--bins 2",
    "linear": "--linear",
    "edges": "--edges 0.3,0.6",
    "pi_max": "--pi-max 3",
    "mu_bins": "--mu-bins 7",
    "jackknife": "--jackknife 3",
    "redshift_space": "--redshift-space",
    "weights": "--weights r_delta",
    "cross": "--cross other.h5",
    "randoms": "--randoms randoms.h5",
    "line_of_sight": "--line-of-sight midpoint",
    "halos": "--halos halos.list",
    "particles": "--particles snapshot.hdf5",
    "mesh": "--mesh 18",
    "window": "--window cic",
    "interlace": "--no-interlace",
    "k1": "--k1 0.3",
    "k2": "--k2 0.3",
    "overwrite": "--overwrite",
}
REPORT_OPTIONS = HINT_OPTIONS | {
    "reference": "--reference other.h5",
    "model": "--model other.h5",
    "halos": "--halos halos.list",
    "reference_halos": "--reference-halos halos.list",
    "particles": "--particles snapshot.hdf5",
    "observed_wp": "--observed-wp halos.list",
    "observed_galaxies": "--observed-galaxies halos.list",
    "observed_area": "--observed-area 100",
}


@pytest.fixture(scope="module")
def input_directory(simulation, tmp_path_factory):
    directory, (particles, halos) = tmp_path_factory.mktemp("inputs"), simulation
    rng = np.random.default_rng(0)
    write_snapshot(particles, directory / "snapshot.hdf5")
    write_halo_list(replace(halos, mass=1.5 * halos.mass), directory / "halos.list")
    for seed, name in enumerate(["g.h5", "other.h5"]):
        catalog = ag.populate(particles, halos, seed=seed)
        columns = catalog.columns | {"g_r": rng.uniform(0.4, 1.2, len(catalog))}
        ag.write_catalog(replace(catalog, columns=columns), directory / name)
    (directory / "sky").mkdir()
    for seed, name in enumerate(["g.h5", "other.h5", "randoms.h5"]):
        ag.write_catalog(create_sky_catalog(600, "ra=0:2,dec=0:2", seed), directory / "sky" / name)
    randoms = ag.Catalog({"position": rng.uniform(0, 45, (500, 3))})
    ag.write_catalog(randoms, directory / "randoms.h5")
    return directory


def invoke_command(arguments):
    """Return the standard output, or None if the arguments are rejected."""
    try:
        with redirect_stdout(output := io.StringIO()):
            COMMAND.main(arguments.split(), standalone_mode=False)
    except ag.InputError:
        return None
    return output.getvalue()


def test_option_tables_cover_every_option():
    assert {*inspect.signature(stats).parameters} - NOT_IN_RESULT == {*STATS_OPTIONS}
    report_options = {*inspect.signature(report).parameters} - NOT_IN_RESULT
    assert report_options == {*REPORT_OPTIONS, "overwrite"}


def test_help_lists_the_registered_statistics():
    help_text = COMMAND.commands["stats"].params[0].help
    assert help_text.rstrip(".").replace(" or ", ", ").split(", ") == list(STATISTICS)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_each_stats_option_changes_the_table_or_is_rejected(
    input_directory, monkeypatch, statistic
):
    is_angular = STATISTICS[statistic].is_angular
    monkeypatch.chdir(input_directory / "sky" if is_angular else input_directory)
    parameters = {*STATISTICS[statistic].inputs, *STATISTICS[statistic].options, "select"}
    required = {
        "mesh": "--mesh 16",
        "particles": "--particles other.h5",
        "jackknife": "--jackknife 2",
    }
    baseline = {name: option for name, option in required.items() if name in parameters}
    options = dict(STATS_OPTIONS)
    if is_angular:
        monkeypatch.setattr(sky_pairs, "PIXELS_PER_ANGLE", 2)  # so that few rows share pixels
        monkeypatch.setattr(stats_randoms, "_RANDOM_COUNT_RANGE", (500, 500))
    if statistic in ("power", "luminosity-function", "clf", "satellite-fraction"):
        options["linear"] = "--log"

    def measure_table(**overrides):
        return invoke_command(f"stats {statistic} g.h5 {' '.join((baseline | overrides).values())}")

    assert (default_table := measure_table())
    results = {name: measure_table(**{name: option}) for name, option in options.items()}
    assert [name for name, table in results.items() if table == default_table] == []
    assert all(results[name] for name in parameters & options.keys() - {"bins", "line_of_sight"})
    assert not any(results[name] for name in HINT_OPTIONS)


def test_gpu_backend_is_rejected_where_no_kernel_runs(input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)
    with pytest.raises(ag.InputError, match="--backend gpu does not apply"):
        COMMAND.main("stats clf g.h5 --backend gpu".split(), standalone_mode=False)


@pytest.fixture
def create_report(input_directory, tmp_path, monkeypatch):
    """Return a function that gives a page, with its curves' values in place of its figures."""
    monkeypatch.chdir(input_directory)
    monkeypatch.setattr(page, "draw_panels", repr)
    monkeypatch.setattr(page, "draw_slice", lambda *arguments: "")
    monkeypatch.setattr(page, "embed_figure", lambda figure: (figure, 0))

    def render_page(arguments):
        output = tmp_path / "report.html"
        is_rejected = invoke_command(f"report {arguments} -o {output} --overwrite") is None
        return None if is_rejected else output.read_text("utf-8")

    return render_page


def test_each_report_option_changes_the_page_or_is_rejected(create_report):
    assert (default_page := create_report("g.h5"))
    assert create_report("g.h5") == default_page
    pages = {name: create_report(f"g.h5 {option}") for name, option in REPORT_OPTIONS.items()}
    assert [name for name, text in pages.items() if text == default_page] == []
    assert {name for name, text in pages.items() if text} == {"reference", "halos", "particles"}


def test_report_reads_a_parquet_export(create_report, tmp_path):
    invoke_command(f"export g.h5 --format parquet -o {tmp_path}/flat.parquet")
    assert 'alt="Clustering"' in create_report(f"{tmp_path}/flat.parquet")


def test_a_file_name_that_is_not_utf8(input_directory, create_report, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.h5")
    path.write_bytes(Path("g.h5").read_bytes())
    assert "caf?.h5" in create_report(f"{path} --reference {path}")
    for suffix in "h5", "fits", "parquet":
        output = tmp_path / f"table.{suffix}"
        invoke_command(f"stats luminosity-function {path} -o {output}")
        assert ag.read_catalog(output).attrs["settings"]["input"] == path.name
