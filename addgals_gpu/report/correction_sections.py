"""The sections of the report on a correction: figs. 3 to 13 of Forero-Sánchez et al."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from addgals_gpu.backend import HostArray
from addgals_gpu.correction.compatibility import VOLUME_FRACTIONS, assign_volumes, get_header_value
from addgals_gpu.correction.features import compute_feature_table, list_available_features
from addgals_gpu.correction.matching import Matches
from addgals_gpu.correction.metrics import (
    K1,
    K2,
    THETA,
    CorrectionEvaluator,
    HaloSelection,
    compute_mean_offset,
)
from addgals_gpu.correction.model import Prediction
from addgals_gpu.correction.training import compute_roc_curve
from addgals_gpu.report.plots import (
    MASS_LABEL,
    PALETTE,
    Curve,
    Panel,
    compute_bin_centres,
    draw_offsets,
    draw_panels,
    format_mass_range,
    set_log_x_axis,
)
from addgals_gpu.simulation import Halos
from addgals_gpu.stats.jackknife import Estimate, divide_or_nan

MAX_SUMMARY_ERROR = 0.1
"""Statistics with a larger relative error are drawn, but excluded from the summary."""

_ABUNDANCE_LABEL = r"$dn/d\log M$ [$h^3$/Mpc$^3$]"
_LOG_MASS_LABEL = r"$\log M$ [$M_\odot/h$]"
_MAX_CORRELATION_ROWS = 500_000


class FigureSection(NamedTuple):
    """A section with its figure, and the panels that each of its rows in the summary covers."""

    title: str
    caption: str
    figure: Figure
    summary_rows: tuple[tuple[str, list[Panel]], ...] = ()


def _create_grid(
    row_count: int, column_count: int, height: float = 3.4, **options: Any
) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(3.8 * column_count, 6), height * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **options)


def _draw_density_map(axes: Any, x: HostArray, y: HostArray, y_range: tuple[float, float]) -> None:
    counts, *edges = np.histogram2d(x, y, 50, [None, y_range])  # type: ignore[list-item]
    norm = LogNorm(0.5, max(counts.max(), 2))
    mesh = axes.pcolormesh(*edges, np.ma.masked_equal(counts.T, 0), norm=norm, cmap="Blues")
    axes.figure.colorbar(mesh, label="halos", format="{x:g}").minorticks_off()


@dataclass(frozen=True)
class PredictionFigures:
    """Draws a matched pair of halo lists, and the models' predictions for the `low` one."""

    low: Halos
    high: Halos
    matches: Matches
    predictions: dict[str, Prediction]
    test_rows: HostArray  # the rows of `low` on which no model was trained

    def build_sections(self, features: tuple[str, ...]) -> list[FigureSection]:
        """Return figs. 3 to 7. The first five of the last model's `features` are plotted."""
        return [
            FigureSection(
                "Matching",
                "The mass functions of the halos that are matched and of those that are not, and "
                "the distances between partners, in the three volumes of the box, as in fig. 3.",
                self._draw_matching(),
            ),
            FigureSection(
                "Features",
                "Correlations among the matched halos' features and their partners' masses, as in "
                "fig. 4.",
                self._draw_feature_correlations(),
            ),
            FigureSection(
                "Keeping and discarding",
                "The predicted probability of a match with its threshold (dotted), the ROC curve "
                "with the confusion matrix, and the masses of the four outcomes, as in fig. 5.",
                self._draw_classification(),
            ),
            FigureSection(
                "Misclassified halos",
                "The last model's false negatives and false positives, as in fig. 6. The more "
                "alike they are, the better one substitutes for the other.",
                self._draw_misclassified(features[:5]),
            ),
            FigureSection(
                "Masses",
                "Each kept halo against its partner, as in fig. 7. The uncorrected ones are those "
                "that the last model keeps.",
                self._draw_mass_errors(),
            ),
        ]

    @property
    def _is_matched(self) -> HostArray:
        return self.matches.partner[self.test_rows] >= 0

    def _group_by_outcome(self, prediction: Prediction) -> dict[str, HostArray]:
        is_matched, is_kept = self._is_matched, prediction.is_kept[self.test_rows]
        return {
            "matched, kept": self.test_rows[is_matched & is_kept],
            "matched, discarded": self.test_rows[is_matched & ~is_kept],
            "unmatched, kept": self.test_rows[~is_matched & is_kept],
            "unmatched, discarded": self.test_rows[~is_matched & ~is_kept],
        }

    def _draw_mass_functions(self, axes: Any, masses: dict[str, HostArray], volume: float) -> None:
        # The edges lie between integer numbers of low-resolution particles.
        particle_mass = get_header_value(self.low, "particle_mass")
        max_mass = max(self.low.mass.max(), self.high.mass.max())
        members = np.geomspace(
            self.low.mass.min() / particle_mass, max_mass / particle_mass + 1, 25
        )
        edges = np.log10((np.unique(members.round()) - 0.5).clip(0.1) * particle_mass)
        for (name, mass), colour in zip(masses.items(), PALETTE, strict=False):
            counts = np.histogram(np.log10(mass), edges)[0]
            style = "--" if name.startswith("matched") else "-"
            axes.stairs(counts / volume / np.diff(edges), edges, label=name, color=colour, ls=style)
        axes.set(xlabel=_LOG_MASS_LABEL, yscale="log", ylim=(0.5 / volume, None))
        axes.legend(fontsize="small", frameon=False)

    def _draw_matching(self) -> Figure:
        figure, grid = _create_grid(2, 3, 3.2, sharey="row")
        low, high, box_size = self.low, self.high, get_header_value(self.low, "box_size")
        is_matched, is_partner = self.matches.partner >= 0, np.zeros(len(high), bool)
        is_partner[self.matches.partner[is_matched]] = True
        low_volumes, high_volumes = (assign_volumes(h.position, box_size) for h in (low, high))
        for volume, (name, fraction) in enumerate(VOLUME_FRACTIONS.items()):
            in_low, in_high = low_volumes == volume, high_volumes == volume
            masses = {
                "low": low.mass[in_low],
                "high": high.mass[in_high],
                "matched low": low.mass[in_low & is_matched],
                "matched high": high.mass[in_high & is_partner],
                "unmatched low": low.mass[in_low & ~is_matched],
            }
            upper, lower = grid[:, volume]
            self._draw_mass_functions(upper, masses, fraction * box_size**3)
            rates = (len(masses[f"matched {n}"]) / max(len(masses[n]), 1) for n in ("high", "low"))
            title = "{}\nmatched: {:.1%} of high, {:.1%} of low".format(name, *rates)  # table 3
            upper.set_title(title, size=10)
            lower.hist(self.matches.distance[in_low & is_matched], np.geomspace(3e-3, 10, 40))
            lower.set(xscale="log", xlabel=r"distance to the match [Mpc/$h$]")
        grid[0, 0].set_ylabel(_ABUNDANCE_LABEL)
        grid[1, 0].set_ylabel("halos")
        return figure

    def _draw_feature_correlations(self) -> Figure:
        rows = self.test_rows[self._is_matched][:_MAX_CORRELATION_ROWS]
        names = list_available_features(self.low)
        target = np.log10(self.high.mass[self.matches.partner[rows]])
        table = np.column_stack([compute_feature_table(self.low[rows], names), target])
        with np.errstate(invalid="ignore", divide="ignore"):  # a constant has no correlation
            matrix = np.corrcoef(table.T)
        size, labels = max(7, 2 + 0.38 * len(names)), [*names, "high log mass"]
        figure = Figure(figsize=(size + 2, size), layout="constrained")
        axes = figure.subplots()
        figure.colorbar(axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1), label="correlation")
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
        axes.set_yticks(range(len(labels)), labels)
        for (y, x), value in np.ndenumerate(matrix):
            colour = "white" if abs(value) > 0.6 else "black"
            axes.text(x, y, f"{value:.2f}", ha="center", va="center", color=colour, size="x-small")
        return figure

    def _draw_classification(self) -> Figure:
        figure, grid = _create_grid(len(self.predictions), 3)
        rows = self.test_rows
        volume = get_header_value(self.low, "box_size") ** 3 * len(rows) / len(self.low)
        for row, (name, prediction) in zip(grid, self.predictions.items(), strict=True):
            (left, middle, right), probability = row, prediction.probability[rows]
            _draw_density_map(left, np.log10(prediction.mass[rows].clip(1)), probability, (0, 1))
            left.axhline(prediction.threshold, color="k", ls=":")
            left.set(title=name, xlabel=f"predicted {_LOG_MASS_LABEL}", ylabel=r"$p_{\rm keep}$")
            false_rate, true_rate, area = compute_roc_curve(self._is_matched, probability)
            middle.plot(false_rate, true_rate, "-", [0, 1], [0, 1], "k:")
            middle.set(title=f"ROC: AUC = {area:.3f}", xlabel="false positive rate")
            middle.set_ylabel("true positive rate")
            masses = {k: self.low.mass[v] for k, v in self._group_by_outcome(prediction).items()}
            cells = [f"{len(mass) / len(rows):.1%}" for mass in masses.values()]
            table = [["", "kept", "discarded"], ["matched", *cells[:2]], ["unmatched", *cells[2:]]]
            middle.table(table, bbox=(0.25, 0.04, 0.72, 0.28), cellLoc="center", zorder=3)
            self._draw_mass_functions(right, masses, volume)
            right.set(xlabel=f"low-resolution {_LOG_MASS_LABEL}", ylabel=_ABUNDANCE_LABEL)
        return figure

    def _draw_misclassified(self, names: tuple[str, ...]) -> Figure:
        outcomes = list(self._group_by_outcome(list(self.predictions.values())[-1]).items())[1:3]
        figure = Figure(figsize=(2 * len(names) + 2.5, 2 * len(names) + 1), layout="constrained")
        grid = figure.subplots(len(names), len(names), sharex="col", squeeze=False)
        step = 1 + max(len(rows) for _, rows in outcomes) // 2000
        tables = {k: compute_feature_table(self.low[rows[::step]], names).T for k, rows in outcomes}
        edges = [np.histogram_bin_edges(values, 15) for values in np.hstack(list(tables.values()))]
        for (label, table), colour in zip(tables.items(), PALETTE, strict=False):
            for (y, x), axes in np.ndenumerate(grid):
                if x == y:
                    axes.hist(table[x], edges[x], histtype="step", color=colour, label=label)
                elif x < y:
                    axes.plot(table[x], table[y], ".", color=colour, ms=2, alpha=0.4)
                axes.set_visible(x <= y)
                axes.set_xlabel(names[x] * (y == len(names) - 1))
                axes.set_ylabel((names[y] if y else "halos") * (x == 0))
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper right", frameon=False)
        return figure

    def _draw_mass_errors(self) -> Figure:
        figure, grid = _create_grid(1, 1 + len(self.predictions), sharey=True)
        samples = {
            name: (self._group_by_outcome(prediction)["matched, kept"], prediction.mass)
            for name, prediction in self.predictions.items()
        }
        samples = {"uncorrected": (list(samples.values())[-1][0], self.low.mass)} | samples
        for axes, (name, (rows, mass)) in zip(grid[0], samples.items(), strict=True):
            target = np.log10(self.high.mass[self.matches.partner[rows]])
            error = np.log10(mass[rows]) - target
            _draw_density_map(axes, target, error, (-1, 1))
            suffix = f": median error {np.median(np.abs(error)):.3f} dex" if len(rows) else ""
            axes.set_title(name + suffix, fontsize="medium")
            axes.set_xlabel(f"high-resolution {_LOG_MASS_LABEL}")
        grid[0, 0].set_ylabel(r"$\log (M / M_{\rm high})$")
        return figure


def _create_curves(x: HostArray, stacks: dict[str, HostArray], expected: HostArray) -> list[Curve]:
    """Return a curve for each of `stacks`. Only the last one keeps its errors."""
    curves = []
    for index, (name, full_stack) in enumerate(stacks.items(), 1):
        stack = full_stack if index == len(stacks) else full_stack[:1]
        reference = np.broadcast_to(expected, (max(len(expected), len(stack), 2), len(x)))
        if len(stack) == 1:  # the same offset in every jackknife row gives no error band
            stack = stack + reference - reference[0]
        curves.append(Curve(name, x, Estimate(stack), Estimate(reference)))
    return curves


def build_mass_function_panel(evaluator: CorrectionEvaluator, samples: dict[str, Halos]) -> Panel:
    """Compare the mass functions of `samples` with that of the high-resolution halos."""
    edges = evaluator.compute_mass_edges(0.2)
    scale = 1 / (evaluator.volume * np.diff(np.log10(edges)))
    expected = evaluator.count_halos(evaluator.high, edges).stack * scale
    stacks = {name: evaluator.count_halos(h, edges).stack * scale for name, h in samples.items()}
    curves = _create_curves(compute_bin_centres(edges), stacks, expected)
    return Panel("Mass function", MASS_LABEL, _ABUNDANCE_LABEL, curves)


class _Statistic(NamedTuple):
    title: str
    description: str
    figure_numbers: tuple[int, int]  # for all resolved halos, and by mass
    measure_components: Callable[..., Estimate]
    x: HostArray
    empty_panels: tuple[Panel, Panel]  # one for each component

    def build_panels(
        self, high: Halos, samples: dict[str, Halos], selection: HaloSelection
    ) -> list[Panel]:
        expected, last = self.measure_components(high, selection).stack, list(samples)[-1]
        stacks = {
            name: self.measure_components(halos, selection, errors=name == last).stack
            for name, halos in samples.items()
        }
        space = "redshift space" if selection.is_redshift_space else "real space"
        masses = format_mass_range(*np.round(10 ** np.log10(selection[:2]).round(2)))
        panels = []
        for index, panel in enumerate(self.empty_panels):
            components = {name: stack[:, index] for name, stack in stacks.items()}
            curves = _create_curves(self.x, components, expected[:, index])
            panels.append(replace(panel, title=f"{panel.title}, {space}\n{masses}", curves=curves))
        return panels


def _list_statistics(evaluator: CorrectionEvaluator) -> list[_Statistic]:
    k, s, angle = r"$k$ [$h$/Mpc]", r"$s$ [Mpc/$h$]", r"$\theta/\pi$"
    unit = r" [Mpc$^3$/$h^3$]"
    return [
        _Statistic(
            "Power spectrum",
            "P₀ (less the shot noise) and P₂",
            (8, 10),
            evaluator.measure_power,
            compute_bin_centres(evaluator.k_edges),
            (Panel("P₀", k, "$P_0$" + unit, []), Panel("P₂", k, "$P_2$" + unit, [], log_y=False)),
        ),
        _Statistic(
            "Correlation function",
            "ξ₀ and ξ₂",
            (9, 11),
            evaluator.measure_correlation,
            compute_bin_centres(evaluator.s_edges),
            (Panel("ξ₀", s, r"$\xi_0$", []), Panel("ξ₂", s, r"$-\xi_2$", [], log_y=False)),
        ),
        _Statistic(
            "Bispectrum",
            f"B and the reduced Q, for sides of {K1} and {K2} h/Mpc,",
            (12, 13),
            evaluator.measure_bispectrum,
            THETA / np.pi,
            (
                Panel("B", angle, r"$B$ [Mpc$^6$/$h^6$]", [], log_x=False, log_y=False),
                Panel("Q", angle, "$Q$", [], log_x=False, log_y=False),
            ),
        ),
    ]


def _draw_ratio_grid(rows: list[list[Panel]]) -> Figure:
    figure = Figure(figsize=(11.7, 2.5 * len(rows) + 0.4), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), sharex=True, squeeze=False)
    for axes, panel in zip(grid.ravel(), (panel for row in rows for panel in row), strict=True):
        draw_offsets(axes, panel)
        axes.set_title(panel.title, fontsize="medium")
        if panel.log_x:
            set_log_x_axis(axes)
    figure.supxlabel(panel.x_label, fontsize="medium")
    names = [curve.label for curve in panel.curves]
    figure.legend(
        axes.lines[1:], names, loc="outside upper center", ncols=len(names), frameon=False
    )
    return figure


def iter_statistic_sections(
    evaluator: CorrectionEvaluator, samples: dict[str, Halos]
) -> Iterator[FigureSection]:
    """Yield the mass function, then each clustering statistic for all halos and by mass."""
    panels = [build_mass_function_panel(evaluator, samples)]
    yield FigureSection("Mass function", "As in fig. 7.", draw_panels(panels), (("dn/dM", panels),))
    mass_bins = evaluator.select_mass_bins()
    has_velocities = all(halos.has_velocities for halos in [evaluator.high, *samples.values()])
    note = "" if has_velocities else " Redshift space needs velocities in both catalogues."
    for statistic in _list_statistics(evaluator):
        rows, (overall_figure, binned_figure) = [], statistic.figure_numbers
        for is_redshift_space in (False, True)[: 1 + has_velocities]:
            selections = [HaloSelection(mass_bins[0].min_mass), *mass_bins]
            selections = [s._replace(is_redshift_space=is_redshift_space) for s in selections]
            columns = [statistic.build_panels(evaluator.high, samples, s) for s in selections]
            # In real space, a quadrupole is only noise.
            component_count = 2 if is_redshift_space or statistic.title == "Bispectrum" else 1
            rows += [list(row) for row in zip(*columns, strict=True)][:component_count]
        named_rows = [(row[0].title.partition("\n")[0], row) for row in rows]
        yield FigureSection(
            statistic.title,
            f"{statistic.description} of all resolved halos, as in fig. {overall_figure}.{note}",
            draw_panels([row[0] for row in rows]),
            tuple((name, row[:1]) for name, row in named_rows),
        )
        yield FigureSection(
            f"{statistic.title} by mass",
            f"Ratios to the high-resolution halos of the same mass, as in fig. {binned_figure}.",
            _draw_ratio_grid([row[1:] for row in rows]),
            tuple((f"{name}, by mass", row[1:]) for name, row in named_rows),
        )


def format_mean_deviations(panels: list[Panel]) -> list[str]:
    """Return each sample's largest mean deviation among the well-measured `panels`, as text."""
    panel_means = []
    for panel in panels:
        pairs = [(c.measured.stack, c.expected.stack) for c in panel.curves if c.expected]
        stacks = [divide_or_nan(measured - expected, expected[0]) for measured, expected in pairs]
        errors = Estimate(stacks[-1]).error
        means = [Estimate(compute_mean_offset(stack, errors)) for stack in stacks]
        if means[-1].error <= MAX_SUMMARY_ERROR:
            panel_means.append(means)
    if not panel_means:
        return ["too noisy to tell"] * len(panels[0].curves)
    largest = [
        max(row, key=lambda m: float(abs(m.value))) for row in zip(*panel_means, strict=True)
    ]
    cells = [f"{mean.value:+.1%}".replace("-", "−") for mean in largest]
    return [*cells[:-1], f"{cells[-1]} ± {largest[-1].error:.1%}"]
