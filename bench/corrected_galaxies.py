"""Galaxies on uncorrected and on corrected halos, against those of the high-resolution run."""

import itertools
import math

import numpy as np

import addgals_gpu as ag
from addgals_gpu import defaults
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.correction.model import Correction
from addgals_gpu.report.plots import format_mass_range
from addgals_gpu.stats.correlation import two_point
from addgals_gpu.stats.jackknife import Estimate, assign_box_regions, build_jackknife_stack
from bench.mesh_pairs import RESOLUTIONS, PairStore
from bench.pooling import compute_deviation, format_percent, pool_estimates
from bench.tools import select_size, start_table

_REGION_COUNT, _PI_MAX = 27, 10.0
_RESOLUTION_LIMIT = 1e12  # in Msun/h: 14 low-resolution or 108 high-resolution particles
_CENTRAL_LIMITS, _CLUSTERING_LIMIT = (-19, -20.5, -21), -20
_RP_EDGES = {"all": np.array([0.1, 0.3, 1, 3, 10]), "centrals": np.array([0.3, 1, 3, 10])}
_HOST_FACTORS = np.array([1, 2, 5, np.inf])  # the edges of host mass, over `min_halo_mass`
_SAMPLES = "uncorrected", "corrected", "high-resolution halos"


def _measure_mock(
    galaxies: ag.Catalog, min_halo_mass: float, backend: Backend
) -> dict[str, HostArray]:
    """Return the jackknife stack of each statistic of `galaxies`, by name."""
    position, is_central, magnitude = (galaxies[n] for n in ("position", "central", "mag_r"))
    box_size, host_mass = galaxies.attrs["box_size"], galaxies["halo_mass"]
    regions = assign_box_regions(position, box_size, _REGION_COUNT)

    def count_galaxies(mask: HostArray) -> HostArray:
        return build_jackknife_stack(np.bincount(regions, mask, _REGION_COUNT))

    stacks = {
        f"Centrals, M_r < {limit}": count_galaxies(is_central & (magnitude < limit))
        for limit in _CENTRAL_LIMITS
    }
    for lower, upper in itertools.pairwise(min_halo_mass * _HOST_FACTORS):
        is_member = (host_mass >= lower) & (host_mass < upper)
        occupation = count_galaxies(is_member) / count_galaxies(is_member & is_central).clip(1)
        stacks[f"Galaxies per central, {format_mass_range(lower, upper)}"] = occupation
    for name, edges in _RP_EDGES.items():
        points = position[(magnitude < _CLUSTERING_LIMIT) & (is_central | (name == "all"))]
        wp = two_point(
            points,
            edges,
            box_size=box_size,
            pi_max=_PI_MAX,
            jackknife=_REGION_COUNT,
            backend=backend,
        ).projected()
        for (lower, upper), stack in zip(itertools.pairwise(edges), wp.stack.T, strict=True):
            stacks[f"w_p of {name}, {lower:g} to {upper:g} Mpc/h"] = stack
    return stacks


def _measure_samples(
    store: PairStore, seed: int, model: Correction, min_halo_mass: float
) -> tuple[list[str], list[Estimate]]:
    """Return the statistics' names, and their sums over mocks: `_SAMPLES`, then the reference."""
    (low, high), backend = store.read_pair(seed, 0.0), store.backend
    coarse, fine = (store.read_particles(seed, name) for name in RESOLUTIONS)
    corrected = ag.correct_halos(model, low, backend=backend)
    mock_count, sums = select_size(math.ceil(512 / store.size), tiny=1), []
    for particles, halos in (coarse, low), (coarse, corrected), (coarse, high), (fine, high):
        mocks = []
        for mock_seed in range(seed * mock_count, (seed + 1) * mock_count):
            galaxies = ag.populate(
                particles, halos, min_halo_mass=min_halo_mass, seed=mock_seed, backend=backend
            )
            stacks = _measure_mock(galaxies, min_halo_mass, backend)
            mocks.append(np.column_stack(list(stacks.values())))
        sums.append(Estimate(np.sum(mocks, axis=0)))
    return list(stacks), sums


def _print_table(store: PairStore, models: dict[int, Correction], min_halo_mass: float) -> None:
    results = (_measure_samples(store, *item, min_halo_mass) for item in models.items())
    names, boxes = zip(*results, strict=True)
    *actual, expected = map(pool_estimates, zip(*boxes, strict=True))
    deviations = [compute_deviation(sample, expected) for sample in actual]
    title = f"Galaxies, min_halo_mass {min_halo_mass:g}: deviations from the high resolution in %"
    add_row = start_table(title, ["statistic", *_SAMPLES, "corrected minus uncorrected"])
    deviations.append(Estimate(deviations[1].stack - deviations[0].stack))
    for index, name in enumerate(names[0]):
        add_row(name, *(format_percent(d.value[index], d.error[index]) for d in deviations))


def print_galaxy_deviations(store: PairStore, models: dict[int, Correction]) -> None:
    """Populate the box of each seed in `models`, from the resolution limit and by default."""
    for min_halo_mass in select_size(
        (_RESOLUTION_LIMIT, defaults.MIN_HALO_MASS), tiny=(_RESOLUTION_LIMIT,)
    ):
        _print_table(store, models, min_halo_mass)
