"""Statistics that are pooled over independent boxes, and their text."""

from collections.abc import Iterable

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.stats.jackknife import Estimate


def pool_estimates(estimates: Iterable[Estimate]) -> Estimate:
    """Sum `estimates`. Each jackknife sample of the sum resamples one region of one box."""
    stacks = [estimate.stack for estimate in estimates]
    total = sum(stack[:1] for stack in stacks)
    return Estimate(np.concatenate([total, *(total - stack[0] + stack[1:] for stack in stacks)]))


def compute_deviation(actual: Estimate, expected: Estimate) -> Estimate:
    """Return `actual` / `expected` - 1. The two have the same regions, or `expected` has none."""
    return Estimate(actual.stack / expected.stack - 1)


def format_percent(value: HostArray, *errors: HostArray) -> str:
    """Format the fraction `value` with its sign, and each of its `errors`, in %."""
    text = f"{100 * value:+.1f}".replace("-", "−")
    return " ± ".join([text, *(f"{100 * error:.1f}" for error in errors)])
