"""A large snapshot's halos are read in a thread while its particles are sorted."""

import itertools
import os
import shutil
import threading
import time
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest

import addgals_gpu as ag
from addgals_gpu import progress
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.pipeline import populate
from addgals_gpu.pipeline.populate import SimulationInput, create_populate_config, run_populate
from addgals_gpu.tiling import partition, resources
from addgals_gpu.tiling.checkpoints import DiskStore
from addgals_gpu.tiling.pending_input import PendingInput
from addgals_gpu.tiling.resources import RunOptions
from tests.support.galaxies import assert_same_catalogs, thin_particles
from tests.support.interrupts import stop_at

INPUT_FILES = ["halos.list", "snapshot.hdf5"]
TIMEOUT_SECONDS = 60
READ_HOSTS, SORT_CHUNK = populate.read_hosts, partition._ChunkSorter.sort_chunk


@pytest.fixture(autouse=True)
def input_files(simulation, tmp_path, monkeypatch):
    write_snapshot(thin_particles(simulation[0], 16), tmp_path / "snapshot.hdf5")
    write_halo_list(simulation[1], tmp_path / "halos.list")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(populate, "_MIN_BACKGROUND_PARTICLE_COUNT", 0)


def run_command(output="out.h5", hints=None, **options):
    paths = Path("snapshot.hdf5"), Path("halos.list")
    config = create_populate_config(tile_size=23, model="buzzard-2016")
    simulation = SimulationInput(*paths, hints=hints or ag.Hints())
    run_populate([simulation], Path(output), RunOptions(backend="cpu", **options), config)


def assert_matches_foreground_run():
    run_command("expected.h5", memory="100GB")
    assert_same_catalogs(ag.read_catalog("out.h5"), ag.read_catalog("expected.h5"))


def test_halos_are_read_during_the_sort_and_then_count_as_used_memory(monkeypatch):
    is_sorting, reserved = threading.Event(), []

    def sort_chunk(*arguments):
        is_sorting.set()
        return SORT_CHUNK(*arguments)

    def read_hosts(*arguments, **options):
        assert is_sorting.wait(TIMEOUT_SECONDS)
        return READ_HOSTS(*arguments, **options)

    monkeypatch.setattr(partition._ChunkSorter, "sort_chunk", sort_chunk)
    monkeypatch.setattr(populate, "read_hosts", read_hosts)
    monkeypatch.setattr(resources.MemoryBudget, "reserve_bytes", lambda _, n: reserved.append(n))
    run_command()
    assert reserved == [pytest.approx(61 * len(READ_HOSTS("halos.list")), rel=0.02)]
    assert_matches_foreground_run()


@pytest.mark.parametrize("options", [{"memory": "100GB"}, {"dry_run": True}])
def test_halos_are_read_first_if_their_memory_must_be_known(monkeypatch, options):
    threads = []

    def read_hosts(*arguments, **options):
        threads.append(threading.current_thread())
        raise ag.InputError("stop")

    monkeypatch.setattr(populate, "read_hosts", read_hosts)
    with pytest.raises(ag.InputError, match="stop"):
        run_command(**options)
    assert threads == [threading.current_thread()]


def test_invalid_halos_stop_the_sort_and_leave_no_files(monkeypatch):
    with Path("halos.list").open("a") as file:
        file.write("1 2 3\n")
    poll_result, poll_count = PendingInput.poll_result, itertools.count()

    def poll_after_loading(pending):
        wait([pending._future], TIMEOUT_SECONDS)
        next(poll_count)
        poll_result(pending)

    monkeypatch.setattr(PendingInput, "poll_result", poll_after_loading)
    with pytest.raises(ag.InputError, match=r"halos\.list: line \d+ has 3 values, [^.]*$"):
        run_command()
    assert next(poll_count) == 1  # of 8 chunks
    assert sorted(os.listdir()) == INPUT_FILES


@pytest.mark.parametrize(
    ("hints", "message"),
    [({"mass_definition": "500c"}, "500c"), ({"length_unit": "kpc/h"}, "contradicts")],
)
def test_hints_are_validated_against_both_inputs(hints, message):
    with pytest.raises(ag.InputError, match=message):
        run_command(hints=ag.Hints(**hints))
    assert sorted(os.listdir()) == INPUT_FILES


def test_resume_detects_changed_halos(monkeypatch, simulation):
    stop_at(monkeypatch, "box-keys-5")
    with pytest.raises(KeyboardInterrupt):
        run_command()
    Path("halos.list").rename("original.list")
    write_halo_list(simulation[1][::2], Path("halos.list"))
    with pytest.raises(ag.InputError, match=r"differs in: the halos\."):
        run_command()
    Path("original.list").replace("halos.list")
    monkeypatch.setattr(DiskStore, "put", record_names(stored := [], DiskStore.put))
    run_command()
    assert 0 < sum("keys" in name for name in stored) < 8
    assert_matches_foreground_run()


def record_names(names, put):
    def put_and_record(store, name, *arguments, **options):
        names.append(name)
        put(store, name, *arguments, **options)

    return put_and_record


def test_interrupt_cancels_the_reader_and_discards_its_records(monkeypatch):
    def read_endlessly(*arguments, **options):
        with progress.track_step("Reading halos") as advance:
            for _ in range(1000 * TIMEOUT_SECONDS):
                time.sleep(0.001)
                advance(1)
        timeouts.append(True)

    def interrupt(sorter, start, stop):
        if start:
            return SORT_CHUNK(sorter, start, stop)
        DiskStore(Path("out.h5.work")).put("box-keys-0", {"r_delta": np.zeros(1)})
        shutil.copytree("out.h5.work", "killed", dirs_exist_ok=True)  # as SIGKILL would leave it
        raise KeyboardInterrupt

    timeouts = []
    with monkeypatch.context() as patch:
        patch.setattr(populate, "read_hosts", read_endlessly)
        patch.setattr(partition._ChunkSorter, "sort_chunk", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_command()
    assert not timeouts
    assert sorted(os.listdir()) == ["halos.list", "killed", "snapshot.hdf5"]
    Path("killed").rename("out.h5.work")
    run_command()
    assert_matches_foreground_run()
