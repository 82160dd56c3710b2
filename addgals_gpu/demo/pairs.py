"""The halos of N-body runs, and of pairs with shared phases and a mass ratio of 8."""

from collections.abc import Iterator, Sequence

import numpy as np

from addgals_gpu.backend import CPU_BACKEND, Backend
from addgals_gpu.demo.particle_mesh import iter_snapshots, simulate_particles
from addgals_gpu.demo.tree_mesh import TreeMeshGravity
from addgals_gpu.pipeline.fof import find_groups
from addgals_gpu.simulation import Halos, Particles

_FINE_SPACING = 1000 / 2048  # in Mpc/h, for a particle mass of 9.2e9 Msun/h
_SOFTENING = 1 / 30  # in particle spacings

STEP_COUNT = 196
"""With half as many time steps, close encounters heat small halos, and a fifth of them are lost."""


def simulate_pair_halos(size: int, fine_size: int, seed: int, *, step_count: int = 25) -> Halos:
    """Return the groups of `size`³ particles, in the box of a fine run of `fine_size`³.

    Both runs of a pair have one force mesh, twice as fine as the finer lattice. A group of 25
    coarse particles is then about 3 cells wide.
    """
    box_size = fine_size * _FINE_SPACING
    particles = simulate_particles(
        particles_per_axis=size,
        box_size=box_size,
        step_count=step_count,
        seed=seed,
        mesh_size=2 * fine_size,
        noise_size=fine_size,
    )
    return find_groups(particles, grid_densities=True, tile_size=box_size, backend="cpu")


def tiny_pair(seed: int = 0) -> tuple[Halos, Halos]:
    """Return the groups of 40³ and of 80³ particles for `seed`. This takes a few seconds."""
    low, high = (simulate_pair_halos(size, 80, seed, step_count=10) for size in (40, 80))
    return low, high


def iter_resolved_snapshots(
    size: int,
    fine_size: int,
    seed: int,
    *,
    redshifts: Sequence[float] = (0.0,),
    step_count: int = STEP_COUNT,
    backend: Backend = CPU_BACKEND,
) -> Iterator[Particles]:
    """Yield `size`³ particles at the steps nearest to `redshifts`, with a short-range force.

    The box is that of a fine run of `fine_size`³, which has the same phases for one `seed`. As in a
    production run, the softening is a fixed fraction of each run's own particle spacing.
    """
    scale_factors = np.linspace(0.02, 1, 2 * step_count + 1)
    steps = {int(np.abs(scale_factors[::2] - 1 / (1 + z)).argmin()) for z in redshifts}
    return iter_snapshots(
        size,
        fine_size * _FINE_SPACING,
        scale_factors,
        steps,
        seed=seed,
        mesh_size=2 * size,
        noise_size=fine_size,
        gravity=TreeMeshGravity(2 * size, 2 * _SOFTENING, backend),
    )
