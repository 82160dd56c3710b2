"""The steps of a halo correction change only what the training set determines."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import addgals_gpu as ag
from addgals_gpu.correction.regression import fit_regression
from addgals_gpu.correction.remapping import fit_remapping
from tests.support.halo_pairs import COARSE, FINE, create_known_pair


def draw_table(rng, count):
    return np.column_stack([12 + rng.exponential(0.4, count), rng.normal(size=(count, 8))])


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), offset=st.floats(-0.3, 0.3), slope=st.floats(-0.1, 0.1))
def test_regression_recovers_a_line_despite_outliers(seed, offset, slope):
    rng = np.random.default_rng(seed)
    table = draw_table(rng, 2000)
    expected = table[:, 0] + offset + slope * table[:, 3]
    noisy = expected + rng.normal(0, 0.03, 2000) + 0.5 * (rng.random(2000) < 0.04)
    actual = fit_regression(table, noisy, np.ones(2000)).predict_log_mass(table)
    assert np.median(np.abs(actual - expected)) < 0.01  # least squares would be off by 0.02


def test_regression_of_noise_is_smaller_than_least_squares():
    rng, shifts = np.random.default_rng(0), []
    for _ in range(20):
        table, noise = draw_table(rng, 60), rng.normal(0, 0.1, 60)
        regression = fit_regression(table, table[:, 0] + noise, np.ones(60))
        shifts.append(regression.predict_log_mass(table) - table[:, 0])
    # Least squares with as many parameters fits 0.1 sqrt(23 / 60) = 0.06 dex of the noise.
    assert np.std(shifts) < 0.03


@pytest.mark.parametrize(("count", "min_gain", "max_gain"), [(100, 0, 0.6), (100_000, 0.9, 1)])
def test_remapping_applies_a_shift_only_if_it_is_significant(count, min_gain, max_gain):
    x = 12 + np.random.default_rng(0).exponential(0.4, count)
    remapping = fit_remapping(x, x + 0.015, lambda log_mass: 0.1 + 0 * log_mass)
    assert min_gain <= np.mean(remapping(x) - x) / 0.015 <= max_gain


@pytest.mark.parametrize("count", [150, 1500])
def test_unpredictable_masses_do_not_get_worse(count):
    pytest.importorskip("sklearn")

    def create_noisy_pair(seed, count):
        low = create_known_pair(seed, count)[0]
        noise = np.random.default_rng(seed + 10).normal(0, 0.05, count)
        return low, replace(
            low, mass=FINE * np.rint(low.mass / FINE * 10**noise), particle_mass=FINE
        )

    model = ag.train_correction(*create_noisy_pair(0, count), min_members=1, backend="cpu")
    low, high = create_noisy_pair(1, 3000)
    actual = ag.correct_halos(model, low, backend="cpu")
    assert len(actual) > 0.98 * len(low)
    actual = actual[low.mass[actual.id] > 12 * COARSE]  # the remapping must broaden the lower limit
    before, after = (
        np.mean(np.abs(np.log10(mass / high.mass[actual.id])))
        for mass in (low.mass[actual.id], actual.mass)
    )
    assert after < 1.03 * before
