"""`Device`: the public face of one back end."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from chankit._core.arrays import bfloat16
from chankit._core.nested import map_batch
from chankit.gpu import batches, exchange, hand_written, transfer
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import Backend, HostArray, Shape
from chankit.gpu.engine import Engine
from chankit.gpu.event import Event
from chankit.gpu.ragged import Ragged
from chankit.gpu.stream import Stream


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
        self._engine = Engine(backend, self)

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
        return transfer.put(DeviceArray, self._engine, array, snapshot)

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
        if adopted := exchange.adopt(self._engine, obj):
            return DeviceArray(self._engine, *adopted)
        return self.upload(exchange.for_upload(self._engine, obj))

    def pinned(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> HostArray:
        """A new NumPy array, of unspecified values, in pooled memory that the device can read."""
        return transfer.lend(*transfer.take_pinned(self._engine, *_layout(shape, dtype)))

    def upload_batch(self, batch: Any, *, snapshot: bool = True) -> Any:
        """`batch`, in any nesting of tuples, lists and dicts, with each array on this device.

        Host arrays are copied, so the caller may reuse them. Arrays that are already here, and
        leaves that are not arrays, pass through. Types given to `chankit.nested` are walked too.
        `snapshot` is as for `upload`.
        """
        return map_batch(partial(batches.upload_leaf, self._engine, snapshot), batch)

    def pin_batch(self, batch: Any) -> Any:
        """`batch` with each pageable array copied to pinned memory. The rest pass through."""
        return map_batch(partial(batches.pin_leaf, self._engine), batch)

    def is_pinned(self, array: HostArray) -> bool:
        """Whether `array` lies in this device's pinned memory."""
        return transfer.pinned_memory_of(array, self._engine) is not None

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
        return hand_written.launch(self._engine, kernel, grid, block, args, writes, shared_bytes)

    def stream(self, name: str | None = None, *, traced: bool = False) -> Stream:
        """A new stream; `with` makes it current. A traced one times its work, for `spans`."""
        return self._engine.open_stream(name, traced)

    def current_stream(self) -> Stream:
        """The stream that the caller has entered, else the default one, which threads share."""
        return self._engine.current_stream()

    def synchronize(self) -> None:
        """Wait for all work queued so far. Raise an open stream's error, if nobody has had it."""
        self._engine.synchronize()

    def stats(self) -> DeviceStats:
        """The counts as they are now. Never waits for the device."""
        self._engine.check_process()
        memory, pinned = self._engine.memory, self._engine.pinned
        memory.tidy()
        pinned.tidy()
        return DeviceStats(
            uploads=self._engine.transfers["uploads"],
            downloads=self._engine.transfers["downloads"],
            allocations=memory.misses,
            bytes_in_use=memory.in_use,
            peak_bytes=memory.peak,
            bytes_reserved=memory.reserved,
            pinned_allocations=pinned.misses,
            pinned_bytes_reserved=pinned.reserved,
        )

    def reset_peak(self) -> None:
        """Start `peak_bytes` again from `bytes_in_use`."""
        self._engine.memory.reset_peak()

    @property
    def cache_limit(self) -> int:
        """How many bytes of idle device memory the pool may keep. It can be set."""
        return self._engine.memory.limit

    @cache_limit.setter
    def cache_limit(self, nbytes: int) -> None:
        if operator.index(nbytes) < 0:
            raise ValueError(f"cache_limit must not be negative, got {nbytes}")
        self._engine.memory.limit = nbytes
        self._engine.memory.tidy()

    def trim(self) -> None:
        """Free idle device memory, pinned memory and events, waiting for work on that memory."""
        self._engine.trim()

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    def __str__(self) -> str:
        return self.name

    def _new(self, shape: Shape, dtype: np.dtype[Any], stream: Stream) -> DeviceArray:
        return DeviceArray._new(self._engine, shape, dtype, stream)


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
