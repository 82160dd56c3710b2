"""The force on a periodic mesh, in little more memory than the mesh. Lengths are in cells."""

import math

import numpy as np
from scipy import fft

from addgals_gpu.backend import HostArray
from addgals_gpu.stats.fourier import compute_mode_numbers
from cpu_fallback.gravity import move_particles
from cpu_fallback.painting import paint_mesh
from cpu_fallback.threads import map_in_threads

_CELLS_PER_SLAB = 1 << 18


def compute_wavenumbers(size: int) -> list[HostArray]:
    """Return the wavenumbers along each axis of a real transform of `size`³, per cell."""
    return [(2 * math.pi / size * n).astype(np.float32) for n in compute_mode_numbers(size)]


def compute_reciprocal(values: HostArray) -> HostArray:
    """Return 1 / `values`, and zero where they are zero."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def _solve_poisson(mesh: HostArray, factor: float) -> None:
    """Multiply the modes of `mesh` by `factor` / k² in place, by slabs that fit in the cache."""
    size = len(mesh)
    x, y, z = (k**2 / np.float32(factor) for k in compute_wavenumbers(size))
    # A plane's transform has one column more than fits in the plane.
    modes, last = mesh.view(np.complex64), np.empty((size, size, 1), np.complex64)

    def transform_planes(planes: slice) -> None:
        modes[planes], last[planes] = np.split(fft.rfft2(mesh[planes]), [size // 2], axis=2)

    def filter_columns(rows: slice) -> None:
        for array, z_squared in (modes, z[:-1]), (last, z[-1:]):
            spectrum = fft.fft(array[:, rows].copy(), axis=0, overwrite_x=True)
            spectrum *= compute_reciprocal(x + y[rows] + z_squared)
            array[:, rows] = fft.ifft(spectrum, axis=0, overwrite_x=True)

    def invert_planes(planes: slice) -> None:
        mesh[planes] = fft.irfft2(np.concatenate([modes[planes], last[planes]], axis=2))

    step = max(_CELLS_PER_SLAB // size**2, 1)
    for function in transform_planes, filter_columns, invert_planes:
        list(map_in_threads(function, [slice(i, i + step) for i in range(0, size, step)]))


def kick_and_drift(
    position: HostArray, momentum: HostArray, size: int, kick: float, drift: float
) -> None:
    """Advance by one step in place, under the force whose divergence is minus the overdensity.

    `position` and `momentum` are float32 (n, 3). The cloud-in-cell mesh has `size`³ cells.
    """
    mesh = paint_mesh(position, None, size, size, 2, 0.0)
    _solve_poisson(mesh, size**3 / len(position))
    move_particles(mesh, position, momentum, kick, drift)
