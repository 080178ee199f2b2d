"""Sockets and other descriptors as cases of a select.

A select asks the system itself whether a file is ready. While one waits, a thread watches the file
for it, and only says when to ask again. So a hint that is late or wrong does no harm.
"""

from __future__ import annotations

import errno
import os
import select
import selectors
import socket
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final, Protocol

from chankit._core.compiled import BLOCKED, Monitor, Port, Selectable, WaitQueue
from chankit._core.errors import checked_count
from chankit._core.outcomes import Outcome, Received
from chankit._core.threads import Daemon

_MOST_LOOKS_IN_VAIN: Final = 8


class HasFileno(Protocol):
    """A socket, a pipe, a file, or anything else with a descriptor."""

    def fileno(self) -> int: ...


def readable(file: HasFileno | int) -> Selectable:
    """Return the case of `select` that is ready while a read of `file` would not block.

    It gives `Received` with `file` as the value, and reads nothing. The end of the file and an
    error count as ready.

    Raises:
        ValueError: the file is closed, now or when a select begins. If its own `fileno()` raises
            now, that comes out instead.
    """
    return _FileCase(file, selectors.EVENT_READ)


def writable(file: HasFileno | int) -> Selectable:
    """Like `readable`, for a write of at least one byte."""
    return _FileCase(file, selectors.EVENT_WRITE)


class _FileCase(Monitor, Selectable):
    """One direction of one file.

    Attributes:
        number: the file's descriptor when the case was made.
        watched: whether the watcher has been told that somebody waits.
    """

    def __init__(self, file: Any, event: int) -> None:
        self.file, self.event, self.number = file, event, _descriptor_of(file)
        self.waiting, self.watched = WaitQueue(), False
        self._check_open()

    def __str__(self) -> str:
        name = "readable" if self.event == selectors.EVENT_READ else "writable"
        return f"{name}(descriptor {self.number})"

    def _port(self) -> Port:
        self._check_open()
        port = _FilePort(self, self.waiting)
        port.external = True
        return port

    def _check_open(self) -> None:
        if self._poll() is None:
            raise ValueError(f"cannot select on {self}: the file is closed")

    def _poll(self) -> bool | None:
        """Whether it is ready, or `None` if it is closed. Its number may then be another's."""
        try:
            if _descriptor_of(self.file) != self.number:
                return None
        except Exception:  # each kind of file has its own way to say so
            return None
        reads = self.event == selectors.EVENT_READ
        if reads and isinstance(self.file, socket.socket) and _has_decrypted_bytes(self.file):
            return True
        poll = select.poll()
        poll.register(self.number, select.POLLIN if reads else select.POLLOUT)
        events = sum(events for _, events in poll.poll(0))
        return None if events & select.POLLNVAL else bool(events)

    def is_ready(self) -> bool:
        return bool(self._poll())

    def serve(self, failure: OSError | None) -> bool:
        """A step, for the watcher. Return whether the file is still worth watching."""
        if (ready := self._poll()) is not None and (ready or failure):
            while self.give_to_oldest(self.waiting, None if ready else failure):
                pass
        return ready is not None and bool(self.waiting)

    def settle(self) -> None:
        if bool(self.waiting) != self.watched:
            _watcher.reconsider(self)
            self.watched = bool(self.waiting)


class _FilePort(Port):
    monitor: _FileCase

    def ready(self) -> bool:
        return self.monitor.is_ready()

    def attempt(self) -> Any:
        return None if self.ready() else BLOCKED

    def outcome(self, key: Any, case: Any, result: Any) -> Outcome:
        if result is not None:  # the system would not watch it
            raise result
        return Received(key, self.monitor.file, case)


def _descriptor_of(file: Any) -> int:
    if hasattr(file, "fileno"):
        if (number := file.fileno()) < 0:
            raise ValueError(f"{file!r} is closed")
        return int(number)
    if not hasattr(type(file), "__index__"):
        raise TypeError(f"file must be a descriptor or have fileno(), not {file!r}")
    return checked_count(file, "a descriptor", 0)


def _has_decrypted_bytes(connection: socket.socket) -> bool:
    """A TLS socket may hold bytes that the system has handed over already."""
    return bool(getattr(connection, "pending", int)())


class _Watcher:
    """Only its thread touches the selector. A case that gains or loses its waiters tells it."""

    def __init__(self) -> None:
        self._news: deque[_FileCase] = deque()
        self._bells: dict[None, socket.socket] = {}
        self._cases: dict[int, dict[_FileCase, None]] = {}
        self._looks_in_vain = 0

    def reconsider(self, case: _FileCase) -> None:
        self._news.append(case)
        if not self._bells:
            bell, ear = socket.socketpair()
            bell.setblocking(False)
            # Thread first: if Ctrl-C comes between, there must be no bell that nobody hears.
            Daemon(self._watch, "chankit-files", bell, ear, selectors.DefaultSelector()).start()
            self._bells.setdefault(None, bell)
        with suppress(BlockingIOError):  # it has been rung enough
            self._bells[None].send(b"!")

    def _watch(self, bell: socket.socket, ear: socket.socket, selector: Any) -> None:
        if self._bells.setdefault(None, bell) is not bell:  # two were started at once
            for each in bell, ear, selector:
                each.close()
            return
        self._selector: selectors.BaseSelector = selector
        self._ear = ear
        selector.register(ear, selectors.EVENT_READ)
        while True:
            self._look()

    def _look(self) -> None:
        for key, _ in self._selector.select():
            if key.fileobj is self._ear:
                self._ear.recv(4096)
            else:
                self._serve(key.fd, self._cases[key.fd])
        self._looks_in_vain = 0 if self._news else self._looks_in_vain + 1  # serving one is news
        if self._looks_in_vain >= _MOST_LOOKS_IN_VAIN:
            self._forget_closed_files()
        while self._news:
            case = self._news.popleft()
            if case.number != self._ear.fileno():  # else its file was closed as we started
                self._serve(case.number, [case])

    def _serve(
        self, number: int, cases: Iterable[_FileCase], failure: OSError | None = None
    ) -> None:
        watched = self._cases.setdefault(number, {})
        for case in list(cases):
            if case.run(case.serve, failure):
                watched[case] = None
            else:
                watched.pop(case, None)
        # Always afresh, since the number may have passed to another file.
        with suppress(KeyError):
            self._selector.unregister(number)
        if not watched:
            del self._cases[number]
        elif failure is None:
            try:
                self._selector.register(number, sum({case.event for case in watched}))
            except OSError as error:
                if error.errno != errno.EBADF:
                    self._serve(number, watched, error)

    def _forget_closed_files(self) -> None:
        """One that was closed while a duplicate lives on would wake the selector for ever."""
        self._looks_in_vain = 0
        self._selector.close()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._ear, selectors.EVENT_READ)
        self._news.extend(case for cases in self._cases.values() for case in cases)


def _start_afresh() -> None:
    global _watcher
    _watcher = _Watcher()


_watcher = _Watcher()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
