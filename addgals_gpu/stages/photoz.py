"""The ``photoz`` stage: photometric redshifts, and tomographic bins with their true n(z)."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from addgals_gpu import defaults, progress
from addgals_gpu.arrays import validate_integer
from addgals_gpu.backend import CPU_BACKEND, Array, Backend, HostArray, to_host
from addgals_gpu.catalog import (
    Catalog,
    Chunk,
    ChunkedCatalog,
    Label,
    concatenate_chunks,
    get_row_count,
    require_columns,
)
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.photometry import photo_z, tomography
from addgals_gpu.photometry.photo_z_features import MAX_BANDS, find_measured
from addgals_gpu.photometry.surveys import to_column_name
from addgals_gpu.random import RandomStream
from addgals_gpu.simulation import Halos
from addgals_gpu.stages.base import CatalogExtent, CatalogStage, Option, OutputColumn, Summary
from addgals_gpu.stages.observe import ObservationStage, to_list

DEFAULT_TRAINING_SIZE, DEFAULT_BIN_COUNT = 50_000, 4

_ATTRIBUTE, _TABLE = "photo_z", "nz"
_KEY = "sample key"
_MIN_GALAXY_COUNT = 50
_MIN_SAMPLE_SIZE = 100_000  # its quantiles equalise four bins to 0.6%
_FIVE_FOLD_LIMIT = 40_000  # galaxies; half of a smaller catalogue would be a poor training set

_OUTPUT_COLUMNS = {
    "redshift_phot": OutputColumn(Label("", "Photometric redshift, or NaN without any flux")),
    "redshift_phot_err": OutputColumn(Label("", "Half-width of its 68% interval")),
    "tomographic_bin": OutputColumn(
        Label("", "Bin of redshift_phot, counting from 0, or -1"), dtype=np.int16
    ),
}

_log = logging.getLogger(__name__)


def _select_bands(available: Collection[str], requested: Sequence[str], source: str) -> list[str]:
    """Return the `available` bands that are `requested` by name or by survey, or else all."""
    if not available:
        raise InputError(
            f"{source} has no noisy fluxes, in columns flux_BAND and flux_err_BAND; "
            "`addgals observe --survey` (observe.surveys) adds them"
        )
    selected = set() if requested else set(available)
    for text in requested:
        key = to_column_name(text)
        by_band = [name for name in available if f"_{name}".endswith(f"_{key}")]
        by_band = [key] if key in by_band else by_band
        by_survey = [name for name in available if name.startswith(f"{key}_")]
        if len(by_band) > 1 or not (by_band or by_survey):
            raise InputError(
                f"--band (bands) {text} must name one noisy band of {source}, or a survey; "
                f"the bands are {', '.join(by_band or available)}"
            )
        selected.update(by_band or by_survey)
    if not 2 <= len(selected) <= MAX_BANDS:
        raise InputError(
            f"photometric redshifts require 2 to {MAX_BANDS} noisy bands, not {len(selected)}; "
            f"{source} has {', '.join(available)}, and --band (bands) selects among them"
        )
    return sorted(selected)


class PhotoZStage(CatalogStage):
    """Trains an estimator for each fold of the galaxies, on a subsample of the other folds.

    The accumulate pass predicts, since the bins' n(z) must be known before the output is written.
    """

    output_columns = _OUTPUT_COLUMNS
    accumulate_title = "Estimating photometric redshifts"

    def __init__(
        self,
        bands: Annotated[
            list[str | Path] | None,
            Option("Use only this noisy band, or this survey's.", "[g, r, i, z]", "--band"),
        ] = None,
        training_size: Annotated[
            int, Option("The largest number of galaxies that train an estimator.")
        ] = DEFAULT_TRAINING_SIZE,
        bins: Annotated[
            Any, Option("Tomographic bins: a count of equally populated ones, or their edges.")
        ] = DEFAULT_BIN_COUNT,
        seed: int = defaults.SEED,
    ) -> None:
        self._requested_bands = [str(band) for band in to_list(bands)]
        self._training_size = validate_integer(
            training_size, "training_size", _MIN_GALAXY_COUNT, photo_z.MAX_TRAINING_SIZE
        )
        self._bins = tomography.parse_bins(bins)
        self._seed = validate_integer(seed, "the seed", 0)

    def resolve_limit(
        self, extent: CatalogExtent, limit: float | None, earlier_stages: Sequence[CatalogStage]
    ) -> float | None:
        """Reject a periodic box, and a run that does not observe the requested bands."""
        if extent.footprint is None:
            raise InputError("photo_z requires a lightcone: a snapshot has only one redshift")
        observers = [stage for stage in earlier_stages if isinstance(stage, ObservationStage)]
        bands = [name for stage in observers for name in stage.config.survey_bands]
        _select_bands(bands, self._requested_bands, "the run")
        return limit

    @classmethod
    def remove_stale_outputs(cls, schema: Catalog, changed_columns: Collection[str]) -> Catalog:
        """Return `schema` without its photometric redshifts, if any noisy flux changes.

        The flux may be of a new band, because its limit removes galaxies from the n(z).
        """
        if _ATTRIBUTE not in schema.attrs or not any(
            name.startswith("flux_err_") for name in changed_columns
        ):
            return schema
        return replace(
            schema[[name for name in schema if name not in cls.output_columns]],
            attrs={name: value for name, value in schema.attrs.items() if name != _ATTRIBUTE},
            tables={name: table for name, table in schema.tables.items() if name != _TABLE},
        )

    def prepare(self, catalog: ChunkedCatalog, halos: Sequence[Halos]) -> Catalog:
        """Train the estimators, choose the bins' edges, and add the attribute ``photo_z``."""
        schema = catalog.schema
        self._declare_inputs(schema)
        sample = self._draw_sample(catalog)
        if (galaxy_count := get_row_count(sample)) < _MIN_GALAXY_COUNT:
            raise InputError(
                f"{schema.source} has {galaxy_count} galaxies with a measured flux, but training "
                f"photometric redshifts requires at least {_MIN_GALAXY_COUNT}"
            )
        self._fold_count = (
            2 if galaxy_count >= min(2 * self._training_size, _FIVE_FOLD_LIMIT) else 5
        )
        flux, flux_err = self._stack_photometry(sample, CPU_BACKEND)
        folds = sample[_KEY] % np.uint64(self._fold_count)
        training_rows = [
            np.flatnonzero(folds != fold)[: self._training_size] for fold in range(self._fold_count)
        ]
        self._estimators = []
        with (
            progress.track_step("Training photometric redshifts", self._fold_count) as advance,
            prefix_errors(schema.source),
        ):
            for rows in training_rows:
                arrays = flux[:, rows], flux_err[:, rows], sample["redshift"][rows]
                self._estimators.append(photo_z.fit_estimator(*arrays, self._seed))
                advance(1)
        scales = np.sum([estimator.band_scales for estimator in self._estimators], axis=0)
        for band in np.compress(np.isnan(scales), self._bands):
            _log.warning(f"{schema.source}: the band {band} has too few measurements to train on")
        if isinstance(self._bins, int):
            estimates = self._predict_folds(sample, sample[_KEY])[0]
            self._edges = tomography.compute_quantile_edges(
                estimates[np.isfinite(estimates)], self._bins, float(sample["redshift"].max())
            )
        else:
            self._edges = self._bins
        attrs = {
            "bands": self._bands,
            "training_size": min(map(len, training_rows)),
            "fold_count": self._fold_count,
            "bin_edges": self._edges,
            "seed": self._seed,
        }
        return replace(schema, attrs=schema.attrs | {_ATTRIBUTE: attrs})

    def _declare_inputs(self, schema: Catalog) -> None:
        """Choose the bands of `schema`, and validate their columns."""
        require_columns(schema, "redshift", suggestion="photometric redshifts require a lightcone")
        names = [name.removeprefix("flux_err_") for name in schema if name.startswith("flux_err_")]
        names = [name for name in names if f"flux_{name}" in schema]
        self._bands = _select_bands(names, self._requested_bands, schema.source)
        self.accumulate_columns = ["redshift"]
        for band in self._bands:
            flux, error = f"flux_{band}", f"flux_err_{band}"
            units = {schema.label(name).unit for name in (flux, error)} - {""}
            if len(units) > 1 or schema[flux].ndim > 1 or schema[error].ndim > 1:
                raise InputError(
                    f"{schema.source}: {flux} and {error} must be scalar columns of one unit"
                )
            self.accumulate_columns += [flux, error]
        if "id" in schema and not schema.attrs.get("foreign"):
            self.accumulate_columns.append("id")
        self._source = schema.source

    def _stack_photometry(self, chunk: Chunk, backend: Backend) -> list[Array]:
        """Return the fluxes and their errors as arrays (bands, galaxies) of `backend`."""
        return [
            backend.xp.stack([backend.asarray(chunk[f"{kind}_{band}"]) for band in self._bands])
            for kind in ("flux", "flux_err")
        ]

    def _compute_keys(self, chunk: Chunk) -> HostArray:
        """Return each galaxy's 64 random bits, which decide its fold and its rank in the sample.

        Without this program's IDs they are a hash of the fluxes, so duplicate rows share a fold.
        """
        stream = RandomStream(self._seed, "photo-z sample")
        if "id" in self.accumulate_columns:
            return np.asarray(stream.draw_bits(to_host(chunk["id"])))
        keys = np.zeros(get_row_count(chunk), np.uint64)
        for band in self._bands:
            flux = np.nan_to_num(to_host(chunk[f"flux_{band}"]).astype(np.float64))
            keys = stream.draw_bits(keys ^ flux.view(np.uint64))
        return keys

    def _draw_sample(self, catalog: ChunkedCatalog) -> Chunk:
        """Return the galaxies with a measured flux that have the lowest keys, in their order."""
        size = max(round(2.1 * self._training_size), _MIN_SAMPLE_SIZE)
        max_key = np.iinfo(np.uint64).max

        def merge_candidates() -> Chunk:
            columns = concatenate_chunks(candidates)
            rows = np.argsort(columns[_KEY], kind="stable")[:size]
            return {name: values[rows] for name, values in columns.items()}

        empty = {name: catalog.schema[name] for name in self.accumulate_columns}
        candidates = [empty | {_KEY: np.empty(0, np.uint64)}]
        with progress.track_step("Drawing the training set", catalog.row_count) as advance:
            for chunk in catalog.report_progress(advance).iter_chunks(self.accumulate_columns):
                photo_z.validate_true_redshifts(
                    chunk["redshift"], f"the redshift of {self._source}"
                )
                chunk = chunk | {_KEY: self._compute_keys(chunk)}
                rows = np.flatnonzero(chunk[_KEY] <= max_key)
                chunk = {name: values[rows] for name, values in chunk.items()}
                has_flux = find_measured(*self._stack_photometry(chunk, CPU_BACKEND)).any(axis=0)
                candidates.append({name: values[has_flux] for name, values in chunk.items()})
                if sum(map(get_row_count, candidates)) > 2 * size:
                    candidates = [merge_candidates()]
                    max_key = candidates[0][_KEY][-1]
        return merge_candidates()

    @cached_property
    def _predictors(self) -> list[Callable[[Array, Array], photo_z.PhotoZ]]:
        return [estimator.create_predictor(self.backend) for estimator in self._estimators]

    def _predict_folds(self, chunk: Chunk, keys: HostArray) -> HostArray:
        """Return the estimates and errors of `chunk`, each from the estimator of its fold."""
        flux, flux_err = self._stack_photometry(chunk, self.backend)
        result = np.empty((2, len(keys)), np.float32)
        folds = keys % np.uint64(self._fold_count)
        for fold, predict_chunk in enumerate(self._predictors):
            if len(rows := np.flatnonzero(folds == fold)):
                indices = self.backend.asarray(rows)
                outputs = predict_chunk(flux[:, indices], flux_err[:, indices])
                result[:, rows] = list(map(to_host, outputs))
        return result

    def accumulate(self, chunk: Chunk, first_row: int) -> tuple[Chunk, Summary]:
        """Return the output columns, and the counts by true redshift and bin."""
        estimates, errors = self._predict_folds(chunk, self._compute_keys(chunk))
        bins = tomography.assign_bins(estimates, self._edges)
        redshift, bin_count = to_host(chunk["redshift"]), len(self._edges) - 1
        summary = {"cell_counts": tomography.count_true_redshifts(redshift, bins, bin_count)}
        return dict(zip(self.output_columns, (estimates, errors, bins), strict=True)), summary

    def finalize(self, summaries: Iterator[Summary], schema: Catalog) -> Catalog:
        """Add the table ``nz``."""
        bin_count = len(self._edges) - 1
        cell_counts = (summary["cell_counts"] for summary in summaries)
        table = tomography.create_distribution_table(cell_counts, bin_count)
        totals = [int(table[f"count_{index}"].sum()) for index in range(bin_count)]
        _log.log(
            logging.INFO if all(totals) else logging.WARNING,
            f"The tomographic bins have {', '.join(map(str, totals))} galaxies",
        )
        return replace(schema, tables=schema.tables | {_TABLE: table})

    def transform(self, chunk: dict[str, Array]) -> dict[str, Array]:
        """Return no further columns: `accumulate` has computed all."""
        return {}
