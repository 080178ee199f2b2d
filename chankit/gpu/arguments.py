"""What a kernel may be given: device arrays, numbers, and tuples of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from chankit.gpu import exchange
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import Kind
from chankit.gpu.programs import NUMBERS, is_computable
from chankit.gpu.ragged import Ragged

_NUMBERS = NUMBERS | {bool: "?", float: "d", complex: "D"}


def unwrap(value: Any, name: str, arrays: list[DeviceArray]) -> tuple[Kind, Any]:
    """The kind of `value`, and what a back end takes for it. Its arrays are added to `arrays`."""
    if type(value) is DeviceArray:
        view = value._view
        if not is_computable(view.dtype):
            raise TypeError(f"{name} holds {view.dtype}, which kernels cannot compute with")
        arrays.append(value)
        return view.kind, view
    if kind := _NUMBERS.get(type(value)):
        return kind, value
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise OverflowError(f"{name} does not fit in an int64")
        return "q", int(value)
    if isinstance(value, tuple):
        items = [unwrap(item, f"{name}[{at}]", arrays) for at, item in enumerate(value)]
        return tuple(kind for kind, _ in items), tuple(item for _, item in items)
    if isinstance(value, np.generic) and is_computable(value.dtype):
        return "f", np.float32(value)  # A half, as if it were loaded from an array.
    if isinstance(value, Ragged):
        raise TypeError(f"{name} is a Ragged; pass its values and offsets")
    if isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a host array; pass device.upload({name})")
    if exchange.is_foreign(value):
        raise TypeError(f"{name} is another library's array; pass device.asarray({name})")
    raise TypeError(
        f"{name} must be a DeviceArray, a number or a tuple of them, not {type(value).__name__}"
    )


def apart_from(outputs: list[DeviceArray], args: tuple[Any, ...], inplace: bool) -> tuple[Any, ...]:
    """`args`, with a copy in place of each array that a write to `outputs` could change."""
    copies: dict[tuple[Any, ...], DeviceArray] = {}

    def protect(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(protect, arg))
        if type(arg) is not DeviceArray or not overlaps([arg], outputs, inplace):
            return arg
        if (key := (arg._view.address, arg.shape, arg.dtype)) not in copies:
            copies[key] = arg.copy()
        return copies[key]

    return tuple(map(protect, args))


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
