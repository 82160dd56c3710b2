"""Sum the moments of friends-of-friends groups, over each group's members in input order."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpu_fallback.caching import compile_cached
from cpu_fallback.threads import map_in_threads, split_range

Array = NDArray[Any]

_HASH_MULTIPLIER = -0x61C8864680B583EB  # Fibonacci hashing of cell indices

SOFTENING = 0.2
"""The squared softening ε² of a group's Plummer potential, divided by its position variance."""


def count_members(labels: Array) -> Array:
    """Return the int64 count of each label from 0 to the maximum of the int64 `labels`."""
    return np.bincount(labels)


@compile_cached()
def _group_rows(labels: Array, offsets: Array, rows: Array) -> None:
    """Store the rows of each label in `rows` from its entry in `offsets`, unless that is -1."""
    for row in range(len(labels)):
        slot = offsets[labels[row]]
        if slot >= 0:
            rows[slot], offsets[labels[row]] = row, slot + 1


@compile_cached(error_model="numpy")
def _sum_moments(
    position: Array,
    velocity: Array,
    rows: Array,
    bounds: Array,
    box_size: float,
    cell_size: float,
    escape_factor: float,
    out: Array,
) -> None:
    """Store the moments of `compute_moments` in `out`."""
    max_count = 0
    for group in range(len(out)):
        max_count = max(max_count, bounds[group + 1] - bounds[group])
    members, table = np.empty((max_count, 6)), np.empty(4 * max_count, np.int64)
    for group in range(len(out)):
        start, count, mean = bounds[group], bounds[group + 1] - bounds[group], out[group]
        for member in range(count):
            row = rows[start + member]
            for axis in range(3):
                offset = np.float64(position[row, axis]) - position[rows[start], axis]
                members[member, axis] = offset - box_size * np.rint(offset / box_size)
                members[member, 3 + axis] = velocity[row, axis] if len(velocity) else 0
        for column in range(6):
            total = 0.0
            for member in range(count):
                total += members[member, column]
            mean[column] = total / count
        mask = 1
        while mask < 2 * count - 1:
            mask = 2 * mask + 1
        for slot in range(mask + 1):
            table[slot] = -1
        position_variance = velocity_variance = j_x = j_y = j_z = cell_count = 0.0
        for member in range(count):
            m = members[member]
            x, y, z = m[0] - mean[0], m[1] - mean[1], m[2] - mean[2]
            u, v, w = m[3] - mean[3], m[4] - mean[4], m[5] - mean[5]
            position_variance += x * x + y * y + z * z
            velocity_variance += u * u + v * v + w * w
            j_x, j_y, j_z = j_x + (y * w - z * v), j_y + (z * u - x * w), j_z + (x * v - y * u)
            key = 0
            for offset in x, y, z:
                key = key << 21 | math.floor(offset / cell_size + 0.5) & (1 << 21) - 1
            slot = key * _HASH_MULTIPLIER >> 31 & mask
            while table[slot] != key and table[slot] != -1:
                slot = slot + 1 & mask
            cell_count += table[slot] == -1
            table[slot] = key
        softening, strength = SOFTENING * (position_variance / count), escape_factor * count
        bound_count = 0
        for member in range(count):
            speed = distance = 0.0
            for axis in range(3):
                distance += (members[member, axis] - mean[axis]) ** 2
                speed += (members[member, 3 + axis] - mean[3 + axis]) ** 2
            bound_count += speed * speed * (distance + softening) < strength * strength
        mean[10] = bound_count
        for axis in range(3):
            mean[axis] += position[rows[start], axis]
        mean[6], mean[7] = position_variance / count, velocity_variance / count
        mean[8], mean[9] = math.sqrt(j_x**2 + j_y**2 + j_z**2) / count, cell_count


def compute_moments(
    position: Array,
    velocity: Array,
    labels: Array,
    sizes: Array,
    box_size: float,
    cell_size: float,
    escape_factor: float,
) -> tuple[Array, Array]:
    """Return 11 float64 moments and the first row of each label whose count in `sizes` is not 0.

    They are the mean position and velocity, the variance of each, the mean |r × v|, the count
    of occupied cells of `cell_size`, and the count of bound members: those with v² below
    `escape_factor` × size / √(r² + ε²). `velocity` may have no rows. All arrays are contiguous.
    """
    selected = np.flatnonzero(sizes)
    bounds = np.append(0, sizes[selected].cumsum())
    offsets, rows = np.full(len(sizes), -1), np.empty(bounds[-1], np.uint32)
    offsets[selected] = bounds[:-1]
    _group_rows(labels, offsets, rows)
    moments = np.empty((len(selected), 11))

    def measure_chunk(groups: range) -> None:
        first, last = groups.start, groups.stop
        arrays = position, velocity, rows, bounds[first : last + 1]
        _sum_moments(*arrays, box_size, cell_size, escape_factor, moments[first:last])

    list(map_in_threads(measure_chunk, split_range(len(selected), min_size=512, max_size=1 << 16)))
    return moments, rows[bounds[:-1]]
