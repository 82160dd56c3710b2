"""A lightcone as a view of snapshots: its particles are computed from theirs, and never stored."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import progress
from addgals_gpu.arrays import validate_integer
from addgals_gpu.backend import CPU_BACKEND, Backend, HostArray
from addgals_gpu.catalog import Chunk, rechunk_rows
from addgals_gpu.simulation import CHUNK_ROWS, ParticleChunk, ParticleReader, SnapshotReader
from addgals_gpu.sky.regions import LightconeReader, Region
from addgals_gpu.sky.replication import Replication

_BLOCK_SIZE = 1 << 21  # rows of a snapshot; it determines the order of the lightcone's rows


class SnapshotShell(NamedTuple):
    """A snapshot, the copies of its box that fill its shell, and the IDs of their particles."""

    snapshot: SnapshotReader
    replication: Replication
    first_id: int

    def get_first_ids(self) -> HostArray:
        """Return the ID of the snapshot's first row in each copy. The other rows follow it."""
        copies = np.arange(len(self.replication.copies), dtype=np.int64)
        return self.first_id + self.snapshot.count * copies

    def iter_block(
        self, start: int, velocities: bool, copies: range | None = None
    ) -> Iterator[tuple[int, Chunk]]:
        """Yield chunks of the `copies` of the snapshot's block at row `start`, with their copy."""
        block = self.snapshot.read(start, start + _BLOCK_SIZE, velocities=velocities)
        first_ids = self.get_first_ids() + start
        pieces = self.replication.place_copies(block.position, block.velocity, copies=copies)
        for copy, rows, position, velocity in pieces:
            columns = {"id": rows + first_ids[copy], "position": position}
            yield copy, columns if velocity is None else columns | {"velocity": velocity}


class LightconeView(LightconeReader):
    """The rows that ``addgals lightcone`` would write for `region`, in the same order.

    `chunks` reads each snapshot once. `count` and `read_range` need the number of rows in each
    copy, which takes one more pass on first use.
    """

    shells: tuple[SnapshotShell, ...]

    def __init__(self, region: Region, pairs: Sequence[tuple[SnapshotReader, Replication]]) -> None:
        shells, first_id, first = [], 0, pairs[0][0]
        for snapshot, replication in pairs:
            shells.append(SnapshotShell(snapshot, replication, first_id))
            first_id += snapshot.count * len(replication.copies)
        vars(self).update(
            shells=tuple(shells),
            region=region,
            particle_mass=first.particle_mass,
            cosmology=first.cosmology,
            has_velocities=first.has_velocities,
            files=tuple(file for snapshot, _ in pairs for file in snapshot.files),
            shell_edges=tuple(replication.shell.near for _, replication in pairs[1:]),
            shell_redshifts=tuple(snapshot.redshift for snapshot, _ in pairs),
            simulation_box_size=float(first.box_size),
            mean_density=first.count * first.particle_mass / first.box_size**3,
            rotation_seed=pairs[0][1].realization.seed,
        )

    def with_region(self, region: Region, *, is_exact: bool = True) -> "LightconeView":
        """Return the same realisation in another `region`, with other IDs.

        The first and the last snapshot fill whatever lies beyond this view's joins. Unless
        `is_exact`, the rows include some around `region`, which is much faster for a narrow one.
        """
        bounds, pairs = [-math.inf, *(self.shell_edges or ()), math.inf], []
        for (snapshot, source, _), near, far in zip(self.shells, bounds, bounds[1:], strict=False):
            if near < region.far + region.buffer and far > region.near - region.buffer:
                shell = source.shell._replace(near=near, far=far)
                replication = Replication(
                    region, shell, snapshot.box_size, source.realization, is_exact=is_exact
                )
                replication.compute_anchors = source.compute_anchors
                pairs.append((snapshot, replication))
        return LightconeView(region, pairs)

    @cached_property
    def _block_offsets(self) -> list[tuple[SnapshotShell, int, HostArray]]:
        """Each block's shell and start, and the lightcone's row at the bounds of its copies."""
        blocks, row_count = [], 0
        for shell in self.shells:
            for start in range(0, shell.snapshot.count, _BLOCK_SIZE):
                counts = np.zeros(len(shell.replication.copies), np.int64)
                for copy, columns in shell.iter_block(start, velocities=False):
                    counts[copy] += len(columns["id"])
                blocks.append((shell, start, np.append(0, counts.cumsum()) + row_count))
                row_count += int(counts.sum())
        return blocks

    @cached_property
    def count(self) -> int:
        """The number of rows, which reads the positions of all snapshots."""
        return int(self._block_offsets[-1][2][-1])

    @property
    def simulation(self) -> ParticleReader:
        """The nearest snapshot."""
        return self.shells[0].snapshot

    @property
    def fingerprint(self) -> Any:
        """The region, and each snapshot's header and copies."""
        shells = [(shell.snapshot, shell.replication.copies) for shell in self.shells]
        return self.region.to_attrs(self.cosmology), self.shell_edges, shells

    @property
    def streamed_files(self) -> tuple[Path, ...]:
        """The files of the snapshots that are not in memory."""
        return tuple(file for shell in self.shells for file in shell.snapshot.streamed_files)

    def estimate_count(self, region: Region) -> int:
        """Return the number of particles in `region` at the mean density."""
        snapshot = self.shells[0].snapshot
        return round(snapshot.count * region.volume / snapshot.box_size**3)

    def iter_columns(self, *, velocities: bool = True) -> Iterator[Chunk]:
        """Yield all rows in chunks of any size, with or without `velocities`."""
        for shell in self.shells:
            count = shell.snapshot.count
            title = f"Placing the snapshot at z = {shell.snapshot.redshift:.3g}"
            with progress.track_step(title, count) as advance:
                for start in range(0, count, _BLOCK_SIZE):
                    yield from (columns for _, columns in shell.iter_block(start, velocities))
                    advance(min(_BLOCK_SIZE, count - start))

    def chunks(self, rows: int = CHUNK_ROWS, *, velocities: bool = True) -> Iterator[ParticleChunk]:
        """Iterate over all particles in order, `rows` at a time, with or without `velocities`."""
        columns = self.iter_columns(velocities=velocities)
        return (
            ParticleChunk(chunk["position"], chunk.get("velocity"), chunk["id"])
            for chunk in rechunk_rows(columns, validate_integer(rows, "rows", 1))
        )

    def read_range(
        self, start: int, stop: int, *, velocities: bool = True, backend: Backend = CPU_BACKEND
    ) -> ParticleChunk:
        """Return the rows from `start` up to `stop`, computing only the copies that have them."""
        out = self._allocate_columns(stop - start, np, velocity=velocities)
        for shell, block_start, offsets in self._block_offsets:
            copies = np.flatnonzero((offsets[:-1] < stop) & (offsets[1:] > start))
            if not len(copies):
                continue
            row, copy_range = int(offsets[copies[0]]) - start, range(copies[0], copies[-1] + 1)
            for _, columns in shell.iter_block(block_start, velocities, copy_range):
                first, row = row, row + len(columns["id"])
                low, high = np.clip([first, row], 0, stop - start)
                for name, values in out.items():
                    values[low:high] = columns[name][low - first : high - first]
        return ParticleChunk(out["position"], out.get("velocity"), out["id"]).to_backend(backend)
