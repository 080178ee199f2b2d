"""A child process as its parent sees it.

- One thread starts the process and reaps it, so Ctrl-C cannot come between a start and its record.
  Another briefs it, and then listens to its line.
- `kill` is for any thread. The rest is for the child's one owner, who ends with `close`.
"""

from __future__ import annotations

import atexit
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Final

from chankit._core.compiled import Latch
from chankit._core.runtime import REAL
from chankit._core.threads import Daemon
from chankit._core.timer_heap import Alarm
from chankit.channels.channel import Channel
from chankit.processes import logs, support
from chankit.processes.errors import ProcessDied
from chankit.processes.line import Line
from chankit.processes.pickling import Luggage
from chankit.processes.surroundings import Surroundings

GRACE: Final = 5.0

# It starts with SIGINT blocked. Its path comes first, since `-c` would have it import from the
# working directory.
_PROGRAM: Final = """\
import sys
sys.path[:] = sys.argv[3:]
from chankit._core.compiled import end_with_parent
end_with_parent(int(sys.argv[1]))
from chankit.processes.child import main
main(int(sys.argv[2]))
"""

_living: set[Child] = set()
# `Popen` waits for a pipe to close. A fork in the meantime would hold that open for all its life.
_not_forking = threading.RLock()


class Child:
    """A process that runs `serve(parent)` of `module`, which gets `briefing` as its first message.

    It has the channels in `luggage` from its start. `messages` closes once it has exited.
    """

    pid: int

    def __init__(
        self,
        module: str,
        briefing: object,
        luggage: Luggage,
        surroundings: Surroundings,
        at_exit: Callable[[], object] = tuple,
    ) -> None:
        self.messages: Channel[Any] = Channel(math.inf, name="a child process's messages")
        self.exited = Latch("a child process", external=True)
        self.was_killed = self._hangs_up = False
        self._briefed = threading.Event()
        self._environment, self._path, *rest = surroundings
        self._opening = module, *rest
        self._briefing, self._luggage = briefing, luggage
        self._at_exit = at_exit
        self._process: subprocess.Popen[bytes] | None = None
        self._failure: BaseException | None = None
        self._alarm: Alarm | None = None
        self._listener: Daemon | None = None
        self._starting = threading.Lock()
        self._watch = Daemon(self._live, "chankit-child")

    def start(self) -> None:
        """If Ctrl-C interrupts this, `abandon` the child."""
        self._starting.acquire()
        self._watch.start()
        with self._starting:
            if self._failure is not None:
                raise self._failure

    def send(self, message: object) -> None:
        self._briefed.wait()
        self._line.send("message", message)

    def send_rings(self, luggage: Luggage) -> None:
        self._briefed.wait()
        self._send_rings(luggage, {})

    def dismiss(self, grace: float) -> None:
        """Ask it to end, and kill it if it has not within `grace` seconds of real time."""
        self._hangs_up = True
        if self._briefed.is_set():  # else the listener sees the flag
            self._line.hang_up()
        if not self.exited.is_set:
            self._alarm = REAL.call_at(REAL.now() + grace, self.kill)

    def kill(self) -> None:
        self.was_killed = True
        if self._process is not None:  # else the thread that starts it sees the flag
            self._process.kill()

    def needs_this_thread(self) -> bool:
        """Whether it cannot be seen off while the caller waits, as in a handler of its log."""
        return threading.current_thread() in (self._watch, self._listener)

    def death(self) -> ProcessDied:
        """Once it has exited."""
        assert self._process is not None
        return ProcessDied(self.pid, self._process.returncode)

    def abandon(self) -> None:
        """Kill it, however far it has started, and wait for that."""
        self.kill()
        self.close()

    def close(self) -> None:
        """Wait out its threads, and free what is left."""
        if self._watch.ident is not None:
            self._watch.join()
        if self._alarm is not None:
            self._alarm.cancel()
        if hasattr(self, "_line"):
            self._line.close()

    def _live(self) -> None:
        try:
            ours, theirs = socket.socketpair()
            self._line = Line(ours)
            with theirs:
                self._run(theirs)
        except BaseException as error:
            self._failure = error
            self._starting.release()
        finally:
            _living.discard(self)
            self._at_exit()
            self.messages.close()
            self.exited.set()

    def _run(self, theirs: socket.socket) -> None:
        _living.add(self)
        self._process = process = _start_process(theirs.fileno(), self._environment, self._path)
        self.pid = process.pid
        try:
            self._listener = Daemon(self._listen, "chankit-child-line", self._book_seats())
            self._listener.start()
        except BaseException:
            process.kill()
            _reap(process)
            raise
        if self.was_killed:
            process.kill()
        self._starting.release()
        _reap(process)
        with suppress(OSError):  # ends the line, although a fork of either side may have a copy
            theirs.shutdown(socket.SHUT_RDWR)
        self._listener.join()

    def _book_seats(self) -> dict[int, int]:
        if not self._luggage:
            return {}
        from chankit.processes.shared import identity_of

        identity = identity_of(self.pid)
        return {ticket: ring.book(identity) for ticket, ring in self._luggage}

    def _listen(self, seats: dict[int, int]) -> None:
        try:
            self._brief(seats)
            while True:
                self._hear(self._line.recv()[0])
        except EOFError:
            pass
        except BaseException:  # with nobody listening, it could wait for ever
            assert self._process is not None
            self._process.kill()
            raise

    def _brief(self, seats: dict[int, int]) -> None:
        try:
            self._line.send(*self._opening)
            self._send_rings(self._luggage, seats)
            self._line.send("message", self._briefing)
        finally:
            self._briefing, self._luggage = None, []
            self._briefed.set()
        if self._hangs_up:
            self._line.hang_up()

    def _send_rings(self, luggage: Luggage, seats: Mapping[int, int]) -> None:
        for ticket, ring in luggage:
            self._line.send("ring", ticket, ring.capacity, seats.get(ticket), fd=ring.fd)

    def _hear(self, message: tuple[Any, ...]) -> None:
        match message:
            case "log", *record:
                try:
                    logs.handle(*record)
                except Exception as error:
                    REAL.report(f"a handler of the log of process {self.pid}", error)
            case ("echo",):
                self._line.send("echo")
            case "message", contents:
                self.messages.send(contents)


def _start_process(
    handle: int, environment: Mapping[str, str], path: list[str]
) -> subprocess.Popen[bytes]:
    options: dict[str, Any]
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,  # which Ctrl-C does not reach
        }
    else:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        options = {"pass_fds": [handle]}
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = [sys.executable, *flags, "-c", _PROGRAM, str(os.getpid()), str(handle), *path]
    with _not_forking:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **options)


def _reap(process: subprocess.Popen[bytes]) -> None:
    if support.has_rings():
        from chankit.processes import watcher

        # Its channels close first, while whoever looks can still read its exit code.
        with suppress(ChildProcessError, MemoryError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            watcher.review()
    process.wait()


@atexit.register
def _kill_all() -> None:
    for child in (children := _living.copy()):
        child.kill()
    for child in children:
        if child._process is not None:
            child._process.wait()


def _start_afresh() -> None:
    global _not_forking
    _not_forking = threading.RLock()
    _living.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _not_forking.acquire(),
        after_in_parent=lambda: _not_forking.release(),
        after_in_child=_start_afresh,
    )
