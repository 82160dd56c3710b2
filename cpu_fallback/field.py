"""Deposit matter on a field's nested stereographic grids, and interpolate their potential.

Node i of the n nodes along an axis lies at (i - (n - 1) / 2) spacings from the field's centre. A
potential is stored as the coefficients of a quintic B-spline.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpu_fallback import simd
from cpu_fallback.caching import compile_cached
from cpu_fallback.prefetch import prefetch_line
from cpu_fallback.simd import inlined, kernel
from cpu_fallback.threads import get_thread_count, map_in_threads

Array = NDArray[Any]
Weights = tuple[float, float, float, float, float, float]

Axes = tuple[tuple[float, float, float], ...]

_REFINEMENT = 4

# Rays are sampled in batches, with a row of a buffer for each variable, so that loops vectorise.
_BATCH_SIZE = 64
_DIRECTION, _LOCAL, _FIRST_NODE, _FRACTION, _RESULT, _STENCIL, _BUFFER_SIZE = (
    _BATCH_SIZE * row for row in (0, 3, 6, 7, 9, 14, 50)
)


@inlined
def _load_axes(axes: Array) -> Axes:
    return (
        (axes[0, 0], axes[0, 1], axes[0, 2]),
        (axes[1, 0], axes[1, 1], axes[1, 2]),
        (axes[2, 0], axes[2, 1], axes[2, 2]),
    )


@inlined
def _rotate_vector(axes: Axes, x: float, y: float, z: float) -> tuple[float, float, float]:
    a, b, c = axes
    return (
        a[0] * x + a[1] * y + a[2] * z,
        b[0] * x + b[1] * y + b[2] * z,
        c[0] * x + c[1] * y + c[2] * z,
    )


@inlined
def _locate_point(x: float, y: float, half_counts: Array) -> tuple[int, int, float, float]:
    """Return a point's first node, its level's row length (0 if none) and its cell offsets."""
    start = 0
    for level in range(len(half_counts)):
        half_x, half_y = half_counts[level, 0], half_counts[level, 1]
        stride = 2 * half_y + 2
        if abs(x) < half_x and abs(y) < half_y:  # false at the observer and the antipode
            i, j = math.floor(x), math.floor(y)
            return start + (i + half_x) * stride + j + half_y, stride, x - i, y - j
        x, y, start = x / _REFINEMENT, y / _REFINEMENT, start + (2 * half_x + 2) * stride
    return 0, 0, 0.0, 0.0


@inlined
def _compute_cloud(t: float) -> tuple[float, float, float]:
    """Return the weights of the three nodes around the offset `t` in a cell."""
    return 0.5 * (1 - t) * (1 - t), 0.5 + t * (1 - t), 0.5 * t * t


@kernel
def _deposit_points(
    position: Array,
    weights: Array,
    weight_scale: float,
    axes: Array,
    spacing: float,
    half_counts: Array,
    sums: Array,
) -> None:
    nodes, column_count, frame = simd.get_pointer(sums), sums.shape[1], _load_axes(axes)
    locations = [(0, 0, 0.0, 0.0)] * _BATCH_SIZE
    for first in range(0, len(position), _BATCH_SIZE):
        points = range(first, min(first + _BATCH_SIZE, len(position)))
        # Locating a whole batch first lets its cache misses overlap.
        for point in points:
            x, y, z = _rotate_vector(
                frame, position[point, 0], position[point, 1], position[point, 2]
            )
            scale = 2 / (spacing * (math.sqrt(x * x + y * y + z * z) + z))
            start, stride, _, _ = locations[point - first] = _locate_point(
                x * scale, y * scale, half_counts
            )
            for a in range(3):
                for b in 0, 2:
                    prefetch_line(
                        simd.offset_pointer(nodes, (start + a * stride + b) * column_count)
                    )
        for point in points:
            start, stride, x, y = locations[point - first]
            along_x, along_y = _compute_cloud(x), _compute_cloud(y)
            for column in range(column_count if stride else 0):
                for a in range(3):
                    weight = weights[point, column] * weight_scale * along_x[a]
                    for b in range(3):
                        index = (start + a * stride + b) * column_count + column
                        nodes[index] += math.floor(weight * along_y[b] + 0.5)


def deposit_points(
    position: Array,
    weights: Array,
    weight_scale: float,
    axes: Array,
    spacing: float,
    half_counts: Array,
    sums: Array,
) -> None:
    """Add `weights` times `weight_scale` to the int64 `sums` of the finest enclosing level.

    Level l has 2 `half_counts[l]` cells of `spacing` times 4^l, and 2 more nodes, along each of
    the first two `axes`. Points outside all levels are skipped. `sums` has a row for each node,
    and `weights` have as many columns. They and `position` are float32.
    """
    # A thread's own copy of `sums` pays off only for enough points.
    part_count = min(get_thread_count(), 8 * len(position) // (len(sums) + 80_000) + 1)
    bounds = np.linspace(0, len(position), part_count + 1).astype(int)

    def deposit_part(index: int) -> Array:
        rows, target = slice(*bounds[index : index + 2]), np.zeros_like(sums) if index else sums
        _deposit_points(
            position[rows], weights[rows], weight_scale, axes, spacing, half_counts, target
        )
        return target

    for partial_sums in list(map_in_threads(deposit_part, range(part_count)))[1:]:
        sums += partial_sums


@inlined
def _compute_half_spline(t: float) -> tuple[tuple[float, float, float], ...]:
    """Return 120 times the value, slope and curvature of the three nodes above a point.

    The point is `t` spacings above the next lower node.
    """
    t2 = t * t
    return (
        (
            26 + t * (50 + t * (20 + t * (-20 + t * (-20 + t * 10)))),
            50 + t * (40 + t * (-60 + t * (-80 + t * 50))),
            40 + t * (-120 + t * (-240 + t * 200)),
        ),
        (
            1 + t * (5 + t * (10 + t * (10 + t * (5 - t * 5)))),
            5 + t * (20 + t * (30 + t * (20 - t * 25))),
            20 + t * (60 + t * (60 - t * 100)),
        ),
        (t2 * t2 * t, 5 * t2 * t2, 20 * t2 * t),
    )


@inlined
def _find_interval(offset: float, size: int) -> tuple[float, float]:
    """Return the first of the 6 nodes around a point, and its distance above the third.

    The point is `offset` spacings from the centre of `size` nodes, and is moved within them.
    """
    coordinate = offset + (size - 5) / 2
    coordinate = min(coordinate, size - 6.0) if coordinate > 0 else 0.0  # also replaces NaN
    first = np.floor(coordinate)
    return first, coordinate - first


@inlined
def _compute_spline(t: float) -> tuple[Weights, Weights, Weights]:
    """Return 120 times the weights of 6 nodes, for the derivatives of order 0 to 2."""
    c, b, a = _compute_half_spline(1 - t)
    d, e, f = _compute_half_spline(t)
    return (
        (a[0], b[0], c[0], d[0], e[0], f[0]),
        (-a[1], -b[1], -c[1], d[1], e[1], f[1]),
        (a[2], b[2], c[2], d[2], e[2], f[2]),
    )


@kernel
def add_coarse_level(coarse: Array, fine: Array) -> None:
    """Add the spline of `coarse`, whose spacing is 4 times as large, to the nodes of `fine`."""
    row_count, column_count = fine.shape
    firsts, weights = np.empty(column_count, np.int64), np.empty((6, column_count))
    for j in range(column_count):
        first, t = _find_interval((j - (column_count - 1) / 2) / _REFINEMENT, coarse.shape[1])
        firsts[j], values = int(first), _compute_spline(t)[0]
        for b in range(6):
            weights[b, j] = values[b] / 120**2
    rows = np.zeros((len(coarse), column_count))
    for i in range(len(coarse)):
        for j in range(column_count):
            for b in range(6):
                rows[i, j] += weights[b, j] * coarse[i, firsts[j] + b]
    for i in range(row_count):
        first, t = _find_interval((i - (row_count - 1) / 2) / _REFINEMENT, len(coarse))
        values = _compute_spline(t)[0]
        for a in range(6):
            for j in range(column_count):
                fine[i, j] += values[a] * rows[int(first) + a, j]


@inlined
def _load_triple(slot: Any, start: int) -> tuple[float, float, float]:
    return slot[start], slot[start + _BATCH_SIZE], slot[start + 2 * _BATCH_SIZE]


@inlined
def _locate_ray(slot: Any, frame: Axes, spacing: float, row_count: int, column_count: int) -> None:
    """Store the ray's direction on the field's axes, with 1 / Ω as its z, and its interval."""
    u, v, w = _load_triple(slot, _DIRECTION)
    x, y, z = _rotate_vector(frame, u, v, w)
    stretch = 2 / max(1 + z, 0.5)  # limited outside the field
    i, slot[_FRACTION] = _find_interval(x * stretch / spacing, row_count)
    j, slot[_FRACTION + _BATCH_SIZE] = _find_interval(y * stretch / spacing, column_count)
    slot[_LOCAL], slot[_LOCAL + _BATCH_SIZE], slot[_LOCAL + 2 * _BATCH_SIZE] = x, y, stretch
    slot[_FIRST_NODE] = i * column_count + j


@inlined
def _sum_products(a: Weights, b: Weights) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3] + a[4] * b[4] + a[5] * b[5]


@inlined
def _sum_row(slot: Any, row: int, weights: Weights) -> float:
    start = _STENCIL + 6 * row * _BATCH_SIZE
    nodes = _load_triple(slot, start) + _load_triple(slot, start + 3 * _BATCH_SIZE)
    return _sum_products(nodes, weights)


@inlined
def _sum_rows(slot: Any, weights: Weights) -> Weights:
    return (
        _sum_row(slot, 0, weights),
        _sum_row(slot, 1, weights),
        _sum_row(slot, 2, weights),
        _sum_row(slot, 3, weights),
        _sum_row(slot, 4, weights),
        _sum_row(slot, 5, weights),
    )


@inlined
def _multiply(a: complex, b: complex) -> complex:
    """Return `a` times `b`. Numba's own product is a call, which prevents vectorisation."""
    return complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@inlined
def _differentiate_stencil(slot: Any, frame: Axes, spacing: float, monopole: float) -> None:
    """Store the derivatives on the sphere, from the 36 coefficients around the ray."""
    x0, x1, x2 = _compute_spline(slot[_FRACTION])
    y0, y1, y2 = _compute_spline(slot[_FRACTION + _BATCH_SIZE])
    slope_unit, curvature_unit = 1 / (120**2 * spacing), 1 / (120**2 * spacing * spacing)
    values = _sum_rows(slot, y0)
    dx, dxx = _sum_products(x1, values) * slope_unit, _sum_products(x2, values) * curvature_unit
    slopes = _sum_rows(slot, y1)
    dy, dxy = _sum_products(x0, slopes) * slope_unit, _sum_products(x1, slopes) * curvature_unit
    dyy = _sum_products(x0, _sum_rows(slot, y2)) * curvature_unit
    # On the sphere the potential has the further term `monopole` ln Ω, and the Hessian has the
    # Christoffel symbols of the gradient of ln Ω, which is -(x, y) / 2.
    x, y, stretch = _load_triple(slot, _LOCAL)
    gradient = complex(dx - monopole * x / 2, dy - monopole * y / 2)
    corrected = complex(dx - monopole * x / 4, dy - monopole * y / 4)
    shear = complex((dxx - dyy) / 2, dxy) + _multiply(complex(x / 2, y / 2), corrected)
    # Rotate from the plane's axes to east and north, and scale its lengths to angles.
    u, v, _ = _load_triple(slot, _DIRECTION)
    u = u if u * u + v * v > 0 else 1.0
    east, scale = _rotate_vector(frame, -v, u, 0.0), stretch / math.sqrt(u * u + v * v)
    tilt = stretch * east[2] / 2
    rotation = complex(scale * (east[0] - x * tilt), scale * (y * tilt - east[1]))
    gradient, shear = _multiply(gradient, rotation), _multiply(_multiply(shear, rotation), rotation)
    slot[_RESULT], slot[_RESULT + _BATCH_SIZE] = gradient.real, gradient.imag
    slot[_RESULT + 2 * _BATCH_SIZE] = ((dxx + dyy) * stretch * stretch - monopole) / 2
    slot[_RESULT + 3 * _BATCH_SIZE], slot[_RESULT + 4 * _BATCH_SIZE] = shear.real, shear.imag


@compile_cached(error_model="numpy", fastmath={"contract", "arcp", "nsz"})
def _sample_potential(
    coefficients: Array,
    total_mass: float,
    axes: Array,
    spacing: float,
    directions: Array,
    scratch: Array,
    out: Array,
) -> None:
    (row_count, column_count), frame = coefficients.shape, _load_axes(axes)
    nodes, buffer = simd.get_pointer(coefficients), simd.get_pointer(scratch)
    for start in range(0, len(directions), _BATCH_SIZE):
        count = min(_BATCH_SIZE, len(directions) - start)
        inputs, outputs = simd.get_pointer(directions[start:]), simd.get_pointer(out[start:])
        for ray in range(count):
            for axis in range(3):
                buffer[_DIRECTION + axis * _BATCH_SIZE + ray] = inputs[3 * ray + axis]
        for ray in range(_BATCH_SIZE):
            _locate_ray(simd.offset_pointer(buffer, ray), frame, spacing, row_count, column_count)
        for ray in range(count):
            first = int(buffer[_FIRST_NODE + ray])
            for a in range(6):
                for b in range(6):
                    value = nodes[first + a * column_count + b]
                    buffer[_STENCIL + (6 * a + b) * _BATCH_SIZE + ray] = value
        for ray in range(_BATCH_SIZE):
            slot = simd.offset_pointer(buffer, ray)
            _differentiate_stencil(slot, frame, spacing, total_mass / (2 * math.pi))
        for ray in range(count):
            for column in range(5):
                outputs[5 * ray + column] = buffer[_RESULT + column * _BATCH_SIZE + ray]


def sample_potential(
    coefficients: Array, total_mass: Array, axes: Array, spacing: float, directions: Array
) -> Array:
    """Return the potential's gradient, convergence and shear on (east, north), as (n, 5) float32.

    `coefficients` describe the potential of isolated matter on the plane, and `total_mass`, of one
    element, is the integral of its convergence. `directions` are float64 unit vectors of shape
    (n, 3). Outside the nodes, the nearest point inside is used. At a pole, east is the y axis.
    """
    out, scratch = np.empty((len(directions), 5), np.float32), np.zeros(_BUFFER_SIZE)
    _sample_potential(coefficients, total_mass.item(), axes, spacing, directions, scratch, out)
    return out
