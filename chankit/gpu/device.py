"""`Device`: the public face of one back end, which holds its pools, streams and counts."""

from __future__ import annotations

import itertools
import math
import operator
import os
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from chankit._core.arrays import bfloat16
from chankit._core.nested import map_batch
from chankit.gpu import batches, dlpack, exchange, hand_written, transfer
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import Backend, HostArray, Marker, Queue, Shape, View
from chankit.gpu.event import Event
from chankit.gpu.pool import Pool
from chankit.gpu.ragged import Ragged
from chankit.gpu.stream import Stream, Wait, entered_stream

PINNED_CACHE_LIMIT = 1 << 30


@dataclass(frozen=True)
class DeviceStats:
    """A device's counts. Transfers count one for each array."""

    uploads: int
    downloads: int
    allocations: int
    """Requests for device memory that the pool could not serve."""
    bytes_in_use: int
    """The size of the arrays that are still referred to."""
    peak_bytes: int
    """The most in use at once, since `reset_peak`."""
    bytes_reserved: int
    """All that the pool holds: in use, lost to rounding, or cached."""
    pinned_allocations: int
    pinned_bytes_reserved: int


class Device:
    """A place where arrays live and kernels run, apart from the host. See `get_device`.

    Its methods queue work on the current stream and return at once, and any thread may call them.
    """

    def __init__(self, backend: Backend) -> None:
        self.name = backend.name
        self._backend = backend
        self._process = _process[0]
        # Guards the queues, the events on this device's memory, and the counts. Nothing waits for
        # the device under it. Take two devices' locks in order of `id`.
        self._lock = threading.Lock()
        self._memory = Pool(self, pinned=False, limit=backend.cache_limit)
        self._pinned = Pool(self, pinned=True, limit=PINNED_CACHE_LIMIT)
        self._transfers: Counter[str] = Counter()
        self._queues: list[Queue] = []
        self._spare_queues: deque[Queue] = deque()  # Those of closed streams.
        self._stream_numbers = itertools.count(1)
        self._wait_logs: tuple[list[Wait], ...] = ()
        self._default_stream = self.stream("default")
        self._nothing_pending = Event(self, None, Marker())
        self._nothing_pending._marker.finish()

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> DeviceArray:
        """A new array whose values are unspecified."""
        return self._new(*_layout(shape, dtype), self.current_stream())

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> DeviceArray:
        """A new array of zeros."""
        array = self.empty(shape, dtype)
        self.current_stream()._submit("zero", lambda q: q.zero(array._view), (), [array._memory])
        return array

    @overload
    def upload(self, array: Ragged) -> Ragged: ...
    @overload
    def upload(self, array: DeviceArray | ArrayLike, *, snapshot: bool = True) -> DeviceArray: ...
    def upload(self, array: Any, *, snapshot: bool = True) -> DeviceArray | Ragged:
        """A copy of `array` on this device. The caller may change `array` at once.

        With `snapshot=False`, an array from `pinned` is read where it lies, which saves a copy on
        the host. It must then stay unchanged until the result is ready.
        """
        if isinstance(array, Ragged):
            return Ragged(self.upload(array.values), self.upload(array.offsets))
        stream = self.current_stream()
        if isinstance(array, DeviceArray):
            target = self._new(array.shape, array.dtype, stream)
            transfer.copy(target, array)
        else:
            array = transfer.host_array(array, "array")
            target = self._new(array.shape, transfer.native(array.dtype), stream)
            transfer.upload(target, array, snapshot)
        return target

    def asarray(self, obj: Any) -> DeviceArray:
        """`obj` on this device. Another library's array that is already there is not copied.

        NumPy arrays and lists are host data, and are copied even to a CPU device.
        """
        if isinstance(obj, DeviceArray):
            return obj.to(self)
        if isinstance(obj, Ragged):
            raise TypeError("obj is a Ragged, not one array; upload takes it whole")
        if not exchange.is_foreign(obj):
            return self.upload(transfer.host_array(obj, "obj"))
        self._check_process()
        if adopted := exchange.adopt(self, obj):
            return DeviceArray(self, *adopted)
        return self.upload(dlpack.to_numpy(obj))

    def pinned(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> HostArray:
        """A new NumPy array, of unspecified values, in pooled memory that the device can read."""
        return transfer.lend(*transfer.take_pinned(self, *_layout(shape, dtype)))

    def upload_batch(self, batch: Any) -> Any:
        """`batch`, in any nesting of tuples, lists and dicts, with each array on this device.

        Host arrays are copied, so the caller may reuse them. Arrays that are already here, and
        leaves that are not arrays, pass through. Types given to `chankit.nested` are walked too.
        """
        return map_batch(partial(batches.upload_leaf, self), batch)

    def pin_batch(self, batch: Any) -> Any:
        """`batch` with each pageable array copied to pinned memory. The rest pass through."""
        return map_batch(partial(batches.pin_leaf, self), batch)

    def is_pinned(self, array: HostArray) -> bool:
        """Whether `array` lies in this device's pinned memory."""
        return transfer.pinned_memory_of(array, self) is not None

    def launch(
        self,
        kernel: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: Any,
        writes: DeviceArray | Sequence[DeviceArray] | None = None,
        shared_bytes: int = 0,
    ) -> Event:
        """Run a hand-written `@cuda.jit` kernel in order with the rest, on CUDA only.

        `writes` names the arrays that it changes: by default, every writeable one.
        """
        return hand_written.launch(self, kernel, grid, block, args, writes, shared_bytes)

    def stream(self, name: str | None = None, *, traced: bool = False) -> Stream:
        """A new stream; `with` makes it current. A traced one times its work, for `spans`."""
        self._check_process()
        with self._lock:
            name = f"stream {next(self._stream_numbers)}" if name is None else name
            return Stream(self, self._idle_queue(), name, traced)

    def current_stream(self) -> Stream:
        """The stream that the caller has entered, else the default one, which threads share."""
        self._check_process()
        return entered_stream(self) or self._default_stream

    def synchronize(self) -> None:
        """Wait for all work queued so far. Raise an open stream's error, if nobody has had it."""
        self._check_process()
        with self._lock:
            queues = [(queue, queue.last) for queue in self._queues]
        for _, last in queues:
            if last is not None:
                Event(self, None, last)._settle()
        closed = self._spare_queues.copy()
        for queue, _ in queues:
            if queue.failure and not queue.failure.reported and queue not in closed:
                raise queue.failure.report()

    def stats(self) -> DeviceStats:
        """The counts as they are now. Never waits for the device."""
        self._check_process()
        memory, pinned = self._memory, self._pinned
        memory.tidy()
        pinned.tidy()
        return DeviceStats(
            uploads=self._transfers["uploads"],
            downloads=self._transfers["downloads"],
            allocations=memory.misses,
            bytes_in_use=memory.in_use,
            peak_bytes=memory.peak,
            bytes_reserved=memory.reserved,
            pinned_allocations=pinned.misses,
            pinned_bytes_reserved=pinned.reserved,
        )

    def reset_peak(self) -> None:
        """Start `peak_bytes` again from `bytes_in_use`."""
        self._memory.reset_peak()

    @property
    def cache_limit(self) -> int:
        """How many bytes of idle device memory the pool may keep. It can be set."""
        return self._memory.limit

    @cache_limit.setter
    def cache_limit(self, nbytes: int) -> None:
        if operator.index(nbytes) < 0:
            raise ValueError(f"cache_limit must not be negative, got {nbytes}")
        self._memory.limit = nbytes
        self._memory.tidy()

    def trim(self) -> None:
        """Free idle device memory, pinned memory and events, waiting for work on that memory."""
        self._check_process()
        self._memory.trim()
        self._pinned.trim()
        self._backend.trim()

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    def __str__(self) -> str:
        return self.name

    def _new(self, shape: Shape, dtype: np.dtype[Any], stream: Stream) -> DeviceArray:
        memory = self._memory.take(math.prod(shape) * dtype.itemsize, stream)
        return DeviceArray(self, memory, View(memory.allocation, shape, dtype))

    def _idle_queue(self) -> Queue:
        for _ in range(len(self._spare_queues)):
            queue = self._spare_queues.popleft()
            if queue.last is None or queue.last.poll():
                queue.failure = None
                return queue
            self._spare_queues.append(queue)
        self._queues.append(self._backend.open_queue())
        return self._queues[-1]

    def _count(self, transfers: str) -> None:
        with self._lock:
            self._transfers[transfers] += 1

    @contextmanager
    def _watch_waits(self) -> Iterator[list[Wait]]:
        """Collect each wait of a stream or of the host, even for an event that has finished."""
        log: list[Wait] = []
        self._wait_logs += (log,)
        try:
            yield log
        finally:
            self._wait_logs = tuple(other for other in self._wait_logs if other is not log)

    def _note_wait(self, waiter: Stream | None, event: Event, for_reuse: bool = False) -> None:
        for log in self._wait_logs:
            log.append(Wait(waiter, event, for_reuse))

    def _check_process(self) -> None:
        if self._process != _process[0]:
            raise RuntimeError(f"{self.name} was opened before a fork; call get_device() again")


def checked_place(device: object) -> Device | None:
    """`device`, if it is one or is `None`, the host."""
    if device is None or isinstance(device, Device):
        return device
    raise TypeError(f"device must come from get_device(), or be None, not {device!r}")


def _layout(shape: int | Sequence[int], dtype: DTypeLike) -> tuple[Shape, np.dtype[Any]]:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be integers, got {shape!r}") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape must not be negative, got {shape!r}")
    if isinstance(dtype, str) and dtype == "bfloat16":  # NumPy may not know the name yet.
        dtype = bfloat16()
    element = transfer.device_dtype(np.dtype(dtype), "dtype")
    return lengths + element.shape, element.base


_process = [os.getpid()]  # Quicker to read than to ask for.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _process.insert(0, os.getpid()))
