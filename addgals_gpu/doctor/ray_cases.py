"""The doctor's case for ray tracing: a quadrupole that lenses the whole sky."""

import math
from functools import partial
from typing import Any

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.lensing.plane import Plane
from addgals_gpu.lensing.ray_grid import RayGrid
from addgals_gpu.lensing.sphere import SpherePotential
from addgals_gpu.lensing.tracing import RayTracer
from addgals_gpu.sky.coordinates import compute_angles, compute_radii, compute_unit_vectors
from addgals_gpu.sky.footprints import FULL_SKY
from cpu_fallback.rays import STENCIL_RADIUS

_AXIS = np.array([0.02, 0.03, 0.01])  # the potential is (_AXIS · direction)² / 2


def _compute_derivatives(ra: HostArray, dec: HostArray) -> HostArray:
    """Return the five columns of `Potential.sample`. `dec` may continue past a pole."""
    radial, east, north = (
        compute_unit_vectors(*angles) @ _AXIS
        for angles in ((ra, dec), (ra + 90, 0 * dec), (ra, dec + 90))
    )
    kappa, gamma1 = (east**2 + north**2) / 2 - radial**2, (east**2 - north**2) / 2
    return np.column_stack([radial * east, radial * north, kappa, gamma1, east * north])


def _solve_lens_equation(position: HostArray, distance: float) -> HostArray:
    """Return κ, γ1 and γ2 at the images of `position`, by fixed-point iteration."""
    weights = 1 - distance / (radii := compute_radii(position)[:, None])
    images = position / radii
    for _ in range(3):
        images = position / radii + weights * (images @ _AXIS)[:, None] * _AXIS
        images /= compute_radii(images)[:, None]
    return (weights * _compute_derivatives(*compute_angles(images))[:, 2:] * [1, 1, -1]).T


def build_ray_case(points: HostArray, box_size: float) -> tuple[Any, ...]:
    """Return the fields of a `KernelCase` with about one ray for each of `points`."""
    ring_count = max(math.isqrt(len(points) // 2), 48)
    rings = np.arange(-STENCIL_RADIUS, ring_count + STENCIL_RADIUS)
    columns = np.arange(-STENCIL_RADIUS, 2 * ring_count + STENCIL_RADIUS + 2)
    ra, dec = np.meshgrid(180 * (columns / ring_count - 1), 90 - 180 * (rings + 0.5) / ring_count)
    values = _compute_derivatives(ra.ravel(), dec.ravel()).reshape(*ra.shape, 5)
    rays, distance = RayGrid.enclose(FULL_SKY, math.pi / ring_count), box_size / 2
    position = points + np.array([1, -0.5, 0]) * box_size

    def trace_rays(values: Array, position: Array, backend: Backend) -> HostArray:
        tracer = RayTracer(rays, Cosmology(0.3, 0.7), backend)
        potential = SpherePotential(values, -STENCIL_RADIUS, rays.spacing, backend)
        tracer.advance(Plane(distance, 0, 2 * distance, 1, potential))
        result = tracer.lens_sources(position, None)
        return np.array([result["kappa"], result["gamma1"], result["gamma2"]])

    inputs, exact = (
        (np.float32(values), position),
        partial(_solve_lens_equation, position, distance),
    )
    return "Ray tracing", inputs, trace_rays, exact, 1e-4, 1e-5, True
