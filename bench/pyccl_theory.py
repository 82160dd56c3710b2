"""pyccl's angular correlations, for a simulation's box, particles and lens planes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.lensing.plane import compute_window

_MULTIPOLES = np.geomspace(0.5, 1e5, 500)
_SAMPLES_PER_BIN = 12


class PycclTheory:
    """Halofit with σ8 = 0.82. The arguments are as for `LimberTheory`, with one `simulation`."""

    def __init__(
        self, cosmology: Cosmology, simulation: Mapping[str, Any], resolution: float
    ) -> None:
        import pyccl

        h, baryons = cosmology.h, cosmology.Ob0 or 0.164 * cosmology.Om0
        self._ccl, self._spacing = pyccl, math.radians(resolution / 60)
        self.cosmology = pyccl.Cosmology(
            Omega_c=cosmology.Om0 - baryons, Omega_b=baryons, Omega_k=cosmology.Ok0, h=h,
            w0=cosmology.w0, wa=cosmology.wa, sigma8=0.82, n_s=0.96, Neff=0, Omega_g=0,
            transfer_function="eisenstein_hu",
        )  # fmt: skip
        scales, k = np.linspace(0.2, 1, 33), np.geomspace(1e-5, 3e4, 3000)  # h/Mpc
        power = self.cosmology.nonlin_matter_power(h * k, scales)
        if box_size := simulation["box_size"]:  # the sphere with the volume of the mode k = 0
            power *= 4 / 3 * math.pi * k**3 > (2 * math.pi / box_size) ** 3
        self._spectra = [
            pyccl.Pk2D(a_arr=scales, lk_arr=np.log(h * k), pk_arr=power + noise, is_logp=False)
            for noise in (0, simulation["particle_mass"] / cosmology.mean_density / h**3)
        ]

    @staticmethod
    def _tabulate_redshifts(redshift: HostArray) -> tuple[HostArray, HostArray]:
        counts, edges = np.histogram(redshift, 300, (0, 1.02 * np.max(redshift)))
        return (edges[1:] + edges[:-1]) / 2, counts.astype(float)

    def create_density(self, redshift: HostArray) -> Any:
        """Return the tracer of unbiased objects at `redshift`."""
        z, _ = dndz = self._tabulate_redshifts(redshift)
        return self._ccl.NumberCountsTracer(
            self.cosmology, dndz=dndz, bias=(z, np.ones_like(z)), has_rsd=False
        )

    def create_shear(self, redshift: HostArray, alignment_amplitude: float = 0.0) -> Any:
        """Return the tracer of the shear of sources at `redshift`."""
        z, _ = dndz = self._tabulate_redshifts(redshift)
        ia_bias = (z, np.full_like(z, alignment_amplitude)) if alignment_amplitude else None
        return self._ccl.WeakLensingTracer(self.cosmology, dndz=dndz, ia_bias=ia_bias)

    def correlate(self, first: Any, second: Any, edges: HostArray, kind: str) -> HostArray:
        """Return the means between `edges`, in degrees, of ``NN``, ``NG``, ``GG+`` or ``GG-``."""
        shear_count = kind.count("G")
        spectrum = self.cosmology.angular_cl(
            first, second, _MULTIPOLES, p_of_k_a=self._spectra[shear_count > 0],
            limber_integration_method="spline",
        )  # fmt: skip
        spectrum *= compute_window(_MULTIPOLES * self._spacing) ** shear_count
        steps = (np.arange(_SAMPLES_PER_BIN) + 0.5) / _SAMPLES_PER_BIN
        theta = np.sqrt(edges[:-1, None] ** 2 + np.diff(edges**2)[:, None] * steps)
        values = self.cosmology.correlation(
            ell=_MULTIPOLES, C_ell=spectrum, theta=theta.ravel(), type=kind
        )
        return np.mean(values.reshape(theta.shape), axis=1)
