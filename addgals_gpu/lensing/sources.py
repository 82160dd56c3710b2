"""The galaxies as sources: their unlensed coordinates, their footprint, and their lightcone."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import lazy_loader
import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Catalog, Chunk, require_columns
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.simulation import ParticleChunk
from addgals_gpu.sky.coordinates import (
    angles_to_pixels,
    compute_angles,
    compute_radii,
    compute_unit_vectors,
    get_pixel_centers,
    get_pixel_radius,
)
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import FULL_SKY, Footprint, Mask
from addgals_gpu.sky.margins import MAX_OVERSHOOT, narrow_footprint, widen_footprint
from addgals_gpu.sky.regions import LightconeReader, Region
from addgals_gpu.sky.view import LightconeView

hpgeom = lazy_loader.load("hpgeom")  # periodic boxes do not require it

_MARGIN_AT_OBSERVER, _MARGIN_PER_MPC = 1.5 / 60, 1.3e-3 / 60  # degrees
_CAP_NSIDE = 128
_MATCH_CELL = 0.01  # Mpc/h, within which a galaxy is at the position of a particle
_MIN_MATCH_FRACTION = 1e-3  # a subsample of the particles matches only a part
_MATCH_CHUNK_SIZE = 1 << 18

_log = logging.getLogger(__name__)


def estimate_max_deflection(distance: float) -> float:
    """Return, in degrees, at least 4 times the rms deflection of sources at `distance` Mpc/h."""
    return _MARGIN_AT_OBSERVER + _MARGIN_PER_MPC * distance


def plan_footprints(
    readers: Sequence[LightconeReader], regions: Sequence[Region], *, can_narrow: bool
) -> tuple[Footprint, Footprint]:
    """Return a run's lensed footprint, and the unlensed one from which galaxies can enter it.

    That one is wider than the footprint of `regions`, if the `readers` have particles there.
    Otherwise, if the run `can_narrow` its footprint, the lensed one is narrower.
    """
    footprint, margin = regions[0].footprint, estimate_max_deflection(regions[-1].far)
    wide, available = widen_footprint(footprint, margin), margin
    for reader, region in zip(readers, regions, strict=True):
        if not reader.region.footprint.covers_footprint(wide):
            angle = math.degrees(reader.region.buffer / region.far) / MAX_OVERSHOOT
            if angle < available:
                available, source = angle, reader.source
    if available > margin / 2:
        return footprint, wide if available == margin else widen_footprint(footprint, available)
    if can_narrow and (narrow := narrow_footprint(footprint, margin)) is not None:
        _log.info(
            f"{source} has no particles beyond its footprint, from where galaxies would be "
            f"deflected into it, so the catalogue ends at least {60 * margin:.2g} arcmin inside: "
            f"{narrow}"
        )
        return narrow, footprint
    _log.warning(
        f"{source} has too few particles beyond the footprint, so the catalogue lacks the "
        f"galaxies that would be deflected into its outer {60 * margin:.2g} arcmin; choose a "
        "smaller footprint, or a lightcone with a larger buffer"
    )
    return footprint, widen_footprint(footprint, available)


def list_coordinate_columns(schema: Catalog) -> list[str]:
    """Return the columns of `schema` that `compute_true_columns` reads."""
    pairs = ["ra_true", "dec_true"], ["ra", "dec"]
    angles = next((pair for pair in pairs if set(pair) <= set(schema)), [])
    if "position" in schema:
        return [*angles, "position"]
    suggestion = "lensing requires a position, or ra, dec and a redshift"
    require_columns(schema, *(angles or pairs[1]), "redshift", suggestion=suggestion)
    return [*angles, "redshift"]


def compute_true_columns(chunk: Chunk, cosmology: Cosmology) -> Chunk:
    """Return ``ra_true``, ``dec_true`` and ``position``, from `list_coordinate_columns`."""
    if "ra_true" in chunk or "ra" in chunk:
        names = ("ra_true", "dec_true") if "ra_true" in chunk else ("ra", "dec")
        ra, dec = (chunk[name].astype(np.float64, copy=False) for name in names)
    else:
        ra, dec = compute_angles(chunk["position"])
    if (position := chunk.get("position")) is None:
        distance = get_distance_table(cosmology).compute_distance(chunk["redshift"])
        position = distance[:, None] * compute_unit_vectors(ra, dec)
    return {"ra_true": ra, "dec_true": dec, "position": position}


class EnclosingCap:
    """A circle on the sky, around the mean direction of the added points, that contains them."""

    def __init__(self) -> None:
        self._is_occupied = np.zeros(12 * _CAP_NSIDE**2, bool)

    def add_angles(self, ra: HostArray, dec: HostArray) -> None:
        """Extend the circle to the points at `ra` and `dec`."""
        self._is_occupied[angles_to_pixels(ra, dec, _CAP_NSIDE)] = True

    def to_footprint(self) -> Footprint:
        """Return a mask that contains the circle, or the full sky if that exceeds a hemisphere."""
        centers = get_pixel_centers(np.flatnonzero(self._is_occupied), _CAP_NSIDE)
        total = centers.sum(axis=0)
        if (cosine := (centers @ total).min(initial=math.inf)) <= 0 or not len(centers):
            return FULL_SKY
        radius = math.acos(min(cosine / np.linalg.norm(total), 1)) + get_pixel_radius(_CAP_NSIDE)
        (ra,), (dec,) = compute_angles(total[None])
        pixels = hpgeom.query_circle(_CAP_NSIDE, ra, dec, math.degrees(radius), inclusive=True)
        return Mask.from_pixels(_CAP_NSIDE, pixels)


def _hash_positions(position: HostArray) -> HostArray:
    cells = np.floor(position.astype(np.float64) / _MATCH_CELL).astype(np.int64)
    return (cells[:, 0] << 42) + (cells[:, 1] << 21) + cells[:, 2]


def _iter_particles(reader: LightconeReader, position: HostArray) -> Iterator[ParticleChunk]:
    """Yield the particles of `reader` around `position`, starting with a sample of all parts."""
    if isinstance(reader, LightconeView):  # it would place all its copies to locate a row
        distance = compute_radii(position)
        region = Region(reader.region.footprint, distance.min(), distance.max() + _MATCH_CELL)
        return reader.with_region(region).chunks(_MATCH_CHUNK_SIZE, velocities=False)
    starts = np.arange(0, reader.count, _MATCH_CHUNK_SIZE)
    order = np.argsort(np.arange(len(starts))[::-1] * math.sqrt(0.5) % 1)
    return (reader.read(s, s + _MATCH_CHUNK_SIZE, velocities=False) for s in starts[order].tolist())


def has_particles_at(reader: LightconeReader, position: HostArray) -> bool:
    """Return whether `reader` has particles at the galaxies' `position`, or at a part of them."""
    if not len(position):
        return True
    keys, match_count = np.unique(_hash_positions(position)), 0
    with progress.track_step("Comparing the galaxies with the particles"):
        for chunk in _iter_particles(reader, position):
            particle_keys = np.sort(_hash_positions(chunk.position))
            indices = np.searchsorted(particle_keys, keys).clip(max=len(particle_keys) - 1)
            match_count += int(np.count_nonzero(particle_keys[indices] == keys))
            if match_count > _MIN_MATCH_FRACTION * len(keys):
                return True
    return False


def resize_regions(regions: Sequence[Region], footprint: Footprint, far: float) -> list[Region]:
    """Return those of the joined `regions` that start before `far`, in `footprint` up to `far`."""
    nearer = [replace(r, footprint=footprint) for r in regions if r.near < far or r is regions[0]]
    if far <= nearer[-1].near:
        raise InputError(f"the particles start at {nearer[-1].near:.5g} Mpc/h, behind the galaxies")
    return [*nearer[:-1], replace(nearer[-1], far=far)]
