"""A time limit for a block that starts no tasks."""

from __future__ import annotations

from types import TracebackType

from chankit._core.caller import current_strand
from chankit._core.errors import Cancelled, checked_timeout
from chankit._core.scope import CancelScope
from chankit._core.timer_heap import Alarm
from chankit.tasks.cancellation import failure_in


class deadline:
    """Cancel a `with` block after `seconds`, in a thread or an asyncio task. `None` is no limit.

    It raises `TimeoutError` only if that cut the block short. A block that reaches its end has
    succeeded, however late, and the block's own exception comes out as itself.
    """

    __slots__ = ("_alarm", "_in_clean_up", "_ledger", "_scope", "_seconds", "_strand")

    def __init__(self, seconds: float | None) -> None:
        self._seconds = checked_timeout(seconds, "seconds")
        self._scope = CancelScope()
        self._alarm: Alarm | None = None

    def __enter__(self) -> None:
        strand, scope = current_strand(), self._scope
        if scope.strand is not None or scope.ended:
            raise RuntimeError("a deadline can be entered only once")
        if strand.is_trio:
            raise RuntimeError("deadline() cannot cancel trio's awaits: use trio.fail_after()")
        self._strand, self._ledger = strand, strand.ledger()
        self._in_clean_up = strand.is_cancelled()
        try:
            scope.attach(strand.scope)
            strand.enter(scope)
            if self._seconds == 0:
                self._time_out()
            elif self._seconds is not None:
                runtime = strand.runtime
                self._alarm = runtime.call_at(runtime.now() + self._seconds, self._time_out)
        except BaseException:  # no `__exit__` will come
            self._close()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._close()
        except BaseException:  # Ctrl-C must not leave the strand under the deadline for good
            self._close()
            raise
        if not self._scope.cancelled:
            return
        errors, failed = [] if error is None else [error], failure_in(error) is not None
        foreign = self._ledger and self._ledger.settle(errors, overruled=failed)
        if foreign is not None or error is None or failed:
            return
        outcome: BaseException = TimeoutError(f"the deadline of {self._seconds} s has passed")
        if self._strand.is_cancelled():  # an outer cancellation goes on, to where it belongs
            outcome = self._strand.cancellation()
            if isinstance(error, Cancelled):
                return
        if "sent" in vars(error):
            vars(outcome)["sent"] = vars(error)["sent"]
        raise outcome from error

    def _time_out(self) -> None:
        self._scope.cancel()
        if self._in_clean_up:
            self._strand.insist(self._scope)

    def _close(self) -> None:
        self._strand.leave(self._scope)
        if self._alarm is not None:
            self._alarm.cancel()
