"""A channel as a Numba type, and its items as Numba values."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numba import extending, from_dtype, types
from numba.core import cgutils, imputils
from numba.cpython import mathimpl
from numba.np.numpy_support import as_dtype

from chankit._core import numba_hooks
from chankit._core.version import VERSION
from chankit.native import layout
from chankit.native.items import converts, fields_agree, record_class
from chankit.native.linking import WORD, field_pointer

# Numba sees a change only in a cached function's own file, not in the code that we emit into it.
_SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:8]


class ChannelType(types.SimpleIteratorType):  # type: ignore[misc]
    """The address of a `layout.End`.

    It is not reference-counted, because Numba leaks counted references whenever code raises. The
    caller keeps an argument alive. The name retires users' caches when chankit changes.
    """

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], sends: bool, receives: bool
    ) -> None:
        self.numpy_dtype, self.shape, self.sends, self.receives = dtype, shape, sends, receives
        self.element = item = from_dtype(dtype)
        if shape:
            item = types.Array(item, len(shape), "C")
        elif dtype.names:  # A Numba record owns no memory, and would dangle.
            fields = [from_dtype(dtype[name]) for name in dtype.names]
            item = types.BaseTuple.from_types(fields, record_class(dtype.names))
        role = "NativeChannel" if sends and receives else "Sender" if sends else "Receiver"
        name = f"chankit-{VERSION}-{_SOURCES}.{role}({self.element}, {shape})"
        super().__init__(name, item)


@extending.register_model(ChannelType)
class _ChannelModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, channel: ChannelType) -> None:
        super().__init__(manager, channel, WORD)

    def as_data(self, builder: Any, end: Any) -> Any:
        # It is going into a list, a generator or the like, which may outlive the call.
        with builder.if_then(cgutils.is_not_null(builder, end)):
            pinned = field_pointer(builder, layout.End, end, "pinned")
            builder.store_atomic(WORD(1), pinned, "monotonic", 8)
        return end


@extending.register_model(types.StructRefPayload)
class _PayloadModel(extending.models.StructPayloadModel):  # type: ignore[misc]
    """Numba's own, except that a `StructRef` pins its channels, as all other containers do."""

    def __init__(self, manager: Any, payload: Any) -> None:
        super().__init__(manager, payload)
        if any(isinstance(kind, ChannelType) for kind in self.traverse_types()):
            numba_hooks.show_stores_to_models(payload)


@extending.unbox(ChannelType)  # type: ignore[untyped-decorator]
def _unbox(channel: ChannelType, end: Any, c: Any) -> Any:
    address = cgutils.alloca_once_value(c.builder, WORD(0))
    result = c.pyapi.call_method(end, "_enter_compiled_code")
    failed = cgutils.is_null(c.builder, result)
    with c.builder.if_then(c.builder.not_(failed)):
        c.builder.store(c.pyapi.long_as_longlong(result), address)
        c.pyapi.decref(result)
    return extending.NativeValue(c.builder.load(address), is_error=failed)


@imputils.lower_constant(ChannelType)  # type: ignore[untyped-decorator]
def _refuse_global(context: Any, builder: Any, kind: ChannelType, channel: Any) -> None:
    raise TypeError(f"compiled code must get {channel!r} as an argument, not a global or closure")


def check_item(channel: ChannelType, item: Any) -> None:
    """Refuse, as the caller is compiled, an item that the channel could never hold."""
    dtype = channel.numpy_dtype
    if not channel.sends:
        raise TypeError("a receiving end cannot send")
    if channel.shape:
        check_array(channel, item, len(channel.shape))
    elif dtype.names is None:
        _check_scalar(item, dtype)
    else:
        fields, names = _fields_of(item), getattr(item, "fields", None)
        if isinstance(item, types.Record):
            names = [name for name, _ in item.members]
        if not fields_agree(dtype, len(fields), names):
            raise TypeError(f"the channel takes records of {dtype.names}, but got {item}")
        for index, field in enumerate(fields):
            _check_scalar(field, dtype[index])


def check_array(channel: ChannelType, array: Any, ndim: int) -> None:
    if not (
        isinstance(array, types.Array) and (array.dtype, array.ndim) == (channel.element, ndim)
    ):
        raise TypeError(
            f"the channel needs a {ndim}-D array of {channel.numpy_dtype} here, but got {array}"
        )


def _fields_of(item: Any) -> list[Any]:
    if isinstance(item, types.Record):
        return [field for _, field in item.members]
    return list(item) if isinstance(item, types.BaseTuple) else []


def _check_scalar(given: Any, dtype: np.dtype[Any]) -> None:
    plain = types.unliteral(given)
    number = isinstance(plain, types.Number | types.Boolean)
    if plain != from_dtype(dtype) and not (number and converts(as_dtype(plain).kind, dtype)):
        raise TypeError(f"the channel takes {dtype}, but got {plain}")
    if isinstance(given, types.IntegerLiteral) and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min <= given.literal_value <= limits.max:
            raise OverflowError(
                f"the channel takes {dtype}, which cannot hold {given.literal_value}"
            )


class ItemCell:
    """Emits room on the stack for one scalar or record, and the code that fills and reads it."""

    def __init__(self, context: Any, builder: Any, channel: ChannelType) -> None:
        self._context, self._builder, self._channel = context, builder, channel
        dtype = channel.numpy_dtype
        words = -(-dtype.itemsize // 8)
        self._space = cgutils.alloca_once(builder, WORD, size=words)
        cgutils.memset(builder, self._space, WORD(8 * words), 0)
        self.address = builder.ptrtoint(self._space, WORD)
        fields = [dtype.fields[name][:2] for name in dtype.names or ()] or [(dtype, 0)]  # type: ignore[index]
        self._fields = [(from_dtype(part), offset) for part, offset in fields]

    def write(self, item_type: Any, item: Any) -> None:
        context, builder = self._context, self._builder
        if isinstance(item_type, types.Record):
            parts = [
                (
                    kind,
                    context.get_getattr(item_type, name)(context, builder, item_type, item, name),
                )
                for name, kind in item_type.members
            ]
        elif isinstance(item_type, types.BaseTuple):
            parts = list(zip(item_type, cgutils.unpack_tuple(builder, item), strict=True))
        else:
            parts = [(item_type, item)]
        for (kind, offset), (given, value) in zip(self._fields, parts, strict=True):
            value = self._converted(value, types.unliteral(given), kind)
            context.pack_value(builder, kind, value, self._pointer(kind, offset), align=1)

    def read(self) -> Any:
        context, builder = self._context, self._builder
        values = [
            context.unpack_value(builder, kind, self._pointer(kind, offset), align=1)
            for kind, offset in self._fields
        ]
        if self._channel.numpy_dtype.names is None:
            return values[0]
        return context.make_tuple(builder, self._channel.yield_type, values)

    def _pointer(self, kind: Any, offset: int) -> Any:
        pointer = self._context.get_data_type(kind).as_pointer()
        return self._builder.inttoptr(self._builder.add(self.address, WORD(offset)), pointer)

    def _converted(self, value: Any, given: Any, kind: Any) -> Any:
        context, builder = self._context, self._builder
        if isinstance(given, types.Boolean) and isinstance(kind, types.Complex):
            value, given = context.cast(builder, value, given, types.int8), types.int8
        result = context.cast(builder, value, given, kind)
        if np.can_cast(as_dtype(given), as_dtype(kind)):
            return result
        if isinstance(kind, types.Integer):
            lost = builder.icmp_signed("!=", context.cast(builder, result, kind, given), value)
            if given.signed != kind.signed:
                signed = value if given.signed else result
                lost = builder.or_(lost, cgutils.is_neg_int(builder, signed))
        else:
            lost = cgutils.false_bit
            for before, after in zip(self._parts(value, given), self._parts(result, kind)):  # noqa: B905
                finite = mathimpl.is_finite(builder, before)
                lost = builder.or_(lost, builder.and_(finite, mathimpl.is_inf(builder, after)))
        raise_if(
            context, builder, lost, OverflowError, f"the channel's {kind} cannot hold the item"
        )
        return result

    def _parts(self, number: Any, kind: Any) -> list[Any]:
        if isinstance(kind, types.Complex):
            return cgutils.unpack_tuple(self._builder, number, 2)  # type: ignore[no-any-return]
        return [number] if isinstance(kind, types.Float) else []


def raise_if(context: Any, builder: Any, condition: Any, error: type, *args: object) -> None:
    """Emit a conditional `raise`."""
    with builder.if_then(condition, likely=False):
        context.call_conv.return_user_exc(builder, error, args)
