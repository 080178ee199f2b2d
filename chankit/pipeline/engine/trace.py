"""A run as Chrome trace events, which Perfetto opens. Imported only by a run that is traced."""

from __future__ import annotations

import json
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from chankit.pipeline.engine.tally import BACKED_UP, BUSY, STARVED, Track
from chankit.tasks.clock import now

MOST_SPANS = 500_000

_HOST = 1
_WAITS = {STARVED: "starved", BACKED_UP: "blocked"}
_CATEGORIES = {BUSY: "busy", **_WAITS}


class _Track:
    """One worker's line in the trace."""

    def __init__(self, trace: Trace, name: str, number: int, stream: Any) -> None:
        self._trace, self._name, self._number, self._stream = trace, name, number, stream

    def add(self, phase: int, start: float, end: float, position: int) -> None:
        if phase in _CATEGORIES:
            name, item = _WAITS.get(phase, self._name), position if phase == BUSY else -1
            self._trace.spans.append(
                (name, _CATEGORIES[phase], _HOST, self._number, start, end, item)
            )
        if phase == BUSY and self._stream is not None:
            self._trace.collect(self._stream)


class Trace:
    """Opens its file at once, so that a bad path fails before any work is done."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = open(os.fspath(path), "w", encoding="utf-8")  # noqa: SIM115
        self.spans: deque[tuple[str, str, int, int, float, float, int]] = deque(maxlen=MOST_SPANS)
        self._processes = {"pipeline": _HOST}
        self._tracks: list[tuple[int, str]] = []
        self._streams: dict[Any, tuple[int, int]] = {}
        self._start = now()
        self._device_clock_lag = self._start - time.perf_counter()

    def track(self, name: str, stream: Any) -> Track:
        if stream is not None and stream not in self._streams:
            process = self._processes.setdefault(stream.device.name, len(self._processes) + 1)
            self._streams[stream] = process, self._number(process, name)
        return _Track(self, name, self._number(_HOST, name), stream).add

    def collect(self, stream: Any) -> None:
        """Take the spans of the work that `stream` has finished."""
        lag, place = self._device_clock_lag, self._streams[stream]
        for span in stream.spans():
            self.spans.append((span.name, "device", *place, span.start + lag, span.end + lag, -1))

    def write(self) -> None:
        with self._file as file:
            for stream in self._streams:
                self.collect(stream)
            file.write('{"displayTimeUnit": "ms", "traceEvents": [')
            for index, event in enumerate(self._events()):
                file.write(f"{',' if index else ''}\n{json.dumps(event)}")
            file.write("\n]}\n")

    def _number(self, process: int, name: str) -> int:
        self._tracks.append((process, name))
        return len(self._tracks)

    def _events(self) -> Iterator[dict[str, Any]]:
        for name, process in self._processes.items():
            yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
        for number, (process, name) in enumerate(self._tracks, 1):
            track = {"ph": "M", "pid": process, "tid": number}
            yield {**track, "name": "thread_name", "args": {"name": name}}
            yield {**track, "name": "thread_sort_index", "args": {"sort_index": number}}
        for name, category, process, number, start, end, item in self.spans.copy():
            yield {
                "ph": "X",
                "name": name,
                "cat": category,
                "pid": process,
                "tid": number,
                "ts": round((start - self._start) * 1e6, 3),
                "dur": round((end - start) * 1e6, 3),
                "args": {"item": item} if item >= 0 else {},
            }
