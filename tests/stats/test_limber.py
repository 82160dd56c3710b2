import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import gamma, hyp1f1

from addgals_gpu.cosmology import Cosmology
from addgals_gpu.sky.growth import compute_growth
from addgals_gpu.stats import limber
from addgals_gpu.stats.halofit import WAVENUMBERS, compute_nonlinear_power
from addgals_gpu.stats.limber import LimberTheory
from bench.pyccl_theory import PycclTheory

FLAT = Cosmology(Om0=0.286, Ob0=0.047, h=0.7)
CURVED = Cosmology(Om0=0.35, Ob0=0.05, Ode0=0.55, h=0.67, w0=-0.8)
UNLIMITED = {"max_distance": 1e4, "particle_mass": 0.0, "box_size": None}
SMALL_BOX = {"max_distance": 1e4, "particle_mass": 3e11, "box_size": 64.0}


@pytest.mark.parametrize("cosmology", [FLAT, CURVED])
def test_growth_and_halofit_equal_pyccl(cosmology):
    pytest.importorskip("pyccl")
    redshift, columns = np.array([0, 0.5, 1, 3]), (WAVENUMBERS > 1e-3) & (WAVENUMBERS < 50)
    reference = PycclTheory(cosmology, UNLIMITED, 0).cosmology
    expected = reference.nonlin_matter_power(cosmology.h * WAVENUMBERS[columns], 1 / (1 + redshift))
    actual = compute_nonlinear_power(cosmology, redshift)[:, columns]
    growth = reference.growth_factor(1 / (1 + redshift))
    assert_allclose(compute_growth(cosmology, redshift), growth, rtol=1e-4)
    assert_allclose(actual, cosmology.h**3 * expected, rtol=0.01)


@pytest.mark.parametrize(
    ("cosmology", "simulation", "resolution", "amplitude"),
    [(FLAT, UNLIMITED, 0, 0), (CURVED, UNLIMITED, 0, 3), (FLAT, SMALL_BOX, 0.8, -2)],
)
def test_correlations_equal_pyccl(cosmology, simulation, resolution, amplitude):
    pytest.importorskip("pyccl")
    rng, edges = np.random.default_rng(0), np.geomspace(2, 30, 6) / 60
    lenses, sources = 0.7 * rng.beta(5, 5, 200_000), 1.5 * rng.beta(5, 4, 200_000)
    theory = LimberTheory(cosmology, 1.5, [simulation], resolution)
    reference = PycclTheory(cosmology, simulation, resolution)
    tracers = {
        "N": (theory.create_density_tracer(lenses), reference.create_density(lenses)),
        "G": (
            theory.create_shear_tracer(sources, amplitude),
            reference.create_shear(sources, amplitude),
        ),
    }
    for kind, order in {"NN": 0, "NG": 2, "GG+": 0, "GG-": 4}.items():
        actual, expected = zip(tracers[kind[0]], tracers[kind[1]], strict=True)
        assert_allclose(
            theory.compute_correlation(*actual, edges, order),
            reference.correlate(*expected, edges, kind),
            rtol=0.015,
            err_msg=kind,
        )


@settings(max_examples=20, deadline=None, derandomize=True)
@given(order=st.sampled_from([0, 2, 4]), log_scale=st.floats(1, 4), phase=st.floats(0.3, 3))
def test_transform_of_gaussian_spectrum_equals_formula(order, log_scale, phase):
    scale, half = 10**log_scale, order / 2
    spectrum, edges = np.exp(-((limber._MULTIPOLES / scale) ** 2)), phase / scale * np.r_[1, 1.001]
    x = (edges.mean() * scale / 2) ** 2
    expected = x**half * gamma(half + 1) / gamma(order + 1) * hyp1f1(half + 1, order + 1, -x)
    actual = limber._average_in_annuli(spectrum, order, edges)
    assert_allclose(actual, expected * scale**2 / (4 * np.pi), rtol=2e-3)


def test_integral_constraint_is_mean_over_pairs_in_disc():
    rng, theory = np.random.default_rng(0), LimberTheory(FLAT, 0.5)
    tracer = theory.create_density_tracer(rng.uniform(0.3, 0.5, 10_000))
    first, second = np.sqrt(rng.random((2, 200_000))) * np.exp(
        2j * np.pi * rng.random((2, 200_000))
    )
    edges = np.geomspace(1e-3, 2, 50)
    fractions = np.histogram(np.abs(first - second), edges)[0] / len(first)
    expected = fractions @ theory.compute_correlation(tracer, tracer, edges, 0)
    assert theory.compute_integral_constraint(tracer, np.pi) == pytest.approx(expected, rel=0.01)


def test_each_simulation_limits_only_its_own_distances():
    near, far = np.linspace(0.05, 0.15, 1000), np.linspace(0.3, 0.5, 1000)

    def correlate(simulations, redshift):
        theory = LimberTheory(FLAT, 0.5, simulations)
        tracer = theory.create_density_tracer(redshift)
        return theory.compute_correlation(tracer, tracer, np.array([0.2, 0.3]), 0)

    joined = [SMALL_BOX | {"max_distance": 600.0}, UNLIMITED]
    assert correlate(joined, near) == correlate([SMALL_BOX], near) < correlate([], near)
    assert correlate(joined, far) == correlate([], far) > correlate([SMALL_BOX], far)
