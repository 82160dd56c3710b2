"""Backends: an array module, NumPy or CuPy, and the package of kernels for its arrays."""

import importlib
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from addgals_gpu.errors import InputError

Array = Any
"""A NumPy or a CuPy array."""

HostArray = NDArray[Any]

# The messages of CuPy's pool, Thrust's sorts and cuML, the runtime, the driver, cuFFT and JAX.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "Out of memory allocating|bad_alloc|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    "|CUFFT_ALLOC_FAILED|RESOURCE_EXHAUSTED"
)

INSTALL_ADVICE = "install the extra cuda12 or cuda13"
CACHE_ADVICE = "set CUPY_CACHE_DIR to a writable directory"

_log = logging.getLogger(__name__)


class GpuMemoryError(InputError, MemoryError):
    """GPU memory is exhausted by work that cannot be split. The message names the option to use."""


@dataclass(frozen=True)
class Backend:
    """An array module `xp`, and the `package` of kernels that operate on its arrays."""

    name: str
    xp: Any
    package: str
    chunk_size: int  # elements per array operation: as many as fit a CPU cache, or saturate a GPU

    def __reduce__(self) -> tuple[Any, ...]:
        return get_backend, (self.name,)  # a worker imports its own array module

    @property
    def fft(self) -> Any:
        """The module of Fourier transforms for this backend's arrays: SciPy's or CuPy's."""
        return importlib.import_module("scipy.fft") if self.xp is np else self.xp.fft

    def load_kernels(self, module: str) -> Any:
        """Import `module` from this backend's kernel package."""
        return importlib.import_module(f"{self.package}.{module}")

    def asarray(self, array: Array) -> Array:
        """Convert a NumPy or CuPy `array` to this backend's array type."""
        return _convert_array(array, self.xp)

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Return whether `error` reports that GPU memory is exhausted."""
        if self.name != "gpu" or not isinstance(error, MemoryError | RuntimeError):
            return False
        return isinstance(error, GpuMemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))

    def map_chunks[T](
        self,
        function: Callable[[slice], T],
        row_count: int,
        *,
        chunk_size: int = 0,
        parallel: bool = False,
    ) -> list[T]:
        """Return the results of `function` for consecutive slices of `row_count` rows.

        A slice has up to `chunk_size` rows, by default the backend's. If the GPU runs out of memory
        the slice is retried at half the size, so `function` must be idempotent. With `parallel`,
        the CPU processes slices in threads; a GPU does not, since a new thread would use device 0.
        """
        start, step, results = 0, min(chunk_size or self.chunk_size, row_count), []
        if parallel and self.xp is np and step < row_count:
            from cpu_fallback.threads import map_in_threads

            slices = [slice(i, min(i + step, row_count)) for i in range(0, row_count, step)]
            return list(map_in_threads(function, slices))
        while start < row_count:
            try:
                results.append(function(slice(start, min(start + step, row_count))))
                start += step
            except Exception as error:
                if step < 64 or not self.is_out_of_memory(error):
                    raise
                step //= 2
        return results

    @contextmanager
    def report_out_of_memory(self, remedy: str = "") -> Iterator[None]:
        """Convert out-of-memory errors to a `GpuMemoryError` that names the outermost `remedy`."""
        try:
            yield
        except Exception as error:
            if not self.is_out_of_memory(error):
                raise
            raise GpuMemoryError(
                f"the GPU ran out of memory; use {remedy}{remedy and ', or '}--backend cpu"
            ) from error

    def get_free_memory(self) -> float:
        """Return the bytes that the current GPU can allocate, including CuPy's unused blocks."""
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def release_memory(self) -> None:
        """Free CuPy's unused memory, which other processes, JAX and cuML cannot otherwise use."""
        if self.name == "gpu":
            self.xp.fft.config.get_plan_cache().clear()
            self.xp.get_default_memory_pool().free_all_blocks()
            self.xp.get_default_pinned_memory_pool().free_all_blocks()

    def get_device_selector(self) -> Callable[[], object]:
        """Return a function that selects this thread's GPU in a new thread, which starts on 0."""
        return self.xp.cuda.Device().use if self.name == "gpu" else lambda: None


CPU_BACKEND = Backend("cpu", np, "cpu_fallback", 1 << 15)


def get_array_module(array: Any) -> Any:
    """Return the module `cupy` if `array` is a CuPy array, and otherwise `numpy`."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else np


def to_host(array: Array) -> HostArray:
    """Convert a NumPy or CuPy `array` to a NumPy array."""
    return np.asarray(array) if get_array_module(array) is np else array.get()


def convert_like(original: Any, result: Array) -> Array:
    """Convert `result` to the array type of `original`: NumPy or CuPy."""
    return _convert_array(result, get_array_module(original))


def _convert_array(array: Array, xp: Any) -> Array:
    if xp is np:
        return to_host(array)
    if get_array_module(array) is np:
        array = np.asarray(array)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return xp.asarray(array)


class GpuUnavailableReason(NamedTuple):
    """The reason why the GPU cannot be used."""

    reason: str
    is_recoverable: bool  # False if the machine simply has no GPU or no CuPy


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error` that contains text, or else the name of its type."""
    lines = [line.strip() for line in str(error).splitlines() if re.search(r"\w", line)]
    return lines[0] if lines else type(error).__name__


def probe_gpu() -> GpuUnavailableReason | None:
    """Run a kernel on the current GPU, and return the reason if that fails."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        reason = f"CuPy cannot be imported ({get_first_line(error)}); {INSTALL_ADVICE}"
        return GpuUnavailableReason(reason, error.name != "cupy")
    except OSError as error:  # CuPy creates its cache directory on import
        return GpuUnavailableReason(f"CuPy cannot be imported ({error}); {CACHE_ADVICE}", True)
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            return GpuUnavailableReason("CUDA finds no device", False)
    except RuntimeError as error:
        return GpuUnavailableReason(f"CUDA finds no device ({get_first_line(error)})", False)
    try:
        cupy.arange(2).get()
    except OSError as error:
        return GpuUnavailableReason(
            f"CuPy cannot cache its kernels ({error}); {CACHE_ADVICE}", True
        )
    except Exception as error:  # CuPy's compiler errors have no narrower base class
        return GpuUnavailableReason(f"CuPy cannot run a kernel ({get_first_line(error)})", True)
    return None


def create_gpu_backend() -> Backend:
    """Return the backend of CuPy and the CUDA kernels, without probing the GPU."""
    return Backend("gpu", importlib.import_module("cupy"), "gpukernels", 1 << 24)


def get_array_backend(array: Array) -> Backend:
    """Return the backend whose array type `array` has."""
    return CPU_BACKEND if get_array_module(array) is np else create_gpu_backend()


def get_backend(choice: str | Backend) -> Backend:
    """Return the backend for `choice`: ``"cpu"``, ``"gpu"``, or ``"auto"`` for a usable GPU."""
    if isinstance(choice, Backend):
        return choice
    if choice not in ("auto", "cpu", "gpu"):
        raise InputError(f"the backend must be auto, cpu or gpu, not {choice!r}")
    if choice != "cpu":
        unavailable = probe_gpu()
        if unavailable is None:
            _log.info("Using the GPU")
            return create_gpu_backend()
        if choice == "gpu":
            raise InputError(f"the gpu backend is not available: {unavailable.reason}")
        _log.info("Using the CPU")
        level = logging.WARNING if unavailable.is_recoverable else logging.DEBUG
        _log.log(level, "No GPU: %s", unavailable.reason)
    return CPU_BACKEND
