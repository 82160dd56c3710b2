"""Fill a shell of a lightcone with copies of a periodic box.

The box is divided into cells. For each copy, a cell is classified as outside the region, inside it
or on its surface. Only the particles in surface cells are tested individually.
The copies are laid out separately in each zone of a `Realization`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from addgals_gpu.backend import Array, HostArray, convert_like, get_array_module
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.sky.coordinates import compute_radii, concatenate_ranges
from addgals_gpu.sky.distances import SPEED_OF_LIGHT, get_distance_table
from addgals_gpu.sky.regions import Region
from addgals_gpu.sky.transforms import BoxCopies, Realization, Zone
from cpu_fallback.copies import MAX_ANCHOR_DISTANCE

MAX_COPIES = 100_000
_ZONES_PER_COPY = 3  # about how many zones a cube overlaps, each of which has its own copies

_CELL_SIZE, _MAX_CELLS_PER_AXIS = 6.0, 40  # Mpc/h; a cell's index must fit in 16 bits
_MAX_HALO_SPEED = 3000 / SPEED_OF_LIGHT
_ROUNDING_ERROR = 0.01  # Mpc/h; exceeds that of float32 at any distance


class Shell(NamedTuple):
    """The range of distances that a snapshot fills, which may be infinite, and its own distance."""

    near: float
    far: float
    epoch: float


def assign_shells(redshifts: Sequence[float], cosmology: Cosmology) -> list[Shell]:
    """Return a shell per snapshot at ascending `redshifts`; each distance goes to the nearest."""
    epochs = get_distance_table(cosmology).compute_distance(np.maximum(redshifts, 0)).tolist()
    joins = [-math.inf, *((a + b) / 2 for a, b in itertools.pairwise(epochs)), math.inf]
    return list(map(Shell, joins, joins[1:], epochs))


def _find_cells(position: Array, cells_per_axis: int, box_size: float) -> Array:
    n, xp = cells_per_axis, get_array_module(position)
    x, y, z = xp.minimum(position * (n / box_size), n - 1).astype(np.uint16).T
    return (x * n + y) * n + z


class CellMask(NamedTuple):
    """A selection of the cubic cells of a periodic box."""

    is_selected: HostArray  # with three axes
    box_size: float

    def select_positions(self, position: Array) -> Array:
        """Return a mask of the host or device `position` that lie in a selected cell."""
        cells = _find_cells(position, len(self.is_selected), self.box_size)
        return convert_like(position, self.is_selected.ravel()).take(cells)


class Replication:
    """The `copies` of a box that overlap a `shell` of a `region`.

    Unless `is_exact`, cells on the region's surface are placed whole. Joins and seams stay exact.
    """

    def __init__(
        self,
        region: Region,
        shell: Shell,
        box_size: float,
        realization: Realization,
        *,
        is_exact: bool = True,
    ) -> None:
        self._region, self.shell, self._box_size = region, shell, box_size
        self.realization, self._is_exact = realization, is_exact
        self.compute_anchors: Callable[[HostArray], HostArray] | None = None
        """Maps box positions to those that decide their side of a seam; None is the identity."""
        self._cells_per_axis = min(math.ceil(box_size / _CELL_SIZE), _MAX_CELLS_PER_AXIS)
        # Halos beyond a join can belong to this snapshot, by as far as they drift until then.
        self._max_drift = [
            0 if math.isinf(bound) else _MAX_HALO_SPEED * abs(bound - shell.epoch)
            for bound in shell[:2]
        ]
        near = max(region.near - region.buffer, shell.near - self._max_drift[0])
        far = min(region.far + region.buffer, shell.far + self._max_drift[1])
        max_count = MAX_COPIES * (1 if realization.seed is None else _ZONES_PER_COPY)
        zones, shifts, count = [], [], 0
        for zone in realization.iter_zones(
            near - MAX_ANCHOR_DISTANCE, far + MAX_ANCHOR_DISTANCE, box_size
        ):
            zones.append(zone)
            shifts.append(self._find_shifts(zone, max_count, count))
            count += len(shifts[-1])
        self.copies = BoxCopies.from_zones(zones, shifts)

    def _get_cell_centers(self) -> tuple[HostArray, float]:
        """Return the centres of the box's cells, and their size."""
        size = self._box_size / self._cells_per_axis
        return (np.indices((self._cells_per_axis,) * 3).reshape(3, -1).T + 0.5) * size, size

    @cached_property
    def _cells(self) -> HostArray:
        """Bit masks, for each copy, of the cells that overlap, are inside, and are near a seam."""
        centers, size = self._get_cell_centers()
        cells = np.empty((len(self.copies), 3, -(-len(centers) // 8)), np.uint8)
        for copy, bits in enumerate(cells):
            moved = self.copies.transform_positions(centers, copy)
            masks = self._classify_cubes(moved, size, self.copies.seams[copy])
            bits[:] = np.packbits(masks, axis=1)
        return cells

    def find_required_cells(self) -> CellMask:
        """Return the cells of the box within the region's buffer of the shell, in any copy."""
        centers, size = self._get_cell_centers()
        is_required = np.zeros(len(centers), bool)
        copies = self.copies.widen_seams(self._region.buffer)
        for copy, seams in enumerate(copies.seams):
            if len(rows := np.flatnonzero(~is_required)):
                moved = copies.transform_positions(centers, copy, rows)
                is_required[rows] = self._classify_cubes(moved, size, seams)[0]
        return CellMask(is_required.reshape((self._cells_per_axis,) * 3), self._box_size)

    def _classify_cubes(
        self, centers: HostArray, size: float, seams: Sequence[float] | HostArray
    ) -> tuple[HostArray, HostArray, HostArray]:
        """Return masks of the cubes that may overlap the shell between `seams`.

        They select all of those, the ones entirely inside the shell, and the ones near a seam.
        """
        radius, (near, far, _) = size * math.sqrt(3) / 2 + _ROUNDING_ERROR, self.shell
        distance, buffer = compute_radii(centers), self._region.buffer
        outer_distance = np.maximum(
            near - self._max_drift[0] - distance, distance - far - self._max_drift[1]
        )
        overlaps, inside = outer_distance <= radius, np.zeros(len(centers), bool)
        seam_distance = np.maximum(seams[0] - distance, distance - seams[1])
        overlaps &= seam_distance <= radius + MAX_ANCHOR_DISTANCE
        rows = np.flatnonzero(overlaps)
        depth = buffer + self._region.compute_signed_distance(
            centers[rows], 1.01 * (buffer + radius)
        )
        overlaps[rows] = depth >= -radius
        # Outside the core the distance is only bounded from below, which proves nothing here.
        inner_distance = np.minimum(
            distance[rows] - near - self._max_drift[0], far - self._max_drift[1] - distance[rows]
        )
        is_deep = depth >= (max(radius, buffer + 1e-9) if self._is_exact else -radius)
        inside[rows] = is_deep & (inner_distance >= radius)
        return overlaps, inside, overlaps & (seam_distance >= -radius - MAX_ANCHOR_DISTANCE)

    def _find_shifts(self, zone: Zone, max_count: int, previous_count: int) -> HostArray:
        """Subdivide blocks of copies and discard those outside, so that a pencil beam is cheap."""
        box = self._box_size
        farthest = min(self._region.far + self._region.buffer, zone.far + MAX_ANCHOR_DISTANCE)
        origin = -np.mod(zone.observer, box)
        width = 2 ** math.ceil(math.log2(farthest / box + 1))
        corners = np.indices((2, 2, 2)).reshape(3, -1).T
        blocks = (corners - 1) * width
        while True:
            centers = (origin + (blocks + width / 2) * box) @ zone.rotation.T
            blocks = blocks[self._classify_cubes(centers, width * box, zone[:2])[0]]
            if previous_count + len(blocks) > max_count:
                raise InputError(
                    f"a box of {box:g} Mpc/h is too small to fill this lightcone: it would take "
                    f"more than {max_count:,} copies"
                )
            if width == 1:
                return origin + blocks * box
            width //= 2
            blocks = (blocks[:, None] + corners * width).reshape(-1, 3)

    def _select_positions(self, position: HostArray, velocity: HostArray | None) -> HostArray:
        near, far, epoch = self.shell
        region, is_selected = self._region, np.ones(len(position), bool)
        for join, outward in (near, True), (far, False):
            if math.isfinite(join):
                # Light covers epoch - join between the two times, and a halo v / c of that.
                time = (epoch - join) / SPEED_OF_LIGHT
                at_join = position if velocity is None else position + velocity * time
                is_selected &= (compute_radii(at_join) >= join) == outward
        if not self._is_exact:
            return is_selected
        if not region.buffer:
            return is_selected & region.contains(position)
        distance = region.compute_signed_distance(position, 1.01 * region.buffer)
        return is_selected & (distance >= -region.buffer)

    def place_copies(
        self,
        position: HostArray,
        velocity: HostArray | None = None,
        *,
        by_crossing: bool = False,
        copies: range | None = None,
    ) -> Iterator[tuple[int, HostArray, HostArray, HostArray | None]]:
        """Yield chunks of a copy's index, input rows, and their float32 positions and velocities.

        With `by_crossing`, an object is assigned to a side of a join by its position extrapolated
        to the time of the join, on which both snapshots agree. Its output position is unchanged.
        `copies` are those to place, by default all.
        """
        n = self._cells_per_axis
        cells = _find_cells(position, n, self._box_size)
        any_copy = np.bitwise_or.reduce(self._cells, axis=0)
        is_required, _, needs_anchors = np.unpackbits(any_copy, axis=1, count=n**3).view(bool)
        rows = np.flatnonzero(is_required[cells])
        rows = rows[np.argsort(cells[rows], kind="stable")]  # a radix sort, for 16 bits
        counts = np.bincount(cells[rows], minlength=n**3)
        starts, is_occupied = np.cumsum(counts) - counts, counts > 0
        anchors = position = position.take(rows, axis=0)
        if self.compute_anchors is not None and needs_anchors.any():
            anchors, near_seam = position.copy(), np.flatnonzero(needs_anchors.repeat(counts))
            anchors[near_seam] = self.compute_anchors(position.take(near_seam, axis=0))
        if velocity is not None:
            velocity = velocity.take(rows, axis=0).astype(np.float32, copy=False)
        placement = self.copies
        for copy in range(len(placement)) if copies is None else copies:
            masks = np.unpackbits(self._cells[copy], axis=1, count=n**3).view(bool) & is_occupied
            overlaps, inside, is_near_seam = masks
            for cell_mask, is_interior in (inside, True), (overlaps & ~inside, False):
                if not len(selected := concatenate_ranges(starts[cell_mask], counts[cell_mask])):
                    continue
                if is_near_seam.any():
                    selected = placement.select_between_seams(anchors, copy, selected)
                moved = placement.transform_positions(position, copy, selected)
                if not is_interior:
                    crossing_velocity = None
                    if by_crossing and velocity is not None:
                        crossing_velocity = placement.rotate_velocities(velocity, copy, selected)
                    retained = np.flatnonzero(self._select_positions(moved, crossing_velocity))
                    selected, moved = selected[retained], moved.take(retained, axis=0)
                rotated = None
                if velocity is not None:
                    rotated = placement.rotate_velocities(velocity, copy, selected)
                yield copy, rows[selected], moved, rotated
