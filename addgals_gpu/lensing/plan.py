"""Plan the lens planes of a lightcone, without reading its particles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu.arrays import validate_number
from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.errors import InputError
from addgals_gpu.lensing.field import FieldGeometry
from addgals_gpu.lensing.field_grid import FieldGrid
from addgals_gpu.lensing.plane import Potential
from addgals_gpu.lensing.ray_grid import estimate_ray_bytes
from addgals_gpu.lensing.resolution import (
    ARCMIN,
    MAX_RESOLUTION,
    MIN_ANGLE_IN_NODES,
    MIN_RESOLUTION,
    choose_geometry,
    choose_resolution,
)
from addgals_gpu.lensing.ring_grid import RingGrid
from addgals_gpu.lensing.sphere import SphereGeometry
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.regions import LightconeReader, Region
from addgals_gpu.sky.view import LightconeView
from addgals_gpu.tiling.resources import format_bytes

VIEW_MARGIN = 50.0
"""The minimum width in Mpc/h of the matter that a view places around the footprint."""

_SHELL_WIDTH, _MIN_SHELL_COUNT, _MAX_SHELL_COUNT = 25.0, 16, 4000
_FIRST_SHELL_FRACTION = 1 / 8  # of the width; no plane lies at its near edge
_SUM_BYTES, _PARTICLE_BYTES = 16, 12  # of a shell's node, and of a stored particle
_BYTES_PER_NODE = _SUM_BYTES + 16  # also two planes' masses, the solid angle and the coverage
_CHUNK_BYTES = 150_000_000  # the particles that are being sorted or deposited
_MIN_BATCH_SIZE, _SNAPSHOTS_PER_BATCH = 1 << 27, 4  # particles that a view places in one pass


class MatterSource(NamedTuple):
    """The matter that `reader` contributes to consecutive `shells`."""

    reader: LightconeReader
    shells: range
    coverage: Region  # its footprint and buffer are filled with particles
    mean_density: float  # (Msun/h) / (Mpc/h)³


@dataclass(frozen=True, eq=False)
class PlanePlan:
    """The shells between `edges`, from the observer outward. A plane lies at each far edge."""

    sources: tuple[MatterSource, ...]
    edges: HostArray
    region: Region  # of the lensed galaxies
    geometry_name: str
    requested_resolution: float  # arcmin
    backend: Backend
    max_bytes: float

    @cached_property
    def geometry(self) -> FieldGeometry | SphereGeometry:
        """The solver of the planes' potentials."""
        geometry_class = FieldGeometry if self.geometry_name == "field" else SphereGeometry
        spacing = self.requested_resolution * ARCMIN
        return geometry_class(self.region.footprint, spacing, self.backend)

    @cached_property
    def grid(self) -> FieldGrid | RingGrid:
        """The nodes on which the matter is deposited."""
        if isinstance(geometry := self.geometry, FieldGeometry):
            return geometry.grid
        return RingGrid(geometry)

    def solve_plane(self, masses: Array) -> Potential:
        """Return the potential of `masses`: the integral of κ over each node of `grid`."""
        if isinstance(grid := self.grid, RingGrid):
            return grid.solve(masses)
        assert isinstance(self.geometry, FieldGeometry)
        return self.geometry.solve(masses)

    @property
    def distances(self) -> HostArray:
        """The distances of the planes, in Mpc/h."""
        return self.edges[1:]

    @property
    def resolution(self) -> float:
        """The spacing of the nodes, in arcmin."""
        return float(f"{self.grid.spacing / ARCMIN:.6g}")

    @property
    def min_angle(self) -> float:
        """The smallest trusted angle, in arcmin."""
        return float(f"{MIN_ANGLE_IN_NODES * self.resolution:.3g}")

    def estimate_particle_count(self, source: MatterSource, shells: range) -> float:
        """Return about how many particles of `source` lie in `shells`, with their buffer."""
        footprint, buffer = source.coverage.footprint, source.coverage.buffer
        near, far = self.edges[[shells.start, shells.stop]]
        distance = np.linspace(near, far, 64)
        # The footprint is treated as a cap of the same area.
        radius = math.acos(1 - 2 * footprint.fraction) + np.arctan2(buffer, distance)
        area = 2 * math.pi * (1 - np.cos(np.minimum(radius, math.pi))) * distance**2
        return (
            float(np.trapezoid(area, distance)) * source.mean_density / source.reader.particle_mass
        )

    def list_batches(self, source: MatterSource) -> list[range]:
        """Return the shells of each pass over the particles of `source`.

        A file is read once. A view that is much larger than its snapshots is placed in several
        passes, so that it is never stored as a whole.
        """
        if not isinstance(source.reader, LightconeView) or self.holds_sums(source):
            return [source.shells]
        size = max(_MIN_BATCH_SIZE, _SNAPSHOTS_PER_BATCH * source.reader.simulation.count)
        counts = [self.estimate_particle_count(source, range(i, i + 1)) for i in source.shells]
        batches = (np.cumsum(counts) - counts) // size
        bounds = source.shells.start + np.flatnonzero(np.diff(batches, prepend=-1, append=-1))
        return list(itertools.starmap(range, itertools.pairwise(bounds.tolist())))

    @cached_property
    def _sweep_bytes(self) -> int:
        """The memory of one plane and the rays."""
        ray_bytes = estimate_ray_bytes(self.region.footprint, self.grid.spacing)
        grid_bytes = _BYTES_PER_NODE * self.grid.node_count + self.geometry.estimate_bytes()
        return int(ray_bytes + grid_bytes + _CHUNK_BYTES)

    @cached_property
    def _sum_bytes(self) -> list[int]:
        """The size of the sums of all shells of each source, or 0 if its particles are stored."""
        sizes = []
        for source in self.sources:
            size = _SUM_BYTES * self.grid.node_count * len(source.shells)
            particle_bytes = _PARTICLE_BYTES * self.estimate_particle_count(source, source.shells)
            limit = min(particle_bytes, (self.max_bytes - self._sweep_bytes) / 4)
            sizes.append(size if size <= limit else 0)
        return sizes

    def holds_sums(self, source: MatterSource) -> bool:
        """Return whether all shells of `source` are summed while its particles are read.

        Otherwise the particles are stored by shell, which takes less space or can go to scratch.
        The sums are integers, so both give the same planes.
        """
        return bool(self._sum_bytes[self.sources.index(source)])

    @property
    def memory_bytes(self) -> int:
        """The peak memory of the planes and the rays, without the galaxies and the records."""
        return self._sweep_bytes + max(self._sum_bytes)

    @property
    def scratch_bytes(self) -> float:
        """The largest size of the stored particles."""
        return _PARTICLE_BYTES * max(
            0 if self.holds_sums(source) else self.estimate_particle_count(source, shells)
            for source in self.sources
            for shells in self.list_batches(source)
        )

    def to_attrs(self) -> dict[str, Any]:
        """Return the attributes that describe the planes in a catalogue."""
        return {
            "geometry": self.geometry_name,
            "resolution": self.resolution,
            "min_angle": self.min_angle,
            "plane_count": len(self.distances),
            "shell_width": float(f"{np.diff(self.edges).max():.6g}"),
            "buffer": min(source.coverage.buffer for source in self.sources),
            "simulations": [
                {
                    "max_distance": float(self.edges[shells.stop]),
                    "particle_mass": float(reader.particle_mass),
                    "box_size": reader.simulation_box_size,
                }
                for reader, shells, _, _ in self.sources
            ],
        }

    def format_summary(self) -> dict[str, str]:
        """Return the headings and values that describe the planes."""
        return {
            "lens planes": "{plane_count}, up to {shell_width:.3g} Mpc/h apart, in the {geometry} "
            "geometry".format(**self.to_attrs()),
            "resolution": f"{self.resolution:.3g} arcmin; "
            f"trust angles above {self.min_angle:.3g} arcmin",
        }


def _validate_readers(readers: Sequence[LightconeReader]) -> None:
    """Raise `InputError` unless `readers` have one cosmology, and begin at the observer."""
    first, cosmology = readers[0], readers[0].cosmology
    if first.region.near > first.region.buffer:
        z_min = get_distance_table(cosmology).compute_redshift(first.region.near)
        raise InputError(
            f"{first.source} starts at z = {z_min:.4g} ({first.region.near:.4g} Mpc/h), but "
            "lensing requires all the matter between the observer and the galaxies; use a "
            "lightcone that starts at z = 0"
        )
    for reader in readers[1:]:
        if difference := cosmology.find_difference(reader.cosmology):
            name, value, other_value = difference
            raise InputError(
                f"{first.source} and {reader.source} have different cosmologies: "
                f"{name} is {value:.6g} and {other_value:.6g}"
            )


def _choose_shell_width(requested: float | None, far: float) -> float:
    if requested is None:
        return min(_SHELL_WIDTH, far / _MIN_SHELL_COUNT)
    width = validate_number(requested, "the shell width", positive=True)
    if far > _MAX_SHELL_COUNT * width:
        raise InputError(
            f"a shell width of {width:g} Mpc/h would take more than {_MAX_SHELL_COUNT:,} planes "
            f"to reach {far:.5g} Mpc/h; the default is {_SHELL_WIDTH:g}"
        )
    return width


def _describe_source(reader: LightconeReader, region: Region, shells: range) -> MatterSource:
    density = reader.mean_density or reader.cosmology.mean_density
    if not isinstance(reader, LightconeView):
        return MatterSource(reader, shells, reader.region, density)
    margin = 0.0 if region.footprint.is_full else max(VIEW_MARGIN, reader.region.buffer)
    return MatterSource(reader, shells, replace(region, buffer=margin), density)


def _validate_memory(plan: PlanePlan, limit_name: str) -> None:
    """Raise `InputError`, naming a resolution that fits, if `plan` exceeds its memory."""
    if plan.memory_bytes <= plan.max_bytes:
        return
    remedies = ["raise --memory" if limit_name != "the GPU" else "use --backend cpu"]
    for step in itertools.count(math.floor(20 * math.log10(plan.requested_resolution))):
        if (resolution := float(f"{10 ** (step / 20):.2g}")) > MAX_RESOLUTION:
            break
        if replace(plan, requested_resolution=resolution).memory_bytes <= 0.9 * plan.max_bytes:
            remedies.insert(0, f"--resolution {resolution:g} (resolution) would fit")
            break
    raise InputError(
        f"a lensing resolution of {plan.requested_resolution:g} arcmin over "
        f"{plan.region.footprint.area:,.4g} square degrees needs {format_bytes(plan.memory_bytes)} "
        f"of memory, but {limit_name} leaves {format_bytes(max(plan.max_bytes, 0))}; "
        + ", or ".join(remedies)
    )


def plan_planes(
    readers: Sequence[LightconeReader],
    regions: Sequence[Region],
    *,
    backend: Backend,
    resolution: float | None = None,
    geometry: str = "auto",
    shell_width: float | None = None,
    max_bytes: float = math.inf,
) -> PlanePlan:
    """Plan the planes that lens the galaxies in `regions`, each of which one of `readers` fills.

    The first reader also fills the distances before its region. `resolution` is in arcmin and
    `shell_width` in Mpc/h. `max_bytes` is the host memory that the planes and the rays may use.
    """
    _validate_readers(readers)
    regions = [replace(regions[0], near=0.0), *regions[1:]]
    region = Region(regions[0].footprint, 0.0, regions[-1].far)
    width, edges = _choose_shell_width(shell_width, region.far), [0.0]
    sources: list[MatterSource] = []
    for reader, part in zip(readers, regions, strict=True):
        first_shell, count = len(edges) - 1, math.ceil((part.far - part.near) / width - 1e-6) or 1
        far_edges = np.linspace(part.near, part.far, count + 1)[1:].tolist()
        edges += far_edges if sources else [_FIRST_SHELL_FRACTION * far_edges[0], *far_edges]
        sources.append(_describe_source(reader, part, range(first_shell, len(edges) - 1)))
    geometry = choose_geometry(region.footprint, geometry)
    if resolution is None:
        resolution = choose_resolution(readers, regions, geometry)
    resolution = validate_number(resolution, "the lensing resolution", positive=True)
    if not MIN_RESOLUTION <= resolution <= MAX_RESOLUTION:
        raise InputError(
            f"the lensing resolution must be from {MIN_RESOLUTION:g} to {MAX_RESOLUTION:g} arcmin, "
            f"not {resolution:g}"
        )
    limits = {"the memory limit": max_bytes}
    if backend.name == "gpu":
        limits["the GPU"] = backend.get_free_memory()
    limit_name = min(limits, key=limits.__getitem__)
    plan = PlanePlan(
        tuple(sources), np.array(edges), region, geometry, resolution, backend, limits[limit_name]
    )
    _validate_memory(plan, limit_name)
    return plan
