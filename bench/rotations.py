"""Measure what rotating the box removes from a lightcone, and the clustering lost at its seams."""

import argparse
import math
from pathlib import Path

import numpy as np
from scipy import stats
from scipy.spatial import KDTree

import addgals_gpu as ag
from addgals_gpu.backend import HostArray
from addgals_gpu.demo.particle_mesh import simulate_particles
from addgals_gpu.halos.anchors import HostSpheres
from addgals_gpu.halos.masses import select_hosts
from addgals_gpu.sky.coordinates import compute_angles, compute_radii
from addgals_gpu.sky.footprints import SkyRange
from addgals_gpu.sky.regions import Region
from addgals_gpu.sky.replication import Replication, Shell
from addgals_gpu.sky.transforms import Realization
from bench.tools import select_size, start_table, subsample_particles

_DIRECTIONS = {"an axis": (0.0, 0.0), "RA 23°, Dec 34°": (23.0, 34.0)}
_SLAB_COUNT, _BINS_PER_SLAB = 16, 16  # a slab is one box size deep
_FIELD_SIZE, _PIXELS_PER_AXIS = 2.0, 12  # degrees
_SEPARATIONS = np.array([0.1, 0.3, 1, 3, 10])  # Mpc/h


def _place_particles(
    particles: ag.Particles,
    spheres: HostSpheres | None,
    region: Region,
    seed: int,
    is_rotated: bool,
) -> tuple[HostArray, HostArray]:
    """Return the rows and lightcone positions of `particles`, for a random observer."""
    observer = np.random.default_rng(seed).uniform(0, particles.box_size, 3)
    realization = Realization(observer, seed if is_rotated else None)
    shell = Shell(-math.inf, math.inf, 0)
    replication = Replication(region, shell, particles.box_size, realization)
    if spheres is not None:
        replication.compute_anchors = spheres.compute_anchors
    _, rows, position, _ = zip(*replication.place_copies(particles.position), strict=True)
    return np.concatenate(rows), np.concatenate(position)


def _measure_field(
    particles: ag.Particles,
    spheres: HostSpheres,
    center: tuple[float, float],
    seed: int,
    is_rotated: bool,
) -> tuple[HostArray, HostArray]:
    """Return the overdensity of a field by radial bin and pixel, and the bins' edges."""
    box, (ra, dec), half = particles.box_size, center, _FIELD_SIZE / 2
    width = half / math.cos(math.radians(dec))
    footprint = SkyRange((ra - width, ra + width), (dec - half, dec + half))
    edges = box * np.linspace(1, _SLAB_COUNT + 1, _SLAB_COUNT * _BINS_PER_SLAB + 1)
    region = Region(footprint, edges[0], edges[-1])
    _, position = _place_particles(particles, spheres, region, seed, is_rotated)
    (point_ra, point_dec), sines = compute_angles(position), np.sin(np.radians(footprint.dec))
    points = compute_radii(position), (point_ra - ra + 180) % 360, np.sin(np.radians(point_dec))
    bounds = (180 - width, 180 + width), sines
    pixel_edges = [np.linspace(low, high, _PIXELS_PER_AXIS + 1) for low, high in bounds]
    counts = np.histogramdd(points, [edges, *pixel_edges])[0].reshape(len(edges) - 1, -1)
    volumes = 4 / 3 * np.pi * np.diff(edges**3) * footprint.fraction / counts.shape[1]
    return counts / (volumes[:, None] * len(particles) / box**3) - 1, edges


def _format_mean(values: HostArray) -> str:
    return f"{np.mean(values):.3f} ± {stats.sem(values):.3f}"


def _measure_repeats(particles: ag.Particles, spheres: HostSpheres, seed_count: int) -> None:
    """Print the variance of convergence over that of independent slabs, and the period of n(z)."""
    rows, slab_variances = [], []
    for name, center in _DIRECTIONS.items():
        for is_rotated in False, True:
            variances, correlations = [], []
            for seed in range(seed_count):
                delta, edges = _measure_field(particles, spheres, center, seed, is_rotated)
                distance = (edges[1:] + edges[:-1]) / 2
                kappa = delta * (distance * (1 - distance / edges[-1]))[:, None]
                slabs = kappa.reshape(_SLAB_COUNT, _BINS_PER_SLAB, -1).sum(axis=1)
                variances.append(np.mean(slabs.sum(axis=0) ** 2))
                if not is_rotated and any(center):  # without the covariance between slabs
                    slab_variances.append(np.mean(slabs**2, axis=1).sum())
                radial = delta.mean(axis=1)
                pair = radial[_BINS_PER_SLAB:], radial[:-_BINS_PER_SLAB]
                correlations.append(np.corrcoef(*pair)[0, 1])
            rows.append((name, "yes" if is_rotated else "no", variances, correlations))
    headings = "variance of κ over independent slabs", "correlation of n(z) one box apart"
    add_row = start_table("Repeats along the line of sight", ["direction", "rotations", *headings])
    for name, label, variances, correlations in rows:
        ratios = np.array(variances) / np.mean(slab_variances)
        add_row(name, label, _format_mean(ratios), _format_mean(np.array(correlations)))


def _measure_seams(particles: ag.Particles, spheres: HostSpheres, seed_count: int) -> None:
    """Print ξ(r) around the particles of one box size of depth, over theirs in the periodic box."""
    box, footprint = particles.box_size, SkyRange((0, 30), (-15, 15))
    particles = subsample_particles(
        particles, min(len(particles), select_size(1 << 16, tiny=1 << 11))
    )
    region = Region(footprint, 1.5 * box, 2.5 * box, _SEPARATIONS[-1])
    tree = KDTree(particles.position, boxsize=box)
    counts = [tree.query_ball_point(tree.data, r, return_length=True) for r in _SEPARATIONS]
    uniform = 4 / 3 * np.pi * np.diff(_SEPARATIONS**3) * len(particles) / box**3
    box_excess = np.diff(counts, axis=0).T - uniform
    bins = [f"{_SEPARATIONS[i]:g} to {_SEPARATIONS[i + 1]:g} Mpc/h" for i in range(len(uniform))]
    add_row = start_table("ξ(r) with seams, over that of the box", ["a seam cuts", *bins])
    for label, anchors in ("around hosts", spheres), ("by position", None):
        ratios = []
        for seed in range(seed_count):
            rows, position = _place_particles(particles, anchors, region, seed, is_rotated=True)
            is_core = region.contains(position)
            pairs = KDTree(position[is_core]).count_neighbors(KDTree(position), _SEPARATIONS)
            excess = np.diff(pairs) - uniform * is_core.sum()
            ratios.append(excess / box_excess[rows[is_core]].sum(axis=0))
        add_row(label, *map(_format_mean, np.transpose(ratios)))


def main() -> None:
    """Print both tables, for the given snapshot or for a small particle-mesh run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=Path, nargs=2, metavar=("SNAPSHOT", "HALOS"))
    parser.add_argument("--seeds", type=int, default=select_size(20, tiny=2))
    arguments = parser.parse_args()
    if arguments.files:
        particles = ag.read_particles(arguments.files[0])
        halos = ag.read_halos(arguments.files[1], particles=particles)
    else:
        size = select_size(64, tiny=16)
        particles = simulate_particles(particles_per_axis=size, box_size=64.0)
        halos = ag.find_groups(particles)
    hosts = select_hosts(halos, "vir")
    assert hosts.radius is not None
    spheres = HostSpheres(hosts.position, hosts.radius, particles.box_size)
    _measure_repeats(particles, spheres, arguments.seeds)
    _measure_seams(particles, spheres, max(arguments.seeds // 3, 2))


if __name__ == "__main__":
    main()
