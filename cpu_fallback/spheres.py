"""List spheres by cell, to find the one in which a point lies deepest, or to count their points."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpu_fallback.simd import inlined, kernel
from cpu_fallback.threads import get_thread_count, map_in_threads, split_range

Array = NDArray[Any]

HASH_STRIDES = 0x2545F491, 0x9E3779, 1
"""Cell (i, j, k) is in the bucket given by the low bits of its dot product with these."""

_BATCH_SIZE = 512  # pairs of a sphere and a point


class CellGrid(NamedTuple):
    """A hashed grid of cubic cells."""

    scale: float  # cells per unit of length
    period: float  # the box size, or infinity. Points and centres lie in [0, period).
    cells_per_axis: int  # of the box, or 0 in open space
    size: float  # the box size, or the maximum absolute coordinate of a centre
    mask: int  # the bucket count, a power of two, minus 1


class CellLists(NamedTuple):
    """The spheres that intersect each cell of a `CellGrid`."""

    spheres: Any  # float64 (n, 4): the centre, and the squared radius
    starts: Any  # int64: each bucket's offset in `entries`
    entries: Any  # int32 sphere indices, in any order within a bucket
    grid: CellGrid
    bounds: Any = None  # on a GPU, slightly larger `spheres` in float32


@inlined
def _get_cell_range(center: float, radius: float, grid: CellGrid) -> tuple[int, int]:
    """Return the first cell that a sphere reaches along an axis, and the one after its last."""
    first = math.floor((center - radius) * grid.scale)
    stop = math.floor((center + radius) * grid.scale) + 1
    if grid.cells_per_axis and stop - first >= grid.cells_per_axis:
        return 0, grid.cells_per_axis
    return first, stop


@inlined
def _wrap_cell(cell: int, count: int) -> int:
    return cell + count * ((cell < 0) - (cell >= count))


@kernel
def _list_spheres(spheres: Array, grid: CellGrid, offsets: Array, entries: Array) -> None:
    """Count each bucket's spheres in `offsets`; or, with `entries`, store them below `offsets`."""
    count = grid.cells_per_axis
    for sphere in range(len(spheres)):
        radius = math.sqrt(spheres[sphere, 3]) + 1e-9 * grid.size
        x0, x1 = _get_cell_range(spheres[sphere, 0], radius, grid)
        y0, y1 = _get_cell_range(spheres[sphere, 1], radius, grid)
        z0, z1 = _get_cell_range(spheres[sphere, 2], radius, grid)
        for x in range(x0, x1):
            for y in range(y0, y1):
                row = (
                    _wrap_cell(x, count) * HASH_STRIDES[0] + _wrap_cell(y, count) * HASH_STRIDES[1]
                )
                for z in range(z0, z1):
                    bucket = (row + _wrap_cell(z, count)) & grid.mask
                    if len(entries):
                        offsets[bucket] -= 1
                        entries[offsets[bucket]] = sphere
                    else:
                        offsets[bucket] += 1


def build_cell_lists(spheres: Array, grid: CellGrid) -> CellLists:
    """List the contiguous `spheres`, as in `CellLists`, by the buckets of `grid`."""
    starts = np.zeros(grid.mask + 2, np.int64)
    _list_spheres(spheres, grid, starts, np.empty(0, np.int32))
    entries = np.empty(np.cumsum(starts, out=starts)[-1], np.int32)
    _list_spheres(spheres, grid, starts, entries)
    return CellLists(spheres, starts, entries, grid)


@inlined
def _find_bucket(x: float, y: float, z: float, grid: CellGrid) -> int:
    scale = grid.scale
    row = math.floor(x * scale) * HASH_STRIDES[0] + math.floor(y * scale) * HASH_STRIDES[1]
    return (row + math.floor(z * scale)) & grid.mask


@inlined
def _square_gap(a: float, b: float, period: float) -> float:
    gap = abs(a - b)
    gap = min(gap, period - gap)
    return gap * gap


@kernel
def _search_points(
    points: Array,
    spheres: Array,
    starts: Array,
    entries: Array,
    grid: CellGrid,
    indices: Array,
    depths: Array,
) -> None:
    period, is_nested = grid.period, points.shape[1] == 4
    for point in range(len(points)):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        bucket, best, min_depth = _find_bucket(x, y, z, grid), -1, 1.0
        for entry in range(starts[bucket], starts[bucket + 1]):
            sphere = entries[entry]
            squared = _square_gap(x, spheres[sphere, 0], period)
            squared += _square_gap(y, spheres[sphere, 1], period)
            squared += _square_gap(z, spheres[sphere, 2], period)
            depth = squared / spheres[sphere, 3]
            if is_nested and spheres[sphere, 3] <= points[point, 3]:
                continue
            if depth < min_depth or (
                depth == min_depth and (is_nested if best < 0 else sphere < best)
            ):
                best, min_depth = sphere, depth
        indices[point], depths[point] = best, min_depth


def find_deepest_spheres(points: Array, lists: CellLists) -> tuple[Array, Array]:
    """Return each point's sphere index (int32) and (distance / radius)² (float32), or -1 and 1.

    `points` is a contiguous (n, 3) array. Among equally deep spheres, the first is selected.
    With a fourth column of squared radii, only larger spheres count, and so does their surface.
    """
    indices, depths = np.empty(len(points), np.int32), np.empty(len(points), np.float32)

    def search_chunk(rows: range) -> None:
        row_slice = slice(rows.start, rows.stop)
        _search_points(points[row_slice], *lists[:4], indices[row_slice], depths[row_slice])

    list(map_in_threads(search_chunk, split_range(len(points), min_size=1 << 14, max_size=1 << 20)))
    return indices, depths


@kernel
def _list_pairs(
    points: Array,
    start: int,
    spheres: Array,
    starts: Array,
    entries: Array,
    grid: CellGrid,
    pairs: Array,
    distances: Array,
) -> tuple[int, int]:
    """Store a batch of `pairs` of a sphere and a point inside it, and their squared `distances`.

    Returns the pair count and the next `start`. No branch depends on a distance.
    """
    count = 0
    while start < len(points) and count < _BATCH_SIZE:
        point, previous = np.uint64(start), np.uint32(len(spheres))
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        bucket = np.uint64(_find_bucket(x, y, z, grid))
        for entry in range(np.uint64(starts[bucket]), np.uint64(starts[bucket + np.uint64(1)])):
            sphere, slot = np.uint32(entries[entry]), np.uint64(count)
            squared = _square_gap(x, spheres[sphere, 0], grid.period)
            squared += _square_gap(y, spheres[sphere, 1], grid.period)
            squared += _square_gap(z, spheres[sphere, 2], grid.period)
            pairs[slot, 0], pairs[slot, 1], distances[slot] = sphere, point, squared
            # Two cells of one sphere can share a bucket, and its entries are then adjacent.
            count += (squared < spheres[sphere, 3]) & (sphere != previous)
            previous = sphere
        start += 1
    return count, start


@kernel
def _count_points(
    points: Array,
    velocity: Array,
    potentials: Array,
    edges: Array,
    spheres: Array,
    starts: Array,
    entries: Array,
    grid: CellGrid,
    counts: Array,
) -> None:
    capacity, start = _BATCH_SIZE + len(spheres), 0
    pairs, distances = np.empty((capacity, 2), np.uint32), np.empty(capacity)
    while start < len(points):
        count, start = _list_pairs(points, start, spheres, starts, entries, grid, pairs, distances)
        for pair in range(count):
            sphere, point, squared = pairs[pair, 0], pairs[pair, 1], distances[pair]
            shell, category = 0, 0
            for edge in range(len(edges)):
                shell += squared >= edges[edge] * spheres[sphere, 3]
            if len(velocity):
                speed = projection = 0.0
                for axis in range(3):
                    relative = velocity[point, axis] - potentials[sphere, axis]
                    offset = points[point, axis] - spheres[sphere, axis]
                    if 2 * abs(offset) > grid.period:
                        offset -= math.copysign(grid.period, offset)
                    speed += relative * relative
                    projection += relative * offset
                is_bound = speed * speed * (squared + potentials[sphere, 4]) < potentials[sphere, 3]
                is_radial = squared * speed - projection * projection < potentials[sphere, 5]
                category = is_bound * (1 + is_radial)
            counts[sphere, np.uint64(shell), np.uint64(category)] += 1


def count_in_shells(
    points: Array, velocity: Array, potentials: Array, edges: Array, lists: CellLists
) -> Array:
    """Return the uint32 counts (spheres, shells, 3) of unbound, bound and radial `points`.

    `edges` are the ascending (distance / radius)² between the shells. A row of `potentials` is a
    sphere's velocity, k², ε² and L². A point is bound if its squared relative speed is below
    k / √(distance² + ε²), and is radial instead if also |offset × relative velocity| < L.
    If `velocity` has no rows, all are unbound. All arrays are contiguous.
    """
    shape = len(potentials), len(edges) + 1, 3
    # Each chunk has its own counts, which must take less memory than its points.
    step = max(-(-len(points) // get_thread_count()), math.prod(shape) // 3, 1 << 14)

    def count_chunk(start: int) -> Array:
        rows, counts = slice(start, start + step), np.zeros(shape, np.uint32)
        _count_points(points[rows], velocity[rows], potentials, edges, *lists[:4], counts)
        return counts

    return sum(map_in_threads(count_chunk, range(0, len(points), step)), np.zeros(shape, np.uint32))
