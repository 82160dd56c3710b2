"""Deposit matter on the grids of a field, and sample its potential: launches ``field.cu``."""

import numpy as np

from gpukernels.launch import DeviceArray, import_cupy, launch_kernel


def deposit_points(
    position: DeviceArray,
    weights: DeviceArray,
    weight_scale: float,
    axes: DeviceArray,
    spacing: float,
    half_counts: DeviceArray,
    sums: DeviceArray,
) -> None:
    """Mirror `cpu_fallback.field.deposit_points`, up to rounding."""
    points = position, len(position), weights, sums.shape[1], weight_scale
    levels = axes, spacing, half_counts, len(half_counts), sums
    launch_kernel("field.cu", "deposit_points", len(position), *points, *levels)


def add_coarse_level(coarse: DeviceArray, fine: DeviceArray) -> None:
    """Mirror `cpu_fallback.field.add_coarse_level`, up to rounding."""
    args = coarse, *coarse.shape, fine, *fine.shape
    launch_kernel("field.cu", "add_coarse_level", fine.size, *args)


def sample_potential(
    coefficients: DeviceArray,
    total_mass: DeviceArray,
    axes: DeviceArray,
    spacing: float,
    directions: DeviceArray,
) -> DeviceArray:
    """Mirror `cpu_fallback.field.sample_potential`, up to rounding."""
    count = len(directions)
    out = import_cupy().empty((count, 5), np.float32)
    potential = coefficients, *coefficients.shape, total_mass, axes, spacing
    launch_kernel("field.cu", "sample_potential", count, *potential, directions, count, out)
    return out
