"""Groups, their properties, and their joining across tiles."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import addgals_gpu as ag
from addgals_gpu.backend import CPU_BACKEND, get_backend, to_host
from addgals_gpu.halos import fof
from addgals_gpu.halos.fof import friends_of_friends
from addgals_gpu.halos.membership import compute_separations
from addgals_gpu.halos.properties import (
    GRID_DENSITY_COLUMNS,
    PARTICLE_COLUMNS,
    add_grid_densities,
    compute_grid_density,
)
from addgals_gpu.pipeline.fof import find_groups
from tests.emulation.machine import MACHINE
from tests.support import clouds
from tests.support.clouds import BOX
from tests.support.fof_oracle import find_groups_by_brute_force
from tests.support.groups import assert_same_halos, create_snapshot


def test_properties_are_those_of_their_definitions():
    constants, units = (pytest.importorskip(f"astropy.{name}") for name in ("constants", "units"))
    particles = create_snapshot(clouds.draw_clustered, 1000, redshift=1.5)
    halos = find_groups(particles, min_members=5, particle_features=False, backend="cpu")
    labels = find_groups_by_brute_force(particles.position, 0.2, BOX)
    sizes = np.bincount(labels)
    order = np.argsort(-sizes, kind="stable")[: (sizes >= 5).sum()]
    assert_array_equal(halos.id, np.arange(len(order)))
    assert (halos.mass_definition, halos.particle_mass) == ("fof", particles.particle_mass)
    gravity = constants.G.to_value(units.Mpc * (units.km / units.s) ** 2 / units.Msun)
    particle_mass = particles.particle_mass
    for row, label in enumerate(order):
        r, v = particles.position[labels == label], particles.velocity[labels == label]
        r, v = (
            compute_separations(r, halos.position[row], BOX),
            v.astype(float) - halos.velocity[row],
        )
        assert_allclose(r.mean(axis=0), 0, atol=1e-6)
        assert_allclose(v.mean(axis=0), 0, atol=1e-4)
        mass, volume = particle_mass * len(r), 0.2**3 * len(np.unique(np.round(r / 0.2), axis=0))
        angular_momentum = particle_mass * np.cross(r / 2.5, v).sum(axis=0)
        energy = particle_mass * (v**2).sum() / 2
        expected = {
            "disp": np.sqrt(r.var(axis=0).sum()),
            "disp_v": np.sqrt(v.var(axis=0).sum()),
            "size": np.cbrt(3 * volume / (4 * np.pi)),
            "delta": len(r) / volume,  # there is one particle in a unit volume
            "spin": np.linalg.norm(angular_momentum) * np.sqrt(energy) / (gravity * mass**2.5),
        }
        assert halos.mass[row] == pytest.approx(mass)
        assert {k: p[row] for k, p in halos.properties.items()} == pytest.approx(expected, rel=1e-4)


@settings(max_examples=20)
@given(
    cloud=st.sampled_from(clouds.ALL),
    count=st.sampled_from([3, 40, 1500]),
    linking=st.sampled_from([0.2, 0.6, 0.9]),
    tiles_per_axis=st.integers(2, 4),
    seed=st.integers(0, 9),
)
def test_result_is_bitwise_independent_of_the_tiles(cloud, count, linking, tiles_per_axis, seed):
    particles = create_snapshot(cloud, count, seed)
    options = {"linking": linking, "min_members": 1, "backend": "cpu"}
    expected = find_groups(particles, **options)
    assert expected.mass.sum() == pytest.approx(count * particles.particle_mass)
    assert_same_halos(find_groups(particles, tile_size=BOX / tiles_per_axis, **options), expected)


def test_tiles_and_chunks_on_every_backend(backend, monkeypatch):
    particles = create_snapshot(clouds.draw_clustered, 400)
    expected = find_groups(particles, min_members=2, backend="cpu")
    monkeypatch.setattr(fof, "_CHUNK_SIZE", 4)
    assert_same_halos(find_groups(particles, min_members=2, tile_size=5, backend=backend), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("has_velocities", [True, False])
def test_moments_are_identical_in_double_precision(backend, dtype, has_velocities):
    rng = np.random.default_rng(0)
    position, labels = clouds.draw_clustered(2000, rng).astype(dtype), rng.zipf(1.5, 2000) % 50
    velocity = rng.normal(0, 200, (2000 * has_velocities, 3)).astype(np.float32)

    def compute_moments(backend):
        kernels, arrays = backend.load_kernels("group_moments"), (position, velocity, labels)
        *arrays, device_labels = map(backend.asarray, arrays)
        sizes = kernels.count_members(device_labels)
        sizes[2] = 0
        return map(to_host, kernels.compute_moments(*arrays, device_labels, sizes, BOX, 0.7, 3e3))

    moments, first_rows = compute_moments(get_backend(backend))
    assert_array_equal(moments, next(compute_moments(CPU_BACKEND)))
    unique, expected_rows = np.unique(labels, return_index=True)
    assert_array_equal(first_rows, expected_rows[unique != 2])


@pytest.mark.emulated
@pytest.mark.parametrize(("particle_features", "group_bytes"), [(False, 108), (True, 180)])
def test_only_groups_are_downloaded(emulated_cupy, particle_features, group_bytes):
    particles = create_snapshot(clouds.draw_uniform, 6000)
    options = {"min_members": 3, "linking": 0.3, "particle_features": particle_features}
    halos = find_groups(particles, **options, backend="gpu")
    assert len(halos) > 10
    assert MACHINE.uploaded < 25 * len(particles)  # each position and velocity once
    assert MACHINE.downloaded < group_bytes * len(halos) + 1000


def test_rejects_scratch_inside_a_snapshot_directory(tmp_path):
    (header := tmp_path / "Header/attr-v2").parent.mkdir()  # marks the root of a bigfile
    header.touch()
    particles = replace(create_snapshot(clouds.draw_uniform, 1000), files=(header,))
    with pytest.raises(ag.InputError, match=r"scratch=.*inside the input"):
        find_groups(particles, tile_size=5, scratch=tmp_path, backend="cpu")


def test_a_snapshot_without_velocities_or_groups():
    particles = create_snapshot(clouds.draw_clustered, 1000)
    halos = find_groups(replace(particles, velocity=None), linking=0.17, tile_size=5, backend="cpu")
    assert (halos.has_velocities, halos.mass_definition) == (False, "fof0.17")
    assert set(halos.properties) - set(PARTICLE_COLUMNS) == {"disp", "size", "delta"}
    with pytest.raises(ag.InputError, match="has no velocities"):
        ag.measure_density(particles, halos, backend="cpu")
    empty = find_groups(
        create_snapshot(clouds.draw_lattice, 1000), grid_densities=True, tile_size=5
    )
    assert len(empty) == 0
    assert set(GRID_DENSITY_COLUMNS) < set(empty.properties)


def test_grid_densities_against_a_histogram():
    position = clouds.draw_clustered(500, np.random.default_rng(0))
    for grid, cells_per_axis in ("dens64", 1), ("dens512", 5), ("dens2048", 20):
        counts = np.histogramdd(position, cells_per_axis, [(0, BOX)] * 3)[0]
        expected = counts[tuple((position * cells_per_axis / BOX).astype(int).T)] / counts.mean()
        assert_allclose(compute_grid_density(position, BOX, grid), expected, rtol=1e-6)
    halos = find_groups(
        create_snapshot(clouds.draw_clustered, 1000), grid_densities=True, backend="cpu"
    )
    assert_array_equal(
        halos.properties["dens512"], compute_grid_density(halos.position, BOX, "dens512")
    )
    with pytest.raises(ag.InputError, match="no box size"):
        add_grid_densities(replace(halos, box_size=None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"linking": 2}, "fraction of the mean spacing"),
        ({"linking": 0}, "fraction of the mean spacing"),
        ({"linking": np.nan}, "one finite number"),
        ({"min_members": 0}, "at least 1"),
        ({"min_members": 8.5}, "must be an integer"),
        ({"tile_size": 0.01}, "smallest tile size"),
    ],
)
def test_rejects_bad_settings(options, message):
    with pytest.raises(ag.InputError, match=message):
        find_groups(create_snapshot(clouds.draw_uniform, 50), backend="cpu", **options)


def test_rejects_paths_empty_snapshots_and_oversized_groups(monkeypatch):
    particles = create_snapshot(clouds.draw_uniform, 1000)
    with pytest.raises(ag.InputError, match="read_particles"):
        find_groups("snapshot.hdf5")
    with pytest.raises(ag.InputError, match="no particles"):
        find_groups(replace(particles, position=np.empty((0, 3)), velocity=None))
    monkeypatch.setattr(fof, "_BYTES_PER_MEMBER", 2e9)
    with pytest.raises(ag.InputError, match="shorter linking length"):
        find_groups(particles, linking=0.9, tile_size=5, memory="1TB", backend="cpu")


@pytest.mark.parametrize("snapshot_index", range(4))
def test_the_same_groups_as_gadget(real_data, snapshot_index):
    low = real_data / "nbody/low"
    particles = ag.read_particles(low / f"snapdir_00{snapshot_index}")
    shards = [h5py.File(path)["Group"] for path in sorted(low.glob(f"groups_00{snapshot_index}/*"))]
    sizes, centers = (
        np.concatenate([p[name] for p in shards]) for name in ("GroupLen", "GroupPos")
    )
    # In one snapshot a pair lies nearer to the linking length than the positions' precision.
    linking = 0.2 - 1e-6 * (snapshot_index == 1)
    halos = find_groups(particles, linking=linking, tile_size=25, backend="cpu")
    assert_array_equal(np.round(halos.mass / particles.particle_mass), sizes)
    offsets = np.linalg.norm(compute_separations(centers[:, None], halos.position, 64), axis=2)
    assert offsets.min(axis=1).max() < 1e-4
    assert_array_equal(sizes[offsets.argmin(axis=1)], sizes)

    # Gadget-4 stores the particles group by group.
    labels = friends_of_friends(particles.position, linking, box_size=64, backend="cpu")
    assert_array_equal(labels[: sizes.sum()], np.repeat(np.arange(len(sizes)), sizes))
