from dataclasses import asdict

import numpy as np

import addgals_gpu as ag
from addgals_gpu.sky.randoms import iter_random_angles


def create_sky_catalog(row_count, footprint, seed=0):
    """Return a lightcone of uniform angles, with random shears and other columns."""
    footprint, rng = ag.parse_footprint(footprint), np.random.default_rng(seed)
    angles = next(iter_random_angles(footprint, 2 * row_count, seed))[:row_count]
    assert len(angles) == row_count
    columns = {name: rng.normal(0.02, 0.2, row_count) for name in ("gamma1", "gamma2", "e1", "e2")}
    columns |= {
        "kappa": rng.normal(0, 0.1, row_count),
        "redshift": rng.uniform(0.1, 0.2, row_count),
        "mag_r": rng.uniform(-22, -19, row_count),
        "g_r": rng.uniform(0.4, 1.2, row_count),
        "r_delta": rng.uniform(0.5, 2, row_count),
        "halo_mass": 10 ** rng.uniform(12.5, 14.5, row_count),
        "central": rng.random(row_count) < 0.5,
    }
    attrs = {"kind": "galaxies", "footprint": str(footprint)}
    attrs["cosmology"] = asdict(ag.Cosmology(Om0=0.3, h=0.7))
    return ag.Catalog(angles.columns | columns, attrs)
