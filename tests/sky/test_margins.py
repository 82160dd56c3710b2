"""Widening or narrowing a footprint moves every part of its edge by at least the angle."""

import numpy as np
import pytest

from addgals_gpu.sky.coordinates import compute_unit_vectors
from addgals_gpu.sky.footprints import FULL_SKY, Mask, SkyRange
from addgals_gpu.sky.margins import MAX_OVERSHOOT, narrow_footprint, widen_footprint
from tests.support.cones import draw_directions

ANGLE = 1.0  # degrees
POLAR_RANGES = SkyRange((0, 90), (0, 90)), SkyRange((1, 0), (-89.5, -60))


@pytest.mark.parametrize(
    "footprint",
    [
        SkyRange((350, 20), (-10, 30)),
        SkyRange((0, 360), (70, 90)),
        *POLAR_RANGES,
        Mask.from_pixels(2, [0, 3, 17]),
    ],
    ids=str,
)
@pytest.mark.parametrize("sign", [1, -1])
def test_edge_moves_by_the_angle(footprint, sign):
    """The oracle is whether a circle around a direction reaches across the original edge."""
    directions = draw_directions(20_000)
    is_near = np.abs(footprint.compute_edge_angle(directions)) < np.radians(5 * ANGLE)
    directions = directions[is_near]
    first = np.cross(directions, compute_unit_vectors([12], [34]))
    first /= np.linalg.norm(first, axis=1, keepdims=True)
    second = np.cross(directions, first)

    def is_reached(radius):
        result = footprint.contains(directions) == (sign > 0)
        for angle in np.linspace(0, 2 * np.pi, 60, endpoint=False):
            offset = np.tan(np.radians(radius)) * (np.cos(angle) * first + np.sin(angle) * second)
            result |= footprint.contains(directions + offset) == (sign > 0)
        return result

    result = (widen_footprint if sign > 0 else narrow_footprint)(footprint, ANGLE)
    actual = result.contains(directions) == (sign > 0)
    assert actual[is_reached(ANGLE)].all()
    assert not actual.all()
    if sign < 0 and footprint in POLAR_RANGES:  # they remain ranges, without a cap at the pole
        assert isinstance(result, SkyRange)
        assert result.area > 0.8 * footprint.area
        return
    within_overshoot = np.any([is_reached(r * ANGLE) for r in (1, 2, MAX_OVERSHOOT)], axis=0)
    assert within_overshoot[actual].mean() > 0.99


def test_full_sky_has_no_edge_and_a_small_field_vanishes():
    assert narrow_footprint(FULL_SKY, ANGLE) is FULL_SKY
    assert narrow_footprint(SkyRange((0, 1), (0, 1)), ANGLE) is None
    assert narrow_footprint(SkyRange((0, 1), (0, 40)), ANGLE) is None


@pytest.mark.parametrize("octant", [POLAR_RANGES[0], Mask.from_pixels(1, [0])], ids=str)
def test_wide_footprint_narrowed_by_arcminutes_has_a_small_mask_file(octant):
    narrow = narrow_footprint(octant, 1.6 / 60)
    assert narrow.nside <= 2048
    assert 0.985 < narrow.area / octant.area < 1
