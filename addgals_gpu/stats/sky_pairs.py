"""Sums over pairs of points on the sky, by angle and jackknife region.

Exact sums cost as much as there are pairs, which grow with the square of the angle. So the wide
bins of a large survey can sum pairs of HEALPix pixels instead, at a cost linear in the rows.
"""

import logging
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import lazy_loader
import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import CPU_BACKEND, Backend, HostArray, to_host
from addgals_gpu.errors import InputError
from addgals_gpu.sky.coordinates import angles_to_pixels
from addgals_gpu.stats.jackknife import build_jackknife_stack
from addgals_gpu.stats.pairs import Leaves, build_leaves
from addgals_gpu.stats.points import WeightedPoints

hpgeom = lazy_loader.load("hpgeom")  # periodic boxes do not require it

PIXELS_PER_ANGLE = 20
"""A bin's lower edge is at least this many times the size of its pixels."""

_MAX_EXACT_PAIRS = 1e11, 2e10, 2e10  # by the number of shears in a pair: about a CPU minute
_ESTIMATE_ROWS = 20_000
_MAX_ORDER = 20  # of HEALPix: pixels of 0.2 arcsec, whose indices have 44 bits
_BASE_PIXEL_SIZE = math.degrees(math.sqrt(math.pi / 3))
_MIN_SQUARED_CHORD = 1e-28  # coincident points are no pair
_MAX_HISTOGRAM_SIZE = 1_000_000

_log = logging.getLogger(__name__)


class SkyPoints(NamedTuple):
    """Angles in degrees, weights, jackknife regions, and any complex shears times the weights."""

    ra: HostArray
    dec: HostArray
    weights: HostArray
    regions: HostArray
    shears: HostArray | None

    def select_rows(self, rows: HostArray | slice) -> "SkyPoints":
        """Return the points in `rows`."""
        shears = None if self.shears is None else self.shears[rows]
        return SkyPoints(
            self.ra[rows], self.dec[rows], self.weights[rows], self.regions[rows], shears
        )


Term = tuple[str, str]
"""The names of two point sets to pair. If only one has shears, it is the second."""


def _build_sky_leaves(points: SkyPoints, backend: Backend) -> Leaves:
    """Return leaves of unit vectors, with the fields that the kernel ``sky_pairs`` describes."""
    row_count = len(points.ra)
    direction = np.empty((row_count, 3))
    fields = np.empty((1 if points.shears is None else 7, row_count))
    fields[0] = points.weights

    def fill_rows(rows: slice) -> None:
        ra, dec = (np.radians(angle[rows], dtype=np.float64) for angle in (points.ra, points.dec))
        sin_ra, cos_ra, sin_dec, cos_dec = np.sin(ra), np.cos(ra), np.sin(dec), np.cos(dec)
        direction[rows] = np.column_stack([cos_dec * cos_ra, cos_dec * sin_ra, sin_dec])
        if points.shears is not None:
            root = np.sqrt(points.shears[rows])
            west, north = (sin_ra, -cos_ra, 0), (-sin_dec * cos_ra, -sin_dec * sin_ra, cos_dec)
            for axis in range(3):
                fields[1 + axis, rows] = root.real * west[axis] + root.imag * north[axis]
                fields[4 + axis, rows] = root.imag * west[axis] - root.real * north[axis]

    CPU_BACKEND.map_chunks(fill_rows, row_count, parallel=True)
    regions = backend.asarray(points.regions) if points.regions.any() else None
    uploaded = WeightedPoints(backend.asarray(direction), backend.asarray(fields))
    return build_leaves(uploaded, regions, True, backend)


class _PixelIndex(NamedTuple):
    """Points sorted by their `keys`: the region, then the NEST pixel at `_MAX_ORDER`."""

    points: SkyPoints
    keys: HostArray

    @classmethod
    def from_points(cls, points: SkyPoints) -> "_PixelIndex":
        keys = angles_to_pixels(points.ra % 360.0, points.dec, 1 << _MAX_ORDER)
        keys |= points.regions.astype(np.int64) << 2 * _MAX_ORDER + 4
        order = np.argsort(keys)
        return cls(points.select_rows(order), keys[order])

    def find_pixel_starts(self, order: int) -> HostArray:
        """Return the first row of each region's part of each pixel at `order`."""
        return np.flatnonzero(np.diff(self.keys >> 2 * (_MAX_ORDER - order), prepend=-1))

    def merge_pixels(self, order: int) -> "_PixelIndex":
        """Return the sums at the pixels' centres, to which the shears are parallel-transported."""
        points, starts = self.points, self.find_pixel_starts(order)
        pixels = self.keys[starts] >> 2 * (_MAX_ORDER - order) & (16 << 2 * order) - 1
        ra, dec = hpgeom.pixel_to_angle(1 << order, pixels)
        if (shears := points.shears) is not None:
            counts = np.diff(starts, append=len(self.keys))
            half_ra = np.radians(points.ra - np.repeat(ra, counts)) / 2
            half_dec = np.radians(points.dec - np.repeat(dec, counts)) / 2
            mean_dec = np.radians(points.dec, dtype=np.float64) - half_dec
            half_rotation = np.arctan2(
                np.sin(half_ra) * np.sin(mean_dec), np.cos(half_ra) * np.cos(half_dec)
            )
            shears = np.add.reduceat(shears * np.exp(-4j * half_rotation), starts)
        weights = np.add.reduceat(points.weights, starts)
        merged = SkyPoints(ra, dec, weights, points.regions[starts], shears)
        return _PixelIndex(merged, self.keys[starts])


def _count_shears(point_sets: dict[str, SkyPoints], term: Term) -> int:
    return sum(point_sets[name].shears is not None for name in term)


def _sum_terms(
    point_sets: dict[str, SkyPoints],
    terms: Iterable[Term],
    edges: HostArray,
    region_count: int,
    backend: Backend,
    advance: Callable[[float], None] = lambda fraction: None,
) -> dict[Term, HostArray]:
    """Return the kernel's sums over the ordered pairs of each of `terms`."""
    leaves = {name: _build_sky_leaves(points, backend) for name, points in point_sets.items()}
    squared_chords = np.maximum((2 * np.sin(np.radians(edges) / 2)) ** 2, _MIN_SQUARED_CHORD)
    sum_pairs, sums = backend.load_kernels("sky_pairs").sum_pairs, {}
    for first, second in terms:
        partner = None if first == second else leaves[second]
        shear_count = _count_shears(point_sets, (first, second))
        result = sum_pairs(
            leaves[first], partner, squared_chords, shear_count, region_count, advance
        )
        sums[first, second] = to_host(result) / (1 if partner is None else 2)
    return sums


def _has_too_many_pairs(point_sets: dict[str, SkyPoints], terms: list[Term], angle: float) -> bool:
    """Return whether exact sums out to `angle` are too slow, as estimated from subsamples."""

    def estimate_cost(get_fraction: Callable[[Term], float]) -> float:
        return sum(
            get_fraction(term)
            * math.prod(len(point_sets[name].ra) for name in term)
            / (2 if term[0] == term[1] else 1)
            / _MAX_EXACT_PAIRS[_count_shears(point_sets, term)]
            for term in terms
        )

    if estimate_cost(lambda term: 1) <= 1:
        return False
    generator, subsamples = np.random.default_rng(0), {}
    for name, points in point_sets.items():
        rows = generator.integers(len(points.ra), size=_ESTIMATE_ROWS)
        weights, regions = np.full(len(rows), 1 / len(rows)), np.zeros(len(rows), np.int64)
        subsamples[name] = SkyPoints(points.ra[rows], points.dec[rows], weights, regions, None)
    fractions = _sum_terms(subsamples, terms, np.array([0, angle]), 1, CPU_BACKEND)
    return estimate_cost(lambda term: fractions[term][0, 0, 0]) > 1


def _choose_orders(indices: Iterable[_PixelIndex], edges: HostArray) -> HostArray:
    """Return each bin's HEALPix order, or -1 where pixels would save less than half the pairs."""
    with np.errstate(divide="ignore"):
        orders = np.ceil(np.log2(_BASE_PIXEL_SIZE * PIXELS_PER_ANGLE / edges[:-1]))
    largest = max(indices, key=lambda index: len(index.keys))
    for order in np.unique(orders):
        if order > _MAX_ORDER or len(largest.find_pixel_starts(int(order))) > 0.7 * len(
            largest.keys
        ):
            orders[orders >= order] = -1
            break
    return orders.astype(int)


def sum_sky_pairs(
    point_sets: dict[str, SkyPoints],
    terms: list[Term],
    edges: HostArray,
    region_count: int,
    exact: bool | None,
    backend: Backend,
) -> tuple[dict[Term, HostArray], HostArray]:
    """Return a jackknife stack of sums for each of `terms`, and each bin's pixel size or 0.

    The stacks have the axes (sample, bin, sum), with the sums of the kernel ``sky_pairs`` over
    ordered pairs. `edges` and the pixel sizes are in degrees. If `exact` is None, pixels are used
    only where exact sums would be too slow.
    """
    if region_count * (len(edges) - 1) > _MAX_HISTOGRAM_SIZE:
        raise InputError(
            f"the bins times the jackknife regions must be at most {_MAX_HISTOGRAM_SIZE:,}"
        )
    orders, indices = np.full(len(edges) - 1, -1), {}
    if not exact and (exact is not None or _has_too_many_pairs(point_sets, terms, edges[-1])):
        indices = {name: _PixelIndex.from_points(points) for name, points in point_sets.items()}
        orders = _choose_orders(indices.values(), edges)
    if exact is None and (orders >= 0).any():
        _log.warning(
            f"Bins from {edges[np.argmax(orders >= 0)]:.3g} degrees sum pairs of pixels, of at "
            f"most 1/{PIXELS_PER_ANGLE} of their angle; --exact (exact=True) sums all pairs"
        )
    levels, parts = list(dict.fromkeys(orders.tolist())), []
    step_count = 1000 * len(levels) * len(terms)
    with (
        backend.report_out_of_memory("fewer points or randoms"),
        progress.track_step("Summing pairs", step_count) as advance,
    ):
        for order in levels:
            if order >= 0:
                indices = {name: index.merge_pixels(order) for name, index in indices.items()}
                point_sets = {name: index.points for name, index in indices.items()}
            bins = np.flatnonzero(orders == order)
            level_edges = edges[bins[0] : bins[-1] + 2]
            parts.append(
                _sum_terms(
                    point_sets,
                    terms,
                    level_edges,
                    region_count,
                    backend,
                    lambda fraction: advance(round(1000 * fraction)),
                )
            )
    stacks = {
        term: build_jackknife_stack(np.concatenate([part[term] for part in parts], axis=1))
        for term in terms
    }
    return stacks, np.where(orders < 0, 0, _BASE_PIXEL_SIZE / 2.0**orders)
