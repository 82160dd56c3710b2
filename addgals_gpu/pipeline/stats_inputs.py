"""Read the inputs of ``addgals stats`` and ``addgals report``, of whichever kind they are."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from addgals_gpu.catalog import Catalog, ChunkedCatalog
from addgals_gpu.density.box_coverage import validate_array_coverage
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.io.catalogs.external import (
    MAGNITUDE_NAMES,
    SKY_COLUMNS,
    apply_catalog_hints,
    open_native_galaxies,
    open_point_table,
)
from addgals_gpu.io.catalogs.files import (
    is_catalog,
    open_catalog,
)
from addgals_gpu.io.formats import generic
from addgals_gpu.io.hint_validation import record_columns
from addgals_gpu.io.hints import Hints, normalize_column_name
from addgals_gpu.io.simulations.plausibility import validate_extent
from addgals_gpu.io.simulations.quantities import find_vector
from addgals_gpu.io.simulations.registry import (
    open_plain_table,
    read_any_file,
    read_halos,
)
from addgals_gpu.io.tables.base import Table
from addgals_gpu.io.tables.registry import open_table
from addgals_gpu.stats.samples import (
    SampleSource,
    to_catalog,
)
from addgals_gpu.stats.selection import format_missing_column

_SELECTION_COLUMNS = "g_r", "central", "halo_id", "halo_mass"

_log = logging.getLogger(__name__)


def is_on_sky(catalog: Catalog) -> bool:
    """Return whether `catalog` is a lightcone, or has angles in place of positions."""
    return "footprint" in catalog.attrs or ("position" not in catalog and "ra" in catalog)


def _open_as_points(path: Path, hints: Hints) -> Table:
    table = open_table(path, "galax", hints)
    # One mapping applies to all files, of which some may already use the canonical name.
    table.unmatched_columns = {
        k: v for k, v in table.unmatched_columns.items() if k not in table.units
    }
    return table


def _read_points(
    table: Table, hints: Hints, names: list[str], keys: list[str], *, is_randoms: bool
) -> Catalog:
    extra_names = [*keys, *(() if is_randoms else _SELECTION_COLUMNS)]
    points = open_point_table(table, hints, [*SKY_COLUMNS, *names], extra_names).collect()
    if unreadable := [name for name in keys if name in table.units and name not in points]:
        raise InputError(f"{table.path}: the column {unreadable[0]} must contain numbers")
    if is_on_sky(points):  # a box and an epoch are then those of its simulation
        attrs = {k: v for k, v in points.attrs.items() if k not in ("box_size", "redshift")}
        return replace(points, attrs=attrs)
    if box_size := points.attrs.get("box_size"):
        with prefix_errors(table.path):  # the median, since one axis may be in redshift space
            extent = np.median(np.ptp(points["position"], axis=0))
            validate_extent(float(extent), 0 if is_randoms else len(points), box_size)
    return points


def _read_table(
    path: Path, table: Table, hints: Hints, keys: list[str], *, velocities: bool
) -> SampleSource:
    """Read a user's table, with its columns `keys`, as galaxies, halos, particles or points."""
    points = _open_as_points(table.path, hints)
    is_galaxies = points.units.keys() & set(MAGNITUDE_NAMES) and not generic.find_mass_columns(
        table
    )
    with prefix_errors(path):
        has_angles = {"ra", "dec"} <= points.units.keys()
        is_sky = has_angles and find_vector(points, "position", required=False) is None
    if not (is_galaxies or is_sky):
        halo_table = open_table(table.path, "halo", hints)
        if generic.is_halo_table(table) or generic.is_halo_table(halo_table):
            properties = [name for name in keys if name in halo_table.units]
            halos = read_halos(path, hints, properties=properties)
            if halos.box_size:
                validate_array_coverage(halos.position, halos.box_size, halos.source)
            return halos
        with prefix_errors(path, TypeError):
            header = generic.read_table_header(table)
        if header.stored_box_size or header.box_size or hints.box_size:
            catalog = to_catalog(read_any_file(path, hints))
            record_columns(table, keys := [name for name in keys if name in table.units])
            extra_columns = {name: table.read_numbers(name) for name in keys}
            return replace(catalog, columns=catalog.columns | extra_columns)
    names = ["mag_r", "velocity"] if velocities else ["mag_r"]
    return _read_points(points, hints, names, keys, is_randoms=False)


def open_native_catalog(path: Path) -> ChunkedCatalog:
    """Open a catalogue or its Parquet export. `open_catalog` rejects any other table."""
    return open_native_galaxies(path) if is_catalog(path) else open_catalog(path)


def apply_native_hints(catalog: Catalog, hints: Hints) -> Catalog:
    """Apply `hints` to a native catalogue. A lightcone takes no box size and no redshift."""
    if is_on_sky(catalog):
        hints = replace(hints, box_size=None, redshift=None)
    return apply_catalog_hints(catalog, hints)


def _alias_weights(catalog: Catalog, weights: str | None, file_columns: Collection[str]) -> Catalog:
    """Return `catalog` with a column `weights`, if it has one of that name in any letter case."""
    if weights is None and "weight" in file_columns:
        _log.warning(
            "%s has a column weight, which is used only with --weights weight", catalog.source
        )
    if weights is None or weights in catalog:
        return catalog
    matches = [n for n in catalog if normalize_column_name(n) == normalize_column_name(weights)]
    if not matches:
        return catalog
    return replace(catalog, columns=catalog.columns | {weights: catalog[matches[0]]})


def _list_keys(weights: str | None, names: Iterable[str]) -> list[str]:
    return sorted({normalize_column_name(name) for name in (weights, *names) if name is not None})


def _validate_names(catalog: Catalog, names: Iterable[str], file_columns: Collection[str]) -> None:
    """Reject `names` that `catalog` lacks, with suggestions from all columns of its file."""
    available = {*map(normalize_column_name, catalog)}
    for name in sorted(names):
        if (key := normalize_column_name(name)) in available:
            continue
        if key in file_columns:
            raise InputError(f"{catalog.source}: the column {name} must contain numbers")
        columns = dict.fromkeys([*catalog, *file_columns])
        raise InputError(format_missing_column(catalog.source, name, columns))


def read_sample(
    path: Path,
    hints: Hints,
    weights: str | None = None,
    names: Collection[str] = (),
    *,
    is_randoms: bool = False,
    velocities: bool = False,
) -> Catalog:
    """Read any input as a catalogue, with the columns `names` and any column `weights`."""
    keys = _list_keys(weights, names)
    source: SampleSource
    if (table := open_plain_table(path, hints)) is None:
        source = read_any_file(path, hints)
        if isinstance(source, Catalog) and is_catalog(path):
            source = apply_native_hints(to_catalog(source), hints)
    elif is_randoms:
        source = _read_points(_open_as_points(table.path, hints), hints, [], keys, is_randoms=True)
    else:
        source = _read_table(path, table, hints, keys, velocities=velocities or "velocity" in keys)
    catalog = to_catalog(source)
    file_columns: Collection[str] = catalog.columns if table is None else table.units
    _validate_names(catalog, names, file_columns)
    return _alias_weights(catalog, weights, file_columns)


def read_sky_sample(
    path: Path,
    hints: Hints,
    weights: str | None,
    names: Collection[str],
    optional_names: Collection[str],
) -> Catalog:
    """Call `read_sample`, but read only the named columns and the angles, or else the positions."""
    keys = _list_keys(weights, [*names, *optional_names])
    file_columns: Collection[str]
    if is_catalog(path):
        source = open_native_galaxies(path)
        schema = apply_native_hints(to_catalog(source.schema), hints)
        file_columns = schema.columns
    elif (table := open_plain_table(path, hints)) is not None:
        table = _open_as_points(table.path, hints)
        source = open_point_table(table, hints, [*SKY_COLUMNS, *keys], keys)
        schema, file_columns = source.schema, table.units
    else:
        return read_sample(path, hints, weights, names)
    _validate_names(schema, names, file_columns)
    stored = {name: normalize_column_name(name) for name in schema}
    angles = {key: name for name, key in stored.items() if key in ("ra", "dec")}
    keys += angles if len(angles) == 2 else ["position"]
    if not (selected := [name for name, key in stored.items() if key in keys]):
        raise InputError(f"{path} has no columns ra and dec")
    catalog = source._replace(schema=schema[selected]).collect()
    catalog = replace(catalog, columns=catalog.columns | {k: catalog[n] for k, n in angles.items()})
    return _alias_weights(catalog, weights, file_columns)


def validate_hints_apply(hints: Hints, catalogs: Collection[Catalog]) -> None:
    """Reject each of `hints` that describes something that none of the `catalogs` contains."""
    has_box = any(not is_on_sky(catalog) for catalog in catalogs)
    # Particles and halos have no magnitudes, and tables of points have no particle mass to state.
    has_matter = any(not is_on_sky(c) and "mag_r" not in c for c in catalogs)
    applies = {
        "box_size": has_box,
        "redshift": has_box,
        "particle_mass": has_matter,
        "length_unit": any("position" in catalog for catalog in catalogs),
        "mass_unit": has_matter or any("halo_mass" in catalog for catalog in catalogs),
        "velocity_unit": has_matter or any("velocity" in catalog for catalog in catalogs),
    }
    for name, is_applicable in applies.items():
        if getattr(hints, name) is not None and not is_applicable:
            sources = " or ".join(dict.fromkeys(catalog.source for catalog in catalogs))
            raise InputError(f"--{name.replace('_', '-')} does not apply to {sources}")
