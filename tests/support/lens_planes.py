"""Lightcones in memory, for the tests of lens planes."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from addgals_gpu.backend import CPU_BACKEND, get_backend, to_host
from addgals_gpu.lensing.plan import plan_planes
from addgals_gpu.lensing.shells import iter_planes
from addgals_gpu.simulation import ParticleChunk
from addgals_gpu.sky.regions import LightconeReader
from addgals_gpu.tiling.memory_store import MemoryStore
from tests.support.cones import COSMOLOGY


@dataclass(frozen=True, kw_only=True, eq=False)
class MemoryLightcone(LightconeReader):
    position: np.ndarray
    read_counts: list = field(default_factory=list)

    def read_range(self, start, stop, *, velocities=True, backend=CPU_BACKEND):
        self.read_counts.append(stop - start)
        return ParticleChunk(self.position[start:stop], None, np.arange(start, stop))


def create_lightcone(region, position=(), particle_mass=None, cosmology=COSMOLOGY, name="cone.h5"):
    """By default, the particles have the mean density if they all lie in `region`."""
    position = np.float32(position).reshape(-1, 3)
    return MemoryLightcone(
        position=position,
        count=len(position),
        particle_mass=particle_mass or cosmology.mean_density * region.volume / len(position),
        cosmology=cosmology,
        has_velocities=False,
        files=(Path(name),),
        region=region,
    )


def create_plan(*readers, regions=None, backend="cpu", **options):
    regions = regions or [reader.region for reader in readers]
    return plan_planes(readers, regions, backend=get_backend(backend), **options)


def sample_planes(plan, directions, store=None, start=0):
    """The planes' distances, mean convergences, and derivatives with axes (plane, direction, 5)."""
    directions = plan.backend.asarray(directions)
    rows = [
        (plane.distance, plane.mean_convergence, to_host(plane.potential.sample(directions)))
        for plane in iter_planes(plan, store or MemoryStore(), start)
    ]
    return tuple(map(np.array, zip(*rows, strict=True)))
