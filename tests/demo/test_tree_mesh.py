"""The force of the tree and the mesh, against direct sums."""

import numpy as np
import pytest

from addgals_gpu.backend import get_backend, to_host
from addgals_gpu.doctor.gravity_cases import sum_short_range_directly

tree_mesh = pytest.importorskip("addgals_gpu.demo.tree_mesh")


@pytest.mark.parametrize(("count", "period"), [(1, 9), (40, 9), (3000, 20)])
def test_short_range_force_matches_a_direct_sum(backend, count, period):
    rng = np.random.default_rng(count)
    widths = rng.choice([0.2, 1, 20], (count, 1))  # a halo across the corner of the box
    points = (widths * rng.normal(size=(count, 3)) % period).astype(np.float32) % period
    backend = get_backend(backend)
    expected = sum_short_range_directly(points, period, 4, 0.05)

    def measure_errors(opening):
        arguments = backend.asarray(points), period, 4, 0.05, opening
        actual = to_host(backend.load_kernels("gravity").sum_short_range(*arguments))
        return np.linalg.norm(actual - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 0.1)

    assert measure_errors(0).max() < 1e-3
    assert np.all(np.percentile(measure_errors(tree_mesh.OPENING), [50, 99]) < [0.005, 0.05])


def test_total_force_of_a_point_mass_is_newtonian(backend):
    size, mass, rng = 48, 2000, np.random.default_rng(0)
    directions = rng.normal(size=(60, 3))
    radii = np.geomspace(0.1, 10, len(directions))[:, None]
    offsets = radii * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    points = (np.vstack([offsets, np.zeros((mass, 3))]) + np.array([0.3, 20.6, 47.8])) % size
    backend = get_backend(backend)
    momentum = backend.xp.zeros(points.shape, np.float32)
    gravity = tree_mesh.TreeMeshGravity(size, 0.05, backend)
    gravity.kick_and_drift(backend.asarray(points.astype(np.float32)), momentum, 1.0, 0.0)

    gaps = np.vstack([offsets, np.zeros((1, 3))]) - offsets[:, None]
    weights = np.append(np.ones(len(offsets)), mass) / ((gaps**2).sum(axis=2) + 0.05**2) ** 1.5
    # The mean density, which a periodic box subtracts, adds the last term.
    expected = (
        size**3 / len(points) / (4 * np.pi) * (weights[..., None] * gaps).sum(1) + offsets / 3
    )
    error = np.linalg.norm(to_host(momentum)[: len(offsets)] - expected, axis=1)
    relative_error = error / np.linalg.norm(expected, axis=1)
    assert relative_error.max() < 0.08
    assert np.sqrt(np.mean(relative_error**2)) < 0.025
