"""Magnitudes, fluxes and errors of galaxies' SEDs in the bands of an observation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from addgals_gpu.arrays import convert_units, get_value_range, validate_array
from addgals_gpu.backend import Array, Backend, HostArray, convert_like, get_array_module, to_host
from addgals_gpu.catalog import Catalog, Chunk, Label, get_cosmology, require_columns
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.photometry.bands import ZERO_POINT, Bands, Photometer, to_magnitudes
from addgals_gpu.photometry.lensed_shapes import SHAPE_COLUMNS, compute_axis_ratio
from addgals_gpu.photometry.profiles import ProfileCalculator, compute_disc_area
from addgals_gpu.photometry.rows import (
    COUNTER,
    get_common_redshift,
    to_coeffs_array,
    to_float32,
    validate_chunk,
    validate_coeffs,
)
from addgals_gpu.photometry.surveys import (
    DEFAULT_SEEING,
    NOISE_COLUMNS,
    Band,
    DepthMap,
    compute_median_error,
)
from addgals_gpu.random import RandomStream

FIBRE_DIAMETER = 1.5
"""DESI's, in arcsec."""

_PROFILE_COLUMNS = *SHAPE_COLUMNS, "sersic_index"


def has_sizes(schema: Catalog) -> bool:
    """Return whether the galaxies of `schema` are extended sources."""
    return all(name in schema for name in SHAPE_COLUMNS)


@dataclass(frozen=True, eq=False)
class ObservationConfig:
    """The validated parameters of an observation."""

    bands: Bands  # under their names in a catalogue
    survey_bands: Mapping[str, Band]  # those of them that get noise
    limits: Mapping[str, float]  # on the observed magnitudes of some survey bands
    band_shift: float | None  # of absolute magnitudes; None omits them
    redshift: float | None  # at which a snapshot is observed, in place of its own
    seed: int
    incomplete: bool  # whether the limits may be deeper than the catalogue
    r_band: HostArray  # the templates' maggies in the band of ``mag_r``
    fibre_diameter: float | None = FIBRE_DIAMETER  # arcsec; None omits the fibre magnitudes

    def get_common_redshift(self, schema: Catalog) -> float | None:
        """Return the redshift of all galaxies of `schema`, or None if each has its own."""
        if self.redshift is not None and "redshift" in schema:
            raise InputError(f"the galaxies of {schema.source} have redshifts; omit --redshift")
        return get_common_redshift(schema) if self.redshift is None else self.redshift

    def has_apparent_magnitudes(self, schema: Catalog) -> bool:
        """Return whether `schema` gets apparent magnitudes. Absolute ones require no distance."""
        if self.survey_bands or self.band_shift is None or self.redshift is not None:
            return True
        return "cosmology" in schema.attrs and (
            "redshift" in schema
            or ("redshift" in schema.attrs and bool(get_common_redshift(schema)))
        )

    def create_labels(self, has_apparent_magnitudes: bool, is_extended: bool) -> dict[str, Label]:
        """Return the labels of the output columns, by name."""
        kinds = {}
        if self.band_shift is not None:
            shift = f"shifted to z = {self.band_shift:g}"
            kinds["abs_mag"] = "mag", f"Absolute AB magnitude M - 5 log h in {{}}, {shift}"
        if has_apparent_magnitudes:
            kinds["mag_true"] = "mag", "Apparent AB magnitude in {}, without noise"
        if has_apparent_magnitudes and is_extended and self.fibre_diameter:
            fibre = f"within a fibre of {self.fibre_diameter:g} arcsec"
            kinds["fibre_mag"] = "mag", f"Apparent AB magnitude in {{}} {fibre}, without noise"
        return {
            f"{kind}_{name}": Label(unit, description.format(name))
            for name in self.bands.names
            for kind, (unit, description) in (
                kinds | NOISE_COLUMNS if name in self.survey_bands else kinds
            ).items()
        }

    def get_limit_depth_maps(self) -> dict[str, DepthMap]:
        """Return the depth maps of the bands that have a limit, by band name."""
        depth_maps = {name: self.survey_bands[name].depth_map for name in self.limits}
        return {name: depth_map for name, depth_map in depth_maps.items() if depth_map}

    def to_attrs(self, is_extended: bool) -> dict[str, Any]:
        """Return each band's parameters, for a catalogue's attribute ``photometry``."""
        attrs: dict[str, Any] = {name: {} for name in self.bands.names}
        for name, band in self.survey_bands.items():
            attrs[name] = band._asdict() | {"filter": str(band.filter), "seed": self.seed}
            attrs[name]["depth_map"] = band.depth_map and band.depth_map.file.name
            if not is_extended:  # only the noise of extended sources depends on them
                del attrs[name]["seeing"], attrs[name]["source_size"]
        return attrs


class PhotometryCalculator:
    """Computes the columns of the bands of `config`, for the galaxies of `schema`."""

    def __init__(self, schema: Catalog, config: ObservationConfig, backend: Backend) -> None:
        self._schema, self._bands, self._xp = schema, config.bands, backend.xp
        self._noise_kernels = backend.load_kernels("noise")
        self._survey_bands = {
            n: b for n, b in config.survey_bands.items() if n in self._bands.names
        }
        self._streams = {n: RandomStream(config.seed, f"noise {n}") for n in self._survey_bands}
        self._depth_maps = {n: b.depth_map for n, b in self._survey_bands.items() if b.depth_map}
        self._absolute = self._apparent = self._redshift = self._r_band = None
        self._profiles: ProfileCalculator | None = None
        self.required_columns = ["sed_coeffs"]
        if self._depth_maps:
            require_columns(schema, "ra", "dec", suggestion="a depth map requires sky positions")
            self.required_columns += ["ra", "dec"]
            if "ra_true" in schema and "dec_true" in schema:
                self.required_columns += ["ra_true", "dec_true"]
        if "mag_r" in schema and "seds" not in schema.attrs:  # another program made the SEDs
            self._r_band = config.r_band
            self.required_columns.append("mag_r")
        if config.band_shift is not None:
            self._absolute = Photometer.from_band_shift(self._bands, config.band_shift, backend)
        if config.has_apparent_magnitudes(schema):
            self._apparent = Photometer.from_cosmology(self._bands, get_cosmology(schema), backend)
            self._redshift = config.get_common_redshift(schema)
            if self._redshift is None:
                self.required_columns.append("redshift")
            elif self._redshift == 0:
                raise InputError(
                    f"{schema.source} is a snapshot at z = 0, where nothing has an apparent "
                    "magnitude; observe a snapshot at z > 0 or a lightcone, pass --band and "
                    "--band-shift for absolute magnitudes, or pass --redshift to evolve its "
                    "galaxies to that redshift"
                )
            else:
                self._bands.validate_redshift_range(self._redshift, self._redshift)
            self.required_columns += ["magnification"] * ("magnification" in schema)
            if has_sizes(schema) and (self._survey_bands or config.fibre_diameter):
                self._prepare_profiles(config.fibre_diameter, backend)

    def _prepare_profiles(self, fibre_diameter: float | None, backend: Backend) -> None:
        self.required_columns += [n for n in _PROFILE_COLUMNS if n in self._schema]
        seeings = {name: band.seeing for name, band in self._survey_bands.items()}
        fibre_bands = self._bands.names if fibre_diameter else []
        fibre_seeings = [seeings.get(name, DEFAULT_SEEING) for name in fibre_bands]
        self._profiles = ProfileCalculator(
            fibre_seeings, list(seeings.values()), fibre_diameter or 0.0, backend
        )
        self._limit_areas = [
            compute_disc_area(band.source_size, band.seeing) for band in self._survey_bands.values()
        ]

    def prepare_inputs(self, chunk: Chunk, first_row: int, valid_columns: Collection[str]) -> Chunk:
        """Validate `chunk` but its `valid_columns`, and return what `compute_columns` reads."""
        names = [name for name in self.required_columns if name not in valid_columns]
        validate_chunk({name: chunk[name] for name in names}, self._schema, first_row)
        if "redshift" in self.required_columns:
            with prefix_errors(self._schema.source):
                self._bands.validate_redshift_range(*get_value_range(chunk["redshift"]))
        if self._r_band is not None:
            coeffs, mag_r = to_host(chunk["sed_coeffs"]), to_host(chunk["mag_r"])
            offset = np.median(-2.5 * np.log10(coeffs @ self._r_band) - mag_r)
            if abs(offset) > 1.5:
                raise InputError(
                    f"the sed_coeffs of {self._schema.source} are {offset:.1f} mag off its mag_r; "
                    "they must give the spectrum at 10 pc"
                )
        names = [COUNTER, "sed_coeffs", "redshift", "magnification", *_PROFILE_COLUMNS]
        inputs = {name: chunk[name] for name in names if name in chunk}
        for name, depth_map in self._depth_maps.items():
            limits = depth_map.get_limits(to_host(chunk["ra"]), to_host(chunk["dec"]))
            if "ra_true" in self.required_columns and (is_outside := np.isnan(limits)).any():
                # Lensing deflects some galaxies across the footprint's edge.
                ra, dec = (to_host(chunk[n])[is_outside] for n in ("ra_true", "dec_true"))
                limits[is_outside] = depth_map.get_limits(ra, dec)
            inputs[f"depth {name}"] = to_float32(limits)
        return inputs

    def _compute_profile_factors(self, inputs: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        """Return the bands' fibre offsets, and the `area` of `compute_median_error` by band."""
        if self._profiles is None:
            return (), {}
        size, e1, e2 = (to_float32(inputs[name]) for name in SHAPE_COLUMNS)
        index = inputs["sersic_index"] if "sersic_index" in inputs else self._xp.ones(len(size))
        offsets, areas = self._profiles.compute_factors(
            size, compute_axis_ratio(e1, e2), to_float32(index)
        )
        rows = enumerate(zip(self._survey_bands, self._limit_areas, strict=True))
        return offsets, {name: areas[i] / np.float32(area) for i, (name, area) in rows}

    def compute_columns(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """Return the output columns of `inputs`, both on the backend."""
        columns, coeffs, names = {}, to_float32(inputs["sed_coeffs"]), self._bands.names
        if self._absolute is not None:
            magnitudes = to_magnitudes(self._absolute.compute_fluxes(coeffs))
            columns = {f"abs_mag_{name}": magnitudes[index] for index, name in enumerate(names)}
        if self._apparent is None:
            return columns
        if self._redshift is None:
            redshift = to_float32(inputs["redshift"])
        else:
            redshift = self._xp.full(len(coeffs), self._redshift, np.float32)
        fluxes = self._apparent.compute_fluxes(coeffs, redshift)
        if "magnification" in inputs:
            fluxes *= self._xp.abs(to_float32(inputs["magnification"]))
        magnitudes = to_magnitudes(fluxes)
        fibre_offsets, areas = self._compute_profile_factors(inputs)
        for index, name in enumerate(names):
            columns[f"mag_true_{name}"] = magnitudes[index]
            if len(fibre_offsets):
                columns[f"fibre_mag_{name}"] = magnitudes[index] + fibre_offsets[index]
            if band := self._survey_bands.get(name):
                depth, area = inputs.get(f"depth {name}"), areas.get(name, 1.0)
                errors = compute_median_error(band, fluxes[index], depth, area)
                observed = self._noise_kernels.draw_observations(
                    self._streams[name].keys,
                    inputs[COUNTER],
                    fluxes[index],
                    errors,
                    band.scatter,
                    ZERO_POINT,
                )
                columns |= {f"{kind}_{name}": observed[i] for i, kind in enumerate(NOISE_COLUMNS)}
        return columns


def compute_magnitudes(
    photometer: Photometer, sed_coeffs: Any, redshift: Any, backend: Backend
) -> Array:
    """Return float32 magnitudes of shape (rows, bands), on the device of `sed_coeffs`.

    `redshift` is None for a `photometer` of absolute magnitudes.
    """
    coeffs = to_coeffs_array(sed_coeffs)
    if redshift is not None:
        if np.isscalar(redshift := convert_units(redshift, "redshift")):
            redshift = np.full(len(coeffs), redshift)
        if len(redshift := validate_array(redshift, "redshift")) != len(coeffs):
            raise InputError(f"there are {len(coeffs):,} SEDs, but {len(redshift):,} redshifts")
        photometer.bands.validate_redshift_range(*get_value_range(redshift))
    result = get_array_module(coeffs).empty((len(photometer.bands), len(coeffs)), np.float32)

    def store_rows(rows: slice) -> None:
        validate_coeffs(coeffs[rows], rows.start)
        row_redshift = None if redshift is None else backend.asarray(redshift[rows])
        fluxes = photometer.compute_fluxes(to_float32(backend.asarray(coeffs[rows])), row_redshift)
        result[:, rows] = convert_like(result, to_magnitudes(fluxes))

    with backend.report_out_of_memory():
        backend.map_chunks(store_rows, len(coeffs), parallel=True)
    return result.T
