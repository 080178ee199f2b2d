"""What a device's events, pools and streams share: its back end, its lock and its queues."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from chankit.gpu.backends.interface import Backend, Queue


class EventWait(NamedTuple):
    """`waiter`, a stream or `None` for the host, waited for `event`, of `event.stream`."""

    waiter: Any
    event: Any
    for_reuse: bool  # For the last tenant of pooled memory, which depends on timing; not for data.


class Context:
    """One back end, as one process has opened it."""

    def __init__(self, backend: Backend, device: Any) -> None:
        self.name = backend.name
        self.backend = backend
        self.device = device  # The `Device`, only to be shown to users.
        # Guards the queues, the events on this device's memory, and the counts. Nothing waits for
        # the device under it. Take two contexts' locks in order of `id`.
        self.lock = threading.Lock()
        self.queues: list[Queue] = []
        self.spare_queues: deque[Queue] = deque()  # Those of closed streams.
        self._process = _process[0]
        self._wait_logs: tuple[list[EventWait], ...] = ()

    def check_process(self) -> None:
        if self._process != _process[0]:
            raise RuntimeError(f"{self.name} was opened before a fork; call get_device() again")

    def idle_queue(self) -> Queue:
        """A queue for a new stream. The caller holds the lock."""
        for _ in range(len(self.spare_queues)):
            queue = self.spare_queues.popleft()
            if queue.last is None or queue.last.poll():
                queue.failure = None
                return queue
            self.spare_queues.append(queue)
        self.queues.append(self.backend.open_queue())
        return self.queues[-1]

    @contextmanager
    def watch_waits(self) -> Iterator[list[EventWait]]:
        """Collect each wait of a stream or of the host, even for an event that has finished."""
        log: list[EventWait] = []
        self._wait_logs += (log,)
        try:
            yield log
        finally:
            self._wait_logs = tuple(other for other in self._wait_logs if other is not log)

    def note_wait(self, waiter: object, event: object, for_reuse: bool = False) -> None:
        for log in self._wait_logs:
            log.append(EventWait(waiter, event, for_reuse))


_process = [os.getpid()]  # Quicker to read than to ask for.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _process.insert(0, os.getpid()))
