"""This process's seats at its channels, and the thread that hears from the other processes.

- The thread serves a channel's parked calls when this process's bell rings for it.
- It also looks at every seat five times a second. That finds deaths, and any wake that was lost.
"""

from __future__ import annotations

import atexit
import os
import socket
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Final, Protocol, TypeVar

from chankit._core.threads import Daemon
from chankit.processes.errors import ProcessDied
from chankit.processes.shared import Ring, fate_of, identity_of, new_bell, pid_of

T = TypeVar("T")

_TICK: Final = 0.2
_FEWEST_RINGS_A_BELL_HOLDS: Final = 10


class Watched(Protocol):
    ring: Ring

    def attend(self) -> None:
        """Serve the parked calls, if there are any."""

    def close_for(self, death: ProcessDied) -> None: ...

    def start_afresh(self) -> None: ...


channels: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()  # by key

# A ring can outlive its channel, or come before it.
_seated: weakref.WeakValueDictionary[int, Ring] = weakref.WeakValueDictionary()


class _Watcher:
    def __init__(self) -> None:
        self.bell: socket.socket | None = None
        self.is_leaving = self._is_started = False
        self._starting, self._served = threading.RLock(), threading.Lock()

    def start(self) -> int:
        """Return this process's identity. A start that Ctrl-C cuts short is made again."""
        with self._starting:
            if self.bell is None:
                self._identity = identity_of(os.getpid())
                self.bell = new_bell(self._identity)
            if not self._is_started:
                Daemon(self._serve, "chankit-watcher", self.bell).start()
                self._is_started = True
        return self._identity

    def _serve(self, bell: socket.socket) -> None:
        if not self._served.acquire(blocking=False):
            return
        bell.settimeout(_TICK)
        due, in_a_row = 0.0, 0
        while True:
            with suppress(TimeoutError, MemoryError):  # a later tick tries again
                if (now := time.monotonic()) >= due:
                    due = now + _TICK
                    review()
                _attend_to(int.from_bytes(bell.recv(8), sys.byteorder, signed=True))
                # A bell that was full has lost rings, and then at least this many are read.
                if (in_a_row := (in_a_row + 1) % _FEWEST_RINGS_A_BELL_HOLDS) == 0:
                    _attend_to_all()


_watcher = _Watcher()


def seat(ring: Ring, number: int | None = None) -> None:
    """From now on this process has the channel. `number` is a seat that was booked for it."""
    _seated[id(ring)] = ring
    ring.sit(_watcher.start(), number)
    if _watcher.is_leaving:
        ring.excuse()


def review() -> None:
    """Close the channels of the processes that have died, and free the seats of all that ended."""
    holders = {abs(holder) for each in _all(channels) for _, holder in each.ring.holders()}
    # Other threads run while fates are read. A channel that we held then would keep its seat,
    # although they had dropped it.
    fates = {holder: fate_of(holder) for holder in holders}
    exitcodes = {holder: exitcode for holder, (has_ended, exitcode) in fates.items() if has_ended}
    for reference in channels.valuerefs():
        if (channel := reference()) is not None and channel.ring.is_seated():
            _clear_seats(channel, exitcodes)
            channel.attend()


def _clear_seats(channel: Watched, exitcodes: dict[int, int | None]) -> None:
    for number, holder in channel.ring.holders():  # again: one may have left in order meanwhile
        if holder in exitcodes:
            channel.close_for(ProcessDied(pid_of(holder), exitcodes[holder]))
        if abs(holder) in exitcodes:
            channel.ring.evict(number, holder)


def _attend_to(key: int) -> None:
    if (channel := channels.get(key)) is not None:
        channel.attend()


def _attend_to_all() -> None:
    for channel in _all(channels):
        channel.attend()


def _all(registry: weakref.WeakValueDictionary[int, T]) -> list[T]:
    return [each for reference in registry.valuerefs() if (each := reference()) is not None]


def _excuse() -> None:
    _watcher.is_leaving = True
    for ring in _all(_seated):
        ring.excuse()


def _excuse_child_of_multiprocessing() -> None:
    """Such a process waits for its threads, and then ends with no `atexit`."""
    if (module := sys.modules.get("multiprocessing")) and module.parent_process():
        threading.Thread(target=_excuse_after_other_threads, daemon=False).start()


def _excuse_after_other_threads() -> None:
    us = threading.current_thread(), threading.main_thread()
    while others := [each for each in threading.enumerate() if not (each.daemon or each in us)]:
        with suppress(RuntimeError):  # it is still starting
            others[0].join()
    _excuse()


def _start_afresh() -> None:
    global _watcher
    if _watcher.bell is not None:
        _watcher.bell.close()
    _watcher = _Watcher()
    for channel in _all(channels):
        channel.start_afresh()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(_excuse)
with suppress(RuntimeError):  # the main thread has ended already
    threading._register_atexit(_excuse_child_of_multiprocessing)  # type: ignore[attr-defined]
