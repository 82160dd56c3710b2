"""Native halo files, the command that writes them, and their masses."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import addgals_gpu as ag
from addgals_gpu.demo.files import write_snapshot
from addgals_gpu.halos.catalogs import create_halo_catalog
from addgals_gpu.halos.masses import select_hosts
from addgals_gpu.io.catalogs.files import write_catalog
from addgals_gpu.io.simulations.halos import open_halo_catalog, write_halos
from addgals_gpu.pipeline.fof import run_fof
from addgals_gpu.simulation import attach_snapshot_header
from addgals_gpu.tiling.checkpoints import DiskStore
from addgals_gpu.tiling.resources import RunOptions
from tests.support import clouds
from tests.support.groups import assert_same_halos, create_snapshot
from tests.support.interrupts import stop_at


@pytest.fixture
def halos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_snapshot(create_snapshot(clouds.draw_clustered, 3000), Path("snapshot.hdf5"))
    return ag.find_groups(ag.read_particles("snapshot.hdf5"), min_members=3, backend="cpu")


@pytest.mark.parametrize("name", ["a.h5", "a.fits", "a.parquet"])
def test_halos_round_trip_in_full_and_in_chunks(halos, name):
    without_header = replace(
        halos, cosmology=None, redshift=None, particle_mass=None, radius=halos.mass
    )
    without_velocities = replace(halos, velocity=0 * halos.velocity, has_velocities=False)
    for expected in halos[:0], without_header, without_velocities, halos:
        create_chunks = [expected[:3], expected[3:]].copy
        catalog = create_halo_catalog(expected, len(expected), create_chunks, {"note": "kept"})
        write_halos(catalog, name, overwrite=True)
        assert_same_halos(ag.read_halos(name), expected)
    file = open_halo_catalog(name)
    assert (file.row_count, len(file.schema), file.attrs["note"]) == (len(halos), 0, "kept")
    for start, chunk in zip(range(0, len(halos), 7), file.iter_chunks(7), strict=True):
        assert_same_halos(chunk, halos[start : start + 7])
    with pytest.raises(ag.InputError, match="exists"):
        write_halos(halos, name)


def test_error_names_a_galaxy_or_corrupt_catalogue(halos):
    write_catalog(ag.Catalog({"id": np.arange(3)}, {"kind": "galaxies"}), "galaxies.h5")
    with pytest.raises(ag.InputError, match=r"galaxies\.h5 contains galaxies, not halos"):
        open_halo_catalog("galaxies.h5")
    for name in "mass", "t/|u|":
        with pytest.raises(ag.InputError, match="cannot be named"):
            write_halos(replace(halos, properties={name: halos.mass}), "a.h5")
    write_halos(halos, "a.h5")
    with h5py.File("a.h5", "r+") as file:
        file["disp_v"][2] = np.nan
    with pytest.raises(ag.InputError, match=r"a\.h5: disp_v has a NaN"):
        list(open_halo_catalog("a.h5").iter_chunks())
    with h5py.File("a.h5", "r+") as file:
        del file["mass"]
    with pytest.raises(ag.InputError, match=r"a\.h5 has no column mass"):
        open_halo_catalog("a.h5")


def test_halos_without_a_box_must_fill_that_of_the_particles():
    particles = create_snapshot(clouds.draw_uniform, 200)
    halos = replace(ag.find_groups(particles, min_members=1, backend="cpu"), box_size=None)
    assert attach_snapshot_header(halos, particles).box_size == clouds.BOX
    assert (
        len(attach_snapshot_header(replace(halos, position=halos.position / 2)[:99], particles))
        == 99
    )
    for factor in 0.7, 1.4:
        with pytest.raises(ag.InputError, match="an extent of"):
            attach_snapshot_header(replace(halos, position=factor * halos.position), particles)


def test_interrupted_fof_search_resumes(halos, monkeypatch):
    def run_search(min_members=3):
        options = RunOptions(workers=1, backend="cpu")
        paths = Path("snapshot.hdf5"), Path("out.h5")
        run_fof(*paths, options, min_members=min_members, tile_size=5)

    stop_at(monkeypatch, "box-faces-5")
    with pytest.raises(KeyboardInterrupt):
        run_search()
    with pytest.raises(ag.InputError, match="min_members"):
        run_search(4)
    put, record_names = DiskStore.put, []
    monkeypatch.setattr(DiskStore, "put", lambda *args: record_names.append(args[1]) or put(*args))
    run_search()
    assert "box-faces-5" in record_names
    assert not [name for name in record_names if re.search(r"groups-\d+$|chunk", name)]
    assert_same_halos(ag.read_halos("out.h5"), halos)
    assert sorted(os.listdir()) == ["out.h5", "snapshot.hdf5"]


def test_fof_command_runs_with_two_workers(halos):
    def run_fof_command(options):
        command = [sys.executable, "-m", "addgals_gpu", "fof", "snapshot.hdf5", *options.split()]
        return subprocess.run(command, capture_output=True, text=True)

    assert (
        run_fof_command(
            "--min-members 3 --tile-size 4 --workers 2 --backend cpu -o out.h5"
        ).returncode
        == 0
    )
    assert_same_halos(ag.read_halos("out.h5"), halos)
    rejected = run_fof_command("--overwrite -o snapshot.hdf5")
    assert rejected.returncode != 0
    assert "the file is an input" in rejected.stderr


def test_groups_are_converted_for_populate(simulation):
    particles = simulation[0]
    halos = ag.find_groups(particles, backend="cpu")
    galaxies = ag.populate(particles, halos, min_halo_mass=1e13, backend="cpu")
    centrals = galaxies[galaxies["central"]]
    assert len(centrals) > 10
    assert_array_equal(centrals["position"], halos.position[centrals["halo_id"]])
    assert_allclose(centrals["halo_mass"] / halos.mass[centrals["halo_id"]], 0.85, atol=0.03)
    # MultiDark links at 0.17 to find virial masses.
    shorter = select_hosts(replace(halos, mass_definition="fof0.17"), "vir")
    assert_allclose(shorter.mass, halos.mass, rtol=0.06)
    with pytest.raises(ag.InputError, match="cannot be converted"):
        select_hosts(replace(halos, mass_definition="fof0.02"), "vir")
    for definition in "fof0.0", "fof2", "FoF":
        with pytest.raises(ag.InputError, match="not known"):
            replace(halos, mass_definition=definition)


@pytest.mark.parametrize(
    ("index", "scale", "tolerance"),
    [(3, "1.00000", 0.05), (1, "0.67212", 0.05), (0, "0.49513", 0.1)],
)
def test_converted_masses_have_rockstars_abundance(real_data, index, scale, tolerance):
    particles = ag.read_particles(real_data / f"nbody/low/snapdir_00{index}")
    actual = select_hosts(ag.find_groups(particles, min_members=50, backend="cpu"), "vir").mass
    reference = ag.read_halos(real_data / f"nbody/high/hlist_{scale}.list.gz")
    ratio = np.median(actual / np.sort(reference.mass[reference.is_host])[::-1][: len(actual)])
    assert ratio == pytest.approx(1, abs=tolerance)
