"""Apply a registered stage to a catalogue's files, as the stage's command does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from addgals_gpu import defaults
from addgals_gpu.backend import Backend, get_backend
from addgals_gpu.catalog import Catalog, ChunkedCatalog, get_cosmology
from addgals_gpu.errors import InputError
from addgals_gpu.io.catalogs.external import open_galaxies
from addgals_gpu.io.catalogs.files import is_catalog
from addgals_gpu.io.hint_validation import require_hints_used
from addgals_gpu.io.hints import Hints
from addgals_gpu.io.simulations.registry import read_hosts
from addgals_gpu.io.tables.registry import is_path
from addgals_gpu.pipeline.output import OutputTarget
from addgals_gpu.simulation import Halos
from addgals_gpu.stages.base import CatalogStage, create_stage
from addgals_gpu.stages.driver import apply_stages


def _is_lightcone_catalog(schema: Catalog) -> bool:
    return "footprint" in schema.attrs or ("redshift" in schema and "box_size" not in schema.attrs)


def open_input_galaxies(galaxies: Any, hints: Hints, *, reads_halos: bool) -> ChunkedCatalog:
    """Open the `galaxies`, and reject the `hints` that no input of the command can use.

    `reads_halos` says whether the same hints also apply to a file of halos.
    """
    catalog = open_galaxies(galaxies, hints)
    unused: dict[str, str] = {}
    if _is_lightcone_catalog(catalog.schema):
        unused |= dict.fromkeys(("box_size", "redshift"), "it is a lightcone")
    if not reads_halos:
        unused |= dict.fromkeys(("particle_mass", "mass_unit"), "no halos or particles are read")
        if isinstance(galaxies, Catalog) or (is_path(galaxies) and is_catalog(Path(galaxies))):
            unused |= dict.fromkeys(("length_unit", "velocity_unit"), "its units are fixed")
    for name, cause in unused.items():
        if getattr(hints, name) is not None:
            option = f"--{name.replace('_', '-')} ({name})"
            raise InputError(f"{option} does not apply to {catalog.schema.source}: {cause}")
    return catalog


def read_catalog_halos(schema: Catalog, path: Path, hints: Hints) -> Halos:
    """Read the halos at `path` as those of the box or the lightcone that `schema` describes."""
    has_cosmology = "cosmology" in schema.attrs
    if _is_lightcone_catalog(schema):
        from addgals_gpu.io.simulations import lightcone_file, lightcones  # they import HEALPix

        if not has_cosmology and lightcone_file.is_built_lightcone(path):
            cosmology = lightcone_file.read_lightcone_header(path).cosmology
            return lightcones.read_lightcone_hosts(path, cosmology, hints)
        return lightcones.read_lightcone_hosts(path, get_cosmology(schema), hints)
    header = {name: schema.attrs.get(name) for name in ("box_size", "redshift")}
    header["cosmology"] = get_cosmology(schema) if has_cosmology else None
    return read_hosts(path, hints, particles=Hints(**header))


def run_stage(
    stage_class: type[CatalogStage],
    galaxies: Path,
    output: Path,
    *,
    halos: Sequence[Path] = (),
    hints: Hints,
    backend: str | Backend,
    overwrite: bool,
    seed: int | None = None,
    **options: Any,
) -> None:
    """Stream `galaxies` through a stage with the given `options`, and write them to `output`."""
    backend = get_backend(backend)
    with require_hints_used(hints):
        options["seed"] = defaults.SEED if seed is None else seed
        stage = create_stage(stage_class, hints=hints, **options)
        if seed is not None and stage.unused_seed_reason:
            raise InputError(f"--seed {seed} has no effect: {stage.unused_seed_reason}")
        catalog = open_input_galaxies(galaxies, hints, reads_halos=stage.requires_halos)
        target = OutputTarget.from_schema(output, catalog.schema, overwrite=overwrite)
        target.validate(galaxies, *halos, *stage.input_files)
        halo_lists = [read_catalog_halos(catalog.schema, path, hints) for path in halos]
    target.validate(*(path for halo_list in halo_lists for path in halo_list.files))
    target.write(apply_stages([stage], catalog, backend, halo_lists, output.resolve().parent))
