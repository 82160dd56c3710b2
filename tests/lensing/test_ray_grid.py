"""The rays that a footprint requires."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from addgals_gpu.lensing.plane import MAX_DEFLECTION
from addgals_gpu.lensing.ray_grid import RayGrid, estimate_ray_bytes
from addgals_gpu.sky.coordinates import compute_angles, compute_unit_vectors
from addgals_gpu.sky.footprints import Mask, SkyRange
from cpu_fallback.rays import BLOCK_WIDTH, STENCIL_RADIUS


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    west=st.integers(0, 359),
    width=st.sampled_from([1, 20, 200, 360]),
    dec=st.lists(
        st.sampled_from([-90, -89, -30, 0, 1, 70, 88, 90]), min_size=2, max_size=2, unique=True
    ),
)
def test_blocks_contain_the_stencil_of_every_possible_image(west, width, dec):
    rng, footprint = np.random.default_rng(0), SkyRange((west - width, west), tuple(sorted(dec)))
    rays = RayGrid.enclose(footprint, math.radians(0.05 * math.sqrt(width)))
    ra, dec = (rng.uniform(low, high, 500) for low, high in ((west - width, west), sorted(dec)))
    sources = compute_unit_vectors(ra, rng.choice([*footprint.dec, *dec[:4]], 500))
    shifts = np.cross(sources, rng.normal(size=(500, 3)))
    images = sources + MAX_DEFLECTION * shifts / np.linalg.norm(shifts, axis=1)[:, None]
    longitude, latitude = compute_angles(images @ rays.frame.T)
    nodes = np.radians([latitude, (longitude + 180) % 360 - 180]).T / rays.spacing
    nodes += (BLOCK_WIDTH * np.array(rays.shape) - 1) / 2
    for corner in (-1, -1), (-1, 1), (1, -1), (1, 1):
        blocks = (nodes + (STENCIL_RADIUS - 0.5) * np.array(corner)).round() // BLOCK_WIDTH
        assert set(map(tuple, blocks)) <= set(map(tuple, rays.blocks))


def test_distant_patches_require_no_rays_between_them():
    footprint, spacing = Mask.from_pixels(16, [100, 1500, 3000]), math.radians(1 / 60)
    rays = RayGrid.enclose(footprint, spacing)
    assert 1 < rays.ray_count * spacing**2 / (4 * math.pi * footprint.fraction) < 3
    assert 1 <= estimate_ray_bytes(footprint, spacing) / (48 * rays.ray_count) < 1.3


def test_estimate_requires_no_grid():
    ray_count = math.radians(60) ** 2 / 1e-7**2
    assert 0.9 < estimate_ray_bytes(SkyRange((0, 60), (-30, 30)), 1e-7) / (48 * ray_count) < 1.2
