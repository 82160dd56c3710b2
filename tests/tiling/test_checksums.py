"""Damaged scratch records are recomputed, and damaged intermediate files are not reused."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import addgals_gpu as ag
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.io.checksums import CHECKSUM
from addgals_gpu.io.hints import NO_HINTS
from addgals_gpu.io.simulations.lightcone_file import FINGERPRINT_ATTRIBUTE
from addgals_gpu.pipeline import output
from addgals_gpu.tiling import checkpoints
from addgals_gpu.tiling.checkpoints import DiskStore
from addgals_gpu.tiling.resources import MemoryBudget
from tests.support.command_cases import TRAINED_MODEL, run_command
from tests.support.galaxies import assert_same_catalogs, thin_particles

RECORD = {"position": np.arange(300, dtype=np.float32).reshape(-1, 3), "id": np.arange(1, 101)}


@pytest.fixture
def small_block_store(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(checkpoints, "_VERIFIED_BYTES", 256)
    (store := DiskStore(tmp_path)).put("tile", RECORD)
    return store


@pytest.fixture
def input_files(simulation, tmp_path, monkeypatch):
    write_snapshot(thin_particles(simulation[0], 8), tmp_path / "snapshot.hdf5")
    write_halo_list(simulation[1], tmp_path / "halos.list")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)


@given(st.integers(0, 100), st.integers(0, 100), st.sampled_from(list(RECORD)))
def test_partial_read_returns_the_rows(small_block_store, first, second, column):
    start, stop = sorted([first, second])
    actual = small_block_store.read_segments([("tile", start, stop)], column)
    assert_array_equal(actual, RECORD[column][start:stop], strict=True)


def test_every_changed_byte_is_detected(small_block_store, tmp_path):
    original = (path := tmp_path / "tile.addgals").read_bytes()
    assert small_block_store.is_intact("tile")
    with path.open("r+b") as file:
        for offset, byte in enumerate(original):
            os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
            assert not small_block_store.is_intact("tile"), offset
            os.pwrite(file.fileno(), bytes([byte]), offset)
    (tmp_path / "other.addgals").write_bytes(original)
    assert not small_block_store.is_intact("other")


def test_read_verifies_only_its_own_blocks(small_block_store, tmp_path):
    path = tmp_path / "tile.addgals"
    path.write_bytes(path.read_bytes().replace(RECORD["id"][50].tobytes(), bytes(8)))
    assert small_block_store.read_segments([("tile", 0, 40)], "id").tolist() == list(range(1, 41))
    with pytest.raises(ag.InputError, match="damaged"):
        small_block_store.read_segments([("tile", 50, 51)], "id")


@pytest.mark.parametrize(
    "command",
    [
        "populate snapshot.hdf5 --halos halos.list --model model.h5",
        "populate cone.h5",
        "density snapshot.hdf5 --halos halos.list",
        "fof snapshot.hdf5",
    ],
)
def test_resume_recomputes_each_kind_of_damaged_record(input_files, monkeypatch, command):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(MemoryBudget, "get_record_limits", lambda *_: (0, 0))  # all are written
    shutil.copy(TRAINED_MODEL, "model.h5")
    extent = {"z_max": 0.01, "footprint": "ra=0:90,dec=0:90", "buffer": 8}
    ag.build_lightcone("snapshot.hdf5", "cone.h5", halos="halos.list", **extent)
    command += " --tile-size 33 --workers 1 --backend cpu --overwrite -o out.h5"
    with monkeypatch.context() as patch:
        patch.setattr(output, "write_chunks", interrupt)
        assert run_command(command)[0] == 130
    shutil.copytree("out.h5.work", "finished")
    assert run_command(command)[0] is None
    expected = ag.read_catalog("out.h5")
    paths = sorted(Path("finished").glob("*.addgals"), key=lambda path: path.stat().st_size)
    largest_by_stage = {path.stem.split("-")[1]: path for path in paths}
    assert len(largest_by_stage) >= 3
    for path in largest_by_stage.values():
        shutil.copytree("finished", "out.h5.work")
        with Path("out.h5.work", path.name).open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"\xa5" * 4096)
        error, _, log = run_command(command)
        assert error is None
        assert log.count("fails its checksum") == log.count(f"{path.name} fails") == 1
        assert_same_catalogs(ag.read_catalog("out.h5"), expected)


@pytest.mark.parametrize(
    "simulation_keys",
    [
        "particles: snapshot.hdf5, halos: cached.h5, fof: true",
        "particles: cached.h5, z_max: 0.01, build: {snapshots: snapshot.hdf5, halos: halos.list}",
    ],
)
def test_run_does_not_reuse_a_damaged_intermediate_file(input_files, simulation_keys):
    def run_again(**options):
        Path("out.h5").unlink(missing_ok=True)
        ag.run("run.yaml", backend="cpu", **options)
        return ag.read_catalog("out.h5"), Path("cached.h5").stat().st_mtime_ns

    Path("run.yaml").write_text(f"output: out.h5\nsimulations: {{{simulation_keys}}}")
    expected, modification_time = run_again()
    assert run_again()[1] == modification_time
    with h5py.File("cached.h5", "r+") as file:
        file["position"][:9] = 0
    with pytest.raises(ag.InputError, match=r"cached\.h5 fails its checksum.*--overwrite"):
        run_again()
    assert_same_catalogs(run_again(overwrite=True)[0], expected)
    with h5py.File("cached.h5", "r+") as file:
        del file.attrs[CHECKSUM]  # as in the files of earlier releases
    modification_time = Path("cached.h5").stat().st_mtime_ns
    assert run_again()[1] == modification_time


@pytest.mark.parametrize("name", ["groups.fits", "groups.parquet"])
def test_checksum_of_halos_is_valid_in_other_formats(input_files, name):
    simulation_keys = f"particles: snapshot.hdf5, halos: {name}, fof: {{grid_densities: true}}"
    Path("run.yaml").write_text(f"output: out.h5\nsimulations: {{{simulation_keys}}}")
    ag.run("run.yaml", backend="cpu")
    assert f"Using {name}" in run_command("run run.yaml --overwrite")[2]


def test_halos_of_other_options_are_replaced_only_with_overwrite(input_files):
    snapshot, options = Path("snapshot.hdf5"), {"linking": 0.2, "min_members": 8}
    inputs = checkpoints.compute_file_digest(ag.open_particles(snapshot).files), NO_HINTS
    digest = checkpoints.compute_digest([*inputs, options | {"grid_densities": False}])
    run_command(f"fof {snapshot} -o groups.h5 --no-particle-features")
    with h5py.File("groups.h5", "r+") as file:
        file.attrs[FINGERPRINT_ATTRIBUTE] = digest
    simulation_keys = f"particles: {snapshot}, halos: groups.h5, fof: true"
    Path("run.yaml").write_text(f"output: out.h5\nsimulations: {{{simulation_keys}}}")
    stored = Path("groups.h5").read_bytes()
    with pytest.raises(ag.InputError, match="--overwrite to replace it, or remove the key fof"):
        ag.run("run.yaml", backend="cpu")
    assert Path("groups.h5").read_bytes() == stored
    ag.run("run.yaml", overwrite=True, backend="cpu")
    assert "enclosed_100" in ag.read_halos("groups.h5").properties
