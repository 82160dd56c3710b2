"""w(θ), γ_t and ξ± against brute force, TreeCorr and an analytic shear field."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import addgals_gpu as ag
from addgals_gpu import stats
from addgals_gpu.doctor.angular_cases import compute_pair_geometry
from addgals_gpu.sky.coordinates import compute_unit_vectors
from addgals_gpu.stats import sky_pairs
from addgals_gpu.stats.binning import BinOptions, compute_angle_edges
from addgals_gpu.stats.jackknife import fit_survey_regions
from tests.support.sky_samples import create_sky_catalog

FIELDS = {
    "across RA = 0": ("ra=359:1,dec=-1:1", np.geomspace(0.03, 1, 7)),
    "pole": ("dec=88:90", np.linspace(0, 3, 41)),
    "full sky": ("full", np.array([1, 20, 90, 150, 180])),
}


def replace_columns(catalog, **columns):
    return replace(catalog, columns=catalog.columns | columns)


def sum_by_brute_force(first, second, edges, pair_weights=1):
    """Return the sums of 1, γ_t + iγ_×, ξ₊ and ξ₋ over ordered pairs, with the weights r_delta."""
    angles, shears = compute_pair_geometry(first, second)
    first_shears = compute_pair_geometry(second, first)[1].T
    weights = np.outer(first["r_delta"], second["r_delta"]) * (angles > 1e-10) * pair_weights
    terms = 1, shears, (first_shears * shears.conj()).real, first_shears * shears
    masks = np.digitize(angles, edges) == np.arange(1, len(edges))[:, None, None]
    return [np.array([(weights * term)[mask].sum() for mask in masks]) for term in terms]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("field", FIELDS)
def test_statistics_equal_brute_force(backend, field):
    footprint, edges = FIELDS[field]
    first, second = (create_sky_catalog(count, footprint, count) for count in (90, 150))
    if field == "pole":
        first["dec"][0] = second["dec"][0] = 90
        second["ra"][1], second["dec"][1] = second["ra"][2], second["dec"][2]
    options = {"weights": "r_delta", "backend": backend, "jackknife": 3}
    with np.errstate(invalid="ignore"):
        for lenses, sources in (first, second), (second, first):
            weight, shear, *_ = sum_by_brute_force(lenses, sources, edges)
            result = stats.tangential_shear(lenses, sources, edges, **options)
            assert_close(result.pair_weights, weight)
            assert_close(result.gamma_t.value + 1j * result.gamma_x.value, shear / weight)
        for other in first, None:
            weight, _, plus, minus = sum_by_brute_force(second, other or second, edges)
            result = stats.shear_correlation(second, edges, other=other, **options)
            assert_close(result.pair_weights, weight / (1 if other else 2))
            assert_close(result.xi_plus.value, plus / weight)
            assert_close(result.xi_minus.value + 2j * result.xi_cross.value, minus / weight)
        dd, dr, rr = (
            sum_by_brute_force(a, b, edges)[0] / (a["r_delta"].sum() * b["r_delta"].sum())
            for a, b in ((first, first), (first, second), (second, second))
        )
        expected = (dd - 2 * dr + rr) / np.where(rr, rr, np.nan)
    assert_close(
        stats.angular_correlation(first, edges, randoms=second, **options).w.value, expected
    )


def test_pair_counts_of_a_deep_tree_equal_those_of_scipy(backend):
    from scipy.spatial import KDTree

    sample, edges = create_sky_catalog(1200, "ra=0:3,dec=40:42"), np.array([0.01, 0.1, 1.0])
    result = stats.angular_correlation(sample, edges, randoms=sample[:40], backend=backend)
    tree = KDTree(compute_unit_vectors(sample["ra"], sample["dec"]))
    expected = np.diff(tree.count_neighbors(tree, 2 * np.sin(np.radians(edges) / 2))) / 2
    np.testing.assert_array_equal(result.pair_weights, expected)


def test_jackknife_samples_equal_measurements_without_a_region(backend):
    sample, edges = create_sky_catalog(200, "ra=10:12,dec=60:61"), np.array([0.05, 0.3, 1])
    directions = compute_unit_vectors(sample["ra"], sample["dec"])
    regions = fit_survey_regions(directions, 4, angular=False)(directions)
    result = stats.shear_correlation(sample, edges, weights="r_delta", jackknife=4, backend=backend)
    for region, actual in enumerate(result.xi_plus.stack[1:]):
        is_kept = (regions != region) / 2
        weight, _, plus, _ = sum_by_brute_force(sample, sample, edges, is_kept[:, None] + is_kept)
        assert_close(actual, plus / weight)


def test_jackknife_errors_match_the_scatter_of_realisations():
    edges, footprint, estimates = np.array([0.02, 0.05, 0.1]), "ra=0:2,dec=0:2", []
    parent = create_sky_catalog(30 * 1500, footprint)
    parent = replace_columns(parent, gamma1=parent["gamma1"] - 0.02, gamma2=parent["gamma2"] - 0.02)
    for start in range(0, len(parent), 1500):
        sample, other = parent[start : start + 500], parent[start + 500 : start + 1500]
        options = {"jackknife": 12, "backend": "cpu"}
        estimates.append(
            [
                stats.angular_correlation(sample, edges, randoms=other, **options).w,
                stats.tangential_shear(sample, other, edges, **options).gamma_t,
                stats.shear_correlation(other, edges, **options).xi_minus,
            ]
        )
    scatter = np.std([[estimate.value for estimate in row] for row in estimates], axis=0)
    errors = np.mean([[estimate.error for estimate in row] for row in estimates], axis=0)
    np.testing.assert_allclose(errors / scatter, 1, atol=0.3)


@pytest.mark.parametrize("field", FIELDS)
def test_statistics_equal_treecorr(field):
    treecorr = pytest.importorskip("treecorr")
    footprint, bounds = FIELDS[field][0], (2, 170) if field == "full sky" else (0.1, 2)
    first, second = (create_sky_catalog(count, footprint, count) for count in (500, 700))
    peers = [
        treecorr.Catalog(
            ra=c["ra"],
            dec=c["dec"],
            g1=c["e1"],
            g2=c["e2"],
            w=c["r_delta"],
            ra_units="deg",
            dec_units="deg",
        )
        for c in (first, second)
    ]

    def run_peer(kind, *catalogs):
        config = {"min_sep": bounds[0], "max_sep": bounds[1], "nbins": 5, "sep_units": "deg"}
        correlation = kind(config, bin_slop=0, angle_slop=0, metric="Arc")
        correlation.process(*catalogs, num_threads=1)
        return correlation

    edges, options = np.geomspace(*bounds, 6), {"weights": "r_delta", "backend": "cpu"}
    w = stats.angular_correlation(first, edges, randoms=second, **options)
    gamma = stats.tangential_shear(first, second, edges, shear="ellipticity", **options)
    xi = stats.shear_correlation(first, edges, other=second, shear="e1,e2", **options)
    dd, dr, rr = (run_peer(treecorr.NNCorrelation, *c) for c in (peers[:1], peers, peers[1:]))
    ng, gg = (run_peer(kind, *peers) for kind in (treecorr.NGCorrelation, treecorr.GGCorrelation))
    for actual, expected in [
        (w.w, dd.calculateXi(rr=rr, dr=dr)[0]),
        (gamma.gamma_t, ng.xi),
        (gamma.gamma_x, ng.xi_im),
        (xi.xi_plus, gg.xip),
        (xi.xi_minus, gg.xim),
        (xi.xi_cross, gg.xim_im / 2),
    ]:
        np.testing.assert_allclose(actual.value, expected, atol=1e-5 * np.abs(expected).max())


def create_ring_field(row_count, footprint, centre):
    """Return sources with γ_t = 0.1 around the lens `centre`, and that lens."""
    lens = ag.Catalog({"ra": np.array([centre[0]]), "dec": np.array([centre[1]])})
    sources = create_sky_catalog(row_count, footprint)
    ones = replace_columns(sources, gamma1=np.ones(row_count), gamma2=np.zeros(row_count))
    shears = 0.1 / compute_pair_geometry(lens, ones)[1][0]
    return lens, replace_columns(sources, gamma1=shears.real, gamma2=shears.imag)


@settings(max_examples=10)
@given(st.floats(0, 360), st.floats(-90, 90))
def test_tangential_field_is_recovered_anywhere_on_the_sky(ra, dec):
    lens, sources = create_ring_field(300, "full", (ra, dec))
    result = stats.tangential_shear(lens, sources, [1, 60, 120, 179], backend="cpu")
    assert_close(result.gamma_t.value + 1j * result.gamma_x.value, 0.1)


def test_randoms_remove_an_additive_shear():
    sources = create_sky_catalog(2000, "ra=0:4,dec=0:1")
    sources = replace_columns(sources, gamma1=np.full(2000, 0.1), gamma2=np.zeros(2000))
    arguments = sources[:1000], sources[1000:], [1, 2]
    raw = stats.tangential_shear(*arguments).gamma_t.value
    randoms = create_sky_catalog(2000, "ra=0:4,dec=0:1", 1)
    assert raw < -0.07
    assert abs(stats.tangential_shear(*arguments, randoms=randoms).gamma_t.value) < 0.002


def test_pixels_approximate_exact_sums_at_a_pole():
    _, sources = create_ring_field(8000, "dec=89.5:90", (30, 89.8))
    edges = np.array([0.01, 0.03, 0.5, 0.6, 0.8])
    exact, pixelised = (
        stats.shear_correlation(sources, edges, exact=exact, jackknife=2, backend="cpu")
        for exact in (True, False)
    )
    assert not exact.pixel_sizes.any()
    assert (pixelised.pixel_sizes > 0).tolist() == [False, False, True, True]
    assert (pixelised.pixel_sizes <= edges[:-1] / 20).all()
    np.testing.assert_allclose(pixelised.xi_plus.stack, exact.xi_plus.stack, atol=1e-4)
    np.testing.assert_allclose(pixelised.xi_minus.stack, exact.xi_minus.stack, atol=1e-4)


def test_default_uses_pixels_only_when_pairs_are_too_many(monkeypatch, caplog):
    sample, randoms = (create_sky_catalog(n, "ra=0:1,dec=0:1", n) for n in (3000, 6000))
    sample, edges = sample[sample["ra"] * sample["g_r"] < 0.6], [0.01, 0.6, 0.8, 1]
    exact = stats.angular_correlation(sample, edges, randoms=randoms)
    assert not exact.pixel_sizes.any()
    monkeypatch.setattr(sky_pairs, "_MAX_EXACT_PAIRS", [1e6])
    monkeypatch.setattr(sky_pairs, "_ESTIMATE_ROWS", 500)
    assert not stats.angular_correlation(sample, [0.01, 0.05], randoms=randoms).pixel_sizes.any()
    with caplog.at_level(logging.WARNING):
        pixelised = stats.angular_correlation(sample, edges, randoms=randoms)
    assert (pixelised.pixel_sizes > 0).tolist() == [False, True, True]
    assert "Bins from 0.6 degrees sum pairs of pixels" in caplog.text
    np.testing.assert_allclose(pixelised.w.value, exact.w.value, atol=0.005)


def test_default_bins_fit_the_field():
    edges = {
        size: compute_angle_edges(
            create_sky_catalog(500, f"ra=0:{size},dec=0:{size}"), unit="arcmin"
        )
        for size in (0.1, 1, 20)
    }
    np.testing.assert_allclose(edges[20], np.geomspace(2.5, 250, 21))
    np.testing.assert_allclose(edges[1], edges[20][:13])
    assert 3.5 < edges[0.1][-1] < 4.5
    with pytest.raises(ag.InputError, match="angle unit must be one of"):
        compute_angle_edges(None, BinOptions(), "parsec")


def test_edges_with_a_unit_are_converted():
    from astropy import units

    sample = create_sky_catalog(100, "ra=0:1,dec=0:1")
    assert_close(stats.shear_correlation(sample, [6, 30] * units.arcmin).edges, [0.1, 0.5])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"gamma1": np.nan}, {}, "gamma1 has a NaN"),
        ({"e2": -9999}, {"shear": "ellipticity"}, "e2 reaches 9999"),
        ({"dec": 91}, {}, "dec reaches 91"),
        ({"r_delta": -1}, {"weights": "r_delta"}, "positive sum"),
        ({}, {"weights": "w"}, "no column w"),
        ({}, {"shear": "gamma1"}, "two columns"),
        ({}, {"shear": "intrinsic"}, "no column e1_true"),
        ({}, {"jackknife": 64}, "too few distinct points for 64"),
        ({}, {"edges": [1, 250]}, "--angle-unit"),
        ({}, {"other": np.zeros((3, 2))}, "other must be a Catalog"),
    ],
)
def test_rejects_invalid_arguments(columns, options, message):
    sample = create_sky_catalog(20, "full")
    sample = replace_columns(sample, **{k: np.full(20, value) for k, value in columns.items()})
    with pytest.raises(ag.InputError, match=message):
        stats.shear_correlation(sample, **{"edges": [1, 90]} | options)
