"""Deposit matter on the equiangular rings of a sphere, as triangular-shaped clouds.

With N rings, row j lies at the colatitude (j - 1/2) π / N, so the first and last of the N + 2 rows
are beyond the poles. Column i lies at the right ascension i π / N.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpu_fallback import simd
from cpu_fallback.prefetch import prefetch_line
from cpu_fallback.simd import inlined, kernel
from cpu_fallback.threads import get_thread_count, map_in_threads

Array = NDArray[Any]

_MIN_POINTS_PER_THREAD = 20_000
_PREFETCH_DISTANCE = 16  # points


@kernel
def _compute_coordinates(position: Array, ring_count: int, coordinates: Array) -> None:
    scale = ring_count / math.pi
    for point in range(len(position)):
        x, y = np.float64(position[point, 0]), np.float64(position[point, 1])
        colatitude = math.atan2(math.sqrt(x * x + y * y), np.float64(position[point, 2]))
        coordinates[point, 0] = min(colatitude * scale, ring_count - 1e-6)
        coordinates[point, 1] = math.atan2(y, x) * scale + (2 * ring_count - 0.5)


@inlined
def _compute_window(coordinate: float) -> tuple[int, tuple[float, float, float]]:
    """Return the first of three nodes for the positive `coordinate`, and their weights."""
    first = int(coordinate)
    t, u = coordinate - first, first + 1 - coordinate
    return first, (0.5 * u * u, 0.5 + t * u, 0.5 * t * t)


@kernel
def _deposit_rows(
    coordinates: Array, weights: Array, scale: float, sums: Array, start: int, stop: int
) -> None:
    nodes, column_count = simd.get_pointer(sums), sums.shape[1]
    for point in range(len(coordinates)):
        ahead = min(point + _PREFETCH_DISTANCE, len(coordinates) - 1)
        if start - 2 <= coordinates[ahead, 0] < stop:
            column = int(coordinates[ahead, 1])
            column -= column_count * (column >= column_count)
            for a in range(3):
                node = 2 * ((int(coordinates[ahead, 0]) + a) * column_count + column)
                prefetch_line(simd.offset_pointer(nodes, node))
                prefetch_line(simd.offset_pointer(nodes, node + 5))
        if not start - 2 <= coordinates[point, 0] < stop:
            continue
        row, along_rows = _compute_window(coordinates[point, 0])
        first_column, along_columns = _compute_window(coordinates[point, 1])
        lower, upper = weights[point, 0] * scale, weights[point, 1] * scale
        for a in range(3):
            for b in range(3 if start <= row + a < stop else 0):
                column = first_column + b
                column -= column_count * (column >= column_count)
                node = 2 * ((row + a) * column_count + column)
                fraction = along_rows[a] * along_columns[b]
                nodes[node] += int(lower * fraction + 0.5)
                nodes[node + 1] += int(upper * fraction + 0.5)


def deposit_points(position: Array, weights: Array, scale: float, sums: Array) -> None:
    """Add `scale` times both columns of the float32 `weights` to `sums`, rounded to integers.

    `position` is float32 with shape (n, 3), and `sums` is int64 with shape (N + 2, 2 N, 2), where N
    is at least 2. Each thread owns a range of rows.
    """
    coordinates, ring_count = np.empty((len(position), 2)), len(sums) - 2
    part_count = min(get_thread_count(), len(position) // _MIN_POINTS_PER_THREAD + 1)
    points = np.linspace(0, len(position), part_count + 1).astype(int)

    def convert_part(index: int) -> None:
        part = slice(points[index], points[index + 1])
        _compute_coordinates(position[part], ring_count, coordinates[part])

    list(map_in_threads(convert_part, range(part_count)))
    sample = np.sort(coordinates[:: len(position) // 1000 + 1, 0]).astype(int)
    rows = [0, *sample[np.arange(1, part_count) * len(sample) // part_count].tolist(), len(sums)]

    def deposit_part(index: int) -> None:
        _deposit_rows(coordinates, weights, scale, sums, rows[index], rows[index + 1])

    list(map_in_threads(deposit_part, range(part_count)))
