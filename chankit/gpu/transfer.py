"""Copies to, from and between devices. The host's side of each is pooled, pinned memory."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from chankit._core.arrays import as_numpy, refuse_mask
from chankit._core.compiled import is_alert
from chankit.gpu.backends import host_threads
from chankit.gpu.backends.interface import HostArray, Shape, View
from chankit.gpu.engine import Engine
from chankit.gpu.event import Event
from chankit.gpu.pool import Memory
from chankit.gpu.region import Region
from chankit.gpu.stream import Stream

T = TypeVar("T")
R = TypeVar("R", bound=Region)

# A download is handed over in its pinned memory, unless it is so small that a copy costs less
# than a block, or callers already hold so much: pinned memory cannot be swapped out.
LEND_FROM_BYTES = 1 << 16
LEND_UP_TO_BYTES = 1 << 30

# One core cannot fill pinned memory as fast as a GPU's link empties it.
PIECE_BYTES = 4 << 20
COPY_THREADS = 8

# From this size, to wait for the device to read pinned memory costs less than to copy it.
IN_PLACE_FROM_BYTES = 1 << 20


class Download(Generic[T]):
    """A copy to the host that is under way. `ready` is its event, which `select` takes."""

    def __init__(self, events: Sequence[Event], collect: Callable[[], T]) -> None:
        self._events = events  # All on one stream, in order.
        self._collect = collect
        self.ready = events[-1]

    def result(self, timeout: float | None = None) -> T:
        """Wait for the values. Raises `TimeoutError`, or the error of the work that made them."""
        self.ready.wait(timeout)
        return self._finish()

    async def aresult(self, timeout: float | None = None) -> T:
        """`result` for asyncio."""
        await self.ready.await_(timeout)
        return self._finish()

    def _finish(self) -> T:
        for event in self._events[:-1]:
            event._conclude(event.done())
        return self._collect()


class _Loan:
    """The base of a NumPy array in pooled memory, which keeps that memory from the pool."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.__array_interface__ = memory.allocation.host.__array_interface__  # type: ignore[union-attr]


def lend(memory: Memory, view: View) -> HostArray:
    """`view` as a NumPy array that holds on to `memory`."""
    return np.ndarray(view.shape, view.dtype, np.asarray(_Loan(memory)), view.offset)


def pinned_memory_of(array: HostArray, engine: Engine) -> Memory | None:
    """The memory of `engine`'s pinned pool in which `array` lies, if it does."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base.memory if isinstance(base, _Loan) and base.memory.pool is engine.pinned else None


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def device_dtype(dtype: np.dtype[Any], role: str) -> np.dtype[Any]:
    """`dtype` as a device holds it."""
    if dtype.hasobject:
        raise TypeError(f"{role} holds Python objects (dtype {dtype}), which a device cannot")
    return native(dtype)


def host_array(value: object, role: str) -> HostArray:
    """`value` as a NumPy array that a device can hold."""
    if type(value) is np.ndarray:
        array = value
    else:
        refuse_mask(value, role)
        array = as_numpy(value)
    device_dtype(array.dtype, role)
    return array


def take_pinned(
    engine: Engine, shape: Shape, dtype: np.dtype[Any], stream: Stream | None = None
) -> tuple[Memory, View]:
    engine.check_process()
    memory = engine.pinned.take(math.prod(shape) * dtype.itemsize, stream)
    return memory, View(memory.allocation, shape, dtype)


def stage(engine: Engine, source: HostArray) -> tuple[Memory, View]:
    """A copy of `source` in pinned memory, C-contiguous and in the machine's byte order."""
    memory, view = take_pinned(engine, source.shape, native(source.dtype))
    if source.nbytes < 2 * PIECE_BYTES:
        np.copyto(view.on_host(), source)
        return memory, view
    target = lend(memory, view)  # A helper may outlast a caller that Ctrl-C has struck.
    if source.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
    step = max(1, len(source) * PIECE_BYTES // source.nbytes)
    pieces = deque(
        (target[at : at + step], source[at : at + step]) for at in range(0, len(source), step)
    )

    def copy_pieces() -> None:
        try:
            while True:
                np.copyto(*pieces.popleft())
        except IndexError:
            return

    host_threads.share(copy_pieces, min(COPY_THREADS, len(pieces)))
    return memory, view


def upload(target: Region, source: HostArray, snapshot: bool = True) -> None:
    """Queue a copy of `source`, as it is now unless `snapshot` is false and it is pinned."""
    engine = target._engine
    stream = engine.current_stream()
    memory = None
    if source.flags.c_contiguous and source.dtype.isnative:
        memory = pinned_memory_of(source, engine)
    if memory is None or (snapshot and not _is_worth_awaiting(target, stream)):
        memory, view = stage(engine, source)
        snapshot = False
    else:
        offset = source.ctypes.data - memory.allocation.address
        view = View(memory.allocation, source.shape, source.dtype, offset)
    copied = stream._submit(
        "upload", lambda q: q.copy(target._view, view), [memory], [target._memory]
    )
    engine.count("uploads")
    if snapshot:
        copied._settle()


def _is_worth_awaiting(target: Region, stream: Stream) -> bool:
    """Whether a copy to `target` is large, and would start at once."""
    if target._view.nbytes < IN_PLACE_FROM_BYTES or is_alert():
        return False
    return stream._is_idle() and all(event.done() for event in target._pending())


def download(source: Region) -> Download[HostArray]:
    engine = source._engine
    stream = engine.current_stream()
    memory, view = take_pinned(engine, source._view.shape, source._view.dtype, stream)
    event = stream._submit(
        "download", lambda q: q.copy(view, source._view), [source._memory], [memory]
    )
    engine.count("downloads")

    def collect() -> HostArray:
        engine.backend.host_access(memory.allocation, write=False)
        if view.nbytes >= LEND_FROM_BYTES and engine.pinned.in_use <= LEND_UP_TO_BYTES:
            return lend(memory, view)
        return view.on_host().copy()

    return Download([event], collect)


def put(kind: type[R], engine: Engine, source: object, snapshot: bool = True) -> R:
    """A new array in `engine`'s memory, with the values of a host array or of any device's."""
    if isinstance(source, kind):
        return duplicate(source, engine)
    array = host_array(source, "array")
    target = kind._new(engine, array.shape, native(array.dtype), engine.current_stream())
    upload(target, array, snapshot)
    return target


def duplicate(source: R, engine: Engine) -> R:
    """A new array in `engine`'s memory, with the values of `source`."""
    view = source._view
    target = source._new(engine, view.shape, view.dtype, engine.current_stream())
    copy(target, source)
    return target


def copy(target: Region, source: Region) -> None:
    """Queue a copy on the target's device. Only between unlike devices does the host wait."""
    engine = target._engine
    source._engine.check_process()
    if not engine.backend.is_peer(source._engine.backend):
        upload(target, download(source).result())
        return
    # By address, since two arrays may wrap the same memory of another library.
    if abs(source._view.address - target._view.address) < source._view.nbytes:
        source = duplicate(source, engine)  # A GPU's copy is undefined where the two overlap.
    engine.backend.connect(source._engine.backend)
    source._engine.backend.connect(engine.backend)
    engine.current_stream()._submit(
        "copy",
        lambda queue: queue.copy(target._view, source._view),
        [source._memory],
        [target._memory],
        peer=None if source._engine is engine else source._engine,
    )
