"""Galaxies or randoms from any program: a table of positions, or of angles and redshifts."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu import __version__
from addgals_gpu.catalog import LABELS, Catalog, Chunk, ChunkedCatalog, Label, get_row_count
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.catalogs.files import is_catalog, open_catalog
from addgals_gpu.io.column_units import (
    find_quantity_in_unit,
    validate_equatorial_frame,
    validate_skycoord_frame,
)
from addgals_gpu.io.formats.generic import read_table_header
from addgals_gpu.io.hint_validation import apply_hints, record_columns, record_units
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.simulations.metadata import SimulationHeader, complete_header, record_unit_hints
from addgals_gpu.io.simulations.quantities import (
    Quantity,
    QuantityTable,
    find_quantity,
    find_vector,
    format_column_names,
)
from addgals_gpu.io.tables.base import Table
from addgals_gpu.io.tables.registry import is_path, open_table
from addgals_gpu.io.tables.units import LENGTH, MASS

MAGNITUDE_NAMES = "mag_r m_r mr magr abs_mag_r absmag_r abs_mag absmag magnitude mag".split()
SKY_COLUMNS = "ra", "dec", "redshift", "redshift_obs"

_REDSHIFTS = "redshift z_cos zcos z_true redshift_true true_redshift".split()
_OBSERVED_REDSHIFTS = "redshift_obs z_obs zobs".split()
_VECTOR_SUFFIXES = {"position": "xyz", "velocity": "xyz", "sed_coeffs": "01234"}

_log = logging.getLogger(__name__)


def _convert_to_attrs(header: SimulationHeader) -> dict[str, Any]:
    cosmology = header.cosmology and asdict(header.cosmology)
    attrs = {"box_size": header.box_size, "redshift": header.redshift, "cosmology": cosmology}
    return {name: value for name, value in attrs.items() if value is not None}


def _apply_header_hints(catalog: Catalog, hints: Hints) -> Catalog:
    """Return `catalog` with the box, redshift and cosmology of `hints`, which must agree."""
    attrs, cosmology = catalog.attrs, None
    if "cosmology" in attrs:
        # A box without w0 may take it from the hints. A lightcone's positions assume w0 = -1.
        create: Any = Cosmology.from_parameters if "box_size" in attrs else Cosmology
        cosmology = create(**attrs["cosmology"])
    with prefix_errors(catalog.source):
        header = complete_header(
            SimulationHeader(None, attrs.get("box_size"), attrs.get("redshift"), cosmology), hints
        )
    if hints.cosmology is None:
        header = header._replace(cosmology=None)
    return replace(catalog, attrs=attrs | _convert_to_attrs(header))


def complete_schema(source: ChunkedCatalog, hints: Hints, **default_attrs: Any) -> ChunkedCatalog:
    """Return `source` with the header values of `hints`, and the `default_attrs` that it lacks."""
    schema = _apply_header_hints(source.schema, hints)
    attrs = schema.attrs | default_attrs | schema.attrs
    return source._replace(schema=replace(schema, attrs=attrs))


def _find_quantities(table: Table, names: Collection[str]) -> dict[str, Quantity]:
    """Return the position and those of `names` that exist. Angles can replace the position."""
    position = find_vector(table, "position", required=False)
    quantities = {"position": position}
    if "mag_r" in names:
        quantities["mag_r"] = find_quantity_in_unit(table, MAGNITUDE_NAMES, "mag")
    if "ra" in names:
        quantities |= {name: find_quantity_in_unit(table, [name], "deg") for name in ("ra", "dec")}
        redshift_names = _REDSHIFTS + (["z"] if position is None else [])
        quantities["redshift"] = find_quantity_in_unit(table, redshift_names, "")
        quantities["redshift_obs"] = find_quantity_in_unit(table, _OBSERVED_REDSHIFTS, "")
    if (ra := quantities.get("ra")) and quantities["dec"]:
        validate_equatorial_frame(table.meta)
        validate_skycoord_frame(table, ra.columns[0])
    elif position is None:
        find_vector(table, "position")  # raises the error that lists the columns
    if "velocity" in names:
        quantities["velocity"] = find_vector(table, "velocity", required=False)
    return {name: quantity for name, quantity in quantities.items() if quantity}


def _probe_extra_columns(quantity_table: QuantityTable, names: Collection[str] | None) -> Chunk:
    """Return the numeric columns outside `quantity_table`, without rows: `names`, or else all."""
    table, columns, skipped = quantity_table.table, {}, []
    if names is None:
        quantities = quantity_table.quantities.values()
        used = {table.get_file_column(c).lower() for q in quantities for c in q.columns}
        # A mapped name without a meaning is a typo, which is reported as an unused mapping.
        used |= table.mapped_columns.keys() - {*LABELS, "weight"}
        names = [name for name in table.units if name.strip(".") and name not in used]
    for name in names:
        if name not in table.units or name in quantity_table.quantities:
            continue
        try:
            values = table.probe_column(name)
        except InputError:
            values = np.empty(0, str)
        if values.dtype.kind in "fiub" and values.ndim <= 2:
            columns[name] = values.astype(values.dtype.newbyteorder("="))
        else:
            skipped.append(name)
    if skipped:
        _log.warning(f"{table.path}: these columns are not carried over: {', '.join(skipped)}")
    record_columns(table, columns)
    record_units(table, columns)
    return columns


def open_point_table(
    table: Table, hints: Hints, names: Collection[str], extra_names: Collection[str] | None = ()
) -> ChunkedCatalog:
    """Return the positions of `table`, and its columns of `names` and `extra_names`.

    `names` are among mag_r, velocity and `SKY_COLUMNS`, and may have no null value. In the extra
    columns, which None selects all of, a null value is NaN.
    """
    with prefix_errors(table.path, TypeError):
        header = read_table_header(table)  # first, since its cosmology gives the units their h
        quantity_table = QuantityTable(table, quantities := _find_quantities(table, names))
        if header.stored_box_size and "position" in quantities:  # it is in the positions' unit
            box_size = header.stored_box_size * quantities["position"].factor
            header = header._replace(box_size=box_size)
        header = complete_header(header, hints)
    first_name, row_count = "ra" if "ra" in quantities else "position", table.row_count
    if row_count is None:
        row_count = sum(map(get_row_count, quantity_table.iter_chunks([first_name])))
    if not row_count:
        raise InputError(f"{table.path} has no rows")
    extras = _probe_extra_columns(quantity_table, extra_names)
    with prefix_errors(table.path):
        converted = {
            name: quantity
            for name in extras.keys() & LABELS.keys()
            if LABELS[name].unit in (LENGTH, MASS)
            and (quantity := find_quantity(table, [name], LABELS[name].unit))
        }
    factors = {name: q.factor for name, q in converted.items() if q.factor != 1}
    extras |= {name: extras[name].astype(np.float64) for name in factors}
    masses = {"mass": converted["halo_mass"]} if "halo_mass" in converted else {}
    record_unit_hints(table.path, hints, header.cosmology, quantities | masses)

    def read_chunks(requested: Sequence[str], chunk_size: int) -> Iterator[Chunk]:
        carried, start = [name for name in requested if name in extras], 0
        required = [name for name in requested if name in quantities] or [first_name]
        for chunk in quantity_table.iter_chunks(required, chunk_size=chunk_size):
            stop = start + get_row_count(chunk)
            chunks = (
                list(table.iter_chunks(carried, start, stop, nulls_as_nan=True)) if carried else []
            )
            for name in carried:
                values = [extra_chunk[name] for extra_chunk in chunks]
                chunk[name] = np.concatenate(values, dtype=extras[name].dtype, casting="unsafe")
                if name in factors:
                    chunk[name] *= factors[name]
            start = stop
            yield {name: chunk[name] for name in requested}

    first_row = next(quantity_table.iter_chunks(quantities, 0, 1))
    description = f"From {table.path.name}"
    schema = Catalog(
        {name: values[:0] for name, values in first_row.items()} | extras,
        _convert_to_attrs(header),
        {name: Label(table.units[name], description) for name in extras if name not in converted},
        files=table.files or (table.path,),
    )
    return ChunkedCatalog(schema, row_count, read_chunks)


def _open_galaxy_table(
    galaxies: Any, hints: Hints, *, all_columns: bool, requires_magnitude: bool = True
) -> ChunkedCatalog:
    table = open_table(galaxies, "galax", hints)
    with prefix_errors(table.path):
        if requires_magnitude and find_quantity(table, MAGNITUDE_NAMES) is None:
            raise InputError(f"there is no column mag_r, but only {format_column_names(table)}")
    if not all_columns:
        return open_point_table(table, hints, ["mag_r"])
    source = open_point_table(table, hints, ["mag_r", "velocity", *SKY_COLUMNS], None)
    if not {"position", "redshift"} & {*source.schema}:
        raise InputError(
            f"{table.path}: the table has ra and dec, but neither a position nor a column "
            "redshift; to name one, pass --columns (columns=)"
        )
    return source


def _is_catalog_path(galaxies: Any) -> bool:
    return is_path(galaxies) and is_catalog(Path(galaxies))


def open_native_galaxies(path: Any) -> ChunkedCatalog:
    """Open a catalogue of this program, and restack the vectors that a Parquet export has split."""
    source = open_catalog(path)
    schema, sources = source.schema, {name: [name] for name in source.schema}
    labels = dict(schema.labels)
    for name, suffixes in _VECTOR_SUFFIXES.items():
        components = [f"{name}_{suffix}" for suffix in suffixes]
        if name not in schema and set(components) <= sources.keys():
            sources = {n: s for n, s in sources.items() if n not in components} | {name: components}
            labels[name] = schema.label(components[0])
    if sources.keys() == schema.columns.keys():
        return source

    def stack_vectors(chunk: Chunk) -> Chunk:
        return {
            name: chunk[name] if name in chunk else np.column_stack([chunk[c] for c in components])
            for name, components in sources.items()
        }

    stacked = replace(schema, columns=stack_vectors(schema.columns), labels=labels)
    return source.map_chunks(stacked, stack_vectors)


def apply_catalog_hints(catalog: Catalog, hints: Hints) -> Catalog:
    """Call `_apply_header_hints`, and check the unit hints against the catalogue's units."""
    catalog = _apply_header_hints(catalog, hints)
    cosmology = catalog.attrs.get("cosmology")
    record_unit_hints(catalog.source, hints, cosmology and Cosmology(**cosmology))
    return catalog


def open_galaxies(
    galaxies: Any, hints: Hints = NO_HINTS, *, requires_magnitude: bool = True
) -> ChunkedCatalog:
    """Open a catalogue of this program, or any galaxy table with all its numeric columns."""
    with apply_hints(hints, "galaxies") as hints:
        if isinstance(galaxies, Catalog):
            # `replace` converts the columns that were assigned after construction.
            source = ChunkedCatalog.from_catalog(replace(galaxies))
            is_external = "id" in galaxies and not np.diff(np.sort(galaxies["id"])).all()
        elif _is_catalog_path(galaxies):
            source, is_external = open_native_galaxies(galaxies), False
        else:
            options = {"all_columns": True, "requires_magnitude": requires_magnitude}
            source, is_external = _open_galaxy_table(galaxies, hints, **options), True
        is_native = isinstance(galaxies, Catalog) or not is_external
        schema = apply_catalog_hints(source.schema, hints) if is_native else source.schema
    if (kind := schema.attrs.get("kind", "galaxies")) != "galaxies":
        raise InputError(f"{schema.source} contains no galaxies, but is of the kind {kind}")
    attrs = {"kind": kind, "program_version": __version__}
    attrs |= {"foreign": True} if is_external else {}
    return source._replace(schema=replace(schema, attrs=schema.attrs | attrs | schema.attrs))


def read_galaxies(given: Any, hints: Hints = NO_HINTS) -> Catalog:
    """Read a catalogue of this program, or the ``position`` and ``mag_r`` of any other table.

    `given` is a path or a table in memory. `hints` supplies the column names, units, box size,
    redshift and cosmology that it lacks. The result is in comoving Mpc/h and M - 5 log h.
    """
    with apply_hints(hints, "galaxies") as hints:
        if _is_catalog_path(given):
            return apply_catalog_hints(open_native_galaxies(given).collect(), hints)
        return _open_galaxy_table(given, hints, all_columns=False).collect()
