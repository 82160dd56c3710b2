"""Counts, redshifts and colours of the deep survey, and DESI's targets."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from astropy.table import Table

from addgals_gpu.backend import HostArray
from bench.survey_checks import (
    Check,
    Columns,
    Measurement,
    format_bins,
    format_values,
    get_survey_columns,
    is_red,
    jackknife_regions,
    mask_bins,
    measure_density,
    select_rows,
)
from bench.survey_mocks import HSC_BANDS, LEGACY_BANDS, SurveyMocks

_FIELDS = "aegis", "cosmos", "goodsn", "goodss", "uds"
_LIMITS = 22, 23, 24, 25
_MAGNITUDE_EDGES = 21, *_LIMITS
_REDSHIFT_EDGES = 0.1, 0.3, 0.6, 0.9, 1.2, 1.6, 2


def _read_3dhst(data: Path) -> Columns:
    tables = [Table.read(data / f"3dhst/{field}.fits.gz") for field in _FIELDS]
    names = {band: f"hsc_{band}" for band in HSC_BANDS} | {"redshift": "z_peak"}
    names |= {"mag_g": "abs_g01", "mag_r": "abs_r01"}
    columns = {
        name: np.concatenate([np.asarray(table[source], float) for table in tables])
        for name, source in names.items()
    }
    region = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    return columns | {"region": region, "weight": np.ones(len(region))}


def check_counts(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the cumulative counts over HSC's, less 3D-HST's fraction beyond the lightcone."""
    mock, fields = get_survey_columns(mocks.deep, HSC_BANDS), _read_3dhst(mocks.data)
    for band in "igrz":
        table = np.loadtxt(mocks.data / f"deep_counts/hsc_{band}_n.dat", skiprows=1)
        observed, error = (np.interp(_LIMITS, table[:, 0], table[:, index]) for index in (3, 4))
        fractions = np.array(
            [np.mean(fields["redshift"][fields[band] < limit] < mocks.z_max) for limit in _LIMITS]
        )
        counts = measure_density(mock, *(mock[band] < limit for limit in _LIMITS))
        ratio = counts.divide(Measurement(observed * fractions, error * fractions))
        tolerance = 0.07 if band == "i" else 0.1
        name = f"N({band} < {format_values(_LIMITS, 'g')}) over HSC's"
        reference = f"fractions at z < {mocks.z_max:g}: {format_values(fractions)}"
        yield Check(name, ratio, reference, (1 - tolerance, 1 + tolerance))


def check_redshifts(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the median redshift in bins of i, over that of all of 3D-HST's objects."""

    def compute_medians(rows: Columns) -> list[float]:
        return [np.median(rows["redshift"][m]) for m in mask_bins(rows["i"], _MAGNITUDE_EDGES)]

    samples = get_survey_columns(mocks.deep, HSC_BANDS), _read_3dhst(mocks.data)
    mock, observed = (jackknife_regions(compute_medians, sample) for sample in samples)
    name = f"Median redshift over 3D-HST's, at i = {format_bins(_MAGNITUDE_EDGES)}"
    yield Check(name, mock.divide(observed), format_values(observed.value), (0.9, 1.1))


def compare_colour(
    mock: Columns, observed: Columns, bands: tuple[str, str], edges: tuple[float, ...], source: str
) -> Iterator[Check]:
    """Yield the difference of a colour's medians, and the ratio of its 16 to 84% ranges."""

    def compute_summary(rows: Columns) -> HostArray:
        colour = rows[bands[0]] - rows[bands[1]]
        quantiles = [
            np.quantile(colour[m], [0.16, 0.5, 0.84]) for m in mask_bins(rows["redshift"], edges)
        ]
        lower, median, upper = np.transpose(quantiles)
        return np.array([median, upper - lower])

    (median, width), (observed_median, observed_width) = (
        map(Measurement, *jackknife_regions(compute_summary, sample)) for sample in (mock, observed)
    )
    name = f"Median {' − '.join(bands)} minus {source}'s, at z = {edges[0]:g} to {edges[-1]:g}"
    reference = format_values(observed_median.value)
    yield Check(name, median.subtract(observed_median), reference, (-0.07, 0.07))
    name = f"Width of {' − '.join(bands)} over {source}'s"
    yield Check(name, width.divide(observed_width), format_values(observed_width.value), (0.8, 1.2))


def check_colours(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the comparisons of the colours at 21 < i < 24.5 with 3D-HST's."""
    mock, observed = (
        select_rows(sample, (sample["i"] > 21) & (sample["i"] < 24.5))
        for sample in (get_survey_columns(mocks.deep, HSC_BANDS), _read_3dhst(mocks.data))
    )
    for bands in itertools.pairwise(HSC_BANDS):
        yield from compare_colour(mock, observed, bands, _REDSHIFT_EDGES, "3D-HST")


def select_lrgs(magnitudes: Columns) -> HostArray:
    """Return the mask of DESI's main-survey LRG cuts for the south, as desitarget has them."""
    g, r, z, w1 = (magnitudes[band] for band in ("g", "r", "z", "w1"))
    is_luminous = (r - w1 > 1.8 * (w1 - 17.14)) & (r - w1 > w1 - 16.33)
    return (
        (magnitudes["z_fibre"] > 17.5)
        & (magnitudes["z_fibre"] < 21.6)
        & (z - w1 > 0.8 * (r - z) - 0.6)
        & ((g - w1 > 2.9) | (r - w1 > 1.8))
        & (is_luminous | (r - w1 > 3.3))
    )


def select_elgs(magnitudes: Columns) -> HostArray:
    """Return the mask of DESI's main-survey ELG cuts for the south, of both priorities."""
    g, r, z = (magnitudes[band] for band in "grz")
    is_blue = (g - r < 0.5 * (r - z) + 0.1) & (g - r < 1.6 - 1.2 * (r - z))
    return (g > 20) & (magnitudes["g_fibre"] < 24.1) & (r - z > 0.15) & is_blue


def check_desi(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the densities of DESI's targets, from magnitudes without noise."""
    wide, deep = (
        get_survey_columns(survey, LEGACY_BANDS)
        | {f"{band}_fibre": survey[f"fibre_mag_decamdr1_{band}"] for band in "gz"}
        for survey in (mocks.wide, mocks.deep)
    )
    lrgs, elgs = select_rows(wide, select_lrgs(wide)), select_rows(deep, select_elgs(deep))
    density = measure_density(wide, select_lrgs(wide))
    yield Check("DESI LRGs per deg²", density, "605", (0.7 * 605, 1.3 * 605), 0)
    density = measure_density(deep, select_elgs(deep))
    yield Check("DESI ELGs per deg²", density, "about 2,400", decimals=0)
    for name, band, targets in ("LRGs", "z", lrgs), ("ELGs", "g", elgs):
        targets["offset"] = targets[f"{band}_fibre"] - targets[band]
        offset = jackknife_regions(lambda rows: np.median(rows["offset"]), targets)
        yield Check(f"Median {band}_fibre − {band} of the {name}", offset, "")
    name = "DESI BGS Bright (r < 19.5) per deg²"
    yield Check(name, measure_density(wide, wide["r"] < 19.5), "about 800", decimals=0)


def check_central_colours(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the red fraction of the centrals of hosts above 1e13 Msun/h."""
    columns = get_survey_columns(mocks.deep, {}, "g_r", "mag_r")
    centrals = select_rows(columns, mocks.deep["central"] & (mocks.deep["halo_mass"] > 1e13))

    def measure_fractions(*edges: float) -> Measurement:
        return jackknife_regions(
            lambda rows: [is_red(rows)[m].mean() for m in mask_bins(rows["redshift"], edges)],
            centrals,
        )

    name = "Red fraction of group centrals at z > 0.8"
    yield Check(name, measure_fractions(0.8, math.inf), "most", (0.7, math.inf))
    edges = 0.8, 1.2, 1.6, 2, mocks.z_max
    fields = _read_3dhst(mocks.data)
    bright = select_rows(fields, (fields["mag_r"] > -24) & (fields["mag_r"] < -22))
    bright["g_r"] = bright["mag_g"] - bright["mag_r"]
    observed = [is_red(bright)[m].mean() for m in mask_bins(bright["redshift"], edges)]
    reference = f"3D-HST, all at −24 < M_r < −22: {format_values(observed)}"
    yield Check(f"The same at z = {format_bins(edges)}", measure_fractions(*edges), reference)
