"""One worker's own process, on loky. Imported only by a run that has such a stage.

A process to each worker means that a crash takes exactly one item with it, and that the function
is sent only once. Large arrays come back in a block of shared memory that the *parent* makes,
reuses and removes, so it is released however the child ends.
"""

from __future__ import annotations

import io
import marshal
import multiprocessing
import pickle
import random
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from multiprocessing.shared_memory import SharedMemory
from types import CodeType
from typing import Any, Self

import cloudpickle  # type: ignore[import-untyped]
import loky

from chankit._core.futures import latch_of
from chankit.pipeline import child


class Process:
    """Calls `fn` in a process that starts on entering, and is killed on leaving."""

    def __init__(self, fn: Callable[[Any], Any], end: Callable[[BaseException], None]) -> None:
        self._fn, self._end = fn, end
        self._lifeline: Any = ()
        self._pool: Any = None
        self._loading: Any = None
        self._block: SharedMemory | None = None

    def __enter__(self) -> Self:
        _open[self] = self._end, threading.current_thread()
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._kill()
        self._release()
        del _open[self]

    def __call__(self, item: Any) -> Any:
        if self._pool is None:
            self._start()
        if self._loading is not None:
            loading, self._loading = self._loading, None
            try:
                self._answer(loading)
            except Exception:
                self._kill()
                raise
        name = self._block and self._block.name
        pickled, sizes = self._answer(self._submit(child.call, cloudpickle.dumps(item), name))
        if not sizes:
            return pickle.loads(pickled)
        if self._block is None or self._block.size < sum(sizes):
            self._release()
            self._block = SharedMemory(create=True, size=sum(sizes) * 5 // 4)
            self._answer(self._submit(child.store, self._block.name))
        return pickle.loads(
            pickled, buffers=[bytearray(part) for part in child.parts(self._block, sizes)]
        )

    def _start(self) -> None:
        stream = io.BytesIO()
        _Pickler(stream).dump(self._fn)
        self._lifeline = multiprocessing.Pipe(duplex=False)
        self._pool = loky.ProcessPoolExecutor(
            max_workers=1, initializer=child.follow_parent, initargs=self._lifeline[:1]
        )
        self._loading = self._submit(child.load, stream.getvalue())
        # These hooks run before `atexit`'s, last first, and loky adds its own with every pool.
        threading._register_atexit(_stop_open)  # type: ignore[attr-defined]

    def _submit(self, job: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._pool.submit(child.guarded, job, *args)
        except BrokenExecutor:  # it died while idle
            self._kill()
            raise

    def _answer(self, future: Any) -> Any:
        latch_of(future, "a worker process").wait()
        try:
            answer = future.result()
        except BrokenExecutor:
            self._kill()
            raise
        if isinstance(answer, child.Raised):
            raise answer.rebuilt()
        return answer

    def _kill(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(wait=True, kill_workers=True)
        for connection in self._lifeline:
            connection.close()

    def _release(self) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.unlink()
            block.close()


_open: dict[Process, tuple[Callable[[BaseException], None], threading.Thread]] = {}


def _stop_open() -> None:
    """A program may end without leaving a run, and loky's own hook would wait for its calls."""
    for end, thread in _open.copy().values():
        # With an error, since a thread that outlives the main one may be reading the run.
        end(RuntimeError("worker processes cannot outlive the program's main thread"))
        thread.join()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives each process its own offspring of any random generator that the function holds."""

    def reducer_override(self, obj: Any) -> Any:
        kind, numpy = type(obj), sys.modules.get("numpy.random")
        if kind is CodeType:  # cloudpickle would leave out the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if kind is random.Random:
            return kind, (obj.getrandbits(128),)
        if numpy and kind is numpy.RandomState:
            return kind, (obj.randint(2**31, size=4),)
        if numpy and kind is numpy.Generator:
            return kind, (type(obj.bit_generator)(obj.integers(2**63, size=2)),)
        return super().reducer_override(obj)
