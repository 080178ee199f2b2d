"""The tasks that run an interpreter's steps, fed by channels of ready ones."""

from __future__ import annotations

import contextlib
import contextvars
import math
from typing import Protocol

from chankit._core.caller import current_strand
from chankit._core.errors import Cancelled
from chankit._core.scope import CancelScope
from chankit.channels import Channel
from chankit.graph.dependencies import Step
from chankit.tasks import Task, go


class Employer(Protocol):
    """A run, as its workers see it."""

    def work(self, step: Step) -> Job | None: ...


Job = tuple[Employer, Step]


def take_if_ready(ready: Channel[Job]) -> Job | None:
    # The look is only a hint, but far cheaper than a receive that times out.
    if not ready._state.buffered:
        return None
    try:
        return ready.recv(timeout=0)
    except TimeoutError:
        return None


class Workers:
    """A pool for host functions, and one task that launches. They start when first needed.

    Between jobs they hold nothing of the interpreter's, so it can be collected and dismiss them.
    """

    def __init__(self, limit: int) -> None:
        self.host: Channel[Job] = Channel(math.inf, name="a graph's ready host operations")
        self.launch: Channel[Job] = Channel(math.inf, name="a graph's ready launches")
        self._limit = limit
        self._employment = CancelScope()
        # Runs that start together, or that Ctrl-C strikes, may start two tasks for one seat. The
        # first to sit down stays.
        self._hired: dict[tuple[Channel[Job], int], None] = {}
        self._seated: dict[tuple[Channel[Job], int], CancelScope] = {}
        self._tasks: list[Task[None]] = []

    def hire(self, for_host: int, for_launches: bool) -> None:
        """Have that many workers, within the limit."""
        for ready, count in ((self.host, min(for_host, self._limit)), (self.launch, for_launches)):
            if (ready, count - 1) in self._hired:
                continue
            for seat in [(ready, number) for number in range(count)]:
                if seat not in self._hired:
                    # In an empty context, or they would keep their first caller's alive.
                    self._tasks.append(contextvars.Context().run(go, self.graph_worker, seat))
                    self._hired[seat] = None

    def dismiss(self) -> None:
        """Cancel them all. It takes no lock, so a finalizer may call it."""
        self._employment.cancel()

    def join(self) -> None:
        """Wait until the dismissed have gone."""
        for task in self._tasks.copy():
            task.result()
            if task._thread is not None:
                task._runtime.join_thread(task._thread)

    def graph_worker(self, seat: tuple[Channel[Job], int]) -> None:
        scope, strand, take = CancelScope(), current_strand(), seat[0].recv
        if self._seated.setdefault(seat, scope) is not scope:
            return
        scope.attach(self._employment)
        strand.enter(scope)
        with contextlib.suppress(Cancelled):
            while True:
                job: Job | None = take()
                while job is not None:
                    job = job[0].work(job[1])
        strand.leave(scope)
