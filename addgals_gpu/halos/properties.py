"""The properties and grid densities of friends-of-friends groups (Forero-Sánchez et al.).

The properties are those of table 1. Each group's sums run over its members in input order, so they
do not depend on the other groups.

The densities are those of section 3.2, whose grids span a box of 1000 Mpc/h. Here the name of a
grid fixes its cell size, so that a feature has the same meaning in a box of any size.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from addgals_gpu.arrays import wrap_positions
from addgals_gpu.backend import Array, Backend, HostArray, to_host
from addgals_gpu.errors import InputError
from addgals_gpu.simulation import Halos, Particles

_GRAVITY = 4.30091727e-9  # in Mpc (km/s)² / Msun
GRID_DENSITY_COLUMNS = tuple(f"dens{size}" for size in (64, 128, 256, 512, 1024, 2048))

SPHERE_RADII = 0.5, 0.75, 1, 1.5, 2, 3, 4
"""The radii within which particles are counted, in units of the group's radius."""

SUBGROUP_LINKING = 0.85
"""The linking length of subgroups, in units of that of the groups."""

ENCLOSED_COLUMNS = {radius: f"enclosed_{100 * radius:03.0f}" for radius in SPHERE_RADII}
BOUND_COLUMNS = {radius: f"bound_{100 * radius:03.0f}" for radius in SPHERE_RADII if radius >= 1}
RADIAL_COLUMN = "bound_radial"
SUBGROUP_COLUMNS = "largest_subgroup", "second_subgroup"
PARTICLE_COLUMNS = (
    "bound_fraction",
    *SUBGROUP_COLUMNS,
    *ENCLOSED_COLUMNS.values(),
    *BOUND_COLUMNS.values(),
    RADIAL_COLUMN,
)
"""The particle features: counts divided by the member count. The bound ones need velocities."""


def get_escape_factor(header: Particles) -> float:
    """Return the squared escape speed from one particle at 1 comoving Mpc/h, in (km/s)²."""
    return 2 * _GRAVITY * header.particle_mass * (1 + header.redshift)


def measure_groups(
    position: Array,
    velocity: Array | None,
    labels: Array,
    sizes: Array,
    header: Particles,
    linking_length: float,
    backend: Backend,
) -> tuple[dict[str, HostArray], HostArray, HostArray]:
    """Return the columns of a halo catalogue, each group's first row, and its member count.

    The arrays are those of `backend`. `sizes` is the member count of each label, or 0 to skip it. A
    group's volume is that of the occupied cells in a grid that is centred on the group and has
    cells of `linking_length`.
    """
    xp, kernels = backend.xp, backend.load_kernels("group_moments")
    velocities = xp.empty((0, 3), np.float32) if velocity is None else velocity
    arrays = map(xp.ascontiguousarray, (position, velocities, labels, sizes))
    scalars = header.box_size, linking_length, get_escape_factor(header)
    sums, first_rows = kernels.compute_moments(*arrays, *scalars)
    sums, counts = to_host(sums), to_host(sizes[labels[first_rows]])
    position_variance, velocity_variance, angular_momentum, cell_counts = sums[:, 6:10].T
    mass, volume = counts * header.particle_mass, cell_counts * linking_length**3
    properties = {
        "disp": np.sqrt(position_variance),
        "size": np.cbrt(volume / (4 / 3 * math.pi)),
        "delta": mass / volume / header.cosmology.mean_density,
    }
    columns = {"position": wrap_positions(sums[:, :3].astype(position.dtype), header.box_size)}
    if velocity is not None:
        columns["velocity"] = sums[:, 3:6].astype(np.float32)
        properties["disp_v"] = np.sqrt(velocity_variance)
        physical_momentum = angular_momentum / (1 + header.redshift)
        properties["spin"] = physical_momentum * np.sqrt(velocity_variance / 2) / (_GRAVITY * mass)
        properties["bound_fraction"] = sums[:, 10] / counts
    float32_properties = {name: values.astype(np.float32) for name, values in properties.items()}
    return columns | {"mass": mass} | float32_properties, to_host(first_rows), counts


def get_cell_size(grid: str) -> float:
    """Return the nominal cell size of `grid` in Mpc/h, before it is adjusted to divide a box."""
    return 1000 / int(grid.removeprefix("dens"))


def compute_grid_density(position: HostArray, box_size: float, grid: str) -> HostArray:
    """Return 1 + δ at each `position`: the count in its cell of `grid`, divided by the mean."""
    cells_per_axis = max(round(box_size / get_cell_size(grid)), 1)
    cells = np.zeros(len(position), np.int64)
    for coordinate in position.T:
        index = (coordinate.astype(np.float64) * (cells_per_axis / box_size)).astype(np.int64)
        cells = cells * cells_per_axis + np.minimum(index, cells_per_axis - 1)
    _, cell, counts = np.unique(cells, return_inverse=True, return_counts=True)
    return (counts * (cells_per_axis**3 / max(len(position), 1))).astype(np.float32)[cell]


def add_grid_densities(halos: Halos, grids: Iterable[str] = GRID_DENSITY_COLUMNS) -> Halos:
    """Return the `halos` of a complete box, with their densities on `grids` as properties."""
    if halos.box_size is None:
        raise InputError(f"{halos.source} has no box size, which the grid densities require")
    densities = {grid: compute_grid_density(halos.position, halos.box_size, grid) for grid in grids}
    return replace(halos, properties=halos.properties | densities)
