"""What a kernel may be given: device arrays, numbers, and tuples of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chankit.gpu import exchange
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import NUMBERS, Kind, View
from chankit.gpu.programs import is_computable
from chankit.gpu.ragged import Ragged
from chankit.gpu.stream import Stream

_FIXED_WIDTH = frozenset(NUMBERS) - {int}


def unwrap(
    args: Sequence[Any], names: Sequence[str], forms: list[object], arrays: list[DeviceArray]
) -> tuple[Any, ...]:
    """What a back end takes for `args`. Every launch runs this, so it does no more than it must.

    Their arrays are added to `arrays`, and their types, dtypes and shapes to `forms`.
    """
    values: list[Any] = []
    for arg in args:
        if type(arg) is DeviceArray:
            arrays.append(arg)
            arg = arg._view
            forms += (arg.dtype, arg.shape)
        elif type(arg) in _FIXED_WIDTH:
            forms.append(type(arg))
        elif isinstance(arg, tuple):
            forms.append(len(arg))
            arg = unwrap(arg, _item_names(names[len(values)], arg), forms, arrays)
        else:
            arg = _as_number(arg, names[len(values)])
            forms.append(type(arg))
        values.append(arg)
    return tuple(values)


def kind_of(value: Any, name: str) -> Kind:
    """The kind of something that `unwrap` has given."""
    if type(value) is tuple:
        return tuple(map(kind_of, value, _item_names(name, value)))
    if type(value) is not View:
        return NUMBERS[type(value)]
    if not is_computable(value.dtype):
        raise TypeError(f"{name} holds {value.dtype}, which kernels cannot compute with")
    return value.kind


def _item_names(name: str, items: tuple[Any, ...]) -> list[str]:
    return [f"{name}[{at}]" for at in range(len(items))]


def _as_number(value: Any, name: str) -> int | np.float32:
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            remedy = f"; pass np.uint64({name})" if 0 < value < 1 << 64 else ""
            raise OverflowError(f"{name} does not fit in an int64{remedy}")
        return int(value)
    if isinstance(value, np.generic) and is_computable(value.dtype):
        return np.float32(value)  # A half, as if it were loaded from an array.
    if isinstance(value, Ragged):
        raise TypeError(f"{name} is a Ragged; pass its values and offsets")
    if isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a host array; pass device.upload({name})")
    if exchange.is_foreign(value):
        raise TypeError(f"{name} is another library's array; pass device.asarray({name})")
    raise TypeError(
        f"{name} must be a DeviceArray, a number or a tuple of them, not {type(value).__name__}"
    )


def apart_from(
    outputs: list[DeviceArray], args: tuple[Any, ...], inplace: bool, stream: Stream
) -> tuple[tuple[Any, ...], list[tuple[DeviceArray, DeviceArray]]]:
    """`args`, with a new array in place of each that a write to `outputs` could change.

    Also each new array, paired with the one that is yet to be copied into it.
    """
    copies: dict[tuple[Any, ...], tuple[DeviceArray, DeviceArray]] = {}

    def protect(arg: Any) -> Any:
        if type(arg) is not DeviceArray or not overlaps([arg], outputs, inplace):
            return arg
        if (key := (arg._view.address, arg.shape, arg.dtype)) not in copies:
            copies[key] = DeviceArray._new(arg._engine, arg.shape, arg.dtype, stream), arg
        return copies[key][0]

    return _map_items(protect, args), list(copies.values())


def _map_items(change: Callable[[Any], Any], items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_map_items(change, x) if isinstance(x, tuple) else change(x) for x in items)


def overlaps(inputs: list[DeviceArray], outputs: list[DeviceArray], inplace: bool) -> bool:
    """Whether an input shares bytes with an output, other than by being that one `inplace`.

    Addresses are compared, since two arrays may wrap the same memory of another library.
    """
    for output in outputs:
        out = output._view
        for array in inputs:
            x = array._view
            if -x.nbytes < x.address - out.address < out.nbytes and x.nbytes and out.nbytes:
                same = (x.address, x.nbytes, x.shape) == (out.address, out.nbytes, out.shape)
                if not (inplace and same):
                    return True
    return False
