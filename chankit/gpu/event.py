"""Events: the end of some queued work, as the host sees it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from chankit._core.compiled import Latch, Port, Selectable, is_alert
from chankit.gpu.backends.interface import Marker
from chankit.gpu.context import Context


class Event(Selectable):
    """Finishes when the work before it on its stream has. It is a case for `select`.

    A selected event may have failed; `wait` then raises the error at once.
    """

    __slots__ = ("_context", "_latches", "_marker", "stream")

    def __init__(self, context: Context, stream: Any, marker: Marker) -> None:
        self._context = context
        self.stream = stream  # The `Stream` that recorded it, or `None`.
        self._marker = marker
        self._latches: list[Latch] = []  # Most events are never waited for on the host.

    def done(self) -> bool:
        """Whether the work has ended, well or badly. Never blocks."""
        return self._marker.poll()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the work has ended. Cancellation and Ctrl-C end the wait, not the work.

        Raises:
            TimeoutError: it did not end in time.
            Exception: the error of the work, or of earlier work whose result it needed.
        """
        self._context.note_wait(None, self)
        self._conclude(self._settle(timeout))

    async def await_(self, timeout: float | None = None) -> None:
        """`wait` for asyncio. `await event` is the same without a timeout."""
        self._context.note_wait(None, self)
        ended = self._needs_no_wait() or (await self._latch().await_(timeout) and self.done())
        self._conclude(ended)

    def __await__(self) -> Generator[Any, None, None]:
        return self.await_().__await__()

    def __repr__(self) -> str:
        where = self.stream.name if self.stream else self._context.name
        return f"<Event on {where!r}, {'done' if self.done() else 'pending'}>"

    def _settle(self, timeout: float | None = None) -> bool:
        """Wait, leaving any error for whoever wants the result."""
        return self._needs_no_wait() or (self._latch().wait(timeout) and self.done())

    def _needs_no_wait(self) -> bool:
        # A cancelled caller hears of it from the latch, however quick the work was.
        return not is_alert() and self.done()

    def _conclude(self, ended: bool) -> None:
        if not ended:
            raise TimeoutError(f"{self!r} did not finish in time")
        if self._marker.failure is not None:
            raise self._marker.failure.report()

    def _latch(self) -> Latch:
        # Two threads may each make one. Both get set, and both threads use the first.
        if not self._latches:
            self._context.check_process()
            latch = Latch(f"work on {self._context.name}", external=True)
            if self.done():
                latch.set()
            else:
                self._marker.then(latch.set)
            self._latches.append(latch)
        return self._latches[0]

    def _port(self) -> Port:
        return self._latch().port()
