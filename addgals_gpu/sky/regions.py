"""The volume that a lightcone fills, readers of lightcones, and the joins between several."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from addgals_gpu.arrays import compute_bounds, validate_number
from addgals_gpu.backend import Array, HostArray, convert_like, get_array_backend
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.simulation import ParticleReader
from addgals_gpu.sky.coordinates import compute_radii, get_pixel_centers, get_pixel_radius
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import Footprint

_MIN_DEPTH = 1e-6  # Mpc/h
_RELATIVE_ROUNDING = 1e-6  # of a distance that was converted to a redshift and back
_JOIN_TOLERANCE = 5e-4  # the distances of joined lightcones must agree at the join
_POSITIONS_PER_CELL, _MAX_CELLS_PER_AXIS = 64, 64
_POSITION_CHUNK_SIZE = 1 << 16


@dataclass(frozen=True)
class Region:
    """A core, the `footprint` from `near` up to `far`, and a `buffer` around it, in Mpc/h."""

    footprint: Footprint
    near: float
    far: float
    buffer: float = 0.0

    def __post_init__(self) -> None:
        for name in "near", "far", "buffer":
            object.__setattr__(self, name, validate_number(getattr(self, name), name))
        if not 0 <= self.near < self.far:
            raise InputError(
                f"distances must increase from 0 or more, not {self.near} to {self.far}"
            )
        if self.far - self.near < _MIN_DEPTH:
            raise InputError(
                f"the redshift range is {self.far - self.near:.3g} Mpc/h deep; "
                f"the minimum is {_MIN_DEPTH:g} Mpc/h"
            )
        if self.buffer < 0:
            raise InputError(f"the buffer must be 0 or more, not {self.buffer:g}")

    @classmethod
    def from_redshifts(
        cls,
        footprint: Footprint,
        z_min: float,
        z_max: float,
        cosmology: Cosmology,
        buffer: float = 0.0,
    ) -> "Region":
        """Return the region between the cosmological redshifts `z_min` and `z_max`."""
        z_min, z_max = (validate_number(bound, "a redshift") for bound in (z_min, z_max))
        if not 0 <= z_min < z_max:
            raise InputError(
                f"redshifts must increase from 0 or more, not from {z_min:g} to {z_max:g}"
            )
        near, far = get_distance_table(cosmology).compute_distance([z_min, z_max])
        return cls(footprint, near, far, buffer)

    @property
    def volume(self) -> float:
        """The volume of the core, in (Mpc/h)³."""
        return 4 / 3 * math.pi * (self.far**3 - self.near**3) * self.footprint.fraction

    def contains(self, position: HostArray) -> HostArray:
        """Return a mask of the rows of `position`, in Mpc/h, that are in the core."""
        distance = compute_radii(position)
        return (distance >= self.near) & (distance < self.far) & self.footprint.contains(position)

    def compute_signed_distance(
        self, position: HostArray, max_distance: float = math.inf
    ) -> HostArray:
        """Return the distance to the core's surface, positive inside.

        Its magnitude is a lower bound, and is at most `max_distance`.
        """
        distance = compute_radii(position)
        radial = np.minimum(self.far - distance, distance - self.near if self.near else math.inf)
        return np.clip(
            radial, -max_distance, self.footprint.compute_edge_distance(position, max_distance)
        )

    def intersects_spheres(self, centers: HostArray, radius: float) -> HostArray:
        """Return a mask of the spheres that may overlap the core, with no false negatives."""
        return self.compute_signed_distance(centers, 1.01 * radius + 1e-6) >= -radius

    def covers_region(self, other: "Region", margin: float = 0.0) -> bool:
        """Return whether the region covers the core of `other` and `margin` Mpc/h around it."""
        margin = max(margin - self.buffer, 0)
        if other.far + margin > self.far * (1 + _RELATIVE_ROUNDING):
            return False
        if self.near and other.near - margin < self.near * (1 - _RELATIVE_ROUNDING):
            return False
        if margin and margin >= other.near:  # it then surrounds the observer
            return self.footprint.is_full
        angle = math.degrees(math.asin(margin / other.near)) if margin else 0.0
        return self.footprint.covers_footprint(other.footprint, angle)

    def compute_bounds(self) -> tuple[HostArray, HostArray]:
        """Return the low and high corners of a box that contains the core and the buffer."""
        nside = self.footprint.find_nside(4000)
        centers = get_pixel_centers(self.footprint.list_pixels(nside)[0], nside)
        radius = get_pixel_radius(nside)
        low, high = np.maximum(centers.min(0) - radius, -1), np.minimum(centers.max(0) + radius, 1)
        return (
            np.minimum(low * self.near, low * self.far) - self.buffer,
            np.maximum(high * self.near, high * self.far) + self.buffer,
        )

    def to_attrs(self, cosmology: Cosmology) -> dict[str, Any]:
        """Return the attributes that describe the region in a catalogue."""
        bounds = [self.near, self.far]
        return {
            "footprint": str(self.footprint),
            "area": self.footprint.area,
            "redshift_range": get_distance_table(cosmology)
            .compute_redshift(bounds)
            .round(8)
            .tolist(),
            "distance_range": bounds,
            "buffer": self.buffer,
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class LightconeReader(ParticleReader):
    """A reader of particles around an observer at the origin, which fill at least `region`.

    Positions and velocities are float32. `count` includes the particles outside `region`.
    """

    region: Region
    has_halos: bool = False
    shell_edges: tuple[float, ...] | None = None  # if built from snapshots, the joins between them
    shell_redshifts: tuple[float, ...] | None = None  # of the snapshot in each shell
    rotation_seed: int | None = None  # if built from snapshots with rotations
    simulation_box_size: float | None = None  # if built from snapshots, in Mpc/h
    mean_density: float | None = None  # of the snapshots, if known, in (Msun/h) / (Mpc/h)³

    @property
    def simulation(self) -> ParticleReader:
        """The reader of the stored particles, among which neighbours are searched."""
        return self

    @property
    def fingerprint(self) -> Any:
        """What a resumed run must share with this reader, besides its files."""
        return self.format_summary()

    def estimate_count(self, region: Region) -> int:
        """Return about how many particles lie in `region`, without reading any."""
        return round(len(self) * min(region.volume / self.region.volume, 1))

    def format_summary(self) -> dict[str, str]:
        """Return the headings and values that describe the lightcone."""
        region = self.region
        z_min, z_max = region.to_attrs(self.cosmology)["redshift_range"]
        return {
            "particles": f"{self.count:,} on a lightcone, in {len(self.files)} file(s)",
            "particle mass": f"{self.particle_mass:.4g} Msun/h",
            "velocities": "yes" if self.has_velocities else "no",
            "halos": "yes" if self.has_halos else "no",
            "footprint": f"{region.footprint} ({region.footprint.area:.6g} square degrees)",
            "redshifts": f"{z_min:.5g} to {z_max:.5g} "
            f"({region.near:.5g} to {region.far:.5g} Mpc/h)",
            "buffer": f"{region.buffer:g} Mpc/h",
            **({} if self.rotation_seed is None else {"rotations": f"seed {self.rotation_seed}"}),
            "cosmology": str(self.cosmology),
            "units": "comoving Mpc/h, Msun/h, peculiar km/s",
        }


def join_regions(
    inputs: Sequence[LightconeReader],
    footprint: Footprint | None,
    z_min: float | None,
    max_redshifts: Sequence[float | None],
) -> list[Region]:
    """Return each input's region, from the end of the previous one to its `max_redshifts` entry.

    A value of None is taken from the input; `footprint` and `z_min` are taken from the first.
    """
    cosmology = inputs[0].cosmology
    table, footprint = get_distance_table(cosmology), footprint or inputs[0].region.footprint

    def get_distance(redshift: float | None, default: float) -> float:
        if redshift is None:
            return default
        return float(table.compute_distance(validate_number(redshift, "a redshift")))

    def format_region(region: Region) -> str:
        near, far = table.compute_redshift([region.near, region.far])
        return f"{region.footprint} from z = {near:.6g} to {far:.6g}"

    regions, near = [], get_distance(z_min, inputs[0].region.near)
    for reader, z_max in zip(inputs, max_redshifts, strict=True):
        for pair in (inputs[0], reader), (reader, inputs[0]):
            if difference := pair[0].cosmology.find_difference(pair[1].cosmology, _JOIN_TOLERANCE):
                name, value, other_value = difference
                raise InputError(
                    f"{pair[0].source} and {pair[1].source} have different cosmologies: "
                    f"{name} is {value:.6g} and {other_value:.6g}"
                )
        if (far := get_distance(z_max, reader.region.far)) <= near:
            raise InputError(
                f"{reader.source} would fill z = {table.compute_redshift(near):.6g} to "
                f"{table.compute_redshift(far):.6g}; redshifts must increase, "
                "and the nearest input comes first"
            )
        regions.append(Region(footprint, near, far))
        if not reader.region.covers_region(regions[-1]):
            raise InputError(
                f"{reader.source} covers {format_region(reader.region)}, "
                f"which does not contain {format_region(regions[-1])}"
            )
        near = far
    return regions


def map_positions(function: Callable[[Array], Array], position: Array) -> Array:
    """Return `function` of `position`, computed in chunks: on the host, ones that fit the cache."""
    backend = get_array_backend(position)
    chunk_size = max(backend.chunk_size, _POSITION_CHUNK_SIZE)
    results = backend.map_chunks(
        lambda rows: function(position[rows]), len(position), chunk_size=chunk_size
    )
    return backend.xp.concatenate(results or [function(position)])


def estimate_by_cell(
    compute_distance: Callable[[HostArray, float], HostArray],
    position: Array,
    max_distance: float,
) -> tuple[Array, float]:
    """Return `compute_distance` at the centre of each position's grid cell, and an error bound.

    This spares the trigonometry for positions that are far from an edge.
    """
    n = min(int(np.cbrt(len(position) / _POSITIONS_PER_CELL)) + 1, _MAX_CELLS_PER_AXIS)
    low, high = compute_bounds(position)
    size = np.maximum(high - low, 1e-3) * 1.001 / n
    error = 0.51 * float(np.linalg.norm(size)) + 1e-6 * float(np.abs([low, high]).max())
    centers = low + (np.indices((n,) * 3).reshape(3, -1).T + 0.5) * size
    values = map_positions(
        lambda chunk: compute_distance(chunk, max_distance + 2 * error), centers
    ).astype(np.float32)
    values = convert_like(position, values)

    def look_up_cells(chunk: Array) -> Array:
        x, y, z = (((chunk[:, a] - low[a]) * (1 / size[a])).astype(np.int32) for a in range(3))
        return values[(x * n + y) * n + z]

    return map_positions(look_up_cells, position), error
