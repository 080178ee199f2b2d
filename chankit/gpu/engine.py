"""All of a device that lies beneath its arrays: its pools, its streams and its counts."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

from chankit.gpu.backends.interface import Backend, Marker
from chankit.gpu.context import Context
from chankit.gpu.event import Event
from chankit.gpu.pool import Pool
from chankit.gpu.stream import Stream, entered_stream

PINNED_CACHE_LIMIT = 1 << 30


class Engine(Context):
    def __init__(self, backend: Backend, device: Any) -> None:
        super().__init__(backend, device)
        self.memory = Pool(self, self.trim, pinned=False, limit=backend.cache_limit)
        self.pinned = Pool(self, self.trim, pinned=True, limit=PINNED_CACHE_LIMIT)
        self.transfers: Counter[str] = Counter()
        self.nothing_pending = Event(self, None, Marker())
        self.nothing_pending._marker.finish()
        self._stream_numbers = itertools.count(1)
        self._default_stream = self.open_stream("default", traced=False)

    def open_stream(self, name: str | None, traced: bool) -> Stream:
        self.check_process()
        with self.lock:
            name = f"stream {next(self._stream_numbers)}" if name is None else name
            return Stream(self, self.idle_queue(), name, traced)

    def current_stream(self) -> Stream:
        self.check_process()
        return entered_stream(self) or self._default_stream

    def synchronize(self) -> None:
        self.check_process()
        with self.lock:
            queues = [(queue, queue.last) for queue in self.queues]
        for _, last in queues:
            if last is not None:
                Event(self, None, last)._settle()
        closed = self.spare_queues.copy()
        for queue, _ in queues:
            if queue.failure and not queue.failure.reported and queue not in closed:
                raise queue.failure.report()

    def trim(self) -> None:
        self.check_process()
        # A free may wait for the whole GPU, where Ctrl-C cannot reach. So our waits come first.
        self.memory.settle()
        self.pinned.settle()
        self.memory.tidy(keep=0)
        self.pinned.tidy(keep=0)
        self.backend.trim()

    def count(self, transfers: str) -> None:
        with self.lock:
            self.transfers[transfers] += 1
