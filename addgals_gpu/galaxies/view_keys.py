"""Pass one on a `LightconeView`: measure a snapshot's keys once, for all copies of its box.

Only the cells of the box near the lightcone are loaded, and only the particles that lie inside it
in some copy are measured. Each tile's particles are then sorted by key bin, so that any subset of
their copies is sorted too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from addgals_gpu.arrays import get_value_range
from addgals_gpu.backend import Array, Backend, HostArray, get_array_module, to_host
from addgals_gpu.density.tile_search import TileSearch
from addgals_gpu.galaxies.lightcone import LightconeRegion
from addgals_gpu.galaxies.particle_keys import classify_surroundings, run_key_tasks
from addgals_gpu.galaxies.placement import compute_classes
from addgals_gpu.halos.anchors import HostSpheres
from addgals_gpu.simulation import Halos
from addgals_gpu.sky.coordinates import compute_radii
from addgals_gpu.sky.layers import LayerIndex
from addgals_gpu.sky.regions import Region
from addgals_gpu.sky.replication import Replication, Shell
from addgals_gpu.sky.transforms import BoxCopies
from addgals_gpu.sky.view import SnapshotShell
from addgals_gpu.tiling.checkpoints import Record
from addgals_gpu.tiling.layout import TileLayout, create_box_layout
from addgals_gpu.tiling.partition import TiledParticles, partition_particles
from addgals_gpu.tiling.scheduler import Scheduler, Task
from cpu_fallback.copies import MAX_ANCHOR_DISTANCE, OUTSIDE

_MAX_PAIRS = 1 << 24  # of a particle and a copy, in a group of several copies
_SELECTION_PAIRS = 1 << 22
_SELECTED_CHUNK_SIZE = 1 << 21  # rows, if only some cells are loaded
_UNBOUNDED_SHELL = Shell(-math.inf, math.inf, 0.0)


@dataclass(frozen=True, eq=False)
class SnapshotDomain:
    """The part of the `domain` that one snapshot fills, and the `layout` of its box."""

    domain: LightconeRegion
    layout: TileLayout
    first_slice: int
    stop_slice: int
    copies: BoxCopies
    first_ids: HostArray

    @classmethod
    def from_shell(cls, domain: LightconeRegion, shell: SnapshotShell) -> "SnapshotDomain":
        """Lay out the box of `shell`, and find its slices of `domain`, which may be none."""
        config, edges = domain.config, domain.slice_edges
        layout = create_box_layout(shell.snapshot, config.tile_size, domain.neighbor_count)
        middles, replication = (edges[1:] + edges[:-1]) / 2, shell.replication
        first, stop = np.searchsorted(middles, replication.shell[:2]).tolist()
        return cls(domain, layout, first, stop, replication.copies, shell.get_first_ids())

    @property
    def slice_edges(self) -> HostArray:
        """The distances that bound this snapshot's slices."""
        return self.domain.slice_edges[self.first_slice : self.stop_slice + 1]

    def create_index(self, backend: Backend) -> LayerIndex:
        """Return the index of this snapshot's slices, which it numbers from 0."""
        return LayerIndex(self.domain.coverage.target_region.footprint, self.slice_edges, backend)

    def find_copies(self, tile: int) -> HostArray:
        """Return the copies in which `tile` may overlap the slices, by zone and nearest first."""
        if self.first_slice == self.stop_slice:
            return np.empty(0, np.intp)
        near, far = self.slice_edges[[0, -1]]
        region, grid = (
            replace(self.domain.coverage.target_region, near=near, far=far),
            self.layout.grid,
        )
        center, size = grid.get_centers(tile)[None], grid.tile_size
        seams = self.copies.widen_seams(MAX_ANCHOR_DISTANCE).seams

        def select_copies(copies: HostArray, points: HostArray, radius: float) -> HostArray:
            """Return the `copies` in which a sphere around any of `points` may overlap."""
            pairs, rows = copies.repeat(len(points)), np.tile(np.arange(len(points)), len(copies))
            moved = self.copies.transform_positions(points, pairs, rows)
            distance, overlaps = compute_radii(moved), region.intersects_spheres(moved, radius)
            overlaps &= (distance + radius >= seams[pairs, 0]) & (
                distance - radius < seams[pairs, 1]
            )
            return copies[overlaps.reshape(-1, len(points)).any(axis=1)]

        copies = select_copies(np.arange(len(self.copies)), center, 0.8661 * size)
        # The spheres around 4³ cubes enclose the tile much more tightly than one sphere does.
        offsets = (np.indices((4, 4, 4)).reshape(3, -1).T - 1.5) * (size / 4)
        copies = select_copies(copies, center + offsets, 0.8661 * size / 4 + 0.01)
        squares = ((self.copies.shifts[copies] + center) ** 2).sum(axis=1)
        return copies[np.lexsort((squares, seams[copies, 1]))]

    def group_copies(self, copies: HostArray, particle_count: int) -> list[HostArray]:
        """Split `copies` of `particle_count` particles into groups about as large as a tile."""
        layout = self.domain.layout
        pair_count = min(layout.density * layout.grid.tile_size**3, _MAX_PAIRS)
        size = max(int(pair_count // particle_count), 1)
        return np.array_split(copies, -(-len(copies) // size))


class CopyGroup(NamedTuple):
    """Some copies of one tile, which are populated together."""

    record: str  # the name of the tile's particles, sorted by key bin
    tile: int
    copies: HostArray
    pair_count: int  # of all particles in all copies
    inside_count: int  # of those that lie in the slices


class SnapshotKeys(NamedTuple):
    """The result of pass one over a snapshot."""

    groups: list[CopyGroup]
    key_counts: HostArray  # by slice of the domain and key bin, over all copies
    host_r_delta: HostArray


def iter_slices(
    index: LayerIndex, layers: Array, bins: Array, bin_count: int
) -> Iterator[tuple[int, Array, HostArray]]:
    """Yield each occupied slice, its pairs among `layers`, and their histogram of sorted `bins`."""
    xp = get_array_module(bins)
    first_rows = xp.searchsorted(bins, xp.arange(1, bin_count, dtype=np.uint16))
    first_pairs = first_rows * (layers.size // len(bins))
    for slice_index, pairs in index.split_by_slice(layers).items():
        stops = to_host(xp.searchsorted(pairs, first_pairs.astype(np.uint32)))
        yield slice_index, pairs, np.diff(stops, prepend=0, append=len(pairs))


def _find_inside_rows(index: LayerIndex, position: Array, copies: BoxCopies) -> Array | None:
    """Return the rows of `position` that may be inside in any of `copies`, or None for all."""
    xp, start, copies = get_array_module(position), 0, copies.widen_seams(MAX_ANCHOR_DISTANCE)
    rows, is_inside = xp.arange(len(position), dtype=np.uint32), xp.zeros(len(position), bool)
    while len(rows) and start < len(copies):
        group = copies[start : (start := start + max(_SELECTION_PAIRS // len(rows), 1))]
        is_found = xp.zeros(len(rows), bool)
        is_found[xp.flatnonzero(index.find_layers(position, group) < OUTSIDE) // len(group)] = True
        is_inside[rows[is_found]] = True
        remaining = xp.flatnonzero(~is_found)
        rows, position = rows.take(remaining), position.take(remaining, axis=0)
    return xp.flatnonzero(is_inside).astype(np.uint32) if len(rows) else None


def _measure_tile(
    part: SnapshotDomain,
    tiles: TiledParticles,
    tile: int,
    host_position: HostArray,
    nearby_hosts: Halos | None,
    backend: Backend,
) -> Record:
    """Return R_delta of a tile's particles in the lightcone, and classes with `nearby_hosts`."""
    search, k = TileSearch(tiles, tile, backend), part.domain.neighbor_count
    position, copies = search.tile_points, part.copies[part.find_copies(tile)]
    rows = _find_inside_rows(part.create_index(backend), position, copies)
    if rows is not None:
        position = position.take(rows, axis=0)
    host_r_delta = to_host(search.compute_distances(k, backend.asarray(host_position)))
    r_delta = search.compute_distances(k + 1, position)
    search.release_tree()
    largest = max(float(r_delta.max()) if len(r_delta) else 0, host_r_delta.max(initial=0))
    record = {
        "host_r_delta": host_r_delta,
        "r_delta": r_delta,
        "rows": np.empty(0, np.uint32) if rows is None else rows,
        "count": np.array([len(r_delta)]),
        "max_r_delta": np.array([largest]),
    }
    if nearby_hosts is not None:
        periodic = replace(part.domain, is_covered=None)
        record |= classify_surroundings(periodic, search, position, nearby_hosts)
    return record


def _sort_tile(
    part: SnapshotDomain,
    tiles: TiledParticles,
    tile: int,
    spheres: HostSpheres | None,
    has_velocities: bool,
    backend: Backend,
) -> Record:
    """Return a tile's measured particles in order of key bin, and their counts over all copies."""
    store, name = tiles.store, tiles.get_record_name("keys", tile)
    environment = part.domain.config.environment
    xp, edges = backend.xp, environment.key_edges
    r_delta, bin_count = backend.asarray(store.get(name, "r_delta")), len(edges) - 1
    if environment.uses_classes:
        bins = compute_classes(partial(store.get, name), r_delta, backend)
    else:
        inner_edges = backend.asarray(edges[1:-1].astype(np.float32))
        bins = xp.searchsorted(inner_edges, r_delta, side="right").astype(np.uint16)
    identity = xp.arange(bin_count, dtype=np.uint16)
    rows = order = backend.load_kernels("copies").sort_into_groups(bins, identity, bin_count)[0]
    if len(measured_rows := store.get(name, "rows")):
        rows = backend.asarray(measured_rows).take(order)
    bins = bins.take(order)
    record = {"bin": bins, "r_delta": r_delta.take(order)}
    for column in ["position"] + ["velocity"] * has_velocities:
        record[column] = tiles.read_column(tile, column, backend).take(rows, axis=0)
    if spheres is not None:
        # The tile's order is more local than that of the key bins, which suits the search.
        position = tiles.read_column(tile, "position", backend)
        record["anchor"] = spheres.compute_anchors(position, backend).take(rows, axis=0)
    row_type = np.uint32 if part.layout.particle_count < 2**32 else np.int64
    record["input_row"] = backend.asarray(tiles.read_input_rows(tile).astype(row_type)).take(rows)
    index = part.create_index(backend)
    del rows, order
    groups = part.group_copies(part.find_copies(tile), len(bins))
    inside_counts = np.zeros(len(groups), np.int64)
    key_counts = np.zeros((len(part.slice_edges) - 1, bin_count), np.int64)
    for group_index, copies in enumerate(groups):
        layers = index.find_layers(record["position"], part.copies[copies], record.get("anchor"))
        for slice_index, pairs, counts in iter_slices(index, layers, bins, bin_count):
            key_counts[slice_index] += counts
            inside_counts[group_index] += len(pairs)
    return record | {"key_counts": key_counts, "inside_counts": inside_counts}


def _load_tiles(
    scheduler: Scheduler,
    part: SnapshotDomain,
    shell: SnapshotShell,
    region: Region,
    name: str,
    has_velocities: bool,
) -> tuple[TiledParticles, bool]:
    """Partition the cells that `region` and its buffer overlap. Also return whether that is all."""
    snapshot, select = shell.snapshot, None
    if region.buffer < snapshot.box_size / 2:
        copies = Replication(
            region, _UNBOUNDED_SHELL, snapshot.box_size, shell.replication.realization
        )
        if not (cells := copies.find_required_cells()).is_selected.all():
            select = cells.select_positions
    tiles = part.layout.create_tiles(scheduler, name, in_chunks=select is not None)
    if select is not None:
        tiles = replace(tiles, chunk_size=min(tiles.chunk_size, _SELECTED_CHUNK_SIZE))
    partition_particles(
        scheduler,
        tiles,
        snapshot,
        velocities=has_velocities,
        select=select,
        with_rows=True,
    )
    return tiles, select is None


def measure_snapshot_keys(
    scheduler: Scheduler,
    part: SnapshotDomain,
    shell: SnapshotShell,
    name: str,
    host_position: HostArray,
    host_distance: HostArray,
    resolved: Halos,
    spheres: HostSpheres | None,
    has_velocities: bool,
) -> SnapshotKeys:
    """Run pass one on the snapshot of `shell`, with `name` as the prefix of its records.

    R_delta is also measured at `host_position` in the box, whose copies lie at `host_distance`,
    possibly beyond a join. The `resolved` hosts of the box determine the classes, and its
    `spheres` keep halos whole at seams.
    """
    domain, store = part.domain, scheduler.store
    near, far = get_value_range(np.append(host_distance, part.slice_edges))
    # The kernel that smooths the large-scale density is a cube.
    margin = math.sqrt(3) * domain.config.min_margin
    margin = max(margin, part.layout.requested_margin, domain.coverage.input_region.buffer)
    region = Region(domain.coverage.target_region.footprint, near, far + 0.01, margin)
    for attempt in "", "-wide":
        tiles, is_complete = _load_tiles(
            scheduler, part, shell, region, name + attempt, has_velocities
        )
        loads, host_r_delta = run_key_tasks(
            scheduler,
            part.domain,
            part.layout,
            tiles,
            partial(_measure_tile, part),
            host_position,
            resolved,
        )
        names = {tile: tiles.get_record_name("keys", tile) for tile in loads}
        largest = max((store.get(n, "max_r_delta")[0] for n in names.values()), default=0)
        if is_complete or largest <= region.buffer:
            break
        # Omitting particles can only increase R_delta, so this margin contains every sphere.
        region = replace(region, buffer=min(1.001 * largest, shell.snapshot.box_size))
        store.release(names.values())
        tiles.release_particles()

    counts = {tile: int(store.get(n, "count")[0]) for tile, n in names.items()}
    tile_spheres: dict[int, HostSpheres] = {}
    if spheres is not None:
        members = tiles.grid.split_points(spheres.position, 1.001 * spheres.radius.max(initial=0))
        tile_spheres = {tile: spheres[np.sort(np.concatenate(members[tile]))] for tile in counts}
    tasks = {
        tile: Task(
            tiles.get_record_name("sorted", tile),
            partial(
                _sort_tile,
                part,
                tiles,
                tile,
                tile_spheres.get(tile),
                has_velocities,
                scheduler.backend,
            ),
            *loads[tile],
            is_checkpoint=False,
        )
        for tile, count in counts.items()
        if count
    }
    scheduler.run_tasks("Counting particles in the copies", list(tasks.values()))
    store.release(names.values())
    tiles.release_particles()
    groups, bin_count = [], len(domain.config.environment.key_edges) - 1
    key_counts = np.zeros((domain.slice_count, bin_count), np.int64)
    for tile, task in tasks.items():
        key_counts[part.first_slice : part.stop_slice] += store.get(task.name, "key_counts")
        copy_groups = part.group_copies(part.find_copies(tile), counts[tile])
        for copies, inside_count in zip(
            copy_groups, store.get(task.name, "inside_counts").tolist(), strict=True
        ):
            if inside_count:
                groups.append(
                    CopyGroup(task.name, tile, copies, counts[tile] * len(copies), inside_count)
                )
    return SnapshotKeys(groups, key_counts, host_r_delta)
