"""Search and count points in spheres: the launcher of ``spheres.cu``."""

import numpy as np

from cpu_fallback.spheres import HASH_STRIDES, CellGrid, CellLists
from gpukernels.launch import DeviceArray, import_cupy, launch_kernel


def build_cell_lists(spheres: DeviceArray, grid: CellGrid) -> CellLists:
    """Mirror `cpu_fallback.spheres.build_cell_lists`."""
    cupy, count = import_cupy(), len(spheres)
    bounds, starts = cupy.empty((count, 4), np.float32), cupy.zeros(grid.mask + 2, np.uint64)
    args = spheres, count, grid.scale, grid.cells_per_axis, grid.size, *HASH_STRIDES[:2], grid.mask
    no_entries = cupy.empty(0, np.int32)
    launch_kernel("spheres.cu", "list_spheres", count, *args, False, starts, no_entries, bounds)
    starts = cupy.cumsum(starts)
    entries = cupy.empty(int(starts[-1]), np.int32)
    launch_kernel("spheres.cu", "list_spheres", count, *args, True, starts, entries, bounds)
    return CellLists(spheres, starts.view(np.int64), entries, grid, bounds)


def find_deepest_spheres(points: DeviceArray, lists: CellLists) -> tuple[DeviceArray, DeviceArray]:
    """Mirror `cpu_fallback.spheres.find_deepest_spheres`, with `lists` on the device."""
    cupy, count, grid = import_cupy(), len(points), lists.grid
    indices, depths = cupy.empty(count, np.int32), cupy.empty(count, np.float32)
    arrays = points, *points.shape, lists.bounds, *lists[:3]
    args = *arrays, grid.scale, grid.period, *HASH_STRIDES[:2], grid.mask, indices, depths
    launch_kernel("spheres.cu", "find_deepest_spheres", count, *args, real=points.dtype)
    return indices, depths


def count_in_shells(
    points: DeviceArray,
    velocity: DeviceArray,
    potentials: DeviceArray,
    edges: DeviceArray,
    lists: CellLists,
) -> DeviceArray:
    """Mirror `cpu_fallback.spheres.count_in_shells`, with `lists` on the device."""
    cupy, grid, real = import_cupy(), lists.grid, np.result_type(points.dtype, velocity.dtype)
    # Sorting each bucket makes the repeated entries of a sphere adjacent.
    buckets = cupy.searchsorted(lists.starts, cupy.arange(len(lists.entries)), side="right")
    entries = cupy.sort(buckets << 32 | lists.entries).astype(np.int32)
    counts = cupy.zeros((len(potentials), len(edges) + 1, 3), np.uint32)
    points, velocity = (values.astype(real, copy=False) for values in (points, velocity))
    arrays = points, len(points), velocity, len(velocity) > 0, potentials, edges, len(edges)
    cells = lists.bounds, *lists[:2], entries, grid.scale, grid.period, *HASH_STRIDES[:2], grid.mask
    launch_kernel("spheres.cu", "count_in_shells", len(points), *arrays, *cells, counts, real=real)
    return counts
