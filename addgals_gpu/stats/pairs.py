"""Pair counts, and the layout of points that the pair-counting kernels read."""

from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import progress
from addgals_gpu.arrays import argsort_stable, validate_box_size
from addgals_gpu.backend import Array, Backend, HostArray, convert_like, get_backend, to_host
from addgals_gpu.density.neighbors import validate_coordinate_size
from addgals_gpu.errors import InputError
from addgals_gpu.stats.binning import Binning
from addgals_gpu.stats.points import WeightedPoints, validate_point_sets

_MAX_HISTOGRAM_SIZE = 10_000_000


class Leaves(NamedTuple):
    """Groups of neighbouring points of the kernel's fixed size, each in one jackknife region.

    A leaf with fewer points is padded with copies of its last point, which preserve its bounds.
    Their weights are zero.
    """

    coordinates: Array  # (3, padded point count), float64
    weights: Array | None  # the last axis is that of the points
    sizes: Array
    regions: Array


def build_leaves(
    points: WeightedPoints, regions: Array | None, is_weighted: bool, backend: Backend
) -> Leaves:
    """Sort `points` by region and position. If `is_weighted`, missing weights become ones."""
    validate_coordinate_size(0, points.position)  # the CPU sorts by float32 keys
    xp, kernels = backend.xp, backend.load_kernels("pairs")
    leaf_size = kernels.LEAF_SIZE
    region_order = None if regions is None else argsort_stable(regions)
    counts = np.array([len(points.position)]) if regions is None else to_host(xp.bincount(regions))
    leaf_counts = -(-counts // leaf_size)
    starts, leaf_stops = np.cumsum(counts) - counts, np.cumsum(leaf_counts)
    padded_count = int(leaf_stops[-1]) * leaf_size
    coordinates = kernels.allocate_coordinates(padded_count, np.float64)
    field_shape = () if points.weights is None else points.weights.shape[:-1]
    weights = xp.zeros((*field_shape, padded_count), np.float64) if is_weighted else None
    layout = np.column_stack([starts, counts, leaf_stops, leaf_counts])[counts > 0]
    for start, count, leaf_stop, leaf_count in layout.tolist():
        rows: Any = slice(None) if region_order is None else region_order[start : start + count]
        region_points = kernels.allocate_coordinates(count, np.float64)
        position = points.position if region_order is None else points.position.take(rows, axis=0)
        region_points[...] = position.T
        order = kernels.sort_points(region_points)
        offset = (leaf_stop - leaf_count) * leaf_size
        coordinates[:, offset : offset + count] = region_points
        coordinates[:, offset + count : leaf_stop * leaf_size] = region_points[:, -1:]
        if weights is not None:
            sorted_rows = order if region_order is None else rows[order]
            weights[..., offset : offset + count] = (
                1.0 if points.weights is None else points.weights.take(sorted_rows, axis=-1)
            )
    sizes = np.full(leaf_stops[-1], leaf_size, np.int32)
    sizes[leaf_stops[counts > 0] - 1] = (counts[counts > 0] - 1) % leaf_size + 1
    leaf_regions = np.repeat(np.arange(len(counts), dtype=np.int32), leaf_counts)
    return Leaves(coordinates, weights, backend.asarray(sizes), backend.asarray(leaf_regions))


def count_pairs_by_region(
    first: Leaves,
    second: Leaves | None,
    binning: Binning,
    box_size: float | None,
    region_count: int,
    backend: Backend,
) -> HostArray:
    """Count ordered pairs by (region, bin, column). A pair in two regions is half in each."""
    if region_count * binning.volumes.size > _MAX_HISTOGRAM_SIZE:
        raise InputError(
            f"the bins times the jackknife regions must be at most {_MAX_HISTOGRAM_SIZE:,}"
        )
    if second is not None and len(second.sizes) > len(first.sizes):
        first, second = second, first  # the denser set has the tighter leaves of queries
    with progress.track_step("Counting pairs", len(first.sizes)) as advance:
        counts = backend.load_kernels("pairs").count_pairs(
            first, second, binning, box_size or 0.0, region_count, advance
        )
    return to_host(counts) / (1 if second is None else 2)


def pair_counts(
    position: Any,
    r_edges: Any,
    *,
    box_size: float | None = None,
    other: Any = None,
    weights: Any = None,
    other_weights: Any = None,
    pi_max: float | None = None,
    pi_bins: int | None = None,
    mu_bins: int | None = None,
    line_of_sight: str = "z",
    backend: str | Backend = "auto",
) -> Array:
    """Count the ordered pairs in each bin ``r_edges[i] <= r < r_edges[i + 1]``, exact in float64.

    Lengths are in Mpc/h. Two different rows of `position`, of shape (n, 3), form two pairs; with
    `other`, a pair has one point of each. Counts are int64 or, with `weights` or `other_weights`,
    the float64 sums of the weights' products. Without `box_size`, space is not periodic.

    With `pi_max`, the edges are in r_p and pairs need |π| < `pi_max`. `pi_bins` or `mu_bins` add an
    axis of equal bins in |π| or |μ|. `line_of_sight` is ``"z"`` or, without a box, ``"midpoint"``
    for an observer at the origin. `backend` is ``"auto"``, ``"cpu"`` or ``"gpu"``.
    """
    box_size, backend = validate_box_size(box_size), get_backend(backend)
    binning = Binning.from_arguments(r_edges, pi_max, pi_bins, mu_bins, line_of_sight, box_size)
    with backend.report_out_of_memory():
        points, partner = validate_point_sets(
            position, weights, other, other_weights, box_size, backend
        )
        is_weighted = weights is not None or other_weights is not None
        first = build_leaves(points, None, is_weighted, backend)
        second = None if partner is None else build_leaves(partner, None, is_weighted, backend)
        counts = count_pairs_by_region(first, second, binning, box_size, 1, backend)[0]
    counts = counts if is_weighted else counts.astype(np.int64)
    return convert_like(position, counts if pi_bins or mu_bins else counts[:, 0])
