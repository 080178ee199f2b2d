"""The socket between a parent and a child that it started. It carries small tuples, and bytes."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
from contextlib import suppress
from typing import Any, Final

_HEADER_BYTES: Final = 8
_NO_SIGNAL: Final = getattr(socket, "MSG_NOSIGNAL", 0)  # a program may have let SIGPIPE kill it


class Line:
    """Any thread may send, and one receives. A message's first item says what kind it is."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever the program's default timeout
        self._socket = end
        self._sending = threading.RLock()  # a finalizer may log

    def send(self, *message: object, fd: int | None = None) -> None:
        """If the other side has gone, its end of the line says so. Only a small one takes `fd`."""
        pickled = pickle.dumps(message, 5)
        frame = len(pickled).to_bytes(_HEADER_BYTES) + pickled
        with self._sending, suppress(ConnectionError):
            if fd is not None:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder)
                frame = frame[self._socket.sendmsg([frame], [rights], _NO_SIGNAL) :]
            if frame:
                self._socket.sendall(frame, _NO_SIGNAL)

    def recv(self) -> tuple[tuple[Any, ...], int | None]:
        """Return a message and its descriptor. Raise `EOFError` after the last whole one."""
        try:
            start, fd = self._recv_start()
            header = start + self._recv_exactly(_HEADER_BYTES - len(start))
            return pickle.loads(self._recv_exactly(int.from_bytes(header))), fd
        except ConnectionError as error:
            raise EOFError from error

    def hang_up(self) -> None:
        """Send no more. Unlike a close, it tells the other side even if a fork has a copy."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def _recv_start(self) -> tuple[bytes, int | None]:
        if not hasattr(socket, "recv_fds"):
            return b"", None
        start, fds, _, _ = socket.recv_fds(self._socket, _HEADER_BYTES, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
        return start, fds[0] if fds else None

    def _recv_exactly(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data
