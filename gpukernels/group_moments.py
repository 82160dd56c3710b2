"""The moments of friends-of-friends groups: the launcher of ``group_moments.cu``."""

import functools

import numpy as np

from cpu_fallback.group_moments import SOFTENING
from gpukernels.launch import DeviceArray, import_cupy, launch_kernel


def count_members(labels: DeviceArray) -> DeviceArray:
    """Mirror `cpu_fallback.group_moments.count_members`."""
    # CuPy's bincount gives each block its own histogram, which does not suit millions of bins.
    sizes = import_cupy().zeros(int(labels.max()) + 1 if len(labels) else 0, np.uint64)
    launch_kernel("group_moments.cu", "count_members", len(labels), labels, len(labels), sizes)
    return sizes.view(np.int64)


def compute_moments(
    position: DeviceArray,
    velocity: DeviceArray,
    labels: DeviceArray,
    sizes: DeviceArray,
    box_size: float,
    cell_size: float,
    escape_factor: float,
) -> tuple[DeviceArray, DeviceArray]:
    """Mirror `cpu_fallback.group_moments.compute_moments`, to the bit."""
    cupy, is_selected = import_cupy(), sizes != 0
    counts = sizes[is_selected]
    moments = cupy.empty((len(counts), 11), np.float64)
    if len(counts) == 0:
        return moments, cupy.empty(0, np.uint32)
    rows = cupy.flatnonzero(is_selected[labels])
    groups = cupy.cumsum(is_selected, dtype=np.uint64)[labels[rows]] - np.uint64(1)
    packed = cupy.sort(groups << np.uint64(32) | rows.view(np.uint64))
    rows, groups = packed.astype(np.uint32), (packed >> np.uint64(32)).astype(np.uint32)
    del packed
    real, starts = np.result_type(position.dtype, velocity.dtype), cupy.cumsum(counts) - counts
    position, velocity = (
        (values.take(rows, axis=0) if len(values) else values).astype(real, copy=False)
        for values in (position, velocity)
    )
    run = functools.partial(launch_kernel, "group_moments.cu", real=real)
    members = position, starts, counts, box_size
    run("sum_moments", len(counts), *members, len(counts), velocity, len(velocity) > 0, moments)
    table = cupy.full(2 * len(rows), -1, np.int64).view(np.uint64)
    cell_counts = cupy.zeros(len(counts), np.uint32)
    args = len(rows), groups, moments, cell_size, table, cell_counts
    run("count_cells", len(rows), *members, *args)
    bound_counts = cupy.zeros(len(counts), np.uint32)
    if len(velocity):
        binding = velocity, escape_factor, SOFTENING, bound_counts
        run("count_bound", len(rows), *members, len(rows), groups, moments, *binding)
    moments[:, :3] += position.take(starts, axis=0)
    moments[:, 9], moments[:, 10] = cell_counts, bound_counts if len(velocity) else counts
    return moments, rows[starts]
