"""`select` in compiled code."""

from __future__ import annotations

import inspect
from typing import Any

from numba import extending, types
from numba.core import cgutils
from numba.core.typing import templates

from chankit.native import layout
from chankit.native.linking import WORD
from chankit.native.lowering import EmittedCall, check_timeout
from chankit.native.methods import check_receives
from chankit.native.numba_types import ChannelType, ItemCell, check_item


def select(
    *cases: Any, timeout: float | None = None, biased: bool = False
) -> tuple[int, bool, tuple[Any, ...]]:
    """In compiled code, wait until a case is ready, and do exactly that one.

    A case is a `NativeChannel` to receive from, `channel.sending(item)`, or `None`, which is never
    ready. Channels may also come as one tuple. The choice among ready cases is uniform, or the
    first if `biased`.

    Returns:
        `key, ok, values`. `key` is the case's position, or -1 on timeout. `ok` is false if its
            channel is closed. `values[i]` is the item that case `i` received or offered, else
            zero. Unless the cases' items have one type, `i` must be a constant.
    """
    raise TypeError("native.select is for compiled code; in Python, use chankit.select")


def _channel_of(case: Any) -> ChannelType | None:
    """Check the type of a case, and return its channel's."""
    if isinstance(case, types.Optional):
        case = case.type
    if isinstance(case, ChannelType):
        check_receives(case)
        return case
    if isinstance(case, types.Tuple) and len(case) == 2 and isinstance(case[0], ChannelType):
        check_item(*case)
        return case[0]
    if isinstance(case, types.NoneType):
        return None
    raise TypeError(f"a case must be a NativeChannel, channel.sending(item) or None, not {case}")


def _is_row_of_channels(cases: Any) -> bool:
    """Whether the cases come as one tuple, since Numba allows no keywords after `*channels`."""
    row = cases[0] if len(cases) == 1 else None
    return isinstance(row, types.BaseTuple) and all(isinstance(each, ChannelType) for each in row)


def _channels_of(cases: Any) -> list[Any]:
    """A case that is always `None` takes another's type, so that `values` can stay uniform."""
    channels = [_channel_of(case) for case in cases]
    some = next((channel for channel in channels if channel is not None), None)
    return [some if channel is None else channel for channel in channels]


@templates.infer_global(select)
class _Select(templates.AbstractTemplate):  # type: ignore[misc]
    # Numba cannot bind keywords that follow *cases, so each call gets a signature of its own.
    def generic(self, args: Any, kws: Any) -> Any:
        if unknown := set(kws) - {"timeout", "biased"}:
            raise TypeError(f"native.select takes its cases by position, not as {min(unknown)}=")
        timeout = kws.get("timeout", types.none)
        check_timeout(timeout)
        channels = _channels_of(args[0] if _is_row_of_channels(args) else args)
        items = [types.none if each is None else each.yield_type for each in channels]
        result = types.Tuple([types.int64, types.boolean, types.Tuple(items)])
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(f"case{index}", kind) for index in range(len(args))]
        parameters += [inspect.Parameter("timeout", kind, default=None)]
        parameters += [inspect.Parameter("biased", kind, default=False)]
        return result(*args, timeout, types.boolean).replace(pysig=inspect.Signature(parameters))


class _Case:
    """Emits the code for one case, which may turn out to be `None`."""

    def __init__(self, call: EmittedCall, channel: ChannelType, kind: Any, value: Any) -> None:
        self._call, self._channel, self._present = call, channel, cgutils.true_bit
        if isinstance(kind, types.Optional):
            optional = call.context.make_helper(call.builder, kind, value)
            self._present = cgutils.as_bool_bit(call.builder, optional.valid)
            kind, value = kind.type, optional.data
        self._cell = None if channel.shape else ItemCell(call.context, call.builder, channel)
        self._end, self._item = (None if kind == types.none else value), None
        if isinstance(kind, types.Tuple):
            self._end, item = cgutils.unpack_tuple(call.builder, value)
            self._item = kind[1], item
            with call.builder.if_then(self._present):
                if self._cell is None:
                    call.check_shape(channel, *self._item)
                else:
                    self._cell.write(*self._item)

    def add(self, key: int) -> None:
        call = self._call
        if self._cell is None:
            self._array, address = call.new_array(self._channel, zeroed=True)
        else:
            address = self._cell.address
        if self._end is None:
            return
        with call.builder.if_then(self._present):
            if self._cell is None and self._item is not None:
                signature = types.none(self._channel.yield_type, self._item[0])
                arrays = [self._array, self._item[1]]
                call.context.compile_internal(call.builder, _assign, signature, arrays)
            call.add(self._end, self._item is not None, address, key=key)

    def value(self) -> Any:
        return self._array if self._cell is None else self._cell.read()


def _assign(target: Any, source: Any) -> None:
    for index, element in enumerate(source.flat):
        target.flat[index] = element


@extending.lower_builtin(select, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _select(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    *kinds, timeout, _ = signature.args
    given = args[:-2]
    if _is_row_of_channels(kinds):
        kinds, given = list(kinds[0]), cgutils.unpack_tuple(builder, given[0])
    call = EmittedCall(context, builder, max(len(kinds), 1), (timeout, args[-2]))
    cases = [
        _Case(call, *case)
        for case in zip(_channels_of(kinds), kinds, given, strict=True)
        if case[0] is not None
    ]
    for key, case in enumerate(cases):
        case.add(key)
    endless = builder.and_(cgutils.is_null(builder, call.count()), call.waits_forever())
    with builder.if_then(endless, likely=False):
        call.release()
        message = "select would never end: it has no cases but None, and no timeout"
        context.call_conv.return_user_exc(builder, ValueError, (message,))
    call.perform(biased=args[-1])
    call.fail_if(builder.icmp_signed("==", call.verdict, WORD(layout.INTERRUPTED)))
    values = [case.value() for case in cases] or [context.get_dummy_value()] * len(kinds)
    outcome = [
        builder.select(call.gave_up(), WORD(-1), call.outcome("key")),
        builder.not_(call.unsuccessful()),
        context.make_tuple(builder, signature.return_type[2], values),
    ]
    return context.make_tuple(builder, signature.return_type, outcome)
