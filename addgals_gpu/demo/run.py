"""``addgals demo``: run every part of the pipeline on a small built-in simulation."""

import logging
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path

from addgals_gpu import defaults
from addgals_gpu.arrays import validate_integer, wrap_positions
from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from addgals_gpu.demo.particle_mesh import simulate_particles
from addgals_gpu.errors import prefix_errors
from addgals_gpu.halos.masses import select_hosts
from addgals_gpu.io.catalogs.files import read_catalog
from addgals_gpu.io.files import PathLike, validate_output_file, write_file_atomically
from addgals_gpu.io.simulations.halos import write_halos
from addgals_gpu.io.simulations.registry import read_halos, read_particles
from addgals_gpu.pipeline.correction import (
    ResolutionPair,
    run_correction_apply,
    run_correction_training,
)
from addgals_gpu.pipeline.fof import find_groups, run_fof
from addgals_gpu.pipeline.run import run
from addgals_gpu.pipeline.stats import run_report
from addgals_gpu.report.slice_plot import draw_slice
from addgals_gpu.tiling.resources import RunOptions

_FILES_TO_OPEN = {
    "galaxies.png": "the galaxies beside the dark matter",
    "report.html": "their abundance, clustering and colours",
    "survey.html": "the lensed survey's counts, colours, clustering and shear",
    "survey.yaml": "a configuration to copy, for addgals run",
}
OUTPUT_FILES = (
    *"snapshot.hdf5 groups.h5 fine_groups.h5 correction.h5 corrected.h5 halos.list".split(),
    *"box.yaml galaxies.h5 survey.h5".split(),
    *_FILES_TO_OPEN,
)

_log = logging.getLogger(__name__)


def _simulate_pair(directory: Path, seed: int, backend: Backend, overwrite: bool) -> None:
    """Run two simulations on one force mesh, so that they differ only in their particle count."""
    simulate = partial(simulate_particles, step_count=10, seed=seed, mesh_size=256, noise_size=128)
    coarse, fine = simulate(particles_per_axis=64), simulate(particles_per_axis=128)
    groups = find_groups(fine, backend=backend)
    shift = coarse.box_size / 2 - groups.position[0]  # centres the largest halo in the plot
    coarse = replace(coarse, position=wrap_positions(coarse.position + shift, coarse.box_size))
    groups = replace(groups, position=wrap_positions(groups.position + shift, coarse.box_size))
    write_halos(groups, directory / "fine_groups.h5", overwrite=overwrite)
    with write_file_atomically(directory / "snapshot.hdf5", overwrite=overwrite) as temporary:
        write_snapshot(coarse, temporary)
    options = RunOptions(restart=True, backend=backend, overwrite=overwrite)
    run_fof(directory / "snapshot.hdf5", directory / "groups.h5", options)


def _correct_halos(directory: Path, seed: int, backend: Backend, overwrite: bool) -> None:
    pair = ResolutionPair(directory / "groups.h5", directory / "fine_groups.h5")
    model, corrected = directory / "correction.h5", directory / "corrected.h5"
    run_correction_training(pair, model, seed=seed, backend=backend, overwrite=overwrite)
    run_correction_apply(model, pair.low, corrected, backend=backend, overwrite=overwrite)
    with write_file_atomically(directory / "halos.list", overwrite=overwrite) as temporary:
        write_halo_list(select_hosts(read_halos(corrected), "vir"), temporary)


def _run_config(path: Path, seed: int, backend: Backend, overwrite: bool) -> None:
    text = resources.files(__package__).joinpath(path.name).read_text("utf-8")
    with write_file_atomically(path, overwrite=overwrite) as temporary:
        temporary.write_text(text.replace("seed: 0", f"seed: {seed}"), "utf-8")
    run(path, backend=backend.name, restart=True, overwrite=overwrite)


def _populate_box(directory: Path, seed: int, backend: Backend, overwrite: bool) -> None:
    _run_config(directory / "box.yaml", seed, backend, overwrite)
    galaxies, snapshot = directory / "galaxies.h5", directory / "snapshot.hdf5"
    figure = draw_slice(read_catalog(galaxies), read_particles(snapshot, velocities=False))
    with write_file_atomically(directory / "galaxies.png", overwrite=overwrite) as temporary:
        figure.savefig(temporary, format="png", dpi=130)
    page = directory / "report.html"
    run_report(galaxies, page, particles=snapshot, backend=backend, overwrite=overwrite)


def _observe_survey(directory: Path, seed: int, backend: Backend, overwrite: bool) -> None:
    _run_config(directory / "survey.yaml", seed, backend, overwrite)
    survey, page = directory / "survey.h5", directory / "survey.html"
    run_report(survey, page, backend=backend, overwrite=overwrite)


_STAGES = {
    "A pair of simulations, and their halos (addgals fof)": _simulate_pair,
    "The correction of the coarse run's halos (addgals correct)": _correct_halos,
    "Galaxies and SEDs in the box (addgals run box.yaml)": _populate_box,
    "A lensed lightcone, as DES would see it (addgals run survey.yaml)": _observe_survey,
}


def run_demo(
    output: PathLike,
    *,
    seed: int = defaults.SEED,
    backend: str | Backend = "auto",
    overwrite: bool = False,
) -> None:
    """Write `OUTPUT_FILES` to `output`, and log which ones to open."""
    seed, backend = validate_integer(seed, "the seed", 0, 2**32 - 1), get_backend(backend)
    with prefix_errors(directory := Path(output), OSError):
        directory.mkdir(parents=True, exist_ok=True)
    for name in OUTPUT_FILES:
        validate_output_file(directory / name, overwrite=overwrite)
    for index, (title, run_step) in enumerate(_STAGES.items(), 1):
        _log.info("Step %d of %d. %s", index, len(_STAGES), title)
        run_step(directory, seed, backend, overwrite)
    _log.info("Done. Open these:")
    for name, content in _FILES_TO_OPEN.items():
        _log.info("  %s: %s", directory / name, content)
