import contextlib
import os
import subprocess
import sys
import tracemalloc

import llvmlite.binding
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree

from addgals_gpu import InputError, kth_neighbor_distance, progress
from addgals_gpu.backend import get_backend, to_host
from tests.support import clouds, oracles
from tests.support.clouds import BOX


def assert_matches_brute_force(points, k, backend, **options):
    actual = kth_neighbor_distance(points, k, backend=backend, **options)
    assert actual.dtype == np.float32
    assert_allclose(actual, oracles.compute_kth_distance(points, k, **options), rtol=1e-6, atol=0)
    assert_array_equal(actual, kth_neighbor_distance(points, k, backend="cpu", **options))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("box_size", [BOX, None])
@pytest.mark.parametrize("cloud", clouds.ALL)
def test_hard_clouds_agree_with_brute_force(backend, cloud, box_size, dtype):
    points = cloud(700, np.random.default_rng(1)).astype(dtype)
    for k in 1, 30, 400, 699:
        assert_matches_brute_force(points, k, backend, box_size=box_size)


@pytest.mark.parametrize("cloud", clouds.ALL)
def test_separate_queries_in_a_deep_tree(backend, cloud):
    rng = np.random.default_rng(2)
    points = cloud(110_001, rng).astype(np.float32)
    nearby = points[np.argsort(oracles.compute_separations(points, points[0]))[:40]] + np.float32(
        1e-3
    )
    queries = np.concatenate([points[:10], nearby, clouds.draw_uniform(10, rng).astype(np.float32)])
    for k, box_size in (1, None), (538, BOX), (30_400, None), (100_000, BOX), (len(points), BOX):
        assert_matches_brute_force(points, k, backend, queries=queries, box_size=box_size)


@pytest.mark.parametrize("k", [30, 150])
def test_points_around_a_dense_cluster_agree_with_scipy(backend, k):
    """The first brackets of the outer points contain the cluster, which exceeds a scan's limit."""
    rng = np.random.default_rng(k)
    widths = BOX * rng.choice([0.002, 0.1], (9000, 1), p=[0.9, 0.1])
    points = (widths * rng.normal(size=(len(widths), 3)) + BOX / 2).astype(np.float32)
    expected = KDTree(points).query(points, [k + 1])[0][:, 0]
    actual = kth_neighbor_distance(points, k, backend=backend)
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("count", [2, 15, 16, 17, 32, 33, 255, 256, 257, 1024, 1025])
def test_sizes_about_those_of_full_nodes(backend, count):
    points = clouds.draw_uniform(count, np.random.default_rng(count)).astype(np.float32)
    for k in 1, count - 1:
        assert_matches_brute_force(points, k, backend, box_size=BOX)


@given(
    points=arrays(
        np.float32, st.tuples(st.integers(2, 80), st.just(3)), elements=st.integers(-40, 40)
    ),
    box_size=st.sampled_from([None, 1.0, 7.0, 16.0, 100.5]),
    data=st.data(),
)
def test_any_small_input(backend, points, box_size, data):
    k = data.draw(st.integers(1, len(points) - 1))
    queries = data.draw(st.sampled_from([None, points[::3] / 8]))
    assert_matches_brute_force(points / 4, k, backend, queries=queries, box_size=box_size)


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (-3e4, 1e-3), (0, 1e-25), (0, 1e25)])
def test_open_cloud_at_any_offset_and_scale(backend, offset, scale):
    assert_matches_brute_force(
        clouds.draw_clustered(500, np.random.default_rng(3)) * scale + offset, 20, backend
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_heavy_tails_leave_the_tree_tight(backend, dtype):
    points = clouds.draw_heavy_tails(25_000, np.random.default_rng(0)).astype(dtype)
    assert_matches_brute_force(points, 30, backend, queries=points[:200])
    resolved_backend = get_backend(backend)
    rows = resolved_backend.load_kernels("neighbors").allocate_coordinates(len(points), dtype)
    rows[...] = resolved_backend.asarray(points.T)
    resolved_backend.load_kernels("pairs").sort_points(rows)
    leaves = to_host(rows).T[:24_992].reshape(-1, 16, 3)
    inside = (leaves.min(axis=1) <= points[:200, None]) & (points[:200, None] <= leaves.max(axis=1))
    # Runs along a Hilbert curve overlap more than k-d cells do. There are 1,562.
    assert inside.all(axis=2).sum(axis=1).mean() < (8 if backend == "cpu" else 30)


def test_close_pairs_across_a_face_retain_their_precision(backend):
    points = np.random.default_rng(4).normal(0, 1e-3, (300, 3)).astype(np.float32)
    for box_size in 4096.0, 677.7:
        assert_matches_brute_force(points, 3, backend, box_size=box_size)
    assert_matches_brute_force(points % np.float32(4096), 3, backend, box_size=4096.0)


@pytest.mark.parametrize("dtype", [">f4", ">f8", "i2", "u8", "f2", np.longdouble])
def test_any_real_type_and_layout_is_left_untouched(backend, dtype):
    points = np.asfortranarray(np.random.default_rng(5).integers(0, 99, (200, 6)), dtype)[::-2, ::2]
    points.flags.writeable = False
    assert_matches_brute_force(points, 5, backend, box_size=64)


def test_result_has_the_array_type_of_the_input(backend):
    xp = get_backend(backend).xp
    points = clouds.draw_uniform(100, np.random.default_rng(6))
    expected = kth_neighbor_distance(points.tolist(), 4, backend=backend)
    for backend_name in backend, "cpu":
        actual = kth_neighbor_distance(xp.asarray(points), 4, backend=backend_name)
        assert isinstance(actual, xp.ndarray)
        assert (actual == xp.asarray(expected)).all()


@pytest.fixture
def fast_backend(backend, request):
    if request.node.get_closest_marker("emulated"):
        pytest.skip("too large to emulate")
    return backend


@pytest.mark.parametrize(
    "cloud", [clouds.draw_clustered, clouds.draw_lattice, clouds.draw_many_scales]
)
def test_every_point_of_a_large_cloud_against_scipy(fast_backend, cloud):
    points = cloud(50_000, np.random.default_rng(7)).astype(np.float32) % np.float32(BOX)
    expected = KDTree(points, boxsize=BOX).query(points, [31, 112], workers=-1)[0]
    for k, column in zip((30, 111), expected.T, strict=True):
        actual = kth_neighbor_distance(points, k, box_size=BOX, backend=fast_backend)
        assert_allclose(actual, column, rtol=1e-6)


def test_more_pairs_than_32_bits_count(fast_backend):
    points = clouds.draw_clustered(200_000, np.random.default_rng(8)).astype(np.float32)
    actual = kth_neighbor_distance(points, 30_400, box_size=BOX, backend=fast_backend)
    expected = oracles.compute_kth_distance(points, 30_401, points[::2001], BOX)
    assert_allclose(actual[::2001], expected, rtol=1e-6)


def test_result_is_independent_of_the_thread_count_and_progress_sums_to_the_total():
    points = clouds.draw_clustered(60_000, np.random.default_rng(9))
    reports = []
    with progress.use_display(lambda name, total: contextlib.nullcontext(reports.append)):
        expected = kth_neighbor_distance(points, 50, backend="cpu")
    assert len(reports) > 1
    assert sum(reports) == len(points)
    numba.set_num_threads(1)
    try:
        assert_array_equal(kth_neighbor_distance(points, 50, backend="cpu"), expected)
    finally:
        numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_memory_is_under_64_bytes_a_point(dtype, monkeypatch):
    monkeypatch.setattr(numba, "get_num_threads", lambda: 2)
    points = clouds.draw_uniform(400_000, np.random.default_rng(10)).astype(dtype)
    kth_neighbor_distance(points[:99], 1, backend="cpu")
    tracemalloc.start()
    kth_neighbor_distance(points, 2000, box_size=BOX, backend="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 16 < peak / len(points) < 64


@pytest.mark.parametrize("features", ["+avx2,+bmi,+popcnt", ""])
def test_older_processors_give_the_same_bits(features, tmp_path):
    if not llvmlite.binding.get_host_cpu_features().get("avx2"):
        pytest.skip("needs an x86 processor with AVX2")
    points = clouds.draw_clustered(20_000, np.random.default_rng(11))
    np.save(tmp_path / "in.npy", points)
    script = """import numpy as np, addgals_gpu as ag
np.save("out.npy", [ag.kth_neighbor_distance(np.load("in.npy").astype(dtype), 111, box_size=10,
    backend="cpu") for dtype in ("f4", "f8")])"""
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | target, check=True
    )
    for actual, dtype in zip(np.load(tmp_path / "out.npy"), ("f4", "f8"), strict=True):
        assert_array_equal(actual, kth_neighbor_distance(points.astype(dtype), 111, box_size=BOX))


def test_no_queries_give_no_distances():
    assert kth_neighbor_distance(np.eye(3), 1, queries=np.empty((0, 3))).shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 3}, "needs at least 4 points"),
        ({"k": 4, "queries": np.eye(3)}, "needs at least 4 points"),
        ({"k": 0}, "k must be an integer of at least 1"),
        ({"k": 1.5}, "k must be an integer"),
        ({"box_size": 0}, "box_size must be one positive number"),
        ({"box_size": [1, 2, 3]}, "box_size must be one positive number"),
        ({"points": np.ones((3, 2))}, r"shape \(n, 3\)"),
        ({"points": np.eye(3) * 1j}, "real numbers"),
        ({"points": np.eye(3) * 1e200}, "out of range"),
        ({"points": np.ma.masked_equal(np.eye(3), 1)}, "masked"),
        ({"points": np.broadcast_to(0.0, (2**32, 3))}, "the limit is 4,000,000,000"),
        ({"queries": [[0, 0, 0], [0, np.nan, 0]]}, "queries has a NaN or infinite value in row 1"),
        ({"backend": "cuda"}, "auto, cpu or gpu"),
    ],
)
def test_rejects_bad_arguments_by_name(change, message):
    with pytest.raises(InputError, match=message):
        kth_neighbor_distance(**{"points": np.eye(3), "k": 1} | change)
