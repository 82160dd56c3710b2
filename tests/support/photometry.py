from dataclasses import replace

import numpy as np

import addgals_gpu as ag
from tests.support.mocks import COSMOLOGY


def create_identical_galaxies(magnitude, band, count=20_000):
    """Return `count` galaxies of one apparent magnitude."""
    coeffs = np.ones((1, 5))
    coeffs *= 10 ** (0.4 * (ag.apparent_magnitudes(coeffs, band, 0.5, COSMOLOGY)[0, 0] - magnitude))
    attrs = {"redshift": 0.5, "cosmology": vars(COSMOLOGY)}
    return ag.Catalog({"sed_coeffs": coeffs.repeat(count, 0), "id": np.zeros(count, int)}, attrs)


def add_lensing_columns(catalog, amplitude=0.1):
    """Return `catalog` with random convergences, shears, alignments and deflections."""
    values = np.random.default_rng(5).normal(0, amplitude, (6, len(catalog))).astype(np.float32)
    names = "kappa", "gamma1", "gamma2", "gamma1_ia", "gamma2_ia", "rotation"
    columns = dict(zip(names, values, strict=True))
    columns["magnification"] = 1 / abs((1 - values[0]) ** 2 - values[1] ** 2 - values[2] ** 2)
    columns |= {"ra_true": catalog["ra"], "dec_true": catalog["dec"]}
    columns |= {"ra": catalog["ra"] + 0.01, "dec": catalog["dec"] + 0.02}
    return replace(catalog, columns=catalog.columns | columns)
