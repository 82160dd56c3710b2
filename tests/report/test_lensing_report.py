import html
import re
from dataclasses import asdict, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import addgals_gpu as ag
from addgals_gpu.backend import CPU_BACKEND
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.report import lensing_sections
from addgals_gpu.report.convergence_map import build_convergence_section, measure_convergence
from addgals_gpu.report.lensing_sections import LensingAssessment
from addgals_gpu.sky.coordinates import compute_angles, get_pixel_centers
from addgals_gpu.stats.jackknife import Estimate
from addgals_gpu.stats.limber import LimberTheory

COSMOLOGY = Cosmology(Om0=0.3, h=0.7)
SIMULATION = {"max_distance": 3000.0, "particle_mass": 1e11, "box_size": 100.0}
LENSING = {"resolution": 0.5, "min_angle": 6.0, "alignment_amplitude": 0.0}


@pytest.fixture(autouse=True)
def use_few_randoms(monkeypatch):
    monkeypatch.setattr(lensing_sections, "_MIN_RANDOM_COUNT", 3000)


def create_survey(row_count=3000, lensing=None, **attrs):
    """A field across RA = 0, with a uniform shear and a convergence that grows with Dec."""
    ra, dec, redshift = (
        np.random.default_rng(0).uniform((-1, -1, 0.05), (1, 1, 1), (row_count, 3)).T
    )
    columns = {"ra": ra % 360, "dec": dec, "redshift": redshift, "kappa": 0.01 * dec}
    columns |= {"gamma1": np.full(row_count, 0.01), "gamma2": np.zeros(row_count)}
    defaults = {"footprint": "ra=359:1,dec=-1:1", "area": 4.0, "redshift_range": [0, 1]}
    defaults |= {"cosmology": asdict(COSMOLOGY)}
    defaults |= {"lensing": LENSING | {"simulations": [SIMULATION]} | (lensing or {})}
    return ag.Catalog(columns, defaults | attrs)


def build_sections(survey):
    sections = LensingAssessment(survey, CPU_BACKEND).build_sections()
    return [*sections, build_convergence_section(survey)]


def test_page_draws_four_sections_only_for_lensed_catalogue(monkeypatch):
    monkeypatch.setattr("addgals_gpu.report.page.embed_figure", lambda figure: ("figure", 0))
    survey = create_survey()
    page = html.unescape(ag.make_report(survey, backend="cpu"))
    titles = re.findall(r'<img alt="([^"]+)" src="figure', page)[1:]
    assert titles == ["Angular clustering", "Tangential shear", "Cosmic shear", "Convergence"]
    for statement in (
        "0.82 is assumed",
        "box of 100 Mpc/h",
        "trusted angle, 6′",
        "only (138 Mpc/h)³",
    ):
        assert statement in page
    del survey.attrs["lensing"]
    assert "Cosmic shear" not in ag.make_report(survey, backend="cpu")


def test_cosmic_shear_includes_alignments_above_trusted_angle():
    survey = create_survey(lensing={"alignment_amplitude": 2.0})
    alignments = {"gamma1_ia": survey["gamma2"], "gamma2_ia": 2 * survey["gamma1"]}
    survey = replace(survey, columns=survey.columns | alignments)
    (curve,) = build_sections(survey)[2].panels[0].curves
    assert_allclose(curve.measured.value / curve.x, 0.01**2 + 0.02**2, rtol=1e-3)
    theory, redshift = LimberTheory(COSMOLOGY, 1.0, [SIMULATION], 0.5), survey["redshift"]
    tracer = theory.create_shear_tracer(redshift[redshift > np.median(redshift)], 2.0)
    edges = np.geomspace(0.1, 0.8, len(curve.x) + 1)
    assert np.all((curve.x > 60 * edges[:-1]) & (curve.x < 60 * edges[1:]))
    expected = theory.compute_correlation(tracer, tracer, edges, 0)
    assert_allclose(curve.expected.value / curve.x, expected, rtol=0.01)


def test_amplitude_fit_ignores_halos_and_empty_bins():
    template, separations = np.array([9.0, 4, 2, 1, 0.5]), np.array([0.5, 2, 4, 8, 16])
    value = np.array([90, 12, np.nan, 3, 1.5])
    measured = Estimate(value * np.array([[1], [0.9], [1.1]]))
    assert lensing_sections._fit_amplitude(measured, template, separations) == pytest.approx(3)
    assert np.isnan(lensing_sections._fit_amplitude(measured, -template, separations))


@pytest.mark.parametrize("footprint", ["ra=359:1,dec=-1:1", "mask.fits"])
def test_map_follows_convergence(footprint):
    nside, pixels, kappa = measure_convergence(create_survey(footprint=footprint))
    ra, dec = compute_angles(get_pixel_centers(pixels, nside))
    assert np.std(kappa - 0.01 * dec) < 5e-4
    assert np.sum(np.abs((ra + 180) % 360 - 180) < 1) * 3437.7 / nside**2 == pytest.approx(
        4, rel=0.2
    )


def drop_columns(survey, *names):
    return survey[[name for name in survey if name not in names]]


@pytest.mark.parametrize(
    ("survey", "reasons"),
    [
        (create_survey(100), ["galaxies lie at z"] * 4),
        (create_survey(footprint="mask.fits"), ["does not store its footprint", "", "", ""]),
        (create_survey(pixels=[3]), ["only some pixels", "", "", ""]),
        (create_survey(lensing={"min_angle": 40.0}), ["", "--resolution", "--resolution", ""]),
        (drop_columns(create_survey(), "gamma2", "kappa"), ["", "gamma2", "gamma2", "kappa"]),
    ],
)
def test_section_that_cannot_be_drawn_gives_reason(survey, reasons):
    for section, reason in zip(build_sections(survey), reasons, strict=True):
        assert bool(section.panels or section.figure) == (not reason)
        assert section.caption.startswith("Not shown") == bool(reason)
        assert reason in section.caption
