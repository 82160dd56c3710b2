"""Count pairs by separation, in float64.

For each leaf of queries and each periodic image of it, the points in range are copied to a
contiguous buffer. Each query then packs its pairs in range into another buffer, which `pair_bins`
empties. A leaf lies in one jackknife region, so an entire histogram is added to the regions of both
members of its pairs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cpu_fallback import simd
from cpu_fallback.distances import Box, bound_lanes, load_boxes, measure_gaps
from cpu_fallback.pair_bins import Bins, Pairs, add_pairs, build_row_table, should_cascade
from cpu_fallback.simd import LANES, Pointer, Vector, inlined, kernel, routine
from cpu_fallback.threads import map_in_threads
from cpu_fallback.tree import (
    BOX_FLOATS,
    Array,
    Axes,
    allocate_coordinates,
    build_boxes,
    get_point,
    get_pointers,
    load_points,
    pack_points,
    sort_points,
    split_axes,
)

__all__ = ["LEAF_SIZE", "allocate_coordinates", "count_pairs", "sort_points"]

LEAF_SIZE = LANES

_MAX_CANDIDATES, _MAX_PAIRS = 384, 768  # together they fit the L1 cache
_PADDING = 4 * LANES


class Limits(NamedTuple):
    """Squared separations from which no pair counts: transverse to z, parallel to z, and total."""

    transverse: float
    parallel: float
    total: float


class PointSet(NamedTuple):
    """Pointers to the arrays of `stats.pairs.Leaves`."""

    points: Axes
    weights: Pointer
    sizes: Pointer
    regions: Pointer


@inlined
def to_point_set(arrays: tuple[Any, ...]) -> PointSet:
    """Return pointers to the three coordinate rows, weights, sizes and regions in `arrays`."""
    rows, weights, sizes, regions = arrays
    return PointSet(
        get_pointers(rows, 0),
        simd.get_pointer(weights),
        simd.get_pointer(sizes),
        simd.get_pointer(regions),
    )


@inlined
def _is_in_range(boxes: Box, queries: Box, limits: Limits) -> Vector:
    x, _ = measure_gaps(boxes.low.x, boxes.high.x, queries.low.x, queries.high.x, None)
    y, _ = measure_gaps(boxes.low.y, boxes.high.y, queries.low.y, queries.high.y, None)
    z, _ = measure_gaps(boxes.low.z, boxes.high.z, queries.low.z, queries.high.z, None)
    transverse = x * x + y * y
    return (
        (transverse < limits.transverse)
        & (z * z < limits.parallel)
        & (transverse + z * z < limits.total)
    )


@inlined
def find_leaves(
    boxes: Array,
    levels: Array,
    queries: Box,
    limits: Limits,
    first: int,
    leaves: Pointer,
    spare: Pointer,
) -> int:
    """List in `leaves` those in range of `queries`, ascending from `first`. Return their count."""
    parents, children = (spare, leaves) if len(levels) % 2 else (leaves, spare)
    parents[0], size = 0, 1
    for level in range(len(levels) - 1, -1, -1):
        blocks = simd.offset_pointer(simd.get_pointer(boxes), levels[level] * BOX_FLOATS)
        child_count = 0
        for index in range(size):
            nodes = simd.get_lane_indices() + parents[index] * LANES
            near = _is_in_range(load_boxes(blocks, parents[index]), queries, limits)
            near = near & (nodes >= first >> 4 * level)
            simd.pack_lanes(children, child_count, nodes, near)
            child_count += simd.count_lanes(near)
        parents, children, size = children, parents, child_count
    return size


@inlined
def _gather_points(
    point_set: PointSet,
    leaf: int,
    queries: Box,
    limits: Limits,
    near: PointSet,
    size: int,
    weighted: bool,
) -> int:
    points = load_points(point_set.points, leaf * LANES)
    in_range = _is_in_range(Box(points, points), queries, limits)
    mask = in_range & (simd.get_lane_indices() < point_set.sizes[leaf])
    pack_points(near.points, size, points, mask)
    if weighted:
        simd.pack_lanes(near.weights, size, simd.load(point_set.weights, leaf * LANES), mask)
    return size + simd.count_lanes(mask)


@inlined
def _compute_separations(
    points: Axes, query: Axes, projected: bool, midpoint: bool
) -> tuple[Vector, Vector]:
    x, y, z = points.x - query.x, points.y - query.y, points.z - query.z
    transverse, parallel = x * x + y * y, z * z
    if not midpoint:
        return (transverse if projected else transverse + parallel), parallel
    total = transverse + parallel
    a, b, c = points.x + query.x, points.y + query.y, points.z + query.z
    dot = x * a + y * b + z * c
    parallel = simd.minimum(dot * dot / simd.maximum(a * a + b * b + c * c, 1e-300), total)
    return (total - parallel if projected else total), parallel


@inlined
def _collect_pairs(
    bins: Bins,
    pairs: Pairs,
    size: int,
    query: Axes,
    weight: float,
    near: PointSet,
    start: int,
    stop: int,
    projected: bool,
    midpoint: bool,
    two_axes: bool,
    weighted: bool,
) -> int:
    max_radial, max_parallel = bins.edges[bins.row_count - 1], bins.pi_max * bins.pi_max
    for index in range(start, stop, LANES):
        points = load_points(near.points, index)
        radial, parallel = _compute_separations(points, query, projected, midpoint)
        mask = (radial < max_radial) & (parallel < max_parallel)
        simd.pack_lanes(pairs.radial, size, radial, mask)
        if two_axes:
            simd.pack_lanes(pairs.parallel, size, parallel, mask)
        if weighted:
            simd.pack_lanes(pairs.weight, size, simd.load(near.weights, index) * weight, mask)
        size += simd.count_lanes(mask)
    return size


@inlined
def _collect_inner_pairs(
    bins: Bins,
    pairs: Pairs,
    size: int,
    query: Axes,
    near: PointSet,
    start: int,
    stop: int,
    projected: bool,
) -> int:
    """Only count the pairs of the two outermost bins: most lie there, and packing costs more."""
    last, max_parallel, initial_size = bins.row_count - 1, bins.pi_max * bins.pi_max, size
    outer, middle, inner = bins.edges[last], bins.edges[last - 1], bins.edges[last - 2]
    within_outer = within_middle = 0
    for index in range(start, stop, LANES):
        points = load_points(near.points, index)
        radial, parallel = _compute_separations(points, query, projected, False)
        if projected:
            radial = simd.where(parallel < max_parallel, radial, math.inf)
        within_outer += simd.count_lanes(radial < outer)
        within_middle += simd.count_lanes(radial < middle)
        simd.pack_lanes(pairs.radial, size, radial, radial < inner)
        size += simd.count_lanes(radial < inner)
    pairs.histogram[last] += within_outer - within_middle
    pairs.histogram[last - 1] += within_middle - (size - initial_size)
    return size


@routine
def _process_leaf(
    bins: Bins,
    pairs: Pairs,
    size: int,
    queries: PointSet,
    leaf: int,
    shift: Axes,
    near: PointSet,
    stop: int,
    is_self: bool,
    midpoint: bool,
) -> int:
    """Pair `leaf` with the points in `near`; if `is_self`, each point only with later ones."""
    for row in near.points:
        simd.store(row, stop, math.inf)
    for lane in range(queries.sizes[leaf]):
        x, y, z = get_point(queries.points, leaf * LANES + lane)
        weight = queries.weights[leaf * LANES + lane] if bins.weighted else 1.0
        query, start = Axes(x + shift.x, y + shift.y, z + shift.z), (lane + 1) * is_self
        # The most common cases get specialised loops without branches.
        if midpoint or bins.weighted:
            size = _collect_pairs(
                bins,
                pairs,
                size,
                query,
                weight,
                near,
                start,
                stop,
                bins.projected,
                midpoint,
                bins.columns > 1,
                bins.weighted,
            )
        elif bins.peeled and bins.projected:
            size = _collect_inner_pairs(bins, pairs, size, query, near, start, stop, True)
        elif bins.peeled:
            size = _collect_inner_pairs(bins, pairs, size, query, near, start, stop, False)
        else:
            size = _collect_pairs(
                bins,
                pairs,
                size,
                query,
                weight,
                near,
                start,
                stop,
                bins.projected,
                False,
                bins.columns > 1,
                False,
            )
        if size >= _MAX_PAIRS:
            add_pairs(bins, pairs, size)
            size = 0
    return size


@routine
def _flush_pairs(
    bins: Bins, pairs: Pairs, size: int, counts: Pointer, first: int, second: int
) -> None:
    add_pairs(bins, pairs, size)
    cells = bins.row_count * bins.columns
    for index in range(cells):
        counts[first * cells + index] += pairs.histogram[index]
        counts[second * cells + index] += pairs.histogram[index]
        pairs.histogram[index] = 0


@inlined
def _shift_box(box: Box, image: int, period: float, limits: Limits) -> tuple[bool, Axes, Box]:
    """Return whether `image` (0 to 26) of `box` is near the domain, its shift and its box."""
    shift = Axes(period * (image // 9 - 1), period * (image // 3 % 3 - 1), period * (image % 3 - 1))
    low = Axes(box.low.x + shift.x, box.low.y + shift.y, box.low.z + shift.z)
    high = Axes(box.high.x + shift.x, box.high.y + shift.y, box.high.z + shift.z)
    zero, end = simd.broadcast(0.0), simd.broadcast(period)
    near = _is_in_range(Box(Axes(zero, zero, zero), Axes(end, end, end)), Box(low, high), limits)
    return period == 0 or simd.count_lanes(near) > 0, shift, Box(low, high)


@kernel
def _count_range(
    first: tuple[Any, ...],
    second: tuple[Any, ...],
    boxes: Array,
    levels: Array,
    auto: bool,
    period: float,
    limits: Limits,
    midpoint: bool,
    edges: Array,
    options: tuple[int, bool, float, bool, bool, int],
    table: Array,
    first_cell: int,
    gathered: tuple[Any, ...],
    floats: tuple[Array, ...],
    integers: tuple[Array, ...],
    start: int,
    stop: int,
    counts: Array,
) -> None:
    queries, points, near = to_point_set(first), to_point_set(second), to_point_set(gathered)
    columns, projected, pi_max, weighted, cascade, peeled = options
    bins = Bins(
        simd.get_pointer(edges),
        len(edges),
        columns,
        projected,
        pi_max,
        weighted,
        cascade,
        peeled,
        simd.get_pointer(table),
        first_cell,
    )
    pairs = Pairs(
        simd.get_pointer(floats[0]),
        simd.get_pointer(floats[1]),
        simd.get_pointer(floats[2]),
        simd.get_pointer(integers[0]),
        simd.get_pointer(integers[1]),
        simd.get_pointer(floats[3]),
    )
    leaves, spare = simd.get_pointer(integers[2]), simd.get_pointer(integers[3])
    totals = simd.get_pointer(counts)
    size = query_region = point_region = 0
    for leaf in range(start, stop):
        box = bound_lanes(load_points(queries.points, leaf * LANES), (1 << LANES) - 1)
        for image in range(27) if period else range(13, 14):
            in_range, shift, shifted = _shift_box(box, image, period, limits)
            if not in_range:
                continue
            leaf_count = find_leaves(boxes, levels, shifted, limits, leaf * auto, leaves, spare)
            index = 0
            while index < leaf_count:
                point_leaf = leaves[index]
                region = points.regions[point_leaf]
                if queries.regions[leaf] != query_region or region != point_region:
                    _flush_pairs(bins, pairs, size, totals, query_region, point_region)
                    size, query_region, point_region = 0, queries.regions[leaf], region
                is_self, filled = auto and point_leaf == leaf, 0
                if is_self:
                    filled = _gather_points(points, point_leaf, box, limits, near, 0, weighted)
                    index += 1
                while (
                    not is_self
                    and index < leaf_count
                    and filled < _MAX_CANDIDATES
                    and points.regions[leaves[index]] == point_region
                ):
                    filled = _gather_points(
                        points, leaves[index], shifted, limits, near, filled, weighted
                    )
                    index += 1
                size = _process_leaf(
                    bins, pairs, size, queries, leaf, shift, near, filled, is_self, midpoint
                )
    _flush_pairs(bins, pairs, size, totals, query_region, point_region)


def sum_leaf_ranges(
    function: Callable[[range], Array],
    leaf_count: int,
    min_step: int,
    advance: Callable[[int], None],
) -> Array:
    """Return the sum of `function` over ranges of `min_step` or more leaves, run in threads."""
    # The chunks do not depend on the thread count, so neither does the rounding of weighted sums.
    total: Any = 0.0
    step = max(leaf_count // 256, min_step)
    chunks = [range(start, min(start + step, leaf_count)) for start in range(0, leaf_count, step)]
    for chunk, result in zip(chunks, map_in_threads(function, chunks), strict=True):
        total += result
        advance(len(chunk))
    return total


def count_pairs(
    first: Any,
    second: Any,
    bins: Any,
    period: float,
    region_count: int,
    advance: Callable[[int], None],
) -> Array:
    """Return weighted pair counts by (region, radial bin, column), in each member's region.

    `first` and `second` are `stats.pairs.Leaves`, with weights in both or in neither. If `second`
    is None, the pairs are those of two different points of `first`. `bins` is a
    `stats.binning.Binning` that extends to at most half of `period`, which is zero in open space.
    `advance` receives the number of leaves of `first` processed since its last call.
    """
    auto, weighted = second is None, first.weights is not None
    point_sets = [
        (
            split_axes(points.coordinates),
            points.weights if weighted else np.empty(0),
            points.sizes,
            points.regions,
        )
        for points in (first, second or first)
    ]
    tree = build_boxes((second or first).coordinates)
    edges, shape = bins.edges**2, (region_count, len(bins.edges), bins.columns)
    cascade = should_cascade(edges, bins.columns, bins.projected)
    peeled = 2 if cascade and len(edges) > 2 and not (weighted or bins.midpoint) else 0
    options = bins.columns, bins.projected, bins.pi_max, weighted, cascade, peeled
    table = build_row_table(edges, bins.columns)
    geometry = auto, period, Limits(*bins.reach), bins.midpoint
    setup: Any = *point_sets, *tree, *geometry, edges, options, *table

    def count_chunk(chunk: range) -> Array:
        capacity = _MAX_PAIRS + _MAX_CANDIDATES + _PADDING
        list_size = len(point_sets[1][2]) + _PADDING
        near = split_axes(allocate_coordinates(_MAX_CANDIDATES + _PADDING, np.float64))
        gathered = near, np.zeros(capacity), *point_sets[0][2:]
        histogram = np.zeros(shape[1] * shape[2])
        floats = *(simd.allocate_aligned(capacity, np.float64) for _ in range(3)), histogram
        integers = tuple(
            np.zeros(size, np.int32) for size in (capacity, capacity, list_size, list_size)
        )
        counts = np.zeros(shape)
        arguments: Any = *setup, gathered, floats, integers, chunk.start, chunk.stop, counts
        _count_range(*arguments)
        return counts

    return sum_leaf_ranges(count_chunk, len(first.sizes), 32, advance)[:, 1:]
