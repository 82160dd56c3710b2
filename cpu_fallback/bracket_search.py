"""Find the distance to the k-th nearest point from an estimate, for one query or a group of 16.

Points nearer than the estimate's bracket are only counted, and a group shares one shell of
undecided points. A result is accepted only when the counts prove that it lies inside its bracket,
so estimates affect only the run time. Distances and brackets are float32 bits, as in `selection`.
"""

import numpy as np

from cpu_fallback import simd
from cpu_fallback.distances import Box
from cpu_fallback.radix_selection import select_in_shell
from cpu_fallback.selection import INFINITY_BITS, select_rank
from cpu_fallback.shells import (
    MAX_RADIUS,
    Search,
    Shell,
    fit_shell,
    gather_shell,
    is_near_boundary,
    measure_leaves,
    traverse_tree,
)
from cpu_fallback.simd import LANES, Vector, inlined, routine
from cpu_fallback.tree import Axes, load_points

_MAX_PROBES = 48  # per query; after these, bisection finishes within 31 more


@inlined
def _build_bracket(radius: float, margin: float) -> tuple[int, int]:
    inner, outer = np.float32(max(radius - margin, 0)), np.float32(radius + margin)
    high = min(simd.as_int(outer * outer) + 2, INFINITY_BITS - 1)
    return max(min(simd.as_int(inner * inner), high) - 3, -1), high


@inlined
def _probe_bracket(
    search: Search, query: Axes, low: int, high: int, period: float | None
) -> tuple[int, int]:
    """Return the counts of points below and inside a bracket.

    The counts are exact if they put the result for `query` inside the bracket. Both are -1 if the
    bracket exceeds the buffers' capacity.
    """
    limit = search.capacity if low < high else search.size  # an empty bracket stores nothing
    below, leaf_count = traverse_tree(search, Shell(query, query, low, high), period, limit)
    if below < search.rank and leaf_count > limit:
        return -1, -1
    if not below < search.rank <= below + leaf_count * LANES:
        return below, leaf_count * LANES
    lower, inside = measure_leaves(search, leaf_count, query, low, high, period)
    return below + lower, inside


@routine
def solve_query(search: Search, query: Axes, radius: float, margin: float) -> int:
    """Return the result for `query`. The first bracket is `radius` ± `margin`."""
    simd.isolate_function()
    low, high = _build_bracket(radius, margin)
    floor, ceiling = -1, INFINITY_BITS - 1  # the bracket that is known to contain the result
    span, probes = high - low, 0
    while ceiling - floor > 1:
        probes += 1
        if probes > _MAX_PROBES:
            low = high = (floor + ceiling) // 2
        if is_near_boundary(search, Shell(query, query, low, high)):
            below, inside = _probe_bracket(search, query, low, high, search.period)
        else:
            below, inside = _probe_bracket(search, query, low, high, None)
        if below < search.rank <= below + inside:
            rank = search.rank - below
            return select_rank(search.values, search.spare, inside, rank, low, high)
        if inside < 0:
            span = (high - low + 1) // 4
            low = high = min(max((low + high + 1) // 2, floor + 1), ceiling - 1)
            continue
        span = max(2 * span, 1)
        if search.rank <= below:
            ceiling, low, high = low, max(low - span, floor), low
        else:
            floor, low, high = high, high, min(high + span, ceiling)
    return ceiling


@routine
def _search_shell(
    search: Search,
    queries: Axes,
    lanes: int,
    shell: Shell,
    brackets: tuple[Vector, Vector],
    period: float | None,
) -> tuple[Vector, bool]:
    """Return `select_in_shell` for these `lanes`, and whether `shell` has too many leaves."""
    simd.isolate_function()
    mask = simd.to_mask(lanes)
    limit = search.capacity * (simd.count_lanes(mask) + 4) // (LANES + 4)
    below, leaf_count = traverse_tree(search, shell, period, limit)
    if below >= search.rank or leaf_count > limit:
        return brackets[0], below < search.rank
    lower, size = gather_shell(search, leaf_count, shell, period)
    group, rank = load_points(queries, 0), search.rank - below - lower
    return select_in_shell(search, size, group, mask, shell, rank, brackets, period), False


@routine
def solve_group(
    search: Search,
    queries: Axes,
    lanes: int,
    box: Box,
    radii: Vector,
    margins: Vector,
    max_margins: Vector,
) -> tuple[Vector, int, int, bool]:
    """Solve the `lanes` of `queries`, which `box` bounds, from one shell around their `radii`.

    A lane's bracket extends at least `margins` from its radius, and up to `max_margins` where the
    shell allows. Return the results, clipped to the brackets; the unsolved lanes whose results are
    below and above; and whether the shell was too large to search.
    """
    simd.isolate_function()
    group, mask = load_points(queries, 0), simd.to_mask(lanes)
    shell, inner, outer = fit_shell(group, mask, box, radii - margins, radii + margins)
    inner = simd.minimum(simd.maximum(inner, radii - max_margins), MAX_RADIUS)
    outer = simd.minimum(outer, radii + max_margins)
    low = simd.as_int(inner * inner) - 1
    high = simd.maximum(simd.as_int(outer * outer) - 1, low)
    if is_near_boundary(search, shell):
        outcome = _search_shell(search, queries, lanes, shell, (low, high), search.period)
    else:
        outcome = _search_shell(search, queries, lanes, shell, (low, high), None)
    results, is_too_large = outcome
    nearer, farther = lanes & simd.to_bits(results <= low), lanes & simd.to_bits(results > high)
    return simd.maximum(simd.minimum(results, high), low), nearer, farther, is_too_large
