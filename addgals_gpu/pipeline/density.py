"""Measure R_delta at a snapshot's particles and halos: `measure_density` and its command."""

from concurrent.futures import Executor
from pathlib import Path

from addgals_gpu import defaults
from addgals_gpu.backend import Backend
from addgals_gpu.catalog import Catalog
from addgals_gpu.density.r_delta import plan_density
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.simulations.registry import open_particles, read_halos_without_properties
from addgals_gpu.pipeline.output import ResumableOutputTarget
from addgals_gpu.pipeline.scratch import collect_catalog
from addgals_gpu.simulation import Halos, SnapshotReader
from addgals_gpu.tiling.resources import RunOptions


def measure_density(
    particles: SnapshotReader,
    halos: Halos | None = None,
    *,
    delta_mass: float = defaults.DELTA_MASS,
    tile_size: float | None = None,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: Executor | None = None,
    memory: float | str | None = None,
    scratch: str | Path | None = None,
) -> Catalog:
    """Return a catalogue of R_delta, in Mpc/h, for all `particles` in their input order.

    `particles` come from `read_particles` or `open_particles`. R_delta is the radius that encloses
    `delta_mass`, in Msun/h. With `halos`, ``.tables["halos"]`` contains R_delta at each of them.

    `tile_size` (Mpc/h), `backend`, `workers`, `executor`, `memory` and `scratch` are as for
    `populate`. None of them changes the result.
    """
    options = RunOptions(workers, executor, memory, scratch, backend=backend)
    plan = plan_density(particles, halos, delta_mass=delta_mass, tile_size=tile_size)
    return collect_catalog(plan, options, [particles, halos])


def run_density(
    particles: Path,
    halos: Path | None,
    output: Path,
    options: RunOptions,
    *,
    hints: Hints = NO_HINTS,
    delta_mass: float = defaults.DELTA_MASS,
    tile_size: float | None = None,
) -> dict[str, str]:
    """Write the result of `measure_density` to `output`. A dry run returns the estimates."""
    target = ResumableOutputTarget(output, options)
    target.validate(particles, halos)
    with require_hints_used(hints):
        snapshot = open_particles(particles, hints)
        halo_list = None
        if halos is not None:
            halo_list = read_halos_without_properties(halos, hints, particles=snapshot)
    target.validate(*snapshot.files, *getattr(halo_list, "files", ()))
    plan = plan_density(snapshot, halo_list, delta_mass=delta_mass, tile_size=tile_size)
    return target.execute(plan, "particles")
