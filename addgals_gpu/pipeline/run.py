"""``addgals run``: find halos if requested, then populate and apply the configured stages."""

import logging
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu.backend import get_backend
from addgals_gpu.catalog import ChunkedCatalog
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.halos.fof import plan_fof
from addgals_gpu.io.catalogs.files import is_catalog, open_catalog
from addgals_gpu.io.checksums import CHECKSUM, compute_checksum, is_reusable
from addgals_gpu.io.files import PathLike, validate_output_file
from addgals_gpu.io.simulations.lightcone_file import FINGERPRINT_ATTRIBUTE
from addgals_gpu.io.simulations.registry import open_particles
from addgals_gpu.pipeline.config import RunConfig, read_config
from addgals_gpu.pipeline.output import ResumableOutputTarget
from addgals_gpu.pipeline.populate import (
    SimulationInput,
    create_populate_config,
    is_lightcone_run,
    run_populate,
)
from addgals_gpu.simulation import Halos, SnapshotReader, format_fof_definition
from addgals_gpu.stages.base import CatalogStage, SweepStage, create_stage
from addgals_gpu.stages.registry import STAGES
from addgals_gpu.tiling.checkpoints import compute_digest, compute_file_digest
from addgals_gpu.tiling.resources import RunOptions
from addgals_gpu.tiling.scheduler import Scheduler

_log = logging.getLogger(__name__)


def _validate_correction(path: Path, snapshot: SnapshotReader, fof_options: dict[str, Any]) -> None:
    """Reject a correction that does not suit `snapshot`, before hours of group finding."""
    from addgals_gpu.correction.apply import validate_compatibility
    from addgals_gpu.correction.features import PARTICLE_FEATURES
    from addgals_gpu.io.corrections import read_correction

    header = {n: getattr(snapshot, n) for n in ("particle_mass", "redshift", "cosmology", "files")}
    vectors, scalars = np.empty((0, 3)), np.empty(0)
    header["mass_definition"] = format_fof_definition(fof_options["linking"])
    halos = Halos(id=scalars, position=vectors, velocity=vectors, mass=scalars, **header)
    validate_compatibility(model := read_correction(path), halos)
    if not fof_options["particle_features"] and set(model.features) & set(PARTICLE_FEATURES):
        raise InputError(f"{model.source} uses the particle features, but fof has them disabled")


def _find_halos(
    simulation: SimulationInput, options: RunOptions, fof_options: dict[str, Any]
) -> dict[str, str]:
    """Write ``simulation.halos``, unless an earlier run has. A dry run returns the estimates."""
    if (path := simulation.halos) is None:
        raise InputError(f"fof needs the key halos, to name a new file for {simulation.particles}")
    target = ResumableOutputTarget(path, options)
    snapshot = open_particles(simulation.particle_path, simulation.hints)
    if simulation.correction is not None:
        _validate_correction(simulation.correction, snapshot, fof_options)
    digest = compute_digest([compute_file_digest(snapshot.files), simulation.hints, fof_options])
    if path.exists():
        attrs = open_catalog(path).schema.attrs if is_catalog(path) else {}
        if attrs.get(FINGERPRINT_ATTRIBUTE) == digest and is_reusable(
            path,
            attrs,
            lambda: compute_checksum(open_catalog(path).iter_chunks()),
            options.overwrite,
        ):
            _log.info("Using %s, which is already made", path)
            return {}
        if FINGERPRINT_ATTRIBUTE not in attrs or attrs["kind"] != "halos":
            raise InputError(f"{path} was not made by a run's fof; choose another name")
        if not target.overwrite:
            raise InputError(
                f"{path} exists, but was made from other particles or settings, or by an earlier "
                "release; pass --overwrite to replace it, or remove the key fof to use it as it is"
            )
    plan = plan_fof(snapshot, **fof_options, tile_size=None)

    def run_stages(scheduler: Scheduler) -> ChunkedCatalog:
        halos = plan.run_stages(scheduler).collect()
        checksum = compute_checksum([halos.columns])
        halos.attrs.update({FINGERPRINT_ATTRIBUTE: digest, CHECKSUM: checksum})
        return ChunkedCatalog.from_catalog(halos)

    target.validate(simulation.particles, *snapshot.files)
    return target.execute(plan._replace(run_stages=run_stages), "groups")


def _create_stages(config: RunConfig) -> list[CatalogStage]:
    """Return the stages that `config` enables and those that they require, in registry order."""
    sections = {n: dict(getattr(config, n)) for n in STAGES if getattr(config, n) is not None}
    for name in reversed(STAGES):
        for required in STAGES[name].requires if name in sections else ():
            if required not in sections and required in config.model_fields_set:
                raise InputError(
                    f"{required} is false, but {name} requires {required}; remove one of the two"
                )
            sections.setdefault(required, {})
    return [
        create_stage(entry.load_class(), **sections[name], seed=config.galaxies.seed)
        for name, entry in STAGES.items()
        if name in sections
    ]


def run(
    configuration: PathLike,
    *,
    backend: str | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    memory: float | str | None = None,
    scratch: str | Path | None = None,
    restart: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, str]:
    """Run or resume the YAML file `configuration`, and write the catalogue that it names.

    `backend`, `workers`, `memory` (such as ``"8GB"``) and the directory `scratch` override the
    file's section ``resources``. An `executor` runs the tasks in place of worker processes.
    `restart` discards unfinished work, and `overwrite` permits replacing existing outputs.
    A `dry_run` does no work, and returns the estimates by heading; otherwise the result is empty.
    """
    path = Path(configuration)
    config = read_config(path)
    if config.output.is_file():
        validate_output_file(config.output, overwrite=True, inputs=[path])
    options = RunOptions(
        config.resources.workers if workers is None else workers,
        executor,
        config.resources.memory if memory is None else memory,
        scratch or config.resources.scratch,
        restart,
        backend=get_backend(backend or config.resources.backend),
        overwrite=overwrite,
        dry_run=dry_run,
    )
    with prefix_errors(path):
        simulations = [section.to_input(config.galaxies.seed) for section in config.simulations]
        stages = _create_stages(config)
    populate_config = create_populate_config(**dict(config.galaxies), **dict(config.sky))
    for section, simulation in zip(config.simulations, simulations, strict=True):
        if section.fof is not None:
            if is_lightcone_run(simulations, populate_config):
                raise InputError(f"{path}: fof requires a periodic box, not a lightcone")
            if any(isinstance(stage, SweepStage) for stage in stages):
                raise InputError(f"{path}: lensing requires a lightcone, but fof a periodic box")
            target = ResumableOutputTarget(config.output, options)
            target.validate(simulation.particles, simulation.correction)
            if estimates := _find_halos(simulation, options, dict(section.fof)):
                return estimates  # those of the galaxies require the halos
    return run_populate(simulations, config.output, options, populate_config, stages)
