"""What runs in a worker process, and the answers that it sends to its parent."""

from __future__ import annotations

import os
import pickle
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]

LARGE_BYTES = 1 << 16


class RemoteTraceback(Exception):
    """The cause of an exception from a worker process: its traceback there, as text."""


class Returned(NamedTuple):
    """A result. Its large buffers, of `sizes` bytes, are in the block if they fit."""

    pickled: bytes
    sizes: list[int]


class Raised(NamedTuple):
    pickled: bytes
    summary: str
    traceback: str

    def rebuilt(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(f"{self.summary} (from a worker process; it cannot be pickled)")
        error.__cause__ = RemoteTraceback(f"in the worker process:\n{self.traceback}")
        return error


def parts(block: SharedMemory, sizes: list[int]) -> Iterator[memoryview]:
    start = 0
    for size in sizes:
        with block.buf[start : start + size] as part:  # type: ignore[index]
            yield part
        start += size


class _Child:
    """What a worker process keeps between calls."""

    fn: Callable[[Any], Any]
    block: SharedMemory | None = None
    unstored: list[memoryview]


def guarded(job: Callable[..., Any], *args: Any) -> Any:
    try:
        return job(*args)
    except BaseException as error:
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = b""
        summary = f"{type(error).__name__}: {error}"
        return Raised(pickled, summary, "".join(traceback.format_exception(error)))


def follow_parent(lifeline: Any) -> None:
    """Leave Ctrl-C to the parent, and end when it does: if it is killed, it cannot kill us."""

    def follow() -> None:
        try:
            lifeline.poll(None)  # nothing is ever written, so this is the end of the pipe
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, name="chankit-lifeline", daemon=True).start()


def load(pickled: bytes) -> None:
    _Child.fn = pickle.loads(pickled)
    # Loading may have imported a module that seeds these, alike in every worker.
    random.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def call(item: bytes, block: str | None) -> Returned:
    large: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < LARGE_BYTES:
            return small
        large.append(buffer.raw())
        return False

    result = _Child.fn(pickle.loads(item))
    pickled = cloudpickle.dumps(result, protocol=5, buffer_callback=stays_in_pickle)
    _Child.unstored = large.copy()
    if large and block is not None:
        store(block)
    return Returned(pickled, [part.nbytes for part in large])


def store(name: str) -> None:
    """Move the last result's large buffers to the block, if they fit."""
    if _Child.block is None or _Child.block.name != name:
        _Child.block = SharedMemory(name)
    sizes = [part.nbytes for part in _Child.unstored]
    if sum(sizes) <= _Child.block.size:
        for target in parts(_Child.block, sizes):
            target[:] = _Child.unstored.pop(0)
