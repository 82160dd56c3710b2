"""The sections that show a catalogue beside real surveys, and the checks behind their verdicts."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.catalog import ChunkedCatalog, get_cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.report import bias_checks, survey_checks
from addgals_gpu.report.plots import (
    MAGNITUDE_LABEL,
    Curve,
    Panel,
    Section,
    SectionContent,
    build_sections,
    compute_bin_centres,
    create_estimate,
)
from addgals_gpu.report.references import (
    REFERENCE_FILTERS,
    WIDTH_LEVELS,
    compute_fraction_below,
    load_references,
)
from addgals_gpu.report.survey_sample import SurveySample, draw_survey_sample, get_redshift_range
from addgals_gpu.report.verdicts import Check
from addgals_gpu.stats.jackknife import Estimate
from addgals_gpu.stats.linear_theory import get_linear_theory
from addgals_gpu.stats.weighted import compute_quantiles

COUNTS, REDSHIFTS = "Counts", "Redshifts"
COLOURS, BIAS = "Colour against redshift", "Bias against magnitude"

_REDSHIFT_BIN_COUNT = 24


def _create_curve(label: str, checks: list[Check]) -> Curve:
    """Return the values of `checks` with their errors, and their references with tolerances."""
    x, value, error, reference, tolerance = (
        np.array([getattr(check, name) for check in checks], np.float64)
        for name in ("x", "value", "error", "reference", "tolerance")
    )
    measured = create_estimate(value, np.nan_to_num(error))
    return Curve(label, x, measured, create_estimate(reference, np.nan_to_num(tolerance)), error)


class SurveyAssessment:
    """Measures `catalog`. `build_sections` returns the figures, and fills `checks` by section."""

    def __init__(self, catalog: ChunkedCatalog, backend: Backend) -> None:
        self._catalog, self._backend = catalog, backend
        self.checks: dict[str, list[Check]] = {}

    @cached_property
    def _sample(self) -> SurveySample:
        return draw_survey_sample(self._catalog, self._backend)

    def _measure_counts(self) -> SectionContent:
        sample = self._sample
        self.checks[COUNTS] = checks = survey_checks.check_counts(sample)
        panels, galaxies = [], sample.galaxies
        for band in REFERENCE_FILTERS:
            name, magnitude = survey_checks.format_band(band), galaxies[band]
            points = [c for c in checks if c.quantity == survey_checks.format_count_quantity(band)]
            # Where the catalogue is incomplete, only its own counts are drawn.
            curve = _create_curve("", [c for c in points if np.isfinite(c.tolerance)])
            faintest = min(np.quantile(magnitude, 0.99), 21 if band == "sdss_r" else np.inf)
            edges = np.linspace(faintest - 5, faintest, 41)
            counts = np.cumsum(
                np.histogram(magnitude, [-99, *edges], weights=galaxies["weight"])[0]
            )
            guides = {"all rows, complete or not": (edges, counts / sample.area)}
            labels = name, name, "N brighter [deg⁻²]"
            panels.append(Panel(*labels, [curve], log_x=False, guides=guides, spans_guides=True))
        return (
            "Cumulative counts in HSC's bands and in SDSS r, computed from the SEDs without noise. "
            "Dashed: the real counts within the catalogue's range of redshift, with the tolerance."
        ), panels

    def _measure_redshifts(self) -> SectionContent:
        sample, redshift_range = self._sample, get_redshift_range(self._catalog.schema)
        self.checks[REDSHIFTS] = checks = survey_checks.check_redshifts(sample)
        edges = np.linspace(*redshift_range, _REDSHIFT_BIN_COUNT + 1)
        x, widths = compute_bin_centres(edges, linear=True), np.diff(edges)

        def count_galaxies(rows: HostArray | slice) -> HostArray:
            redshift, weight = sample.galaxies["redshift"][rows], sample.galaxies["weight"][rows]
            return np.histogram(redshift, edges, weights=weight)[0] / widths

        linear: dict[str, Any] = {"log_x": False, "log_y": False, "has_ratios": False}
        curve = Curve("", x, Estimate(count_galaxies(slice(None))[None] / sample.area))
        panels = [Panel("All galaxies", "redshift", "dN/dz [deg⁻²]", [curve], **linear)]
        median_checks = checks[:: len(survey_checks.REDSHIFT_QUANTITIES)]
        for row, check in zip(load_references()["redshifts"], median_checks, strict=True):
            if np.isfinite(check.value):
                counts = count_galaxies(survey_checks.select_i_range(sample, row["magnitudes"]))
                expected = np.diff(compute_fraction_below(row["quantiles"], edges)) / widths
                measured, reference = (Estimate(n[None] / (n @ widths)) for n in (counts, expected))
                curve = Curve("", x, measured, reference)
                panels.append(Panel(check.bin_label, "redshift", "p(z)", [curve], **linear))
        return (
            "The redshifts of all galaxies, and of each bin in HSC i that can be judged. "
            "Dashed: 3D-HST in the same range of redshift, from eleven quantiles."
        ), panels

    def _measure_colours(self) -> SectionContent:
        sample = self._sample
        self.checks[COLOURS] = survey_checks.check_colours(sample)
        references = survey_checks.select_colour_references(sample)
        bright, faint = references[0]["magnitudes"]
        if has_references := any(not check.reason for check in self.checks[COLOURS]):
            galaxies = sample.galaxies[survey_checks.select_i_range(sample, [bright, faint])]
        else:
            galaxies = sample.galaxies
        edges = np.linspace(*get_redshift_range(galaxies), _REDSHIFT_BIN_COUNT + 1)
        indices, panels = np.digitize(galaxies["redshift"], edges[1:-1]), []
        bins = np.flatnonzero(np.bincount(indices) >= survey_checks.MIN_GALAXY_COUNT)
        if not len(bins):
            raise InputError("there are too few galaxies")
        x, masks = compute_bin_centres(edges, linear=True)[bins], [indices == i for i in bins]
        for blue, red in "gr", "ri", "iz":
            colour, weight = galaxies[blue] - galaxies[red], galaxies["weight"]
            quantiles = np.array(
                [compute_quantiles(colour[m], WIDTH_LEVELS, weight[m]) for m in masks]
            )
            curves = [Curve("", x, Estimate(quantiles.T[[1]]), ranges=quantiles.T[::2])]
            rows = [row for row in references if row["bands"] == [blue, red] and has_references]
            if rows := [row for row in rows if np.mean(row["redshifts"]) < edges[-1]]:
                centres = np.mean([row["redshifts"] for row in rows], axis=1)
                values = np.transpose([row["quantiles"] for row in rows])
                curves.append(Curve("3D-HST", centres, Estimate(values[[1]]), ranges=values[::2]))
                curves[0] = curves[0]._replace(label="catalogue")
            name = f"{blue} − {red}"
            panels.append(Panel(name, "redshift", name, curves, log_x=False, log_y=False))
        selection = (
            f"galaxies with {bright:g} < i < {faint:g}" if has_references else "all galaxies"
        )
        return f"The median and the 16 to 84% range of {selection}, in HSC's bands.", panels

    def _measure_bias(self) -> SectionContent:
        sigma8 = get_linear_theory(get_cosmology(self._catalog.schema)).sigma8
        self.checks[BIAS] = checks = bias_checks.check_bias(self._catalog, self._backend)
        if not any(np.isfinite(check.value) for check in checks):
            raise InputError(checks[0].reason)
        panels = []
        for quantity, y_label in (bias_checks.BIAS, "b"), (bias_checks.RELATIVE_BIAS, "ratio"):
            curves = [_create_curve("", [c for c in checks if c.quantity == quantity])]
            labels = quantity, MAGNITUDE_LABEL, y_label
            panels.append(Panel(*labels, curves, log_x=False, log_y=False, has_ratios=False))
        return (
            "From the correlation at {:g} to {:g} Mpc/h with the galaxies brighter than {:g}, "
            "whose own bias is measured against linear theory. The catalogue does not record σ8, "
            "so {:g} is assumed; the ratio does not depend on it. Dashed: SDSS, moved to the "
            "sample's redshift, with the tolerance."
        ).format(*bias_checks.SEPARATIONS, bias_checks.TRACER_LIMIT, sigma8).replace(
            "-", "−"
        ), panels

    def build_sections(self) -> list[Section]:
        """Return the sections that apply. One that cannot be measured has a check that says why."""
        functions: dict[str, Callable[[], SectionContent]] = {BIAS: self._measure_bias}
        if "footprint" in self._catalog.schema.attrs:
            functions = {
                COUNTS: self._measure_counts,
                REDSHIFTS: self._measure_redshifts,
                COLOURS: self._measure_colours,
            } | functions
        with progress.track_step("Comparing with real surveys"), progress.hide_steps():
            sections = build_sections(functions)
        self.checks = {
            title: self.checks.get(title)
            or [Check(title, "", "", reason=caption.removeprefix("Not shown: ").rstrip("."))]
            for title, caption, *_ in sections
        }
        return sections
