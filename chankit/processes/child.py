"""A child's side of its life: its first instants, and its parent as it sees it."""

from __future__ import annotations

import atexit
import importlib
import io
import os
import queue
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from chankit._core.scope import CancelScope
from chankit._core.threads import Daemon
from chankit.processes import imports, logs
from chankit.processes.line import Line

# Whether this is a fork that a call made. Only the original may answer, or take more calls.
is_fork = False


class Parent:
    """`scope` is cancelled once the parent hangs up, and `None` is then the last of `messages`."""

    def __init__(self, line: Line, log_settings: logs.Settings) -> None:
        self.line = line
        self.scope = CancelScope()
        self.messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._echoes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._forwarder = logs.Forwarder(line, log_settings)
        Daemon(self._listen, "chankit-parent").start()

    def flush(self) -> None:
        """Return once what this process has printed is written, and what it logged is handled."""
        for stream in sys.stdout, sys.stderr:
            try:  # noqa: SIM105 (`suppress` would take a tenth of an empty call's time)
                stream.flush()
            except Exception:
                pass
        if self._forwarder.has_sent:
            self._forwarder.has_sent = False
            self.line.send("echo")
            self._echoes.get()

    def _listen(self) -> None:
        try:
            with suppress(EOFError):
                while True:
                    self._hear(*self.line.recv())
        finally:
            self.scope.cancel()
            self.messages.put(None)
            self._echoes.put(None)

    def _hear(self, message: tuple[Any, ...], fd: int | None) -> None:
        match message:
            case "ring", ticket, capacity, seat:
                from chankit.processes import arrivals

                arrivals.admit(ticket, fd, capacity, seat)
            case ("echo",):
                self._echoes.put(None)
            case "message", contents:
                self.messages.put(contents)


class _LastingSocket(socket.socket):
    def __del__(self) -> None:
        """No `ResourceWarning`: it is open to the last, since a finalizer may log."""


def _note_fork() -> None:
    global is_fork
    is_fork = True
    if signal.getsignal(signal.SIGINT) is _do_nothing:  # nobody else would end it
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _do_nothing(*_: object) -> None:
    pass


def _leave_ctrl_c_to_the_parent() -> None:
    """With a handler: the programs that this one starts would inherit `SIG_IGN`."""
    if sys.platform != "win32":  # where its process group is out of reach
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # else the parent ignores it too
            signal.signal(signal.SIGINT, _do_nothing)
            signal.siginterrupt(signal.SIGINT, False)
            # Python removes its handlers before it has finalized objects, and so flushed files.
            atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def main(handle: int) -> None:
    _leave_ctrl_c_to_the_parent()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    line = Line(end := _LastingSocket(fileno=handle))
    end.set_inheritable(False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that a kill loses no line, and none mingle
        sys.stdout.reconfigure(line_buffering=True)
    try:
        (module, directory, sys.argv, log_settings, imports.parents_unfinished), _ = line.recv()
    except EOFError:
        return
    if directory is not None:
        with suppress(OSError):
            os.chdir(directory)
    serve: Callable[[Parent], None] = importlib.import_module(module).serve
    serve(Parent(line, log_settings))
