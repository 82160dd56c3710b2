"""Gravity that resolves halos: a mesh for long distances, and a tree below four of its cells."""

import math

import numpy as np
from scipy import special

from addgals_gpu.backend import Array, Backend
from addgals_gpu.demo.gravity import compute_wavenumbers
from addgals_gpu.stats.fourier import use_fft_threads

CUTOFF = 4.0
"""The range of the tree's force, in cells."""

OPENING = 2.0
"""The maximum squared ratio of a node's diagonal to its distance, for it to act as one mass."""


class TreeMeshGravity:
    """The force on a periodic mesh of `size`³ cells, with a Plummer `softening` in cells."""

    def __init__(self, size: int, softening: float, backend: Backend) -> None:
        self._size, self._softening, self.backend = size, softening, backend
        xp, axes = backend.xp, compute_wavenumbers(size)
        # The transform of the cloud that the tree subtracts, over k², for each squared mode number.
        k = 2 * math.pi / size * np.sqrt(np.arange(1, 3 * size**2 // 4 + 1))
        cloud = 105 * special.spherical_jn(3, CUTOFF * k) / (CUTOFF * k) ** 3
        x, y, z = (
            backend.asarray(np.rint(a * (size / 2 / math.pi)).astype("i4") ** 2) for a in axes
        )
        self._filter = backend.asarray(np.append(0, cloud / k**2).astype("f4")).take(x + y + z)
        # Undo the two cloud-in-cell windows, and to first order the error of the finite difference.
        for axis in axes:
            self._filter /= backend.asarray(np.sinc(axis / np.float32(2 * math.pi)) ** 4)
        x, y, z = (backend.asarray(axis**2) for axis in axes)
        self._filter *= 1 + (x * x + y * y + z * z) / xp.maximum(6 * (x + y + z), 1e-20)

    def kick_and_drift(self, position: Array, momentum: Array, kick: float, drift: float) -> None:
        """Like `gravity.kick_and_drift`, for arrays of the backend."""
        size, backend = self._size, self.backend
        kernels, mass = backend.load_kernels("gravity"), size**3 / len(position)
        force = kernels.sum_short_range(position, size, CUTOFF, self._softening, OPENING)
        force *= float(kick * mass / (4 * math.pi))
        momentum += force
        with use_fft_threads():
            paint_mesh = backend.load_kernels("painting").paint_mesh
            modes = backend.fft.rfftn(paint_mesh(position, None, size, size, 2, 0.0))
            modes *= self._filter
            potential = backend.xp.ascontiguousarray(backend.fft.irfftn(modes))
        kernels.move_particles(potential, position, momentum, kick * mass, drift)
