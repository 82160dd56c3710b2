"""Convert between `Halos` and catalogues of the kind ``halos``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any

from addgals_gpu import __version__
from addgals_gpu.catalog import Catalog, Chunk, ChunkedCatalog, Label
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.halos.properties import (
    BOUND_COLUMNS,
    ENCLOSED_COLUMNS,
    GRID_DENSITY_COLUMNS,
    RADIAL_COLUMN,
    SUBGROUP_COLUMNS,
    SUBGROUP_LINKING,
    get_cell_size,
)
from addgals_gpu.simulation import Halos

HALO_CATALOG_KIND = "halos"

COLUMN_FIELDS = "id", "position", "velocity", "mass", "radius", "is_host"
"""The array fields of `Halos`, apart from its properties."""

_HEADER_FIELDS = "box_size", "redshift", "mass_definition", "particle_mass"
_LABELS = {
    "mass": Label("Msun/h", "Mass, in the mass_definition"),
    "radius": Label("Mpc/h", "Comoving radius, in the mass_definition"),
    "is_host": Label("", "Whether it lies in no larger halo"),
    "disp": Label("Mpc/h", "Comoving root-mean-square distance of the members from their centre"),
    "disp_v": Label("km/s", "Three-dimensional dispersion of the members' peculiar velocities"),
    "size": Label("Mpc/h", "Comoving radius of a sphere with the group's volume"),
    "delta": Label("", "Mass over volume, in units of the mean density of matter"),
    "spin": Label("", "J sqrt(E_kin) / (G M^2.5)"),
    "bound_fraction": Label("", "Fraction of the members that are slower than the escape speed"),
} | {
    name: Label("", f"Halos in its cell of about {get_cell_size(name):.3g} Mpc/h, over the mean")
    for name in GRID_DENSITY_COLUMNS
}
_LABELS |= {
    name: Label("", f"Fraction of the members in the {rank} subgroup at {SUBGROUP_LINKING} b")
    for name, rank in zip(SUBGROUP_COLUMNS, ("largest", "second largest"), strict=True)
} | {
    name: Label("", f"{kind} within {radius} times the group's radius, over its members")
    for kind, columns in (("Particles", ENCLOSED_COLUMNS), ("Bound particles", BOUND_COLUMNS))
    for radius, name in columns.items()
}
_LABELS[RADIAL_COLUMN] = Label("", "Bound particles of low angular momentum, over the members")


def _get_columns(halos: Halos) -> Chunk:
    if invalid := [name for name in halos.properties if name in COLUMN_FIELDS or "/" in name]:
        raise InputError(f"{halos.source}: a column cannot be named {invalid[0]!r}; rename it")
    columns = {name: getattr(halos, name) for name in COLUMN_FIELDS} | halos.properties
    if not halos.has_velocities:
        del columns["velocity"]
    return {name: values for name, values in columns.items() if values is not None}


def create_halo_catalog(
    schema: Halos,
    row_count: int,
    create_chunks: Callable[[], Iterable[Halos]],
    attrs: Mapping[str, Any] | None = None,
) -> ChunkedCatalog:
    """Return the halos that `create_chunks` yields, with the columns and header of `schema`."""
    header = {name: getattr(schema, name) for name in _HEADER_FIELDS}
    header["cosmology"] = schema.cosmology and asdict(schema.cosmology)
    header = {name: value for name, value in header.items() if value is not None}
    attrs = {**(attrs or {}), "kind": HALO_CATALOG_KIND, "program_version": __version__, **header}
    empty = Catalog(_get_columns(schema[:0]), attrs, _LABELS)
    return ChunkedCatalog.from_chunks(empty, row_count, lambda: map(_get_columns, create_chunks()))


def convert_to_halos(catalog: Catalog) -> Halos:
    """Return the `Halos` in a `catalog` of the kind ``halos``."""
    attrs, columns = catalog.attrs, dict(catalog.columns)
    if attrs.get("kind") != HALO_CATALOG_KIND:
        kind = attrs.get("kind", "something else")
        raise InputError(f"{catalog.source} contains {kind}, not halos")
    if missing := [name for name in ("id", "position", "mass") if name not in columns]:
        raise InputError(f"{catalog.source} has no column {missing[0]}")
    with prefix_errors(catalog.source, TypeError):
        cosmology = attrs.get("cosmology") and Cosmology.from_parameters(**attrs["cosmology"])
    if not (has_velocities := "velocity" in columns):
        columns["velocity"] = 0 * columns["position"]
    fields: dict[str, Any] = {name: columns.pop(name) for name in COLUMN_FIELDS if name in columns}
    return Halos(
        **fields,
        **{name: attrs[name] for name in _HEADER_FIELDS if name in attrs},
        cosmology=cosmology,
        properties=columns,
        has_velocities=has_velocities,
        files=catalog.files,
    )
