"""Emits the code of one send, receive or select, in the caller's own function."""

from __future__ import annotations

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from chankit._core import numba_hooks
from chankit.native import layout
from chankit.native.layout import NEVER
from chankit.native.linking import WORD, call_linked, field_pointer, on_stack
from chankit.native.numba_types import ChannelType, ItemCell, raise_if
from chankit.native.threads import NotedFailure

_SECONDS = ir.DoubleType()


def check_timeout(timeout: Any) -> None:
    kind = timeout.type if isinstance(timeout, types.Optional) else timeout
    if not isinstance(kind, types.NoneType | types.Integer | types.Float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout}")


def get(builder: Any, struct: type[ctypes.Structure], address: Any, field: str) -> Any:
    """Emit a read of a field that cannot change any more."""
    return builder.load(field_pointer(builder, struct, address, field))


def ring_of(builder: Any, end: Any) -> Any:
    ring = field_pointer(builder, layout.End, end, "ring")
    return builder.load_atomic(ring, "acquire", 8, typ=WORD)


class EmittedCall:
    """Gathers entries on the stack, and has the extension perform one.

    Check the arguments before making any array: `new_array` and `rows` make references that only
    `fail_if` and `release` let go of.
    """

    def __init__(self, context: Any, builder: Any, cases: int, timeout: tuple[Any, Any]) -> None:
        self.context, self.builder = context, builder
        self._timeout = self._nanoseconds(*timeout)
        self._entries = on_stack(builder, layout.Entry, cases)
        self._count = cgutils.alloca_once_value(builder, WORD(0))
        self._arrays: list[tuple[Any, Any]] = []
        self.verdict: Any = None

    def add(self, end: Any, sends: bool, items: Any, count: Any = WORD(1), key: int = 0) -> None:  # noqa: B008
        """Add a send or a receive of `count` items, at the address `items`."""
        builder = self.builder
        index = builder.load(self._count)
        entry = builder.add(self._entries, builder.mul(index, WORD(ctypes.sizeof(layout.Entry))))
        side = get(builder, layout.Ring, ring_of(builder, end), "senders" if sends else "receivers")
        for field, value in ("side", side), ("items", items), ("wanted", count), ("key", WORD(key)):
            builder.store(value, field_pointer(builder, layout.Entry, entry, field))
        builder.store(builder.add(index, WORD(1)), self._count)

    def count(self) -> Any:
        return self.builder.load(self._count)

    def waits_forever(self) -> Any:
        return self.builder.icmp_signed("==", self._timeout, WORD(NEVER))

    def perform(self, biased: Any = cgutils.false_bit) -> None:
        arguments = self._entries, self.count(), self._timeout, self.builder.zext(biased, WORD)
        self.verdict = call_linked(self.builder, "perform", *arguments)

    def outcome(self, field: str) -> Any:
        """A field of the entry that was done. If none was, it is the first entry's."""
        entry = self.builder.select(self.gave_up(), self._entries, self.verdict)
        return get(self.builder, layout.Entry, entry, field)

    def gave_up(self) -> Any:
        return cgutils.is_neg_int(self.builder, self.verdict)

    def unsuccessful(self) -> Any:
        """Whether it gave up, or met the close."""
        closed = cgutils.is_not_null(self.builder, self.outcome("closed"))
        return self.builder.or_(self.gave_up(), closed)

    def ended_badly(self) -> Any:
        """Whether it gave up, or met a close that has an error."""
        builder = self.builder
        bad = cgutils.alloca_once_value(builder, self.gave_up())
        with builder.if_then(cgutils.is_not_null(builder, self.outcome("closed")), likely=False):
            ring = get(builder, layout.Side, self.outcome("side"), "ring")
            state = get(builder, layout.Ring, ring, "closed")
            has_error = builder.icmp_signed("==", state, WORD(layout.CLOSED_WITH_ERROR))
            builder.store(builder.or_(self.gave_up(), has_error), bad)
        return builder.load(bad)

    def fail_if(self, condition: Any, counts_sent: bool = False) -> None:
        """Raise the exception that Python's form of the call would."""
        builder = self.builder
        with builder.if_then(condition, likely=False):
            self.release()
            if not numba_hooks.in_try_block(builder):  # Else Python will never hear of it.
                sent = self.outcome("moved") if counts_sent else WORD(layout.NOT_A_BATCH)
                call_linked(builder, "note_failure", self._entries, self.verdict, sent)
            self.context.call_conv.return_user_exc(builder, NotedFailure, ())

    def release(self) -> None:
        for kind, array in self._arrays:
            self.context.nrt.decref(self.builder, kind, array)

    def check_shape(self, channel: ChannelType, kind: Any, array: Any) -> None:
        """Raise unless the array's last axes are those of an item."""
        shape = cgutils.unpack_tuple(self.builder, self._view(kind, array).shape)
        message = f"the channel takes arrays of shape {channel.shape}"
        for length, wanted in zip(reversed(shape), reversed(channel.shape), strict=False):
            wrong = self.builder.icmp_signed("!=", length, WORD(wanted))
            raise_if(self.context, self.builder, wrong, TypeError, message)

    def rows(self, kind: Any, array: Any) -> tuple[Any, Any]:
        """The address of an array's elements in C order, copied if need be, and its length."""
        if kind.layout != "C":
            given, kind = kind, kind.copy(layout="C", readonly=False)
            array = self.context.compile_internal(self.builder, _copy, kind(given), [array])
            self._arrays.append((kind, array))
        view = self._view(kind, array)
        return self.builder.ptrtoint(view.data, WORD), self.builder.extract_value(view.shape, 0)

    def new_array(self, channel: ChannelType, zeroed: bool) -> tuple[Any, Any]:
        """A new array for one item, and the address of its elements."""
        kind, shape = channel.yield_type, [WORD(length) for length in channel.shape]
        array = numba_hooks.empty_array(self.context, self.builder, kind, shape)
        view = self._view(kind, array)
        if zeroed:
            cgutils.memset(self.builder, view.data, self.builder.mul(view.nitems, view.itemsize), 0)
        self._arrays.append((kind, array))
        return array, self.builder.ptrtoint(view.data, WORD)

    def receive(self, channel: ChannelType, end: Any) -> Any:
        """Perform a receive of one item, and return that."""
        if channel.shape:
            item, address = self.new_array(channel, zeroed=False)
            self.add(end, False, address)
            self.perform()
            return item
        cell = ItemCell(self.context, self.builder, channel)
        self.add(end, False, cell.address)
        self.perform()
        return cell.read()

    def _view(self, kind: Any, array: Any) -> Any:
        return self.context.make_array(kind)(self.context, self.builder, array)

    def _nanoseconds(self, kind: Any, timeout: Any) -> Any:
        context, builder = self.context, self.builder
        if isinstance(kind, types.NoneType):
            return WORD(NEVER)
        optional = types.Optional(types.float64)
        given = context.make_helper(
            builder, optional, context.cast(builder, timeout, kind, optional)
        )
        seconds = builder.select(
            cgutils.as_bool_bit(builder, given.valid), given.data, _SECONDS(1e9)
        )
        is_nan = builder.fcmp_unordered("uno", seconds, seconds)
        raise_if(
            context, builder, is_nan, ValueError, "timeout must be a number of seconds, not NaN"
        )
        duration = builder.fptosi(builder.fmul(seconds, _SECONDS(1e9)), WORD)
        duration = builder.select(
            builder.fcmp_ordered(">", seconds, _SECONDS(0)), duration, WORD(0)
        )
        return builder.select(
            builder.fcmp_ordered("<", seconds, _SECONDS(1e9)), duration, WORD(NEVER)
        )


def _copy(array: Any) -> Any:
    return array.copy()
