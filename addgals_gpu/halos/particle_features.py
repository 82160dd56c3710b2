"""Features of a group that need particles: the counts in spheres around it, and its subgroups.

A sphere can overlap any number of tiles. Each of them counts its own particles in the sphere, and
the integer counts are added, so the result is independent of the tiles and needs no margins.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray, to_host
from addgals_gpu.halos.membership import SphereIndex
from addgals_gpu.halos.properties import (
    BOUND_COLUMNS,
    ENCLOSED_COLUMNS,
    RADIAL_COLUMN,
    SPHERE_RADII,
    get_escape_factor,
)
from addgals_gpu.simulation import Particles
from addgals_gpu.tiling.checkpoints import Record, Segment
from addgals_gpu.tiling.merge import pack_rows
from addgals_gpu.tiling.partition import TiledParticles
from addgals_gpu.tiling.scheduler import Scheduler, Task

_SOFTENING = 0.3  # in group radii: a Plummer potential close to that of an NFW halo with c = 5
_CELL_SIZE = 7.5  # in linking lengths
_BYTES_PER_SPHERE = 800.0


def measure_subgroups(labels: Array, sublabels: Array, backend: Backend) -> HostArray:
    """Return the sizes of the two largest subgroups of each of `labels`, with shape (2, groups).

    Points with equal `sublabels` form a subgroup, and have equal `labels`.
    """
    xp, sizes = backend.xp, backend.load_kernels("group_moments").count_members(sublabels)
    parents = xp.empty(len(sizes), np.int64)
    parents[sublabels] = labels
    keys = xp.concatenate([xp.full(1, -1), xp.sort(parents << 32 | sizes), xp.full(1, -1)])
    parents, sizes = keys >> 32, keys & 2**32 - 1
    last = xp.flatnonzero(parents[:-1] != parents[1:])[1:]
    return to_host(xp.stack([sizes[last], sizes[last - 1] * (parents[last - 1] == parents[last])]))


@dataclass(frozen=True)
class SphereCounter:
    """The task functions that add the enclosed counts to the records of groups."""

    tiles: TiledParticles
    header: Particles
    linking_length: float
    backend: Backend

    def _compute_outer_radii(self, member_counts: HostArray) -> HostArray:
        """Return the largest of `SPHERE_RADII` in Mpc/h. Their unit is at 9 / (2π b³) × mean."""
        return SPHERE_RADII[-1] * self.linking_length * np.cbrt(member_counts / 6)

    def route_spheres(self, columns: dict[str, HostArray], member_counts: HostArray) -> Record:
        """Return a row for each pair of a group in `columns` and a tile that its sphere overlaps.

        The rows are sorted by tile, and have the group's member count, position and velocity.
        """
        grid, position = self.tiles.grid, columns["position"]
        radii = self._compute_outer_radii(member_counts)[:, None] + 1e-6 * grid.extent
        first, last = np.floor(np.array([position - radii, position + radii]) / grid.tile_size)
        widths = np.minimum(last - first + 1, grid.tiles_per_axis).astype(np.int64)
        pair_counts = widths.prod(axis=1)
        groups = np.repeat(np.arange(len(position)), pair_counts)
        index = np.arange(len(groups)) - (pair_counts.cumsum() - pair_counts)[groups]
        tiles = np.zeros(len(groups), np.int64)
        for axis in range(3):
            index, offset = np.divmod(index, widths[groups, axis])
            cell = (first[groups, axis].astype(np.int64) + offset) % grid.tiles_per_axis
            tiles = tiles * grid.tiles_per_axis + cell
        groups = groups[np.argsort(tiles, kind="stable")]
        velocity = columns.get("velocity", np.zeros_like(position))
        return {
            "member_counts": member_counts,
            "spheres": np.column_stack([member_counts, position, velocity])[groups],
            "sphere_groups": groups,
            "sphere_tiles": np.column_stack(np.unique(tiles, return_counts=True)),
        }

    def count_tile(self, tile: int, segments: Sequence[Segment]) -> Record:
        """Return the shell counts of the particles of `tile`, for the spheres in `segments`."""
        backend, header, xp = self.backend, self.header, self.backend.xp
        spheres = self.tiles.store.read_segments(segments, "spheres")
        radii = self._compute_outer_radii(spheres[:, 0])
        cell_size = _CELL_SIZE * self.linking_length
        index = SphereIndex(spheres[:, 1:4], radii, header.box_size, backend, cell_size)
        position = self.tiles.read_column(tile, "position", backend)
        velocity = xp.empty((0, 3), np.float32)
        if header.has_velocities:
            velocity = self.tiles.read_column(tile, "velocity", backend)
        strength = get_escape_factor(header) * spheres[:, 0]
        potentials = [
            spheres[:, 4:],
            np.square(strength),
            np.square(_SOFTENING / SPHERE_RADII[-1] * radii),
            strength / 2 * radii / SPHERE_RADII[-1],  # L² of a circular orbit at the group's radius
        ]
        edges = np.square(np.divide(SPHERE_RADII[:-1], SPHERE_RADII[-1]))
        arrays = position, velocity, np.column_stack(potentials), edges
        counts = backend.load_kernels("spheres").count_in_shells(
            *(xp.ascontiguousarray(backend.asarray(values)) for values in arrays), index.lists
        )
        return {"counts": to_host(counts)}

    def add_counts(self, name: str, key: str, sources: Sequence[tuple[int, Segment]]) -> Record:
        """Return the record `name`, sorted by `key`, with the counts of all tiles as columns.

        Each of `sources` is a first row of the record's spheres, and the segment of their counts.
        """
        store = self.tiles.store
        rows, groups = store.get(name, "rows"), store.get(name, "sphere_groups")
        counts = np.zeros((len(rows), len(SPHERE_RADII), 3), np.int64)
        for start, segment in sources:
            tile_counts = store.read_segments([segment], "counts")
            counts[groups[start : start + len(tile_counts)]] += tile_counts
        unbound, bound, radial = counts.cumsum(axis=1).T
        bound += radial
        enclosed = {ENCLOSED_COLUMNS[r]: unbound[i] + bound[i] for i, r in enumerate(SPHERE_RADII)}
        if self.header.has_velocities:
            enclosed |= {c: bound[SPHERE_RADII.index(r)] for r, c in BOUND_COLUMNS.items()}
            enclosed[RADIAL_COLUMN] = radial[-1]
        member_counts = store.get(name, "member_counts")
        ratios = {c: (values / member_counts).astype(np.float32) for c, values in enclosed.items()}
        return pack_rows({c: rows[c] for c in rows.dtype.names or ()} | ratios, key)

    def run_stages(
        self,
        scheduler: Scheduler,
        names: Sequence[str],
        key: str,
        loads: dict[int, tuple[int, float]],
    ) -> list[str]:
        """Add the counts to the records `names`, which ascend in `key`, and return the new names.

        `loads` has the particle count and peak bytes of each occupied tile.
        """
        store, sum_tasks = scheduler.store, []
        segments, sphere_counts = defaultdict[int, list[Segment]](list), dict.fromkeys(loads, 0)
        count_names = {tile: self.tiles.get_record_name("shells", tile) for tile in loads}
        for name in names:
            start, sources = 0, []
            for tile, count in store.get(name, "sphere_tiles").tolist():
                if tile in loads:
                    segments[tile].append((name, start, start + count))
                    offset = sphere_counts[tile]
                    sources.append((start, (count_names[tile], offset, offset + count)))
                    sphere_counts[tile] += count
                start += count
            function = partial(self.add_counts, name, key, sources)
            memory = _BYTES_PER_SPHERE * start
            sum_tasks.append(Task(f"{name}-features", function, start + 1, memory))
        count_tasks = []
        for tile in sorted(segments):
            function, (size, memory) = partial(self.count_tile, tile, segments[tile]), loads[tile]
            memory = max(memory, memory / 2 + _BYTES_PER_SPHERE * sphere_counts[tile])
            count_tasks.append(Task(count_names[tile], function, size, memory))
        scheduler.run_tasks("Counting particles around groups", count_tasks)
        self.tiles.release_particles()
        scheduler.run_tasks("Adding the counts", sum_tasks)
        return [task.name for task in sum_tasks]
