"""Sum the weights and shears of pairs of unit vectors by chord length, in float64.

A point's fields are its weight w and, if it has a shear γ, the real and imaginary parts of the
tangent vector v = sqrt(w γ) (west - i north). For the unit vector q of a partner at the angle θ,
(v·q)² / sin²θ is w γ rotated to the great circle through both. So no pair needs trigonometry, and
the poles are not special.

A row is one query with a leaf of points. The leaf's box bounds the bins that each row can reach. A
row's terms are computed once, and summed under a mask for each of those bins. Without shears, a row
that lies within one bin only adds the leaf's total weight.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from cpu_fallback import simd
from cpu_fallback.distances import bound_lanes, measure_gaps
from cpu_fallback.pairs import Limits, PointSet, find_leaves, sum_leaf_ranges, to_point_set
from cpu_fallback.simd import LANES, Pointer, Vector, inlined, kernel, routine
from cpu_fallback.tree import (
    BOX_FLOATS,
    Array,
    Axes,
    build_boxes,
    get_point,
    load_points,
    split_axes,
)

_TERM_COUNT = 4
_TERM_FACTORS = (1, 0, 0, 0), (1, 1, -2, 0), (1, 1, 4, -2)  # that `_project_shear` leaves out
_MIN_SQUARED_SINE = 1e-30  # of coincident or opposite points, whose projections vanish too

_fused = numba.njit(forceinline=True, fastmath={"contract"}, error_model="numpy")


class _Leaf(NamedTuple):
    points: Axes  # pointers
    weights: Pointer
    real: Axes
    imaginary: Axes


class _Sums(NamedTuple):
    """One thread's state. Each sum has `LANES` partial sums."""

    edges: Pointer  # squared chords
    bin_count: int
    shear_count: int
    rows: Pointer  # by query: the squared chords, then each term but the weight
    partial_sums: Pointer  # by bin and term


@inlined
def _offset_axes(pointers: Axes, index: int) -> Axes:
    x, y, z = pointers
    return Axes(
        simd.offset_pointer(x, index), simd.offset_pointer(y, index), simd.offset_pointer(z, index)
    )


@inlined
def _get_leaf(point_set: PointSet, leaf: int, stride: int) -> _Leaf:
    """Return pointers to `leaf`. `stride` is the distance between fields."""
    weights = simd.offset_pointer(point_set.weights, leaf * LANES)
    real = Axes(
        simd.offset_pointer(weights, stride),
        simd.offset_pointer(weights, 2 * stride),
        simd.offset_pointer(weights, 3 * stride),
    )
    points = _offset_axes(point_set.points, leaf * LANES)
    return _Leaf(points, weights, real, _offset_axes(real, 3 * stride))


@_fused
def _project_shear(real: Axes, imaginary: Axes, partner: Axes) -> tuple[Vector, Vector]:
    """Return w γ_t sin²θ and -w γ_× sin²θ / 2."""
    a = real.x * partner.x + real.y * partner.y + real.z * partner.z
    b = imaginary.x * partner.x + imaginary.y * partner.y + imaginary.z * partner.z
    return b * b - a * a, a * b


@inlined
def _compute_row(sums: _Sums, queries: _Leaf, lane: int, leaf: _Leaf, scale: float) -> None:
    row = simd.offset_pointer(sums.rows, lane * _TERM_COUNT * LANES)
    points, query = load_points(leaf.points, 0), get_point(queries.points, lane)
    x, y, z = points.x - query.x, points.y - query.y, points.z - query.z
    squared_chord = x * x + y * y + z * z
    simd.store(row, 0, squared_chord)
    if sums.shear_count == 0:
        return
    squared_sine = simd.maximum(squared_chord * (1.0 - 0.25 * squared_chord), _MIN_SQUARED_SINE)
    if sums.shear_count == 1:
        factor = queries.weights[lane] / squared_sine
    else:
        factor = scale / (squared_sine * squared_sine)
    real, imaginary = load_points(leaf.real, 0), load_points(leaf.imaginary, 0)
    tangential, cross = _project_shear(real, imaginary, query)
    simd.store(row, LANES, tangential * factor)
    simd.store(row, 2 * LANES, cross * factor)
    if sums.shear_count == 1:
        return
    real, imaginary = get_point(queries.real, lane), get_point(queries.imaginary, lane)
    query_tangential, query_cross = _project_shear(real, imaginary, load_points(leaf.points, 0))
    tangential, cross = simd.load(row, LANES), simd.load(row, 2 * LANES)
    simd.store(row, LANES, tangential * query_tangential)
    simd.store(row, 2 * LANES, cross * query_cross)
    simd.store(row, 3 * LANES, tangential * query_cross + cross * query_tangential)


@inlined
def _add_vector(target: Pointer, index: int, values: Vector) -> None:
    simd.store(target, index, simd.load(target, index) + values)


@inlined
def _add_rows(
    sums: _Sums,
    queries: _Leaf,
    lanes: int,
    low: float,
    high: float,
    weights: Vector,
    target: Pointer,
    shear_count: int,
) -> Vector:
    """Add the pairs of `lanes` from `low` to `high` to `target`, and their queries to `weights`."""
    while lanes:
        lane, lanes = simd.find_lowest_bit(lanes), lanes & (lanes - 1)
        row = simd.offset_pointer(sums.rows, lane * _TERM_COUNT * LANES)
        squared_chord = simd.load(row, 0)
        mask = (squared_chord >= low) & (squared_chord < high)
        weights = weights + simd.where(mask, simd.broadcast(queries.weights[lane]), 0.0)
        if shear_count >= 1:
            _add_vector(target, LANES, simd.where(mask, simd.load(row, LANES), 0.0))
            _add_vector(target, 2 * LANES, simd.where(mask, simd.load(row, 2 * LANES), 0.0))
        if shear_count == 2:
            _add_vector(target, 3 * LANES, simd.where(mask, simd.load(row, 3 * LANES), 0.0))
    return weights


@inlined
def _find_bin(sums: _Sums, squared_chord: float) -> int:
    """Return the bin of `squared_chord`, or the nearest one."""
    index, span = 0, sums.bin_count
    while span > 1:
        index += span // 2 * (sums.edges[index + span // 2] <= squared_chord)
        span -= span // 2
    return index


@routine
def _add_leaf_pair(sums: _Sums, queries: _Leaf, leaf: _Leaf, box: Pointer, scale: float) -> None:
    """Add the pairs of `queries` and `leaf`, whose bounds are `LANES` apart in `box`."""
    simd.isolate_function()
    query = load_points(queries.points, 0)
    near_x, far_x = measure_gaps(query.x, query.x, box[0], box[3 * LANES], None)
    near_y, far_y = measure_gaps(query.y, query.y, box[LANES], box[4 * LANES], None)
    near_z, far_z = measure_gaps(query.z, query.z, box[2 * LANES], box[5 * LANES], None)
    near = near_x * near_x + near_y * near_y + near_z * near_z
    far = far_x * far_x + far_y * far_y + far_z * far_z
    remaining = simd.to_bits((near < sums.edges[sums.bin_count]) & (far >= sums.edges[0]))
    if not remaining:
        return
    index, computed = _find_bin(sums, simd.reduce_min(near)), 0
    while remaining and index < sums.bin_count:
        low, high = sums.edges[index], sums.edges[index + 1]
        target = simd.offset_pointer(sums.partial_sums, index * _TERM_COUNT * LANES)
        lanes = remaining & simd.to_bits(near < high)
        finished = simd.to_bits(far < high)
        remaining, index = remaining & ~finished, index + 1
        weights = simd.broadcast(0.0)  # of the queries that each point pairs with
        if sums.shear_count == 0:
            is_inside = (near >= low) & (far < high)
            inside_weights = simd.where(is_inside, simd.load(queries.weights, 0), 0.0)
            weights = weights + simd.reduce_sum(inside_weights)
            lanes &= ~simd.to_bits(is_inside)
        new_lanes, computed = lanes & ~computed, computed | lanes
        while new_lanes:
            _compute_row(sums, queries, simd.find_lowest_bit(new_lanes), leaf, scale)
            new_lanes &= new_lanes - 1
        # Constant arguments give loops without branches, across which masks would be repacked.
        if sums.shear_count == 0:
            weights = _add_rows(sums, queries, lanes, low, high, weights, target, 0)
        elif sums.shear_count == 1:
            weights = _add_rows(sums, queries, lanes, low, high, weights, target, 1)
        else:
            weights = _add_rows(sums, queries, lanes, low, high, weights, target, 2)
        _add_vector(target, 0, weights * scale * simd.load(leaf.weights, 0))


@routine
def _flush_sums(sums: _Sums, totals: Pointer, first_region: int, second_region: int) -> None:
    cell_count = sums.bin_count * _TERM_COUNT
    for cell in range(cell_count):
        amount = simd.reduce_sum(simd.load(sums.partial_sums, cell * LANES))
        simd.store(sums.partial_sums, cell * LANES, 0.0)
        totals[first_region * cell_count + cell] += amount
        totals[second_region * cell_count + cell] += amount


@kernel
def _sum_range(
    first: tuple[Any, ...],
    second: tuple[Any, ...],
    boxes: Array,
    levels: Array,
    is_auto: bool,
    shear_count: int,
    edges: Array,
    floats: tuple[Array, Array],
    leaf_lists: Array,
    start: int,
    stop: int,
    result: Array,
) -> None:
    queries, points = to_point_set(first), to_point_set(second)
    rows, partial_sums = simd.get_pointer(floats[0]), simd.get_pointer(floats[1])
    sums = _Sums(simd.get_pointer(edges), len(edges) - 1, shear_count, rows, partial_sums)
    leaves, spare = simd.get_pointer(leaf_lists[0]), simd.get_pointer(leaf_lists[1])
    limits, totals = Limits(math.inf, math.inf, edges[-1]), simd.get_pointer(result)
    query_region = point_region = 0
    for leaf in range(start, stop):
        query_leaf = _get_leaf(queries, leaf, len(first[0][0]))
        bounds = bound_lanes(load_points(query_leaf.points, 0), (1 << LANES) - 1)
        for index in range(
            find_leaves(boxes, levels, bounds, limits, leaf * is_auto, leaves, spare)
        ):
            other = leaves[index]
            if queries.regions[leaf] != query_region or points.regions[other] != point_region:
                _flush_sums(sums, totals, query_region, point_region)
                query_region, point_region = queries.regions[leaf], points.regions[other]
            box_index = other // LANES * BOX_FLOATS + other % LANES
            _add_leaf_pair(
                sums,
                query_leaf,
                _get_leaf(points, other, len(second[0][0])),
                simd.offset_pointer(simd.get_pointer(boxes), box_index),
                0.5 if is_auto and other == leaf else 1.0,  # a leaf meets its own pairs twice
            )
    _flush_sums(sums, totals, query_region, point_region)


def sum_pairs(
    first: Any,
    second: Any,
    edges: Array,
    shear_count: int,
    region_count: int,
    advance: Callable[[float], None],
) -> Array:
    """Return four weighted sums over pairs by (region, bin, sum), in each member's region.

    `first` and `second` are `stats.pairs.Leaves` whose weights are rows of fields. If `second` is
    None, each pair of `first` is taken once. `edges` are positive squared chords. The first sum is
    of 1. If `shear_count` is 1, the next are of γ_t and γ_× of `second`. If it is 2, they are of
    γ_t γ_t, γ_× γ_× and γ_t γ_× + γ_× γ_t. `advance` receives fractions of the work.
    """
    is_auto, second = second is None, second or first
    if shear_count != 1 and len(first.sizes) > len(second.sizes):
        first, second = second, first  # the denser set has the tighter boxes
    point_sets = [
        (split_axes(s.coordinates), s.weights, s.sizes, s.regions) for s in (first, second)
    ]
    setup: Any = *point_sets, *build_boxes(second.coordinates), is_auto, shear_count, edges
    shape = region_count, len(edges) - 1, _TERM_COUNT

    def sum_chunk(chunk: range) -> Array:
        rows, partial_sums = (
            simd.allocate_aligned(count * _TERM_COUNT * LANES, np.float64)
            for count in (LANES, shape[1])
        )
        partial_sums[:], result = 0, np.zeros(shape)
        leaf_lists = np.empty((2, len(second.sizes) + 2 * LANES), np.int32)
        arguments: Any = *setup, (rows, partial_sums), leaf_lists, chunk.start, chunk.stop, result
        _sum_range(*arguments)
        return result

    leaf_count = len(first.sizes)
    # A few lenses among many sources still need several chunks.
    min_step = max(32 * leaf_count // len(second.sizes), 1)
    sums = sum_leaf_ranges(
        sum_chunk, leaf_count, min_step, lambda count: advance(count / leaf_count)
    )
    return sums * _TERM_FACTORS[shear_count]
