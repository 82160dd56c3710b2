"""Choose the geometry and the angular resolution of the lens planes.

Both follow from the footprint and the particle density, and never from the memory or the backend.
"""

import math
from collections.abc import Sequence

from addgals_gpu.backend import CPU_BACKEND
from addgals_gpu.errors import InputError
from addgals_gpu.lensing.field import FieldGeometry
from addgals_gpu.sky.footprints import Footprint
from addgals_gpu.sky.regions import LightconeReader, Region

ARCMIN = math.radians(1 / 60)

GEOMETRIES = "auto", "field", "sphere"

MIN_RESOLUTION, MAX_RESOLUTION = 1e-3, 100.0
"""In arcmin."""

MIN_ANGLE_IN_NODES = 12.0
"""The separation beyond which the shear of even a point mass is within 1%."""

_SPHERE_AREA = 2 * math.pi**2  # of the rectangle of colatitude and RA that the rings sample
_MAX_FIELD_AREA = _SPHERE_AREA / 4  # a field's node costs as much as about 4 of the sphere's
_NODES_PER_PARTICLE_SPACING = 4
_SMALL_NODE_COUNT, _MAX_REFINEMENT = 1 << 20, 3
_MAX_DEFAULT_NODE_COUNTS = {"field": 1 << 25, "sphere": 1 << 26}  # about 8 GB each


def _compute_field_area(footprint: Footprint) -> float:
    """Return the area of the rectangle that the field geometry samples, in square radians."""
    grid = FieldGeometry(footprint, MIN_RESOLUTION * ARCMIN, CPU_BACKEND).grid
    return math.prod(grid.shapes[0]) * grid.spacing**2


def choose_geometry(footprint: Footprint, requested: str) -> str:
    """Return the `requested` geometry, or for ``"auto"`` the cheaper one for `footprint`."""
    if requested not in GEOMETRIES:
        raise InputError(f"the lensing geometry must be auto, field or sphere, not {requested!r}")
    if requested != "auto":
        return requested
    try:
        return "field" if _compute_field_area(footprint) <= _MAX_FIELD_AREA else "sphere"
    except InputError:  # no hemisphere contains the footprint
        return "sphere"


def choose_resolution(
    readers: Sequence[LightconeReader], regions: Sequence[Region], geometry: str
) -> float:
    """Return the default node spacing in arcmin, to 3 digits.

    It is a quarter of the mean particle spacing, seen from half-way through the region of the
    simulation for which that is smallest. Small grids are refined further, because they cost less
    than their particles, and large ones are limited to a fixed number of nodes.
    """
    spacing = min(
        math.cbrt(reader.particle_mass / reader.cosmology.mean_density)
        / (_NODES_PER_PARTICLE_SPACING * (region.near + region.far) / 2)
        for reader, region in zip(readers, regions, strict=True)
    )
    area = _compute_field_area(regions[0].footprint) if geometry == "field" else _SPHERE_AREA
    refinement = (_SMALL_NODE_COUNT * spacing**2 / area) ** 0.25
    spacing /= min(max(refinement, 1), _MAX_REFINEMENT)
    spacing = max(spacing, math.sqrt(area / _MAX_DEFAULT_NODE_COUNTS[geometry]))
    return min(float(f"{spacing / ARCMIN:.3g}"), MAX_RESOLUTION)
