"""A place for a channel whose type and capacity are settled later."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from chankit._core.caller import visit
from chankit._core.compiled import ChannelState
from chankit.channels.callbacks import Callback
from chankit.channels.channel import Channel
from chankit.channels.elements import ANYTHING


def _refuse() -> NoReturn:
    raise RuntimeError("the ChannelHolder is empty: call reset() to give it a channel")


class _Vacancy(ChannelState):
    """The state of an empty holder: nothing can enter it, and closing it does nothing."""

    __slots__ = ()

    def __str__(self) -> str:
        return "an empty ChannelHolder"

    def sending(self, item: Any) -> NoReturn:
        _refuse()

    def receiving(self) -> NoReturn:
        _refuse()

    def batch(self, items: Any) -> NoReturn:
        _refuse()

    def close(self, error: BaseException | None) -> None:
        pass


class ChannelHolder(Channel[Any]):
    """Forwards every call to the channel that `reset` last installed.

    While it is empty, sending, receiving and `element_type` raise `RuntimeError`, `capacity` is
    `None`, the questions answer no, and the rest do nothing.
    """

    def __init__(self) -> None:
        self._state = _Vacancy(0, ANYTHING)

    def reset(self, capacity: float = 0, *, of: Any = object) -> None:
        """Install a new channel, and close the old one, which ends the calls parked on it."""
        new = Channel(capacity, of=of)._state
        while True:
            old = self._state
            visit("reset", old)
            if old.run(self._replace, old, new):
                return

    def _replace(self, old: ChannelState, new: ChannelState) -> bool:
        if self._state is not old:  # another reset came first
            return False
        old.close(None)  # first, so that Ctrl-C cannot strand its waiters out of reach
        self._state = new
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """`Channel.locked`, which also keeps other threads' resets out."""
        while True:
            state = self._state
            with super().locked():
                if self._state is state:  # else it was replaced while we waited for it
                    yield
                    return

    @property
    def initialized(self) -> bool:
        """Whether it has a channel, open or closed."""
        return not isinstance(self._state, _Vacancy)

    @property
    def capacity(self) -> float | None:  # type: ignore[override]
        return super().capacity if self.initialized else None

    @property
    def element_type(self) -> Any:
        return super().element_type if self.initialized else _refuse()

    def enqueue_send(self, item: Any, owner: object, callback: Callback) -> None:
        if self.initialized:
            super().enqueue_send(item, owner, callback)

    def enqueue_recv(self, owner: object, callback: Callback) -> None:
        if self.initialized:
            super().enqueue_recv(owner, callback)

    # An iteration stays with one channel, and ends when that is replaced.
    def __iter__(self) -> Iterator[Any]:
        return iter(self.receiver)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self.receiver
