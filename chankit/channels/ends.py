"""The two ends of a channel. Their blocking calls are compiled: see `_core/parts/ends.pyx`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeGuard, TypeVar

from chankit._core.caller import visit
from chankit._core.compiled import (
    BLOCKED,
    BatchSend,
    ChannelState,
    Port,
    ReceivingCalls,
    Selectable,
    SendingCalls,
    arecv_at_once,
    arecv_later,
    asend_at_once,
    asend_later,
    checked_limit,
    fill_batch,
)
from chankit._core.errors import ChannelClosed
from chankit._core.outcomes import Outcome, Received
from chankit.channels.state import ChannelStats

T_co = TypeVar("T_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)


class _End:
    """What both ends can tell. None of it waits for a sender or a receiver."""

    _state: ChannelState

    @classmethod
    def _over(cls, state: ChannelState) -> Self:
        end = cls.__new__(cls)
        end._state = state
        return end

    @property
    def name(self) -> str | None:
        return self._state.name

    @property
    def capacity(self) -> float:
        """How many items the buffer holds: a whole number, or `math.inf`."""
        return self._state.capacity

    @property
    def element_type(self) -> Any:
        """The type or `ArraySpec` of the items; `object` if none was given."""
        return self._state.element.declared

    @property
    def closed(self) -> bool:
        """Whether it is closed. Items may remain to be received."""
        state = self._state
        visit("closed", state)
        return state.is_closed()

    def stats(self) -> ChannelStats:
        """Count the items buffered and dropped, and the senders and receivers waiting."""
        state = self._state
        visit("stats", state)
        return ChannelStats(*state.run(state.stats))

    def __len__(self) -> int:
        state = self._state
        visit("len", state)
        return state.run(state.size)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        state = self._state
        closed = ", closed" * state.is_closed()
        return f"<{type(self).__name__}: {state}, capacity {state.capacity}{closed}>"


class Sending(Selectable):
    """A send of one item, as a case of `select`.

    Attributes:
        channel: the sender whose `sending` made it.
    """

    __slots__ = ("_send_port", "channel")

    def __init__(self, channel: Sender[Any], port: Port) -> None:
        self.channel = channel
        self._send_port = port

    def _port(self) -> Port:
        return self._send_port.again()


class Sender(_End, SendingCalls[T_contra], Generic[T_contra]):
    """The sending end of a channel. Leaving `with sender:` closes it."""

    async def asend(self, item: T_contra, *, timeout: float | None = None) -> None:
        """`send` for coroutines. If asyncio cancels it after delivery, the next await raises."""
        if not asend_at_once(state := self._state, item, timeout):
            await asend_later(state, item, timeout)

    async def asend_many(self, items: Iterable[T_contra], *, timeout: float | None = None) -> None:
        """`send_many` for coroutines."""
        await BatchSend(self._state, items, timeout)

    def sending(self, item: T_contra) -> Sending:
        """Return the case of `select` that sends `item`."""
        return Sending(self, self._state.sending(item))

    def can_send(self) -> bool:
        """Whether a send would succeed at once. Only `locked()` keeps the answer true."""
        state = self._state
        visit("can_send", state)
        return state.run(state.can_send)

    def close(self, error: BaseException | None = None) -> None:
        """Refuse all waiting and later sends. Receivers drain the buffer, then learn of `error`.

        Only the first call counts.
        """
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"error must be an exception or None, not {error!r}")
        state = self._state
        visit("close", state)
        self._close(state, error)

    def _close(self, state: ChannelState, error: BaseException | None) -> None:
        state.run(state.close, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(error if isinstance(error, Exception) else None)


class Receiver(_End, ReceivingCalls[T_co], Generic[T_co]):
    """The receiving end of a channel. Iterate over it, or make it a case of `select`."""

    if TYPE_CHECKING:

        def _exact_items(self) -> list[T_co]:
            """By this, a type checker tells whether the cases of a select have one element type."""
            raise NotImplementedError

    async def arecv(self, *, timeout: float | None = None) -> T_co:
        """`recv` for coroutines. If asyncio cancels it after a hand-off, the item is put back."""
        item: T_co = arecv_at_once(state := self._state, timeout)
        return await arecv_later(state, timeout) if item is BLOCKED else item

    async def arecv_many(self, limit: int, *, timeout: float | None = None) -> list[T_co]:
        """`recv_many` for coroutines."""
        state, limit = self._state, checked_limit(limit)
        return fill_batch(state, await self.arecv(timeout=timeout), limit)

    def can_recv(self) -> bool:
        """Whether a receive would get an item at once. Only `locked()` keeps the answer true."""
        state = self._state
        visit("can_recv", state)
        return state.run(state.can_recv)

    def gave(self, outcome: Outcome) -> TypeGuard[Received[T_co]]:
        """Whether `outcome` is an item from this channel. Type checkers narrow its `value`."""
        source = outcome.channel
        if not isinstance(source, Receiver) or not hasattr(outcome, "value"):
            return False
        return source is self or source._state is self._state

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self

    async def __anext__(self) -> T_co:
        try:
            return await self.arecv()
        except ChannelClosed as closed:
            if closed.error is None:
                raise StopAsyncIteration from None
            raise
