"""Locate the copies of particles in the slices of a lightcone, and in thin layers of those.

The kernel reads the footprint from a table of directions. The few points in cells that its edge
may cross are tested on the host, so every backend selects exactly what `Region.contains` does.
"""

import functools

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray, to_host
from addgals_gpu.sky.coordinates import get_pixel_centers, get_pixel_radius
from addgals_gpu.sky.footprints import Footprint
from addgals_gpu.sky.regions import map_positions
from addgals_gpu.sky.transforms import BoxCopies
from cpu_fallback.copies import LAYERS_PER_LENGTH, OUTSIDE, UNDECIDED, LayerTables

_MAX_CELLS, _MAX_EDGE_CELLS, _MAX_SCALE = 1 << 22, 1 << 17, 1 << 17
_IDENTITY = BoxCopies.from_shifts(np.zeros((1, 3)))
_CELL_RADIUS = 2.5  # radians times cells per unit; the geometric bound is 2.12, plus rounding


@functools.lru_cache(maxsize=2)
def _tabulate_directions(footprint: Footprint) -> tuple[HostArray, float, float, float]:
    """Return four fields of `LayerTables`, subdividing the cells on the edge."""
    if footprint.is_full:
        return np.zeros((2, 1, 1), np.uint16), 0.0, 0.0, 0.0
    scale, corner, cells = 8, np.array([-9, -9]), np.full((2, 18, 18), UNDECIDED, np.uint16)
    while True:
        indices = np.flatnonzero(cells == UNDECIDED)
        is_south, *rows = np.unravel_index(indices, cells.shape)
        x, y = (np.array(rows) + corner[:, None] + 0.5) / scale
        z, radius = 1 - np.abs(x) - np.abs(y), _CELL_RADIUS / scale
        centers = np.column_stack([x, y, np.maximum(z, 0) * (1 - 2 * is_south)])
        angle = footprint.compute_edge_angle(centers, 1.01 * radius)
        is_outside = (angle < -radius) | (z < -1.1 / scale)  # no direction maps to the latter
        cells.flat[indices] = np.where(is_outside, OUTSIDE, np.where(angle > radius, 0, UNDECIDED))
        is_used = (cells != OUTSIDE).any(axis=0)
        i, j = (np.flatnonzero(is_used.any(axis=axis)) for axis in (1, 0))
        cells, corner = cells[:, i[0] : i[-1] + 1, j[0] : j[-1] + 1], np.add(corner, [i[0], j[0]])
        if 4 * cells.size > _MAX_CELLS or 2 * len(indices) > _MAX_EDGE_CELLS or scale == _MAX_SCALE:
            cells = np.pad(cells, [(0, 0), (1, 1), (1, 1)], constant_values=OUTSIDE)
            return cells, float(scale), float(1 - corner[0]), float(1 - corner[1])
        scale, corner, cells = 2 * scale, 2 * corner, cells.repeat(2, axis=1).repeat(2, axis=2)


@functools.lru_cache(maxsize=2)
def _find_enclosing_cap(footprint: Footprint) -> tuple[float, ...]:
    """Return the axis of a circle that contains `footprint`, and the cosine of its radius."""
    nside = footprint.find_nside(200)
    centers = get_pixel_centers(footprint.list_pixels(nside)[0], nside)
    mean = centers.mean(axis=0)
    axis = mean / length if (length := np.linalg.norm(mean)) > 1e-3 else centers[0]
    radius = np.arccos(np.clip((centers @ axis).min(), -1, 1)) + get_pixel_radius(nside)
    return (*axis.tolist(), float(np.cos(min(radius, np.pi))))


class LayerIndex:
    """The part of `footprint` between the first and last of `slice_edges`, in Mpc/h.

    Each slice is divided into layers of 0.5 Mpc/h, which are numbered consecutively.
    """

    def __init__(self, footprint: Footprint, slice_edges: HostArray, backend: Backend) -> None:
        self._footprint, self._backend = footprint, backend
        self._kernels = backend.load_kernels("copies")
        layer_counts = (np.diff(slice_edges) * LAYERS_PER_LENGTH).astype(np.int32) + 1
        self._slices = np.arange(len(layer_counts)).repeat(layer_counts)  # of each layer
        assert len(self._slices) < OUTSIDE
        edges = np.concatenate([[0], slice_edges, [np.inf]])
        steps = np.arange(int(slice_edges[-1] * LAYERS_PER_LENGTH) + 2) / LAYERS_PER_LENGTH
        intervals = (np.searchsorted(edges, steps, "right") - 1).astype(np.int32)
        first_layers = np.array(
            [OUTSIDE, *(layer_counts.cumsum() - layer_counts), OUTSIDE], np.int32
        )
        directions, *projection = _tabulate_directions(footprint)
        arrays = map(backend.asarray, (edges, intervals, first_layers, directions))
        cap = (0.0, 0.0, 1.0, -1.0) if footprint.is_full else _find_enclosing_cap(footprint)
        self._tables = LayerTables._make([*arrays, *projection, cap])

    def find_layers(
        self, position: Array, copies: BoxCopies, anchors: Array | None = None
    ) -> Array:
        """Return the layer of each backend `position` in each of `copies`, or `OUTSIDE`.

        The result is flat: the index of a pair is ``row * len(copies) + copy``. `anchors`, by
        default the positions, decide on which side of a seam a row lies.
        """
        backend, xp = self._backend, self._backend.xp
        position, shifts = xp.ascontiguousarray(position), backend.asarray(copies.shifts)
        zones: tuple[Array | None, Array, Array] = None, shifts, shifts  # the arrays are not read
        if copies.has_seams:
            anchors = position if anchors is None else anchors
            zones = anchors, backend.asarray(copies.rotations), backend.asarray(copies.seams)
        layers = self._kernels.find_layers(position, shifts, *zones, self._tables).ravel()
        if self._tables.scale and len(pairs := xp.flatnonzero(layers > OUTSIDE)):
            points = to_host(position.take(pairs // len(copies), axis=0))
            points = copies.transform_positions(points, to_host(pairs) % len(copies))
            is_inside = map_positions(self._footprint.contains, points)
            flags = backend.asarray(np.where(is_inside, 0, OUTSIDE).astype(np.uint16))
            layers[pairs] = layers[pairs] & np.uint16(OUTSIDE) | flags
        return layers

    def locate_positions(self, position: Array) -> Array:
        """Return the layer of each float32 lightcone `position` on the backend, or `OUTSIDE`."""
        return self.find_layers(position, _IDENTITY)

    def _sort_into_groups(
        self, layers: Array, members: HostArray, member_groups: HostArray
    ) -> tuple[Array, HostArray]:
        groups = np.full(OUTSIDE + 1, group_count := int(member_groups[-1]) + 1, np.uint16)
        groups[members] = member_groups
        return self._kernels.sort_into_groups(layers, self._backend.asarray(groups), group_count)

    def sort_by_slice(self, layers: Array) -> tuple[Array, HostArray]:
        """Return the indices that stably sort the inside `layers` by slice, and the counts."""
        return self._sort_into_groups(layers, np.arange(len(self._slices)), self._slices)

    def split_by_slice(self, layers: Array) -> dict[int, Array]:
        """Return the ascending indices of `layers` in each slice that has any."""
        indices, counts = self.sort_by_slice(layers)
        stops = counts.cumsum().tolist()
        return {
            index: indices[stops[index] - count : stops[index]]
            for index, count in enumerate(counts.tolist())
            if count
        }

    def sort_by_layer(self, layers: Array, selected_layers: HostArray) -> Array:
        """Return the indices that stably sort those `layers` that are in `selected_layers`."""
        return self._sort_into_groups(layers, selected_layers, np.arange(len(selected_layers)))[0]
