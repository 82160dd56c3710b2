"""The accuracy of corrected halos in boxes that the model was not trained on."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import addgals_gpu as ag
from addgals_gpu import defaults
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.correction.apply import build_corrected_halos, predict_halos
from addgals_gpu.correction.compatibility import get_header_value
from addgals_gpu.correction.matching import Matches
from addgals_gpu.correction.metrics import (
    MIN_RESOLVED_MEMBERS,
    CorrectionEvaluator,
    HaloSelection,
    compute_mean_offset,
    match_abundance,
)
from addgals_gpu.correction.model import Correction
from addgals_gpu.correction.training import match_resolved_halos
from addgals_gpu.report.plots import format_mass_range
from addgals_gpu.stats.jackknife import Estimate, assign_box_regions
from bench.mesh_pairs import HaloPair
from bench.pooling import compute_deviation, format_percent, pool_estimates
from bench.tools import select_size, start_table

SPLIT_DIRECTIONS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]], np.float32)
"""The shifts, in half box sizes, that move each quarter of a box into the test volume."""

MIN_MEMBER_COUNTS = defaults.MIN_GROUP_MEMBERS, MIN_RESOLVED_MEMBERS
MASS_ERROR_HEADINGS = (
    "minimum particles",
    "halos",
    "uncorrected, dex",
    "corrected, dex",
    "change, %",
)

_MIN_BISPECTRUM_HALOS = 30_000  # for mass bins; with fewer, their errors exceed 10%
_MIN_HALOS_PER_BOX = 25  # above the lower edge of a mass bin of the clustering


def train_on_pairs(pairs: Sequence[HaloPair], backend: Backend, **options: Any) -> Correction:
    """Train one model on all `pairs`, with the `options` of `train_correction`."""
    low, high = zip(*pairs, strict=True)
    return ag.train_correction(low, high, backend=backend, **options)


def train_on_other_splits(pairs: Sequence[HaloPair], backend: Backend) -> list[Correction]:
    """Train three more models, each of which omits another quarter of every box."""
    models = []
    for direction in SPLIT_DIRECTIONS[1:]:
        shift = direction * get_header_value(pairs[0][0], "box_size") / 2
        shifted = [
            (
                replace(low, position=low.position + shift),
                replace(high, position=high.position + shift),
            )
            for low, high in pairs
        ]
        models.append(train_on_pairs(shifted, backend))
    return models


@dataclass(frozen=True)
class EvaluationBox:
    """A pair of one seed and epoch, with its matches."""

    low: ag.Halos
    matches: Matches
    evaluator: CorrectionEvaluator

    def assign_true_masses(self) -> ag.Halos:
        """Return the matched halos with their partners' masses: the best possible correction."""
        is_matched, partner = self.matches.partner >= 0, self.matches.partner
        return replace(self.low[is_matched], mass=self.evaluator.high.mass[partner[is_matched]])


def create_evaluation_boxes(pairs: Sequence[HaloPair], backend: Backend) -> list[EvaluationBox]:
    """Match each of the `pairs`. Together they have at least 24 jackknife regions."""
    boxes, region_count = [], select_size(27 if len(pairs) < 3 else 8, tiny=8)
    for low, all_high in pairs:
        high, matches = match_resolved_halos(low, all_high, defaults.MATCH_MIN_MEMBERS)
        particle_mass = get_header_value(low, "particle_mass")
        evaluator = CorrectionEvaluator(high, particle_mass, backend, regions=region_count)
        boxes.append(EvaluationBox(low, matches, evaluator))
    return boxes


def format_mass_errors(
    masses: Sequence[HostArray], boxes: Sequence[EvaluationBox], min_members: int
) -> list[str]:
    """Return the cells of `MASS_ERROR_HEADINGS` for matched halos of at least `min_members`.

    Each of `boxes` has an array of corrected `masses`, which are 0 for the halos to omit.
    """
    columns = []
    for index, (mass, box) in enumerate(zip(masses, boxes, strict=True)):
        low, evaluator, partner = box.low, box.evaluator, box.matches.partner
        rows = (partner >= 0) & (mass > 0)
        rows &= low.mass > (min_members - 0.5) * evaluator.low_particle_mass
        ratios = np.array([low.mass[rows], mass[rows]]) / evaluator.high.mass[partner[rows]]
        regions = assign_box_regions(low.position[rows], evaluator.cube_size, evaluator.regions)
        columns.append(np.vstack([np.abs(np.log10(ratios)), regions + index * evaluator.regions]))
    table = np.hstack(columns)
    before, after = np.median(table[:2], axis=1)
    # The jackknife is inconsistent for a median, so the regions are bootstrapped instead.
    rng, labels = np.random.default_rng(0), table[2].astype(int)
    counts = (
        np.bincount(rng.integers(n := labels.max() + 1, size=n), minlength=n) for _ in range(200)
    )
    medians = np.array([np.median(table[:2].repeat(c[labels], axis=1), axis=1) for c in counts])
    change = format_percent(after / before - 1, np.std(medians[:, 1] / medians[:, 0]))
    return [str(min_members), f"{len(labels):,}", f"{before:.4f}", f"{after:.4f}", change]


def _print_mass_errors(
    epoch: str, boxes: list[EvaluationBox], models: dict[str, list[Correction]]
) -> None:
    """Print the median errors of the halos that `models` keep. A list has a model for each box."""
    add_row = start_table(
        f"{epoch}: median error of single masses", ["model", *MASS_ERROR_HEADINGS]
    )
    for name, box_models in models.items():
        pairs = zip(box_models, boxes, strict=True)
        masses = [predict_halos(m, box.low, box.evaluator.backend).kept_mass for m, box in pairs]
        for min_members in MIN_MEMBER_COUNTS:
            add_row(name, *format_mass_errors(masses, boxes, min_members))


@dataclass(frozen=True)
class _Comparison:
    """Samples, each with halos for every one of `evaluators`. The last sample gets errors."""

    epoch: str
    evaluators: list[CorrectionEvaluator]
    samples: dict[str, list[ag.Halos]]
    retrained: list[list[ag.Halos]]  # the last sample, from `train_on_other_splits`

    def _pool(
        self,
        measure: Callable[..., Estimate],
        sample: Iterable[ag.Halos],
        *args: Any,
        **options: Any,
    ) -> Estimate:
        pairs = zip(self.evaluators, sample, strict=True)
        return pool_estimates(measure(*pair, *args, **options) for pair in pairs)

    @property
    def _high(self) -> list[ag.Halos]:
        return [evaluator.high for evaluator in self.evaluators]

    def _compute_mass_edges(self, step: float) -> HostArray:
        return max((evaluator.compute_mass_edges(step) for evaluator in self.evaluators), key=len)

    def print_mass_function(self) -> None:
        edges = self._compute_mass_edges(0.2)
        expected, *actual = (
            self._pool(CorrectionEvaluator.count_halos, sample, edges)
            for sample in [self._high, *self.samples.values(), *self.retrained]
        )
        last = len(self.samples) - 1
        errors = Estimate(actual[last].stack - expected.stack).error
        spreads = _compute_training_error([counts.value for counts in actual[last:]])
        add_row = start_table(
            f"{self.epoch}: deviations of the mass function in %",
            ["log M", "halos", *self.samples, "1.5% or Poisson", "within it"],
        )
        for index in np.flatnonzero(expected.value):
            count = expected.value[index]
            offsets = [sample.value[index] / count - 1 for sample in actual]
            allowed = max(0.015, count**-0.5)
            add_row(
                f"{math.log10(edges[index]):.2f}",
                f"{count:,.0f}",
                *map(format_percent, offsets[:last]),
                format_percent(offsets[last], errors[index] / count, spreads[index] / count),
                f"{100 * allowed:.1f}",
                "yes" if abs(offsets[last]) <= allowed else "no",
            )

    def _format_clustering(
        self, measure: Callable[..., Estimate], selection: HaloSelection, target: float
    ) -> list[object]:
        def pool_monopole(sample: list[ag.Halos], *, errors: bool = False) -> Estimate:
            return Estimate(self._pool(measure, sample, selection, errors=errors).stack[:, 0])

        expected, (*others, last) = pool_monopole(self._high), self.samples.values()
        offset = compute_deviation(pool_monopole(last, errors=True), expected)
        values = [
            compute_deviation(pool_monopole(s), expected).value for s in others + self.retrained
        ]
        means = compute_mean_offset(np.array(values), offset.error)
        mean = Estimate(compute_mean_offset(offset.stack, offset.error))
        spread = _compute_training_error([mean.value, *means[len(others) :]])
        worst = np.nanargmax(np.abs(offset.value))
        return [
            *map(format_percent, means[: len(others)]),
            format_percent(mean.value, mean.error, spread),
            100 * target,
            f"{np.sum(np.abs(offset.value) <= target)} of {np.isfinite(offset.value).sum()}",
            format_percent(offset.value[worst], offset.error[worst]),
        ]

    def print_clustering(self) -> None:
        first, *others = self._compute_mass_edges(0.4)[:4].tolist()
        max_edge = min(np.sort(high.mass)[-_MIN_HALOS_PER_BOX:][0] for high in self._high)
        edges = [first, *(edge for edge in others if edge <= max_edge)]
        bins = list(map(HaloSelection, edges, [*edges[1:], math.inf]))
        has_binned_bispectrum = sum(map(len, self._high)) > _MIN_BISPECTRUM_HALOS
        add_row = start_table(
            f"{self.epoch}: mean deviations of the clustering in %, and the last sample bin by bin",
            ["statistic", "space", *self.samples, "target", "bins within", "worst bin"],
        )
        cases: list[tuple[str, Callable[..., Estimate], list[HaloSelection], float]] = [
            ("P₀", CorrectionEvaluator.measure_power, [HaloSelection(first)], 0.015),
            ("P₀", CorrectionEvaluator.measure_power, bins, 0.025),
            ("B", CorrectionEvaluator.measure_bispectrum, [HaloSelection(first)], 0.05),
            ("B", CorrectionEvaluator.measure_bispectrum, bins * has_binned_bispectrum, 0.05),
        ]
        for name, measure, selections, target in cases:
            for space in "real", "redshift":
                for item in selections:
                    selection = item._replace(is_redshift_space=space == "redshift")
                    label = f"{name}, {format_mass_range(item.min_mass, item.max_mass)}"
                    add_row(label, space, *self._format_clustering(measure, selection, target))


def _compute_training_error(values: list[HostArray]) -> HostArray:
    """The four splits are a jackknife of the training boxes, of which each model uses 3/4."""
    return 2 * np.std(values, axis=0)


def _compute_power_deviation(samples: list[ag.Halos], boxes: list[EvaluationBox]) -> HostArray:
    """Return the deviation of the summed P₀ of the resolved `samples`, as a mean over bins of k."""
    selection = HaloSelection(boxes[0].evaluator.compute_mass_edges(1)[0])
    actual, expected = (
        sum(b.evaluator.measure_power(h, selection).value[0] for h, b in zip(s, boxes, strict=True))
        for s in (samples, [box.evaluator.high for box in boxes])
    )
    return np.nanmean(actual / expected - 1, axis=0)


def format_single_pair_row(model: Correction, boxes: list[EvaluationBox]) -> list[str]:
    """Return the changes of the mass errors of `boxes`, and their P₀ before and after `model`."""
    lows, backend = [box.low for box in boxes], boxes[0].evaluator.backend
    masses = [predict_halos(model, low, backend).kept_mass for low in lows]
    corrected = [build_corrected_halos(model, *item) for item in zip(lows, masses, strict=True)]
    return [
        *(format_mass_errors(masses, boxes, count)[-1] for count in MIN_MEMBER_COUNTS),
        *(format_percent(_compute_power_deviation(s, boxes)) for s in (lows, corrected)),
    ]


def print_accuracy(
    epoch: str,
    boxes: list[EvaluationBox],
    models: dict[str, list[Correction]],
    retrained: list[list[Correction]],
) -> None:
    """Print the tables of one `epoch`. Each list of models has one for each of `boxes`.

    The last of `models` is the one that was `retrained`.
    """

    def correct_boxes(box_models: list[Correction]) -> list[ag.Halos]:
        pairs = zip(box_models, boxes, strict=True)
        return [ag.correct_halos(m, box.low, backend=box.evaluator.backend) for m, box in pairs]

    _print_mass_errors(epoch, boxes, models)
    samples = {
        "true masses": [box.assign_true_masses() for box in boxes],
        "uncorrected": [box.low for box in boxes],
        "abundance matching": [match_abundance(box.low, box.evaluator.high) for box in boxes],
    } | {name: correct_boxes(box_models) for name, box_models in models.items()}
    evaluators = [box.evaluator for box in boxes]
    comparison = _Comparison(epoch, evaluators, samples, list(map(correct_boxes, retrained)))
    comparison.print_mass_function()
    comparison.print_clustering()
