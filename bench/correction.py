"""The halo correction: ``python -m bench.correction DIRECTORY [--only SUITE ...]``.

A model is trained on the pairs of ``--training-seeds`` at z = 0 and 1, and is evaluated on those of
``--test-seeds``, also at z = 0.5. Pairs that DIRECTORY lacks are created as in `mesh_pairs`.
The default's two errors are those of the test boxes and of the training boxes.
"""

import math
import tempfile
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

import numba
import numpy as np
from sklearn.ensemble import RandomForestRegressor

import addgals_gpu as ag
from addgals_gpu import defaults
from addgals_gpu.backend import CPU_BACKEND
from addgals_gpu.correction.features import compute_feature_table
from addgals_gpu.correction.forests import Forest
from addgals_gpu.correction.model import Correction
from addgals_gpu.correction.training import (
    PAPER_FOREST,
    choose_forest_parameters,
    match_resolved_halos,
)
from addgals_gpu.demo.pairs import simulate_pair_halos
from addgals_gpu.io.simulations.halos import write_halos
from bench.corrected_galaxies import print_galaxy_deviations
from bench.correction_accuracy import (
    create_evaluation_boxes,
    format_single_pair_row,
    print_accuracy,
    train_on_other_splits,
    train_on_pairs,
)
from bench.large import monitor_command
from bench.mesh_pairs import REDSHIFTS, HaloPair, PairStore, create_pair_parser, open_pair_store
from bench.tools import format_ratio, replicate_box, select_size, start_table, time_call

_TRAINING_REDSHIFTS = 0.0, 1.0
_SUITES = "accuracy", "single", "galaxies", "memory"


def _train_variants(store: PairStore, seeds: tuple[int, ...]) -> dict[str, Correction]:
    """Train the models that `measure_accuracy` compares with the default."""
    training, backend = _read_training_pairs(store, seeds), store.backend
    return {
        "paper": train_on_pairs(training, backend, preset="paper"),
        "three features": train_on_pairs(training, backend, features=defaults.CORRECTION_FEATURES),
    }


def _read_training_pairs(store: PairStore, seeds: Iterable[int]) -> list[HaloPair]:
    return [store.read_pair(seed, redshift) for seed in seeds for redshift in _TRAINING_REDSHIFTS]


def measure_accuracy(
    store: PairStore, training_seeds: dict[int, tuple[int, ...]], models: dict[int, Correction]
) -> None:
    """Compare the default `models` with variants. Both arguments are indexed by the test seed."""
    folds, backend = list(training_seeds.values()), store.backend
    variants = list(map(cache(partial(_train_variants, store)), folds))
    retrain = cache(
        lambda seeds: train_on_other_splits(_read_training_pairs(store, seeds), backend)
    )
    retrained = list(map(list, zip(*map(retrain, folds), strict=True)))
    samples = {name: [variant[name] for variant in variants] for name in variants[0]}
    samples["default"] = list(models.values())
    for redshift in select_size(sorted(REDSHIFTS), tiny=[0.5]):
        epoch = f"z = {redshift:g}" + ", not trained on" * (redshift not in _TRAINING_REDSHIFTS)
        boxes = create_evaluation_boxes([store.read_pair(s, redshift) for s in models], backend)
        print_accuracy(epoch, boxes, samples, retrained)


def measure_single_pairs(store: PairStore, seeds: list[int]) -> None:
    """Train on the pair of each of `seeds` at z = 0, and correct the boxes of the other seeds."""
    pairs = [store.read_pair(seed, 0.0) for seed in seeds]
    boxes = create_evaluation_boxes(pairs, store.backend)
    headings = "seed", "mass error", "from 25 particles", "P₀, uncorrected", "P₀, corrected"
    add_row = start_table("Trained on one pair: changes and deviations in %", headings)
    for index, seed in enumerate(seeds):
        model = train_on_pairs([pairs[index]], store.backend)
        add_row(seed, *format_single_pair_row(model, boxes[:index] + boxes[index + 1 :]))


def _enlarge_halos(halos: ag.Halos, copies: int) -> ag.Halos:
    """Return copies whose properties differ by 1%, since equal rows would make the trees small."""
    large, rng = replicate_box(halos, copies), np.random.default_rng(0)
    for values in large.properties.values():
        values *= 1 + 0.01 * rng.standard_normal(len(values), np.float32)
    return large


def measure_memory(pair: HaloPair, directory: Path) -> None:
    """Run the commands on copies of `pair`, with at least 2e7 low-resolution halos."""
    low, high = pair
    copies = math.ceil(np.cbrt(select_size(2e7, tiny=1000) / len(low)))
    add_row = start_table(f"{len(low) * copies**3:,} halos", ["command", "s", "peak memory, GB"])
    with tempfile.TemporaryDirectory(dir=directory) as name:
        resolved = match_resolved_halos(low, high, defaults.MATCH_MIN_MEMBERS)[0]
        for file, halos in ("low.h5", low), ("high.h5", resolved):
            write_halos(_enlarge_halos(halos, copies), Path(name, file))
        for command in "train low.h5 high.h5 -o model.h5", "apply model.h5 low.h5 -o out.h5":
            arguments = ["correct", *command.split(), "--backend", "cpu"]
            seconds, peak, _ = monitor_command(arguments, Path(name))
            add_row(" ".join(arguments[:2]), seconds, peak / 1e9)


def benchmark_forests(data: Path) -> None:
    """Time prediction against scikit-learn's, with the same trees and threads."""
    finest = select_size(96, tiny=48)
    low, high = (
        simulate_pair_halos(size, finest, 0, step_count=10) for size in (finest // 2, finest)
    )
    high, matches = match_resolved_halos(low, high, defaults.MATCH_MIN_MEMBERS)
    target = np.append(np.log10(high.mass), 0)[matches.partner]
    rng = np.random.default_rng(0)
    rows = rng.integers(len(low), size=select_size(500_000, tiny=2000))
    x = compute_feature_table(low, defaults.CORRECTION_FEATURES)[rows]
    x = x * rng.normal(1, 0.01, (len(rows), 3)).astype(np.float32)
    y, training_count = np.column_stack([target > 0, target])[rows], select_size(50_000, tiny=500)
    add_row = start_table(
        "Forest prediction", ["forest", "nodes", "halos", "ours, s", "scikit-learn", "difference"]
    )
    for name, shape, outputs in (
        ("default", choose_forest_parameters(training_count), y[:, 0]),
        ("paper", PAPER_FOREST, y),
    ):
        peer = RandomForestRegressor(**shape._asdict(), n_jobs=numba.get_num_threads())
        forest = Forest.from_sklearn(peer.fit(x[:training_count], outputs[:training_count]), 3)
        for count in 1000, len(x):
            seconds, actual = time_call(forest.create_predictor(CPU_BACKEND), x[-count:])
            peer_seconds, expected = time_call(peer.predict, x[-count:])
            difference = np.abs(actual.squeeze() - expected).max()
            cells = seconds, format_ratio(peer_seconds, seconds), difference
            add_row(name, f"{len(forest.child):,}", f"{count:,}", *cells)


def main() -> None:
    """Run the checks that need the large pairs."""
    parser = create_pair_parser(__doc__)
    parser.add_argument("--training-seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--test-seeds", type=int, nargs="+", default=[2])
    parser.add_argument("--swap", action="store_true", help="also pool the reverse direction")
    parser.add_argument("--only", nargs="+", choices=_SUITES, default=_SUITES)
    store = open_pair_store(arguments := parser.parse_args())
    if not set(arguments.training_seeds).isdisjoint(arguments.test_seeds):
        parser.error("--test-seeds must differ from --training-seeds")
    training_seeds = dict.fromkeys(arguments.test_seeds, tuple(arguments.training_seeds))
    if arguments.swap:
        training_seeds |= dict.fromkeys(arguments.training_seeds, tuple(arguments.test_seeds))
    if "accuracy" in arguments.only or "galaxies" in arguments.only:
        train = cache(
            lambda seeds: train_on_pairs(_read_training_pairs(store, seeds), store.backend)
        )
        models = {seed: train(seeds) for seed, seeds in training_seeds.items()}
        for seed, model in models.items():
            print(
                f"Seed {seed}, trained on {training_seeds[seed]}: {model.summary()['clustering']}"
            )
    if "accuracy" in arguments.only:
        measure_accuracy(store, training_seeds, models)
    if "single" in arguments.only:
        measure_single_pairs(store, [*arguments.training_seeds, *arguments.test_seeds])
    if "galaxies" in arguments.only:
        print_galaxy_deviations(store, models)
    if "memory" in arguments.only:
        measure_memory(store.read_pair(arguments.training_seeds[0], 0.0), store.directory)


if __name__ == "__main__":
    main()
