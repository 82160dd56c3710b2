"""Move the edge of a footprint outward or inward by a small angle."""

import math

import numpy as np

from addgals_gpu.sky.coordinates import get_child_pixels, get_pixel_centers, get_pixel_radius
from addgals_gpu.sky.footprints import MAX_NSIDE, Footprint, Mask, SkyRange

MAX_OVERSHOOT = 2.5
"""`widen_footprint` moves no part of the edge farther than this many times the angle."""

_MAX_COSINE_RATIO = 2.0  # between the declinations of a range whose RA bounds are shifted
_NARROWED_PIXEL_COUNT = 1 << 20  # a narrowed mask is written with the catalogue


def _offset_declinations(footprint: SkyRange, angle: float) -> tuple[float, float]:
    """Return the Dec bounds of `footprint`, `angle` degrees farther out. A pole is no edge."""
    south, north = footprint.dec
    return (
        south if south == -90 else max(south - angle, -90),
        north if north == 90 else min(north + angle, 90),
    )


def _widen_range(footprint: SkyRange, angle: float) -> SkyRange | None:
    """Return `footprint` with shifted bounds, or None if they would exceed `MAX_OVERSHOOT`."""
    (west, east), (south, north) = footprint.ra, _offset_declinations(footprint, angle)
    if (width := (east - west) % 360) == 0:
        return SkyRange(footprint.ra, (south, north))
    min_cosine = math.cos(math.radians(max(-south, north)))
    max_cosine = math.cos(math.radians(max(south, -north, 0)))
    shift = angle / max(min_cosine, 1e-12)
    if max_cosine > _MAX_COSINE_RATIO * min_cosine or width + 2 * shift >= 360:
        return None
    return SkyRange(((west - shift) % 360, (east + shift) % 360), (south, north))


def _narrow_range(footprint: SkyRange, angle: float) -> SkyRange | None:
    """Return about the largest range that lies `angle` degrees inside `footprint`, if any.

    Meridians converge at a pole, so the result omits a cap there to retain more of its RA range.
    """
    (west, east), (south, north) = footprint.ra, _offset_declinations(footprint, -angle)
    if (width := (east - west) % 360) == 0:
        return SkyRange(footprint.ra, (south, north)) if north - south >= angle else None
    limits = np.linspace(max(-south, north), max(south, -north, 0), 1000)  # of |Dec|
    cosines = np.maximum(np.cos(np.radians(limits)), 1e-12)
    shifts = np.degrees(np.arcsin(np.minimum(math.sin(math.radians(angle)) / cosines, 1)))
    bounds = np.clip([[south], [north]], -limits, limits)
    areas = np.diff(np.sin(np.radians(bounds)), axis=0)[0] * (width - 2 * shifts)
    is_valid = (bounds[1] - bounds[0] >= angle) & (width > 3 * shifts) & (shifts < 90)
    if not is_valid[index := np.argmax(areas * is_valid)]:
        return None
    shift, (south, north) = float(shifts[index]), bounds[:, index].tolist()
    return SkyRange(((west + shift) % 360, (east - shift) % 360), (south, north))


def _offset_pixels(footprint: Footprint, angle: float, max_nside: int = MAX_NSIDE) -> Mask | None:
    """Return the mask whose edge is at least `angle` radians from that of `footprint`."""
    nside = 1
    while get_pixel_radius(nside) > abs(angle) / 2 and nside < max_nside:
        nside *= 2
    cells, level, starts, stops = np.arange(12), 1, [], []
    while level <= nside:
        radius, size = get_pixel_radius(level), (nside // level) ** 2
        centers = get_pixel_centers(cells, level)
        depth = angle + footprint.compute_edge_angle(centers, abs(angle) + radius)
        is_inside = depth >= (-radius if level == nside and angle > 0 else radius)
        starts.append(cells[is_inside] * size)
        stops.append(starts[-1] + size)
        cells, level = get_child_pixels(cells[~is_inside & (depth > -radius)]), 2 * level
    # A bound that both ends one range and starts another joins the two.
    bounds = np.setxor1d(np.concatenate(starts), np.concatenate(stops))
    return Mask(nside, bounds.reshape(-1, 2)) if len(bounds) else None


def widen_footprint(footprint: Footprint, angle: float) -> Footprint:
    """Return `footprint` with its edge at least `angle` degrees farther out."""
    if footprint.is_full or not angle:
        return footprint
    if isinstance(footprint, SkyRange) and (wide_range := _widen_range(footprint, angle)):
        return wide_range
    mask = _offset_pixels(footprint, math.radians(angle))
    assert mask is not None
    return mask


def narrow_footprint(footprint: Footprint, angle: float) -> Footprint | None:
    """Return `footprint` with its edge at least `angle` degrees farther in, or None if it is empty.

    A range remains a range, and a mask is refined only up to a few million pixels.
    """
    if footprint.is_full:
        return footprint
    if isinstance(footprint, SkyRange):
        return _narrow_range(footprint, angle)
    max_nside = max(footprint.nside, footprint.find_nside(_NARROWED_PIXEL_COUNT))
    return _offset_pixels(footprint, -math.radians(angle), max_nside)
