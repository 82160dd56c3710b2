"""The geometry of small fields: the potential of matter on nested grids, by zero-padded FFTs.

The stereographic projection is conformal, so ∇²ψ = 2κ on the sphere is the same equation on the
plane for the same masses, where a mass is the integral of κ over a solid angle. Its solution for
isolated matter is the sum of mass ln(distance) / π. The sphere's solution differs from that by
one term in the total mass, which the kernel `sample_potential` adds. No angle need be small.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy.fft
import scipy.special

from addgals_gpu.backend import Array, Backend, HostArray, get_array_backend
from addgals_gpu.lensing.field_grid import FieldGrid
from addgals_gpu.lensing.plane import MAX_DEFLECTION, compute_window
from addgals_gpu.lensing.ray_grid import cover_footprint
from addgals_gpu.sky.footprints import Footprint

_CORRECTION_RADIUS = 32  # nodes, beyond which the Green's function is the logarithm
_WINDOW_ORDER = 3 + 6  # of the assignment and the spline together
_BYTES_PER_NODE = 100  # the masses, the transforms, the Green's function and two potentials
_PLAN_CACHE_SIZE = 64  # a level uses at least 3 cuFFT plans, and CuPy retains 16 by default
_MIN_CHUNK_LINES = 16  # rows or columns of one FFT call


@cache
def _compute_green_correction() -> HostArray:
    """Return level 0's Green's function minus ln(max(r, 1)), at offsets from 0 to the radius.

    That function deconvolves the assignment and the spline, and applies `compute_window`. Its
    difference from the potential of a Gaussian is compact, and so has no periodic images.
    """
    variance, axis = 4.0, 2 * math.pi * np.fft.fftfreq(256)
    window, squared = np.sinc(axis / (2 * math.pi)) ** _WINDOW_ORDER, axis[:, None] ** 2 + axis**2
    filters = compute_window(np.sqrt(squared)) / np.outer(window, window)
    filters -= np.exp(-variance * squared / 2)
    filters[0, 0], squared[0, 0] = (variance + _WINDOW_ORDER / 12) / 2, 1  # their ratio's limit
    difference = np.fft.ifft2(-2 * math.pi * filters / squared).real
    offsets = np.arange(_CORRECTION_RADIUS + 1)
    gaussian = scipy.special.exp1((offsets[:, None] ** 2 + offsets**2) / (2 * variance)) / 2
    gaussian[0, 0] = (math.log(2 * variance) - np.euler_gamma) / 2
    return difference[: len(offsets), : len(offsets)] + gaussian


@dataclass(frozen=True)
class FieldPotential:
    """The `Potential` of one plane. Its arrays are on one backend."""

    coefficients: Array  # of a quintic B-spline on the nodes of level 0
    total_mass: Array
    axes: Array
    spacing: float

    def sample(self, directions: Array) -> Array:
        """Return the derivatives of the potential at `directions`, as `Potential` defines them."""
        backend = get_array_backend(self.coefficients)
        directions = backend.xp.ascontiguousarray(directions, np.float64)
        return backend.load_kernels("field").sample_potential(
            self.coefficients, self.total_mass, self.axes, self.spacing, directions
        )


class FieldSolver:
    """Solves for the potentials of any number of planes on one `grid`."""

    def __init__(self, grid: FieldGrid, backend: Backend) -> None:
        self.grid, self.backend = grid, backend
        self._green_spectra: dict[int, Array] = {}

    def estimate_bytes(self) -> int:
        """Return the peak memory of `solve`, on the backend."""
        return _BYTES_PER_NODE * self.grid.node_count

    def solve(self, masses: Array) -> FieldPotential:
        """Return the potential of `masses`: the integral of κ over the window of each node."""
        backend, xp = self.backend, self.backend.xp
        masses = xp.ascontiguousarray(backend.asarray(masses), np.float64)
        # Most planes have no matter on the outer levels.
        outer_start = self.grid.starts[1] - 1
        outer_nodes = outer_start + xp.flatnonzero(masses[outer_start:])
        level_count = bisect.bisect(
            self.grid.starts, int(outer_nodes[-1]) if len(outer_nodes) else 0
        )
        levels, coefficients = self.grid.split_levels(masses), None
        for level in reversed(range(level_count)):
            coarse, coefficients = coefficients, self._convolve_level(levels[level], level)
            if coarse is not None:
                backend.load_kernels("field").add_coarse_level(coarse, coefficients)
        axes = backend.asarray(self.grid.axes)
        return FieldPotential(coefficients, masses.sum(keepdims=True), axes, self.grid.spacing)

    def _convolve_level(self, masses: Array, level: int) -> Array:
        """Return the spline coefficients of the potential of the `masses` of one `level`."""
        xp, fft = self.backend.xp, self.backend.fft
        # The Green's function is equal at the offsets n - 1 and 1 - n, so they may coincide.
        height, width = (2 * scipy.fft.next_fast_len(n - 1, real=True) for n in masses.shape)
        if level not in self._green_spectra:
            if xp is not np:
                fft.config.get_plan_cache().set_size(_PLAN_CACHE_SIZE)
            self._green_spectra[level] = self._transform_green(height, width, level)
        green, (row_count, column_count) = self._green_spectra[level], masses.shape
        spectrum = xp.empty((row_count, green.shape[1]), np.complex128)
        coefficients = xp.empty(masses.shape, np.float64)

        # The rows of padding are neither stored nor transformed.
        def transform_rows(rows: slice) -> None:
            spectrum[rows] = fft.rfft(masses[rows], width)

        def convolve_columns(columns: slice) -> None:
            modes = fft.fft(spectrum[:, columns], height, 0)
            modes *= green[:, columns]
            spectrum[:, columns] = fft.ifft(modes, height, 0)[:row_count]

        def invert_rows(rows: slice) -> None:
            coefficients[rows] = fft.irfft(spectrum[rows], width)[:, :column_count]

        self._map_lines(transform_rows, row_count, width)
        self._map_lines(convolve_columns, green.shape[1], height)
        self._map_lines(invert_rows, row_count, width)
        return coefficients

    def _map_lines(self, function: Callable[[slice], None], line_count: int, length: int) -> None:
        """Call `function` on chunks of `line_count` rows or columns of `length` elements."""
        chunk_size = max(self.backend.chunk_size // length, _MIN_CHUNK_LINES)
        self.backend.map_chunks(function, line_count, chunk_size=chunk_size, parallel=True)

    def _transform_green(self, height: int, width: int, level: int) -> Array:
        """Return the real spectrum of the Green's function of `level`, on a periodic grid."""
        xp, convert, fft = self.backend.xp, self.backend.asarray, self.backend.fft
        x, y = np.arange(height // 2 + 1), np.arange(width // 2 + 1)
        green = xp.log(xp.maximum(convert(x[:, None] ** 2.0) + convert(y**2.0), 1)) / 2
        if level == 0:  # other levels' matter is too far from the rays for its window to matter
            correction = _compute_green_correction()[: len(x), : len(y)]
            green[: len(correction), : correction.shape[1]] += convert(correction)
        # The function is real and even, so its transforms equal their inverses.
        green = fft.irfft(green, width, 1, "forward")[:, : len(y)] / math.pi
        return fft.irfft(green, height, 0, "forward")


class FieldGeometry(FieldSolver):
    """The solver for the sources in `footprint`, with nodes at most `spacing` radians apart.

    Construction allocates no grid. It raises `InputError` if no hemisphere contains the footprint.
    """

    def __init__(self, footprint: Footprint, spacing: float, backend: Backend) -> None:
        directions, radius = cover_footprint(footprint)
        super().__init__(FieldGrid.enclose(directions, radius + MAX_DEFLECTION, spacing), backend)
