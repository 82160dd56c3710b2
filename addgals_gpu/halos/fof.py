"""Friends-of-friends groups, of points in memory and of a snapshot in tiles.

Each tile is linked on its own. A group that comes within a linking length of a face is a
*fragment*, and its members are stored. Linking the points on both sides of each face shows which
fragments form one group, and the tile of the first of them gathers and measures it. Members are
summed in input order, so the result is bitwise independent of the tiles.

The particles are sorted, linked and measured on the backend. Only groups and fragments reach the
host.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from addgals_gpu import defaults, progress
from addgals_gpu.arrays import (
    argsort_stable,
    validate_array,
    validate_box_size,
    validate_integer,
    validate_number,
)
from addgals_gpu.backend import Array, Backend, HostArray, convert_like, get_backend, to_host
from addgals_gpu.catalog import Catalog, Chunk, ChunkedCatalog
from addgals_gpu.density.neighbors import CoordinateSpace, validate_coordinate_size
from addgals_gpu.errors import InputError
from addgals_gpu.halos.catalogs import HALO_CATALOG_KIND, convert_to_halos, create_halo_catalog
from addgals_gpu.halos.particle_features import SphereCounter, measure_subgroups
from addgals_gpu.halos.properties import (
    PARTICLE_COLUMNS,
    SUBGROUP_COLUMNS,
    SUBGROUP_LINKING,
    add_grid_densities,
    measure_groups,
)
from addgals_gpu.simulation import (
    Halos,
    Particles,
    SnapshotReader,
    format_fof_definition,
    validate_snapshot,
)
from addgals_gpu.tiling.checkpoints import Record, concatenate_arrays
from addgals_gpu.tiling.layout import create_box_layout
from addgals_gpu.tiling.merge import get_empty_columns, merge_records, pack_rows
from addgals_gpu.tiling.partition import TiledParticles, partition_particles
from addgals_gpu.tiling.resources import format_bytes
from addgals_gpu.tiling.scheduler import ExecutionPlan, Scheduler, Task

_MIN_LINKING, _MAX_LINKING = 0.001, 0.9  # at the maximum, one group spans even a uniform box
_ROW_BYTES, _CHUNK_SIZE = 70, 1 << 18
_SPHERE_BYTES = 230  # of a group's records before its enclosed counts are added
_GROUPS_PER_PARTICLE = 0.06  # to be divided by min_members
_FRAGMENT_BYTES_PER_PARTICLE = 3  # in tiles of the default size
_BYTES_PER_MEMBER = 250  # while fragments are linked or joined
_RANK_COLUMN = "rank"  # sorts groups by decreasing member count, and then by first row
_TILE_SHIFT = 32  # a fragment's ID is its label, with its tile in the bits above


def friends_of_friends(
    position: Any,
    linking_length: float,
    *,
    box_size: float | None = None,
    backend: str | Backend = "auto",
) -> Array:
    """Return an int64 group label for each point, including isolated points.

    `position` has the shape (n, 3). Points at most `linking_length` apart, in the unit of
    `position`, are in the same group. Groups are numbered from 0 in the order of their first
    points. With `box_size`, space is a periodic cube. `backend` is ``"cpu"``, ``"gpu"`` or
    ``"auto"``.

    Distances are exact apart from float32 rounding, and the result is identical on every backend.
    """
    points = validate_array(position, "position", vectors=True, unit="Mpc/h")
    length = validate_number(linking_length, "the linking length", positive=True, unit="Mpc/h")
    period = validate_box_size(box_size) or 0.0
    space = CoordinateSpace(period, validate_coordinate_size(period, points), get_backend(backend))
    if len(points) == 0:
        return convert_like(position, np.empty(0, np.int64))
    max_length = 4 * space.size  # exceeds every separation, and as a period it wraps nothing
    squared_length = np.square(np.float32(min(length, max_length) * space.scale)).view(np.int32)
    with (
        progress.track_step(f"Linking {len(points):,} points", len(points)) as advance,
        space.backend.report_out_of_memory("fewer points, as find_groups does with tile_size"),
    ):
        if (coordinates := space.convert_coordinates(points, np.float32)) is None:
            coordinates = space.convert_coordinates(points, np.float64)
        labels = space.backend.load_kernels("groups").link_points(
            coordinates, (period or max_length) * space.scale, int(squared_length), advance
        )
        return convert_like(position, labels)


@dataclass(frozen=True)
class _GroupFinder:
    """The task functions of one tiled search."""

    tiles: TiledParticles
    header: Particles
    particle_count: int
    linking_length: float
    min_members: int
    backend: Backend
    counter: SphereCounter | None  # None without the particle features

    @property
    def _margin(self) -> float:
        """The linking length, with an allowance for rounding."""
        return self.linking_length * (1 + 1e-5) + 1e-12 * self.header.box_size

    @property
    def _columns(self) -> tuple[str, ...]:
        return ("position", "velocity") if self.header.has_velocities else ("position",)

    def _link_points(self, position: Array, scale: float = 1) -> Array:
        length, box_size = scale * self.linking_length, self.header.box_size
        return friends_of_friends(position, length, box_size=box_size, backend=self.backend)

    def _measure_groups(
        self,
        members: Record,
        labels: Array,
        sizes: Array,
        find_rows: Callable[[HostArray], HostArray],
    ) -> Record:
        """Return the record of the groups. `find_rows` maps rows of `members` to input rows."""
        sizes *= sizes >= self.min_members
        position, velocity, labels, sizes = (
            values if values is None else self.backend.asarray(values)
            for values in (members["position"], members.get("velocity"), labels, sizes)
        )
        columns, first, counts = measure_groups(
            position, velocity, labels, sizes, self.header, self.linking_length, self.backend
        )
        if self.counter is None:
            columns.pop("bound_fraction", None)
        else:
            rows = self.backend.xp.flatnonzero((sizes != 0)[labels])
            points = self.backend.xp.take(position, rows, axis=0)
            sublabels = self._link_points(points, SUBGROUP_LINKING)
            fractions = measure_subgroups(labels[rows], sublabels, self.backend) / counts
            columns.update(zip(SUBGROUP_COLUMNS, fractions.astype(np.float32), strict=True))
        bits = self.particle_count.bit_length()
        columns[_RANK_COLUMN] = find_rows(first) - (np.minimum(counts, 1 << 62 - bits) << bits)
        order = np.argsort(columns[_RANK_COLUMN])
        columns = {name: values[order] for name, values in columns.items()}
        spheres = self.counter.route_spheres(columns, counts[order]) if self.counter else {}
        return pack_rows(columns, _RANK_COLUMN) | spheres

    def link_tile(self, tile: int) -> Record:
        """Return the interior groups of `tile`, its fragments, and their points near a face."""
        tiles, grid, backend, xp = self.tiles, self.tiles.grid, self.backend, self.backend.xp
        labels = self._link_points(position := tiles.read_column(tile, "position", backend))
        sizes = backend.load_kernels("group_moments").count_members(labels)
        members = {"position": position}
        if self.header.has_velocities:
            members["velocity"] = tiles.read_column(tile, "velocity", backend)
        if len(grid) == 1:
            return self._measure_groups(members, labels, sizes, lambda rows: rows)
        chunks, starts, stops = tiles.read_chunk_ranges(tile)[:, :3].astype(np.int64).T
        chunk_rows = tiles.read_column(tile, "row", backend)

        def find_input_rows(rows: HostArray) -> HostArray:
            chunk = chunks[np.searchsorted((stops - starts).cumsum(), rows, side="right")]
            return chunk * tiles.chunk_size + to_host(chunk_rows[backend.asarray(rows)])

        half_size = grid.tile_size / 2 - self._margin
        edge_rows = xp.flatnonzero(~grid.is_in_cuboid(position, grid.get_centers(tile), half_size))
        edge_labels, is_fragment = labels[edge_rows], xp.zeros(len(sizes), bool)
        is_fragment[edge_labels] = True
        rows = xp.flatnonzero(is_fragment[labels])
        record = {name: to_host(values.take(rows, axis=0)) for name, values in members.items()} | {
            "row": find_input_rows(to_host(rows.astype(np.uint32))),
            "fragment": to_host(labels[rows]) | tile << _TILE_SHIFT,
            "member_count": np.array([len(rows)]),
            "edge_position": to_host(position.take(edge_rows, axis=0)),
            "edge_fragment": to_host(edge_labels) | tile << _TILE_SHIFT,
            "edge_size": to_host(sizes[edge_labels]),
        }
        sizes[edge_labels] = 0
        return record | self._measure_groups(members, labels, sizes, find_input_rows)

    def link_faces(self, tile: int) -> Record:
        """Return links across the faces of `tile`: a fragment, one linked to it, and its size."""
        tiles, grid, edges = self.tiles, self.tiles.grid, []
        center, half_size = grid.get_centers(tile), grid.tile_size / 2 + self._margin
        for other in grid.find_overlapping_tiles(center - half_size, center + half_size).tolist():
            if other >= tile and (name := tiles.get_record_name("groups", other)) in tiles.store:
                edge = [
                    tiles.store.get(name, f"edge_{c}") for c in ("position", "fragment", "size")
                ]
                is_near = grid.is_in_cuboid(edge[0], center, half_size)
                edges.append([values[is_near] for values in edge])
        position, fragments, sizes = map(concatenate_arrays, zip(*edges, strict=True))
        labels = self._link_points(position)
        partners = fragments[np.unique(labels, return_index=True)[1]][labels]
        is_linked = np.isin(labels, labels[partners != fragments])
        links = np.column_stack([fragments, partners, sizes])[is_linked]
        return {"links": np.unique(links, axis=0)}

    def join_groups(self, tile: int, fragments: HostArray, roots: HostArray) -> Record:
        """Return the groups whose first fragment, their root, is in `tile`.

        `fragments` ascend, and are the linked ones that lie in `tile` or have their `roots` there.
        """
        chunks, store = [], self.tiles.store
        for other in np.union1d(fragments >> _TILE_SHIFT, [tile]).tolist():
            name = self.tiles.get_record_name("groups", other)
            root = store.get(name, "fragment").copy()
            is_linked = np.isin(root, fragments)
            root[is_linked] = roots[np.searchsorted(fragments, root[is_linked])]
            is_local = root >> _TILE_SHIFT == tile
            chunk = {c: store.get(name, c)[is_local] for c in (*self._columns, "row")}
            chunks.append(chunk | {"root": root[is_local]})
        order = argsort_stable(concatenate_arrays(chunk["row"] for chunk in chunks))
        members = {c: concatenate_arrays(chunk[c] for chunk in chunks)[order] for c in chunks[0]}
        _, labels, sizes = np.unique(members["root"], return_inverse=True, return_counts=True)
        return self._measure_groups(members, labels, sizes, members["row"].take)


def _connect_fragments(links: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Return the fragments in `links` in ascending order, with their roots and their sizes."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    fragments, first, indices = np.unique(links[:, 0], return_index=True, return_inverse=True)
    pairs = indices, np.searchsorted(fragments, links[:, 1])
    graph = coo_array((np.ones(len(links), bool), pairs), shape=(len(fragments),) * 2)
    groups = connected_components(graph, directed=False)[1]
    return fragments, fragments[np.unique(groups, return_index=True)[1]][groups], links[first, 2]


def _join_across_tiles(
    scheduler: Scheduler, finder: _GroupFinder, occupied: Sequence[int]
) -> list[str]:
    """Measure the groups near the faces of the `occupied` tiles, and return their record names."""
    tiles, store = finder.tiles, scheduler.store
    member_counts = np.zeros(len(tiles.grid), np.int64)
    for tile in occupied:
        member_counts[tile] = store.get(tiles.get_record_name("groups", tile), "member_count")[0]

    def create_task(stage: str, tile: int, function: partial[Record]) -> Task:
        name, count = tiles.get_record_name(stage, tile), int(member_counts[tile])
        return Task(name, function, count + 1, _BYTES_PER_MEMBER * count)

    tasks = [create_task("faces", tile, partial(finder.link_faces, tile)) for tile in occupied]
    scheduler.run_tasks("Linking across faces", tasks)
    links = concatenate_arrays(store.get(task.name, "links") for task in tasks)
    fragments, roots, sizes = _connect_fragments(links)
    sources, targets = fragments >> _TILE_SHIFT, roots >> _TILE_SHIFT
    moved = np.flatnonzero(sources != targets)
    np.add.at(member_counts, targets[moved], sizes[moved])
    max_count = int(member_counts.max())
    if _BYTES_PER_MEMBER * max_count > scheduler.pool.budget.max_task_bytes:
        raise InputError(
            f"joining the groups of one tile, with {max_count:,} particles, needs "
            f"{format_bytes(_BYTES_PER_MEMBER * max_count)}; choose a shorter linking length, "
            "or raise --memory"
        )
    # A fragment is passed to the task of its target tile, and to that of its source tile.
    owners, rows = np.append(targets, sources[moved]), np.append(np.arange(len(roots)), moved)
    stops = np.bincount(owners, minlength=len(member_counts)).cumsum()
    by_tile = np.split(rows[np.lexsort((rows, owners))], stops[:-1])
    tasks = []
    for tile in occupied:
        function = partial(finder.join_groups, tile, fragments[by_tile[tile]], roots[by_tile[tile]])
        tasks.append(create_task("joined", tile, function))
    scheduler.run_tasks("Joining groups", tasks)
    return [task.name for task in tasks]


def plan_fof(
    particles: SnapshotReader,
    linking: float = defaults.LINKING,
    min_members: int = defaults.MIN_GROUP_MEMBERS,
    grid_densities: bool = False,
    tile_size: float | None = None,
    particle_features: bool = True,
) -> ExecutionPlan:
    """Validate the arguments of `find_groups`, and return its plan."""
    validate_snapshot(particles)
    linking = validate_number(linking, "the linking length")
    if not _MIN_LINKING <= linking <= _MAX_LINKING:
        raise InputError(
            f"the linking length is a fraction of the mean spacing, from {_MIN_LINKING} to "
            f"{_MAX_LINKING}, not {linking:g}"
        )
    min_members = validate_integer(min_members, "min_members", 1)
    if (count := len(particles)) == 0:
        raise InputError(f"{particles.source} contains no particles")
    layout, header = create_box_layout(particles, tile_size, 0), particles.header
    length = linking * particles.box_size / math.cbrt(count)
    settings = {"linking": linking, "linking_length": length, "min_members": min_members}
    attrs = {name: getattr(header, name) for name in ("box_size", "redshift", "particle_mass")}
    attrs |= {"cosmology": asdict(header.cosmology), "kind": HALO_CATALOG_KIND}
    attrs["mass_definition"] = format_fof_definition(linking)

    def convert_chunk(columns: Chunk) -> Halos:
        del columns[_RANK_COLUMN]
        return convert_to_halos(Catalog(columns, attrs))

    def run_stages(scheduler: Scheduler) -> ChunkedCatalog:
        tiles, store = layout.create_tiles(scheduler, "box"), scheduler.store
        partition_particles(scheduler, tiles, particles, with_rows=len(layout.grid) > 1)
        backend = scheduler.backend
        counter = SphereCounter(tiles, header, length, backend) if particle_features else None
        finder = _GroupFinder(tiles, header, count, length, min_members, backend, counter)
        loads = layout.estimate_tile_loads(scheduler, tiles, [0] * len(layout.grid))
        tasks = [
            Task(tiles.get_record_name("groups", tile), partial(finder.link_tile, tile), *load)
            for tile, load in loads.items()
        ]
        scheduler.run_tasks("Finding groups", tasks)
        if counter is None:
            tiles.release_particles()
        names = [task.name for task in tasks]
        if len(layout.grid) > 1:
            names += _join_across_tiles(scheduler, finder, list(loads))
        if counter is not None:
            names = counter.run_stages(scheduler, names, _RANK_COLUMN, loads)

        def iter_halos() -> Iterator[Halos]:
            return map(convert_chunk, merge_records(store, names, _RANK_COLUMN, _CHUNK_SIZE))

        row_count = sum(int(store.get(name, "count")[0]) for name in names)
        schema = convert_chunk(get_empty_columns(store, names[0]))
        catalog = create_halo_catalog(schema, row_count, iter_halos, {"settings": settings})
        if grid_densities:
            halos = add_grid_densities(convert_to_halos(catalog.collect()))
            return create_halo_catalog(halos, row_count, lambda: [halos], {"settings": settings})
        return catalog

    files, group_count = particles.streamed_files, _GROUPS_PER_PARTICLE * count / min_members
    row_bytes = _ROW_BYTES + 4 * len(PARTICLE_COLUMNS) * particle_features
    estimate = layout.estimate_resources(
        len(layout.grid),
        group_count,
        row_bytes,
        is_streamed=bool(files),
        has_galaxies=False,
        column_bytes=4 + 12 * particles.has_velocities,
        key_bytes=0,
    )
    group_bytes = row_bytes + _SPHERE_BYTES * particle_features
    checkpoint_bytes = group_count * group_bytes + count * _FRAGMENT_BYTES_PER_PARTICLE
    estimate = estimate._replace(scratch_bytes=estimate.scratch_bytes + checkpoint_bytes)
    fingerprint = {
        "the command": "fof",
        "the particles": particles,
        "linking": linking,
        "min_members": min_members,
        "grid_densities": grid_densities,
        "particle_features": particle_features,
        "tile_size": layout.grid,
    }
    return ExecutionPlan([estimate], fingerprint, files, run_stages)
