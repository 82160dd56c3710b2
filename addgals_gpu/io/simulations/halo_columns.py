"""Collect the chunks of a halo list into columns, optionally without its subhalos.

No step stores more than one column twice, so the peak memory is close to the size of the result.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from addgals_gpu import progress
from addgals_gpu.backend import HostArray
from addgals_gpu.catalog import Chunk
from addgals_gpu.errors import InputError
from addgals_gpu.halos.catalogs import COLUMN_FIELDS
from addgals_gpu.halos.masses import find_host_rows
from addgals_gpu.io.simulations.metadata import MIN_SAMPLE_COUNT
from addgals_gpu.simulation import Halos

_NO_PARENT_IDS = 0, 2**32 - 1  # AHF's value, and -1 in an unsigned column
_EPOCH_COLUMNS = "level", "redshift", "scale", "snapshot"
# The leading rows that retain their subhalos, so that a short list has enough for its validation.
_UNFILTERED_ROW_COUNT = 1 << 16
_MOVED_ROW_COUNT = 1 << 14


def _has_no_parent(columns: Chunk) -> HostArray:
    """Return whether each halo has no parent, or is its own parent."""
    return (columns["pid"] < 0) | (columns["pid"] == columns["id"])


def _get_host_flags(columns: Chunk) -> HostArray | None:
    return _has_no_parent(columns) if "pid" in columns else columns.get("is_host")


def normalize_parent_ids(columns: Chunk) -> None:
    """Replace other values for "no parent" in `columns` with -1, and reject a lack of hosts."""
    if "pid" in columns and not (columns["pid"] < 0).any():
        sentinels = [value for value in _NO_PARENT_IDS if value not in columns["id"]]
        columns["pid"] = np.where(np.isin(columns["pid"], sentinels), -1, columns["pid"])
    flags = _get_host_flags(columns)
    if flags is None or len(flags) < MIN_SAMPLE_COUNT:
        return
    if (host_count := np.count_nonzero(flags)) <= 1:
        raise InputError(
            f"only {host_count} of {len(flags):,} halos is a host, whose pid must be -1, or whose "
            "is_host must be true"
        )


def get_halo_arrays(columns: Chunk) -> dict[str, Any]:
    """Return the array arguments of `Halos` from the quantities in `columns`."""
    arrays = {name: columns.get(name) for name in COLUMN_FIELDS}
    return arrays | {"is_host": _get_host_flags(columns)}


def get_array_fields(halos: Halos) -> Chunk:
    """Return the arrays of `halos` by field name, without its properties."""
    return {name: v for name in COLUMN_FIELDS if (v := getattr(halos, name)) is not None}


def _drop_subhalos(chunk: Chunk, first_row: int, source: str) -> Chunk:
    """Return the rows of `chunk` that may be hosts."""
    for name in "mass", "radius":
        if name in chunk and (is_negative := chunk[name] < 0).any():
            raise InputError(
                f"{source}: {name} is negative in row {first_row + is_negative.argmax()}"
            )
    if (flags := _get_host_flags(chunk)) is None:
        return chunk
    is_retained = flags != 0
    if is_retained.all():
        return chunk
    is_retained[: max(_UNFILTERED_ROW_COUNT - first_row, 0)] = True
    if "pid" in chunk:  # whether these values mean "no parent" depends on the IDs of all rows
        for value in _NO_PARENT_IDS:
            is_retained |= (chunk["pid"] == value) | (chunk["id"] == value)
    rows = np.flatnonzero(is_retained)
    return {name: values.take(rows, axis=0) for name, values in chunk.items()}


class _GrowingArray:
    """An array that grows by reallocation, which remaps large blocks instead of copying them."""

    def __init__(self, empty: HostArray) -> None:
        self._buffer, self._row_count = empty.copy(), 0

    def _resize(self, row_count: int) -> None:
        self._buffer.flags.writeable = False  # otherwise NumPy zeroes the new rows, under the GIL
        self._buffer.resize((row_count, *self._buffer.shape[1:]), refcheck=False)
        self._buffer.flags.writeable = True

    def append_rows(self, values: HostArray) -> None:
        """Append `values`, whose dtype may be wider than that of the earlier rows."""
        start, stop = self._row_count, self._row_count + len(values)
        dtype = np.result_type(self._buffer, values) if start else values.dtype
        self._buffer = self._buffer.astype(dtype, copy=False)
        if stop > len(self._buffer):
            self._resize(stop + stop // 32)
        self._buffer[start:stop], self._row_count = values, stop

    def finalize_array(self) -> HostArray:
        """Return all rows. No more may be appended."""
        self._resize(self._row_count)
        return self._buffer


def concatenate_in_place(chunks: Iterable[Chunk], empty: Chunk) -> Chunk:
    """Concatenate `chunks` without storing them. If there are none, return the columns `empty`."""
    arrays: dict[str, _GrowingArray] = {}
    for chunk in chunks:
        arrays = arrays or {name: _GrowingArray(values[:0]) for name, values in chunk.items()}
        for name, values in chunk.items():
            arrays[name].append_rows(values)
    return {name: array.finalize_array() for name, array in arrays.items()} or empty


def _replace_parent_ids(chunk: Chunk) -> Chunk:
    """Return `chunk` with ``is_host`` in place of ``pid``."""
    columns = {name: values for name, values in chunk.items() if name != "pid"}
    return columns | {"is_host": _has_no_parent(chunk)}


def collect_columns(
    chunks: Iterable[Chunk],
    empty: Chunk,
    source: str,
    *,
    hosts_only: bool = False,
    precise_velocities: bool = False,
) -> Chunk:
    """Concatenate the `chunks` of a halo list, which have the columns of `empty`, into new arrays.

    A column that describes the epoch contains only the distinct values of each chunk. With
    `hosts_only`, most subhalos are omitted, and `compact_hosts` removes the remaining ones.
    Velocities become float32, as in a catalogue, unless `precise_velocities` is true.
    """

    def iter_reduced_chunks(advance: progress.Advance) -> Iterator[Chunk]:
        row, has_negative_pid = 0, False
        for chunk in filter(lambda chunk: len(chunk["mass"]), chunks):
            # A negative value shows that no other means "no parent", so a flag is sufficient.
            has_negative_pid |= not row and "pid" in chunk and bool((chunk["pid"] < 0).any())
            columns = _replace_parent_ids(chunk) if has_negative_pid else chunk
            if "velocity" in chunk and not precise_velocities:
                columns = columns | {"velocity": chunk["velocity"].astype(np.float32, copy=False)}
            epoch = {name: np.unique(chunk[name]) for name in _EPOCH_COLUMNS if name in chunk}
            yield (_drop_subhalos(columns, row, source) if hosts_only else columns) | epoch
            row += len(chunk["mass"])
            advance(len(chunk["mass"]))

    with progress.track_step("Reading halos") as advance:
        return concatenate_in_place(iter_reduced_chunks(advance), empty)


def compact_hosts(halos: Halos) -> Halos:
    """Return the hosts of `halos` by ID, in the arrays of `halos`, which are overwritten.

    If the hosts are not known, `halos` is returned unchanged.
    """
    if halos.is_host is None or (rows := find_host_rows(halos.id, halos.is_host)) is None:
        return halos
    arrays: dict[str, Any] = get_array_fields(halos)
    is_ascending = (rows[1:] > rows[:-1]).all()
    for values in arrays.values():
        if is_ascending:  # no chunk overwrites a row that a later one reads
            for start in range(0, len(rows), _MOVED_ROW_COUNT):
                selected = rows[start : start + _MOVED_ROW_COUNT]
                values[start : start + len(selected)] = values.take(selected, axis=0)
        else:
            for component in np.atleast_2d(values.T):
                component[: len(rows)] = component[rows]
    return replace(halos, **{name: values[: len(rows)] for name, values in arrays.items()})
