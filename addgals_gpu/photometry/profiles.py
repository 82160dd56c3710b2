"""The light in a fibre, and the noise area, of elliptical Sérsic profiles in Gaussian seeing.

A Sérsic profile is a mixture of concentric Gaussians. Each remains a Gaussian in the seeing, so
both quantities need no convolution.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.photometry.interpolation import GridInterpolator

SERSIC_RANGE = 0.5, 6.0

_SIGMA_PER_FWHM = 1 / math.sqrt(8 * math.log(2))
_LOG_INDICES = np.log(np.geomspace(*SERSIC_RANGE, 12))
_LOG_RATIOS = np.linspace(math.log(0.05), 0, 13)  # of the minor axis to the major axis
_LOG_SIZES = np.linspace(math.log(0.003), math.log(3000), 97)  # arcsec
_EXPONENTIAL_LOG_INDEX = 0.0
# The Gaussians' widths over the half-light radius, every second step of `_LOG_SIZES`. One of them
# is the whole profile of index 0.5.
_WIDTH_STRIDE = 2
_SIZE_STEP = _LOG_SIZES[1] - _LOG_SIZES[0]
_WIDTH_STEPS = _WIDTH_STRIDE * np.arange(-32, 18)
_WIDTHS = np.exp(_WIDTH_STEPS * _SIZE_STEP) / math.sqrt(2 * math.log(2))
_ANGLE_COUNT = 48


@functools.cache
def _fit_mixture(log_index: float) -> HostArray:
    """Return the flux fractions of the Gaussians of `_WIDTHS`, fitted to the curve of growth."""
    from scipy.optimize import nnls
    from scipy.special import gammainc, gammaincinv

    index, radii = math.exp(log_index), np.geomspace(1e-3, 1e3, 200)
    enclosed = gammainc(2 * index, gammaincinv(2 * index, 0.5) * radii ** (1 / index))
    basis = -np.expm1(-0.5 * (radii[:, None] / _WIDTHS) ** 2)
    return nnls(basis / enclosed[:, None], np.ones(len(radii)), maxiter=10_000)[0]


def _compute_variances(widths: HostArray, seeing: float) -> tuple[HostArray, HostArray]:
    """Return the variances along the major and minor axes, by axis ratio and by `widths`."""
    psf_variance = (seeing * _SIGMA_PER_FWHM) ** 2
    ratios = np.exp(_LOG_RATIOS).reshape(-1, *[1] * widths.ndim)
    return widths[None] ** 2 + psf_variance, (ratios * widths) ** 2 + psf_variance


@functools.lru_cache(64)
def _tabulate_fibre_offsets(seeing: float, diameter: float) -> HostArray:
    """Return the fibre magnitude minus the total one, by index, axis ratio and size."""
    steps = np.arange(len(_LOG_SIZES))[:, None] + _WIDTH_STEPS - _WIDTH_STEPS[0]
    widths = np.exp(_LOG_SIZES[0] + np.arange(steps.max() + 1) * _SIZE_STEP) * _WIDTHS[0]
    major, minor = _compute_variances(widths, seeing)
    # In whitened polar coordinates the radial integral is analytic. The angles crowd towards the
    # minor axis, where the integrand of a thin Gaussian has a narrow peak.
    nodes = (np.arange(_ANGLE_COUNT) + 0.5) / _ANGLE_COUNT
    sines = np.sin(nodes**2 * math.pi / 2) ** 2
    variances = major[..., None] * sines + minor[..., None] * (1 - sines)
    fractions = -np.expm1(-(diameter**2) / 8 / variances) @ (nodes / nodes.sum())
    mixtures = np.array(list(map(_fit_mixture, _LOG_INDICES)))
    return -2.5 * np.log10(np.einsum("ng,qsg->nqs", mixtures, fractions[:, steps]))


def _compute_areas(log_index: float, sizes: HostArray, seeing: float) -> HostArray:
    """Return the noise area, 1 / integral of I², over a point source's, by axis ratio and size."""
    is_used = (mixture := _fit_mixture(log_index)) > 0
    pair_widths = np.hypot(_WIDTHS[is_used, None], _WIDTHS[is_used]) / math.sqrt(2)
    first, second = np.triu_indices(len(pair_widths))
    weights = mixture[is_used][first] * mixture[is_used][second] * (1 + (first != second))
    major, minor = _compute_variances(sizes[:, None] * pair_widths[first, second], seeing)
    overlaps = np.einsum("qsp,p->qs", 1 / np.sqrt(major * minor), weights)
    return 1 / (overlaps * (seeing * _SIGMA_PER_FWHM) ** 2)


def compute_disc_area(size: float, seeing: float) -> float:
    """Return the noise area of a round exponential disc, over that of a point source.

    The half-light radius `size` and the FWHM `seeing` are in arcsec.
    """
    return float(_compute_areas(_EXPONENTIAL_LOG_INDEX, np.array([size]), seeing)[-1, 0])


@functools.cache
def _tabulate_log_areas() -> HostArray:
    """Return ln(noise area) in a seeing of 1 arcsec, by index, axis ratio and size."""
    return np.log([_compute_areas(value, np.exp(_LOG_SIZES), 1.0) for value in _LOG_INDICES])


class ProfileCalculator:
    """Computes fibre offsets in each of `fibre_seeings`, and noise areas in `noise_seeings`.

    The seeings are FWHMs, and `fibre_diameter` is in arcsec too.
    """

    def __init__(
        self,
        fibre_seeings: Sequence[float],
        noise_seeings: Sequence[float],
        fibre_diameter: float,
        backend: Backend,
    ) -> None:
        from scipy.interpolate import make_interp_spline

        self._xp, self._fibre_count = backend.xp, len(fibre_seeings)
        tables = [_tabulate_fibre_offsets(seeing, fibre_diameter) for seeing in fibre_seeings]
        if noise_seeings:
            spline = make_interp_spline(_LOG_SIZES, _tabulate_log_areas(), k=1, axis=2)
            tables += [spline(_LOG_SIZES - math.log(s)).clip(min=0) for s in noise_seeings]
        axes = _LOG_INDICES, _LOG_RATIOS, _LOG_SIZES
        self._interpolator = GridInterpolator(axes, np.array(tables), backend)

    def compute_factors(self, size: Array, axis_ratio: Array, index: Array) -> tuple[Array, Array]:
        """Return the fibre offsets in mag, and the noise areas over a point source's.

        Each has the shape (seeings, rows). The arguments are float32, and `size` is the half-light
        semi-major axis in arcsec.
        """
        xp = self._xp
        log_size = xp.log(xp.maximum(size, np.float32(1e-30)))
        values = self._interpolator.interpolate_values(xp.log(index), xp.log(axis_ratio), log_size)
        return values[: self._fibre_count], xp.exp(values[self._fibre_count :])
