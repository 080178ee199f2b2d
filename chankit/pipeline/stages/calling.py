"""How one worker calls a stage's function on an item: its attempts, and the waits between them.

A caller returns a failure and does not raise it. Python would turn a `StopIteration` that left a
coroutine into another error.
"""

from __future__ import annotations

import functools
import math
import numbers
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from chankit._core.errors import annotate, checked_count, checked_flag, checked_timeout
from chankit.channels.channel import Channel
from chankit.pipeline.data.seeds import Key
from chankit.pipeline.engine.failures import Fatal, refuse
from chankit.pipeline.engine.tally import BUSY
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.executors.routine import await_within
from chankit.pipeline.stages.stage import check_callable

Answer = tuple[Any, BaseException | None]
Errors = type[BaseException] | tuple[type[BaseException], ...]


@dataclass
class CallOptions:
    """`Pipeline.map` says what they mean."""

    retries: int = 0
    retry_on: Errors = Exception
    backoff: float = 0.1
    timeout: float | None = None
    rate: float | None = None
    resource: Callable[[], Any] | None = None
    rng: bool = False

    def check(self) -> None:
        self.retries = checked_count(self.retries, "retries", 0)
        kinds = self.retry_on if isinstance(self.retry_on, tuple) else (self.retry_on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(
                f"retry_on must be an exception class or a tuple of them, not {self.retry_on!r}"
            )
        if not 0 <= _checked_number(self.backoff, "backoff") < math.inf:
            raise ValueError(f"backoff must be a finite number, at least 0, not {self.backoff}")
        for name, value in ("timeout", self.timeout), ("rate", self.rate):
            if value is not None and not _checked_number(value, name) > 0:
                raise ValueError(f"{name} must be more than 0, not {value}")
        self.timeout = checked_timeout(self.timeout)
        if self.resource is not None:
            what = "resource, which makes a context manager for each worker,"
            check_callable(self.resource, what)
            if isinstance(self.resource, AbstractContextManager):  # an SQLite connection is both
                raise TypeError(f"{what} is already one: write resource=lambda: ...")
        checked_flag(self.rng, "rng")


def _checked_number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


class Pace:
    """Keeps the calls of one stage apart. Whoever has the turn has it until its call begins."""

    def __init__(self, rate: float, name: str) -> None:
        self._interval = 1 / rate
        self._turn: Channel[float] = Channel(1, name=f"rate of {name}")  # holds when it comes
        self._turn.send(-math.inf)

    async def wait(self, worker: Worker) -> Callable[[], None]:
        """Return what passes the turn on. Any thread may call that, and only the first counts."""
        due = await worker.recv(self._turn, BUSY)
        turns = [self._turn._state]

        def pass_on() -> None:
            try:
                state = turns.pop()
            except IndexError:
                return
            state.run(state.send_some, [worker.now() + self._interval], 0)

        try:
            if (early := due - worker.now()) > 0:
                await worker.pause(early)
        except BaseException:
            pass_on()
            raise
        return pass_on


class Caller:
    """`fn` takes a bare item, or a request if it `is_routine`.

    If it `is_remote`, it also takes a function, which it calls as the call really begins.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        worker: Worker,
        options: CallOptions,
        pace: Pace | None,
        is_routine: bool,
        is_remote: bool,
    ) -> None:
        self.fn, self._worker, self._options, self._pace = fn, worker, options, pace
        self._is_routine, self._is_remote = is_routine, is_remote

    @property
    def is_plain(self) -> bool:
        """Whether `fn(item)` is all that it does."""
        return not (self._is_routine or self._pace or self._options.retries)

    async def __call__(self, item: Any, key: Key, error: BaseException | None = None) -> Answer:
        """With an `error`, the first attempt has been made already."""
        options, result = self._options, None
        if error is None:
            result, error = await self._attempt(item, key)
        delay = options.backoff
        for attempt in range(2, options.retries + 2):
            if not isinstance(error, options.retry_on) or isinstance(error, Fatal):
                break
            try:
                await self._worker.pause(delay * self._jitter.uniform(1, 1.5))
            except BaseException as interruption:
                return None, interruption
            delay *= 2
            self._worker.retried += 1
            result, error = await self._attempt(item, key)
            if attempt > options.retries and isinstance(error, Exception):
                annotate(error, f"on the last of {attempt} attempts")
        return result, error

    async def _attempt(self, item: Any, key: Key) -> Answer:
        worker, timeout = self._worker, self._options.timeout
        request = (item, key) if self._is_routine else item
        try:
            if self._pace is None:
                result = self.fn(request)
            else:
                pass_on = await self._pace.wait(worker)
                try:
                    if not self._is_remote:
                        pass_on()
                    result = self.fn(request, pass_on) if self._is_remote else self.fn(request)
                finally:
                    pass_on()
            if type(result) is CoroutineType:
                if not worker.awaits:
                    refuse(result)
                result = await (result if timeout is None else await_within(timeout, result))
        except BaseException as error:
            return None, error
        return result, None

    @functools.cached_property
    def _jitter(self) -> random.Random:
        station = self._worker.station  # a simulation must repeat
        simulated = station.wiring.runtime.simulated
        return random.Random(station.workers.index(self._worker) if simulated else None)
