"""Grow an extremely randomised regression tree (Geurts, Ernst & Wehenkel 2006) on the host.

Each feature has one candidate threshold in a node, so one vectorised pass over the node's rows
scores all features, and nothing is sorted. The thresholds lie between the node's first rows, and
the partition is stable: the order of the rows is the only source of randomness. A rounding error
in a feature therefore changes at most a few leaves.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpu_fallback import simd
from cpu_fallback.forests import FEATURE_BITS
from cpu_fallback.simd import LANES, get_pointer, inlined, kernel, load

Array = NDArray[Any]

TABLE_WIDTH = 2**FEATURE_BITS
"""The columns of a feature table. Unused ones are constant, and so are never split."""

_THRESHOLD_ROWS = 8


@inlined
def _sum_right_rows(table: Array, target: Array, rows: Array, mean: float, scores: Array) -> None:
    """Store the count and the centred `target` sum of the `rows` above each of ``scores[0]``."""
    values, output = get_pointer(table), get_pointer(scores)
    for lane in range(0, TABLE_WIDTH, LANES):
        thresholds = load(output, lane)
        counts = sums = simd.broadcast(np.float32(0))
        for row in rows:
            is_right = load(values, np.int64(row) * TABLE_WIDTH + lane) > thresholds
            counts = simd.where(is_right, counts + np.float32(1), counts)
            sums = simd.where(is_right, sums + np.float32(target[np.uint32(row)] - mean), sums)
        simd.store(output, TABLE_WIDTH + lane, counts)
        simd.store(output, 2 * TABLE_WIDTH + lane, sums)


@kernel
def grow_tree(
    table: Array, target: Array, rows: Array, min_leaf_size: int
) -> tuple[Array, Array, Array, Array]:
    """Return the feature, threshold, left child and mean `target` of each node, breadth first.

    `table` is float32 (rows, `TABLE_WIDTH`). `rows` is a shuffled int32 sample, and is reordered.
    """
    capacity = 2 * (len(rows) // min_leaf_size) + 1
    feature, child = np.zeros(capacity, np.uint8), np.zeros(capacity, np.int32)
    threshold, value = np.zeros(capacity, np.float32), np.zeros(capacity)
    starts, stops = np.zeros(capacity, np.int64), np.full(capacity, len(rows))
    scores, right_rows = np.empty((3, TABLE_WIDTH), np.float32), np.empty_like(rows)
    node, node_count = -1, 1
    while (node := node + 1) < node_count:
        node_rows = rows[starts[node] : stops[node]]
        count, total = len(node_rows), 0.0
        for row in node_rows:
            total += target[np.uint32(row)]
        value[node] = total / count
        if count < 2 * min_leaf_size:
            continue
        sample_size, max_gain = min(count, _THRESHOLD_ROWS), 0.0
        for column in range(TABLE_WIDTH):
            first = np.uint32(column) % np.uint32(sample_size)
            second = first + 1 if first + 1 < sample_size else 0
            scores[0, column] = table[node_rows[first], column] + table[node_rows[second], column]
            scores[0, column] *= np.float32(0.5)
        _sum_right_rows(table, target, node_rows, value[node], scores)
        for column in range(TABLE_WIDTH):
            right_count = scores[1, column]
            if min_leaf_size <= right_count <= count - min_leaf_size:
                gain = scores[2, column] ** 2 / (right_count * (count - right_count))
                if gain > max_gain:
                    max_gain, feature[node], threshold[node] = gain, column, scores[0, column]
        if max_gain == 0:
            continue
        left_size, right_size, split_feature, split_value = 0, 0, feature[node], threshold[node]
        for row in node_rows:
            is_right = table[np.uint32(row), split_feature] > split_value
            node_rows[np.uint32(left_size)] = right_rows[np.uint32(right_size)] = row
            left_size, right_size = left_size + 1 - is_right, right_size + is_right
        for index in range(right_size):
            node_rows[left_size + index] = right_rows[index]
        child[node], middle = node_count, starts[node] + left_size
        starts[node_count], stops[node_count] = starts[node], middle
        starts[node_count + 1], stops[node_count + 1] = middle, stops[node]
        node_count += 2
    return feature[:node_count], threshold[:node_count], child[:node_count], value[:node_count]
