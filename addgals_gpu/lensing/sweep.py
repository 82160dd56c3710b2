"""Lens a catalogue in one sweep of the planes, with only one plane's sources in memory.

Each chunk of sources is stored in order of plane. A plane takes its segment of every chunk, and its
results are one checkpoint. The chunks are then gathered from those, in their original order.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Chunk, concatenate_chunks, rechunk_rows
from addgals_gpu.lensing.plane import Plane
from addgals_gpu.lensing.tracing import RayTracer
from addgals_gpu.sky.coordinates import compute_radii
from addgals_gpu.tiling.checkpoints import CheckpointStore

_BATCH_SIZE = 1 << 20
_CHECKPOINT_SECONDS = 30.0  # between two checkpoints of the rays, at least
_CHECKPOINT_COST_RATIO = 20  # and this many times as long as the previous one took


class MapRequest(NamedTuple):
    """The convergence of sources at `distance`, in the directions that `iter_directions` yields."""

    distance: float
    iter_directions: Callable[[], Iterable[HostArray]]


class PlaneSweep(NamedTuple):
    """The records of one sweep. It is picklable if `store` is."""

    store: CheckpointStore
    prefix: str
    bounds: HostArray  # the distances between the planes

    def _find_planes(self, distance: HostArray | float) -> HostArray:
        return np.asarray(np.searchsorted(self.bounds, distance, "right"), np.uint16)

    def _get_name(self, kind: str, index: int = 0) -> str:
        return f"{self.prefix}-{kind}-{index}"

    def store_sources(self, positions: Iterable[HostArray]) -> None:
        """Store each chunk of `positions` in order of plane."""
        counts = [np.zeros(len(self.bounds) + 1, np.int64)]
        for index, position in enumerate(positions):
            planes = self._find_planes(compute_radii(position))
            order = np.argsort(planes, kind="stable").astype(np.int32)
            record = {"position": position.take(order, axis=0), "order": order}
            self.store.put(self._get_name("sources", index), record, is_checkpoint=False)
            counts.append(np.bincount(planes, minlength=len(counts[0])))
        # Row i is where chunk i starts in the results of each plane.
        record = {"starts": np.cumsum(counts, axis=0)}
        self.store.put(self._get_name("index"), record, is_checkpoint=False)

    def _iter_sources(self, counts: HostArray, plane_index: int) -> Iterator[Chunk]:
        """Yield the sources of a plane, given the `counts` by chunk and plane."""
        for index in np.flatnonzero(counts[:, plane_index]).tolist():
            start, count = int(counts[index, :plane_index].sum()), int(counts[index, plane_index])
            segment = self._get_name("sources", index), start, start + count
            yield {"position": self.store.read_segments([segment], "position")}

    def trace_planes(
        self,
        create_tracer: Callable[[HostArray | None], RayTracer],
        iter_planes: Callable[[int], Generator[Plane]],
        alignment_amplitude: float,
        maps: Sequence[MapRequest],
    ) -> None:
        """Store the missing results of the sources and the `maps`, from the last checkpoint on.

        `create_tracer` takes the rays' state, and `iter_planes` the index of the first plane.
        """
        store, state_name = self.store, self._get_name("rays")
        counts = np.diff(store.get(self._get_name("index"), "starts"), axis=0)
        # The plane at which each missing record is computed:
        pending = {self._get_name("plane", i): i for i in np.flatnonzero(counts.any(0)).tolist()}
        for index, request in enumerate(maps):
            pending[self._get_name("map", index)] = int(self._find_planes(request.distance))
        if not (pending := {name: i for name, i in pending.items() if name not in store}):
            return
        start = int(store.get(state_name, "start")) if state_name in store else 0
        if start > min(pending.values()):  # an earlier record was damaged, and has been removed
            start = 0
        tracer = create_tracer(store.get(state_name, "state") if start else None)
        stop, checkpoint_time = max(pending.values()) + 1, time.monotonic() + _CHECKPOINT_SECONDS
        with (
            closing(iter_planes(start)) as planes,
            progress.track_step("Tracing rays", stop - start) as advance,
        ):
            for index in range(start, stop):
                plane = next(planes)
                if (name := self._get_name("plane", index)) in pending:
                    batches = rechunk_rows(self._iter_sources(counts, index), _BATCH_SIZE)
                    results = (
                        tracer.lens_sources(
                            batch["position"], plane, alignment_amplitude=alignment_amplitude
                        )
                        for batch in batches
                    )
                    store.put(name, concatenate_chunks(results))
                for map_index, (distance, iter_directions) in enumerate(maps):
                    if pending.get(name := self._get_name("map", map_index)) == index:
                        values = [
                            tracer.compute_convergence(directions, distance, plane)
                            for directions in iter_directions()
                        ]
                        store.put(name, {"kappa": np.concatenate(values)})
                if index + 1 < stop:
                    tracer.advance(plane)
                    if (now := time.monotonic()) >= checkpoint_time:
                        store.put(state_name, {"state": tracer.state, "start": np.array(index + 1)})
                        store.release([state_name])  # the tracer modifies that array
                        wait = _CHECKPOINT_COST_RATIO * (time.monotonic() - now)
                        checkpoint_time = now + max(_CHECKPOINT_SECONDS, wait)
                del plane  # before the next one is solved
                advance(1)
        store.delete([state_name])

    def read_map(self, index: int) -> HostArray:
        """Return the convergence of the map `index`."""
        return self.store.get(self._get_name("map", index), "kappa")

    def read_chunk(self, index: int, columns: Iterable[str]) -> Chunk:
        """Return the results `columns` of chunk `index`, and its unlensed ``position``."""
        starts, stops = self.store.read_segments(
            [(self._get_name("index"), index, index + 2)], "starts"
        ).tolist()
        segments = [
            (self._get_name("plane", plane_index), start, stop)
            for plane_index, (start, stop) in enumerate(zip(starts, stops, strict=True))
            if start < stop
        ]
        chunk = {name: self.store.read_segments(segments, name) for name in columns}
        chunk["position"] = self.store.get(self._get_name("sources", index), "position")
        order = self.store.get(self._get_name("sources", index), "order")
        rows = np.empty(len(order), np.intp)
        rows[order] = np.arange(len(order))
        return {name: values.take(rows, axis=0) for name, values in chunk.items()}
