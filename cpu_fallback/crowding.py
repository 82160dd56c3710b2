"""Compute six weighted counts of each halo's neighbours, from the 27 cells around it.

Let d be the distance, x its ratio to the sum of the two radii, f the neighbour's fraction of the
two masses and K(u) = max(1 - u², 0). A neighbour within the search radius R adds

    0, 1    (4 f (1 - f))⁴ K(x / 0.3) K(d / R), and with 0.5    close, and of similar mass
    2       max(2 f - 1, 0) K(x / 0.5) K(d / R)                 close, and more massive
    3, 4    f K(2 d / R) and f K(d / R)                         the environment
    5       4 f (1 - f) K(x / 0.4) K(d / R), if it is heavier   the main part of a split halo

Of two equal masses, that with the larger first coordinate counts as heavier.
Terms are rounded down to multiples of 1 / `SUM_SCALE`, so the sums do not depend on their order.
These definitions are part of the file format of a halo correction.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpu_fallback.simd import inlined, kernel
from cpu_fallback.threads import map_in_threads, split_range

Array = NDArray[Any]

SUM_COUNT, SUM_SCALE = 6, 2**16


class CellGrid(NamedTuple):
    """Halos sorted into a periodic grid of `plane_count` square planes of cells at least R wide."""

    halos: Any  # float32 (n, 5): x, y, z, mass and radius
    cell: Any  # int64: the cell index of each halo
    starts: Any  # int64: the first halo of each cell, then the halo count
    plane_count: int
    cells_per_axis: int
    period: float
    search_radius: float


@inlined
def _square_gap(a: float, b: float, period: float) -> float:
    gap = abs(np.float64(a) - np.float64(b))
    return min(gap, period - gap) ** 2


@inlined
def _add_terms(
    sums: Array, halos: Array, halo: int, neighbor: int, squared: float, near: float
) -> None:
    fraction = np.float64(halos[neighbor, 3]) / (np.float64(halos[halo, 3]) + halos[neighbor, 3])
    x = squared / (np.float64(halos[halo, 4]) + halos[neighbor, 4]) ** 2
    taper = (1 - near) * SUM_SCALE
    if x < 0.25:
        balance = 4 * fraction * (1 - fraction)
        similarity = (balance**2) ** 2
        sums[halo, 0] += int(similarity * max(1 - x / 0.09, 0) * taper)
        sums[halo, 1] += int(similarity * (1 - 4 * x) * taper)
        sums[halo, 2] += int(max(2 * fraction - 1, 0) * (1 - 4 * x) * taper)
        if (halos[neighbor, 3], halos[neighbor, 0]) > (halos[halo, 3], halos[halo, 0]):
            sums[halo, 5] += int(balance * max(1 - x / 0.16, 0) * taper)
    sums[halo, 3] += int(fraction * max(1 - 4 * near, 0) * SUM_SCALE)
    sums[halo, 4] += int(fraction * taper)


@kernel
def _accumulate_sums(grid: CellGrid, start: int, stop: int, sums: Array) -> None:
    halos, cell, starts, plane_count, size, period, radius = grid
    for halo in range(start, stop):
        i, j, k = cell[halo] // (size * size), cell[halo] // size % size, cell[halo] % size
        for di in range(-1, min(plane_count, 3) - 1):
            for dj in range(-1, min(size, 3) - 1):
                column = ((i + di) % plane_count * size + (j + dj) % size) * size
                # The three cells of a column are contiguous, unless they wrap around.
                is_contiguous = 0 < k < size - 1
                for dk in range(1 if is_contiguous else min(size, 3)):
                    low = column + (k - 1 if is_contiguous else (k + dk - 1) % size)
                    for neighbor in range(starts[low], starts[low + (3 if is_contiguous else 1)]):
                        squared = _square_gap(halos[halo, 0], halos[neighbor, 0], period)
                        squared += _square_gap(halos[halo, 1], halos[neighbor, 1], period)
                        squared += _square_gap(halos[halo, 2], halos[neighbor, 2], period)
                        if squared < radius * radius and neighbor != halo:
                            _add_terms(
                                sums, halos, halo, neighbor, squared, squared / (radius * radius)
                            )


def compute_neighbor_sums(grid: CellGrid) -> Array:
    """Return the sums of the halos in `grid` as int64 (n, `SUM_COUNT`), times `SUM_SCALE`."""
    sums = np.zeros((len(grid.halos), SUM_COUNT), np.int64)
    chunks = split_range(len(sums), min_size=1 << 12, max_size=1 << 18)
    list(map_in_threads(lambda rows: _accumulate_sums(grid, rows.start, rows.stop, sums), chunks))
    return sums
