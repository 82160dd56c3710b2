"""Halo corrections in HDF5: a catalogue with a row per epoch, and a table for each other part."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu import __version__
from addgals_gpu.arrays import validate_number, validate_redshift
from addgals_gpu.catalog import Catalog
from addgals_gpu.correction.calibration import Calibration
from addgals_gpu.correction.features import validate_feature_names
from addgals_gpu.correction.forests import Forest
from addgals_gpu.correction.model import Correction, Epoch
from addgals_gpu.correction.regression import Regression
from addgals_gpu.correction.remapping import Remapping
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.catalogs.files import write_catalog
from addgals_gpu.io.files import PathLike
from addgals_gpu.io.models import has_version_attribute, read_versioned_catalog, validate_model_path
from addgals_gpu.simulation import validate_type
from cpu_fallback.crowding import SUM_COUNT

CORRECTION_VERSION = 2

_VERSION_KEY = "correction_version"
_FOREST_OUTPUTS = {"default": {"chance": 1, "ratio": 1}, "paper": {"joint": 2}}
_NODE_COLUMNS = "feature", "threshold", "child", "value"
_NUMBER_ATTRS = "particle_mass", "high_particle_mass"
_EPOCH_COLUMNS = "redshift", "threshold", "top_ratio", "ranges"
_MATCHING_KEYS = "min_members", "neighbors", "radius", "tolerance"
_UNHASHED_ATTRS = "format_version", "sha256"
_TEXT_ATTRS = "preset", "mass_definition", "high_mass_definition"


def _compute_digest(stored: Catalog) -> str:
    """Hash all of `stored`. Zeroed nodes are valid leaves, so nothing else detects such damage."""
    digest = hashlib.sha256()
    for table in stored, *(stored.tables[name] for name in sorted(stored.tables)):
        attrs = {name: value for name, value in table.attrs.items() if name not in _UNHASHED_ATTRS}
        digest.update(json.dumps(attrs, sort_keys=True, default=lambda v: v.tolist()).encode())
        for name in sorted(table):
            digest.update(table[name].astype(table[name].dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()


def write_correction(model: Correction, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the halo correction `model` to `path` atomically. `overwrite` allows replacing it."""
    validate_model_path(Path(path))
    validate_type(model, Correction, "the model", "train_correction")
    tables = {
        title: Catalog({n: getattr(forest, n) for n in _NODE_COLUMNS}, {"sizes": forest.sizes})
        for title, forest in zip(_FOREST_OUTPUTS[model.preset], model.forests, strict=True)
    }
    for index, epoch in enumerate(model.epochs):
        tables[f"remapping_{index}"] = Catalog(vars(epoch.remapping))
        if epoch.calibration is not None:
            tables[f"calibration_{index}"] = Catalog(vars(epoch.calibration))
    if model.regression is not None:
        columns = dict(vars(model.regression))
        limits = columns.pop("limits")
        tables["regression"] = Catalog(columns, {"limits": limits.tolist()})
    attrs = {"kind": "correction", _VERSION_KEY: CORRECTION_VERSION, "program_version": __version__}
    attrs |= {n: getattr(model, n) for n in (*_TEXT_ATTRS, *_NUMBER_ATTRS, "record")}
    attrs["features"] = ",".join(model.features)
    if model.spacing is not None:
        attrs["spacing"] = model.spacing
    if model.cosmology is not None:
        attrs["cosmology"] = asdict(model.cosmology)
    columns = {n: np.array([getattr(epoch, n) for epoch in model.epochs]) for n in _EPOCH_COLUMNS}
    columns["ranges"] = columns["ranges"].reshape(len(model.epochs), -1)
    stored = Catalog(columns, attrs, tables=tables)
    attrs["sha256"] = _compute_digest(stored)
    write_catalog(stored, path, overwrite=overwrite)


def is_correction(path: Path) -> bool:
    """Return whether `path` is a file for `read_correction`."""
    return has_version_attribute(path, _VERSION_KEY)


def read_correction(path: PathLike) -> Correction:
    """Read and validate the halo correction in `path`. This does not require scikit-learn."""
    path, message = Path(path), "not a halo correction: addgals correct train writes one"
    stored = read_versioned_catalog(path, _VERSION_KEY, CORRECTION_VERSION, message)
    with prefix_errors(f"{path} is a damaged model", KeyError, TypeError, ValueError):
        model = _parse_correction(stored, path)
        model.summary()
        if missing := {"landmarks", *_MATCHING_KEYS} - {*model.record, *model.record["matching"]}:
            raise KeyError(f"the training record lacks {min(missing)}")
        if stored.attrs["sha256"] != _compute_digest(stored):
            raise InputError("the contents do not match their SHA-256 checksum")
    return model


def _migrate_calibration(table: Catalog) -> Calibration:
    """Convert the calibration of format 1: one centre, no penalty, and one neighbour sum fewer."""
    knots = table["knots"]
    arrays = np.tile(table.attrs["centre"], (len(knots), 1)), table["slopes"]
    centres, slopes = (np.pad(array, [(0, 0), (0, 1)]) for array in arrays)
    return Calibration(knots, np.zeros(len(knots)), centres, slopes)


def _parse_regression(table: Catalog | None) -> Regression | None:
    if table is None:
        return None
    return Regression(**table.columns, limits=np.array(table.attrs["limits"], float))


def _parse_epoch(
    row: Mapping[str, Any], calibration: Calibration | None, remapping: Catalog, feature_count: int
) -> Epoch:
    ranges = np.ravel(row["ranges"]).astype(np.float64)
    if ranges.size != 3 * feature_count or not (np.diff(ranges.reshape(-1, 3)) >= 0).all():
        raise InputError("the features' ranges are out of order, or have the wrong shape")
    return Epoch(
        redshift=validate_redshift(row["redshift"]),
        threshold=validate_number(row["threshold"], "threshold", positive=True),
        calibration=calibration,
        remapping=Remapping(**remapping.columns),
        top_ratio=validate_number(row["top_ratio"], "top_ratio", positive=True),
        ranges=ranges.reshape(-1, 3),
    )


def _parse_epochs(stored: Catalog, feature_count: int) -> tuple[Epoch, ...]:
    tables, epochs = stored.tables, []
    if stored.attrs[_VERSION_KEY] == 1:  # one epoch, in the attributes
        row = {**stored.attrs, "ranges": stored["range"]}
        table = tables.get("calibration")
        calibration = None if table is None else _migrate_calibration(table)
        return (_parse_epoch(row, calibration, tables["remapping"], feature_count),)
    if not len(stored) or (np.diff(stored["redshift"]) <= 0).any():
        raise InputError("the epochs are missing or out of order")
    for index in range(len(stored)):
        row = {name: stored[name][index] for name in _EPOCH_COLUMNS}
        table = tables.get(f"calibration_{index}")
        calibration = None if table is None else Calibration(**table.columns)
        epochs.append(_parse_epoch(row, calibration, tables[f"remapping_{index}"], feature_count))
    return tuple(epochs)


def _parse_correction(stored: Catalog, path: Path) -> Correction:
    attrs, tables, forests = stored.attrs, stored.tables, []
    features = validate_feature_names(attrs["features"])
    epochs = _parse_epochs(stored, len(features))
    # The forests also take the redshift of a model with several, and the regression's estimate.
    input_count = len(features) + (len(epochs) > 1)
    if (regression := _parse_regression(tables.get("regression"))) is not None:
        if regression.slopes.shape[1] != input_count - 1 + SUM_COUNT:
            raise InputError("the regression has the wrong number of features")
        input_count += 1
    for title, output_count in _FOREST_OUTPUTS[attrs["preset"]].items():
        sizes = np.array(tables[title].attrs["sizes"])
        forest = Forest(input_count, sizes, *(tables[title][name] for name in _NODE_COLUMNS))
        if forest.value.shape[1] != output_count or np.abs(forest.value).max() > 20:
            raise InputError(f"the forest {title} has the wrong outputs")
        forests.append(forest)
    values = {name: attrs[name] for name in _TEXT_ATTRS}
    values |= {name: validate_number(attrs[name], name, positive=True) for name in _NUMBER_ATTRS}
    spacing = None
    if regression is not None or any(epoch.calibration for epoch in epochs):
        spacing = tables.get("calibration", stored).attrs["spacing"]  # in that table in format 1
        spacing = validate_number(spacing, "the spacing", positive=True)
    return Correction(
        features=features,
        forests=tuple(forests),
        spacing=spacing,
        regression=regression,
        epochs=epochs,
        cosmology=attrs.get("cosmology") and Cosmology.from_parameters(**attrs["cosmology"]),
        record=attrs["record"],
        files=(path,),
        **values,
    )
