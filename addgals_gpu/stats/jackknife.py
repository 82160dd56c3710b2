"""Jackknife regions, and estimates with jackknife errors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from addgals_gpu.arrays import validate_integer
from addgals_gpu.backend import Array, HostArray, get_array_module
from addgals_gpu.errors import InputError

_MAX_REGION_COUNT = 4096


@dataclass(frozen=True, eq=False)
class Estimate:
    """A measurement. Row 0 of `stack` is its value, and each further row leaves one region out."""

    stack: HostArray

    @property
    def value(self) -> HostArray:
        """The value from all the data. NaN marks a bin in which it is undefined."""
        return self.stack[0]

    def _compute_deviations(self) -> HostArray:
        samples = self.stack[1:]
        if len(samples) == 0:
            raise InputError("errors need jackknife regions: pass, for example, jackknife=64")
        return (samples - samples.mean(axis=0)) * np.sqrt(1 - 1 / len(samples))

    @property
    def error(self) -> HostArray:
        """The jackknife standard deviation, in the shape of the value."""
        return np.sqrt((self._compute_deviations() ** 2).sum(axis=0))

    @property
    def covariance(self) -> HostArray:
        """The jackknife covariance between the elements of the flattened value."""
        deviations = self._compute_deviations().reshape(len(self.stack) - 1, -1)
        return deviations.T @ deviations


def validate_region_count(jackknife: int) -> int:
    """Return the number of regions, which is 1 if `jackknife` is 0 and requests no errors."""
    if validate_integer(jackknife, "jackknife", 0, _MAX_REGION_COUNT) == 1:
        raise InputError("a jackknife needs at least 2 regions, or 0 for no errors")
    return max(jackknife, 1)


def build_jackknife_stack(region_sums: HostArray) -> HostArray:
    """Return the total of `region_sums`, followed by the total without each region."""
    total = region_sums.sum(axis=0, keepdims=True)
    return total if len(region_sums) == 1 else np.concatenate([total, total - region_sums])


def divide_or_nan(numerator: HostArray, denominator: HostArray | float) -> HostArray:
    """Return the quotient, which is NaN where `denominator` is zero."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def compute_volume_fractions(region_count: int) -> HostArray:
    """Return the fraction of a box that each row of a jackknife stack covers."""
    return build_jackknife_stack(np.full(region_count, 1 / region_count))


def assign_box_regions(position: Array, box_size: float, region_count: int) -> Array:
    """Return the region of each point, in the grid of equal cuboids that are closest to cubes."""
    xp, regions, remaining = get_array_module(position), 0, region_count
    for axis in range(3):
        divisors = [n for n in range(1, remaining + 1) if remaining % n == 0]
        cell_count = next(n for n in divisors if n ** (3 - axis) >= remaining)
        cells = (position[:, axis] * (cell_count / box_size)).astype(np.int64)
        regions = regions * cell_count + xp.minimum(cells, cell_count - 1)
        remaining //= cell_count
    return regions


def fit_survey_regions(
    randoms: HostArray, region_count: int, *, angular: bool
) -> Callable[[HostArray], HostArray]:
    """Return a function that assigns positions to regions with equal numbers of `randoms`.

    With `angular`, the regions are patches of the sky of an observer at the origin.
    """
    # A k-d tree as a binary heap. A node with one region passes all its points to the left.
    depth = (region_count - 1).bit_length()
    axes, thresholds = np.zeros(1 << depth, np.intp), np.full(1 << depth, np.inf)
    leaf_regions = np.zeros(2 << depth, np.int64)

    def convert_points(position: HostArray) -> HostArray:
        if not angular:
            return position
        return position / np.linalg.norm(position, axis=1, keepdims=True).clip(1e-30)

    def split_node(node: int, coordinates: HostArray, regions: range) -> None:
        if coordinates.size == 0:
            raise InputError(
                f"there are too few distinct randoms for {region_count} jackknife regions"
            )
        if len(regions) == 1:
            leaf_regions[node << depth + 1 - node.bit_length()] = regions.start
            return
        half = len(regions) // 2
        axes[node] = np.ptp(coordinates, axis=1).argmax()
        thresholds[node] = threshold = np.quantile(coordinates[axes[node]], half / len(regions))
        is_lower = coordinates[axes[node]] < threshold
        split_node(2 * node, coordinates.compress(is_lower, axis=1), regions[:half])
        split_node(2 * node + 1, coordinates.compress(~is_lower, axis=1), regions[half:])

    def assign_regions(position: HostArray) -> HostArray:
        values, offsets = convert_points(position).ravel(), 3 * np.arange(len(position))
        nodes = np.ones(len(position), np.intp)
        for _ in range(depth):
            nodes = 2 * nodes + (values[offsets + axes[nodes]] >= thresholds[nodes])
        return leaf_regions[nodes]

    split_node(1, np.ascontiguousarray(convert_points(randoms).T), range(region_count))
    return assign_regions
