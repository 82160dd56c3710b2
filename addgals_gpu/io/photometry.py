"""Read the definitions of photometry: kcorrect's templates, filter curves, surveys and shapes."""

import contextlib
import difflib
import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu.arrays import validate_number
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.array_cache import load_cached_arrays
from addgals_gpu.io.files import PathLike
from addgals_gpu.io.simulations.quantities import format_column_names
from addgals_gpu.io.tables.base import Table
from addgals_gpu.io.tables.registry import open_table
from addgals_gpu.io.yaml_text import read_yaml
from addgals_gpu.photometry.bands import Bands, Filter, Templates
from addgals_gpu.photometry.shapes import ShapeClass, ShapeModel
from addgals_gpu.photometry.surveys import (
    SURVEY_BANDS,
    SURVEYS,
    Band,
    DepthMap,
    Survey,
    find_built_in_survey,
    to_column_name,
)

_WAVELENGTH_COLUMN = r"(wave_?len(gth)?s?|wave|wav|wl|lambda|lam|λ)([_/ ].*)?"
_RESPONSE_COLUMN = (
    r"(.*[_ ])?(response|resp|throughput|transmission|transmittance|trans|efficiency|t)"
)
# Each pattern of a unit, with its size in Å.
_HEADER_UNITS = {
    r"angstroms?|å|aa": 1.0,
    r"nm|nanomet\w+": 10.0,
    r"[uµμ]m|microns?|micromet\w+": 1e4,
}
_COLUMN_UNITS = _HEADER_UNITS | {r"a|ang|0\.1 ?nm": 1.0, "mm": 1e7, "cm": 1e8, "m": 1e10}
_MIN_UNLABELLED_ANGSTROMS = 3000  # a filter that ends below this could be in nm or µm
_MAX_FILTER_ROWS = 1_000_000
_NUMERIC_BAND_KEYS = "limit", "t_eff", "scatter", "seeing", "source_size"


def get_package_data_directory(package: str) -> Path:
    """Return the data directory of `package` without importing it: kcorrect would start pyplot."""
    spec = importlib.util.find_spec(package)
    assert spec is not None
    return Path(str(spec.origin)).with_name("data")


def get_template_path() -> Path:
    """Return the file of the five templates of kcorrect 4 (Blanton & Roweis 2007)."""
    return get_package_data_directory("kcorrect") / "templates" / "kcorrect-default-v4.fits"


@functools.cache
def _read_templates() -> Templates:
    def read_spectra() -> dict[str, Any]:
        from astropy.io import fits

        (row,) = fits.getdata(get_template_path())
        return {"wavelength": row["wave"], "f_lambda": row["flux"].reshape(-1, len(row["wave"]))}

    spectra = load_cached_arrays("templates", [get_template_path()], read_spectra)
    return Templates.from_spectra(**spectra)


def _is_numeric(table: Table, name: str) -> bool:
    try:
        table.read_numbers(name)
    except InputError:
        return False
    return True


def _select_filter_columns(table: Table) -> tuple[str, str]:
    """Return the columns of wavelength and response: by name, or else by position."""
    names = [name for name in table.units if name]
    if len(names) < 2:
        raise InputError("a filter needs 2 columns, wavelength and response")
    wavelengths, responses = (
        [name for name in names if re.fullmatch(pattern, name)]
        for pattern in (_WAVELENGTH_COLUMN, _RESPONSE_COLUMN)
    )
    if len(wavelengths) == len(responses) == 1:
        return wavelengths[0], responses[0]
    if any(_is_numeric(table, name) for name in names[2:4]):
        raise InputError(
            f"a filter has 2 columns, wavelength and response, not {format_column_names(table)}"
        )
    first, second = names[:2]
    return (second, first) if second in wavelengths or first in responses else (first, second)


def _get_angstrom_factor(table: Table, name: str, max_wavelength: float) -> float:
    """Return the factor to Å from the unit of the column `name`, or else from the header."""
    if unit := table.units[name]:
        for pattern, size in _COLUMN_UNITS.items():
            if re.fullmatch(rf"(vacuum,? )?({pattern})(,? vacuum)?", unit.lower()):
                return size
        raise InputError(f"the wavelengths are in {unit}, expected Angstrom, nm or micron")
    header = " ".join([*getattr(table, "header_lines", ()), name]).lower()
    header = re.sub(r"\d\s*[^\W\d]+", "", header)  # a unit after a number is not the column's
    sizes = {
        size
        for pattern, size in _HEADER_UNITS.items()
        if re.search(rf"(?<![a-z])({pattern})(?![a-z])", header)
    }
    if len(sizes) > 1 or (not sizes and max_wavelength < _MIN_UNLABELLED_ANGSTROMS):
        raise InputError("name one unit of wavelength in the header: Angstrom, nm or micron")
    return max(sizes, default=1.0)


def _is_monotonic(values: np.ndarray) -> bool:
    return bool((np.diff(values) >= 0).all() or (np.diff(values) <= 0).all())


def read_filter(path: Path) -> Filter:
    """Read a table of wavelength and response per photon. The default unit is Å."""
    table = open_table(path, "filter", key_column=f"{_WAVELENGTH_COLUMN}|{_RESPONSE_COLUMN}")
    with prefix_errors(path):
        names = _select_filter_columns(table)
    table.validate_row_count(names[0], _MAX_FILTER_ROWS)
    wavelength, response = (table.read_numbers(name).ravel() for name in names)
    with prefix_errors(path):
        if wavelength.shape != response.shape or not len(wavelength):
            raise InputError(
                "a filter must have rows, with one response for each wavelength, not "
                f"{len(response):,} for {len(wavelength):,}"
            )
        is_named = re.fullmatch(_WAVELENGTH_COLUMN, names[0])
        if not (is_named or _is_monotonic(wavelength)) and _is_monotonic(response):
            raise InputError(
                "the second column is sorted and the first is not; "
                "name them wavelength and response in a header"
            )
        if not wavelength.min() > 0 < response.max():
            raise InputError("the wavelengths must be positive, and the response finite and not 0")
        wavelength *= _get_angstrom_factor(table, names[0], wavelength.max())
    order = np.argsort(wavelength, kind="stable")
    return Filter(path.stem, wavelength[order], response[order].clip(0))


@functools.cache
def list_library_filters() -> dict[str, Path]:
    """Return the filter files of speclite and sedpy, by name."""
    files = [
        *(get_package_data_directory("speclite") / "filters").glob("*.ecsv"),
        *(get_package_data_directory("sedpy") / "filters").glob("*.par"),
    ]
    return {path.stem: path for path in sorted(files)}


def _read_library_filter(name: str) -> Filter:
    if list_library_filters()[name].suffix == ".ecsv":
        from speclite.filters import load_filter

        curve = load_filter(name)
        return Filter(name, curve.wavelength, curve.response, is_piecewise_linear=True)
    from sedpy.observate import Filter as SedpyFilter

    curve = SedpyFilter(name)
    return Filter(name, curve.wavelength, curve.transmission)


@functools.cache
def _load_library_filter(name: str) -> Filter:
    """Return a library's filter, and load its flux table. The cache avoids slow imports."""

    def tabulate_filter() -> dict[str, Any]:
        band = _read_library_filter(name)
        arrays = band._asdict()
        with contextlib.suppress(InputError):  # `build_bands` raises it, under the user's name
            arrays["table"] = _read_templates().get_flux_table(band)
        return arrays

    input_files = list_library_filters()[name], get_template_path()
    arrays = load_cached_arrays(f"filter-{name}", input_files, tabulate_filter)
    is_linear = bool(arrays["is_piecewise_linear"])
    band = Filter(name, arrays["wavelength"], arrays["response"], is_linear)
    if "table" in arrays:
        _read_templates().get_flux_table(band, arrays["table"])
    return band


def get_filter(name: str | Path) -> Filter:
    """Return the filter `name`: a file, a built-in band such as des_dr2_r, or a library's filter.

    Letter case matters only where it distinguishes two filters.
    """
    if isinstance(name, Path) or Path(name).is_file() or Path(name).suffix:
        return read_filter(Path(name))
    if band := SURVEY_BANDS.get(to_column_name(name)):
        return _load_library_filter(str(band.filter))._replace(name=to_column_name(name))
    library = list(list_library_filters())
    matches = [candidate for candidate in library if candidate.lower() == name.lower()]
    if name in library or len(matches) == 1:
        return _load_library_filter(name if name in library else matches[0])
    similar = difflib.get_close_matches(name, [*SURVEY_BANDS, *library], 6, 0.5)
    families = sorted({re.split("[-_]", candidate)[0] for candidate in library}, key=str.lower)
    suggestion = f"The nearest are {', '.join(similar)}. " if similar else ""
    raise InputError(
        f"there is no band {name}. {suggestion}There are those of the surveys "
        f"{', '.join(SURVEYS)}, and of {', '.join(families)}, "
        "which `addgals surveys --filters` lists"
    )


def build_bands(filters: list[Filter]) -> Bands:
    """Return the fluxes of the templates through `filters`."""
    return Bands.from_filters(_read_templates(), filters)


@functools.cache
def load_sdss_bands() -> Bands:
    """Return the ugriz of kcorrect, which define ``mag_r`` and ``g_r``."""
    return build_bands([get_filter(f"sdss_{band}0") for band in "ugriz"])


def load_shape_model() -> ShapeModel:
    """Return the built-in model of sizes and shapes, which `bench.default_shapes` fits."""
    path = Path(__file__).parents[1] / "data" / "shapes-2027.json"
    document = json.loads(path.read_text("utf-8"))
    classes = (ShapeClass(**document[name]) for name in ("star_forming", "quiescent"))
    return ShapeModel(path.stem, document["quiescent_logit"], *classes)


def read_depth_map(path: Path) -> DepthMap:
    """Read a HEALPix map of 10 sigma limits. Pixels without a positive value are not observed."""
    from addgals_gpu.io.footprints import read_healpix_map  # boxes need no HEALPix

    nside, pixels, limits = read_healpix_map(path)
    if not len(limits) or not 5 < limits.min() <= limits.max() < 40:
        actual = (
            f"run from {limits.min():.3g} to {limits.max():.3g}" if len(limits) else "are empty"
        )
        raise InputError(
            f"{path}: a depth map contains magnitudes such as 24, but its values {actual}"
        )
    order = np.argsort(pixels)
    return DepthMap(nside, pixels[order], limits[order].astype(np.float32), path)


def _validate_keys(
    mapping: Any, required: set[str], optional: set[str], description: str
) -> dict[str, Any]:
    """Return `mapping` without its null values, after rejecting unknown and missing keys."""
    if not isinstance(mapping, dict):
        actual = "nothing" if mapping is None else repr(mapping)
        raise InputError(f"{description} must contain keys and values, not {actual}")
    if unknown := sorted(set(mapping) - required - optional):
        known = ", ".join(sorted(required | optional))
        raise InputError(f"{description} has the key {unknown[0]}, but the keys are {known}")
    values = {key: value for key, value in mapping.items() if value is not None}
    if missing := sorted(required - set(values)):
        raise InputError(f"{description} needs the key {missing[0]}")
    for key, value in values.items():
        if key != "bands" and not isinstance(value, str):
            raise InputError(f"the {key} of {description} must be one value, not {value!r}")
    return values


def _parse_band(name: str, entry: Any, directory: Path) -> Band:
    entry = _validate_keys(
        entry, {"filter"}, {*_NUMERIC_BAND_KEYS, "depth_map"}, f"the band {name}"
    )
    keys = [key for key in _NUMERIC_BAND_KEYS if key in entry]
    parameters = {key: validate_number(entry[key], f"the {key} of {name}") for key in keys}
    depth_map = None
    if "depth_map" in entry:
        depth_map = read_depth_map(directory / entry["depth_map"])
        parameters.setdefault("limit", float(np.median(depth_map.limits)))
    if "limit" not in parameters:
        raise InputError(f"the band {name} needs a limit or a depth_map")
    path = directory / entry["filter"]
    curve = path if path.suffix or path.is_file() else entry["filter"]
    return Band.from_limit(name, curve, **parameters, depth_map=depth_map)


def read_survey(path: Path) -> Survey:
    """Read a YAML file of ``bands`` and an optional ``name``. Paths are relative to the file."""
    document = read_yaml(path)
    with prefix_errors(path):
        document = _validate_keys(document, {"bands"}, {"name"}, "a survey")
        if not isinstance(entries := document["bands"], dict) or not entries:
            raise InputError("bands must be listed by name, like r: {filter: sdss_r0, limit: 22}")
        bands = tuple(_parse_band(name, entry, path.parent) for name, entry in entries.items())
        survey = Survey(document.get("name", path.stem), bands, path.name, (path,))
        for name in survey.name, *entries:
            if not to_column_name(name):
                raise InputError(f"the name {name!r} must contain a letter or a digit")
        if len(survey.get_bands_by_name()) < len(bands):
            names = ", ".join(entries)
            raise InputError(f"the bands' names must differ in letters or digits: {names}")
    return survey


def get_survey(survey: PathLike | Survey) -> Survey:
    """Return the built-in survey of this name, or that of a YAML file."""
    if isinstance(survey, Survey):
        return survey
    if isinstance(survey, str) and (built_in := find_built_in_survey(survey)):
        return built_in
    if (path := Path(survey)).is_file() or path.suffix.lower() in (".yaml", ".yml"):
        return read_survey(path)
    raise InputError(
        f"there is no survey {survey}; name a YAML file, or one of {', '.join(SURVEYS)}"
    )
