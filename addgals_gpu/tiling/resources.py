"""The options of a run, estimates of the resources that it needs, and its memory budget."""

import math
import re
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from addgals_gpu.arrays import validate_integer, validate_number
from addgals_gpu.backend import Backend
from addgals_gpu.errors import InputError
from addgals_gpu.tiling.executors import count_devices
from addgals_gpu.tiling.grid import Grid

PROCESS_BYTES = 250_000_000
"""The memory of a worker process with its libraries loaded."""

_MAX_WORKER_COUNT = 4096
_SMALLER_TILE_OVERDENSITY = 1.5  # the factor by which the fullest of smaller tiles may be denser
# Records fill at most these fractions of the free memory. The remainder is for other programs and
# the page cache, and on a GPU for the fragmentation of CuPy's pool.
_HOST_RECORD_FRACTION, _DEVICE_RECORD_FRACTION = 0.7, 0.9
_CGROUP_LIST, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def parse_bytes(size: float | str) -> int:
    """Parse a `size` such as ``"8GB"``, ``"500M"`` or ``"1.5 GiB"``. A bare number is in GB."""
    match = re.fullmatch(r"\s*([\d.e+]+)\s*(?:([kmgt])(i?)b?)?\s*", str(size).lower())
    if match is None:
        raise InputError(f"the memory must be a size such as 8GB or 500MB, not {size!r}")
    unit = (1024 if match[3] else 1000) ** ("kmgt".index(match[2] or "g") + 1)
    return math.ceil(min(validate_number(match[1], "the memory", positive=True) * unit, 2**63))


def format_bytes(size: float) -> str:
    """Format a `size` in bytes as MB, GB or TB."""
    power = min(max(int(math.log10(max(size, 1)) // 3), 2), 4)
    return f"{size / 1000**power:,.{1 if size < 100 * 1000**power else 0}f} {'MGT'[power - 2]}B"


@dataclass(frozen=True)
class RunOptions:
    """How a plan is executed. No option changes the result; docs/large-runs.md describes them."""

    workers: int | None = None
    executor: Executor | None = None
    memory: float | str | None = None
    scratch: str | Path | None = None
    restart: bool = False
    _: KW_ONLY
    backend: str | Backend = "auto"
    overwrite: bool = False
    dry_run: bool = False
    work_directory_name: str | None = None  # in `scratch`; by default a hash of the fingerprint

    def __post_init__(self) -> None:
        if self.workers is not None:
            validate_integer(self.workers, "the number of workers", 1, _MAX_WORKER_COUNT)
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise InputError(
                "the executor must be a concurrent.futures.Executor, "
                f"not {type(self.executor).__name__}"
            )
        if self.memory is not None:
            parse_bytes(self.memory)
        if self.scratch is not None and not Path(self.scratch).is_dir():
            raise InputError(f"there is no scratch directory {self.scratch}")


class ResourceEstimate(NamedTuple):
    """The resources that one input needs, estimated from its header."""

    grid: Grid
    task_count: int  # the number of tiles that contain particles
    particle_count: int
    estimate_memory: Callable[[int], float]  # bytes of a mean-density tile, by tiles per axis
    scratch_bytes: float  # of all records
    row_count: float  # of the output
    row_bytes: int
    is_streamed: bool  # whether the particles are read from files
    resident_bytes: float = 0  # of the records that are not checkpoints
    key_bytes: float = 0  # of the records that are checkpoints only on the CPU

    @property
    def task_memory(self) -> float:
        """The peak bytes of a tile at the mean density."""
        return self.estimate_memory(self.grid.tiles_per_axis)


def _read_cgroup_limit() -> float:
    """Return the memory limit that a container or a batch system imposes through Linux cgroups."""
    limit = math.inf
    for line in _CGROUP_LIST.read_text().splitlines() if _CGROUP_LIST.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
        for directory in Path(group.lstrip("/"), name).parents:
            with suppress(OSError, ValueError):  # a group without a limit has no file, or "max"
                limit = min(limit, int((_CGROUP_ROOT / controllers / directory / name).read_text()))
    return limit


class MemoryBudget:
    """The memory that is available to tasks, on the host and on the GPUs, in bytes."""

    def __init__(self, memory: float | str | None, backend: Backend) -> None:
        kernel_bytes = PROCESS_BYTES // 2  # the kernels are not loaded yet
        self._used = max(psutil.Process().memory_info().rss + kernel_bytes, PROCESS_BYTES)
        machine = psutil.virtual_memory()
        # Free memory fluctuates, so by default only a task that can never fit is rejected.
        total_bytes = min(machine.total, _read_cgroup_limit())
        self._hard_limit = total_bytes if memory is None else parse_bytes(memory)
        self.limit = self._hard_limit
        self._record_fraction = 1.0
        if memory is None:
            self.limit = min(machine.available + self._used, total_bytes)
            self._record_fraction = _HOST_RECORD_FRACTION
        self.record_bytes = 0.0
        """The expected size of the records in host memory, unless `reserve_bytes` deducts them."""
        self._device_bytes = backend.get_free_memory() if backend.name == "gpu" else math.inf
        self._device_count = count_devices(backend) or 1

    def reserve_bytes(self, size: float) -> None:
        """Deduct `size` bytes that are used for something other than tasks."""
        self._used += math.ceil(size)

    def get_available_bytes(self, process_count: int, device_count: int = 1) -> float:
        """Return the memory for all concurrent tasks, with `process_count` worker processes.

        Without processes, threads use `device_count` GPUs.
        """
        host_bytes = self.limit - self._used - process_count * PROCESS_BYTES
        device_count = min(self._device_count, process_count or device_count)
        return min(host_bytes, self._device_bytes * device_count)

    def get_record_limits(self, task_bytes: float, device_count: int) -> tuple[float, float]:
        """Return the memory for records on the host and on each of `device_count` GPUs.

        `task_bytes` remain for the tasks of all GPUs together.
        """
        host_bytes = self._record_fraction * (self.limit - self._used) - task_bytes
        device_bytes = _DEVICE_RECORD_FRACTION * self._device_bytes - task_bytes / device_count
        return max(host_bytes, 0), max(device_bytes, 0) if self._device_bytes < math.inf else 0

    @property
    def max_task_bytes(self) -> float:
        """The host memory for a single task, if no other program is running."""
        return self._hard_limit - self._used

    @property
    def spare_bytes(self) -> float:
        """The host memory that neither records nor tasks at the mean density fill."""
        return (1 - self._record_fraction) * (self.limit - self._used)

    def estimate_peak(self, task_bytes: float, concurrency: int, process_count: int) -> float:
        """Return the memory of a whole run with `concurrency` tasks of `task_bytes` each."""
        fixed_bytes = self._used + self.record_bytes + process_count * PROCESS_BYTES
        return fixed_bytes + concurrency * task_bytes

    def validate_tile_memory(
        self,
        task_bytes: float,
        grid: Grid,
        estimate_memory: Callable[[int], float],
        *,
        is_mean: bool,
    ) -> None:
        """Raise `InputError`, suggesting options that would fit, if `task_bytes` cannot fit.

        `task_bytes` is that of a mean-density tile if `is_mean`, and otherwise of the fullest tile.
        """
        available_bytes = min(self.max_task_bytes, self._device_bytes)
        if task_bytes <= available_bytes:
            return
        limit = f"the memory limit of {format_bytes(self._hard_limit)}"
        if available_bytes < PROCESS_BYTES / 5:
            raise InputError(
                f"{limit} leaves no memory for tiles, since the program and its halos "
                f"take {format_bytes(self._used)}; raise --memory"
            )
        overdensity = _SMALLER_TILE_OVERDENSITY * task_bytes / estimate_memory(grid.tiles_per_axis)
        tiles_per_axis = grid.tiles_per_axis + 1
        while overdensity * estimate_memory(tiles_per_axis) > available_bytes:
            tiles_per_axis += 1
        size = grid.extent / tiles_per_axis
        precision = 10.0 ** (math.floor(math.log10(size)) - 2)
        option = f"--tile-size {math.ceil(size / precision) * precision:g}"
        suggestion = f"{option} would fit" if is_mean else f"try {option} --restart"
        if available_bytes == self._device_bytes:
            limit = "the GPU"
        elif not is_mean:
            megabytes = 10 * math.ceil((self._used + task_bytes) / 1e7) + 50
            suggestion = f"resume with --memory {megabytes}MB, or {suggestion}"
        raise InputError(
            f"{'a' if is_mean else 'the fullest'} tile of {grid.tile_size:.4g} Mpc/h needs "
            f"{format_bytes(task_bytes)}, but {limit} leaves {format_bytes(available_bytes)}; "
            f"{suggestion}"
        )
