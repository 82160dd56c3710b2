"""Draw intrinsic sizes, ellipticities and Sérsic indices by luminosity, colour and redshift."""

import math
from typing import NamedTuple

import numpy as np

from addgals_gpu.backend import Array, Backend, HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.photometry.bands import MAX_TEMPLATE_REDSHIFT
from addgals_gpu.photometry.interpolation import GridInterpolator
from addgals_gpu.photometry.profiles import SERSIC_RANGE
from addgals_gpu.random import RandomStream
from addgals_gpu.sky.distances import get_distance_table

MAX_ELLIPTICITY = 0.82
"""That of an axis ratio of 0.1: a thin disc seen edge-on."""

ARCSEC_PER_RADIAN = 648_000 / math.pi

_MAGNITUDES = np.linspace(-24, -11, 53)
_COLOURS = np.array([0.0, 1.1])  # the features are linear in colour
_LOG_EXPANSIONS = np.linspace(1e-6, math.log1p(MAX_TEMPLATE_REDSHIFT), 64)  # ln(1 + z)
_MIN_LOG_EXPANSION = np.float32(1e-6)


def compute_features(mag_r: HostArray, g_r: HostArray, redshift: HostArray) -> HostArray:
    """Return the regressors of a `ShapeModel`, along a new last axis.

    The relations have one slope for dwarfs and another for giants, and likewise two rates of
    evolution. They are constant beyond `_MAGNITUDES` and `_COLOURS`. The evolution follows H(z),
    as the sizes of halos do, so it slows towards z = 0, where the fitted field has no giants.
    """
    luminosity = -20 - mag_r.clip(_MAGNITUDES[0], _MAGNITUDES[-1])
    hinge = np.logaddexp(0, 2 * luminosity) / 2
    giant_weight = 1 / (1 + np.exp(-1 - luminosity))
    evolution = 0.5 * np.log((0.3 * (1 + redshift) ** 3 + 0.7) / 3.1)  # ln H(z) / H(1)
    colour = g_r.clip(*_COLOURS) - 0.5
    features = 1.0, luminosity, hinge, colour, evolution, evolution * giant_weight
    return np.stack(np.broadcast_arrays(*features), axis=-1)


class ShapeClass(NamedTuple):
    """The distributions of one class of galaxies. Each list multiplies `compute_features`.

    x = |e| / `MAX_ELLIPTICITY` has the cumulative distribution 1 - (1 - x^a)^b of Kumaraswamy.
    The Sérsic index n is log-normal, and clipped to `SERSIC_RANGE`. Given both, the proper
    half-light semi-major axis R in kpc/h is log-normal. All logarithms are natural.
    """

    log_b: list[float]
    log_index: list[float]
    log_radius: list[float]
    log_radius_scatter: list[float]  # ln(standard deviation of ln R), by the first two features
    a: float
    index_scatter: float
    ellipticity_slope: float  # d ln R / d|e|
    index_slope: float  # d ln R / d ln n


class ShapeModel(NamedTuple):
    """A mixture of star-forming and quiescent galaxies."""

    name: str
    quiescent_logit: list[float]  # the coefficients of `compute_features`
    star_forming: ShapeClass
    quiescent: ShapeClass


class ShapeSampler:
    """Draws the shapes of a `model`, as seen in `cosmology`."""

    def __init__(
        self, model: ShapeModel, cosmology: Cosmology, seed: int, backend: Backend
    ) -> None:
        self._classes, self._xp = (model.star_forming, model.quiescent), backend.xp
        purposes = "class", "ellipticity", "angle", "index", "size"
        self._streams = {name: RandomStream(seed, f"shape {name}") for name in purposes}
        redshifts = np.expm1(_LOG_EXPANSIONS)
        features = compute_features(_MAGNITUDES[:, None, None], _COLOURS[:, None], redshifts)
        modulus = get_distance_table(cosmology).compute_distance_modulus(redshifts)
        distance = 10 ** (0.2 * modulus - 2) / (1 + redshifts) ** 2  # angular diameter, in kpc/h
        log_scale = np.log(ARCSEC_PER_RADIAN * _LOG_EXPANSIONS / distance)  # without its pole
        tables = [features @ model.quiescent_logit]
        for shapes in self._classes:
            tables += [features @ shapes.log_b, features @ shapes.log_index]
            tables += [features @ shapes.log_radius + log_scale]
            tables += [np.exp(features[..., :2] @ shapes.log_radius_scatter)]
        axes = _MAGNITUDES, _COLOURS, _LOG_EXPANSIONS
        self._interpolator = GridInterpolator(axes, np.array(tables), backend)

    def draw_shapes(
        self, counters: Array, mag_r: Array, g_r: Array, redshift: Array
    ) -> dict[str, Array]:
        """Return the intrinsic columns and ``sersic_index``, from float32 columns."""
        xp = self._xp

        def draw_uniform(purpose: str) -> Array:
            return self._streams[purpose].draw_uniform(counters).astype(np.float32)

        log_expansion = xp.maximum(xp.log1p(redshift), _MIN_LOG_EXPANSION)
        tables = self._interpolator.interpolate_values(mag_r, g_r, log_expansion)
        is_quiescent = draw_uniform("class") * (1 + xp.exp(-tables[0])) < 1
        log_b, log_index, log_size, size_scatter = xp.where(is_quiescent, tables[5:], tables[1:5])

        def select_parameter(name: str) -> Array:
            star_forming, quiescent = (np.float32(getattr(c, name)) for c in self._classes)
            return xp.where(is_quiescent, quiescent, star_forming)

        power = 1 - xp.exp(xp.log(draw_uniform("ellipticity")) * xp.exp(-log_b))
        modulus = np.float32(MAX_ELLIPTICITY) * power ** (1 / select_parameter("a"))
        angle = draw_uniform("angle") * np.float32(2 * math.pi)
        log_index += select_parameter("index_scatter") * self._streams["index"].draw_normal(
            counters
        )
        log_index = xp.clip(log_index, *np.log(SERSIC_RANGE, dtype=np.float32))
        log_size += select_parameter("ellipticity_slope") * modulus
        log_size += select_parameter("index_slope") * log_index
        log_size += size_scatter * self._streams["size"].draw_normal(counters)
        return {
            "size_true": xp.exp(log_size) / log_expansion,
            "e1_true": modulus * xp.cos(angle),
            "e2_true": modulus * xp.sin(angle),
            "sersic_index": xp.exp(log_index),
        }
