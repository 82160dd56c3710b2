"""Checkpoints: the results of tasks, as named records of arrays in a work directory.

A work directory is locked by one run. Its manifest stores that run's fingerprint, so that a later
run resumes from the records only if it would compute the same ones.
"""

import hashlib
import json
import logging
import math
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from addgals_gpu import progress
from addgals_gpu.backend import CPU_BACKEND, Array, Backend, HostArray, get_array_module, to_host
from addgals_gpu.errors import InputError, prefix_errors
from addgals_gpu.tiling.pending_input import PendingInput

Record = dict[str, Array]

Segment = tuple[str, int, int]
"""The name of a record, and the start and stop of a range of its rows."""

RECORD_SUFFIX = ".addgals"
"""The suffix of every file that a `DiskStore` writes."""

OUTPUT_RECORD = "delivered"
"""The record that identifies the finished output. It is removed after all others."""

_MANIFEST = "addgals-run.json"
_BLOCK_BYTES, _VERIFIED_BYTES = 1 << 15, 1 << 22
_VERIFYING_THREADS = 4
_CRC = np.dtype("<u4")
_CORRUPT_MESSAGE = "this scratch file is damaged; run the command again, which recomputes it"

_log = logging.getLogger(__name__)


class CheckpointStore(Protocol):
    """Records by name, each stored atomically. Callers must not modify the returned arrays."""

    def __contains__(self, name: str) -> bool: ...

    def put(self, name: str, record: Record, *, is_checkpoint: bool = True) -> None:
        """Store a `record` of host or device arrays. If `is_checkpoint`, a resume will find it."""

    def get(self, name: str, column: str) -> Array:
        """Return one array of the record `name`. It may be on the host or on any GPU."""

    def read_segments(
        self, segments: Sequence[Segment], column: str, backend: Backend = CPU_BACKEND
    ) -> Array:
        """Return the concatenated rows of `column` in `segments`, as an array of `backend`."""

    def release(self, names: Iterable[str]) -> None:
        """Free the memory of the records `names`, which are not read again."""

    def delete(self, names: Iterable[str]) -> None:
        """Free the memory and the disk space of the records `names`, if they exist."""


def concatenate_arrays(arrays: Iterable[Array]) -> Array:
    """Concatenate host or device `arrays`, without a copy if only one of them has rows."""
    arrays = list(arrays)
    non_empty = [array for array in arrays if len(array)] or arrays[:1]
    xp = get_array_module(non_empty[0])
    return non_empty[0] if len(non_empty) == 1 else xp.concatenate(non_empty)


@dataclass(frozen=True)
class DiskStore:
    """A `CheckpointStore` with one file per record.

    A file has a line with a CRC-32 and the layout as JSON, then each array's bytes and checksums.
    The checksums are the array's running CRC-32 at every block boundary, so any range of blocks is
    verified from two of them, in one call.

    HDF5 is not used, because its library serializes threads and can crash when the disk is full.
    """

    directory: Path

    def _get_path(self, name: str) -> Path:
        return self.directory / (name + RECORD_SUFFIX)

    def __contains__(self, name: str) -> bool:
        return self._get_path(name).exists()

    def put(self, name: str, record: Record, *, is_checkpoint: bool = True) -> None:
        """Write `record`. If `is_checkpoint`, it is flushed to survive a crash of the machine."""
        record = {column: to_host(array) for column, array in record.items()}
        layout, offset = {}, 0
        for column, array in record.items():
            layout[column] = dtype_to_descr(array.dtype), array.shape, offset
            offset += array.nbytes + _CRC.itemsize * (_count_blocks(array.nbytes) + 1)
        temporary = self._get_path(f"{uuid.uuid4().hex}.part")
        with prefix_errors(f"cannot write to {self.directory}", OSError):
            try:
                with temporary.open("wb") as file:
                    file.write(_format_header(name, json.dumps(layout).encode()))
                    for array in record.values():
                        file.write(data := _view_bytes(np.ascontiguousarray(array)))
                        file.write(_compute_running_crcs(data).data)
                    if is_checkpoint:
                        file.flush()
                        os.fsync(file.fileno())
                temporary.replace(self._get_path(name))
            finally:
                temporary.unlink(missing_ok=True)

    def get(self, name: str, column: str) -> HostArray:
        """Read one array of the record `name`."""
        return self._read_rows(name, column, 0, None)

    def read_segments(
        self, segments: Sequence[Segment], column: str, backend: Backend = CPU_BACKEND
    ) -> Array:
        """Read the concatenated rows of `column` in `segments`, as an array of `backend`."""
        chunks = (self._read_rows(name, column, i, j) for name, i, j in segments)
        return concatenate_arrays(map(backend.asarray, chunks))

    def release(self, names: Iterable[str]) -> None:
        """Do nothing: the files remain for a resume."""

    def delete(self, names: Iterable[str]) -> None:
        """Remove the files of the records `names`."""
        with prefix_errors(f"cannot write to {self.directory}", OSError):
            _remove_files(map(self._get_path, names))

    def is_intact(self, name: str) -> bool:
        """Return whether the record `name` exists and all its bytes match their checksums."""
        try:
            with self._get_path(name).open("rb") as file:
                for extent in _read_header(file, name).values():
                    for start in range(0, extent.byte_count, _VERIFIED_BYTES):
                        stop = min(start + _VERIFIED_BYTES, extent.byte_count)
                        _read_verified(file, extent, start, stop, all_crcs=True)
        except (InputError, FileNotFoundError, NotADirectoryError):
            return False
        return True

    def _read_rows(self, name: str, column: str, start: int, stop: int | None) -> HostArray:
        path = self._get_path(name)
        with prefix_errors(path, OSError), path.open("rb") as file:
            dtype, shape, _ = extent = _read_header(file, name)[column]
            if stop is None:
                return _read_verified(file, extent, 0, extent.byte_count).view(dtype).reshape(shape)
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            data = _read_verified(file, extent, start * row_bytes, stop * row_bytes)
        return data.view(dtype).reshape(stop - start, *shape[1:])


class _Extent(NamedTuple):
    """The location of one array in a record's file."""

    dtype: np.dtype[Any]
    shape: list[int]
    file_offset: int

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _count_blocks(byte_count: int) -> int:
    return -(-byte_count // _BLOCK_BYTES)


def _compute_running_crcs(data: memoryview, initial: int = 0) -> HostArray:
    blocks = (data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES))
    crcs = accumulate(blocks, lambda crc, block: zlib.crc32(block, crc), initial=initial)
    return np.fromiter(crcs, _CRC)


def _format_header(name: str, layout: bytes) -> bytes:
    """Return the header line. Its checksum covers `name`, so that a renamed file is detected."""
    return b"%08x %s\n" % (zlib.crc32(name.encode() + layout), layout)


def _read_header(file: IO[bytes], name: str) -> dict[str, _Extent]:
    line = file.readline(1 << 20)
    if line != _format_header(name, layout := line[9:-1]):
        raise InputError(_CORRUPT_MESSAGE)
    return {
        column: _Extent(descr_to_dtype(description), shape, len(line) + offset)
        for column, (description, shape, offset) in json.loads(layout).items()
    }


def _read_verified(
    file: IO[bytes], extent: _Extent, start: int, stop: int, *, all_crcs: bool = False
) -> HostArray:
    """Return the bytes from `start` to `stop` of an array, after verifying their blocks.

    `all_crcs` also verifies the checksums between the first and the last, which other reads use.
    """
    if start == stop:
        return np.empty(0, np.uint8)
    first_block, last_block = start // _BLOCK_BYTES, _count_blocks(stop)
    origin = first_block * _BLOCK_BYTES
    buffer = np.empty(min(last_block * _BLOCK_BYTES, extent.byte_count) - origin, np.uint8)
    crcs = np.empty(last_block - first_block + 1, _CRC)
    for array, offset in (buffer, origin), (crcs, extent.byte_count + first_block * _CRC.itemsize):
        file.seek(extent.file_offset + offset)
        if file.readinto(_view_bytes(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise InputError(_CORRUPT_MESSAGE)
    if all_crcs:
        is_valid = np.array_equal(_compute_running_crcs(buffer.data, int(crcs[0])), crcs)
    else:
        is_valid = zlib.crc32(buffer.data, int(crcs[0])) == crcs[-1]
    if not is_valid:
        raise InputError(_CORRUPT_MESSAGE)
    data = buffer[start - origin : stop - origin]
    return data.copy() if len(data) < _BLOCK_BYTES else data  # a view would retain whole blocks


def _view_bytes(array: HostArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def compute_digest(value: Any) -> str:
    """Return a short hash of `value`, recursing into its arrays, containers and attributes."""
    state = hashlib.sha256()

    def hash_item(item: Any) -> None:
        if isinstance(item, PurePath):  # a file is identified by the data that was read from it
            return
        state.update(type(item).__name__.encode())
        if isinstance(item, np.ndarray):
            state.update(f"{item.dtype}{item.shape}".encode())
            state.update(_view_bytes(np.ascontiguousarray(item)))
        elif isinstance(item, dict):
            hash_item(sorted(item.items()))
        elif isinstance(item, tuple | list):
            for element in item:
                hash_item(element)
        elif hasattr(item, "__dict__"):
            hash_item(vars(item))
        else:
            state.update(repr(item).encode())

    hash_item(value)
    return state.hexdigest()[:16]


def compute_file_digest(files: Iterable[Path]) -> str:
    """Return a hash of the names, sizes and modification times of `files`."""
    metadata = []
    for path in files:
        with prefix_errors(path, OSError):
            metadata.append((path.name, path.stat().st_size, path.stat().st_mtime_ns))
    return compute_digest(metadata)


def validate_unchanged_files(files: Sequence[Path], digest: str) -> None:
    """Raise `InputError` unless `compute_file_digest` of `files` is still `digest`."""
    if compute_file_digest(files) != digest:
        raise InputError(f"{files[0]} or another input file changed during the run")


def _list_record_files(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"*{RECORD_SUFFIX}"), key=lambda path: path.stem == OUTPUT_RECORD)


def _remove_files(files: Iterable[Path]) -> None:
    for path in files:
        path.unlink(missing_ok=True)


def is_work_directory(directory: Path) -> bool:
    """Return whether `directory` belongs to a run that is in progress or was interrupted."""
    return (directory / _MANIFEST).exists()


def count_record_bytes(directory: Path) -> int:
    """Return the total size of the records in `directory`."""
    return sum(path.stat().st_size for path in _list_record_files(directory))


@contextmanager
def _lock_manifest(directory: Path) -> Iterator[IO[str]]:
    """Open the manifest with an exclusive lock, which the system releases if the process dies."""
    import fcntl

    with prefix_errors(f"cannot use the work directory {directory}", OSError):
        directory.mkdir(exist_ok=True)
        if not is_work_directory(directory) and any(directory.iterdir()):
            raise InputError("other files are in it; move them, or choose another --scratch")
        file = (directory / _MANIFEST).open("a+", encoding="utf-8")
    with file:
        with prefix_errors(f"cannot lock the work directory {directory}", OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError("another run is using it") from None
        yield file


def _remove_corrupt_records(directory: Path) -> None:
    """Remove the records that fail their checksums, so that their tasks run again."""
    paths = _list_record_files(directory)
    with (
        prefix_errors(f"cannot verify the work in {directory}", OSError),
        progress.track_step("Verifying finished work", len(paths)) as advance,
        ThreadPoolExecutor(_VERIFYING_THREADS) as pool,
    ):
        results = pool.map(DiskStore(directory).is_intact, [path.stem for path in paths])
        for path, is_intact in zip(paths, results, strict=True):
            if not is_intact:
                _log.warning("%s fails its checksum, and is recomputed", path)
                path.unlink(missing_ok=True)
            advance(1)


def _is_manifest_empty(manifest: IO[str]) -> bool:
    """Return whether `manifest` has no fingerprint, so that no record can be resumed."""
    return not os.fstat(manifest.fileno()).st_size


def _write_manifest(directory: Path, manifest: IO[str], fingerprint: dict[str, str]) -> None:
    with prefix_errors(f"cannot write to {directory}", OSError):
        os.write(manifest.fileno(), json.dumps(fingerprint, indent=1).encode())
        os.fsync(manifest.fileno())


def _initialize_work_directory(
    directory: Path,
    manifest: IO[str],
    fingerprint: dict[str, str],
    restart: bool,
    pending_input: PendingInput[Any] | None,
) -> None:
    """Write `fingerprint` to the `manifest`, or compare the two if there are records to resume."""
    _remove_files(directory.glob(f"*.part{RECORD_SUFFIX}"))
    if restart or _is_manifest_empty(manifest):
        _remove_files(_list_record_files(directory))
    if _list_record_files(directory):
        manifest.seek(0)
        stored = {}
        with suppress(ValueError):
            stored = json.load(manifest)
        if changed := [k for k in fingerprint | stored if stored.get(k) != fingerprint.get(k)]:
            raise InputError(
                f"{directory} contains unfinished work that differs in: {', '.join(changed)}. "
                "Undo the change to resume, or pass --restart to discard that work"
            )
        _log.info("Resuming the work in %s", directory)
        _remove_corrupt_records(directory)
        return
    with prefix_errors(f"cannot write to {directory}", OSError):
        manifest.truncate(0)
    if pending_input is None:
        _write_manifest(directory, manifest, fingerprint)
    else:
        pending_input.callbacks.append(
            lambda loaded: _write_manifest(directory, manifest, fingerprint | loaded.digests)
        )


@contextmanager
def open_work_directory(
    directory: Path,
    fingerprint: dict[str, str],
    *,
    restart: bool,
    pending_input: PendingInput[Any] | None = None,
) -> Iterator[DiskStore]:
    """Lock `directory`, and yield a store that contains only records of this `fingerprint`.

    `fingerprint` maps the names of settings and inputs to their hashes. `restart` discards earlier
    records. The directory is removed at the end, unless the block fails and there are records.
    The digests of a `pending_input` complete `fingerprint`. Until then, no record is resumable.
    """
    with _lock_manifest(directory) as manifest:
        try:
            _initialize_work_directory(directory, manifest, fingerprint, restart, pending_input)
            yield DiskStore(directory)
            _remove_files(_list_record_files(directory))
        finally:
            if _is_manifest_empty(manifest):
                _remove_files(_list_record_files(directory))
            if not _list_record_files(directory):
                (directory / _MANIFEST).unlink(missing_ok=True)
                manifest.close()  # NFS leaves a placeholder for a deleted file that is still open
                with suppress(OSError):  # the directory contains the user's files
                    directory.rmdir()
