"""Numba's types for a kernel's signature. Only `out` is writable, which the compiler enforces."""

from typing import Any

import numpy as np
from numba import from_dtype, types

from chankit.gpu.backends.half_arrays import HalfArray
from chankit.gpu.backends.interface import Kind, Signature

_HALVES = {"e": "float16", "E": "bfloat16"}


def index_type(ndim: int) -> Any:
    return types.int64 if ndim == 1 else shape_type(ndim)


def shape_type(ndim: int) -> Any:
    return types.Tuple((types.int64,) * ndim)


def argument_types(signature: Signature, aligned: bool = True) -> tuple[Any, ...]:
    """The types of `out` and of the arguments after it."""

    def convert(kind: Kind, readonly: bool) -> Any:
        if isinstance(kind, tuple):
            return types.Tuple([convert(item, readonly) for item in kind])
        if half := _HALVES.get(kind[0]):
            return HalfArray(half, convert("H" + kind[1:], readonly))
        element = from_dtype(np.dtype(kind[0]))
        if len(kind) == 1:
            return element
        return types.Array(element, int(kind[1:]), "C", readonly=readonly, aligned=aligned)

    return convert(signature.out, False), *(convert(kind, True) for kind in signature.args)


def as_stored(kind: Any) -> Any:
    """The type that tells how a value of `kind` lies in memory."""
    return kind.bits if isinstance(kind, HalfArray) else kind
