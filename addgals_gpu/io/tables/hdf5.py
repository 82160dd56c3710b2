"""Tables in HDF5: the datasets of a group, or one dataset of records."""

import importlib
import sys
from pathlib import Path
from typing import Any

import h5py

from addgals_gpu.errors import InputError
from addgals_gpu.io import hdf5_storage as storage
from addgals_gpu.io.files import open_hdf5
from addgals_gpu.io.tables.astropy_headers import parse_astropy_header
from addgals_gpu.io.tables.base import (
    TABLE_CHUNK_SIZE,
    IndexedChunks,
    Table,
    get_unit_attribute,
    iter_record_chunks,
    to_text,
)

_ASTROPY_HEADER_SUFFIX = ".__table_column_meta__"  # of the dataset with a table's YAML header
_MAX_HEADER_LINES = 1 << 21  # above the limit on a header's length


def _get_datasets(item: Any) -> dict[str, Any]:
    """Return the dataset that stores each column of a group or of a compound dataset."""
    if isinstance(item, h5py.Dataset):
        return dict.fromkeys(item.dtype.names or (), item) if item.ndim == 1 else {}
    return {
        name: member
        for name, member in (item.items() if isinstance(item, h5py.Group) else ())
        if isinstance(member, h5py.Dataset)
        and member.ndim
        and not member.dtype.names
        and not name.endswith(_ASTROPY_HEADER_SUFFIX)
    }


class Hdf5Table(Table):
    """The datasets of a group, or the fields of a compound dataset."""

    format = "an HDF5 table"

    def __init__(self, path: Path, item: Any, meta: dict[str, Any] | None = None) -> None:
        # Behind an external link, `item.name` is a path in the linked file.
        self._file_path, self._item = storage.get_file_path(item), item.name
        datasets, is_group = _get_datasets(item), isinstance(item, h5py.Group)
        columns = [
            (name, get_unit_attribute(d.attrs) if is_group else "") for name, d in datasets.items()
        ]
        # A broken link stays a column, so that reading it is an error and not a missing option.
        columns += [(name, "") for name in item if item.get(name) is None] if is_group else []
        super().__init__(path, columns, max(map(len, datasets.values()), default=0), meta)
        # One written column shows that the row count is real, which bounds the work.
        allow_fill = any(
            len(dataset) == self.row_count and storage.is_written(dataset)
            for dataset in datasets.values()
        )
        files = [path, self._file_path]
        self._errors: dict[int, str] = {}  # raised only if the column is requested
        for index, (name, _) in enumerate(columns):
            try:
                dataset = datasets[name] if name in datasets else storage.get_member(item, name)
                files += storage.validate_storage(dataset, allow_fill=allow_fill)
                # HDF5 admits one thread at a time, so plain numbers are read without it.
                if is_group and (column := storage.get_raw_column(dataset)):
                    self._raw_columns[index] = column
            except InputError as error:
                self._errors[index] = str(error)
        self.files = tuple(dict.fromkeys(files))
        self._uses_plugins = False  # it is hashed for a resume, so only pickled copies set it

    def __getstate__(self) -> dict[str, object]:
        """Make a worker process import hdf5plugin, if this process has."""
        return vars(self) | {"_uses_plugins": self._uses_plugins or "hdf5plugin" in sys.modules}

    def _read_columns(
        self, requested: dict[int, str], start: int, stop: int, chunk_size: int
    ) -> IndexedChunks:
        if self._uses_plugins:
            importlib.import_module("hdf5plugin")
        with open_hdf5(self._file_path) as file:
            for index in requested.keys() & self._errors.keys():
                raise InputError(self._errors[index])
            if missing := [path for path in self.files if not path.exists()]:
                raise InputError(f"{missing[0]} was removed after it was opened")
            item = file[self._item]
            is_group = isinstance(item, h5py.Group)
            names = {index: self._names[index] for index in requested}
            columns: dict[str, Any] = {}
            for index, name in names.items():
                dataset = storage.get_member(item, name) if is_group else item
                columns[name] = self._raw_columns.get(index, dataset)
                if dataset.chunks or dataset.is_virtual:  # small reads would decompress again
                    chunk_size = max(chunk_size, 2 * TABLE_CHUNK_SIZE)
            if is_group:
                yield from self._slice_columns(columns.get, requested, start, stop, chunk_size)
            else:
                yield from iter_record_chunks(item, names, start, stop, chunk_size)


def open_hdf5_table(path: Path, kind: str) -> Table:
    """Open the only table in `path`, or of several the one whose name contains `kind`."""
    with open_hdf5(path) as file:
        tables = [item for item in storage.iter_members(file) if _get_datasets(item)]
        for name in () if tables else file:
            storage.get_member(file, name)  # a broken link is the more likely cause
        tables = (
            [t for t in tables if kind and kind in t.name.lower()]
            or [t for t in tables if t == file]
            or tables
        )
        if len(tables) != 1:
            table_names = ", ".join(table.name for table in tables[:5]) or "none"
            raise InputError(f"expected one table, or one named {kind}s, but found {table_names}")
        owners = [file, *(file[name] for name in ("Header", "header") if name in file), tables[0]]
        table = Hdf5Table(path, tables[0], {k: v for o in owners for k, v in o.attrs.items()})
        if (yaml_lines := tables[0].file.get(tables[0].name + _ASTROPY_HEADER_SUFFIX)) is not None:
            header = parse_astropy_header(
                [to_text(line) for line in yaml_lines[:_MAX_HEADER_LINES]]
            )
            table.add_metadata(header.units, header.meta)
        return table
