"""The linear growth factor, for any curvature and dark energy."""

import functools
import math
from typing import Any

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology

_LOG_SCALES = np.linspace(math.log(1e-3), 0, 1001)  # ln a


@functools.lru_cache(maxsize=8)
def _tabulate_log_growth(cosmology: Cosmology) -> HostArray:
    """Solve (a² E D′)′ = 1.5 Ωm D / (a E) in ln a by the leapfrog method, from D ∝ a."""
    step = float(_LOG_SCALES[1] - _LOG_SCALES[0])
    nodes, midpoints = np.exp(_LOG_SCALES[1:]), np.exp(_LOG_SCALES[1:] - step / 2)
    drifts = 100 * step / (midpoints**2 * cosmology.hubble_rate(1 / midpoints - 1))
    kicks = 150 * step * cosmology.total_matter / (nodes * cosmology.hubble_rate(1 / nodes - 1))
    growth, momentum = [1.0], math.expm1(step) / drifts[0]
    for drift, kick in zip(drifts.tolist(), kicks.tolist(), strict=True):
        growth.append(growth[-1] + drift * momentum)
        momentum += kick * growth[-1]
    return np.log(np.divide(growth, growth[-1]))


def compute_growth(cosmology: Cosmology, redshift: Any) -> HostArray:
    """Return the growth factor at `redshift`, which is 1 at z = 0."""
    return np.exp(np.interp(-np.log1p(redshift), _LOG_SCALES, _tabulate_log_growth(cosmology)))
