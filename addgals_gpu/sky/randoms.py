"""Randoms: unclustered points with a catalogue's footprint and a smooth fit to its n(z).

The fit must not follow the sample's structure. The logarithm of the comoving density is a
polynomial or a cubic spline in distance. Every coefficient removes one radial mode from a
clustering measurement, so one is added only if the counts require it beyond their shot noise and
cosmic variance.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import lazy_loader
import numpy as np

from addgals_gpu.arrays import get_value_range, validate_array, validate_integer
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Catalog, Chunk
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.random import RandomStream
from addgals_gpu.sky.coordinates import (
    angles_to_pixels,
    compute_signed_distances,
    compute_unit_vectors,
)
from addgals_gpu.sky.distances import MAX_REDSHIFT
from addgals_gpu.sky.footprints import MAX_NSIDE, Footprint

hpgeom = lazy_loader.load("hpgeom")  # periodic boxes do not require it

_POWER = 2e4  # (Mpc/h)³: galaxies' P(k) at large scales, as in Feldman, Kaiser & Peacock 1994
_HALF_POWER_WIDTH = 40.0  # Mpc/h: a beam of this width has half of that power along its axis
_COEFFICIENT_COUNTS = 1, 2, 3, 4, 5, 6, 8, 11, 16, 24, 36
_COEFFICIENT_PENALTY = 4.0  # the decrease in chi² that justifies one coefficient
_MIN_KNOT_SPACING = 25.0  # Mpc/h, on average
_BIN_COUNT = 100  # of each kind: equal in width, and equal in counts
_GAP_LOG_PROBABILITY = -30.0  # below it, an empty interval is part of the selection
_GAP_NEIGHBOR_COUNT = 50
REDSHIFT_COLUMNS = "redshift", "redshift_obs"

_REDSHIFT_BIN_WIDTH = 1e-4
_DOPPLER_BIN_WIDTH = 2e-5  # in ln((1 + redshift_obs) / (1 + redshift)): 6 km/s
_CHUNK_SIZE = 1 << 20
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_FIDUCIAL_COSMOLOGY = {"Om0": 0.3, "h": 0.7}  # for the volume element, if none is declared


def fit_radial_counts(edges: HostArray, counts: HostArray, solid_angle: float) -> HostArray:
    """Return the smooth counterpart of `counts`, with the same sum.

    `edges` are the ascending distances in Mpc/h of narrow bins that span the sample, and
    `solid_angle` is in steradians. Intervals between which the sample has a gap are fitted apart.
    """
    centers = (edges[:-1] + edges[1:]) / 2
    volumes = solid_angle / 3 * np.diff(edges**3)
    widths = np.abs(centers) * math.sqrt(solid_angle)
    # The variance of the density in a volume V is power / V, so V / power cells are independent.
    cell_counts = volumes * (widths + _HALF_POWER_WIDTH) / (_POWER * widths.clip(1e-3))
    smooth_counts = np.zeros(len(counts))
    for interval in _split_at_gaps(counts, volumes, cell_counts):
        arrays = (array[interval] for array in (centers, counts, volumes, cell_counts))
        smooth_counts[interval] = _fit_interval(*arrays)
    return smooth_counts


def _split_at_gaps(counts: HostArray, volumes: HostArray, cell_counts: HostArray) -> list[slice]:
    """Return the ranges of bins between the empty ranges that are too large to be voids."""
    occupied = np.flatnonzero(counts)
    is_gap = np.diff(occupied) > 1
    starts, stops = occupied[:-1][is_gap] + 1, occupied[1:][is_gap]
    count, volume, cells = (np.append(0, np.cumsum(x)) for x in (counts, volumes, cell_counts))
    near = (np.searchsorted(count, count[starts] - _GAP_NEIGHBOR_COUNT, "right") - 1).clip(0)
    far = np.searchsorted(count, count[stops] + _GAP_NEIGHBOR_COUNT).clip(max=len(counts))
    neighbor_counts = count[starts] - count[near], count[far] - count[stops]
    neighbor_volumes = volume[starts] - volume[near], volume[far] - volume[stops]
    density = np.divide(neighbor_counts, np.clip(neighbor_volumes, 1e-30, None)).min(axis=0)
    gap_cells = cells[stops] - cells[starts]
    log_probability = -gap_cells * np.log1p(density * (volume[stops] - volume[starts]) / gap_cells)
    is_split = log_probability < _GAP_LOG_PROBABILITY
    is_split &= np.min(neighbor_counts, axis=0) >= _GAP_NEIGHBOR_COUNT
    return list(map(slice, [occupied[0], *stops[is_split]], [*starts[is_split], occupied[-1] + 1]))


def _fit_interval(
    centers: HostArray, counts: HostArray, volumes: HostArray, cell_counts: HostArray
) -> HostArray:
    """Return the counts of the model with the lowest penalised deviance."""
    from scipy.interpolate import BSpline

    if len(counts) < 4:
        return counts
    # Rows are merged for the fit. Knots and rows are denser where the galaxies are.
    fractions = np.cumsum(counts) / counts.sum() + np.linspace(0, 1, len(counts))
    starts = np.unique(np.searchsorted(fractions, np.linspace(0, 2, 2 * _BIN_COUNT, False)))
    binned_counts, binned_volumes, binned_cells, moments = (
        np.add.reduceat(array, starts)
        for array in (counts, volumes, cell_counts, volumes * centers)
    )
    low, high = centers[[0, -1]]
    best_score, best_spline = math.inf, np.zeros_like
    for coefficient_count in _COEFFICIENT_COUNTS:
        degree = min(coefficient_count - 1, 3)
        span_count = coefficient_count - degree
        if span_count > max(min((high - low) / _MIN_KNOT_SPACING, counts.sum() / 10), 1):
            break
        inner = np.interp(np.arange(1, span_count) * 2 / span_count, fractions, centers)
        knots = np.concatenate([[low] * (degree + 1), inner, [high] * (degree + 1)])
        basis = BSpline(knots, np.eye(coefficient_count), degree)
        coefficients, deviance = _fit_log_density(
            basis(moments / binned_volumes), binned_counts, binned_volumes, binned_cells
        )
        if (score := deviance + _COEFFICIENT_PENALTY * coefficient_count) < best_score:
            best_score, best_spline = score, BSpline(knots, coefficients, degree)
    log_density = best_spline(centers)
    smooth_counts = volumes * np.exp(log_density - log_density.max())
    return smooth_counts * (counts.sum() / smooth_counts.sum())


def _fit_log_density(
    design: HostArray, counts: HostArray, volumes: HostArray, cell_counts: HostArray
) -> tuple[HostArray, float]:
    """Return the coefficients of the log density, and -2 ln L without its constant.

    The counts are negative binomial, with the variance mean + mean² / `cell_counts`.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    offsets, totals = np.log(volumes / cell_counts), counts + cell_counts

    def compute_loss(coefficients: HostArray) -> tuple[float, HostArray]:
        logits = design @ coefficients + offsets
        loss = totals @ np.logaddexp(0, logits) - counts @ logits
        return loss, design.T @ (totals * expit(logits) - counts)

    def compute_hessian(coefficients: HostArray) -> HostArray:
        logits = design @ coefficients + offsets
        return design.T * (totals * expit(logits) * expit(-logits)) @ design

    start = np.full(design.shape[1], math.log(counts.sum() / volumes.sum()))
    options = {"gtol": 1e-3, "maxiter": 100}
    result = minimize(
        compute_loss, start, method="trust-exact", jac=True, hess=compute_hessian, options=options
    )
    return result.x, 2 * float(result.fun)


class _Histogram:
    """Counts of values above -1 in bins of one width, which do not depend on the rows' order."""

    def __init__(self, bin_width: float) -> None:
        self.bin_width, self.low, self.high = bin_width, math.inf, -math.inf
        self._counts = np.zeros(0)

    def add_values(self, values: HostArray, weights: HostArray | None) -> None:
        low, high = get_value_range(values)
        self.low, self.high = min(self.low, low), max(self.high, high)
        bins = ((1 + values) / self.bin_width).astype(np.intp)
        counts = np.bincount(bins, weights, len(self._counts)).astype(np.float64)
        counts[: len(self._counts)] += self._counts
        self._counts = counts

    def get_bins(self) -> tuple[HostArray, HostArray]:
        """Return the edges and the counts of the bins from the lowest value to the highest."""
        first = int((1 + self.low) / self.bin_width)
        edges = np.arange(first, len(self._counts) + 1) * self.bin_width - 1
        return edges, self._counts[first:].clip(0)

    def build_quantile_table(self, counts: HostArray | None = None) -> tuple[HostArray, HostArray]:
        """Return cumulative fractions and their values, for these counts or other `counts`."""
        edges, bin_counts = self.get_bins()
        cumulative = np.append(0, np.cumsum(bin_counts if counts is None else counts))
        return cumulative / cumulative[-1], edges.clip(self.low, self.high)


class RedshiftDistribution(NamedTuple):
    """A smooth n(z) of one `column`. The other column differs from it by a Doppler shift."""

    column: str
    quantile_table: tuple[HostArray, HostArray]
    doppler_table: tuple[HostArray, HostArray] | None

    def draw_redshifts(self, counters: HostArray, seed: int) -> Chunk:
        """Return the redshift columns of the randoms with these consecutive `counters`."""
        # The golden-ratio sequence samples n(z) with almost no shot noise.
        offset = RandomStream(seed, "random redshift").draw_uniform(np.arange(1))
        redshift = np.interp((offset + counters * _GOLDEN_RATIO) % 1, *self.quantile_table)
        if self.doppler_table is None:
            return {self.column: redshift}
        fractions = RandomStream(seed, "random Doppler shift").draw_uniform(counters)
        factor = np.exp(np.interp(fractions, *self.doppler_table))
        if self.column == "redshift":
            return {"redshift": redshift, "redshift_obs": (1 + redshift) * factor - 1}
        return {"redshift": np.abs((1 + redshift) / factor - 1), "redshift_obs": redshift}


class RedshiftCounts:
    """Histograms of a catalogue's redshifts and Doppler shifts, accumulated from its chunks."""

    def __init__(self) -> None:
        self.total = 0
        self._cosmology: dict[str, Any] = _FIDUCIAL_COSMOLOGY
        self._redshifts: dict[str, _Histogram] = {}
        self._doppler_shifts = _Histogram(_DOPPLER_BIN_WIDTH)

    def add_catalog(self, catalog: Catalog, weights: HostArray | None = None) -> None:
        """Add the rows of `catalog`, with optional `weights`, to the histograms."""
        if not (names := [name for name in REDSHIFT_COLUMNS if name in catalog.columns]):
            raise InputError(f"{catalog.source} has no redshifts for randoms to match")
        self._cosmology = catalog.attrs.get("cosmology", self._cosmology)
        self.total += len(catalog)
        if len(catalog) == 0:
            return
        if weights is not None:  # scaled so that the shot noise of a sum is its square root
            weights = validate_array(weights, "the weights").astype(np.float64)
            if weights.sum() <= 0:
                raise InputError(f"the weights must have a positive sum, not {weights.sum():g}")
            weights = weights * (weights.sum() / (weights @ weights))
        columns = [validate_array(catalog[name], name).astype(np.float64) for name in names]
        for name, values in zip(names, columns, strict=True):
            if values.min() <= -1 or values.max() > MAX_REDSHIFT:
                raise InputError(f"{name} must lie between -1 and {MAX_REDSHIFT:g}")
            self._redshifts.setdefault(name, _Histogram(_REDSHIFT_BIN_WIDTH)).add_values(
                values, weights
            )
        if len(columns) == 2:
            shifts = np.log1p(columns[1]) - np.log1p(columns[0])
            self._doppler_shifts.add_values(shifts.clip(-0.99, 0.99), weights)

    def fit_distribution(self, sky_fraction: float) -> RedshiftDistribution:
        """Fit the n(z) of a sample that covers `sky_fraction` of the sky."""
        column, doppler_table = next(iter(self._redshifts)), None
        if len(self._redshifts) == 2:
            doppler_table = self._doppler_shifts.build_quantile_table()
            # The column that was cut has the sharp edges, and so the narrower range.
            cosmological, observed = (self._redshifts[name] for name in REDSHIFT_COLUMNS)
            margin = np.ptp(np.interp([0.16, 0.84], *doppler_table)) / 2
            if observed.high - observed.low < cosmological.high - cosmological.low - margin:
                column = "redshift_obs"
        edges, counts = (histogram := self._redshifts[column]).get_bins()
        if len(counts) > 1:
            edges = (edges - max(edges[-1] - MAX_REDSHIFT, 0)).clip(max=MAX_REDSHIFT)
            distances = compute_signed_distances(edges, Cosmology(**self._cosmology))
            counts = fit_radial_counts(distances, counts, 4 * math.pi * sky_fraction)
        return RedshiftDistribution(column, histogram.build_quantile_table(counts), doppler_table)


def _estimate_sky_fraction(ra: HostArray, dec: HostArray) -> float:
    """Return the approximate fraction of the sky that uniform points cover."""
    stride = 1 + len(ra) // 50_000
    pixels = np.unique(angles_to_pixels(ra[::stride], dec[::stride], nside := 1 << 20))
    max_pixel_count = max(len(pixels) // 8, 1)
    while len(pixels) > max_pixel_count and nside > 1:
        pixels, nside = np.unique(pixels // 4), nside // 2
    return len(pixels) / (12 * nside**2)


def assign_redshifts(randoms: Catalog, sample: Catalog, weights: HostArray | None) -> Catalog:
    """Return the angles of `randoms`, with redshifts from the smooth n(z) of `sample`."""
    (counts := RedshiftCounts()).add_catalog(sample, weights)
    distribution = counts.fit_distribution(_estimate_sky_fraction(randoms["ra"], randoms["dec"]))
    columns = {n: randoms[n] for n in randoms if n not in ("position", *REDSHIFT_COLUMNS)}
    return replace(
        randoms, columns=columns | distribution.draw_redshifts(np.arange(len(randoms)), 0)
    )


def iter_random_angles(footprint: Footprint, count: int, seed: int) -> Iterator[Catalog]:
    """Yield ``ra`` and ``dec`` of `count` uniform points in `footprint`, in at least one chunk."""
    # Rejection sampling from pixels, which have equal areas and are on average well covered.
    nside = min(footprint.find_nside(16), footprint.nside)
    while len(pixels := footprint.list_pixels(nside)[0]) > 4 * footprint.fraction * 12 * nside**2:
        nside *= 2
    child_count = (MAX_NSIDE // nside) ** 2
    pixel_stream = RandomStream(seed, "random pixel")
    point_stream = RandomStream(seed, "random point")
    trial_count, remaining = 0, count
    while remaining or not trial_count:
        counters = np.arange(
            trial_count, trial_count := trial_count + min(_CHUNK_SIZE, 2 * remaining + 100)
        )
        indices = (pixel_stream.draw_uniform(counters) * len(pixels)).astype(np.intp)
        cells = pixels[indices] * child_count
        cells += (point_stream.draw_bits(counters) % np.uint64(child_count)).astype(np.int64)
        ra, dec = hpgeom.pixel_to_angle(MAX_NSIDE, cells)
        accepted = np.flatnonzero(footprint.contains(compute_unit_vectors(ra, dec)))[:remaining]
        remaining -= len(accepted)
        attrs: dict[str, Any] = {"kind": "randoms", "seed": seed, "footprint": str(footprint)}
        yield Catalog({"ra": ra[accepted], "dec": dec[accepted]}, attrs)


def iter_random_chunks(
    footprint: Footprint, counts: RedshiftCounts, count: int, seed: int
) -> Iterator[Catalog]:
    """Yield `count` randoms in `footprint` with the n(z) of `counts`, in at least one chunk."""
    count = validate_integer(count, "the number of randoms", 0)
    seed = validate_integer(seed, "the seed", 0)
    if count and not counts.total:
        raise InputError("an empty catalogue has no n(z) for randoms to match")
    distribution, stop = counts.fit_distribution(footprint.fraction) if counts.total else None, 0
    for angles in iter_random_angles(footprint, count, seed):
        rows = np.arange(stop, stop := stop + len(angles))
        redshifts = distribution.draw_redshifts(rows, seed) if distribution else {}
        yield replace(angles, columns=angles.columns | redshifts)


def make_randoms(catalog: Catalog, footprint: Footprint, count: int, *, seed: int = 0) -> Catalog:
    """Return `count` unclustered points that follow a smooth fit to the n(z) of `catalog`.

    The points are uniform within `footprint`, which comes from `parse_footprint`. Their columns are
    ``ra`` and ``dec``, in degrees, and the redshift columns of `catalog`. `seed` determines them.
    """
    if not isinstance(footprint, Footprint):
        raise InputError(f"the footprint must come from parse_footprint, not be {footprint!r}")
    counts = RedshiftCounts()
    counts.add_catalog(catalog)
    chunks = list(iter_random_chunks(footprint, counts, count, seed))
    columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    return Catalog(columns, chunks[0].attrs)
