"""The forces of an N-body simulation: the launcher of ``gravity.cu``."""

import numpy as np

from gpukernels.launch import WARP, DeviceArray, import_cupy, launch_kernel
from gpukernels.tree import HilbertCurve, build_boxes


def move_particles(
    potential: DeviceArray, position: DeviceArray, momentum: DeviceArray, kick: float, drift: float
) -> None:
    """Mirror `cpu_fallback.gravity.move_particles`, up to rounding."""
    args = potential, len(potential), position, momentum, len(position), kick, drift
    launch_kernel("gravity.cu", "move_particles", len(position), *args)


def sum_short_range(
    position: DeviceArray, period: float, cutoff: float, softening: float, opening: float
) -> DeviceArray:
    """Mirror `cpu_fallback.gravity.sum_short_range`, up to the error of their different trees."""
    cupy, count = import_cupy(), len(position)
    points = cupy.ascontiguousarray(position.T)
    order, _ = HilbertCurve(points).sort(points)
    boxes, levels = build_boxes(points)
    centres, forces = cupy.empty((3, -(-count // WARP)), np.float32), cupy.empty((count, 3), "f4")
    launch_kernel("gravity.cu", "average_leaves", count, points, count, centres)
    tree = points, count, boxes, levels, len(levels) - 1, centres
    args = *tree, period, cutoff, softening, opening, order, forces
    launch_kernel("gravity.cu", "sum_short_range", count, *args)
    return forces
