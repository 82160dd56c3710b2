import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from addgals_gpu.backend import CPU_BACKEND, get_backend, to_host
from addgals_gpu.doctor import brute_force
from addgals_gpu.galaxies import placement
from addgals_gpu.galaxies.allocation import count_keys

CLASS_COUNT = 6


def draw_classes(seed, particle_count, galaxy_count):
    """Return galaxy keys, classes and hashes. One class is empty, and one is often exhausted."""
    rng = np.random.default_rng(seed)
    classes = rng.choice(CLASS_COUNT, particle_count, p=[0.4, 0.01, 0, 0.3, 0.09, 0.2])
    galaxy_keys = rng.uniform(-0.5, CLASS_COUNT - 0.5, galaxy_count).astype("f4")
    return galaxy_keys, classes.astype("u2"), rng.integers(1 << 32, size=particle_count, dtype="u4")


@given(
    st.integers(0, 1000),
    st.integers(1, 60),
    st.lists(st.sampled_from([0, 0.05, 0.3, 0.6, 1]), min_size=CLASS_COUNT, max_size=CLASS_COUNT),
)
def test_placing_by_class_equals_brute_force_for_any_fractions(seed, galaxy_count, fractions):
    galaxy_keys, classes, hashes = arrays = draw_classes(seed, 300, galaxy_count)
    rows = placement.place_by_class(*arrays, np.array(fractions, float), CPU_BACKEND)
    assert_array_equal(rows, brute_force.match_values(galaxy_keys, classes.astype("f4"), hashes))


@pytest.mark.parametrize(("fraction", "call_count"), [(0.5, 1), (0.015, 2)])
def test_all_particles_are_sorted_only_if_a_fraction_is_too_small(
    backend, monkeypatch, fraction, call_count
):
    galaxy_keys, classes, hashes = arrays = draw_classes(0, 2000, 100)
    backend, sizes, place_galaxies = get_backend(backend), [], placement.place_galaxies

    def record_size(*arguments):
        sizes.append(len(arguments[1]))
        return place_galaxies(*arguments)

    monkeypatch.setattr(placement, "place_galaxies", record_size)
    fractions = np.array([fraction, 1, 1, fraction, 1, fraction])
    rows = placement.place_by_class(*map(backend.asarray, arrays), fractions, backend)
    expected = brute_force.match_values(galaxy_keys, classes.astype("f4"), hashes)
    assert_array_equal(to_host(rows), expected)
    assert len(sizes) == call_count
    assert sizes[0] < 1200


def test_classes_are_counted_across_chunks(backend):
    classes = draw_classes(0, 100_000, 0)[1]
    edges = np.arange(CLASS_COUNT + 2) - 0.5
    counts = count_keys(get_backend(backend).asarray(classes), edges)
    assert_array_equal(counts, np.histogram(classes, edges)[0])
