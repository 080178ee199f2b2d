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
    """In terms of plain arrays, unless it has its own way."""
    kind, plain = type(array), array_type()
    if kind is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
        return functools.partial(kind, fill_value=array._fill_value), (array.data, array.mask)
    if _pickles_as(plain, kind):
        return plain.view, (plain.view(array, plain), kind)
    return NotImplemented


def _pickles_as(base: type, kind: type) -> bool:
    ways = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
    return all(getattr(kind, way) is getattr(base, way) for way in ways)


def is_plain_tensor(obj: Any) -> bool:
    """Whether it is no more than elements in this process's memory, a class and a `__dict__`."""
    torch: Any = sys.modules.get("torch")
    kind: Any = type(obj)
    return (
        issubclass(type(obj), getattr(torch, "Tensor", ()))
        and _pickles_as(torch.Tensor, kind)
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not hasattr(kind, "__slots__")
        and obj.is_cpu
        and obj.layout is torch.strided
        and not (obj.is_quantized or obj.is_nested)
    )


def reduce_tensor(tensor: Any) -> Reduced:
    """As an array of its own elements. PyTorch would send all the storage that it is a view of."""
    import numpy as np

    torch = sys.modules["torch"]
    plain = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg()
    # Not `numpy()`, after which the sender could never resize its tensor.
    elements = np.from_dlpack(plain.view(getattr(torch, _CARRIERS[plain.element_size()])))
    return _tensor, (type(tensor), elements, plain.dtype, tensor.requires_grad, vars(tensor))


def _tensor(
    kind: type, elements: Any, dtype: Any, requires_grad: bool, attributes: dict[str, Any]
) -> Any:
    torch = sys.modules["torch"]  # `dtype` has imported it
    tensor = torch.from_numpy(elements).view(dtype).as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor.requires_grad_() if requires_grad else tensor
