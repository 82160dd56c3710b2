"""A substitute for cuML 26.10, with the behaviour of its source that the adapter depends on."""

import importlib.util
import sys

import numpy as np
import pytest

_PACKAGE_SOURCE = """import cupy
from tests.support.fake_cuml import allocate_with_rmm
cupy.cuda.set_allocator(allocate_with_rmm)
"""


def allocate_with_rmm(size):
    raise AssertionError("CuPy's allocator was not restored")


class RandomForestRegressor:
    """Grows scikit-learn's trees. Like cuML's, it takes keywords only and has one output."""

    def __init__(
        self,
        *,
        n_estimators,
        max_samples,
        max_depth,
        max_features,
        n_bins,
        min_samples_leaf,
        random_state,
        n_streams,
    ):
        from sklearn import ensemble

        # cuML rejects a NumPy integer as the depth, and takes one as a fractional leaf size.
        assert type(max_depth) is type(min_samples_leaf) is int
        assert type(max_features) is type(max_samples) is float
        assert n_streams == 1
        self.n_bins = n_bins
        self.forest = ensemble.RandomForestRegressor(
            n_estimators,
            max_samples=max_samples,
            max_depth=max_depth,
            max_features=max_features,
            min_samples_leaf=min_samples_leaf,
            random_state=random_state,
        )

    def fit(self, x, y):
        assert (x.dtype, y.dtype, y.ndim) == (np.float32, np.float32, 1)
        assert self.n_bins <= len(x)  # cuML warns otherwise
        self.forest.fit(x, y)
        return self

    def as_sklearn(self):
        """Convert through treelite as cuML does, if that is installed."""
        if importlib.util.find_spec("treelite") is None:
            return self.forest
        from treelite.sklearn import export_model, import_model

        return export_model(import_model(self.forest))


def install_fake_cuml(monkeypatch, directory):
    """Make the substitute importable from `directory`, and return the real CuPy."""
    cupy = pytest.importorskip("cupy")
    pytest.importorskip("sklearn")
    (package := directory / "cuml").mkdir()
    (package / "__init__.py").write_text(_PACKAGE_SOURCE, "utf-8")
    (package / "ensemble.py").write_text(f"from {__name__} import RandomForestRegressor", "utf-8")
    monkeypatch.syspath_prepend(directory)
    for name in "cuml", "cuml.ensemble":
        monkeypatch.setitem(sys.modules, name, None)  # registers the entry for restoration
        monkeypatch.delitem(sys.modules, name)
    return cupy
