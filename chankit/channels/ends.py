"""The two ends of a channel, and every call that they offer.

`send`, `recv` and their async forms each open with the commonest shortcut (see `Monitor`), a plain
push or pop. It is spelled out in each because a call would cost a fifth of the throughput.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeGuard, TypeVar

from chankit._core.errors import ChannelClosed, checked_count, checked_timeout
from chankit._core.monitor import TOKEN
from chankit._core.selectable import BLOCKED, Port, Selectable, Shut
from chankit._core.strand import hint, visit
from chankit._core.waiter import TIMED_OUT, Verdict
from chankit.channels.batch_send import BatchSend
from chankit.channels.operations import receive_from, send_to
from chankit.channels.shortcuts import hand_over, take_over
from chankit.channels.state import ChannelState, ChannelStats

if TYPE_CHECKING:
    from chankit.select.outcomes import Outcome, Received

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
        return state.run(state.stats)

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
        return self._send_port


class Sender(_End, Generic[T_contra]):
    """The sending end of a channel. Leaving `with sender:` closes it."""

    def send(self, item: T_contra, *, timeout: float | None = None) -> None:
        """Hand `item` to the oldest waiting receiver, else buffer it, else wait.

        If it returns, the item was delivered. If it raises one of these, it was not.

        Raises:
            ChannelClosed: the channel is closed, or was closed during the wait.
            TimeoutError: there was no room in time.
            TypeError: the item is not of the channel's type.
            Cancelled: the caller's task or group is cancelled.
        """
        state = shortcut = self._state
        if timeout is not None:
            timeout = checked_timeout(timeout)
        if not hint().alert and (state.classes is None or isinstance(item, state.classes)):
            try:
                del shortcut.token[TOKEN]
            except IndexError:
                pass
            else:
                try:
                    if len(state.buffer) < state.push_below:
                        state.buffer.append(item)
                        return
                finally:
                    state.token.append(None)
                if state.receivers and hand_over(state, item):
                    return
        del shortcut
        _result(state, "send", send_to(state, item).run(timeout))

    async def asend(self, item: T_contra, *, timeout: float | None = None) -> None:
        """`send` for coroutines. If asyncio cancels it after delivery, the next await raises."""
        state = shortcut = self._state
        if timeout is not None:
            timeout = checked_timeout(timeout)
        if not hint().alert and (state.classes is None or isinstance(item, state.classes)):
            try:
                del shortcut.token[TOKEN]
            except IndexError:
                pass
            else:
                try:
                    if len(state.buffer) < state.push_below:
                        state.buffer.append(item)
                        return
                finally:
                    state.token.append(None)
                if state.receivers and hand_over(state, item):
                    return
        del shortcut
        _result(state, "send", await send_to(state, item).arun(timeout))

    def send_many(self, items: Iterable[T_contra], *, timeout: float | None = None) -> None:
        """Send `items` in order, as many at a time as there is room for.

        They are all read and checked before any is sent. `timeout` is for the whole call. If it
        is cut short, the exception's `sent` says how many went.
        """
        state, batch = self._state, BatchSend()
        try:
            for operation, remaining in batch.waits(state, items, timeout, awaited=False):
                _result(state, "send", operation.run(remaining))
        except BaseException as error:
            batch.cut_short_by(error)
            raise

    async def asend_many(self, items: Iterable[T_contra], *, timeout: float | None = None) -> None:
        """`send_many` for coroutines."""
        state, batch = self._state, BatchSend()
        try:
            for operation, remaining in batch.waits(state, items, timeout, awaited=True):
                _result(state, "send", await operation.arun(remaining))
        except BaseException as error:
            batch.cut_short_by(error)
            raise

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
        state.run(self._close, state, error)

    def _close(self, state: ChannelState, error: BaseException | None) -> None:
        state.close(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(error if isinstance(error, Exception) else None)


class Receiver(_End, Selectable, Generic[T_co]):
    """The receiving end of a channel. Iterate over it, or make it a case of `select`."""

    def recv(self, *, timeout: float | None = None) -> T_co:
        """Take the oldest item, waiting for one if need be. A call that raises has taken nothing.

        Raises:
            ChannelClosed: the channel is closed and drained.
            TimeoutError: no item came in time.
            Cancelled: the caller's task or group is cancelled.
        """
        state = shortcut = self._state
        if timeout is not None:
            timeout = checked_timeout(timeout)
        if not hint().alert:
            try:
                del shortcut.token[TOKEN]
            except IndexError:
                pass
            else:
                try:
                    if state.may_pop and state.buffer:
                        return state.buffer.popleft()  # type: ignore[no-any-return]
                finally:
                    state.token.append(None)
                if state.senders and (item := take_over(state)) is not BLOCKED:
                    return item  # type: ignore[no-any-return]
        del shortcut
        verdict = receive_from(state).run(timeout)
        return _result(state, "recv", verdict)  # type: ignore[no-any-return]

    async def arecv(self, *, timeout: float | None = None) -> T_co:
        """`recv` for coroutines. If asyncio cancels it after a hand-off, the item is put back."""
        state = shortcut = self._state
        if timeout is not None:
            timeout = checked_timeout(timeout)
        if not hint().alert:
            try:
                del shortcut.token[TOKEN]
            except IndexError:
                pass
            else:
                try:
                    if state.may_pop and state.buffer:
                        return state.buffer.popleft()  # type: ignore[no-any-return]
                finally:
                    state.token.append(None)
                if state.senders and (item := take_over(state)) is not BLOCKED:
                    return item  # type: ignore[no-any-return]
        del shortcut
        verdict = await receive_from(state).arun(timeout)
        return _result(state, "recv", verdict)  # type: ignore[no-any-return]

    def recv_many(self, limit: int, *, timeout: float | None = None) -> list[T_co]:
        """Take between one and `limit` items. It waits, and raises, as `recv` for the first."""
        state, limit = self._state, checked_count(limit, "limit")
        return [self.recv(timeout=timeout), *state.run(state.recv_some, limit - 1)]

    async def arecv_many(self, limit: int, *, timeout: float | None = None) -> list[T_co]:
        """`recv_many` for coroutines."""
        state, limit = self._state, checked_count(limit, "limit")
        return [await self.arecv(timeout=timeout), *state.run(state.recv_some, limit - 1)]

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

    def __iter__(self) -> Iterator[T_co]:
        """Yield items until it is closed and drained. A close with an error raises."""
        recv = self.recv
        while True:
            try:
                yield recv()
            except ChannelClosed as closed:
                if closed.error is None:
                    return
                raise

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self

    async def __anext__(self) -> T_co:
        try:
            return await self.arecv()
        except ChannelClosed as closed:
            if closed.error is None:
                raise StopAsyncIteration from None
            raise

    def _port(self) -> Port:
        return self._state.receiving()


def _result(state: ChannelState, verb: str, verdict: Verdict) -> Any:
    if verdict is TIMED_OUT:
        raise TimeoutError(f"{verb} on {state} timed out")
    if type(verdict[1]) is Shut:
        raise state.closed_error(verdict[1])
    return verdict[1]
