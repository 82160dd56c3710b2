"""The distance to the k-th nearest point: the launcher of ``neighbors.cu``."""

from collections.abc import Callable

import numpy as np

from gpukernels.launch import DeviceArray, import_cupy, launch_kernel
from gpukernels.tree import HilbertCurve, allocate_coordinates, build_boxes

__all__ = ["Tree", "allocate_coordinates"]

_QUERIES_PER_LAUNCH = 1 << 24  # a fraction of a second, between progress reports


class Tree:
    """The mirror of `cpu_fallback.neighbors.Tree`, bit for bit."""

    def __init__(self, points: DeviceArray, period: float) -> None:
        self._points, self._curve = points, HilbertCurve(points)
        self._order, self._keys = self._curve.sort(points)
        boxes, levels = build_boxes(points)
        self._tree = points, points.shape[1], boxes, levels, len(levels) - 1, period

    def _sort_queries(self, queries: DeviceArray | int) -> tuple[DeviceArray, ...]:
        """Return the sorted `queries`, their original indices, and their positions on the curve."""
        cupy = import_cupy()
        if not isinstance(queries, int):
            order, keys = self._curve.sort(queries)
            return queries, order, cupy.searchsorted(self._keys, keys)
        curve_indices = cupy.flatnonzero(self._order < queries)
        if queries == len(self._order):
            return self._points, self._order, curve_indices
        rows = cupy.ascontiguousarray(self._points[:, curve_indices])
        return rows, self._order[curve_indices], curve_indices

    def find_kth_distances(
        self, rank: int, queries: DeviceArray | int, advance: Callable[[int], None]
    ) -> DeviceArray:
        """Mirror `cpu_fallback.neighbors.Tree.find_kth_distances`."""
        cupy, (rows, order, curve_indices) = import_cupy(), self._sort_queries(queries)
        count, distances = len(order), cupy.empty(len(order), np.float32)
        for first in range(0, count, _QUERIES_PER_LAUNCH):
            size = min(_QUERIES_PER_LAUNCH, count - first)
            args = *self._tree, rank, rows, count, curve_indices, first, order, distances
            launch_kernel("neighbors.cu", "solve_queries", size, *args, real=rows.dtype)
            cupy.cuda.get_current_stream().synchronize()
            advance(size)
        return distances
