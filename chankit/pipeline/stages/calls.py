"""What the stages that call a function have in common: their workers, and where the calls run."""

from __future__ import annotations

import functools
import inspect
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from typing import Any

from chankit._core.caller import shielded
from chankit._core.errors import ChannelClosed, checked_count
from chankit.pipeline.data.seeds import Key
from chankit.pipeline.engine.crew import Crew
from chankit.pipeline.engine.failures import Fatal
from chankit.pipeline.engine.origin import Origin
from chankit.pipeline.engine.wiring import Station
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.executors import placement
from chankit.pipeline.executors.placement import Function, Placement
from chankit.pipeline.executors.routine import Routine, checked_manager
from chankit.pipeline.executors.work import Work
from chankit.pipeline.stages.calling import Caller, CallOptions, Pace
from chankit.pipeline.stages.stage import Stage, check_callable
from chankit.tasks.cancellation import is_cancellation
from chankit.tasks.task import is_async


class Call(Stage):
    """A stage whose workers each call `fn`, here or through an executor."""

    def __init__(
        self,
        before: Stage | None,
        fn: Function,
        name: str,
        capacity: int | None,
        workers: int = 1,
        ordered: bool = True,
        executor: Any = None,
        options: CallOptions | None = None,
        *,
        bulky: bool = False,
    ) -> None:
        super().__init__([] if before is None else [before], name, capacity, bulky=bulky)
        self.device = self.device_after
        self._fn, self._ordered, self._executor = fn, ordered, executor
        self._options = options = options or CallOptions()
        self._number = self.calls  # which keys its random numbers
        with self.checking():
            check_callable(fn)
            if workers is placement.DEFAULT_WORKERS:
                workers = placement.default_workers(executor)
            self._workers = checked_count(workers, "workers")
            self._awaits = is_async(fn) or _is_async_generator(fn)
            options.check()
            if executor is not None:
                placement.check(executor, self._awaits, options.resource is not None)

    def staff(self, station: Station) -> None:
        rate, routine = self._options.rate, self._routine()
        pace = None if rate is None else Pace(rate, self.name)
        placed = self._placement(station, routine or self._fn)
        work = functools.partial(self._work_with, placed, pace, routine is not None)
        if self._workers == 1:
            Worker(station, awaits=self._awaits).plan(work)
        else:
            crew = Crew(station, self._workers, self._ordered, self._spare_places())
            crew.staff(work, self._awaits, may_fail_last=self._options.resource is not None)

    async def apply(self, call: Caller, worker: Worker) -> None:
        raise NotImplementedError

    def function_for(self, worker: Worker) -> Function | None:
        """What that worker calls in place of `fn`, if anything."""
        return None

    def key_of(self, origin: Origin, worker: Worker) -> Key:
        """What the random numbers for the item just taken depend on."""
        stage = self.seed or 0, worker.station.wiring.options.epoch, self._number
        if origin.first is None:
            return *stage, "input", worker.position
        return *stage, origin.first, *origin.piece

    def _spare_places(self) -> int:
        return self.capacity

    def _routine(self) -> Routine | None:
        """`None` if it would only call `fn`."""
        options, executor = self._options, self._executor
        seeds_globals = self.seed is not None and placement.may_seed_globals(executor)
        if not (options.rng or options.resource or options.timeout or seeds_globals):
            return None
        stops_itself = not (self._awaits or placement.is_ours(executor))
        timeout = options.timeout if stops_itself else None
        return Routine(self._fn, options.rng, seeds_globals, timeout)

    def _placement(self, station: Station, fn: Function) -> AbstractContextManager[Function]:
        """Each worker of the run enters this, to get what it calls."""
        if self._executor is None:
            return nullcontext(fn)
        options = self._options
        work = Work(fn, self._workers, options.timeout, options.resource)
        return Placement(self._executor, work, station)

    async def _work_with(
        self,
        placed: AbstractContextManager[Function],
        pace: Pace | None,
        is_routine: bool,
        worker: Worker,
    ) -> None:
        def caller(fn: Function) -> Caller:
            fn = self.function_for(worker) or fn
            return Caller(fn, worker, self._options, pace, is_routine, self._executor is not None)

        if self._options.resource is None:
            with placed as fn:
                await self.apply(caller(fn), worker)
            return
        # A resource is left as if nothing had happened: a stopped run must not roll back the work
        # for items that were delivered.
        held, is_whole, is_cancelled = AsyncExitStack(), False, False
        try:
            await self.apply(caller(await self._equip(held, placed)), worker)
        except ChannelClosed as closed:
            is_whole = closed.error is None
            raise
        except BaseException as error:
            is_cancelled = is_cancellation(error)
            raise
        finally:
            try:
                with shielded():
                    await held.aclose()
            except Exception as error:
                if is_whole:
                    worker.halt_after_items(error)
                elif is_cancelled:  # by a group in the resource, unless the stage is being stopped
                    raise Fatal(error) from None

    async def _equip(self, held: AsyncExitStack, placed: AbstractContextManager[Any]) -> Any:
        routine, resource = held.enter_context(placed), self._options.resource
        if self._executor is not None:  # its processes enter their own
            return routine
        try:
            manager = resource and resource()
            if self._awaits and hasattr(manager, "__aenter__"):
                return routine.given(await held.enter_async_context(manager))  # type: ignore[arg-type]
            return routine.given(held.enter_context(checked_manager(manager)))
        except BaseException as error:  # even `ChannelClosed`, which would pass for the end
            raise Fatal(error) from None


def _is_async_generator(fn: object) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.isasyncgenfunction(fn) or inspect.isasyncgenfunction(type(fn).__call__)
