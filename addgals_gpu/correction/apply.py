"""Correct the halos of a box with a trained model, one chunk at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import Backend, HostArray, get_backend
from addgals_gpu.correction.compatibility import (
    EPOCH_TOLERANCE,
    get_header_value,
    validate_same_cosmology,
    validate_same_resolution,
)
from addgals_gpu.correction.features import (
    ChunkedHalos,
    compute_feature_table,
    measure_crowding,
    require_features,
)
from addgals_gpu.correction.model import Correction, Prediction
from addgals_gpu.errors import InputError
from addgals_gpu.simulation import Halos, validate_type


def correct_halos(model: Correction, halos: Halos, *, backend: str | Backend = "auto") -> Halos:
    """Return the low-resolution `halos` of a box that `model` keeps, with high-resolution masses.

    They keep their order, IDs, positions and velocities, and are the same on every `backend`.
    """
    kept_mass = predict_halos(model, halos, get_backend(backend)).kept_mass
    return build_corrected_halos(model, halos, kept_mass)


def build_corrected_halos(model: Correction, halos: Halos, kept_mass: HostArray) -> Halos:
    """Return the `halos` with a positive `kept_mass`. The old mass is their only property."""
    return replace(
        halos,
        mass=kept_mass,
        radius=None,
        properties={"mass_low": halos.mass},
        particle_mass=model.high_particle_mass,
        mass_definition=model.high_mass_definition,
    )[kept_mass > 0]


def predict_halos(model: Correction, halos: Halos, backend: Backend) -> Prediction:
    """Return the prediction of `model` for `halos`, which are all halos of a box."""
    validate_type(halos, Halos, "halos", "read_halos")
    predictions = iter_predictions(model, ChunkedHalos.from_halos(halos), backend)
    probability, mass, thresholds = zip(*predictions, strict=True)
    return Prediction(np.concatenate(probability), np.concatenate(mass), thresholds[0])


def iter_predictions(
    model: Correction, halos: ChunkedHalos, backend: Backend
) -> Iterator[Prediction]:
    """Yield a prediction per chunk of `halos`, then reject features that do not fit `model`."""
    validate_compatibility(model, halos.schema)
    require_features(halos.schema, model.features)
    if halos.row_count == 0:
        raise InputError(f"{halos.schema.source} contains no halos")
    redshift = get_header_value(halos.schema, "redshift")
    ranges = np.sum([w * epoch.ranges for w, epoch in model.weight_epochs(redshift)], axis=0)
    predict, counts = model.predictor(backend, redshift), np.zeros((4, len(ranges)), np.int64)
    chunks: Iterable[tuple[Halos, HostArray | None]]
    if model.spacing is None:
        chunks = ((chunk, None) for chunk in halos.iter_chunks())
    else:
        chunks = measure_crowding(halos, model.spacing, model.least_log_mass, backend)
    with progress.track_step("Correcting halos", halos.row_count) as advance:
        for chunk, crowding in chunks:
            table = compute_feature_table(chunk, model.features)
            counts += _count_by_range(model, ranges, table)
            yield predict(table, crowding)
            advance(len(chunk))
    _validate_range_counts(model, ranges, counts, halos.schema.source)


def validate_compatibility(model: Correction, halos: Halos) -> None:
    """Reject `halos` whose resolution, epoch or mass definition differs from that of `model`."""
    validate_type(model, Correction, "the model", "read_correction")
    validate_same_resolution(halos, model, model.particle_mass, model.mass_definition)
    redshift, first, last = get_header_value(halos, "redshift"), model.epochs[0], model.epochs[-1]
    nearest = min(max(redshift, first.redshift), last.redshift)
    if abs(redshift - nearest) > EPOCH_TOLERANCE * (1 + nearest):
        trained = " to ".join(dict.fromkeys(f"{epoch.redshift:.5g}" for epoch in (first, last)))
        raise InputError(
            f"{halos.source} has redshift {redshift:.5g}, but {model.source} has {trained}: "
            "train it on pairs at redshifts that include or bracket this one"
        )
    validate_same_cosmology(halos, model)


def _count_by_range(model: Correction, ranges: HostArray, table: HostArray) -> HostArray:
    """Count rows of `table` by feature: all, outside the training range, below and above median."""
    minimum, median, maximum = ranges.T
    # Lighter halos are discarded, and heavier ones bypass the forests.
    table = table[table[:, 0] >= model.least_log_mass]
    table[table[:, 0] > maximum[0], 1:] = median[1:]
    table[:, 0] = table[:, 0].clip(minimum[0])
    masks = (table < minimum) | (table > maximum), table < median, table > median
    return np.array([[len(table)] * len(median), *(np.count_nonzero(m, axis=0) for m in masks)])


def _validate_range_counts(
    model: Correction, ranges: HostArray, counts: HostArray, source: str
) -> None:
    """Reject `counts` of `_count_by_range` that indicate other units or other definitions."""
    if (row_count := counts[0, 0]) == 0:
        raise InputError(
            f"{source} does not fit {model.source}: no halo is above the minimum mass of the "
            f"training, {10 ** ranges[0, 0]:.3g} Msun/h"
        )
    max_counts = np.array([[0.05], [0.75], [0.75]]) * row_count + 1.5 * math.sqrt(row_count)
    for test_index, feature_index in np.argwhere(counts[1:] > max_counts):
        minimum, median, maximum = ranges[feature_index]
        cause = (
            f"outside the training range, {minimum:.4g} to {maximum:.4g}",
            f"below the training median, {median:.4g}",
            f"above the training median, {median:.4g}",
        )[test_index]
        raise InputError(
            f"{source} does not fit {model.source}: {model.features[feature_index]} of "
            f"{counts[1 + test_index, feature_index] / row_count:.0%} of the halos is {cause}. "
            "They need the training catalogue's units, definitions and minimum group size"
        )
