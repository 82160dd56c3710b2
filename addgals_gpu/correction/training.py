"""Train a halo correction on pairs of simulations (Forero-Sánchez et al., sections 3 and 5)."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import defaults, progress
from addgals_gpu.arrays import validate_integer
from addgals_gpu.backend import Backend, HostArray, get_backend
from addgals_gpu.correction.compatibility import (
    EPOCH_TOLERANCE,
    TEST,
    TRAINING,
    VOLUME_FRACTIONS,
    assign_volumes,
    get_header_value,
    validate_common_box,
    validate_same_cosmology,
    validate_same_resolution,
)
from addgals_gpu.correction.features import (
    PARTICLE_FEATURES,
    ChunkedHalos,
    choose_features,
    compute_feature_table,
    measure_crowding,
)
from addgals_gpu.correction.fitting import MatchedHalos, fit_default_preset
from addgals_gpu.correction.fitting import choose_forest_parameters as choose_forest_parameters
from addgals_gpu.correction.forests import ForestParameters, choose_library, grow_forest
from addgals_gpu.correction.matching import (
    Matches,
    match_halos,
    validate_matching_radius,
    validate_shared_phases,
)
from addgals_gpu.correction.model import PRESETS, Correction, Epoch
from addgals_gpu.correction.remapping import IDENTITY_REMAPPING
from addgals_gpu.cosmology import CRITICAL_DENSITY, group_by_epoch
from addgals_gpu.errors import InputError
from addgals_gpu.simulation import Halos, validate_type

PAPER_FOREST, PAPER_THRESHOLD = ForestParameters(10, 64), 0.99

_MIN_MATCH_COUNT = 20  # in each of the three volumes, at each epoch
_MAX_HALOS_PER_PAIR, _LANDMARK_COUNT = 4_000_000, 12

_log = logging.getLogger(__name__)


class _Pair(NamedTuple):
    """What the training retains of a pair of simulations."""

    low: Halos  # no rows
    high: Halos  # no rows
    fitted: MatchedHalos
    tested: MatchedHalos
    match_counts: HostArray  # by volume
    halo_counts: tuple[int, int]  # at low and at high resolution
    landmarks: list[list[float]]

    @property
    def redshift(self) -> float:
        """The redshift of both simulations."""
        return get_header_value(self.low, "redshift")


def train_correction(
    low: Halos | Iterable[Halos],
    high: Halos | Iterable[Halos],
    *,
    preset: str = "default",
    features: str | Iterable[str] = "auto",
    min_members: int = defaults.MATCH_MIN_MEMBERS,
    neighbors: int = defaults.MATCH_NEIGHBORS,
    radius: float = defaults.MATCH_RADIUS,
    tolerance: float = defaults.MATCH_TOLERANCE,
    seed: int = defaults.SEED,
    library: str = "auto",
    backend: str | Backend = "auto",
) -> Correction:
    """Learn the masses that the halos of `low` have in `high`, which shares its initial conditions.

    For several pairs, of any phases and redshifts, pass two lists or iterators in the same order.
    The model then applies at any redshift within their range.

    The halos of `high` with `min_members` particles are matched as in `match_halos`, with
    `neighbors`, `radius` (Mpc/h) and `tolerance`. Forests are grown from `seed` on the `features`;
    ``"auto"`` includes the particle features of `find_groups`, if `low` has them. A quarter of each
    box is reserved for testing. `preset` is ``"default"`` or ``"paper"``; `library` is ``"auto"``,
    ``"cuml"`` or ``"sklearn"``; and `backend` is ``"auto"``, ``"cpu"`` or ``"gpu"``.
    """
    if preset not in PRESETS:
        raise InputError(f"the preset must be default or paper, not {preset!r}")
    backend, seed = get_backend(backend), validate_integer(seed, "the seed", 0, 2**32 - 1)
    library = choose_library(library, backend, 2 if preset == "paper" else 1)
    criteria = {"neighbors": neighbors, "tolerance": tolerance, "min_members": min_members}
    matching, pairs = dict[str, Any](criteria), list[_Pair]()
    for coarse, fine in _iter_pairs(low, high):
        if pairs:
            for halos, first in (coarse, pairs[0].low), (fine, pairs[0].high):
                validate_same_resolution(halos, first, first.particle_mass, first.mass_definition)
                validate_same_cosmology(halos, first)
        else:
            names, spacing = (
                choose_features(features, preset, coarse),
                get_particle_spacing(coarse, fine),
            )
            matching["radius"] = validate_matching_radius(radius, coarse)
        pairs.append(_match_pair(coarse, fine, names, preset, matching, spacing, backend))
        del coarse, fine  # before an iterator reads the next pair
    groups, (first, first_high, *_) = group_by_epoch(pairs, EPOCH_TOLERANCE), pairs[0]
    model = Correction(
        preset=preset,
        features=names,
        regression=None,
        forests=(),
        spacing=None,
        epochs=tuple(map(_create_epoch, groups)),
        particle_mass=get_header_value(first, "particle_mass"),
        high_particle_mass=get_header_value(first_high, "particle_mass"),
        mass_definition=first.mass_definition,
        high_mass_definition=first_high.mass_definition,
        cosmology=first.cosmology or first_high.cosmology,
        record={},
    )
    fitted = [[pair.fitted for pair in group] for group in groups]
    backend.release_memory()  # cuML has its own memory pool
    with progress.track_step("Growing forests"), backend.report_out_of_memory("--library sklearn"):
        if preset == "paper":
            model = _fit_paper_preset(model, fitted, seed, library)
        else:
            model = fit_default_preset(model, fitted, spacing, seed, library, backend)
    low_count, high_count = map(sum, zip(*(pair.halo_counts for pair in pairs), strict=True))
    match_count = sum(int(pair.match_counts.sum()) for pair in pairs)
    record = _score_model(model, pairs, backend) | {
        "library": library,
        "seed": seed,
        "matching": {name: np.asarray(value).item() for name, value in matching.items()},
        "landmarks": [landmark for pair in pairs for landmark in pair.landmarks],
        "low_halos": low_count,
        "high_halos": high_count,
        "low_matched": match_count / low_count,
        "high_matched": match_count / high_count,
    }
    summary = (model := replace(model, record=record)).summary()
    _log.info("Matched %s", summary["matched"])
    _log.info("In the test volume: %s", summary["test volume"])
    return model


def _iter_pairs(low: Any, high: Any) -> Iterator[tuple[Halos, Halos]]:
    """Yield the validated pairs of `low` and `high`: two `Halos`, or two iterables of them."""
    lows, highs = (
        x if isinstance(x, Iterable) and not isinstance(x, str | Halos) else [x]
        for x in (low, high)
    )
    pair_count = 0
    for coarse, fine in zip_longest(lows, highs):
        pair_count += 1
        for name, halos in ("low", coarse), ("high", fine):
            validate_type(halos, Halos, f"{name} of pair {pair_count}", "read_halos")
        validate_common_box(coarse, fine)
        yield coarse, fine
    if pair_count == 0:
        raise InputError("low and high are empty, but training needs a pair of halo catalogues")


def get_particle_spacing(low: Halos, high: Halos) -> float:
    """Return the particle spacing of `low`. It only sets the scales of a fit, so Om0 may be 0.3."""
    cosmology = low.cosmology or high.cosmology
    density = (cosmology.Om0 if cosmology else 0.3) * CRITICAL_DENSITY
    return float(np.cbrt(get_header_value(low, "particle_mass") / density))


def _match_pair(
    low: Halos,
    high: Halos,
    features: Sequence[str],
    preset: str,
    matching: dict[str, Any],
    spacing: float,
    backend: Backend,
) -> _Pair:
    """Match `low` to `high`, and split them into the volumes that `preset` fits and tests."""
    box_size, is_default = get_header_value(low, "box_size"), preset == "default"
    get_header_value(low, "redshift")
    # The default preset uses a slab of a large box, which bounds its memory.
    height = box_size * min(_MAX_HALOS_PER_PAIR / len(low), 1) if is_default else box_size
    rows = np.flatnonzero(low.position[:, 2] <= height)
    table = compute_feature_table(low if len(rows) == len(low) else low[rows], features)
    for name, column in zip(features, table.T, strict=True):
        if np.ptp(column) == 0 and name not in PARTICLE_FEATURES:
            raise InputError(f"{low.source}: the feature {name} is the same for all halos")
    high, matches = match_resolved_halos(low, high, **matching)
    crowding = np.empty((len(low), 0), np.float32)
    if is_default:
        halos = ChunkedHalos.from_halos(replace(low, properties={}))
        crowding = np.concatenate(
            [sums for _, sums in measure_crowding(halos, spacing, 0, backend)]
        )
    target = np.append(np.log10(high.mass, dtype=np.float64), 0)[matches.partner]
    volume, high_volume = (assign_volumes(halos.position, box_size) for halos in (low, high))

    def select_volumes(labels: Sequence[int]) -> MatchedHalos:
        is_selected = np.isin(volume[rows], labels)
        columns = low.position, crowding, target, matches.distance
        true_rows = np.isin(high_volume, labels) & (high.position[:, 2] <= height)
        arrays = [table[is_selected], *(column[rows[is_selected]] for column in columns)]
        arrays += high.position[true_rows], high.mass[true_rows]
        return MatchedHalos(box_size, height, *arrays)

    no_rows = np.empty(0, np.intp)  # a slice would keep the columns in memory
    return _Pair(
        low[no_rows],
        high[no_rows],
        fitted=select_volumes(range(TEST) if is_default else [TRAINING]),
        tested=select_volumes([TEST]),
        match_counts=np.bincount(volume[target > 0], minlength=3),
        halo_counts=(len(low), len(high)),
        landmarks=_find_landmarks(low),
    )


def _create_epoch(pairs: Sequence[_Pair]) -> Epoch:
    """Return the epoch of `pairs`, with the paper's threshold and no calibration or remapping."""
    match_counts = np.sum([pair.match_counts for pair in pairs], axis=0)
    for name, count in zip(VOLUME_FRACTIONS, match_counts, strict=True):
        if count < _MIN_MATCH_COUNT:
            raise InputError(
                f"{pairs[0].low.source} has {count} matched halos in its {name} volume, and "
                f"training needs {_MIN_MATCH_COUNT}: use a larger box, or more pairs of this epoch"
            )
    table = np.concatenate([pair.fitted.table for pair in pairs])
    target = np.concatenate([pair.fitted.target for pair in pairs])
    rows = np.flatnonzero(target > 0)
    heaviest = rows[np.argsort(table[rows, 0], kind="stable")[-_MIN_MATCH_COUNT:]]
    return Epoch(
        redshift=pairs[0].redshift,
        threshold=PAPER_THRESHOLD,
        calibration=None,
        remapping=IDENTITY_REMAPPING,
        top_ratio=float(10 ** np.median(target[heaviest] - table[heaviest, 0])),
        ranges=np.array([np.quantile(column, [0, 0.5, 1]) for column in table.T], float),
    )


def _fit_paper_preset(
    model: Correction, pairs_by_epoch: Sequence[Sequence[MatchedHalos]], seed: int, library: str
) -> Correction:
    """Return `model` with one forest for the probability of a match and the log mass."""
    table = model.join_tables([[pair.table for pair in group] for group in pairs_by_epoch])
    target = np.concatenate([pair.target for group in pairs_by_epoch for pair in group])
    outputs = np.column_stack([target > 0, target])
    return replace(model, forests=(grow_forest(table, outputs, PAPER_FOREST, seed, library),))


def select_resolved_halos(chunks: Iterable[Halos], min_members: int) -> Halos:
    """Join the hosts of at least `min_members` particles in `chunks`, without their properties."""
    cutoff, selected = validate_integer(min_members, "min_members", 1) - 0.5, []
    for chunk in chunks:
        stripped = replace(chunk, radius=None, is_host=None, properties={})
        is_resolved = chunk.mass > cutoff * get_header_value(chunk, "particle_mass")
        if chunk.is_host is not None:
            is_resolved &= chunk.is_host
        selected.append(stripped if is_resolved.all() else stripped[is_resolved])
    if not any(map(len, selected)):
        raise InputError(f"{chunk.source} has no halo of {min_members:,} particles")
    if len(selected) == 1:
        return selected[0]
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(halos, name) for halos in selected])
        for name in ("id", "position", "velocity", "mass")
    }
    return replace(selected[0], is_host=None, **columns)


def match_resolved_halos(
    low: Halos, high: Halos, min_members: int, **criteria: Any
) -> tuple[Halos, Matches]:
    """Return the `high` halos of at least `min_members` particles, and their matches in `low`."""
    validate_common_box(low, high)
    coarse, fine = (get_header_value(halos, "particle_mass") for halos in (low, high))
    if fine >= coarse:
        raise InputError(
            f"{low.source} has particles of {coarse:.4g} Msun/h, and {high.source} of {fine:.4g}: "
            "the low resolution, with the heavier particles, comes first"
        )
    high = select_resolved_halos([high], min_members)
    validate_shared_phases(low, high, matches := match_halos(low, high, **criteria))
    return high, matches


def compute_roc_curve(is_matched: HostArray, score: HostArray) -> tuple[Any, Any, float]:
    """Return the false and true positive rates at every `score`, and the area under that curve."""
    _, levels = np.unique(-score, return_inverse=True)
    false_rate, true_rate = (
        np.append(0, np.bincount(levels, mask).cumsum()) / max(mask.sum(), 1)
        for mask in (~is_matched, is_matched)
    )
    return false_rate, true_rate, float(np.trapezoid(true_rate, false_rate))


def _score_model(model: Correction, pairs: Sequence[_Pair], backend: Backend) -> dict[str, Any]:
    """Return the AUC in the test volumes of `pairs`, and the errors of the kept, matched halos."""
    columns = []
    for pair in pairs:
        table, target = pair.tested.table, pair.tested.target
        result = model.predictor(backend, pair.redshift)(table, pair.tested.crowding)
        columns.append(
            [target, result.probability, result.is_kept, np.log10(result.mass), table[:, 0]]
        )
    target, probability, is_kept, *log_masses = np.hstack(columns)
    errors = (np.abs(log_mass - target)[(target > 0) & (is_kept > 0)] for log_mass in log_masses)
    after, before = (float(np.median(error)) if len(error) else math.nan for error in errors)
    area = compute_roc_curve(target > 0, probability)[2]
    return {"auc": area, "mass_error": after, "uncorrected_error": before}


def _find_landmarks(halos: Halos) -> list[list[float]]:
    """Return the positions of the heaviest `halos`, which identify a simulation for any finder."""
    count = min(_LANDMARK_COUNT, len(halos))
    return sorted(halos.position[np.argpartition(halos.mass, -count)[-count:]].tolist())


def was_trained_on(model: Correction, halos: Halos) -> bool:
    """Return whether half of the landmarks of `halos` are within 1 Mpc/h of those of `model`."""
    offsets = np.array(model.record["landmarks"])[:, None] - _find_landmarks(halos)
    return bool((np.linalg.norm(offsets, axis=2).min(axis=0) < 1).mean() >= 0.5)
