"""Load and validate the halos of any format's `RawDataset`; read and write native halo files."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu import progress
from addgals_gpu.arrays import validate_redshift, wrap_positions
from addgals_gpu.catalog import Chunk, ChunkedCatalog
from addgals_gpu.density.box_coverage import validate_array_coverage
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.halos.catalogs import COLUMN_FIELDS, convert_to_halos, create_halo_catalog
from addgals_gpu.halos.membership import find_hosts
from addgals_gpu.io.catalogs.external import complete_schema
from addgals_gpu.io.catalogs.files import get_protected_files, open_catalog, validate_catalog_format
from addgals_gpu.io.catalogs.formats import write_chunks
from addgals_gpu.io.files import PathLike, write_file_atomically
from addgals_gpu.io.hint_validation import record_mass_definition
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.simulations import metadata, plausibility
from addgals_gpu.io.simulations.halo_columns import (
    collect_columns,
    compact_hosts,
    get_halo_arrays,
    normalize_parent_ids,
)
from addgals_gpu.io.simulations.metadata import RawDataset, SimulationHeader, complete_header
from addgals_gpu.io.simulations.quantities import QuantityTable, add_row_ids, create_empty_columns
from addgals_gpu.simulation import Halos

HALO_CHUNK_SIZE = 1 << 20
READ_ROWS = 1 << 17
_PROPERTY_SUFFIX = " property"  # distinguishes a property from a quantity of the same name

_log = logging.getLogger(__name__)


def _read_columns(dataset: RawDataset, *, hosts_only: bool, with_properties: bool) -> Chunk:
    properties = {name + _PROPERTY_SUFFIX: value for name, value in dataset.properties.items()}
    quantities = dataset.quantities | properties
    shards = (QuantityTable(t, quantities, ("position", "velocity")) for t in dataset.tables)
    names = list(quantities if with_properties else dataset.quantities)
    chunks = (chunk for shard in shards for chunk in shard.iter_chunks(names, chunk_size=READ_ROWS))
    empty = create_empty_columns(["id", *names])
    return collect_columns(
        add_row_ids(chunks, 0),
        empty,
        dataset.name,
        hosts_only=hosts_only,
        precise_velocities=with_properties,
    )


def _resolve_epoch(header: SimulationHeader, columns: Chunk) -> SimulationHeader:
    """Move the epoch from `columns`, where merger trees and databases store it, to `header`."""
    if len(levels := np.unique(columns.pop("level", []))) > 1:
        raise InputError(
            f"the groups are of several levels ({len(levels)}), which nest; select one"
        )
    header_redshift = header.redshift
    # A redshift that varies between rows is an observed one, and is ignored.
    if len(values := np.unique(columns.pop("redshift", []))) == 1:
        header = header._replace(redshift=validate_redshift(values[0]))
    for name in "scale", "snapshot":
        if len(values := np.unique(columns.pop(name, []))) > 1:
            raise InputError(f"the halos are of {len(values)} epochs, but a snapshot has one")
        if name == "scale" and len(values):
            if not 1e-4 < values[0] < 1e3:
                raise InputError(f"the scale factor is {values[0]:g}, expected 0.0001 to 1000")
            header = header._replace(redshift=1 / float(values[0]) - 1)
    if header_redshift is not None and header.redshift is not None:
        metadata.validate_scale_factor(1 / (1 + header.redshift), header_redshift)
    return header


def _resolve_units(dataset: RawDataset, columns: Chunk, *, has_header_box: bool) -> RawDataset:
    """Infer the units that `dataset` lacks, and convert `columns` in place."""
    mass, position = columns["mass"], columns["position"]
    if len(mass):
        plausibility.validate_max_mass(mass.max())
    if is_mass_unit_assumed := not dataset.quantities["mass"].is_unit_known:
        dataset = dataset.assume_unit("mass", 1.0, "as is usual")
    read_factor = dataset.quantities["position"].factor
    low, high = min(position.min(initial=0), 0), position.max(initial=0)
    extent, total_mass = float(high - low), float(mass.sum()) if len(mass) else None
    dataset = metadata.resolve_length_unit(dataset, extent / read_factor, len(mass), total_mass)
    if (scale := dataset.quantities["position"].factor / read_factor) != 1:
        position *= scale
    max_coordinate, box_size = max(-low, high) * scale, dataset.header.box_size
    if box_size and max_coordinate > 1.5 * box_size:
        raise InputError(f"the box size is {box_size:g}, but positions reach {max_coordinate:g}")
    if box_size and not has_header_box:
        plausibility.validate_extent(extent * scale, len(mass), box_size)
    dataset = plausibility.resolve_mass_definition(dataset, columns)
    return plausibility.resolve_radii(dataset, columns, is_mass_unit_assumed=is_mass_unit_assumed)


def load_halos(
    dataset: RawDataset,
    hints: Hints,
    snapshot: Any = None,
    *,
    hosts_only: bool = False,
    with_properties: bool = True,
) -> tuple[Halos, RawDataset]:
    """Return the halos of `dataset`, and the dataset as completed by `hints` and `snapshot`.

    If the dataset has no parent IDs, the hosts are found from the radii. `hosts_only` omits the
    subhalos and sorts the hosts by ID. Without `with_properties`, velocities are also float32.
    """
    with prefix_errors(dataset.name):
        if dataset.velocity_power:
            dataset = replace(dataset, header=complete_header(dataset.header, hints, snapshot))
        dataset = metadata.resolve_velocity_unit(dataset)
    columns = _read_columns(dataset, hosts_only=hosts_only, with_properties=with_properties)
    with prefix_errors(dataset.name):
        header = _resolve_epoch(dataset.header, columns)
        has_header_box = bool(header.stored_box_size or header.box_size)
        dataset = replace(dataset, header=complete_header(header, hints, snapshot))
        dataset = _resolve_units(dataset, columns, has_header_box=has_header_box)
        header = complete_header(dataset.header, hints)
        normalize_parent_ids(columns)
    arrays = get_halo_arrays(columns)
    columns.pop("pid", None)
    plausibility.validate_velocities(columns["velocity"], dataset.name)
    if header.box_size:
        for start in range(0, len(position := columns["position"]), READ_ROWS):
            rows = slice(start, start + READ_ROWS)  # all at once would need several copies
            position[rows] = wrap_positions(position[rows], header.box_size)
        try:
            validate_array_coverage(columns["position"], header.box_size, dataset.name)
        except InputError as error:
            if snapshot is not None or not has_header_box:
                raise
            # An excerpt can be inspected. Code that divides by the box's volume repeats the check.
            _log.warning("%s", error)
    dataset.log_assumptions()
    assert dataset.mass_definition is not None
    metadata.record_dataset_hints(dataset, hints)
    record_mass_definition(dataset.name, dataset.mass_definition)
    halos = Halos(
        **arrays,
        mass_definition=dataset.mass_definition,
        box_size=header.box_size,
        redshift=header.redshift,
        cosmology=header.cosmology,
        particle_mass=header.particle_mass,
        properties={
            name: columns[name + _PROPERTY_SUFFIX] for name in dataset.properties if with_properties
        },
        files=dataset.files,
    )
    if halos.is_host is None and halos.radius is not None:
        halos = replace(halos, is_host=find_hosts(halos.position, halos.radius, halos.box_size))
    return compact_hosts(halos) if hosts_only else halos, dataset


def write_halos(halos: Halos | ChunkedCatalog, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `halos` to a file that `read_halos` reads.

    The suffix of `path` selects HDF5, FITS or Parquet. An existing file requires `overwrite`.
    """
    validate_catalog_format(path := Path(path))
    if isinstance(halos, Halos):
        catalog = create_halo_catalog(halos, len(halos), lambda: [halos])
        inputs = get_protected_files(halos.files, path)
    else:
        catalog, inputs = halos, ()
    with (
        write_file_atomically(path, overwrite=overwrite, inputs=inputs) as temporary_path,
        progress.track_step("Writing"),
    ):
        write_chunks(catalog, temporary_path, path.suffix)


@dataclass(frozen=True)
class HaloFile:
    """A native halo file that need not fit in memory. Its rows can be read repeatedly."""

    schema: Halos  # without rows, but with the header values and the names of the properties
    row_count: int
    attrs: dict[str, Any]
    _catalog: ChunkedCatalog

    def iter_chunks(self, chunk_size: int = HALO_CHUNK_SIZE) -> Iterator[Halos]:
        """Yield all halos in order, at most `chunk_size` at a time."""
        for columns in self._catalog.iter_chunks(chunk_size=chunk_size):
            yield convert_to_halos(replace(self._catalog.schema, columns=columns))

    def load_halos(self) -> Halos:
        """Return all halos."""
        return convert_to_halos(self._catalog.collect())

    def load_without_properties(self, *, hosts_only: bool) -> Halos:
        """Return all halos, or with `hosts_only` the result of `read_hosts`."""
        schema = self._catalog.schema
        empty = {name: schema[name] for name in schema if name in COLUMN_FIELDS}
        chunks = self._catalog.iter_chunks(empty, READ_ROWS)
        columns = collect_columns(chunks, empty, schema.source, hosts_only=hosts_only)
        halos = convert_to_halos(replace(schema, columns=columns))
        return compact_hosts(halos) if hosts_only else halos


def open_halo_catalog(path: PathLike, hints: Hints = NO_HINTS) -> HaloFile:
    """Validate the file that `write_halos` wrote at `path` against `hints`, without loading it."""
    attrs = {"particle_mass": hints.particle_mass} if hints.particle_mass else {}
    catalog = complete_schema(open_catalog(path), hints, **attrs)
    schema = convert_to_halos(catalog.schema)
    record_mass_definition(path, schema.mass_definition)
    metadata.record_particle_mass_hint(path, hints, schema.particle_mass)
    metadata.record_unit_hints(path, hints, schema.cosmology)
    return HaloFile(schema, catalog.row_count, catalog.schema.attrs, catalog)
