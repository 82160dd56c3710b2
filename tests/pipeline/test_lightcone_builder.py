import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.density.neighbors import kth_neighbor_distance
from addgals_gpu.errors import InputError
from addgals_gpu.io.catalogs.files import read_catalog
from addgals_gpu.io.simulations.lightcones import is_lightcone, open_halo_lightcone, open_lightcone
from addgals_gpu.io.simulations.registry import open_particles, read_particles
from addgals_gpu.pipeline.lightcone import build_lightcone
from addgals_gpu.simulation import Halos, Particles
from addgals_gpu.sky.footprints import FULL_SKY, Mask, SkyRange
from addgals_gpu.sky.regions import Region
from addgals_gpu.sky.replication import Replication, assign_shells
from addgals_gpu.sky.transforms import Realization
from addgals_gpu.sky.view import SnapshotShell
from tests.support.cones import COSMOLOGY

BOX, COUNT = 50.0, 2000
REDSHIFTS = 0.0, 0.04
OBSERVER = np.array([3.0, 61.0, -20.5])


def compute_distance(redshift):
    return COSMOLOGY.to_astropy().comoving_distance(redshift).value * COSMOLOGY.h


JOIN = compute_distance(0.04) / 2


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two snapshots of points in straight flight, each of which is a halo too."""
    directory, rng = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    start, velocity = rng.uniform(0, BOX, (COUNT, 3)), rng.normal(0, 600, (COUNT, 3))
    for index, redshift in enumerate(REDSHIFTS):
        shared = {
            "box_size": BOX,
            "redshift": redshift,
            "cosmology": COSMOLOGY,
            "velocity": velocity,
        }
        shared["position"] = np.float32(start - velocity * compute_distance(redshift) / 299_792.458)
        mass = COSMOLOGY.mean_density * BOX**3 / COUNT
        write_snapshot(Particles(particle_mass=mass, **shared), directory / f"snap_{index}.hdf5")
        halos = Halos(
            id=np.arange(COUNT), mass=np.full(COUNT, 1e13), radius=np.full(COUNT, 0.4), **shared
        )
        write_halo_list(halos, directory / f"halos_{index}.list")
    return sorted(directory.glob("snap*")), sorted(directory.glob("halos*"))


def replicate_snapshots(paths):
    """Return every copy of every particle, from the snapshot on its side of the join."""
    shifts = BOX * np.array(list(itertools.product(range(-3, 4), repeat=3))) - OBSERVER % BOX
    chunks = []
    for index, path in enumerate(paths):
        snapshot = read_particles(path)
        position = np.float32((snapshot.position + shifts[:, None]).reshape(-1, 3))
        rows = (np.linalg.norm(np.float64(position), axis=1) >= JOIN) == index
        chunks.append(np.hstack([position, np.tile(snapshot.velocity, (len(shifts), 1))])[rows])
    return np.concatenate(chunks)


def sort_rows(rows):
    return rows[np.lexsort(rows.T)]


@pytest.mark.parametrize(
    ("footprint", "z_min", "buffer"),
    [
        (FULL_SKY, 0, 0),
        (SkyRange((340, 30), (-5, 50)), 0.01, 0),
        (SkyRange((100, 102), (70, 71)), 0, 12),
        (Mask.from_pixels(2, [3, 4, 20, 47]), 0.015, 12),
    ],
    ids=str,
)
def test_lightcone_equals_brute_force_replication(
    files, tmp_path, monkeypatch, footprint, z_min, buffer
):
    monkeypatch.setattr("addgals_gpu.sky.view._BLOCK_SIZE", 700)
    options = {"z_min": z_min, "z_max": 0.035, "observer": OBSERVER, "buffer": buffer}
    options["rotations"] = "never"
    lightcone = build_lightcone(files[0][::-1], tmp_path / "a.h5", footprint=footprint, **options)
    assert lightcone.region == Region.from_redshifts(footprint, z_min, 0.035, COSMOLOGY, buffer)
    assert lightcone.shell_edges == pytest.approx((JOIN,))
    position, velocity, ids = lightcone.read(0, len(lightcone))
    expected = replicate_snapshots(files[0])
    distance = np.linalg.norm(np.float64(expected[:, :3]), axis=1)
    core = (distance >= compute_distance(z_min)) & (distance < compute_distance(0.035))
    core[core] = footprint.contains(expected[core, :3])
    if buffer:
        near = KDTree(expected[core, :3]).query(expected[:, :3], distance_upper_bound=buffer)[0]
        assert not KDTree(position).query(expected[near < buffer, :3])[0].any()
        assert not KDTree(expected[:, :3], balanced_tree=False).query(position)[0].any()
        assert lightcone.region.intersects_spheres(position, buffer).all()
    else:
        np.testing.assert_array_equal(
            sort_rows(np.hstack([position, velocity])), sort_rows(expected[core])
        )
    assert len(np.unique(ids)) == len(np.unique(position, axis=0)) == len(ids)

    copies = read_catalog(tmp_path / "a.h5").tables["copies"]
    copy = np.searchsorted(copies["first_id"], ids, "right") - 1
    sources = np.array([read_particles(path).position for path in files[0]])
    source = sources[
        np.int64(copies["snapshot_redshift"][copy] > 0), ids - copies["first_id"][copy]
    ]
    np.testing.assert_allclose(source + copies["shift"][copy], position, atol=1e-4)


def test_halos_cross_a_join_once(files, tmp_path):
    path = tmp_path / "a.h5"
    particles = build_lightcone(
        files[0], path, halos=files[1], z_max=0.03, buffer=0, rotations="never"
    )
    halos, stored = open_halo_lightcone(path, particles).read(), read_catalog(path).tables["halos"]
    assert (halos.mass_definition, halos.radius[0], halos.mass[0]) == (
        "vir",
        pytest.approx(0.4),
        1e13,
    )
    assert halos.is_host.all()
    np.testing.assert_array_equal(halos.id, np.arange(len(halos)))

    def count_errors(position, rows):
        """Count the duplicated and the missing images well inside the lightcone."""
        start = read_particles(files[0][0]).position
        images = np.column_stack([rows, np.round((position - start[rows]) / BOX)])
        images, counts = np.unique(images, axis=0, return_counts=True)
        inner = np.linalg.norm(start[np.int64(images[:, 0])] + BOX * images[:, 1:], axis=1) < 80
        shifts = BOX * np.array(list(itertools.product(range(-2, 2), repeat=3)))
        return (counts > 1).sum(), (
            np.linalg.norm(start + shifts[:, None], axis=2) < 80
        ).sum() - inner.sum()

    assert count_errors(halos.position, stored["snapshot_id"]) == (0, 0)
    position, _, ids = particles.read(0, len(particles))
    assert min(count_errors(position, ids % COUNT)) > 20  # as a cut by position does
    edges = np.cbrt(JOIN**3 * np.linspace(0.6, 1.4, 10))
    counts = np.histogram(np.linalg.norm(position, axis=1), edges)[0]
    expected = 4 / 3 * np.pi * np.diff(edges**3) * COUNT / BOX**3
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected)).all()


def test_the_buffer_makes_r_delta_exact(simulation, tmp_path):
    particles = simulation[0]
    write_snapshot(particles, tmp_path / "snap.hdf5")
    options = {"z_min": 0.005, "z_max": 0.012, "footprint": "ra=10:30,dec=0:20"}
    lightcone = build_lightcone(tmp_path / "snap.hdf5", tmp_path / "a.h5", **options)
    position, _, ids = lightcone.read(0, len(lightcone))
    core = lightcone.region.contains(position)
    measured = kth_neighbor_distance(position, 200, queries=position[core], backend="cpu")
    queries = particles.position[ids[core] % len(particles)]
    periodic = kth_neighbor_distance(
        particles.position, 200, queries=queries, box_size=particles.box_size, backend="cpu"
    )
    assert core.sum() > 200
    np.testing.assert_allclose(measured, periodic, atol=1e-4)


def test_ids_exceed_32_bits(files):
    snapshot = open_particles(files[0][0])
    replication = Replication(
        Region(FULL_SKY, 0, 30), assign_shells([0], COSMOLOGY)[0], BOX, Realization(np.zeros(3))
    )
    ids, offset_ids = (
        [
            chunk["id"]
            for _, chunk in SnapshotShell(snapshot, replication, first).iter_block(0, False)
        ]
        for first in (0, 2**32 - 9)
    )
    np.testing.assert_array_equal(np.concatenate(offset_ids) - np.concatenate(ids), 2**32 - 9)


def test_a_pencil_beam_skips_copies():
    region = Region(SkyRange((20, 20.1), (30, 30.1)), 0, 5000)
    replication = Replication(
        region, assign_shells([0], COSMOLOGY)[0], 100.0, Realization(np.zeros(3))
    )
    assert 50 < len(replication.copies) < 200  # of a million within reach


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_max": 0}, "must increase"),
        ({"z_max": 200}, "between 0 and 100"),
        ({"z_max": 9}, "GB free|too small"),
        ({"buffer": -1}, "buffer must be"),
        ({"buffer": 1e12}, "up to 200 Mpc"),
        ({"observer": (1, 2)}, "3 numbers"),
        ({"z_max": 1e-7, "buffer": 0}, "no particle lies"),
    ],
)
def test_rejects_invalid_options(files, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        build_lightcone(files[0], tmp_path / "a.h5", **{"z_max": 0.02} | options)
    assert not list(tmp_path.iterdir())


def test_rejects_invalid_inputs(files, tmp_path):
    (snapshots, halo_lists), output = files, tmp_path / "a.h5"
    other = replace(read_particles(snapshots[1]), cosmology=replace(COSMOLOGY, h=0.5))
    write_snapshot(other, tmp_path / "other.hdf5")
    for paths, halos, message in (
        (snapshots, halo_lists[:1], "2 snapshots and 1 halo lists"),
        (snapshots, halo_lists[::-1], "same snapshot"),
        ([snapshots[0]] * 2, [], "both at z = 0"),
        ([snapshots[0], tmp_path / "other.hdf5"], [], "one simulation"),
    ):
        with pytest.raises(InputError, match=message):
            build_lightcone(paths, output, halos=halos, z_max=0.03)
    with pytest.raises(InputError, match="the file is an input"):
        build_lightcone(snapshots, snapshots[1], z_max=0.01, overwrite=True)
    particles = build_lightcone(snapshots, output, z_max=0.005)
    with pytest.raises(InputError, match="--overwrite"):
        build_lightcone(snapshots, output, z_max=0.005)
    with pytest.raises(InputError, match=r"(holds|contains) no halos"):
        open_halo_lightcone(output, particles)
    with pytest.raises(InputError, match="leave out --particle-mass"):
        open_lightcone(output, particle_mass=1e10)


def test_command_builds_a_lightcone(files, tmp_path):
    command = [sys.executable, "-m", "addgals_gpu", "lightcone", *files[0], "-o", tmp_path / "a.h5"]
    command += ["--halos", files[1][0], "--halos", files[1][1], "--z-max", "0.03"]
    subprocess.run([*command, "--footprint", "dec=-30:0", "--observer", "1", "-2", "3"], check=True)
    assert is_lightcone(tmp_path / "a.h5")
    lines = open_lightcone(tmp_path / "a.h5").format_summary()
    assert (lines["halos"], lines["buffer"]) == ("yes", "20 Mpc/h")
    assert lines["footprint"] == "ra=0:360,dec=-30:0 (10313.2 square degrees)"


def test_agrees_with_the_lightcone_of_gadget(real_data, tmp_path):
    directory = real_data / "nbody/low"
    real = open_lightcone(directory / "lightcone")
    options = {"z_max": real.region.to_attrs(real.cosmology)["redshift_range"][1], "buffer": 0}
    options["rotations"] = "never"  # as in Gadget-4
    built = build_lightcone(
        directory / "snapdir_003", tmp_path / "a.h5", footprint=real.region.footprint, **options
    )
    assert len(built) == pytest.approx(len(real), rel=2e-3)
    snapshot, reference, actual = (
        read_particles(directory / "snapdir_003"),
        real.read(0, len(real)),
        built.read(0, len(built)),
    )
    # A fourth coordinate pairs each particle with an image of itself.
    tree = KDTree(np.column_stack([actual.position, 10 * snapshot.id[actual.id % len(snapshot)]]))
    offsets, _ = tree.query(
        np.column_stack([reference.position, 10 * reference.id])[::10], distance_upper_bound=2
    )
    assert np.isfinite(offsets).mean() > 0.995
    assert np.median(offsets) < 0.07
