"""The doctor's case for the deposit of matter on the rings of a sphere."""

import math
from functools import partial
from typing import Any

import numpy as np
from scipy.interpolate import BSpline

from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.sky.coordinates import compute_angles

_WEIGHT_SCALE = 2.0**24


def sum_windows(ring_count: int, weights: HostArray, position: HostArray) -> HostArray:
    """Return the sum of a quadratic B-spline in colatitude and RA around each `position`."""
    spline = BSpline.basis_element(np.arange(4) - 1.5, extrapolate=False)
    ra, dec = np.array(compute_angles(position))[..., None] * (ring_count / 180)
    rows = ring_count / 2 - dec - (np.arange(ring_count + 2) - 0.5)
    columns = (ra - np.arange(2 * ring_count) + ring_count) % (2 * ring_count) - ring_count
    windows = (np.nan_to_num(spline(offsets)) for offsets in (rows, columns))
    return np.einsum("pi,pj,pk->ijk", *windows, weights, optimize=True)


def deposit_on_rings(ring_count: int, weights: Array, position: Array, backend: Backend) -> Array:
    """Run the kernel that `sum_windows` describes."""
    sums = backend.xp.zeros((ring_count + 2, 2 * ring_count, 2), np.int64)
    backend.load_kernels("rings").deposit_points(position, weights, _WEIGHT_SCALE, sums)
    return sums / _WEIGHT_SCALE


def build_ring_case(points: HostArray, box_size: float) -> tuple[Any, ...]:
    """Return the fields of a `KernelCase`, in which `points` are seen from the box's centre."""
    position, ring_count = (points - box_size / 2).astype(np.float32), math.isqrt(len(points)) // 2
    inputs = np.ascontiguousarray(points[:, :2] / box_size, np.float32), position
    run, exact = partial(deposit_on_rings, ring_count), partial(sum_windows, ring_count, *inputs)
    return "Matter on a sphere", inputs, run, exact, 1e-6, 1e-6, True
