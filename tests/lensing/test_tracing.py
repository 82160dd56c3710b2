"""The ray tracer, on analytic planes, against single rays traced in three dimensions."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

from addgals_gpu.backend import CPU_BACKEND, convert_like, get_backend, to_host
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.lensing.alignments import MAX_INTRINSIC_SHEAR
from addgals_gpu.lensing.plane import Plane
from addgals_gpu.lensing.ray_grid import RayGrid
from addgals_gpu.lensing.tracing import MAX_MAGNIFICATION, RayTracer
from addgals_gpu.sky.coordinates import compute_angles, compute_unit_vectors
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import SkyRange

ARCMIN = math.radians(1 / 60)
COSMOLOGY = Cosmology(0.3, 0.7)
FIELDS = {
    "across RA 0": ((0, 0), SkyRange((359.8, 0.2), (-0.2, 0.2))),
    "Dec 70": ((120, 70), SkyRange((119.4, 120.6), (69.8, 70.2))),
    "south pole": ((0, -90), SkyRange(dec=(-90, -89.75))),
}


def compute_axes(directions):
    ra, _ = compute_angles(directions)
    east = compute_unit_vectors(ra + 90, 0 * ra)
    return east, np.cross(directions, east)


def normalise(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def offset_directions(center, offsets):
    """Return the directions at `offsets`, in arcmin, from the (RA, Dec) `center`."""
    ra, dec = center
    origin, *axes = compute_unit_vectors([ra, ra + 90, ra], [dec, 0, dec + 90])
    return normalise(origin + ARCMIN * np.reshape(offsets, (-1, 2)) @ axes)


@dataclass
class CoredLens:
    """The potential `radius` √(chord² + `core`²), which is isothermal outside its core."""

    center: np.ndarray
    radius: float
    core: float = 4 * ARCMIN

    def compute_gradient(self, directions):
        root = np.sqrt(np.square(directions - self.center).sum(axis=1) + self.core**2)
        tangent = directions * (directions @ self.center)[:, None] - self.center
        return self.radius * tangent / root[:, None], root

    def sample(self, directions):
        gradient, root = self.compute_gradient(host := to_host(directions))
        x, y = ((gradient * axis).sum(axis=1) for axis in compute_axes(host))
        scale = -1 / (self.radius * root)
        kappa = self.radius * (host @ self.center) / root + scale * (x * x + y * y) / 2
        values = np.column_stack([x, y, kappa, scale * (x * x - y * y) / 2, scale * x * y])
        return convert_like(directions, values.astype(np.float32))


def build_planes(center):
    lenses = offset_directions(center, [(1, 2), (-4, 0), (3, -3)])
    return [
        Plane(distance, distance - 100, distance + 300, 2.0, CoredLens(lens, 2 * ARCMIN))
        for distance, lens in zip((200, 600, 1000), lenses, strict=True)
    ]


def create_tracer(footprint, backend=CPU_BACKEND, cosmology=COSMOLOGY, spacing=0.8, **options):
    return RayTracer(RayGrid.enclose(footprint, spacing * ARCMIN), cosmology, backend, **options)


def trace_in_space(observed, planes, distances, born=False):
    """Return the direction of the point at `distances` on each straight-segmented ray."""
    if born:
        return normalise(
            observed
            - sum(
                (1 - plane.distance / distances[:, None])
                * plane.potential.compute_gradient(observed)[0]
                for plane in planes
            )
        )

    def move_to_sphere(position, heading, radius):
        along = (position * heading).sum(axis=1)
        length = np.sqrt(along**2 + radius**2 - np.square(position).sum(axis=1)) - along
        return position + length[:, None] * heading

    position, heading = 0 * observed, observed
    for plane in planes:
        position = move_to_sphere(position, heading, plane.distance)
        heading = normalise(heading - plane.potential.compute_gradient(normalise(position))[0])
    return normalise(move_to_sphere(position, heading, distances))


def compute_expected_columns(observed, *args):
    """Return the sources and their columns, by finite differences on the axes west and north."""
    east, north = compute_axes(observed)
    axes, step = np.array([-east, north]), 1e-6
    differences = [
        trace_in_space(normalise(observed + step * axis), *args)
        - trace_in_space(normalise(observed - step * axis), *args)
        for axis in axes
    ]
    (xx, xy), (yx, yy) = np.einsum("ink,jnk->ijn", axes, differences) / (2 * step)
    columns = {"kappa": 1 - (xx + yy) / 2, "gamma1": (yy - xx) / 2, "gamma2": -(xy + yx) / 2}
    columns |= {"rotation": (xy - yx) / 2, "magnification": 1 / (xx * yy - xy * yx)}
    return trace_in_space(observed, *args), columns


def assert_matches_rays_in_space(center, footprint, backend, born, has_own_plane):
    rng, planes = np.random.default_rng(0), build_planes(center)
    observed = offset_directions(center, rng.uniform(-9, 9, (200, 2)))
    distances = rng.uniform(1000, 1012 if has_own_plane else 2000, 200)
    sources, expected = compute_expected_columns(observed, planes, distances, born)
    tracer = create_tracer(footprint, backend, born=born)
    for plane in planes[: 2 if has_own_plane else 3]:
        tracer.advance(plane)
    actual = tracer.lens_sources(distances[:, None] * sources, planes[2] if has_own_plane else None)
    errors = np.linalg.norm(compute_unit_vectors(actual["ra"], actual["dec"]) - observed, axis=1)
    assert errors.max() < 2e-3 * ARCMIN
    for name, values in expected.items():
        power = -1 if name == "magnification" else 1  # its inverse is the Jacobian's determinant
        np.testing.assert_allclose(actual[name] ** power, values**power, 0, 2e-4, err_msg=name)
    assert born or np.abs(expected["rotation"]).max() > 1e-3


@pytest.mark.parametrize(("born", "has_own_plane"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("name", FIELDS)
def test_columns_match_rays_traced_in_space(name, born, has_own_plane):
    assert_matches_rays_in_space(*FIELDS[name], CPU_BACKEND, born, has_own_plane)


def test_every_backend_matches_rays_traced_in_space(backend):
    assert_matches_rays_in_space(*FIELDS["south pole"], get_backend(backend), False, True)


def test_born_samples_the_own_plane_at_the_source_without_coupling():
    center, footprint = FIELDS["Dec 70"]
    (first, _, own), directions = build_planes(center), offset_directions(center, [(3, 0)])
    (tracer := create_tracer(footprint, born=True)).advance(first)
    actual = tracer.compute_convergence(directions, 1250, own)
    front, back = (plane.potential.sample(directions)[0, 2] for plane in (first, own))
    assert actual[0] == pytest.approx(0.84 * front + 0.2 * back, 1e-3)


def test_source_in_front_of_its_plane_is_not_lensed():
    center, footprint = FIELDS["Dec 70"]
    directions, plane = offset_directions(center, [(2, 1), (0, 0)]), build_planes(center)[0]
    position = np.vstack([199 * directions, np.zeros(3)])
    columns = create_tracer(footprint).lens_sources(position, plane)
    np.testing.assert_allclose([columns["ra"], columns["dec"]], compute_angles(position), 0, 1e-10)
    assert not np.any([columns[name] for name in ("kappa", "gamma1", "gamma2", "rotation")])
    assert (columns["magnification"] == 1).all()


@pytest.mark.parametrize("has_own_plane", [False, True])
@pytest.mark.parametrize("dark_energy", [0.3, 0.7, 1.1])
def test_weights_are_ratios_of_astropy_distances(dark_energy, has_own_plane):
    center, footprint = FIELDS["across RA 0"]
    cosmology, redshifts = Cosmology(0.3, 0.7, dark_energy), (0.5, 2.0)
    lens_distance, distance = get_distance_table(cosmology).compute_distance(redshifts)
    lens = CoredLens(offset_directions(center, (0, 0))[0], 0.1 * ARCMIN)
    plane, tracer = (
        Plane(lens_distance, 0, 1e4, 1, lens),
        create_tracer(footprint, cosmology=cosmology),
    )
    if not has_own_plane:
        tracer.advance(plane)
    kappa = tracer.compute_convergence(
        lens.center[None], distance, plane if has_own_plane else None
    )
    compute_distance = cosmology.to_astropy().angular_diameter_distance
    weight = float(compute_distance(*redshifts) / compute_distance(redshifts[1]))
    assert kappa[0] == pytest.approx(weight * lens.radius / lens.core, 1e-3)


def test_plane_at_the_observer_has_unit_weight():
    center, footprint = FIELDS["across RA 0"]
    lens, tracer = CoredLens(np.array([1.0, 0, 0]), 0.1 * ARCMIN), create_tracer(footprint)
    tracer.advance(Plane(0, 0, 10, 1, lens))
    kappa = tracer.compute_convergence(offset_directions(center, (0, 0)), 50, None)
    assert kappa[0] == pytest.approx(0.1 / 4, 1e-3)


def test_strong_lens_gives_every_source_a_finite_image_at_a_minimum(backend):
    center, footprint = FIELDS["Dec 70"]
    planes = build_planes(center)[:2]
    for plane in planes:
        plane.potential.radius, plane.potential.core = 5 * ARCMIN, 2.5 * ARCMIN
    tracer = create_tracer(footprint, get_backend(backend), spacing=0.6)
    for plane in planes:
        tracer.advance(plane)
    sources = offset_directions(center, np.random.default_rng(0).normal(0, 2, (2000, 2)))
    columns = tracer.lens_sources(2000 * sources, None)
    images, distances = compute_unit_vectors(columns["ra"], columns["dec"]), np.full(2000, 2000)
    traced, expected = compute_expected_columns(images, planes, distances)
    assert np.linalg.norm(traced - sources, axis=1).max() < 0.01 * ARCMIN
    assert (expected["magnification"] > 1).all()
    assert expected["magnification"].max() > 20
    assert (tracer.compute_convergence(sources, 2000, None) > 1).any()
    assert 1 < columns["magnification"].min() < columns["magnification"].max() <= MAX_MAGNIFICATION


def test_magnification_is_capped_at_an_einstein_ring():
    center, footprint = FIELDS["across RA 0"]
    lens, tracer = CoredLens(np.array([1.0, 0, 0]), 16 * ARCMIN), create_tracer(footprint)
    tracer.advance(Plane(500, 0, 1000, 1, lens))
    columns = tracer.lens_sources(1000 * offset_directions(center, (1e-4, 0)), None)
    assert columns["magnification"][0] == MAX_MAGNIFICATION


def test_resumed_tracer_and_other_batches_give_equal_results():
    center, footprint = FIELDS["Dec 70"]
    first, second, own = build_planes(center)
    position = 1100 * offset_directions(center, np.random.default_rng(0).normal(0, 3, (50, 2)))
    (tracer := create_tracer(footprint)).advance(first)
    resumed = create_tracer(footprint, state=tracer.state)
    tracer.advance(second)
    resumed.advance(second)
    expected = tracer.lens_sources(position, own)
    batches = [resumed.lens_sources(batch, own) for batch in np.split(position, [0, 1, 20])]
    for name, values in expected.items():
        assert np.array_equal(np.concatenate([batch[name] for batch in batches]), values)
    with pytest.raises(ValueError, match="state must be float32"):
        create_tracer(footprint, spacing=2, state=tracer.state)


def test_sources_far_from_the_rays_get_finite_columns(backend):
    center, footprint = FIELDS["across RA 0"]
    tracer = create_tracer(footprint, get_backend(backend), spacing=3)
    tracer.advance(build_planes(center)[0])
    columns = tracer.lens_sources(900 * np.vstack([np.eye(3), -np.eye(3)]), None)
    assert np.isfinite(list(columns.values())).all()


def test_positive_alignment_amplitude_points_galaxies_at_an_overdensity():
    center, footprint = FIELDS["across RA 0"]
    lens = CoredLens(np.array([1.0, 0, 0]), ARCMIN)
    position = offset_directions(center, [(5, 0), (0, 5), (-4, 4)])  # east, north and north-west
    tracer, plane = create_tracer(footprint), Plane(10, 0, 20, 0.02, lens)
    columns = tracer.lens_sources(position, plane, alignment_amplitude=2)
    intrinsic = columns["gamma1_ia"] + 1j * columns["gamma2_ia"]
    tidal = np.hypot(*lens.sample(position)[:, 3:].T) / plane.mean_convergence
    np.testing.assert_allclose(intrinsic, 2 * 0.0139 * 0.3 * tidal * np.array([1, -1, 1j]), 3e-3)
    columns = tracer.lens_sources(position, plane, alignment_amplitude=1000)
    np.testing.assert_allclose(
        np.hypot(columns["gamma1_ia"], columns["gamma2_ia"]), MAX_INTRINSIC_SHEAR, 1e-6
    )
