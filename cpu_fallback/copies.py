"""Find the radial layer of a lightcone in which each transformed copy of a particle lies."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpu_fallback.simd import inlined, kernel
from cpu_fallback.threads import map_in_threads, split_range

Array = NDArray[Any]

LAYERS_PER_LENGTH = 2
"""Layers per Mpc/h."""

OUTSIDE, UNDECIDED = 0x7FFF, 0x8000
"""The layer of a point outside the region, and the flag of one close to the footprint's edge."""

MAX_ANCHOR_DISTANCE = 4.0
"""The largest distance in Mpc/h from an object to its anchor, which decides its side of a seam."""

_BLOCK_SIZE = 512
_CULL_MARGIN = 0.05  # Mpc/h; exceeds the rounding error of float32 at any distance


class LayerTables(NamedTuple):
    """A lightcone's radial intervals, and its footprint in cells of (x, y) / (|x| + |y| + |z|)."""

    edges: Any  # float64: of the intervals, from 0 to infinity; the outer two are outside
    intervals: Any  # int32: the interval at each multiple of a layer's width
    first_layers: Any  # int32: of each interval, or `OUTSIDE`
    directions: Any  # uint16 (2, m, n), for z ≥ 0 and z < 0: 0, `OUTSIDE` or `UNDECIDED`
    scale: float  # cells per unit of the projection; 0 for the full sky
    x_offset: float  # the cell coordinates of the poles. The outer cells are unbounded.
    y_offset: float
    cap: tuple[float, ...]  # the axis and the cosine of a circle that contains the footprint


@inlined
def _shift_vector(vectors: Array, row: int, shifts: Array, copy: int) -> tuple[Any, Any, Any]:
    """Return a sum that is rounded to float32, so that its products are exact in float64."""
    return (
        np.float64(np.float32(vectors[row, 0] + shifts[copy, 0])),
        np.float64(np.float32(vectors[row, 1] + shifts[copy, 1])),
        np.float64(np.float32(vectors[row, 2] + shifts[copy, 2])),
    )


@inlined
def rotate_vector(
    vectors: Array, row: int, shifts: Array, rotations: Array, copy: int
) -> tuple[Any, Any, Any]:
    """Return ``rotations[copy] @ (vectors[row] + shifts[copy])`` as three float32 values."""
    (x, y, z), r = _shift_vector(vectors, row, shifts, copy), rotations
    return (
        np.float32(r[copy, 0, 0] * x + r[copy, 0, 1] * y + r[copy, 0, 2] * z),
        np.float32(r[copy, 1, 0] * x + r[copy, 1, 1] * y + r[copy, 1, 2] * z),
        np.float32(r[copy, 2, 0] * x + r[copy, 2, 1] * y + r[copy, 2, 2] * z),
    )


@inlined
def is_between_seams(anchors: Array, row: int, shifts: Array, seams: Array, copy: int) -> Any:
    """Return whether the length of ``anchors[row] + shifts[copy]`` is within ``seams[copy]``."""
    x, y, z = _shift_vector(anchors, row, shifts, copy)
    square, near, far = x * x + y * y + z * z, seams[copy, 0], seams[copy, 1]
    return (square >= near * abs(near)) & (square < far * far)


@inlined
def _list_indices(values: Array, start: int, stop: int, omitted: int, indices: Array) -> int:
    """Write to `indices` those from `start` to `stop` whose value is not `omitted`; count them."""
    count = np.uint64(0)
    for index in range(start, min(stop, len(values))):
        indices[count] = index
        count += np.uint64(values[np.uint64(index)] != omitted)
    return np.int64(count)  # type: ignore[return-value]


@inlined
def _flag_candidates(block: Array, size: int, bounds: Array, copy: int, flags: Array) -> int:
    """Flag the points of `block` within a copy's `bounds`, in float32. Return their count."""
    b, count = bounds, np.int32(0)
    shift_x, shift_y, shift_z, near, far = (
        b[copy, 0],
        b[copy, 1],
        b[copy, 2],
        b[copy, 3],
        b[copy, 4],
    )
    axis_x, axis_y, axis_z, cosine = b[copy, 5], b[copy, 6], b[copy, 7], b[copy, 8]
    for i in range(size):
        x, y, z = block[0, i] + shift_x, block[1, i] + shift_y, block[2, i] + shift_z
        square = x * x + y * y + z * z
        height = x * axis_x + y * axis_y + z * axis_z + np.float32(_CULL_MARGIN)
        is_candidate = (
            (square >= near) & (square <= far) & (height * abs(height) >= cosine * square)
        )
        flags[i] = is_candidate
        count = np.int32(count + is_candidate)
    return count  # type: ignore[return-value]


@kernel
def _fill_layers(
    position: Array,
    shifts: Array,
    anchors: Array | None,
    rotations: Array,
    seams: Array,
    bounds: Array,
    edges: Array,
    intervals: Array,
    first_layers: Array,
    directions: Array,
    scale: float,
    x_offset: float,
    y_offset: float,
    layers: Array,
) -> None:
    """Cull each block of rows with vector instructions, and locate the remaining rows exactly."""
    last_x, last_y = directions.shape[1] - 1, directions.shape[2] - 1
    block, flags = np.empty((3, _BLOCK_SIZE), np.float32), np.empty(_BLOCK_SIZE, np.uint8)
    candidates = np.empty(_BLOCK_SIZE, np.uint32)
    for start in range(0, len(position), _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, len(position) - start)
        for index in range(size):
            for axis in range(3):
                block[axis, index] = position[start + index, axis]
        layers[start : start + size].reshape(-1)[:] = OUTSIDE
        for copy in range(len(shifts)):
            if not _flag_candidates(block, size, bounds, copy, flags):
                continue
            for index in range(_list_indices(flags, 0, size, 0, candidates)):
                row = np.uint64(start) + candidates[index]
                if anchors is None:
                    x, y, z = _shift_vector(position, row, shifts, copy)
                else:
                    rotated = rotate_vector(position, row, shifts, rotations, copy)
                    x, y, z = np.float64(rotated[0]), np.float64(rotated[1]), np.float64(rotated[2])
                distance = math.sqrt(x * x + y * y + z * z)
                # Unsigned indices spare the test for negative ones.
                step = np.uint64(min(int(distance * LAYERS_PER_LENGTH), len(intervals) - 1))
                interval = np.uint32(intervals[step])
                while distance >= edges[interval + np.uint32(1)]:
                    interval += np.uint32(1)
                depth = distance - edges[interval]
                layer = first_layers[interval] + int(depth * LAYERS_PER_LENGTH)
                if anchors is not None:
                    layer += OUTSIDE * (not is_between_seams(anchors, row, shifts, seams, copy))
                if scale:
                    factor = scale / max(abs(x) + abs(y) + abs(z), 1e-30)
                    i = np.uint64(min(max(int(x * factor + x_offset), 0), last_x))
                    j = np.uint64(min(max(int(y * factor + y_offset), 0), last_y))
                    edge_flags = directions[np.uint64(z < 0), i, j] if distance else UNDECIDED
                    layers[row, copy] = layer | edge_flags if layer < OUTSIDE else OUTSIDE
                else:
                    layers[row, copy] = min(layer, OUTSIDE)


def _compute_bounds(
    shifts: Array, rotations: Array, seams: Array | None, tables: LayerTables
) -> Array:
    """Return each copy's shift, its range of squared distance, and the cap on the box's axes.

    The bounds are wider than the region. The last column is the cap's cosine times its magnitude.
    """
    bounds, (*axis, cosine) = np.empty((len(shifts), 9), np.float32), tables.cap
    near, far, axes = tables.edges[1], tables.edges[-2], np.array(axis)
    if seams is not None:
        near = np.maximum(near, seams[:, 0] - MAX_ANCHOR_DISTANCE)
        far, axes = np.minimum(far, seams[:, 1] + MAX_ANCHOR_DISTANCE), axes @ rotations
    bounds[:, :3], bounds[:, 5:8], bounds[:, 8] = shifts, axes, cosine * abs(cosine) - 1e-5
    bounds[:, 3], bounds[:, 4] = np.maximum(near - _CULL_MARGIN, 0) ** 2, (far + _CULL_MARGIN) ** 2
    return bounds


def find_layers(
    position: Array,
    shifts: Array,
    anchors: Array | None,
    rotations: Array,
    seams: Array,
    tables: LayerTables,
) -> Array:
    """Return the uint16 layer of each `position` (n, 3) plus each float64 of `shifts` (m, 3).

    The result has the shape (n, m), and may have the flag `UNDECIDED`. Sums are rounded to float32.
    With `anchors` (n, 3), a sum is multiplied by its copy's entry in `rotations` (m, 3, 3), and is
    `OUTSIDE` unless the distance of its shifted anchor is within that copy's `seams` (m, 2).
    No anchor may be farther than `MAX_ANCHOR_DISTANCE` from its position.
    """
    layers = np.empty((len(position), len(shifts)), np.uint16)
    bounds = _compute_bounds(shifts, rotations, None if anchors is None else seams, tables)

    def fill_chunk(rows: range) -> None:
        row_slice = slice(rows.start, rows.stop)
        copies = shifts, None if anchors is None else anchors[row_slice], rotations, seams
        _fill_layers(position[row_slice], *copies, bounds, *tables[:-1], layers[row_slice])

    chunks = split_range(len(position), min_size=(1 << 18) // len(shifts) + 1, max_size=1 << 20)
    list(map_in_threads(fill_chunk, chunks))
    return layers


@kernel
def _count_groups(layers: Array, groups: Array, counts: Array) -> None:
    inside = np.empty(_BLOCK_SIZE, np.uint32)
    for start in range(0, len(layers), _BLOCK_SIZE):
        for k in range(_list_indices(layers, start, start + _BLOCK_SIZE, OUTSIDE, inside)):
            counts[groups[layers[inside[k]]]] += 1


@kernel
def _scatter_indices(
    layers: Array, groups: Array, first_index: int, offsets: Array, indices: Array
) -> None:
    inside = np.empty(_BLOCK_SIZE, np.uint32)
    for start in range(0, len(layers), _BLOCK_SIZE):
        for k in range(_list_indices(layers, start, start + _BLOCK_SIZE, OUTSIDE, inside)):
            group = groups[layers[inside[k]]]
            indices[offsets[group]] = first_index + inside[k]
            offsets[group] += np.uint64(group < len(offsets) - 1)  # the last shares one element


def sort_into_groups(layers: Array, groups: Array, group_count: int) -> tuple[Array, Array]:
    """Return the uint32 indices that sort `layers` stably by group, and each group's host count.

    `groups` is the uint16 group of each layer, where `group_count` omits the layer, as it must
    for `OUTSIDE`.
    """
    chunks = split_range(len(layers), min_size=1 << 17, max_size=1 << 21)
    pieces = [layers[rows.start : rows.stop] for rows in chunks]

    def count_piece(piece: Array) -> Array:
        _count_groups(piece, groups, counts := np.zeros(group_count + 1, np.int64))
        return counts[:-1]

    counts = np.array([*map_in_threads(count_piece, pieces)], np.int64).reshape(-1, group_count)
    starts, total = counts.T.cumsum().reshape(group_count, -1).T - counts, int(counts.sum())
    indices = np.empty(total + 32 * (len(pieces) + 1), np.uint32)

    def scatter_piece(index: int) -> None:
        offsets = np.append(starts[index], total + 32 * (index + 1)).astype(np.uint64)
        _scatter_indices(pieces[index], groups, chunks[index].start, offsets, indices)

    list(map_in_threads(scatter_piece, range(len(pieces))))
    return indices[:total], counts.sum(axis=0)
