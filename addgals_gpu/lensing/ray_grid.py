"""Choose the rays to trace: the blocks of a grid in longitude and latitude near a footprint.

The grid's equator passes through the footprint's centre. Rows continue past the grid's poles, and
columns past a full circle, so that interpolation has no special case there.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.lensing.plane import MAX_DEFLECTION
from addgals_gpu.sky.coordinates import (
    compute_angles,
    compute_unit_vectors,
    get_child_pixels,
    get_pixel_centers,
    get_pixel_radius,
)
from addgals_gpu.sky.footprints import MAX_NSIDE, Footprint
from cpu_fallback.rays import BLOCK_SIZE, BLOCK_WIDTH, STATE_SIZE, STENCIL_RADIUS, RayBlocks

_BOUNDING_PIXEL_COUNT = 3000
_MIN_CENTROID_NORM = 0.3  # a hemisphere has 0.5; wider footprints retain the equatorial frame
_MAX_ESTIMATE_CELLS = 1 << 14
_CHILD_OFFSETS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@dataclass(frozen=True, eq=False)
class RayGrid:
    """A grid of `shape` blocks with rays `spacing` radians apart, of which `blocks` are traced."""

    spacing: float
    frame: HostArray  # rows: the direction of the grid's centre, and east and north there
    shape: tuple[int, int]
    blocks: HostArray  # the row and column of each block, in row-major order

    @classmethod
    def enclose(cls, footprint: Footprint, spacing: float) -> "RayGrid":
        """Return the rays that the images of the sources in `footprint` require."""
        frame, shape, blocks, _ = _select_cells(footprint, spacing, math.inf)
        return cls(spacing, frame, shape, blocks[np.lexsort(blocks.T[::-1])])

    @property
    def ray_count(self) -> int:
        """The number of rays that are traced."""
        return len(self.blocks) * BLOCK_SIZE

    def upload(self, backend: Backend) -> RayBlocks:
        """Return the tables that the kernels of `backend` read."""
        indices = np.full(self.shape, -1, np.int32)
        indices[tuple(self.blocks.T)] = np.arange(len(self.blocks))
        tables = [self.frame, indices, (BLOCK_WIDTH * self.blocks).astype(np.int32)]
        for node_count in BLOCK_WIDTH * np.array(self.shape):
            angles = (np.arange(node_count) - (node_count - 1) / 2) * self.spacing
            tables.append(np.column_stack([np.cos(angles), np.sin(angles)]))
        arrays = (backend.asarray(np.ascontiguousarray(table)) for table in tables)
        return RayBlocks(float(self.spacing), *arrays)


def estimate_ray_bytes(footprint: Footprint, spacing: float) -> int:
    """Return an upper bound on the size of the tracer's arrays, quickly at any `spacing`."""
    _, shape, cells, width = _select_cells(footprint, spacing, _MAX_ESTIMATE_CELLS)
    block_count = min(len(cells) * width**2, math.prod(shape))
    return 4 * (block_count * (BLOCK_SIZE * STATE_SIZE + 6) + 2 * math.prod(shape))


@functools.lru_cache(maxsize=2)
def cover_footprint(footprint: Footprint) -> tuple[HostArray, float]:
    """Return the centres and the radius, in radians, of some thousand discs that cover it."""
    pixels, nside = np.arange(12), 1
    while True:
        centers, radius = get_pixel_centers(pixels, nside), get_pixel_radius(nside)
        is_near = footprint.compute_edge_angle(centers, radius) >= -radius
        if len(pixels) > _BOUNDING_PIXEL_COUNT or nside == MAX_NSIDE:
            return centers[is_near], radius
        pixels, nside = get_child_pixels(pixels[is_near]), 2 * nside


def _select_cells(
    footprint: Footprint, spacing: float, max_count: float
) -> tuple[HostArray, tuple[int, int], HostArray, int]:
    """Return the frame, the grid's shape in blocks, the cells near `footprint`, and their width.

    A cell is a square of blocks. Cells are subdivided down to blocks, or to `max_count` cells.
    """
    centers, radius = cover_footprint(footprint)
    frame = np.eye(3)
    if np.linalg.norm(centroid := centers.mean(axis=0)) > _MIN_CENTROID_NORM:
        (ra,), (dec,) = compute_angles(centroid[None])
        frame = compute_unit_vectors([ra, ra + 90, ra], [dec, 0, dec + 90])
    x, y, z = frame @ centers.T
    latitude, margin = math.asin(min(np.abs(z).max(), 1)), radius + MAX_DEFLECTION
    longitude = math.pi
    if latitude + margin < math.pi / 2:
        longitude = np.abs(np.arctan2(y, x)).max() + math.asin(
            math.sin(margin) / math.cos(latitude)
        )
    row_count, column_count = (
        math.ceil(2 * (extent / spacing + STENCIL_RADIUS + 1) / BLOCK_WIDTH)
        for extent in (min(latitude + margin, math.pi / 2), min(longitude, math.pi))
    )
    shape = row_count, column_count
    cells, width = np.zeros((1, 2), np.int64), 1 << max(shape).bit_length()
    while width > 1 and len(cells) <= max_count:
        width //= 2
        cells = (2 * cells[:, None] + _CHILD_OFFSETS).reshape(-1, 2)
        cells = cells[(cells * width < shape).all(axis=1)]
        if not footprint.is_full:
            step = BLOCK_WIDTH * spacing
            dec, ra = np.degrees(step * ((cells + 0.5) * width - np.divide(shape, 2))).T
            search_radius = MAX_DEFLECTION + math.sqrt(2) * (
                width * step / 2 + STENCIL_RADIUS * spacing
            )
            if search_radius < math.pi / 2:
                directions = compute_unit_vectors(ra, dec) @ frame
                angles = footprint.compute_edge_angle(directions, search_radius)
                cells = cells[angles >= -search_radius]
    return frame, shape, cells, width
