"""The prediction kernel against a Python traversal and scikit-learn, and the cuML adapter."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from addgals_gpu.backend import get_backend
from addgals_gpu.correction.forests import Forest, ForestParameters, choose_library, grow_forest
from addgals_gpu.correction.training import choose_forest_parameters
from addgals_gpu.errors import InputError
from tests.support.fake_cuml import install_fake_cuml

CPU = get_backend("cpu")


def draw_forest(rng, feature_count, outputs):
    """Ragged trees, whose thresholds are small integers, so that rows fall on them."""
    trees = []
    for _ in range(rng.integers(1, 5)):
        child = [0]
        for _ in range(rng.choice([0, 3, 40, 150])):
            leaves = np.flatnonzero(np.equal(child, 0))
            child[leaves[-1] if rng.random() < 0.7 else rng.choice(leaves)] = len(child)
            child += [0, 0]
        trees.append(child)
    child = np.concatenate(trees)
    return Forest(
        feature_count,
        np.array([len(tree) for tree in trees]),
        rng.integers(feature_count, size=len(child)),
        rng.integers(-3, 3, len(child)).astype(np.float32),
        child,
        rng.normal(size=(len(child), outputs)),
    )


def traverse_forest(forest, row):
    total = 0
    for root in np.cumsum(forest.sizes) - forest.sizes:
        node = root
        while forest.child[node]:
            node = root + forest.child[node] + (row[forest.feature[node]] > forest.threshold[node])
        total = total + forest.value[node]
    return total / len(forest.sizes)


def draw_regression_data(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)).astype(np.float32)
    return x, x[:, 0] + np.sin(2 * x[:, 1]) + 0.1 * rng.normal(size=rows)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    rows=st.sampled_from([0, 1, 15, 17, 530]),
    feature_count=st.sampled_from([1, 3, 32]),
    outputs=st.integers(1, 2),
)
def test_kernel_agrees_with_python_traversal(backend, seed, rows, feature_count, outputs):
    rng = np.random.default_rng(seed)
    forest, x = draw_forest(rng, feature_count, outputs), rng.integers(-3, 5, (rows, feature_count))
    expected = np.reshape([traverse_forest(forest, row) for row in x], (rows, outputs))
    assert np.array_equal(forest.create_predictor(get_backend(backend))(x), expected)


@given(
    seed=st.integers(0, 1000),
    rows=st.sampled_from([1, 63, 64, 65, 2200]),
    feature_count=st.integers(1, 3),
    outputs=st.integers(1, 2),
)
def test_grouped_and_ungrouped_traversals_agree(monkeypatch, seed, rows, feature_count, outputs):
    rng = np.random.default_rng(seed)
    predict = draw_forest(rng, feature_count, outputs).create_predictor(CPU)
    x = rng.integers(-3, 5, (rows, feature_count)) * rng.choice([0, 1, 1, 1e29], feature_count)
    actual = []
    for min_rows in 0, np.inf:
        monkeypatch.setattr("cpu_fallback.forests._MIN_ROWS_PER_NODE", min_rows)
        actual.append(predict(x))
    assert np.array_equal(*actual)


@pytest.mark.parametrize("outputs", [1, 2])
def test_predictions_equal_scikit_learns_to_the_bit(backend, outputs):
    ensemble = pytest.importorskip("sklearn.ensemble")
    x, y = draw_regression_data(600)
    target = np.column_stack([y, y > 0]) if outputs == 2 else y
    fitted = ensemble.RandomForestRegressor(3, random_state=0).fit(x, target)
    forest = Forest.from_sklearn(fitted, 3)
    # Rounding a threshold the wrong way shows only on the floats next to it.
    tree = fitted[0].tree_
    branches = np.flatnonzero(tree.children_left >= 0)
    edge = x[tree.decision_path(x).toarray().argmax(axis=0)[branches]]
    edge[np.arange(len(edge)), tree.feature[branches]] = tree.threshold[branches]
    rows = np.concatenate([edge, draw_regression_data(20_000 if backend == "cpu" else 100, 1)[0]])
    actual = forest.create_predictor(get_backend(backend))(rows)
    assert np.array_equal(actual.squeeze(), fitted.predict(rows))


def test_a_forest_on_labels_is_a_gini_classifier():
    ensemble = pytest.importorskip("sklearn.ensemble")
    (x, y), parameters = draw_regression_data(2000), ForestParameters(4, 3, 50)
    peer = ensemble.RandomForestClassifier(**parameters._asdict(), random_state=3).fit(x, y > 0)
    actual = grow_forest(x, y > 0, parameters, 3, "sklearn").create_predictor(CPU)(x)[:, 0]
    assert actual == pytest.approx(peer.predict_proba(x)[:, 1])


STUMP = Forest(2, *map(np.array, ([3], [1, 0, 0], [0.5, 0, 0], [1, 0, 0], [[0.0], [1], [2]])))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("child", [2, 0, 0], "out of its tree"),
        ("child", [1, 1, 0], "backwards"),
        ("child", [-1, 0, 0], "backwards"),
        ("child", [1.0, 0, 0], "wrong type"),
        ("feature", [2, 0, 0], "feature that does not exist"),
        ("feature", [0, -1, 0], "feature that does not exist"),
        ("threshold", [np.nan, 0, 0], "not finite"),
        ("value", [[0.0], [1]], "shape"),
        ("value", np.zeros((3, 3)), "shape"),
        ("sizes", [2, 1], "out of its tree"),
        ("sizes", [4, -1], "add up"),
        ("sizes", [4], "add up"),
    ],
)
def test_rejects_unsafe_trees(name, values, message):
    with pytest.raises(InputError, match=message):
        replace(STUMP, **{name: np.array(values)})


def test_rejects_wrong_feature_count():
    with pytest.raises(InputError, match="takes 2 features"):
        STUMP.create_predictor(CPU)(np.zeros((4, 1)))


def test_cuml_is_chosen_only_where_it_is_usable(monkeypatch, tmp_path):
    gpu = SimpleNamespace(name="gpu")
    monkeypatch.setitem(sys.modules, "cuml", None)
    assert choose_library("auto", gpu, 1) == "sklearn"
    with pytest.raises(InputError, match="not installed"):
        choose_library("cuml", gpu, 1)
    install_fake_cuml(monkeypatch, tmp_path)
    choices = [choose_library("auto", *case) for case in [(gpu, 1), (gpu, 2), (CPU, 1)]]
    assert choices == ["cuml", "sklearn", "sklearn"]
    assert "cuml" not in sys.modules


def test_cuml_adapter_converts_the_forest_and_restores_the_allocator(monkeypatch, tmp_path):
    cupy = install_fake_cuml(monkeypatch, tmp_path)
    allocator, (x, y) = cupy.cuda.get_allocator(), draw_regression_data(200)
    actual, expected = (
        grow_forest(x, y > 0, choose_forest_parameters(len(x)), 0, library).create_predictor(CPU)(x)
        for library in ("cuml", "sklearn")
    )
    assert np.array_equal(actual, expected)
    assert "cuml" in sys.modules
    assert cupy.cuda.get_allocator() == allocator


@pytest.mark.gpu
def test_cuml_grows_forests_like_scikit_learns():
    pytest.importorskip("cuml")
    if (gpu := get_backend("auto")).name != "gpu":
        pytest.skip("no GPU")
    (x, y), rows = draw_regression_data(20_000), draw_regression_data(2000, 1)[0]
    for target in y, y > 0:
        actual, reference = (
            grow_forest(x, target, ForestParameters(20, 10, 20), 0, library).create_predictor(gpu)(
                rows
            )
            for library in ("cuml", "sklearn")
        )
        assert np.sqrt(np.mean((actual - reference) ** 2)) < 0.15 * np.std(target)
