"""Execute a plan: choose workers, and run its tasks within the memory limit, with checkpoints.

A command validates its inputs and returns an `ExecutionPlan`. Each stage of the plan passes a list
of independent `Task`s to `Scheduler.run_tasks`, which makes the stage parallel and resumable.
"""

import logging
import math
import shutil
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from addgals_gpu import __version__, progress
from addgals_gpu.backend import Backend, GpuMemoryError, get_backend
from addgals_gpu.catalog import Catalog, ChunkedCatalog
from addgals_gpu.errors import InputError
from addgals_gpu.tiling import executors
from addgals_gpu.tiling.checkpoints import (
    CheckpointStore,
    DiskStore,
    Record,
    compute_digest,
    compute_file_digest,
    count_record_bytes,
    is_work_directory,
    open_work_directory,
    validate_unchanged_files,
)
from addgals_gpu.tiling.executors import TILE_CONCURRENCY
from addgals_gpu.tiling.memory_store import MemoryStore
from addgals_gpu.tiling.pending_input import PendingInput
from addgals_gpu.tiling.resources import MemoryBudget, ResourceEstimate, RunOptions, format_bytes

_TASK_MEMORY_FACTOR = 1.5  # memory for tasks, over that of tiles at the mean density

_log = logging.getLogger(__name__)


class Task(NamedTuple):
    """A unit of work whose result depends only on its arguments and on earlier records."""

    name: str  # of the record that stores the result
    function: Callable[[], Record]  # must be picklable, unless the task runs in this process
    size: int  # in units of progress
    memory: float  # peak bytes
    is_checkpoint: bool = True  # false if the result costs less to recompute than to write
    group: int = 0  # tasks start in ascending order of this


class ExecutionPlan(NamedTuple):
    """The computation of a catalogue. Its inputs are validated, but no particle has been read."""

    estimates: list[ResourceEstimate]  # one per input
    fingerprint: dict[str, Any]  # what determines the result besides the files, by option name
    input_files: tuple[Path, ...]  # the files that are still to be read
    run_stages: Callable[["Scheduler"], ChunkedCatalog]
    pending_input: PendingInput[Any] | None = None  # only for a run that has no work to resume

    def execute(self, scheduler: "Scheduler") -> ChunkedCatalog:
        """Run the stages. The catalogue's rows can be read while `scheduler` is open."""
        file_digest = compute_file_digest(self.input_files)
        catalog = self.run_stages(scheduler)
        validate_unchanged_files(self.input_files, file_digest)
        return catalog

    def collect_catalog(self, options: RunOptions) -> Catalog:
        """Execute the plan with `options`, and return the catalogue in memory."""
        with open_scheduler(self, options) as scheduler:
            return self.execute(scheduler).collect()


@dataclass(frozen=True)
class WorkerPoolConfig:
    """The workers of a run, and where its records are stored."""

    kind: str  # inline, threads, processes or ranks; for the user's, pool (of threads) or executor
    concurrency: int
    on_disk: bool  # whether there is a work directory
    budget: MemoryBudget
    device_count: int = 1  # of the GPUs that this process's threads use; 1 is the current one
    task_bytes: float = 0  # the memory that records leave to tasks, at least
    scratch_bytes: float = 0  # the expected size of the work directory

    @property
    def process_count(self) -> int:
        """The number of worker processes that count towards this process's memory limit."""
        return self.concurrency if self.kind == "processes" else 0

    @property
    def shares_memory(self) -> bool:
        """Whether all tasks run in this process, so that records can stay in memory."""
        return self.kind in ("inline", "threads", "pool")


def _choose_workers(
    estimates: Sequence[ResourceEstimate], options: RunOptions, budget: MemoryBudget
) -> WorkerPoolConfig:
    backend = get_backend(options.backend)
    task_bytes = max(estimate.task_memory for estimate in estimates)
    record_bytes = sum(estimate.scratch_bytes for estimate in estimates)
    on_disk = (
        options.scratch is not None
        or any(estimate.is_streamed for estimate in estimates)
        or record_bytes + TILE_CONCURRENCY * task_bytes > budget.get_available_bytes(0)
    )
    if not on_disk:
        budget.reserve_bytes(record_bytes)
    if (executor := options.executor) is not None:
        count = options.workers or getattr(executor, "_max_workers", None) or 64
        if isinstance(executor, ThreadPoolExecutor):  # its threads share this process's memory
            return WorkerPoolConfig("pool", count, on_disk, budget)
        return WorkerPoolConfig("executor", count, True, budget)
    if count := executors.count_mpi_workers():
        return WorkerPoolConfig("ranks", min(options.workers or count, count), True, budget)
    task_count = sum(estimate.task_count for estimate in estimates)
    for count in range(min(options.workers or 1, task_count), 1, -1):
        if count * task_bytes <= budget.get_available_bytes(count):
            return WorkerPoolConfig("processes", count, True, budget)
    count, device_count = TILE_CONCURRENCY, 1
    if options.workers is None:
        device_count = max(executors.count_devices(backend), 1) if on_disk else 1
        # A lightcone's footprint and redshift slices are evaluated on the host.
        uses_host = backend.name != "gpu" or not all(e.grid.periodic for e in estimates)
        count = executors.get_default_concurrency(uses_host / device_count)
    max_count = int(budget.get_available_bytes(0, device_count) // max(task_bytes, 1))
    device_count = max(min(device_count, max_count, task_count), 1)
    count = device_count * max(min(count, max_count // device_count), 1)
    return WorkerPoolConfig("threads", count, on_disk, budget, device_count)


def configure_worker_pool(
    estimates: Sequence[ResourceEstimate], options: RunOptions
) -> WorkerPoolConfig:
    """Choose as many workers as `options` request and memory allows. Reject oversized tiles."""
    backend = get_backend(options.backend)
    budget = MemoryBudget(options.memory, backend)
    largest = max(estimates, key=lambda estimate: estimate.task_memory)
    task_bytes = largest.task_memory
    budget.validate_tile_memory(task_bytes, largest.grid, largest.estimate_memory, is_mean=True)
    if all(len(estimate.grid) == 1 for estimate in estimates):
        return WorkerPoolConfig("inline", 1, False, budget)
    pool = _choose_workers(estimates, replace(options, backend=backend), budget)
    task_bytes *= _TASK_MEMORY_FACTOR * pool.concurrency
    scratch_bytes = record_bytes = sum(estimate.scratch_bytes for estimate in estimates)
    if pool.on_disk and pool.shares_memory:
        host_bytes, device_bytes = budget.get_record_limits(task_bytes, pool.device_count)
        particle_bytes = sum(e.resident_bytes + e.key_bytes for e in estimates)
        device_bytes = min(device_bytes * pool.device_count, particle_bytes)
        budget.record_bytes = min(host_bytes, record_bytes - device_bytes)
        resident_bytes = sum(
            e.resident_bytes + e.key_bytes * (backend.name == "gpu") for e in estimates
        )
        scratch_bytes -= min(resident_bytes, host_bytes + device_bytes)
    return replace(pool, task_bytes=task_bytes, scratch_bytes=scratch_bytes)


def _use_device(backend: Backend, device: int | None) -> AbstractContextManager[object]:
    return nullcontext() if device is None else backend.xp.cuda.Device(device)


def _execute_task(store: CheckpointStore, task: Task, backend: Backend, device: int | None) -> None:
    """Run `task` on the GPU with the index `device`, by default the thread's current one."""
    if isinstance(store, DiskStore) and not store.directory.is_dir():
        raise InputError(
            f"a worker cannot see {store.directory}; "
            "choose a --scratch directory that all nodes share"
        )
    with _use_device(backend, device):
        try:
            with progress.hide_steps():
                store.put(task.name, task.function(), is_checkpoint=task.is_checkpoint)
        except Exception as error:
            if not backend.is_out_of_memory(error):
                raise
        else:
            if device is not None:  # another GPU may read the record next
                backend.xp.cuda.get_current_stream().synchronize()
            if isinstance(store, DiskStore):  # another process may share this GPU
                backend.release_memory()
            if isinstance(store, DiskStore) or backend.name != "gpu":
                executors.trim_heap()
            return
        backend.release_memory()  # after the handler, whose traceback references the task's arrays
    raise GpuMemoryError


@dataclass(frozen=True)
class Scheduler:
    """Runs the tasks of a plan, and stores their records. `open_scheduler` creates one."""

    store: CheckpointStore
    backend: Backend
    pool: WorkerPoolConfig
    _executor: Executor
    _thread_pool: Executor
    _poll_input: Callable[[], None] = lambda: None  # raises the error of a pending input

    @property
    def is_r_delta_checkpoint(self) -> bool:
        """Whether R_delta costs more to recompute than to write. On a GPU it costs less."""
        return self.backend.name != "gpu"

    def get_free_bytes(self) -> float:
        """Return the memory for work between tasks, beside the records."""
        available_bytes = self.pool.budget.get_available_bytes(self.pool.process_count)
        if self.pool.on_disk and isinstance(self.store, MemoryStore):
            return max(
                available_bytes - self.store.host_bytes, min(self.pool.task_bytes, available_bytes)
            )
        return available_bytes

    def run_tasks(
        self,
        title: str,
        tasks: Sequence[Task],
        *,
        in_process: bool = False,
        on_group_done: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Run the `tasks` whose records are missing, showing `title` as progress.

        They start by group and then largest first. `on_group_done` is called after a group's last.
        With `in_process`, they run in up to a thread per core of this process, and so need not be
        picklable. If threads use n GPUs, task i runs on GPU i % n, so that a tile stays on its GPU.
        """
        pool, remedy = self.pool, "a smaller --tile-size"
        pending_counts = Counter(task.group for task in tasks if task.name not in self.store)

        def on_task_done(task: Task) -> None:
            self._poll_input()
            pending_counts[task.group] -= 1
            if not pending_counts[task.group]:
                on_group_done(task.group)

        if done_count := len(tasks) - pending_counts.total():
            _log.info(f"{title}: {done_count:,} of {len(tasks):,} are already done")
        if done_count == len(tasks):
            return
        if pool.kind == "inline":  # the tasks report their own progress
            with self.backend.report_out_of_memory(remedy):
                for task in tasks:
                    if task.name not in self.store:
                        self.store.put(task.name, task.function())
                        self._poll_input()
            return
        max_bytes = self._reserve_task_memory(max(task.memory for task in tasks))
        executor, concurrency = self._executor, pool.concurrency // pool.device_count
        if in_process:
            executor, concurrency = self._thread_pool, executors.get_host_concurrency()
        elif pool.kind in ("ranks", "executor"):  # each worker has its own memory
            max_bytes = math.inf
        with self.backend.report_out_of_memory(f"{remedy} with --restart"):
            self._run_with_retries(title, tasks, executor, concurrency, max_bytes, on_task_done)
        executors.trim_heap()

    def _reserve_task_memory(self, task_bytes: float) -> float:
        """Move records out of memory for tasks of `task_bytes`. Return one GPU's task memory."""
        pool = self.pool
        max_bytes = pool.budget.get_available_bytes(pool.process_count, pool.device_count)
        if isinstance(self.store, MemoryStore):
            max_bytes = min(max_bytes, max(pool.task_bytes, pool.concurrency * task_bytes))
            self.store.set_limits(*pool.budget.get_record_limits(max_bytes, pool.device_count))
        return max_bytes / pool.device_count

    def _run_with_retries(
        self,
        title: str,
        tasks: Sequence[Task],
        executor: Executor,
        concurrency: int,
        max_bytes: float,
        on_task_done: Callable[[Task], None],
    ) -> None:
        """Run `tasks`. If a GPU's memory is exhausted, halve its records and its concurrency."""
        step = self.pool.device_count
        while True:
            queues = []
            for first in range(step):
                pending = [task for task in tasks[first::step] if task.name not in self.store]
                queues.append(deque(sorted(pending, key=lambda task: (task.group, -task.size))))
            try:
                return self._submit_tasks(
                    title, queues, executor, concurrency, max_bytes, on_task_done
                )
            except GpuMemoryError:
                has_moved = isinstance(self.store, MemoryStore) and self.store.halve_device_memory()
                if concurrency == 1 and not has_moved:
                    raise
                concurrency = max(concurrency // 2, 1)
                _log.warning(f"the GPU ran out of memory; continuing with {concurrency} at a time")

    def _submit_tasks(
        self,
        title: str,
        queues: list[deque[Task]],
        executor: Executor,
        concurrency: int,
        max_bytes: float,
        on_task_done: Callable[[Task], None],
    ) -> None:
        """Run `queues`, one per GPU. `concurrency` and `max_bytes` apply to each of them."""
        running: dict[Future[None], tuple[Task, int]] = {}

        def can_start(task: Task, queue_index: int) -> bool:
            sizes = [other.memory for other, index in running.values() if index == queue_index]
            return not sizes or (len(sizes) < concurrency and sum(sizes, task.memory) <= max_bytes)

        total = sum(task.size for queue in queues for task in queue)
        with progress.track_step(title, total) as advance:
            try:
                while running or any(queues):
                    for index, queue in enumerate(queues):
                        while queue and can_start(queue[0], index):
                            task, device = queue.popleft(), index if len(queues) > 1 else None
                            arguments = self.store, task, self.backend, device
                            running[executor.submit(_execute_task, *arguments)] = task, index
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        future.result()
                        on_task_done(task := running.pop(future)[0])
                        advance(task.size)
            except BrokenExecutor as error:
                raise InputError(
                    "a worker died, perhaps killed for lack of memory; "
                    "a lower --memory runs fewer tiles concurrently"
                ) from error
            except Exception:
                wait(running)  # so that the running tasks store their records
                raise


def _validate_disk_space(
    directory: Path, plan: ExecutionPlan, required_bytes: float, output: Path | None
) -> None:
    if output is not None and output.resolve().parent.stat().st_dev == directory.stat().st_dev:
        required_bytes += sum(e.row_count * e.row_bytes for e in plan.estimates)
    free_bytes = shutil.disk_usage(directory).free + count_record_bytes(directory)
    if free_bytes < required_bytes:
        raise InputError(
            f"the run needs {format_bytes(required_bytes)} in {directory.parent}, which has "
            f"{format_bytes(free_bytes)}; free some disk space, or choose another --scratch"
        )


@contextmanager
def _open_disk_store(
    plan: ExecutionPlan, options: RunOptions, scratch_bytes: float, output: Path | None
) -> Iterator[DiskStore]:
    fingerprint = {name: compute_digest(value) for name, value in plan.fingerprint.items()}
    fingerprint["the particle files"] = compute_file_digest(plan.input_files)
    fingerprint["the release"] = __version__
    with ExitStack() as stack:
        parent = options.scratch or stack.enter_context(tempfile.TemporaryDirectory())
        name = options.work_directory_name or f"{compute_digest(fingerprint)}.work"
        path = Path(parent).absolute() / name
        store = stack.enter_context(
            open_work_directory(
                path, fingerprint, restart=options.restart, pending_input=plan.pending_input
            )
        )
        _validate_disk_space(path, plan, scratch_bytes, output)
        try:
            yield store
        except InputError as error:
            is_pending = plan.pending_input is not None and plan.pending_input.callbacks
            if options.scratch is None or is_pending or not count_record_bytes(path):
                raise
            raise InputError(f"{error}. Finished work is kept in {path}") from error


@contextmanager
def open_scheduler(
    plan: ExecutionPlan, options: RunOptions, output: Path | None = None
) -> Iterator[Scheduler]:
    """Yield a scheduler whose store contains the records of any interrupted run of `plan`.

    If the catalogue will be written to `output`, the check of free disk space includes it.
    """
    backend = get_backend(options.backend)
    pool = configure_worker_pool(plan.estimates, replace(options, backend=backend))
    with ExitStack() as stack:
        store: CheckpointStore = MemoryStore()
        scratch, name = options.scratch, options.work_directory_name
        if pool.on_disk:
            disk = stack.enter_context(_open_disk_store(plan, options, pool.scratch_bytes, output))
            store = MemoryStore(disk) if pool.shares_memory else disk
        elif scratch and name and is_work_directory(Path(scratch, name)):
            # A run in memory must still report, or discard, the work directory of an earlier run.
            stack.enter_context(_open_disk_store(plan, options, pool.scratch_bytes, output))
        if pool.kind != "inline":
            tile_count = sum(estimate.task_count for estimate in plan.estimates)
            _log.info(f"Working on {tile_count:,} tile(s), {pool.concurrency:,} at a time")
        thread_pool = stack.enter_context(
            executors.open_thread_pool(backend, pool.concurrency, pool.device_count)
        )
        executor = options.executor or thread_pool
        if pool.kind == "processes":
            executor = stack.enter_context(executors.open_process_pool(pool.concurrency, backend))
        elif pool.kind == "ranks":
            executor = stack.enter_context(executors.open_mpi_pool(backend))
        scheduler = Scheduler(store, backend, pool, executor, thread_pool)
        if (pending := plan.pending_input) is not None:
            pending.callbacks.append(lambda loaded: pool.budget.reserve_bytes(loaded.byte_count))
            stack.enter_context(pending.start_loading())
            scheduler = replace(scheduler, _poll_input=pending.poll_result)
        yield scheduler
    if isinstance(store, MemoryStore):
        store.clear()
    for device in range(pool.device_count) if pool.device_count > 1 else [None]:
        with _use_device(backend, device):
            backend.release_memory()
