"""Restore the mass function, which a regression narrows because it predicts central values."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.errors import InputError


@dataclass(frozen=True, eq=False)
class Remapping:
    """A monotonic function of log mass through knots: constant below them, of slope 1 above."""

    predicted: HostArray
    mapped: HostArray

    def __post_init__(self) -> None:
        x, y = self.predicted, self.mapped
        if x.ndim != 1 or x.shape != y.shape or not len(x) or not (np.abs([x, y]) < 30).all():
            raise InputError("the remapping is not finite, or has the wrong shape")
        if (np.diff(x) <= 0).any() or (np.diff(y) < 0).any():
            raise InputError("the remapping is not monotonic")

    def __call__(self, log_mass: HostArray) -> HostArray:
        """Return `log_mass` remapped."""
        excess = np.maximum(log_mass - self.predicted[-1], 0)
        return np.interp(log_mass, self.predicted, self.mapped) + excess


IDENTITY_REMAPPING = Remapping(np.zeros(1), np.zeros(1))


def compute_shrinkage(value: HostArray, error: HostArray) -> HostArray:
    """Return the James-Stein factor of a `value` with this `error`, which is 0 within the error."""
    return np.maximum(1 - error**2 / np.maximum(value**2, 1e-30), 0)


def fit_remapping(
    predicted: HostArray, target: HostArray, compute_scatter: Callable[[HostArray], HostArray]
) -> Remapping:
    """Return the map that gives the heaviest `predicted` log masses the distribution of `target`.

    A knot is the mean of a run of ranks, since single ranks would follow the training box's noise.
    Its shift shrinks to 0 as that noise, from the scatter of single log masses, becomes as large.
    """
    count = min(len(predicted), len(target))
    # The lightest halo has its own knot. Runs shorten toward it, where the map is steep and curved.
    starts = [0]
    while (remaining := count - 1 - (rank := starts[-1])) > 0:
        size = min(max(8 * math.isqrt(rank), 100), max(remaining // 4, 15), remaining)
        starts.append(rank + size)
    sizes, target = np.diff(starts, append=count), np.sort(target)
    x, y = (np.add.reduceat(v[::-1][:count], starts) / sizes for v in (np.sort(predicted), target))
    # A quantile averages over its run, or over the halos that scatter across it if they are more.
    scatter = compute_scatter(x)
    nearby = np.searchsorted(target, y + scatter) - np.searchsorted(target, y - scatter)
    errors = scatter / np.sqrt(np.maximum(sizes, 0.6 * nearby))
    y = x + (y - x) * compute_shrinkage(y - x, errors)
    x, labels = np.unique(x, return_inverse=True)
    return Remapping(
        x, np.maximum.accumulate(np.bincount(labels, y * sizes) / np.bincount(labels, sizes))
    )
