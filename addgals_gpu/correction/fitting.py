"""Fit the parts of the default preset to matched pairs of simulations.

Each forest is the union of three, each grown without one slab of the box. The predictions for the
omitted slabs are as wrong as those for a new box, so the later steps are fitted to them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from addgals_gpu.arrays import argsort_stable
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.correction.calibration import CalibrationSample, fit_calibration
from addgals_gpu.correction.forests import Forest, ForestParameters, grow_forest
from addgals_gpu.correction.model import Correction, Epoch
from addgals_gpu.correction.regression import fit_regression
from addgals_gpu.correction.remapping import compute_shrinkage, fit_remapping

_FOLD_COUNT, _MAX_ROWS_PER_TREE = 3, 500_000
_MAX_RESIDUAL = 1.5  # in standard deviations; a larger one is a merger or a split, and is clipped
_MAX_CALIBRATION_HALOS = 300_000  # at low resolution, per epoch
_RESOLVED_OFFSET = 0.1  # in dex above the lightest true halo: most halos then have a partner


@dataclass(frozen=True, eq=False)
class MatchedHalos:
    """The halos of a pair of simulations, within a part of the slab 0 <= z < `height`."""

    box_size: float
    height: float
    table: HostArray  # the features of the low-resolution halos
    position: HostArray
    crowding: HostArray
    target: HostArray  # the partner's log mass, or 0 without a partner
    distance: HostArray  # to the partner
    high_position: HostArray
    high_mass: HostArray


def choose_forest_parameters(row_count: int) -> ForestParameters:
    """Bound each tree's sample, so a larger `row_count` gives smoother forests at the same cost."""
    size = min(row_count, _MAX_ROWS_PER_TREE)
    return ForestParameters(48, 16, max(round(0.15 * math.sqrt(size)), 5), 0.33, size / row_count)


def _grow_by_fold(
    table: HostArray,
    target: HostArray,
    folds: HostArray,
    seed: int,
    library: str,
    backend: Backend,
) -> tuple[Forest, HostArray]:
    """Return a forest for the finite values of `target`, and each row's out-of-fold prediction."""
    forests, predictions, is_known = [], np.empty(len(table)), np.isfinite(target)
    for fold in range(_FOLD_COUNT):
        rows = np.flatnonzero(is_known & (folds != fold))
        rows = rows[:: 1 + len(rows) // (4 * _MAX_ROWS_PER_TREE)]
        parameters = choose_forest_parameters(len(rows))
        parameters = parameters._replace(n_estimators=parameters.n_estimators // _FOLD_COUNT)
        forest = grow_forest(table[rows], target[rows], parameters, (seed + fold) % 2**32, library)
        predictions[folds == fold] = forest.create_predictor(backend)(table[folds == fold])[:, 0]
        forests.append(forest)
    names = "sizes", "feature", "threshold", "child", "value"
    arrays = (np.concatenate([getattr(forest, name) for forest in forests]) for name in names)
    return Forest(table.shape[1], *arrays), predictions


def _fit_masses(
    model: Correction,
    table: HostArray,
    pairs: Sequence[MatchedHalos],
    seed: int,
    library: str,
    backend: Backend,
) -> tuple[Correction, HostArray, HostArray]:
    """Add the regression and the forests. Also return out-of-fold probabilities and log masses."""
    target, distance, crowding = (
        np.concatenate([vars(pair)[name] for pair in pairs])
        for name in ("target", "distance", "crowding")
    )
    is_matched, inputs = target > 0, np.column_stack([table, crowding])
    regression = fit_regression(inputs[is_matched], target[is_matched], distance[is_matched])
    log_mass, scatter = regression.predict_log_mass(inputs), regression.compute_scatter(table[:, 0])
    del inputs, crowding
    table = np.column_stack([table, log_mass.astype(np.float32)])
    residuals = ((target - log_mass) / scatter).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
    # A halo is in the same slab at every epoch, so no forest is tested on a later state of it.
    depth = np.concatenate([pair.position[:, 2] / pair.height for pair in pairs])
    edges = np.quantile(depth[is_matched], np.arange(1, _FOLD_COUNT) / _FOLD_COUNT)
    folds = np.digitize(depth, edges)
    if len(np.unique(folds[is_matched])) < _FOLD_COUNT:  # the halos lie in a plane
        folds = is_matched.cumsum() % _FOLD_COUNT
    (chance, probability), (ratio, predicted) = (
        _grow_by_fold(table, outputs, folds, seed, library, backend)
        for outputs in (is_matched, np.where(is_matched, residuals, np.nan))
    )
    # The forest's weight is the slope of the residuals against its predictions, if significant.
    x, y = predicted[is_matched], residuals[is_matched]
    slope = x @ y / (power := x @ x + 1e-12)
    weight = float(np.clip(slope * compute_shrinkage(slope, y.std() / math.sqrt(power)), 0, 1))
    forests = chance, replace(ratio, value=weight * ratio.value)
    model = replace(model, regression=regression, forests=forests)
    return model, probability, log_mass + weight * scatter * predicted


def _select_calibration_sample(
    pair: MatchedHalos, probability: HostArray, log_mass: HostArray, fraction: float
) -> CalibrationSample:
    """Return the predicted and the true halos of `pair`, in a `fraction` of its slab."""
    height = fraction * pair.height
    rows = pair.position[:, 2] < height
    true_rows = np.flatnonzero(pair.high_position[:, 2] < height)
    # Equal masses are shuffled, since a file's order could favour one side of the box.
    true_rows = true_rows[argsort_stable(pair.high_position[true_rows, 2] % 1)]
    true_position = pair.high_position[true_rows[argsort_stable(-pair.high_mass[true_rows])]]
    is_resolved = pair.table[:, 0] > np.log10(pair.high_mass.min(initial=np.inf)) + _RESOLVED_OFFSET
    columns = pair.position, probability, log_mass, pair.crowding, pair.target > 0, is_resolved
    return CalibrationSample._make([*(x[rows] for x in columns), true_position, pair.box_size])


def _fit_epoch(
    model: Correction,
    epoch: Epoch,
    pairs: Sequence[MatchedHalos],
    predictions: Sequence[tuple[HostArray, HostArray]],
) -> Epoch:
    """Fit the calibration, threshold and remapping of `epoch` to out-of-fold `predictions`."""
    assert model.regression is not None
    assert model.spacing is not None
    fraction = _MAX_CALIBRATION_HALOS / sum(len(pair.table) for pair in pairs)
    samples = [
        _select_calibration_sample(pair, *prediction, fraction)
        for pair, prediction in zip(pairs, predictions, strict=True)
    ]
    calibration = fit_calibration(samples, model.spacing, float(model.regression.scatter[0]))
    crowding = np.concatenate([pair.crowding for pair in pairs])
    probability, log_mass = np.hstack(predictions)
    probability, log_mass = calibration(probability, log_mass, crowding)
    target = np.log10(np.concatenate([pair.high_mass for pair in pairs]), dtype=float)
    # As many halos are kept as there are at high resolution.
    threshold = max(float(np.sort(probability)[-len(target) :][0]), 1e-6)
    log_mass = log_mass[probability >= threshold]
    remapping = fit_remapping(log_mass, target, model.regression.compute_scatter)
    return replace(epoch, calibration=calibration, threshold=threshold, remapping=remapping)


def fit_default_preset(
    model: Correction,
    pairs_by_epoch: Sequence[Sequence[MatchedHalos]],
    spacing: float,
    seed: int,
    library: str,
    backend: Backend,
) -> Correction:
    """Return `model` with its regression, forests, thresholds, calibrations and remappings."""
    pairs = [pair for group in pairs_by_epoch for pair in group]
    table = model.join_tables([[pair.table for pair in group] for group in pairs_by_epoch])
    model, *outputs = _fit_masses(model, table, pairs, seed, library, backend)
    stops = np.cumsum([len(pair.table) for pair in pairs])[:-1]
    predictions = zip(*(np.split(values, stops) for values in outputs), strict=True)
    model = replace(model, spacing=spacing)
    epochs = (
        _fit_epoch(model, epoch, group, [next(predictions) for _ in group])
        for epoch, group in zip(model.epochs, pairs_by_epoch, strict=True)
    )
    return replace(model, epochs=tuple(epochs))
