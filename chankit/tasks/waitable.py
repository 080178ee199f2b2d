"""What lets `asyncio.wait` take a future of ours."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from chankit._core.compiled import running_loop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

Callback = Callable[[Future[Any]], object]


class AsyncioWaitable(Future[T]):
    """A `concurrent.futures.Future` with the two methods that `asyncio.wait` calls."""

    _done_callbacks: list[Callback]

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Call `fn(future)` once it is done, on whichever thread ends it."""
        # `asyncio.wait` takes us for one of its own futures, whose callbacks run on their loop.
        if getattr(fn, "__module__", None) == "asyncio.tasks" and (loop := running_loop()):
            fn = _OnLoop(loop, fn)
        super().add_done_callback(fn)

    def remove_done_callback(self, fn: Callable[[Future[T]], object]) -> int:
        """Forget `fn`, and return how many times it had been added."""
        with self._condition:  # a new list, since whoever ends it reads the old one with no lock
            before = self._done_callbacks
            self._done_callbacks = [each for each in before if _unwrapped(each) != fn]
            return len(before) - len(self._done_callbacks)


class _OnLoop:
    def __init__(self, loop: AbstractEventLoop, callback: Callback) -> None:
        self.loop, self.callback = loop, callback

    def __call__(self, future: Future[Any]) -> None:
        with suppress(RuntimeError):  # a closed loop has nobody left to tell
            self.loop.call_soon_threadsafe(self.callback, future)


def _unwrapped(callback: Callback) -> Callback:
    return callback.callback if isinstance(callback, _OnLoop) else callback
