"""Sum the weights and shears of pairs on the sky: the launcher of ``sky_pairs.cu``."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukernels.launch import WARP, DeviceArray, import_cupy, launch_kernel
from gpukernels.tree import build_boxes

_LEAVES_PER_LAUNCH = 1 << 16
_TERM_COUNT = 4


def sum_pairs(
    first: Any,
    second: Any,
    edges: Any,
    shear_count: int,
    region_count: int,
    advance: Callable[[float], None],
) -> DeviceArray:
    """Mirror `cpu_fallback.sky_pairs.sum_pairs`, up to the rounding of the sums."""
    cupy, queries, points = import_cupy(), second or first, first
    if shear_count != 1 and len(points.sizes) > len(queries.sizes):
        queries, points = points, queries  # the denser set has the tighter boxes, and more warps
    args: list[Any] = []
    for leaves in queries, points:
        args += leaves.coordinates, leaves.weights, leaves.coordinates.shape[1], leaves.regions
    boxes, levels = build_boxes(points.coordinates)
    result = cupy.zeros((region_count, len(edges) - 1, _TERM_COUNT), np.float64)
    args += boxes, levels, len(levels) - 1, second is None, shear_count
    args += cupy.asarray(edges), len(edges) - 1, result
    leaf_count = len(queries.sizes)
    for start in range(0, leaf_count, _LEAVES_PER_LAUNCH):
        stop = min(start + _LEAVES_PER_LAUNCH, leaf_count)
        launch_kernel("sky_pairs.cu", "sum_pairs", (stop - start) * WARP, *args, start, stop)
        cupy.cuda.get_current_stream().synchronize()
        advance((stop - start) / leaf_count)
    return result
