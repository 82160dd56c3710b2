"""Every benchmark runs at its tiny size, on synthetic data. No test asserts on a time."""

import contextlib
import importlib
import inspect
import logging
import math
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

from addgals_gpu.backend import CPU_BACKEND
from addgals_gpu.cli.commands import app
from addgals_gpu.demo.files import write_snapshot
from addgals_gpu.demo.particle_mesh import simulate_particles
from addgals_gpu.model.definition import SURVEY_FUNCTION
from addgals_gpu.stats.jackknife import Estimate, build_jackknife_stack
from bench.__main__ import SUITES
from bench.features import FEATURES
from bench.mesh_pairs import REDSHIFTS, PairStore
from bench.pooling import pool_estimates
from bench.tools import NOT_INSTALLED, format_ratio, is_installed, select_size, time_peer
from tests.support.benchmark_inputs import write_benchmark_inputs
from tests.support.paths import ROOT

SOURCES = {path.stem: path.read_text("utf-8") for path in sorted((ROOT / "bench").glob("*.py"))}
SCRIPTS = [name for name, source in SOURCES.items() if 'if __name__ == "__main__"' in source]
# Each of these has a test of its own. Any other script is run without arguments.
SEPARATELY_TESTED = {
    "__main__",
    "correction",
    "default_model",
    "everything",
    "gadget_pair",
    "gpu_check",
    "large",
    "mesh_pairs",
    "pipeline",
    "report_references",
    "default_population",
    "default_shapes",
    "survey",
}
# These check a GPU or real data, or derive the package's data files, and measure no speed.
UNSIZED_SCRIPTS = {
    "default_model",
    "default_population",
    "default_shapes",
    "gadget_pair",
    "gpu_check",
    "report_references",
}
PEERS = "abacusnbody Corrfunc halotools kdcount napf Pk_library pyfof pykdtree".split()
# The suites that compare results: each column's heading, and the bounds of its values.
AGREEMENT_BOUNDS = {
    "neighbors": ("largest difference from SciPy", 0, 1e-6),
    "speedup": ("largest difference from SciPy", 0, 1e-6),
    "magnitudes": ("largest", 0, 0.005),
    "colour_matching": ("correlation of g - r", 0.98, 1),
    "friends": ("same group", 99.99, 100),
    "forests": ("difference", 0, 1e-12),
}


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    write_benchmark_inputs(directory := tmp_path_factory.mktemp("data"))
    return directory


def run_in_process(arguments, directory="."):
    """Replace `run_command`, with placeholders for its seconds and peak memory."""
    with contextlib.chdir(directory), contextlib.redirect_stdout(None):
        assert not app(list(map(str, arguments)), standalone_mode=False)
    return 1.0, 1.0


@pytest.fixture
def run_script(monkeypatch, capsys, caplog):
    """Return a function that runs a script of bench/ at its tiny size, and returns its output."""
    monkeypatch.setenv("ADDGALS_BENCH_TINY", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # restored afterwards, since a script sets it
    caplog.set_level(logging.WARNING, "addgals_gpu")  # likewise
    # These costs do not shrink with the input: process start-up, rendering and calibration.
    monkeypatch.setattr("bench.everything.run_command", run_in_process)
    monkeypatch.setattr("bench.output.run_command", run_in_process)
    monkeypatch.setattr("bench.lightcones.run_command", run_in_process)
    monkeypatch.setattr("bench.training.run_command", run_in_process)
    monkeypatch.setattr("bench.training.time_python", lambda *argv: run_in_process(argv[2:])[0])
    monkeypatch.setattr("addgals_gpu.report.page.embed_figure", lambda figure: ("", 0))
    monkeypatch.setattr("addgals_gpu.training.rate_fit._MAX_POINTS", 1000)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        importlib.import_module(f"bench.{script}").main()
        return capsys.readouterr().out

    yield run
    logging.disable(logging.NOTSET)


def parse_tables(output):
    """Return each Markdown table as (heading, cells) columns. Each must have finite figures."""
    assert not re.search(r"\b(nan|inf|None|failed)\b", output), output
    if all(map(is_installed, PEERS)):
        assert NOT_INSTALLED not in output or "jztree" in output
    tables = []
    for text in re.findall(r"(?:^\|.*\n)+", output, re.MULTILINE):
        headings, _, *rows = (line[2:-2].split(" | ") for line in text.splitlines())
        assert rows, output
        assert all(re.search(r"\d|not installed", " ".join(row[1:])) for row in rows), output
        tables.append(list(zip(headings, zip(*rows, strict=True), strict=True)))
    assert 0 < len(tables) == output.count("###"), output
    return tables


def parse_number(cell):
    return float(cell.replace(",", "").removesuffix("%"))


@pytest.mark.parametrize("name", SUITES)
def test_suite_prints_finite_tables(name, run_script, data_directory, monkeypatch, request):
    monkeypatch.setenv("ADDGALS_TEST_MR19", str(data_directory / "gals_Mr19.ff"))
    if name == "abacus" and is_installed("abacusnbody"):  # which cannot read the synthetic files
        data_directory = request.getfixturevalue("real_data")
    output = run_script("__main__", "--data", data_directory, "--only", name)
    columns = parse_tables(output)[0]
    if name in AGREEMENT_BOUNDS:
        heading, lower, upper = AGREEMENT_BOUNDS[name]
        cells = [cell for title, column in columns if title == heading for cell in column]
        assert cells
        assert all(cell == NOT_INSTALLED or lower <= parse_number(cell) <= upper for cell in cells)
    if name == "fits":
        assert "differ by more than 0.1 σ in 0 of the fits" in output


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(name, marks=[pytest.mark.emulated] * name.startswith("gpu_"))
        for name in SCRIPTS
        if name not in SEPARATELY_TESTED
    ],
)
def test_script_prints_finite_tables(script, run_script, request):
    if script.startswith("gpu_"):
        request.getfixturevalue("emulated_cupy")
    parse_tables(run_script(script))


def test_every_feature_has_a_row(run_script):
    features, shapes = map(dict, parse_tables(run_script("everything")))
    assert list(features["feature"]) == [feature.name for feature in FEATURES]
    assert [bool(cell) for cell in features["faster than"]] == [bool(f.peer) for f in FEATURES]
    assert len(shapes["input"]) == 5


def test_large_run_populates_all_copies(run_script, data_directory):
    options = "--backend cpu --memory 2GB --tile-size 44".split()
    (columns,) = parse_tables(run_script("large", "--data", data_directory, *options))
    row = {heading: parse_number(cell) for heading, (cell,) in columns}
    assert (row["particles"], row["tiles"]) == (2**3 * 13_000, 2**3)
    number_density = SURVEY_FUNCTION.cumulative(-19, redshift=0)
    assert row["galaxies"] == pytest.approx(number_density * 88**3, rel=0.05)
    assert min(row["peak memory, GB"], row["peak disk, GB"]) > 0


@pytest.mark.emulated
@pytest.mark.usefixtures("emulated_cupy")  # for its skip without a compiler
def test_pipeline_measures_every_target(run_script, data_directory):
    parts = "--only emulator cpu halos".split()
    (columns,) = parse_tables(run_script("pipeline", "--data", data_directory, *parts))
    names, cells = (dict(columns)[heading] for heading in ("measurement", "result"))
    results = {name: float(cell.split()[0]) for name, cell in zip(names, cells, strict=True)}
    assert len(results) == 10
    assert results["Bytes uploaded per particle"] > 12  # the positions
    assert results["Scratch bytes per particle, in memory"] > 4  # R_delta
    assert results["Launches of the project's kernels"] > 8  # the tiles


def test_mesh_pairs_share_their_phases_and_are_simulated_once(run_script, tmp_path):
    arguments = tmp_path, "--side", 32, "--seeds", 1, "--backend", "cpu"
    assert len(re.findall(r"\.h5: [1-9]\d* groups", run_script("mesh_pairs", *arguments))) == 6
    assert run_script("mesh_pairs", *arguments) == ""
    store = PairStore(tmp_path, 32, CPU_BACKEND)
    assert [round(store.read_pair(1, z)[0].redshift, 1) for z in (0.0, 1.0)] == [0, 1]
    low, high = store.read_pair(1, 0.0)
    assert np.linalg.norm(low.position[0] - high.position, axis=1).min() < 1
    assert len(store.read_particles(1, "high")) == pytest.approx(16**3, rel=0.05)


@pytest.fixture(scope="module")
def pair_arguments(tmp_path_factory):
    """The arguments for mesh snapshots of seed 1, and of seed 2, which is their mirror image."""
    directory, side = tmp_path_factory.mktemp("pairs"), 64
    for resolution, size in ("low", side // 2), ("high", side):
        meshes = {"mesh_size": 2 * side, "noise_size": side}
        particles = simulate_particles(
            particles_per_axis=size, box_size=31.25, step_count=6, **meshes
        )
        for redshift in REDSHIFTS:
            for seed, step in (1, 1), (2, -1):
                columns = {n: getattr(particles, n)[:, ::step] for n in ("position", "velocity")}
                path = directory / f"seed{seed}_z{redshift}_{resolution}.hdf5"
                write_snapshot(replace(particles, redshift=redshift, **columns), path)
    return directory, "--snapshots", directory, "--side", side, "--backend", "cpu"


def test_correction_is_evaluated_on_another_seed_and_epoch(run_script, pair_arguments, monkeypatch):
    monkeypatch.setattr("addgals_gpu.correction.training._MIN_MATCH_COUNT", 5)
    monkeypatch.setattr(
        "bench.correction.monitor_command", lambda *arguments: (*run_in_process(*arguments), 0)
    )
    output = run_script("correction", *pair_arguments)
    assert "Seed 2, trained on (1,)" in output
    assert "z = 0.5, not trained on" in output
    _, counts, clustering, single_pairs, galaxies, memory = map(dict, parse_tables(output))
    assert single_pairs["seed"] == ("1", "2")
    assert set(counts["abundance matching"]) == {"+0.0"}
    assert set(clustering["space"]) == {"real", "redshift"}
    assert abs(float(galaxies["high-resolution halos"][0].split()[0].replace("−", "-"))) < 5
    assert memory["command"] == ("correct train", "correct apply")
    with pytest.raises(SystemExit):
        run_script("correction", *pair_arguments, "--test-seeds", 1)


def test_gadget_pair_has_its_known_counts(run_script, pair_arguments, real_data):
    output = run_script("gadget_pair", *pair_arguments, "--data", real_data)
    counts, _, _ = map(dict, parse_tables(output))
    assert sum(map(int, counts["Gadget-4"][:4])) == 1952  # as in Gadget-4's own list of groups


def test_pooled_error_is_the_standard_error_of_all_regions():
    regions = np.random.default_rng(0).normal(size=(3, 8))
    boxes = (Estimate(build_jackknife_stack(sums)) for sums in regions)
    pooled = pool_estimates(boxes)
    assert pooled.value == pytest.approx(regions.sum())
    assert pooled.error == pytest.approx(np.sqrt(regions.size - 1) * regions.std())


def test_gpu_check_reports_a_missing_gpu(run_script, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SystemExit, match=r"^error: .*CuPy"):
        run_script("gpu_check")


@pytest.mark.parametrize("name", [name for name in SOURCES if name not in ("__main__", "tools")])
def test_every_benchmark_has_a_tiny_size_and_is_run(name):
    module = importlib.import_module(f"bench.{name}")
    if (hasattr(module, "start_table") or name in SCRIPTS) and name not in UNSIZED_SCRIPTS:
        assert "select_size(" in SOURCES[name]
    if name not in SCRIPTS:
        for function_name, function in inspect.getmembers(module, inspect.isfunction):
            if "start_table" in function.__code__.co_names and not function_name.startswith("_"):
                assert function in SUITES.values()


def test_full_size_is_the_default(monkeypatch):
    monkeypatch.delenv("ADDGALS_BENCH_TINY", raising=False)
    assert select_size(100, tiny=1) == 100


def test_missing_peer_is_reported_and_installed_peer_is_timed():
    assert format_ratio(time_peer("absent_peer.submodule", math.sqrt, 4)[0], 1.0) == NOT_INSTALLED
    assert time_peer("math", math.sqrt, 4)[1] == 2
