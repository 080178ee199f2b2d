"""How arrays and tensors are pickled. Whoever has one has imported its library, so we need not."""

from __future__ import annotations

import functools
import math
import operator
import pickle
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Final

from chankit.processes.definitions import Reduced

if TYPE_CHECKING:
    from chankit.processes.shared import Block, Heap, Parcel

LARGE_BYTES: Final = 1 << 16

# By the size of an element, a dtype that NumPy has too. It has no `bfloat16`, for one.
_CARRIERS: Final = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


def array_type() -> Any:
    """`np.ndarray`, or else what `isinstance` finds nothing to be."""
    return getattr(sys.modules.get("numpy"), "ndarray", ())


def empty(heap: Heap, shape: Iterable[int] | int, dtype: Any) -> Any:
    import numpy as np

    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(f"an array of {dtype} holds pointers, which processes cannot share")
    lengths = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else (shape,)))
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape {shape!r} has a negative length")
    block: Any = heap.block(math.prod(lengths) * dtype.itemsize, True)
    return np.ndarray(lengths, dtype, block)


def shared(array: Any, parcel: Parcel) -> tuple[Block, str] | None:
    """A block that has the elements of a plain `array`, and their order, if it should have one."""
    if (block := parcel.borrow(array)) is not None:
        return block, "C"
    if array.nbytes < LARGE_BYTES or array.dtype.hasobject:
        return None
    block, order = parcel.heap.block(array.nbytes), "F" if array.flags.fnc else "C"
    type(array)(array.shape, array.dtype, block, order=order)[...] = array
    return block, order


def over(buffer: pickle.PickleBuffer, shape: tuple[int, ...], dtype: Any, order: str) -> Reduced:
    return array_type(), (shape, dtype, buffer, 0, None, order)


class _Recipe(Reduced):
    def __reduce__(self) -> Reduced:
        return tuple(self)


@functools.lru_cache(256)
def pickle_of_bare(shape: tuple[int, ...], dtype: str, order: str) -> bytes:
    """The pickle of an item that is just an array in a block."""
    recipe = _Recipe(over(pickle.PickleBuffer(bytearray()), shape, dtype, order))
    return pickle.dumps(recipe, 5, buffer_callback=lambda _: False)


def reduce_subclass(array: Any) -> Any:
    """As a view of a plain array, unless it has its own way."""
    kind, plain = type(array), array_type()
    ways = "__reduce__", "__reduce_ex__", "__setstate__"
    if all(getattr(kind, way) is getattr(plain, way) for way in ways):
        return plain.view, (plain.view(array, plain), kind)
    return NotImplemented


def is_plain_tensor(obj: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    return (
        type(obj) is getattr(torch, "Tensor", None)
        and obj.is_cpu
        and obj.layout is torch.strided
        and not (obj.is_quantized or obj.is_nested)
    )


def reduce_tensor(tensor: Any) -> Reduced:
    """As an array of its own elements. PyTorch would send all the storage that it is a view of."""
    carrier = getattr(sys.modules["torch"], _CARRIERS[tensor.element_size()])
    elements = tensor.detach().resolve_conj().resolve_neg().view(carrier).numpy()
    return _tensor, (elements, tensor.dtype, tensor.requires_grad, vars(tensor))


def _tensor(elements: Any, dtype: Any, requires_grad: bool, attributes: dict[str, Any]) -> Any:
    tensor = sys.modules["torch"].from_numpy(elements).view(dtype)  # `dtype` has imported it
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)
