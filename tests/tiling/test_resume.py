"""Workers, MPI, memory limits, and runs that are interrupted and resumed."""

import importlib
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import addgals_gpu as ag
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.pipeline.density import run_density
from addgals_gpu.pipeline.populate import SimulationInput, create_populate_config, run_populate
from addgals_gpu.tiling import checkpoints, executors, resources
from addgals_gpu.tiling.checkpoints import DiskStore
from addgals_gpu.tiling.grid import Grid
from addgals_gpu.tiling.resources import ResourceEstimate, RunOptions, parse_bytes
from addgals_gpu.tiling.scheduler import configure_worker_pool
from tests.support.galaxies import assert_same_catalogs, thin_particles
from tests.support.interrupts import stop_at
from tests.support.models import TRAINED

POPULATE = "populate snapshot.hdf5 --halos halos.list --tile-size 12 --backend cpu -o out.h5"
GRID = Grid(0, 1000, 4, True)
COMMAND = [sys.executable, "-m", "addgals_gpu", *POPULATE.split()]


@pytest.fixture(autouse=True)
def input_files(simulation, tmp_path, monkeypatch):
    write_snapshot(thin_particles(simulation[0], 8), tmp_path / "snapshot.hdf5")
    write_halo_list(simulation[1], tmp_path / "halos.list")
    monkeypatch.chdir(tmp_path)


def populate_in_memory(tile_size=12, **options):
    particles, halos = ag.read_particles("snapshot.hdf5"), ag.read_halos("halos.list")
    return ag.populate(particles, halos, tile_size=tile_size, backend="cpu", **options)


def assert_finished(expected):
    actual = ag.read_catalog("out.h5")
    assert_same_catalogs(actual, replace(expected, attrs=expected.attrs | {"format_version": 1}))
    assert sorted(os.listdir()) == ["halos.list", "out.h5", "snapshot.hdf5"]


def run_populate_on_files(restart=False, **settings):
    options = RunOptions(workers=1, restart=restart, backend="cpu")
    simulation = SimulationInput(Path("snapshot.hdf5"), Path("halos.list"))
    run_populate(
        [simulation],
        Path("out.h5"),
        options,
        create_populate_config(**{"tile_size": 23} | settings),
    )


def run_density_on_files():
    paths = map(Path, ["snapshot.hdf5", "halos.list", "out.h5"])
    run_density(*paths, RunOptions(workers=1, backend="cpu"), delta_mass=1e13, tile_size=23)


def list_records():
    """Return the modification times of the records, except margins, which a run deletes early."""
    paths = Path("out.h5.work").glob("*.addgals")
    return {
        p.name: p.stat().st_mtime_ns for p in paths if not re.search(r"\.part|-margin-", p.name)
    }


def start_command(*options, min_record_count):
    """Start the command, and return its process once `min_record_count` records exist."""
    process = subprocess.Popen([*COMMAND, *options], stderr=subprocess.PIPE, text=True)
    while process.poll() is None and len(list_records()) < min_record_count:
        time.sleep(0.002)
    assert process.poll() is None, process.stderr.read()
    return process


def test_two_workers_match_the_in_memory_catalogue(monkeypatch):
    stop_at(monkeypatch, "box-keys-5")  # another process must then recognise the model
    with pytest.raises(KeyboardInterrupt):
        run_populate_on_files(model=TRAINED)
    options = "--workers", "2", "--tile-size", "23", "--model", TRAINED.files[0]
    result = subprocess.run([*COMMAND, *options], capture_output=True, text=True)
    assert "Resuming" in result.stderr
    assert_finished(populate_in_memory(23, model=TRAINED))


def test_importing_hdf5plugin_does_not_prevent_a_resume(monkeypatch):
    importlib.import_module("hdf5plugin")
    expected = checkpoints.compute_digest(ag.open_particles("snapshot.hdf5"))
    monkeypatch.delitem(sys.modules, "hdf5plugin")
    assert checkpoints.compute_digest(ag.open_particles("snapshot.hdf5")) == expected


def test_mpi_matches_the_in_memory_catalogue():
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or pytest.skip("no MPI")
    ranks = [mpiexec, "-n", "3", sys.executable, "-m", "mpi4py.futures", *COMMAND[1:]]
    result = subprocess.run(ranks, capture_output=True, text=True, timeout=300)
    assert "64 tile(s), 2 at a time" in result.stderr
    assert_finished(populate_in_memory())


def test_user_executor_matches_the_in_memory_catalogue(tmp_path):
    class CountingExecutor(ThreadPoolExecutor):
        tasks = 0

        def submit(self, *arguments):
            self.tasks += 1
            return super().submit(*arguments)

    reader, halos = ag.open_particles("snapshot.hdf5"), ag.read_halos("halos.list")
    with CountingExecutor(3) as pool:
        actual = ag.populate(reader, halos, tile_size=23, executor=pool, scratch=".", backend="cpu")
    assert pool.tasks == 6 * 8  # stages, with the cell counts of the default model
    assert_same_catalogs(actual, populate_in_memory(23))
    assert sorted(os.listdir()) == ["halos.list", "snapshot.hdf5"]


def test_a_script_needs_no_main_guard():
    Path("script.py").write_text(
        "import addgals_gpu as ag\n"
        "print('started', flush=True)\n"
        "particles, halos = ag.read_particles('snapshot.hdf5'), ag.read_halos('halos.list')\n"
        "print(ag.populate(particles, halos, tile_size=23, workers=2)['particle_id'].sum())\n"
    )
    output = subprocess.check_output([sys.executable, "script.py"], text=True, timeout=300)
    assert output.split() == ["started", str(populate_in_memory(23)["particle_id"].sum())]


def test_killed_run_resumes_without_repeating_tasks():
    expected, finished = populate_in_memory(), {}
    rng = random.Random(5)
    for first, last in (1, 7), (15, 55), (70, 90):  # twice in pass one, and then in pass two
        process = start_command(min_record_count=rng.randint(first, last))
        process.kill()
        process.communicate()
        assert not Path("out.h5").exists()
        assert finished.items() < list_records().items()
        finished = list_records()
    result = subprocess.run(COMMAND, capture_output=True, text=True)
    done = re.search(r"Placing galaxies: (\d+) of 64 are already done", result.stderr)
    assert int(done[1]) == sum("galaxies" in name for name in finished)
    assert_finished(expected)


def test_dead_worker_is_an_error_and_workers_exit_with_their_parent():
    def list_workers(process):
        children = psutil.Process(process.pid).children()
        return [child for child in children if "LokyProcess" in " ".join(child.cmdline())]

    process = start_command("--workers", "2", min_record_count=12)
    list_workers(process)[0].send_signal(signal.SIGKILL)
    lines = process.communicate()[1].splitlines()
    assert (process.returncode, "Traceback" in "".join(lines)) == (1, False)
    assert re.match(r"error: a worker died.*Finished work is kept in .*out.h5.work", lines[-1])
    finished = list_records()

    process = start_command("--workers", "2", min_record_count=len(finished) + 3)
    orphans = list_workers(process)
    process.kill()
    process.communicate(timeout=30)  # returns when the workers have closed the pipe too
    assert len(orphans) == 2
    assert finished.items() < list_records().items()
    run_populate_on_files(tile_size=12)
    assert_finished(populate_in_memory())


def test_full_disk_is_an_error_that_retains_checkpoints(monkeypatch):
    stop_at(monkeypatch, "box-galaxies-40")
    with pytest.raises(KeyboardInterrupt):
        run_populate_on_files(tile_size=12)
    finished = list_records()
    result = subprocess.run(
        COMMAND,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert re.search(r"error: cannot write to .*: File too large. Finished work", result.stderr)
    assert list_records() == finished
    run_populate_on_files(tile_size=12)
    assert_finished(populate_in_memory())


def test_rejects_insufficient_disk_space_at_the_start(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e5))
    with pytest.raises(ag.InputError, match=r"the run needs .* MB .* which has 0.1 MB"):
        run_populate_on_files()
    assert not Path("out.h5.work").exists()


def reset_modification_time(name):
    os.utime(name, ns=(0, 0))


def remove_last_halo():
    Path("halos.list").write_text("".join(Path("halos.list").read_text().splitlines(True)[:-1]))


@pytest.mark.parametrize(
    ("settings", "change", "changed_names"),
    [
        ({"seed": 1}, None, "seed"),
        ({"mag_limit": -20}, None, "mag_limit"),
        ({"model": "buzzard-2016"}, None, "model, method, luminosity_function"),
        ({"tile_size": 15}, None, "tile_size"),
        ({}, lambda: reset_modification_time("snapshot.hdf5"), "the particle files"),
        ({}, remove_last_halo, "the halos"),
    ],
)
def test_resume_rejects_a_changed_fingerprint(monkeypatch, settings, change, changed_names):
    stop_at(monkeypatch, "box-galaxies-3")
    with pytest.raises(KeyboardInterrupt):
        run_populate_on_files()
    finished = list_records()
    change and change()
    with pytest.raises(ag.InputError, match=f"differs in: {changed_names}. .*--restart"):
        run_populate_on_files(**settings)
    assert list_records() == finished
    run_populate_on_files(restart=True, **settings)
    assert_finished(populate_in_memory(**{"tile_size": 23} | settings))


def test_density_resumes(monkeypatch):
    stop_at(monkeypatch, "box-density-5")
    with pytest.raises(KeyboardInterrupt):
        run_density_on_files()
    stop_at(monkeypatch, next(name for name in list_records() if "density" in name).split(".")[0])
    run_density_on_files()
    input_files = ag.read_particles("snapshot.hdf5"), ag.read_halos("halos.list")
    assert_finished(ag.measure_density(*input_files, delta_mass=1e13))


def test_run_interrupted_during_cleanup_only_finishes_the_cleanup(monkeypatch):
    def remove_some_and_interrupt(files):
        for path in list(files)[:5]:
            path.unlink(missing_ok=True)
        if Path("out.h5").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(checkpoints, "_remove_files", remove_some_and_interrupt)
        run_populate_on_files()
    monkeypatch.setattr(DiskStore, "put", None)
    run_populate_on_files()
    assert_finished(populate_in_memory(23))


def test_single_tile_run_detects_an_earlier_work_directory(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        stop_at(patch, "box-keys-3")
        run_populate_on_files()
    with pytest.raises(ag.InputError, match="differs in: tile_size"):
        run_populate_on_files(tile_size=45)
    run_populate_on_files(tile_size=45, restart=True)
    assert_finished(populate_in_memory(tile_size=45))


def test_rejects_a_concurrent_run_and_preserves_other_files(tmp_path):
    work_directory = tmp_path / "out.h5.work"
    with checkpoints.open_work_directory(work_directory, {}, restart=False) as store:
        store.put("tile", {})
        with pytest.raises(ag.InputError, match="another run is using it"):
            run_populate_on_files(restart=True)
        assert "tile" in store
        (work_directory / "notes.txt").write_text("mine")
    assert os.listdir(work_directory) == ["notes.txt"]
    with pytest.raises(ag.InputError, match="other files are in it"):
        run_populate_on_files(restart=True)
    assert os.listdir(work_directory) == ["notes.txt"]


@pytest.fixture
def small_process(monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=0))


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        ("99GB", ("processes", 8)),
        (4.1, ("processes", 3)),
        ("2.4G", ("threads", 2)),
        (2, ("threads", 1)),
    ],
)
def test_memory_limits_the_workers(small_process, memory, expected):
    estimate = ResourceEstimate(GRID, 64, 10**9, lambda _: 1e9, 0, 0, 0, True)
    actual = configure_worker_pool([estimate], RunOptions(workers=8, memory=memory, backend="cpu"))
    assert (actual.kind, actual.concurrency) == expected


@pytest.mark.parametrize(("memory", "on_disk"), [(50, False), (40, True)])
def test_tiles_of_arrays_go_to_disk_if_a_copy_does_not_fit(small_process, memory, on_disk):
    estimate = ResourceEstimate(GRID, 64, 10**9, lambda _: 1e9, 4e10, 0, 0, False)
    pool = configure_worker_pool([estimate], RunOptions(workers=1, memory=memory, backend="cpu"))
    assert pool.on_disk == on_disk
    assert pool.budget.get_available_bytes(0) == (39.75e9 if on_disk else 9.75e9)


def test_too_little_memory_names_a_tile_size_that_fits(small_process, monkeypatch):
    monkeypatch.setattr(resources, "PROCESS_BYTES", 1_000_000)
    with pytest.raises(ag.InputError, match=r"a tile of 45 Mpc/h needs .* would fit") as error:
        populate_in_memory(None, memory="2MB")
    size = float(re.search(r"--tile-size ([\d.]+)", str(error.value))[1])
    assert_same_catalogs(populate_in_memory(size, memory="2MB"), populate_in_memory(size))


def test_rejects_an_oversized_tile_before_loading_it(small_process, monkeypatch, simulation):
    monkeypatch.setattr(resources, "PROCESS_BYTES", 1_000_000)
    crowded = replace(simulation[0], position=simulation[0].position / 5)
    with pytest.raises(ag.InputError, match="the fullest tile") as error:
        ag.measure_density(crowded, tile_size=12, memory="6MB")
    memory = re.search(r"--memory (\w+)", str(error.value))[1]
    assert len(ag.measure_density(crowded, tile_size=12, memory=memory)) == len(crowded)


def test_workers_are_assigned_gpus_round_robin(emulated_cupy, monkeypatch):
    device_indices = []
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDeviceCount=lambda: 3, memGetInfo=lambda: (1.5e9, 2e9)),
        Device=lambda index: SimpleNamespace(use=lambda: device_indices.append(index)),
    )
    monkeypatch.setattr(emulated_cupy, "cuda", cuda)
    with ThreadPoolExecutor(1) as thread:  # the number of kernel threads is set for each thread
        list(thread.map(lambda index: executors._configure_worker(index, 6, 64, True), range(6)))
    assert device_indices == [0, 1, 2, 0, 1, 2]
    for size, concurrency in (0.5e9, 6), (1e9, 3):
        estimate = ResourceEstimate(GRID, 64, 0, lambda _, s=size: s, 0, 0, 0, True)
        assert (
            configure_worker_pool([estimate], RunOptions(memory=99, backend="gpu")).concurrency
            == concurrency
        )


def test_parse_bytes():
    assert [parse_bytes(size) for size in ("8GB", 8, "500 m", "1.5GiB")] == [
        8e9,
        8e9,
        5e8,
        1.5 * 2**30,
    ]
    for size in "lots", "-1", "0", "1..2G", "nan":
        with pytest.raises(ag.InputError, match="the memory"):
            parse_bytes(size)
