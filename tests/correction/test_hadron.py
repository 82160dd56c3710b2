"""The HADRON baseline: its web types against an eigensolver, and its assignment of masses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

import addgals_gpu as ag
from addgals_gpu.backend import CPU_BACKEND, get_backend
from addgals_gpu.correction import hadron
from tests.support.halo_pairs import create_known_pair, draw_member_particles


@settings(max_examples=5)
@given(seed=st.integers(0, 1000))
def test_web_type_counts_positive_tidal_eigenvalues(seed):
    density = np.random.default_rng(seed).lognormal(size=(9, 9, 9))
    k = np.array(np.meshgrid(*[np.fft.fftfreq(9)] * 3, indexing="ij"))
    modes = np.fft.fftn(density) * k[:, None] * k / (k**2).sum(axis=0).clip(1e-9)
    tensor = np.fft.ifftn(modes, axes=(2, 3, 4)).real.transpose(2, 3, 4, 0, 1)
    assert np.array_equal(hadron.classify_web(density), (np.linalg.eigvalsh(tensor) > 0).sum(-1))


def test_knot_is_connected_across_the_box_edge(backend):
    """The cells are 2 Mpc/h wide, so each halo lies on a node."""
    position = np.array([[0, 8, 8], [30, 8, 8], [16, 24, 24]], np.float32)
    mass = np.array([3e12, 3e12, 4e12])
    halos = replace(create_known_pair(0, 10)[0][:3], position=position, mass=mass, box_size=32)
    actual = hadron.measure_environment(halos, halos, 0.5, get_backend(backend))
    assert actual.web_type.tolist() == [hadron.KNOT] * 3
    assert actual.density / 16**3 == pytest.approx([0.3, 0.3, 0.4], rel=1e-5)
    assert actual.knot_mass / 16**3 == pytest.approx([0.6, 0.6, 0.4], rel=1e-5)


def create_environment(density, web_type):
    return hadron.Environment(density, web_type, np.zeros(len(density)))


def test_masses_follow_density_and_web_type():
    (low, high), rng = create_known_pair(0), np.random.default_rng(0)
    environments = [create_environment(rng.random(len(h)), h.id % 2) for h in (low, high)]
    low_mass, high_mass = (10 ** (11 + e.density / 2 + e.web_type) for e in environments)
    high = replace(high, mass=high_mass)
    actual = hadron.assign_hadron_masses(low, high, *environments, seed=0)
    assert np.array_equal(actual.mass, np.sort(high.mass)[::-1])
    assert len(set(actual.id)) == len(high) < len(low)
    assert np.array_equal(actual.position, low.position[actual.id])
    assert np.quantile(np.abs(np.log10(actual.mass / low_mass[actual.id])), 0.9) < 0.03


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), low_count=st.sampled_from([500, 1000]))
def test_heavy_halos_keep_the_minimum_separation_of_the_reference(seed, low_count):
    low, high = create_known_pair(seed, 1000)[0][:low_count], create_known_pair(0, 1000)[0][:600]
    position, mass = high.position.copy(), np.full(len(high), 1e12)
    position[:27], mass[:27] = 12 * np.argwhere(np.ones((3, 3, 3))), 2 * hadron.EXCLUSION_MASS
    high = replace(high, position=position, mass=mass)
    environments = (create_environment(np.ones(len(h)), h.id * 0) for h in (low, high))
    actual = hadron.assign_hadron_masses(low, high, *environments, seed=seed)
    assert len(set(actual.id)) == min(low_count, 600)
    heavy = actual.position[actual.mass > hadron.EXCLUSION_MASS]
    assert len(heavy) == 27
    assert KDTree(heavy, boxsize=low.box_size).query(heavy, 2)[0][:, 1].min() >= 12


@pytest.mark.parametrize(
    ("seed", "changes", "message"),
    [
        (1, {}, "must be of the same simulation"),
        (0, {"redshift": 1.0}, "has redshift 1"),
        (0, {"box_size": 200.0}, "has box size 200"),
    ],
)
def test_rejects_particles_of_another_simulation(seed, changes, message):
    halos = create_known_pair(0, 1000)[0]
    particles = replace(draw_member_particles(create_known_pair(seed, 1000)[0]), **changes)
    with pytest.raises(ag.InputError, match=message):
        hadron.measure_particle_environment(halos, particles, 1, CPU_BACKEND)
