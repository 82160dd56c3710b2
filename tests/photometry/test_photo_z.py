"""The photometric redshift estimator, against a model whose posterior can be integrated."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import addgals_gpu as ag
from addgals_gpu.backend import get_backend, to_host
from addgals_gpu.photometry.photo_z_features import MagnitudeModel
from cpu_fallback.extra_trees import TABLE_WIDTH, grow_tree

units = pytest.importorskip("astropy.units")

BAND_CENTRES = np.linspace(0, 1.2, 5)


def compute_true_fluxes(redshift):
    """Return the fluxes of a spectrum with one break, which moves through the bands."""
    return 1 + np.tanh(3 * (BAND_CENTRES - redshift[:, None]))


def draw_galaxies(count, seed):
    """Return noisy fluxes, of which a tenth are negative. Half the rows have thrice the noise."""
    rng = np.random.default_rng(seed)
    redshift = rng.uniform(0.1, 1.1, count)
    flux_err = np.tile(rng.choice([0.1, 0.3], (count, 1)), 5)
    return rng.normal(compute_true_fluxes(redshift), flux_err), flux_err, redshift


def compute_posterior_mean(flux, flux_err):
    grid = np.linspace(0.1, 1.1, 200)
    chi2 = np.nansum(((flux[:, None] - compute_true_fluxes(grid)) / flux_err[:, None]) ** 2, axis=2)
    return np.exp(-chi2 / 2) @ grid / np.exp(-chi2 / 2).sum(axis=1)


@pytest.fixture(scope="module")
def estimator():
    return ag.train_photo_z(*draw_galaxies(4000, 0))


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_estimate_is_near_the_optimum_and_its_error_is_calibrated(estimator, missing_fraction):
    flux, flux_err, redshift = draw_galaxies(4000, 1)
    assert (flux < 0).mean() > 0.05
    flux[:, 1:][np.random.default_rng(2).random((4000, 4)) < missing_fraction] = np.nan
    estimate, error = estimator.predict(flux, flux_err, backend="cpu")
    optimum = np.std(compute_posterior_mean(flux, flux_err) - redshift)
    assert optimum < np.std(estimate - redshift) < 1.2 * optimum
    is_covered, is_complete = abs(estimate - redshift) < error, np.isfinite(flux).all(axis=1)
    for rows in flux_err[:, 0] == 0.1, flux_err[:, 0] == 0.3, is_complete == (not missing_fraction):
        assert is_covered[rows].mean() == pytest.approx(0.683, abs=0.05)


def test_backends_agree(estimator, backend):
    flux, flux_err, _ = draw_galaxies(100, 1)
    flux[::3, 1] = flux[::4, 3] = flux[7] = np.nan
    expected = estimator.predict(flux, flux_err, backend="cpu")
    arrays = [get_backend(backend).asarray(values) for values in (flux, flux_err)]
    actual = estimator.predict(*arrays, backend=backend)
    assert type(actual.redshift) is type(arrays[0])
    assert_allclose(to_host(actual.redshift), expected.redshift, atol=2e-3)
    assert_allclose(to_host(actual.error), expected.error, rtol=0.1)


def test_rounding_errors_in_the_training_set_change_few_estimates(estimator):
    flux, flux_err, redshift = draw_galaxies(4000, 0)
    flux *= np.random.default_rng(3).normal(1, 2e-7, flux.shape)
    arrays = draw_galaxies(2000, 1)[:2]
    actual = ag.train_photo_z(flux, flux_err, redshift).predict(*arrays, backend="cpu")
    expected = estimator.predict(*arrays, backend="cpu")
    assert np.mean(abs(actual.redshift - expected.redshift) / expected.error) < 0.02


def test_result_does_not_depend_on_the_other_rows(estimator):
    flux, flux_err, _ = draw_galaxies(70, 1)
    flux[np.random.default_rng(2).random(flux.shape) < 0.2] = np.nan
    expected = np.array(estimator.predict(flux, flux_err, backend="cpu"))
    for rows in slice(0), slice(3, 4), slice(5, 38), slice(None, None, -1):
        actual = estimator.predict(flux[rows], flux_err[rows], backend="cpu")
        assert_array_equal(actual, expected[:, rows])


def test_all_spellings_of_a_missing_flux_agree(estimator):
    flux, flux_err, _ = draw_galaxies(50, 1)
    is_missing = np.random.default_rng(2).random(flux.shape) < 0.3
    is_missing[0] = True
    expected = np.array(estimator.predict(np.where(is_missing, np.nan, flux), flux_err))
    assert_array_equal(np.isnan(expected), [is_missing.all(axis=1)] * 2)
    for arrays in [
        (np.ma.masked_array(flux, is_missing), flux_err),
        (np.where(is_missing, -np.inf, flux), flux_err),
        *((flux, np.where(is_missing, value, flux_err)) for value in (0, -99, np.nan, np.inf)),
    ]:
        assert_array_equal(estimator.predict(*arrays), expected)


def test_units_band_order_and_an_empty_band_do_not_matter(caplog):
    flux, flux_err, redshift = draw_galaxies(400, 0)
    expected = ag.train_photo_z(flux, flux_err, redshift).predict(flux, flux_err).redshift
    arrays = [
        np.c_[a[:, [3, 0, 4, 2, 1]] * 2.0**-200, np.full(400, np.nan)] for a in (flux, flux_err)
    ]
    actual = ag.train_photo_z(*arrays, redshift).predict(*arrays).redshift
    assert np.median(abs(actual - expected)) < 1e-3
    assert "Band 5 has under 20 measurements" in caplog.text
    estimator = ag.train_photo_z(flux * units.uJy, flux_err * 1000 * units.nJy, redshift)
    actual = estimator.predict(flux / 3.631 * units.nanomaggy, flux_err * units.uJy).redshift
    assert np.median(abs(actual - expected)) < 1e-3


def test_rejects_invalid_arrays(estimator):
    flux, flux_err, redshift = draw_galaxies(40, 0)
    for arguments, message in [
        ((flux[:, 0], flux_err[:, 0], redshift), r"flux must be .* shape \(galaxies, bands\)"),
        ((flux, flux_err[1:], redshift), r"but flux_err \(39, 5\)"),
        ((flux, flux_err, redshift[1:]), "but redshift has 39"),
        ((flux, flux_err, redshift - 99), "redshift reaches -98"),
        ((flux, flux_err, redshift * np.nan), "redshift has a NaN"),
        ((flux[:9], flux_err[:9], redshift[:9]), "galaxies must be an integer of at least 20"),
        ((flux.repeat(7, 1), flux_err.repeat(7, 1), redshift), "bands must be at most 32"),
        ((flux, 0 * flux_err, redshift), "requires two bands"),
        ((flux * units.ABmag, flux_err * units.mag, redshift), "flux has the unit mag"),
        ((flux * units.uJy, flux_err, redshift), "both have a unit, or neither"),
    ]:
        with pytest.raises(ag.InputError, match=message):
            ag.train_photo_z(*arguments)
    with pytest.raises(ag.InputError, match="has 4 bands, but the training set had 5"):
        estimator.predict(flux[:, 1:], flux_err[:, 1:])


def test_imputation_recovers_a_gaussian_without_any_complete_galaxy():
    rng = np.random.default_rng(0)
    covariance = 0.2 + 0.8 * 0.7 ** abs(np.subtract.outer(np.arange(4), np.arange(4)))
    flux = 2 * np.sinh(rng.multivariate_normal(np.ones(4), covariance, 4000).T, dtype=np.float32)
    is_measured = np.arange(4)[:, None] != rng.integers(4, size=4000)
    model = MagnitudeModel.from_fluxes(flux, is_measured)
    assert_allclose(model.covariance, covariance, atol=0.06)
    magnitudes = model.compute_magnitudes(flux, is_measured)
    variance = model.impute_missing(magnitudes, is_measured, np.eye(4))
    rows, fitted = ~is_measured[0], model.covariance
    weights = np.linalg.solve(fitted[1:, 1:], fitted[1:, 0])
    assert_allclose(magnitudes[0, rows], weights @ magnitudes[1:, rows], atol=1e-5)
    assert_allclose(variance[rows], fitted[0, 0] - weights @ fitted[1:, 0], rtol=1e-5)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(1, 6), st.sampled_from([2, 1000]))
def test_each_node_has_the_mean_of_the_rows_that_reach_it(row_count, min_leaf_size, level_count):
    rng = np.random.default_rng(row_count)
    table = rng.integers(level_count, size=(row_count, TABLE_WIDTH)).astype(np.float32)
    target = rng.random(row_count)
    rows = rng.permutation(row_count).astype(np.int32)
    feature, threshold, child, value = grow_tree(table, target, rows, min_leaf_size)
    members = {0: np.arange(row_count)}
    for node, left in enumerate(child):
        rows = members.pop(node)
        assert len(rows) >= min(min_leaf_size, row_count)
        assert value[node] == pytest.approx(target[rows].mean())
        if left:
            is_right = table[rows, feature[node]] > threshold[node]
            members[left], members[left + 1] = rows[~is_right], rows[is_right]
    assert not members
    assert len(child) > 1 or row_count < 3 * min_leaf_size


def test_zcosmos_scatter_is_below_that_of_nearest_neighbours(real_data):
    from bench import photo_z, photo_z_zcosmos

    sample = photo_z_zcosmos.read_zcosmos(real_data)
    is_test = np.arange(len(sample.redshift)) % 2 == 0
    training, test = sample.select_rows(~is_test), sample.select_rows(is_test)
    estimate, error = photo_z.predict_with_ours(training, test)
    reference = photo_z_zcosmos.predict_with_sklearn("neighbours", training, test)
    actual, limit = (photo_z.compute_scatter(z, test.redshift)[0] for z in (estimate, reference))
    assert actual < min(limit, 0.015)
    assert np.mean(abs(estimate - test.redshift) < error) == pytest.approx(0.683, abs=0.03)
