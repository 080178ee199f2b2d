"""Threads and conditions that Ctrl-C cannot jam."""

import operator
import threading
from collections.abc import Callable
from typing import Any


class Condition(threading.Condition):
    """Its `with` runs no Python code, in which Ctrl-C could strike and leave the lock held."""

    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))


class _Started(threading.Event):
    """Ctrl-C in an `Event.wait` can leave its lock held, or come out as a `RuntimeError`."""

    def __init__(self) -> None:
        super().__init__()
        self.is_awaited = True
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        super().set()
        self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        if not self.is_awaited:
            return self.is_set()
        with self._gate:
            return True


class Daemon(threading.Thread):
    """Every thread that chankit starts."""

    def __init__(self, target: Callable[..., object], name: str, *args: object) -> None:
        super().__init__(target=target, name=name, args=args, daemon=True)
        self._started = _Started()  # what `start` waits for


class HastyDaemon(Daemon):
    """Its `start` does not wait for it to begin. Until it has, it cannot be joined."""

    def start(self) -> None:
        self._started.is_awaited = False
        super().start()
