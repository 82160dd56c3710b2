"""How deep a catalogue must be for limits on observed magnitudes, and whether it is that deep.

A depth is a value of ``populate --apparent-limit``, which knows no SEDs. If galaxies at a faint
boundary of a catalogue pass the limits, fainter ones would have passed too.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from addgals_gpu import defaults
from addgals_gpu.backend import Array, HostArray, convert_like, to_host
from addgals_gpu.catalog import Chunk, ChunkedCatalog, get_cosmology
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.model.luminosity import FAINTEST_MAGNITUDE
from addgals_gpu.photometry.bands import ZERO_POINT, Bands, to_flux
from addgals_gpu.photometry.calculator import ObservationConfig, has_sizes
from addgals_gpu.photometry.evolution import Evolution
from addgals_gpu.photometry.population_table import PopulationSeds
from addgals_gpu.photometry.profiles import compute_disc_area
from addgals_gpu.photometry.surveys import Band, compute_median_error
from addgals_gpu.sky.distances import get_distance_table

if TYPE_CHECKING:
    from addgals_gpu.sky.footprints import Footprint

_MAX_SED_COUNT = 10_000  # in the sample that a depth is computed from
_MAX_MISSED_FRACTION = 1e-3  # of the SEDs, which may lie beyond the depth
_MIN_REDSHIFT_WEIGHT = 1e-3  # of the peak of n(z), below which a redshift sets no depth
_MAX_NOISE_SIGMA = 3.5
_MIN_FLUX_FRACTION = 0.1  # of a limit's flux, where noise alone could pass the limit
_LARGE_SIZE = 0.6  # arcsec: a round disc that is noisier than most faint galaxies
_BOUNDARY_WIDTH = 0.1  # in magnitudes

# The fraction of the selected galaxies that may lie within _BOUNDARY_WIDTH of each boundary.
# "cap" is the limit that max_fraction or the luminosity function sets. It usually affects only the
# lowest redshifts, which `populate` reports.
_TOLERANCES = {"mag_limit": 0.002, "apparent_limit": 0.002, "cap": 0.005}

_log = logging.getLogger(__name__)


class SourceEffects(NamedTuple):
    """What lets a faint galaxy pass a limit, besides its SED and the band's own noise."""

    is_extended: bool = False
    depth_margin: float = 0.0  # the magnitudes by which lensing may brighten it


_NO_EFFECTS = SourceEffects()


def _get_k_correction() -> float:
    """Return the k-correction that `populate` assumes. Its module imports much of SciPy."""
    from addgals_gpu.galaxies.redshift_slices import K_CORRECTION

    return K_CORRECTION


def _compute_faintest_true_magnitude(band: Band, limit: float, is_extended: bool) -> float:
    """Return the faintest true magnitude that the noise of `band` can scatter across `limit`."""
    flux, min_depth = np.array([to_flux(limit)]), band.depth_map and band.depth_map.limits.min()
    depth, area = None if min_depth is None else np.array([min_depth]), 1.0
    if is_extended:
        area = compute_disc_area(max(_LARGE_SIZE, band.source_size), band.seeing)
        area /= compute_disc_area(band.source_size, band.seeing)
    error = compute_median_error(band, flux, depth, area)
    min_flux = flux - _MAX_NOISE_SIGMA * error * math.exp(band.scatter)
    return ZERO_POINT - 2.5 * math.log10(np.maximum(min_flux, _MIN_FLUX_FRACTION * flux)[0])


def _compute_depth_offset(cosmology: Cosmology, redshift: Any) -> HostArray:
    """Return a galaxy's depth minus its absolute magnitude."""
    return get_distance_table(cosmology).compute_distance_modulus(redshift) + _get_k_correction()


def _compute_sed_depths(
    bands: Bands,
    limits: Mapping[str, float],
    seds: HostArray | PopulationSeds,
    redshifts: HostArray,
    cosmology: Cosmology,
) -> HostArray:
    """Return the depth at which each SED reaches its first limit, as (redshifts, SEDs).

    A population's SEDs are those of the galaxies at the limits. The redshifts at which it has
    almost none within them are left out.
    """
    bands = bands.select_bands(limits)
    template_fluxes = bands.interpolate_fluxes(redshifts)
    magnitudes = np.array([limits[name] for name in bands.names])[:, None]

    def compute_depths(shapes: HostArray) -> HostArray:
        fluxes = template_fluxes @ shapes.swapaxes(-1, -2)
        return (magnitudes + 2.5 * np.log10(fluxes)).min(axis=1) + _get_k_correction()

    if not isinstance(seds, PopulationSeds):
        return compute_depths(seds[:: 1 + len(seds) // _MAX_SED_COUNT])
    offsets = _compute_depth_offset(cosmology, np.maximum(redshifts, 1e-3))
    mag_r = magnitudes.min() - offsets
    for count in _MAX_SED_COUNT // 10, _MAX_SED_COUNT:  # the SEDs depend weakly on `mag_r`
        depths = compute_depths(seds.draw_shapes(redshifts, mag_r, count))
        mag_r = np.quantile(depths, 0.9, axis=1) - offsets
    function = seds.population.luminosity_function
    densities = [function.cumulative(*pair) for pair in zip(mag_r, redshifts, strict=True)]
    weights = np.array(densities) * 10 ** (0.4 * offsets) / (1 + redshifts) ** 3.5  # about dV/dz
    return depths[weights >= _MIN_REDSHIFT_WEIGHT * weights.max()]


def compute_required_depth(
    config: ObservationConfig,
    seds: HostArray | PopulationSeds,
    redshift_range: tuple[float, float],
    cosmology: Cosmology,
    effects: SourceEffects = _NO_EFFECTS,
) -> float:
    """Return the depth that includes the galaxies whose SED or noise could pass all limits.

    `seds` is a population, or coefficients that are scaled to M_r = 0.
    """
    limits = {
        name: _compute_faintest_true_magnitude(
            config.survey_bands[name], limit, effects.is_extended
        )
        for name, limit in config.limits.items()
    }
    redshifts = np.unique(np.linspace(*redshift_range, 33))
    depths = _compute_sed_depths(config.bands, limits, seds, redshifts, cosmology)
    depth = float(np.quantile(depths, 1 - _MAX_MISSED_FRACTION, axis=1).max())
    return math.ceil(100 * (depth + effects.depth_margin)) / 100


def resolve_apparent_limit(
    config: ObservationConfig,
    seds: HostArray | PopulationSeds,
    cosmology: Cosmology,
    footprint: "Footprint",
    redshift_range: tuple[float, float],
    apparent_limit: float | None,
    effects: SourceEffects,
) -> float | None:
    """Return the `apparent_limit` of a lightcone, or reject one that `config` cannot observe."""
    if config.redshift is not None:
        raise InputError("observe.redshift applies to a snapshot, not to a lightcone")
    config.bands.validate_redshift_range(*redshift_range)
    if not config.limits:
        return apparent_limit
    for depth_map in config.get_limit_depth_maps().values():
        pixels, covered_fractions = footprint.list_pixels(depth_map.nside)
        if not np.isin(pixels[covered_fractions > 0], depth_map.pixels).all():
            raise depth_map.create_coverage_error("the footprint")
    depth = compute_required_depth(config, seds, redshift_range, cosmology, effects)
    if apparent_limit is None:
        _log.info(f"Populating to an apparent limit of {depth:g}, as the observed limits require")
        return depth
    if apparent_limit < depth and not config.incomplete:
        raise InputError(
            f"the limits on observed magnitudes need an apparent_limit of {depth:g}, not "
            f"{apparent_limit:g}; omit that key"
        )
    return apparent_limit


def _undo_evolution(mag_r: float, evolution: Evolution | None) -> float:
    """Return the magnitude in the snapshot of a galaxy that is observed with `mag_r`."""
    return mag_r if evolution is None else evolution.convert_magnitude(mag_r, is_reverse=True)


def resolve_mag_limit(
    config: ObservationConfig,
    seds: HostArray | PopulationSeds,
    cosmology: Cosmology,
    snapshot_redshift: float,
    mag_limit: float | None,
    evolution: Evolution | None,
    effects: SourceEffects,
) -> float | None:
    """Return the `mag_limit` of a snapshot, deepened if half of the SEDs pass at the default.

    Where the default is only marginal it is retained, and `CompletenessCheck` tests the galaxies.
    """
    if mag_limit is not None or not config.limits or config.incomplete:
        return mag_limit
    redshift = config.redshift or snapshot_redshift
    offset = float(_compute_depth_offset(cosmology, redshift))
    depths = _compute_sed_depths(config.bands, config.limits, seds, np.array([redshift]), cosmology)
    if _undo_evolution(float(np.median(depths)) - offset, evolution) < defaults.MAG_LIMIT:
        return None
    depth = compute_required_depth(config, seds, (redshift, redshift), cosmology, effects)
    mag_limit = min(
        math.ceil(100 * _undo_evolution(depth - offset, evolution)) / 100, FAINTEST_MAGNITUDE
    )
    _log.info(f"Populating to a mag_limit of {mag_limit:g}, as the observed limits require")
    return mag_limit


def _is_explicit_mag_limit(settings: Mapping[str, Any]) -> bool:
    """Return whether the user chose a catalogue's ``mag_limit``, as part of the selection."""
    if "mag_limit_is_default" in settings:
        return not settings["mag_limit_is_default"]
    # Without that setting, a value that could be the default is treated as the default. That of
    # `sham`, whose catalogues have a proxy, can be any value.
    return "proxy" not in settings and (
        settings["mag_limit"] != defaults.MAG_LIMIT or settings.get("apparent_limit") is not None
    )


class CompletenessCheck:
    """Counts the selected galaxies of `catalog` at each faint boundary, chunk by chunk.

    `counts` has the keys of `_TOLERANCES`; ``rows`` and ``selected``; ``rows_at_mag_limit``,
    whether selected or not; and ``dimmed``, the selected galaxies that would also pass if dimmed
    to the mag_limit. All values of ``mag_r`` are those before the `evolution`.
    """

    def __init__(
        self, catalog: ChunkedCatalog, config: ObservationConfig, evolution: Evolution | None
    ) -> None:
        self._schema = schema = catalog.schema
        self._config, self._evolution = config, evolution
        self._settings = schema.attrs.get("settings", {}) if "mag_r" in schema else {}
        self._has_limit = any(self._settings.get(name) is not None for name in _TOLERANCES)
        if not self._has_limit and "mag_r" in schema and catalog.row_count:
            faintest = max(float(chunk["mag_r"].max()) for chunk in catalog.iter_chunks(["mag_r"]))
            self._settings = {"mag_limit": faintest, "mag_limit_is_default": False}
        self.counts: Counter[str] = Counter()
        self._max_redshift = 0.0
        self._boundary_coeffs = schema["sed_coeffs"]

    def _compute_boundaries(self, redshift: HostArray | None) -> dict[str, HostArray | float]:
        """Return the absolute magnitude of each boundary, by its key in `_TOLERANCES`."""
        boundaries = {}
        if (mag_limit := self._settings.get("mag_limit")) is not None:
            boundaries["mag_limit"] = mag_limit
        if redshift is None or not self._settings:
            return boundaries
        if (depth := self._settings.get("apparent_limit")) is not None:
            offset = _compute_depth_offset(get_cosmology(self._schema), redshift)
            boundaries["apparent_limit"] = depth - offset
        if (table := self._schema.tables.get("completeness")) is not None:
            is_capped = table["mag_limit"] < table["wanted_limit"]
            if is_capped.any():
                capped_rows = table[is_capped]
                cap = np.interp(redshift, capped_rows["redshift"], capped_rows["mag_limit"])
                in_range = np.interp(redshift, table["redshift"], is_capped) > 0
                boundaries["cap"] = np.where(in_range, cap, np.inf)
        return boundaries

    def summarize_chunk(
        self, chunk: Chunk, coeffs: Array, selected_rows: HostArray
    ) -> dict[str, Any]:
        """Return the counts of `chunk`, which has observed magnitudes. `selected_rows` pass.

        `coeffs` are its SEDs, on any device.
        """
        redshift = chunk.get("redshift")
        counts = {"rows": len(coeffs), "selected": len(selected_rows)}
        boundary_rows = [selected_rows[:0]]
        for name, boundary in self._compute_boundaries(redshift).items():
            at_boundary = chunk["mag_r"] > boundary - _BOUNDARY_WIDTH
            counts[name] = int(at_boundary[selected_rows].sum())
            boundary_rows.append(np.flatnonzero(at_boundary))
            if name == "mag_limit":
                dimming = np.maximum(boundary - chunk["mag_r"][selected_rows], 0)
                limits = self._config.limits.items()
                passes = [chunk[f"mag_{n}"][selected_rows] + dimming < limit for n, limit in limits]
                counts["dimmed"] = int(np.all(passes, axis=0).sum())
                counts["rows_at_mag_limit"] = len(boundary_rows[-1])
        sample_rows = convert_like(coeffs, np.concatenate(boundary_rows)[:_MAX_SED_COUNT])
        return {
            "count_names": list(counts),
            "counts": list(counts.values()),
            "max_redshift": 0.0 if redshift is None else redshift.max(),
            "boundary_coeffs": to_host(coeffs[sample_rows]),
        }

    def add_summary(self, summary: Mapping[str, Any]) -> None:
        """Add a `summary` from `summarize_chunk` to the totals."""
        for name, count in zip(summary["count_names"], summary["counts"], strict=True):
            self.counts[str(name)] += int(count)
        self._max_redshift = max(self._max_redshift, float(summary["max_redshift"]))
        coeffs = np.concatenate([self._boundary_coeffs, summary["boundary_coeffs"]])
        self._boundary_coeffs = coeffs[:_MAX_SED_COUNT]

    def _estimate_boundary_fraction(self, name: str) -> float:
        """Return the fraction of the selected galaxies that lie at the boundary `name`."""
        counts = self.counts
        if not (selected_count := counts["selected"]):
            return 0.0
        # Two galaxies can be outliers, unless they are over 2% of the sample.
        if counts[name] > min(2, 0.02 * selected_count):
            return counts[name] / selected_count
        # A bright cut reaches an absolute limit only in a small volume, which may have no galaxy
        # at that limit. All galaxies in that volume give the expected count.
        if name == "mag_limit" and counts["dimmed"] > 2:
            return counts["dimmed"] * counts["rows_at_mag_limit"] / counts["rows"] / selected_count
        return 0.0

    def _format_required_limit(self) -> str:
        """Return the option of `populate` that gives a complete sample."""
        shapes = self._boundary_coeffs / (self._boundary_coeffs @ self._config.r_band)[:, None]
        redshift = self._config.get_common_redshift(self._schema)
        redshift_range = (0.0, self._max_redshift) if redshift is None else (redshift, redshift)
        cosmology = get_cosmology(self._schema)
        effects = SourceEffects(has_sizes(self._schema))
        depth = compute_required_depth(self._config, shapes, redshift_range, cosmology, effects)
        if redshift is None:
            return f"--apparent-limit {math.ceil(10 * depth) / 10:g} (apparent_limit)"
        mag_limit = depth - float(_compute_depth_offset(cosmology, redshift))
        mag_limit = _undo_evolution(mag_limit, self._evolution)
        return f"--mag-limit {math.ceil(10 * mag_limit) / 10:g} (mag_limit)"

    def _describe_boundary(self, name: str) -> tuple[str, str]:
        """Return how the boundary `name` arose, and how to move it."""
        if name == "cap":
            return (
                "is limited by its particles or its luminosity function (see its table "
                "'completeness')",
                "Populate with a higher --max-fraction or --z-min, a finer simulation or a deeper "
                "--luminosity-function",
            )
        if not self._has_limit:
            return (
                f"ends at mag_r = {self._settings[name]:.2f}",
                "The sample is complete only to that magnitude",
            )
        option = f"--{name.replace('_', '-')} {self._settings[name]:g}"
        is_default = name == "mag_limit" and not _is_explicit_mag_limit(self._settings)
        return (
            f"was made to {'the default ' * is_default}{option}",
            f"For a complete sample, populate with {self._format_required_limit()}",
        )

    def validate_depth(self) -> None:
        """Raise `InputError` if the limits reach a boundary that the user did not choose."""
        source = self._schema.source
        if not self._has_limit and 0 < self.counts["selected"] == self.counts["rows"]:
            _log.warning(
                f"{source} states no magnitude limit, and all of its galaxies pass the limits: "
                "the sample lacks any fainter ones that would pass too"
            )
            return
        for name, tolerance in _TOLERANCES.items():
            if (fraction := self._estimate_boundary_fraction(name)) <= tolerance:
                continue
            cause, suggestion = self._describe_boundary(name)
            message = (
                f"{source} {cause}, too shallow for this cut: {fraction:.1%} of the "
                f"galaxies that pass lie in its last {_BOUNDARY_WIDTH} mag, so fainter ones would "
                f"pass too. {suggestion}"
            )
            if name != "mag_limit" or not _is_explicit_mag_limit(self._settings):
                raise InputError(f"{message}; or pass --incomplete (incomplete) to cut it as it is")
            _log.warning(message)
