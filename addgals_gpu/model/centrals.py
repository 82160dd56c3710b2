"""Central galaxies: their magnitudes (Wechsler et al., §3.1), and their expected counts."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from addgals_gpu.backend import Array, HostArray
from addgals_gpu.model.luminosity import BRIGHTEST_MAGNITUDE

R_DELTA_EDGES = np.append(0, np.geomspace(0.02, 20, 600))
"""The bin edges of R_delta in Mpc/h. Each bin is 1.2% wide."""

_LOG_MASSES = np.linspace(9, 17, 1601)
_MAG_STEP = 0.02


class CentralFit(NamedTuple):
    """The parameters of eq. 1 at one redshift."""

    redshift: float
    magnitude: float
    mass: float
    a: float
    b: float
    k: float

    def compute_raw_magnitude(self, log_mass: Array, xp: Any = np) -> Array:
        """Evaluate eq. 1 as printed at `log_mass`, with the array module `xp`."""
        log_ratio = log_mass - xp.log10(self.mass)
        bend = xp.logaddexp(0, self.b * self.k * math.log(10) * log_ratio) / math.log(10)
        return self.magnitude - 2.5 * (self.a * log_ratio - bend / self.k)

    def compute_mean_magnitude(self, log_mass: HostArray) -> HostArray:
        """Evaluate eq. 1 at ascending `log_mass`, held constant where it would turn fainter."""
        return np.minimum.accumulate(self.compute_raw_magnitude(log_mass))


@dataclass(frozen=True)
class CentralRelation:
    """A Gaussian in magnitude about a mean that depends on halo mass and redshift (eqs. 1-2)."""

    fits: tuple[CentralFit, ...]  # in order of redshift
    scatters: tuple[float, ...]  # in magnitudes, for each fit

    def get_scatter(self, redshift: float) -> float:
        """Return the standard deviation at `redshift`, in magnitudes."""
        return float(np.interp(redshift, [fit.redshift for fit in self.fits], self.scatters))

    def compute_mean_magnitude(self, halo_mass: HostArray, redshift: float) -> HostArray:
        """Return the mean magnitude at `halo_mass` (Msun/h), constant beyond the fitted redshifts.

        The curves are interpolated in `redshift`, because their parameters are nearly degenerate.
        """
        index = np.interp(redshift, [fit.redshift for fit in self.fits], range(len(self.fits)))
        before, after = (
            self.fits[i].compute_mean_magnitude(_LOG_MASSES)
            for i in (math.floor(index), math.ceil(index))
        )
        curve = before + (after - before) * (index % 1)
        return np.interp(np.log10(halo_mass, dtype=np.float64), _LOG_MASSES, curve)


class NonCentralCounts(NamedTuple):
    """The expected galaxy counts by magnitude and key, after subtracting the centrals."""

    counts: HostArray
    excess: float  # centrals in excess of the luminosity function at their magnitude
    displaced: float  # the same in the most overfull range of R_delta, at each magnitude


def create_magnitude_edges(limit: float) -> HostArray:
    """Return the edges of narrow magnitude bins that end at `limit`."""
    bin_count = math.ceil((limit - BRIGHTEST_MAGNITUDE) / _MAG_STEP)
    return limit - _MAG_STEP * np.arange(bin_count, -1, -1)


def compute_central_counts(
    mean: HostArray,
    scatter: float,
    r_delta: HostArray,
    mag_edges: HostArray,
    weights: HostArray | None = None,
) -> HostArray:
    """Return expected counts (magnitude, R_delta) of Gaussian centrals about their `mean`."""
    bins = np.searchsorted(R_DELTA_EDGES[1:-1], r_delta, "right")
    levels = np.round(mean / (_MAG_STEP / 2)) * (_MAG_STEP / 2)
    order = np.argsort(levels)
    distinct, starts = np.unique(levels[order], return_index=True)
    table = np.zeros((len(R_DELTA_EDGES) - 1, len(mag_edges) - 1))
    for level, members in zip(distinct, np.split(order, starts[1:]), strict=False):
        counts = np.bincount(bins[members], None if weights is None else weights[members])
        used = np.flatnonzero(counts)
        table[used] += counts[used, None] * np.diff(ndtr((mag_edges - level) / max(scatter, 1e-9)))
    return table.T


def _cancel_negative_counts(counts: HostArray) -> HostArray:
    """Cancel each negative entry against its neighbours along the last axis, retaining the sum."""
    from scipy.optimize import isotonic_regression  # slow to import

    cumulative = np.cumsum(counts, axis=-1)
    monotonic = np.apply_along_axis(lambda row: isotonic_regression(row).x, -1, cumulative)
    monotonic = np.clip(monotonic, 0, np.maximum(cumulative[..., -1:], 0))
    monotonic[..., -1] = np.maximum(cumulative[..., -1], 0)
    return np.diff(monotonic, axis=-1, prepend=0)


def subtract_centrals(galaxy_counts: HostArray, central_counts: HostArray) -> NonCentralCounts:
    """Subtract `central_counts` by magnitude and R_delta, preserving the luminosity function.

    A box has few centrals, so the difference in a cell is often negative. Clipping it would leave
    most centrals unsubtracted. They are subtracted from the nearest positive cells instead.
    """
    difference = galaxy_counts - central_counts
    totals = difference.sum(axis=1)
    by_density = _cancel_negative_counts(difference)
    sums = by_density.sum(axis=1)
    fractions = by_density / np.where(sums > 0, sums, 1)[:, None]
    cumulative = np.cumsum(difference, axis=1)
    moved = (np.maximum.accumulate(cumulative.clip(0), axis=1) - cumulative).max(axis=1)
    return NonCentralCounts(
        counts=fractions * _cancel_negative_counts(totals)[:, None],
        excess=float(np.maximum(-totals, 0).sum()),
        displaced=float(moved[totals > 0].sum()),
    )
