"""The HADRON baseline: halo masses sampled by environment (Forero-Sánchez et al., section 4.2).

It follows that section's description of the method of Zhao et al. (2015), not their code. The
binning and the exclusion mass are our choices.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.fft
from scipy.spatial import KDTree

from addgals_gpu.arrays import argsort_stable
from addgals_gpu.backend import Backend, HostArray, to_host
from addgals_gpu.correction.compatibility import (
    get_header_value,
    validate_same_epoch,
    validate_same_value,
)
from addgals_gpu.errors import InputError
from addgals_gpu.halos.fof import friends_of_friends
from addgals_gpu.simulation import Halos, SnapshotReader, validate_snapshot
from addgals_gpu.stats.fourier import compute_mode_numbers, use_fft_threads

KNOT = 3  # the web type is the number of positive tidal eigenvalues: void, sheet, filament, knot
EXCLUSION_MASS = 1e13  # in Msun/h

_CELL_SIZE, _MAX_MESH_SIZE = 4, 512  # as in the paper; in low-resolution particle spacings
_KNOT_BIN_COUNT, _MAX_EXCLUSION_ROUNDS = 4, 50
_PARTICLE_CHUNK_SIZE = 1 << 24


class Environment(NamedTuple):
    """The properties of the mesh node nearest to each halo."""

    density: HostArray  # over the mean
    web_type: HostArray
    knot_mass: HostArray  # the sum of `density` over the connected knot nodes; 0 outside knots


def measure_environment(
    halos: Halos, sources: SnapshotReader | Halos, spacing: float, backend: Backend
) -> Environment:
    """Return the environment of `halos` in the cloud-in-cell mass density of `sources`.

    `spacing` is that of the low-resolution particles in Mpc/h, and sets the size of a cell.
    """
    box_size = get_header_value(halos, "box_size")
    size = 2 * round(float(np.clip(box_size / (_CELL_SIZE * spacing), 4, _MAX_MESH_SIZE)) / 2)
    chunks: Iterable[tuple[HostArray, HostArray | None]]
    if isinstance(sources, Halos):
        chunks = [(sources.position, sources.mass / np.float64(sources.mass.max()))]
    else:
        chunks = (
            (c.position, None) for c in sources.chunks(_PARTICLE_CHUNK_SIZE, velocities=False)
        )
    density = np.zeros((size,) * 3, np.float32)
    paint_mesh = backend.load_kernels("painting").paint_mesh
    for chunk in chunks:
        arrays = (None if a is None else backend.asarray(np.ascontiguousarray(a)) for a in chunk)
        density += to_host(paint_mesh(*arrays, box_size, size, 2, 0.0))
    density /= density.mean(dtype=np.float64)
    web_type, knot_mass = classify_web(density), np.zeros_like(density)
    if (is_knot := web_type == KNOT).any():
        points = np.argwhere(is_knot).astype(np.float32)
        labels = friends_of_friends(points, 1.1, box_size=size, backend=backend)  # shared faces
        knot_mass[is_knot] = np.bincount(labels, density[is_knot])[labels]
    nodes = tuple(np.rint(halos.position.T * (size / box_size)).astype(np.int64) % size)
    return Environment(density[nodes], web_type[nodes], knot_mass[nodes])


def classify_web(density: HostArray) -> HostArray:
    """Count the positive eigenvalues of the tidal tensor at each node of a periodic `density`."""
    k = [numbers.astype(np.float32) for numbers in compute_mode_numbers(len(density))]
    with use_fft_threads():
        potential = scipy.fft.rfftn(density) / np.maximum(k[0] ** 2 + k[1] ** 2 + k[2] ** 2, 1)
        tensor = [
            scipy.fft.irfftn(potential * (k[i] * k[j]), density.shape)
            for i, j in [(0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2)]
        ]
    web_type = np.empty(density.shape, np.int8)
    for plane, (xx, yy, zz, xy, xz, yz) in enumerate(zip(*tensor, strict=True)):
        # The eigenvalues are real, so Descartes' rule of signs counts the positive ones exactly.
        minors = xx * yy + xx * zz + yy * zz - xy**2 - xz**2 - yz**2
        determinant = xx * yy * zz + 2 * xy * xz * yz - xx * yz**2 - yy * xz**2 - zz * xy**2
        signs = np.array([np.ones_like(xx), xx + yy + zz, minors, determinant]) > 0
        web_type[plane] = (signs[1:] == signs[:-1]).sum(axis=0)
    return web_type


def measure_particle_environment(
    halos: Halos, particles: SnapshotReader, spacing: float, backend: Backend
) -> Environment:
    """Return `measure_environment`, but reject `particles` of another simulation than `halos`."""
    validate_snapshot(particles)
    box_size = get_header_value(halos, "box_size")
    validate_same_value("box size", particles, particles.box_size, halos, box_size, 1e-4 * box_size)
    validate_same_epoch(particles, halos)
    environment = measure_environment(halos, particles, spacing, backend)
    heaviest = argsort_stable(-halos.mass)[: max(len(halos) // 20, 10)]
    if (density := np.median(environment.density[heaviest])) < 1.2:
        raise InputError(
            f"the median density of {particles.source} at the {len(heaviest):,} heaviest halos of "
            f"{halos.source} is {density:.2g} times the mean: they must be of the same simulation"
        )
    return environment


def _assign_classes(environment: Environment, reference: Environment) -> HostArray:
    """Bin `environment` by web type and by quantiles of the `reference`'s knot mass and density."""

    def assign_bins(values: HostArray, sample: HostArray, bin_count: int) -> HostArray:
        quantiles = np.arange(1, bin_count) / bin_count
        return np.searchsorted(np.quantile(sample, quantiles) if len(sample) else [], values)

    bin_count = round(len(reference.density) ** 0.5)
    knot_masses = reference.knot_mass[reference.web_type == KNOT]
    knot_bins = assign_bins(environment.knot_mass, knot_masses, _KNOT_BIN_COUNT)
    density_bins = assign_bins(environment.density, reference.density, bin_count)
    return (environment.web_type + knot_bins) * bin_count + density_bins


def _rank_within_classes(classes: HostArray) -> HostArray:
    """Return, for each row, the number of earlier rows with the same value in `classes`."""
    order, counts = argsort_stable(classes), np.bincount(classes)
    ranks = np.empty(len(classes), np.int64)
    ranks[order] = np.arange(len(classes)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def _select_nearest_distinct(values: HostArray, targets: HostArray) -> HostArray:
    """Return distinct indices of `values`: for each of `targets`, the next unused larger one."""
    order, target_order = argsort_stable(values), argsort_stable(targets)
    ranks, result = np.arange(len(targets)), np.empty(len(targets), np.int64)
    offsets = np.maximum.accumulate(np.searchsorted(values[order], targets[target_order]) - ranks)
    result[target_order] = order[offsets.clip(max=len(values) - len(targets)) + ranks]
    return result


def assign_hadron_masses(
    low: Halos, high: Halos, low_environment: Environment, high_environment: Environment, seed: int
) -> Halos:
    """Give the masses of `high` to halos of `low` in the same environment, and drop the others.

    From the heaviest down, each mass goes to a random free halo of its class. If none is left, it
    goes to a free halo of similar density. The result is in descending order of mass.
    """
    rng, count = np.random.default_rng(seed), min(len(low), len(high))
    donors, hosts = argsort_stable(-high.mass)[:count], rng.permutation(len(low))
    low_classes = _assign_classes(low_environment, high_environment)
    classes = _assign_classes(high_environment, high_environment)[donors], low_classes[hosts]
    donor_keys, host_keys = (c * len(low) + _rank_within_classes(c) for c in classes)
    _, donor_rows, host_rows = np.intersect1d(donor_keys, host_keys, True, return_indices=True)
    assigned = np.full(count, -1)
    assigned[donor_rows] = hosts[host_rows]
    free_hosts, remaining = np.delete(hosts, host_rows), np.flatnonzero(assigned < 0)
    nearest = _select_nearest_distinct(
        low_environment.density[free_hosts], high_environment.density[donors[remaining]]
    )
    assigned[remaining] = free_hosts[nearest]
    heavy = high.position[donors[high.mass[donors] >= EXCLUSION_MASS]]
    if 1 < len(heavy) < count:
        _separate_heavy_halos(assigned, low, low_classes, heavy, rng)
    return replace(low[assigned], mass=high.mass[donors], radius=None)


def _separate_heavy_halos(
    assigned: HostArray, low: Halos, classes: HostArray, heavy: HostArray, rng: np.random.Generator
) -> None:
    """Swap rows of `assigned` until its first halos are as far apart as the positions `heavy`.

    The lighter halo of a close pair swaps with a halo below `EXCLUSION_MASS` of the same class.
    Each round admits more halos of adjacent `classes`, in case the class has no usable one.
    """
    box_size, heavy_count = get_header_value(low, "box_size"), len(heavy)

    def build_tree(position: HostArray) -> KDTree:
        return KDTree(position.astype(np.float64) % box_size, boxsize=box_size)

    tree = build_tree(heavy)
    min_separation = tree.query(tree.data, 2)[0][:, 1].min()
    light_rows = heavy_count + argsort_stable(classes[assigned[heavy_count:]])
    light_classes = classes[assigned[light_rows]]
    for margin in range(1, _MAX_EXCLUSION_ROUNDS + 1):
        tree = build_tree(low.position[assigned[:heavy_count]])
        rows = np.unique(tree.query_pairs(min_separation, output_type="ndarray")[:, 1])
        if len(rows) == 0:
            return
        starts, stops = np.searchsorted(light_classes, classes[assigned[rows]] + [[0], [1]])
        draws = rng.integers(starts - margin, stops + margin).clip(0, len(light_rows) - 1)
        partners, first = np.unique(light_rows[draws], return_index=True)
        assigned[rows[first]], assigned[partners] = assigned[partners], assigned[rows[first]]
