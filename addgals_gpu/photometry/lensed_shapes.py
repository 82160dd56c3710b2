"""The sizes and ellipticities of galaxies after intrinsic alignment and lensing.

An ellipticity is the complex number e1 + i e2, of modulus (1 - q) / (1 + q) for the axis ratio q.
The formulas are valid in any convention of signs that the ellipticities and shears share.
"""

from collections.abc import Collection, Mapping

import numpy as np

from addgals_gpu.backend import Array, get_array_module

SHAPE_COLUMNS = "size", "e1", "e2"
INTRINSIC_COLUMNS = "size_true", "e1_true", "e2_true"
LENSING_COLUMNS = "kappa", "gamma1", "gamma2", "magnification"
ALIGNMENT_COLUMNS = "gamma1_ia", "gamma2_ia"

_MIN_AXIS_RATIO = np.float32(1e-3)  # an image on a critical curve is infinitely long


def list_lensing_inputs(available_columns: Collection[str]) -> list[str]:
    """Return those of `available_columns` that distort the intrinsic shapes."""
    return [name for name in (*LENSING_COLUMNS, *ALIGNMENT_COLUMNS) if name in available_columns]


def compute_axis_ratio(e1: Array, e2: Array) -> Array:
    """Return the minor axis over the major axis."""
    xp = get_array_module(e1)
    modulus = xp.sqrt(e1 * e1 + e2 * e2)
    return xp.maximum((1 - modulus) / (1 + modulus), _MIN_AXIS_RATIO)


def _apply_shear(
    e1: Array, e2: Array, gamma1: Array, gamma2: Array, diagonal: Array | float
) -> tuple[Array, Array]:
    """Return the ellipticity for the reduced shear g = gamma / `diagonal`.

    That is (e + g) / (1 + g* e), or for |g| > 1 the inverse of its conjugate (Seitz & Schneider
    1997). Both are n d* / max(|n|², |d|²), for the numerator n and the denominator d.
    """
    n1, n2 = diagonal * e1 + gamma1, diagonal * e2 + gamma2
    d1, d2 = diagonal + gamma1 * e1 + gamma2 * e2, gamma1 * e2 - gamma2 * e1
    norm = get_array_module(e1).maximum(n1 * n1 + n2 * n2, d1 * d1 + d2 * d2) + np.float32(1e-30)
    return (n1 * d1 + n2 * d2) / norm, (n2 * d1 - n1 * d2) / norm


def compute_lensed_shapes(columns: Mapping[str, Array]) -> dict[str, Array]:
    """Return the `SHAPE_COLUMNS` for the `INTRINSIC_COLUMNS` in `columns`, on their device.

    The shear of the `ALIGNMENT_COLUMNS` is applied first, and then the reduced shear of the
    `LENSING_COLUMNS`. A missing one is 0, and a missing magnification follows from the others. The
    half-light ellipse's area scales with the magnification, which conserves surface brightness.
    """
    size, e1, e2 = (columns[name] for name in INTRINSIC_COLUMNS)
    if not (inputs := set(list_lensing_inputs(columns))):
        return {"size": size, "e1": e1, "e2": e2}
    xp, intrinsic_ratio = get_array_module(size), compute_axis_ratio(e1, e2)
    kappa, gamma1, gamma2, alignment1, alignment2 = (
        columns.get(name, 0.0) for name in ("kappa", "gamma1", "gamma2", *ALIGNMENT_COLUMNS)
    )
    if inputs.intersection(ALIGNMENT_COLUMNS):
        e1, e2 = _apply_shear(e1, e2, alignment1, alignment2, 1.0)
    e1, e2 = _apply_shear(e1, e2, gamma1, gamma2, 1 - kappa)
    if (magnification := columns.get("magnification")) is None:
        magnification = 1 / ((1 - kappa) ** 2 - gamma1**2 - gamma2**2)
    size = size * xp.sqrt(xp.abs(magnification * intrinsic_ratio) / compute_axis_ratio(e1, e2))
    return {"size": size, "e1": e1, "e2": e2}
