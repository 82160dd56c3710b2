"""The sections of a lensed lightcone: w(θ), γ_t and ξ± beside theory."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from addgals_gpu import defaults, progress
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.catalog import Catalog, get_cosmology, require_attribute, require_columns
from addgals_gpu.errors import InputError
from addgals_gpu.io.catalogs.healpix_directory import read_catalog_footprint
from addgals_gpu.report.plots import Curve, Panel, Section, SectionContent, build_sections
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.stats.angular import angular_correlation, shear_correlation, tangential_shear
from addgals_gpu.stats.jackknife import Estimate
from addgals_gpu.stats.limber import LimberTheory, Tracer
from addgals_gpu.stats.linear_theory import get_linear_theory
from addgals_gpu.stats.randoms import draw_footprint_randoms

CLUSTERING, TANGENTIAL_SHEAR, COSMIC_SHEAR = (
    "Angular clustering",
    "Tangential shear",
    "Cosmic shear",
)

_LENS_QUANTILES, _SOURCE_QUANTILES = [(0.05, 0.2), (0.2, 0.4)], (0.5, 1.0)  # of the redshifts
_MIN_ROWS, _MAX_LENS_ROWS, _MAX_SOURCE_ROWS = 200, 40_000, 150_000
_RANDOM_RATIO, _MIN_RANDOM_COUNT = 3, 30_000
_MAX_ANGLE, _MAX_ANGLE_RATIO, _MIN_ANGLE_RATIO = 250 / 60, 100, 2  # degrees; of the last and first
_BINS_PER_DECADE, _MIN_BIN_COUNT = 6, 4
_MIN_FITTED_SEPARATION = 2.0  # Mpc/h, beyond halos
_MIN_REPRESENTATIVE_SIZE = 150  # Mpc/h, the side of a cube
_ANGLE_LABEL = r"$\theta$ [arcmin]"


def select_redshift_sample(
    galaxies: Catalog, quantiles: tuple[float, float], max_rows: int
) -> Catalog:
    """Return at most `max_rows` random `galaxies` between two `quantiles` of their redshifts."""
    require_columns(galaxies, "ra", "dec", "redshift")
    redshift = galaxies["redshift"]
    low, high = np.quantile(redshift, quantiles)
    rows = np.flatnonzero((redshift >= low) & (redshift <= high))
    if len(rows) < _MIN_ROWS:
        raise InputError(f"only {len(rows)} galaxies lie at z = {low:.2g} to {high:.2g}")
    return galaxies[np.sort(np.random.default_rng(0).permutation(rows)[:max_rows])]


def select_sources(galaxies: Catalog) -> Catalog:
    """Return a sample of the farther half of `galaxies`."""
    return select_redshift_sample(galaxies, _SOURCE_QUANTILES, _MAX_SOURCE_ROWS)


def format_redshift_range(sample: Catalog) -> str:
    """Return the label of the redshifts that `sample` spans."""
    return f"z = {sample['redshift'].min():.2g} to {sample['redshift'].max():.2g}"


def _compute_median_distance(sample: Catalog) -> float:
    table = get_distance_table(get_cosmology(sample))
    return float(table.compute_distance(np.median(sample["redshift"])))


def _fit_amplitude(measured: Estimate, template: HostArray, separations: HostArray) -> float:
    """Return the factor of `template` that fits `measured` beyond halos, or NaN unless positive.

    `separations` are in Mpc/h. If few bins lie beyond halos, the widest half of the bins is used.
    """
    is_fitted = separations >= min(_MIN_FITTED_SEPARATION, float(np.median(separations)))
    is_fitted &= measured.error > 0
    weights = template[is_fitted] / measured.error[is_fitted] ** 2
    product = weights @ measured.value[is_fitted]
    return float(product / (weights @ template[is_fitted])) if product > 0 else math.nan


def _create_panel(title: str, symbol: str, curves: list[Curve]) -> Panel:
    """Return a panel of `curves` times their angles, on which negative values remain visible."""
    scaled = [
        curve._replace(
            measured=Estimate(curve.measured.stack * curve.x),
            expected=curve.expected and Estimate(curve.expected.stack * curve.x),
        )
        for curve in curves
    ]
    return Panel(title, _ANGLE_LABEL, rf"$\theta\,{symbol}$ [arcmin]", scaled, log_y=False)


class LensingAssessment:
    """Measures a sample of `galaxies` with the attributes of its whole, lensed lightcone."""

    def __init__(self, galaxies: Catalog, backend: Backend) -> None:
        self._galaxies, self._area = galaxies, require_attribute(galaxies, "area")
        self._lensing = require_attribute(galaxies, "lensing")
        self._options: dict[str, Any] = {
            "jackknife": defaults.JACKKNIFE_REGIONS,
            "exact": False,
            "backend": backend,
        }
        self._biases: dict[int, float] = {}  # by lens sample

    @cached_property
    def _theory(self) -> LimberTheory:
        return LimberTheory(
            get_cosmology(self._galaxies),
            float(self._galaxies["redshift"].max()),
            self._lensing.get("simulations", ()),
            self._lensing["resolution"],
        )

    @cached_property
    def _lens_samples(self) -> list[Catalog]:
        return [select_redshift_sample(self._galaxies, q, _MAX_LENS_ROWS) for q in _LENS_QUANTILES]

    @cached_property
    def _sources(self) -> tuple[Catalog, str, Tracer]:
        """The sources, the expressions of their shear, and its tracer."""
        sources, shear, amplitude = select_sources(self._galaxies), "shear", 0.0
        require_columns(sources, "gamma1", "gamma2")
        if "gamma1_ia" in sources and "gamma2_ia" in sources:
            shear = "gamma1 + gamma1_ia, gamma2 + gamma2_ia"
            amplitude = self._lensing["alignment_amplitude"]
        return sources, shear, self._theory.create_shear_tracer(sources["redshift"], amplitude)

    def _choose_edges(self, min_arcmin: float) -> HostArray:
        """Return edges in degrees, between `min_arcmin` and 0.4 of the field's side."""
        low = min_arcmin / 60
        high = min(0.4 * math.sqrt(self._area), max(_MAX_ANGLE, 10 * low), 30)
        if high < _MIN_ANGLE_RATIO * low:
            raise InputError(
                f"the smallest trusted angle, {min_arcmin:.3g}′, is too large for a field of "
                f"{self._area:.3g} square degrees; lens it with a smaller --resolution"
            )
        low = max(low, high / _MAX_ANGLE_RATIO)
        count = max(round(_BINS_PER_DECADE * math.log10(high / low)), _MIN_BIN_COUNT)
        return np.geomspace(low, high, count + 1)

    @staticmethod
    def _create_lens_curve(
        lenses: Catalog, theta: HostArray, measured: Estimate, template: HostArray, bias: float
    ) -> Curve:
        """Return the curve of `lenses`, beside `template` unless their `bias` is NaN."""
        label = format_redshift_range(lenses)
        if math.isnan(bias):
            return Curve(f"{label}, no fit", 60 * theta, measured)
        return Curve(f"{label}, b = {bias:.2f}", 60 * theta, measured, Estimate(template[None]))

    def _measure_clustering(self) -> SectionContent:
        if "pixels" in self._galaxies.attrs:
            raise InputError("the catalogue has only some pixels of its footprint")
        footprint, samples = read_catalog_footprint(self._galaxies), self._lens_samples
        ratio = max(_RANDOM_RATIO, _MIN_RANDOM_COUNT / max(map(len, samples)))
        randoms = draw_footprint_randoms(footprint, samples, ratio=ratio)
        curves, theory, edges = [], self._theory, self._choose_edges(0)
        for index, lenses in enumerate(samples):
            result = angular_correlation(lenses, edges, randoms=randoms, **self._options)
            tracer = theory.create_density_tracer(lenses["redshift"])
            matter = theory.compute_correlation(tracer, tracer, edges, 0)
            matter -= theory.compute_integral_constraint(tracer, self._area)
            separations = np.radians(result.theta) * _compute_median_distance(lenses)
            bias = math.sqrt(_fit_amplitude(result.w, matter, separations))
            self._biases[index] = bias
            curves.append(
                self._create_lens_curve(lenses, result.theta, result.w, bias**2 * matter, bias)
            )
        return (
            "w(θ) of two foreground samples, with jackknife errors. Dashed: theory times the "
            f"square of a linear bias b, fitted beyond {_MIN_FITTED_SEPARATION:g} Mpc/h if the "
            "field allows, less its mean over the field. Within halos, the bias is not linear."
        ), [_create_panel("", r"w", curves)]

    def _measure_tangential_shear(self) -> SectionContent:
        edges, curves = self._choose_edges(self._lensing["min_angle"]), []
        sources, shear, source_tracer = self._sources
        for index, lenses in enumerate(self._lens_samples):
            result = tangential_shear(lenses, sources, edges, shear=shear, **self._options)
            tracer = self._theory.create_density_tracer(lenses["redshift"])
            matter = self._theory.compute_correlation(tracer, source_tracer, edges, 2)
            if math.isnan(bias := self._biases.get(index, math.nan)):
                separations = np.radians(result.theta) * _compute_median_distance(lenses)
                bias = _fit_amplitude(result.gamma_t, matter, separations)
            curves.append(
                self._create_lens_curve(lenses, result.theta, result.gamma_t, bias * matter, bias)
            )
        return (
            f"γ_t of the galaxies at {format_redshift_range(sources)} around the foreground "
            "samples, without shape noise. Dashed: theory times the bias that was fitted to w(θ), "
            "or, where there is none, to γ_t."
        ), [_create_panel("", r"\gamma_t", curves)]

    def _describe_theory(self) -> str:
        sigma8 = get_linear_theory(get_cosmology(self._galaxies)).sigma8
        sizes = {
            f"{size:g}" for s in self._lensing.get("simulations", ()) if (size := s["box_size"])
        }
        box = (
            f"It omits the modes beyond the box of {' or '.join(sorted(sizes, key=float))} Mpc/h"
            if sizes
            else "The box size is not recorded, so it includes modes that a small box lacks"
        )
        return (
            "The theory in these sections is Limber's integral of Halofit over each sample's own "
            f"redshifts. The catalogue does not record σ8, so {sigma8:g} is assumed. {box}. For "
            "shears it includes the particles' shot noise, the lens planes' filter and an "
            f"alignment amplitude of {self._lensing['alignment_amplitude']:g}, and they are drawn "
            f"only above the smallest trusted angle, {self._lensing['min_angle']:.3g}′. Jackknife "
            "errors omit the variance of the whole field, and count copies of a box as independent."
        )

    def _describe_volume(self, sources: Catalog) -> str:
        """Return a warning if the volume in front of `sources` is too small to be typical."""
        distance = _compute_median_distance(sources)
        size = distance * math.cbrt(self._area * math.radians(1) ** 2 / 3)
        return (
            f"The matter in front of the sources fills only ({size:.0f} Mpc/h)³, so a few clusters "
            "decide the shear, and it can differ from theory by a factor of 2 or 3. "
        ) * (size < _MIN_REPRESENTATIVE_SIZE)

    def _measure_cosmic_shear(self) -> SectionContent:
        edges, panels = self._choose_edges(self._lensing["min_angle"]), []
        sources, shear, tracer = self._sources
        result = shear_correlation(sources, edges, shear=shear, **self._options)
        for symbol, measured, order in (
            (r"\xi_+", result.xi_plus, 0),
            (r"\xi_-", result.xi_minus, 4),
        ):
            expected = self._theory.compute_correlation(tracer, tracer, edges, order)
            curve = Curve("", 60 * result.theta, measured, Estimate(expected[None]))
            panels.append(_create_panel("", symbol, [curve]))
        return (
            f"ξ₊ and ξ₋ of the galaxies at {format_redshift_range(sources)}, without shape noise. "
            "Dashed: theory, with no fitted parameter. A small box lacks the most massive halos, "
            "and a coarse one the power inside halos, so their values lie below it. "
            f"{self._describe_volume(sources)}{self._describe_theory()}"
        ), panels

    def build_sections(self) -> list[Section]:
        """Return the three sections. One that cannot be measured says why."""
        functions = {
            CLUSTERING: self._measure_clustering,
            TANGENTIAL_SHEAR: self._measure_tangential_shear,
            COSMIC_SHEAR: self._measure_cosmic_shear,
        }
        with progress.track_step("Measuring the angular statistics"), progress.hide_steps():
            return build_sections(functions)
