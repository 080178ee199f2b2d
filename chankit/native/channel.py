"""`NativeChannel` and its ends."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from numpy.typing import DTypeLike, NDArray

from chankit._core.errors import ChannelClosed, checked_count
from chankit._core.numba_hooks import TypedArgument
from chankit.channels.channel import Duplex
from chankit.channels.elements import ArraySpec
from chankit.channels.ends import Receiver, Sender
from chankit.channels.state import Overflow, check_overflow
from chankit.native import layout
from chankit.native.items import ItemType
from chankit.native.layout import address_of
from chankit.native.numba_types import ChannelType
from chankit.native.ports import StateWithPorts
from chankit.native.state import NativeState
from chankit.native.threads import this_thread

T = TypeVar("T")

LARGEST_BUFFER = 1 << 32


class _Argument(TypedArgument):
    """What lets Numba take an end as an argument."""

    _state: Any

    def _make_numba_type(self) -> ChannelType:
        element = self._state.element
        sends, receives = isinstance(self, Sender), isinstance(self, Receiver)
        return ChannelType(element.dtype, element.shape, sends, receives)

    def _native_end(self) -> layout.End:
        return self._state.ends[0]  # type: ignore[no-any-return]

    def _enter_compiled_code(self) -> layout.End:
        this_thread().follow()
        return address_of(self._native_end())


class NativeSender(_Argument, Sender[T]):
    """The sending end of a `NativeChannel`. Compiled code can take it too."""


class NativeReceiver(_Argument, Receiver[T]):
    """The receiving end of a `NativeChannel`. Compiled code can take it too."""

    def recv_into(self, array: NDArray[Any], *, timeout: float | None = None) -> int:
        """Fill `array` from its start, waiting only for the first item, and return the count.

        That is 0 once the channel is closed and drained. A close with an error raises.
        """
        state: NativeState = self._state
        if not (state.element.holds_rows_of(array) and array.flags.carray):
            raise TypeError(
                f"recv_into needs a writable, contiguous array of {state.element.dtype}, with "
                f"rows of shape {state.element.shape}"
            )
        if len(array) == 0:
            raise ValueError("recv_into needs room for at least one item")
        try:
            array[0] = self.recv(timeout=timeout)
        except ChannelClosed as closed:
            if closed.error is None:
                return 0
            raise
        return 1 + max(0, state.run(state.move, False, array[1:]) if len(array) > 1 else 0)


class _OneOfSeveral(NativeSender[T]):
    def __init__(
        self, state: NativeState, siblings: layout.Siblings, stand_in: NativeState
    ) -> None:
        self._channel, self._stand_in, self._end = state, stand_in, state.new_end(siblings)

    @property
    def _state(self) -> NativeState:  # type: ignore[override]
        return self._stand_in if self._end.ring == self._stand_in.ring else self._channel  # type: ignore[comparison-overlap]

    def _native_end(self) -> layout.End:
        return self._end

    def _close(self, state: Any, error: BaseException | None) -> None:
        state.run(state.close, error, self._end)


class NativeChannel(NativeSender[T], NativeReceiver[T], Duplex[T]):
    """A channel of numbers, records or arrays that Numba code can use without the GIL.

    In Python it has the calls and the promises of `Channel`, but for `locked` and `enqueue_*`.
    Items are copied.

    Args:
        capacity: how many items it buffers, in at most 4 GiB. At 0, sender and receiver must meet.
        of: a scalar or record dtype, or an `ArraySpec` with a fixed shape.
        name: how errors and `dump()` call it.
        overflow: what a send does when the buffer is full, as for `Channel`.
    """

    def __init__(
        self,
        capacity: int = 0,
        *,
        of: DTypeLike | ArraySpec,
        name: str | None = None,
        overflow: Overflow = "block",
    ) -> None:
        element = ItemType(of)
        if capacity == math.inf:
            raise ValueError("a NativeChannel's capacity must be finite; a Channel's need not be")
        capacity = checked_count(capacity, "capacity", 0)
        check_overflow(overflow, capacity)
        if max(capacity, 1) * element.size > LARGEST_BUFFER:
            raise ValueError(
                f"capacity {capacity} with items of {element.size} bytes is over the limit of "
                f"{LARGEST_BUFFER >> 30} GiB"
            )
        self._state = StateWithPorts(capacity, element, name, overflow)

    @property
    def sender(self) -> NativeSender[T]:
        """An end that can only send and close."""
        return NativeSender._over(self._state)

    @property
    def receiver(self) -> NativeReceiver[T]:
        """An end that can only receive."""
        return NativeReceiver._over(self._state)

    def senders(self, n: int) -> list[Sender[T]]:
        """Return `n` sending ends, for as many producers, compiled or not.

        The channel closes when the last of them closes, or the first closes with an error.
        """
        siblings, stand_in = self._state.new_siblings(n := checked_count(n, "n"))
        return [_OneOfSeveral(self._state, siblings, stand_in) for _ in range(n)]
