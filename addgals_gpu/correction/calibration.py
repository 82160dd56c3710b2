"""Calibrate the clustering of the corrected halos at one epoch.

A coarse simulation often splits one halo in two. No single one of its close pairs is likely enough
to be such a split, so the best estimate for each halo keeps them all, and the catalogue has too
many. `Calibration` discards the lighter halo of the closest pairs, which changes no mass.

The number to discard is first estimated from the matches, which has little noise but ignores the
halos that the coarse run merges. Pair counts have no such bias, and take over in a large volume.
They are summed over wide bins: to fit the closest pairs alone would lower the large-scale bias.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from addgals_gpu import progress
from addgals_gpu.arrays import argsort_stable
from addgals_gpu.backend import HostArray
from addgals_gpu.errors import InputError
from cpu_fallback.crowding import SUM_COUNT

_KNOT_FACTORS = np.array([1, 1.4, 3, 10, 80])  # of the first decile of the matched halos' masses
_ENVIRONMENT_SUM, _FRAGMENT_SUM = 4, 5  # columns of the crowding
# The first parameter scales the usual penalties and slopes, by knot. The lightest halos gain
# probability, since they replace those that the coarse run merges; and crowded halos gain mass, as
# they do by absorbing a fragment. The others add to one penalty, to all slopes, or to one slope.
_USUAL_PENALTIES, _USUAL_SLOPES = np.array([[-0.4, 1, 1, 0.7, 0], [1, 1, 1, 0.7, 0]])
_PENALTY_BASIS = np.array([_USUAL_PENALTIES, *np.eye(5)[:4], *np.zeros((5, 5))])
_SLOPE_BASIS = np.array([0.008 * _USUAL_SLOPES, *np.zeros((4, 5)), _USUAL_SLOPES, *np.eye(5)[:4]])
_PRIOR_WIDTHS = np.array([0.09, *[0.08] * 4, 0.003, *[0.002] * 4])
_STEPS, _ITERATION_COUNT = np.repeat([0.15, 0.02], 5), 3  # the steps of finite differences
_PENALTY_GRID, _PENALTY_PRIOR = np.linspace(0, 1, 51), 0.5  # for the estimate from the matches
_MAX_SHIFT, _USUAL_SCATTER = 0.5, 0.1  # in dex

_PAIR_EDGES = np.array([2.5, 9])  # the outer edges of the bins, in particle spacings
# Pairs are counted among these fractions of the halos, heaviest first. Averaging over adjacent mass
# thresholds lowers the noise from the halos that cross one.
_THRESHOLDS_PER_GROUP = 4
_FRACTIONS = 0.95 * 2 ** -(6 * np.linspace(1, 0, 6 * _THRESHOLDS_PER_GROUP) ** 1.7)
_NOISE_FACTOR, _MIN_NOISE_FRACTION = 1.3, 0.002  # the noise of a pair count, over Poisson's


@dataclass(frozen=True, eq=False)
class Calibration:
    """Shifts of the probability and the log mass, linear in the crowding between the `knots`."""

    knots: HostArray  # log masses
    penalties: HostArray  # by knot: the probability that is lost per close, heavier neighbour
    centres: HostArray  # by knot and neighbour sum: the crowding that gives no shift
    slopes: HostArray  # by knot and neighbour sum, in dex

    def __post_init__(self) -> None:
        count, arrays = len(self.knots), vars(self).values()
        shapes = [array.shape for array in arrays]
        if shapes != [(count,)] * 2 + [(count, SUM_COUNT)] * 2:
            raise InputError(f"the calibration's arrays have the wrong shapes, {shapes}")
        if not all(np.isfinite(a).all() for a in arrays) or (np.diff(self.knots) <= 0).any():
            raise InputError("the calibration is not finite, or its knots are out of order")

    def __call__(
        self, probability: HostArray, log_mass: HostArray, crowding: HostArray
    ) -> tuple[HostArray, HostArray]:
        """Return `probability` and `log_mass`, shifted for their `crowding`."""
        penalty = np.interp(log_mass, self.knots, self.penalties) * crowding[:, _FRAGMENT_SUM]
        shift = np.zeros(len(log_mass))
        for index in np.flatnonzero(self.slopes.any(axis=0)):
            centre, slope = (
                np.interp(log_mass, self.knots, values[:, index])
                for values in (self.centres, self.slopes)
            )
            shift += slope * (crowding[:, index] - centre)
        return (probability - penalty).clip(0, 1), log_mass + shift.clip(-_MAX_SHIFT, _MAX_SHIFT)


class CalibrationSample(NamedTuple):
    """The predicted halos of a box, and the positions of its true halos, heaviest first."""

    position: HostArray
    probability: HostArray
    log_mass: HostArray
    crowding: HostArray
    is_matched: HostArray
    is_resolved: HostArray  # heavy enough that a halo without a match is a fragment
    true_position: HostArray
    box_size: float

    def rank_kept_halos(self, calibration: Calibration) -> HostArray:
        """Return the rows that `calibration` keeps, heaviest first: as many as are true."""
        probability, log_mass = calibration(self.probability, self.log_mass, self.crowding)
        kept = argsort_stable(-probability)[: len(self.true_position)]
        return kept[argsort_stable(-log_mass[kept])]


class _PairList:
    """The pairs of the points `position` in a periodic box, in bins with the outer `edges`."""

    def __init__(self, position: HostArray, box_size: float, edges: HostArray) -> None:
        tree = KDTree(position.astype(np.float64) % box_size, boxsize=box_size)
        self.point_count = len(position)
        self.pairs = [
            tree.query_pairs(edge, output_type="ndarray").T.astype(np.int32, "C") for edge in edges
        ]

    def count_pairs(self, rows: HostArray) -> HostArray:
        """Count the pairs within each of `_FRACTIONS` of `rows`, by bin, averaged in groups."""
        levels = np.full(self.point_count, len(_FRACTIONS), np.uint8)
        levels[rows] = np.searchsorted(_FRACTIONS * len(rows), np.arange(len(rows)), "right")
        counts = np.array(
            [np.bincount(levels[p].max(axis=0), minlength=len(_FRACTIONS) + 1) for p in self.pairs]
        )
        counts = np.diff(counts[:, :-1].cumsum(axis=1), axis=0, prepend=0)
        return counts.reshape(-1, _THRESHOLDS_PER_GROUP).mean(axis=1)


def _estimate_penalty(samples: Sequence[CalibrationSample], unit: Calibration) -> float:
    """Return the multiple of the penalties of `unit` that keeps as many close halos as match."""
    excess, variance = np.zeros(len(_PENALTY_GRID)), 1.0
    for sample in samples:
        weights = (sample.crowding[:, _FRAGMENT_SUM] * sample.is_resolved).astype(np.float64)
        variance += np.square(weights[~sample.is_matched]).sum() / 2
        for index, factor in enumerate(_PENALTY_GRID):
            kept = sample.rank_kept_halos(replace(unit, penalties=factor * unit.penalties))
            excess[index] += weights[kept].sum() - weights[sample.is_matched].sum()
    misfits = excess**2 / variance + (_PENALTY_GRID / _PENALTY_PRIOR) ** 2
    return float(_PENALTY_GRID[misfits.argmin()])


def _maximize_posterior(
    compute_residuals: Callable[[HostArray], HostArray], prior_means: HostArray
) -> HostArray:
    """Fit parameters by Gauss-Newton iteration. Counts are discrete, so `_STEPS` are large."""
    values, precision = prior_means, np.diag(_PRIOR_WIDTHS**-2)
    for _ in range(_ITERATION_COUNT):
        upper, lower = (
            np.array([compute_residuals(values + step) for step in np.diag(sign * _STEPS)])
            for sign in (1, -1)
        )
        jacobian = (upper - lower) / (2 * _STEPS[:, None])
        gradient = jacobian @ compute_residuals(values) + precision @ (values - prior_means)
        values = values - np.linalg.solve(jacobian @ jacobian.T + precision, gradient)
    return values


def fit_calibration(
    samples: Sequence[CalibrationSample], spacing: float, scatter: float
) -> Calibration:
    """Fit the penalties, and slopes for the environment, to the `samples` of one epoch.

    `spacing` is that of the low-resolution particles, in Mpc/h. `scatter` is the error of the
    lightest masses in dex: if it is below `_USUAL_SCATTER`, the slopes shrink in proportion.
    """
    log_mass = np.concatenate([sample.log_mass for sample in samples])
    crowding = np.concatenate([sample.crowding for sample in samples])
    is_matched = np.concatenate([sample.is_matched for sample in samples])
    knots = np.quantile(log_mass[is_matched], 0.1) + np.log10(_KNOT_FACTORS)
    basis = np.column_stack([np.interp(log_mass, knots, unit) for unit in np.eye(len(knots))])
    centres = np.linalg.lstsq(basis, crowding)[0]
    scale = max((crowding - basis @ centres)[:, _ENVIRONMENT_SUM].std(), 0.01)
    scale *= max(_USUAL_SCATTER / scatter, 1)

    def build_calibration(values: HostArray) -> Calibration:
        penalties, slopes = values @ _PENALTY_BASIS, values @ _SLOPE_BASIS
        column = np.arange(SUM_COUNT) == _ENVIRONMENT_SUM
        return Calibration(knots, penalties, centres, np.outer(slopes / scale, column))

    def compute_residuals(values: HostArray) -> HostArray:
        calibration = build_calibration(values)
        counts = sum(
            pairs.count_pairs(sample.rank_kept_halos(calibration))
            for sample, pairs in zip(samples, pair_lists, strict=True)
        )
        return (counts - target) / noise

    with progress.track_step("Calibrating the clustering"):
        edges = min(spacing, *(sample.box_size / 30 for sample in samples)) * _PAIR_EDGES
        pair_lists = [_PairList(sample.position, sample.box_size, edges) for sample in samples]
        true_positions = (sample.true_position[: len(sample.position)] for sample in samples)
        target = sum(
            _PairList(position, sample.box_size, edges).count_pairs(np.arange(len(position)))
            for sample, position in zip(samples, true_positions, strict=True)
        )
        noise = _NOISE_FACTOR * np.sqrt(target + 10 + (_MIN_NOISE_FRACTION * target) ** 2)
        unit = np.eye(len(_STEPS))[0]
        prior_means = unit * _estimate_penalty(samples, build_calibration(unit))
        return build_calibration(_maximize_posterior(compute_residuals, prior_means))
