"""The geometry of small fields, against exact lenses on the sphere."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from addgals_gpu.backend import CPU_BACKEND, get_backend, to_host
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.doctor.field_cases import lens_points, sum_point_lenses
from addgals_gpu.errors import InputError
from addgals_gpu.lensing.field import FieldGeometry
from addgals_gpu.lensing.field_grid import WEIGHT_UNIT, FieldGrid
from addgals_gpu.lensing.plane import Plane
from addgals_gpu.lensing.ray_grid import RayGrid
from addgals_gpu.lensing.tracing import RayTracer
from addgals_gpu.sky.coordinates import compute_unit_vectors
from addgals_gpu.sky.footprints import SkyRange
from bench.field_lensing import compare_with_sphere
from tests.emulation.machine import MACHINE

ARCMIN = math.radians(1 / 60)

# Each field has a lens at its centre and one near its edge, as (RA, Dec).
FIELDS = {
    "equator": (SkyRange((40, 42), (-1, 1)), [(41, 0), (41.8, -0.7)]),
    "Dec 70": (SkyRange((200, 206), (69, 71)), [(203, 70), (200.4, 70.9)]),
    "RA 0": (SkyRange((359, 1), (-31, -29)), [(0, -30), (359.2, -29.1)]),
    "north pole": (SkyRange((0, 360), (89, 90)), [(0, 90), (100, 89.2)]),
    "south pole": (SkyRange((0, 360), (-90, -89)), [(0, -89.5), (250, -89.1)]),
}


def list_directions(footprint, count=12):
    """Return a regular grid of directions in `footprint`, including its edges and any pole."""
    (west, east), fractions = footprint.ra, np.linspace(0, 1, count)
    ra, dec = np.meshgrid(
        west + ((east - west) % 360 or 360) * fractions, np.linspace(*footprint.dec, count)
    )
    directions = compute_unit_vectors(ra.ravel(), dec.ravel())
    directions[np.abs(dec.ravel()) == 90, :2] = 0
    return directions


def create_grid(footprint, spacing):
    return FieldGeometry(footprint, spacing, CPU_BACKEND).grid


def assert_matches_point_lens(footprint, spacing, lens, backend=CPU_BACKEND):
    directions = list_directions(footprint)
    # A GPU's minimal installation lacks hpgeom, which finds the extent of a footprint.
    grid = (
        create_grid(footprint, spacing)
        if backend is CPU_BACKEND
        else FieldGrid.enclose(directions, 0, spacing)
    )
    directions = directions[np.linalg.norm(directions - lens, axis=1) > 12 * spacing]
    assert len(directions) > 80
    actual = to_host(lens_points(grid, directions, np.ones(1), 700 * lens, backend))
    expected = sum_point_lenses(lens, np.ones(1), directions)
    for columns, reference in ([0, 1], [0, 1]), ([3, 4], [3, 4]), ([2], [3, 4]):
        errors = np.linalg.norm((actual - expected)[:, columns], axis=1)
        assert (errors < 0.01 * np.linalg.norm(expected[:, reference], axis=1)).all()


@pytest.mark.parametrize("name", FIELDS)
def test_point_lens_is_within_one_percent(name):
    footprint, lenses = FIELDS[name]
    for ra, dec in lenses:
        assert_matches_point_lens(footprint, ARCMIN, compute_unit_vectors([ra], [dec]))


@pytest.mark.parametrize("dec", [89.4, 85])
def test_point_lens_is_within_one_percent_on_every_backend(backend, dec):
    lens = compute_unit_vectors([70], [dec])
    assert_matches_point_lens(FIELDS["north pole"][0], 2.5 * ARCMIN, lens, get_backend(backend))


@pytest.mark.parametrize("dec", [68.2, 67.9, 67, 65, 55, 20, -40])
def test_matter_outside_the_field_lenses_it(dec):
    lens = compute_unit_vectors([205], [dec])
    assert_matches_point_lens(FIELDS["Dec 70"][0], 2 * ARCMIN, lens)


def test_wide_field_has_no_small_angle_error():
    lens = compute_unit_vectors([30], [40])
    assert_matches_point_lens(SkyRange((0, 100), (-10, 60)), 0.01, lens)


def test_gaussian_lens_has_the_analytic_profile():
    """The point formula is not used here, so this also fixes the signs and the axes."""
    width, dec = 5 * ARCMIN, math.radians(70)
    center, east = np.array([math.cos(dec), 0, math.sin(dec)]), np.array([0, 1, 0])
    axes = np.array([east, np.cross(center, east)])
    offsets = np.stack(np.meshgrid(*[np.linspace(-5, 5, 401)] * 2), axis=-1).reshape(-1, 2)
    masses = np.exp(-np.square(offsets).sum(axis=1) / 2)
    points = np.array([[0.6, 0], [0, 1], [1.2, 1.2], [-2, 1]])
    directions = center + width * points @ axes
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    lenses, footprint = center + width * offsets @ axes, SkyRange((358, 4), (69.5, 71))
    grid = create_grid(footprint, ARCMIN)
    actual = lens_points(grid, directions, masses, lenses, CPU_BACKEND) / masses.sum()
    # Local north turns towards the pole by the offset in RA times sin(Dec).
    z = width * (points @ [1, 1j]) * np.exp(-1j * width * points[:, 0] * math.tan(dec))
    profile = np.exp(-np.square(points).sum(axis=1) / 2)
    kappa, mean_kappa = profile / (2 * math.pi * width**2), (1 - profile) / (math.pi * abs(z) ** 2)
    np.testing.assert_allclose(actual[:, :2] @ [1, 1j], mean_kappa * z, rtol=2e-3)
    np.testing.assert_allclose(actual[:, 2], kappa, rtol=2e-3)
    shear = (kappa - mean_kappa) * z / z.conj()
    np.testing.assert_allclose(actual[:, 3:] @ [1, 1j], shear, rtol=2e-3)


@pytest.mark.parametrize("name", ["Dec 70", "RA 0", "south pole"])
def test_each_galaxy_has_the_deflection_and_shear_of_a_point_lens_in_its_own_basis(name):
    footprint, (_, (ra, dec)) = FIELDS[name]
    lens, mass = compute_unit_vectors([ra], [dec]), 2e-6  # an Einstein radius of 1.9 arcmin
    geometry = FieldGeometry(footprint, ARCMIN, CPU_BACKEND)
    sums = deposit_points(geometry.grid, lens, np.ones((1, 1)))[:, 0]
    plane = Plane(500, 490, 510, 1, geometry.solve(sums * WEIGHT_UNIT * mass))
    tracer = RayTracer(RayGrid.enclose(footprint, ARCMIN), Cosmology(0.3, 0.7), CPU_BACKEND)
    tracer.advance(plane)
    sources = list_directions(footprint)
    sources = sources[np.linalg.norm(sources - lens, axis=1) > 12 * ARCMIN]
    columns = tracer.lens_sources(1000 * sources, None)
    images = compute_unit_vectors(columns["ra"], columns["dec"])
    expected = sum_point_lenses(lens, np.array([mass / 2]), images)
    shear = columns["gamma1"] - 1j * columns["gamma2"]  # TreeCorr's x axis points west
    np.testing.assert_allclose(shear, expected[:, 3:] @ [1, 1j], rtol=0.01)
    outward = images * (images @ lens.T) - lens
    outward /= np.linalg.norm(outward, axis=1, keepdims=True)
    deflection = np.hypot(expected[:, :1], expected[:, 1:2])
    assert np.abs((images - sources) / deflection - outward).max() < 0.01


def test_samples_outside_the_field_are_finite(backend):
    directions = np.vstack([np.eye(3), -np.eye(3)])
    arguments = directions, np.ones(1), np.array([[0, 0.01, 1]]), get_backend(backend)
    assert np.isfinite(
        to_host(lens_points(FieldGrid.enclose(directions[2:3], 0, 0.01), *arguments))
    ).all()


def deposit_points(grid, position, weights, backend=CPU_BACKEND):
    sums = backend.xp.zeros((grid.node_count, weights.shape[1]), np.int64)
    grid.deposit(sums, backend.asarray(position), backend.asarray(weights), backend)
    return to_host(sums)


def test_deposit_does_not_depend_on_order_or_chunks(backend):
    rng, backend = np.random.default_rng(0), get_backend(backend)
    grid, count = FieldGrid.enclose(np.eye(3)[:1], 0.1, 0.01), 30_000
    position = rng.normal([3, 0, 0], 1, (count, 3)).astype(np.float32)
    position[:2] = [0, 0, 0], [-1, 0, 0]  # the observer and the antipode have no node
    weights = rng.random((count, 2), np.float32)
    expected = deposit_points(grid, position, weights, backend)
    chunks = np.split(rng.permutation(count), [0, 1000])
    actual = sum(deposit_points(grid, position[rows], weights[rows], backend) for rows in chunks)
    np.testing.assert_array_equal(actual, expected)
    totals = weights[2:].sum(axis=0, dtype=np.float64)
    np.testing.assert_allclose(expected.sum(axis=0) * WEIGHT_UNIT, totals, rtol=1e-8)


@given(st.floats(0, 360), st.floats(-90, 90), st.floats(-4, -1), st.integers(0, 100))
def test_nodes_are_within_their_radii_of_a_point(ra, dec, log_spacing, seed):
    center, spacing = compute_unit_vectors([ra], [dec]), 10**log_spacing
    grid, rng = FieldGrid.enclose(center, 3 * spacing, spacing), np.random.default_rng(seed)
    point = center + 10 ** rng.uniform(-3, 1) * rng.normal(size=3)
    point /= np.linalg.norm(point)
    sums = deposit_points(grid, point, np.ones((1, 1)))[:, 0]
    rows = np.flatnonzero(sums)
    assert sums.sum() * WEIGHT_UNIT == pytest.approx(1, abs=1e-6)
    directions, radii, solid_angles = grid.get_nodes(slice(rows[0], rows[-1] + 1))
    rows -= rows[0]
    assert (np.linalg.norm(directions[rows] - point, axis=1) < radii[rows]).all()
    assert (solid_angles[rows] > 0).all()


def test_uniform_matter_equals_the_solid_angles_and_does_not_lens():
    footprint, count = SkyRange((10, 30), (20, 30)), 1_000_000
    geometry = FieldGeometry(footprint, 0.03, CPU_BACKEND)
    indices = np.arange(count) + 0.5  # a Fibonacci lattice
    dec = np.degrees(np.arcsin(2 * indices / count - 1))
    position = compute_unit_vectors(180 * (1 + math.sqrt(5)) * indices, dec)
    sums = deposit_points(geometry.grid, position, np.ones((count, 1)))[:, 0]
    masses = sums * WEIGHT_UNIT * 4 * math.pi / count
    solid_angles = geometry.grid.get_nodes(slice(None))[2]
    assert solid_angles.sum() == pytest.approx(4 * math.pi, rel=3e-5)
    np.testing.assert_allclose(masses, solid_angles, rtol=2e-3, atol=2 * 4 * math.pi / count)
    # κ is 1 over the whole sphere, where it has no potential.
    for residual in solid_angles, masses - solid_angles:
        assert np.abs(geometry.solve(residual).sample(list_directions(footprint))).max() < 2e-3


def test_equals_the_spherical_geometry_on_the_same_particles():
    pytest.importorskip("ducc0")
    errors = compare_with_sphere(SkyRange((340, 10), (60, 75)), math.pi / 256, 20_000)
    # Each geometry's assignment aliases about 2% of the particles' shot noise in κ and shear.
    assert (errors < [0.002, 0.03, 0.03]).all()


def test_node_count_follows_the_area_of_a_strip_in_any_direction():
    along, across = np.meshgrid(np.linspace(-0.1, 0.1, 50), np.linspace(-0.01, 0.01, 5))
    for angle in 0, 0.5, 2:
        points = (along + 1j * across).ravel() * np.exp(1j * angle)
        directions = compute_unit_vectors(np.degrees(points.real), np.degrees(points.imag))
        assert 1 < FieldGrid.enclose(directions, 0, 2e-5).node_count * 2e-5**2 / 0.004 < 1.25


def test_rejects_a_field_beyond_a_hemisphere():
    for footprint in SkyRange(), SkyRange((0, 360), (-5, 5)):
        with pytest.raises(InputError, match="within 90° of its centre"):
            FieldGeometry(footprint, ARCMIN, CPU_BACKEND)


def test_geometry_is_picklable_and_an_empty_plane_does_not_lens():
    footprint = FIELDS["equator"][0]
    geometry = pickle.loads(pickle.dumps(FieldGeometry(footprint, 5 * ARCMIN, CPU_BACKEND)))
    potential = geometry.solve(np.zeros(geometry.grid.node_count, np.float32))
    assert not potential.sample(list_directions(footprint)).any()


@pytest.mark.emulated
def test_plane_stays_on_the_device(emulated_cupy):
    footprint, backend = FIELDS["equator"][0], get_backend("gpu")
    geometry = FieldGeometry(footprint, 2 * ARCMIN, backend)
    masses = backend.xp.ones(geometry.grid.node_count, np.float32)
    directions = backend.asarray(list_directions(footprint))
    geometry.solve(masses)
    transferred_bytes = MACHINE.uploaded + MACHINE.downloaded
    geometry.solve(masses).sample(directions)
    assert MACHINE.uploaded + MACHINE.downloaded - transferred_bytes < 100
