"""Solve for a lens plane's potential on the sphere, with ducc0's spherical harmonic transforms.

Mass and potential lie on rings that are evenly spaced in colatitude. Only the rings near the
footprint are transformed. The shear needs no spin-2 transform: on a ring it follows from the
convergence, the deflection and the deflection's derivative along the ring.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import fft

from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.errors import InputError
from addgals_gpu.lensing.plane import BAND_LIMIT, MAX_DEFLECTION, compute_window
from addgals_gpu.lensing.ray_grid import cover_footprint
from addgals_gpu.sky.footprints import Footprint
from cpu_fallback.rays import STENCIL_RADIUS
from cpu_fallback.threads import get_thread_count, map_in_threads

_MIN_RING_COUNT = 32
_FILTER_RADIUS = 6  # rings over which the deconvolution spreads a mass; under `_MIN_RING_COUNT`
_BAND_COUNT = 4  # groups of rings that are synthesised in turn, to bound the temporary arrays
_MIN_BAND_RINGS = 512  # fewer would not amortise the set-up of the Legendre recurrence
_NODES_PER_TASK = 1 << 16
_FIELD_SIGNS = np.array([-1, -1, 1, 1, 1], np.float32)  # east and north reverse across a pole


@dataclass(frozen=True, eq=False)
class SpherePotential:
    """A `Potential` whose derivatives are tabulated on rings, from `first_ring` on."""

    values: Array
    first_ring: int
    spacing: float
    backend: Backend

    def sample(self, directions: Array) -> Array:
        """Return the derivatives at `directions`, as `Potential.sample` defines them."""
        kernels = self.backend.load_kernels("rays")
        directions = self.backend.xp.ascontiguousarray(directions, np.float64)
        return kernels.sample_rings(self.values, self.first_ring, self.spacing, directions)


class SphereGeometry:
    """Rings of nodes at most `spacing` radians apart, for the sources in `footprint`.

    Ring j lies at colatitude (j + 1/2) `spacing`, and its node i at right ascension i `spacing`.
    There are `ring_count` rings between the poles, each of 2 `ring_count` nodes. Rings -1 and
    `ring_count` continue the meridians past the poles.
    """

    def __init__(self, footprint: Footprint, spacing: float, backend: Backend) -> None:
        _import_transforms()
        self.footprint, self.backend = footprint, backend
        min_count = max(math.ceil(math.pi / spacing - 1e-6), _MIN_RING_COUNT)
        self.ring_count: int = fft.next_fast_len(min_count)
        self.spacing = math.pi / self.ring_count
        self.max_multipole = int(BAND_LIMIT / self.spacing)

    @cached_property
    def _colatitude_bounds(self) -> tuple[float, float]:
        centers, radius = cover_footprint(self.footprint)
        colatitudes = np.arccos(centers[:, 2])
        return colatitudes.min() - radius, colatitudes.max() + radius

    def find_rings(self, margin: float, padding: int) -> range:
        """Return the rings within `margin` radians of the footprint, and `padding` on each side."""
        north, south = self._colatitude_bounds
        first = max(math.floor((north - margin) / self.spacing), 0)
        stop = min(math.ceil((south + margin) / self.spacing), self.ring_count)
        return range(first - padding, stop + padding)

    @property
    def _potential_rings(self) -> range:
        # Rays start up to one deflection outside the footprint, and end up to another away.
        return self.find_rings(2 * MAX_DEFLECTION + STENCIL_RADIUS * self.spacing, STENCIL_RADIUS)

    def compute_solid_angles(self, rings: range) -> HostArray:
        """Return the integral over the sphere of the assignment window of a node of each ring."""
        offsets, weights = np.polynomial.legendre.leggauss(4)
        offsets, result = offsets / 2, np.zeros(len(rings))
        windows = (0.5 + offsets) ** 2 / 2, 0.75 - offsets**2, (0.5 - offsets) ** 2 / 2
        for shift, window in enumerate(windows, -1):
            cells = np.arange(rings.start, rings.stop)[:, None] + shift
            sines = np.sin((cells + 0.5 + offsets) * self.spacing)
            result += np.maximum(sines, 0) @ (window * weights / 2)
        return result * self.spacing**2

    def estimate_bytes(self) -> int:
        """Return the peak memory of `solve` on the host, with its result and without its input."""
        ring_count, order_count = len(self._potential_rings), self.max_multipole + 1
        band_rings = min(max(ring_count // _BAND_COUNT, _MIN_BAND_RINGS) + 2, ring_count)
        synthesis = 40 * ring_count * (self.ring_count + 4) + 24 * band_rings * order_count
        synthesis += 100 * get_thread_count() * self._task_ring_count * self.ring_count
        return 8 * order_count**2 + max(synthesis, 16 * self.ring_count * order_count)

    def solve(self, mass: HostArray, rings: range) -> SpherePotential:
        """Return the potential of `mass`: convergence times steradians, on the nodes of `rings`.

        The mass was assigned by triangular-shaped clouds in colatitude and right ascension.
        """
        if mass.shape != (shape := (len(rings), 2 * self.ring_count)):
            raise ValueError(f"mass must have the shape {shape}, not {mass.shape}")
        return self.solve_harmonics(self._analyse_mass(mass, rings))

    def _analyse_mass(self, mass: HostArray, rings: range) -> HostArray:
        """Return the harmonic coefficients of `mass`, deconvolved by its assignment window."""
        ring_count, order_count = self.ring_count, self.max_multipole + 1
        length = fft.next_fast_len(len(rings) + 2 * _FILTER_RADIUS, real=True)
        modes = np.zeros((length, order_count), np.complex64)
        orders = np.arange(order_count)
        deconvolution = _compute_deconvolution(orders / (2 * ring_count))

        def transform_rings(rows: slice) -> None:
            spectrum = fft.rfft(mass[rows].astype(np.float32, copy=False))
            modes[_FILTER_RADIUS:][rows] = spectrum[:, :order_count] * deconvolution

        self._map_rings(transform_rings, len(rings))
        options = {"axis": 0, "overwrite_x": True, "workers": get_thread_count()}
        spectrum = fft.dct(modes.view(np.float32), **options)
        spectrum *= _fit_deconvolution(np.arange(length) / (2 * length))[:, None]
        modes = fft.idct(spectrum, **options).view(np.complex64)
        first, stop = rings.start - _FILTER_RADIUS, rings.stop + _FILTER_RADIUS
        signs = (1 - 2 * (orders % 2)).astype(np.float32)
        for ring, mirror in self._list_mirror_rings(range(first, stop)):
            modes[mirror - first] += signs * modes[ring - first]
        inner = np.arange(max(first, 0), min(stop, ring_count))
        return _import_transforms().leg2alm(
            leg=modes[None, inner[0] - first : inner[-1] + 1 - first],
            theta=(inner + 0.5) * self.spacing,
            lmax=self.max_multipole,
            nthreads=get_thread_count(),
        )[0]

    def solve_harmonics(self, coefficients: HostArray) -> SpherePotential:
        """Return the potential of a convergence with these `coefficients`, which are overwritten.

        They are complex64 in healpy's order, up to `max_multipole`. `compute_window` filters them.
        """
        lmax, rings = self.max_multipole, self._potential_rings
        multipoles = np.arange(lmax + 1)
        window = (compute_window(multipoles * self.spacing) * (multipoles > 0)).astype(np.float32)
        inverse_laplacian = (-2 / np.maximum(multipoles * (multipoles + 1), 1)).astype(np.float32)
        potential, stop = np.empty_like(coefficients), 0
        for order in range(lmax + 1):
            start, stop = stop, stop + lmax + 1 - order
            coefficients[start:stop] *= window[order:]
            potential[start:stop] = coefficients[start:stop] * inverse_laplacian[order:]
        column_count = 2 * self.ring_count + 2 * STENCIL_RADIUS + 2
        values = np.empty((len(rings), column_count, 5), np.float32)
        # Rings that mirror each other in the equator share a recurrence, so they share a band.
        inner = np.arange(max(rings.start, 0), min(rings.stop, self.ring_count))
        pairs = np.minimum(inner, self.ring_count - 1 - inner)
        band_count = min(max(len(inner) // _MIN_BAND_RINGS, 1), _BAND_COUNT)
        bands = (pairs - pairs.min()) * band_count // (np.ptp(pairs) + 1)
        for band in range(band_count):
            self._synthesise_rings(coefficients, potential, inner[bands == band], values)
        columns = (np.arange(column_count) - STENCIL_RADIUS + self.ring_count) % (
            2 * self.ring_count
        )
        for ring, mirror in self._list_mirror_rings(rings):
            opposite = values[mirror - rings.start, STENCIL_RADIUS + columns]
            values[ring - rings.start] = _FIELD_SIGNS * opposite
        return SpherePotential(
            self.backend.asarray(values), rings.start, self.spacing, self.backend
        )

    def _synthesise_rings(
        self, convergence: HostArray, potential: HostArray, rings: HostArray, values: HostArray
    ) -> None:
        """Write the derivatives on `rings` to `values`, in the layout of `sample_rings`."""
        transforms, theta = _import_transforms(), (rings + 0.5) * self.spacing
        options = {"lmax": self.max_multipole, "theta": theta, "nthreads": get_thread_count()}
        (kappa,) = transforms.alm2leg(alm=convergence[None], **options)
        south, east = transforms.alm2leg(alm=potential[None], spin=1, mode="DERIV1", **options)
        orders, half = np.arange(self.max_multipole + 1), self.ring_count
        derivative = (1j * orders).astype(np.complex64)
        cosecants = (1 / np.sin(theta)).astype(np.float32)[:, None]
        cotangents = (1 / np.tan(theta)).astype(np.float32)[:, None]
        output_rows = rings - self._potential_rings.start

        def transform_rings(rows: slice) -> None:
            along, cotangent = derivative * cosecants[rows], cotangents[rows]
            modes = np.zeros((5, len(along), half + 1), np.complex64)
            fields = modes[..., : len(orders)]
            fields[0], fields[1], fields[2] = east[rows], -south[rows], kappa[rows]
            fields[3] = along * east[rows] + cotangent * south[rows] - kappa[rows]
            fields[4] = cotangent * east[rows] - along * south[rows]
            maps = fft.irfft(modes, norm="forward").transpose(1, 2, 0)
            for row, ring in zip(output_rows[rows], maps, strict=True):
                split = half + STENCIL_RADIUS
                for field in range(5):
                    values[row, :split, field] = ring[-split:, field]
                    values[row, split:, field] = ring[: split + 2, field]

        self._map_rings(transform_rings, len(rings))

    @property
    def _task_ring_count(self) -> int:
        return min(max(_NODES_PER_TASK // (2 * self.ring_count), 8), self.ring_count)

    def _map_rings(self, function: Callable[[slice], None], ring_count: int) -> None:
        """Call `function` in threads, on slices of `ring_count` rings that fit a core's cache."""
        step = self._task_ring_count
        slices = [slice(i, min(i + step, ring_count)) for i in range(0, ring_count, step)]
        list(map_in_threads(function, slices))

    def _list_mirror_rings(self, rings: range) -> list[tuple[int, int]]:
        """Return each of `rings` that lies past a pole, with the ring that it coincides with."""
        north = [(ring, -1 - ring) for ring in range(rings.start, 0)]
        south = range(self.ring_count, rings.stop)
        return north + [(ring, 2 * self.ring_count - 1 - ring) for ring in south]


def _compute_deconvolution(frequency: HostArray) -> HostArray:
    """Return the inverse window of triangular-shaped clouds, at `frequency` in cycles per node."""
    return (np.sinc(frequency) ** -3).astype(np.float32)


def _fit_deconvolution(frequency: HostArray) -> HostArray:
    """Return the filter of `_FILTER_RADIUS` nodes that best matches `_compute_deconvolution`."""
    angles = np.linspace(0, BAND_LIMIT, 100)
    exact, weights = _compute_deconvolution(angles / math.tau), compute_window(angles)
    fit = np.polynomial.Polynomial.fit(np.cos(angles), exact, _FILTER_RADIUS, w=weights)
    return fit(np.cos(math.tau * frequency)).astype(np.float32)


def _import_transforms() -> Any:
    try:
        from ducc0 import sht
    except ImportError as error:
        raise InputError(
            f"lensing on the sphere requires ducc0 ({error}); install the extra lensing: "
            "pip install 'addgals-gpu[lensing]'"
        ) from error
    return sht
