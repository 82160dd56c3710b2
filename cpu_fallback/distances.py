"""Compute squared distances between points and between boxes, as float32 bits.

A separation is computed in the coordinates' type and rounded to float32; the squares are summed as
``(x² + y²) + z²``, unfused. `gpukernels/distances.cuh` does the same, bit for bit. Every step is
monotonic, so the bounds for a box are exact for the rounded distances of the points inside it.

A `period` of None means open space. Across a periodic boundary the separation is ``low - (high -
period)``, whose inner difference is exact whenever that image is the nearest.
"""

import math
from typing import NamedTuple

import numpy as np

from cpu_fallback import simd
from cpu_fallback.simd import LANES, Pointer, Vector, inlined
from cpu_fallback.tree import BOX_FLOATS, Axes, load_points


class Box(NamedTuple):
    """The minimum and maximum corners of a box, or of a vector of boxes."""

    low: Axes
    high: Axes


@inlined
def _sum_squares(x: Vector, y: Vector, z: Vector) -> Vector:
    x, y, z = simd.to_float32(x), simd.to_float32(y), simd.to_float32(z)
    return simd.as_int(x * x + y * y + z * z)


@inlined
def to_distances(bits: Vector) -> Vector:
    """Return the distances whose squares have these `bits`, or zero for negative `bits`."""
    return simd.compute_sqrt(simd.as_float(simd.maximum(bits, 0)))


@inlined
def _wrap_separation(points: Vector, query: float, period: float) -> Vector:
    low, high = simd.minimum(points, query), simd.maximum(points, query)
    return simd.minimum(high - low, low - (high - period))


@inlined
def measure_points(points: Axes, query: Axes, period: float | None) -> Vector:
    """Return the squared distances from a vector of `points` to one `query`."""
    if period is None:
        return _sum_squares(points.x - query.x, points.y - query.y, points.z - query.z)
    return _sum_squares(
        _wrap_separation(points.x, query.x, period),
        _wrap_separation(points.y, query.y, period),
        _wrap_separation(points.z, query.z, period),
    )


@inlined
def measure_gaps(
    low: Vector, high: Vector, first: float, last: float, period: float | None
) -> Vector:
    """Return the minimum and the negated maximum separation of [low, high] and [first, last]."""
    after, before = low - last, first - high
    near = simd.maximum(0, simd.maximum(after, before))
    far = simd.minimum(after, before)
    if period is not None:
        near = simd.minimum(near, simd.minimum(first - (high - period), low - (last - period)))
        far = simd.maximum(far, simd.maximum((low - period) - last, (first - period) - high))
    return near, far


@inlined
def measure_boxes(boxes: Box, queries: Box, period: float | None) -> tuple[Vector, Vector]:
    """Return lower and upper bounds of the squared distances from `boxes` to a box of `queries`."""
    near_x, far_x = measure_gaps(boxes.low.x, boxes.high.x, queries.low.x, queries.high.x, period)
    near_y, far_y = measure_gaps(boxes.low.y, boxes.high.y, queries.low.y, queries.high.y, period)
    near_z, far_z = measure_gaps(boxes.low.z, boxes.high.z, queries.low.z, queries.high.z, period)
    return _sum_squares(near_x, near_y, near_z), _sum_squares(far_x, far_y, far_z)


@inlined
def measure_nearest(boxes: Box, query: Axes, period: float | None) -> Vector:
    """Return the lower bound of `measure_boxes` for one `query`, in fewer instructions."""
    if period is not None:
        return measure_boxes(boxes, Box(query, query), period)[0]
    return _sum_squares(
        simd.minimum(boxes.high.x, simd.maximum(boxes.low.x, query.x)) - query.x,
        simd.minimum(boxes.high.y, simd.maximum(boxes.low.y, query.y)) - query.y,
        simd.minimum(boxes.high.z, simd.maximum(boxes.low.z, query.z)) - query.z,
    )


@inlined
def _compute_offset(values: Vector, centre: float, period: float | None) -> Vector:
    offset = values - centre
    if period is not None:
        wrapped = simd.where(offset > 0, (values - period) - centre, values - (centre - period))
        offset = simd.where((offset > 0.5 * period) | (offset < -0.5 * period), wrapped, offset)
    return simd.to_float32(offset)


@inlined
def compute_offsets(points: Axes, centre: Axes, period: float | None) -> tuple[Axes, Vector]:
    """Return the vectors from `centre` to the nearest images of `points`, and their squares."""
    x = _compute_offset(points.x, centre.x, period)
    y = _compute_offset(points.y, centre.y, period)
    z = _compute_offset(points.z, centre.z, period)
    return Axes(x, y, z), simd.multiply_add(x, x, simd.multiply_add(y, y, z * z))


@inlined
def load_boxes(level: Pointer, parent: int) -> Box:
    """Load the boxes of the children of `parent`, from one `level` of `build_boxes`."""
    block = simd.offset_pointer(level, parent * BOX_FLOATS)
    lows = Axes(block, simd.offset_pointer(block, LANES), simd.offset_pointer(block, 2 * LANES))
    return Box(load_points(lows, 0), load_points(lows, 3 * LANES))


@inlined
def get_centre(box: Box) -> Axes:
    """Return the centre of `box`."""
    half = np.float32(0.5)
    low, high = box
    return Axes(half * (low.x + high.x), half * (low.y + high.y), half * (low.z + high.z))


@inlined
def bound_lanes(group: Axes, lanes: int) -> Box:
    """Return the bounding box of the points of `group` whose bits are set in `lanes`."""
    mask = simd.to_mask(lanes)
    return Box(
        Axes(
            simd.reduce_min(simd.where(mask, group.x, math.inf)),
            simd.reduce_min(simd.where(mask, group.y, math.inf)),
            simd.reduce_min(simd.where(mask, group.z, math.inf)),
        ),
        Axes(
            simd.reduce_max(simd.where(mask, group.x, -math.inf)),
            simd.reduce_max(simd.where(mask, group.y, -math.inf)),
            simd.reduce_max(simd.where(mask, group.z, -math.inf)),
        ),
    )
