"""Photometric redshifts: one forest for the estimate, and one for its error."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import defaults
from addgals_gpu.arrays import compute_unit_factor, get_unit, validate_array, validate_integer
from addgals_gpu.backend import (
    CPU_BACKEND,
    Array,
    Backend,
    HostArray,
    convert_like,
    get_array_module,
    get_backend,
    to_host,
)
from addgals_gpu.correction.forests import Forest
from addgals_gpu.errors import InputError
from addgals_gpu.photometry.photo_z_features import (
    MAX_BANDS,
    FeatureMap,
    MagnitudeModel,
    compute_noise_level,
    find_measured,
)
from addgals_gpu.random import RandomStream
from cpu_fallback.extra_trees import TABLE_WIDTH, grow_tree
from cpu_fallback.threads import map_in_threads

MIN_TRAINING_SIZE, MAX_TRAINING_SIZE = 20, 2_000_000
MAX_REDSHIFT = 20

_MIN_TREE_COUNT, _MAX_TREE_COUNT = 32, 128
_MIN_PILOT_TREE_COUNT = 12
_CLIP_FACTOR = 4  # times the median absolute residual
_BAG_FRACTION = 0.6  # of the training set in each tree
_ONE_SIGMA_FRACTION = 0.6827
_MIN_SCATTER = 1e-5  # in ln(1 + z)
_MASKED_FRACTION = 0.25  # of the training set, repeated with bands removed
_MAX_PREDICTION_ROWS = 1 << 21  # a GPU's chunk, at about 1 kB of temporary arrays a row

_log = logging.getLogger(__name__)


class _ForestShape(NamedTuple):
    tree_count: int
    min_leaf_size: int


_ERROR_FOREST = _ForestShape(12, 25)


def _choose_redshift_forest(training_size: int) -> _ForestShape:
    """Return more trees with smaller leaves for a small training set, where they gain most."""
    tree_count = min(max(1_500_000 // training_size, _MIN_TREE_COUNT), _MAX_TREE_COUNT)
    return _ForestShape(tree_count, 3 if training_size < 20_000 else 4)


class PhotoZ(NamedTuple):
    """Photometric redshifts and their errors, which are NaN for a galaxy without any flux."""

    redshift: Array
    error: Array


def _grow_forest(
    table: HostArray,
    target: HostArray,
    source_rows: HostArray,
    training_size: int,
    shape: _ForestShape,
    stream: RandomStream,
) -> tuple[Forest, HostArray]:
    """Return a forest of the first `training_size` rows, and each row's out-of-bag prediction.

    `source_rows` is the galaxy of each row of `table`. A galaxy's rows are in or out of a tree's
    bag together.
    """

    def grow_member(index: int) -> tuple[tuple[HostArray, ...], HostArray, HostArray]:
        keys = stream.draw_uniform(source_rows + index * len(table))
        is_in_bag = (keys < _BAG_FRACTION) | (keys == keys[:training_size].min())
        rows = np.flatnonzero(is_in_bag[:training_size])
        rows = rows[np.argsort(keys[rows], kind="stable")].astype(np.int32)
        *nodes, values = grow_tree(table, target, rows, shape.min_leaf_size)
        tree = np.array([len(values)]), *nodes, values[:, None]
        held_out = np.flatnonzero(~is_in_bag)
        predict_rows = Forest(TABLE_WIDTH, *tree).create_predictor(CPU_BACKEND)
        return tree, held_out, predict_rows(table[held_out])[:, 0]

    trees, sums, counts = [], np.zeros(len(table)), np.zeros(len(table))
    for tree, held_out, values in map_in_threads(grow_member, range(shape.tree_count)):
        trees.append(tree)
        sums[held_out] += values
        counts[held_out] += 1
    forest = Forest(TABLE_WIDTH, *map(np.concatenate, zip(*trees, strict=True)))
    default = np.full(len(table), target[:training_size].mean())  # for a row in every bag
    return forest, np.divide(sums, counts, out=default, where=counts > 0)


def _clip_outliers(
    table: HostArray, target: HostArray, shape: _ForestShape, seed: int
) -> HostArray:
    """Return `target` clipped around a smaller forest's prediction, so outliers bias no leaf."""
    shape = shape._replace(tree_count=max(shape.tree_count // 4, _MIN_PILOT_TREE_COUNT))
    stream = RandomStream(seed, "photo-z pilot trees")
    estimate = _grow_forest(table, target, np.arange(len(target)), len(target), shape, stream)[1]
    limit = _CLIP_FACTOR * np.median(abs(target - estimate))
    return np.clip(target, estimate - limit, estimate + limit)


def _set_error_features(table: Array, estimate: Array, variance: Array, noise: Array) -> None:
    """Replace the last features of the redshift's `table` by those that only its error uses."""
    table[:, -3], table[:, -2], table[:, -1] = estimate, variance, noise


def _convert_photometry(flux: Any, flux_err: Any) -> tuple[Array, Array]:
    """Return both as arrays (galaxies, bands) in one unit, with NaN for masked entries."""
    if (get_unit(flux) is None) != (get_unit(flux_err) is None):
        raise InputError("flux and flux_err must both have a unit, or neither")
    arrays = []
    for name, values in ("flux", flux), ("flux_err", flux_err):
        xp = get_array_module(values)
        try:
            mask = np.ma.getmaskarray(values) if hasattr(values, "mask") and xp is np else None
            array = xp.asarray(values)
        except ValueError as error:
            raise InputError(f"{name} is not an array: {error}") from error
        if array.dtype.kind not in "fiu" or array.ndim != 2:
            raise InputError(
                f"{name} must be real numbers of shape (galaxies, bands), "
                f"not {array.dtype} of shape {array.shape}"
            )
        if (unit := get_unit(values)) is not None:
            from astropy import units

            with units.add_enabled_equivalencies(units.zero_point_flux(1 * units.ABflux)):
                array = array * compute_unit_factor(unit, "uJy", name)
        arrays.append(array if mask is None else np.where(mask, np.nan, array))
    if arrays[0].shape != arrays[1].shape:
        raise InputError(f"flux has shape {arrays[0].shape}, but flux_err {arrays[1].shape}")
    return arrays[0], arrays[1]


@dataclass(frozen=True, eq=False)
class PhotoZEstimator:
    """A trained estimator of photometric redshifts, as `train_photo_z` returns it."""

    band_scales: HostArray  # the flux unit of each band; NaN for a band that is not used
    magnitudes: MagnitudeModel
    features: FeatureMap
    redshift_forest: Forest  # of ln(1 + z)
    error_forest: Forest  # of the square root of the residual's absolute value
    error_scales: tuple[float, float]  # without missing bands, and with them

    def predict(self, flux: Any, flux_err: Any, *, backend: str | Backend = "auto") -> PhotoZ:
        """Return the float32 arrays ``(redshift, error)``, on the device of `flux`.

        `flux` and `flux_err` have the bands, the order and the units of the training set. 68% of
        galaxies that resemble it have a true redshift within `error` of `redshift`.
        """
        flux, flux_err = _convert_photometry(flux, flux_err)
        if flux.shape[1] != len(self.band_scales):
            raise InputError(
                f"flux has {flux.shape[1]} bands, but the training set had {len(self.band_scales)}"
            )
        backend = get_backend(backend)
        predict_chunk = self.create_predictor(backend)
        result = get_array_module(flux).empty((2, len(flux)), np.float32)

        def store_chunk(rows: slice) -> None:
            outputs = predict_chunk(*(backend.asarray(a[rows]).T for a in (flux, flux_err)))
            result[0, rows], result[1, rows] = (convert_like(result, a) for a in outputs)

        with backend.report_out_of_memory():
            chunk_size = min(backend.chunk_size, _MAX_PREDICTION_ROWS)
            backend.map_chunks(store_chunk, len(flux), chunk_size=chunk_size, parallel=True)
        return PhotoZ(result[0], result[1])

    def create_predictor(self, backend: Backend) -> Callable[[Array, Array], PhotoZ]:
        """Upload the forests, and return `predict` for `backend` arrays (bands, galaxies)."""
        xp, model = backend.xp, self.magnitudes
        predict_redshift = self.redshift_forest.create_predictor(backend)
        predict_error = self.error_forest.create_predictor(backend)

        def predict_chunk(flux: Array, flux_err: Array) -> PhotoZ:
            flux, flux_err = (_scale_bands(a, self.band_scales) for a in (flux, flux_err))
            is_measured = find_measured(flux, flux_err)
            table, variance, noise = _compute_features(
                model, self.features, flux, flux_err, is_measured
            )
            estimate = predict_redshift(table)[:, 0]
            _set_error_features(table, estimate, variance, noise)
            scatter = predict_error(table)[:, 0] ** 2
            scatter *= xp.where(variance > 0, *self.error_scales[::-1])
            redshift = xp.where(is_measured.any(axis=0), xp.expm1(estimate), np.nan)
            error = scatter * (1 + redshift)
            return PhotoZ(redshift.astype(np.float32), error.astype(np.float32))

        return predict_chunk


def _scale_bands(values: Array, scales: HostArray) -> Array:
    """Return the used bands of `values` over their `scales`, which fits any unit in float32."""
    xp, bands = get_array_module(values), np.flatnonzero(np.isfinite(scales))
    with np.errstate(over="ignore"):  # the result is infinite, and so counts as missing
        return (values[xp.asarray(bands)] / xp.asarray(scales[bands, None])).astype(np.float32, "C")


def _compute_features(
    model: MagnitudeModel, features: FeatureMap, flux: Array, flux_err: Array, is_measured: Array
) -> tuple[Array, Array, Array]:
    """Return the table of features, the variance of the imputed magnitudes, and the noise level."""
    magnitudes = model.compute_magnitudes(flux, is_measured)
    variance = model.impute_missing(magnitudes, is_measured, features.metric)
    noise = compute_noise_level(flux_err, is_measured)
    return features.compute_table(magnitudes), variance, noise


def _append_masked_rows(is_measured: HostArray, seed: int) -> tuple[HostArray, HostArray]:
    """Return the indices of all galaxies and of repeats that lack random bands, and their masks.

    The repeats calibrate the error for missing bands, even if the training set has none.
    """
    band_count, galaxy_count = is_measured.shape
    repeats = np.linspace(0, galaxy_count - 1, int(_MASKED_FRACTION * galaxy_count), dtype=np.int64)
    counters = np.arange((band_count + 1) * len(repeats))
    draws = RandomStream(seed, "photo-z masks").draw_uniform(counters).reshape(band_count + 1, -1)
    masks = is_measured[:, repeats] & (draws[1:] > np.maximum(draws[0] ** 2, draws[1:].min(axis=0)))
    has_flux = masks.any(axis=0)
    return np.r_[:galaxy_count, repeats[has_flux]], np.hstack([is_measured, masks[:, has_flux]])


def fit_estimator(
    flux: HostArray, flux_err: HostArray, redshift: HostArray, seed: int
) -> PhotoZEstimator:
    """Train on arrays (bands, galaxies), and the valid `redshift` of each galaxy."""
    is_measured = find_measured(flux, flux_err)
    is_usable = is_measured.sum(axis=1) >= MIN_TRAINING_SIZE
    if is_usable.sum() < 2:
        raise InputError(
            f"training requires two bands that are each measured in {MIN_TRAINING_SIZE} galaxies, "
            f"with a finite flux and a positive error; the counts are {is_measured.sum(axis=1)}"
        )
    scales = np.full(len(flux), np.nan)
    for band in np.flatnonzero(is_usable):
        scales[band] = np.median(flux_err[band, is_measured[band]])
    has_flux = is_measured[is_usable].any(axis=0)
    flux, flux_err = (_scale_bands(a[:, has_flux], scales) for a in (flux, flux_err))
    target = np.log1p(redshift[has_flux].clip(0), dtype=float)
    is_measured = find_measured(flux, flux_err)

    model = MagnitudeModel.from_fluxes(flux, is_measured)
    magnitudes = model.compute_magnitudes(flux, is_measured)
    model.impute_missing(magnitudes, is_measured, model.covariance)
    features = FeatureMap.from_magnitudes(magnitudes, target, model)
    rows, is_measured = _append_masked_rows(is_measured, seed)
    table, variance, noise = _compute_features(
        model, features, flux[:, rows], flux_err[:, rows], is_measured
    )
    shape, stream = _choose_redshift_forest(len(target)), RandomStream(seed, "photo-z trees")
    clipped = _clip_outliers(table[: len(target)], target, shape, seed)
    redshift_forest, estimate = _grow_forest(table, clipped, rows, len(target), shape, stream)

    # The square root of the residual limits the weight of catastrophic outliers.
    residual = np.maximum(abs(estimate - target[rows]), _MIN_SCATTER)
    _set_error_features(table, estimate, variance, noise)
    stream = RandomStream(seed, "photo-z error trees")
    error_forest, roots = _grow_forest(
        table, np.sqrt(residual), rows, len(rows), _ERROR_FOREST, stream
    )
    ratios = residual / roots**2
    complete_scale, incomplete_scale = (
        float(
            np.quantile(group if len(group) >= MIN_TRAINING_SIZE else ratios, _ONE_SIGMA_FRACTION)
        )
        for group in (ratios[variance == 0], ratios[variance > 0])
    )
    return PhotoZEstimator(
        scales, model, features, redshift_forest, error_forest, (complete_scale, incomplete_scale)
    )


def validate_true_redshifts(redshift: Any, name: str) -> Array:
    """Return `redshift` as an array, whose values must be those of galaxies."""
    redshift = validate_array(redshift, name)
    for value in (float(redshift.min()), float(redshift.max())) if len(redshift) else ():
        if not -0.01 <= value <= MAX_REDSHIFT:  # nearby galaxies can approach the observer
            raise InputError(f"{name} reaches {value:g}, but must lie between 0 and {MAX_REDSHIFT}")
    return redshift


def train_photo_z(
    flux: Any, flux_err: Any, redshift: Any, *, seed: int = defaults.SEED
) -> PhotoZEstimator:
    """Return an estimator of photometric redshifts, trained on galaxies of known `redshift`.

    `flux` and `flux_err` have the shape (galaxies, bands), with 2 to 32 bands in any order and any
    linear unit. A flux may be negative. It is missing if it is masked or not finite, or if its
    error is not finite and positive. Call the result's ``predict`` on other galaxies: the
    estimates of the training set itself are too good.
    """
    flux, flux_err = (to_host(array) for array in _convert_photometry(flux, flux_err))
    redshift = to_host(validate_true_redshifts(redshift, "redshift"))
    if len(redshift) != len(flux):
        raise InputError(f"flux has {len(flux):,} galaxies, but redshift has {len(redshift):,}")
    validate_integer(flux.shape[1], "the number of bands", 2, MAX_BANDS)
    validate_integer(len(flux), "the number of galaxies", MIN_TRAINING_SIZE, MAX_TRAINING_SIZE)
    estimator = fit_estimator(flux.T, flux_err.T, redshift, validate_integer(seed, "the seed", 0))
    for band in np.flatnonzero(np.isnan(estimator.band_scales)):
        _log.warning(f"Band {band} has under {MIN_TRAINING_SIZE} measurements, and is not used")
    return estimator
