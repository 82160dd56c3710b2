"""The registry of input formats, and the functions that detect a file's format and read it.

To add a format, write a module in `io.formats` and list its function in `READERS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from addgals_gpu.catalog import Catalog
from addgals_gpu.density.box_coverage import validate_array_coverage
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.halos.catalogs import HALO_CATALOG_KIND
from addgals_gpu.io.catalogs.external import MAGNITUDE_NAMES, read_galaxies
from addgals_gpu.io.catalogs.files import is_catalog, open_catalog
from addgals_gpu.io.files import PathLike
from addgals_gpu.io.formats import abacus, bigfile, gadget, gadget_groups, generic, nbodykit
from addgals_gpu.io.hint_validation import accept_mappings, apply_hints, require_hints_used
from addgals_gpu.io.hints import NO_HINTS, Hints
from addgals_gpu.io.simulations.halos import load_halos, open_halo_catalog
from addgals_gpu.io.simulations.metadata import RawDataset
from addgals_gpu.io.simulations.particles import SnapshotFileReader, open_snapshot
from addgals_gpu.io.simulations.plausibility import validate_extent
from addgals_gpu.io.simulations.shards import find_first_shard
from addgals_gpu.io.tables.base import Table
from addgals_gpu.io.tables.registry import is_path, open_table
from addgals_gpu.simulation import Halos, Particles

FormatReader = Callable[[Path, Hints], RawDataset | None]
"""Opens one format. It returns None for a path that is in another format."""

READERS: dict[str, list[FormatReader]] = {
    "particles": [
        gadget.open_hdf5_particles,
        gadget.open_binary_particles,
        bigfile.open_particles,
        abacus.open_particles,
    ],
    "halos": [
        gadget_groups.open_hdf5_halos,
        nbodykit.open_halos,
        abacus.open_lightcone_halos,
        abacus.open_compaso_halos,
        bigfile.open_fastpm_halos,
        gadget_groups.open_group_tab_halos,
    ],
}
"""The formats by kind, in the order in which they are tried. Any other file is read as a table."""

_Contents = Catalog | SnapshotFileReader | Halos


def _open_registered_format(source: Any, kind: str, hints: Hints) -> RawDataset | None:
    """Return the dataset from the first of ``READERS[kind]`` that accepts `source`, or None."""
    if not is_path(source):
        return None

    def open_path(path: Path) -> RawDataset | None:
        return next(filter(None, (reader(path, hints) for reader in READERS[kind])), None)

    # A format that is a directory comes first, whichever other files the directory contains.
    if (path := Path(source)).is_dir() and (dataset := open_path(path)):
        return dataset
    shard = find_first_shard(path, kind)
    if kind == "particles" and gadget_groups.is_group_tab(shard):  # it can start like a snapshot
        return None
    return None if shard.is_dir() else open_path(shard)


def _open_generic_table(source: Any, kind: str, hints: Hints) -> Table:
    """Open a `source` that no reader of `kind` accepts, unless it is a file of another kind."""
    if not is_path(source):
        return open_table(source, kind[:-1], hints)
    path, other_kind = Path(source), next(name for name in READERS if name != kind)
    if dataset := _open_registered_format(path, other_kind, hints):
        raise InputError(f"{path} is {dataset.format}, which contains {other_kind}, not {kind}")
    if (shard := find_first_shard(path, kind)).is_dir():
        expected = "snapshot" if kind == "particles" else "halo catalogue"
        raise InputError(f"{path} contains no {expected}")
    if is_catalog(shard):
        raise InputError(
            f"{path} is a catalogue, a lightcone or a model of addgals-gpu, not {kind}"
        )
    return open_table(shard, kind[:-1], hints)


def open_particles(
    path: PathLike, hints: Hints = NO_HINTS, **hint_values: Any
) -> SnapshotFileReader:
    """Validate a snapshot without loading it, so that it can be read in chunks.

    `path`, `hints` and the keywords `hint_values` are those of `read_particles`.
    """
    with apply_hints(hints, "particles", hint_values) as hints:
        dataset = _open_registered_format(path, "particles", hints) or generic.open_particle_table(
            _open_generic_table(path, "particles", hints)
        )
        return open_snapshot(dataset, hints)


def read_particles(
    path: Any, hints: Hints = NO_HINTS, *, velocities: bool = True, **hint_values: Any
) -> Particles:
    """Read a snapshot of Gadget, AREPO, SWIFT, Abacus, FastPM or MP-Gadget, or any table.

    `path` is any file of the snapshot or its directory, or an array, an astropy Table or a
    DataFrame. `hints` supply the metadata that the file lacks; the keywords `hint_values`, such as
    ``box_size=`` in Mpc/h, set fields of `hints`. If `velocities` is False, they are not read.
    """
    return open_particles(path, hints, **hint_values).load_particles(velocities=velocities)


def _read_halos_with_dataset(
    source: Any,
    hints: Hints,
    properties: Sequence[str] = (),
    particles: Any = None,
    *,
    hosts_only: bool = False,
    with_properties: bool = True,
) -> tuple[Halos, RawDataset | None]:
    """Return the result of `read_halos`, and the dataset if `source` is of another program."""
    if is_path(source) and is_catalog(Path(source)):
        file = open_halo_catalog(source, hints)
        if with_properties:
            return file.load_halos(), None
        return file.load_without_properties(hosts_only=hosts_only), None
    names = [name.lower() for name in ([properties] if isinstance(properties, str) else properties)]
    epoch_hints = hints
    if particles is not None:  # some units depend on the redshift or on h
        redshift = particles.redshift if hints.redshift is None else hints.redshift
        cosmology = particles.cosmology or hints.cosmology
        epoch_hints = replace(hints, redshift=redshift, cosmology=cosmology)
    if (dataset := _open_registered_format(source, "halos", epoch_hints)) is None:
        table = _open_generic_table(source, "halos", epoch_hints)
        dataset = generic.open_halo_table(table, hints, names)
    elif missing := [name for name in names if name not in dataset.properties]:
        raise InputError(f"{dataset.name} is {dataset.format}, which gives no {missing[0]}")
    return load_halos(
        dataset, hints, particles, hosts_only=hosts_only, with_properties=with_properties
    )


def read_halos(
    path: Any,
    hints: Hints = NO_HINTS,
    *,
    properties: Sequence[str] = (),
    particles: Any = None,
    **hint_values: Any,
) -> Halos:
    """Read the halos of Rockstar, consistent-trees, Gadget, AREPO, CompaSO, FastPM or any table.

    `path`, `hints` and the keywords `hint_values` are as for `read_particles`. The snapshot's
    `particles` supply the box size, redshift and cosmology that neither the file nor `hints` give.
    The result's ``.properties`` contains the columns named in `properties`, an hlist's peak and
    accretion values, and the shapes of friends-of-friends groups.
    """
    with apply_hints(hints, "halos", hint_values) as hints:
        return _read_halos_with_dataset(path, hints, properties, particles)[0]


def read_halos_without_properties(path: Any, hints: Hints, *, particles: Any) -> Halos:
    """Return the result of `read_halos`, without its properties and with float32 velocities."""
    with apply_hints(hints, "halos", {}) as hints:
        return _read_halos_with_dataset(path, hints, (), particles, with_properties=False)[0]


def read_hosts(path: Any, hints: Hints = NO_HINTS, *, particles: Any = None) -> Halos:
    """Stream the list that `read_halos` would load, and return its hosts of every mass, by ID.

    They have no properties, and float32 velocities. That is all that a catalogue uses: any host can
    be a galaxy's ``halo_id``. A list without parent IDs and radii is returned with all its rows.
    """
    with apply_hints(hints, "halos", {}) as hints:
        return _read_halos_with_dataset(
            path, hints, (), particles, hosts_only=True, with_properties=False
        )[0]


def open_plain_table(path: Path, hints: Hints) -> Table | None:
    """Return the table at `path`, or None for a native catalogue or a registered format."""
    if is_catalog(path) or any(_open_registered_format(path, kind, hints) for kind in READERS):
        return None
    return _open_generic_table(path, "particles", hints)


def is_lightcone_table(path: Path, hints: Hints, *, expect_lightcone: bool = False) -> bool:
    """Return whether `path` is a table of particles that lacks a snapshot's box or redshift.

    With `expect_lightcone`, the table's own values are ignored: they describe its simulation.
    """
    if (hints.box_size, hints.redshift) != (None, None):
        return False
    if (table := open_plain_table(path, hints)) is None:
        return False
    with prefix_errors(path, TypeError):
        header = generic.read_table_header(table)
    is_snapshot = header.redshift is not None and (header.stored_box_size or header.box_size)
    return expect_lightcone or not (is_snapshot or generic.is_halo_table(table))


def _read_galaxy_table(path: Path, hints: Hints) -> Catalog:
    galaxies = read_galaxies(path, hints)
    if box_size := galaxies.attrs.get("box_size"):
        with prefix_errors(path):  # the median, since one axis may be in redshift space
            extent = np.median(np.ptp(galaxies["position"], axis=0))
            validate_extent(float(extent), len(galaxies), box_size)
    return galaxies


def _open_detected_kind(path: Path, hints: Hints) -> tuple[_Contents, RawDataset | None]:
    if is_catalog(path):
        if open_catalog(path).schema.attrs.get("kind") == HALO_CATALOG_KIND:
            return _read_halos_with_dataset(path, hints)
        return read_galaxies(path, hints), None
    # Abacus stores particle subsamples in the directory of the halos.
    for kind in ["halos"] if (path / "halo_info").is_dir() else READERS:
        if dataset := _open_registered_format(path, kind, hints):
            break
    else:
        table = _open_generic_table(path, "particles", hints)
        if set(MAGNITUDE_NAMES) & set(table.units) and not generic.find_mass_columns(table):
            return _read_galaxy_table(path, hints), None
        if generic.is_halo_table(table) or generic.is_halo_table(
            _open_generic_table(path, "halos", hints)
        ):
            return _read_halos_with_dataset(path, hints)
        kind, dataset = "particles", generic.open_particle_table(table)
    if kind == "halos":
        return load_halos(dataset, hints)
    return (snapshot := open_snapshot(dataset, hints)), snapshot.dataset


def open_any_file(path: Path, hints: Hints) -> tuple[_Contents, RawDataset | None]:
    """Open a file of any kind for `addgals info`, and return it with its dataset, if it has one.

    `hints` may be those of a whole command: mappings for other kinds of table are accepted.
    """
    with require_hints_used(hints):
        contents, dataset = _open_detected_kind(path, hints)
        kind = {Halos: "halos", SnapshotFileReader: "particles"}.get(type(contents), "galaxies")
        accept_mappings(mapping for mapping in hints.columns if mapping.kind not in ("", kind))
    return contents, dataset


def read_any_file(path: Path, hints: Hints = NO_HINTS) -> Catalog | Particles | Halos:
    """Load the file `path`, of whichever kind its contents show. A halo list must fill its box."""
    with require_hints_used(hints):
        contents, dataset = _open_detected_kind(path, hints)
    if dataset and isinstance(contents, Halos) and contents.box_size:
        validate_array_coverage(contents.position, contents.box_size, dataset.name)
    return contents.load_particles() if isinstance(contents, SnapshotFileReader) else contents
