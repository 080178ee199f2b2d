"""The channel itself: both ends, and the calls that need both."""

from __future__ import annotations

import math
import typing
from contextlib import AbstractContextManager
from typing import Any, TypeVar, overload

from chankit._core.caller import visit
from chankit._core.compiled import ChannelState
from chankit._core.errors import checked_count
from chankit.channels import callbacks
from chankit.channels.callbacks import Callback, ChannelAction
from chankit.channels.elements import ANYTHING, ArraySpec, ElementType
from chankit.channels.ends import Receiver, Sender
from chankit.channels.state import Overflow, check_overflow

T = TypeVar("T")


class Duplex(Sender[T], Receiver[T]):
    """Both ends in one object."""

    @property
    def sender(self) -> Sender[T]:
        """An end that can only send and close."""
        return Sender._over(self._state)

    @property
    def receiver(self) -> Receiver[T]:
        """An end that can only receive."""
        return Receiver._over(self._state)

    def senders(self, n: int) -> list[Sender[T]]:
        """Return `n` sending ends, for as many producers.

        The channel closes when the last of them closes, or the first closes with an error.
        """
        state, still_open = self._state, set(range(checked_count(n, "n")))
        return [_OneOfSeveral(state, number, still_open) for number in range(n)]


def closed_stand_in(state: ChannelState) -> ChannelState:
    stand_in = ChannelState(state.capacity, state.element, state.name)
    stand_in.run(stand_in.close, None)
    return stand_in


class _OneOfSeveral(Sender[T]):
    def __init__(self, state: ChannelState, number: int, still_open: set[int]) -> None:
        self._state = state
        self._number = number
        self._still_open = still_open  # guarded by the channel's monitor

    def _close(self, state: ChannelState, error: BaseException | None) -> None:
        state.run(self._leave, state, error)

    def _leave(self, state: ChannelState, error: BaseException | None) -> None:
        if self._number not in self._still_open:
            return
        if error is not None or len(self._still_open) == 1:
            state.close(error)
        else:  # the channel stays open for the others, so this end turns to a closed stand-in
            self._state = closed_stand_in(state)
        self._still_open.remove(self._number)  # last, so that an interrupted close can be repeated


class Channel(Duplex[T]):
    """Passes items between any threads and coroutines, oldest first.

    Args:
        capacity: how many items it buffers. At 0, sender and receiver must meet. `math.inf`
            makes it unbounded.
        of: the type or `ArraySpec` that items must have. `Channel[int]()` sets it too.
        name: how errors and `dump()` call it.
        overflow: what a send does when the buffer is full: `"block"`, or make room with
            `"drop_oldest"`, or discard its own item with `"drop_newest"`.
    """

    @overload
    def __init__(
        self,
        capacity: float = 0,
        *,
        of: type[T],
        name: str | None = None,
        overflow: Overflow = "block",
    ) -> None: ...

    @overload
    def __init__(
        self,
        capacity: float = 0,
        *,
        of: ArraySpec | Any = object,
        name: str | None = None,
        overflow: Overflow = "block",
    ) -> None: ...

    def __init__(
        self,
        capacity: float = 0,
        *,
        of: Any = object,
        name: str | None = None,
        overflow: Overflow = "block",
    ) -> None:
        if capacity != math.inf:
            capacity = checked_count(capacity, "capacity", 0)  # type: ignore[arg-type]
        check_overflow(overflow, capacity)
        element = ANYTHING if of is object else ElementType(of)
        self._state = ChannelState(capacity, element, name, overflow)

    @property
    def __orig_class__(self) -> Any:
        return Channel[self.element_type]  # type: ignore[name-defined]

    @__orig_class__.setter
    def __orig_class__(self, alias: Any) -> None:
        # `Channel[int](...)` assigns this, right after `__init__`. A subclass's type
        # parameters may mean something else.
        if typing.get_origin(alias) is Channel and self._state.element is ANYTHING:
            self._state.retype(ElementType(typing.get_args(alias)[0]))

    def locked(self) -> AbstractContextManager[None]:
        """Keep everyone else out for a block, so that it can check and then act. It may nest.

        Inside, a call that would block, a select, an async call and any call on another channel
        raise `RuntimeError`.
        """
        state = self._state
        visit("locked", state)
        return state.lend()

    def enqueue_send(self, item: T, owner: object, callback: Callback) -> None:
        """Stand in the senders' queue without waiting.

        `callback(action, item)` is called once, under the channel's lock: with `SEND` when the
        item can go, which it does if the callback returns true, or with `CLOSE`.
        """
        state = self._state
        state.element.check(item, state)
        state.warn_if_inherited()
        visit("enqueue_send", state)
        state.run(callbacks.enqueue, state, ChannelAction.SEND, owner, callback, item)

    def enqueue_recv(self, owner: object, callback: Callback) -> None:
        """Stand in the receivers' queue without waiting.

        `callback(action, item)` is called once, under the channel's lock: with `RECEIVE` and an
        item, which it takes by returning true, or with `CLOSE` and `None`.
        """
        state = self._state
        visit("enqueue_recv", state)
        state.run(callbacks.enqueue, state, ChannelAction.RECEIVE, owner, callback, None)

    def withdraw(self, owner: object, side: ChannelAction | None = None) -> None:
        """Remove `owner`'s entries from one queue, or both. None of them is called afterwards."""
        if side not in (None, ChannelAction.SEND, ChannelAction.RECEIVE):
            raise ValueError(f"side must be ChannelAction.SEND, RECEIVE or None, not {side!r}")
        state = self._state
        visit("withdraw", state)
        state.run(callbacks.withdraw, state, owner, side)
