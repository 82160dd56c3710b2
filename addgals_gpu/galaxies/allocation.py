"""Expected galaxy counts for each tile and redshift slice.

A tile's expected count at each magnitude and key is the domain's count, times the tile's fraction
of the particles with that key. This replaces eq. 5 of Wechsler et al., and makes the statistics of
a catalogue independent of the tiles.

On a lightcone, galaxies per particle are computed from a smooth fit to the particles and hosts as
a function of epoch. Using each slice's own counts would give every slice the mean number of
galaxies, and erase the radial modes.
"""

from typing import NamedTuple

import numpy as np

from addgals_gpu.backend import Array, HostArray, get_array_backend, to_host
from addgals_gpu.galaxies.config import PopulateConfig
from addgals_gpu.model.centrals import NonCentralCounts, compute_central_counts
from addgals_gpu.model.environment import Environment, GalaxyDemand
from addgals_gpu.random import RandomStream

_DEGREE_THRESHOLDS = 0.02, 0.2, 0.6  # ranges of ln(1 + z) from which the polynomial gains a degree
_PRIOR_WIDTH, _STEPPED_PRIOR_WIDTH = 3.0, 100.0  # of the polynomial's coefficients
_NEWTON_STEPS = 30
_MASS_BIN_WIDTH = 0.2  # dex
_HOST_SAMPLE_SIZE = 1000  # hosts in each mass bin that represent those of a slice


class HostSample(NamedTuple):
    """The resolved hosts of a volume."""

    mass: HostArray
    r_delta: HostArray
    weights: HostArray | None = None  # how many halos each row represents; None is one


class FittedCounts(NamedTuple):
    """Galaxy counts by magnitude and key that exceed the particle count of no key bin."""

    counts: HostArray
    moved: float  # galaxies that were moved to another bin
    moved_far: float  # those of `moved` whose new bin is not a close match


class Epochs(NamedTuple):
    """The redshift at which the particles of each slice were written."""

    redshifts: HostArray
    stepped: bool  # whether they are the redshifts of snapshots, which can differ abruptly


def create_generator(seed: int, purpose: str, tile: int = 0) -> np.random.Generator:
    """Create a generator for the few draws that are made sequentially, on the host."""
    return np.random.default_rng(RandomStream(seed, purpose, tile).draw_bits(np.arange(2)))


def count_keys(keys: Array, edges: HostArray) -> HostArray:
    """Return the histogram of `keys`: classes, or float32 between `edges` with open outer bins."""
    backend = get_array_backend(keys)
    xp, bin_count = backend.xp, len(edges) - 1
    if keys.dtype.kind == "u":
        chunks = backend.map_chunks(
            lambda rows: xp.bincount(keys[rows].astype(np.int64), minlength=bin_count), len(keys)
        )
        return to_host(sum(chunks))
    # A vectorised sort is several times faster than a binary search for each key.
    stops = xp.searchsorted(xp.sort(keys), backend.asarray(edges[1:-1].astype(np.float32)))
    return np.diff(to_host(stops), prepend=0, append=len(keys))


def compute_non_central_counts(
    config: PopulateConfig,
    mag_edges: HostArray,
    galaxy_counts: HostArray,
    key_counts: HostArray,
    redshift: float,
    hosts: HostSample,
) -> NonCentralCounts:
    """Return expected counts by magnitude and key: `galaxy_counts` minus the centrals of `hosts`.

    `galaxy_counts` are in the bins of `mag_edges`, and `key_counts` are the volume's particles.
    """
    model = config.model
    mean = model.compute_central_magnitude(hosts.mass, redshift)
    scatter = model.centrals.get_scatter(redshift)
    centrals = compute_central_counts(mean, scatter, hosts.r_delta, mag_edges, hosts.weights)
    shift = model.luminosity_function.compute_shift(redshift)
    demand = GalaxyDemand(
        mag_edges, galaxy_counts, centrals, key_counts, redshift, shift, config.min_halo_mass
    )
    return config.environment.compute_non_central_counts(demand)


def _find_nearest_bins(is_usable: HostArray) -> HostArray:
    """Return, for each bin, the index of the nearest bin for which `is_usable` is true."""
    bins = np.flatnonzero(is_usable)
    return bins[np.searchsorted((bins[1:] + bins[:-1]) / 2, np.arange(len(is_usable)))]


def fit_to_key_counts(
    counts: HostArray, key_counts: HostArray, environment: Environment
) -> FittedCounts:
    """Move the `counts` that exceed `key_counts` to the nearest free bin, brightest first.

    In a box of one tile the matching does this. One of several tiles cannot, because it has only
    its own particles.
    """
    centres = (environment.key_edges[1:] + environment.key_edges[:-1]) / 2
    capacity, fitted = key_counts.astype(np.float64), np.zeros_like(counts)
    bins, moved, moved_far = np.arange(len(key_counts)), 0.0, 0.0
    is_usable, target, is_far = np.zeros(len(bins), bool), bins, bins < 0
    for remaining, row in zip(counts, fitted, strict=True):
        while remaining.any() and capacity.any():
            if not np.array_equal(is_usable, is_usable := capacity > 0):
                target = _find_nearest_bins(is_usable)
                is_far = ~environment.is_close_match(centres[target], centres)
            requested = np.bincount(target, remaining, len(bins))
            granted = np.minimum(requested, capacity)
            fraction = np.ones(len(bins))
            np.divide(granted, requested, out=fraction, where=requested > capacity)
            assigned = remaining * fraction[target]
            moved += assigned[target != bins].sum()
            moved_far += assigned[is_far].sum()
            row += granted
            capacity, remaining = capacity - granted, remaining - assigned
    return FittedCounts(fitted, float(moved), float(moved_far))


def compute_tile_counts(
    counts: HostArray, tile_key_counts: HostArray, key_counts: HostArray
) -> HostArray:
    """Scale a domain's galaxy `counts` by a tile's fraction of the particles in each key bin."""
    ones = np.ones(len(key_counts))
    return counts * np.divide(tile_key_counts, key_counts, out=ones, where=key_counts > 0)


def draw_tile_galaxy_counts(
    total_count: int, expected_counts: HostArray, particle_counts: HostArray, seed: int
) -> list[int]:
    """Distribute `total_count` galaxies among tiles multinomially, as if drawn in one domain.

    Rounding the `expected_counts` would remove the shot noise from the largest scales, and lose
    galaxies that are rarer than one per tile. No tile receives more than its `particle_counts`.
    """
    rng, counts = create_generator(seed, "tiles"), []
    remaining_counts, capacity = np.cumsum(expected_counts[::-1])[::-1], int(particle_counts.sum())
    for expected, remaining, particle_count in zip(
        expected_counts, remaining_counts, particle_counts.tolist(), strict=True
    ):
        capacity -= particle_count
        drawn = int(rng.binomial(total_count, min(expected / remaining, 1))) if expected > 0 else 0
        counts.append(min(max(drawn, total_count - capacity), particle_count))
        total_count -= counts[-1]
    return counts


def fit_smooth_rates(
    counts: HostArray, particle_counts: HostArray, epochs: Epochs, per_sample: float = 1
) -> HostArray:
    """Fit `counts` (slices, bins) per particle, with each logarithm a polynomial in ln(1 + z).

    It is a Poisson fit, so each bin retains its total. `per_sample` counts make one independent
    sample.
    """
    x = np.log1p(epochs.redshifts)
    sampled = x[particle_counts > 0]
    degree = int(np.searchsorted(_DEGREE_THRESHOLDS, np.ptp(sampled)))
    degree = min(degree, len(np.unique(sampled)) - 1)
    design = np.vander(x - np.average(x, weights=particle_counts), degree + 1, increasing=True)
    bins = np.flatnonzero(counts.any(axis=0))
    observed, exposure = counts[:, bins] / per_sample, particle_counts[:, None] / per_sample
    prior_width = _STEPPED_PRIOR_WIDTH if epochs.stepped else _PRIOR_WIDTH
    precision = np.append(0, np.full(degree, prior_width**-2))
    terms = np.zeros((len(bins), degree + 1))
    terms[:, 0] = np.log(observed.sum(axis=0) / exposure.sum())
    for _ in range(_NEWTON_STEPS):
        expected = exposure * np.exp(design @ terms.T)
        gradient = (observed - expected).T @ design - precision * terms
        curvature = np.einsum("sb,si,sj->bij", expected, design, design) + np.diag(precision)
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        terms += step / np.maximum(np.abs(design @ step.T).max(axis=0, initial=0), 1)[:, None]
    rates = np.zeros(counts.shape)
    rates[:, bins] = np.exp(design @ terms.T)
    return rates


def select_host_samples(
    mass: HostArray,
    distance: HostArray,
    slice_edges: HostArray,
    particle_counts: HostArray,
    epochs: Epochs,
) -> list[tuple[HostArray, HostArray]]:
    """Return, for each slice, the rows of representative hosts and their weights per particle."""
    order = np.argsort(distance, kind="stable")
    mass_bins = np.floor(np.log10(mass[order]) / _MASS_BIN_WIDTH)
    groups = [order[mass_bins == mass_bin] for mass_bin in np.unique(mass_bins)]
    counts = np.zeros((len(particle_counts), len(groups)))
    for column, rows in zip(counts.T, groups, strict=True):
        slice_indices = np.searchsorted(slice_edges[1:-1], distance[rows])
        column += np.bincount(slice_indices, minlength=len(column))
    rates, samples = fit_smooth_rates(counts, particle_counts, epochs), []
    for rate, middles in zip(rates, counts.cumsum(axis=0) - counts / 2, strict=True):
        selected = []
        for middle, rows in zip(middles, groups, strict=True):
            last_start = max(len(rows) - _HOST_SAMPLE_SIZE, 0)
            start = int(np.clip(middle - _HOST_SAMPLE_SIZE / 2, 0, last_start))
            selected.append(rows[start : start + _HOST_SAMPLE_SIZE])
        sizes = np.array([len(rows) for rows in selected], int)
        samples.append((np.concatenate([order[:0], *selected]), np.repeat(rate / sizes, sizes)))
    return samples
