"""The future of a call in a pool."""

from __future__ import annotations

from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING
from typing import TypeVar

from chankit._core.errors import checked_timeout
from chankit._core.futures import latch_of
from chankit._core.threads import Condition

T = TypeVar("T")


class PoolFuture(Future[T]):
    """Waiting for it is a chankit wait: it ends on cancellation, and shows in `dump()`."""

    _lacked_its_function = False  # whether it failed because a `Resident` could not be opened

    def __init__(self) -> None:
        super().__init__()
        self._condition = Condition()

    def result(self, timeout: float | None = None) -> T:
        if self._state != FINISHED:
            self._wait(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != FINISHED:
            self._wait(timeout)
        return super().exception()

    def _wait(self, timeout: float | None) -> None:
        latch = latch_of(self, "a call in a ProcessPool")
        if not latch.is_set and not latch.wait(checked_timeout(timeout)):
            raise TimeoutError("the call in a ProcessPool has not finished")

    def _invoke_callbacks(self) -> None:
        """Waiters wake first, as for any future: an earlier callback may block, or exit."""
        if callbacks := self._done_callbacks:  # type: ignore[attr-defined]
            if len(callbacks) > 1:
                latch_of(self)  # which sets it
            super()._invoke_callbacks()  # type: ignore[misc]

    def _be_pending(self) -> None:
        """It was sent to a worker that never began it, so it can be cancelled again."""
        with self._condition:
            self._state = PENDING
