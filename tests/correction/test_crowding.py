"""The neighbour sums against all pairs, and the correction of a known effect of neighbours."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from addgals_gpu.backend import get_backend
from addgals_gpu.correction import features
from addgals_gpu.correction.apply import predict_halos
from addgals_gpu.correction.features import ChunkedHalos, measure_crowding
from addgals_gpu.correction.training import train_correction
from addgals_gpu.errors import InputError
from tests.support.halo_pairs import COARSE, create_known_pair

CPU, MIN_LOG_MASS = get_backend("cpu"), np.log10(9.5 * COARSE)


def compute_sums(halos, spacing, backend):
    return np.concatenate(
        [
            sums
            for _, sums in measure_crowding(
                ChunkedHalos.from_halos(halos), spacing, MIN_LOG_MASS, backend
            )
        ]
    )


def sum_all_pairs(halos, spacing):
    offsets = np.abs(halos.position[:, None] - halos.position)
    d = np.linalg.norm(np.minimum(offsets, halos.box_size - offsets), axis=-1)
    is_light = halos.mass < 10**MIN_LOG_MASS
    d[is_light | is_light[:, None] | np.eye(len(halos), dtype=bool)] = np.inf
    radius = spacing * (halos.mass / COARSE * 3 / (4 * np.pi)) ** (1 / 3)
    x, f = d / (radius + radius[:, None]), halos.mass / (halos.mass + halos.mass[:, None])
    close, medium, near, half, taper = (
        (1 - u**2).clip(0)
        for u in (x / 0.3, x / 0.4, x / 0.5, d / (4 * spacing), d / (8 * spacing))
    )
    similarity = (4 * f * (1 - f)) ** 4
    terms = [similarity * close, similarity * near, (2 * f - 1).clip(0) * near]
    wide = [np.log1p((f * kernel).sum(axis=1)) for kernel in (half, taper)]
    rank = np.lexsort((halos.position[:, 0], halos.mass)).argsort()
    dominant = ((rank > rank[:, None]) * 4 * f * (1 - f) * medium * taper).sum(axis=1)
    return np.column_stack([(kernel * taper).sum(axis=1) for kernel in terms] + wide + [dominant])


@settings(max_examples=12)
@given(
    seed=st.integers(0, 1000),
    count=st.sampled_from([1, 2, 40, 400]),
    cells=st.sampled_from([0.5, 2.1, 3.5, 5.2, 7.9]),
)
def test_sums_agree_with_all_pairs_in_any_slabs(backend, monkeypatch, seed, count, cells):
    halos = create_known_pair(seed, count)[0]
    halos.position[::3] = (halos.position[0] + halos.position[::3] / 10) % halos.box_size
    spacing = halos.box_size / cells / 8
    expected = compute_sums(halos, spacing, CPU)
    assert expected == pytest.approx(sum_all_pairs(halos, spacing), abs=3e-3)
    order = np.random.default_rng(seed).permutation(count)
    with monkeypatch.context() as patch:
        patch.setattr(features, "_SLAB_ROW_COUNT", 1)
        patch.setattr(features, "HALO_CHUNK_SIZE", 90)
        assert np.array_equal(
            compute_sums(halos[order], spacing, get_backend(backend)), expected[order]
        )


def test_rejects_positions_in_other_units():
    halos = create_known_pair(0, 40_000)[0]
    with pytest.raises(InputError, match="check the units of its positions"):
        compute_sums(replace(halos, position=halos.position / 1000), 1.0, CPU)


def create_crowded_pair(seed):
    """A fifth of the halos are twins, whose low-resolution masses are 0.15 dex too high."""
    low, high = create_known_pair(seed, 12_000)
    rng, by_mass = np.random.default_rng(seed), np.argsort(low.mass)
    first, second = by_mass[::10], by_mass[1::10]
    position, is_twin = low.position.copy(), np.isin(low.id, [first, second])
    position[second] = position[first] + rng.normal(0, 0.3, (len(first), 3))
    high = replace(
        high, position=position[high.id], mass=high.mass / 10 ** (0.15 * is_twin[high.id])
    )
    return replace(low, position=position), high, is_twin


def test_correction_removes_the_excess_mass_of_twins():
    pytest.importorskip("sklearn")
    model, (low, high, is_twin) = (
        train_correction(*create_crowded_pair(0)[:2], backend=CPU),
        create_crowded_pair(1),
    )
    high = high[(high.mass > 25 * COARSE) & (high.mass < 160 * COARSE)]

    def measure_excess(mass):
        error = np.log10(mass[high.id] / high.mass)
        return error[is_twin[high.id]].mean() - error[~is_twin[high.id]].mean()

    assert measure_excess(low.mass) == pytest.approx(0.15, abs=0.02)
    assert measure_excess(predict_halos(model, low, CPU).mass) == pytest.approx(0, abs=0.05)
