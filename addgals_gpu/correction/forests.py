"""Random forests as arrays of nodes, grown by scikit-learn or cuML and evaluated by a kernel."""

import importlib.util
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray, convert_like
from addgals_gpu.errors import InputError
from cpu_fallback.forests import FEATURE_BITS, Trees
from cpu_fallback.threads import get_thread_count

_MAX_FEATURES, _MAX_TREE_SIZE = 2**FEATURE_BITS, 2 ** (32 - FEATURE_BITS)

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Forest:
    """Validated trees: every traversal stays in its tree and terminates."""

    feature_count: int
    sizes: HostArray  # the nodes in each tree
    feature: HostArray
    threshold: HostArray  # float32
    child: HostArray  # the left one, counted from the root, and 0 in a leaf; the right one is next
    value: HostArray  # (nodes, outputs)

    def __post_init__(self) -> None:
        sizes, count = self.sizes, len(self.child)
        integers, floats = (sizes, self.feature, self.child), (self.threshold, self.value)
        if (
            any(array.dtype.kind not in "iu" or array.ndim != 1 for array in integers)
            or any(array.dtype.kind != "f" or not np.isfinite(array).all() for array in floats)
            or not self.feature.shape == self.threshold.shape == (count,)
            or self.value.shape not in [(count, 1), (count, 2)]
        ):
            raise InputError("a forest's nodes are not finite, or have the wrong type or shape")
        if not (count == sizes.sum() > 0 and 0 < sizes.min() <= sizes.max() <= _MAX_TREE_SIZE):
            raise InputError(f"a forest's tree sizes do not add up to its {count:,} nodes")
        if not 0 <= self.feature.min() <= self.feature.max() < self.feature_count <= _MAX_FEATURES:
            raise InputError("a forest splits on a feature that does not exist")
        for child in np.split(self.child, np.cumsum(sizes, dtype=np.int64)[:-1]):
            is_forward = (child > np.arange(len(child))) & (child < len(child) - 1)
            if not ((child == 0) | is_forward).all():
                raise InputError("a forest has a branch that leads backwards or out of its tree")

    @classmethod
    def from_sklearn(cls, regressor: Any, feature_count: int) -> "Forest":
        """Convert a fitted `regressor`, whose predictions the result reproduces to the last bit."""
        trees = [_convert_tree(estimator.tree_) for estimator in regressor.estimators_]
        sizes = np.array([len(tree[0]) for tree in trees])
        return cls(feature_count, sizes, *map(np.concatenate, zip(*trees, strict=True)))

    def create_predictor(self, backend: Backend) -> Callable[[Array], Array]:
        """Return a function from a table (rows, features) to the trees' mean (rows, outputs).

        The result is on the device of the table.
        """
        sizes = self.sizes.astype(np.int64)
        roots, is_leaf = np.cumsum(sizes) - sizes, self.child == 0
        node_index = np.arange(len(is_leaf)) - np.repeat(roots, sizes)
        nodes = np.empty((len(is_leaf), 2), np.uint32)
        nodes[:, 0] = np.where(is_leaf, np.inf, self.threshold).astype(np.float32).view(np.uint32)
        nodes[:, 1] = np.where(is_leaf, node_index, self.child) * _MAX_FEATURES + self.feature
        values = np.ascontiguousarray(self.value, np.float64)
        trees = Trees(*map(backend.asarray, (nodes.view(np.uint64).ravel(), values, roots)))

        def predict_rows(table: Array) -> Array:
            if table.shape[1:] != (count := self.feature_count,):
                raise InputError(f"the forest takes {count} features, not the shape {table.shape}")
            rows = backend.asarray(table.astype(np.float32, "C", copy=False))
            return convert_like(table, backend.load_kernels("forests").predict_means(rows, trees))

        return predict_rows


def _convert_tree(tree: Any) -> tuple[HostArray, ...]:
    """Return the nodes of a scikit-learn `tree` breadth first, which makes siblings adjacent."""
    children = np.stack([tree.children_left, tree.children_right], axis=1)
    levels = [np.zeros(1, np.int64)]
    while len(parents := levels[-1][children[levels[-1], 0] >= 0]):
        levels.append(children[parents].ravel())
    order = np.concatenate(levels)
    is_branch = children[order, 0] >= 0
    # scikit-learn compares float32 features with float64 thresholds: rounding down is equivalent.
    exact = tree.threshold[order] * is_branch
    threshold = exact.astype(np.float32)
    return (
        (tree.feature[order] * is_branch).astype(np.uint8),
        np.where(threshold > exact, np.nextafter(threshold, -np.inf), threshold),
        ((2 * np.cumsum(is_branch) - 1) * is_branch).astype(np.int32),
        tree.value[order, :, 0],
    )


class ForestParameters(NamedTuple):
    """The hyperparameters of a forest, under the names that both libraries use."""

    n_estimators: int
    max_depth: int
    min_samples_leaf: int = 1
    max_features: float = 1.0
    max_samples: float = 1.0


def choose_library(library: str, backend: Backend, output_count: int) -> str:
    """Resolve `library` to ``"cuml"`` or ``"sklearn"``. ``"auto"`` prefers cuML if it is usable."""
    if library not in ("auto", "cuml", "sklearn"):
        raise InputError(f"the library must be auto, cuml or sklearn, not {library!r}")
    if library == "sklearn":
        return library
    if output_count > 1:
        reason = f"supports one output per forest, and the paper's forest has {output_count}"
    elif backend.name != "gpu":
        reason = "needs the gpu backend"
    elif importlib.util.find_spec("cuml") is None:
        reason = "is not installed"
    else:
        return "cuml"
    if library == "cuml":
        raise InputError(f"--library cuml cannot be used: cuML {reason}")
    _log.log(logging.INFO if backend.name == "gpu" else logging.DEBUG, "cuML %s", reason)
    return "sklearn"


def _import_cuml_regressor() -> Any:
    """Return cuML's ``RandomForestRegressor``, and restore the CuPy allocator that it replaces.

    `Backend` measures and frees CuPy's default pool, which RMM's allocator would bypass.
    """
    import cupy

    allocator = cupy.cuda.get_allocator()
    try:
        from cuml.ensemble import RandomForestRegressor
    finally:
        cupy.cuda.set_allocator(allocator)
    return RandomForestRegressor


def grow_forest(
    table: HostArray, target: HostArray, parameters: ForestParameters, seed: int, library: str
) -> Forest:
    """Regress `target` on the features in `table`. For 0 or 1 that is a Gini classifier."""
    table, options = table.astype(np.float32, copy=False), parameters._asdict()
    if library == "cuml":
        # More than one stream would make the forest differ from run to run.
        options |= {"n_bins": min(256, len(table)), "n_streams": 1}
        regressor = _import_cuml_regressor()(**options, random_state=seed)
        regressor = regressor.fit(table, target.astype(np.float32)).as_sklearn()
    else:
        from sklearn import ensemble

        options |= {"n_jobs": get_thread_count()}
        regressor = ensemble.RandomForestRegressor(**options, random_state=seed).fit(table, target)
    return Forest.from_sklearn(regressor, table.shape[1])
