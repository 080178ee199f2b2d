"""The lock around a channel's state, and the rules for holding it."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final, TypeVar, TypeVarTuple

from chankit._core.frames import outwards
from chankit._core.strand import current_strand
from chankit._core.wait_queue import Departure

R = TypeVar("R")
Args = TypeVarTuple("Args")

# A monitor is idle while its `token` list has an item at this index. The items before it keep
# the list from being reallocated each time that one comes and goes.
TOKEN: Final = 4

_BETWEEN_STEPS: Final[Any] = ()
_PAUSE_STEP: Final = 0.0001
_LONGEST_PAUSE: Final = 0.001


class Monitor:
    """State that changes only in steps, one at a time.

    Two things guard it. Whoever touches the state holds the *token*, taken by `del token[TOKEN]`
    and returned by `token.append`. Steps queue for the token on the *lock*. A *shortcut* (a
    plain push or pop that wakes nobody) tries the token alone, at a fifth of a lock's cost, and
    falls back to a step. While it may hold the token, its frame has a local named `shortcut`.

    Rules for a step:
    - It never waits for a second monitor while it holds one, so no order of locks can deadlock.
    - It runs no user code, callbacks and `lend` apart. Wakes and dropped items go in `departed`.
    - Ctrl-C may cut it short anywhere. `settle` runs regardless, and restores the invariants.
    """

    __slots__ = ("__weakref__", "_has_token", "_lent", "_lock", "departed", "token")

    def __init__(self) -> None:
        # Re-entrant so that it can say who owns it; only `lend` ever uses it that way.
        self._lock: Any = threading.RLock()
        self._has_token = False
        self._lent = False
        self.token = [None] * (TOKEN + 1)
        self.departed: list[Departure] = _BETWEEN_STEPS

    def settle(self) -> None:
        """Serve the waiters that the state now allows. Ends every step; safe to repeat."""

    def run(self, step: Callable[[*Args], R], *args: *Args) -> R:
        """Call `step(*args)` with the state to itself."""
        if self._lock._is_owned():
            return self._run_inside(step, *args)
        departed: list[Departure] = []
        try:
            self.enter(departed)
            result = step(*args)
            self.leave()
            for departure in departed:
                departure.wake()
        except BaseException:
            _leave_all((self,), departed)
            raise
        return result

    @contextmanager
    def lend(self) -> Iterator[None]:
        """Hold the monitor for a block of user code, whose own steps then run inside."""
        strand = current_strand()
        if self._lock._is_owned():
            self._run_inside(bool)
            yield
            return
        departed: list[Departure] = []
        try:
            self.enter(departed)
            try:
                self._lent, strand.borrowed, strand.alert = True, self, True
                yield
            finally:
                self._lent, strand.borrowed = False, None
            _leave_all((self,), departed)
        except BaseException:
            _leave_all((self,), departed)
            raise

    def enter(self, departed: list[Departure], blocking: bool = True) -> bool:
        """Take the lock and the token. Whatever happens here, `leave` cleans up."""
        pause = 0.0
        while self._lock.acquire(blocking):
            try:
                del self.token[TOKEN]
            except IndexError:
                # A handler that interrupted the shortcut may want the lock before it lets it end.
                self._lock.release()
                if not blocking:
                    break
                self._make_way_for_shortcut(pause)
                # Without the GIL, threads that wake to look would keep preempting the holder.
                pause = min(2 * pause + _PAUSE_STEP, _LONGEST_PAUSE)
            else:
                self._has_token, self.departed = True, departed
                return True
        return False

    def leave(self) -> None:
        """Settle, and let go of whatever this thread holds. Safe to repeat."""
        if self._lock._is_owned():
            if self._has_token:
                self.settle()
                self._has_token, self.departed = False, _BETWEEN_STEPS
                self.token.append(None)
            self._lock.release()

    def _make_way_for_shortcut(self, pause: float) -> None:
        # A shortcut is a few instructions long, but its thread lost the processor among them.
        # Or its thread is this one, and we are a signal handler: then it would never end.
        for frame in outwards(sys._getframe()):
            if "shortcut" in frame.f_code.co_varnames and frame.f_locals.get("shortcut") is self:
                raise self._interrupted()
        time.sleep(pause)

    def _run_inside(self, step: Callable[[*Args], R], *args: *Args) -> R:
        if not self._lent or current_strand().borrowed is not self:
            raise self._interrupted()
        try:
            self._lent = False
            return step(*args)
        finally:
            try:
                self.settle()
            finally:
                self._lent = True

    def _interrupted(self) -> RuntimeError:
        return RuntimeError(
            f"this thread is already inside {self}: a finalizer, signal handler or callback "
            "cannot use the channel whose call it interrupted"
        )


def run_across(monitors: Sequence[Monitor], step: Callable[[*Args], R], *args: *Args) -> R:
    """Call `step(*args)` holding all of `monitors`, which are distinct."""
    for monitor in monitors:
        if monitor._lock._is_owned():
            raise monitor._interrupted()
    departed: list[Departure] = []
    try:
        _enter_all(monitors, departed)
        result = step(*args)
        _leave_all(monitors, departed)
    except BaseException:
        _leave_all(monitors, departed)
        raise
    return result


def _enter_all(monitors: Sequence[Monitor], departed: list[Departure]) -> None:
    # Sorting the locks would not do: a finalizer can ask for any of them while it interrupts the
    # holder of any other. So on meeting a busy one, let go of the rest and wait for it alone.
    waited_for = None
    while True:
        for monitor in monitors:
            if monitor is not waited_for and not monitor.enter(departed, False):
                break
        else:
            return
        _leave_all(monitors, departed)
        waited_for = monitor
        monitor.enter(departed)


def _leave_all(monitors: Sequence[Monitor], departed: list[Departure]) -> None:
    try:
        for monitor in monitors:
            monitor.leave()
        for departure in departed:
            departure.wake()
    except BaseException:  # however many interruptions come, no lock stays held
        _leave_all(monitors, departed)
        raise
