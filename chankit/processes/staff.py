"""A pool's drivers and their backlog, from start to end. They outlive a dropped pool."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from chankit._core.compiled import Operation
from chankit._core.threads import Daemon
from chankit.processes import imports
from chankit.processes.backlog import Backlog
from chankit.processes.driver import Driver, Recipe
from chankit.processes.future import PoolFuture
from chankit.processes.launch import GRACE

_at_work: dict[threading.Thread, Staff] = {}


class Staff:
    def __init__(self, recipe: Recipe) -> None:
        self._backlog = Backlog()
        self.drivers = [Driver(self._backlog, recipe) for _ in range(recipe.size)]
        self._threads = [Daemon(self._work, "chankit-pool", each) for each in self.drivers]
        self._is_inherited = False
        # A module's own pool is made again in each of its workers that imports the module.
        self._is_repeat = bool(imports.repeated())

    def start(self) -> None:
        try:
            for thread in self._threads:
                _at_work[thread] = self
                thread.start()
        except BaseException:
            self.abort()
            raise

    def add(
        self,
        fn: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        began: Callable[[], object] | None = None,
    ) -> PoolFuture[Any]:
        if self._is_inherited:
            raise RuntimeError("a forked child cannot use its parent's ProcessPool")
        if self._is_repeat:
            imports.refuse_a_repeat()
        return self._backlog.add(fn, args, kwargs, began)

    def close(self, cancel: bool = False) -> None:
        if not self._is_inherited:
            self._backlog.close(cancel)

    def abort(self) -> None:
        """Cancel the calls that wait, kill those that run, and see the workers off."""
        self._stop()
        self.wait(cancellable=False)

    async def aabort(self, cause: BaseException) -> None:
        """A further cancellation by asyncio ends the wait, and the workers still go."""
        self._stop()
        if not isinstance(cause, GeneratorExit):  # a coroutine that is being closed cannot await
            await self.await_(cancellable=False)

    def wait(self, cancellable: bool) -> None:
        for ending in self._endings(cancellable):
            ending.run()

    async def await_(self, cancellable: bool) -> None:
        for ending in self._endings(cancellable):
            await ending

    def _endings(self, cancellable: bool) -> Iterator[Operation]:
        """The waits for the drivers. Each must be over before the next is asked for."""
        if self._is_inherited or threading.current_thread() in self._threads:
            return  # a future's callback would wait for itself
        if any(driver.needs_this_thread() for driver in self.drivers):
            return  # and so would a handler of a worker's log, or a finalizer
        for driver, thread in zip(self.drivers, self._threads, strict=True):
            if thread.ident is not None:
                yield Operation("wait", driver.ended.port(), cancellable=cancellable)
                thread.join()

    def _stop(self) -> None:
        if not self._is_inherited:
            self.close(cancel=True)
            for driver in self.drivers:
                driver.abort()

    def _work(self, driver: Driver) -> None:
        try:
            driver.run(is_lazy=self._is_repeat)
        finally:
            del _at_work[threading.current_thread()]


@atexit.register
def _stop_all() -> None:
    """Idle workers get to exit in order. A callback that blocks cannot keep the program alive."""
    at_work, deadline = _at_work.copy(), time.monotonic() + GRACE
    for staff in set(at_work.values()):
        staff._stop()
    for thread in at_work:
        if thread.is_alive():
            thread.join(deadline - time.monotonic())


def _disown_all() -> None:
    for staff in _at_work.values():
        staff._is_inherited = True
    _at_work.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
