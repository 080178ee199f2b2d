"""A stage whose function works two channels itself.

It has three tasks: one fills the function's inbox, one runs it, and one empties its outbox. So
the function may use those channels in any way, and they may be compiled ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from chankit._core.errors import ChannelClosed
from chankit.channels.channel import Channel, Duplex
from chankit.pipeline.engine.failures import ending, unless_stopping
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.origin import ONE
from chankit.pipeline.engine.tally import BACKED_UP, BUSY, IDLE, STARVED
from chankit.pipeline.engine.wiring import Station, Wiring
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.stages.stage import Stage, check_callable
from chankit.tasks.task import is_async


class Through(Stage):
    def __init__(
        self,
        before: Stage,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        of: Any,
        gives: Any,
        name: str,
        capacity: int | None,
    ) -> None:
        super().__init__([before], name, capacity)
        self.fn, self.device = fn, self.device_after
        self.args, self._compiled = args, _is_compiled(fn)
        self._types = of, of if gives is None else gives
        with self.checking():
            check_callable(fn)
            if not isinstance(args, tuple | list):
                raise TypeError(f"args must be a tuple, not a {type(args).__name__}")
            if self._compiled and of is None:
                raise TypeError(
                    "a compiled function needs of=, the dtype or ArraySpec of its items"
                )
            self.channels()

    def length(self, given: int) -> None:
        return None

    total = length

    def channels(self) -> list[Duplex[Any]]:
        """A new inbox and outbox."""
        kind: Any = Channel
        if self._compiled:
            from chankit.native import NativeChannel

            kind = NativeChannel
        return [
            kind(self.capacity, of=object if of is None else of, name=f"{side} of {self.name}")
            for side, of in zip(("inbox", "outbox"), self._types, strict=True)
        ]

    def station(self, wiring: Wiring, inputs: Sequence[Link]) -> Station:
        return _Passage(wiring, self, inputs)

    def staff(self, station: Station) -> None:
        """A passage staffs itself."""


class _Passage(Station):
    """Each result takes over one of the weight that the function has received, or is new."""

    def __init__(self, wiring: Wiring, stage: Through, inputs: Sequence[Link]) -> None:
        super().__init__(wiring, stage, inputs)
        self._fn, self._args = stage.fn, stage.args
        inbox, self._results = stage.channels()
        self._inbox = wiring.link(inbox, self.cut, True).expose()
        self._unemitted = wiring.link(self._results, self.cut, True).expose().unread
        self._input_error: BaseException | None = None
        self._ended: Channel[None] = Channel(1, name=f"end of {self.name}")
        self._returned = False
        self._emitted = 0
        self._filler, self._emptier = Worker(self, timed=False), Worker(self, timed=False)
        self._caller = Worker(self, awaits=is_async(stage.fn))
        self._caller.at_work = True
        self._filler.plan(self._fill, leads=False)
        self._caller.plan(self._call, leads=False)
        self._emptier.plan(self._empty)

    def created(self) -> int:
        # If it was stopped, what it had received and not yet answered is abandoned.
        surplus = self._emitted + self._unemitted() - self._inbox.received()
        return surplus if self._returned else max(0, surplus)

    def seconds(self, now: float) -> list[float]:
        # The function's own waits cannot be seen, but those on either side of it can.
        totals = super().seconds(now)
        for worker, phase in (self._filler, STARVED), (self._emptier, BACKED_UP):
            waited = worker.seconds[phase] + (now - worker.since) * (worker.phase == phase)
            totals[phase] = min(waited, totals[BUSY])
            totals[BUSY] -= totals[phase]
        return totals

    async def _fill(self, worker: Worker) -> None:
        inbox = self._inbox
        try:
            while True:
                item, origin = await worker.take()
                try:
                    await worker.send(inbox.channel, item)
                except (TypeError, ValueError, OverflowError) as error:  # not what `of` says
                    await worker.fail(item, origin, error)
                except BaseException:
                    self.abandon(item)
                    raise
                else:
                    inbox.record(origin.weight)
                del item
        except ChannelClosed as closed:
            self._input_error = closed.error
            inbox.channel.close(closed.error)

    async def _call(self, worker: Worker) -> None:
        inbox, error = self._inbox.channel, None
        try:
            result = self._fn(inbox.receiver, self._results.sender, *self._args)
            if worker.awaits:
                await result
            elif isinstance(result, CoroutineType | GeneratorType | AsyncGeneratorType):
                if not isinstance(result, AsyncGeneratorType):
                    result.close()
                raise TypeError(f"it returned a {type(result).__name__}, and so has not run")
        except BaseException as raised:
            unless_stopping(raised)
            if self._input_error is not None and _only_met_a_close(raised):
                error = self._input_error
            else:
                error = worker.halt(raised).error
        else:
            self._returned = True
            if self._input_error is not None and not len(inbox):  # it may have swallowed that
                error = self._input_error
        self.inputs[0].stop()
        self._ended.close(error)
        self._results.close()

    async def _empty(self, worker: Worker) -> None:
        try:
            while True:
                result = await worker.recv(self._results, IDLE)
                self._emitted += 1
                await worker.give(result, ONE)
                del result
        except ChannelClosed as closed:
            error = closed.error
        # The function may have closed its outbox, as `with outbox:` does, on its way to failing.
        try:
            await worker.recv(self._ended, IDLE)
        except ChannelClosed as closed:
            if closed.error is not None or error is None:
                raise
        assert error is not None
        if self._input_error is not None and self._input_error in (error, error.__cause__):
            raise ending(self._input_error)
        raise worker.halt(error)


def _is_compiled(fn: object) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return hasattr(fn, "py_func")


def _only_met_a_close(error: BaseException) -> bool:
    """The function may share its inbox among the tasks of a group."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_met_a_close, error.exceptions))
    return isinstance(error, ChannelClosed)
