"""The enclosed counts, subgroups and bound fractions of groups."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import addgals_gpu as ag
from addgals_gpu.backend import get_backend, to_host
from addgals_gpu.halos.membership import SphereIndex, compute_separations
from addgals_gpu.halos.properties import PARTICLE_COLUMNS
from tests.support import clouds
from tests.support.clouds import BOX
from tests.support.fof_oracle import find_groups_by_brute_force
from tests.support.groups import assert_same_halos, create_snapshot

GRAVITY = 4.30091727e-9  # in Mpc (km/s)² / Msun


def draw_halos(count, rng):
    """Return 20 Gaussian clouds of different sizes, some overlapping and one on a corner."""
    centers, widths = rng.uniform(0, BOX / 2, (20, 3)), rng.uniform(0.05, 0.4, (20, 1))
    centers[0], rows = 0, rng.zipf(1.2, count) % 20
    return (centers[rows] + widths[rows] * rng.normal(size=(count, 3))) % BOX


def measure_by_brute_force(particles, halos, linking, min_members):
    """Return the particle features of `halos`, from the definitions in the manual."""
    position, velocity = particles.position, particles.velocity.astype(float)
    spacing = BOX / len(particles) ** (1 / 3)
    labels = find_groups_by_brute_force(position, linking * spacing, BOX)
    sublabels = find_groups_by_brute_force(position, 0.85 * linking * spacing, BOX)
    sizes, rows = np.bincount(labels), []
    order = np.argsort(-sizes, kind="stable")[: (sizes >= min_members).sum()]
    for label, halo_position, halo_velocity in zip(
        order, halos.position, halos.velocity, strict=True
    ):
        size, is_member = sizes[label], labels == label
        volume = size * spacing**3 / (9 / (2 * np.pi * linking**3))
        radius = np.cbrt(3 * volume / (4 * np.pi))
        offsets = (position - halo_position.astype(float) + BOX / 2) % BOX - BOX / 2
        distance = np.linalg.norm(offsets, axis=1)
        kinetic = np.sum((velocity - halo_velocity) ** 2, axis=1) / 2
        strength = GRAVITY * size * particles.particle_mass * (1 + particles.redshift)
        subgroup_sizes = np.sort([0, *np.bincount(sublabels[is_member])])
        counts = {"largest_subgroup": subgroup_sizes[-1], "second_subgroup": subgroup_sizes[-2]}
        is_bound = kinetic < strength / np.hypot(distance, 0.3 * radius)
        for percentage in 50, 75, 100, 150, 200, 300, 400:
            is_inside = distance < radius * percentage / 100
            counts[f"enclosed_{percentage:03}"] = is_inside.sum()
            if percentage >= 100:
                counts[f"bound_{percentage}"] = (is_inside & is_bound).sum()
        momentum = np.linalg.norm(np.cross(offsets, velocity - halo_velocity), axis=1)
        is_radial = momentum < radius * np.sqrt(strength / radius)
        counts["bound_radial"] = (is_inside & is_bound & is_radial).sum()
        softened = np.sqrt(distance**2 + 0.2 * np.mean(distance[is_member] ** 2))
        counts["bound_fraction"] = (kinetic * softened < strength)[is_member].sum()
        rows.append([counts[name] / size for name in PARTICLE_COLUMNS])
    return dict(zip(PARTICLE_COLUMNS, np.transpose(rows), strict=True))


def assert_features_are_exact(particles, linking, min_members, **options):
    halos = ag.find_groups(particles, linking=linking, min_members=min_members, **options)
    expected = measure_by_brute_force(particles, halos, linking, min_members)
    for name, values in expected.items():
        assert_allclose(halos.properties[name], values, rtol=1e-6, err_msg=name)
    return expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_features_equal_brute_force_on_every_backend(backend, dtype):
    particles = create_snapshot(draw_halos, 500, redshift=1.5)
    particles = replace(particles, position=particles.position.astype(dtype))
    expected = assert_features_are_exact(particles, 0.2, 3, backend=backend)
    assert all(len(np.unique(values)) > 2 for values in expected.values())


@settings(max_examples=6)
@given(
    linking=st.floats(0.1, 0.35),
    min_members=st.integers(1, 4),
    tiles_per_axis=st.integers(1, 3),
    seed=st.integers(0, 99),
)
@example(linking=0.3, min_members=2, tiles_per_axis=4, seed=0)  # spheres wider than a tile
def test_features_equal_brute_force_for_any_tiles(linking, min_members, tiles_per_axis, seed):
    particles = create_snapshot(draw_halos, 400, seed)
    tile_size = BOX / tiles_per_axis
    assert_features_are_exact(particles, linking, min_members, tile_size=tile_size, backend="cpu")


def test_a_sphere_counts_a_point_once_if_its_cells_share_buckets(backend):
    backend, rng = get_backend(backend), np.random.default_rng(0)
    points, centers, radii = rng.uniform(0, BOX, (500, 3)), rng.uniform(0, BOX, (3, 3)), [1, 3, 7]
    index = SphereIndex(centers, np.array(radii), BOX, backend, 1.0)
    kernels = backend.load_kernels("spheres")
    lists = kernels.build_cell_lists(index.spheres, index.lists.grid._replace(mask=3))
    arrays = points, np.empty((0, 3)), np.ones((3, 6)), np.empty(0)
    counts = to_host(kernels.count_in_shells(*map(backend.asarray, arrays), lists))
    distances = np.linalg.norm(compute_separations(points[:, None], centers, BOX), axis=2)
    assert_array_equal(counts[:, 0].T, [np.sum(distances < radii, axis=0), *np.zeros((2, 3))])


def test_a_bridge_between_two_halos_shows_in_the_subgroups():
    particles = create_snapshot(clouds.draw_lattice, 1000)  # the linking length is 0.2
    position = particles.position.copy()
    position[:30], position[30:50] = [5.25, 5.25, 5.25], [5.44, 5.25, 5.25]
    halos = ag.find_groups(replace(particles, position=position), backend="cpu")
    assert_allclose(halos.properties["largest_subgroup"], [0.6])
    assert_allclose(halos.properties["second_subgroup"], [0.4])


def test_features_are_optional_and_bound_ones_need_velocities():
    particles = create_snapshot(draw_halos, 1000)
    halos = ag.find_groups(particles, backend="cpu")
    others = {k: v for k, v in halos.properties.items() if k not in PARTICLE_COLUMNS}
    assert len(halos.properties) == len(others) + len(PARTICLE_COLUMNS)
    plain = ag.find_groups(particles, particle_features=False, tile_size=5, backend="cpu")
    assert_same_halos(plain, replace(halos, properties=others))
    static = ag.find_groups(replace(particles, velocity=None), tile_size=5, backend="cpu")
    for name in PARTICLE_COLUMNS:
        expected = None if name.startswith("bound") else halos.properties[name]
        np.testing.assert_equal(static.properties.get(name), expected)
