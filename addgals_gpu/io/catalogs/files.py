"""Read and write catalogues by path: an HDF5, FITS or Parquet file, or a pixel directory."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from addgals_gpu import progress
from addgals_gpu.catalog import Catalog, ChunkedCatalog
from addgals_gpu.errors import InputError
from addgals_gpu.io.catalogs.formats import (
    SUFFIXES,
    is_catalog_file,
    open_catalog_file,
    write_chunks,
)
from addgals_gpu.io.files import PathLike, is_pixel_directory, write_file_atomically

_MAX_FITS_COLUMNS = 999

EXPORT_INDEX_FILE = "_addgals.yaml"
"""The file that identifies an exported directory. Parquet readers skip a leading underscore."""


def _reject_exported_directory(path: Path) -> None:
    """Raise `InputError` if ``addgals export`` wrote the directory `path`."""
    if path.is_dir() and (path / EXPORT_INDEX_FILE).is_file():
        raise InputError(
            f"{path} was written by addgals export for other programs, and is not an input; "
            "pass the catalogue from which it was exported"
        )


def is_catalog(path: Path) -> bool:
    """Return whether `path` is a catalogue file or a pixel directory that this program wrote.

    An exported directory raises `InputError`, since no reader accepts it.
    """
    _reject_exported_directory(path)
    return is_pixel_directory(path) if path.is_dir() else is_catalog_file(path)


def open_catalog(path: PathLike) -> ChunkedCatalog:
    """Open the catalogue file or pixel directory `path` without reading its rows."""
    if not (path := Path(path)).is_dir():
        return open_catalog_file(path)
    _reject_exported_directory(path)
    from addgals_gpu.io.catalogs.healpix_directory import open_pixel_directory  # slow to import

    return open_pixel_directory(path)


def read_catalog(path: PathLike) -> Catalog:
    """Read the HDF5, FITS or Parquet file, or the pixel directory, `path` that this program wrote.

    The format is detected from the contents. `read_galaxies` reads the tables of other programs.
    """
    return open_catalog(path).collect()


def validate_catalog_format(path: Path, catalog: Catalog | None = None) -> None:
    """Reject a `path` in a format that is not written, or that cannot store `catalog`."""
    if path.suffix.lower() in (".csv", ".tsv", ".txt", ".ecsv", ".npy", ".npz", ".json", ".gz"):
        raise InputError(f"{path}: catalogues are written as .h5, .fits or .parquet")
    file_format = SUFFIXES.get(path.suffix.lower(), "hdf5")
    for table in () if catalog is None else (catalog, *catalog.tables.values()):
        if file_format == "fits" and len(table.columns) > _MAX_FITS_COLUMNS:
            raise InputError(
                f"{path}: FITS stores up to {_MAX_FITS_COLUMNS} columns, not "
                f"{len(table.columns):,}; use .h5 or .parquet"
            )
        for name, values in table.columns.items():
            if file_format == "hdf5" and values.dtype.kind == "U":
                raise InputError(f"{path}: the column {name} is text; use .parquet, or bytes")


def get_protected_files(files: Sequence[Path], output: Path) -> Sequence[Path]:
    """Return the source `files` that `output` must not replace.

    A catalogue that is loaded may replace the one file that it was read from.
    """
    is_update = (
        len(files) == 1 and output.is_file() and files[0].exists() and output.samefile(files[0])
    )
    return () if is_update and is_catalog(output) else files


def write_catalog(catalog: Catalog, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `catalog` atomically to `path`: as FITS or Parquet by its suffix, otherwise as HDF5.

    An existing file is replaced only with `overwrite`.
    """
    validate_catalog_format(path := Path(path), catalog)
    inputs = get_protected_files(catalog.files, path)
    with (
        write_file_atomically(path, overwrite=overwrite, inputs=inputs) as temporary,
        progress.track_step("Writing"),
    ):
        write_chunks(ChunkedCatalog.from_catalog(catalog), temporary, path.suffix)


def format_csv(catalog: Catalog) -> str:
    """Return the one-dimensional columns of `catalog` as CSV text."""
    names = [name for name in catalog if catalog[name].ndim == 1]
    rows = zip(*(catalog[name].tolist() for name in names), strict=True)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(names)
    writer.writerows([f"{v:.7g}" if isinstance(v, float) else v for v in row] for row in rows)
    return text.getvalue()
