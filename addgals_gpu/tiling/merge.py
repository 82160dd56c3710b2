"""Merge the sorted rows of many tiles into one catalogue, chunk by chunk."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from addgals_gpu.arrays import argsort_stable
from addgals_gpu.backend import HostArray
from addgals_gpu.tiling.checkpoints import CheckpointStore, Record, Segment, concatenate_arrays

_KEY_SAMPLES_PER_CHUNK = 8  # from each record, to choose the boundaries of the chunks
_BLOCK_ROWS = 1 << 14  # that stay in the CPU cache while all their fields are copied


def _view_row_bytes(values: HostArray) -> HostArray:
    """View each row of `values`, which is contiguous in itself, as one opaque item.

    NumPy copies those faster than strided vectors.
    """
    item_count = math.prod(values.shape[1:])
    return values.reshape(len(values), item_count).view(f"V{values.itemsize * item_count}")[:, 0]


def _iter_blocks(row_count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, row_count, _BLOCK_ROWS))


def pack_rows(columns: dict[str, HostArray], key: str) -> Record:
    """Return `columns`, which ascend in `key`, as a record in which a row range is one read."""
    dtype = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
    rows = np.empty(len(columns[key]), dtype)
    fields = [
        (_view_row_bytes(rows[name]), _view_row_bytes(np.ascontiguousarray(values)))
        for name, values in columns.items()
    ]
    for block in _iter_blocks(len(rows)):
        for target, source in fields:
            target[block] = source[block]
    return {"rows": rows, "key": columns[key], "count": np.array([len(rows)])}


def _unpack_rows(
    rows: HostArray, first_id: int, order: HostArray | None = None
) -> dict[str, HostArray]:
    """Return the columns of `rows`, or of ``rows[order]``, with ``id`` from `first_id`."""
    columns = {name: np.empty_like(rows[name], order="C") for name in rows.dtype.names or ()}
    buffer = np.empty(min(len(rows), _BLOCK_ROWS), rows.dtype)
    fields = [(_view_row_bytes(columns[name]), _view_row_bytes(buffer[name])) for name in columns]
    items, buffer_items = _view_row_bytes(rows), _view_row_bytes(buffer)
    order = np.arange(len(rows)) if order is None else order
    for block in _iter_blocks(len(rows)):
        count = len(indices := order[block])
        items.take(indices, out=buffer_items[:count], mode="clip")  # that mode is not buffered
        for target, source in fields:
            target[block] = source[:count]
    return {"id": np.arange(first_id, first_id + len(rows), dtype=np.int64)} | columns


def get_empty_columns(store: CheckpointStore, name: str) -> dict[str, HostArray]:
    """Return the columns, without rows, that `merge_records` yields for records like `name`."""
    return _unpack_rows(store.read_segments([(name, 0, 0)], "rows"), 0)


def merge_records(
    store: CheckpointStore,
    names: Sequence[str],
    key: str,
    chunk_size: int,
    first_id: int = 0,
    *,
    thread_count: int = 1,
) -> Iterator[dict[str, HostArray]]:
    """Yield the rows of the `pack_rows` records `names` in chunks of about `chunk_size` rows.

    Rows are ordered by `key` and then by record, and are numbered from `first_id` in ``id``.
    `thread_count` chunks are merged concurrently.
    """
    step = max(chunk_size // (_KEY_SAMPLES_PER_CHUNK * len(names)), 1)
    samples = concatenate_arrays(store.get(name, "key")[step - 1 :: step].copy() for name in names)
    bounds = np.append(np.sort(samples)[:: max(chunk_size // step, 1)][1:], np.inf)
    stops = np.array([np.searchsorted(store.get(name, "key"), bounds) for name in names]).T.tolist()

    def merge_segments(segments: list[Segment], first_id: int) -> dict[str, HostArray]:
        rows = store.read_segments(segments, "rows")
        order = argsort_stable(np.ascontiguousarray(rows[key])) if len(segments) > 1 else None
        return _unpack_rows(rows, first_id, order)

    pending: deque[Future[dict[str, HostArray]]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for first, last in zip([[0] * len(names), *stops], stops, strict=False):
            if segments := [(n, i, j) for n, i, j in zip(names, first, last, strict=True) if i < j]:
                pending.append(pool.submit(merge_segments, segments, first_id + sum(first)))
            if len(pending) == thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
