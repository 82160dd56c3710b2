"""The CPU search estimates distances before it selects one, which must not change any bit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from addgals_gpu import kth_neighbor_distance
from tests.support import clouds
from tests.support.clouds import BOX


def compute_sorted_distances(points, queries, box_size):
    """Apply the documented order of operations to every pair."""
    low, high = np.minimum(points, queries[:, None]), np.maximum(points, queries[:, None])
    gaps = high - low
    if box_size is not None:
        gaps = np.minimum(gaps, low - (high - points.dtype.type(box_size)))
    x, y, z = np.square(gaps.astype(np.float32)).transpose(2, 0, 1)
    return np.sqrt(np.sort((x + y) + z, axis=1))


def draw_perturbed_lattice(count, rng):
    """Draw points whose distances differ by less than an estimate's error."""
    return np.abs(clouds.draw_lattice(count, rng) + rng.normal(0, 1e-6, (count, 3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("box_size", [BOX, None])
@pytest.mark.parametrize(
    "cloud",
    [clouds.draw_clustered, clouds.draw_many_scales, clouds.draw_line, draw_perturbed_lattice],
)
def test_distances_equal_brute_force_bit_for_bit(cloud, box_size, dtype):
    points = cloud(6000, np.random.default_rng(0)).astype(dtype) % dtype(BOX)
    expected = compute_sorted_distances(points, points[::30], box_size)
    for k in 1, 6, 30, 200, 1500, 5999:
        actual = kth_neighbor_distance(points, k, box_size=box_size, backend="cpu")
        assert_array_equal(actual[::30], expected[:, k])


def test_keys_of_the_minimum_width_select_the_exact_distance():
    """At this rank a bracket spans fewer int16 units per key than an estimate's error."""
    rng = np.random.default_rng(1)
    points, k = rng.random((400_000, 3), np.float32), 380_000
    queries = (0.5 + 2e-4 * rng.random((48, 3))).astype(np.float32)
    actual = kth_neighbor_distance(points, k, queries=queries, backend="cpu")
    for query, distance in zip(queries, actual, strict=True):
        assert distance == compute_sorted_distances(points, query[None], None)[0, k - 1]
