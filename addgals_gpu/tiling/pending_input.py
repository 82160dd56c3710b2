"""An input that a thread loads while the first tasks of a run, which do not require it, execute."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import NamedTuple

import numba

from addgals_gpu import progress


class LoadedInput[Value](NamedTuple):
    """A loaded `value`, the digests that complete the run's fingerprint, and its memory."""

    value: Value
    digests: dict[str, str]
    byte_count: int


class PendingInput[Value]:
    """The result of `load`, which runs in a thread and in the context variables of the caller.

    `title` is the progress step of a wait. The `callbacks` receive the result in the thread that
    runs the plan, before any task can use it.
    """

    def __init__(self, title: str, load: Callable[[], LoadedInput[Value]]) -> None:
        self.callbacks: list[Callable[[LoadedInput[Value]], object]] = []
        self._title, self._load, self._is_cancelled = title, load, threading.Event()
        self._future: Future[LoadedInput[Value]] | None = None

    def _raise_if_cancelled(self, unit_count: int = 0) -> None:
        if self._is_cancelled.is_set():
            raise CancelledError

    @contextmanager
    def _track_cancellable_step(self, name: str, total: int | None) -> Iterator[progress.Advance]:
        yield self._raise_if_cancelled

    def _run_load(self, thread_count: int) -> LoadedInput[Value]:
        numba.set_num_threads(thread_count)
        with progress.use_display(self._track_cancellable_step):
            return self._load()

    @contextmanager
    def start_loading(self) -> Iterator[None]:
        """Run `load` during the block. At its end, `load` stops at its next progress report."""
        with ThreadPoolExecutor(1) as pool:
            try:
                context, thread_count = copy_context(), numba.get_num_threads()
                self._future = pool.submit(context.run, self._run_load, thread_count)
                yield
            finally:
                self._is_cancelled.set()

    def poll_result(self) -> None:
        """If `load` has finished, raise its error or run the `callbacks`."""
        if self._future is not None and self._future.done():
            self.wait_for_result()

    def wait_for_result(self) -> Value:
        """Return the value from `load` after running the `callbacks` once, or raise its error."""
        assert self._future is not None
        if not self._future.done():
            with progress.track_step(self._title):
                self._future.result()
        result = self._future.result()
        while self.callbacks:
            self.callbacks.pop(0)(result)
        return result.value
