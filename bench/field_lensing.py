"""Measure the lensing of small fields: ``python -m bench.field_lensing [--backend gpu]``.

The tables give the accuracy by field radius, the difference from the spherical geometry on the same
particles, and the time of a sweep through all planes by field area.
"""

import argparse
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from addgals_gpu.backend import CPU_BACKEND, Backend, HostArray, get_backend, to_host
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.doctor.field_cases import lens_points, sum_point_lenses
from addgals_gpu.lensing.field import FieldGeometry
from addgals_gpu.lensing.field_grid import WEIGHT_UNIT
from addgals_gpu.lensing.plane import Plane
from addgals_gpu.lensing.ray_grid import RayGrid
from addgals_gpu.lensing.ring_grid import RingGrid
from addgals_gpu.lensing.sphere import SphereGeometry
from addgals_gpu.lensing.tracing import RayTracer
from addgals_gpu.sky.coordinates import compute_unit_vectors
from addgals_gpu.sky.footprints import SkyRange
from bench.tools import is_installed, select_size, start_table

_QUANTITIES = {"deflection": [0, 1], "convergence": [2], "shear": [3, 4]}
_SHELL_WIDTH = 25.0  # Mpc/h
_STEPS = "set-up", "deposit", "solve", "rays", "sources"


def draw_directions(footprint: SkyRange, count: int, rng: np.random.Generator) -> HostArray:
    """Draw `count` unit vectors uniformly in `footprint`."""
    west, east = footprint.ra
    ra = west + ((east - west) % 360 or 360) * rng.random(count)
    south, north = np.sin(np.radians(footprint.dec))
    sines = rng.uniform(south, north, count)
    return compute_unit_vectors(ra, np.degrees(np.arcsin(sines)))


def _compute_moduli(derivatives: HostArray) -> HostArray:
    """Return the modulus of each of `_QUANTITIES`, with shape (3, n)."""
    return np.array([np.linalg.norm(derivatives[:, c], axis=1) for c in _QUANTITIES.values()])


def benchmark_radii(backend: Backend) -> None:
    """Print the largest relative errors for point lenses, in fields of increasing radius."""
    headings = ["field radius, degrees", "lens", "deflection", "shear"]
    add_row = start_table("Largest relative error, 12 or more nodes from a point lens", headings)
    rng = np.random.default_rng(0)
    for radius in select_size([0.3, 1, 3, 10, 30, 60, 85], tiny=[3.0]):
        footprint = SkyRange(dec=(90 - radius, 90))
        grid = FieldGeometry(footprint, math.radians(radius / 100), backend).grid
        for name, low, high in ("inside", 0, 1), ("outside", 1, 1.5):
            errors = np.zeros(3)
            for angle in radius * rng.uniform(low, high, select_size(8, tiny=1)):
                lens = compute_unit_vectors([360 * rng.random()], [90 - angle])
                directions = draw_directions(footprint, select_size(1000, tiny=20), rng)
                # The errors are largest near the lens, so half of the directions lie there.
                nearby = lens + 12 * grid.spacing * rng.normal(size=directions.shape)
                nearby /= np.linalg.norm(nearby, axis=1, keepdims=True)
                directions = np.concatenate([directions, nearby[footprint.contains(nearby)]])
                # The shear vanishes at the lens's antipode, where a relative error is undefined.
                chords = np.linalg.norm(directions - lens, axis=1)
                directions = directions[(chords > 12 * grid.spacing) & (chords < math.sqrt(3))]
                expected = sum_point_lenses(lens, np.ones(1), directions)
                actual = to_host(lens_points(grid, directions, np.ones(1), lens, backend))
                ratios = _compute_moduli(actual - expected) / _compute_moduli(expected)
                errors = np.maximum(errors, ratios.max(axis=1))
            add_row(radius, name, errors[0], errors[2])


def compare_with_sphere(footprint: SkyRange, spacing: float, particle_count: int) -> HostArray:
    """Return the rms difference of the geometries over the rms, for each of `_QUANTITIES`.

    The particles fill the sky. Half of them lie in clumps in and around `footprint`.
    """
    rng, backend = np.random.default_rng(0), CPU_BACKEND
    sphere = SphereGeometry(footprint, spacing, backend)
    field = FieldGeometry(footprint, sphere.spacing, backend)
    centers = draw_directions(footprint, 100, rng)
    centers += math.sqrt(footprint.fraction) * rng.normal(size=centers.shape)
    centers /= np.linalg.norm(centers, axis=1, keepdims=True)
    clumps = rng.choice(centers, particle_count // 2)
    clumps += 8 * spacing * rng.random((len(clumps), 1)) * rng.normal(size=clumps.shape)
    position = np.concatenate([clumps, draw_directions(SkyRange(), len(clumps), rng)])
    ring_grid, masses = RingGrid(sphere), []
    for grid in field.grid, ring_grid:
        sums = np.zeros((grid.node_count, 2), np.int64)
        grid.deposit(sums, position, np.ones((len(position), 2)), backend)
        mean = len(position) / (4 * math.pi) * grid.get_nodes(slice(None))[2]
        masses.append(sums[:, 0] * WEIGHT_UNIT - mean)
    directions = draw_directions(footprint, 5000, rng)
    actual = field.solve(masses[0]).sample(directions)
    reference = ring_grid.solve(masses[1]).sample(directions)
    differences, moduli = _compute_moduli(actual - reference), _compute_moduli(reference)
    return np.linalg.norm(differences, axis=1) / np.linalg.norm(moduli, axis=1).astype(float)


def benchmark_agreement() -> None:
    """Print the differences between the geometries, for fields at several declinations."""
    headings = ["field", "spacing, arcmin", *_QUANTITIES]
    add_row = start_table("Rms difference from the spherical geometry, over the rms", headings)
    fields = [((357, 3), (-3, 3)), ((100, 118), (67, 73)), ((0, 360), (86, 90)), ((0, 30), (0, 30))]
    arcmin = select_size(6, tiny=120)
    for ranges in select_size(fields, tiny=fields[:1]):
        footprint, count = SkyRange(*ranges), select_size(1_000_000, tiny=1000)
        add_row(
            footprint, arcmin, *compare_with_sphere(footprint, math.radians(arcmin / 60), count)
        )


def time_sweep(
    footprint: SkyRange, spacing: float, plane_count: int, backend: Backend
) -> tuple[int, dict[str, float]]:
    """Return the number of nodes, and the seconds of each of `_STEPS` for all planes.

    A plane has two particles per node of the field. There are 10 sources per square arcminute.
    """
    rng, xp, seconds = np.random.default_rng(0), backend.xp, dict.fromkeys(_STEPS, 0.0)

    @contextmanager
    def time_step(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if backend.name == "gpu":
            xp.cuda.get_current_stream().synchronize()
        seconds[name] += time.perf_counter() - start

    count = math.ceil(8 * math.pi * footprint.fraction / spacing**2)
    position = draw_directions(footprint, count, rng).astype(np.float32)
    # One particle in 16 is scattered over 10 degrees, to the coarse levels.
    position[::16] += rng.normal(0, 0.1, position[::16].shape)
    position = backend.asarray(position)
    sources = draw_directions(footprint, math.ceil(36_000 * footprint.area / plane_count), rng)
    weights = backend.asarray(rng.uniform(-1, 1, (count, 2)).astype(np.float32))
    with time_step("set-up"):
        geometry = FieldGeometry(footprint, spacing, backend)
        cosmology = Cosmology(Om0=0.3, h=0.7)
        tracer = RayTracer(RayGrid.enclose(footprint, spacing), cosmology, backend)
    for index in range(plane_count):
        with time_step("deposit"):
            sums = xp.zeros((geometry.grid.node_count, 2), np.int64)
            geometry.grid.deposit(sums, position, weights, backend)
        with time_step("solve"):
            # The sign alternates, so that equal planes do not add up to a strong lens.
            scale = (-1) ** index * 0.01 * spacing**2 * WEIGHT_UNIT
            potential = geometry.solve(sums[:, 0] * scale)
        near, far = index * _SHELL_WIDTH, (index + 1) * _SHELL_WIDTH
        plane = Plane((near + far) / 2, near, far, 0.01, potential)
        with time_step("sources"):
            tracer.lens_sources(sources * plane.distance, plane)
        with time_step("rays"):
            tracer.advance(plane)
    return geometry.grid.node_count, seconds


def benchmark_areas(backend: Backend, areas: list[float], arcmin: float, plane_count: int) -> None:
    """Print the seconds of a sweep through `plane_count` planes, for square fields of `areas`."""
    title = f"Seconds for {plane_count} planes at {arcmin:g} arcmin, backend {backend.name}"
    add_row = start_table(title, ["area, deg²", "nodes", *_STEPS, "total", "total per deg²"])
    time_sweep(SkyRange((0, 0.1), (0, 0.1)), 0.002, 2, backend)  # compile
    for area in areas:
        width = math.sqrt(area)
        footprint = SkyRange((0, width), (-width / 2, width / 2))
        node_count, seconds = time_sweep(footprint, math.radians(arcmin / 60), plane_count, backend)
        total = sum(seconds.values())
        add_row(area, f"{node_count:,}", *(seconds[step] for step in _STEPS), total, total / area)


def main() -> None:
    """Print the tables for the backend and the sizes on the command line."""
    parser = argparse.ArgumentParser("python -m bench.field_lensing", description=__doc__)
    parser.add_argument("--backend", default="auto", choices=["auto", "cpu", "gpu"])
    areas = select_size([1, 4, 16], tiny=[0.1])
    parser.add_argument("--areas", type=float, nargs="+", default=areas, help="in square degrees")
    resolution = select_size(0.5, tiny=5)
    parser.add_argument("--resolution", type=float, default=resolution, help="in arcmin")
    parser.add_argument("--planes", type=int, default=select_size(150, tiny=2))
    arguments = parser.parse_args()
    backend = get_backend(arguments.backend)
    benchmark_radii(backend)
    if is_installed("ducc0"):
        benchmark_agreement()
    benchmark_areas(backend, arguments.areas, arguments.resolution, arguments.planes)


if __name__ == "__main__":
    main()
