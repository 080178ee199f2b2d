"""An `np.memmap`, or a view of one, that crosses as a map of the same file."""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any

from chankit.processes import support
from chankit.processes.definitions import Reduced


def reduce(array: Any) -> Reduced | None:
    """`None` if it has to be copied: no other process could see its elements in a file."""
    numpy, whole = sys.modules["numpy"], array
    while (base := _base_of(whole)) is not None:
        whole = base
    if not (isinstance(whole, numpy.memmap) and isinstance(whole.base, mmap.mmap) and array.size):
        return None
    if whole.mode == "c" or whole.filename is None or _is_unlinked(whole):
        return None
    if type(array) not in (numpy.memmap, numpy.ndarray):
        return None
    mode = "r" if whole.mode == "r" else "r+"  # `w+` would empty the file
    file = whole.filename, mode, whole.offset, whole.nbytes
    place = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
    return _mapped, (type(array), file, place, array.flags.writeable)


def _base_of(array: Any) -> Any:
    """The array that it is a view of, if any. `as_strided` puts a holder between them."""
    bases = array.base, getattr(array.base, "base", None)
    return next((base for base in bases if isinstance(base, sys.modules["numpy"].ndarray)), None)


def _is_unlinked(whole: Any) -> bool:
    if not os.path.exists(whole.filename):
        return True
    if not support.has_rings():
        return False
    from chankit.processes.shared import is_unlinked

    return is_unlinked(whole.ctypes.data)


def _mapped(kind: Any, file: tuple[Any, ...], place: tuple[Any, ...], writeable: bool) -> Any:
    numpy = sys.modules["numpy"]  # `kind` has imported it
    (filename, mode, offset, size), (shape, dtype, start, strides) = file, place
    whole = numpy.memmap(filename, "uint8", mode, offset, size)
    array = numpy.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is numpy.memmap:
        array.__array_finalize__(whole)  # for its `filename` and `mode`
    array.flags.writeable = writeable
    return array
