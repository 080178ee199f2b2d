"""Streams, and the one place where work is put in order.

All work goes through `Stream._submit`, which names the memory that it reads and writes. The stream
waits for that memory's events from other streams, queues the work, records an event and leaves it
on the memory. So an array can be used on any stream at once, and the host never waits.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from threading import get_ident
from typing import NamedTuple, Self

from chankit.gpu.backends.interface import Marker, Queue
from chankit.gpu.context import Context
from chankit.gpu.event import Event
from chankit.gpu.pool import Memory

# The host may run `LAP * LAPS_AHEAD` operations ahead of a stream. That bounds the queue, and
# keeps a CUDA driver from blocking where Ctrl-C cannot reach.
LAP = 128
LAPS_AHEAD = 4

# Innermost first. The thread is noted because a new thread may start with a copy of the context.
_entered: ContextVar[tuple[tuple[Stream, int], ...]] = ContextVar("streams", default=())


def entered_stream(context: Context | None = None) -> Stream | None:
    """The innermost open stream, of `context` or of any, that the caller has entered."""
    for stream, thread in _entered.get():
        if context in (None, stream._context) and thread == get_ident() and not stream.closed:
            return stream
    return None


class Span(NamedTuple):
    """When one operation ran on a device, on the clock of `time.perf_counter`."""

    name: str
    stream: str
    start: float
    end: float


class Stream:
    """A line of work that runs in order. `with stream:` makes it current for the thread or task.

    It holds no thread, and closes itself when it is no longer referred to.
    """

    def __init__(self, context: Context, queue: Queue, name: str, traced: bool) -> None:
        self.device = context.device
        self.name = name
        self._context = context
        self._queue = queue
        self._open = [queue]  # Emptied by whichever `close` comes first.
        self._traced = traced
        self._submitted = 0
        self._last: Marker | None = None
        self._laps: deque[Marker] = deque(maxlen=LAPS_AHEAD)
        self._timing: deque[tuple[str, Marker, Marker]] = deque()
        self._spans: list[Span] = []

    @property
    def handle(self) -> int:
        """On CUDA the `CUstream`, for other libraries; valid until the stream is closed."""
        return self._queue.handle

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return not self._open

    def __enter__(self) -> Self:
        self._check_open()
        _entered.set(((self, get_ident()), *_entered.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        entered = _entered.get()
        if (entry := (self, get_ident())) in entered:  # Generators can leave out of order.
            position = entered.index(entry)
            _entered.set(entered[:position] + entered[position + 1 :])

    def record(self) -> Event:
        """An event after all that is queued so far, even through `handle` by another library."""
        self._check_open()
        return self._submit(None, lambda queue: None)

    def synchronize(self) -> None:
        """Wait for the work queued so far. Raise its first error, if nobody has had that yet."""
        if not self.closed:
            self.record()  # Another library may have queued work through `handle`.
        if self._last is not None:
            Event(self._context, self, self._last)._settle()
        failure = self._queue.failure  # Once closed, the queue may be another stream's.
        if failure is not None and not failure.reported and not self.closed:
            raise failure.report()

    def spans(self) -> list[Span]:
        """Take the spans of the operations that have finished, if the stream is traced."""
        with self._context.lock:
            self._read_clocks()
            spans, self._spans = self._spans, []
        return spans

    def close(self) -> None:
        """Take no more work. What is queued still runs; this does not wait for it."""
        try:
            queue = self._open.pop()
        except IndexError:
            return
        self._context.spare_queues.append(queue)

    def __del__(self) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Stream {self.name!r} on {self._context.name}>"

    def _check_open(self) -> None:
        self._context.check_process()
        if self.closed:
            raise RuntimeError(f"stream {self.name!r} is closed")

    def _is_idle(self) -> bool:
        return self._last is None or self._last.poll()

    def _submit(
        self,
        name: str | None,
        work: Callable[[Queue], object],
        reads: Sequence[Memory] = (),
        writes: Sequence[Memory] = (),
        peer: Context | None = None,
    ) -> Event:
        """Queue `work` after what it depends on. `peer` owns `reads`, if this device does not."""
        context = self._context
        if len(self._laps) == LAPS_AHEAD and not (lap := self._laps[0]).finished:
            Event(context, self, lap)._settle()
        if peer is None:
            with context.lock, context.backend:
                return self._enqueue(name, work, reads, writes)
        first, second = sorted((context, peer), key=id)
        with first.lock, second.lock, context.backend:
            return self._enqueue(name, work, reads, writes)

    def _enqueue(
        self,
        name: str | None,
        work: Callable[[Queue], object],
        reads: Sequence[Memory],
        writes: Sequence[Memory],
    ) -> Event:
        queue = self._queue
        causes = self._follow(reads, writes)
        start = queue.record(timed=True) if self._traced and name else None
        try:
            work(queue)
            event = self._mark(reads, writes, causes, timed=start is not None)
        except BaseException:  # After Ctrl-C the work may be queued, and its memory must know.
            self._mark(reads, writes, causes, timed=False)
            raise
        self._submitted += 1
        if self._submitted % LAP == 0:
            self._laps.append(event._marker)
        if start is not None and name:
            self._timing.append((name, start, event._marker))
            self._read_clocks()
        return event

    def _mark(
        self, reads: Sequence[Memory], writes: Sequence[Memory], causes: list[Marker], timed: bool
    ) -> Event:
        """Record an event, and leave it on the memory. Safe to repeat."""
        queue = self._queue
        self._last = queue.record(causes, timed)
        event = Event(self._context, self, self._last)
        for memory in reads:
            memory.usage.reads[queue] = event
        for memory in writes:
            usage = memory.usage
            usage.written, usage.reads, usage.inherited = event, {}, ()
        return event

    def _follow(self, reads: Sequence[Memory], writes: Sequence[Memory]) -> list[Marker]:
        """Wait for other streams' use of this memory. Return the writes whose errors carry over."""
        causes = []
        awaited: dict[Event, bool] = {}  # Whether only because the memory was reused.
        for memory in writes:
            usage = memory.usage
            for event in usage.before_write():
                if event.stream is not self:
                    awaited[event] = awaited.get(event, True) and event in usage.inherited
            # Writing over a failed result mends it, once somebody has had the error.
            if usage.written is not None:
                marker = usage.written._marker
                if marker.failure is None or not marker.failure.reported:
                    causes.append(marker)
        for memory in reads:
            usage = memory.usage
            for event in usage.before_read():
                if event.stream is not self:
                    awaited[event] = awaited.get(event, True) and usage.written is None
            if usage.written is not None:
                causes.append(usage.written._marker)
        for event, for_reuse in awaited.items():
            self._wait_for(event, for_reuse)
        return causes

    def _wait_for(self, event: Event, for_reuse: bool) -> None:
        self._context.note_wait(self, event, for_reuse)
        self._queue.wait(event._marker)

    def _read_clocks(self) -> None:
        while self._timing and self._timing[0][2].poll():
            name, start, end = self._timing.popleft()
            if end.failure is None:
                self._spans.append(Span(name, self.name, start.time(), end.time()))
