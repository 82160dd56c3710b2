"""Lens planes from particles, against formulae."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import qmc

import addgals_gpu as ag
from addgals_gpu.backend import get_backend, to_host
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.demo.files import write_snapshot
from addgals_gpu.doctor.ring_cases import deposit_on_rings, sum_windows
from addgals_gpu.lensing import plan as plan_module
from addgals_gpu.lensing import shell_particles
from addgals_gpu.lensing.plan import PlanePlan
from addgals_gpu.pipeline.lightcone import LightconeSpec, SnapshotSet
from addgals_gpu.sky.coordinates import compute_radii, compute_unit_vectors, positions_to_pixels
from addgals_gpu.sky.footprints import FULL_SKY, Mask, SkyRange
from addgals_gpu.sky.regions import Region
from addgals_gpu.tiling.checkpoints import DiskStore
from addgals_gpu.tiling.memory_store import MemoryStore

pytest.importorskip("astropy")
from tests.support.cones import COSMOLOGY, draw_directions
from tests.support.lens_planes import create_lightcone, create_plan, sample_planes

FIELD = SkyRange((350, 10), (-10, 10))
FOUR_PI_G_OVER_C2 = 6.0135e-19  # Mpc / Msun


def draw_uniform_cone(footprint, far, power, near=0.0):
    """2^power quasi-random points, which have far less than Poisson noise."""
    (west, east), sines = footprint.ra, np.sin(np.radians(footprint.dec))
    u, v, w = qmc.Sobol(3, rng=0).random_base2(power).T
    dec = np.degrees(np.arcsin(sines[0] + v * np.diff(sines)))
    directions = compute_unit_vectors(west + u * ((east - west) % 360 or 360), dec)
    return directions * np.cbrt(near**3 + w * (far**3 - near**3))[:, None]


def compute_born_fields(plan, directions, source_distance):
    """The deflection, convergence and shear in flat space, and the mean that was subtracted."""
    distances, means, values = sample_planes(plan, directions)
    weights = np.maximum(1 - distances / source_distance, 0)
    return np.tensordot(weights, values, 1), weights @ means


def test_ring_deposit_matches_splines_at_the_poles_and_across_ra_0(backend):
    special = [[0, 0, 2], [0, 0, -2], [1, 0, 0], [1, -1e-7, 0], [-1, 0, 0.1], [1e-3, 1e-3, -9]]
    position = np.float32([*special, *(5 * draw_directions(300))])
    weights = np.random.default_rng(0).random((len(position), 2), np.float32)
    backend = get_backend(backend)
    actual = deposit_on_rings(7, backend.asarray(weights), backend.asarray(position), backend)
    np.testing.assert_allclose(to_host(actual), sum_windows(7, weights, position), atol=1e-5)


def test_ring_deposit_is_independent_of_order_and_threads(monkeypatch):
    position, weights = np.float32(draw_directions(900)), np.ones((900, 2), np.float32)
    expected = deposit_on_rings(9, weights, position, get_backend("cpu"))
    monkeypatch.setattr("cpu_fallback.rings._MIN_POINTS_PER_THREAD", 10)
    monkeypatch.setattr("cpu_fallback.rings.get_thread_count", lambda: 13)
    actual = deposit_on_rings(9, weights, position[::-1].copy(), get_backend("cpu"))
    np.testing.assert_array_equal(actual, expected)


def require_geometry(geometry):
    if geometry == "sphere":
        pytest.importorskip("ducc0")


@pytest.mark.parametrize("geometry", ["field", "sphere"])
@pytest.mark.parametrize(
    ("distances", "source_distance"),
    [([42], 250), ([499.9, 500.1], 750), ([490], 500), ([260], 510)],
    ids=["near the observer", "across two shells", "just before the source", "a shell before it"],
)
def test_point_mass_has_its_own_lensing_efficiency(geometry, distances, source_distance):
    require_geometry(geometry)
    mass, distances, offsets = 1e15, np.array(distances), np.array([11, 14])
    position, region = (
        distances[:, None] * compute_unit_vectors([0], [70]),
        Region(FULL_SKY, 0, 750),
    )
    reader = create_lightcone(region, position, mass)
    plan = create_plan(
        reader,
        regions=[replace(region, footprint=SkyRange((350, 10), (50, 75)))],
        geometry=geometry,
        resolution=60,
        shell_width=250,
    )
    directions = compute_unit_vectors([0, 0], 70 - offsets)
    actual = compute_born_fields(plan, directions, source_distance)[0][:, 3]
    grid = np.linspace(0, 1, 1000)
    redshift = np.interp(
        distances, COSMOLOGY.to_astropy().comoving_distance(grid).value * 0.68, grid
    )
    efficiency = (1 + redshift) * (1 / distances - 1 / source_distance)
    expected = FOUR_PI_G_OVER_C2 * mass * efficiency.sum() / np.tan(np.radians(offsets) / 2) ** 2
    np.testing.assert_allclose(actual, expected / (4 * math.pi), rtol=0.012)


@pytest.mark.parametrize(
    ("geometry", "footprint"), [("field", FIELD), ("sphere", SkyRange((330, 30), (60, 90)))]
)
def test_uniform_matter_without_a_buffer_does_not_lens(geometry, footprint):
    require_geometry(geometry)
    position = draw_uniform_cone(footprint, 200, 18)
    reader = create_lightcone(Region(footprint, 0, 200), position)
    plan = create_plan(reader, geometry=geometry, resolution=90, shell_width=100)
    directions = position[:3000] / compute_radii(position[:3000])[:, None]
    fields, mean = compute_born_fields(plan, directions, 200)
    # The convergence of the mean density is 3/2 Omega_m (H0 / c)² ∫ χ (1 - χ / 200) (1 + z) dχ.
    assert mean == pytest.approx(1.5 * 0.3 / 2997.9**2 * 200**2 / 6 * 1.034, rel=0.015)
    assert abs(fields[:, 2].mean()) < 1e-3 * mean
    assert np.abs(fields[:, 2:]).max() < 0.01 * mean  # an unsubtracted edge would give 0.5


BLOB = positions_to_pixels(compute_unit_vectors([0, 3, 6, 6, 355, 2], [0, 2, 2, 6, -3, -5]), 16)


@pytest.mark.parametrize(
    ("geometry", "buffer", "footprint"),
    [
        ("field", 15, SkyRange((355, 10), (-5, 8))),
        ("field", 0, SkyRange(dec=(-90, -80))),
        ("field", 15, Mask.from_pixels(16, BLOB)),
        ("sphere", 0, SkyRange((340, 20), (60, 90))),
        ("sphere", 15, SkyRange(dec=(-90, -82))),
    ],
)
def test_planes_use_only_nodes_that_the_particles_fill(geometry, buffer, footprint):
    """Removing the particles that a lightcone would not have changes no bit."""
    require_geometry(geometry)
    region, rng = Region(footprint, 0, 200, buffer), np.random.default_rng(0)
    position = draw_directions(40_000) * rng.uniform(1, 200, (40_000, 1))
    position = position[region.compute_signed_distance(position, 60) > -50]
    is_stored = region.compute_signed_distance(position, 1.01 * buffer + 1e-9) >= -buffer
    directions = position[region.contains(position)][:50]
    directions /= compute_radii(directions)[:, None]

    def sample_particles(rows):
        reader = create_lightcone(region, position[rows], 1e10)
        plan = create_plan(reader, geometry=geometry, resolution=100, shell_width=100)
        return sample_planes(plan, directions)[2]

    expected = sample_particles(slice(None))
    np.testing.assert_array_equal(sample_particles(is_stored), expected)
    assert (sample_particles(region.contains(position)) != expected).any() == bool(buffer)


@pytest.fixture
def clumpy_reader():
    position = draw_uniform_cone(FIELD, 200, 12)
    return create_lightcone(Region(FIELD, 0, 200), position.repeat(np.arange(4096) % 4, axis=0))


DIRECTIONS = compute_unit_vectors([355, 0, 7], [-6, 1, 3])
OPTIONS = {"resolution": 90, "shell_width": 50}


def test_storage_and_restarts_change_no_bit_and_read_once(clumpy_reader, tmp_path, monkeypatch):
    monkeypatch.setattr(shell_particles, "CHUNK_ROWS", 700)
    plan, results = create_plan(clumpy_reader, **OPTIONS), []
    store = MemoryStore(DiskStore(tmp_path))
    store.set_limits(20_000, 0)
    store.put("lens-particles-5", {"position": np.ones((9, 3), np.float32)})  # of an earlier run
    for holds_sums, start in (True, 0), (False, 0), (True, 3), (False, 3):
        monkeypatch.setattr(PlanePlan, "holds_sums", lambda *_, value=holds_sums: value)
        clumpy_reader.read_counts.clear()
        results.append(sample_planes(plan, DIRECTIONS, store, start))
        assert sum(clumpy_reader.read_counts) == len(clumpy_reader)
        for actual, expected in zip(results[-1], results[0], strict=True):
            np.testing.assert_array_equal(actual, expected[start:])
    assert (store.host_bytes, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize("geometry", ["field", "sphere"])
def test_backends_agree(clumpy_reader, backend, geometry):
    require_geometry(geometry)
    options = {"resolution": 100, "shell_width": 200, "geometry": geometry}
    actual, expected = (
        sample_planes(create_plan(clumpy_reader, backend=name, **options), DIRECTIONS)[2]
        for name in (backend, "cpu")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_joined_simulations_equal_one(clumpy_reader):
    region, position = clumpy_reader.region, clumpy_reader.position
    light = create_lightcone(region, position.repeat(2, axis=0))
    regions = [replace(region, far=100), replace(region, near=100)]
    actual = sample_planes(
        create_plan(light, clumpy_reader, regions=regions, **OPTIONS), DIRECTIONS
    )
    expected = sample_planes(create_plan(clumpy_reader, **OPTIONS), DIRECTIONS)
    np.testing.assert_allclose(actual[2], expected[2], atol=1e-5 * np.abs(expected[2]).max())


@pytest.mark.parametrize(("far", "is_measured"), [(200, False), (3000, True)])
def test_density_beyond_cosmic_variance_is_measured(far, is_measured, caplog):
    region = Region(FIELD, 0, far)
    reader = create_lightcone(region, position := draw_uniform_cone(FIELD, far, 16))
    reader = create_lightcone(region, position, 0.9 * reader.particle_mass)
    plan = create_plan(reader, resolution=90, shell_width=far / 4)
    fields, mean = compute_born_fields(plan, DIRECTIONS, far)
    assert fields[:, 2].mean() / mean == pytest.approx(0 if is_measured else -0.1, abs=0.02)
    assert ("0.9 times the cosmology's mean density" in caplog.text) == is_measured


@pytest.mark.parametrize(("resolution", "is_too_coarse"), [(15, False), (90, True)])
def test_warns_if_the_edge_takes_much_of_the_footprint(
    clumpy_reader, resolution, is_too_coarse, caplog
):
    sample_planes(create_plan(clumpy_reader, resolution=resolution, shell_width=200), DIRECTIONS)
    assert ("far enough from the particles' edge" in caplog.text) == is_too_coarse


def test_curvature_scales_the_convergence_by_the_transverse_distance():
    cosmology, far = Cosmology(0.3, 0.68, Ode0=0.4), 3000
    reader = create_lightcone(
        Region(FIELD, 0, far), draw_uniform_cone(FIELD, far, 8), None, cosmology
    )
    distances, means, _ = sample_planes(
        create_plan(reader, resolution=100, shell_width=300), DIRECTIONS
    )
    reference, grid = cosmology.to_astropy(), np.linspace(0, 3, 1000)
    redshift = np.interp(distances[8], reference.comoving_distance(grid).value * 0.68, grid)
    transverse = reference.comoving_transverse_distance(redshift).value * 0.68
    expected = 1.5 * 0.3 / 2997.9**2 * (1 + redshift) * transverse * 300
    assert means[8] == pytest.approx(expected, rel=0.01)  # flat space is 6% lower


def test_view_equals_its_file_in_any_number_of_passes(tmp_path, monkeypatch):
    position = np.random.default_rng(0).uniform(0, 90, (1500, 3)).astype(np.float32)
    paths = [tmp_path / "near.hdf5", tmp_path / "far.hdf5"]
    for path, redshift in zip(paths, (0, 0.08), strict=True):
        header = {"box_size": 90, "redshift": redshift, "cosmology": COSMOLOGY}
        mass = COSMOLOGY.mean_density * 90**3 / len(position)
        position = position[:, ::-1]
        write_snapshot(
            ag.Particles(position=position, velocity=position, particle_mass=mass, **header), path
        )
    options = {"z_max": 0.07, "footprint": str(FIELD), "buffer": plan_module.VIEW_MARGIN}
    stored = ag.build_lightcone(paths, tmp_path / "cone.h5", **options)
    expected = sample_planes(create_plan(stored, **OPTIONS), DIRECTIONS)[2]
    view, _ = SnapshotSet.from_spec(LightconeSpec(paths, []), str(FIELD), (0, 0.07)).create_view()
    for batch_size, batch_count in (1e9, 1), (1000, 3):
        monkeypatch.setattr(plan_module, "_MIN_BATCH_SIZE", batch_size)
        monkeypatch.setattr(plan_module, "_SNAPSHOTS_PER_BATCH", 0)
        plan = create_plan(view, **OPTIONS)
        assert len(plan.list_batches(plan.sources[0])) >= batch_count
        actual = sample_planes(plan, DIRECTIONS)[2]
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
