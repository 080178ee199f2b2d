"""Launching a function that Numba has compiled, by the driver's own call.

This packs Numba's layout of parameters itself, which is far quicker than Numba's launch. That
layout is not promised to be stable, so a test compares the two byte for byte.
"""

from __future__ import annotations

import array
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from chankit.gpu.backends.cuda_driver import check, driver
from chankit.gpu.backends.interface import NUMBERS, Values, View

# Three lengths of the grid, three of a block, and the shared bytes.
Configuration: TypeAlias = tuple[int, ...]

_COMPLEX = {complex: "dd", np.complex128: "dd", np.complex64: "ff"}


class Launcher:
    """Launches a loaded function on `constants`, and then arguments shaped like `example`.

    Each parameter has a word of its own, so whatever its width an integer that is not negative can
    be stored as a whole word. Addresses and numbers come first, and a launch writes only those.
    The device's lock guards them.
    """

    def __init__(self, function: Any, constants: Sequence[int], example: tuple[Any, ...]) -> None:
        parameters = [*constants, *_parameters(example)]
        codes = [each for each in parameters if isinstance(each, str)]
        fixed = [each for each in parameters if not isinstance(each, str)]
        self._function = function
        self._words = array.array("Q", [0] * len(codes) + fixed)
        self._store = struct.Struct("".join(f"{code}0Q" for code in codes)).pack_into
        start = self._words.buffer_info()[0]
        varying, constant = itertools.count(start, 8), itertools.count(start + 8 * len(codes), 8)
        places = [next(varying if isinstance(each, str) else constant) for each in parameters]
        self._pointers = array.array("Q", places)
        self._address = self._pointers.buffer_info()[0]

    def launch(self, configuration: Configuration, values: Values, queue: Any) -> None:
        self._store(self._words, 0, *_varying(values, []))
        gx, gy, gz, bx, by, bz, shared = configuration  # Quicker than a star in the call.
        returned = driver.cuLaunchKernel(
            self._function, gx, gy, gz, bx, by, bz, shared, queue.stream, self._address, 0
        )
        if returned[0]:
            check("cuLaunchKernel", returned)


def _parameters(value: Any) -> Iterator[int | str]:
    """Each parameter: its value if the shapes decide that, and otherwise its code for `struct`."""
    if type(value) is tuple:
        for item in value:
            yield from _parameters(item)
    elif type(value) is View:
        strides = [value.dtype.itemsize]
        for length in reversed(value.shape):
            strides.append(strides[-1] * length)
        yield from (0, 0, value.size, strides[0], "Q")  # It has no owner and no parent.
        yield from (*value.shape, *reversed(strides[:-1]))
    else:
        yield from _COMPLEX.get(type(value)) or NUMBERS[type(value)]


def _varying(args: tuple[Any, ...], values: list[Any]) -> list[Any]:
    for arg in args:
        if type(arg) is View:
            values.append(arg.address)
        elif type(arg) is tuple:
            _varying(arg, values)
        elif type(arg) in _COMPLEX:
            values += (arg.real, arg.imag)
        else:
            values.append(arg)
    return values
