"""Reference results for the kernels, from their definitions. For up to a thousand points."""

import math
from typing import Any

import numpy as np
from scipy.interpolate import BSpline
from scipy.sparse.csgraph import connected_components

from addgals_gpu.backend import HostArray
from cpu_fallback.crowding import SUM_SCALE
from cpu_fallback.group_moments import SOFTENING


def _compute_offsets(first: HostArray, second: HostArray, box_size: float) -> HostArray:
    """Return the (first, second, 3) absolute offsets to the nearest periodic image."""
    direct = np.abs(first[:, None].astype(np.float64) - second)
    return np.minimum(direct, box_size - direct)


def _compute_distances(first: HostArray, second: HostArray, box_size: float) -> HostArray:
    return np.linalg.norm(_compute_offsets(first, second, box_size), axis=2)


def find_kth_distances(
    points: HostArray, queries: HostArray, rank: int, box_size: float
) -> HostArray:
    """Return the `rank`-th smallest distance from each query, counting coincident points."""
    return np.sort(_compute_distances(queries, points, box_size))[:, rank - 1]


def match_values(targets: HostArray, available: HostArray, ties: HostArray) -> HostArray:
    """Match `targets` in order. Equal values of `available` are taken in the order of `ties`."""
    free, indices = np.lexsort((ties, available)).tolist(), []
    for value in targets.astype(np.float64):
        indices.append(free.pop(np.abs(available[free] - value).argmin()))
    return np.array(indices)


def find_deepest_spheres(
    points: HostArray, centres: HostArray, radii: HostArray, box_size: float
) -> HostArray:
    """Return two rows: the index of the deepest sphere or -1, and (distance / radius)² or 1."""
    depths = (_compute_distances(points, centres, box_size) / radii) ** 2
    min_depth = depths.min(axis=1)
    return np.array([np.where(min_depth < 1, depths.argmin(axis=1), -1), np.minimum(min_depth, 1)])


def link_points(points: HostArray, length: float, box_size: float) -> HostArray:
    """Return friends-of-friends labels, in the order of the groups' first points."""
    return connected_components(_compute_distances(points, points, box_size) <= length)[1]


def count_pairs(
    points: HostArray, weights: HostArray | None, edges: HostArray, box_size: float, **axis: Any
) -> HostArray:
    """Count pairs by r_p if `axis` has `pi_max`, or else by s and in `mu_bins`."""
    is_distinct = ~np.eye(len(points), dtype=bool)
    x, y, z = _compute_offsets(points, points, box_size)[is_distinct].T
    products = np.ones(len(z)) if weights is None else np.outer(weights, weights)[is_distinct]
    if "pi_max" in axis:
        return np.histogram(np.hypot(x, y), edges, weights=products * (z < axis["pi_max"]))[0]
    s, mu_edges = np.sqrt(x**2 + y**2 + z**2), np.linspace(0, 1, axis["mu_bins"] + 1)
    return np.histogram2d(s, z / s, [edges, mu_edges], weights=products)[0]


def paint_mesh(points: HostArray, box_size: float, size: int, order: int) -> HostArray:
    """Return the sum of a B-spline of `order` around each point, on `size`³ nodes."""
    spline = BSpline.basis_element(np.arange(order + 1) - order / 2, extrapolate=False)
    steps = points.T[..., None].astype(np.float64) * (size / box_size) - np.arange(size)
    x, y, z = np.nan_to_num(spline((steps + size / 2) % size - size / 2))
    return np.einsum("pi,pj,pk->ijk", x, y, z, optimize=True)


def measure_lowest_power(points: HostArray, box_size: float) -> HostArray:
    """Return the mean power of the 26 modes with 1 <= |n| < 2, including the shot noise."""
    wavevectors = np.delete(np.indices((3, 3, 3)).reshape(3, -1) - 1, 13, axis=1)
    modes = np.exp(2j * math.pi / box_size * (points @ wavevectors)).mean(axis=0)
    return box_size**3 * np.mean(np.abs(modes) ** 2, keepdims=True)


def interpolate_fluxes(table: HostArray, positions: HostArray, weights: HostArray) -> HostArray:
    """Return (bands, rows) fluxes, linear between the nodes of `table`."""
    fractions = np.maximum(1 - np.abs(positions[:, None] - np.arange(len(table))), 0)
    return np.einsum("rn,rt,ntb->br", fractions, weights, table, optimize=True)


def predict_means(features: HostArray, forest: Any) -> HostArray:
    """Return the mean leaf values of `forest`, a `Forest`, for each row of `features`."""
    total, rows = np.zeros((len(features), forest.value.shape[1])), np.arange(len(features))
    for root in np.cumsum(forest.sizes) - forest.sizes:
        node = np.full(len(features), root)
        while (left := forest.child[node]).any():
            right = features[rows, forest.feature[node]] > forest.threshold[node]
            node = np.where(left > 0, root + left + right, node)
        total += forest.value[node]
    return total / len(forest.sizes)


def compute_neighbor_sums(halos: HostArray, search_radius: float, box_size: float) -> HostArray:
    """Return the sums that `cpu_fallback.crowding` defines."""
    mass, radius = halos[:, 3:].T.astype(np.float64)
    d = _compute_distances(halos[:, :3], halos[:, :3], box_size) + np.diag(
        np.full(len(halos), np.inf)
    )
    x, f = d / np.add.outer(radius, radius), mass / np.add.outer(mass, mass)

    scaled = np.array([x / 0.3, x / 0.4, 2 * x, 2 * d / search_radius, d / search_radius])
    narrow, medium, wide, inner, taper = np.maximum(1 - scaled**2, 0)
    similarity = (4 * f * (1 - f)) ** 4
    close = similarity * narrow, similarity * wide, np.maximum(2 * f - 1, 0) * wide
    is_heavier = np.where(f == 0.5, halos[:, 0] > halos[:, :1], f > 0.5)
    terms = [*(term * taper for term in close), f * inner, f * taper]
    terms.append(is_heavier * 4 * f * (1 - f) * medium * taper)
    return np.floor(np.array(terms) * SUM_SCALE).sum(axis=2).T


def count_in_shells(
    points: HostArray,
    velocity: HostArray,
    centres: HostArray,
    radii: HostArray,
    potentials: HostArray,
    edges: HostArray,
    box_size: float,
) -> HostArray:
    """Return the result of `cpu_fallback.spheres.count_in_shells`."""
    counts, bins = [], (np.sqrt([0, *edges, 1]), [0, 1, 2, 3])
    rows = zip(centres, radii, potentials, strict=True)
    for centre, radius, (*mean, strength, softening, max_momentum) in rows:
        offsets = (points - centre.astype(np.float64) + box_size / 2) % box_size - box_size / 2
        distances = np.linalg.norm(offsets, axis=1)
        max_speeds = (strength / (distances**2 + softening)) ** 0.25
        is_bound = np.linalg.norm(velocity - mean, axis=1) < max_speeds
        is_radial = np.square(np.cross(offsets, velocity - mean)).sum(axis=1) < max_momentum
        counts.append(np.histogram2d(distances / radius, is_bound * (1 + is_radial), bins)[0])
    return np.array(counts)


def compute_group_moments(
    labels: HostArray,
    velocity: HostArray,
    position: HostArray,
    cell_size: float,
    escape_factor: float,
) -> HostArray:
    """Return the result of the kernel ``group_moments``, for groups that no face divides."""
    moments = []
    for label in np.unique(labels):
        r, v = (values[labels == label].astype(np.float64) for values in (position, velocity))
        means = *r.mean(axis=0), *v.mean(axis=0)
        r, v = r - means[:3], v - means[3:]
        cell_count = len(np.unique(np.floor(r / cell_size + 0.5), axis=0))
        momentum = np.linalg.norm(np.cross(r, v).mean(axis=0))
        variances = r.var(axis=0).sum(), v.var(axis=0).sum()
        distances = np.sqrt(np.sum(r**2, axis=1) + SOFTENING * variances[0])
        bound_count = np.sum(np.sum(v**2, axis=1) * distances < escape_factor * len(r))
        moments.append([*means, *variances, momentum, cell_count, bound_count])
    return np.array(moments)
