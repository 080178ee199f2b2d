"""The CPU as an asynchronous device: memory of its own, and queues that run on borrowed threads.

A queue holds a thread only while it has work that can run, so streams cost no threads.
"""

from __future__ import annotations

import os
import platform
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from chankit.gpu.backends import host_threads
from chankit.gpu.backends.interface import (
    DLPACK_CPU,
    Allocation,
    Backend,
    Marker,
    Program,
    Queue,
    Shape,
    Signature,
    View,
    WorkFailure,
)

ALIGNMENT = 64
BRIEF_BYTES = 1 << 17  # Copying this many takes less time than waking a thread.


class Job(Marker):
    """The work between two markers."""

    __slots__ = ("brief", "causes", "reached", "steps", "waits")

    def __init__(self) -> None:
        super().__init__()
        self.waits: list[Marker] = []
        self.causes: Sequence[Marker] = ()
        self.steps: list[Callable[[], object]] = []
        self.brief = True
        self.reached = 0.0

    def time(self) -> float:
        return self.reached

    def blocker(self) -> Marker | None:
        for marker in self.waits:
            if not marker.finished:
                return marker
        return None


class CpuQueue(Queue):
    def __init__(self) -> None:
        self.handle = id(self)
        self._next = self._new_job()
        # A job stays first in `_jobs` until it has finished. Whoever adds one to an empty deque
        # calls for a thread; `_turn` makes a second call harmless.
        self._jobs: deque[Job] = deque()
        self._turn = threading.Lock()

    def wait(self, marker: Marker) -> None:
        if not marker.finished:
            self._next.waits.append(marker)

    def copy(self, target: View, source: View) -> None:
        self._add(partial(np.copyto, _bytes(target), _bytes(source)), target.nbytes <= BRIEF_BYTES)

    def zero(self, target: View) -> None:
        self._add(partial(_bytes(target).fill, 0), target.nbytes <= BRIEF_BYTES)

    def launch(self, program: Any, shape: Shape, out: Any, args: tuple[Any, ...]) -> None:
        self._add(program.bind(shape, on_host((out, *args))), brief=False)

    def record(self, causes: Sequence[Marker] = (), timed: bool = False) -> Marker:
        job = self._next
        job.causes = causes
        at_once = job.brief and not self._jobs and job.blocker() is None
        self._next = self._new_job()  # Only now, or Ctrl-C could drop a job that has waits.
        if at_once:
            self._run(job)
        else:
            try:
                self._jobs.append(job)
                if len(self._jobs) == 1:
                    self._resume()
            except KeyboardInterrupt:
                self._resume()  # Or this job, and all after it, might never run.
                raise
        self.last = job
        return job

    def _new_job(self) -> Job:
        return Job()

    def _add(self, step: Callable[[], object], brief: bool) -> None:
        self._next.steps.append(step)
        self._next.brief &= brief

    def _resume(self) -> None:
        host_threads.streams.run(self._drain)

    def _drain(self) -> None:
        blocker = None
        with self._turn:
            while self._jobs and (blocker := self._jobs[0].blocker()) is None:
                self._run(self._jobs[0])
                self._jobs.popleft()
        if blocker is not None:
            blocker.then(self._resume)

    def _run(self, job: Job) -> None:
        for cause in job.causes:
            job.failure = job.failure or cause.failure
        if job.failure is None:
            try:
                for step in job.steps:
                    step()
            except Exception as error:
                job.failure = WorkFailure(error)
                if self.failure is None or self.failure.reported:
                    self.failure = job.failure
        job.waits, job.causes, job.steps = [], (), []  # Or each job would keep all before it.
        job.reached = time.perf_counter()
        job.finish()


class CpuBackend(Backend):
    target = "cpu"
    cache_limit = 1 << 30
    dlpack_device = (DLPACK_CPU, 0)

    def __init__(self, name: str) -> None:
        self.name = name
        self.hardware = f"{platform.machine()}, {os.cpu_count()} cores"

    def allocate(self, nbytes: int, pinned: bool) -> Allocation:
        padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % ALIGNMENT
        return Allocation(padded.ctypes.data + start, nbytes, padded[start : start + nbytes])

    def free(self, allocation: Allocation, pinned: bool) -> None:
        allocation.host = None

    def open_queue(self) -> Queue:
        return CpuQueue()

    def compile(self, function: Callable[..., None], signature: Signature) -> Program:
        from chankit.gpu.backends.cpu_program import CpuProgram  # Loads Numba.

        return CpuProgram(function, signature)


def on_host(value: Any) -> Any:
    """`value` with a NumPy array in place of each view."""
    if type(value) is tuple:
        return tuple([on_host(item) for item in value])
    return value.on_host() if type(value) is View else value


def _bytes(view: View) -> np.ndarray[Any, Any]:
    assert view.allocation.host is not None
    return view.allocation.host[view.offset : view.offset + view.nbytes]
