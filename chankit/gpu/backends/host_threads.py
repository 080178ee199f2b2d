"""The devices' own threads: daemons, started on demand, that end after a second without work.

They are plain threads, so that cancellation and the simulated scheduler never see them.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from chankit._core.threads import Daemon

IDLE_SECONDS = 1.0
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

Task = Callable[[], object]


class HostThreads:
    """Runs each task at once on some thread, or in turn if `limit` threads are busy."""

    def __init__(self, name: str, limit: float = math.inf) -> None:
        self._name = name
        self._limit = limit
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._tasks: SimpleQueue[Task] = SimpleQueue()
        self._threads = 0
        self._spare = 0  # Threads without a task, less tasks without a thread.

    def run(self, task: Task) -> None:
        with self._lock:
            if self._spare > 0 or self._threads >= self._limit:
                self._spare -= 1
                self._tasks.put(task)
                return
        try:
            Daemon(self._work, self._name, [task]).start()
        except RuntimeError:  # The interpreter is exiting, or the system is out of threads.
            task()

    def _work(self, hand: list[Task]) -> None:
        with self._lock:
            self._threads += 1  # Here, since Ctrl-C can keep a thread from starting.
        # The task is popped to run, so that an idle thread keeps no array alive.
        while True:
            hand.pop()()
            with self._lock:
                self._spare += 1
            try:
                hand.append(self._tasks.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    try:
                        hand.append(self._tasks.get_nowait())
                    except Empty:
                        self._spare -= 1
                        self._threads -= 1
                        return


streams = HostThreads("chankit-device-stream")
_helpers = HostThreads("chankit-device-helper", limit=CORES - 1)


def share(work: Task, threads: int) -> None:
    """Call `work` here and on up to `threads - 1` helpers; return when every call has ended.

    `work` must take pieces from a common supply until none is left, since a helper may come late
    or never.
    """
    errors: list[Exception] = []

    def take_part(seat: threading.Lock) -> None:
        if seat.acquire(blocking=False):
            try:
                work()
            except Exception as error:
                errors.append(error)
            finally:
                seat.release()

    seats = [threading.Lock() for _ in range(min(threads, CORES) - 1)]
    try:
        for seat in seats:
            _helpers.run(partial(take_part, seat))
        work()
    finally:
        for seat in seats:
            seat.acquire()  # For good: a helper that has not begun must not.
    if errors:
        raise errors[0]
