"""The doctor's cases for the N-body kernels."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.random import Generator

from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.doctor.photometry_cases import Case


def sum_short_range_directly(
    points: HostArray, period: float, cutoff: float, softening: float
) -> HostArray:
    """Return Plummer's force within `cutoff`, minus that of the mesh's cloud, over all pairs."""
    forces = np.empty(points.shape)
    for row, point in enumerate(points.astype(np.float64)):
        gaps = (points - point + period / 2) % period - period / 2
        distance = np.linalg.norm(gaps, axis=1)
        is_near = (distance > 0) & (distance < cutoff)
        r, u = distance[is_near], distance[is_near] / cutoff
        enclosed = (u**3 / 3 - 2 * u**5 / 5 + u**7 / 7) * 105 / 8
        forces[row] = ((r**2 + softening**2) ** -1.5 - enclosed / r**3) @ gaps[is_near]
    return forces


def build_gravity_cases(points: HostArray, box_size: float, rng: Generator) -> Iterator[Case]:
    """Yield the cases for `points`, whose tolerances are relative to the largest value."""
    if points.dtype != np.float32:
        return
    lengths = box_size, box_size / np.cbrt(len(points)), box_size / 1000

    def sum_short_range(points: Array, backend: Backend) -> Array:
        return backend.load_kernels("gravity").sum_short_range(points, *lengths, 0.0)

    exact = partial(sum_short_range_directly, points, *lengths)
    yield "Short-range gravity", (points,), sum_short_range, exact, 1e-3, 1e-3

    potential = rng.normal(size=(8, 8, 8)).astype(np.float32)
    cells = (points * np.float32(8 / box_size) % 8).astype(np.float32)

    def kick_particles(potential: Array, cells: Array, backend: Backend) -> Array:
        momentum = backend.xp.zeros(cells.shape, np.float32)
        backend.load_kernels("gravity").move_particles(potential, cells.copy(), momentum, 2.0, 0.1)
        return momentum

    def interpolate_differences() -> HostArray:
        from scipy.ndimage import map_coordinates

        grids = (np.roll(potential, -1, axis) - np.roll(potential, 1, axis) for axis in range(3))
        return np.stack([map_coordinates(g, cells.T, order=1, mode="grid-wrap") for g in grids], 1)

    yield "Mesh gravity", (potential, cells), kick_particles, interpolate_differences, 1e-5, 1e-5
