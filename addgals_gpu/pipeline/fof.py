"""`find_groups` and ``addgals fof``: the friends-of-friends halos of a snapshot."""

from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from addgals_gpu import defaults
from addgals_gpu.backend import Backend
from addgals_gpu.halos.catalogs import convert_to_halos
from addgals_gpu.halos.fof import plan_fof
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.simulations.registry import open_particles
from addgals_gpu.pipeline.output import ResumableOutputTarget
from addgals_gpu.pipeline.scratch import collect_catalog
from addgals_gpu.simulation import Halos, SnapshotReader
from addgals_gpu.tiling.resources import RunOptions


def find_groups(
    particles: SnapshotReader,
    *,
    linking: float = defaults.LINKING,
    min_members: int = defaults.MIN_GROUP_MEMBERS,
    grid_densities: bool = False,
    particle_features: bool = True,
    tile_size: float | None = None,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: Executor | None = None,
    memory: float | str | None = None,
    scratch: str | Path | None = None,
) -> Halos:
    """Return the friends-of-friends groups of at least `min_members` particles, largest first.

    `particles` come from `read_particles` or `open_particles`. `linking` is the linking length in
    units of their mean spacing. The groups' `properties` are ``disp``, ``disp_v``, ``size``,
    ``delta`` and ``spin``, and with `grid_densities` also ``dens64`` to ``dens2048``.
    `particle_features` adds counts over the member count: ``enclosed_050`` to ``enclosed_400``,
    ``largest_subgroup``, ``second_subgroup``, ``bound_fraction``, and ``bound_100`` to
    ``bound_400``. Without velocities, the properties that need them are omitted.

    `tile_size` (Mpc/h), `backend`, `workers`, `executor`, `memory` and `scratch` are as for
    `populate`. None of them changes the result.
    """
    options = RunOptions(workers, executor, memory, scratch, backend=backend)
    plan = plan_fof(particles, linking, min_members, grid_densities, tile_size, particle_features)
    return convert_to_halos(collect_catalog(plan, options, [particles]))


def run_fof(
    particles: Path, output: Path, options: RunOptions, *, hints: Hints = NO_HINTS, **settings: Any
) -> dict[str, str]:
    """Write the groups of `particles` to `output`, with the `settings` of `plan_fof`.

    A dry run returns the headings and values of the estimates instead.
    """
    target = ResumableOutputTarget(output, options)
    target.validate(particles)
    with require_hints_used(hints):
        snapshot = open_particles(particles, hints)
    target.validate(*snapshot.files)
    return target.execute(plan_fof(snapshot, **settings), "groups")
