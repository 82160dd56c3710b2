"""Classify particles by distance to a resolved host, by R_delta and by large-scale density.

Every step is exact or a single rounded operation, so that both backends give the same classes.
The classes are part of the model file's format.
"""

import math
from typing import NamedTuple

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray, to_host
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.density.cell_counts import Mesh, read_cell_counts
from addgals_gpu.halos.membership import SphereIndex
from addgals_gpu.simulation import Halos, Particles
from addgals_gpu.tiling.partition import PositionFilter, TiledParticles

MAX_HOST_DISTANCE = 4.0
"""The distance, in its own radii, up to which a resolved host affects the class."""

_SMOOTHING_LENGTH = 5.0  # Mpc/h; the sigma of the large-scale density, truncated at 3 sigma
_CELL_SIZE = 2.5  # Mpc/h, approximately; of the grid on which that density is measured
_CLASSIFY_CHUNK_SIZE = 1 << 17

DENSITY_MARGIN = 3 * _SMOOTHING_LENGTH + 1.5 * _CELL_SIZE
"""The distance in Mpc/h up to which particles affect the large-scale density."""


class _OctaveBins(NamedTuple):
    """Nearly logarithmic bins, read from the leading bits of a float32. The outer ones are open."""

    first_exponent: int  # the power of two at which the first bin starts
    size: int
    bits: int  # of the mantissa: an octave has 2**bits bins

    def find_bins(self, values: Array, backend: Backend) -> Array:
        index = (values.view(np.int32) >> 23 - self.bits) - (127 + self.first_exponent << self.bits)
        return backend.xp.minimum(backend.xp.maximum(index, 0), self.size - 1)

    def compute_log_centres(self) -> HostArray:
        index = np.arange(self.size + 1, dtype=np.int32) + (127 + self.first_exponent << self.bits)
        log_edges = np.log((index << 23 - self.bits).view(np.float32).astype(np.float64))
        return (log_edges[1:] + log_edges[:-1]) / 2


_DISTANCE_BINS = _OctaveBins(-11, 12, 0)  # of (distance / its maximum)²; the last is beyond that
_VOLUME_BINS = _OctaveBins(-15, 40, 1)  # of (R_delta / its value at the mean density)³
_LOG_DENSITY_EDGES = np.linspace(-1.5, 2.0, 11)
_CLASS_SHAPE = _DISTANCE_BINS.size, _VOLUME_BINS.size, len(_LOG_DENSITY_EDGES) - 1

CLASS_COUNT = math.prod(_CLASS_SHAPE)


def compute_class_centres() -> tuple[HostArray, ...]:
    """Return each class's logarithms of d / R_halo, of R_delta over its mean, and of 1 + δ."""
    axes = (
        _DISTANCE_BINS.compute_log_centres() / 2 + math.log(MAX_HOST_DISTANCE),
        _VOLUME_BINS.compute_log_centres() / 3,
        (_LOG_DENSITY_EDGES[1:] + _LOG_DENSITY_EDGES[:-1]) / 2,
    )
    return tuple(grid.ravel() for grid in np.meshgrid(*axes, indexing="ij"))


def compute_mean_r_delta(delta_mass: float, cosmology: Cosmology) -> float:
    """Return the radius in Mpc/h that encloses `delta_mass` (Msun/h) at the mean density."""
    return math.cbrt(delta_mass / (4 / 3 * math.pi * cosmology.mean_density))


def create_density_mesh(box_size: float | None) -> Mesh:
    """Return the mesh of the large-scale density, in a periodic box or in open space."""
    if box_size is None:
        return Mesh(1 / _CELL_SIZE, None)
    period = max(round(box_size / _CELL_SIZE), 1)
    return Mesh(period / box_size, period)


def _compute_smoothing_weights(scale: float) -> list[float]:
    """Return the Gaussian weights at offsets of 0, 1, ... cells, with `scale` cells per Mpc/h."""
    sigma = _SMOOTHING_LENGTH * scale
    radius = int(3 * sigma + 0.5)
    weights = np.exp(-0.5 / (sigma * sigma) * np.arange(-radius, radius + 1) ** 2)
    return (weights / weights.sum())[radius:].tolist()


def _smooth_first_axis(density: Array, weights: list[float], backend: Backend) -> Array:
    """Convolve the float32 `density` periodically along its first axis, and move that axis last.

    The order of the operations is that of SciPy's `gaussian_filter`, whose bits the result has.
    """
    xp, size, radius = backend.xp, len(density), len(weights) - 1
    lines, wrapped = density.reshape(size, -1), xp.arange(-radius, size + radius) % size
    result = xp.empty((lines.shape[1], size), np.float32)

    def smooth_lines(columns: slice) -> None:
        padded = lines[:, columns][wrapped].astype(np.float64)
        total = padded[radius : radius + size] * weights[0]
        for offset in range(radius, 0, -1):
            pair = padded[radius - offset :][:size] + padded[radius + offset :][:size]
            total += pair * weights[offset]
        result[columns] = total.T

    backend.map_chunks(smooth_lines, len(result), chunk_size=max(backend.chunk_size // size, 1))
    return result.reshape(*density.shape[1:], size)


class DensityGrid(NamedTuple):
    """The bin of large-scale density in each cubic cell of a grid."""

    classes: Array  # uint8, with three axes
    scale: float  # cells per Mpc/h
    corner: tuple[int, int, int] = (0, 0, 0)  # the first cell, counted from the origin

    @classmethod
    def from_density(cls, density: Array, scale: float, backend: Backend) -> "DensityGrid":
        """Smooth and bin `density`, 1 + δ on a grid that is periodic or has a 3-sigma margin."""
        smoothed, weights = backend.asarray(density), _compute_smoothing_weights(scale)
        for _ in range(3):
            smoothed = _smooth_first_axis(smoothed, weights, backend)
        classes = backend.xp.zeros(smoothed.shape, np.uint8)
        for edge in np.exp(_LOG_DENSITY_EDGES[1:-1]):
            threshold = np.float32(edge)  # rounded up, so that it selects what `edge` would
            classes += smoothed >= (threshold if threshold >= edge else np.nextafter(threshold, 99))
        return cls(classes, scale)

    @classmethod
    def from_snapshot(cls, particles: Particles, backend: Backend) -> "DensityGrid":
        """Measure the density of `particles` over their entire periodic box."""
        mesh = create_density_mesh(particles.box_size)
        corner, shape = np.zeros(3, np.int64), np.full(3, mesh.period)
        density = mesh.count_points(particles.position, corner, shape, backend).astype(np.float32)
        density *= density.size / len(particles)
        return cls.from_density(density, mesh.scale, backend)

    def find_bins(self, position: Array, backend: Backend) -> Array:
        """Return the bin at each of the contiguous `position`, which must lie within the grid."""
        frame = np.array([self.corner, (0, 0, 0), self.classes.shape], np.float64)
        cells = backend.load_kernels("cells").find_cells(position, self.scale, frame)
        return self.classes.ravel().take(cells)


def _extrapolate_beyond_edges(
    density: Array, scale: float, corner: HostArray, is_covered: PositionFilter
) -> Array:
    """Give the cells that `is_covered` excludes the smoothed `density` of the covered side."""
    plane = np.indices((1, *density.shape[1:])).reshape(3, -1).T + corner + 0.5
    mask = np.array(
        [is_covered((plane + np.array([x, 0, 0])) / scale) for x in range(len(density))]
    )
    if mask.all():
        return density
    from scipy.ndimage import gaussian_filter

    density, weight = to_host(density), mask.reshape(density.shape).astype(np.float32)
    mass, volume = (
        gaussian_filter(v, _SMOOTHING_LENGTH * scale, mode="constant") for v in (density, weight)
    )
    smoothed = np.divide(mass, volume, out=np.ones_like(mass), where=volume > 0)
    return density + (1 - weight) * smoothed


def compute_tile_density(
    tiles: TiledParticles,
    position: Array,
    mean_density: float,
    is_covered: PositionFilter | None,
    backend: Backend,
) -> DensityGrid:
    """Return a grid around `position` in a tile, on the cells that an untiled domain would use.

    It requires `store_cell_counts` of `tiles`. `mean_density` is in particles per (Mpc/h)³.
    `is_covered` selects where a lightcone has particles.
    """
    scale, period = mesh = create_density_mesh(tiles.grid.period)
    if period is not None and len(tiles.grid) == 1:
        corner, shape = np.zeros(3, np.int64), np.full(3, period)
    else:
        pad = len(_compute_smoothing_weights(scale)) - 1
        first, last = mesh.find_cell_range(position)
        corner, shape = first - pad, last - first + 2 * pad + 1
    density = read_cell_counts(tiles, mesh, corner, shape, backend).astype(np.float32)
    density *= scale**3 / mean_density
    if is_covered is not None:
        density = _extrapolate_beyond_edges(density, scale, corner, is_covered)
    grid = DensityGrid.from_density(density, scale, backend)
    x, y, z = corner.tolist()
    return grid._replace(corner=(x, y, z))


def combine_classes(
    surroundings: Array, r_delta: Array, mean_r_delta: float, backend: Backend
) -> Array:
    """Return the uint16 classes for `r_delta` and the result of `classify_surroundings`."""
    distance_bins, density_bins = np.indices(_CLASS_SHAPE[::2]).reshape(2, -1)
    first_classes = np.ravel_multi_index((distance_bins, 0, density_bins), _CLASS_SHAPE)
    first_classes = backend.asarray(first_classes.astype(np.int32))
    classes, inverse_radius = (
        backend.xp.empty(len(r_delta), np.uint16),
        np.float32(1 / mean_r_delta),
    )

    def combine_chunk(rows: slice) -> None:
        ratio = backend.asarray(r_delta[rows]) * inverse_radius
        offsets = _VOLUME_BINS.find_bins(ratio * ratio * ratio, backend) * _CLASS_SHAPE[2]
        classes[rows] = first_classes.take(backend.asarray(surroundings[rows])) + offsets

    backend.map_chunks(combine_chunk, len(classes))
    return classes


class ParticleClassifier:
    """The resolved hosts and the large-scale density of a region, which determine the classes."""

    def __init__(
        self, hosts: Halos, grid: DensityGrid, mean_r_delta: float, backend: Backend
    ) -> None:
        assert hosts.radius is not None
        radius = MAX_HOST_DISTANCE * hosts.radius
        self._spheres = SphereIndex(hosts.position, radius, hosts.box_size, backend)
        self._grid, self._backend, self._mean_r_delta = grid, backend, mean_r_delta

    def classify_particles(self, position: Array, r_delta: Array) -> Array:
        """Return the class of each `position` and `r_delta`, as uint16 on the backend."""
        surroundings = self.classify_surroundings(position)
        return combine_classes(surroundings, r_delta, self._mean_r_delta, self._backend)

    def classify_surroundings(self, position: Array) -> Array:
        """Return the bins of host distance and of large-scale density together, as uint8."""
        backend, grid = self._backend, self._grid
        surroundings = backend.xp.empty(len(position), np.uint8)

        def classify_chunk(rows: slice) -> None:
            points = backend.xp.ascontiguousarray(backend.asarray(position[rows]))
            index = _DISTANCE_BINS.find_bins(self._spheres.find_deepest(points)[1], backend)
            surroundings[rows] = index * _CLASS_SHAPE[2] + grid.find_bins(points, backend)

        chunk_size = max(backend.chunk_size, _CLASSIFY_CHUNK_SIZE)
        backend.map_chunks(classify_chunk, len(position), chunk_size=chunk_size)
        return surroundings
