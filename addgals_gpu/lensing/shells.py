"""Project the particles of a lightcone onto lens planes.

A particle at the distance χ has the weight (1 + z) / χ, which is divided between the planes at the
two edges of its shell, linearly in χ. The lensing efficiency 1 - χ / χ_s is also linear in χ, so
the two parts lens a source behind the shell exactly as the particle does, to first order.
"""

import logging
import math
from collections.abc import Generator, Iterator

import numpy as np

from addgals_gpu.backend import CPU_BACKEND, Array, HostArray, get_array_module
from addgals_gpu.lensing.field_grid import WEIGHT_UNIT
from addgals_gpu.lensing.plan import MatterSource, PlanePlan
from addgals_gpu.lensing.plane import CONVERGENCE_PER_MASS, Plane
from addgals_gpu.lensing.shell_particles import ShellParticles
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import RIGHT_ANGLE, SkyRange
from addgals_gpu.sky.regions import Region
from addgals_gpu.tiling.checkpoints import CheckpointStore

_NODE_CHUNK_SIZE = 1 << 16
_MASK_BUFFER_FRACTION = 0.95  # a mask's edge angles, which selected the buffer, can err by 4%
_MIN_COVERED_FRACTION = 0.75
_QUADRATURE = np.polynomial.legendre.leggauss(3)

_log = logging.getLogger(__name__)


class _Shell:
    """The weights of the particles of `source` in the shell `index`."""

    def __init__(self, plan: PlanePlan, source: MatterSource, index: int) -> None:
        edges = plan.edges[index : index + 2]
        self.near, self.far = edges.tolist()
        table = get_distance_table(source.reader.cosmology)
        # In curved space, the lightcone's Euclidean volume is rescaled to the true one.
        middle = edges.mean()
        curvature_factor = table.compute_transverse_distance(middle) / middle
        near_factor, far_factor = ((1 + table.compute_redshift(edges)) * curvature_factor).tolist()
        self._slope = 1 - near_factor / far_factor
        self.convergence_per_density = CONVERGENCE_PER_MASS * far_factor / self.far

    def compute_weights(self, distance: Array) -> Array:
        """Return the weights on the near and the far plane, which are 0 and 1 at the latter."""
        xp = get_array_module(distance)
        weights = xp.empty((len(distance), 2), distance.dtype)
        fraction = xp.clip((self.far - distance) * (1 / (self.far - self.near)), 0, 1)
        total = 1 - self._slope * fraction
        if not self.near:  # the far part, with its factor χ, is finite at the observer
            weights[:, 0], weights[:, 1] = 0, total
            return weights
        total *= self.far / distance
        weights[:, 0], weights[:, 1] = total * fraction, total * (1 - fraction)
        return weights

    def integrate_weights(self) -> HostArray:
        """Return the two sums of weights per steradian, for one particle per (Mpc/h)³."""
        points, weights = _QUADRATURE
        half_width = (self.far - self.near) / 2
        distance = self.near + half_width * (1 + points)
        return half_width * (weights * distance**2) @ self.compute_weights(distance)


def _tabulate_nodes(plan: PlanePlan, coverage: Region) -> tuple[Array, Array]:
    """Return each node's solid angle, and the distance to which `coverage` fills its whole window.

    A node that is only partly covered is left out. Its mean is then never estimated, so that no
    shape of the edge leaves a residual.
    """
    footprint, grid = coverage.footprint, plan.grid
    buffer = coverage.buffer * (1 if isinstance(footprint, SkyRange) else _MASK_BUFFER_FRACTION)
    solid_angles, depths = np.empty((2, grid.node_count), np.float32)

    def tabulate_chunk(rows: slice) -> None:
        directions, radii, solid_angles[rows] = grid.get_nodes(rows)
        depths[rows] = np.inf
        if footprint.is_full:
            return
        angles = footprint.compute_edge_angle(directions, radii)
        outside = np.flatnonzero(angles < radii)
        if buffer and not isinstance(footprint, SkyRange):  # a mask's bound was loose
            angles[outside] = footprint.compute_edge_angle(directions[outside])
        excess = np.clip(radii[outside] - angles[outside], 1e-12, RIGHT_ANGLE)
        depths[rows][outside] = buffer / np.sin(excess)

    CPU_BACKEND.map_chunks(
        tabulate_chunk, grid.node_count, chunk_size=_NODE_CHUNK_SIZE, parallel=True
    )
    area = solid_angles.sum(where=depths >= plan.region.far, dtype=np.float64)
    if (fraction := area / (4 * math.pi * plan.region.footprint.fraction)) < _MIN_COVERED_FRACTION:
        _log.warning(
            f"at a resolution of {plan.resolution:.3g} arcmin, only {fraction:.0%} of the "
            "footprint is far enough from the particles' edge to be projected; use a smaller "
            "--resolution (resolution), or a lightcone with a wider buffer"
        )
    return plan.backend.asarray(solid_angles), plan.backend.asarray(depths)


def _iter_sums(
    plan: PlanePlan, particles: ShellParticles, shells: dict[int, _Shell]
) -> Iterator[Array]:
    """Yield the sums of the weights of `particles` for each of `shells`, with shape (nodes, 2)."""
    backend, grid, source = plan.backend, plan.grid, particles.source

    def create_sums() -> Array:
        return backend.xp.zeros((grid.node_count, 2), np.int64)

    def deposit(sums: Array, index: int, position: Array) -> None:
        weights = backend.xp.empty((len(position), 2), np.float32)

        def weigh_chunk(rows: slice) -> None:
            x, y, z = position[rows].T
            weights[rows] = shells[index].compute_weights(backend.xp.sqrt(x * x + y * y + z * z))

        backend.map_chunks(weigh_chunk, len(position), parallel=True)
        grid.deposit(sums, position, weights, backend)

    for batch in plan.list_batches(source):
        if not (batch := range(max(batch.start, min(shells)), batch.stop)):
            continue
        if plan.holds_sums(source):
            pending = {index: create_sums() for index in batch}
            for index, position in particles.iter_unordered(batch):
                deposit(pending[index], index, position)
            yield from map(pending.pop, batch)
            continue
        for index, chunks in particles.iter_by_shell(batch):
            pending = {index: create_sums()}
            for position in chunks:
                deposit(pending[index], index, position)
            yield pending.pop(index)


def _iter_shell_masses(
    plan: PlanePlan, source: MatterSource, store: CheckpointStore, start: int
) -> Iterator[tuple[list[Array], HostArray]]:
    """Yield the masses and the means of each shell of `source`, from the index `start` on.

    Each has an entry for the near plane and one for the far plane. A mass is the integral of κ over
    a node, and a mean is the κ that was subtracted.
    """
    if not (shells := {i: _Shell(plan, source, i) for i in source.shells if i >= start}):
        return
    backend, node_count = plan.backend, plan.grid.node_count
    solid_angles, depths = _tabulate_nodes(plan, source.coverage)
    particles = ShellParticles(plan, source, store)

    def subtract_mean(shell: _Shell, sums: Array) -> tuple[list[Array], HostArray]:
        scale = shell.convergence_per_density
        means = scale * particles.mean_density * shell.integrate_weights()
        unit = scale * source.reader.particle_mass * WEIGHT_UNIT
        masses = [backend.xp.empty(node_count, np.float32) for _ in means]

        def convert_chunk(rows: slice) -> None:
            is_covered = depths[rows] >= shell.far
            for column, mean in enumerate(means.tolist()):
                values = sums[rows, column] * unit - solid_angles[rows] * mean
                masses[column][rows] = values * is_covered

        backend.map_chunks(convert_chunk, node_count, parallel=True)
        return masses, means

    yield from map(subtract_mean, shells.values(), _iter_sums(plan, particles, shells))


def iter_planes(plan: PlanePlan, store: CheckpointStore, start: int = 0) -> Generator[Plane]:
    """Yield the solved planes of `plan` in order of distance, from the index `start`.

    `store` receives the particles that wait for their plane, which are not checkpoints.
    """
    distances = plan.distances.tolist()
    bounds = [0.0, *((plan.distances[1:] + plan.distances[:-1]) / 2).tolist(), math.inf]
    shells = (
        shell for source in plan.sources for shell in _iter_shell_masses(plan, source, store, start)
    )
    (_, masses), (_, mean) = next(shells)
    for index in range(start, len(distances)):
        # The last plane has only the shell before it. It lenses no source, but aligns some.
        parts, means = next(shells, ([0, None], (0, 0)))
        masses += parts.pop(0)
        near, far = bounds[index : index + 2]
        yield Plane(distances[index], near, far, float(mean + means[0]), plan.solve_plane(masses))
        masses, mean = parts.pop(), means[1]
