"""Read the particles of a lightcone once, and sort them by shell."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import Array, to_host
from addgals_gpu.catalog import rechunk_rows
from addgals_gpu.lensing.plan import MatterSource, PlanePlan
from addgals_gpu.simulation import CHUNK_ROWS
from addgals_gpu.sky.coverage import draw_sample_rows
from addgals_gpu.sky.footprints import FULL_SKY
from addgals_gpu.sky.layers import LayerIndex
from addgals_gpu.sky.view import LightconeView
from addgals_gpu.tiling.checkpoints import CheckpointStore, Segment

_SAMPLE_SIZE = 1 << 20  # of the particles from which a file's mean density is measured
_MAX_POWER = 3e4  # (Mpc/h)³; over a volume, it bounds the variance of the matter density
_MAX_DEVIATIONS = 4
_RELATIVE_MARGIN = 1e-6  # exceeds the rounding of a float32 distance

_log = logging.getLogger(__name__)


class ShellParticles:
    """The positions of the particles of `source`, on the backend of `plan`.

    `mean_density` is final once the first shell is complete.
    """

    def __init__(self, plan: PlanePlan, source: MatterSource, store: CheckpointStore) -> None:
        self._plan, self.source, self._store = plan, source, store
        self.mean_density = source.mean_density

    def _place_view(self, view: LightconeView, near: float, far: float) -> Iterator[Array]:
        """Yield at least the particles of the source's coverage from `near` to `far`."""
        # A buffer also extends in distance, where no particles are required.
        inset = min(self.source.coverage.buffer, (far - near) / 3) - _RELATIVE_MARGIN * far
        region = replace(self.source.coverage, near=near and near + inset, far=far - inset)
        columns = view.with_region(region, is_exact=False).iter_columns(velocities=False)
        for chunk in rechunk_rows(({"position": c["position"]} for c in columns), CHUNK_ROWS):
            yield self._plan.backend.asarray(chunk["position"])

    def _read_file(self) -> Iterator[Array]:
        """Yield all particles of the source, and then validate its mean density."""
        reader, backend = self.source.reader, self._plan.backend
        stride, inside_count = len(reader) // _SAMPLE_SIZE + 1, 0
        starts = range(0, len(reader), CHUNK_ROWS)
        ranges = [(start, min(start + CHUNK_ROWS, len(reader))) for start in starts]
        chunks = reader.iter_ranges(ranges, velocities=False, ids=False, backend=backend)
        with progress.track_step("Reading the lensing particles", len(reader)) as advance:
            for start, (position, _, _) in zip(starts, chunks, strict=True):
                rows = backend.asarray(draw_sample_rows(start, len(position), stride))
                sample = to_host(position.take(rows, axis=0))
                inside_count += int(np.count_nonzero(reader.region.contains(sample)))
                yield position.astype(np.float32, copy=False)
                advance(len(position))
        self._update_mean_density(inside_count, stride)

    def _update_mean_density(self, sample_count: int, stride: int) -> None:
        """Use the measured density if no cosmic variance explains its offset from the mean."""
        reader, volume = self.source.reader, self.source.reader.region.volume
        expected_count = self.mean_density * volume / (stride * reader.particle_mass)
        ratio = sample_count / expected_count
        if abs(ratio - 1) > _MAX_DEVIATIONS * math.sqrt(_MAX_POWER / volume + 1 / expected_count):
            _log.warning(
                f"the particles of {reader.source} have {ratio:.4g} times the cosmology's mean "
                "density, so their own mean is subtracted from the lens planes; check the "
                "particle mass"
            )
            self.mean_density *= ratio

    def _iter_sorted(self, shells: range) -> Iterator[tuple[Array, list[tuple[int, int, int]]]]:
        """Yield chunks of positions in order of shell, and each shell's index, start and stop."""
        edges, reader = self._plan.edges[shells.start : shells.stop + 1], self.source.reader
        layer_index = LayerIndex(FULL_SKY, edges, self._plan.backend)
        chunks = (
            self._place_view(reader, edges[0], edges[-1])
            if isinstance(reader, LightconeView)
            else self._read_file()
        )
        for position in chunks:
            rows, counts = layer_index.sort_by_slice(layer_index.locate_positions(position))
            stops = counts.cumsum()
            bounds = zip(shells, (stops - counts).tolist(), stops.tolist(), strict=True)
            if len(rows):
                yield position.take(rows, axis=0), [(i, a, b) for i, a, b in bounds if a < b]

    def iter_unordered(self, shells: range) -> Iterator[tuple[int, Array]]:
        """Yield the index of one of `shells` and a chunk of its positions, as they are read."""
        for position, bounds in self._iter_sorted(shells):
            yield from ((index, position[start:stop]) for index, start, stop in bounds)

    def iter_by_shell(self, shells: range) -> Iterator[tuple[int, Iterator[Array]]]:
        """Store all particles of `shells`, and then yield each index and its chunks of positions.

        A record is deleted once its last shell has been read.
        """
        store, last_shells = self._store, {}
        segments: dict[int, list[Segment]] = {index: [] for index in shells}
        try:
            for chunk_index, (position, bounds) in enumerate(self._iter_sorted(shells)):
                store.delete([name := f"lens-particles-{chunk_index}"])  # of an interrupted run
                store.put(name, {"position": position}, is_checkpoint=False)
                last_shells[name] = bounds[-1][0]
                for index, start, stop in bounds:
                    segments[index].append((name, start, stop))
            for index in shells:
                yield index, self._iter_segments(segments[index])
                store.delete([name for name, last in last_shells.items() if last == index])
        finally:
            store.delete(last_shells)

    def _iter_segments(self, segments: list[Segment]) -> Iterator[Array]:
        """Yield the positions of `segments`, joined into chunks."""
        sizes = np.array([stop - start for _, start, stop in segments], np.int64)
        chunk_indices = (sizes.cumsum() - sizes) // CHUNK_ROWS
        for chunk_index in np.unique(chunk_indices):
            group = [segments[i] for i in np.flatnonzero(chunk_indices == chunk_index)]
            yield self._store.read_segments(group, "position", self._plan.backend)
