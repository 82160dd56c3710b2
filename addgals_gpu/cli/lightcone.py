"""The command ``lightcone``."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from addgals_gpu import defaults
from addgals_gpu.cli.options import OverwriteOption, QuietOption, with_hints

if TYPE_CHECKING:
    from addgals_gpu.io.hints import Hints

_log = logging.getLogger(__name__)


@with_hints
def lightcone(
    snapshots: Annotated[
        list[Path], Argument(help="Snapshots of one run: any part of each, or its directory.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The file to write: .h5.")],
    z_max: Annotated[float, Option(help="The highest redshift.")],
    z_min: Annotated[float, Option(help="The lowest redshift.")] = 0.0,
    halos: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A halo list. Repeat it for each snapshot, in order."),
    ] = None,
    footprint: Annotated[
        str, Option(help="full, ranges like ra=350:20,dec=-10:10, or a HEALPix mask's FITS file.")
    ] = "full",
    observer: Annotated[
        tuple[float, float, float], Option(metavar="X Y Z", help="A position in the box, in Mpc/h.")
    ] = defaults.OBSERVER,
    buffer: Annotated[
        float, Option(help="The margin beyond every edge, in Mpc/h, for exact densities.")
    ] = defaults.BUFFER,
    rotations: Annotated[
        str,
        Option(
            metavar="auto|always|never",
            help="Rotate and shift the box in each box size of distance. "
            "auto does so beyond the first, if the lightcone is deeper than the box.",
        ),
    ] = defaults.ROTATIONS,
    seed: Annotated[int, Option(help="The random seed of the rotations.")] = defaults.SEED,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
    *,
    hints: "Hints",
) -> None:
    """Build a lightcone of particles and halos from snapshots, repeating the box as needed."""
    from addgals_gpu.pipeline.lightcone import build_lightcone

    build_lightcone(
        snapshots,
        output,
        z_max=z_max,
        z_min=z_min,
        halos=halos or (),
        footprint=footprint,
        observer=observer,
        buffer=buffer,
        rotations=rotations,
        seed=seed,
        hints=hints,
        overwrite=overwrite,
    )
    _log.info("Wrote %s", output)
