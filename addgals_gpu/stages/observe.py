"""The ``observe`` stage: add magnitudes and survey noise, and select by observed magnitudes."""

import logging
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np

from addgals_gpu import defaults
from addgals_gpu.arrays import validate_integer, validate_number
from addgals_gpu.backend import Array, get_backend, to_host
from addgals_gpu.catalog import (
    Catalog,
    Chunk,
    ChunkedCatalog,
    narrow_complete_range,
    require_columns,
)
from addgals_gpu.cosmology import EPOCH_TOLERANCE
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.photometry import (
    build_bands,
    get_filter,
    get_survey,
    load_sdss_bands,
    read_depth_map,
)
from addgals_gpu.model.definition import BUILT_IN_FUNCTIONS
from addgals_gpu.photometry.bands import BAND_SHIFT, Filter
from addgals_gpu.photometry.calculator import (
    FIBRE_DIAMETER,
    ObservationConfig,
    PhotometryCalculator,
    has_sizes,
)
from addgals_gpu.photometry.completeness import (
    CompletenessCheck,
    SourceEffects,
    resolve_apparent_limit,
    resolve_mag_limit,
)
from addgals_gpu.photometry.evolution import EVOLVED_COLUMNS, Evolution, GalaxyEvolver
from addgals_gpu.photometry.lensed_shapes import SHAPE_COLUMNS
from addgals_gpu.photometry.population_table import PopulationSeds
from addgals_gpu.photometry.rows import get_common_redshift, validate_chunk
from addgals_gpu.photometry.sed_library import SedLibrary
from addgals_gpu.photometry.surveys import NOISE_COLUMNS, SURVEYS, Band, Survey, to_column_name
from addgals_gpu.simulation import Halos
from addgals_gpu.stages.base import (
    SELECTED,
    CatalogExtent,
    CatalogStage,
    Option,
    OutputColumn,
    Summary,
)
from addgals_gpu.stages.seds import SedStage, load_population_seds

_log = logging.getLogger(__name__)


def to_list(value: Any) -> list[Any]:
    """Return `value`, which is None, one name, path or survey, or an iterable, as a list."""
    if isinstance(value, str | os.PathLike | Survey):
        return [value]
    return [] if value is None else list(value)


def _parse_band_values(
    entries: Any, survey_bands: Mapping[str, Band], option_name: str, example: str
) -> dict[str, Any]:
    """Return `entries`, a mapping or strings like ``r=24``, by the bands' full names."""
    if isinstance(entries, Mapping):
        pairs: list[Any] = list(entries.items())
    else:
        pairs = [re.split(r"\s*[=<]\s*", str(e).strip(), maxsplit=1) for e in to_list(entries)]
    values: dict[str, Any] = {}
    for pair in pairs:
        if len(pair) != 2:
            raise InputError(f"a {option_name} must be like {example}, not {pair[0]!r}")
        key = to_column_name(str(pair[0]))
        names = [n for n, band in survey_bands.items() if key in (n, to_column_name(band.name))]
        if len(names) != 1 or names[0] in values:
            raise InputError(
                f"the {option_name} for {pair[0]} must name one observed band, once; "
                f"they are {', '.join(names or survey_bands) or 'none, without a --survey'}"
            )
        values[names[0]] = pair[1]
    return values


def _load_bands(
    surveys: Sequence[Survey], extra_filters: Sequence[Filter]
) -> tuple[dict[str, Band], list[Filter]]:
    """Return the bands of `surveys` by column name, and all filters under their column names."""
    survey_bands: dict[str, Band] = {}
    filters: dict[str, Filter] = {}
    for survey in surveys:
        for name, band in survey.get_bands_by_name().items():
            if name in survey_bands:
                raise InputError(f"the band {name} is requested twice")
            with prefix_errors(survey.source):
                survey_bands[name], filters[name] = band, get_filter(band.filter)
    for curve in extra_filters:
        if (name := to_column_name(curve.name)) in filters.keys() - survey_bands.keys() or not name:
            raise InputError(f"the band {curve.name} needs a name that no other band has")
        if not all(map(np.array_equal, filters.setdefault(name, curve)[1:3], curve[1:3])):
            raise InputError(
                f"the band {curve.name} differs from the survey's band {name}; rename it"
            )
    if not filters:
        raise InputError(f"name a --survey ({', '.join(SURVEYS)}) or a --band")
    return survey_bands, [curve._replace(name=name) for name, curve in filters.items()]


class ObservationStage(CatalogStage):
    """Adds each band's columns. With limits, an accumulate pass selects the galaxies."""

    accumulate_title = "Counting the galaxies within the limits"
    transform_title = "Computing magnitudes"

    def __init__(
        self,
        config: ObservationConfig,
        input_files: Sequence[Path] = (),
        *,
        no_evolution: bool = False,
        requires_sizes: bool = False,
    ) -> None:
        self.config, self.input_files, self._no_evolution = config, input_files, no_evolution
        self._requires_sizes = requires_sizes
        self._declare_outputs(has_apparent_magnitudes=True, is_extended=False)
        if not config.survey_bands:
            self.unused_seed_reason = "it applies to the noise of a --survey, but there is none"

    def _declare_outputs(self, *, has_apparent_magnitudes: bool, is_extended: bool) -> None:
        labels = self.config.create_labels(has_apparent_magnitudes, is_extended)
        self.output_columns = {name: OutputColumn(label) for name, label in labels.items()}

    @classmethod
    def from_options(
        cls,
        surveys: Annotated[
            list[str | Path] | None,
            Option("A name from `addgals surveys`, or a YAML file.", "[des-dr2, vhs]", "--survey"),
        ] = None,
        bands: Annotated[
            list[str | Path] | None,
            Option("A filter's name or file, without noise.", "[galex-nuv]", "--band"),
        ] = None,
        band_shift: Annotated[
            float | None, Option("Add absolute magnitudes, in bands shifted to this redshift.", "0")
        ] = None,
        limits: Annotated[
            dict[str, float] | None,
            Option("Select galaxies observed brighter than this, by band.", "{r: 23}", "--limit"),
        ] = None,
        depth_maps: Annotated[
            dict[str, Path] | None,
            Option("A HEALPix map of 10 sigma limits, by band.", "{r: depth.fits}", "--depth-map"),
        ] = None,
        redshift: Annotated[
            float | None,
            Option("Evolve a snapshot's galaxies to this redshift, and observe them there.", "0.5"),
        ] = None,
        incomplete: Annotated[
            bool, Option("Select even if the catalogue is too shallow for the limits.")
        ] = False,
        seed: int = defaults.SEED,
        no_evolution: Annotated[
            bool, Option("Let the redshift change only the distance and the k-corrections.")
        ] = False,
        fibre_diameter: Annotated[
            float | None,
            Option("That of the fibre magnitudes in arcsec, by default 1.5. It needs sizes.", "2"),
        ] = None,
    ) -> Self:
        """Read the files that the options name, and validate the options."""
        survey_list = list(map(get_survey, to_list(surveys)))
        survey_bands, filters = _load_bands(survey_list, list(map(get_filter, to_list(bands))))
        map_paths = _parse_band_values(depth_maps, survey_bands, "depth map", "r=depth.fits")
        for name, path in map_paths.items():
            survey_bands[name] = survey_bands[name]._replace(depth_map=read_depth_map(Path(path)))
        files = [*map(Path, to_list(bands)), *(path for s in survey_list for path in s.files)]
        files += [band.depth_map.file for band in survey_bands.values() if band.depth_map]
        files += [band.filter for band in survey_bands.values() if isinstance(band.filter, Path)]
        limits = {
            name: validate_number(value, f"the limit in {name}", unit="mag")
            for name, value in _parse_band_values(limits, survey_bands, "limit", "r=24").items()
        }
        if incomplete and not limits:
            raise InputError("--incomplete (incomplete) applies to a --limit, but there is none")
        if no_evolution and redshift is None:
            raise InputError(
                "--no-evolution (no_evolution) applies to a --redshift, but there is none"
            )
        for limit in limits.values():
            if not 0 < limit < 50:
                raise InputError(f"a limit is an apparent magnitude, such as 24, not {limit:g}")
        diameter = FIBRE_DIAMETER if fibre_diameter is None else fibre_diameter
        if not 0.1 <= (diameter := validate_number(diameter, "the fibre diameter")) <= 60:
            raise InputError(
                f"--fibre-diameter (fibre_diameter) must be 0.1 to 60 arcsec, not {diameter:g}"
            )
        config = ObservationConfig(
            build_bands(filters),
            survey_bands,
            limits,
            None if band_shift is None else validate_number(band_shift, "the band shift"),
            None if redshift is None else validate_number(redshift, "the redshift", positive=True),
            validate_integer(seed, "the seed", 0),
            incomplete,
            load_sdss_bands().compute_rest_fluxes(BAND_SHIFT)[2],
            diameter,
        )
        return cls(
            config, files, no_evolution=no_evolution, requires_sizes=fibre_diameter is not None
        )

    def resolve_limit(
        self, extent: CatalogExtent, limit: float | None, earlier_stages: Sequence[CatalogStage]
    ) -> float | None:
        """Return the depth at which `extent` includes the galaxies that could pass the limits."""
        source = next(s.config.source for s in earlier_stages if isinstance(s, SedStage))
        seds = source.shapes if isinstance(source, SedLibrary) else source
        effects = SourceEffects(
            any("size_true" in stage.output_columns for stage in earlier_stages),
            sum(stage.depth_margin for stage in earlier_stages),
        )
        if self._requires_sizes and not effects.is_extended:
            raise InputError("observe.fibre_diameter requires sizes; add `shapes: true`")
        if extent.footprint is not None:
            volume = extent.cosmology, extent.footprint, extent.redshift_range
            return resolve_apparent_limit(self.config, seds, *volume, limit, effects)
        redshift = extent.redshift_range[0]
        if effects.is_extended:
            self._validate_size_redshift(redshift, "a run with `shapes`")
        attrs = {"redshift": redshift, "cosmology": asdict(extent.cosmology)}
        schema = Catalog({"sed_coeffs": source.ugriz[:0]}, attrs, files=extent.files)
        PhotometryCalculator(schema, self.config, get_backend("cpu"))  # it rejects z = 0
        population = source if isinstance(source, PopulationSeds) else None
        evolution = self._plan_evolution(schema, population) if self._evolves(schema) else None
        return resolve_mag_limit(
            self.config, seds, extent.cosmology, redshift, limit, evolution, effects
        )

    def _validate_size_redshift(self, size_redshift: float | None, source: str) -> None:
        """Reject a ``redshift`` other than `size_redshift`, at which a box has its sizes."""
        if (redshift := self.config.redshift) is None or size_redshift is None:
            return
        if not math.isclose(1 + redshift, 1 + size_redshift, rel_tol=EPOCH_TOLERANCE):
            raise InputError(
                f"{source} has the angular sizes of z = {round(size_redshift, 3):g}, not of "
                f"--redshift (redshift) {redshift:g}. Run `addgals observe --redshift` on the "
                "galaxies without sizes, then `addgals shapes`, and then observe them again"
            )

    @classmethod
    def remove_stale_outputs(cls, schema: Catalog, changed_columns: Collection[str]) -> Catalog:
        """Return `schema` without the photometry that depends on the `changed_columns`.

        Photometry from before the galaxies had sizes does not depend on them, and is retained.
        """
        kinds = ["fibre_mag", *NOISE_COLUMNS]
        if "sed_coeffs" in changed_columns:
            kinds, cause = [*kinds, "mag_true", "abs_mag"], "its present SEDs' magnitudes"
        elif "magnification" in changed_columns:
            kinds, cause = [*kinds, "mag_true"], "magnitudes that lensing changes"
        elif "size" in changed_columns and any(n.startswith("fibre_mag_") for n in schema):
            cause = "noise that depends on its present sizes"
        else:
            return schema
        if (photometry := schema.attrs.get("photometry", {})).get("limits"):
            raise InputError(f"{schema.source} is cut on {cause}; use the uncut catalogue")
        matches = [re.fullmatch("(?:mag_true|abs_mag)_(.+)", name) for name in schema]
        bands = [match[1] for match in matches if match and "sed_coeffs" in schema]
        stale_columns = {f"{kind}_{band}" for band in bands for kind in kinds} - {"mag_r"}
        attrs = {name: value for name, value in schema.attrs.items() if name != "photometry"}
        if remaining := [m[1] for m in matches if m and m[0] not in stale_columns and photometry]:
            attrs["photometry"] = photometry | {"bands": {name: {} for name in remaining}}
        return replace(schema[[name for name in schema if name not in stale_columns]], attrs=attrs)

    def prepare(self, catalog: ChunkedCatalog, halos: Sequence[Halos]) -> Catalog:
        """Validate that `catalog` can be observed, and add the attribute ``photometry``."""
        config, schema = self.config, catalog.schema
        self._schema = schema
        require_columns(schema, "sed_coeffs", suggestion="`addgals seds` adds it")
        if self._requires_sizes:
            suggestion = "--fibre-diameter requires the sizes of `addgals shapes`"
            require_columns(schema, *SHAPE_COLUMNS, suggestion=suggestion)
        if has_sizes(schema):
            size_redshift = schema.attrs.get("shapes", {}).get("redshift")
            self._validate_size_redshift(size_redshift, schema.source)
        self._declare_outputs(
            has_apparent_magnitudes=config.has_apparent_magnitudes(schema),
            is_extended=has_sizes(schema),
        )
        self.required_columns = self._calculator.required_columns
        photometry = self._merge_attrs(schema.attrs.get("photometry", {}))
        self._evolution: Evolution | None = None
        if self._evolves(schema):
            schema, photometry = self._prepare_evolution(schema), self._merge_attrs({})
        if config.limits:
            self._completeness = CompletenessCheck(catalog, config, self._evolution)
            names = (
                self.required_columns
                if self._evolution
                else self._limit_calculator.required_columns
            )
            self.accumulate_columns = [*names, *["mag_r"] * ("mag_r" in schema)]
        return replace(schema, attrs=schema.attrs | {"photometry": photometry})

    def _evolves(self, schema: Catalog) -> bool:
        """Return whether the box of `schema` is to be evolved to another redshift."""
        redshift = self.config.redshift
        if redshift is None or self._no_evolution or "redshift" not in schema.attrs:
            return False
        start = get_common_redshift(schema) or 0.0
        return not math.isclose(1 + redshift, 1 + start, rel_tol=EPOCH_TOLERANCE)

    def _plan_evolution(self, schema: Catalog, seds: PopulationSeds | None) -> Evolution:
        """Return the evolution of `schema`, whose SEDs must be a population's `seds`."""
        start, stop = get_common_redshift(schema) or 0.0, self.config.redshift or 0.0
        if seds is None:
            raise InputError(
                f"{schema.source} has the galaxies of z = {round(start, 3):g}, and its SEDs are "
                f"from no population, so they cannot be evolved to --redshift {stop:g}. Run "
                "`addgals seds` with a population, as by default; or pass --no-evolution "
                "(no_evolution) to change only the distance and the k-corrections"
            )
        settings = schema.attrs.get("settings", {})
        name = str(settings.get("luminosity_function")).partition(" with ")[0]
        function = BUILT_IN_FUNCTIONS.get(name, seds.population.luminosity_function)
        function = function.with_parameters(**settings.get("luminosity_parameters", {}))
        evolution = Evolution(seds, function, start, stop)
        evolution.validate_redshift()
        return evolution

    def _prepare_evolution(self, schema: Catalog) -> Catalog:
        """Declare the evolved columns, and return the evolved `schema` without stale magnitudes."""
        attrs, seds = schema.attrs.get("seds", {}), None
        if "population" in attrs:
            with prefix_errors(f"the SEDs of {schema.source}"):
                seds = load_population_seds(attrs.get("population_file", attrs["population"]))
        self._evolution = evolution = self._plan_evolution(schema, seds)
        require_columns(schema, *EVOLVED_COLUMNS)
        self.required_columns = [*self.required_columns, "mag_r", "g_r"]
        self.required_columns.remove("sed_coeffs")
        self.output_columns = {
            **self.output_columns,
            **{name: OutputColumn(shape=schema[name].shape[1:]) for name in EVOLVED_COLUMNS},
        }
        _log.info(
            f"Evolving mag_r, g_r and sed_coeffs from z = {round(evolution.start, 3):g} to "
            f"{evolution.stop:g}. The positions, and so the clustering, remain the snapshot's"
        )
        return evolution.convert_schema(self.remove_stale_outputs(schema, EVOLVED_COLUMNS))

    def _merge_attrs(self, previous: dict[str, Any]) -> dict[str, Any]:
        """Return the `previous` attribute ``photometry``, with this observation's bands added."""
        config, schema = self.config, self._schema
        for name in previous.get("limits", {}):
            if name in config.survey_bands:
                raise InputError(
                    f"{schema.source} is already cut on its noise in {name}; "
                    "observe the uncut catalogue"
                )
        bands = dict(previous.get("bands", {}))
        for name, attrs in config.to_attrs(has_sizes(schema)).items():
            bands[name] = bands.get(name, {}) | attrs
        attrs = previous | {
            "bands": bands,
            "limits": {**previous.get("limits", {}), **config.limits},
        }
        if config.has_apparent_magnitudes(schema):
            redshift = config.get_common_redshift(schema)
            if redshift is not None and attrs.setdefault("redshift", redshift) != redshift:
                raise InputError(
                    f"{schema.source} has magnitudes at z = {previous['redshift']:g} already"
                )
        return attrs

    @cached_property
    def _evolver(self) -> GalaxyEvolver:
        assert self._evolution is not None
        return GalaxyEvolver(self._evolution, self._schema.attrs["seds"]["seed"], self.backend)

    def _evolve_chunk(self, chunk: Chunk, first_row: int) -> dict[str, Array]:
        """Return the columns that the evolution replaces, if there is one."""
        if self._evolution is None:
            return {}
        validate_chunk({"mag_r": chunk["mag_r"]}, self._schema, first_row)
        return self._evolver.evolve_chunk(chunk)

    @cached_property
    def _calculator(self) -> PhotometryCalculator:
        return PhotometryCalculator(self._schema, self.config, self.backend)

    @cached_property
    def _limit_calculator(self) -> PhotometryCalculator:
        bands = self.config.bands.select_bands(self.config.limits)
        config = replace(self.config, bands=bands, band_shift=None, fibre_diameter=None)
        return PhotometryCalculator(self._schema, config, self.backend)

    def accumulate(self, chunk: Chunk, first_row: int) -> tuple[Chunk, Summary]:
        """Select the galaxies that pass the limits, and count those at the faint boundaries."""
        calculator, config = self._limit_calculator, self.config
        evolved = self._evolve_chunk(chunk, first_row)
        inputs = calculator.prepare_inputs(
            chunk | evolved, first_row, {*self.computed_columns, *evolved}
        )
        columns = calculator.compute_columns(
            {n: self.backend.asarray(v) for n, v in inputs.items()}
        )
        coeffs = inputs["sed_coeffs"]  # only a sample of them is required on the host
        chunk = {name: to_host(chunk[name]) for name in ("mag_r", "redshift") if name in chunk}
        chunk |= {f"mag_{name}": to_host(columns[f"mag_{name}"]) for name in config.limits}
        for name, depth_map in config.get_limit_depth_maps().items():
            if "footprint" in self._schema.attrs and np.isnan(inputs[f"depth {name}"]).any():
                raise depth_map.create_coverage_error(self._schema.source)
        passes = [chunk[f"mag_{name}"] < limit for name, limit in config.limits.items()]
        is_selected = np.all(passes, axis=0)
        summary = self._completeness.summarize_chunk(chunk, coeffs, np.flatnonzero(is_selected))
        rejected = chunk["mag_r"][~is_selected] if "mag_r" in chunk else np.empty(0)
        return {SELECTED: is_selected}, summary | {"min_rejected": rejected.min(initial=np.inf)}

    def finalize(self, summaries: Iterator[Summary], schema: Catalog) -> Catalog:
        """Validate the catalogue's depth, and record down to which M_r a box stays complete."""
        check, brightest_rejected = self._completeness, math.inf
        for summary in summaries:
            check.add_summary(summary)
            brightest_rejected = min(brightest_rejected, float(summary["min_rejected"]))
        if not self.config.incomplete:
            check.validate_depth()
        _log.log(
            logging.INFO if check.counts["selected"] else logging.WARNING,
            f"{check.counts['selected']:,} of {check.counts['rows']:,} galaxies pass the limits",
        )
        if "box_size" in schema.attrs and math.isfinite(brightest_rejected):
            if self._evolution is not None:
                brightest_rejected = self._evolution.convert_magnitude(brightest_rejected)
            return narrow_complete_range(schema, "mag_r", None, brightest_rejected)
        return schema

    def preprocess(self, chunk: Chunk, first_row: int) -> Chunk:
        """Validate and evolve `chunk`, and look up its depth maps."""
        evolved = self._evolve_chunk(chunk, first_row)
        valid_columns = {*self.computed_columns, *evolved}
        return self._calculator.prepare_inputs(chunk | evolved, first_row, valid_columns) | evolved

    def transform(self, chunk: dict[str, Array]) -> dict[str, Array]:
        """Return the magnitudes, fluxes and errors in all bands."""
        return self._calculator.compute_columns(chunk)
