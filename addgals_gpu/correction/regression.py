"""A robust linear estimate of log(M_high / M_low), with coefficients that depend on the mass.

It needs far fewer halos than a forest, which then only predicts its residuals. The prior of each
coefficient is centred on 0, with a width that maximises the evidence (MacKay 1992). So a term that
the training set does not determine vanishes.
"""

from dataclasses import dataclass

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.errors import InputError

_KNOT_QUANTILES = 0, 0.15, 0.32, 0.5, 0.75, 0.97
_SCATTER_SLOPE = -0.6  # of log scatter against log mass, above the median mass
_CLIPPED_FRACTIONS = 0.1, 0.01  # the choices, for each tail of the features
_LIGHTEST_WEIGHT, _DISTANCE_SCALE = 0.15, 1.6  # the latter in median distances of a match
_MIN_SCATTER, _MAX_PRECISION = 0.002, 1e12  # in dex, and in 1 / dex²
_MAX_ROW_COUNT, _ITERATION_COUNT = 100_000, 30


@dataclass(frozen=True, eq=False)
class Regression:
    """Piecewise linear functions of the log mass, which are constant beyond the `knots`."""

    knots: HostArray  # log masses
    scatter: HostArray  # of the residuals, in dex
    offset: HostArray  # the estimate for features at their centres
    centres: HostArray  # by knot and feature; the mass is not among these features
    slopes: HostArray  # by knot and feature
    limits: HostArray  # (2, features): the range to which a deviation from the centre is clipped

    def __post_init__(self) -> None:
        count, width = len(self.knots), self.limits.shape[-1]
        shapes = [array.shape for array in vars(self).values()]
        if shapes != [(count,)] * 3 + [(count, width)] * 2 + [(2, width)]:
            raise InputError(f"the regression's arrays have the wrong shapes, {shapes}")
        is_finite = all(np.isfinite(array).all() for array in vars(self).values())
        if not is_finite or (np.diff(self.knots) <= 0).any():
            raise InputError("the regression is not finite, or its knots are out of order")

    def predict_log_mass(self, table: HostArray) -> HostArray:
        """Return log M_high for the rows of `table`, whose first column is log M_low."""
        # The functions are evaluated once per distinct mass, and member counts repeat.
        masses, rows = np.unique(table[:, 0], return_inverse=True)
        result = (masses + np.interp(masses, self.knots, self.offset))[rows]
        for index, limits in enumerate(self.limits.T):
            centre, slope = (
                np.interp(masses, self.knots, values[:, index])[rows]
                for values in (self.centres, self.slopes)
            )
            result += slope * (table[:, index + 1] - centre).clip(*limits)
        return result

    def compute_scatter(self, log_low: HostArray) -> HostArray:
        """Return the standard deviation of the residuals at the log masses `log_low`, in dex."""
        return np.interp(log_low, self.knots, self.scatter)


def _solve_sparse_huber(
    design: HostArray, target: HostArray, weights: HostArray, groups: HostArray
) -> tuple[HostArray, float]:
    """Return the coefficients and the noise. Columns with equal `groups` share a prior width."""
    precision, noise, row_weights = np.ones(len(groups)), 0.1, weights
    for _ in range(_ITERATION_COUNT):
        weighted = design.T * (row_weights / noise**2)
        covariance = np.linalg.inv(weighted @ design + np.diag(precision))
        values = covariance @ (weighted @ target)
        errors = np.abs(target - design @ values)
        noise = max(1.4826 * float(np.median(errors)), _MIN_SCATTER)
        row_weights = weights * noise / np.maximum(errors, noise)
        freedom = np.bincount(groups, 1 - precision * covariance.diagonal()).clip(1e-9)
        precision = (freedom / np.bincount(groups, values**2).clip(1e-30))[groups]
        precision = precision.clip(1, _MAX_PRECISION)
    return values, noise


def _fit_clipped_features(
    table: HostArray, log_high: HostArray, weights: HostArray, clipped_fraction: float
) -> tuple[float, Regression]:
    """Return the weighted sum of absolute errors of a regression, and the regression."""
    log_low, features = table[:, 0], table[:, 1:]
    knots = np.unique(np.quantile(log_low, _KNOT_QUANTILES, method="nearest"))
    basis = np.column_stack([np.interp(log_low, knots, unit) for unit in np.eye(len(knots))])
    median = np.median(log_low)
    scatter = 10 ** (_SCATTER_SLOPE * (knots - median).clip(0))
    centres = np.linalg.lstsq(basis, features)[0]
    deviations = features - basis @ centres
    limits = np.quantile(deviations, [clipped_fraction, 1 - clipped_fraction], axis=0)
    deviations = deviations.clip(*limits)
    scales = deviations.std(axis=0).clip(1e-6)
    # The lightest halos have a match only if their mass is underestimated, so their slopes differ.
    ramp = np.interp(knots, [knots[0], median + 0.1], [1, 0])
    weights = weights * (1 - (1 - _LIGHTEST_WEIGHT) * basis @ ramp)
    # Most of a heavy halo's deviations are real, so its slopes fall with the scatter.
    profiles = np.column_stack([scatter**0.75, ramp, np.ones_like(ramp)])
    count, width = centres.shape
    steps = np.triu(np.ones((count, count)))  # an offset is a sum of steps from the heaviest knot
    terms = [basis @ steps, *(deviations / scales * gain[:, None] for gain in (basis @ profiles).T)]
    row_scatter = basis @ scatter
    design, target = np.hstack(terms) / row_scatter[:, None], (log_high - log_low) / row_scatter
    groups = np.repeat(np.arange(count + 3), [1] * count + [width] * 3)
    values, noise = _solve_sparse_huber(design, target, weights, groups)
    slopes = profiles @ values[count:].reshape(3, width) / scales
    regression = Regression(knots, noise * scatter, steps @ values[:count], centres, slopes, limits)
    return float(weights @ np.abs(target - design @ values)), regression


def fit_regression(table: HostArray, log_high: HostArray, distance: HostArray) -> Regression:
    """Fit `log_high` from `table`. A match at a large `distance` may be false, and weighs less.

    The tails of the features are often due to neighbours, and are clipped unless that fits worse.
    """
    rows = slice(None, None, 1 + len(table) // _MAX_ROW_COUNT)
    table, log_high, distance = (x[rows].astype(np.float64) for x in (table, log_high, distance))
    weights = 1 / (1 + (distance / (_DISTANCE_SCALE * np.median(distance) + 1e-6)) ** 4)
    (narrow_error, narrow), (wide_error, wide) = (
        _fit_clipped_features(table, log_high, weights, fraction) for fraction in _CLIPPED_FRACTIONS
    )
    return wide if wide_error < 0.98 * narrow_error else narrow
