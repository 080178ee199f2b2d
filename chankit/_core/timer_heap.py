"""Every timer of the process, on one thread."""

import heapq
import queue
import threading
import time
from collections.abc import Callable

from chankit._core.threads import Daemon


class Alarm:
    """A callback that is due at `deadline`. It must be quick, and must not raise."""

    __slots__ = ("callback", "deadline")

    def __init__(self, deadline: float, callback: Callable[[], object]) -> None:
        self.deadline = deadline
        self.callback: Callable[[], object] | None = callback

    def __lt__(self, other: "Alarm") -> bool:
        return self.deadline < other.deadline

    def cancel(self) -> None:
        """The callback may still run if it was due already, so it must check its own state."""
        self.callback = None

    def ring(self) -> None:
        callback, self.callback = self.callback, None
        if callback is not None:
            callback()


class TimerHeap:
    """Only its thread touches the heap, so `add` takes no lock and suits signal handlers."""

    def __init__(self) -> None:
        self._new: queue.SimpleQueue[Alarm] = queue.SimpleQueue()
        self._started = False
        self._served = threading.Lock()

    def add(self, alarm: Alarm) -> None:
        if not self._started:
            Daemon(self._serve, "chankit-timers").start()
            self._started = True  # only now, so that a start that is interrupted is made again
        self._new.put(alarm)

    def _serve(self) -> None:
        if not self._served.acquire(blocking=False):
            return
        heap: list[Alarm] = []
        sweep_at = 64
        while True:
            while heap and heap[0].deadline <= time.monotonic():
                heapq.heappop(heap).ring()
            wait = heap[0].deadline - time.monotonic() if heap else threading.TIMEOUT_MAX
            try:
                heapq.heappush(heap, self._new.get(timeout=min(max(wait, 0), 86_400)))
            except queue.Empty:
                continue
            if len(heap) >= sweep_at:  # cancelled alarms must not pile up until they are due
                heap = sorted(alarm for alarm in heap if alarm.callback is not None)
                sweep_at = 2 * len(heap) + 64
