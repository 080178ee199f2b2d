"""What a channel takes: Python types, and arrays of a dtype and shape."""

from __future__ import annotations

import itertools
import operator
import types
import typing
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike


class ArraySpec:
    """Arrays of one dtype and shape, on the host or on a device.

    A `None` in `shape` allows any length along that axis, and no `shape` allows any shape.
    """

    __slots__ = ("_dtype", "_shape")

    def __init__(self, dtype: DTypeLike, shape: Iterable[int | None] | int | None = None) -> None:
        import numpy as np

        self._dtype = np.dtype(dtype)
        self._shape = None if shape is None else _checked_shape(shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return self._shape

    def matches(self, array: object) -> bool:
        """Whether `array` has this dtype and shape."""
        dtype, shape = getattr(array, "dtype", None), getattr(array, "shape", None)
        if not isinstance(dtype, type(self._dtype)) or dtype != self._dtype or shape is None:
            return False
        if self._shape is None or self._shape == shape:
            return True
        return len(shape) == len(self._shape) and all(
            want in (None, got) for want, got in zip(self._shape, shape, strict=True)
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArraySpec):
            return NotImplemented
        return (self._dtype, self._shape) == (other._dtype, other._shape)

    def __hash__(self) -> int:
        return hash((self._dtype, self._shape))

    def __repr__(self) -> str:
        return f"ArraySpec({str(self._dtype)!r}, {self._shape})"


def _checked_shape(shape: Iterable[int | None] | int) -> tuple[int | None, ...]:
    try:
        lengths = shape if isinstance(shape, Iterable) else (shape,)
        checked = tuple(None if length is None else operator.index(length) for length in lengths)
    except TypeError:
        raise TypeError(f"shape must hold whole numbers and None, not {shape!r}") from None
    if any(length is not None and length < 0 for length in checked):
        raise ValueError(f"shape {shape!r} has a negative length; None allows any length")
    return checked


class ElementType:
    """The run-time check of a `declared` type.

    An instance of `classes` is accepted at once; it is `None` if everything is.
    """

    __slots__ = ("classes", "declared")

    def __init__(self, declared: Any) -> None:
        classes = () if isinstance(declared, ArraySpec) else _classes_of(declared)
        self.declared = declared
        self.classes = None if object in classes else classes

    def check(self, item: object, channel: object) -> None:
        if self.classes is None or isinstance(item, self.classes):
            return
        if isinstance(self.declared, ArraySpec) and self.declared.matches(item):
            return
        wanted = self.declared.__name__ if type(self.declared) is type else repr(self.declared)
        got = type(item).__name__
        if hasattr(item, "dtype") and hasattr(item, "shape"):
            got += f" of dtype {item.dtype} and shape {item.shape}"
        raise TypeError(f"{channel} takes {wanted}, but got {got}")

    def check_all(self, items: Sequence[object], channel: object) -> None:
        classes = self.classes
        if classes is not None and not all(map(isinstance, items, itertools.repeat(classes))):
            for item in items:
                self.check(item, channel)


def _classes_of(declared: Any) -> tuple[type, ...]:
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    if origin in (typing.Union, types.UnionType):
        return tuple(itertools.chain.from_iterable(map(_classes_of, arguments)))
    if origin is typing.Annotated:
        return _classes_of(arguments[0])
    if origin is typing.Literal:
        return tuple(map(type, arguments))
    if origin is not None:
        return _classes_of(origin)
    if declared is None:
        return (types.NoneType,)
    if declared is float:
        return float, int
    if typing.is_typeddict(declared):
        return (dict,)
    if isinstance(declared, typing.NewType):
        return _classes_of(declared.__supertype__)
    if type(declared).__name__ == "TypeAliasType":  # the `type` statement, from Python 3.12
        return _classes_of(declared.__value__)
    if declared is Any or isinstance(declared, typing.TypeVar | typing.ForwardRef):
        return (object,)
    if not isinstance(declared, type):
        raise TypeError(f"of must be a type or an ArraySpec, not {declared!r}")
    try:
        isinstance(None, declared)
    except TypeError:  # a protocol that only a type checker can check
        return (object,)
    return (declared,)


ANYTHING = ElementType(object)
