"""Select the distance of a specified rank in one shell for 16 queries at once, one per lane.

A round maps each distance to an 8-bit key, and finds the key of the requested rank by bisection. A
vector stores the keys of four points, so counting is cheap. The round then discards the points that
are on a known side of every lane's result, and adjusts the ranks.

The first round estimates its keys in 16-bit arithmetic, which is cheaper, and so also retains the
adjacent keys. Later rounds use the exact distances. Distances and brackets are as in `selection`.
"""

import math

import numpy as np

from cpu_fallback import simd
from cpu_fallback.distances import compute_offsets, measure_points, to_distances
from cpu_fallback.selection import INFINITY_BITS
from cpu_fallback.shells import Search, Shell
from cpu_fallback.simd import LANES, Pointer, Vector, inlined, routine
from cpu_fallback.tree import Axes, get_point, load_points, store_points

_MAX_KEY = 124  # a bracket spans the keys from -124 to 124, clear of those that saturate
_BLOCK_SIZE = 4  # the points whose keys share a vector
_MAX_BLOCK_COUNT = 248  # per count, so that no byte overflows
_MAX_DIRECT_SIZE, _MAX_DIRECT_RANK = 4 * LANES, 4

# Let L be the maximum of |point - centre| plus that of |query - centre|. Estimates are int16: L has
# `_OFFSET_UNITS`, and L² has `_SQUARE_UNITS`. Their error is under 4 units, or half a key: 0.5 each
# from three products and two terms, 1.25 from the six factors, and 0.15 from float32.
_OFFSET_UNITS, _SQUARE_UNITS, _MIN_KEY_UNITS = 32_000, 30_000, 8
_MIN_EXTENT, _MAX_EXTENT = 2.0**-40, 2.0**62  # of L, between which no step under- or overflows


@inlined
def _repeat_bytes(values: Vector) -> Vector:
    return simd.saturate_to_bytes(values, values, values, values)


@inlined
def _sum_bytes(counts: Vector) -> Vector:
    pairs = (counts & 0x00FF00FF) + (counts >> 8 & 0x00FF00FF)
    return (pairs & 0xFFFF) + (pairs >> 16)


@inlined
def _quantize(values: Vector, scale: float) -> Vector:
    """Return integers whose lower 16 bits are ``values * scale``, rounded."""
    return simd.as_int(simd.multiply_add(values, scale, 1.5 * 2**23))


@inlined
def _quantize_twice(values: Vector, scale: float) -> Vector:
    """Return `_quantize` in both halves of each lane."""
    integers = _quantize(values, scale)
    return integers << 16 | integers & 0xFFFF


@inlined
def _estimate_pair(
    search: Search, pair: int, factors: Axes, constant: Vector, scale: Vector
) -> Vector:
    """Return the int16 keys of the rows ``2 * pair`` and ``2 * pair + 1``."""
    x, y, z = get_point(search.offsets, pair)
    total = simd.add_halves(constant, simd.broadcast(search.squares[pair]))
    total = simd.add_halves(total, simd.multiply_halves(factors.x, simd.broadcast(x)))
    total = simd.add_halves(total, simd.multiply_halves(factors.y, simd.broadcast(y)))
    total = simd.add_halves(total, simd.multiply_halves(factors.z, simd.broadcast(z)))
    return simd.multiply_halves(total, scale)


@inlined
def _estimate_keys(
    search: Search,
    size: int,
    queries: Axes,
    centre: Axes,
    extent: float,
    brackets: tuple[Vector, Vector],
    period: float | None,
) -> tuple[Vector, Vector]:
    """Store the keys ``(|p|² - 2 p·q + |q|² - zero) / width``, for offsets from `centre`.

    Return the `zero` and the `width` with which the keys span `brackets`. `extent` is L.
    """
    offset_scale = np.float32(_OFFSET_UNITS) / extent
    square_scale = np.float32(_SQUARE_UNITS) / (extent * extent)
    for row in range(0, size, LANES):
        offsets, squares = compute_offsets(load_points(search.shell, row), centre, period)
        simd.store_halves(search.offsets.x, row >> 1, _quantize(offsets.x, offset_scale))
        simd.store_halves(search.offsets.y, row >> 1, _quantize(offsets.y, offset_scale))
        simd.store_halves(search.offsets.z, row >> 1, _quantize(offsets.z, offset_scale))
        simd.store_halves(search.squares, row >> 1, _quantize(squares, square_scale))

    floor, ceiling = simd.as_float(brackets[0] + 1), simd.as_float(brackets[1])
    units = simd.maximum((ceiling - floor) * (square_scale / (2 * _MAX_KEY)), _MIN_KEY_UNITS)
    scale = simd.to_int32(2**15 / units)
    width = 2**15 / (simd.to_float32(scale) * square_scale)
    zero = floor + _MAX_KEY * width
    (x, y, z), squares = compute_offsets(queries, centre, None)
    factor = np.float32(-(2**16)) * square_scale / offset_scale
    factors = Axes(
        _quantize_twice(x, factor), _quantize_twice(y, factor), _quantize_twice(z, factor)
    )
    constant, scale = _quantize_twice(squares - zero, square_scale), scale << 16 | scale
    for block in range((size + _BLOCK_SIZE - 1) // _BLOCK_SIZE):
        keys = simd.saturate_halves(
            _estimate_pair(search, 2 * block, factors, constant, scale),
            _estimate_pair(search, 2 * block + 1, factors, constant, scale),
        )
        simd.store(search.keys, block * LANES, keys)
    last, padding = size // _BLOCK_SIZE * LANES, -1 << 8 * (size % _BLOCK_SIZE)
    simd.store(search.keys, last, simd.load(search.keys, last) & ~padding | 0x7F7F7F7F & padding)
    return zero, width


@inlined
def _measure_row(search: Search, row: int, queries: Axes, period: float | None) -> Vector:
    return measure_points(queries, get_point(search.shell, row), period)


@inlined
def _compute_keys(
    search: Search, size: int, queries: Axes, origin: Vector, shift: int, period: float | None
) -> None:
    """Store the keys of the exact distances: their bits from `origin`, in steps of 2^`shift`."""
    store_points(search.shell, size, Axes(math.inf, 0.0, 0.0))
    for row in range(0, size, _BLOCK_SIZE):
        keys = simd.saturate_to_bytes(
            (_measure_row(search, row, queries, period) - origin >> shift) - _MAX_KEY,
            (_measure_row(search, row + 1, queries, period) - origin >> shift) - _MAX_KEY,
            (_measure_row(search, row + 2, queries, period) - origin >> shift) - _MAX_KEY,
            (_measure_row(search, row + 3, queries, period) - origin >> shift) - _MAX_KEY,
        )
        simd.store(search.keys, row * (LANES // _BLOCK_SIZE), keys)


@inlined
def _count_smaller_keys(keys: Pointer, block_count: int, key: Vector) -> Vector:
    threshold, total = _repeat_bytes(key), simd.broadcast(np.int32(0))
    for start in range(0, block_count, _MAX_BLOCK_COUNT):
        counts = simd.broadcast(np.int32(0))
        for block in range(start, min(start + _MAX_BLOCK_COUNT, block_count)):
            counts = simd.count_smaller_bytes(counts, simd.load(keys, block * LANES), threshold)
        total = total + _sum_bytes(counts)
    return total


@routine
def _bisect_keys(keys: Pointer, size: int, ranks: Vector, min_step: int) -> tuple[Vector, Vector]:
    """Return the key of rank `ranks`, to within `min_step`, and the count of smaller keys."""
    simd.isolate_function()
    block_count = (size + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    below = simd.broadcast(np.int32(0))
    key, step = below - 128, 128
    while step >= min_step:
        count = _count_smaller_keys(keys, block_count, key + step)
        below = simd.where(count < ranks, count, below)
        key, step = simd.where(count < ranks, key + step, key), step >> 1
    return key + step, below


@inlined
def _reduce_shell(
    search: Search, size: int, key: Vector, ranks: Vector, active: Vector, margin: int
) -> tuple[int, Vector]:
    """Retain the points within `margin` of `key` in any `active` lane, and return their count.

    Also return the ranks among them, from the `ranks` among the points with at least that key.
    """
    block_count = (size + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    zeros = simd.broadcast(np.int32(0))
    first, length = _repeat_bytes(key - margin), simd.where(active, zeros + (2 * margin + 1), 0)
    threshold, length = _repeat_bytes(key), _repeat_bytes(length)
    blocks, match_count, size = search.values, 0, 0
    for block in range(block_count):
        blocks[match_count] = block
        keys = simd.load(search.keys, block * LANES)
        match_count += simd.find_bytes_in_range(keys, first, length) != 0
    x, y, z = search.shell
    for index in range(match_count):
        block = blocks[index]
        keys = simd.load(search.keys, block * LANES)
        matches, retained = simd.find_bytes_in_range(keys, first, length), 0
        for byte in range(_BLOCK_SIZE):
            row = block * _BLOCK_SIZE + byte
            is_match = (matches >> byte & 0x1111111111111111) != 0
            x[size], y[size], z[size] = x[row], y[row], z[row]
            size, retained = size + is_match, retained | is_match << 8 * byte
        smaller = simd.count_smaller_bytes(zeros, keys, threshold) & retained
        ranks = ranks + (smaller * 0x01010101 >> 24)  # the sum of the four bytes
    return size, ranks


@inlined
def _is_in_range(key: Vector) -> Vector:
    return (key >= -_MAX_KEY - 1) & (key <= _MAX_KEY + 1)


@inlined
def _select_directly(
    search: Search, size: int, queries: Axes, origin: Vector, ranks: Vector, period: float | None
) -> tuple[Vector, Vector]:
    """Return the distances of rank `ranks`, and the lanes in which they are valid.

    Those are the lanes whose result is among the first `_MAX_DIRECT_RANK` from `origin`, or ties
    with the first.
    """
    first = second = third = fourth = simd.broadcast(np.int32(INFINITY_BITS))
    tie_count = simd.broadcast(np.int32(0))
    for row in range(size):
        value = _measure_row(search, row, queries, period)
        is_below = value - origin >> 31
        ranks, value = ranks + is_below, simd.maximum(value, is_below & INFINITY_BITS)
        incremented = simd.where(value < first, 1, tie_count + 1)
        tie_count = simd.where(value > first, tie_count, incremented)
        fourth = simd.minimum(fourth, simd.maximum(third, value))
        third = simd.minimum(third, simd.maximum(second, value))
        second = simd.minimum(second, simd.maximum(first, value))
        first = simd.minimum(first, value)
    ranks = simd.where(ranks <= tie_count, simd.minimum(ranks, 1), ranks)
    odd, even = simd.where(ranks > 2, third, first), simd.where(ranks > 2, fourth, second)
    return simd.where(ranks & 1 == 1, odd, even), (ranks > 0) & (ranks <= _MAX_DIRECT_RANK)


@inlined
def select_in_shell(
    search: Search,
    size: int,
    queries: Axes,
    active: Vector,
    shell: Shell,
    rank: int,
    brackets: tuple[Vector, Vector],
    period: float | None,
) -> Vector:
    """Return the `rank`-th distance from the `active` `queries` to the `size` points of `shell`.

    A result outside its lane of `brackets` is arbitrary, but also outside. Unless
    `search.is_exact`, results are estimates. The points are overwritten.
    """
    low, high = brackets
    origin, span = low + 1, simd.reduce_max(simd.where(active, high - low, 1))
    ranks = simd.broadcast(np.int32(rank))
    is_uniform = False  # all lanes have one estimate: on a lattice, where many points tie
    offsets = to_distances(measure_points(queries, shell.outer_centre, None))
    extent = np.sqrt(simd.as_float(shell.high)) + simd.reduce_max(simd.where(active, offsets, 0))
    has_one_image = True if period is None else extent < 0.49 * period
    if has_one_image and _MIN_EXTENT < extent < _MAX_EXTENT:
        zero, width = _estimate_keys(
            search, size, queries, shell.outer_centre, extent, brackets, period
        )
        key, below = _bisect_keys(search.keys, size, ranks, 1 if search.is_exact else 2)
        active, value = active & _is_in_range(key), simd.to_float32(key) * width + zero
        outside = simd.where(key < 0, low, high + 1)
        if not search.is_exact:
            return simd.where(active, simd.maximum(simd.as_int(value), 0), outside)
        size, ranks = _reduce_shell(search, size, key, ranks - below, active, 1)
        max_floor = simd.reduce_max(simd.where(active, value - width, 0))
        is_uniform = not simd.to_bits(active & (value + width < max_floor))
        origin = simd.maximum(simd.as_int(value - width), 0)
        span = simd.reduce_max(simd.where(active, simd.as_int(value + width) - origin, 1))
        origin = simd.where(active, origin, outside)
    shift = simd.find_highest_bit(max(span, 1) // (2 * _MAX_KEY) * 2 + 1)
    while True:
        if size <= _MAX_DIRECT_SIZE or is_uniform:
            results, is_valid = _select_directly(search, size, queries, origin, ranks, period)
            if not simd.to_bits(active & ~is_valid):
                return simd.where(active, results, origin)
        _compute_keys(search, size, queries, origin, shift, period)
        key, below = _bisect_keys(search.keys, size, ranks, np.int64(1))
        origin = simd.where(active, origin + (key + _MAX_KEY << shift), origin)
        active = active & _is_in_range(key)
        if shift == 0:
            return origin
        size, ranks = _reduce_shell(search, size, key, ranks - below, active, 0)
        shift = max(shift - 7, 0)
