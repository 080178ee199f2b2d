"""Wrapping arrays as PyTorch tensors."""

from typing import Any, Final

from chankit._core.arrays import is_bfloat16, refuse_mask
from chankit.pipeline.data.stacking import is_on_device

_DTYPES: Final = {
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
}


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        error.add_note("to_torch() needs PyTorch: pip install torch")
        raise
    return torch


def as_tensor(leaf: Any) -> Any:
    """A tensor over the memory of `leaf`, if that is a NumPy or device array of numbers."""
    import numpy as np

    on_host = isinstance(leaf, np.ndarray)
    if not (on_host or (is_on_device(leaf) and hasattr(leaf, "__dlpack__"))):
        return leaf
    if leaf.dtype.name not in _DTYPES:
        return leaf
    return _from_host(leaf) if on_host else _from_device(leaf)


def _from_host(array: Any) -> Any:
    refuse_mask(array, "an array for PyTorch")
    torch, dtype = import_torch(), array.dtype
    odd_strides = any(stride < 0 or stride % dtype.itemsize for stride in array.strides)
    if odd_strides or not (dtype.isnative and array.flags.aligned):
        array = array.astype(dtype.type, order="C")
    if is_bfloat16(dtype):
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array.view(dtype.name))  # Of two names for uint64, it knows one.


def _from_device(array: Any) -> Any:
    # DLPack would order only this thread's stream, and the consumer's is not known yet. So the
    # work ends first. The pool fences every stream before it reuses exported memory.
    array._settle()
    return import_torch().from_dlpack(array)
