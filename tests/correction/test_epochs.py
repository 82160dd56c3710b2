"""One halo correction for several pairs and epochs, and its file format."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import addgals_gpu as ag
from addgals_gpu.backend import get_backend
from addgals_gpu.correction import features, training
from addgals_gpu.correction.apply import predict_halos
from addgals_gpu.halos.properties import PARTICLE_COLUMNS
from tests.support.halo_pairs import COARSE, FINE, create_known_pair
from tests.support.paths import FORMATS

pytest.importorskip("sklearn")

STORED_MODEL = FORMATS / "correction-2.h5"


def create_pair_at(seed, redshift, count=1000):
    """The true masses grow as (1 + z)^0.5."""
    low, high = create_known_pair(seed, count)
    mass = FINE * np.rint(high.mass / FINE * (1 + redshift) ** 0.5)
    return replace(low, redshift=redshift), replace(high, redshift=redshift, mass=mass)


def train_on_pairs(*pairs, **options):
    return ag.train_correction(*zip(*pairs, strict=True), backend="cpu", **options)


def compute_errors(model, low, high):
    actual = ag.correct_halos(model, low, backend="cpu")
    _, rows, reference = np.intersect1d(actual.id, high.id, return_indices=True)
    assert len(rows) > 0.85 * len(high)
    return np.log10(actual.mass[rows] / high.mass[reference])


@pytest.fixture(scope="module")
def model():
    return train_on_pairs(create_pair_at(0, 1), create_pair_at(0, 0), create_pair_at(1, 0.004, 600))


@pytest.mark.parametrize("redshift", [0, 0.2, 0.6, 1.015])
def test_model_applies_between_its_epochs(model, redshift):
    errors = compute_errors(model, *create_pair_at(5, redshift, 2000))
    assert abs(errors.mean()) < 0.012  # the epochs are 0.15 dex apart
    assert errors.std() < 0.06  # the noise is 0.05 dex


def test_pairs_of_one_epoch_are_pooled(model):
    assert model.summary()["redshift"] == "0, 1"
    assert model.record["low_halos"] == 2600
    for seed, count, expected in (0, 1000, True), (1, 600, True), (2, 1000, False):
        assert training.was_trained_on(model, create_known_pair(seed, count)[0]) == expected


def test_papers_preset_takes_several_epochs():
    model = train_on_pairs(create_pair_at(0, 0), create_pair_at(0, 1), preset="paper")
    low = create_known_pair(5, 1000)[0]
    early, late = (
        predict_halos(model, replace(low, redshift=z), get_backend("cpu")) for z in (1, 0)
    )
    ratio = (early.mass / late.mass)[early.is_kept & late.is_kept]
    assert np.median(ratio) == pytest.approx(2**0.5, rel=0.1)


def test_rejects_a_redshift_outside_the_range(model):
    with pytest.raises(ag.InputError, match=r"redshift 1\.03, but the model has 0 to 1"):
        ag.correct_halos(model, create_pair_at(5, 1.03)[0], backend="cpu")


def test_rejects_inconsistent_pairs():
    (low, high), other = create_pair_at(0, 0), create_pair_at(1, 1)
    cosmology = ag.Cosmology(0.35, 0.7)
    for lows, highs, message in [
        ([], [], "are empty"),
        ([low, other[0]], [high], "high of pair 2 must be Halos"),
        ([low, other[0]], [other[1], high], "has redshift 1"),
        ([low, replace(other[0], particle_mass=2 * COARSE)], [high, other[1]], "particle mass"),
        ([low, other[0]], [high, replace(other[1], mass_definition="vir")], "has vir masses"),
        ([low, replace(other[0], properties={})], [high, other[1]], "no column disp_v"),
        ([low, replace(low, cosmology=cosmology)], [high, replace(high, cosmology=None)], "Om"),
    ]:
        with pytest.raises(ag.InputError, match=message):
            ag.train_correction(lows, highs, backend="cpu")


def test_a_large_box_is_trained_on_a_slab(monkeypatch):
    monkeypatch.setattr(training, "_MAX_HALOS_PER_PAIR", 1000)
    low, high = create_known_pair(0, 2000)
    is_outside = high.position[:, 2] > 0.51 * high.box_size
    model = train_on_pairs((low, replace(high, mass=high.mass * np.where(is_outside, 1.5, 1))))
    assert abs(compute_errors(model, *create_known_pair(5, 2000)).mean()) < 0.012


def test_particle_features_are_used_if_present(tmp_path):
    """One of them reveals the noise of the true masses."""

    def create_revealing_pair(seed):
        low, high = create_known_pair(seed, 1000)
        ratio = np.ones(len(low), np.float32)
        ratio[high.id] = high.mass / low.mass[high.id]
        columns = {"bound_300": ratio, "bound_fraction": np.zeros(len(low), np.float32)}
        assert set(columns) < set(PARTICLE_COLUMNS)
        return replace(low, properties=low.properties | columns), high

    pair, other = create_revealing_pair(0), create_revealing_pair(1)
    model = train_on_pairs(pair)
    assert compute_errors(model, *other).std() < 0.025
    assert train_on_pairs(pair, preset="paper").features == model.features[:3]
    with pytest.raises(ag.InputError, match=r"no column bound_fraction .* addgals fof measures"):
        ag.correct_halos(model, create_known_pair(1, 1000)[0], backend="cpu")

    bare = replace(pair[0], properties={})
    ag.write_correction(model := train_on_pairs((bare, pair[1])), tmp_path / "model.h5")
    assert model.features == ("log_halo_mass",)
    stored = ag.read_correction(tmp_path / "model.h5")
    assert np.array_equal(*(ag.correct_halos(m, bare, backend="cpu").mass for m in (model, stored)))


def test_format_2_gives_the_same_masses_everywhere(backend, monkeypatch):
    monkeypatch.setattr(features, "HALO_CHUNK_SIZE", 300)
    low = create_pair_at(2, 0.4, 700)[0]
    actual = ag.correct_halos(ag.read_correction(STORED_MODEL), low, backend=backend)
    members = np.rint(actual.mass / FINE).astype(int)
    assert (len(actual), members @ actual.id) == (335, 72879301)  # as when the file was written


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("redshift", 2, "epochs are missing or out of order"),
        ("threshold", np.nan, "threshold"),
        ("regression/slopes", np.inf, "regression is not finite"),
        ("regression/offset", 0.125, "SHA-256"),
        ("calibration_1/penalties", np.nan, "calibration is not finite"),
    ],
)
def test_rejects_damaged_format_2(tmp_path, name, value, message):
    with h5py.File(path := shutil.copy(STORED_MODEL, tmp_path), "r+") as file:
        file[name][0] = value
    with pytest.raises(ag.InputError, match=f"damaged.*{message}"):
        ag.read_correction(path)
