"""Launching a function that Numba has compiled, by the driver's own call.

This packs Numba's layout of parameters itself, which is far quicker than Numba's launch. That
layout is not promised to be stable, so a test compares the two byte for byte.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from chankit.gpu.backends.cuda_driver import check, driver
from chankit.gpu.backends.interface import Kind, Shape, View

_COMPLEX = (complex, np.complex64)


class Launcher:
    """Launches one loaded function. The device's lock guards its buffer of parameters."""

    def __init__(self, function: Any, kinds: Kind) -> None:
        self.function = function
        codes = _struct_codes(kinds)
        self._layout = struct.Struct(codes)
        self._values = ctypes.create_string_buffer(self._layout.size)
        offsets = [
            struct.calcsize(codes[: at + 1]) - struct.calcsize(code)
            for at, code in enumerate(codes)
        ]
        base = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(codes))(*(base + offset for offset in offsets))
        self._address = ctypes.addressof(self._pointers)

    def launch(self, stream: Any, configuration: tuple[int, ...], values: list[Any]) -> None:
        """`configuration` is three lengths of the grid, three of a block, and the shared bytes."""
        self._layout.pack_into(self._values, 0, *values)
        launched = driver.cuLaunchKernel(self.function, *configuration, stream, self._address, 0)
        check("cuLaunchKernel", launched)


def flatten(args: Iterable[Any], values: list[Any]) -> list[Any]:
    """Add the parameters that stand for `args` to `values`, and return that."""
    for arg in args:
        if type(arg) is View:
            itemsize = arg.dtype.itemsize
            values += (0, 0, arg.size, itemsize, arg.address)  # It has no owner and no parent.
            values += _shape_and_strides(arg.shape, itemsize)
        elif type(arg) is tuple:
            flatten(arg, values)
        elif isinstance(arg, _COMPLEX):
            values += (arg.real, arg.imag)
        else:
            values.append(arg)
    return values


@functools.lru_cache(1024)
def _shape_and_strides(shape: Shape, stride: int) -> tuple[int, ...]:
    strides = []
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return *shape, *reversed(strides)


def _struct_codes(kind: Kind) -> str:
    if isinstance(kind, tuple):
        return "".join(map(_struct_codes, kind))
    if len(kind) > 1:
        return "QQqqQ" + "qq" * int(kind[1:])
    return {"F": "ff", "D": "dd"}.get(kind, kind)
