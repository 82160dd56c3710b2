"""The HDF5 file that ``addgals lightcone`` writes, to which rows are appended as they are built.

Particles are at the root, halos in the group ``halos``, and the copies of the box in ``copies``.
"""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from addgals_gpu import __version__
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import LABELS, Chunk, Label, rechunk_rows
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.io.catalogs.header import FORMAT_VERSION, validate_version
from addgals_gpu.io.checksums import CHECKSUM, ColumnChecksums
from addgals_gpu.io.files import open_hdf5, write_file_atomically
from addgals_gpu.io.footprints import parse_footprint
from addgals_gpu.sky.footprints import Footprint, Mask
from addgals_gpu.sky.regions import Region

FINGERPRINT_ATTRIBUTE = "built_from"
"""The attribute by which `addgals run` decides whether it can reuse an existing file."""

_KIND = "lightcone"
_WRITE_CHUNK_SIZE = 1 << 20
_LABELS = LABELS | {
    "position": Label("Mpc/h", "Comoving position, from the observer"),
    "mass": Label("Msun/h", "Mass, in the mass_definition"),
    "radius": Label("Mpc/h", "Comoving radius, in the mass_definition"),
    "is_host": Label("", "Whether it lies in no larger halo"),
    "snapshot_id": Label("", "ID in the snapshot's halo list"),
    "snapshot_redshift": Label("", "Redshift of the snapshot that it is taken from"),
    "shift": Label("Mpc/h", "What was added to the snapshot's positions, before the rotation"),
    "rotation": Label(
        "", "Orthogonal matrix, by rows, applied to shifted positions and velocities"
    ),
    "seams": Label("Mpc/h", "Range of distance that the copy fills, by the centres of host halos"),
    "first_id": Label("", "ID of the snapshot's first particle; the others follow by row"),
    "ranges": Label("", "First NEST pixel of a run, and one past its last"),
}


class LightconeHeader(NamedTuple):
    """The metadata of a lightcone file."""

    particle_count: int
    particle_mass: float
    cosmology: Cosmology
    region: Region
    shell_edges: tuple[float, ...]
    shell_redshifts: tuple[float, ...]
    rotation_seed: int | None  # None for plain replication
    mean_density: float | None  # of the box, in h² Msun/Mpc³; None if the file does not state it
    box_size: float  # of the simulation, in Mpc/h
    mass_definition: str | None  # None if the file has no halos


class LightconeWriter:
    """Appends rows to the tables of an open file."""

    def __init__(self, file: Any, checksums: ColumnChecksums | None) -> None:
        self._file, self._checksums = file, checksums
        self._datasets: dict[tuple[str, str], Any] = {}

    def set_mass_definition(self, definition: str) -> None:
        """Record that the file contains halos, whose masses have this `definition`."""
        self._file.attrs["mass_definition"] = definition

    def _create_dataset(self, table: str, name: str, values: HostArray) -> Any:
        if table not in self._file:
            self._file.create_group(table, track_order=True)
        row_shape = values.shape[1:]
        options = {
            "maxshape": (None, *row_shape),
            "chunks": (1 << (16 if table == "/" else 12), *row_shape),
            "fill_time": "never",
        }
        dataset = self._file[table].create_dataset(name, (0, *row_shape), values.dtype, **options)
        dataset.attrs.update(_LABELS[name]._asdict())
        return dataset

    def append_rows(self, columns: Chunk, table: str = "/") -> None:
        """Append `columns`, which may be empty, to the group `table`, by default the particles."""
        for name, values in columns.items():
            if (table, name) not in self._datasets:
                self._datasets[table, name] = self._create_dataset(table, name, values)
            dataset = self._datasets[table, name]
            dataset.resize((start := len(dataset)) + len(values), axis=0)
            dataset[start:] = values
            if self._checksums is not None:
                self._checksums.update(dataset.name, values.astype(dataset.dtype, copy=False))

    def write_particles(self, particles: Iterable[Chunk]) -> int:
        """Write each chunk of `particles` while the next is computed, and return the row count."""
        row_count = 0
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self.append_rows, {})
            for chunk in rechunk_rows(particles, _WRITE_CHUNK_SIZE):
                future.result()
                future = executor.submit(self.append_rows, chunk)
                row_count += len(chunk["id"])
            future.result()
        return row_count


@contextmanager
def open_lightcone_writer(
    path: Path,
    region: Region,
    cosmology: Cosmology,
    attrs: dict[str, Any],
    overwrite: bool,
    fingerprint: str | None,
) -> Iterator[LightconeWriter]:
    """Yield a writer for the file `path`, which is created only if the block succeeds.

    Only a file with a `fingerprint` can be reused, so only that has a checksum.
    """
    attrs = {
        "kind": _KIND,
        "format_version": FORMAT_VERSION,
        "program_version": __version__,
        "cosmology": json.dumps(asdict(cosmology)),
        **region.to_attrs(cosmology),
        **attrs,
        **({} if fingerprint is None else {FINGERPRINT_ATTRIBUTE: fingerprint}),
    }
    with (
        write_file_atomically(path, overwrite=overwrite) as temporary_path,
        temporary_path.open("wb+") as stream,  # so that a full disk is one OSError
        h5py.File(stream, "w", track_order=True, rdcc_nbytes=0) as file,
    ):
        file.attrs.update(attrs)
        checksums = None if fingerprint is None else ColumnChecksums()
        writer = LightconeWriter(file, checksums)
        if isinstance(region.footprint, Mask):
            writer.append_rows({"ranges": region.footprint.ranges}, "mask")
            file["mask"].attrs["nside"] = region.footprint.nside
        yield writer
        if checksums is not None:
            file.attrs[CHECKSUM] = checksums.hexdigest()


def is_built_lightcone(path: Path) -> bool:
    """Return whether ``addgals lightcone`` wrote the file `path`."""
    if not path.is_file() or not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        return "format_version" in file.attrs and file.attrs.get("kind") == _KIND


def read_lightcone_header(path: Path) -> LightconeHeader:
    """Read the metadata of the lightcone file at `path`."""
    with open_hdf5(path) as file:
        validate_version(attrs := file.attrs)
        footprint: Footprint = (
            Mask(int(file["mask"].attrs["nside"]), np.asarray(file["mask/ranges"]))
            if "mask" in file
            else parse_footprint(attrs["footprint"])
        )
        near, far = attrs["distance_range"]
        return LightconeHeader(
            len(file["position"]),
            float(attrs["particle_mass"]),
            Cosmology(**json.loads(attrs["cosmology"])),
            Region(footprint, near, far, attrs["buffer"]),
            tuple(attrs["shell_edges"].tolist()),
            tuple(attrs["shell_redshifts"].tolist()),
            int(attrs["rotation_seed"]) if "rotation_seed" in attrs else None,
            attrs.get("mean_density"),
            float(attrs["simulation_box_size"]),
            attrs.get("mass_definition"),
        )
