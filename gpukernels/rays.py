"""Trace rays through lens planes, and find images: the launchers of ``rays.cu``."""

import numpy as np

from cpu_fallback.rays import BLOCK_SIZE, RayBlocks
from gpukernels.launch import DeviceArray, import_cupy, launch_kernel


def sample_rings(
    values: DeviceArray, first_ring: int, spacing: float, directions: DeviceArray
) -> DeviceArray:
    """Mirror `cpu_fallback.rays.sample_rings`."""
    count = len(directions)
    result = import_cupy().empty((count, values.shape[2]), np.float32)
    args = values, *values.shape[:2], first_ring, spacing, directions, count, result
    launch_kernel("rays.cu", "sample_rings", count, *args)
    return result


def locate_rays(
    blocks: RayBlocks,
    corners: DeviceArray,
    state: DeviceArray,
    inverse_distance: float,
    coupling: float,
) -> tuple[DeviceArray, DeviceArray]:
    """Mirror `cpu_fallback.rays.locate_rays`."""
    cupy, count = import_cupy(), len(corners) * BLOCK_SIZE
    outputs = cupy.empty((count, 3), np.float64), cupy.empty((count, 2), np.float32)
    args = blocks.frame, corners, blocks.row_angles, blocks.column_angles, state, count
    launch_kernel("rays.cu", "locate_rays", count, *args, inverse_distance, coupling, *outputs)
    return outputs


def deflect_rays(
    state: DeviceArray,
    derivatives: DeviceArray,
    rotations: DeviceArray,
    inverse_distance: float,
    coupling: float,
    constant_weight: float,
    slope_weight: float,
) -> None:
    """Mirror `cpu_fallback.rays.deflect_rays`."""
    count = len(derivatives)
    args = state, derivatives, rotations, count, inverse_distance, coupling
    launch_kernel("rays.cu", "deflect_rays", count, *args, constant_weight, slope_weight)


def find_images(
    blocks: RayBlocks,
    state: DeviceArray,
    directions: DeviceArray,
    inverse_distances: DeviceArray,
    derivatives: DeviceArray,
    weights: DeviceArray,
    coupling: float,
    is_observed: bool,
) -> tuple[DeviceArray, DeviceArray]:
    """Mirror `cpu_fallback.rays.find_images`."""
    cupy, count = import_cupy(), len(directions)
    outputs = cupy.empty((count, 3), np.float64), cupy.empty((6, count), np.float32)
    grid = blocks.frame, blocks.block_indices, *blocks.block_indices.shape, blocks.spacing, state
    sources = directions, inverse_distances, derivatives, weights, count
    launch_kernel("rays.cu", "find_images", count, *grid, *sources, coupling, is_observed, *outputs)
    return outputs
