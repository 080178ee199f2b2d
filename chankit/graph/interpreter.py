"""`Interpreter`: runs a graph, again and again, on the host and at most one device."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from chankit._core.caller import current_strand
from chankit._core.compiled import Latch
from chankit._core.errors import Cancelled, checked_count
from chankit.gpu import Device, Stream, get_device
from chankit.graph.execution import Execution
from chankit.graph.frame import Frame
from chankit.graph.graph import Graph, Role, Variable
from chankit.graph.plan import Plan
from chankit.graph.scope import Cell, Scope, enclosing_runs
from chankit.graph.stream_analyzer import COMPUTE_STREAMS, DOWNLOADS, UPLOADS, StreamAnalyzer
from chankit.graph.workers import Workers
from chankit.tasks import shielded

HOST_WORKERS = min(32, (os.cpu_count() or 1) + 4)


@dataclass(frozen=True)
class CostInfo:
    """What one run costs."""

    seconds: float
    """From binding the feeds until the device is done and the fetches are on the host."""
    peak_device_bytes: int
    """The most that its arrays took at once, persistent ones included."""


class Interpreter:
    """Runs `graph`, as it is now, with independent operations in parallel. Any thread may call it.

    Args:
        device: where kernels run. With `None`, they run on the host like other functions.
        fetch: the variables whose final values each run returns.
        scope: another interpreter's `scope`, to share persistent variables by name.
        inplace: whether an `inplace` kernel may write over an input that nothing else needs.
        workers: the most host functions to run at once.
        streams: the most compute streams to spread independent kernels over.

    Attributes:
        scope: the persistent variables. It outlasts `close`.
    """

    def __init__(
        self,
        graph: Graph,
        device: Device | str | None = None,
        fetch: Sequence[Variable] = (),
        *,
        scope: Scope | None = None,
        inplace: bool = True,
        workers: int = HOST_WORKERS,
        streams: int = COMPUTE_STREAMS,
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a Graph, not {graph!r}")
        if scope is not None and not isinstance(scope, Scope):
            raise TypeError(f"scope must be a Scope, such as another interpreter's, not {scope!r}")
        self.__name__ = "graph"  # As a pipeline's stage.
        self.device = None if device is None else get_device(device)
        self.scope = Scope() if scope is None else scope
        self._graph = graph._snapshot()
        self._fetch = graph._checked_fetch(fetch)
        self._feeds = dict.fromkeys(feed.name for feed in graph.feeds)
        self._inplace = inplace
        self._worker_limit = checked_count(workers, "workers")
        self._stream_limit = checked_count(streams, "streams")
        for variable in graph.variables:
            self.scope._declare(variable.name, variable._initial)
        self._planning = threading.Lock()
        self._plan: Plan | None = None
        self._streams: dict[str, Stream] = {}
        self._cells: dict[Variable, Cell] = {}
        self._world = _world()
        self._workers = Workers(self._worker_limit)
        weakref.finalize(self, self._workers.dismiss).atexit = False
        # A run joins `_runs`, then reads `_closed`; `close` does the reverse. One sees the other.
        self._runs: dict[Latch, Execution] = {}
        self._closed = False

    @property
    def plan(self) -> Plan:
        """The plan, which is built on first use."""
        with self._planning:
            if self._plan is None:
                analyzer = StreamAnalyzer(
                    self._graph, self.device, self._fetch, streams=self._stream_limit
                )
                plan = Plan(analyzer, self._inplace)
                self._cells = _cells_for(plan, self.scope)
                if self.device is not None:
                    names = dict.fromkeys((UPLOADS, DOWNLOADS, *analyzer.streams))
                    self._streams = {name: self.device.stream(name) for name in names}
                self._plan = plan
            return self._plan

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._closed

    def run(self, /, *args: Any, **feeds: Any) -> tuple[Any, ...]:
        """Run every operation once, wait for the device, and return the fetches on the host.

        Feeds are given by position or by name, and are never changed. After a failure, Ctrl-C or
        cancellation nothing new starts, and this raises once what was running has ended.

        Raises:
            TypeError: the feeds are wrong. Nothing has run.
            RuntimeError: the interpreter is closed, or was closed during the run.
            Exception: an operation's own error, with a note that names it.
        """
        return self._run(self._bind(args, feeds), self.scope)[0]

    def dry_run(self, /, *args: Any, **feeds: Any) -> CostInfo:
        """Run for real, but on copies of the persistent variables, and return the cost.

        If Numba had to compile anything, it runs a second time, and reports that.
        """
        from numba.core.event import install_recorder

        feeds = self._bind(args, feeds)
        with install_recorder("numba:compiler_lock") as compiling:
            cost = self._measure(feeds)
        return self._measure(feeds) if compiling.buffer else cost

    def __call__(self, item: Any) -> Any:
        """`run` as a pipeline's stage. A single fetch is returned alone.

        `item` is the feed or, if there are several, a tuple, list or dict of them.
        """
        if len(self._feeds) != 1 and isinstance(item, Mapping):
            results = self.run(**item)
        elif len(self._feeds) != 1 and isinstance(item, tuple | list):
            results = self.run(*item)
        else:
            results = self.run(item)
        return results[0] if len(results) == 1 else results

    def close(self) -> None:
        """Cancel the runs in progress, wait for them, and end the workers. It may be repeated.

        Called from one of its own operations, it cannot wait, and only cancels.
        """
        self._closed = True
        runs = self._runs.copy().values()
        for run in runs:
            run.caller.cancel()
        self._workers.dismiss()
        interrupts = any(r.thread == threading.get_ident() and not r.left.is_set for r in runs)
        if interrupts or self._is_called_by_operation():
            return
        with shielded():
            for run in runs:
                run.left.wait()
            if self._world == _world():
                self._workers.join()
        self._runs.clear()
        self._cells = {}
        for stream in self._streams.values():
            stream.close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Interpreter of {self._graph!r} on {self.device or 'the host'}>"

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the interpreter is closed")

    def _is_called_by_operation(self) -> bool:
        return any(ticket in self._runs for ticket in enclosing_runs.get())

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        self._check_open()
        names = self._feeds
        if len(args) > len(names):
            raise TypeError(f"got {len(args)} feeds, but the graph has {len(names)}: {list(names)}")
        feeds = dict(zip(names, args, strict=False))
        for name, feed in named.items():
            if name not in names:
                raise TypeError(f"unknown feed {name!r}; the graph has {list(names)}")
            if name in feeds:
                raise TypeError(f"feed {name!r} is given both by position and by name")
            feeds[name] = feed
        if len(feeds) < len(names):
            raise TypeError(f"missing feeds: {[name for name in names if name not in feeds]}")
        for name, feed in feeds.items():
            if isinstance(feed, Variable):
                raise TypeError(f"feed {name!r} must be a value, not {feed!r}")
        return feeds

    def _measure(self, feeds: Mapping[str, Any]) -> CostInfo:
        scope = Scope(self.scope.snapshot())
        if self.device is None:
            return CostInfo(self._run(feeds, scope)[1], 0)
        self.device.reset_peak()
        before = self.device.stats().bytes_in_use
        seconds = self._run(feeds, scope)[1]
        return CostInfo(seconds, self.device.stats().peak_bytes - before)

    def _run(self, feeds: Mapping[str, Any], scope: Scope) -> tuple[tuple[Any, ...], float]:
        if self._is_called_by_operation():
            raise RuntimeError("an operation cannot run its own interpreter")
        plan = self.plan
        cells = self._cells if scope is self.scope else _cells_for(plan, scope)
        # Our own workers are out of reach in a forked child, or in a simulation begun since.
        workers = self._workers if self._world == _world() else Workers(self._worker_limit)
        frame = Frame(plan, self.device, self._streams, cells)
        run = Execution(plan, frame, scope, workers)
        try:
            self._runs[run.ticket] = run
            self._check_open()
            workers.hire(plan._host_width * len(self._runs), plan._launches)
            results = run.execute(feeds)
            self._leave(run, workers)
        except BaseException as error:
            self._leave(run, workers)
            if (
                isinstance(error, Cancelled)
                and self._closed
                and not current_strand().is_cancelled()
            ):
                raise RuntimeError("the interpreter was closed during the run") from error
            raise
        return results, run.seconds

    def _leave(self, run: Execution, workers: Workers) -> None:
        run.leave()
        for ticket, other in self._runs.copy().items():
            # One that was given up on stays until it is idle, since it still holds workers.
            if other.left.is_set and other.idle.is_set:
                self._runs.pop(ticket, None)
        if workers is not self._workers:
            workers.dismiss()


def _world() -> tuple[object, int]:
    return current_strand().runtime, os.getpid()


def _cells_for(plan: Plan, scope: Scope) -> dict[Variable, Cell]:
    cells = {}
    for variable in {value.variable for value in plan._inputs} | plan._stored:
        if variable._role is Role.PERSISTENT:
            cells[variable] = scope._cells[variable.name]
        elif variable._role is Role.CONSTANT:
            cells[variable] = Cell(variable._initial)
    return cells
