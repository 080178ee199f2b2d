"""An executor whose workers are processes, and whose calls a death cannot strand."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from chankit._core.errors import checked_count
from chankit.processes import support
from chankit.processes.driver import Recipe, surroundings_for
from chankit.processes.functions import Resident
from chankit.processes.future import PoolFuture
from chankit.processes.staff import Staff

T = TypeVar("T")
P = ParamSpec("P")


class ProcessPool(Executor):
    """Runs calls in `workers` processes, which start now and last until it is shut down.

    A worker's death fails its own call, with `ProcessDied`, and a new worker takes over. Leaving a
    `with` or `async with` block waits for the calls, unless Ctrl-C or a cancellation ends it, which
    kills them.

    Args:
        workers: how many processes. The default is one for each core.
        initializer: called with `initargs` in each new worker. If it raises, the calls raise that.
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        size = support.core_count() if workers is None else checked_count(workers, "workers")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, not a {type(initializer).__name__}")
        if isinstance(initargs, str | bytes) or not isinstance(initargs, Iterable):
            raise TypeError(
                f"initargs must be a tuple of arguments, not {type(initargs).__name__}: "
                "for a single one, write initargs=(x,)"
            )
        self._staff = staff = Staff(
            Recipe(size, surroundings_for(size), initializer, tuple(initargs))
        )
        weakref.finalize(self, staff.close).atexit = False
        staff.start()

    @property
    def workers(self) -> int:
        """How many calls it runs at once."""
        return len(self._staff.drivers)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Queue `fn(*args, **kwargs)`. If that cannot be pickled, its future has the error."""
        if not callable(fn):
            raise TypeError(f"fn must be callable, not a {type(fn).__name__}")
        return self._staff.add(fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and let the workers exit once they have run those that remain.

        Ctrl-C or a cancellation during the `wait` kills the calls.
        """
        try:
            self._staff.close(cancel_futures)
            if wait:
                self._staff.wait(cancellable=True)
        except BaseException:
            self._staff.abort()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or isinstance(error, Exception):
            self.shutdown()
        else:
            self._staff.abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and not isinstance(error, Exception):
            await self._staff.aabort(error)
            return
        try:
            self._staff.close()
            await self._staff.await_(cancellable=True)
        except BaseException as interruption:
            await self._staff.aabort(interruption)
            raise

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle or copy a ProcessPool: only its own process can use it")

    def _queue(
        self, resident: Resident, item: object, began: Callable[[], object] | None
    ) -> PoolFuture[Any]:
        return self._staff.add(resident, (item,), {}, began)

    def _forget(self, resident: Resident) -> list[PoolFuture[None]]:
        """Return a future for each worker that has to drop it."""
        asked = [driver.residents.dismiss(resident) for driver in self._staff.drivers]
        return [dropped for dropped in asked if dropped is not None]
