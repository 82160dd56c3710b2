"""Fit the built-in model of sizes and shapes to the GALFIT fits of 3D-HST's COSMOS field.

python -m bench.default_shapes --data DATA --output addgals_gpu/data/shapes-2027.json
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table
from scipy.optimize import minimize

from addgals_gpu.backend import HostArray
from addgals_gpu.photometry.profiles import SERSIC_RANGE
from addgals_gpu.photometry.shapes import (
    ARCSEC_PER_RADIAN,
    MAX_ELLIPTICITY,
    ShapeClass,
    compute_features,
)
from bench.survey_checks import Columns, select_rows
from bench.tools import DATA_DIRECTORY

_PIVOT_REDSHIFT = 2.2  # at which F160W is at 5000 Å in the rest frame
_MAX_DEVIATION = 3.5  # standard deviations of ln R; blends and wrong redshifts lie beyond
_SLOPE_PRIOR = 3.0  # the standard deviation of a coefficient, which restrains collinear ones


def read_galaxies(data: Path) -> Columns:
    """Return the galaxies whose fits are reliable. `radius` is in kpc/h, at rest-frame 5000 Å."""
    table = Table.read(data / "3dhst/cosmos.fits.gz")
    rows = {name: np.array(table[name], float) for name in table.colnames}
    # Most bright galaxies have the flag 1. Objects below 0.04 arcsec are stars.
    is_reliable = (rows["galfit_flag"] <= 1) & (rows["f160w"] < 24.5) & (rows["re"] > 0.04)
    is_reliable &= (rows["z_peak"] > 0.1) & (rows["z_peak"] < 3) & np.isfinite(rows["log_mass"])
    rows = select_rows(rows, is_reliable & (np.abs(rows["galfit_mag"] - rows["f160w"]) < 0.5))
    redshift, u_v = rows["z_peak"], rows["abs_u"] - rows["abs_v"]
    is_quiescent = u_v > np.maximum(1.3, 0.88 * (rows["abs_v"] - rows["abs_j"]) + 0.59)
    # d ln R / d ln(wavelength), from van der Wel et al. 2014. That of discs is limited to that of
    # early types, since it is applied over up to a factor of 3 in wavelength.
    disc_gradient = -0.35 + 0.12 * redshift - 0.25 * (rows["log_mass"] - 10)
    gradient = np.where(is_quiescent, -0.25, disc_gradient.clip(-0.25, 0))
    size = rows["re"] * ((1 + redshift) / (1 + _PIVOT_REDSHIFT)) ** gradient
    distance = FlatLambdaCDM(100, 0.3).angular_diameter_distance(redshift).to_value("kpc")
    return {
        "mag_r": rows["abs_r01"] + rows["galfit_mag"] - rows["f160w"],  # that of the fitted profile
        "g_r": rows["abs_g01"] - rows["abs_r01"],
        "redshift": redshift,
        "hsc_i": rows["hsc_i"],
        "is_quiescent": is_quiescent,
        "size": size,
        "radius": size * distance / ARCSEC_PER_RADIAN,
        "ellipticity": (1 - rows["axis_ratio"]) / (1 + rows["axis_ratio"]),
        "sersic_index": rows["sersic_n"],
    }


def _maximize_likelihood(
    compute_terms: Callable[[HostArray], HostArray], count: int, prior_width: float = _SLOPE_PRIOR
) -> HostArray:
    """Return the `count` parameters that maximise the sum of log-likelihood terms."""

    def compute_loss(parameters: HostArray) -> float:
        terms = compute_terms(parameters)
        return (0.5 * np.sum((parameters / prior_width) ** 2) - terms.sum()) / len(terms)

    result = minimize(compute_loss, np.zeros(count), method="BFGS", jac="3-point", tol=1e-6)
    assert result.success, result.message
    return result.x


def _fit_normal(
    values: HostArray, mean_features: HostArray, scatter_features: HostArray
) -> list[HostArray]:
    """Return the coefficients of the mean and of ln(standard deviation), without outliers."""
    count, is_used = mean_features.shape[1], np.ones(len(values), bool)

    def standardize_values(parameters: HostArray) -> tuple[HostArray, HostArray]:
        log_scatter = scatter_features @ parameters[count:]
        return (values - mean_features @ parameters[:count]) * np.exp(-log_scatter), log_scatter

    def compute_terms(parameters: HostArray) -> HostArray:
        deviations, log_scatter = standardize_values(parameters)
        return (-0.5 * deviations**2 - log_scatter)[is_used]

    for _ in range(3):
        parameters = _maximize_likelihood(compute_terms, count + scatter_features.shape[1])
        is_used[:] = np.abs(standardize_values(parameters)[0]) < _MAX_DEVIATION
    return np.split(parameters, [count])


def _fit_class(rows: Columns) -> ShapeClass:
    features = compute_features(rows["mag_r"], rows["g_r"], rows["redshift"])
    log_x = np.log((rows["ellipticity"] / MAX_ELLIPTICITY).clip(1e-3, 0.99))

    def compute_terms(parameters: HostArray) -> HostArray:
        a, log_b = np.exp(parameters[0]), features @ parameters[1:]
        tail = np.log(-np.expm1(a * log_x))
        return parameters[0] + log_b + (a - 1) * log_x + np.expm1(log_b) * tail

    log_a, *log_b = _maximize_likelihood(compute_terms, 1 + features.shape[1])
    log_index, index_scatter = _fit_normal(np.log(rows["sersic_index"]), features, features[:, :1])
    shape = rows["ellipticity"], np.log(rows["sersic_index"].clip(*SERSIC_RANGE))
    (*log_radius, ellipticity_slope, index_slope), radius_scatter = _fit_normal(
        np.log(rows["radius"]), np.column_stack([features, *shape]), features[:, :2]
    )
    scalars = np.exp(log_a), np.exp(index_scatter[0]), ellipticity_slope, index_slope
    values = log_b, log_index, log_radius, radius_scatter, *scalars
    return ShapeClass(*(np.round(value, 4).tolist() for value in values))


def fit_shapes(rows: Columns) -> dict[str, object]:
    """Return the document of the model that is most likely for the galaxies `rows`."""
    features = compute_features(rows["mag_r"], rows["g_r"], rows["redshift"])
    signs = np.where(rows["is_quiescent"], 1, -1)
    logit = _maximize_likelihood(
        lambda parameters: -np.logaddexp(0, -signs * (features @ parameters)), features.shape[1], 30
    )
    return {
        "quiescent_logit": logit.round(4).tolist(),
        "star_forming": _fit_class(select_rows(rows, ~rows["is_quiescent"]))._asdict(),
        "quiescent": _fit_class(select_rows(rows, rows["is_quiescent"]))._asdict(),
    }


def main() -> None:
    """Fit the model, and write it."""
    parser = argparse.ArgumentParser("python -m bench.default_shapes", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY, help="the parent of 3dhst/")
    parser.add_argument("--output", type=Path, required=True, help="the model's JSON file")
    arguments = parser.parse_args()
    rows = read_galaxies(arguments.data)
    arguments.output.write_text(json.dumps(fit_shapes(rows), indent=1) + "\n", "utf-8")
    print(f"Fitted {len(rows['radius']):,} galaxies, {rows['is_quiescent'].sum():,} quiescent")


if __name__ == "__main__":
    main()
