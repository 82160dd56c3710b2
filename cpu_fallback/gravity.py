"""The forces of an N-body simulation: a mesh's gradient, and a short-range tree. Lengths are cells.

The short-range force is Plummer's, minus that of a cloud of density (1 - r² / cutoff²)², which the
mesh supplies. It vanishes beyond the cutoff.
"""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from cpu_fallback.caching import compile_cached
from cpu_fallback.simd import LANES
from cpu_fallback.threads import map_in_threads, split_range
from cpu_fallback.tree import allocate_coordinates, sort_points

Array = NDArray[Any]

_BUFFER_SIZE = 1024


@numba.njit(inline="always")
def _find_nodes(x: float, size: int) -> tuple[tuple[int, int, int, int], tuple[Any, Any]]:
    """Return the four nodes nearest to `x`, and the weights of the inner two."""
    low = int(x)
    high = low + 1 if low + 1 < size else 0
    nodes = (low if low else size) - 1, low, high, high + 1 if high + 1 < size else 0
    weight = x - np.float32(low)
    return nodes, (np.float32(1) - weight, weight)


@compile_cached()
def _move_rows(
    potential: Array, position: Array, momentum: Array, kick: float, drift: float
) -> None:
    size = len(potential)
    for row in range(len(position)):
        i, u = _find_nodes(position[row, 0], size)
        j, v = _find_nodes(position[row, 1], size)
        k, w = _find_nodes(position[row, 2], size)
        x = y = z = np.float32(0)
        for a in range(2):
            for b in range(2):
                for c in range(2):
                    weight, p, q, r = u[a] * v[b] * w[c], i[a + 1], j[b + 1], k[c + 1]
                    x += weight * (potential[i[a + 2], q, r] - potential[i[a], q, r])
                    y += weight * (potential[p, j[b + 2], r] - potential[p, j[b], r])
                    z += weight * (potential[p, q, k[c + 2]] - potential[p, q, k[c]])
        for axis, difference in enumerate((x, y, z)):
            momentum[row, axis] += 0.5 * kick * difference
            moved = position[row, axis] + drift * momentum[row, axis]
            moved = np.float32(moved - size * np.floor(moved / size))
            position[row, axis] = moved if moved < size else 0


def move_particles(
    potential: Array, position: Array, momentum: Array, kick: float, drift: float
) -> None:
    """Add `kick` times the gradient of `potential` to `momentum`, then drift, both in place."""

    def move_chunk(rows: range) -> None:
        chunk = slice(rows.start, rows.stop)
        _move_rows(potential, position[chunk], momentum[chunk], kick, drift)

    list(map_in_threads(move_chunk, split_range(len(position), min_size=1 << 14, max_size=1 << 20)))


@compile_cached()
def _build_nodes(points: Array) -> Array:
    """Return a binary heap over the leaves: the low corner, high corner, first moment and mass."""
    first_leaf = 1
    while first_leaf * LANES < points.shape[1]:
        first_leaf *= 2
    nodes = np.zeros((2 * first_leaf, 10))
    nodes[:, :3], nodes[:, 3:6] = np.inf, -np.inf
    for row in range(points.shape[1]):
        leaf = first_leaf + row // LANES
        nodes[leaf, 9] += 1
        for axis in range(3):
            nodes[leaf, axis] = min(nodes[leaf, axis], points[axis, row])
            nodes[leaf, 3 + axis] = max(nodes[leaf, 3 + axis], points[axis, row])
            nodes[leaf, 6 + axis] += points[axis, row]
    for node in range(first_leaf - 1, 0, -1):
        for column in range(10):
            left, right = nodes[2 * node, column], nodes[2 * node + 1, column]
            bound = min(left, right) if column < 3 else max(left, right)
            nodes[node, column] = bound if column < 6 else left + right
    return nodes


@numba.njit(fastmath=True, error_model="numpy")
def _sum_forces(
    sources: Array, count: int, targets: Array, cutoff: float, softening: float, forces: Array
) -> None:
    """Add to `forces` those of `count` of the `sources` (x, y, z, mass) on `targets`."""
    f4 = np.float32
    scale, squared_softening, cloud = f4(cutoff**-2), f4(softening**2), f4(cutoff**-3 / 8)
    for target in range(len(forces)):
        x, y, z = targets[0, target], targets[1, target], targets[2, target]
        sum_x = sum_y = sum_z = f4(0)
        for source in range(count):
            dx, dy, dz = sources[0, source] - x, sources[1, source] - y, sources[2, source] - z
            squared = dx * dx + dy * dy + dz * dz
            u, softened = squared * scale, squared + squared_softening
            force = f4(1) / (softened * math.sqrt(softened))
            force -= cloud * (f4(35) + u * (f4(15) * u - f4(42)))
            force *= sources[3, source] * f4(u < f4(1))
            sum_x, sum_y, sum_z = sum_x + force * dx, sum_y + force * dy, sum_z + force * dz
        forces[target, 0] += sum_x
        forces[target, 1] += sum_y
        forces[target, 2] += sum_z


@numba.njit(inline="always")
def _wrap_offset(offset: float, period: float) -> float:
    return offset - period * np.rint(offset * (1 / period))


@compile_cached(error_model="numpy")
def _sum_leaves(
    points: Array, nodes: Array, leaves: tuple[int, int], lengths: tuple[float, ...], forces: Array
) -> None:
    (period, cutoff, softening, opening), first_leaf = lengths, len(nodes) // 2
    stack, centre = np.empty(64, np.int64), np.empty(3)
    sources = np.empty((4, _BUFFER_SIZE + LANES), np.float32)
    targets = np.empty((3, LANES), np.float32)
    for leaf in range(*leaves):
        own, start = first_leaf + leaf, leaf * LANES
        leaf_forces, is_wide = forces[start : start + LANES], False
        for axis in range(3):
            centre[axis] = (nodes[own, axis] + nodes[own, 3 + axis]) / 2
            is_wide |= nodes[own, 3 + axis] - centre[axis] + cutoff > period / 2
        # The points of a leaf that is as wide as the box have different nearest images.
        step = 1 if is_wide else len(leaf_forces)
        for first in range(0, len(leaf_forces), step):
            for axis in range(3):
                centre[axis] = points[axis, start + first] if is_wide else centre[axis]
                for row in range(step):
                    targets[axis, row] = points[axis, start + first + row] - centre[axis]
            stack[0], depth, count = 1, 1, 0
            while depth:
                depth -= 1
                node, gap, diagonal = stack[depth], 0.0, 0.0
                for axis in range(3):
                    side = nodes[node, 3 + axis] - nodes[node, axis]
                    reach = side + (0 if is_wide else nodes[own, 3 + axis] - nodes[own, axis])
                    offset = _wrap_offset(nodes[node, axis] + side / 2 - centre[axis], period)
                    gap += max(abs(offset) - reach / 2, 0) ** 2
                    diagonal += side * side
                mass = nodes[node, 9]
                if mass == 0 or gap >= cutoff**2:
                    pass
                elif diagonal < opening * gap:
                    for axis in range(3):
                        offset = nodes[node, 6 + axis] / mass - centre[axis]
                        sources[axis, count] = _wrap_offset(offset, period)
                    sources[3, count] = mass
                    count += 1
                elif node < first_leaf:
                    stack[depth], stack[depth + 1] = 2 * node, 2 * node + 1
                    depth += 2
                else:
                    for axis in range(3):
                        for row in range(int(mass)):
                            offset = points[axis, (node - first_leaf) * LANES + row] - centre[axis]
                            sources[axis, count + row] = _wrap_offset(offset, period)
                    sources[3, count : count + int(mass)] = 1
                    count += int(mass)
                if count >= _BUFFER_SIZE or not depth:
                    out = leaf_forces[first : first + step]
                    _sum_forces(sources, count, targets, cutoff, softening, out)
                    count = 0


def sum_short_range(
    position: Array, period: float, cutoff: float, softening: float, opening: float
) -> Array:
    """Return the force on each float32 (n, 3) `position` from unit masses at the others, for G = 1.

    `cutoff` is less than half the `period` of the box. A node acts as one mass if its squared
    diagonal is below `opening` times its squared distance.
    """
    points = allocate_coordinates(len(position), np.float32)
    points[:] = position.T
    order, points = sort_points(points), np.ascontiguousarray(points)
    nodes, forces = _build_nodes(points), np.zeros(position.shape, np.float32)
    lengths = float(period), float(cutoff), float(softening), float(opening)

    def sum_chunk(leaves: range) -> None:
        _sum_leaves(points, nodes, (leaves.start, leaves.stop), lengths, forces)

    list(
        map_in_threads(sum_chunk, split_range(-(-len(order) // LANES), min_size=64, max_size=4096))
    )
    result = np.empty_like(forces)
    result[order] = forces
    return result
