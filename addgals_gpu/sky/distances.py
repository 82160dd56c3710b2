"""Convert between comoving distance and redshift, using tables of astropy's H(z)."""

import functools
import math
from typing import Any

import numpy as np

from addgals_gpu.arrays import get_value_range
from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError

SPEED_OF_LIGHT = 299_792.458
"""In km/s."""

MAX_REDSHIFT = 100.0

_HUBBLE_DISTANCE = SPEED_OF_LIGHT / 100
_TABLE_SIZE = 1 << 15


def _interpolate_table(table: HostArray, fraction: HostArray) -> HostArray:
    """Interpolate an evenly spaced `table` at a `fraction` of its length, without a search."""
    index = fraction * _TABLE_SIZE
    node = np.minimum(index.astype(np.intp), _TABLE_SIZE - 1)
    lower = table[node]
    return lower + (index - node) * (table[node + 1] - lower)


class DistanceTable:
    """Distances in comoving Mpc/h, up to a redshift of 100. Methods take scalars or arrays.

    The tables store distance / ln(1 + z), which preserves the precision of small distances.
    """

    def __init__(self, cosmology: Cosmology) -> None:
        self._curvature = cosmology.Ok0
        self._max_log = math.log1p(MAX_REDSHIFT)
        logs = np.linspace(0, self._max_log, 2 * _TABLE_SIZE + 1)
        slope = SPEED_OF_LIGHT * np.exp(logs) / cosmology.hubble_rate(np.expm1(logs))
        simpson = (slope[:-1:2] + 4 * slope[1::2] + slope[2::2]) * logs[1] / 3
        distance, logs = np.append(0, np.cumsum(simpson)), logs[::2]
        self.max_distance = float(distance[-1])
        self._by_log = np.append(_HUBBLE_DISTANCE, distance[1:] / logs[1:])
        even_distances = np.linspace(0, self.max_distance, _TABLE_SIZE + 1)
        self._by_distance = np.interp(even_distances, distance, self._by_log)

    def compute_distance(self, redshift: Any) -> Any:
        """Return the line-of-sight distance to `redshift`."""
        logs = np.log1p(_validate_range(redshift, MAX_REDSHIFT, "a redshift"))
        return logs * _interpolate_table(self._by_log, logs / self._max_log)

    def compute_redshift(self, distance: Any) -> Any:
        """Return the cosmological redshift at `distance`."""
        distance = _validate_range(distance, self.max_distance * (1 + 1e-12), "a distance in Mpc/h")
        return np.expm1(
            distance / _interpolate_table(self._by_distance, distance / self.max_distance)
        )

    def compute_transverse_distance(self, distance: Any) -> Any:
        """Return the comoving length of one radian at the line-of-sight `distance`."""
        if abs(self._curvature) <= 1e-12:
            return distance
        radius = _HUBBLE_DISTANCE / math.sqrt(abs(self._curvature))
        return radius * (np.sinh if self._curvature > 0 else np.sin)(distance / radius)

    def compute_distance_modulus(self, redshift: Any) -> Any:
        """Return m - (M - 5 log h) at `redshift`, without a k-correction. It is -inf at z = 0."""
        transverse = self.compute_transverse_distance(self.compute_distance(redshift))
        with np.errstate(divide="ignore"):
            return 25 + 5 * np.log10(np.abs(transverse) * (1 + np.asarray(redshift, np.float64)))


def _validate_range(values: Any, maximum: float, name: str) -> HostArray:
    array = np.asarray(values, np.float64)
    for value in get_value_range(array):
        if not 0 <= value <= maximum:
            raise InputError(f"{name} must lie between 0 and {maximum:.5g}, not at {value:.5g}")
    return array


@functools.lru_cache(maxsize=8)
def get_distance_table(cosmology: Cosmology) -> DistanceTable:
    """Return the cached distance table of `cosmology`."""
    return DistanceTable(cosmology)
