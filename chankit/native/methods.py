"""A channel's methods in compiled code.

Each definition gets the Numba types of its arguments. It refuses those that could never work, and
returns the type of its result and a function that emits its code.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from numba import extending, types
from numba.core import cgutils, imputils
from numba.core.typing import templates

from chankit.native import layout
from chankit.native.linking import WORD, call_linked
from chankit.native.lowering import EmittedCall, check_timeout, ring_of
from chankit.native.numba_types import ChannelType, ItemCell, check_array, check_item, raise_if

Definition = tuple[Any, Callable[..., Any]]

_methods: dict[str, Any] = {}


def _method(define: Callable[..., Definition]) -> Callable[..., Definition]:
    parameters = list(inspect.signature(define).parameters.values())[1:]
    pysig = inspect.Signature(parameters)

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key, prefer_literal = define, True

        def generic(self, args: Any, kws: Any) -> Any:
            given = pysig.bind(*args, **kws).arguments
            kinds = [given.get(parameter.name, types.none) for parameter in parameters]
            result, _ = define(self.this, *kinds)
            return templates.signature(result, *kinds, recvr=self.this).replace(pysig=pysig)

    @extending.lower_builtin(define, ChannelType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = define(*signature.args)[1](context, builder, *args)
        return context.get_dummy_value() if result is None else result

    _methods[define.__name__] = Template
    return define


@templates.infer_getattr
class _Methods(templates.AttributeTemplate):  # type: ignore[misc]
    key = ChannelType

    def generic_resolve(self, channel: ChannelType, name: str) -> Any:
        return types.BoundFunction(_methods[name], channel) if name in _methods else None


def check_receives(channel: ChannelType) -> None:
    if not channel.receives:
        raise TypeError("a sending end cannot receive; in a select, write sender.sending(item)")


@_method
def send(channel: ChannelType, item: Any, timeout: Any = None) -> Definition:
    check_item(channel, item)
    check_timeout(timeout)

    def emit(context: Any, builder: Any, end: Any, value: Any, seconds: Any) -> None:
        call = EmittedCall(context, builder, 1, (timeout, seconds))
        if channel.shape:
            call.check_shape(channel, item, value)
            call.add(end, True, call.rows(item, value)[0])
        else:
            cell = ItemCell(context, builder, channel)
            cell.write(item, value)
            call.add(end, True, cell.address)
        call.perform()
        call.fail_if(call.unsuccessful())
        call.release()

    return types.none, emit


@_method
def recv(channel: ChannelType, timeout: Any = None) -> Definition:
    check_receives(channel)
    check_timeout(timeout)

    def emit(context: Any, builder: Any, end: Any, seconds: Any) -> Any:
        call = EmittedCall(context, builder, 1, (timeout, seconds))
        item = call.receive(channel, end)
        call.fail_if(call.unsuccessful())
        return item

    return channel.yield_type, emit


@_method
def send_many(channel: ChannelType, items: Any, timeout: Any = None) -> Definition:
    if not channel.sends:
        raise TypeError("a receiving end cannot send")
    check_array(channel, items, 1 + len(channel.shape))
    check_timeout(timeout)

    def emit(context: Any, builder: Any, end: Any, array: Any, seconds: Any) -> None:
        call = EmittedCall(context, builder, 1, (timeout, seconds))
        call.check_shape(channel, items, array)
        address, count = call.rows(items, array)
        with builder.if_then(cgutils.is_not_null(builder, count)):
            call.add(end, True, address, count)
            call.perform()
            call.fail_if(call.unsuccessful(), counts_sent=True)
        call.release()

    return types.none, emit


@_method
def recv_into(channel: ChannelType, array: Any, timeout: Any = None) -> Definition:
    check_receives(channel)
    check_array(channel, array, 1 + len(channel.shape))
    if array.layout != "C" or not array.mutable:
        raise TypeError(f"recv_into needs a writable, contiguous array, but got {array}")
    check_timeout(timeout)

    def emit(context: Any, builder: Any, end: Any, target: Any, seconds: Any) -> Any:
        call = EmittedCall(context, builder, 1, (timeout, seconds))
        call.check_shape(channel, array, target)
        address, count = call.rows(array, target)
        empty = cgutils.is_null(builder, count)
        raise_if(context, builder, empty, ValueError, "recv_into needs room for at least one item")
        call.add(end, False, address, count)
        call.perform()
        call.fail_if(call.ended_badly())
        return call.outcome("moved")

    return types.int64, emit


@_method
def sending(channel: ChannelType, item: Any) -> Definition:
    check_item(channel, item)
    case = types.Tuple([channel, types.unliteral(item)])

    def emit(context: Any, builder: Any, end: Any, value: Any) -> Any:
        pair = context.make_tuple(builder, case, [end, context.cast(builder, value, item, case[1])])
        return imputils.impl_ret_borrowed(context, builder, case, pair)

    return case, emit


@_method
def close(channel: ChannelType) -> Definition:
    if not channel.sends:
        raise TypeError("a receiving end cannot close")

    def emit(context: Any, builder: Any, end: Any) -> None:
        call_linked(builder, "close", end, WORD(layout.CLOSED))

    return types.none, emit


@extending.type_callable(len)  # type: ignore[untyped-decorator]
def _type_len(context: Any) -> Any:
    return lambda channel: types.int64 if isinstance(channel, ChannelType) else None


@extending.lower_builtin(len, ChannelType)  # type: ignore[untyped-decorator]
def _len(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return call_linked(builder, "size", ring_of(builder, args[0]))


@extending.lower_builtin("iternext", ChannelType)  # type: ignore[untyped-decorator]
@imputils.iternext_impl(imputils.RefType.NEW)  # type: ignore[untyped-decorator]
def _next_item(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    check_receives(signature.args[0])
    call = EmittedCall(context, builder, 1, (types.none, None))
    item = call.receive(signature.args[0], args[0])
    call.fail_if(call.ended_badly())
    with builder.if_else(call.unsuccessful(), likely=False) as (drained, received):
        with drained:
            call.release()
            result.set_exhausted()
        with received:
            result.set_valid()
            result.yield_(item)
