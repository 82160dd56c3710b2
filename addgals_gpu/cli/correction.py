"""The ``correct`` commands, which give low-resolution halos their high-resolution masses."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from addgals_gpu import defaults
from addgals_gpu.cli.options import (
    BackendName,
    BackendOption,
    OutputOption,
    OverwriteOption,
    QuietOption,
    SeedOption,
    with_hints,
)
from addgals_gpu.errors import InputError

if TYPE_CHECKING:
    from addgals_gpu.io.hints import Hints

app = Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Give low-resolution halos their high-resolution masses.",
)

_REPORT_PATH = Path("correction.html")
_FEATURES_HELP = (
    "Comma-separated, such as log_sigma_v,delta,log_spin_p. auto takes the paper's three and the "
    "particle features, as far as LOW has them."
)
_log = logging.getLogger(__name__)


class Preset(StrEnum):
    """The design of the forests."""

    default = "default"
    paper = "paper"


class Library(StrEnum):
    """The library that grows the forests."""

    auto = "auto"
    cuml = "cuml"
    sklearn = "sklearn"


LowArgument = Annotated[Path, Argument(help="Low-resolution groups, as from addgals fof.")]
HighArgument = Annotated[
    Path, Argument(help="High-resolution groups from the same initial conditions.")
]
HighParticleMassOption = Annotated[
    float | None, Option(metavar="MSUN", help="As --particle-mass is for LOW, but for HIGH.")
]


@app.command()
@with_hints
def train(
    files: Annotated[
        list[Path],
        Argument(
            metavar="LOW HIGH [LOW HIGH]...",
            help="Low-resolution groups, as from addgals fof, and high-resolution groups from the "
            "same initial conditions. Further pairs may have other phases and redshifts.",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The model to write: .h5.")],
    preset: Annotated[
        Preset, Option(case_sensitive=False, help="paper is the paper's forest, cut at 0.99.")
    ] = Preset.default,
    features: Annotated[str, Option(help=_FEATURES_HELP)] = "auto",
    min_members: Annotated[
        int, Option(help="The minimum number of particles of a halo in HIGH.")
    ] = defaults.MATCH_MIN_MEMBERS,
    neighbors: Annotated[int, Option(help="Candidates for a match.")] = defaults.MATCH_NEIGHBORS,
    radius: Annotated[float, Option(help="The search radius, in Mpc/h.")] = defaults.MATCH_RADIUS,
    tolerance: Annotated[
        float, Option(help="The limit of |M_low / M_high - 1|.")
    ] = defaults.MATCH_TOLERANCE,
    library: Annotated[
        Library, Option(case_sensitive=False, help="auto takes cuML on a GPU, if it is installed.")
    ] = Library.auto,
    high_particle_mass: HighParticleMassOption = None,
    seed: SeedOption = defaults.SEED,
    backend: BackendOption = BackendName.auto,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
    *,
    hints: "Hints",
) -> None:
    """Learn a correction from one or more pairs of simulations."""
    from addgals_gpu.pipeline.correction import ResolutionPair, run_correction_training

    if len(files) % 2:
        raise InputError(f"the files must be pairs LOW HIGH, but {files[-1]} has no partner")
    pairs = zip(files[::2], files[1::2], strict=True)
    run_correction_training(
        [ResolutionPair(low, high, hints, high_particle_mass) for low, high in pairs],
        output,
        preset=preset.value,
        features=features,
        min_members=min_members,
        neighbors=neighbors,
        radius=radius,
        tolerance=tolerance,
        library=library.value,
        seed=seed,
        backend=backend,
        overwrite=overwrite,
    )
    _log.info("Wrote %s", output)


@app.command()
@with_hints
def apply(
    model: Annotated[Path, Argument(help="From addgals correct train.")],
    low: LowArgument,
    output: OutputOption,
    backend: BackendOption = BackendName.auto,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
    *,
    hints: "Hints",
) -> None:
    """Correct the halos of a box, for populate --halos."""
    from addgals_gpu.pipeline.correction import run_correction_apply

    run_correction_apply(model, low, output, hints=hints, backend=backend, overwrite=overwrite)
    _log.info("Wrote %s", output)


@app.command()
@with_hints
def report(
    low: LowArgument,
    high: HighArgument,
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = _REPORT_PATH,
    model: Annotated[
        list[Path] | None,
        Option(help="Up to three trained models.", show_default="train both presets"),
    ] = None,
    particles: Annotated[
        tuple[Path, Path] | None,
        Option(
            metavar="LOW HIGH",
            help="The snapshots of both runs, for the density of the HADRON baseline.",
            show_default="the halos' own density",
        ),
    ] = None,
    high_particle_mass: HighParticleMassOption = None,
    backend: BackendOption = BackendName.auto,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
    *,
    hints: "Hints",
) -> None:
    """Write a page that compares corrected halos with the high-resolution ones."""
    from addgals_gpu.pipeline.correction import ResolutionPair, run_correction_report

    pair = ResolutionPair(low, high, hints, high_particle_mass)
    run_correction_report(
        pair,
        model or [],
        output,
        particle_paths=particles or (),
        backend=backend,
        overwrite=overwrite,
    )
    _log.info("Wrote %s", output)
