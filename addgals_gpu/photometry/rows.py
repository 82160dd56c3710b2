"""Validate a catalogue's columns and attributes."""

import math
from typing import Any

import numpy as np

from addgals_gpu.arrays import convert_units, get_value_range, validate_array, validate_redshift
from addgals_gpu.backend import Array, get_array_module
from addgals_gpu.catalog import Catalog, Chunk
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.model.luminosity import BRIGHTEST_MAGNITUDE, FAINTEST_MAGNITUDE
from addgals_gpu.photometry.bands import MAX_TEMPLATE_REDSHIFT, TEMPLATE_COUNT
from addgals_gpu.photometry.lensed_shapes import ALIGNMENT_COLUMNS, LENSING_COLUMNS

COUNTER = "random counter"
"""The column of the counters of each galaxy's random numbers. It is never written."""

EVOLVED_REDSHIFT = "evolved_redshift"
"""The attribute of a box whose galaxies are those of another redshift than its snapshot's."""

_VALID_RANGES = {
    "mag_r": (BRIGHTEST_MAGNITUDE, FAINTEST_MAGNITUDE, "the absolute magnitude M_r - 5 log h"),
    "redshift": (0, MAX_TEMPLATE_REDSHIFT, "the redshift of the templates' table"),
    "ra": (-360, 720, "degrees"),
    "dec": (-90, 90, "degrees"),
    "g_r": (-2, 4, "the rest-frame colour g - r"),
    "size": (0, math.inf, "the half-light radius in arcsec"),
    "sersic_index": (0.1, 20, "the Sérsic index"),
    **dict.fromkeys(("e1", "e2"), (-1.001, 1.001, "a component of the ellipticity")),
    **dict.fromkeys((*LENSING_COLUMNS, *ALIGNMENT_COLUMNS), (-math.inf, math.inf, "it")),
}


def get_common_redshift(schema: Catalog) -> float | None:
    """Return the redshift of a box's galaxies, or None if `schema` has a redshift column."""
    if "redshift" in schema:
        return None
    if "redshift" not in schema.attrs:
        raise InputError(f"{schema.source} states no redshift; pass --redshift")
    redshift = validate_redshift(schema.attrs.get(EVOLVED_REDSHIFT, schema.attrs["redshift"]))
    return redshift if redshift > 1e-9 else 0.0  # N-body codes end a rounding error from a = 1


def validate_chunk(chunk: Chunk, schema: Catalog, first_row: int) -> None:
    """Reject values that no galaxy can have, in a `chunk` that starts at `first_row`."""
    with prefix_errors(f"{schema.source}, from row {first_row:,}" if first_row else schema.source):
        if "sed_coeffs" in chunk:
            validate_coeffs(chunk["sed_coeffs"])
        if "position" in chunk:
            validate_array(chunk["position"], "position", vectors=True)
        for name, (minimum, maximum, meaning) in _VALID_RANGES.items():
            for value in (
                get_value_range(validate_array(chunk[name], name)) if name in chunk else ()
            ):
                if not minimum <= value <= maximum:
                    raise InputError(
                        f"the column {name} reaches {value:.4g}, "
                        f"but {meaning} must lie between {minimum:g} and {maximum:g}"
                    )


def to_coeffs_array(values: Any) -> Array:
    """Return `values` as an array of five SED coefficients per row, in Msun/h²."""
    values = convert_units(values, "sed_coeffs", "Msun/h2")
    coeffs = get_array_module(values).asarray(values)
    if coeffs.shape[1:] != (TEMPLATE_COUNT,) or coeffs.dtype.kind not in "fiu":
        raise InputError(f"sed_coeffs must be numbers of shape (n, 5), not {coeffs.shape}")
    return coeffs


def validate_coeffs(coeffs: Array, first_row: int = 0) -> None:
    """Reject a row of `coeffs` that has a negative or non-finite value, or only zeros."""
    sums: Array = sum(to_coeffs_array(coeffs)[:, i] for i in range(TEMPLATE_COUNT))
    if len(coeffs) and not (coeffs.min() >= 0 and sums.min() > 0 and sums.max() < math.inf):
        row = int(((coeffs.min(axis=1) >= 0) & (sums > 0) & (sums < math.inf)).argmin())
        raise InputError(
            "sed_coeffs has a negative, NaN or infinite value, or only zeros, "
            f"in row {first_row + row}"
        )


def to_float32(values: Array) -> Array:
    """Return `values` as contiguous float32, without a copy if they already are."""
    return values.astype(np.float32, "C", copy=False)
