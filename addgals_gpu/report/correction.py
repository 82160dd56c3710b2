"""Assemble the HTML report on how well models correct the halos of a pair of simulations."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from addgals_gpu import __version__, defaults, progress
from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.correction.apply import build_corrected_halos, predict_halos
from addgals_gpu.correction.compatibility import TEST, assign_volumes, get_header_value
from addgals_gpu.correction.features import list_available_features
from addgals_gpu.correction.hadron import (
    assign_hadron_masses,
    measure_environment,
    measure_particle_environment,
)
from addgals_gpu.correction.metrics import (
    MIN_RESOLVED_MEMBERS,
    CorrectionEvaluator,
    match_abundance,
)
from addgals_gpu.correction.model import Correction
from addgals_gpu.correction.training import (
    get_particle_spacing,
    match_resolved_halos,
    train_correction,
    was_trained_on,
)
from addgals_gpu.errors import InputError
from addgals_gpu.io.summary import summarize_contents
from addgals_gpu.report.correction_sections import (
    MAX_SUMMARY_ERROR,
    PredictionFigures,
    format_mean_deviations,
    iter_statistic_sections,
)
from addgals_gpu.report.page import embed_figure, load_template
from addgals_gpu.simulation import Halos, SnapshotReader, validate_type

_MAX_MODEL_COUNT = 3
_BASELINE_NAMES = "uncorrected", "abundance matching", "HADRON"
_FOURTH_FEATURE = "log_sigma"


def _train_models(low: Halos, high: Halos, backend: Backend) -> dict[str, Correction]:
    """Train the paper's preset, with its fourth feature too if `low` has it, and the default."""
    train = partial(train_correction, low, high, backend=backend)
    models = {"paper, 3 features": train(preset="paper")}
    if _FOURTH_FEATURE in list_available_features(low):
        features = [*defaults.CORRECTION_FEATURES, _FOURTH_FEATURE]
        models["paper, 4 features"] = train(preset="paper", features=features)
    return models | {"default preset": train()}


def _build_baselines(
    low: Halos, high: Halos, particles: Sequence[SnapshotReader], backend: Backend
) -> dict[str, Halos]:
    """Return the samples that need no model, by name. `particles` is empty or has both runs."""
    ranked, spacing = match_abundance(low, high), get_particle_spacing(low, high)
    with progress.track_step("Assigning masses by environment"), progress.hide_steps():
        if particles:
            low_environment = measure_particle_environment(low, particles[0], spacing, backend)
            high_environment = measure_particle_environment(high, particles[1], spacing, backend)
        else:  # `ranked` has the masses of `high`, so the two densities are comparable
            low_environment = measure_environment(low, ranked, spacing, backend)
            high_environment = measure_environment(high, high, spacing, backend)
        hadron = assign_hadron_masses(low, high, low_environment, high_environment, defaults.SEED)
    return dict(zip(_BASELINE_NAMES, (low, ranked, hadron), strict=True))


def correction_report(
    low: Halos,
    high: Halos,
    models: Correction | Sequence[Correction] = (),
    *,
    particles: Sequence[SnapshotReader] = (),
    backend: str | Backend = "auto",
) -> str:
    """Return the HTML of a page that compares corrected `low` halos with the `high` ones.

    Without `models`, the default is trained, and the paper's preset with three and four features.
    If any model was trained on this pair, only the test volume is measured; otherwise the whole box
    is. The HADRON baseline uses the density of `particles`, the snapshots of the low and the high
    resolution, or without them that of the halos. `backend` is ``"auto"``, ``"cpu"`` or ``"gpu"``.
    """
    backend = get_backend(backend)
    models = [models] if isinstance(models, Correction) else list(models)
    if len(models) > _MAX_MODEL_COUNT:
        raise InputError(f"a report shows up to {_MAX_MODEL_COUNT} models, not {len(models)}")
    for model in models:
        validate_type(model, Correction, "a model", "read_correction")
    if not isinstance(particles, Sequence) or len(particles) not in (0, 2):
        raise InputError("particles must be two snapshots: the low and the high resolution")
    names, warnings = [model.name for model in models], []
    if not models:
        trained = _train_models(low, high, backend)
        names, models = list(trained), list(trained.values())
        if _FOURTH_FEATURE not in list_available_features(low):
            warnings = [f"There is no model of four features: the halos lack {_FOURTH_FEATURE}."]
    if len({*names, *_BASELINE_NAMES}) < len(names) + len(_BASELINE_NAMES):
        names = [f"{index}: {name}" for index, name in enumerate(names, 1)]
    predictions = {n: predict_halos(m, low, backend) for n, m in zip(names, models, strict=True)}
    is_training_pair = any(was_trained_on(model, low) for model in models)
    for model in models:
        if model.high_mass_definition != high.mass_definition:
            raise InputError(
                f"{model.source} gives {model.high_mass_definition} masses, "
                f"but {high.source} has {high.mass_definition} masses"
            )
    resolved, matches = match_resolved_halos(low, high, **models[-1].record["matching"])
    box_size = get_header_value(low, "box_size")
    is_test = assign_volumes(low.position, box_size) == TEST
    test_rows = np.flatnonzero(is_test | (not is_training_pair))
    if np.count_nonzero(matches.partner[test_rows] >= 0) < 2:
        raise InputError(f"{low.source} has too few matched halos in its test volume for a report")
    samples = _build_baselines(low, resolved, particles, backend)
    for name, model in zip(names, models, strict=True):
        samples[name] = build_corrected_halos(model, low, predictions[name].kept_mass)
    particle_mass = get_header_value(low, "particle_mass")
    evaluator = CorrectionEvaluator(resolved, particle_mass, backend, test_volume=is_training_pair)
    with progress.track_step("Measuring and drawing the report"), progress.hide_steps():
        figures = PredictionFigures(low, resolved, matches, predictions, test_rows)
        sections = figures.build_sections(models[-1].features)
        sections += iter_statistic_sections(evaluator, samples)
        images = [(section, embed_figure(section.figure)) for section in sections]
    file_names = [
        halos.files[0].name if halos.files else default
        for halos, default in (
            (low, "The low-resolution halos"),
            (high, "the high-resolution halos"),
        )
    ]
    summaries = [*map(Correction.summary, models), *map(summarize_contents, (low, high))]
    volume = "the quarter on which no model was trained" if is_training_pair else "the whole box"
    rows = [row for section in sections for row in section.summary_rows]
    return load_template("correction.html").render(
        base=load_template("page.html"),
        names=file_names,
        headline=f"{len(low):,} halos in a box of {box_size:g} Mpc/h, measured in {volume}",
        warnings=warnings,
        has_paper_preset=any(model.preset == "paper" for model in models),
        has_particles=bool(particles),
        samples=list(samples),
        summary={name: format_mean_deviations(panels) for name, panels in rows},
        min_members=MIN_RESOLVED_MEMBERS,
        max_error=MAX_SUMMARY_ERROR,
        region_count=evaluator.regions,
        sections=images,
        provenance=list(zip([*names, *file_names], summaries, strict=True)),
        version=__version__,
    )
