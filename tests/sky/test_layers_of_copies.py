"""The slices of shifted particles, against the region's own test of each point."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

pytest.importorskip("astropy")  # which bench/gpu_check.py does not require

from addgals_gpu.backend import CPU_BACKEND, get_backend, to_host
from addgals_gpu.sky.footprints import FULL_SKY, Mask, SkyRange
from addgals_gpu.sky.layers import LayerIndex
from addgals_gpu.sky.regions import Region
from addgals_gpu.sky.transforms import BoxCopies
from tests.support.cones import draw_directions

SHIFTS = np.array([[0, 0, 0], [-0.3, 1e-3, 0.1], [7, -9, 30]])


def assert_slices(footprint, edges, position, backend):
    index = LayerIndex(footprint, np.array(edges, float), backend)
    layers = index.find_layers(backend.asarray(position), BoxCopies.from_shifts(SHIFTS))
    actual = np.full(layers.size, -1)
    for slice_index, pairs in index.split_by_slice(layers).items():
        rows = to_host(pairs).astype(int)
        assert (np.diff(rows) > 0).all()
        actual[rows] = slice_index
    points = np.float32(position[:, None] + SHIFTS).reshape(-1, 3)
    slices = np.searchsorted(edges, np.linalg.norm(np.float64(points), axis=1), "right") - 1
    is_inside = Region(footprint, edges[0], edges[-1]).contains(points)
    assert_array_equal(actual, np.where(is_inside, slices, -1))
    return is_inside.sum()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "footprint",
    [FULL_SKY, SkyRange((270, 90), (-90, 0)), Mask.from_pixels(4, [0, 3, 70, 71, 130, 191])],
    ids=str,
)
def test_slices_equal_those_of_each_point(footprint, dtype, backend):
    """The lattice has points on the slices' faces, on the footprint's edges and at the observer."""
    lattice = 5.0 * (np.indices((13,) * 3).reshape(3, -1).T - 6)
    position = np.vstack([lattice, np.random.default_rng(0).normal(0, 20, (3000, 3))]).astype(dtype)
    for edges in [0, 15, 25, 41.3], [10, 10.1, 10.2, 35]:
        assert assert_slices(footprint, edges, position, get_backend(backend)) > 100


@settings(max_examples=8)
@given(st.floats(0, 359), st.floats(-90, 89), st.floats(-2, 2.4))
def test_ranges_of_any_size_select_their_own_points(west, south, log_width):
    width, rng = 10**log_width, np.random.default_rng(1)
    north = min(south + width, 90)
    footprint = SkyRange((west, (west + width) % 360), (south, north))
    ra = np.radians(west + width * rng.uniform(-0.5, 1.5, 5000))
    dec = np.radians(south + (north - south) * rng.uniform(-0.5, 1.5, 5000))
    near = np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])
    position = np.float32(900 * np.vstack([near, draw_directions(2000)]))
    assert assert_slices(footprint, [850, 910, 950], position, CPU_BACKEND) > 1000


def test_sorting_by_layer_is_stable_across_threads(backend):
    backend, count = get_backend(backend), 300_000
    layers = np.random.default_rng(0).integers(0, 40, count).astype(np.uint16)
    index, selected = LayerIndex(FULL_SKY, np.array([0.0, 20]), backend), np.array([3, 4, 39])
    expected = np.concatenate([np.flatnonzero(layers == layer) for layer in selected])
    assert_array_equal(to_host(index.sort_by_layer(backend.asarray(layers), selected)), expected)
