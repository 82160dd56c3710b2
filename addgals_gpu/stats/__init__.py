"""Clustering and abundance statistics."""

from addgals_gpu.stats.abundance import (
    Split,
    central_magnitude,
    conditional_luminosity_function,
    density_distribution,
    luminosity_function,
    mass_function,
    occupation,
    radial_profile,
    satellite_fraction,
)
from addgals_gpu.stats.angular import (
    AngularCorrelation,
    ShearCorrelation,
    TangentialShear,
    angular_correlation,
    shear_correlation,
    tangential_shear,
)
from addgals_gpu.stats.correlation import (
    Correlation,
    bias,
    correlation_function,
    projected_correlation,
    two_point,
)
from addgals_gpu.stats.fourier import Bispectrum, PowerSpectrum, bispectrum, power_spectrum
from addgals_gpu.stats.jackknife import Estimate
from addgals_gpu.stats.pairs import pair_counts
from addgals_gpu.stats.redshift_space import redshift_space
from addgals_gpu.stats.samples import hosts_of, in_redshift_space, select

__all__ = [
    "AngularCorrelation",
    "Bispectrum",
    "Correlation",
    "Estimate",
    "PowerSpectrum",
    "ShearCorrelation",
    "Split",
    "TangentialShear",
    "angular_correlation",
    "bias",
    "bispectrum",
    "central_magnitude",
    "conditional_luminosity_function",
    "correlation_function",
    "density_distribution",
    "hosts_of",
    "in_redshift_space",
    "luminosity_function",
    "mass_function",
    "occupation",
    "pair_counts",
    "power_spectrum",
    "projected_correlation",
    "radial_profile",
    "redshift_space",
    "satellite_fraction",
    "select",
    "shear_correlation",
    "tangential_shear",
    "two_point",
]
