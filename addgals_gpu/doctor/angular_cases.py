"""The case of the kernel ``sky_pairs``, and its brute force by spherical trigonometry."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from addgals_gpu.backend import Array, Backend, HostArray, to_host
from addgals_gpu.catalog import Catalog
from addgals_gpu.stats.angular import shear_correlation, tangential_shear


def compute_pair_geometry(first: Catalog, second: Catalog) -> tuple[HostArray, HostArray]:
    """Return the angles in degrees, and γ_t + iγ_× of `second`, with a row for each of `first`."""
    ra = np.radians(first["ra"][:, None] - second["ra"])
    first_dec, dec = np.radians(first["dec"])[:, None], np.radians(second["dec"])
    west = -np.cos(first_dec) * np.sin(ra)
    north = np.cos(dec) * np.sin(first_dec) - np.sin(dec) * np.cos(first_dec) * np.cos(ra)
    cosine = np.sin(dec) * np.sin(first_dec) + np.cos(dec) * np.cos(first_dec) * np.cos(ra)
    rotation = np.exp(-2j * np.arctan2(north, west))
    angles = np.degrees(np.arctan2(np.hypot(west, north), cosine))
    return angles, -(second["gamma1"] + 1j * second["gamma2"]) * rotation


def build_angular_cases(
    points: HostArray, box_size: float, rng: Generator
) -> Iterator[tuple[Any, ...]]:
    """Yield the fields of a `KernelCase`, for `points` projected on a field across RA = 0."""
    is_timed = len(points) > 50_000  # otherwise the brute force needs few points
    stride = max(len(points) >> (19 if is_timed else 9), 1)
    angles = points[::stride, :2].astype(np.float64) * (20 / box_size) + [-10, 50]
    rows = np.column_stack([angles, rng.normal(0.1, 0.2, angles.shape)])
    edges = np.geomspace(0.01, 1, 11) * (0.25 if is_timed else 2)

    def create_catalog(rows: Array) -> Catalog:
        return Catalog(dict(zip(("ra", "dec", "gamma1", "gamma2"), to_host(rows).T, strict=True)))

    def measure_shears(rows: Array, backend: Backend) -> HostArray:
        sample = create_catalog(rows)
        xi = shear_correlation(sample, edges, exact=True, backend=backend)
        gamma = tangential_shear(sample, sample, edges, exact=True, backend=backend)
        return np.nan_to_num([xi.xi_plus.value, gamma.gamma_t.value])

    def compute_expected() -> HostArray:
        separations, shears = compute_pair_geometry(*[create_catalog(rows)] * 2)
        counts = np.histogram(separations, edges)[0].clip(1)
        terms = (shears * shears.T.conj()).real, shears.real
        return np.array([np.histogram(separations, edges, weights=t)[0] / counts for t in terms])

    yield "Shears of pairs on the sky", (rows,), measure_shears, compute_expected, 1e-8, 1e-8, True
