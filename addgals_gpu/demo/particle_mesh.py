"""A particle-mesh simulation from Zel'dovich initial conditions.

Lengths are in mesh cells and time is the scale factor. The steps follow the linear growth exactly
(FastPM: Feng, Chu, Seljak & McDonald 2016), so that a few of them get the large scales right.
"""

import math
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
from scipy import fft

from addgals_gpu import progress
from addgals_gpu.arrays import wrap_positions
from addgals_gpu.backend import CPU_BACKEND, Array, HostArray, to_host
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.demo.gravity import compute_reciprocal, compute_wavenumbers, kick_and_drift
from addgals_gpu.demo.tree_mesh import TreeMeshGravity
from addgals_gpu.halos.masses import use_colossus_cosmology
from addgals_gpu.simulation import Particles
from addgals_gpu.stats.fourier import compute_mode_numbers, use_fft_threads

COSMOLOGY = Cosmology(Om0=0.286, h=0.7, Ob0=0.047)


def _draw_phases(size: int, noise_size: int, seed: int) -> HostArray:
    """Return the modes of `size`³ cells, of amplitude 1, from white noise on `noise_size`³."""
    noise = np.random.default_rng(seed).normal(size=(noise_size,) * 3).astype(np.float32)
    modes = fft.rfftn(noise)[tuple(compute_mode_numbers(size))]
    modes *= compute_reciprocal(np.abs(modes))
    return modes


def _draw_displacements(size: int, noise_size: int, box_size: float, seed: int) -> HostArray:
    """Return the z = 0 linear displacements of `size`³ particles in Mpc/h, at fixed amplitude."""
    squares = np.arange(1, (size // 2) ** 2)  # of the mode numbers below the Nyquist frequency
    k = 2 * math.pi / box_size * np.sqrt(squares)
    with use_colossus_cosmology(COSMOLOGY) as cosmology:
        amplitude = size**3 * np.sqrt(cosmology.matterPowerSpectrum(k) / box_size**3) / k**2
    x, y, z = (modes.astype(np.int32) ** 2 for modes in compute_mode_numbers(size))
    displacements = np.empty((size**3, 3), np.float32)
    with use_fft_threads():
        potential = _draw_phases(size, noise_size, seed)
        potential *= np.pad(amplitude, 1).astype(np.float32).take(x + y + z, mode="clip")
        for axis, k in enumerate(compute_wavenumbers(size)):
            displacements[:, axis] = fft.irfftn(1j * size / box_size * k * potential).ravel()
    return displacements


def iter_snapshots(
    size: int,
    box_size: float,
    scale_factors: HostArray,
    output_steps: Collection[int],
    *,
    seed: int,
    mesh_size: int,
    noise_size: int,
    gravity: TreeMeshGravity | None = None,
) -> Iterator[Particles]:
    """Evolve `size`³ particles in `box_size` Mpc/h, and yield them after each of `output_steps`.

    `scale_factors` are those of the full and half steps. Without `gravity` the force is the mesh's
    alone. Runs with one `seed` and one `noise_size` share their phases.
    """
    scale, last = scale_factors, len(scale_factors) - 1
    redshift = 1 / scale - 1
    with use_colossus_cosmology(COSMOLOGY) as cosmology:
        growth = cosmology.growthFactor(redshift)
        slope = -cosmology.growthFactor(redshift, derivative=1) / scale**2
    # The momentum a² dx/dt, over H0, of a unit displacement that grows linearly.
    growth_momentum = scale**3 * [COSMOLOGY.hubble_rate(z) / 100 for z in redshift] * slope

    cell_size = box_size / mesh_size
    momentum = _draw_displacements(size, noise_size, box_size, seed)
    position = momentum * float(growth[0] / cell_size)
    momentum *= float(growth_momentum[0] / cell_size)
    # All lattices start at one point, which keeps their particles off the nodes of the mesh.
    lattice = mesh_size * (np.arange(size) / size + 0.25 / noise_size)
    for axis, nodes in enumerate(np.ix_(lattice, lattice, lattice)):
        position.reshape(size, size, size, 3)[..., axis] += nodes
    for plane in position.reshape(size, -1):
        plane[:] = wrap_positions(plane, mesh_size)
    # Small cubes of the lattice touch only a few cache lines of the mesh.
    cube = math.gcd(size, 8)
    by_row, by_cube = (size // cube, cube) * 3, (size // cube,) * 3 + (cube,) * 3
    position = position.reshape(*by_row, 3).transpose(0, 2, 4, 1, 3, 5, 6).reshape(-1, 3)
    momentum = momentum.reshape(*by_row, 3).transpose(0, 2, 4, 1, 3, 5, 6).reshape(-1, 3)
    backend = CPU_BACKEND if gravity is None else gravity.backend
    position, momentum = backend.asarray(position), backend.asarray(momentum)
    move = partial(kick_and_drift, size=mesh_size) if gravity is None else gravity.kick_and_drift

    def restore_lattice_order(values: Array, unit: float) -> HostArray:
        rows = (values * unit).reshape(*by_cube, 3).transpose(0, 3, 1, 4, 2, 5, 6)
        return to_host(rows.reshape(-1, 3))

    with progress.track_step(f"Simulating {size}³ particles", last // 2 + 1) as advance:
        for step in range(0, last + 1, 2):
            before, after = max(step - 1, 0), min(step + 1, last)
            if step // 2 in output_steps:
                kick = (growth_momentum[step] - growth_momentum[before]) / growth[step]
                move(position, momentum, kick=kick, drift=0.0)
                before, wrapped = step, restore_lattice_order(position, cell_size)
                wrapped[wrapped >= box_size] = 0
                yield Particles(
                    position=wrapped,
                    velocity=restore_lattice_order(momentum, 100 * cell_size / float(scale[step])),
                    particle_mass=COSMOLOGY.mean_density * (box_size / size) ** 3,
                    box_size=box_size,
                    redshift=float(redshift[step]),
                    cosmology=COSMOLOGY,
                )
            if step < last:
                kick = (growth_momentum[after] - growth_momentum[before]) / growth[step]
                drift = (growth[step + 2] - growth[step]) / growth_momentum[after]
                move(position, momentum, kick=kick, drift=drift)
            advance(1)


def simulate_particles(
    *,
    particles_per_axis: int = 64,
    box_size: float = 50.0,
    step_count: int = 20,
    seed: int = 0,
    mesh_size: int | None = None,
    noise_size: int | None = None,
) -> Particles:
    """Evolve `particles_per_axis`³ particles in `box_size` Mpc/h from redshift 19 to 0.

    `mesh_size` is a multiple of `particles_per_axis`, by default twice that. Runs with one `seed`
    and one `noise_size`, by default `particles_per_axis`, share their phases.
    """
    size, scale_factors = particles_per_axis, np.linspace(0.05, 1, 2 * step_count + 1)
    meshes = {"mesh_size": mesh_size or 2 * size, "noise_size": noise_size or size}
    (particles,) = iter_snapshots(
        size, box_size, scale_factors, [step_count], seed=seed, gravity=None, **meshes
    )
    return particles
