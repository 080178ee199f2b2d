"""`DeviceArray`: a C-contiguous array in a device's memory, which knows when it is ready.

Views of one array share its events, so work on them is ordered as if on the whole.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from chankit._core.arrays import bfloat16
from chankit.gpu import casting, exchange, transfer
from chankit.gpu.backends.interface import HostArray, Shape, View
from chankit.gpu.engine import Engine
from chankit.gpu.event import Event
from chankit.gpu.region import Region


class DeviceArray(Region):
    """An array on a device. Any thread may use it at once, on any stream of that device.

    Its memory goes back to the pool when it and all its views, exported ones too, are gone.
    """

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def writeable(self) -> bool:
        return self._writeable

    @property
    def ready(self) -> Event:
        """The event of the last write queued so far."""
        return self._written()

    def to_host(self, *, timeout: float | None = None) -> HostArray:
        """Wait for the values, and return a copy. Raises the error of the work that made them."""
        return self.start_download().result(timeout)

    async def ato_host(self, *, timeout: float | None = None) -> HostArray:
        """`to_host` for asyncio."""
        return await self.start_download().aresult(timeout)

    def start_download(self) -> transfer.Download[HostArray]:
        """Queue a copy to the host on the current stream, and return without waiting."""
        return transfer.download(self)

    def copy(self) -> DeviceArray:
        """A new array on the same device, with the same values."""
        return transfer.duplicate(self, self._engine)

    def astype(self, dtype: DTypeLike) -> DeviceArray:
        """A new array on the same device, with each number converted as NumPy converts it."""
        named = isinstance(dtype, str) and dtype == "bfloat16"  # NumPy may not know the name yet.
        wanted = transfer.native(bfloat16() if named else np.dtype(dtype))
        return self.copy() if wanted == self.dtype else casting.convert(self, wanted)

    def to(self, device: Any) -> DeviceArray:
        """This array if it is on `device`, else a copy there."""
        return self if device is self.device else transfer.duplicate(self, engine_of(device))

    def copy_from(self, source: DeviceArray | ArrayLike) -> None:
        """Overwrite this array with a host or device array of the same shape and dtype."""
        self._check_writeable("the target of copy_from")
        if not isinstance(source, DeviceArray):
            source = transfer.host_array(source, "source")
        if source.shape != self.shape:
            raise ValueError(f"source has shape {source.shape}, but the target has {self.shape}")
        if transfer.native(source.dtype) != self.dtype:
            raise TypeError(f"source holds {source.dtype}, but the target holds {self.dtype}")
        if isinstance(source, DeviceArray):
            transfer.copy(self, source)
        else:
            transfer.upload(self, source)

    def read_only(self) -> DeviceArray:
        """A view that refuses to be written."""
        return DeviceArray(self._engine, self._memory, self._view, writeable=False)

    def reshape(self, *shape: Any) -> DeviceArray:
        """A view with another shape, given as to NumPy."""
        return self._part(np.broadcast_to(False, self.shape).reshape(*shape).shape, 0)

    def __getitem__(self, rows: SupportsIndex | slice) -> DeviceArray:
        """A view of one row, or of a run of rows."""
        row_shape = self.shape[1:]
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if step != 1:
                raise ValueError("a slice of a DeviceArray cannot have a step")
            return self._part((max(0, stop - start), *row_shape), start * math.prod(row_shape))
        if not hasattr(rows, "__index__"):
            raise TypeError(f"a DeviceArray takes an integer or a slice as index, not {rows!r}")
        if not -len(self) <= (row := operator.index(rows)) < len(self):
            raise IndexError(f"index {row} is out of range for {len(self)} rows")
        return self._part(row_shape, row % len(self) * math.prod(row_shape))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a zero-dimensional DeviceArray has no rows")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError("a DeviceArray has no truth value; call to_host() for its values")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f"this array is on {self.device.name}; call to_host() for its values")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceArray cannot leave its process; call to_host() for its values")

    def __copy__(self) -> DeviceArray:
        return self.copy()

    def __deepcopy__(self, memo: object) -> DeviceArray:
        return self.copy()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._engine.backend.dlpack_device

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        return exchange.to_dlpack(self, stream, options)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exchange.to_cuda_array_interface(self)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {self.device.name}>"

    def _part(self, shape: Shape, first: int) -> DeviceArray:
        whole = self._view
        view = View(whole.allocation, shape, self.dtype, whole.offset + first * self.dtype.itemsize)
        return DeviceArray(self._engine, self._memory, view, self._writeable)

    def _check_writeable(self, role: str) -> None:
        if not self._writeable:
            raise ValueError(f"{role} is read-only")


def engine_of(device: object) -> Engine:
    if (
        not isinstance(engine := getattr(device, "_engine", None), Engine)
        or engine.device is not device
    ):
        raise TypeError(f"device must come from get_device(), not {device!r}")
    return engine
