"""The estimators of `bench.survey`, and with real data the targets of docs/validation.md."""

import math

import numpy as np
import pytest

from bench.survey import SECTIONS
from bench.survey_checks import Check, Measurement, jackknife_regions
from bench.survey_clustering import compute_modes
from bench.survey_mocks import SurveyMocks
from bench.survey_photometry import select_elgs, select_lrgs

# The beginnings of the names of the rows that docs/validation.md marks as missed, by section
MISSED_ROWS = {
    "trained": ("w_p(M_r < -20) over SDSS",),
    "default": ("w_p(M_r < -20) over SDSS",),
    "deep": ("Median g − r", "Width of g − r", "Median i − z", "Red fraction of group"),
    "desi": (),
    "shapes": (
        *(f"Size over van der Wel's at z = {redshift}" for redshift in (1.25, 1.75, 2.25)),
        "Size over Shen's early",
        *(f"rms of a component minus Joachimi's, for {name}" for name in ("discs", "luminous")),
    ),
}


def test_modes_recover_the_amplitude_of_a_wave():
    rng = np.random.default_rng(0)
    position = rng.uniform(0, 64, (100_000, 3))
    probability = (1 + 0.6 * np.cos(2 * math.pi * position[:, 1] / 32)) / 2
    amplitudes = np.sort(abs(compute_modes(position[rng.random(100_000) < probability], 64)))
    assert amplitudes[-1] == pytest.approx(0.3, abs=0.01)
    assert amplitudes[-2] < 0.015


def test_jackknife_of_a_density_is_the_standard_error_of_its_regions():
    counts = np.array([10, 14, 7, 9])
    columns = {"region": np.repeat(range(4), counts), "weight": np.full(counts.sum(), 1 / 4)}
    actual = jackknife_regions(lambda rows: rows["weight"].sum(), columns)
    assert actual == pytest.approx((counts.mean(), counts.std(ddof=1) / 2))


@pytest.mark.parametrize(("value", "expected"), [(1.0, True), (1.2, False), (math.nan, False)])
def test_one_value_out_of_bounds_misses_the_target(value, expected):
    check = Check("ratio", Measurement(np.array([0.95, value]), np.zeros(2)), "1", (0.9, 1.1))
    assert check.is_met() == expected
    assert check.format_cells()[-1] == ("met" if expected else "**missed**")


def test_desi_cuts_separate_typical_objects():
    objects = {  # g, r, z and W1
        "LRG at z = 0.7": (23.4, 21.6, 20.0, 18.7),
        "LRG beyond the fibre limit": (25.5, 23.2, 21.0, 19.3),
        "M dwarf": (22.7, 21.2, 19.6, 19.5),
        "ELG at z = 1.1": (23.2, 23.0, 22.4, 21.9),
    }
    magnitudes = dict(zip(("g", "r", "z", "w1"), np.transpose([*objects.values()]), strict=True))
    magnitudes |= {"z_fibre": magnitudes["z"] + 0.9, "g_fibre": magnitudes["g"] + 0.65}
    assert select_lrgs(magnitudes).tolist() == [True, False, False, False]
    assert select_elgs(magnitudes).tolist() == [False, False, False, True]


@pytest.mark.parametrize("section", MISSED_ROWS)
def test_documented_targets_are_met(section, real_data, tmp_path):
    mocks = SurveyMocks(real_data, tmp_path)
    checks = [check for function in SECTIONS[section] for check in function(mocks)]
    required = [c for c in checks if c.bounds and not c.name.startswith(MISSED_ROWS[section])]
    assert required
    assert [check.format_cells() for check in required if not check.is_met()] == []
