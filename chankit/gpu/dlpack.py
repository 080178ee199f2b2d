"""DLPack with bfloat16, which NumPy can neither export nor import.

Such an array passes NumPy as uint16, and the type's code is rewritten in the capsule. Each export
makes a capsule of its own, so nobody else sees the change.
"""

from __future__ import annotations

import ctypes
from typing import Any, Final

import numpy as np

from chankit._core.arrays import bfloat16, is_bfloat16
from chankit.gpu.backends.interface import HostArray

_UINT: Final = 1
_BFLOAT: Final = 4


class _Tensor(ctypes.Structure):
    """The start of dlpack.h's `DLTensor`, which also starts a `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a `DLManagedTensorVersioned` whose major version is 1."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since other libraries set the types of those in `ctypes.pythonapi`.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype under which to export an array of `dtype`, before it is `labelled`."""
    return np.dtype(np.uint16) if is_bfloat16(dtype) else dtype


def labelled(capsule: object, dtype: np.dtype[Any]) -> object:
    """`capsule`, which holds the `carrier` of `dtype`, made to hold `dtype`."""
    if is_bfloat16(dtype) and not _recode(capsule, _UINT, _BFLOAT):
        raise BufferError("bfloat16 cannot be exported in this version of DLPack")
    return capsule


def from_numpy(array: HostArray, options: dict[str, Any]) -> object:
    """`array.__dlpack__(**options)`."""
    return labelled(array.view(carrier(array.dtype)).__dlpack__(**options), array.dtype)


def to_numpy(foreign: Any) -> HostArray:
    """`np.from_dlpack(foreign)`."""
    foreign, may_write = exportable(foreign)
    producer = _Producer(foreign)
    array = np.from_dlpack(producer)
    if not may_write:
        array.flags.writeable = False
    return array.view(bfloat16()) if producer.recoded else array


def exportable(foreign: Any) -> tuple[Any, bool]:
    """`foreign` without what DLPack cannot say of a tensor, and whether it may be written."""
    for lazy in ("conj", "neg"):
        if hasattr(foreign, f"resolve_{lazy}") and getattr(foreign, f"is_{lazy}")():
            raise BufferError(
                f"this tensor's memory does not hold its values; pass its resolve_{lazy}()"
            )
    if getattr(foreign, "requires_grad", False):
        return foreign.detach(), False  # Autograd would not notice a write.
    return foreign, True


class _Producer:
    """Another library's array, with uint16 in place of bfloat16."""

    def __init__(self, foreign: Any) -> None:
        self._foreign = foreign
        self.recoded = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._foreign.__dlpack__(**options)
        self.recoded = _recode(capsule, _BFLOAT, _UINT)
        return capsule


def _recode(capsule: object, old: int, new: int) -> bool:
    """If the capsule holds 16-bit elements with the code `old`, give them `new`."""
    if _is_named(capsule, b"dltensor"):
        tensor = _Tensor.from_address(_address_in(capsule, b"dltensor"))
    elif _is_named(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_address_in(capsule, b"dltensor_versioned"))
        if versioned.major != 1:
            return False
        tensor = versioned.tensor
    else:
        return False
    if (tensor.code, tensor.bits) != (old, 16):
        return False
    tensor.code = new
    return True
