"""Find the distance to the k-th nearest point, by estimating it for `bracket_search`.

Queries are solved in groups of 16 neighbours. A leaf's centroid represents 16 points, so the same
search among the centroids, at rank k / 16, estimates each query's result at a fraction of the cost.

The queries that miss their brackets are retried after one of them, the pilot, is solved alone. The
distance changes no faster than the query moves, so the pilot's result bounds the others.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cpu_fallback import simd
from cpu_fallback.bracket_search import solve_group, solve_query
from cpu_fallback.distances import Box, bound_lanes, get_centre, measure_points, to_distances
from cpu_fallback.selection import DIRECT_SIZE, INFINITY_BITS
from cpu_fallback.shells import MAX_RADIUS, Search
from cpu_fallback.simd import LANES, Pointer, Vector, expanded, inlined, kernel
from cpu_fallback.threads import map_in_threads, split_range
from cpu_fallback.tree import (
    Array,
    Axes,
    allocate_coordinates,
    build_boxes,
    get_point,
    get_pointers,
    load_points,
    sort_points,
    split_axes,
    store_points,
)

__all__ = ["Tree", "allocate_coordinates"]

# A task is a set of lanes and these flags. A task with a flag starts with a pilot, so all finish.
_ALL_LANES = (1 << LANES) - 1
_IS_RETRY, _IS_ESTIMATE_WRONG = 1 << LANES, 2 << LANES

# Tuned on N-body particles at k = 30 to 538. The optimum is broad.
_SLOPE = 0.55  # the assumed change of the result per distance from a solved query
_MAX_PILOT_MARGIN = 0.09  # a pilot's first bracket, as a fraction of the guessed radius
_ERROR = 0.22  # `_Estimator.error` times k^(1/3)
_MAX_ERROR = 3.0  # `_Estimator.max_error` times k^(1/2)
_MAX_SMOOTH_RANGE = 2.5  # in errors: a group with such similar results predicts the next group's
_MAX_CENTROID_SEARCHES = 4  # per estimate
_MIN_GROUP_SIZE = 6  # fewer queries are solved faster one at a time


class _History(NamedTuple):
    """The last query in each lane, and its result or, until that is solved, a guess."""

    points: Axes
    results: Pointer


class _Estimator(NamedTuple):
    """A search among the leaves' centroids, whose distances times `scale` estimate the results."""

    centroids: Search
    scale: float
    error: float  # the relative margin of an estimate that every bracket includes
    max_error: float  # the relative margin that no bracket exceeds


@inlined
def _to_distance(bits: int) -> float:
    return math.sqrt(simd.as_float(bits))


@inlined
def _split_lanes(group: Axes, box: Box) -> int:
    """Return the lanes of `group` that lie below the centre of the longest side of `box`."""
    x, y, z = box.high.x - box.low.x, box.high.y - box.low.y, box.high.z - box.low.z
    centre = get_centre(box)
    if x >= max(y, z):
        return simd.to_bits(group.x < centre.x)
    return simd.to_bits(group.y < centre.y if y >= z else group.z < centre.z)


@inlined
def _find_nearest_lane(points: Axes, lanes: int, origin: Axes) -> tuple[int, float]:
    offsets = simd.where(simd.to_mask(lanes), measure_points(points, origin, None), INFINITY_BITS)
    minimum = simd.reduce_min(offsets)
    return simd.find_lowest_bit(simd.to_bits(offsets == minimum)), _to_distance(minimum)


@inlined
def _store_lanes(target: Pointer, mask: Vector, values: Vector) -> None:
    simd.store(target, 0, simd.where(mask, values, simd.load(target, 0)))


@inlined
def _record_results(history: _History, mask: Vector, group: Axes, results: Vector) -> None:
    _store_lanes(history.points.x, mask, group.x)
    _store_lanes(history.points.y, mask, group.y)
    _store_lanes(history.points.z, mask, group.z)
    _store_lanes(history.results, mask, results)


@inlined
def _find_duplicates(group: Axes, query: Axes) -> Vector:
    return (group.x == query.x) & (group.y == query.y) & (group.z == query.z)


@inlined
def _measure_lanes(group: Axes, origin: Axes) -> Vector:
    return to_distances(measure_points(group, origin, None))


@inlined
def _find_nearest_result(history: _History, origin: Axes) -> tuple[Axes, float, float]:
    """Return the query of `history` nearest to `origin`, its distance from it, and its result."""
    lane, step = _find_nearest_lane(load_points(history.points, 0), _ALL_LANES, origin)
    return get_point(history.points, lane), step, _to_distance(history.results[lane])


@expanded
def _estimate_radii(
    estimator: _Estimator, queries: Axes, lanes: int, box: Box, history: _History
) -> tuple[Vector, bool]:
    """Return estimates of the results of `lanes`, and whether the group must be split instead."""
    group, centre = load_points(queries, 0), get_centre(box)
    previous, _, guess = _find_nearest_result(history, centre)
    radii, is_too_large = simd.broadcast(np.float32(guess / estimator.scale)), False
    steps = simd.minimum(_measure_lanes(group, previous), radii + _measure_lanes(group, centre))
    margins = _SLOPE * steps + 0.4 * estimator.max_error * radii
    for _ in range(_MAX_CENTROID_SEARCHES):
        results, nearer, farther, is_too_large = solve_group(
            estimator.centroids, queries, lanes, box, radii, margins, margins + MAX_RADIUS
        )
        radii = to_distances(results)
        if is_too_large or not nearer | farther:
            break
        margins = simd.where(simd.to_mask(nearer | farther), margins, margins * 0.25)
    return radii * estimator.scale, is_too_large


@expanded
def _solve_pilot(
    search: Search, queries: Axes, lanes: int, history: _History, error: float
) -> tuple[int, Axes, float]:
    """Solve the most central of `lanes`. Return the remaining lanes, that query and its result."""
    group = load_points(queries, 0)
    lane, _ = _find_nearest_lane(group, lanes, get_centre(bound_lanes(group, lanes)))
    pilot = get_point(queries, lane)
    _, step, guess = _find_nearest_result(history, pilot)
    margin = min(max(step * _SLOPE, error * guess), _MAX_PILOT_MARGIN * guess)
    result = solve_query(search, pilot, guess, margin)
    duplicates = _find_duplicates(group, pilot)
    _record_results(history, duplicates, group, simd.broadcast(np.int32(result)))
    return lanes & ~simd.to_bits(duplicates), pilot, _to_distance(result)


@inlined
def _guess_missed_results(results: Vector, nearer: int, farther: int, error: float) -> Vector:
    """Move the `results` of unsolved lanes beyond their brackets, by a relative `error`."""
    squares = simd.as_float(simd.maximum(results, 0))
    squares = simd.where(simd.to_mask(nearer), squares * (1 - error) ** 2, squares)
    return simd.as_int(simd.where(simd.to_mask(farther), squares * (1 + error) ** 2, squares))


@expanded
def _run_task(
    search: Search, estimator: _Estimator, queries: Axes, task: int, history: _History
) -> tuple[int, int]:
    """Solve some lanes of `task`, and return the others as two tasks."""
    lanes, group, error = task & _ALL_LANES, load_points(queries, 0), estimator.error
    pilot, radius = get_point(queries, 0), np.float32(0)
    has_duplicates = simd.count_lanes(_find_duplicates(group, pilot)) > 1  # one pilot solves them
    if task != lanes or has_duplicates or simd.count_lanes(simd.to_mask(lanes)) < _MIN_GROUP_SIZE:
        lanes, pilot, radius = _solve_pilot(search, queries, lanes, history, error)
        if simd.count_lanes(simd.to_mask(lanes)) < _MIN_GROUP_SIZE:
            return lanes, 0

    box, flags, is_too_large = bound_lanes(group, lanes), _IS_ESTIMATE_WRONG, False
    if task & _IS_ESTIMATE_WRONG:
        radii = simd.broadcast(radius)
        margins = max_margins = _measure_lanes(group, pilot) + 0.001 * radius
    else:
        previous = to_distances(simd.load(history.results, 0))
        minimum, maximum = simd.reduce_min(previous), simd.reduce_max(previous)
        if task == lanes and maximum - minimum < _MAX_SMOOTH_RANGE * error * minimum:
            radii, flags = simd.broadcast(np.float32(0.5) * (minimum + maximum)), _IS_RETRY
        else:
            radii, is_too_large = _estimate_radii(estimator, queries, lanes, box, history)
        margins, max_margins = radii * error, radii * estimator.max_error
    if not is_too_large:
        results, nearer, farther, is_too_large = solve_group(
            search, queries, lanes, box, radii, margins, max_margins
        )
        if not is_too_large:
            results = _guess_missed_results(results, nearer, farther, error)
            _record_results(history, simd.to_mask(lanes), group, results)
            return nearer | flags, farther | flags
    half, flags = _split_lanes(group, box), task & _IS_ESTIMATE_WRONG | _IS_RETRY
    return lanes & ~half | flags, lanes & half | flags


@inlined
def _create_estimator(search: Search, centroids: tuple[Array, Array, Array]) -> _Estimator:
    """Return an estimator whose tree is that of `search` without its lowest level."""
    size = len(centroids[0])
    rank = min(max((search.rank + 20) // LANES, 2), size)  # the nearest one is a poor estimate
    levels = simd.offset_pointer(search.levels, 1)
    tree = get_pointers(centroids, 0), size, search.boxes, levels, search.depth - 1, search.period
    capacity = search.capacity // 4 + 1  # with more, the shell of points would be too large
    return _Estimator(
        Search(*tree, rank, np.bool_(False), capacity, *search[-8:]),
        (search.rank / (LANES * (rank - 0.5))) ** (1 / 3),
        _ERROR * search.rank ** (-1 / 3),
        _MAX_ERROR * search.rank**-0.5,
    )


@kernel
def _solve_range(
    rows: tuple[Array, Array, Array],
    centroids: tuple[Array, Array, Array],
    boxes: Array,
    levels: Array,
    period: float,
    rank: int,
    query_rows: tuple[Array, Array, Array],
    order: Array,
    start: int,
    stop: int,
    shell: tuple[Array, Array, Array],
    offsets: tuple[Array, Array, Array],
    squares: Array,
    solved: tuple[Array, Array, Array],
    buffers: tuple[Array, ...],
    distances: Array,
) -> int:
    """Solve the queries whose `order` is an index into `distances`, and return their count."""
    leaves, nodes, keys, values, spare, results, stack = buffers
    search = Search(
        get_pointers(rows, 0),
        len(rows[0]),
        simd.get_pointer(boxes),
        simd.get_pointer(levels),
        len(levels),
        period,
        rank,
        np.bool_(True),
        len(shell[0]) // LANES,
        simd.get_pointer(leaves),
        simd.get_pointer(nodes),
        get_pointers(shell, 0),
        get_pointers(offsets, 0),
        simd.get_pointer(squares),
        simd.get_pointer(keys),
        simd.get_pointer(values),
        simd.get_pointer(spare),
    )
    estimator = _create_estimator(search, centroids)
    history = _History(get_pointers(solved, 0), simd.get_pointer(results))
    store_points(history.points, 0, get_point(get_pointers(query_rows, 0), start))
    simd.store(history.results, 0, 0)
    solved_count = 0
    for group in range(start, stop, LANES):
        size, requested = min(stop - group, LANES), 0
        for lane in range(size):
            requested |= int(order[group + lane] < len(distances)) << lane
        queries = get_pointers(query_rows, group)
        stack[0], depth = requested, int(requested != 0)
        while depth:
            depth -= 1
            for task in _run_task(search, estimator, queries, stack[depth], history):
                stack[depth] = task
                depth += task & _ALL_LANES != 0
        for lane in range(size):
            if requested >> lane & 1:
                distances[order[group + lane]] = _to_distance(results[lane])
                solved_count += 1
    return solved_count


def _compute_centroids(points: Array) -> Array:
    """Return the mean position of each full leaf, and the last point of a partial one."""
    full_count = points.shape[1] // LANES
    centroids = allocate_coordinates(-(-points.shape[1] // LANES), points.dtype)
    centroids[:, -1] = points[:, -1]
    leaves = points[:, : full_count * LANES].reshape(3, full_count, LANES)
    centroids[:, :full_count] = np.einsum("ijk->ij", leaves) / LANES
    return centroids


class Tree:
    """Points that are sorted once, for any number of searches.

    `points` come from `allocate_coordinates`, and are overwritten. Coordinates lie in [0,
    `period`), or within ±2⁶⁰ if `period` is zero.
    """

    def __init__(self, points: Array, period: float) -> None:
        self._points, self._order = points, sort_points(points)
        rows, centroids = split_axes(points), split_axes(_compute_centroids(points))
        self._tree = rows, centroids, *build_boxes(points), points.dtype.type(period)

    def find_kth_distances(
        self, rank: int, queries: Array | int, advance: Callable[[int], None]
    ) -> Array:
        """Return the float32 distance from each query to its `rank`-th nearest point, from 1.

        `queries` is an array like the points, which is overwritten, or an integer n for the first n
        points, each of which is its own nearest point. `advance` receives the number of queries
        solved since its last call.
        """
        if isinstance(queries, int):
            rows, order, query_count = self._points, self._order, queries
        else:
            rows, order, query_count = queries, sort_points(queries), queries.shape[1]
        distances = np.empty(query_count, np.float32)
        leaf_count = self._points.shape[1] // LANES + 1
        # The number of leaves that a shell intersects is proportional to its area.
        capacity = LANES * min(leaf_count, 256 + int(48 * (rank / LANES) ** (2 / 3)))

        def solve_chunk(chunk: range) -> int:
            sizes = leaf_count, leaf_count, 4 * capacity, capacity, capacity, LANES, LANES
            buffers = tuple(simd.allocate_aligned(size + DIRECT_SIZE, np.int32) for size in sizes)
            shell = split_axes(allocate_coordinates(capacity, rows.dtype))
            offsets = split_axes(simd.allocate_aligned(3 * capacity, np.int32).reshape(3, -1))
            squares = simd.allocate_aligned(capacity, np.int32)
            solved = split_axes(allocate_coordinates(LANES, rows.dtype))
            query_range = split_axes(rows), order, chunk.start, chunk.stop
            return _solve_range(
                *self._tree, rank, *query_range, shell, offsets, squares, solved, buffers, distances
            )

        chunks = split_range(len(order), min_size=1 << 9, max_size=1 << 16)
        for solved_count in map_in_threads(solve_chunk, chunks):
            advance(solved_count)
        return distances
