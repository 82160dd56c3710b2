"""Sizes and ellipticities of the survey mocks, against the fitted galaxies and held-out samples."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

import addgals_gpu as ag
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import get_cosmology
from addgals_gpu.photometry.lensed_shapes import compute_axis_ratio
from bench.default_shapes import read_galaxies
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
)
from bench.survey_mocks import HSC_BANDS, SurveyMocks

_H = 0.7  # of the published sizes and luminosities
_SOLAR_V = 4.83
_EARLY_INDEX = 2.5  # the Sérsic index that separates early and late types
_MIN_COUNT = 20  # of a bin's mock galaxies
_SIZE_BOUNDS = 0.85, 1.15


def _get_shape_columns(catalog: ag.Catalog, bands: dict[str, str]) -> Columns:
    """Return the shapes, with the `radius` in kpc and absolute magnitudes for h = `_H`."""
    names = "size", "e1", "e2", "sersic_index", "mag_r", "g_r"
    columns = get_survey_columns(catalog, bands, *names)
    cosmology, nodes = get_cosmology(catalog), np.linspace(0, columns["redshift"].max(), 1000)
    scale = 1 / cosmology.to_astropy().arcsec_per_kpc_proper(nodes.clip(1e-6)).value
    radius = columns["size"] * np.interp(columns["redshift"], nodes, scale * cosmology.h / _H)
    absolute = ag.absolute_magnitudes(catalog["sed_coeffs"], ["bessell-V", "sdss_r0"])
    abs_v, abs_r = absolute.T + 5 * math.log10(_H)
    return columns | {"radius": radius, "abs_v": abs_v, "abs_r": abs_r}


def _measure_ratios(
    columns: Columns, values: HostArray, masks: Sequence[HostArray], expected: HostArray
) -> Measurement:
    """Return the median of `values` in each of `masks`, over the `expected` ones."""
    sample = {name: columns[name] for name in ("region", "weight")}
    sample |= {"values": values, "masks": np.column_stack(masks)}
    return jackknife_regions(
        lambda rows: [np.median(rows["values"][mask]) for mask in rows["masks"].T] / expected,
        sample,
    )


def check_fitted_galaxies(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the median angular size by apparent magnitude, over that of the fitted galaxies."""
    mock, observed = _get_shape_columns(mocks.deep, HSC_BANDS), read_galaxies(mocks.data)
    edges = 20, 21, 22, 23, 24
    expected = np.array(
        [np.median(observed["size"][m]) for m in mask_bins(observed["hsc_i"], edges)]
    )
    ratios = _measure_ratios(mock, mock["size"], mask_bins(mock["i"], edges), expected)
    name = f"Fitted: size over 3D-HST's, at i = {format_bins(edges)}"
    yield Check(name, ratios, f"{format_values(expected)} arcsec", _SIZE_BOUNDS)


def check_distant_sizes(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the median semi-major axis by V luminosity, over van der Wel et al. 2014's."""
    mock = _get_shape_columns(mocks.deep, {})
    table = np.loadtxt(mocks.data / "sizes_shapes/van_der_wel2014_v_luminosity.txt")
    log_luminosity = 0.4 * (_SOLAR_V - mock["abs_v"])
    for redshift in np.unique(table[:, 0]):
        luminosities, expected = table[table[:, 0] == redshift, 1:3].T
        in_slice = np.abs(mock["redshift"] - redshift) < 0.25
        masks = [in_slice & (np.abs(log_luminosity - value) < 0.25) for value in luminosities]
        ratios = _measure_ratios(mock, mock["radius"], masks, 10**expected)
        name = f"Size over van der Wel's at z = {redshift:g}, log L_V = "
        reference = f"{format_values(10**expected, '.1f')} kpc"
        yield Check(name + format_values(luminosities, "g"), ratios, reference, _SIZE_BOUNDS)


def check_local_sizes(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the median circularised radius at z < 0.2, over Shen et al. 2003's."""
    mock = _get_shape_columns(mocks.wide, {})
    radius = mock["radius"] * np.sqrt(compute_axis_ratio(mock["e1"], mock["e2"]))
    is_early = mock["sersic_index"] > _EARLY_INDEX
    for kind, has_kind in ("late", ~is_early), ("early", is_early):
        table = np.loadtxt(mocks.data / f"sizes_shapes/shen2003_{kind}.txt")
        table = table[np.argsort(table[:, 0])]
        centres = np.arange(math.ceil(table[0, 0]), table[-1, 0])
        is_local = has_kind & (mock["redshift"] < 0.2)
        masks = {c: is_local & (np.abs(mock["abs_r"] - c) < 0.5) for c in centres}
        masks = {centre: mask for centre, mask in masks.items() if mask.sum() >= _MIN_COUNT}
        expected = np.exp(np.interp(mock["abs_r"], table[:, 0], np.log(table[:, 1])))
        ratios = _measure_ratios(mock, radius / expected, list(masks.values()), np.ones(len(masks)))
        name = f"Size over Shen's {kind} types, at M_r = {format_values(list(masks), 'g')}"
        reference = format_values(np.interp(list(masks), table[:, 0], table[:, 1]), ".1f")
        yield Check(name, ratios, f"{reference} kpc", _SIZE_BOUNDS)


def check_ellipticities(mocks: SurveyMocks) -> Iterator[Check]:
    """Yield the rms of a component minus Joachimi et al. 2013's, with DESCQA's cuts."""
    mock = _get_shape_columns(mocks.deep, HSC_BANDS)
    is_observed = (mock["i"] < 24) & (mock["redshift"] < 2)
    is_intermediate = is_observed & (mock["abs_v"] > -21) & (mock["abs_v"] < -17)
    is_early = mock["sersic_index"] > _EARLY_INDEX
    samples = {
        "all types": ("histo_*", is_intermediate),
        "discs": ("histo_disk_*", is_intermediate & ~is_early),
        "luminous red galaxies": (
            "alllrg_*",
            is_observed & is_early & is_red(mock) & (mock["abs_v"] < -19),
        ),
    }
    for name, (pattern, mask) in samples.items():
        paths = sorted((mocks.data / "sizes_shapes/joachimi2013").glob(pattern))
        distortion = np.concatenate([np.loadtxt(path) for path in paths])
        expected = math.sqrt(np.mean((distortion / (1 + np.sqrt(1 - distortion**2))) ** 2) / 2)
        sample = {key: mock[key][mask] for key in ("region", "weight", "e1", "e2")}
        rms = jackknife_regions(lambda rows: np.std([rows["e1"], rows["e2"]]), sample)
        difference = rms.subtract(Measurement(expected, 0))
        name = f"rms of a component minus Joachimi's, for {name}"
        yield Check(name, difference, f"{expected:.3f}", (-0.02, 0.02), 3)
