"""The solver on the sphere, against the formulae of a point mass."""

import math
import sys
import tracemalloc

import numpy as np
import pytest
from scipy.interpolate import BSpline

from addgals_gpu.backend import CPU_BACKEND, get_backend, to_host
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.doctor.field_cases import sum_point_lenses
from addgals_gpu.errors import InputError
from addgals_gpu.lensing.plane import Plane
from addgals_gpu.lensing.ray_grid import RayGrid
from addgals_gpu.lensing.sphere import SphereGeometry
from addgals_gpu.lensing.tracing import RayTracer
from addgals_gpu.sky.coordinates import compute_unit_vectors
from addgals_gpu.sky.footprints import FULL_SKY, SkyRange

MASS = 1e-3  # convergence times steradians


def create_sphere(footprint, ring_count, backend=CPU_BACKEND):
    pytest.importorskip("ducc0")
    return SphereGeometry(footprint, math.pi / ring_count, backend)


def solve_point_mass(sphere, ra, dec):
    rings, column_count = sphere.find_rings(0, 1), 2 * sphere.ring_count
    spline = BSpline.basis_element(np.arange(-1.5, 2), extrapolate=False)
    rows = np.array(rings) + 0.5 - math.radians(90 - dec) / sphere.spacing
    columns = (np.arange(column_count) - math.radians(ra) / sphere.spacing + 9) % column_count - 9
    mass = MASS * np.outer(np.nan_to_num(spline(rows)), np.nan_to_num(spline(columns)))
    return sphere.solve(mass.astype(np.float32), rings)


def draw_annulus(ra, dec, inner, outer):
    rng = np.random.default_rng(0)
    radii, angles = rng.uniform(inner, outer, 300), rng.uniform(0, math.tau, 300)
    local = [np.cos(radii), np.sin(radii) * np.cos(angles), np.sin(radii) * np.sin(angles)]
    return np.transpose(local) @ compute_unit_vectors([ra, ra + 90, ra], [dec, 0, dec + 90])


def assert_within_one_percent(actual, expected):
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.01


@pytest.mark.parametrize(
    ("ra", "dec", "footprint"),
    [
        (0.1, 0, SkyRange((340, 20), (-20, 20))),
        (181, 70, SkyRange((120, 240), (50, 89))),
        (0, 90, SkyRange(dec=(70, 90))),
        (33, -89.8, FULL_SKY),
        (180, -77, FULL_SKY),
    ],
)
def test_point_mass_deflects_and_shears_within_one_percent(ra, dec, footprint):
    sphere, lens = create_sphere(footprint, 256), compute_unit_vectors([ra], [dec])
    tracer = RayTracer(RayGrid.enclose(footprint, sphere.spacing), Cosmology(0.3, 0.7), CPU_BACKEND)
    tracer.advance(Plane(300, 290, 310, 1, solve_point_mass(sphere, ra, dec)))
    sources = draw_annulus(ra, dec, 12 * sphere.spacing, 25 * sphere.spacing)
    columns = tracer.lens_sources(1000 * sources, None)
    images = compute_unit_vectors(columns["ra"], columns["dec"])
    expected = 0.7 * sum_point_lenses(lens, np.array([MASS]), images)
    east = compute_unit_vectors(columns["ra"] + 90, 0 * columns["dec"])
    deflection = np.einsum("ink,nk->ni", [east, np.cross(images, east)], images - sources)
    assert_within_one_percent(deflection, expected[:, :2])
    shear = np.column_stack([columns["gamma1"], -columns["gamma2"]])
    assert_within_one_percent(shear, expected[:, 3:])


def test_every_backend_samples_the_potential_up_to_the_poles(backend):
    sphere = create_sphere(FULL_SKY, 75, backend := get_backend(backend))
    poles = [[0, 0, 1], [0, 0, -1], [-1e-9, 1e-9, 1], [-1, 0, 0], [-1, -1e-17, 0]]
    directions = np.vstack([draw_annulus(100, 10, 0.6, 1.7), poles])
    actual = to_host(solve_point_mass(sphere, 100, 10).sample(backend.asarray(directions)))
    expected = sum_point_lenses(compute_unit_vectors([100], [10]), np.array([MASS]), directions)
    assert_within_one_percent(actual[:, :2], expected[:, :2])
    np.testing.assert_allclose(actual[:, 2:], expected[:, 2:], 0.01, 0.01 * MASS)


def test_nan_direction_reads_inside_the_table(backend):
    sphere = create_sphere(FULL_SKY, 32, backend := get_backend(backend))
    values = solve_point_mass(sphere, 0, 0).sample(backend.asarray(np.full((3, 3), np.nan)))
    assert np.isfinite(to_host(values)).all()


def test_planes_may_be_coarser_than_the_rays():
    spheres = [create_sphere(FULL_SKY, ring_count) for ring_count in (64, 160)]
    rays = RayGrid.enclose(FULL_SKY, spheres[1].spacing)
    tracer, expected = RayTracer(rays, Cosmology(0.3, 0.7), CPU_BACKEND, born=True), 0
    directions = draw_annulus(10, 40, 0, 0.3)
    for distance, sphere in zip((200, 600), spheres, strict=True):
        tracer.advance(plane := Plane(distance, 0, 0, 1, solve_point_mass(sphere, 10, 40)))
        expected += (1 - distance / 1000) * plane.potential.sample(directions)[:, 2]
    actual = tracer.compute_convergence(directions, 1000, None)
    np.testing.assert_allclose(actual, expected, 0, 0.02 * expected.max())


def test_uniform_matter_does_not_lens():
    rings = (sphere := create_sphere(FULL_SKY, 48)).find_rings(0, 1)
    mass = np.repeat(sphere.compute_solid_angles(rings)[:, None], 96, axis=1)
    assert mass.sum() == pytest.approx(4 * math.pi)
    assert np.abs(sphere.solve(mass, rings).values).max() < 2e-3


def test_banded_synthesis_equals_one_band_and_fits_its_estimate(monkeypatch):
    sphere = create_sphere(SkyRange(dec=(-20, 90)), 384)
    expected = solve_point_mass(sphere, 10, 20).values
    monkeypatch.setattr("addgals_gpu.lensing.sphere._MIN_BAND_RINGS", 16)
    monkeypatch.setattr("addgals_gpu.lensing.sphere._NODES_PER_TASK", 1)
    np.testing.assert_allclose(solve_point_mass(sphere, 10, 20).values, expected, 0, 1e-5)
    mass = np.zeros((len(rings := sphere.find_rings(1, 1)), 768), np.float32)
    tracemalloc.start()
    sphere.solve(mass, rings)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.7 < peak / sphere.estimate_bytes() < 1.1


def test_missing_ducc0_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ducc0", None)
    with pytest.raises(InputError, match="install the extra lensing"):
        SphereGeometry(FULL_SKY, 0.01, CPU_BACKEND)
