"""The matter's correlation function and the sample variance of counts, in linear theory.

No snapshot records sigma_8 or the spectral index, so those of `use_colossus_cosmology` are assumed.
"""

import functools
import math

import numpy as np
from scipy.special import j1, spherical_jn

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.halos.masses import use_colossus_cosmology
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.growth import compute_growth

_WAVENUMBERS = np.geomspace(1e-4, 10, 2000)  # h/Mpc
_SHELL_COUNT, _MESH_SIZE = 16, 16  # in distance, and per axis of a repeated box
_MIN_REPEAT_COUNT, _POSITION_DECIMALS = 5, 2

# The radius of a sphere with the volume of the cell k = 0, in units of 1 / box size. A periodic
# box has no power inside it.
ZERO_MODE_RADIUS = 2 * math.pi * (3 / (4 * math.pi)) ** (1 / 3)


class LinearTheory:
    """The linear power spectrum of Eisenstein & Hu (1998) in `cosmology`, and its integrals."""

    def __init__(self, cosmology: Cosmology) -> None:
        self._cosmology, self._distances = cosmology, get_distance_table(cosmology)
        with use_colossus_cosmology(cosmology) as colossus:
            self.sigma8 = float(colossus.sigma8)
            self._power = colossus.matterPowerSpectrum(_WAVENUMBERS)
        # The variance in each step of ln k, at z = 0.
        self._variances = self._power * _WAVENUMBERS**3 / (2 * math.pi**2)
        self._variances *= math.log(_WAVENUMBERS[1] / _WAVENUMBERS[0])

    def compute_growth(self, redshift: HostArray | float) -> HostArray:
        """Return the growth factor at `redshift`, which is 1 at z = 0."""
        return compute_growth(self._cosmology, redshift)

    def compute_correlation(
        self, bounds: tuple[float, float], redshift: float, box_size: float
    ) -> tuple[float, float]:
        """Return the mean of ξ within the `bounds` in r, and its Gaussian sample variance.

        Both are for a periodic box of `box_size`, which lacks the longer modes.
        """
        k = _WAVENUMBERS
        inner, outer = (3 * r**2 * spherical_jn(1, k * r) / k for r in bounds)
        window = (outer - inner) / (bounds[1] ** 3 - bounds[0] ** 3)
        window *= (k * box_size > ZERO_MODE_RADIUS) * self.compute_growth(redshift) ** 2
        variance = 2 / box_size**3 * self._variances @ (self._power * window**2)
        return float(self._variances @ window), float(variance)

    def compute_count_variance(
        self,
        redshift: HostArray,
        direction: HostArray,
        weights: HostArray,
        area: float,
        box_size: float | None,
    ) -> float:
        """Return the sample variance of a sum of `weights` over galaxies in `area` square degrees.

        `redshift` and the unit vectors `direction` are those of the galaxies. Their clustering is
        that of the matter at z = 0, which approximates a sample limited in flux at any redshift.
        `box_size` is the period of a lightcone whose structures repeat.
        """
        distance = self._distances.compute_distance(redshift)
        bounds = distance.min(), distance.max() + 1
        sums, edges = np.histogram(distance, _SHELL_COUNT, bounds, weights=weights)
        # Limber's approximation, for a disc with the same area.
        radii = (edges[1:] + edges[:-1]) / 2 * math.radians(math.sqrt(area / math.pi))
        x = np.outer(radii, _WAVENUMBERS)
        shells = (2 * j1(x) / x) ** 2 @ (math.pi * self._variances / _WAVENUMBERS)
        variance = float(sums**2 @ shells / (edges[1] - edges[0]))
        if box_size is None:
            return variance
        # The selection, folded into one box. Shuffling the directions erases the structures in it.
        position = np.random.default_rng(0).permutation(direction) * distance[:, None] % box_size
        mesh = np.histogramdd(position, _MESH_SIZE, [(0, box_size)] * 3, weights=weights)[0]
        window = np.abs(np.fft.fftn(mesh)) ** 2 - weights @ weights
        axis = (2 * math.pi * np.fft.fftfreq(_MESH_SIZE, box_size / _MESH_SIZE)) ** 2
        k = np.sqrt(axis[:, None, None] + axis[:, None] + axis)
        power = np.interp(k, _WAVENUMBERS, self._power, left=0)
        return max(variance, float((power * window).sum()) / box_size**3)


@functools.lru_cache(maxsize=2)
def get_linear_theory(cosmology: Cosmology) -> LinearTheory:
    """Return the cached linear theory of `cosmology`."""
    return LinearTheory(cosmology)


def find_box_period(position: HostArray, velocity: HostArray) -> float | None:
    """Return the size of the box whose copies fill a lightcone, or None if no object repeats.

    The copies of a particle or halo have equal velocities, and lie whole boxes apart.
    """
    order = np.argsort(velocity[:, 0])
    position, velocity = position[order], velocity[order]
    is_copy = (velocity[1:] == velocity[:-1]).all(axis=1) & velocity[1:].any(axis=1)
    offsets = np.abs(np.diff(position, axis=0)[is_copy]).astype(np.float64)
    values, counts = np.unique(offsets.round(_POSITION_DECIMALS), return_counts=True)
    if not len(periods := values[(counts >= _MIN_REPEAT_COUNT) & (values > 1)]):
        return None
    multiples = offsets / periods[0]
    is_periodic = (np.abs(multiples - multiples.round()) < 0.05).all(axis=1).mean() > 0.5
    return float(periods[0]) if is_periodic else None
