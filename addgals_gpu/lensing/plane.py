"""A lens plane: what a geometry's solver gives to the ray tracer.

A plane's convergence κ is that for a source at infinity in flat space: 4πG/c² (1 + z) / χ times the
mass per steradian, minus its mean. Its potential ψ solves ∇²ψ = 2κ on the unit sphere.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from addgals_gpu.backend import Array, get_array_module
from addgals_gpu.cosmology import CRITICAL_DENSITY
from addgals_gpu.sky.distances import SPEED_OF_LIGHT

CONVERGENCE_PER_MASS = 1.5 * (100 / SPEED_OF_LIGHT) ** 2 / CRITICAL_DENSITY
"""4πG/c², in (Mpc/h) / (Msun/h)."""

MAX_DEFLECTION = math.radians(0.25)
"""The angle between a source and its image for which rays and planes have a margin, in radians."""

BAND_LIMIT = 2.7
"""The product of multipole and node spacing above which `compute_window` is under 3e-4."""

_WINDOW_SCALE = 1.9


class Potential(Protocol):
    """The lensing potential ψ of one plane."""

    def sample(self, directions: Array) -> Array:
        """Return the derivatives of ψ at the float64 unit vectors `directions`, of shape (n, 3).

        The result is float32 with shape (n, 5), on the same backend. On the axes x = east and
        y = north, its columns are ψ_x, ψ_y, (ψ_xx + ψ_yy) / 2, (ψ_xx - ψ_yy) / 2 and ψ_xy. At a
        pole, east is (0, 1, 0). Values outside the solved region are arbitrary but finite.
        Several threads may call this method concurrently.
        """


@dataclass(frozen=True)
class Plane:
    """A thin lens at `distance`, which is the nearest one to sources from `near` to `far`.

    Distances are comoving Mpc/h, and `distance` may be 0. `mean_convergence` is the mean that was
    subtracted from κ, so that their ratio is the density contrast.
    """

    distance: float
    near: float
    far: float
    mean_convergence: float
    potential: Potential


def compute_window(frequency: Array) -> Array:
    """Return the low-pass filter of all planes at `frequency`: multipole times node spacing.

    It passes 99% of the power up to a frequency of 0.78. A sharp cut would ring around halos; with
    this filter, the shear of a point mass is within 5% from 9 nodes away, and within 1% from 12.
    """
    xp = get_array_module(frequency)
    return xp.exp(-(xp.minimum((frequency / _WINDOW_SCALE) ** 2, 4) ** 3))
