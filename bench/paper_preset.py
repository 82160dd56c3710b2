"""Why the paper's preset loses light halos: ``python -m bench.paper_preset [LOW HIGH ...]``.

The arguments are pairs of snapshots with shared phases. Without them, pairs are simulated. Each row
changes one thing in the paper's design. Every halo is predicted by a forest that was trained on the
other three quarters of all boxes.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import addgals_gpu as ag
from addgals_gpu import defaults
from addgals_gpu.backend import CPU_BACKEND, HostArray, get_backend
from addgals_gpu.correction.features import compute_feature_table
from addgals_gpu.correction.forests import ForestParameters, grow_forest
from addgals_gpu.correction.metrics import MIN_RESOLVED_MEMBERS
from addgals_gpu.correction.training import (
    PAPER_FOREST,
    PAPER_THRESHOLD,
    compute_roc_curve,
    select_resolved_halos,
)
from addgals_gpu.demo.pairs import iter_resolved_snapshots
from bench.tools import select_size, start_table, subsample_particles

_MEMBER_EDGES = np.array([MIN_RESOLVED_MEMBERS, 40, 100, np.inf]) - 1 / 16  # between fine masses
_FOLD_COUNT = 4
_FEATURES = *defaults.CORRECTION_FEATURES, "log_sigma", "log_r_sph", "log_spin_p", "v"

type HaloPair = tuple[ag.Halos, ag.Halos]


@dataclass(frozen=True)
class MatchedSample:
    """The low-resolution halos of several pairs, with their targets."""

    table: HostArray  # the columns are `_FEATURES`
    target: HostArray  # the partner's log mass, or 0
    fold: HostArray
    distance: HostArray  # to the partner, in low-resolution particle spacings
    high_mass: HostArray  # of all high-resolution halos
    particle_mass: float

    @classmethod
    def from_pairs(
        cls, pairs: Sequence[HaloPair], spacing: float, tolerance: float = defaults.MATCH_TOLERANCE
    ) -> "MatchedSample":
        """Match each of the `pairs` with the mass `tolerance`, and concatenate them."""
        columns = []
        for low, high in pairs:
            assert low.box_size is not None
            matches = ag.match_halos(low, high, tolerance=tolerance)
            target = np.append(np.log10(high.mass, dtype=np.float64), 0)[matches.partner]
            fold = low.position[:, 0] * (_FOLD_COUNT / low.box_size) // 1 % _FOLD_COUNT
            table = compute_feature_table(low, _FEATURES)
            columns.append((table, target, fold, matches.distance / spacing, high.mass))
        table, target, fold, distance, mass = map(np.concatenate, zip(*columns, strict=True))
        assert low.particle_mass is not None
        return cls(table, target, fold, distance, mass, low.particle_mass)

    def predict_folds(
        self, feature_count: int = 3, fraction: float = 1, forest: ForestParameters = PAPER_FOREST
    ) -> HostArray:
        """Return the keep probability and log mass, trained on a `fraction` of the other folds."""
        table, result = self.table[:, :feature_count], np.empty((len(self.table), 2))
        outputs = np.column_stack([self.target > 0, self.target])
        is_used = np.random.default_rng(0).random(len(table)) < fraction
        for fold in range(_FOLD_COUNT):
            rows = is_used & (self.fold != fold)
            trees = grow_forest(table[rows], outputs[rows], forest, fold, "sklearn")
            result[self.fold == fold] = trees.create_predictor(CPU_BACKEND)(
                table[self.fold == fold]
            )
        return result

    def format_scores(self, prediction: HostArray, threshold: float = PAPER_THRESHOLD) -> list[str]:
        """Return the outcomes of the resolved halos, and the deviations of the mass function."""
        (probability, log_mass), edges = prediction.T, _MEMBER_EDGES * self.particle_mass
        is_kept, rows = probability >= threshold - 1e-9, self.table[:, 0] > np.log10(edges[0])
        is_matched = self.target > 0
        outcomes = ~is_matched, is_kept & ~is_matched, ~is_kept & is_matched
        actual = np.histogram(log_mass[is_kept], np.log10(edges))[0]
        deviations = actual / np.histogram(self.high_mass, edges)[0].clip(1) - 1
        return [
            *(f"{outcome[rows].mean():.1%}" for outcome in outcomes),
            f"{compute_roc_curve(is_matched[rows], probability[rows])[2]:.2f}",
            *(f"{deviation:+.0%}" for deviation in deviations),
        ]


def iter_experiments(
    pairs: list[HaloPair], exact_pairs: list[HaloPair], spacing: float
) -> Iterator[list[str]]:
    """Yield the name and the scores of each variant of the paper's design."""
    sample = MatchedSample.from_pairs(pairs, spacing)
    prediction = sample.predict_folds()
    yield ["As printed", *sample.format_scores(prediction)]
    variants = {
        f"Mass tolerance {t}": MatchedSample.from_pairs(pairs, spacing, t) for t in (0.5, 9)
    }
    if exact_pairs:
        variants["An eighth of the fine particles"] = MatchedSample.from_pairs(exact_pairs, spacing)
    for name, variant in variants.items():
        yield [name, *variant.format_scores(variant.predict_folds())]
    for count in 4, len(_FEATURES):
        yield [f"{count} features", *sample.format_scores(sample.predict_folds(count))]
    for divisor in select_size((4, 16), tiny=(1,)):
        result = sample.predict_folds(fraction=1 / divisor)
        yield [f"1/{divisor} of the training halos", *sample.format_scores(result)]
    forest = PAPER_FOREST._replace(n_estimators=select_size(100, tiny=2))
    result = sample.predict_folds(forest=forest)
    yield [f"{forest.n_estimators} trees", *sample.format_scores(result)]
    yield ["Threshold 0.7", *sample.format_scores(prediction, 0.7)]
    # Dividing by the probability leaves the mean of the trees that vote to keep the halo.
    prediction[:, 1] /= prediction[:, 0].clip(1e-9)
    for threshold in 0.9, 0.8, 0.7, 0.6, 0.5:
        name = f"Threshold {threshold}, mass from the agreeing trees"
        yield [name, *sample.format_scores(prediction, threshold)]


def print_pair_statistics(pairs: list[HaloPair], spacing: float) -> None:
    """Print the statistics of the matching that the paper's table 3 and fig. 3 give."""
    sample = MatchedSample.from_pairs(pairs, spacing)
    distance = sample.distance[sample.target > 0]
    counts, edges = np.histogram(distance, 20, (0, 0.8))
    headings = "pairs", "low halos", "low matched", "high matched", "peak", "median"
    add_row = start_table("Matching; distances in particle spacings", headings)
    fractions = (f"{len(distance) / len(a):.1%}" for a in (sample.target, sample.high_mass))
    peak = float(edges[counts.argmax() :][:2].mean())
    add_row(len(pairs), f"{len(sample.target):,}", *fractions, peak, float(np.median(distance)))


def print_unanimity_rates() -> None:
    """Print how many rows the paper's cut keeps, if a random fraction of them is unmatched."""
    rng, fractions = np.random.default_rng(0), (0.01, 0.02, 0.05, 0.08)
    headings = "training rows", *(f"{fraction:.0%} unmatched" for fraction in fractions)
    add_row = start_table("Rows that all ten trees keep, with random labels", headings)
    for row_count in select_size((3000, 30_000), tiny=(300,)):
        (table, test), cells = rng.random((2, row_count, 3)), []
        log_mass = 11.5 + rng.normal(0, 0.1, row_count)
        for fraction in fractions:
            is_matched = rng.permutation(row_count) >= fraction * row_count
            outputs = np.column_stack([is_matched, is_matched * log_mass])
            forest = grow_forest(table, outputs, PAPER_FOREST, 0, "sklearn")
            probability = forest.create_predictor(CPU_BACKEND)(test)[:, 0]
            cells.append(f"{np.mean(probability >= PAPER_THRESHOLD):.0%}")
        add_row(f"{row_count:,}", *cells)


def iter_snapshot_pairs(arguments: argparse.Namespace) -> Iterator[list[ag.Particles]]:
    """Yield the low- and the high-resolution snapshot of each pair that `arguments` requests."""
    for paths in zip(arguments.snapshots[::2], arguments.snapshots[1::2], strict=True):
        yield list(map(ag.read_particles, paths))
    side, backend = arguments.side, get_backend(arguments.backend)
    for seed in [] if arguments.snapshots else arguments.seeds:
        step_count = select_size(98, tiny=5)
        yield [
            next(iter_resolved_snapshots(size, side, seed, step_count=step_count, backend=backend))
            for size in (side // 2, side)
        ]


def main() -> None:
    """Find the groups of each pair, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("snapshots", type=Path, nargs="*", help="LOW HIGH, for each pair")
    parser.add_argument("--side", type=int, default=select_size(128, tiny=48))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    if len(arguments.snapshots) % 2:
        parser.error("the snapshots must be pairs of a low and a high resolution")
    find_groups = partial(ag.find_groups, particle_features=False, backend=arguments.backend)
    pairs, exact_pairs = [], []
    for low, high in iter_snapshot_pairs(arguments):
        spacing = low.box_size / len(low) ** (1 / 3)
        groups = find_groups(high)
        resolved = select_resolved_halos([groups], defaults.MATCH_MIN_MEMBERS)
        pairs.append((find_groups(low), resolved))
        if high.has_velocities:  # a coarse run with no error of force or time step
            subsample = subsample_particles(high, len(low))
            exact_pairs.append((find_groups(subsample), resolved))
    print_pair_statistics(pairs, spacing)
    headings = "variant", "unmatched", "unmatched, kept", "matched, discarded", "AUC"
    add_row = start_table(
        f"Halos of at least {MIN_RESOLVED_MEMBERS} low-resolution particles",
        [*headings, "count, 25 to 40", "40 to 100", "over 100"],
    )
    for row in iter_experiments(pairs, exact_pairs, spacing):
        add_row(*row)
    print_unanimity_rates()


if __name__ == "__main__":
    main()
