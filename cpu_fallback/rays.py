"""Trace a grid of rays through lens planes, and find the images of sources among them.

A ray's state is two rows of six values: the offset (x, y) of the ray from its observed direction,
and the Jacobian minus the identity (xx, xy, yx, yy), on the grid's east and north at that
direction. Where the inverse distance is c, the six values are the first row plus c times the
second. Offsets are small angles, so terms of relative size offset² are neglected.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpu_fallback.simd import (
    LANES,
    Pointer,
    broadcast,
    get_pointer,
    inlined,
    kernel,
    load,
    multiply_add,
    store,
)

Array = NDArray[Any]
Triple = tuple[float, float, float]

BLOCK_WIDTH = 16
"""Rays along each side of a block."""

BLOCK_SIZE = BLOCK_WIDTH**2

STATE_SIZE = 12
"""Values per ray. The state has one more row than rays, so that a vector load stays inside it."""

STENCIL_RADIUS = 3
"""Nodes on each side of a point that its interpolation reads."""

_FIELD_COUNT = 5
_MAX_ITERATIONS = 100
_TOLERANCE = 2e-3  # in units of the spacing; the last step is applied too
_MIN_EIGENVALUE = 0.05


class RayBlocks(NamedTuple):
    """Square blocks of a grid in longitude and latitude, which is centred on (0, 0) in `frame`."""

    spacing: float  # in radians
    frame: Any  # (3, 3): rows are the grid's axes in the lightcone's coordinates
    block_indices: Any  # int32 (block rows, block columns): the index in `corners`, or -1
    corners: Any  # int32 (blocks, 2): the first row and column of each block that has rays
    row_angles: Any  # (rows, 2): the cosine and sine of each latitude
    column_angles: Any  # (columns, 2): those of each longitude


@inlined
def _compute_dot(a: Triple, b: Triple) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _to_grid(frame: Array, vector: Triple) -> Triple:
    return (
        _compute_dot(_get_row(frame, 0), vector),
        _compute_dot(_get_row(frame, 1), vector),
        _compute_dot(_get_row(frame, 2), vector),
    )


@inlined
def _from_grid(frame: Array, vector: Triple) -> Triple:
    return _combine(vector, _get_row(frame, 0), _get_row(frame, 1), _get_row(frame, 2))


@inlined
def _get_row(vectors: Array, row: int) -> Triple:
    return vectors[row, 0], vectors[row, 1], vectors[row, 2]


@inlined
def _combine(weights: Triple, a: Triple, b: Triple, c: Triple) -> Triple:
    return (
        _compute_dot(weights, (a[0], b[0], c[0])),
        _compute_dot(weights, (a[1], b[1], c[1])),
        _compute_dot(weights, (a[2], b[2], c[2])),
    )


@inlined
def _displace(direction: Triple, east: Triple, north: Triple, x: float, y: float) -> Triple:
    """Return the unit vector at the offset (`x`, `y`) in the tangent plane of `direction`."""
    scale = 1 / math.sqrt(1 + x * x + y * y)
    return _combine((scale, scale * x, scale * y), direction, east, north)


@inlined
def _compute_axes(direction: Triple) -> tuple[Triple, Triple]:
    """Return east and north at `direction`. A pole has those of longitude 0."""
    x, y, z = direction
    radius = math.sqrt(x * x + y * y)
    cosine, sine = (x / radius, y / radius) if radius > 0 else (1.0, 0.0)
    return (-sine, cosine, 0.0), (-z * cosine, -z * sine, radius)


@inlined
def _compute_rotation(direction: Triple, x_axis: Triple, y_axis: Triple) -> tuple[float, float]:
    """Return the cosine and sine of the angle from `x_axis` to east at a nearby `direction`."""
    is_pole = direction[0] == 0 and direction[1] == 0
    east = (-direction[1], 1.0 if is_pole else direction[0], 0.0)
    cosine, sine = _compute_dot(east, x_axis), _compute_dot(east, y_axis)
    scale = 1 / math.sqrt(cosine * cosine + sine * sine + 1e-300)
    return cosine * scale, sine * scale


@inlined
def _rotate_shear(first: float, second: float, cosine: float, sine: float) -> tuple[float, float]:
    """Return a spin-2 quantity after it is rotated by the angle with this `cosine` and `sine`."""
    real, imaginary = cosine * cosine - sine * sine, (cosine + cosine) * sine
    return first * real - second * imaginary, first * imaginary + second * real


@inlined
def _clamp(value: float, high: float) -> float:
    """Return `value` within 0 to `high`. NaN gives 0, so that the result is always a safe index."""
    return min(value, high) if value > 0 else 0.0


@inlined
def _compute_weights(fraction: float) -> Any:
    """Return Lagrange's weights of the nodes -2 to 3, at a point `fraction` past node 0."""
    t, f = np.float32(fraction), np.float32
    a, b, c, d, e, g = t + f(2), t + f(1), t, t - f(1), t - f(2), t - f(3)
    low, middle, high = a * b, c * d, e * g
    return (
        f(-1 / 120) * b * (middle * high),
        f(1 / 24) * a * (middle * high),
        f(-1 / 12) * d * (low * high),
        f(1 / 12) * c * (low * high),
        f(-1 / 24) * g * (low * middle),
        f(1 / 120) * e * (low * middle),
    )


@inlined
def _compute_arctangent(y: float, x: float) -> float:
    """Return atan2(`y`, `x`) within 2e-11, without a branch or a call, so that loops vectorise."""
    small, large = min(abs(x), abs(y)), max(abs(x), abs(y))
    is_reduced = small > 0.41421356237309503 * large  # tan(π/8)
    t = (small - large if is_reduced else small) / (small + large if is_reduced else large + 1e-300)
    square, series = t * t, 0.0
    for order in range(11, -1, -1):
        series = 1 / (2 * order + 1) - square * series
    angle = t * series + (math.pi / 4 if is_reduced else 0.0)
    angle = math.pi / 2 - angle if abs(y) > abs(x) else angle
    angle = math.pi - angle if x < 0 else angle
    return -angle if y < 0 else angle


@kernel
def sample_rings(values: Array, first_ring: int, spacing: float, directions: Array) -> Array:
    """Interpolate `values`, float32 of shape (rings, columns, 5), at the unit `directions`.

    Row j lies at colatitude (`first_ring` + j + 1/2) `spacing`, and column i at longitude
    (i - `STENCIL_RADIUS`) `spacing` - π. There are 2 `STENCIL_RADIUS` + 2 columns more than a
    circle. A direction beyond the rings gets the values at their edge.
    """
    count, (ring_count, column_count, _) = len(directions), values.shape
    result = np.empty((count, _FIELD_COUNT), np.float32)
    rows, columns, sums = np.empty(count), np.empty(count), np.empty(2 * LANES, np.float32)
    source, vectors, scale = get_pointer(values), get_pointer(directions), 1 / spacing
    for i in range(count):
        x, y, z = vectors[3 * i], vectors[3 * i + 1], vectors[3 * i + 2]
        row = _compute_arctangent(math.sqrt(x * x + y * y), z) * scale - (first_ring + 2.5)
        rows[i] = _clamp(row, ring_count - 6.0)
        columns[i] = _clamp((_compute_arctangent(y, x) + math.pi) * scale + 1, column_count - 7.0)
    buffer, output = get_pointer(sums), get_pointer(result)
    for i in range(count):
        row, column = int(rows[i]), int(columns[i])
        weights = _compute_weights(rows[i] - row)
        start = (row * column_count + column) * _FIELD_COUNT
        low = high = broadcast(np.float32(0))
        for j in range(6):
            index, weight = start + j * column_count * _FIELD_COUNT, broadcast(weights[j])
            low = multiply_add(load(source, index), weight, low)
            high = multiply_add(load(source, index + LANES), weight, high)
        store(buffer, 0, low)
        store(buffer, LANES, high)
        weights = _compute_weights(columns[i] - column)
        for field in range(_FIELD_COUNT):
            total = np.float32(0)
            for j in range(6):
                total += weights[j] * buffer[j * _FIELD_COUNT + field]
            output[i * _FIELD_COUNT + field] = total
    return result


@kernel
def locate_rays(
    blocks: RayBlocks, corners: Array, state: Array, inverse_distance: float, coupling: float
) -> tuple[Array, Array]:
    """Return the direction at a plane of each ray of some blocks, and the rotation to its axes.

    `corners` and `state` are the rows of those blocks. The rotation is the cosine and sine of the
    angle from the ray's x axis to east at the plane. `coupling` is 1, or 0 for undeflected rays.
    """
    directions = np.empty((len(corners) * BLOCK_SIZE, 3))
    rotations = np.empty((len(corners) * BLOCK_SIZE, 2), np.float32)
    frame, latitudes, longitudes = blocks.frame, blocks.row_angles, blocks.column_angles
    values, pole = get_pointer(state), _get_row(frame, 2)
    for block in range(len(corners)):
        for i in range(BLOCK_WIDTH):
            column = corners[block, 1] + i
            meridian = _from_grid(frame, (longitudes[column, 0], longitudes[column, 1], 0.0))
            east = _from_grid(frame, (-longitudes[column, 1], longitudes[column, 0], 0.0))
            for j in range(BLOCK_WIDTH):
                row, ray = np.uintp(corners[block, 0] + j), block * BLOCK_SIZE + j * BLOCK_WIDTH + i
                observed = _add_scaled(latitudes[row, 0], meridian, latitudes[row, 1], pole)
                north = _add_scaled(-latitudes[row, 1], meridian, latitudes[row, 0], pole)
                index = ray * STATE_SIZE
                x = coupling * (values[index] + inverse_distance * values[index + 6])
                y = coupling * (values[index + 1] + inverse_distance * values[index + 7])
                direction = _displace(observed, east, north, x, y)
                directions[ray, 0], directions[ray, 1], directions[ray, 2] = direction
                rotations[ray, 0], rotations[ray, 1] = _compute_rotation(direction, east, north)
    return directions, rotations


@inlined
def _add_scaled(a: float, first: Triple, b: float, second: Triple) -> Triple:
    return a * first[0] + b * second[0], a * first[1] + b * second[1], a * first[2] + b * second[2]


@kernel
def deflect_rays(
    state: Array,
    derivatives: Array,
    rotations: Array,
    inverse_distance: float,
    coupling: float,
    constant_weight: float,
    slope_weight: float,
) -> None:
    """Add a plane to the `state` of rays, from the `derivatives` of its potential at each.

    The next three arguments are those of `locate_rays`. The plane adds its deflection, and its
    Hessian times the Jacobian, to the state's two rows with the two weights.
    """
    one, values = np.float32(1), get_pointer(state)
    c, scale = np.float32(inverse_distance), np.float32(coupling)
    constant, slope = np.float32(constant_weight), np.float32(slope_weight)
    for ray in range(len(derivatives)):
        cosine, sine, index = rotations[ray, 0], rotations[ray, 1], ray * STATE_SIZE
        east, north, kappa = derivatives[ray, 0], derivatives[ray, 1], derivatives[ray, 2]
        gamma1, gamma2 = _rotate_shear(derivatives[ray, 3], derivatives[ray, 4], cosine, sine)
        xx = scale * (values[index + 2] + c * values[index + 8]) + one
        xy = scale * (values[index + 3] + c * values[index + 9])
        yx = scale * (values[index + 4] + c * values[index + 10])
        yy = scale * (values[index + 5] + c * values[index + 11]) + one
        terms = (
            cosine * east - sine * north,
            sine * east + cosine * north,
            (kappa + gamma1) * xx + gamma2 * yx,
            (kappa + gamma1) * xy + gamma2 * yy,
            gamma2 * xx + (kappa - gamma1) * yx,
            gamma2 * xy + (kappa - gamma1) * yy,
        )
        for k in range(6):
            values[index + k] += constant * terms[k]
            values[index + 6 + k] += slope * terms[k]


@inlined
def _interpolate_state(
    block_indices: Array,
    spacing: float,
    state: Pointer,
    direction: Triple,
    inverse_distance: float,
    buffer: Pointer,
) -> Any:
    """Return the six values at `direction`, in the grid's frame. A missing ray contributes 0."""
    x, y, z = direction
    row_count, column_count = (
        BLOCK_WIDTH * block_indices.shape[0],
        BLOCK_WIDTH * block_indices.shape[1],
    )
    row = _compute_arctangent(z, math.sqrt(x * x + y * y)) / spacing + (row_count - 5) / 2
    column = _compute_arctangent(y, x) / spacing + (column_count - 5) / 2
    row, column = _clamp(row, row_count - 6.0), _clamp(column, column_count - 6.0)
    first_row, first_column = int(row), int(column)
    row_weights = _compute_weights(row - first_row)
    column_weights = _compute_weights(column - first_column)
    total = broadcast(np.float32(0))
    for j in range(6):
        block_row, local_row = divmod(first_row + j, BLOCK_WIDTH)
        row_total = broadcast(np.float32(0))
        for i in range(6):
            block_column, local_column = divmod(first_column + i, BLOCK_WIDTH)
            block = block_indices[np.uintp(block_row), np.uintp(block_column)]
            if block >= 0:
                ray = block * BLOCK_SIZE + local_row * BLOCK_WIDTH + local_column
                weight = broadcast(column_weights[i])
                row_total = multiply_add(load(state, ray * STATE_SIZE), weight, row_total)
        total = multiply_add(row_total, broadcast(row_weights[j]), total)
    store(buffer, 0, total)
    return (
        buffer[0] + inverse_distance * buffer[6],
        buffer[1] + inverse_distance * buffer[7],
        buffer[2] + inverse_distance * buffer[8],
        buffer[3] + inverse_distance * buffer[9],
        buffer[4] + inverse_distance * buffer[10],
        buffer[5] + inverse_distance * buffer[11],
    )


@inlined
def _compute_step(values: Any, x: float, y: float) -> tuple[float, float]:
    """Return Newton's step for the residual (`x`, `y`), with a positive definite Jacobian.

    The step then descends the arrival time, so the search ends at a minimum, which always exists.
    """
    _, _, xx, xy, yx, yy = values
    smallest = 1 + (xx + yy) / 2 - math.sqrt((xx - yy) ** 2 + (xy + yx) ** 2) / 2
    diagonal = 1 + max(_MIN_EIGENVALUE - smallest, 0.0)
    xx, yy = xx + diagonal, yy + diagonal
    scale = 1 / (xx * yy - xy * yx)
    return (xy * y - yy * x) * scale, (yx * x - xx * y) * scale


@kernel
def find_images(
    blocks: RayBlocks,
    state: Array,
    directions: Array,
    inverse_distances: Array,
    derivatives: Array,
    weights: Array,
    coupling: float,
    is_observed: bool,
) -> tuple[Array, Array]:
    """Return the direction of the image of each source, and six float32 rows of values there.

    The rows are κ, γ1, γ2 and the rotation (A_xy - A_yx) / 2 of the Jacobian A, and the two shears
    of `derivatives`, all on east and north at the image. `derivatives` are those of the sources'
    own plane at `directions`, which is not in `state`, and which lenses them with `weights`. With
    `is_observed`, the `directions` are the images. `coupling` is that of `locate_rays`.
    """
    images, result = np.empty_like(directions), np.empty((6, len(directions)), np.float32)
    frame, spacing, block_indices = blocks.frame, blocks.spacing, blocks.block_indices
    sums = np.empty(LANES, np.float32)
    for row in range(len(directions)):
        source, weight = _get_row(directions, row), weights[row]
        source_east, source_north = _compute_axes(source)
        x, y = weight * derivatives[row, 0], weight * derivatives[row, 1]
        target = _to_grid(frame, _displace(source, source_east, source_north, x, y))
        image = _to_grid(frame, source) if is_observed else target
        max_step, previous_x, previous_y = math.pi, 0.0, 0.0
        for _ in range(_MAX_ITERATIONS):
            east, north = _compute_axes(image)
            values = _interpolate_state(
                block_indices,
                spacing,
                get_pointer(state),
                image,
                inverse_distances[row],
                get_pointer(sums),
            )
            if is_observed:
                break
            scale = 1 / max(_compute_dot(target, image), 0.5)
            x = values[0] - scale * _compute_dot(target, east)
            y = values[1] - scale * _compute_dot(target, north)
            step_x, step_y = _compute_step(values, x, y)
            length = math.sqrt(step_x * step_x + step_y * step_y)
            # A reversal means that the last step passed the minimum.
            if step_x * previous_x + step_y * previous_y < 0:
                max_step = 0.7 * math.sqrt(previous_x * previous_x + previous_y * previous_y)
            limit = min(max_step, max(2 * math.sqrt(x * x + y * y), spacing))
            scale = limit / length if length > limit else 1.0
            previous_x, previous_y, max_step = scale * step_x, scale * step_y, 1.2 * max_step
            image = _displace(image, east, north, previous_x, previous_y)
            if length < _TOLERANCE * spacing:
                break
        image = source if is_observed else _from_grid(frame, image)
        images[row, 0], images[row, 1], images[row, 2] = image
        cosine, sine = _compute_rotation(image, _from_grid(frame, east), _from_grid(frame, north))
        _, _, xx, xy, yx, yy = values
        kappa, rotation = -(xx + yy) / 2, (xy - yx) / 2
        gamma1, gamma2 = _rotate_shear((yy - xx) / 2, -(xy + yx) / 2, cosine, -sine)
        cosine, sine = _compute_rotation(image, source_east, source_north)
        shear1, shear2 = _rotate_shear(derivatives[row, 3], derivatives[row, 4], cosine, -sine)
        # The own plane multiplies the Jacobian by 1 - U, where U has the parts (k, g1, g2).
        k, g1, g2 = weight * derivatives[row, 2], weight * shear1, weight * shear2
        result[0, row] = kappa + k - coupling * (k * kappa + g1 * gamma1 + g2 * gamma2)
        result[1, row] = gamma1 + g1 - coupling * (k * gamma1 + g1 * kappa + g2 * rotation)
        result[2, row] = gamma2 + g2 - coupling * (k * gamma2 + g2 * kappa - g1 * rotation)
        result[3, row] = rotation - coupling * (k * rotation + g2 * gamma1 - g1 * gamma2)
        result[4, row], result[5, row] = shear1, shear2
    return images, result
