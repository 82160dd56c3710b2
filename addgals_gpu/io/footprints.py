"""Parse footprints, and read and write HEALPix masks in the FITS layout of healpy."""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu.arrays import validate_number
from addgals_gpu.backend import HostArray
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.column_units import validate_equatorial_frame
from addgals_gpu.io.files import PathLike, write_file_atomically
from addgals_gpu.io.tables.binary import open_fits_hdus, open_fits_table
from addgals_gpu.sky.footprints import FULL_SKY, Footprint, Mask, SkyRange, validate_nside

_ACCEPTED_FORMS = "full, ranges in degrees like ra=350:20,dec=-10:10, or a HEALPix mask's FITS file"
_RANGE = re.compile(r"(ra|dec)\s*[=:]?\s*([^a-df-z]+)")
_PIXEL_NAME = re.compile(r"(h|hp|heal|i)?_?pix(el)?s?(_?(id|index|num))?", re.I)
_MAX_FULL_MAP_NSIDE = 256

_log = logging.getLogger(__name__)


def parse_range(value: Any, name: str, unit: str = "") -> tuple[float, float]:
    """Return the two bounds in `unit` of the range `name`, from a pair or text like ``0:0.5``."""
    if isinstance(value, str):
        bounds = re.split(r"\s*[:,]\s*|\s+", value.replace("−", "-").strip(" ,;[]()"))
    else:
        bounds = list(value) if np.iterable(value) else [value]
    if len(bounds) != 2:
        raise InputError(f"{name} must be two numbers, like 0:1 or [0, 1], not {value!r}")
    first, second = (validate_number(bound, f"each end of {name}", unit=unit) for bound in bounds)
    return first, second


def parse_footprint(value: Any) -> Footprint:
    """Return the area of the sky that `value` describes.

    `value` is ``"full"``, ranges in degrees like ``"ra=350:20,dec=-10:10"`` or
    ``{"ra": [350, 20]}``, or the path of a HEALPix mask.
    """
    if isinstance(value, Footprint):
        return value
    if isinstance(value, Mapping):
        ranges = [(str(name).lower(), bounds) for name, bounds in value.items()]
    elif re.fullmatch(r"(full|all)([-_ ]?sky)?", text := str(value).strip().lower()):
        return FULL_SKY
    elif not _RANGE.sub("", text):
        ranges = _RANGE.findall(text)
    elif Path(str(value)).exists() or re.search(r"\.fits?(\.gz)?$", text):
        return read_mask(Path(str(value)))
    else:
        ranges = []
    if sorted(name for name, _ in ranges) not in (["ra"], ["dec"], ["dec", "ra"]):
        raise InputError(f"the footprint {value!r} is not understood; expected {_ACCEPTED_FORMS}")
    with prefix_errors(f"the footprint {value!r}"):
        return SkyRange(**{name: parse_range(bounds, name, "deg") for name, bounds in ranges})


def _find_valid_rows(values: HostArray, column: Any, header: Any) -> HostArray:
    """Return the indices of the finite, positive `values` that equal neither TNULL nor BAD_DATA."""
    rows = np.flatnonzero(values > 0)  # this excludes UNSEEN and NaN
    null_values = [math.inf, header.get("BAD_DATA"), column.null]
    if column.null is not None:  # the standard states TNULL before scaling, and astropy after it
        null_values.append(column.null * (column.bscale or 1) + (column.bzero or 0))
    tolerance = 1e-6 if values.dtype.kind == "f" else 0  # a header rounds its floats
    for null_value in null_values:
        if null_value is not None:
            rows = rows[~np.isclose(values[rows], float(null_value), rtol=tolerance, atol=0)]
    return rows


def _find_pixel_column(columns: Any, header: Any) -> int | None:
    """Return the index of the column of pixel numbers, or None if the indexing is implicit."""
    named = [index for index, name in enumerate(columns.names) if _PIXEL_NAME.fullmatch(name or "")]
    scheme, coverage = (str(header.get(key, "")).strip().upper() for key in ("INDXSCHM", "OBJECT"))
    if scheme not in ("", "IMPLICIT", "EXPLICIT"):
        raise InputError(f"INDXSCHM is {scheme}, not IMPLICIT or EXPLICIT")
    if named and (scheme != "IMPLICIT" or len(columns) > 1):
        return named[0]
    return 0 if scheme == "EXPLICIT" or (not scheme and coverage == "PARTIAL") else None


def read_healpix_map(path: Path) -> tuple[int, HostArray, HostArray]:
    """Return nside, the NESTED pixels and the values of the first map of a HEALPix file.

    Pixels whose value is null or not above 0 are omitted. A list of pixels has the values 1.
    """
    with open_fits_hdus(path) as hdus:
        primary_header = hdus[0].header
    with open_fits_table(path) as table:
        header, columns = {**primary_header, **table.header}, table.columns
        ordering = str(header.get("ORDERING", "")).strip().upper()
        if ordering not in ("RING", "NESTED", "NEST"):
            raise InputError("not a HEALPix map: the header has no ORDERING of RING or NESTED")
        validate_equatorial_frame(header)
        pixel_column = _find_pixel_column(columns, header)
        if (value_column := int(pixel_column == 0)) < len(columns):
            values = np.asarray(table.data.field(value_column)).ravel()
            rows = _find_valid_rows(values, columns[value_column], header)
        else:
            values = np.ones(table.data.field(0).size, np.uint8)
            rows = np.arange(len(values))
        nside = validate_nside(header.get("NSIDE") or round((len(values) / 12) ** 0.5))
        pixel_count = 12 * nside**2
        if pixel_column is not None:
            pixels = np.asarray(table.data.field(pixel_column)).ravel()
            if len(pixels) != len(values) or ("NSIDE" not in header and len(pixels) != pixel_count):
                raise InputError(
                    "a partial map requires NSIDE, and one pixel number for each value"
                )
            pixels = pixels[rows]
            if (is_invalid := ~((pixels >= 0) & (pixels < pixel_count) & (pixels % 1 == 0))).any():
                raise InputError(f"nside {nside} has no pixel {pixels[is_invalid][0]}")
        elif len(values) == pixel_count:
            pixels = rows
        else:
            first, last = header.get("FIRSTPIX", 0), header.get("LASTPIX", pixel_count)
            if not 0 <= first <= last < pixel_count or last - first + 1 != len(values):
                raise InputError(
                    f"the map has {len(values):,} values, but nside {nside} has {pixel_count:,}"
                )
            pixels = rows + first
        pixels = pixels.astype(np.int64, copy=False)
        if ordering == "RING" and len(pixels):
            import hpgeom  # periodic boxes do not require it

            pixels = hpgeom.ring_to_nest(nside, pixels)
        return nside, pixels, values[rows].astype(values.dtype.newbyteorder("="))


def read_mask(path: Path) -> Mask:
    """Return the mask of the pixels whose value in the HEALPix map at `path` is above 0."""
    nside, pixels, values = read_healpix_map(path)
    if (values < 1).any():
        _log.warning("%s has values between 0 and 1; such pixels count as covered in full", path)
    with prefix_errors(path):
        return Mask.from_pixels(nside, pixels, (path,))


def create_healpix_table(
    name: str, nside: int, pixels: HostArray, values: HostArray, fill_value: float
) -> Any:
    """Return the FITS table of a NESTED map whose column `name` has `values` at `pixels`.

    A sparse map is a partial one. In any other, the remaining pixels have the `fill_value`.
    """
    from astropy.io import fits

    columns = []
    if is_partial := nside > _MAX_FULL_MAP_NSIDE and len(pixels) < 4 * nside**2:
        columns.append(fits.Column("PIXEL", "K", array=pixels))
    else:
        full_map = np.full(12 * nside**2, fill_value, np.float32)
        full_map[pixels], values = values, full_map
    table = fits.BinTableHDU.from_columns([*columns, fits.Column(name, "E", array=values)])
    table.header.update(
        PIXTYPE="HEALPIX",
        ORDERING="NESTED",
        COORDSYS="C",
        NSIDE=nside,
        INDXSCHM="EXPLICIT" if is_partial else "IMPLICIT",
        OBJECT="PARTIAL" if is_partial else "FULLSKY",
    )
    return table


def write_mask(footprint: Footprint, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the covered fraction of each pixel as a NESTED map, a partial one if it is sparse."""
    nside = footprint.nside
    table = create_healpix_table("COVERED", nside, *footprint.list_pixels(nside), 0)
    with write_file_atomically(Path(path), overwrite=overwrite) as temporary_path:
        table.writeto(temporary_path)
