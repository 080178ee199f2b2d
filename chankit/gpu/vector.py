"""`Vector`: a growable array of numbers that is copied between host and device only if stale."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, MutableSequence
from typing import Any, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import DTypeLike

from chankit._core.errors import checked_count
from chankit.gpu import transfer
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import HostArray
from chankit.gpu.device import Device, checked_place
from chankit.gpu.vector_storage import Place, Storage, store


class Vector(MutableSequence[Any]):
    """A list of numbers of one dtype, which the host and one device at a time can both use.

    Reading on one side copies only if that side is stale; writing makes the other side stale.
    Copies share their storage until one is written. Any number of threads may read at once, but a
    vector that is being written belongs to one thread. A refused value changes nothing.

    Args:
        values: numbers, a one-dimensional host or device array, or a vector to share with.
        dtype: by default that of `values`, as NumPy would choose it.
    """

    __slots__ = ("__weakref__", "_storage")

    _storage: Storage

    def __init__(self, values: Iterable[Any] | DeviceArray = (), dtype: DTypeLike | None = None):
        if not isinstance(values, Vector | DeviceArray):
            values = _numbers(values, None if dtype is None else _number_dtype(dtype))
        self._storage = Storage(_number_dtype(values.dtype if dtype is None else dtype))
        unlike = isinstance(values, Vector) and values.dtype != self.dtype
        self.assign(np.asarray(values) if unlike else values)

    @classmethod
    def filled(cls, count: int, value: Any = 0, dtype: DTypeLike | None = None) -> Self:
        """A vector of `count` times `value`."""
        count = checked_count(count, "count", 0)
        return cls(np.broadcast_to(cls([value], dtype).data(), count))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._storage.dtype

    @property
    def capacity(self) -> int:
        """How long it can grow before its room is doubled."""
        return self._storage.capacity

    @property
    def handle(self) -> int:
        """Names its storage: two vectors have equal handles exactly while they share."""
        return self._storage.handle

    @property
    def device(self) -> Device | None:
        """The device on which it was last used, if any."""
        return self._storage.device

    @overload
    def data(self, device: None = None) -> HostArray: ...
    @overload
    def data(self, device: Device) -> DeviceArray: ...
    def data(self, device: Place = None) -> Any:
        """A read-only view of the newest values, good until the vector is next written."""
        return self._storage.read(checked_place(device))

    @overload
    def mutable_data(self, device: None = None) -> HostArray: ...
    @overload
    def mutable_data(self, device: Device) -> DeviceArray: ...
    def mutable_data(self, device: Place = None) -> Any:
        """A writable view of the newest values.

        It turns read-only when the vector is copied, used on another side, emptied or moved to
        more room, since a write would then reach the copy or be lost.
        """
        view = self._write(checked_place(device), len(self))
        self._storage.lend(view)
        return view

    def copy(self) -> Self:
        """A vector with the same values. Nothing is copied until either is written."""
        return type(self)(self)

    def assign(self, values: Iterable[Any] | DeviceArray) -> None:
        """Replace the contents, with no download. Another vector is shared, dtype and all."""
        if isinstance(values, Vector):
            if values is not self:
                self._storage.retire()
                self._storage = values._storage.share()
            return
        if not isinstance(values, DeviceArray):
            place, values = None, _numbers(values, self.dtype)
        elif values.ndim != 1:
            raise ValueError(f"values must have one dimension, not shape {values.shape}")
        elif values.dtype != self.dtype:
            raise TypeError(f"values holds {values.dtype}, but the vector holds {self.dtype}")
        else:
            place = values.device
        self.clear()
        store(self._write(place, len(values)), values)

    def reserve(self, capacity: int) -> None:
        """Make room for at least `capacity` values. Nothing is transferred."""
        self._storage.reserve(checked_count(capacity, "capacity", 0))

    def resize(self, length: int) -> None:
        """Cut it, or pad it with zeros, on a side that is current. Nothing is transferred."""
        length, old, storage = checked_count(length, "length", 0), len(self), self._storage
        place = storage.home
        if length > old:
            zeros = (place or np).zeros(length - old, self.dtype)
            store(self._write(place, length)[old:], zeros)
        elif length < old and storage.shared:
            self._storage = storage.private_copy(place, length)
        elif length < old:
            storage.truncate(length)

    def clear(self) -> None:
        """Empty it, keeping its room. Nothing is transferred."""
        self.resize(0)

    def append(self, value: Any) -> None:
        self.extend([value])

    def extend(self, values: Iterable[Any]) -> None:
        self[len(self) :] = values

    def insert(self, index: int, value: Any) -> None:
        self[operator.index(index) : index] = [value]

    def reverse(self) -> None:
        self[:] = self.data()[::-1]

    def tolist(self) -> list[Any]:
        """The newest values, as a list of their own."""
        values: list[Any] = self.data().tolist()
        return values

    def __len__(self) -> int:
        return self._storage.length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(self.data()[index])
        position = self._position(index)
        return self.data().item(position)

    def __setitem__(self, index: SupportsIndex | slice, value: Any) -> None:
        if not isinstance(index, slice):
            position = self._position(index)
            index, value = slice(position, position + 1), [value]
        values, places = _numbers(value, self.dtype), range(len(self))[index]
        if len(values) == len(places):
            if places:
                self._write(None, len(self))[index] = values
        elif places.step == 1:
            self._splice(places.start, places.start + len(places), values)
        else:
            raise ValueError(
                f"a slice of {len(places)} with a step cannot take {len(values)} values"
            )

    def __delitem__(self, index: SupportsIndex | slice) -> None:
        if not isinstance(index, slice):
            position = self._position(index)
            index = slice(position, position + 1)
        if range(len(self))[index].step == 1:
            self[index] = ()
        else:
            self.assign(np.delete(self.data(), index))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vector | list):
            return NotImplemented
        if len(other) != len(self):
            return False
        if isinstance(other, list):
            return self.tolist() == other
        return np.array_equal(self.data(), other.data())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.array(self.data(), dtype, copy=copy)

    def __copy__(self) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data(),)

    def __repr__(self) -> str:
        values = np.array2string(
            self.data(), separator=", ", formatter={"all": str}, prefix=" " * 7
        )
        return f"Vector({values}, dtype='{self.dtype}')"

    def _position(self, index: SupportsIndex) -> int:
        if not hasattr(index, "__index__"):
            raise TypeError(f"a Vector takes an integer or a slice as index, not {index!r}")
        if not -len(self) <= (position := operator.index(index)) < len(self):
            raise IndexError(f"index {position} is out of range for {len(self)} values")
        return position % len(self)

    def _write(self, place: Place, length: int) -> Any:
        if self._storage.shared:
            self._storage = self._storage.private_copy(place, len(self))
        return self._storage.write(place, length)

    def _splice(self, start: int, stop: int, values: HostArray) -> None:
        """Put `values` in the place of those from `start` to `stop`."""
        if stop < len(self):
            values = np.concatenate([values, self.data()[stop:]])
        if len(values):
            self._write(None, start + len(values))[start:] = values
        else:
            self.resize(start)


def _number_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if (element := np.dtype(dtype)).kind not in "biufc":
        raise TypeError(f"a Vector holds numbers or booleans, not {element}")
    return transfer.native(element)


def _numbers(values: Any, dtype: np.dtype[Any] | None) -> HostArray:
    """`values` as a host array of `dtype`. Floats may be rounded; nothing else may change."""
    if isinstance(values, DeviceArray):
        values = values.to_host()
    elif not np.iterable(values):
        raise TypeError(f"values must be iterable, not {values!r}")
    elif not hasattr(values, "__array__"):
        values = list(values)
        if dtype is not None and dtype.kind in "iu" and all(type(each) is int for each in values):
            return np.array(values, dtype)  # Left to choose, NumPy takes large ones for floats.
    found = transfer.host_array(values, "values")
    _number_dtype(found.dtype)
    if found.ndim != 1:
        raise ValueError(f"values must have one dimension, not shape {found.shape}")
    if dtype is None or dtype == found.dtype:
        return found
    if found.size and found.dtype.kind in "fc" and not np.can_cast(found.dtype, dtype, "same_kind"):
        raise TypeError(f"a Vector of {dtype} cannot hold {found.dtype} values")
    converted = found.astype(dtype)
    if dtype.kind in "biu" and (changed := converted != found).any():
        raise OverflowError(f"{found[changed][0]} does not fit in {dtype}")
    return converted
