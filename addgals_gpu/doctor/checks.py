"""Check the CPU's kernels against brute force, and each GPU's against the CPU's."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import (
    Backend,
    HostArray,
    create_gpu_backend,
    get_backend,
    get_first_line,
    to_host,
)
from addgals_gpu.correction.forests import ForestParameters, grow_forest
from addgals_gpu.doctor.kernel_cases import KernelCase, build_cases

CPU_POINT_COUNT = 600  # few enough for brute force
GPU_POINT_COUNT = 100_003  # enough for thousands of concurrent blocks

_BOX_SIZE = 64.0
_MAX_FOREST_ERROR = 0.02  # scikit-learn's is below 0.005


class CheckResult(NamedTuple):
    """The outcome of one kernel case on every device."""

    name: str
    errors: dict[str, str]  # by "CPU", "GPU 0", ...: an empty string if the check passed


def _draw_points(point_count: int, dtype: Any) -> HostArray:
    """Draw points, half of them in clusters with dense cores, one of which is on a box corner."""
    rng = np.random.default_rng(point_count)
    points, member_count = rng.uniform(0, _BOX_SIZE, (point_count, 3)), point_count // 2
    centres = np.vstack([[0, 0, 0], points[-(point_count // 100) :]])
    offsets = rng.normal(size=(member_count, 3)) * 2 * rng.random((member_count, 1))
    points[:member_count] = (
        centres[rng.integers(len(centres), size=member_count) ** 2 // len(centres)] + offsets
    )
    return (points % _BOX_SIZE).astype(dtype) % dtype(_BOX_SIZE)


def build_all_cases(point_count: int) -> list[KernelCase]:
    """Return the float32 cases, and those that have a separate build for a float64 last input."""
    single, double = (
        build_cases(_draw_points(point_count, dtype), _BOX_SIZE)
        for dtype in (np.float32, np.float64)
    )
    return single + [
        case._replace(name=f"{case.name}, float64")
        for case in double
        if case.inputs[-1].dtype == np.float64
    ]


def run_case(case: KernelCase, backend: Backend) -> HostArray:
    """Run `case` on `backend`, and return the result as a NumPy array."""
    with progress.hide_steps():
        return to_host(case.run(*map(backend.asarray, case.inputs), backend=backend))


def describe_difference(
    case: KernelCase, actual: HostArray, expected: HostArray, tolerance: float
) -> str:
    """Describe how `actual` differs from `expected` beyond `tolerance`, or return ""."""
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, expected {expected.shape}"
    size = np.abs(expected).max() if case.relative_to_max else np.abs(expected)
    mismatches = np.flatnonzero(~(np.abs(actual - expected) <= tolerance * size))
    if len(mismatches) == 0:
        return ""
    first = f"{actual.flat[mismatches[0]]:.9g}, expected {expected.flat[mismatches[0]]:.9g}"
    return f"{len(mismatches):,} of {actual.size:,} values differ; the first is {first}"


def _check_result(
    case: KernelCase,
    actual: Callable[[], HostArray],
    expected: Callable[[], HostArray],
    tolerance: float,
) -> str:
    try:
        return describe_difference(case, actual(), expected(), tolerance)
    except Exception as error:  # any error fails this check only
        return f"{type(error).__name__}: {get_first_line(error)}"


def check_kernels(devices: Sequence[int]) -> Iterator[CheckResult]:
    """Yield the result of each case, on the CPU and on the GPUs with the indices `devices`."""
    cpu, cpu_cases = get_backend("cpu"), build_all_cases(CPU_POINT_COUNT)
    gpu_cases = {case.name: case for case in build_all_cases(GPU_POINT_COUNT)} if devices else {}
    with ExitStack() as stack:
        # One thread per GPU compiles and runs its kernels, while this one compiles the CPU's.
        gpu_results = {}
        for device in devices:
            gpu, thread = create_gpu_backend(), ThreadPoolExecutor(1)
            stack.callback(thread.shutdown, cancel_futures=True)
            gpu_results[f"GPU {device}"] = {
                name: thread.submit(_run_on_device, case, gpu, device)
                for name, case in gpu_cases.items()
            }
        for case in cpu_cases:
            errors = {
                "CPU": _check_result(
                    case, partial(run_case, case, cpu), case.compute_expected, case.cpu_tolerance
                )
            }
            if devices:
                run_on_cpu = cache(partial(run_case, gpu_cases[case.name], cpu))
                for label, futures in gpu_results.items():
                    errors[label] = _check_result(
                        case, futures[case.name].result, run_on_cpu, case.gpu_tolerance
                    )
            yield CheckResult(case.name, errors)


def check_cuml() -> str:
    """Fit a known function with a small cuML forest. Return the error, or "" if the fit is good."""
    training, test = np.random.default_rng(0).random((2, 2000, 3), np.float32)
    target, expected = (x[:, 0] + 2 * (x[:, 1] > 0.5) for x in (training, test))
    try:
        forest = grow_forest(training, target, ForestParameters(8, 8, 3, 1.0, 0.8), 0, "cuml")
        actual = forest.create_predictor(get_backend("cpu"))(test)[:, 0]
    except Exception as error:  # any error fails this check only
        return f"{type(error).__name__}: {get_first_line(error)}"
    if (deviation := np.median(np.abs(actual - expected))) > _MAX_FOREST_ERROR:
        return f"the forest's median error is {deviation:.3g}, expected at most {_MAX_FOREST_ERROR}"
    return ""


def _run_on_device(case: KernelCase, backend: Backend, device: int) -> HostArray:
    with backend.xp.cuda.Device(device):
        return run_case(case, backend)
