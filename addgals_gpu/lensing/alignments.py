"""Intrinsic alignments in the non-linear alignment (NLA) model, with pyccl's normalisation."""

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import CRITICAL_DENSITY, Cosmology
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.growth import compute_growth

MAX_INTRINSIC_SHEAR = 0.5
"""The cap on the modulus. The model is linear in the density, which has no upper bound."""

_NORMALISATION = 5e-14 * CRITICAL_DENSITY  # C1 ρ_crit


def compute_alignment_factor(
    distances: HostArray, cosmology: Cosmology, amplitude: float
) -> HostArray:
    """Return -`amplitude` C1 ρ_crit Ωm / D(z) at `distances`."""
    growth = compute_growth(cosmology, get_distance_table(cosmology).compute_redshift(distances))
    return -amplitude * _NORMALISATION * cosmology.total_matter / growth


def compute_intrinsic_shear(
    tidal_shear: HostArray, distances: HostArray, cosmology: Cosmology, amplitude: float
) -> HostArray:
    """Return `compute_alignment_factor` times `tidal_shear`, which has the shape (2, n).

    `tidal_shear` is the shear of a convergence equal to the own shell's density contrast.
    A positive `amplitude` points the major axes at overdensities, against the lensing shear.
    """
    shear = compute_alignment_factor(distances, cosmology, amplitude) * tidal_shear
    return shear / np.maximum(np.hypot(*shear) / MAX_INTRINSIC_SHEAR, 1)
