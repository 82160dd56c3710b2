"""Catalogues: columns with units and attributes, in memory or as a sequence of chunks."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from addgals_gpu import __version__
from addgals_gpu.arrays import convert_units, get_unit, validate_array
from addgals_gpu.backend import HostArray
from addgals_gpu.cosmology import Cosmology
from addgals_gpu.errors import InputError, prefix_errors

Chunk = dict[str, HostArray]
"""A range of rows of a table, as one array for each column name."""

DEFAULT_CHUNK_SIZE = 1 << 18  # rows


class Label(NamedTuple):
    """The unit and description of a column. In `unit`, h is H0 / (100 km/s/Mpc)."""

    unit: str
    description: str

    @property
    def astropy_unit(self) -> str:
        """The unit with h spelt ``littleh``, because astropy parses h as the hour."""
        return re.sub(r"\bh(?=\d?\b)", "littleh", self.unit)


LABELS: dict[str, Label] = {
    "id": Label("", "Unique number"),
    "position": Label("Mpc/h", "Comoving position: in [0, box_size), or from the observer"),
    "velocity": Label("km/s", "Peculiar velocity"),
    "mag_r": Label("mag", "Absolute AB magnitude M - 5 log h, in SDSS r shifted to z = 0.1"),
    "r_delta": Label("Mpc/h", "Comoving radius that encloses the mass M_delta"),
    "central": Label("", "Whether it is the central galaxy of a resolved host halo"),
    "halo_id": Label("", "ID of the host halo that it lies in, or -1"),
    "halo_mass": Label("Msun/h", "Mass of that halo, or 0"),
    "halo_radius": Label("Mpc/h", "Comoving radius of that halo, or 0"),
    "halo_distance": Label("Mpc/h", "Comoving distance to the centre of that halo, or -1"),
    "simulation": Label("", "Which of the joined lightcones it comes from, counting from 0"),
    "particle_id": Label("", "ID of its particle, or -1 for a central galaxy"),
    "sed_coeffs": Label(
        "Msun/h2", "Weights of kcorrect's five templates, whose sum is the spectrum at 10 pc"
    ),
    "g_r": Label("mag", "Rest-frame g - r, in SDSS bands shifted to z = 0.1"),
    "r_halo": Label("Mpc/h", "Comoving distance to the nearest massive host, which may be its own"),
    "ra": Label("deg", "Right ascension, in [0, 360)"),
    "dec": Label("deg", "Declination"),
    "redshift": Label("", "Cosmological redshift, from the distance alone"),
    "redshift_obs": Label("", "Observed redshift, with the peculiar velocity"),
}
# A survey fails to measure these for some galaxies, so a masked entry is NaN and not an error.
_MEASUREMENT_LABELS = {
    "ra_true": Label("deg", "Right ascension without lensing"),
    "dec_true": Label("deg", "Declination without lensing"),
    "kappa": Label("", "Convergence"),
    "gamma1": Label("", "Shear, not the reduced shear; positive along RA"),
    "gamma2": Label("", "Its second component; positive from south-east to north-west"),
    "magnification": Label("", "Lensed flux over unlensed flux"),
    "rotation": Label("rad", "Rotation of the image by lensing"),
    "gamma1_ia": Label("", "Intrinsic alignment, as a shear like gamma1"),
    "gamma2_ia": Label("", "Intrinsic alignment, as a shear like gamma2"),
    "size": Label("arcsec", "Half-light semi-major axis, after any lensing"),
    "e1": Label("", "Ellipticity (1 - q)/(1 + q) after any lensing; positive along RA"),
    "e2": Label("", "Its second component; positive from south-east to north-west"),
    "size_true": Label("arcsec", "Intrinsic half-light semi-major axis"),
    "e1_true": Label("", "e1 before lensing and intrinsic alignment"),
    "e2_true": Label("", "e2 before lensing and intrinsic alignment"),
    "sersic_index": Label("", "Index of the Sersic profile: 1 is an exponential disc"),
}
LABELS |= _MEASUREMENT_LABELS


@dataclass(frozen=True, eq=False)
class Catalog:
    """Columns of equal length. ``catalog["mag_r"]`` is a column, ``catalog[mask]`` a catalogue.

    `columns` maps names to arrays. A standard column that has a unit is converted, with the h of
    ``attrs["cosmology"]``, and must have no masked entry. In any other column the unit becomes
    the label, and a masked float becomes NaN.

    `attrs` contains any values that JSON can store, and `labels` the units and descriptions that
    differ from the standard ones. `tables` contains catalogues of other objects by name, and
    `files` the paths that the catalogue was read from.
    """

    columns: dict[str, HostArray]
    attrs: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, Label] = field(default_factory=dict)
    tables: dict[str, "Catalog"] = field(default_factory=dict)
    files: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        values = (*self.columns.values(), self.attrs.get("box_size"))
        if not set(map(type, values)) <= {np.ndarray, float, int, type(None)}:
            self._convert_units()
        validate_column_lengths(self.columns)

    def _convert_units(self) -> None:
        """Replace the columns and the box size by plain values in the units of their labels."""
        columns, labels, h = {}, dict(self.labels), get_h(self)
        for name, values in self.columns.items():
            is_labelled = name in labels or name in LABELS
            if not is_labelled and (unit := get_unit(values)) is not None:
                description = getattr(values, "description", None) or ""
                labels[name] = Label(str(unit).replace("littleh", "h"), description)
            allows_mask = not is_labelled or name in _MEASUREMENT_LABELS
            if allows_mask and np.ma.is_masked(values) and values.dtype.kind == "f":
                filled = np.where(np.ma.getmaskarray(values), np.nan, np.asarray(values))
                values = filled if (unit := get_unit(values)) is None else filled * unit
            target_unit = self.label(name).unit if is_labelled else None
            columns[name] = convert_units(values, name, target_unit, h)
        object.__setattr__(self, "columns", columns)
        object.__setattr__(self, "labels", labels)
        if get_unit(box_size := self.attrs.get("box_size")) is not None:
            box_size = float(convert_units(box_size, "box_size", "Mpc/h", h))
            object.__setattr__(self, "attrs", self.attrs | {"box_size": box_size})

    def __len__(self) -> int:
        return get_row_count(self.columns)

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    @overload
    def __getitem__(self, key: str) -> HostArray: ...
    @overload
    def __getitem__(self, key: HostArray | slice | list[str]) -> "Catalog": ...
    def __getitem__(self, key: str | HostArray | slice | list[str]) -> "HostArray | Catalog":
        if isinstance(key, list) and key and all(isinstance(name, str) for name in key):
            return replace(self, columns={name: self[name] for name in key})
        if not isinstance(key, str):
            if np.isscalar(key):
                raise InputError("index a catalogue by column names, a mask, a slice or an array")
            return replace(self, columns={name: self[name][key] for name in self})
        if key not in self.columns:
            raise KeyError(f"no column {key!r}; there are {', '.join(self)}")
        return self.columns[key]

    def __repr__(self) -> str:
        return f"<Catalog of {len(self):,} rows: {', '.join(self)}>"

    @property
    def source(self) -> str:
        """The name of the catalogue in messages: its first file, if it has one."""
        return str(self.files[0]) if self.files else "the catalogue"

    def label(self, name: str) -> Label:
        """Return the unit and description of the column `name`."""
        return self.labels.get(name) or LABELS.get(name, Label("", ""))

    def to_table(self) -> Any:
        """Return an astropy Table with units, in which h is ``littleh``."""
        from astropy import units
        from astropy.cosmology.units import littleh
        from astropy.table import Table

        table = Table(self.columns, meta=self.attrs)
        with units.add_enabled_units(littleh):
            for name in self:
                table[name].unit = self.label(name).astropy_unit or None
                table[name].description = self.label(name).description
        return table


def concatenate_chunks(chunks: Iterable[Chunk]) -> Chunk:
    """Return all rows of one or more `chunks` as one chunk."""
    first, *remaining = chunks = list(chunks)
    if not remaining:
        return first
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in first}


def rechunk_rows(chunks: Iterable[Chunk], chunk_size: int) -> Iterator[Chunk]:
    """Yield the rows of `chunks` in chunks of exactly `chunk_size` rows, except for the last."""
    pending: list[Chunk] = []
    pending_count = 0
    for chunk in chunks:
        row_count, start = get_row_count(chunk), 0
        while start < row_count:
            stop = min(start + chunk_size - pending_count, row_count)
            pending.append({name: values[start:stop] for name, values in chunk.items()})
            pending_count, start = pending_count + stop - start, stop
            if pending_count == chunk_size:
                yield concatenate_chunks(pending)
                pending, pending_count = [], 0
    if pending:
        yield concatenate_chunks(pending)


def slice_chunks(chunks: Iterable[Chunk], chunk_size: int) -> Iterator[Chunk]:
    """Yield the rows of `chunks` as non-empty views of at most `chunk_size` rows."""
    for chunk in chunks:
        for start in range(0, get_row_count(chunk), chunk_size):
            yield {name: values[start : start + chunk_size] for name, values in chunk.items()}


def _read_created_chunks(
    create_chunks: Callable[[], Iterable[Chunk]], columns: Sequence[str], chunk_size: int
) -> Iterator[Chunk]:
    chunks = ({name: chunk[name] for name in columns} for chunk in create_chunks())
    return slice_chunks(chunks, chunk_size)


class ChunkedCatalog(NamedTuple):
    """A catalogue that need not fit in memory, and whose rows can be iterated more than once."""

    schema: Catalog
    """A catalogue without rows, which has the column types, attributes, labels and tables."""
    row_count: int
    read_chunks: Callable[[Sequence[str], int], Iterator[Chunk]]
    """Implements `iter_chunks`, given the column names and the chunk size."""

    @classmethod
    def from_chunks(
        cls, schema: Catalog, row_count: int, create_chunks: Callable[[], Iterable[Chunk]]
    ) -> "ChunkedCatalog":
        """Wrap `create_chunks`, which is called once per iteration and yields all columns."""
        return cls(schema, row_count, partial(_read_created_chunks, create_chunks))

    @classmethod
    def from_catalog(cls, catalog: Catalog) -> "ChunkedCatalog":
        """Wrap the in-memory `catalog`, without copying its columns."""
        return cls.from_chunks(catalog[:0], len(catalog), partial(iter, [catalog.columns]))

    def iter_chunks(
        self, columns: Iterable[str] | None = None, chunk_size: int = DEFAULT_CHUNK_SIZE
    ) -> Iterator[Chunk]:
        """Yield the `columns`, by default all, in non-empty chunks of up to `chunk_size` rows."""
        return self.read_chunks(list(self.schema if columns is None else columns), chunk_size)

    def enumerate_chunks(
        self, columns: Iterable[str] | None = None, chunk_size: int = DEFAULT_CHUNK_SIZE
    ) -> Iterator[tuple[slice, Chunk]]:
        """Yield each chunk of `iter_chunks` with the slice of rows that it contains."""
        stop = 0
        for chunk in self.iter_chunks(columns, chunk_size):
            start, stop = stop, stop + get_row_count(chunk)
            yield slice(start, stop), chunk
        assert stop == self.row_count, f"read {stop} rows, expected {self.row_count}"

    def map_chunks(self, schema: Catalog, function: Callable[[Chunk], Chunk]) -> "ChunkedCatalog":
        """Return a catalogue with `schema`, whose chunks `function` computes from all columns."""

        def read_chunks(columns: Sequence[str], chunk_size: int) -> Iterator[Chunk]:
            for chunk in map(function, self.iter_chunks(chunk_size=chunk_size)):
                yield {name: chunk[name] for name in columns}

        return ChunkedCatalog(schema, self.row_count, read_chunks)

    def report_progress(self, advance: Callable[[int], None]) -> "ChunkedCatalog":
        """Return a catalogue that calls `advance` with the row count of each consumed chunk."""

        def read_chunks(columns: Sequence[str], chunk_size: int) -> Iterator[Chunk]:
            for rows, chunk in self.enumerate_chunks(columns, chunk_size):
                yield chunk
                advance(rows.stop - rows.start)

        return self._replace(read_chunks=read_chunks)

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the column `name` with all its rows."""
        return self.row_count, *self.schema[name].shape[1:]

    def collect(self) -> Catalog:
        """Read all rows into memory."""
        schema = self.schema
        columns = {name: np.empty_like(schema[name], shape=self.get_shape(name)) for name in schema}
        for rows, chunk in self.enumerate_chunks(chunk_size=max(self.row_count, 1)):
            if rows == slice(0, self.row_count):
                return replace(schema, columns={name: chunk[name] for name in schema})
            for name, column in columns.items():
                column[rows] = chunk[name]
        return replace(schema, columns=columns)


def get_row_count(chunk: Chunk) -> int:
    """Return the number of rows in `chunk`."""
    return len(next(iter(chunk.values())))


def validate_column_lengths(columns: dict[str, Any]) -> int:
    """Return the common length of `columns`, or raise `InputError` if there is none."""
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise InputError(f"a catalogue needs columns of one length, not {lengths}")
    return max(lengths.values())


def get_record_dtype(catalog: Catalog) -> np.dtype[np.void]:
    """Return a structured dtype with the names, types and row shapes of the columns."""
    return np.dtype([(name, catalog[name].dtype, catalog[name].shape[1:]) for name in catalog])


def get_h(catalog: Catalog) -> float | None:
    """Return the h of ``attrs["cosmology"]``, or None if the catalogue has no cosmology."""
    cosmology = catalog.attrs.get("cosmology")
    return cosmology.get("h") if isinstance(cosmology, dict) else getattr(cosmology, "h", None)


def create_snapshot_attrs(
    kind: str, box_size: float, redshift: float, cosmology: Cosmology
) -> dict[str, Any]:
    """Return the attributes that all catalogues of a snapshot have. `box_size` is in Mpc/h."""
    return {
        "kind": kind,
        "program_version": __version__,
        "box_size": box_size,
        "redshift": redshift,
        "cosmology": asdict(cosmology),
    }


def get_cosmology(catalog: Catalog) -> Cosmology:
    """Return the cosmology in the attributes of `catalog`, which must state one."""
    if "cosmology" not in catalog.attrs:
        raise InputError(
            f"{catalog.source} states no cosmology; pass --cosmology, like Om0=0.3,h=0.7"
        )
    return Cosmology(**catalog.attrs["cosmology"])


def require_columns(catalog: Catalog, *names: str, suggestion: str = "") -> None:
    """Raise `InputError`, with any `suggestion`, if `catalog` lacks one of the columns `names`."""
    if missing := [name for name in names if name not in catalog.columns]:
        suggestion = suggestion or f"it has {', '.join(catalog)}"
        raise InputError(f"{catalog.source} has no column {missing[0]}; {suggestion}")


def require_column(catalog: Catalog, name: str) -> HostArray:
    """Return the column `name` of `catalog`, which must exist and be finite."""
    require_columns(catalog, name)
    with prefix_errors(catalog.source):
        values = catalog[[name]][name]  # converts a column that was assigned after construction
        if values.dtype.kind == "f" or name == "position":
            validate_array(values, name, vectors=name in ("position", "velocity"))
    return values


def require_attribute(catalog: Catalog, name: str) -> Any:
    """Return the attribute `name` of `catalog`, which must exist."""
    if name in catalog.attrs:
        return catalog.attrs[name]
    if "footprint" in catalog.attrs:
        raise InputError(f"{catalog.source} is a lightcone, but this takes only periodic boxes")
    has_option = name in ("box_size", "redshift", "cosmology")
    suggestion = f"; pass --{name.replace('_', '-')}" if has_option else ""
    raise InputError(f"{catalog.source} does not state its {name}{suggestion}")


def get_complete_range(catalog: Catalog, name: str) -> tuple[float, float]:
    """Return the range of the column `name` in which `catalog` declares itself complete."""
    low, high = catalog.attrs.get("selection", {}).get(name, (None, None))
    if name == "mag_r" and high is None:
        high = catalog.attrs.get("settings", {}).get("mag_limit")
    return -math.inf if low is None else low, math.inf if high is None else high


def get_magnitude_limit(catalog: Catalog) -> float:
    """Return the limit in ``mag_r`` that `catalog` declares, or infinity."""
    return get_complete_range(catalog, "mag_r")[1]


def narrow_complete_range(
    catalog: Catalog, name: str, low: float | None, high: float | None
) -> Catalog:
    """Return the same rows, declared complete in the column `name` only from `low` to `high`."""
    old_low, old_high = get_complete_range(catalog, name)
    bounds = (
        old_low if low is None else max(old_low, low),
        old_high if high is None else min(old_high, high),
    )
    selection = catalog.attrs.get("selection", {}) | {
        name: [float(bound) if math.isfinite(bound) else None for bound in bounds]
    }
    return replace(catalog, attrs=catalog.attrs | {"selection": selection})
