"""A stage's function, with the part of its options that applies where it is called."""

from __future__ import annotations

import copy
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from chankit.pipeline.data import seeds
from chankit.tasks.clock import now
from chankit.tasks.group import Group

# An item, and the key of its random numbers if it needs one.
Request = tuple[Any, seeds.Key]


class Routine:
    """A function of a `Request`, which can be pickled if `fn` can."""

    def __init__(
        self, fn: Callable[..., Any], takes_rng: bool, seeds_globals: bool, timeout: float | None
    ) -> None:
        self._fn, self._takes_rng, self._timeout = fn, takes_rng, timeout
        self._spared_pid = os.getpid() if seeds_globals else None
        self._resources: tuple[object, ...] = ()

    def __call__(self, request: Request) -> Any:
        item, key = request
        if self._spared_pid is not None and self._spared_pid != os.getpid():
            seeds.seed_globals(key)
        extras = (*self._resources, seeds.generator(key)) if self._takes_rng else self._resources
        if self._timeout is None:
            return self._fn(item, *extras)
        return _call_within(self._timeout, self._fn, item, *extras)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._takes_rng or self._spared_pid is not None:
            import numpy.random  # noqa: F401 (now, and not within the first call's timeout)

    def given(self, resource: object) -> Routine:
        routine = copy.copy(self)
        routine._resources = (resource,)
        return routine


@contextmanager
def opened_with(routine: Any, resource: Callable[[], Any]) -> Iterator[Routine]:
    with checked_manager(resource()) as entered:
        yield routine.given(entered)


def checked_manager(manager: Any) -> Any:
    if hasattr(manager, "__enter__"):
        return manager
    if hasattr(manager, "__aenter__"):
        raise TypeError("resource gave an async context manager, which needs an async function")
    raise TypeError(f"resource must give a context manager, not a {type(manager).__name__}")


# The failure is caught inside the group, which would wrap it. A call that holds the GIL can end
# late with the group's alarm yet to ring, so the clock has the last word.


def _call_within(seconds: float, fn: Callable[..., Any], *args: object) -> Any:
    with _Attempt(seconds) as attempt, Group(timeout=seconds), attempt.catching():
        attempt.result = fn(*args)
    return attempt.result


async def await_within(seconds: float, call: Awaitable[Any]) -> Any:
    with _Attempt(seconds) as attempt:
        async with Group(timeout=seconds):
            with attempt.catching():
                attempt.result = await call
    return attempt.result


class _Attempt:
    result: Any = None

    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadline = seconds, now() + seconds
        self._failures: list[Exception] = []

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures.append(error)

    def __enter__(self) -> _Attempt:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, TimeoutError) or (error is None and now() > self._deadline):
            raise TimeoutError(f"the call did not finish within {self._seconds} s") from None
        if error is None and self._failures:
            raise self._failures.pop()
