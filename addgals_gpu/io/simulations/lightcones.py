"""Validate particle and halo lightcones, and read them in chunks.

Particles come from Gadget-4, a table or `addgals lightcone`; halos from Abacus or the latter two.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from addgals_gpu import progress
from addgals_gpu.arrays import get_value_range, validate_integer, validate_number
from addgals_gpu.catalog import Chunk, rechunk_rows
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.halos.catalogs import COLUMN_FIELDS
from addgals_gpu.halos.masses import measure_radius_ratios
from addgals_gpu.io.files import PathLike
from addgals_gpu.io.footprints import parse_footprint, parse_range
from addgals_gpu.io.formats import abacus, generic
from addgals_gpu.io.formats.gadget_lightcone import is_gadget_lightcone, open_gadget_lightcone
from addgals_gpu.io.hint_validation import apply_hints, record_hint_outcome, record_mass_definition
from addgals_gpu.io.hints import NO_HINTS, Hints, format_option_suggestion
from addgals_gpu.io.simulations import metadata
from addgals_gpu.io.simulations.file_reader import ShardReader
from addgals_gpu.io.simulations.halo_columns import (
    collect_columns,
    compact_hosts,
    get_halo_arrays,
    normalize_parent_ids,
)
from addgals_gpu.io.simulations.halos import HALO_CHUNK_SIZE, READ_ROWS
from addgals_gpu.io.simulations.lightcone_file import is_built_lightcone, read_lightcone_header
from addgals_gpu.io.simulations.metadata import RawDataset
from addgals_gpu.io.simulations.plausibility import validate_max_mass, validate_velocities
from addgals_gpu.io.simulations.quantities import QuantityTable, add_row_ids, create_empty_columns
from addgals_gpu.io.tables.registry import open_table
from addgals_gpu.simulation import CHUNK_ROWS, Halos, ParticleChunk, validate_type
from addgals_gpu.sky import coverage
from addgals_gpu.sky.coordinates import compute_radii
from addgals_gpu.sky.distances import get_distance_table
from addgals_gpu.sky.regions import LightconeReader, Region

_VALIDATED_ROW_COUNT = 10_000
_COSMOLOGY_TOLERANCE = 5e-4  # between the halos of a built lightcone and the particles

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, eq=False)
class ParticleLightcone(ShardReader, LightconeReader):
    """Reads particles of one mass around an observer at the origin. They fill at least `region`."""

    def _iter_columns(self, velocities: bool) -> Iterator[Chunk]:
        names = ["position", "id", *["velocity"] * (velocities and self.has_velocities)]
        for shard, offset, rows in self._iter_shards(range(self.count)):
            row = 0
            for columns in add_row_ids(shard.iter_chunks(names, 0, rows.stop), offset):
                row += len(columns["id"])
                yield columns
            shard.validate_stop_row(row, rows.stop)

    def chunks(self, rows: int = CHUNK_ROWS, *, velocities: bool = True) -> Iterator[ParticleChunk]:
        """Yield all particles in order, `rows` at a time, in one pass over the files."""
        chunks = rechunk_rows(self._iter_columns(velocities), validate_integer(rows, "rows", 1))
        return map(ParticleChunk.from_columns, chunks)


def is_lightcone(path: PathLike) -> bool:
    """Return whether `path` is a lightcone of Gadget-4 or of `build_lightcone`."""
    return is_gadget_lightcone(Path(path)) or is_built_lightcone(Path(path))


def _reject_snapshot_hints(path: Path, hints: Hints) -> None:
    """Raise `InputError` if `hints` give a box size or a redshift to the lightcone at `path`."""
    for option, value in ("box-size", hints.box_size), ("redshift", hints.redshift):
        if value is not None:
            raise InputError(f"{path} is a lightcone, which has no {option}; leave out --{option}")


def _scan_particles(
    shards: tuple[QuantityTable, ...],
) -> tuple[list[int], coverage.PositionSample, float | None]:
    """Return each shard's row count, a sample of the positions, and the mass column's value."""
    row_counts, sample, masses = [], coverage.PositionSample(), set[float]()
    with progress.track_step("Scanning the lightcone", len(shards)) as advance:
        for shard in shards:
            offset = sample.total
            for chunk in shard.iter_chunks(("position", "mass")):
                sample.add_positions(chunk["position"])
                masses.update(get_value_range(chunk["mass"]) if "mass" in chunk else ())
                if len(masses) > 1:
                    raise InputError(
                        f"{shard.table.path}: the particles have unequal masses ({min(masses):.4g} "
                        f"to {max(masses):.4g} Msun/h), but R_delta requires equal masses"
                    )
            row_counts.append(sample.total - offset)
            advance(1)
    return row_counts, sample, masses.pop() if masses else None


def _open_built_lightcone(
    path: Path, hints: Hints, input_footprint: Any, input_redshifts: Any
) -> ParticleLightcone:
    """Open a file of `addgals lightcone`. It states all metadata, so options are rejected."""
    header = read_lightcone_header(path)
    metadata.record_unit_hints(path, hints, header.cosmology)
    options = {"particle-mass": hints.particle_mass, "cosmology": hints.cosmology}
    options |= {"input-footprint": input_footprint, "input-redshifts": input_redshifts}
    if names := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{path} states all required metadata; leave out --{names[0]}")
    table = open_table(path, "particle", NO_HINTS)
    shard = QuantityTable(table, generic.find_particle_quantities(table))
    return ParticleLightcone(
        count=header.particle_count,
        particle_mass=header.particle_mass,
        cosmology=header.cosmology,
        has_velocities="velocity" in shard.quantities,
        files=(path,),
        region=header.region,
        shell_edges=header.shell_edges,
        shell_redshifts=header.shell_redshifts,
        rotation_seed=header.rotation_seed,
        mean_density=header.mean_density,
        simulation_box_size=header.box_size,
        has_halos=header.mass_definition is not None,
        shards=((shard, header.particle_count),),
    )


def _open_external_lightcone(
    path: Path, hints: Hints, input_footprint: Any, input_redshifts: Any
) -> ParticleLightcone:
    """Open a lightcone of Gadget-4 or a table, and measure or validate its region."""
    footprint = None if input_footprint is None else parse_footprint(input_footprint)
    redshifts = (
        None if input_redshifts is None else parse_range(input_redshifts, "the input's redshifts")
    )
    if is_gadget_lightcone(path):
        files, shards, header = open_gadget_lightcone(path, hints)
    else:
        table = open_table(path, "particle", hints)
        with prefix_errors(path, TypeError):
            header = generic.read_table_header(table)  # first, since units may require its h
            shards = (QuantityTable(table, generic.find_particle_quantities(table)),)
        files = table.files
    with prefix_errors(path):
        cosmology = metadata.complete_header(header, hints).cosmology
    if cosmology is None:
        raise InputError(
            f"{path} states no cosmology; pass --cosmology Om0=0.286,h=0.7 (cosmology=), "
            "with the simulation's values"
        )
    if not shards:
        raise InputError(f"{path} contains no particles")
    metadata.record_unit_hints(path, hints, cosmology, quantities := shards[0].quantities)
    if not (hints.particle_mass or header.particle_mass or "mass" in quantities):
        raise InputError(
            f"{path} states no particle mass; pass --particle-mass (particle_mass=), in Msun/h, "
            "if it is a lightcone, and --box-size and --redshift if it is a snapshot"
        )
    row_counts, sample, stored_mass = _scan_particles(shards)
    if not sample.total:
        raise InputError(f"{path} contains no particles")
    with prefix_errors(path):
        mass = hints.particle_mass or stored_mass or header.particle_mass
        mass = validate_number(mass, "the particle mass", positive=True)
        record_hint_outcome(hints, "particle_mass")  # it overrides the file's, as for a subsample
        region, inside_count = coverage.find_covered_region(sample, footprint, redshifts, cosmology)
        coverage.validate_density(inside_count, mass, region, cosmology)
    lightcone = ParticleLightcone(
        count=sum(row_counts),
        particle_mass=mass,
        cosmology=cosmology,
        has_velocities="velocity" in quantities,
        files=files,
        region=region,
        shards=tuple(zip(shards, row_counts, strict=True)),
    )
    summary = lightcone.format_summary()
    values = (summary[name] for name in ("footprint", "redshifts", "particle mass"))
    _log.info("%s fills %s at redshifts %s, with particles of %s", path, *values)
    return lightcone


def open_lightcone(
    path: PathLike,
    hints: Hints = NO_HINTS,
    *,
    input_footprint: Any = None,
    input_redshifts: Any = None,
    **hint_values: Any,
) -> ParticleLightcone:
    """Validate the particle lightcone at `path` without loading it.

    `hints` supply the metadata that it lacks; the keywords `hint_values`, such as
    ``particle_mass=`` in Msun/h, set fields of `hints`. Unless `build_lightcone` wrote the file,
    its positions are read once, to measure the region that they cover. `input_footprint` (see
    `parse_footprint`) and `input_redshifts` (a pair) specify that region, which is then validated.
    """
    with apply_hints(hints, "particles", hint_values) as hints:
        _reject_snapshot_hints(path := Path(path), hints)
        open_reader = (
            _open_built_lightcone if is_built_lightcone(path) else _open_external_lightcone
        )
        return open_reader(path, hints, input_footprint, input_redshifts)


@dataclass(frozen=True, kw_only=True, eq=False)
class _HaloTable:
    """Reads lightcone halos whose count and region are not known."""

    mass_definition: str
    cosmology: Cosmology
    files: tuple[Path, ...]
    quantity_table: QuantityTable

    @property
    def _names(self) -> list[str]:
        return [name for name in (*COLUMN_FIELDS, "pid") if name in self.quantity_table.quantities]

    def _iter_columns(self) -> Iterator[Chunk]:
        return add_row_ids(self.quantity_table.iter_chunks(self._names, chunk_size=READ_ROWS), 0)

    def _to_halos(self, columns: Chunk) -> Halos:
        return Halos(
            **get_halo_arrays(columns),
            mass_definition=self.mass_definition,
            cosmology=self.cosmology,
            files=self.files,
        )

    def chunks(self, rows: int = HALO_CHUNK_SIZE) -> Iterator[Halos]:
        """Yield all halos in order, `rows` at a time. They have no box and no single redshift."""
        chunk_size = validate_integer(rows, "rows", 1)
        return map(self._to_halos, rechunk_rows(self._iter_columns(), chunk_size))

    def read(self, min_mass: float = 0.0) -> Halos:
        """Return the halos of at least `min_mass`, in Msun/h."""
        return self._load_halos(min_mass)

    def _load_halos(self, min_mass: float = 0.0, *, hosts_only: bool = False) -> Halos:
        chunks = self._iter_columns()
        if min_mass:
            chunks = ({name: v[c["mass"] >= min_mass] for name, v in c.items()} for c in chunks)
        empty, path = create_empty_columns(["id", *self._names]), self.quantity_table.table.path
        columns = collect_columns(chunks, empty, str(path), hosts_only=hosts_only)
        if not min_mass:  # normalizing requires all IDs
            with prefix_errors(path):
                normalize_parent_ids(columns)
        return self._to_halos(columns)

    def read_hosts(self) -> Halos:
        """Stream the file, and return its hosts by ID; or all halos if it does not mark hosts."""
        return compact_hosts(self._load_halos(hosts_only=True))


@dataclass(frozen=True, kw_only=True, eq=False)
class HaloLightcone(_HaloTable):
    """Reads halos around an observer at the origin. It is picklable, and has no open file."""

    count: int
    region: Region

    def __len__(self) -> int:
        return self.count


def _open_halo_dataset(path: Path, cosmology: Cosmology, hints: Hints) -> RawDataset:
    """Open any table of halos. `cosmology` gives h to units without it."""
    table = open_table(path, "halo", hints)
    with prefix_errors(path):
        header = generic.read_table_header(table)
        table.hints = replace(hints, cosmology=cosmology)
        quantities, definition = generic.find_halo_quantities(table, hints)
        if definition is None:
            suggestion = format_option_suggestion("mass_definition")
            raise InputError(f"the masses have no definition; {suggestion}, such as vir or 200c")
    return RawDataset(
        format=table.format,
        files=table.files,
        tables=[table],
        quantities=quantities,
        header=header,
        mass_definition=definition,
    )


def _validate_first_rows(dataset: RawDataset, cosmology: Cosmology) -> QuantityTable:
    """Return the table of `dataset`, without radii that have no unit or are proper lengths."""
    assert dataset.mass_definition is not None
    (table,), quantities = dataset.tables, dict(dataset.quantities)
    chunks = QuantityTable(table, quantities).iter_chunks(quantities, 0, _VALIDATED_ROW_COUNT)
    if (chunk := next(chunks, None)) is not None:
        validate_velocities(chunk["velocity"], dataset.name)
    if "radius" in quantities and not quantities["radius"].is_unit_known:
        del quantities["radius"]
    elif "radius" in quantities and chunk is not None:
        with prefix_errors(dataset.name):
            distance = compute_radii(chunk["position"])
            redshift = get_distance_table(cosmology).compute_redshift(distance)
            halo_values = chunk["mass"], chunk["radius"], dataset.mass_definition
            if ratios := measure_radius_ratios(*halo_values, cosmology, redshift):
                ratios.validate_radii(dataset.mass_definition)
        if ratios and ratios.is_proper:
            _log.warning("%s: the radii are proper, so comoving ones are derived", dataset.name)
            del quantities["radius"]
    return QuantityTable(table, quantities)


def _open_halo_table(path: Path, cosmology: Cosmology, hints: Hints) -> _HaloTable:
    if is_built_lightcone(path):
        if (definition := read_lightcone_header(path).mass_definition) is None:
            raise InputError(f"{path} contains no halos; build it with --halos")
        dataset = _open_halo_dataset(path, cosmology, Hints(mass_definition=definition))
        quantity_table = QuantityTable(dataset.tables[0], dataset.quantities)
    else:
        _reject_snapshot_hints(path, hints)
        abacus_dataset = abacus.open_lightcone_halos(path, hints)
        dataset = abacus_dataset or _open_halo_dataset(path, cosmology, hints)
        quantity_table = _validate_first_rows(dataset, cosmology)
    with prefix_errors(path):
        header_cosmology = dataset.header.cosmology
        if header_cosmology and (difference := cosmology.find_difference(header_cosmology)):
            name, expected, actual = difference
            raise InputError(
                f"the halos have {name} {actual:g}, but the particles have {expected:g}"
            )
        if hints.cosmology:
            cosmology.apply_option(hints.cosmology)
    assert dataset.mass_definition is not None
    record_mass_definition(path, dataset.mass_definition)
    metadata.record_unit_hints(path, hints, cosmology, dataset.quantities)
    metadata.record_particle_mass_hint(path, hints, dataset.header.particle_mass)
    return _HaloTable(
        mass_definition=dataset.mass_definition,
        cosmology=cosmology,
        files=dataset.files,
        quantity_table=quantity_table,
    )


def read_lightcone_hosts(path: PathLike, cosmology: Cosmology, hints: Hints = NO_HINTS) -> Halos:
    """Read the hosts of the lightcone at `path`, without particles to validate them against."""
    with apply_hints(hints, "halos"):
        halos = _open_halo_table(Path(path), cosmology, hints).read_hosts()
    if len(halos):
        with prefix_errors(path):
            validate_max_mass(halos.mass.max())
    return halos


def _scan_halos(halos: QuantityTable, particles: ParticleLightcone) -> int:
    """Return the number of `halos`, after validating that they cover the region of `particles`."""
    sample, max_mass, region = coverage.PositionSample(), 0.0, particles.region
    with progress.track_step("Scanning the halos"):
        for chunk in halos.iter_chunks(("position", "mass")):
            sample.add_positions(chunk["position"])
            max_mass = max(max_mass, chunk["mass"].max())
    position, particle_file = sample.position[region.contains(sample.position)], particles.source
    with prefix_errors(halos.table.path):
        if not sample.total:
            raise InputError("the file contains no halos")
        if coverage.is_cube_filled(sample.position):
            raise InputError(
                "the halos fill a periodic box, not a lightcone; `addgals lightcone SNAPSHOTS "
                "--halos LISTS` writes a file to pass as --halos"
            )
        if not len(position):
            raise InputError(
                f"none of the {sample.total:,} halos lies among the particles of {particle_file}; "
                "positions must be in Mpc/h from the observer"
            )
        validate_max_mass(max_mass)
        # Halos leave larger voids than particles do, and a smaller sample gives wider cells.
        subsample = position[:: 1 + len(position) // 5000]
        if gap := coverage.find_empty_direction(subsample, region.footprint):
            raise InputError(f"there are no halos {gap}, where {particle_file} has particles")
        max_distance = compute_radii(position).max()
        empty_volume, volume = region.far**3 - max_distance**3, max_distance**3 - region.near**3
        if empty_volume * len(position) > 1000 * volume and max_distance < 0.98 * region.far:
            raise InputError(
                f"the halos end at {max_distance:.5g} Mpc/h, but the particles extend to "
                f"{region.far:.5g}; state a range that both fill with --input-redshifts, "
                "or build a shorter lightcone"
            )
        if gap := coverage.find_empty_shell(position, region):
            raise InputError(
                f"there are no halos {gap}, where {particle_file} has particles; "
                "is a shell missing?"
            )
    return sample.total


def open_halo_lightcone(
    path: PathLike, particles: ParticleLightcone, hints: Hints = NO_HINTS, **hint_values: Any
) -> HaloLightcone:
    """Validate the halo lightcone at `path` against `particles`, without loading it.

    `particles` is the result of `open_lightcone`. Halos are too sparse to measure a region, so
    unless their file states one, they must cover the region of `particles`. `hints` and the
    keywords `hint_values` are as for `read_halos`.
    """
    validate_type(particles, ParticleLightcone, "particles", "open_lightcone")
    path, region = Path(path), particles.region
    with apply_hints(hints, "halos", hint_values) as hints:
        halos = _open_halo_table(path, particles.cosmology, hints)
    if not is_built_lightcone(path):
        count = _scan_halos(halos.quantity_table, particles)
        return HaloLightcone(**vars(halos), count=count, region=region)
    header = read_lightcone_header(path)
    difference = particles.cosmology.find_difference(header.cosmology, _COSMOLOGY_TOLERANCE)
    if difference or not header.region.covers_region(region):
        raise InputError(
            f"{path} has another cosmology or a smaller region than {particles.source}"
        )
    count = halos.quantity_table.table.row_count or 0
    return HaloLightcone(**vars(halos), count=count, region=header.region)
