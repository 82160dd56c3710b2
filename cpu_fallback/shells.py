"""Find the points whose distance from some queries may lie in a bracket, and count nearer points.

Distances and brackets are float32 bits, as in `selection`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cpu_fallback import simd
from cpu_fallback.distances import (
    Box,
    compute_offsets,
    load_boxes,
    measure_boxes,
    measure_nearest,
    measure_points,
    to_distances,
)
from cpu_fallback.prefetch import prefetch_shared_line
from cpu_fallback.selection import create_counts, filter_bracket, sum_counts
from cpu_fallback.simd import LANES, Pointer, Vector, inlined, routine
from cpu_fallback.tree import BOX_FLOATS, Axes, load_points, pack_points

MAX_RADIUS = np.float32(2.0**63)
"""Exceeds every distance, and has a finite square."""

# Of the outer radius. A smaller inner sphere contains few points, and has larger relative errors.
_MIN_INNER_RATIO = 0.35
_PREFETCH_LEAVES = 3  # the prefetch distance, within the padding of `Search.leaves`

# Bounds of the errors that rounding and underflow cause in the triangle inequality.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 2.0**-16, 2.0**-60


class Search(NamedTuple):
    """A tree, the requested rank, and one thread's buffers."""

    points: Axes
    size: int
    boxes: Pointer
    levels: Pointer
    depth: int
    period: float
    rank: int
    is_exact: np.bool_  # if false, a group's results are only estimated
    capacity: int  # of `shell` and the buffers after it, in leaves
    leaves: Pointer  # the output of `traverse_tree`
    nodes: Pointer
    shell: Axes
    offsets: Axes  # pairs of int16, from the outer centre to the shell
    squares: Pointer  # their squared lengths
    keys: Pointer  # one byte per query and point of the shell
    values: Pointer
    spare: Pointer


class Shell(NamedTuple):
    """The points beyond `low` from `inner_centre`, and within `high` of `outer_centre`."""

    inner_centre: Axes
    outer_centre: Axes
    low: int
    high: int


@inlined
def _compute_midpoint(values: Vector, radii: Vector, mask: Vector) -> float:
    """Return the midpoint of the minimum ``values - radii`` and the maximum ``values + radii``."""
    first = simd.reduce_min(simd.where(mask, values - radii, math.inf))
    last = simd.reduce_max(simd.where(mask, values + radii, -math.inf))
    return np.float32(0.5) * (first + last)


@inlined
def _fit_centre(queries: Axes, mask: Vector, box: Box, radii: Vector) -> tuple[Axes, Vector]:
    """Return a centre in `box` for the spheres of `queries`, and its distance from each query."""
    low, high = box
    x = low.x + _compute_midpoint(simd.to_float32(queries.x - low.x), radii, mask)
    y = low.y + _compute_midpoint(simd.to_float32(queries.y - low.y), radii, mask)
    z = low.z + _compute_midpoint(simd.to_float32(queries.z - low.z), radii, mask)
    centre = Axes(
        min(max(x, low.x), high.x), min(max(y, low.y), high.y), min(max(z, low.z), high.z)
    )
    return centre, to_distances(measure_points(queries, centre, None))


@inlined
def fit_shell(
    queries: Axes, mask: Vector, box: Box, min_radii: Vector, max_radii: Vector
) -> tuple[Shell, Vector, Vector]:
    """Return a shell that contains the points from `min_radii` to `max_radii` of each query.

    Also return the widest such radii, which the triangle inequality proves despite rounding. `box`
    bounds the `queries` that `mask` selects.
    """
    inner_centre, inner_offsets = _fit_centre(queries, mask, box, 0 - min_radii)
    outer_centre, outer_offsets = _fit_centre(queries, mask, box, max_radii)
    inner = simd.reduce_min(simd.where(mask, min_radii - inner_offsets, MAX_RADIUS))
    outer = min(simd.reduce_max(simd.where(mask, max_radii + outer_offsets, 0)), MAX_RADIUS)
    min_radii = (inner_offsets + inner) * (1 + _RELATIVE_ERROR) + _ABSOLUTE_ERROR
    max_radii = (outer * (1 - _RELATIVE_ERROR) - _ABSOLUTE_ERROR) - outer_offsets
    low: Any = np.int64(simd.as_int(inner * inner))
    high: Any = np.int64(simd.as_int(outer * outer))
    if inner <= _MIN_INNER_RATIO * outer:
        low, min_radii = -1, simd.broadcast(np.float32(0))
    return Shell(inner_centre, outer_centre, low, high), min_radii, simd.maximum(max_radii, 0)


@inlined
def is_near_boundary(search: Search, shell: Shell) -> bool:
    """Return whether distances in `shell` must be periodic. Open distances are faster."""
    x, y, z = shell.outer_centre
    gap = min(x, y, z, search.period - max(x, y, z))
    return search.period > 0 and gap <= 1.001 * math.sqrt(simd.as_float(shell.high))


@routine
def traverse_tree(
    search: Search, shell: Shell, period: float | None, limit: int
) -> tuple[int, int]:
    """List the leaves that intersect `shell`. Return the counts of points below it and of leaves.

    The traversal stops early once the first count reaches the rank, or the second exceeds `limit`.
    """
    inner_centre, outer_centre, low, high = shell
    parents, children = search.nodes, search.leaves
    if search.depth % 2 == 0:
        parents, children = children, parents
    parents[0], size, below = 0, 1, 0
    for level in range(search.depth - 1, -1, -1):
        shift = 4 * level + 4
        last = (search.size - 1) >> shift  # the one node that may not be full
        missing = ((last + 1) << shift) - search.size
        boxes = simd.offset_pointer(search.boxes, search.levels[level] * BOX_FLOATS)
        child_count = 0
        for index in range(size):
            parent = np.int64(parents[index])
            bounds = load_boxes(boxes, parent)
            intersects = measure_nearest(bounds, outer_centre, period) < high + 1
            if low >= 0:
                _, far = measure_boxes(bounds, Box(inner_centre, inner_centre), period)
                intersects = intersects & (far > low)
                below += (LANES - simd.count_lanes(far > low)) << shift
                if parent == last >> 4:
                    below -= missing * (simd.to_bits(far <= low) >> (last & 15) & 1)
            nodes = simd.get_lane_indices() + parent * LANES
            simd.pack_lanes(children, child_count, nodes, intersects)
            child_count += simd.count_lanes(intersects)
        parents, children, size = children, parents, child_count
        if below >= search.rank or size > limit:
            break
    return below, size


@inlined
def measure_leaves(
    search: Search, leaf_count: int, query: Axes, low: int, high: int, period: float | None
) -> tuple[int, int]:
    """Filter the listed leaves' distances into `search.values`. Count those below and inside."""
    counts = create_counts()
    for index in range(leaf_count):
        points = load_points(search.points, search.leaves[index] * LANES)
        distances = measure_points(points, query, period)
        counts = filter_bracket(distances, low, high, search.values, counts)
    return sum_counts(counts)


@inlined
def _classify_points(points: Axes, shell: Shell, period: float | None) -> tuple[Vector, Vector]:
    """Return which `points` are in the inner and the outer sphere, to within `_RELATIVE_ERROR`."""
    inner, outer, low, high = shell
    if period is not None:
        is_below = measure_points(points, inner, period) < low + 1
        return is_below, measure_points(points, outer, period) < high + 1
    # With d = outer - inner, |p - inner|² = |p - outer|² + 2 d·(p - outer) + |d|².
    x, y = np.float32(outer.x - inner.x), np.float32(outer.y - inner.y)
    z = np.float32(outer.z - inner.z)
    threshold = simd.as_float(low) - (x * x + y * y + z * z) if low >= 0 else np.float32(-np.inf)
    offsets, squares = compute_offsets(points, outer, None)
    shifted = simd.multiply_add(offsets.y, y + y, simd.multiply_add(offsets.x, x + x, squares))
    is_below = simd.multiply_add(offsets.z, z + z, shifted) <= threshold
    return is_below, squares <= simd.as_float(high)


@inlined
def gather_shell(
    search: Search, leaf_count: int, shell: Shell, period: float | None
) -> tuple[int, int]:
    """Copy the listed leaves' points in `shell` to `search.shell`. Count those below and copied."""
    below = size = 0
    for index in range(leaf_count):
        next_start = search.leaves[index + _PREFETCH_LEAVES] * LANES
        for row in search.points:
            prefetch_shared_line(simd.offset_pointer(row, next_start))
        points = load_points(search.points, search.leaves[index] * LANES)
        is_below, is_within = _classify_points(points, shell, period)
        pack_points(search.shell, size, points, is_within & ~is_below)
        size += simd.count_lanes(is_within & ~is_below)
        below += simd.count_lanes(is_below)
    return below, size
