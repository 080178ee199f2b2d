"""Arrays of `float16` and `bfloat16` in compiled code: a load gives `float32`, a store rounds.

To Numba, such an array is a type of its own with the very layout of an array of `uint16`. Each
operation is passed on to that array, and converts the element. Both of Numba's targets see these
definitions.
"""

from __future__ import annotations

import operator
from typing import Any

from numba import types
from numba.core import imputils
from numba.core.datamodel import models
from numba.core.errors import TypingError
from numba.core.typing import arraydecl, templates
from numba.extending import lower_builtin, lower_getattr_generic, register_model, unbox

from chankit.gpu.backends.half_floats import narrow, widen

_REAL = (types.Float, types.Integer, types.Boolean)


class HalfArray(types.IterableType):  # type: ignore[misc]
    """An array of the type called `dtype`, which is stored as the array `bits`."""

    def __init__(self, dtype: str, bits: Any) -> None:
        self.dtype, self.bits = dtype, bits
        self.ndim, self.mutable = bits.ndim, bits.mutable
        super().__init__(bits.name.replace("uint16", dtype))

    @property
    def iterator_type(self) -> HalfIterator:
        return HalfIterator(self)

    def shown(self, stored: Any) -> Any:
        """The type that a kernel sees for an element or a view of `bits`."""
        return HalfArray(self.dtype, stored) if isinstance(stored, types.Array) else types.float32

    def show(self, builder: Any, stored: Any, value: Any) -> Any:
        return value if isinstance(stored, types.Array) else widen(builder, self.dtype, value)


class HalfIterator(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, array: HalfArray) -> None:
        self.array, self.bits = array, array.bits.iterator_type
        super().__init__(f"iter({array})", array.shown(self.bits.yield_type))


@register_model(HalfArray)
class _ArrayModel(models.ArrayModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: HalfArray) -> None:
        super().__init__(manager, kind.bits)


@register_model(HalfIterator)
class _IteratorModel(models.ArrayIterator):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: HalfIterator) -> None:
        super().__init__(manager, kind.bits)


@unbox(HalfArray)  # type: ignore[untyped-decorator]
def _unbox(kind: HalfArray, array: Any, unboxer: Any) -> Any:
    return unboxer.unbox(kind.bits, array)


@templates.infer_getattr
class _Attributes(templates.AttributeTemplate):  # type: ignore[misc]
    key = HalfArray

    def generic_resolve(self, array: HalfArray, name: str) -> Any:
        if name in ("shape", "size", "ndim"):
            return self.context.resolve_getattr(array.bits, name)
        return None


@templates.infer_global(len)
class _Length(templates.AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: tuple[Any, ...], keywords: Any) -> Any:
        is_ours = len(args) == 1 and isinstance(args[0], HalfArray) and args[0].ndim
        return types.intp(*args) if is_ours else None


@templates.infer_global(operator.getitem)
class _Load(templates.AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: tuple[Any, ...], keywords: Any) -> Any:
        array, index = args
        if found := _indexing(array, index):
            return templates.signature(array.shown(found.result), array, found.index)
        return None


@templates.infer_global(operator.setitem)
class _Store(templates.AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: tuple[Any, ...], keywords: Any) -> Any:
        array, index, value = args
        if not (found := _indexing(array, index)):
            return None
        if not array.mutable:
            raise TypingError(f"Cannot modify {array}")
        return types.none(array, found.index, value) if isinstance(value, _REAL) else None


def _indexing(array: Any, index: Any) -> Any:
    return isinstance(array, HalfArray) and arraydecl.get_array_index_type(array.bits, index)


@lower_getattr_generic(HalfArray)  # type: ignore[untyped-decorator]
def _attribute(context: Any, builder: Any, array: HalfArray, value: Any, name: str) -> Any:
    return context.get_getattr(array.bits, name)(context, builder, array.bits, value, name)


@lower_builtin(len, HalfArray)  # type: ignore[untyped-decorator]
def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return imputils.call_len(context, builder, signature.args[0].bits, values[0])


@lower_builtin(operator.getitem, HalfArray, types.Any)  # type: ignore[untyped-decorator]
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, index = signature.args
    stored = _indexing(array, index).result
    load = context.get_function(operator.getitem, templates.signature(stored, array.bits, index))
    return array.show(builder, stored, load(builder, values))


@lower_builtin(operator.setitem, HalfArray, types.Any, types.Any)  # type: ignore[untyped-decorator]
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, index, kind = signature.args
    bits = narrow(context, builder, array.dtype, values[2], kind)
    store = context.get_function(operator.setitem, types.none(array.bits, index, types.uint16))
    return store(builder, [*values[:2], bits])


@lower_builtin("getiter", HalfArray)  # type: ignore[untyped-decorator]
def _iterate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return imputils.call_getiter(context, builder, signature.args[0].bits, values[0])


@lower_builtin("iternext", HalfIterator)  # type: ignore[untyped-decorator]
def _next(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    # Not as a decorator: the CUDA target ignores a definition that is Numba's own wrapper.
    return imputils.iternext_impl(imputils.RefType.NEW)(_step)(context, builder, signature, values)


def _step(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    (iterator,) = signature.args
    step = imputils.call_iternext(context, builder, iterator.bits, values[0])
    result.set_valid(step.is_valid())
    with builder.if_then(step.is_valid()):
        result.yield_(iterator.array.show(builder, iterator.bits.yield_type, step.yielded_value()))
