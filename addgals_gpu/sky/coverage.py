"""The region that a lightcone's points fill: measured if it is not specified, and validated."""

import math

import numpy as np

from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.sky.coordinates import (
    compute_angles,
    compute_radii,
    get_pixel_centers,
    positions_to_pixels,
)
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.footprints import Footprint, SkyRange
from addgals_gpu.sky.regions import Region

_MIN_POINTS_TO_MEASURE = 20_000
_MAX_SAMPLE_SIZE = 1 << 20
_MAX_MISSING_POINTS = 100  # points that a strip along an edge may lack, as in a void
_PROBE_COUNT, _EMPTY_FRACTION = 200, 0.01  # a cell's expected count, and its empty threshold
_MAX_VOID_RADIUS = 15.0  # Mpc/h that can be empty around an observer


def _select_nearest(position: HostArray, count: int = 1000) -> HostArray:
    if len(position) <= count:
        return position
    return position[np.argpartition(np.einsum("ij,ij->i", position, position), count)[:count]]


def draw_sample_rows(first_row: int, row_count: int, stride: int) -> HostArray:
    """Return one in `stride` of the indices of a chunk that starts at the input's `first_row`.

    Each has a seeded random offset, since evenly spaced rows of a lattice do not fill its volume.
    """
    rows = np.arange(-first_row % stride, row_count, stride)
    offsets = np.random.default_rng([first_row, stride]).integers(stride, size=len(rows))
    return (rows + offsets) % max(row_count, 1)


class PositionSample:
    """One in `stride` of the added positions: all of them, or at least half a million."""

    def __init__(self) -> None:
        self.total, self.stride = 0, 1
        self.nearest = np.empty((0, 3), np.float32)  # to the observer, which a sample would miss
        self._chunks = [self.nearest]

    def add_positions(self, position: HostArray) -> None:
        """Add the next rows of the input."""
        self._chunks.append(
            position.take(draw_sample_rows(self.total, len(position), self.stride), 0)
        )
        self.total += len(position)
        self.nearest = _select_nearest(np.concatenate([self.nearest, _select_nearest(position)]))
        while self.total > _MAX_SAMPLE_SIZE * self.stride:
            sample, self.stride = self.position, 2 * self.stride
            self._chunks = [sample.take(draw_sample_rows(2 * self.stride, len(sample), 2), 0)]

    @property
    def position(self) -> HostArray:
        """The sampled rows."""
        return np.concatenate(self._chunks)


def _round_edge(observed: float, limit: float) -> float:
    """Return the roundest number between the outermost `observed` value and the edge's `limit`."""
    outward = math.copysign(1, limit - observed)
    for step in 90, *(10.0**power for power in range(1, -7, -1)):
        step_count = math.ceil(outward * observed / step - 1e-6 * max(abs(observed), 1e-2) / step)
        edge = outward * step_count * step
        if outward * (limit - edge) >= 0:
            return round(edge, 6) + 0.0
    return observed


def _measure_sky_range(position: HostArray) -> SkyRange:
    """Return the ranges of RA and Dec that contain `position`, extended to round values."""
    ra, dec = compute_angles(position[position[:, :2].any(axis=1)])
    tolerance = _MAX_MISSING_POINTS / len(ra)
    ra.sort()
    gaps = np.diff(ra, append=ra[0] + 360)
    widest = int(gaps.argmax())
    west, east, strip = ra[(widest + 1) % len(ra)], ra[widest], tolerance * (360 - gaps[widest])
    ra_range = (0.0, 360.0)
    if gaps[widest] > 2 * strip:
        ra_range = _round_edge(west, west - strip) % 360, _round_edge(east, east + strip) % 360
    sines = np.sin(np.radians([dec.min(), dec.max()]))
    limits = np.degrees(np.arcsin(np.clip(sines + tolerance * np.diff(sines) * [-1, 1], -1, 1)))
    dec_range = _round_edge(dec.min(), limits[0] - 1e-9), _round_edge(dec.max(), limits[1] + 1e-9)
    return SkyRange(ra_range, dec_range)


def _measure_region(sample: PositionSample, footprint: Footprint, cosmology: Cosmology) -> Region:
    """Return the region from the nearest to the farthest point in `footprint`, at round z."""
    position = (
        np.concatenate([sample.position, sample.nearest]) if sample.stride > 1 else sample.position
    )
    distance = compute_radii(position[footprint.contains(position)])
    tables = get_distance_table(cosmology)
    if len(distance) < 2:
        raise InputError(f"there are no particles in the footprint {footprint}")
    bounds = np.array([distance.min(), distance.max()])
    tolerance = min(_MAX_MISSING_POINTS / len(distance), 0.01) * np.diff(bounds**3)
    limits = np.cbrt(np.maximum(bounds**3 + tolerance * [-1, 1], 0))
    near, far = bounds
    missing_count = len(distance) * sample.stride * (near / far) ** 3  # expected inside `near`
    is_void = near < _MAX_VOID_RADIUS / 3 or (
        missing_count < _MAX_MISSING_POINTS and near < far / 2
    )
    limits[0] = 0 if is_void else max(limits[0], near - _MAX_VOID_RADIUS)
    redshift_limits = tables.compute_redshift(limits) + np.array([-1e-12, 0])
    z_min, z_max = map(_round_edge, tables.compute_redshift(bounds), redshift_limits)
    return Region.from_redshifts(footprint, z_min, z_max, cosmology)


def find_empty_direction(position: HostArray, footprint: Footprint) -> str | None:
    """Describe a part of `footprint` that contains no `position`, or return None."""
    if len(position) < _PROBE_COUNT:
        return None
    if isinstance(footprint, SkyRange) and len(position) >= _MIN_POINTS_TO_MEASURE:
        measured = _measure_sky_range(position)
        min_ratio = 1 - 8 * _MAX_MISSING_POINTS / len(position) - 1e-3
        if measured.fraction < footprint.fraction * min_ratio:
            return f"outside {measured}"
    full_sky_count = len(position) / footprint.fraction
    nside = 2 ** max(0, math.floor(math.log(full_sky_count / (12 * _PROBE_COUNT), 4)))
    pixels, fractions = footprint.list_pixels(nside)
    expected = fractions * full_sky_count / (12 * nside**2)
    point_pixels = np.sort(positions_to_pixels(position, nside))
    counts = np.searchsorted(point_pixels, pixels, "right") - np.searchsorted(point_pixels, pixels)
    if not (empty := (expected >= _PROBE_COUNT / 2) & (counts < _EMPTY_FRACTION * expected)).any():
        return None
    ra, dec = compute_angles(get_pixel_centers(pixels[empty], nside))
    return f"around RA {ra[0]:.1f}, Dec {dec[0]:.1f}"


def find_empty_shell(position: HostArray, region: Region) -> str | None:
    """Describe a shell of `region` that contains no `position`, or return None."""
    if len(position) < _PROBE_COUNT:
        return None
    bounds = np.concatenate([[region.near], np.sort(compute_radii(position)), [region.far]])
    volumes = (bounds**3 - region.near**3) / (region.far**3 - region.near**3)
    shell_count = min(64, len(position) // _PROBE_COUNT)
    counts = np.histogram(volumes[1:-1], shell_count, (0, 1))[0]
    gaps = (np.diff(volumes) * len(position) > 5 * _PROBE_COUNT) & (
        np.diff(bounds) > np.where(bounds[:-1], 1, _MAX_VOID_RADIUS)
    )
    if gaps.any():
        low, high = bounds[gaps.argmax() :][:2]
    elif (empty := counts < _EMPTY_FRACTION * len(position) / shell_count).any():
        low, high = np.interp((empty.argmax() + np.arange(2)) / shell_count, volumes, bounds)
    else:
        return None
    return f"between {low:.5g} and {high:.5g} Mpc/h"


def is_cube_filled(position: HostArray) -> bool:
    """Return whether the points fill, to its corners, a cube that contains the origin."""
    low, high = position.min(axis=0), position.max(axis=0)
    size = (high - low).max()
    if len(position) < 8 or np.ptp(high - low) > 0.1 * size or (low > 0.1 * size).any():
        return False
    corners = np.histogramdd(position, 5)[0][::4, ::4, ::4]
    return bool((high > 0).all() and np.count_nonzero(corners) >= 6)


def find_covered_region(
    sample: PositionSample,
    footprint: Footprint | None,
    redshifts: tuple[float, float] | None,
    cosmology: Cosmology,
) -> tuple[Region, int]:
    """Return the region that `sample` is verified to fill, and its approximate particle count."""
    position = sample.position
    suggestion = (
        "specify the part of the sky that they fill with --input-footprint (input_footprint=)"
    )
    if footprint is None:
        if position[:, :2].any(axis=1).sum() < _MIN_POINTS_TO_MEASURE:
            raise InputError(f"there are too few particles to measure the footprint; {suggestion}")
        footprint = _measure_sky_range(position)
    if redshifts is None:
        region = _measure_region(sample, footprint, cosmology)
    else:
        region = Region.from_redshifts(footprint, *redshifts, cosmology)
    position = position[region.contains(position)]
    if description := find_empty_direction(position, footprint):
        raise InputError(
            f"the particles do not fill the footprint {footprint}, which is empty "
            f"{description}; {suggestion}"
        )
    if description := find_empty_shell(position, region):
        raise InputError(
            f"the lightcone is empty {description} from the origin, where the observer must be; "
            "specify a range that it fills with --input-redshifts (input_redshifts=)"
        )
    return region, len(position) * sample.stride


def validate_density(
    count: int, particle_mass: float, region: Region, cosmology: Cosmology
) -> None:
    """Raise `InputError` if `count` particles in `region` are far from the mean density."""
    implied_mass = cosmology.mean_density * region.volume / max(count, 1)
    max_ratio = 1.2 + 1.3 * (1e5 / region.volume) ** (1 / 3) + 5 / math.sqrt(max(count, 1))
    if not count or not 1 / max_ratio < particle_mass / implied_mass < max_ratio:
        raise InputError(
            f"the {count:,} particles of {particle_mass:.4g} Msun/h make "
            f"{particle_mass / implied_mass:.3g} times the mean density out to "
            f"{region.far:.5g} Mpc/h. Check that positions are in Mpc/h from the observer; "
            f"for a subsample, pass --particle-mass (about {implied_mass:.3g})"
        )
