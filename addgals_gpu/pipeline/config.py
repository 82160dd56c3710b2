"""The YAML configuration of ``addgals run``: its schema, its error messages and its template."""

import re
from dataclasses import fields
from importlib import resources
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    create_model,
)

from addgals_gpu import defaults
from addgals_gpu.errors import InputError
from addgals_gpu.io.files import write_file_atomically
from addgals_gpu.io.hints import Hints
from addgals_gpu.io.yaml_text import read_yaml
from addgals_gpu.pipeline.lightcone import LightconeSpec
from addgals_gpu.pipeline.populate import SimulationInput
from addgals_gpu.pipeline.schema import Section, resolve_name_or_file, resolve_path, validate_config
from addgals_gpu.stages.base import Option, list_options
from addgals_gpu.stages.registry import STAGES


def _resolve_model_or_footprint(value: Any, info: ValidationInfo) -> Any:
    """Return `value` as a path, unless it is a built-in model or a footprint's text."""
    if not isinstance(value, str) or value.lower() in ("full", *defaults.BUILT_IN_MODEL_NAMES):
        return value
    if info.field_name == "footprint" and re.match(r"\s*(ra|dec)\s*=", value.lower()):
        return value
    return resolve_path(Path(value), info)


def _resolve_luminosity_function(path: Path, info: ValidationInfo) -> Path:
    return path if str(path).lower() in defaults.BUILT_IN_MODEL_NAMES else resolve_path(path, info)


def _parse_switch(value: Any) -> Any:
    """Return an empty section for a true `value`, and None for a false one."""
    text = str(value).lower()
    return (
        {} if text in ("true", "yes", "on") else None if text in ("false", "no", "off") else value
    )


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_File = Annotated[Path, AfterValidator(resolve_path)]
_Files = Annotated[list[_File], BeforeValidator(_wrap_in_list), Field(min_length=1)]
_ModelOrFootprint = Annotated[Any, AfterValidator(_resolve_model_or_footprint)]
_Names = Annotated[
    list[Annotated[str, AfterValidator(resolve_name_or_file)]], BeforeValidator(_wrap_in_list)
]
_SWITCH = BeforeValidator(_parse_switch)
_LOWER = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class _Build(Section):
    snapshots: _Files
    halos: _Files
    observer: tuple[float, float, float] = defaults.OBSERVER
    buffer: float = defaults.BUFFER
    rotations: Annotated[Literal["auto", "always", "never"], _LOWER] = defaults.ROTATIONS  # type: ignore[assignment]
    seed: int | None = None

    def to_spec(self, hints: Hints, default_seed: int) -> LightconeSpec:
        """Return the section, with `default_seed` unless it has its own."""
        seed = default_seed if self.seed is None else self.seed
        return LightconeSpec(**dict(self), hints=hints)._replace(seed=seed)


class _Fof(Section):
    linking: float = defaults.LINKING
    min_members: int = defaults.MIN_GROUP_MEMBERS
    grid_densities: bool = False
    particle_features: bool = True


class _Simulation(Section):
    particles: _File | None = None
    halos: _File | None = None
    z_max: float | None = None
    particle_mass: float | None = None
    cosmology: Any = None
    input_footprint: _ModelOrFootprint = None
    input_redshifts: Any = None
    mass_definition: str | None = None
    columns: Any = ()
    box_size: float | None = None
    redshift: float | None = None
    length_unit: str | None = None
    mass_unit: str | None = None
    velocity_unit: str | None = None
    build: _Build | None = None
    fof: Annotated[_Fof | None, _SWITCH] = None
    correction: _File | None = None

    def to_input(self, seed: int) -> SimulationInput:
        """Return the section as the input of `run_populate`, for a run with this `seed`."""
        if self.particles is None and self.build is None:
            raise InputError("simulations.particles is missing")
        for name in "halos", "input_footprint", "input_redshifts", "fof":
            if self.build is not None and getattr(self, name) is not None:
                raise InputError(
                    f"simulations.{name} has no effect beside build, which determines the "
                    f"halos and the extent of the lightcone; remove one of the two"
                )
        hints = Hints(**{field.name: getattr(self, field.name) for field in fields(Hints)})
        values = {name: getattr(self, name) for name in SimulationInput._fields if name != "hints"}
        build = None if self.build is None else self.build.to_spec(hints, seed)
        if build is not None:
            build, values["correction"] = build._replace(correction=self.correction), None
        return SimulationInput(**values)._replace(hints=hints, build=build)


class _Galaxies(Section):
    model: _ModelOrFootprint = defaults.MODEL
    method: Annotated[Literal["auto", "classes", "paper"], _LOWER] = defaults.METHOD  # type: ignore[assignment]
    extrapolate: bool = False
    mag_limit: float | None = None
    min_halo_mass: float = defaults.MIN_HALO_MASS
    luminosity_function: Annotated[Path, AfterValidator(_resolve_luminosity_function)] | None = None
    luminosity_parameters: Any = None
    seed: int = defaults.SEED
    tile_size: float | None = None


class _Sky(Section):
    footprint: _ModelOrFootprint = None
    z_min: float | None = None
    apparent_limit: float | None = None
    max_fraction: float | None = None
    nside: int | None = None
    randoms: float | None = None
    pixel_format: Annotated[Literal["h5", "fits", "parquet"] | None, _LOWER] = None


class _Resources(Section):
    backend: Annotated[Literal["auto", "cpu", "gpu"], _LOWER] = "auto"
    workers: int | None = None
    memory: str | None = None
    scratch: _File | None = None


class RunConfig(Section):
    """The sections of a configuration. `create_schema` adds one for each registered stage."""

    output: _File
    simulations: Annotated[list[_Simulation], BeforeValidator(_wrap_in_list), Field(min_length=1)]
    galaxies: _Galaxies = _Galaxies()
    sky: _Sky = _Sky()
    resources: _Resources = _Resources()


# A stage's paths are relative to the configuration, and a list may be given as its only item.
_OPTION_TYPES: dict[Any, Any] = {
    Path: _File,
    Path | None: _File | None,
    list[str | Path] | None: _Names | None,
    list[float] | None: Annotated[list[float], BeforeValidator(_wrap_in_list)] | None,
    dict[str, Path] | None: dict[str, _File] | None,
}


def _list_stage_keys(stage_name: str) -> list[tuple[Parameter, Option]]:
    """Return the options of a stage, except those that a run supplies itself."""
    options = list_options(STAGES[stage_name].load_class())
    return [pair for pair in options if pair[0].name not in ("seed", "hints")]


def create_schema() -> type[RunConfig]:
    """Return the pydantic model of a configuration, with a section for each registered stage."""
    sections: dict[str, Any] = {}
    for stage_name in STAGES:
        keys: dict[str, Any] = {
            key.name: (
                _OPTION_TYPES.get(key.annotation, key.annotation),
                ... if key.default is key.empty else key.default,
            )
            for key, _ in _list_stage_keys(stage_name)
        }
        section = create_model(stage_name, __base__=Section, **keys)
        sections[stage_name] = Annotated[section | None, _SWITCH], None
    return create_model("RunConfig", __base__=RunConfig, **sections)


def read_config(path: Path) -> RunConfig:
    """Read and validate the configuration at `path`, and resolve its relative paths."""
    return validate_config(create_schema(), read_yaml(path), path)


def _format_stage_section(stage_name: str) -> str:
    """Return the template's section for a stage, with all its keys commented out."""
    entry = STAGES[stage_name]
    keys = list(_list_stage_keys(stage_name))
    switch = "Any key here" if keys else "The line below, without its #,"
    lines = [f"# {entry.summary}", f"# {switch} enables this stage."]
    lines[-1] += "".join(f" It enables {name} too." for name in entry.requires)
    lines.append(f"{stage_name}:" if keys else f"# {stage_name}: true")
    for key, option in keys:
        default = "" if key.default in (None, key.empty) else key.default
        value = option.example or (str(default).lower() if isinstance(default, bool) else default)
        setting = f"{key.name}: {value:{'g' if isinstance(value, float) else ''}}"
        lines.append(f"  # {setting:30} # {'e.g.; ' * bool(option.example)}{option.help}")
    return "\n".join(lines)


def write_template(path: Path, *, overwrite: bool) -> None:
    """Write a configuration to `path` that explains every key."""
    text = resources.files(__package__).joinpath("template.yaml").read_text("utf-8")
    text = text.replace("# (stages)", "\n\n".join(map(_format_stage_section, STAGES)))
    with write_file_atomically(path, overwrite=overwrite) as temporary:
        temporary.write_text(text, "utf-8")
