"""The calibration of the clustering, on pairs in which a known fraction of the halos is split."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import addgals_gpu as ag
from addgals_gpu.correction import calibration
from tests.support.halo_pairs import COARSE, create_known_pair

pytest.importorskip("sklearn")

COUNT = 1500


def create_split_pair(seed, redshift, stride):
    """A copy lies next to one in `stride` true halos. Only the crowding reveals these pairs."""
    low, high = (replace(halos, redshift=redshift) for halos in create_known_pair(seed, COUNT))
    rows = np.append(np.arange(COUNT), high.id[::stride])
    shift = np.arange(len(rows))[:, None] // COUNT * np.float32([-0.2, 0, 0])
    columns = {name: getattr(low, name)[rows] for name in ("velocity", "mass", "is_host")}
    columns["properties"] = {name: values[rows] for name, values in low.properties.items()}
    position = (low.position[rows] + shift) % low.box_size
    return replace(low, id=np.arange(len(rows)), position=position, **columns), high


def count_close_pairs(halos):
    halos = halos[halos.mass > 25 * COARSE]
    distance = np.linalg.norm(halos.position[:, None] - halos.position, axis=2)
    return np.count_nonzero((distance > 0) & (distance < 0.5))


@pytest.fixture(scope="module")
def model():
    """Halos are split at z = 0, and not at z = 1."""
    pairs = create_split_pair(0, 0, 5), create_split_pair(0, 1, COUNT)
    return ag.train_correction(*zip(*pairs, strict=True), backend="cpu")


def test_one_halo_of_a_split_pair_is_discarded(model):
    low, high = create_split_pair(1, 0, 5)
    uncalibrated = replace(model, epochs=tuple(replace(e, calibration=None) for e in model.epochs))
    after, before = (ag.correct_halos(m, low, backend="cpu") for m in (model, uncalibrated))
    assert count_close_pairs(after) < 0.5 * count_close_pairs(before)
    split = high.id[::5]
    assert np.isin(split[low.mass[split] > 25 * COARSE], after.id).mean() > 0.95


def test_an_epoch_without_fragments_keeps_its_close_pairs(model):
    low = create_split_pair(1, 1, 5)[0]
    actual = ag.correct_halos(model, low, backend="cpu")
    assert np.isin(low.id[COUNT:][low.mass[COUNT:] > 25 * COARSE], actual.id).mean() > 0.9


@settings(max_examples=20)
@given(seed=st.integers(0, 1000), count=st.integers(0, 150))
def test_pair_counts_agree_with_all_pairs(seed, count):
    rng, edges = np.random.default_rng(seed), np.array([2, 4])
    position, rows = rng.uniform(0, 10, (150, 3)), rng.permutation(150)[:count]
    offsets = np.abs(position[rows, None] - position[rows])
    distance = np.linalg.norm(np.minimum(offsets, 10 - offsets), axis=2)
    sizes = np.ceil(calibration._FRACTIONS * count).astype(int)
    counts = [np.histogram(distance[:n, :n][np.triu_indices(n, 1)], [0, *edges])[0] for n in sizes]
    expected = np.transpose(counts).reshape(-1, 4).mean(axis=1)
    assert calibration._PairList(position, 10, edges).count_pairs(rows) == pytest.approx(expected)
