"""The doctor's case for the lensing of a small field."""

import math
from functools import partial
from typing import Any

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.lensing.field import FieldSolver
from addgals_gpu.lensing.field_grid import WEIGHT_UNIT, FieldGrid
from addgals_gpu.sky.coordinates import compute_angles, compute_radii, compute_unit_vectors


def sum_point_lenses(lenses: HostArray, masses: HostArray, directions: HostArray) -> HostArray:
    """Return `Potential.sample` at `directions` for point `masses` at `lenses`, by brute force.

    On the sphere, a unit mass at the angle θ deflects by cot(θ / 2) / 2π, and shears by
    cot²(θ / 2) / 4π. Its convergence is minus its mean over the sphere.
    """
    lenses = lenses / compute_radii(lenses)[:, None]
    ra = np.radians(compute_angles(directions)[0])
    east = np.column_stack([-np.sin(ra), np.cos(ra), np.zeros_like(ra)])
    result = np.empty((len(directions), 5))
    for row, direction in enumerate(directions):
        outward = -(lenses @ east[row] + 1j * (lenses @ np.cross(direction, east[row])))
        cotangents = 2 * outward / np.square(lenses - direction).sum(axis=1)
        gradient, shear = masses @ cotangents / 2, -(masses @ cotangents**2) / 4
        result[row] = gradient.real, gradient.imag, -masses.sum() / 4, shear.real, shear.imag
    return result / math.pi


def lens_points(
    grid: FieldGrid, directions: Array, masses: Array, lenses: Array, backend: Backend
) -> Array:
    """Return the same as `sum_point_lenses`, from the nodes of `grid`."""
    sums = backend.xp.zeros(grid.node_count, np.int64)
    grid.deposit(sums, backend.asarray(lenses), backend.asarray(masses), backend)
    return FieldSolver(grid, backend).solve(sums * WEIGHT_UNIT).sample(backend.asarray(directions))


def build_field_case(points: HostArray, box_size: float) -> tuple[Any, ...]:
    """Return the fields of a `KernelCase`, in which a box of `points` lenses a field beside it."""
    # The box is seen from RA 0° to 10°. It reaches into the field, but not near the directions.
    lenses = (points + np.array([6, 0, -0.5]) * box_size).astype(np.float32)
    directions = compute_unit_vectors(np.linspace(-2, -1, 9), np.linspace(-1, 1, 9))
    masses = np.ones(len(points), np.float32)
    run = partial(lens_points, FieldGrid.enclose(directions, 0.03, 1e-3))
    exact = partial(sum_point_lenses, lenses, masses, directions)
    return "Lensing of a field", (directions, masses, lenses), run, exact, 1e-3, 1e-5, True
