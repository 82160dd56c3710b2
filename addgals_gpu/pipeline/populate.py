"""Open the inputs of `populate` and `populate_lightcone`, for Python and for the commands."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from addgals_gpu import defaults
from addgals_gpu.arrays import convert_units
from addgals_gpu.backend import CPU_BACKEND, Backend
from addgals_gpu.catalog import Catalog
from addgals_gpu.errors import InputError
from addgals_gpu.galaxies.config import LIGHTCONE_OPTIONS, PIXEL_OPTIONS, PopulateConfig
from addgals_gpu.galaxies.populate import create_pending_hosts, plan_box, plan_lightcone
from addgals_gpu.io.catalogs.healpix_directory import validate_pixel_options
from addgals_gpu.io.footprints import parse_footprint
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.luminosity_functions import (
    load_luminosity_function,
    parse_luminosity_parameters,
)
from addgals_gpu.io.models import get_model
from addgals_gpu.io.simulations.lightcones import (
    HaloLightcone,
    ParticleLightcone,
    is_lightcone,
    open_halo_lightcone,
    open_lightcone,
)
from addgals_gpu.io.simulations.registry import (
    is_lightcone_table,
    open_particles,
    read_hosts,
)
from addgals_gpu.model.definition import Model
from addgals_gpu.model.luminosity import LuminosityFunction
from addgals_gpu.pipeline.lightcone import LightconeSpec, open_or_build_lightcone
from addgals_gpu.pipeline.output import ResumableOutputTarget
from addgals_gpu.pipeline.scratch import collect_catalog
from addgals_gpu.pipeline.view import open_view
from addgals_gpu.simulation import Halos, SnapshotReader, validate_type
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.regions import LightconeReader, join_regions
from addgals_gpu.stages.base import CatalogExtent, CatalogStage, LightconeMatter, SweepStage
from addgals_gpu.stages.driver import append_stages, resolve_limit
from addgals_gpu.tiling.pending_input import PendingInput
from addgals_gpu.tiling.resources import MemoryBudget, RunOptions
from addgals_gpu.tiling.scheduler import ExecutionPlan

_NO_HALOS = Halos(
    id=np.empty(0, int), position=np.empty((0, 3)), velocity=np.empty((0, 3)), mass=np.empty(0)
)
# From this many particles, sorting them takes long enough to hide the reading of their halos.
_MIN_BACKGROUND_PARTICLE_COUNT = 1 << 25
_MAX_HALO_BYTES_PER_PARTICLE = 5  # at the peak, if every particle were in a host of 20


def populate(
    particles: SnapshotReader,
    halos: Halos,
    *,
    model: str | os.PathLike[str] | Model = defaults.MODEL,
    mag_limit: float | None = None,
    seed: int = defaults.SEED,
    min_halo_mass: float = defaults.MIN_HALO_MASS,
    luminosity_function: LuminosityFunction | str | None = None,
    luminosity_parameters: Mapping[str, float] | None = None,
    method: str = defaults.METHOD,
    extrapolate: bool = False,
    tile_size: float | None = None,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: Executor | None = None,
    memory: float | str | None = None,
    scratch: str | Path | None = None,
) -> Catalog:
    """Populate a snapshot, and return its galaxies, brightest first.

    `particles` come from `read_particles`, or from `open_particles` if they do not fit in memory.
    Hosts among `halos` above `min_halo_mass` (Msun/h) receive a central galaxy. The other galaxies
    brighter than `mag_limit` (M_r - 5 log h, by default -19) are drawn from `luminosity_function`
    (by default the model's) and matched to particles. ``attrs["diagnostics"]`` describes the match.
    `luminosity_function` is a table or a built-in name. `luminosity_parameters`, such as
    ``{"q": 2, "faint_slope": -1.4}``, set its evolution and its faint slope.

    `model` is a built-in name, a path or a `Model`. The `method` ``"paper"`` matches by R_delta
    alone. ``"classes"``, the default if the model has them, also uses the large-scale density and
    the distance to a host. `extrapolate` permits a trained model far beyond its training data.

    The box is split into tiles of at most `tile_size` Mpc/h; by default, up to 2²⁵ particles are
    one tile. `seed` and `tile_size` determine the catalogue. It does not depend on the `backend`,
    on the number of `workers` (processes) or an `executor` that replaces them, on the `memory`
    limit (such as ``"8GB"``), or on `scratch`, a directory from which the same call resumes.
    """
    options = RunOptions(workers, executor, memory, scratch, backend=backend)
    config = PopulateConfig(
        model=get_model(model),
        method=method,
        extrapolate=extrapolate,
        mag_limit=mag_limit,
        min_halo_mass=min_halo_mass,
        luminosity_function=luminosity_function,
        luminosity_parameters=luminosity_parameters,
        seed=seed,
        tile_size=tile_size,
    )
    return collect_catalog(plan_box(particles, halos, config), options, [particles, halos])


def _load_lightcone_halos(
    particles: ParticleLightcone, halos: Halos | HaloLightcone | None, hints: Hints = NO_HINTS
) -> Halos:
    """Load `halos`, or if that is None the halos in the file of `particles`."""
    if halos is None:
        if not particles.has_halos:
            raise InputError(f"{particles.source} contains no halos: pass --halos (halos=)")
        halos = open_halo_lightcone(particles.files[0], particles, hints)
    if isinstance(halos, HaloLightcone):
        return halos.read_hosts()
    validate_type(halos, Halos, "halos", "open_halo_lightcone")
    if halos.box_size is not None:
        raise InputError(f"{halos.source} are those of a periodic box, not of a lightcone")
    return halos


def populate_lightcone(
    particles: ParticleLightcone | Sequence[ParticleLightcone],
    halos: Halos | HaloLightcone | Sequence[Halos | HaloLightcone | None] | None = None,
    *,
    footprint: Any = None,
    z_min: float | None = None,
    z_max: float | None = None,
    joins: Sequence[float] | None = None,
    mag_limit: float | None = None,
    apparent_limit: float | None = None,
    max_fraction: float = defaults.MAX_FRACTION,
    model: str | os.PathLike[str] | Model = defaults.MODEL,
    seed: int = defaults.SEED,
    min_halo_mass: float = defaults.MIN_HALO_MASS,
    luminosity_function: LuminosityFunction | str | None = None,
    luminosity_parameters: Mapping[str, float] | None = None,
    method: str = defaults.METHOD,
    extrapolate: bool = False,
    tile_size: float | None = None,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: Executor | None = None,
    memory: float | str | None = None,
    scratch: str | Path | None = None,
) -> Catalog:
    """Populate a lightcone in `footprint` from `z_min` to `z_max`, by default all that it covers.

    `particles` come from `open_lightcone`; `halos` are required unless its file contains them.
    Lists of both, nearest first, are joined at the redshifts `joins`, or where each input ends.

    Galaxies are brighter than both `mag_limit` (M_r - 5 log h) and `apparent_limit` (apparent r).
    With neither, `mag_limit` is -19. At most `max_fraction` of the particles receive a galaxy, and
    ``.tables["completeness"]`` shows where that sets the limit.

    `model`, `seed`, `min_halo_mass`, `luminosity_function`, `luminosity_parameters`, `method`,
    `extrapolate`, `tile_size`, `backend`, `workers`, `executor`, `memory` and `scratch` are as in
    `populate`.
    """
    options = RunOptions(workers, executor, memory, scratch, backend=backend)
    config = PopulateConfig(
        model=get_model(model),
        method=method,
        extrapolate=extrapolate,
        mag_limit=mag_limit,
        min_halo_mass=min_halo_mass,
        luminosity_function=luminosity_function,
        luminosity_parameters=luminosity_parameters,
        seed=seed,
        tile_size=tile_size,
        apparent_limit=apparent_limit,
        max_fraction=max_fraction,
    )
    lightcones: list[Any] = [particles]
    if isinstance(particles, list | tuple) and particles:
        lightcones = list(particles)
    for lightcone in lightcones:
        validate_type(lightcone, ParticleLightcone, "particles", "open_lightcone")
    lists = list(halos) if isinstance(halos, Sequence) and not isinstance(halos, str) else [halos]
    lists, joins = (
        lists * len(lightcones) if halos is None else lists,
        convert_units(joins, "joins"),
    )
    stops = [
        *([None] * (len(lightcones) - 1) if joins is None else np.ravel(joins).tolist()),
        z_max,
    ]
    if not len(lightcones) == len(lists) == len(stops):
        raise InputError(
            f"{len(lightcones)} lightcone(s) need as many halo lists and {len(lightcones) - 1} "
            f"join(s), not {len(lists)} and {len(stops) - 1}"
        )
    footprint = None if footprint is None else parse_footprint(footprint)
    regions = join_regions(lightcones, footprint, z_min, stops)
    loaded = list(map(_load_lightcone_halos, lightcones, lists))
    plan = plan_lightcone(list(zip(lightcones, loaded, regions, strict=True)), config)
    return collect_catalog(plan, options, [*lightcones, *loaded])


class SimulationInput(NamedTuple):
    """The files of one simulation. `z_max`, `input_*` and `build` apply only to lightcones."""

    particles: Path | None  # None only with `build`, whose lightcone is then not written
    halos: Path | None = None
    z_max: float | None = None
    hints: Hints = NO_HINTS
    input_footprint: Any = None
    input_redshifts: Any = None
    build: LightconeSpec | None = None  # the snapshots from which `particles` is built
    correction: Path | None = None  # the model that corrects a snapshot's halos

    @property
    def particle_path(self) -> Path:
        """The file or directory of the particles, for an input that has one."""
        assert self.particles is not None
        return self.particles


def create_populate_config(
    *,
    model: str | Path = defaults.MODEL,
    luminosity_function: str | Path | None = None,
    luminosity_parameters: str | Mapping[str, Any] | None = None,
    footprint: Any = None,
    **options: Any,
) -> PopulateConfig:
    """Load `model`, `luminosity_function` and `footprint`, and validate them with the `options`."""
    footprint = None if footprint is None else parse_footprint(footprint)
    options = {name: value for name, value in options.items() if value is not None}
    return PopulateConfig(
        model=get_model(model),
        luminosity_function=load_luminosity_function(luminosity_function),
        luminosity_parameters=parse_luminosity_parameters(luminosity_parameters),
        luminosity_path=None if luminosity_function is None else Path(luminosity_function),
        footprint=footprint,
        **options,
    )


def is_lightcone_run(simulations: Sequence[SimulationInput], config: PopulateConfig) -> bool:
    """Return whether `simulations` are lightcones. For a table without a box, options decide."""
    first, hints = simulations[0], simulations[0].hints
    if first.build is not None or is_lightcone(first.particle_path):
        return True
    specified = config.list_specified(LIGHTCONE_OPTIONS)
    specified += [
        n for n in ("z_max", "input_footprint", "input_redshifts") if getattr(first, n) is not None
    ]
    if len(simulations) > 1:
        specified.append("joining simulations")
    if not (specified or hints.particle_mass or hints.cosmology):
        return False
    is_box = not is_lightcone_table(first.particle_path, hints, expect_lightcone=bool(specified))
    if specified and is_box:
        raise InputError(
            f"{first.particles} is a snapshot, but {specified[0]} is for lightcones; "
            "`addgals lightcone` makes one"
        )
    return not is_box


def _can_read_halos_in_background(snapshot: SnapshotReader, target: ResumableOutputTarget) -> bool:
    """Return whether the run can start without the fingerprint and the memory of its halos."""
    options = target.options
    if options.dry_run or options.memory is not None or target.has_earlier_work:
        return False
    spare_bytes = MemoryBudget(None, CPU_BACKEND).spare_bytes
    max_count = spare_bytes / _MAX_HALO_BYTES_PER_PARTICLE
    return _MIN_BACKGROUND_PARTICLE_COUNT < len(snapshot) < max_count


def _plan_box_files(
    simulation: SimulationInput,
    target: ResumableOutputTarget,
    config: PopulateConfig,
    stages: Sequence[CatalogStage],
    hint_check: ExitStack,
) -> tuple[ExecutionPlan, list[Halos]]:
    """Open a snapshot, and return the plan and a list that has its halos before `stages` run.

    `hint_check` is closed when the halos are loaded, which may be during the run.
    """
    hint_check.enter_context(require_hints_used(simulation.hints))
    snapshot = open_particles(simulation.particle_path, simulation.hints)
    if (halo_path := simulation.halos) is None:
        raise InputError(
            f"{simulation.particles} is a snapshot, which needs its halo list: pass --halos"
        )
    target.validate(*snapshot.files, simulation.correction)
    halo_lists: list[Halos] = []

    def load_halos() -> Halos:
        if simulation.correction is None:
            halos = read_hosts(halo_path, simulation.hints, particles=snapshot)
        else:
            from addgals_gpu.pipeline.correction import read_corrected_halos

            halos = read_corrected_halos(
                simulation.correction, halo_path, simulation.hints, snapshot, target.backend
            )
        halo_lists.append(halos)
        return halos

    def validate_inputs(_: object = None) -> None:
        hint_check.close()
        target.validate(*halo_lists[0].files)

    halos: Halos | PendingInput[Halos]
    # A correction would compete with the tiles for the GPU's memory. A wrong path fails at once.
    if (
        simulation.correction is None
        and halo_path.exists()
        and _can_read_halos_in_background(snapshot, target)
    ):
        halos = create_pending_hosts(load_halos, snapshot, config)
        halos.callbacks.append(validate_inputs)
    else:
        halos = load_halos()
        validate_inputs()
    extent = CatalogExtent(snapshot.cosmology, (snapshot.redshift,) * 2, None, snapshot.files)
    config = replace(config, mag_limit=resolve_limit(stages, extent, config.mag_limit))
    return plan_box(snapshot, halos, config), halo_lists


def _open_lightcone_input(
    simulation: SimulationInput,
    config: PopulateConfig,
    z_min: float | None,
    target: ResumableOutputTarget,
) -> tuple[LightconeReader, Halos]:
    """Open the particles and halos of `simulation`: its files, or a lightcone of its snapshots."""
    path, spec, hints = simulation.particles, simulation.build, simulation.hints
    if spec is None:
        extent = {n: getattr(simulation, n) for n in ("input_footprint", "input_redshifts")}
        lightcone = open_lightcone(simulation.particle_path, hints, **extent)
    else:
        if simulation.z_max is None:
            raise InputError(
                f"{path or 'the lightcone'} is built from snapshots, so it needs a z_max"
            )
        target.validate(*spec.snapshots, *spec.list_files(spec.open_snapshots()))
        z_range = z_min or 0.0, simulation.z_max
        if path is None:
            return open_view(spec, z_range, config)
        footprint = config.footprint or parse_footprint("full")
        flags = {"overwrite": target.overwrite, "dry_run": target.options.dry_run}
        # The hints describe the snapshots, not the file that is written.
        lightcone, hints = (
            open_or_build_lightcone(path, spec, footprint, z_range, **flags),
            NO_HINTS,
        )
    target.validate(*lightcone.files, *lightcone.region.footprint.files)
    if not lightcone.shards:  # a dry run has not built it
        return lightcone, _NO_HALOS
    halo_path = simulation.halos
    halos = None if halo_path is None else open_halo_lightcone(halo_path, lightcone, hints)
    return lightcone, _load_lightcone_halos(lightcone, halos, hints)


def _plan_lightcone_files(
    simulations: Sequence[SimulationInput],
    target: ResumableOutputTarget,
    config: PopulateConfig,
    stages: Sequence[CatalogStage],
) -> tuple[ExecutionPlan, list[Halos]]:
    """Open or build the lightcones of `simulations`, and return the plan and their halos."""
    if any(simulation.correction for simulation in simulations):
        raise InputError(
            "a correction takes the halos of a periodic box; for a lightcone, give its snapshots "
            "and their halos in the key build"
        )
    lightcones: list[LightconeReader] = []
    halos = []
    stops = [simulation.z_max for simulation in simulations]
    sweep_stages = [stage for stage in stages if isinstance(stage, SweepStage)]
    start = None if sweep_stages else config.z_min  # they require the matter from the observer on
    with require_hints_used(*(s.hints for s in simulations if s.build is None)):
        for simulation, z_min in zip(simulations, [start, *stops], strict=False):
            if lightcones and z_min is None:
                previous = lightcones[-1]
                z_min = previous.region.to_attrs(previous.cosmology)["redshift_range"][1]
            lightcone, halo_list = _open_lightcone_input(simulation, config, z_min, target)
            lightcones.append(lightcone)
            halos.append(halo_list)
    target.validate(*(file for halo_list in halos for file in halo_list.files))
    regions = join_regions(lightcones, config.footprint, config.z_min, stops)
    footprint, cosmology = regions[0].footprint, lightcones[0].cosmology
    for stage in sweep_stages:
        max_bytes = MemoryBudget(target.options.memory, target.backend).max_task_bytes
        matter = LightconeMatter(lightcones, regions, footprint, target.backend, max_bytes)
        matter = stage.plan_run(matter, can_narrow=config.footprint is None)
        stage.attach_matter(matter, target.stem, target.overwrite)
        regions, footprint = list(matter.regions), matter.footprint
    if target.is_directory:
        nside = defaults.NSIDE if config.nside is None else config.nside
        pixel_format = defaults.PIXEL_FORMAT if config.pixel_format is None else config.pixel_format
        suffix, randoms = f".{pixel_format.lower()}", config.randoms
        validate_pixel_options(footprint, nside, suffix, randoms)
        layout = {"footprint": footprint, "nside": nside, "suffix": suffix, "randoms": randoms}
        target.pixel_options = {**layout, "seed": config.seed}
    z_range = get_distance_table(cosmology).compute_redshift([regions[0].near, regions[-1].far])
    extent = CatalogExtent(cosmology, tuple(z_range), footprint)
    config = replace(config, apparent_limit=resolve_limit(stages, extent, config.apparent_limit))
    return plan_lightcone(list(zip(lightcones, halos, regions, strict=True)), config), halos


def run_populate(
    simulations: Sequence[SimulationInput],
    output: Path,
    options: RunOptions,
    config: PopulateConfig,
    stages: Sequence[CatalogStage] = (),
) -> dict[str, str]:
    """Populate `simulations`, apply `stages`, and write `output`. A dry run returns estimates."""
    has_lightcones = is_lightcone_run(simulations, config)
    target = ResumableOutputTarget(output, options, allow_directory=has_lightcones)
    if not target.is_directory and (names := config.list_specified(PIXEL_OPTIONS)):
        raise InputError(f"{output} is one file, but {names[0]} requires a directory as the output")
    target.validate(
        *(path for simulation in simulations for path in (simulation.particles, simulation.halos)),
        *(path for stage in stages for path in stage.input_files),
        *config.model.files,
        *getattr(config.footprint, "files", ()),
        config.luminosity_path,
    )
    with ExitStack() as hint_check:
        if has_lightcones:
            plan, halos = _plan_lightcone_files(simulations, target, config, stages)
        else:
            plan, halos = _plan_box_files(simulations[0], target, config, stages, hint_check)
        estimates = target.execute(append_stages(plan, stages, halos), "galaxies")
    for stage in stages:
        if estimates and isinstance(stage, SweepStage):
            estimates |= stage.estimate_resources().summary
    return estimates
