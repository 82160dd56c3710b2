"""Predict w(θ), γ_t and ξ± of a mock, by Limber's approximation on a flat sky."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import j0, j1, jv

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.lensing.alignments import compute_alignment_factor
from addgals_gpu.lensing.plane import CONVERGENCE_PER_MASS, compute_window
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.stats.halofit import WAVENUMBERS, compute_nonlinear_power
from addgals_gpu.stats.linear_theory import ZERO_MODE_RADIUS

_SHELL_COUNT = 200
_MULTIPOLES = np.geomspace(1e-3, 1e7, 2000)
# Multipoles times an angle. The taper ends the oscillating integrals, and smooths by under 1%.
_PHASES = np.concatenate([np.geomspace(1e-4, 5, 300, endpoint=False), np.arange(5, 300, 0.1)])
_TAPER = np.exp(-((_PHASES / 150) ** 4))
_BESSEL_INTEGRALS = {  # of t J_n(t), from 0 to x
    0: lambda x: x * j1(x),
    2: lambda x: 2 - 2 * j0(x) - x * j1(x),
    4: lambda x: 4 + (x - 8 / x) * j1(x) - 8 * jv(2, x),
}


class Tracer(NamedTuple):
    """A projected field: the density contrast, weighted by `kernel` per Mpc/h of each shell."""

    kernel: HostArray
    is_shear: bool


def _average_in_annuli(spectrum: HostArray, order: int, edges: HostArray) -> HostArray:
    """Return the means of the Hankel transform of `spectrum` between `edges`, in radians."""
    multipoles = _PHASES / edges[:-1, None]
    integrate_bessel = _BESSEL_INTEGRALS[order]
    kernel = integrate_bessel(multipoles * edges[1:, None]) - integrate_bessel(_PHASES)
    integrand = np.interp(multipoles, _MULTIPOLES, spectrum) * kernel * _TAPER
    return np.trapezoid(integrand, np.log(_PHASES)) / (math.pi * np.diff(edges**2))


class LimberTheory:
    """The correlations of galaxies and shears up to `max_redshift`, for Halofit's spectrum.

    Each of `simulations`, nearest first, has a ``max_distance``, a ``particle_mass`` and a
    ``box_size``, which may be None. Modes longer than the box are removed, and the particles' shot
    noise is added to shears. A `resolution` in arcmin applies the lens planes' filter to shears.
    """

    def __init__(
        self,
        cosmology: Cosmology,
        max_redshift: float,
        simulations: Sequence[Mapping[str, Any]] = (),
        resolution: float = 0.0,
    ) -> None:
        self._cosmology, self._table = cosmology, get_distance_table(cosmology)
        self._width = float(self._table.compute_distance(max_redshift)) / _SHELL_COUNT
        self._distance = (np.arange(_SHELL_COUNT) + 0.5) * self._width
        self._redshift = self._table.compute_redshift(self._distance)
        self._radius = self._table.compute_transverse_distance(self._distance)
        self._window = compute_window(_MULTIPOLES * math.radians(resolution / 60))
        wavenumbers = _MULTIPOLES / self._radius[:, None]
        log_power = np.log(compute_nonlinear_power(cosmology, self._redshift))
        rows = zip(np.log(wavenumbers), log_power, strict=True)
        self._power = np.exp([np.interp(x, np.log(WAVENUMBERS), y) for x, y in rows])
        self._noise = np.zeros(_SHELL_COUNT)
        near = 0.0
        for simulation in simulations:
            shells = (self._distance >= near) & (self._distance < simulation["max_distance"])
            self._noise[shells] = simulation["particle_mass"] / cosmology.mean_density
            if box_size := simulation["box_size"]:
                self._power[shells] *= wavenumbers[shells] * box_size > ZERO_MODE_RADIUS
            near = simulation["max_distance"]

    def create_density_tracer(self, redshift: HostArray) -> Tracer:
        """Return the number density contrast of unbiased galaxies at `redshift`."""
        shells = (self._table.compute_distance(redshift) / self._width).astype(np.intp)
        counts = np.bincount(shells.clip(max=_SHELL_COUNT - 1), minlength=_SHELL_COUNT)
        return Tracer(counts / (len(shells) * self._width), is_shear=False)

    def create_shear_tracer(self, redshift: HostArray, alignment_amplitude: float = 0.0) -> Tracer:
        """Return the shear of sources at `redshift`, including their intrinsic alignments."""
        density, cosmology = self.create_density_tracer(redshift).kernel, self._cosmology
        separation = np.maximum(self._distance - self._distance[:, None], 0)
        ratios = self._table.compute_transverse_distance(separation) / self._radius
        kernel = (ratios @ density) * self._width * self._radius * (1 + self._redshift)
        kernel *= CONVERGENCE_PER_MASS * cosmology.mean_density
        kernel += density * compute_alignment_factor(self._distance, cosmology, alignment_amplitude)
        return Tracer(kernel, is_shear=True)

    def _compute_spectrum(self, first: Tracer, second: Tracer) -> HostArray:
        """Return the angular cross-spectrum at `_MULTIPOLES`."""
        weights = first.kernel * second.kernel * self._width / self._radius**2
        shear_count = first.is_shear + second.is_shear
        # A galaxy lies on a particle, which lenses like any other; no two galaxies share one.
        noise = weights @ self._noise if shear_count else 0.0
        return (weights @ self._power + noise) * self._window**shear_count

    def compute_correlation(
        self, first: Tracer, second: Tracer, edges: HostArray, order: int
    ) -> HostArray:
        """Return the means between `edges`, in degrees, for the Bessel function of `order`.

        That is 0 for w(θ) and ξ₊, 2 for γ_t, and 4 for ξ₋.
        """
        return _average_in_annuli(self._compute_spectrum(first, second), order, np.radians(edges))

    def compute_integral_constraint(self, tracer: Tracer, area: float) -> float:
        """Return the mean of w(θ) over a disc of `area` square degrees, which estimators lose."""
        phases = _MULTIPOLES * math.radians(math.sqrt(area / math.pi))
        integrand = self._compute_spectrum(tracer, tracer) * (2 * j1(phases) / phases) ** 2
        return float(np.trapezoid(integrand * _MULTIPOLES, _MULTIPOLES)) / (2 * math.pi)
