"""Run the passes of stages over a catalogue: streamed in this process, or as a run's tasks.

Each stage with a global table or a selection takes one pass. All stages then compute their columns
in one more pass, while the catalogue is read.
"""

import functools
import itertools
import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import Backend
from addgals_gpu.catalog import (
    DEFAULT_CHUNK_SIZE,
    Chunk,
    ChunkedCatalog,
    get_record_dtype,
    get_row_count,
    rechunk_rows,
    slice_chunks,
)
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.simulation import Halos
from addgals_gpu.stages.base import (
    SELECTED,
    CatalogExtent,
    CatalogStage,
    Summary,
    SweepResults,
    SweepStage,
)
from addgals_gpu.stages.chain import StageChain, find_selected_rows
from addgals_gpu.stages.registry import STAGES
from addgals_gpu.tiling.checkpoints import CheckpointStore, Record, compute_digest
from addgals_gpu.tiling.memory_store import MemoryStore
from addgals_gpu.tiling.resources import MemoryBudget
from addgals_gpu.tiling.scheduler import ExecutionPlan, Scheduler, Task
from cpu_fallback.threads import get_thread_count, map_in_threads

_TASK_CHUNK_SIZE = DEFAULT_CHUNK_SIZE  # independent of memory, which a resumed run may change
_ACCUMULATE_CHUNK_SIZE = 2 * DEFAULT_CHUNK_SIZE  # that pass reads few columns
_MAX_SPOOL_MEMORY = 1 << 24  # bytes of each spooled column
_INPUT_PREFIX = "stage-input"
_ACCUMULATED_BYTES = 8  # an estimate for each row and stage: its stored columns and summaries
_SWEEP_COPIES = 3  # of a sweep's outputs: about its sorted input, and its results in both orders


class _ColumnSpool:
    """Per-row columns between the two passes, in unnamed files of `directory` or in memory."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._files: dict[str, tuple[tempfile.SpooledTemporaryFile[bytes], np.dtype]] = {}

    def write_rows(self, chunk: Chunk, first_row: int) -> None:
        """Store the rows of `chunk`, which start at `first_row`."""
        with prefix_errors(f"cannot write to {self._directory}", OSError):
            for name, values in chunk.items():
                if name not in self._files:
                    max_size = _MAX_SPOOL_MEMORY if self._directory else 0  # 0 is unlimited
                    file = tempfile.SpooledTemporaryFile(max_size, dir=str(self._directory))  # noqa: SIM115
                    weakref.finalize(self, file.close)
                    self._files[name] = file, np.dtype((values.dtype, values.shape[1:]))
                file, dtype = self._files[name]
                file.seek(first_row * dtype.itemsize)
                file.write(np.ascontiguousarray(values).data)

    def read_rows(self, rows: slice) -> Chunk:
        """Return `rows` of every column. Rows that were not written are zero."""
        chunk = {}
        for name, (file, dtype) in self._files.items():
            chunk[name] = np.zeros(rows.stop - rows.start, dtype)
            file.seek(rows.start * dtype.itemsize)
            file.readinto(chunk[name].data)
        return chunk


def _count_dropped_rows(columns: Chunk, earlier: Sequence[Chunk]) -> int:
    """Return how many rows a stage's `columns` drop, of those that the `earlier` ones select."""
    if SELECTED not in columns:
        return 0
    rows = find_selected_rows(earlier)
    return len(columns[SELECTED] if rows is None else rows) - int(columns[SELECTED].sum())


class _StreamedStages(NamedTuple):
    """A `chain` on a `source` that is read once for each pass, with a spool for each stage."""

    chain: StageChain
    source: ChunkedCatalog
    spools: tuple[_ColumnSpool, ...]
    row_count: int

    def read_chunks(self, columns: Sequence[str], chunk_size: int) -> Iterator[Chunk]:
        """Yield the chain's output `columns`."""
        for rows, chunk in self.source.enumerate_chunks(
            self.chain.list_inputs(columns), chunk_size
        ):
            stored = [spool.read_rows(rows) for spool in self.spools]
            if get_row_count(
                chunk := self.chain.transform_chunk(chunk, stored, rows.start, columns)
            ):
                yield chunk

    def to_chunked(self) -> ChunkedCatalog:
        """Return the chain's output."""
        return ChunkedCatalog(self.chain.schema, self.row_count, self.read_chunks)

    def append_stage(
        self,
        stage: CatalogStage,
        halos: Sequence[Halos],
        spool: _ColumnSpool,
        store: CheckpointStore,
    ) -> "_StreamedStages":
        """Prepare `stage`, and run its accumulate pass."""
        chain, row_count = self.chain.append_stage(stage, self.to_chunked(), halos), self.row_count

        def iter_summaries(inputs: list[str]) -> Iterator[Summary]:
            nonlocal row_count
            with progress.track_step(stage.accumulate_title, self.source.row_count) as advance:
                for rows, chunk in self.source.enumerate_chunks(inputs, _ACCUMULATE_CHUNK_SIZE):
                    stored = [earlier.read_rows(rows) for earlier in self.spools]
                    columns, summaries = chain.accumulate_chunk(chunk, stored, rows.start)
                    spool.write_rows(columns, rows.start)
                    row_count -= _count_dropped_rows(columns, stored)
                    yield from summaries
                    advance(rows.stop - rows.start)

        def iter_sweep_summaries(read_results: SweepResults) -> Iterator[Summary]:
            nonlocal row_count
            assert row_count == self.source.row_count, "an earlier stage selects rows"
            starts = range(0, row_count, _TASK_CHUNK_SIZE)
            batches = itertools.batched(range(len(starts)), get_thread_count())  # bounds the memory
            results = (result for b in batches for result in map_in_threads(read_results, b))
            for start, (columns, summary) in zip(starts, results, strict=True):
                spool.write_rows(columns, start)
                row_count -= _count_dropped_rows(columns, ())
                yield summary

        if isinstance(stage, SweepStage):
            prefix = f"stage-{stage.fingerprint}"
            results = stage.sweep(self.to_chunked(), _TASK_CHUNK_SIZE, store, prefix)
            chain = chain.finalize_tables(iter_sweep_summaries(results))
        elif stage.accumulate_columns:
            chain = chain.finalize_tables(iter_summaries(chain.list_accumulate_inputs()))
        return _StreamedStages(chain, self.source, (*self.spools, spool), row_count)


def apply_stages(
    stages: Sequence[CatalogStage],
    catalog: ChunkedCatalog,
    backend: Backend,
    halos: Sequence[Halos] = (),
    spool_directory: Path | None = None,
    store: CheckpointStore | None = None,
) -> ChunkedCatalog:
    """Run the accumulate passes of `stages`, and return `catalog` transformed as it is read.

    Only the per-row columns of those passes are stored: in `spool_directory`, or else in memory.
    A `SweepStage` has its records in `store`, by default in memory.
    """
    result = _StreamedStages(StageChain(catalog.schema, backend), catalog, (), catalog.row_count)
    for stage in stages:
        spool = _ColumnSpool(spool_directory)
        result = result.append_stage(stage, halos, spool, store or MemoryStore())
    return result.to_chunked()


def _store_catalog(catalog: ChunkedCatalog, store: CheckpointStore) -> list[range]:
    """Read `catalog` at most once into records of `_TASK_CHUNK_SIZE` rows, and return their rows.

    They are not checkpoints: a resumed run merges the tiles again.
    """
    size, row_count = _TASK_CHUNK_SIZE, catalog.row_count
    ranges = [range(start, min(start + size, row_count)) for start in range(0, row_count, size)]
    if any(f"{_INPUT_PREFIX}-{index}" not in store for index in range(len(ranges))):
        with progress.track_step("Merging the tiles", row_count) as advance:
            chunks = catalog.report_progress(advance).iter_chunks()
            for index, chunk in enumerate(rechunk_rows(chunks, size)):
                if f"{_INPUT_PREFIX}-{index}" not in store:
                    store.put(f"{_INPUT_PREFIX}-{index}", chunk, is_checkpoint=False)
    return ranges


def _pack_record(columns: Chunk, summaries: Sequence[Summary]) -> Record:
    """Return the record of a pass over a chunk. Group 0 is `columns`, and the rest `summaries`."""
    record = {"summary_count": np.array(len(summaries))}
    for group, arrays in enumerate([columns, *summaries]):
        record[f"names.{group}"] = np.array(list(arrays), str)
        record |= {f"{group}.{name}": np.asarray(values) for name, values in arrays.items()}
    return record


def _pack_sweep_record(read_results: SweepResults, index: int) -> Record:
    """Return the record of an accumulate pass over chunk `index`, from a finished sweep."""
    columns, summary = read_results(index)
    dropped_count = np.array(_count_dropped_rows(columns, ()))
    return {**_pack_record(columns, [summary]), "dropped_count": dropped_count}


def limit_store_memory(store: CheckpointStore, budget: MemoryBudget, stage: SweepStage) -> None:
    """Make `store` move records to its disk, so that they leave the sweep of `stage` its memory."""
    if isinstance(store, MemoryStore):
        store.set_limits(*budget.get_record_limits(stage.estimate_resources().memory_bytes, 1))


class _StoredStages(NamedTuple):
    """A `chain` on the chunks of `_store_catalog`, whose passes are one task for each chunk."""

    chain: StageChain
    store: CheckpointStore
    ranges: list[range]  # the rows of each chunk
    prefixes: tuple[tuple[str, ...], ...]  # by stage: of the records of its finished passes
    row_count: int

    def _read_group(self, name: str, group: int) -> Chunk:
        read = functools.partial(self.store.get, name)
        return {column: read(f"{group}.{column}") for column in read(f"names.{group}").tolist()}

    def _read_inputs(self, index: int, columns: Iterable[str]) -> tuple[Chunk, list[Chunk], int]:
        """Return the source's `columns` of chunk `index`, its stored columns and its first row."""
        chunk = {name: self.store.get(f"{_INPUT_PREFIX}-{index}", name) for name in columns}
        stored = [
            {n: v for prefix in names for n, v in self._read_group(f"{prefix}-{index}", 0).items()}
            for names in self.prefixes
        ]
        return chunk, stored, self.ranges[index].start

    def run_accumulate(self, index: int) -> Record:
        """Return the record of the last stage's accumulate pass over chunk `index`."""
        chunk, stored, first_row = self._read_inputs(index, self.chain.list_accumulate_inputs())
        columns, summaries = self.chain.accumulate_chunk(chunk, stored, first_row)
        dropped_count = np.array(_count_dropped_rows(columns, stored))
        return {**_pack_record(columns, summaries), "dropped_count": dropped_count}

    def run_transform(self, index: int) -> Record:
        """Return the record of the last stage's outputs for chunk `index`."""
        inputs = self.chain.list_inputs(self.chain.stages[-1].output_columns)
        return _pack_record(
            self.chain.compute_stored_outputs(*self._read_inputs(index, inputs)), ()
        )

    def read_chunks(self, columns: Sequence[str], chunk_size: int) -> Iterator[Chunk]:
        """Yield the chain's output `columns`."""
        inputs, indices = self.chain.list_inputs(columns), range(len(self.ranges))
        chunks = (
            self.chain.transform_chunk(*self._read_inputs(i, inputs), columns) for i in indices
        )
        return slice_chunks(chunks, chunk_size)

    def to_chunked(self) -> ChunkedCatalog:
        """Return the chain's output."""
        return ChunkedCatalog(self.chain.schema, self.row_count, self.read_chunks)

    def _run_pass(
        self, scheduler: Scheduler, title: str, prefix: str, function: Callable[[int], Record]
    ) -> "_StoredStages":
        """Store ``function(index)`` for each chunk, as further columns of the last stage."""
        row_memory = 3 * get_record_dtype(self.chain.schema).itemsize  # input, output and record
        tasks = [
            Task(f"{prefix}-{i}", functools.partial(function, i), len(rows), len(rows) * row_memory)
            for i, rows in enumerate(self.ranges)
        ]
        scheduler.run_tasks(title, tasks)
        return self._replace(prefixes=(*self.prefixes[:-1], (*self.prefixes[-1], prefix)))

    def append_stage(
        self, stage: CatalogStage, halos: Sequence[Halos], scheduler: Scheduler, prefix: str
    ) -> "_StoredStages":
        """Prepare `stage`, and run its passes. The names of their records start with `prefix`."""
        chain = self.chain.append_stage(stage, self.to_chunked(), halos)
        result, store = self._replace(chain=chain, prefixes=(*self.prefixes, ())), self.store
        if stage.accumulate_columns:
            title, name = stage.accumulate_title, f"{prefix}-accumulate"
            function: Callable[[int], Record] = result.run_accumulate
            if isinstance(stage, SweepStage):
                assert self.row_count == sum(map(len, self.ranges)), "an earlier stage selects rows"
                limit_store_memory(store, scheduler.pool.budget, stage)
                results = stage.sweep(self.to_chunked(), _TASK_CHUNK_SIZE, store, prefix)
                function = functools.partial(_pack_sweep_record, results)
            result = result._run_pass(scheduler, title, name, function)
            names = [f"{name}-{index}" for index in range(len(self.ranges))]
            chain = chain.finalize_tables(
                self._read_group(name, 1 + index)
                for name in names
                for index in range(int(store.get(name, "summary_count")))
            )
            dropped_count = sum(int(store.get(name, "dropped_count")) for name in names)
            result = result._replace(chain=chain, row_count=self.row_count - dropped_count)
        if stage.is_expensive:
            result = result._run_pass(
                scheduler, stage.transform_title, prefix, result.run_transform
            )
            result = result._replace(chain=chain.mark_stored())
        return result


def resolve_limit(
    stages: Sequence[CatalogStage], extent: CatalogExtent, limit: float | None
) -> float | None:
    """Return the user's magnitude `limit` for `extent`, as the `stages` validate or deepen it."""
    for index, stage in enumerate(stages):
        limit = stage.resolve_limit(extent, limit, stages[:index])
    return limit


def _validate_stage_order(stages: Sequence[CatalogStage]) -> None:
    """Reject a stage that requires a column of a registered stage that does not run before it."""
    classes = {name: entry.load_class() for name, entry in STAGES.items()}
    missing = {column: name for name, cls in classes.items() for column in cls.output_columns}
    for stage in stages:
        for column in *stage.accumulate_columns, *stage.required_columns:
            if column in missing:
                raise InputError(
                    f"{type(stage).__name__} requires the column {column}; "
                    f"enable the stage {missing[column]}, which adds it"
                )
        for column in stage.output_columns:
            missing.pop(column, None)


def append_stages(
    plan: ExecutionPlan, stages: Sequence[CatalogStage], halos: Sequence[Halos]
) -> ExecutionPlan:
    """Return `plan` followed by `stages`, given the `halos` of each simulation.

    The names of a stage's records include the fingerprints of the stages so far. So a run can be
    resumed with other options for a stage, and recomputes only from that stage on.
    """
    if not stages:
        return plan
    _validate_stage_order(stages)

    def run_stages(scheduler: Scheduler) -> ChunkedCatalog:
        catalog = plan.run_stages(scheduler)
        if not scheduler.pool.on_disk:  # one tile, in memory: there is nothing to resume
            catalog = ChunkedCatalog.from_catalog(catalog.collect())
            return apply_stages(stages, catalog, scheduler.backend, halos)
        chain, store = StageChain(catalog.schema, scheduler.backend), scheduler.store
        result = _StoredStages(chain, store, _store_catalog(catalog, store), (), catalog.row_count)
        digest = ""
        for stage in stages:
            digest = compute_digest([digest, stage.fingerprint])
            result = result.append_stage(stage, halos, scheduler, f"stage-{digest}")
        return result.to_chunked()

    def count_output_bytes(stage: CatalogStage) -> int:
        columns = stage.output_columns.values()
        return sum(np.dtype(column.dtype).itemsize * math.prod(column.shape) for column in columns)

    added_bytes = sum(map(count_output_bytes, stages))
    checkpoint_bytes = sum(
        _ACCUMULATED_BYTES
        + (_SWEEP_COPIES * isinstance(stage, SweepStage) + stage.is_expensive)
        * count_output_bytes(stage)
        for stage in stages
    )
    estimates = [
        e._replace(
            row_bytes=e.row_bytes + added_bytes,
            scratch_bytes=e.scratch_bytes + e.row_count * (e.row_bytes + checkpoint_bytes),
            resident_bytes=e.resident_bytes + e.row_count * e.row_bytes,
        )
        for e in plan.estimates
    ]
    for stage in stages:
        if isinstance(stage, SweepStage):
            scratch_bytes = estimates[0].scratch_bytes + stage.estimate_resources().scratch_bytes
            estimates[0] = estimates[0]._replace(scratch_bytes=scratch_bytes)
    return plan._replace(estimates=estimates, run_stages=run_stages)
