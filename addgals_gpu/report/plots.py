"""The content of a report's figures, their labels, and how they are drawn."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from addgals_gpu.backend import HostArray
from addgals_gpu.errors import InputError
from addgals_gpu.stats.jackknife import Estimate, divide_or_nan

PALETTE = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#332288"
MAGNITUDE_LABEL, MASS_LABEL = r"$M_r - 5\log h$", r"halo mass [$M_\odot/h$]"
RADIUS_LABEL, RP_LABEL, WP_LABEL = r"$r$ [Mpc/$h$]", r"$r_p$ [Mpc/$h$]", r"$w_p$ [Mpc/$h$]"
R_DELTA_LABELS = r"$R_\delta$ [Mpc/$h$]", r"$p(R_\delta)$ [$h$/Mpc]"
_MAX_COLUMNS = 3


def format_threshold(threshold: float | None) -> str:
    """Return the label of the galaxies brighter than `threshold`."""
    return "all" if threshold is None else f"M_r < {threshold:g}".replace("-", "−")


def format_mass_range(low: float, high: float) -> str:
    """Return the label of the hosts with masses from `low` to `high`."""
    if high >= 1e16:
        return f"log M > {math.log10(low):.4g}"
    return f"log M = {math.log10(low):.4g} to {math.log10(high):.4g}"


def compute_bin_centres(edges: HostArray, *, linear: bool = False) -> HostArray:
    """Return geometric centres, or arithmetic ones if `linear` or `edges` are not positive."""
    if linear or edges[0] <= 0:
        return (edges[:-1] + edges[1:]) / 2
    return np.sqrt(edges[:-1] * edges[1:])


def select_indices(count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices, from 0 to `count` - 1."""
    return np.unique(np.linspace(0, count - 1, max_count).round().astype(int)).tolist()


def get_error(estimate: Estimate) -> HostArray:
    """Return the error of `estimate`, or zero for a prediction, which has no jackknife."""
    return estimate.error if len(estimate.stack) > 1 else np.zeros_like(estimate.value)


def create_estimate(value: HostArray, error: HostArray) -> Estimate:
    """Return `value` with two jackknife samples that reproduce the known `error`."""
    return Estimate(np.array([value, value - error, value + error], np.float64))


class Curve(NamedTuple):
    """A measurement of the catalogue, and the value that the reference or the model predicts."""

    label: str
    x: HostArray
    measured: Estimate
    expected: Estimate | None = None
    noise: HostArray | None = None  # the shot noise about a model
    ranges: HostArray | None = None  # the bounds of a band, which replaces that of the errors

    def add_model_counts(self, predicted: HostArray, galaxy_weight: HostArray) -> Self:
        """Expect `predicted`, with only shot noise: a model's counts ignore the box's structure."""
        noise = np.sqrt(galaxy_weight * np.maximum(predicted, self.measured.value))
        return self._replace(expected=Estimate(predicted[None]), noise=noise)


@dataclass(frozen=True)
class Panel:
    """One plot. Magnitudes are compared `by_difference`, and everything else by ratio."""

    title: str
    x_label: str
    y_label: str
    curves: list[Curve]
    log_x: bool = True
    log_y: bool = True
    by_difference: bool = False
    guides: dict[str, tuple[HostArray, HostArray]] = field(default_factory=dict)
    has_ratios: bool = True
    spans_guides: bool = False  # a logarithmic y axis includes the guides
    has_contours: bool = False  # the curves have no points or errors

    @property
    def compared_curves(self) -> list[Curve]:
        """The curves whose offsets from their expected values are drawn and tested."""
        return [curve for curve in self.curves if curve.expected and self.has_ratios]

    def compute_offsets(self, curve: Curve) -> tuple[HostArray, HostArray]:
        """Return each bin's offset, as a fraction or a difference, and its error.

        Both estimates omit the same regions, so the common variance of two mocks cancels.
        """
        assert curve.expected is not None
        scale = np.ones(len(curve.x)) if self.by_difference else np.abs(curve.expected.value)
        difference = Estimate(curve.measured.stack - curve.expected.stack)
        error = difference.error if curve.noise is None else curve.noise
        return divide_or_nan(difference.value, scale), divide_or_nan(error, scale)


type SectionContent = tuple[str, list[Panel]]  # a caption and the panels


class Section(NamedTuple):
    """A titled group of panels. With neither those nor a `figure`, the caption says why."""

    title: str
    caption: str
    panels: list[Panel]
    figure: Figure | None = None

    @classmethod
    def from_error(cls, title: str, error: InputError) -> Self:
        """Return a section that cannot be drawn because of `error`."""
        return cls(title, f"Not shown: {error}.", [])


def build_sections(
    functions: Mapping[str, Callable[..., SectionContent]], *arguments: Any
) -> list[Section]:
    """Call the `functions`, by title, with `arguments`. An `InputError` becomes the caption."""
    sections = []
    for title, function in functions.items():
        try:
            sections.append(Section(title, *function(*arguments)))
        except InputError as error:
            sections.append(Section.from_error(title, error))
    return sections


def _draw_values(axes: Any, panel: Panel) -> None:
    plotted: list[float] = []
    for curve, colour in zip(panel.curves, PALETTE, strict=False):
        for estimate, style, label, alpha in (
            (curve.expected, "--", None, 0.09),
            (curve.measured, "-" if panel.has_contours else "o-", curve.label, 0.22),
        ):
            if estimate is None:
                continue
            value, error = estimate.value, get_error(estimate)
            value = np.where(value > 1e-12, value, np.nan) if panel.log_y else value
            lower = np.maximum(value - error, value / 4) if panel.log_y else value - error
            band = (lower, value + error) if curve.ranges is None else curve.ranges
            axes.plot(curve.x, value, style, color=colour, ms=3, lw=1.3, label=label)
            axes.fill_between(curve.x, *band, color=colour, alpha=alpha, lw=0)
            is_prediction = estimate is curve.expected and len(estimate.stack) == 1
            plotted += [] if is_prediction else value[np.isfinite(value)].tolist()
    for (label, (x, y)), style in zip(panel.guides.items(), ["k:", "k-."], strict=False):
        axes.plot(x, y, style, lw=1, label=label)
        plotted += y[y > 0].tolist() if panel.spans_guides else []
    axes.set(title=panel.title, ylabel=panel.y_label)
    if plotted and panel.log_y:
        axes.set(yscale="log", ylim=(min(plotted) / 2, max(plotted) * 2))
        axes.yaxis.set_minor_formatter(NullFormatter())
    elif not any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.text(0.5, 0.5, "too few to measure", ha="center", transform=axes.transAxes)
    if panel.by_difference:
        axes.invert_yaxis()
    if axes.get_legend_handles_labels()[1]:
        axes.legend(fontsize="small", frameon=False)


def draw_offsets(axes: Any, panel: Panel) -> None:
    """Draw the ratio or difference of each curve to its expected value, with errors."""
    level, extents = 0 if panel.by_difference else 1, [0.02]
    axes.axhline(level, color="0.4", lw=0.8)
    for curve, colour in zip(panel.curves, PALETTE, strict=False):
        if curve.expected is not None:
            offsets, errors = panel.compute_offsets(curve)
            extents += (np.abs(offsets) + errors)[np.isfinite(errors)].tolist()
            axes.plot(curve.x, y := level + offsets, "o-", color=colour, ms=3, lw=1)
            axes.fill_between(curve.x, y - errors, y + errors, color=colour, alpha=0.18, lw=0)
    extent = min(1.5 * float(np.quantile(extents, 0.75)) + 0.02, 1)
    label = "difference" if panel.by_difference else "ratio"
    axes.set(ylabel=label, ylim=(level - extent, level + extent))


def set_log_x_axis(axes: Any, *, has_plain_ticks: bool = True) -> None:
    """Make the x axis logarithmic. `has_plain_ticks` labels it 0.1, 0.3, 1, 3 and so on."""
    axes.set_xscale("log")
    axes.xaxis.set_minor_formatter(NullFormatter())
    if has_plain_ticks:
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}")


def draw_panels(panels: list[Panel]) -> Figure:
    """Draw a grid of `panels`, each above its ratio to the expected values if it has any."""
    column_count = 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMNS)
    row_count = -(-len(panels) // column_count)
    row_height = 4.4 if any(panel.compared_curves for panel in panels) else 3.4
    size = max(3.7 * column_count + 0.6, 6), row_count * row_height
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    for index, panel in enumerate(panels):
        cell = grid[divmod(index, column_count)]
        if panel.compared_curves:
            pair: Any = cell.subgridspec(2, 1, height_ratios=[3, 1], hspace=0).subplots(sharex=True)
            upper, lower = pair
            draw_offsets(lower, panel)
        else:
            upper = lower = figure.add_subplot(cell)
        _draw_values(upper, panel)
        if panel.log_x:
            x = np.concatenate([curve.x for curve in panel.curves])
            set_log_x_axis(lower, has_plain_ticks=x.max() < 1e3)
            if x.max() < min(10 * x.min(), 1e3):
                lower.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
            lower.set(xlim=(x.min() / 1.2, x.max() * 1.2))
        lower.set(xlabel=panel.x_label)
    return figure
