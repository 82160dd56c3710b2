"""Catalogues for other programs: flat tables, and Buzzard's FITS files for GCRCatalogs' reader.

Both are written as a directory with a file for each HEALPix pixel.
"""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from addgals_gpu import progress
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Catalog, Chunk, ChunkedCatalog, Label
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.catalogs.files import EXPORT_INDEX_FILE
from addgals_gpu.io.catalogs.pixel_spool import PixelSpool
from addgals_gpu.io.files import write_directory_atomically
from addgals_gpu.photometry.surveys import SURVEY_BANDS, find_built_in_survey, to_column_name

_GCR_FILE = "gcr.yaml"
_FILE_NAME = re.compile(r"galaxies\.\d+\.(fits|parquet)|auxmag\.\d+\.fits|(_addgals|gcr)\.yaml")

DES_FILTERS = [f"decamDR1-{band}" for band in "grizY"]

TEMPLATE_BANDS = [f"Buzzard {band}" for band in "grizY"]
"""The bands of TMAG and AMAG while they are computed. No catalogue's band has such a name."""

FILE_STEMS = {"truth": "galaxies", "auxmag": "auxmag"}
"""The stem of the file names for each of the reader's subsets."""

_MISSING_MAGNITUDE = 99.0  # the magnitude that the reader turns into NaN
_UNLENSED = "unlensed"  # the kind of magnitude that is mag_true without the magnification
_SCALAR_COLUMNS = {
    "ID": "id",
    "Z": "redshift",
    "RA": "ra",
    "DEC": "dec",
    "TRA": "ra_true",
    "TDEC": "dec_true",
    **{f"P{axis.upper()}": f"position_{axis}" for axis in "xyz"},
    **{f"V{axis.upper()}": f"velocity_{axis}" for axis in "xyz"},
    "HALOID": "halo_id",
    "M200": "halo_mass",
    "R200": "halo_radius",
    "RHALO": "halo_distance",
    "CENTRAL": "central",
    "MAG_R": "mag_r",
    "DIST8": "r_delta",
    "Z_COS": "redshift",
    "Z_OBS": "redshift_obs",
    "Z_PHOT": "redshift_phot",
    "Z_PHOT_ERR": "redshift_phot_err",
    "TOMO_BIN": "tomographic_bin",
    "SIZE": "size",
    "TSIZE": "size_true",
    "SERSIC": "sersic_index",
    "KAPPA": "kappa",
    "GAMMA1": "gamma1",
    "GAMMA2": "gamma2",
    "MU": "magnification",
    "W": "rotation",
    "GAMMA1_IA": "gamma1_ia",
    "GAMMA2_IA": "gamma2_ia",
}
# Buzzard's shears are on the axes east and north, and the reader negates GAMMA2 for TreeCorr's
# west and north. It does not negate EPSILON or TE, so those retain TreeCorr's signs.
_REFLECTED_COLUMNS = {
    "GAMMA2": Label("", "Second component of the shear, on the axes east and north: -gamma2"),
    "GAMMA2_IA": Label("", "That of the intrinsic alignment: -gamma2_ia"),
    "W": Label("rad", "Rotation of the image, on the axes east and north: -rotation"),
}
_ELLIPTICITY_VECTORS = {
    "EPSILON": (("e1", "e2"), Label("", "Ellipticity after any lensing, in TreeCorr's signs")),
    "TE": (("e1_true", "e2_true"), Label("", "Intrinsic ellipticity, in TreeCorr's signs")),
}
_DES_VECTORS = {
    "AMAG": ("abs_mag", Label("mag", "Absolute AB magnitude M - 5 log h in DES grizY at z = 0.1")),
    "TMAG": (
        _UNLENSED,
        Label("mag", "Apparent AB magnitude in DES grizY, without noise or lensing"),
    ),
    "LMAG": ("mag_true", Label("mag", "The same with lensing")),
    "OMAG": ("mag", Label("mag", "Observed AB magnitude in DES grizY, or 99")),
    "OMAGERR": ("mag_err", Label("mag", "Its standard deviation, or 99")),
    "FLUX": ("flux", Label("nanomaggy", "Observed flux in DES grizY, which may be negative")),
}
_AUXILIARY_VECTORS = {
    "TMAG": (_UNLENSED, Label("mag", "Apparent AB magnitude without noise or lensing, or 99")),
    "LMAG": ("mag", Label("mag", "Observed AB magnitude, or 99")),
}
# The filters that the reader has names for, in the order of its auxmag vectors from index 6.
_AUXILIARY_START = 6
_AUXILIARY_FILTERS = {
    **{f"vista_vircam_{band}": f"{band}_vista" for band in ("Z", "Y", "J", "H", "Ks")},
    **{f"lsst2023-{band}": f"{band}_lsst" for band in "ugrizy"},
    "roman_wfi_f106": "Y_wfirst",
    "roman_wfi_f129": "J_wfirst",
    "roman_wfi_f158": "H_wfirst",
}
_BAND_COLUMN = re.compile(r"(?!mag_r$)(abs_mag|fibre_mag|mag_true|mag_err|mag|flux_err|flux)_(.+)")

_log = logging.getLogger(__name__)


def _split_components(name: str, values: Any) -> Chunk:
    if values.ndim == 1:
        return {name: values}
    values = values.reshape(len(values), int(np.prod(values.shape[1:])))
    labels = "xyz" if name in ("position", "velocity") else range(values.shape[1])
    return {f"{name}_{label}": np.ascontiguousarray(values[:, i]) for i, label in enumerate(labels)}


def _flatten_chunk(chunk: Chunk) -> Chunk:
    """Split each vector column into one column for each component."""
    flat: Chunk = {}
    for name, values in chunk.items():
        flat |= _split_components(name, values)
    return flat


def flatten_catalog(source: ChunkedCatalog) -> ChunkedCatalog:
    """Return `source` with only scalar columns, as data frames require."""
    schema = source.schema
    labels = {c: schema.label(n) for n in schema for c in _split_components(n, schema[n])}
    flat_schema = replace(schema, columns=_flatten_chunk(schema.columns), labels=labels, tables={})
    return source.map_chunks(flat_schema, _flatten_chunk)


def find_external_files(directory: Path) -> list[Path]:
    """Return the entries of `directory` that `write_pixels` did not write."""
    entries = sorted(directory.iterdir())
    if not (directory / EXPORT_INDEX_FILE).is_file():
        return entries
    return [path for path in entries if not (path.is_file() and _FILE_NAME.fullmatch(path.name))]


def _write_pixel_files(
    source: ChunkedCatalog, directory: Path, stem: str, suffix: str, nside: int
) -> dict[int, int]:
    """Write a file for each NEST pixel that has galaxies, and return the row count by pixel."""
    angle_columns = ("ra", "dec") if "ra" in source.schema else ("RA", "DEC")
    spool = PixelSpool(directory, source.schema, nside, angle_columns)
    with progress.track_step("Sorting by pixel", source.row_count) as advance:
        spool.add_chunks(source.report_progress(advance).iter_chunks())
    paths = {pixel: directory / f"{stem}.{pixel}{suffix}" for pixel in spool.row_counts}
    spool.write_files(paths, source.schema.attrs | {"nside": nside, "ordering": "NESTED"})
    return dict(spool.row_counts)


def write_pixels(
    sources: Mapping[str, ChunkedCatalog],
    path: Path,
    suffix: str,
    nside: int,
    config: dict[str, Any] | None,
    *,
    overwrite: bool,
    inputs: Iterable[Path],
) -> None:
    """Write a directory of pixel files, and GCRCatalogs' `config`.

    `sources` are sets of columns of the same rows, by the stem of their file names.
    """
    with (
        write_directory_atomically(path, find_external_files, overwrite, inputs) as directory,
        prefix_errors(f"cannot write {path}", OSError),
    ):
        for stem, source in sources.items():
            row_counts = _write_pixel_files(source, directory, stem, suffix, nside)
        index = {"nside": nside, "ordering": "NESTED", "rows": row_counts}
        (directory / EXPORT_INDEX_FILE).write_text(yaml.safe_dump(index), "utf-8")
        if config is not None:
            (directory / _GCR_FILE).write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")


def select_bands(schema: Catalog, surveys: Collection[str]) -> dict[str, str]:
    """Return the observed band that supplies each filter that the reader has a name for.

    `surveys` decide between bands with the same filter.
    """
    candidates: dict[str, list[str]] = {}
    known_filters = {name.lower(): name for name in [*DES_FILTERS, *_AUXILIARY_FILTERS]}
    for band, definition in schema.attrs.get("photometry", {}).get("bands", {}).items():
        filter_name = str(definition.get("filter"))
        if survey_band := SURVEY_BANDS.get(to_column_name(filter_name)):
            filter_name = str(survey_band.filter)
        if filter_name.lower() in known_filters and f"mag_{band}" in schema:
            candidates.setdefault(known_filters[filter_name.lower()], []).append(band)

    def get_survey_name(band: str) -> str:
        band_name = schema.attrs["photometry"]["bands"][band]["name"]
        return band.removesuffix(f"_{to_column_name(band_name)}")

    # OMAG requires all five filters from one survey.
    des_surveys = set.intersection(
        *({*map(get_survey_name, candidates.get(name, ()))} for name in DES_FILTERS)
    )
    for name in DES_FILTERS:
        candidates[name] = [
            b for b in candidates.get(name, ()) if get_survey_name(b) in des_surveys
        ]
    available = sorted({get_survey_name(band) for bands in candidates.values() for band in bands})
    requested = {
        to_column_name(getattr(find_built_in_survey(name), "name", name)) for name in surveys
    }
    if unknown := sorted(requested - set(available)):
        raise InputError(
            f"--survey {unknown[0]} is not one that {schema.source} has in the reader's DES, "
            f"VISTA, LSST or Roman filters: {', '.join(available) or 'there is none'}. "
            "All other bands are written without that option"
        )
    selected = {}
    ambiguous: set[str] = set()
    for name, bands in candidates.items():
        bands = [band for band in bands if get_survey_name(band) in requested] or bands
        if len(bands) == 1:
            selected[name] = bands[0]
        elif bands and (name in DES_FILTERS or get_survey_name(bands[0]) in requested):
            raise InputError(
                f"--survey must name exactly one survey of {schema.source} for the filter {name}: "
                f"{', '.join(map(get_survey_name, bands))}"
            )
        else:
            ambiguous.update(map(get_survey_name, bands))
    if ambiguous:
        _log.warning(
            f"the surveys {', '.join(sorted(ambiguous))} share filters, which therefore get only "
            "their own columns; --survey chooses the one for the reader's standard names"
        )
    return selected


def _get_source_kind(kind: str) -> str:
    return "mag_true" if kind == _UNLENSED else kind


def _stack_vector(chunk: Chunk, kind: str, bands: list[str | None]) -> HostArray:
    """Return the columns `kind` of `bands` as one vector column, with 99 for missing magnitudes."""
    is_unlensed, kind = kind == _UNLENSED, _get_source_kind(kind)
    vector = np.full((len(chunk["ra"]), len(bands)), np.nan, np.float32)
    for index, band in enumerate(bands):
        if f"{kind}_{band}" in chunk:
            vector[:, index] = chunk[f"{kind}_{band}"]
    if is_unlensed and "magnification" in chunk:
        vector += 2.5 * np.log10(np.abs(chunk["magnification"]))[:, None]
    return vector if kind == "flux" else np.nan_to_num(vector, copy=False, nan=_MISSING_MAGNITUDE)


def _find_band_columns(schema: Catalog) -> dict[str, dict[str, str]]:
    """Return the names of the photometry columns, by band and by kind such as ``mag_true``."""
    columns: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_BAND_COLUMN.fullmatch, schema)):
        if match[2] not in TEMPLATE_BANDS and schema[match[0]].ndim == 1:
            columns.setdefault(match[2], {})[match[1]] = match[0]
    return columns


def convert_truth(source: ChunkedCatalog, bands: Mapping[str, str]) -> ChunkedCatalog:
    """Return Buzzard's columns, followed by every photometry column under its upper-case name.

    `bands` come from `select_bands`.
    """
    schema, flat_schema = source.schema, flatten_catalog(source).schema
    renamed = _SCALAR_COLUMNS | {
        name.upper(): name
        for kinds in _find_band_columns(schema).values()
        for name in kinds.values()
    }
    if "ra_true" not in schema:
        renamed |= {"TRA": "ra", "TDEC": "dec"}
    renamed = {new: old for new, old in renamed.items() if old in flat_schema}
    labels = {
        new: _REFLECTED_COLUMNS.get(new, flat_schema.label(old)) for new, old in renamed.items()
    }
    ellipticities = {}
    for name, (components, label) in _ELLIPTICITY_VECTORS.items():
        if all(component in schema for component in components):
            ellipticities[name], labels[name] = components, label
    labels["COEFFS"] = schema.label("sed_coeffs")
    vectors: dict[str, tuple[str, Any]] = {}
    for name, (kind, label) in _DES_VECTORS.items():
        # A catalogue's own absolute magnitudes may have another band shift.
        observed_bands = [None if kind == "abs_mag" else bands.get(f) for f in DES_FILTERS]
        for names in observed_bands, TEMPLATE_BANDS:
            if all(f"{_get_source_kind(kind)}_{band}" in schema for band in names):
                vectors[name], labels[name] = (kind, names), label
    if "magnification" not in schema:
        vectors.pop("LMAG", None)

    def convert(chunk: Chunk) -> Chunk:
        flat = _flatten_chunk({name: chunk[name] for name in chunk if name != "sed_coeffs"})
        columns = {new: flat[old] for new, old in renamed.items()}
        columns |= {name: -columns[name] for name in _REFLECTED_COLUMNS if name in columns}
        for name, components in ellipticities.items():
            columns[name] = np.stack([chunk[component] for component in components], axis=1)
        if "CENTRAL" in columns:
            columns["CENTRAL"] = columns["CENTRAL"].astype(np.int32)
        if "sed_coeffs" in chunk:
            columns["COEFFS"] = chunk["sed_coeffs"]
        return columns | {name: _stack_vector(chunk, *vector) for name, vector in vectors.items()}

    return source.map_chunks(Catalog(convert(schema.columns), schema.attrs, labels), convert)


def convert_auxiliary(source: ChunkedCatalog, bands: Mapping[str, str]) -> ChunkedCatalog | None:
    """Return the reader's subset ``auxmag``, or None if `bands` has none of its filters."""
    vector_bands = [None] * _AUXILIARY_START + list(map(bands.get, _AUXILIARY_FILTERS))
    while vector_bands and vector_bands[-1] is None:
        vector_bands.pop()
    if not vector_bands:
        return None

    def convert(chunk: Chunk) -> Chunk:
        return {"RA": chunk["ra"], "DEC": chunk["dec"]} | {
            name: _stack_vector(chunk, kind, vector_bands)
            for name, (kind, _) in _AUXILIARY_VECTORS.items()
        }

    schema = source.schema
    labels = {name: label for name, (_, label) in _AUXILIARY_VECTORS.items()}
    labels |= {"RA": schema.label("ra"), "DEC": schema.label("dec")}
    return source.map_chunks(Catalog(convert(schema.columns), schema.attrs, labels), convert)


def _format_cosmology(cosmology: Cosmology, source: str) -> dict[str, Any]:
    """Return the arguments of astropy's `FlatLambdaCDM`, which the reader builds."""
    if not cosmology.is_flat or (cosmology.w0, cosmology.wa) != (-1, 0):
        cause = f"w0 = {cosmology.w0:g} and wa = {cosmology.wa:g}"
        if not cosmology.is_flat:
            cause = f"a curved universe, with Omega_k = {cosmology.Ok0:.3g}"
        raise InputError(
            f"{source} has {cause}, but GCRCatalogs' Buzzard reader assumes flat LCDM; "
            "--format parquet stores any cosmology"
        )
    arguments: dict[str, Any] = {"H0": 100 * cosmology.h, "Om0": cosmology.Om0}
    arguments["Ob0"] = cosmology.Ob0
    if cosmology.Tcmb0:
        masses = cosmology.m_nu and list(cosmology.m_nu)
        arguments |= {"Tcmb0": cosmology.Tcmb0, "Neff": cosmology.Neff, "m_nu": masses}
    return {name: value for name, value in arguments.items() if value is not None}


def build_gcr_config(
    schema: Catalog, cosmology: Cosmology, bands: Mapping[str, str], directory: Path
) -> dict[str, Any]:
    """Return the reader's configuration. Its key ``bands`` lists the quantities of each band."""
    quantities = {
        band: {kind: f"truth/{name.upper()}" for kind, name in kinds.items()}
        for band, kinds in _find_band_columns(schema).items()
    }
    standard_names = {name: f"{name[-1]}_des" for name in DES_FILTERS} | _AUXILIARY_FILTERS
    for filter_name, band in bands.items():
        quantities[band]["standard_name"] = f"mag_{standard_names[filter_name]}"
    subsets = ["truth", *["auxmag"] * bool(bands.keys() & _AUXILIARY_FILTERS)]
    return {
        "subclass_name": "buzzard.BuzzardGalaxyCatalog",
        "catalog_root_dir": str(directory.resolve()),
        "catalog_path_template": {name: f"{FILE_STEMS[name]}.{{}}.fits" for name in subsets},
        "cosmology": _format_cosmology(cosmology, schema.source),
        "halo_mass_def": schema.attrs.get("settings", {}).get("mass_definition", "vir"),
        "lightcone": True,
        "sky_area": schema.attrs.get("area"),
        "bands": quantities,
    }
