"""Training and applying a halo correction, on a pair whose true relation is known."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import addgals_gpu as ag
from addgals_gpu.backend import get_backend
from addgals_gpu.correction import features
from addgals_gpu.correction.apply import correct_halos, predict_halos
from addgals_gpu.correction.features import compute_feature_table
from addgals_gpu.correction.matching import match_halos
from addgals_gpu.correction.remapping import fit_remapping
from addgals_gpu.correction.training import (
    compute_roc_curve,
    select_resolved_halos,
    train_correction,
    was_trained_on,
)
from addgals_gpu.io.corrections import read_correction, write_correction
from tests.support.halo_pairs import COARSE, FINE, add_property, create_known_pair
from tests.support.paths import FORMATS

STORED_MODEL = FORMATS / "correction-1.h5"


def train_on_cpu(*pair, **options):
    pytest.importorskip("sklearn")
    return train_correction(*pair, backend="cpu", **options)


def correct_on_cpu(model, halos):
    return correct_halos(model, halos, backend="cpu")


@pytest.fixture(scope="module")
def pair():
    return create_known_pair(0)


@pytest.fixture(scope="module")
def other():
    return create_known_pair(1)


@pytest.fixture(scope="module")
def model(pair):
    return train_on_cpu(*pair)


@pytest.fixture(scope="module")
def paper(pair):
    return train_on_cpu(*pair, preset="paper")


def test_correction_learns_masses_and_discards_spurious_halos(model, other):
    low, high = other
    actual = correct_on_cpu(model, low)
    both, rows, reference = np.intersect1d(actual.id, high.id, return_indices=True)
    assert len(both) > 0.9 * max(len(actual), len(high))
    before, after = (
        np.std(np.log10(mass[rows] / high.mass[reference]))
        for mass in (actual.properties["mass_low"], actual.mass)
    )
    assert before > 0.1
    assert after < 0.065  # the noise is 0.05 dex
    assert np.array_equal(actual.position, low.position[actual.id])
    assert (actual.particle_mass, actual.radius) == (FINE, None)
    assert actual.mass / FINE == pytest.approx(np.rint(actual.mass / FINE), rel=1e-6)


def test_mass_function_is_corrected(model, other):
    edges = FINE * np.array([99.5, 130.5, 200.5, 400.5, 1000.5, 1e9])
    before, after, reference = (
        np.histogram(halos.mass, edges)[0]
        for halos in (other[0], correct_on_cpu(model, other[0]), other[1])
    )
    assert np.abs((before - reference) / np.sqrt(reference)).min() > 4
    assert np.abs((after - reference) / np.sqrt(reference)).max() < 2.5


def test_a_box_keeps_its_own_abundance(model, other):
    """Ranking each box anew would assign the masses of absent halos."""
    low = other[0]
    full, subset = correct_on_cpu(model, low), correct_on_cpu(model, low[low.mass < 2000 * FINE])
    assert subset.mass.max() < 5000 * FINE < full.mass.max() / 10


def test_the_papers_preset_is_one_scikit_learn_forest(paper, pair):
    from sklearn.ensemble import RandomForestRegressor

    low, high = pair
    partner = match_halos(low, high).partner
    properties = low.properties
    x = np.column_stack([np.log10(low.mass), np.log10(properties["disp_v"]), properties["delta"]])
    y = np.column_stack([partner >= 0, (partner >= 0) * np.log10(high.mass[partner])])
    half = low.position[:, 0] < low.box_size / 2
    peer = RandomForestRegressor(10, max_depth=64, random_state=0).fit(x[half], y[half])
    (probability, log_mass), inside = peer.predict(x).T, low.mass <= low.mass[half].max()
    actual = correct_on_cpu(paper, low[inside])
    assert actual.id.tolist() == low.id[inside & (probability >= 0.99)].tolist()
    assert actual.mass == pytest.approx(10 ** log_mass[actual.id], abs=0.51 * FINE, rel=1e-6)


def test_test_volume_is_excluded_from_training(model, pair):
    low, high = pair
    tested = (high.position[:, :2] > 0.55 * high.box_size).all(axis=1)
    tested &= (high.position[:, :2] < 0.95 * high.box_size).all(axis=1)
    changed = train_on_cpu(low, replace(high, mass=high.mass * np.where(tested, 1.5, 1)))
    assert changed.record["mass_error"] > 1.3 * model.record["mass_error"]
    assert np.array_equal(correct_on_cpu(changed, low).mass, correct_on_cpu(model, low).mass)


@pytest.mark.parametrize("preset", ["model", "paper"])
def test_clusters_above_the_training_range_are_not_capped(request, other, preset):
    model, low = request.getfixturevalue(preset), other[0]
    mass = low.mass.copy()
    mass[:3] = 10 ** model.epochs[0].ranges[0, 2] * np.array([1.01, 10, 100])
    actual = correct_on_cpu(model, replace(low, mass=mass))
    assert actual.id[:3].tolist() == [0, 1, 2]
    assert actual.mass[:3] / mass[:3] == pytest.approx(0.8, rel=0.2)


def test_groups_below_the_training_range_change_nothing(model, other):
    low = other[0]
    mass = np.where(np.arange(len(low)) % 9, low.mass, 5 * COARSE)
    lighter = replace(low, mass=mass)
    actual, expected = (
        correct_on_cpu(model, lighter),
        correct_on_cpu(model, lighter[mass > 6 * COARSE]),
    )
    assert np.array_equal(actual.id, expected.id)
    assert np.array_equal(actual.mass, expected.mass)


def test_result_is_independent_of_backend_and_chunk_size(backend, monkeypatch):
    model, low = read_correction(STORED_MODEL), create_known_pair(2, 700)[0]
    expected = predict_halos(model, low, get_backend("cpu"))
    monkeypatch.setattr(features, "HALO_CHUNK_SIZE", 300)
    actual = predict_halos(model, low, get_backend(backend))
    assert np.array_equal(actual.probability, expected.probability)
    assert np.array_equal(actual.mass, expected.mass)


@given(seed=st.integers(0, 1000), count=st.integers(1, 3000), slope=st.floats(0.5, 2))
def test_remapping_is_monotonic_and_recovers_a_line(seed, count, slope):
    rng = np.random.default_rng(seed)
    x = 12 + rng.exponential(0.4, count).round(2)
    remapping = fit_remapping(x, rng.permutation(12.2 + slope * (x - 12)), np.zeros_like)
    inside = np.linspace(*remapping.predicted[[0, -1]], 50)
    assert remapping(inside) == pytest.approx(12.2 + slope * (inside - 12))
    noisy = fit_remapping(x, 12 + rng.exponential(0.4, 1 + count // 2), lambda m: 0.1 + 0 * m)
    assert (np.diff(noisy(np.linspace(10, 20, 500))) >= -1e-12).all()


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=40))
def test_auc_is_probability_of_correct_ranking(rows):
    label, score = np.array([*rows, (0, 1), (1, 2)]).T
    signs = np.sign(score[label == 1, None] - score[label == 0])
    assert compute_roc_curve(label == 1, score)[2] == pytest.approx((signs.mean() + 1) / 2)


def test_features_are_chosen_by_name(pair):
    low = pair[0][:1500]
    model = train_on_cpu(low, pair[1][pair[1].id < 1500], features="V, delta")
    assert model.features == ("log_halo_mass", "v", "delta")
    speed = np.sqrt((low.velocity**2).sum(axis=1))
    expected = np.column_stack([np.log10(low.mass), speed, low.properties["delta"]])
    assert compute_feature_table(low, model.features) == pytest.approx(expected)
    assert len(correct_on_cpu(model, replace(low, properties={"delta": low.properties["delta"]})))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: replace(h, particle_mass=2 * COARSE), "particle mass 1.6e.11, but the model"),
        (lambda h: replace(h, particle_mass=None), "does not state its particle mass"),
        (lambda h: replace(h, redshift=0.5), "redshift 0.5, but the model has 0"),
        (lambda h: replace(h, redshift=None), "does not state its redshift"),
        (lambda h: replace(h, mass_definition="fof0.17"), "has fof0.17 masses"),
        (lambda h: replace(h, properties={}), "no column disp_v for the feature log_sigma_v"),
        (lambda h: add_property(h, "disp_v", -1), "log_sigma_v is not finite .* ID 0"),
        (lambda h: add_property(h, "delta", np.nan), "delta has a NaN"),
        (lambda h: add_property(h, "disp_v", 1000), "log_sigma_v .* outside the training range"),
        (lambda h: add_property(h, "disp_v", 3**0.5), "log_sigma_v of"),
        (lambda h: h[h.mass > 31.5 * COARSE], "log_halo_mass .* above the training median"),
        (lambda h: replace(h, mass=h.mass / 1e10), "does not fit"),
        (lambda h: replace(h, mass=h.mass * 1e10), "does not fit"),
        (lambda h: h[:0], "contains no halos"),
        (lambda h: "low.h5", "must be Halos"),
    ],
)
def test_rejects_incompatible_halos(model, other, change, message):
    with pytest.raises(ag.InputError, match=message):
        correct_on_cpu(model, change(other[0]))


def test_rejects_invalid_training_pairs(pair, other):
    low, high = pair
    for halos, options, message in [
        ((low, other[1]), {}, "must share their initial conditions"),
        ((low, replace(high, box_size=500)), {}, "box size 500"),
        ((low, replace(high, particle_mass=COARSE)), {}, "heavier particles, comes first"),
        ((low[:60], high[high.id < 60]), {}, "use a larger box"),
        ((add_property(low, "disp_v", 0), high), {}, "log_sigma_v is the same"),
        (pair, {"features": "log_spin_p"}, "no column spin"),
        (pair, {"features": ["mas"]}, "no feature 'mas'"),
        (pair, {"min_members": 10**9}, "no halo of"),
        (pair, {"tolerance": 0}, "tolerance must be"),
        (pair, {"preset": "best"}, "preset must be"),
        (pair, {"library": "cuml"}, "needs the gpu backend"),
    ]:
        with pytest.raises(ag.InputError, match=message):
            train_on_cpu(*halos, **options)


@pytest.mark.parametrize("preset", ["model", "paper"])
def test_a_stored_model_predicts_the_same(request, other, tmp_path, preset):
    model = request.getfixturevalue(preset)
    write_correction(model, tmp_path / "model.h5")
    stored = read_correction(tmp_path / "model.h5")
    assert stored.summary() == model.summary()
    assert np.array_equal(
        correct_on_cpu(stored, other[0]).mass, correct_on_cpu(model, other[0]).mass
    )


def test_training_ignores_subhalos_and_identifies_its_simulation():
    low, high = create_known_pair(3, 700)
    hosts = np.arange(len(high)) % 4 > 0
    model = ag.train_correction(low, replace(high, is_host=hosts), preset="paper", backend="cpu")
    assert model.record["high_halos"] == len(select_resolved_halos([high[hosts]], 100))
    assert was_trained_on(
        model, replace(low, mass=1.001 * low.mass)[low.mass > np.median(low.mass)]
    )
    assert not was_trained_on(model, create_known_pair(4, 700)[0])
    with pytest.raises(ag.InputError, match="contains subhalos"):
        correct_on_cpu(model, replace(low, is_host=np.arange(len(low)) > 0))


def test_format_1_still_opens():
    low, high = create_known_pair(2, 700)
    actual = correct_on_cpu(read_correction(STORED_MODEL), low)
    _, rows, reference = np.intersect1d(actual.id, high.id, return_indices=True)
    assert len(rows) > 0.85 * len(high)
    assert np.std(np.log10(actual.mass[rows] / high.mass[reference])) < 0.09


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("correction_version", 3, "reads up to 2; upgrade"),
        ("correction_version", None, "not a halo correction"),
        ("features", "log_halo_mass", "damaged.*wrong shape"),
        ("preset", "paper", "damaged"),
        ("threshold", 5.0, "do not match their SHA-256"),
        ("ratio/value", 0.125, "do not match their SHA-256"),
        ("threshold", np.nan, "damaged.*threshold"),
        ("record", "{}", "damaged"),
        ("ratio/child", 2**30, "damaged.*out of its tree"),
        ("ratio/feature", 31, "damaged.*does not exist"),
        ("ratio/value", 1e9, "damaged.*wrong outputs"),
        ("remapping/mapped", 25, "damaged.*not monotonic"),
        ("calibration/knots", 20, "damaged.*out of order"),
        ("calibration/slopes", np.nan, "damaged.*not finite"),
        ("chance", None, "damaged"),
    ],
)
def test_rejects_damaged_or_newer_model(tmp_path, name, value, message):
    with h5py.File(path := shutil.copy(STORED_MODEL, tmp_path), "r+") as file:
        container = file.attrs if name in file.attrs else file
        if value is None:
            del container[name]
        elif container is file:
            file[name][0] = value
        else:
            container[name] = value
    with pytest.raises(ag.InputError, match=message):
        read_correction(path)
