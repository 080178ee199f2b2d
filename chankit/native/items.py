"""What a compiled channel holds, and how Python's values become its bytes."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from chankit._core.arrays import refuse_mask
from chankit.channels.elements import ArraySpec, ElementType

# A number converts to any dtype whose rank is at least its own, if the value fits.
RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}

_PYTHON_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}
_SCALARS = "?bBhHiIlLqQfdFDMm"


class PlainNumber(NamedTuple):
    """How to store a Python number without NumPy, which would take most of a call's time."""

    python: type[float]
    native: Any
    low: float
    high: float


class ItemType(ElementType):
    """A scalar, a record of scalars, or an array of a fixed shape."""

    __slots__ = ("dtype", "plain", "shape", "size")

    def __init__(self, of: Any) -> None:
        if isinstance(of, ArraySpec):
            dtype, shape = of.dtype, cast(tuple[int, ...], of.shape)
            if not shape or not all(shape):
                raise TypeError(f"a NativeChannel's arrays need a fixed, nonempty shape, not {of}")
        else:
            try:
                dtype, shape = np.dtype(object if of is None else of), ()
            except (TypeError, ValueError):
                raise TypeError(f"of must be a dtype or an ArraySpec, not {of!r}") from None
        for part in [dtype[name] for name in dtype.names or ()] or [dtype]:
            if part.char not in _SCALARS or not part.isnative:
                raise TypeError(
                    f"a NativeChannel cannot hold {part}: it takes booleans, integers, 32- and "
                    "64-bit floats, complex numbers and times, in this machine's byte order, "
                    "records of those, and arrays given by an ArraySpec. A Channel takes anything"
                )
        self.declared = of if shape else dtype
        self.classes = ()  # Nothing is accepted unchecked.
        self.dtype: np.dtype[Any] = dtype
        self.shape = shape
        self.size: int = dtype.itemsize * math.prod(shape)
        self.plain = None
        if not shape and dtype.kind in "iuf":
            python = float if dtype.kind == "f" else int
            self.plain = PlainNumber(python, np.ctypeslib.as_ctypes_type(dtype), *_bounds(dtype))

    def empty(self, count: int) -> NDArray[Any]:
        return np.empty((count, *self.shape), self.dtype)

    def holds_rows_of(self, array: object) -> bool:
        """Whether `array` is a row of items, as it stands."""
        return (
            isinstance(array, np.ndarray)
            and array.dtype == self.dtype
            and array.ndim > 0
            and array.shape[1:] == self.shape
        )

    def pack(self, items: Iterable[Any], channel: object) -> NDArray[Any]:
        """Check `items`, and copy them into one new array."""
        refuse_mask(items, "items")
        if self.holds_rows_of(items):
            return np.array(items, order="C")
        return np.array([self._checked(item, channel) for item in items], self.dtype, order="C")

    def unpack(self, items: NDArray[Any]) -> list[Any]:
        """Python's numbers for scalars, named tuples for records, and NumPy's times and arrays."""
        if self.shape:
            return [items[0]] if len(items) == 1 else [item.copy() for item in items]
        if self.dtype.names:
            columns = [_scalars(items[name]) for name in self.dtype.names]
            return list(map(record_class(self.dtype.names), *columns))
        return _scalars(items)

    def _checked(self, item: Any, channel: object) -> Any:
        dtype = self.dtype
        if isinstance(item, np.ndarray):
            refuse_mask(item, "an item")
        if self.shape:
            self.check(item, channel)
            if not isinstance(item, np.ndarray):
                raise TypeError(f"{channel} takes NumPy arrays, but got {type(item).__name__}")
            return item
        if dtype.names is None:
            return _checked_scalar(item, dtype, channel)
        given = item.dtype.names if isinstance(item, np.void) else getattr(item, "_fields", None)
        values = [*item] if isinstance(item, tuple | np.void) else []  # type: ignore[misc]
        if not fields_agree(dtype, len(values), given):
            raise TypeError(f"{channel} takes records of {dtype.names}, but got {item!r}")
        return tuple(_checked_scalar(value, dtype[i], channel) for i, value in enumerate(values))


@functools.cache
def record_class(names: tuple[str, ...]) -> Any:
    """The named tuple that a record arrives as."""
    return collections.namedtuple("Record", names, rename=True)


def fields_agree(dtype: np.dtype[Any], count: int, names: Iterable[str] | None) -> bool:
    """Whether `count` values, with these names if they have any, make a record of `dtype`."""
    wanted = dtype.names or ()
    if names is None:
        return count == len(wanted)
    return tuple(names) in (wanted, record_class(wanted)._fields)


def converts(kind: str, dtype: np.dtype[Any]) -> bool:
    """Whether numbers of NumPy's `kind` may be stored as `dtype`."""
    return kind in RANKS and RANKS[kind] <= RANKS.get(dtype.kind, -1)


def _scalars(column: NDArray[Any]) -> list[Any]:
    return column.tolist() if column.dtype.kind in RANKS else list(column)


@functools.cache
def _bounds(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "fc":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _checked_scalar(value: Any, dtype: np.dtype[Any], channel: object) -> Any:
    number: Any = value
    if isinstance(value, np.generic):
        if value.dtype == dtype:
            return value
        number = value.item() if value.dtype.kind in RANKS else None
    kind = _PYTHON_KINDS.get(type(number)) or next(
        (kind for cls, kind in _PYTHON_KINDS.items() if isinstance(number, cls)), ""
    )
    if not converts(kind, dtype):
        raise TypeError(f"{channel} takes {dtype}, but got {type(value).__name__}")
    low, high = _bounds(dtype)
    for part in number.real, number.imag:
        if (part < low or part > high) and abs(part) != math.inf:
            raise OverflowError(f"{channel} takes {dtype}, which cannot hold {value!r}")
    return number
