"""The ``shapes`` stage: sizes, ellipticities and profiles, lensed if the galaxies have shears."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from addgals_gpu import defaults
from addgals_gpu.arrays import validate_integer
from addgals_gpu.backend import Array
from addgals_gpu.catalog import Catalog, Chunk, ChunkedCatalog, get_cosmology, require_columns
from addgals_gpu.errors import InputError
from addgals_gpu.io.photometry import load_sdss_bands, load_shape_model
from addgals_gpu.photometry.bands import BAND_SHIFT, Photometer, to_magnitudes
from addgals_gpu.photometry.lensed_shapes import (
    INTRINSIC_COLUMNS,
    SHAPE_COLUMNS,
    compute_lensed_shapes,
    list_lensing_inputs,
)
from addgals_gpu.photometry.rows import COUNTER, get_common_redshift, to_float32, validate_chunk
from addgals_gpu.photometry.shapes import ShapeSampler
from addgals_gpu.simulation import Halos
from addgals_gpu.stages.base import CatalogExtent, CatalogStage, OutputColumn

_log = logging.getLogger(__name__)


def _validate_distance(redshift: float | None, source: str) -> None:
    """Reject a snapshot whose `redshift` is 0."""
    if redshift is not None and redshift <= 1e-9:
        raise InputError(
            f"{source} is a snapshot at z = 0, where nothing has an angular size; use a snapshot "
            "at z > 0 or a lightcone, or first evolve its galaxies by `addgals observe --redshift`"
        )


class ShapeStage(CatalogStage):
    """Draws each galaxy's shape from the built-in model."""

    required_columns: Sequence[str] = "mag_r", "g_r"
    output_columns = dict.fromkeys(
        (*SHAPE_COLUMNS, *INTRINSIC_COLUMNS, "sersic_index"), OutputColumn()
    )
    transform_title = "Drawing sizes and shapes"

    def __init__(self, seed: int = defaults.SEED) -> None:
        self._seed, self._model = validate_integer(seed, "the seed", 0), load_shape_model()

    def resolve_limit(
        self, extent: CatalogExtent, limit: float | None, earlier_stages: Sequence[CatalogStage]
    ) -> float | None:
        """Reject a snapshot at z = 0."""
        source = str(extent.files[0]) if extent.files else "the simulation"
        _validate_distance(extent.redshift_range[1], source)
        return limit

    @classmethod
    def remove_stale_outputs(cls, schema: Catalog, changed_columns: Collection[str]) -> Catalog:
        """Return `schema` without this stage's columns, if it drew them for other galaxies."""
        if "shapes" not in schema.attrs or set(cls.required_columns).isdisjoint(changed_columns):
            return schema
        attrs = {name: value for name, value in schema.attrs.items() if name != "shapes"}
        return replace(super().remove_stale_outputs(schema, changed_columns), attrs=attrs)

    def prepare(self, catalog: ChunkedCatalog, halos: Sequence[Halos]) -> Catalog:
        """Validate that the galaxies have colours and distances, and add the attribute."""
        self._schema = schema = catalog.schema
        require_columns(schema, "mag_r")
        colour = "sed_coeffs" if "sed_coeffs" in schema and "g_r" not in schema else "g_r"
        require_columns(schema, colour, suggestion="`addgals seds` adds it")
        self._cosmology = get_cosmology(schema)
        photometry = schema.attrs.get("photometry", {})
        # A box that was observed without evolution lies at the redshift of its magnitudes.
        self._redshift = photometry.get("redshift") or get_common_redshift(schema)
        _validate_distance(self._redshift, schema.source)
        self.required_columns = ["mag_r", colour, *list_lensing_inputs(schema.columns)]
        self.required_columns += ["redshift"] * (self._redshift is None)
        if any(photometry.get("bands", {}).values()):
            _log.warning(
                f"the noise of {schema.source} was drawn without sizes, and is retained; observe "
                "the galaxies after `addgals shapes` for noise that depends on their sizes"
            )
        attrs = {"model": self._model.name, "seed": self._seed, "redshift": self._redshift}
        return replace(schema, attrs=schema.attrs | {"shapes": attrs})

    def preprocess(self, chunk: Chunk, first_row: int) -> Chunk:
        """Validate the columns that come from the input."""
        inputs = {n: values for n, values in chunk.items() if n not in self.computed_columns}
        validate_chunk(inputs, self._schema, first_row)
        return chunk

    @cached_property
    def _sampler(self) -> ShapeSampler:
        return ShapeSampler(self._model, self._cosmology, self._seed, self.backend)

    @cached_property
    def _photometer(self) -> Photometer:
        return Photometer.from_band_shift(load_sdss_bands(), BAND_SHIFT, self.backend)

    def transform(self, chunk: dict[str, Array]) -> dict[str, Array]:
        """Return the intrinsic and the lensed shapes."""
        counters, inputs = chunk[COUNTER], {n: to_float32(chunk[n]) for n in self.required_columns}
        if self._redshift is not None:
            inputs["redshift"] = self.backend.xp.full(len(counters), self._redshift, np.float32)
        if "g_r" not in inputs:
            magnitudes = to_magnitudes(self._photometer.compute_fluxes(inputs["sed_coeffs"]))
            inputs["g_r"] = magnitudes[1] - magnitudes[2]
        columns = self._sampler.draw_shapes(
            counters, inputs["mag_r"], inputs["g_r"], inputs["redshift"]
        )
        return columns | compute_lensed_shapes(inputs | columns)
