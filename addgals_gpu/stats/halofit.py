"""The non-linear matter power spectrum: Halofit, with the fit of Takahashi et al. (2012).

The linear spectrum and its assumed sigma_8 are those of `stats.linear_theory`.
"""

import math

import numpy as np
from numpy.polynomial.polynomial import polyval

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.halos.masses import use_colossus_cosmology
from addgals_gpu.sky.growth import compute_growth

WAVENUMBERS = np.geomspace(1e-5, 1e5, 800)
"""In h/Mpc."""

_RADII = np.geomspace(1e-4, 30, 200)  # Mpc/h, of Gaussian filters


def _find_nonlinear_scales(variance: HostArray, growth: HostArray) -> list[HostArray]:
    """Return the radius at which σ = 1, and the spectral index and curvature there.

    `variance` is the linear Δ² at z = 0. Each result has the shape of `growth`.
    """
    squares = np.outer(_RADII, WAVENUMBERS) ** 2
    filters = np.exp(-squares) * math.log(WAVENUMBERS[1] / WAVENUMBERS[0])
    total, first, second = ((filters * squares**order) @ variance for order in range(3))
    slope = 2 * first / total
    tables = np.log(_RADII), slope - 3, slope**2 + 4 * (first - second) / total
    log_radius, *others = (np.interp(2 * np.log(growth), -np.log(total), t) for t in tables)
    return [np.exp(log_radius), *others]


def compute_nonlinear_power(cosmology: Cosmology, redshift: HostArray) -> HostArray:
    """Return P in (Mpc/h)³, with a row for each `redshift` and a column for each wavenumber."""
    with use_colossus_cosmology(cosmology) as colossus:
        mode_density = WAVENUMBERS**3 / (2 * math.pi**2)
        variance = colossus.matterPowerSpectrum(WAVENUMBERS) * mode_density
        matter, dark_energy = colossus.Om(redshift)[:, None], colossus.Ode(redshift)[:, None]
        w_term = dark_energy * (1 + np.reshape(colossus.wz(redshift), (-1, 1)))
    growth = compute_growth(cosmology, redshift)[:, None]
    radius, index, curvature = _find_nonlinear_scales(variance, growth)
    # The symbols are those of the paper's appendix.
    log_a = polyval(index, [1.5222, 2.8553, 2.3706, 0.9903, 0.2250]) - 0.6038 * curvature
    log_b = polyval(index, [-0.5642, 0.5864, 0.5716]) - 1.5474 * curvature
    a, b = 10 ** (log_a + 0.1749 * w_term), 10 ** (log_b + 0.2279 * w_term)
    c = 10 ** (polyval(index, [0.3698, 2.0404, 0.8161]) + 0.5869 * curvature)
    alpha = np.abs(polyval(index, [6.0835, 1.3373, -0.1959]) - 5.5274 * curvature)
    beta = polyval(index, [2.0379, -0.7354, 0.3157, 1.2490, 0.3980]) - 0.1682 * curvature
    gamma, nu = 0.1971 - 0.0843 * index + 0.8460 * curvature, 10 ** (5.2105 + 3.6902 * index)
    # Smith et al. (2003) interpolate between the exponents of flat and of open models.
    flatness = dark_energy / np.where(np.abs(1 - matter) > 1e-6, 1 - matter, np.inf)
    f1, f2, f3 = (
        flatness * matter**flat_exponent + (1 - flatness) * matter**open_exponent
        for flat_exponent, open_exponent in (
            (-0.0307, -0.0732),
            (-0.0585, -0.1423),
            (0.0743, 0.0725),
        )
    )
    y, linear = WAVENUMBERS * radius, variance * growth**2
    two_halo = linear * (1 + linear) ** beta / (1 + alpha * linear) * np.exp(-y / 4 - y**2 / 8)
    one_halo = a * y ** (3 * f1) / (1 + b * y**f2 + (c * f3 * y) ** (3 - gamma)) / (1 + nu / y**2)
    return (two_halo + one_halo) / mode_density
