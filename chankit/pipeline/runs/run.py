"""One execution of a pipeline, as its consumer sees it."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar

from chankit._core.caller import visit
from chankit._core.compiled import Latch, running_loop
from chankit.pipeline.engine.options import RunOptions
from chankit.pipeline.engine.wiring import Wiring
from chankit.pipeline.runs.bookmark import Bookmark
from chankit.pipeline.runs.outlet import Outlet
from chankit.pipeline.runs.statistics import RunStats, measure
from chankit.pipeline.stages.stage import Stage, output_of
from chankit.tasks.cancellation import shielded

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T_co = TypeVar("T_co", covariant=True)

# How long a source may take over an item before a run that is being left gives up on it.
SOURCE_GRACE: Final = 0.05

_NOT_ENTERED = "this run has not begun: enter it, as in `with pipeline.run() as run:`"
_LEFT = "this run is over: its `with` block was left. Call run() on the pipeline for a new one"


class Run(Outlet[T_co]):
    """A pipeline at work, from entering its `with` or `async with` block until leaving it.

    It is the receiving end of the last stage: iterate over it, or make it a case of `select`. A
    stage's exception is raised as itself, after the items before it. Leaving stops every stage,
    and waits for the calls that are running.
    """

    def __init__(
        self,
        last: Stage,
        options: RunOptions,
        bookmark: Bookmark,
        progress: bool,
        trace: str | os.PathLike[str] | None,
    ) -> None:
        self._last, self._bookmark = last, bookmark
        self._options = options, bookmark, progress, trace
        super().__init__(_NOT_ENTERED)
        self._execution: _Execution | None = None

    def stats(self) -> RunStats:  # type: ignore[override]
        """The counts and times so far, from any thread. Once the run is left, they are final."""
        if self._execution is None:
            raise RuntimeError(_NOT_ENTERED)
        visit("stats")
        return self._execution.stats()

    def state(self) -> dict[str, Any]:
        """The place after the last item that was received, for `run(resume=)`. JSON can hold it.

        Raises:
            TypeError: the source is not `indexed`, or a stage cannot be resumed.
        """
        return self._bookmark.state()

    def __enter__(self) -> Self:
        execution = self._prepare(None)
        try:
            self._start(execution)
        except BaseException:
            self.__exit__()
            raise
        return self

    async def __aenter__(self) -> Self:
        execution = self._prepare(running_loop())
        try:
            self._start(execution)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        if sys.is_finalizing():  # the stages' threads will never run again
            return
        with self._leave() as execution, shielded():
            for latch, patience in execution.waits(blocks=True):
                latch.wait(patience)

    async def __aexit__(self, *exception: object) -> None:
        with self._leave() as execution, shielded():
            for latch, patience in execution.waits(blocks=False):
                await latch.await_(patience)

    def __repr__(self) -> str:
        return f"<Run up to stage {self._last.name!r}>"

    def _prepare(self, loop: AbstractEventLoop | None) -> _Execution:
        if self._execution is not None:
            raise RuntimeError("a run can be entered only once; call run() again for another")
        self._execution = _Execution(self._last, *self._options, loop, self._met)
        # An async iterator that is dropped as its loop ends never gets to leave its block.
        self._cancel = weakref.finalize(self, self._execution.wiring.cancel)
        self._cancel.atexit = False
        return self._execution

    def _start(self, execution: _Execution) -> None:
        self._read_from(execution.output.channel)
        try:
            execution.wiring.start()
        except BaseException:
            execution.wiring.abort()
            raise
        self._stages_loop = next(filter(None, (t._loop for t in execution.wiring.tasks)), None)

    def _leave(self) -> _Execution:
        assert self._execution is not None
        self._execution.wiring.cancel()
        self._cancel.detach()
        self._refuse(_LEFT)
        return self._execution


class _Execution:
    """All that a run holds. No task refers to the `Run` itself, so that it can be collected.

    Leaving it as a context manager releases everything, even if the wait was interrupted.
    """

    def __init__(
        self,
        last: Stage,
        options: RunOptions,
        bookmark: Bookmark,
        progress: bool,
        trace_path: str | os.PathLike[str] | None,
        loop: AbstractEventLoop | None,
        met: list[BaseException],
    ) -> None:
        self._met = met
        self._left_at: float | None = None
        with ExitStack() as cleanup:
            trace = None
            if trace_path is not None:
                from chankit.pipeline.engine.trace import Trace

                trace = Trace(trace_path)
                cleanup.callback(trace.write)
            self.wiring = Wiring(options, trace, loop)
            self.output = output_of(last, self.wiring)
            bookmark.expose(self.output)
            if progress:
                from chankit.pipeline.runs.progress import Progress

                bar = Progress(bookmark.total(), self.stats)
                cleanup.callback(bar.close)
                self.wiring.plan(None, bar.follow, awaits=False)
            self._cleanup = cleanup.pop_all()

    def stats(self) -> RunStats:
        return measure(self.wiring, self.output, next(iter(self._met), None), self._left_at)

    def waits(self, blocks: bool) -> Iterator[tuple[Latch, float | None]]:
        """Yield what to wait for, and for how long, until the cancelled tasks have ended."""
        wiring = self.wiring
        for link in wiring.links:  # cancellation does not end a wait inside `shielded()`
            link.shut(RuntimeError(_LEFT))
        if wiring.includes_caller(blocks):
            return
        for task, station in reversed(wiring.tasks.items()):
            elsewhere = station.elsewhere if station and not wiring.runtime.simulated else None
            while not task.done():
                yield task._latch(), elsewhere and SOURCE_GRACE
                if elsewhere and elsewhere():
                    break
            if task.done() and task._thread is not None:
                wiring.runtime.join_thread(task._thread)
        if wiring.trace is not None:
            for station in wiring.stations:
                if station.stream is not None:
                    yield station.stream.record()._latch(), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            self._left_at = self.wiring.runtime.now()
            # The last links are the oldest items'.
            buffered = [link.discard(RuntimeError(_LEFT)) for link in self.wiring.links][::-1]
            for station in self.wiring.stations:
                if station.stream is not None:
                    station.stream.close()
            if (leftovers := self.wiring.leftovers) is not None:
                items = [item for held in buffered for item in held]
                leftovers.finish(items, next(iter(self._met), None))
