"""Compute the mean leaf values of a forest of decision trees.

A tree traversal is a chain of loads, and half of its branches are mispredicted. So 16 rows descend
together, level by level and without branches, which lets the processor overlap their loads. A chunk
of rows traverses one tree at a time, which therefore stays in the cache.

Many rows of up to three features are faster still in k-d order: 64 neighbours mostly follow one
path, so they descend together, with a mask of the rows on each branch.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpu_fallback import simd
from cpu_fallback.simd import (
    LANES,
    Pointer,
    get_pointer,
    inlined,
    kernel,
    load,
    offset_pointer,
)
from cpu_fallback.threads import get_thread_count, map_in_threads
from cpu_fallback.tree import allocate_coordinates, sort_points

Array = NDArray[Any]

FEATURE_BITS = 5

_FEATURE_MASK, _CHILD_SHIFT = np.uint64(2**FEATURE_BITS - 1), np.uint64(32 + FEATURE_BITS)
_CHUNK_SIZE, _CONCURRENT_ROWS = 1 << 14, 16
_GROUP_SIZE, _GROUPED_CHUNK_SIZE, _MIN_ROWS_PER_NODE = 64, 2048, 10


class Trees(NamedTuple):
    """The concatenated nodes of all trees. The kernels do not validate them."""

    nodes: Any
    """uint64: ``child << FEATURE_BITS | feature`` in the upper half, above a float32 threshold.

    A row whose feature exceeds the threshold goes to the node after `child`. Child indices are
    relative to their tree's root. A leaf is its own child, with an infinite threshold.
    """
    values: Any  # float64 (n, outputs)
    roots: Any  # int64


@inlined
def _descend_tree(tree: Pointer, rows: Pointer, width: int, current: Pointer) -> None:
    """Store in `current` the leaf of each of `_CONCURRENT_ROWS` `rows` of `width` features."""
    for row in range(_CONCURRENT_ROWS):
        current[row] = 0
    previous_sum, index_sum = np.uint64(1), np.uint64(0)
    while index_sum != previous_sum:  # an index increases until it reaches a leaf
        previous_sum, index_sum = index_sum, np.uint64(0)
        for row in range(_CONCURRENT_ROWS):
            node = tree[current[row]]
            value = offset_pointer(rows, row * width)[node >> np.uint64(32) & _FEATURE_MASK]
            child = (node >> _CHILD_SHIFT) + np.uint64(value > simd.as_float(np.int32(node)))
            current[row] = child
            index_sum += child


@kernel
def _predict_rows(features: Array, nodes: Array, values: Array, roots: Array, means: Array) -> None:
    (row_count, width), outputs = features.shape, values.shape[1]
    current = np.empty(_CONCURRENT_ROWS, np.uint64)
    # The last rows are copied, so that they too are a whole set.
    tail_start = row_count - row_count % _CONCURRENT_ROWS
    tail = np.zeros((_CONCURRENT_ROWS, width), np.float32)
    for index in range((row_count - tail_start) * width):
        get_pointer(tail)[index] = get_pointer(features)[tail_start * width + index]
    for start in range(0, row_count, _CHUNK_SIZE):
        stop = min(start + _CHUNK_SIZE, row_count)
        means[start:stop] = 0
        for root in roots:
            tree = offset_pointer(get_pointer(nodes), root)
            for first in range(start, stop, _CONCURRENT_ROWS):
                rows = offset_pointer(get_pointer(features), first * width)
                if first == tail_start:
                    rows = get_pointer(tail)
                _descend_tree(tree, rows, width, get_pointer(current))
                for output in range(outputs):
                    leaves = offset_pointer(get_pointer(values), root * outputs + output)
                    sums = offset_pointer(get_pointer(means), first * outputs + output)
                    for row in range(min(_CONCURRENT_ROWS, stop - first)):
                        sums[row * outputs] += leaves[np.int64(current[row]) * outputs]
        for index in range(start * outputs, stop * outputs):
            get_pointer(means)[index] /= len(roots)


@kernel
def _predict_groups(columns: Array, nodes: Array, values: Array, roots: Array, sums: Array) -> None:
    """Add leaf values to `sums`: (outputs, rows), for a multiple of `_GROUP_SIZE` rows."""
    outputs, row_count = sums.shape
    stack = np.empty((_GROUP_SIZE, 2), np.int64)  # nodes, with the masks of their rows
    for start in range(0, row_count, _GROUPED_CHUNK_SIZE):
        for root in roots:
            tree = offset_pointer(get_pointer(nodes), root)
            for first in range(start, min(start + _GROUPED_CHUNK_SIZE, row_count), _GROUP_SIZE):
                node, mask, depth = 0, -1, 0
                while depth >= 0:
                    child: Any = np.int64(tree[node] >> _CHILD_SHIFT)
                    if child == node:
                        for output in range(outputs):
                            target = offset_pointer(get_pointer(sums), output * row_count + first)
                            value = get_pointer(values)[(root + node) * outputs + output]
                            for lane in range(0, _GROUP_SIZE, LANES):
                                old = load(target, lane)
                                selected = simd.to_mask(mask >> lane)
                                simd.store(target, lane, simd.where(selected, old + value, old))
                        depth -= 1
                        node, mask = stack[depth, 0], stack[depth, 1]
                        continue
                    feature = np.int64(tree[node] >> np.uint64(32) & _FEATURE_MASK)
                    column = offset_pointer(get_pointer(columns), feature * row_count + first)
                    threshold, right = simd.as_float(np.int32(tree[node])), 0
                    for lane in range(0, _GROUP_SIZE, LANES):
                        right |= simd.to_bits(load(column, lane) > threshold) << lane
                    right &= mask
                    if right == mask:
                        node = child + 1
                    elif right:
                        stack[depth, 0], stack[depth, 1] = child + 1, right
                        node, mask, depth = child, mask ^ right, depth + 1
                    else:
                        node = child


def _predict_sorted(features: Array, trees: Trees, means: Array) -> None:
    row_count, width = features.shape
    # The k-d order of the features, scaled by their spreads, affects only the speed.
    sample, points = features[:: 1 + row_count // 1000], allocate_coordinates(row_count, np.float32)
    spreads = np.subtract(*np.quantile(sample, [0.9, 0.1], axis=0), dtype=float).clip(1e-6)
    for axis in range(3):
        points[axis] = (features[:, axis % width] / spreads[axis % width]).clip(-1e9, 1e9)
    order = sort_points(points)[:row_count]
    columns = np.zeros((width, row_count + -row_count % _GROUP_SIZE), np.float32)
    columns[:, :row_count] = features.take(order, axis=0).T
    sums = np.zeros((means.shape[1], columns.shape[1]))
    _predict_groups(columns, *trees, sums)
    means[order] = sums[:, :row_count].T / len(trees.roots)


def predict_means(features: Array, trees: Trees) -> Array:
    """Return float64 (rows, outputs), summed in tree order. `features` is finite float32."""
    means = np.empty((len(features), trees.values.shape[1]))

    def predict_chunk(rows: range) -> None:
        row_slice = slice(rows.start, rows.stop)
        min_traversals = _MIN_ROWS_PER_NODE * max(len(trees.nodes), 10_000)
        if can_sort and len(rows) * len(trees.roots) > min_traversals:
            _predict_sorted(features[row_slice], trees, means[row_slice])
        else:
            _predict_rows(features[row_slice], *trees, means[row_slice])

    # Large chunks give compact groups.
    can_sort, rows_per_thread = features.shape[1] <= 3, -(-len(features) // get_thread_count())
    step = min(max(rows_per_thread, _CHUNK_SIZE // 2), 1 << 19)
    chunks = [range(len(features))[start : start + step] for start in range(0, len(features), step)]
    list(map_in_threads(predict_chunk, chunks))
    return means
