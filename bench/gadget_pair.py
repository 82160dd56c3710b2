"""Compare the simulated pairs with Gadget-4's: ``python -m bench.gadget_pair DIRECTORY``.

Halos are counted by their number of particles, in the volume of Gadget-4's number of particles. Its
particles are 7% heavier, which changes such counts by less than 1%.
"""

import itertools
from pathlib import Path

import numpy as np

import addgals_gpu as ag
from addgals_gpu import defaults
from addgals_gpu.backend import Backend, HostArray
from addgals_gpu.correction.apply import predict_halos
from addgals_gpu.correction.compatibility import TEST, assign_volumes, get_header_value
from addgals_gpu.correction.metrics import MIN_RESOLVED_MEMBERS, HaloSelection
from bench.correction_accuracy import (
    MASS_ERROR_HEADINGS,
    MIN_MEMBER_COUNTS,
    SPLIT_DIRECTIONS,
    EvaluationBox,
    create_evaluation_boxes,
    format_mass_errors,
    train_on_other_splits,
    train_on_pairs,
)
from bench.mesh_pairs import HaloPair, create_pair_parser, open_pair_store
from bench.pooling import format_percent
from bench.tools import DATA_DIRECTORY, start_table

_GADGET_SIZE = 128
_LOW_SNAPSHOTS = {0.0: "snapdir_003", 0.5: "snapdir_001", 1.0: "snapdir_000"}
_MEMBER_EDGES = {"low": [8, 25, 100, 400, np.inf], "high": [100, 200, 800, 3200, np.inf]}


def _count_members(halos: ag.Halos) -> HostArray:
    return np.rint(halos.mass / get_header_value(halos, "particle_mass"))


def _format_mean(values: HostArray, digits: int) -> str:
    """Format the mean of `values`, and their scatter between seeds."""
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def _print_mass_functions(
    runs: dict[tuple[str, float], tuple[ag.Halos, list[ag.Halos]]], volume_ratio: float
) -> None:
    headings = "resolution", "z", "particles", "Gadget-4", "pairs", "deviation, %"
    add_row = start_table("Halo counts; the deviation's error is Poisson's", headings)
    for (resolution, redshift), (reference, boxes) in runs.items():
        edges = _MEMBER_EDGES[resolution]
        expected, *counts = (np.histogram(_count_members(h), edges)[0] for h in [reference, *boxes])
        for index, (lower, upper) in enumerate(itertools.pairwise(edges)):
            actual = np.array(counts)[:, index]
            deviation = actual.mean() / volume_ratio / expected[index] - 1
            error = np.sqrt(1 / expected[index] + 1 / actual.sum())
            label = f"{lower} to {upper - 1}" if upper < np.inf else f"{lower} or more"
            cells = expected[index], _format_mean(actual / volume_ratio, 0)
            add_row(resolution, redshift, label, *cells, format_percent(deviation, error))


def _measure_matching(box: EvaluationBox, size: int) -> dict[str, float]:
    """Return the statistics of a pair whose high resolution has `size`³ particles."""
    low, matches, evaluator = box.low, box.matches, box.evaluator
    members, is_matched = _count_members(low), matches.partner >= 0
    is_resolved = members >= MIN_RESOLVED_MEMBERS
    offsets = np.log10(low.mass / evaluator.high.mass[matches.partner])
    selection = HaloSelection(evaluator.compute_mass_edges(1)[0])
    power = [evaluator.measure_power(h, selection).value[0] for h in (low, evaluator.high)]
    distance = np.median(matches.distance[is_matched]) * size / 2 / evaluator.cube_size
    return {
        "High-resolution halos matched": matches.high_fraction,
        "Low-resolution halos matched": matches.low_fraction,
        "Unmatched, of 25 to 124 particles": 1 - is_matched[is_resolved & (members < 125)].mean(),
        "Median distance of a match, in particle spacings": distance,
        "Median mass error, dex": np.median(np.abs(offsets[is_matched])),
        "The same, from 25 particles": np.median(np.abs(offsets[is_matched & is_resolved])),
        "Median log(M_low / M_high), from 25 particles": np.median(
            offsets[is_matched & is_resolved]
        ),
        "Uncorrected P₀ ratio, mean of 8 bins": np.mean(power[0] / power[1]),
    }


def _print_matching(
    reference: HaloPair, pairs: list[HaloPair], size: int, backend: Backend
) -> None:
    first, *boxes = create_evaluation_boxes([reference, *pairs], backend)
    actual = [_measure_matching(box, size) for box in boxes]
    add_row = start_table("Matching at z = 0", ["statistic", "Gadget-4", "pairs"])
    for name, value in _measure_matching(first, _GADGET_SIZE).items():
        add_row(name, f"{value:.3f}", _format_mean(np.array([row[name] for row in actual]), 3))


def _print_test_errors(pair: HaloPair, backend: Backend) -> None:
    """Train on `pair` four times. Each model corrects the quarter that it omits."""
    (box,), low = create_evaluation_boxes([pair], backend), pair[0]
    models = train_on_pairs([pair], backend), *train_on_other_splits([pair], backend)
    size, mass = box.evaluator.cube_size, np.zeros(len(low))
    for model, direction in zip(models, SPLIT_DIRECTIONS, strict=True):
        rows = assign_volumes((low.position + direction * size / 2) % size, size) == TEST
        mass[rows] = predict_halos(model, low, backend).kept_mass[rows]
    add_row = start_table("Gadget-4's pair, cross-validated: single masses", MASS_ERROR_HEADINGS)
    for min_members in MIN_MEMBER_COUNTS:
        add_row(*format_mass_errors([mass], [box], min_members))


def main() -> None:
    """Print the mass functions and the matching statistics of both kinds of pairs."""
    parser = create_pair_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2], help="at least two")
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY)
    store = open_pair_store(arguments := parser.parse_args())
    if len(arguments.seeds) < 2:
        parser.error("the scatter between seeds needs at least two --seeds")

    def find_groups(name: str, min_members: int = defaults.MIN_GROUP_MEMBERS) -> ag.Halos:
        particles = ag.read_particles(arguments.data / "nbody" / name)
        return ag.find_groups(particles, min_members=min_members, backend=store.backend)

    pairs = {z: [store.read_pair(seed, z) for seed in arguments.seeds] for z in _LOW_SNAPSHOTS}
    runs = {
        ("low", z): (find_groups(f"low/{name}"), [low for low, _ in pairs[z]])
        for z, name in _LOW_SNAPSHOTS.items()
    }
    reference = (
        runs["low", 0][0],
        find_groups("high/positions_z0.00.hdf5", defaults.MATCH_MIN_MEMBERS),
    )
    runs["high", 0.0] = reference[1], [high for _, high in pairs[0]]
    _print_mass_functions(runs, (store.size / _GADGET_SIZE) ** 3)
    _print_matching(reference, pairs[0], store.size, store.backend)
    _print_test_errors(reference, store.backend)


if __name__ == "__main__":
    main()
