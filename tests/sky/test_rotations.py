"""Rotated zones of a lightcone, against brute force."""

import itertools
import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial import KDTree

pytest.importorskip("astropy")  # which bench/gpu_check.py does not require

import addgals_gpu as ag
from addgals_gpu.backend import get_backend, to_host
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.halos.anchors import HostSpheres
from addgals_gpu.pipeline.lightcone import LightconeSpec
from addgals_gpu.pipeline.populate import create_populate_config
from addgals_gpu.pipeline.view import open_view
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import FULL_SKY, SkyRange
from addgals_gpu.sky.layers import LayerIndex
from addgals_gpu.sky.regions import Region
from addgals_gpu.sky.replication import Replication, Shell
from addgals_gpu.sky.transforms import BoxCopies, Realization
from cpu_fallback.copies import OUTSIDE
from tests.support.cones import COSMOLOGY

BOX, HOST_COUNT, MEMBER_COUNT, COUNT = 40.0, 27, 20, 1500
OBSERVER, RADIUS = np.array([3.0, 61.0, -20.5]), 2.5
UNBOUNDED = Shell(-np.inf, np.inf, 0)


def compute_redshift(distance):
    return float(get_distance_table(COSMOLOGY).compute_redshift(distance))


@pytest.fixture(scope="module")
def box():
    """Particles, and disjoint hosts that cross the faces. Each host has one subhalo."""
    rng, header = np.random.default_rng(0), {"redshift": 0, "cosmology": COSMOLOGY, "box_size": BOX}
    centers = np.indices((3, 3, 3)).reshape(3, -1).T * BOX / 3 + rng.uniform(-2, 2, (HOST_COUNT, 3))
    position = rng.uniform(0, BOX, (COUNT, 3))
    members = centers.repeat(MEMBER_COUNT, axis=0)
    position[: len(members)] = members + rng.uniform(-1.4, 1.4, members.shape)
    particles = ag.Particles(
        position=np.float32(position % BOX),
        velocity=np.float32(rng.normal(0, 300, (COUNT, 3))),
        particle_mass=COSMOLOGY.mean_density * BOX**3 / COUNT,
        **header,
    )
    halos = ag.Halos(
        id=np.arange(2 * HOST_COUNT),
        position=np.round(np.vstack([centers, centers + 1.2]) % BOX, 3),
        velocity=np.round(rng.normal(0, 300, (2 * HOST_COUNT, 3))),
        mass=np.repeat([1e15, 1e12], HOST_COUNT),
        radius=np.repeat([RADIUS, 0.2], HOST_COUNT),
        **header,
    )
    return particles, halos


@pytest.fixture(scope="module")
def spec(box, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rotations")
    write_snapshot(box[0], snapshot := directory / "snapshot.hdf5")
    write_halo_list(box[1], halos := directory / "halos.list")
    return LightconeSpec([snapshot], [halos], OBSERVER, buffer=0)


def build_file(spec, directory, far, **options):
    arguments = spec._asdict() | {"z_max": compute_redshift(far), "overwrite": True} | options
    lightcone = ag.build_lightcone(output=directory / "cone.h5", **arguments)
    return lightcone, lightcone.read(0, len(lightcone))


def find_anchors(position, centers):
    distance, hosts = KDTree(centers, boxsize=BOX).query(position)
    offsets = (centers[hosts] - position + BOX / 2) % BOX - BOX / 2
    return position + offsets * (distance < RADIUS)[:, None]


def place_by_brute_force(objects, centers, realization, region):
    """Return the row, the position and the velocity of each image of `objects` in `region`."""
    lattice = BOX * np.array(list(itertools.product(range(-3, 4), repeat=3)))[:, None]
    anchors, chunks = find_anchors(objects.position, centers), []
    for near, far, rotation, observer in realization.iter_zones(0, 3 * BOX, BOX):
        distance = np.linalg.norm(anchors + lattice - observer % BOX, axis=2)
        images, rows = np.nonzero((distance >= near) & (distance < far))
        position = (objects.position[rows] + lattice[images, 0] - observer % BOX) @ rotation.T
        columns = np.column_stack([rows, position, objects.velocity[rows] @ rotation.T])
        chunks.append(columns[region.contains(position)])
    return np.concatenate(chunks)


def assert_same_rows(actual, expected):
    assert len(actual) == len(expected)
    distance, rows = KDTree(expected).query(actual)
    assert (distance < 1e-3).all()
    assert len(np.unique(rows)) == len(rows)


def test_transformations_are_uniform_over_rotations_reflections_and_shifts():
    zones = list(Realization(OBSERVER, 0, True).iter_zones(0, 1500 * BOX, BOX))
    matrices = np.array([zone.rotation for zone in zones])
    assert np.abs(matrices @ matrices.transpose(0, 2, 1) - np.eye(3)).max() < 2e-7
    assert stats.binomtest(int((np.linalg.det(matrices) < 0).sum()), len(zones)).pvalue > 1e-3
    shifts = np.array([zone.observer for zone in zones]) % BOX / BOX * 2 - 1
    # Each component of a uniform unit vector is uniform (Archimedes).
    for values in np.hstack([matrices.reshape(-1, 9), shifts]).T:
        assert stats.kstest(values, "uniform", (-1, 2)).pvalue > 1e-3


@settings(max_examples=4)
@given(
    st.integers(0, 2**63 - 1),
    st.sampled_from(["auto", "always"]),
    st.sampled_from([FULL_SKY, SkyRange((340, 30), (-5, 50)), SkyRange(dec=(60, 90))]),
)
def test_file_equals_brute_force(box, spec, tmp_path, seed, mode, footprint):
    options = {"seed": seed, "rotations": mode, "footprint": footprint}
    lightcone, (position, velocity, ids) = build_file(spec, tmp_path, 95, **options)
    assert lightcone.rotation_seed == seed
    (particles, halos), tables = box, ag.read_catalog(lightcone.files[0]).tables
    arguments = halos.position[:HOST_COUNT], Realization(OBSERVER, seed, mode == "always")
    expected = place_by_brute_force(particles, *arguments, lightcone.region)
    assert_same_rows(np.column_stack([ids % COUNT, position, velocity]), expected)
    actual = np.column_stack([tables["halos"][n] for n in ("snapshot_id", "position", "velocity")])
    assert_same_rows(actual, place_by_brute_force(halos, *arguments, lightcone.region))

    copies = tables["copies"]
    copy = np.searchsorted(copies["first_id"], ids, "right") - 1
    shifted = particles.position[ids - copies["first_id"][copy]] + copies["shift"][copy]
    rotations = copies["rotation"][copy].reshape(-1, 3, 3)
    assert_allclose(np.einsum("nij,nj->ni", rotations, shifted), position, atol=1e-4)
    distance, (near, far) = np.linalg.norm(position, axis=1), copies["seams"][copy].T
    assert ((distance > near - RADIUS) & (distance < far + RADIUS)).all()


def test_halos_at_seams_are_whole_and_leave_no_members_behind(spec, tmp_path):
    lightcone, (position, _, ids) = build_file(spec, tmp_path, 125)
    halos = ag.read_catalog(lightcone.files[0]).tables["halos"]
    centers, host_ids = (halos[name][halos["is_host"]] for name in ("position", "snapshot_id"))
    is_member = ids % COUNT < HOST_COUNT * MEMBER_COUNT
    is_member &= np.linalg.norm(position, axis=1) < 122
    # A fourth coordinate pairs each member with an image of its own host.
    members = np.column_stack([position, 10 * (ids % COUNT // MEMBER_COUNT)])[is_member]
    distance, hosts = KDTree(np.column_stack([centers, 10 * host_ids])).query(members)
    assert distance.max() < RADIUS
    radii = np.linalg.norm(centers, axis=1)
    is_at_seam = (np.abs(radii - BOX) < 1) | (np.abs(radii - 2 * BOX) < 1)
    assert is_at_seam.sum() > 30
    assert (np.bincount(hosts, minlength=len(centers))[is_at_seam] == MEMBER_COUNT).all()


def test_mean_density_has_no_step_at_a_seam(box):
    (particles, halos), edges, counts = box, BOX + np.arange(-3.0, 4), []
    spheres = HostSpheres(halos.position[:HOST_COUNT], halos.radius[:HOST_COUNT], BOX)
    for seed in range(30):
        realization = Realization(OBSERVER, seed, True)
        replication = Replication(Region(FULL_SKY, *edges[[0, -1]]), UNBOUNDED, BOX, realization)
        replication.compute_anchors = spheres.compute_anchors
        position = np.vstack([chunk[2] for chunk in replication.place_copies(particles.position)])
        counts.append(np.histogram(np.linalg.norm(position, axis=1), edges)[0])
    ratios = counts / (4 / 3 * np.pi * np.diff(edges**3) * COUNT / BOX**3)
    assert_allclose(ratios.mean(axis=0), 1, atol=4 * stats.sem(ratios).max())
    assert stats.sem(ratios).max() < 0.04


@pytest.mark.parametrize(("near", "far"), [(0, 39.9), (70, 109.9)])
def test_lightcone_within_one_box_size_is_not_rotated(spec, tmp_path, caplog, near, far):
    options = {"z_min": compute_redshift(near), "footprint": "ra=0:40", "buffer": 8, "seed": 5}
    with caplog.at_level(logging.INFO, "addgals_gpu"):
        lightcone, actual = build_file(spec, tmp_path, far, **options)
    assert lightcone.rotation_seed is None
    assert "the seed 5 does not change the density field" in caplog.text
    assert "rotations" not in lightcone.format_summary()
    _, expected = build_file(spec, tmp_path, far, **options, rotations="never")
    for columns in zip(actual, expected, strict=True):
        assert_array_equal(*columns)


def test_rotations_remove_repeats_along_the_line_of_sight_and_between_seeds(spec, tmp_path):
    def build_beam(**options):
        return build_file(spec, tmp_path, 400, footprint="ra=-3:3,dec=-3:3", **options)[1].position

    def measure_repeats(position, other):
        """Return the fraction of `position` beyond the first zone that coincides with `other`."""
        return np.mean(KDTree(other).query(position[position[:, 0] > 90])[0] < 1e-3)

    plain, first, second = build_beam(rotations="never"), build_beam(), build_beam(seed=1)
    assert measure_repeats(plain, plain + np.array([BOX, 0, 0])) > 0.6
    assert measure_repeats(first, first + np.array([BOX, 0, 0])) == 0
    assert measure_repeats(first, second) == 0
    assert_array_equal(build_beam(), first)


def test_rows_do_not_depend_on_the_region(spec, tmp_path):
    config = create_populate_config(footprint="ra=0:30,dec=0:30")
    view, _ = open_view(spec._replace(seed=3), (0, compute_redshift(50)), config)
    lightcone, stored = build_file(spec, tmp_path, 100, seed=3, buffer=5)
    assert lightcone.format_summary()["rotations"] == "seed 3"
    assert lightcone.mean_density == pytest.approx(COUNT * lightcone.particle_mass / BOX**3)
    region = Region(SkyRange(dec=(-20, 70)), 75, 90)
    for reader in view, view.with_region(region), view.with_region(region, is_exact=False):
        (chunk,) = reader.chunks()
        actual, expected = (
            np.hstack(rows[:2])[reader.region.contains(rows.position)] for rows in (chunk, stored)
        )
        assert_same_rows(actual, expected)
    assert len(actual) < len(chunk.position)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kernel_selects_the_rows_of_brute_force(box, backend, dtype):
    (particles, halos), backend = box, get_backend(backend)
    centers, region = halos.position[:HOST_COUNT], Region(SkyRange((300, 20), (10, 80)), 30, 90)
    position = backend.asarray(particles.position.astype(dtype))
    anchors = HostSpheres(centers, halos.radius[:HOST_COUNT], BOX).compute_anchors(
        position, backend
    )
    assert_allclose(to_host(anchors), find_anchors(particles.position, centers), atol=1e-5)
    copies = Replication(region, UNBOUNDED, BOX, realization := Realization(OBSERVER, 7)).copies
    index = LayerIndex(region.footprint, np.array([region.near, region.far]), backend)
    pairs = np.flatnonzero(to_host(index.find_layers(position, copies, anchors)) < OUTSIDE)
    rows, indices = np.divmod(pairs, len(copies))
    actual = np.column_stack([rows, copies.transform_positions(particles.position, indices, rows)])
    assert_same_rows(actual, place_by_brute_force(particles, centers, realization, region)[:, :4])


def test_plain_copies_are_only_translated():
    position, shifts = np.random.default_rng(0).normal(0, 900, (2, 50, 3))
    actual = BoxCopies.from_shifts(shifts).transform_positions(position, np.arange(50))
    assert_array_equal(actual, np.float32(position + shifts))


def test_halo_list_without_hosts_anchors_each_particle_at_itself(box):
    particles, halos = box
    spheres = HostSpheres.from_halos(replace(halos, is_host=np.zeros(len(halos), bool)), BOX)
    assert_array_equal(spheres.compute_anchors(particles.position), particles.position)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotations": "sometimes"}, "auto, always or never, not 'sometimes'"),
        ({"seed": -1}, "the seed"),
        ({"seed": 2**64}, "the seed must be at most"),
    ],
)
def test_rejects_invalid_options(spec, tmp_path, options, message):
    with pytest.raises(ag.InputError, match=message):
        build_file(spec, tmp_path, 50, **options)
    assert not list(tmp_path.iterdir())
