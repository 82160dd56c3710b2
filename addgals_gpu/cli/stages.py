"""One command for each registered stage, with options that are generated from the stage's own."""

from collections.abc import Callable
from functools import cached_property
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from typer import Argument, Option, Typer
from typer.core import TyperGroup
from typer.main import get_command

from addgals_gpu import defaults
from addgals_gpu.cli.options import (
    BackendName,
    BackendOption,
    MemoryOption,
    OverwriteOption,
    QuietOption,
    RepeatCheckingCommand,
    with_hints,
)
from addgals_gpu.stages.registry import STAGES

if TYPE_CHECKING:
    from addgals_gpu.stages import base


def _declare_common_options(
    galaxies: Annotated[Path, Argument(help="A catalogue or its directory, or a galaxy table.")],
    *,
    halos: Annotated[
        list[Path], Option(help="The halos of the same box, or of each joined lightcone.")
    ],
    particles: Annotated[
        list[Path],
        Option(help="The galaxies' lightcone, or each joined one, or their run's YAML file."),
    ],
    output: Annotated[
        Path,
        Option("--output", "-o", help="A .h5, .fits or .parquet file, or a lightcone's directory."),
    ],
    input_footprint: Annotated[
        str | None, Option(help="The footprint that a table of particles fills.")
    ] = None,
    input_redshifts: Annotated[str | None, Option(help="Its range, like 0:0.35.")] = None,
    seed: Annotated[
        int | None, Option(help="The random seed.", show_default=str(defaults.SEED))
    ] = None,
    backend: BackendOption = BackendName.auto,
    memory: MemoryOption = None,
    overwrite: OverwriteOption = False,
    quiet: QuietOption = False,
    hints: Any,
) -> None:
    """Declare the parameters of every stage's command. The stage's own follow `output`."""


def _convert_option(parameter: Parameter, option: "base.Option") -> Parameter:
    """Return a stage's `parameter` with the annotation that typer requires."""
    value_type, default, text = parameter.annotation, parameter.default, option.help
    if isinstance(value_type, UnionType):
        value_type = next(member for member in get_args(value_type) if member is not NoneType)
    container = get_origin(value_type)
    if container in (list, dict):
        value_type, text = list[str], f"{text} Repeatable."
    info = Option(
        option.flag or f"--{parameter.name.replace('_', '-')}",
        help=text,
        metavar="KEY=VALUE" if container is dict else None,
        show_default=f"{default:g}" if isinstance(default, float) else True,
    )
    annotation = Annotated[str if value_type is Any else value_type, info]  # type: ignore[valid-type]
    return parameter.replace(kind=Parameter.KEYWORD_ONLY, annotation=annotation)


def _create_callback(stage_name: str) -> Callable[..., None]:
    """Import the stage `stage_name`, and return the function of its command."""
    from addgals_gpu.stages.base import SweepStage, list_options

    stage_class = STAGES[stage_name].load_class()
    common = dict(signature(_declare_common_options).parameters)
    options = list_options(stage_class)
    if not stage_class.requires_halos:
        del common["halos"]
    if not (is_sweep := issubclass(stage_class, SweepStage)):
        for name in "particles", "input_footprint", "input_redshifts", "memory":
            del common[name]
    if all(parameter.name != "seed" for parameter, _ in options):
        del common["seed"]
    names = "galaxies", "halos", "particles", "output"
    parameters = [common.pop(name) for name in names if name in common]
    parameters += [_convert_option(*pair) for pair in options if pair[0].name not in common]
    parameters += common.values()

    def run_command(quiet: bool, **arguments: Any) -> None:
        if is_sweep:
            from addgals_gpu.pipeline.lens import run_lens

            run_lens(**arguments)
        else:
            from addgals_gpu.pipeline.stages import run_stage

            run_stage(stage_class, **arguments)

    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return with_hints(run_command)


class _StageCommand(RepeatCheckingCommand):
    """A command that imports its stage only when its options are parsed or shown."""

    def __init__(self, stage_name: str) -> None:
        entry = STAGES[stage_name]
        name = entry.command or stage_name.replace("_", "-")
        super().__init__(name, help=entry.summary, rich_markup_mode=None)
        self._stage_name = stage_name
        del self.params  # so that the cached property applies

    @cached_property
    def params(self) -> Any:  # type: ignore[override]
        app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        app.command()(_create_callback(self._stage_name))
        command = get_command(app)
        self.callback = command.callback
        return command.params


class StageGroup(TyperGroup):
    """A group of commands that also has those of the stages, before ``fit-colours``."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        commands = list(self.commands.values())
        index = list(self.commands).index("fit-colours")
        commands[index:index] = map(_StageCommand, STAGES)
        self.commands = {str(command.name): command for command in commands}
