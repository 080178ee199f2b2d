"""The consumer's end of a run's last channel.

It wraps a plain channel, since only those take the core's quickest path.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

from chankit._core.compiled import ChannelState, Port, ReceivePort, Shut, running_loop
from chankit._core.errors import ChannelClosed
from chankit._core.outcomes import Outcome
from chankit.channels.channel import Channel
from chankit.channels.elements import ANYTHING
from chankit.channels.ends import Receiver
from chankit.pipeline.engine.observed import ObservedPort

T_co = TypeVar("T_co", covariant=True)


class Outlet(Receiver[T_co]):
    """Raises the error that its channel was closed with as itself, and notes it in `_met`."""

    _stages_loop: object  # where async stages run, if there are any

    def __init__(self, why_unreadable: str) -> None:
        self._met: list[BaseException] = []
        self._channel: Receiver[T_co] = Receiver.__new__(Receiver)
        self._refuse(why_unreadable)

    def recv(self, *, timeout: float | None = None) -> T_co:
        if self._stages_loop is not None and timeout is None:
            self._check_may_block()
        try:
            return self._channel.recv(timeout=timeout)
        except ChannelClosed as closed:
            if (error := closed.error) is None:
                raise
        self._raise(error)

    async def arecv(self, *, timeout: float | None = None) -> T_co:
        try:
            return await self._channel.arecv(timeout=timeout)
        except ChannelClosed as closed:
            if (error := closed.error) is None:
                raise
        self._raise(error)

    def __iter__(self) -> Iterator[T_co]:
        self._check_may_block()
        try:
            # Python runs no signal handler on this way from the channel to the loop's variable.
            return (yield from self._channel)
        except ChannelClosed as closed:
            error = closed.error
        assert error is not None
        self._raise(error)

    def _check_may_block(self) -> None:
        if self._stages_loop is not None and self._stages_loop is running_loop():
            raise RuntimeError(
                "this would block the loop that runs the async stages: use `async for` or arecv()"
            )

    def _read_from(self, channel: Receiver[Any]) -> None:
        self._state = self._channel._state = channel._state  # for iterators under way too

    def _refuse(self, why: str) -> None:
        self._stages_loop = None
        self._read_from(Channel._over(_Unreadable(why)))

    def _raise(self, error: BaseException) -> NoReturn:
        _note(Shut(error), self._met)
        raise error

    def _port(self) -> Port:
        is_observed = isinstance(self._state.receiving(), ObservedPort)  # which may refuse
        return (_ObservedNotingPort if is_observed else _NotingPort)(self._state, self._met)


def _note(result: Any, met: list[BaseException]) -> None:
    if type(result) is Shut and result.error is not None and not met:
        met.append(result.error)


class _NotingPort(ReceivePort):
    __slots__ = ("_met",)

    def __init__(self, state: ChannelState, met: list[BaseException]) -> None:
        super().__init__(state)
        self._met = met

    def outcome(self, key: Any, case: Any, result: Any) -> Outcome:
        _note(result, self._met)
        return super().outcome(key, case, result)


class _ObservedNotingPort(_NotingPort, ObservedPort):
    __slots__ = ()


class _Unreadable(ChannelState):
    """Stands in for a run's channel outside its block."""

    __slots__ = ("_why",)

    def __init__(self, why: str) -> None:
        super().__init__(0, ANYTHING, "run")
        self._why = why
        self.close(None)

    def receiving(self) -> NoReturn:
        raise RuntimeError(self._why)
