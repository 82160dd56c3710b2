"""Deposit matter on the equiangular rings of a sphere: the launcher of ``rings.cu``."""

from gpukernels.launch import DeviceArray, launch_kernel


def deposit_points(
    position: DeviceArray, weights: DeviceArray, scale: float, sums: DeviceArray
) -> None:
    """Mirror `cpu_fallback.rings.deposit_points`, up to the rounding of float32."""
    args = position, weights, len(position), scale, len(sums) - 2, sums
    launch_kernel("rings.cu", "deposit_points", len(position), *args)
