"""The command ``addgals fof``."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from addgals_gpu import defaults
from addgals_gpu.cli.options import (
    OutputOption,
    SnapshotArgument,
    TileSizeOption,
    print_summary,
    with_hints,
    with_run_options,
)

if TYPE_CHECKING:
    from addgals_gpu.io.hints import Hints
    from addgals_gpu.tiling.resources import RunOptions


@with_hints
@with_run_options
def fof(
    particles: SnapshotArgument,
    output: OutputOption,
    min_members: Annotated[
        int, Option(help="The minimum number of particles in a group.")
    ] = defaults.MIN_GROUP_MEMBERS,
    linking: Annotated[
        float, Option(help="The linking length, in units of the mean particle spacing.")
    ] = defaults.LINKING,
    grid_densities: Annotated[
        bool, Option("--grid-densities", help="Add the density of the groups on six grids.")
    ] = False,
    no_particle_features: Annotated[
        bool,
        Option("--no-particle-features", help="Omit the enclosed, bound and subgroup counts."),
    ] = False,
    tile_size: TileSizeOption = None,
    *,
    options: "RunOptions",
    hints: "Hints",
) -> None:
    """Find the friends-of-friends halos of a snapshot, and measure them."""
    from addgals_gpu.pipeline.fof import run_fof

    settings = {"linking": linking, "min_members": min_members, "grid_densities": grid_densities}
    settings["particle_features"] = not no_particle_features
    print_summary(run_fof(particles, output, options, hints=hints, tile_size=tile_size, **settings))
