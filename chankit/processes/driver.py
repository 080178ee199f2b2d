"""The thread that stands for one of a pool's workers: it starts it, feeds it and replaces it.

- Drivers share nothing but the backlog, so one worker's death cannot hold up another.
- While calls are quick, it sends several at a time. As soon as one is not, it takes the rest back,
  so no call waits behind a slow one while another worker is free.
"""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final, NamedTuple

from chankit._core.compiled import Latch
from chankit._core.errors import ChannelClosed, annotate
from chankit._core.outcomes import Received
from chankit.channels.channel import Channel
from chankit.processes import errors, support, worker
from chankit.processes.backlog import Backlog, Call
from chankit.processes.functions import Resident, shorthand
from chankit.processes.links import Link, new_link
from chankit.select.algorithm import select

_QUICK: Final = 0.002  # seconds
_FREE_STARTS: Final = 3  # so many in a row may die before that fails a call

_THREAD_COUNTS: Final = [
    *(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR")),
    "VECLIB_MAXIMUM_THREADS",
]

# Whether a call succeeded, and its result or its exception.
Outcome = tuple[bool, Any]


class Recipe(NamedTuple):
    """How to make each of a pool's `size` workers."""

    size: int
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]

    def environment(self) -> dict[str, str]:
        if "OMP_NUM_THREADS" in os.environ:  # the others would overrule it
            return dict(os.environ)
        share = str(max(1, support.core_count() // self.size))
        return dict.fromkeys(_THREAD_COUNTS, share) | dict(os.environ)


class Driver:
    def __init__(self, backlog: Backlog, recipe: Recipe) -> None:
        self.ended = Latch("the workers of a ProcessPool", external=True)
        self._backlog, self._recipe = backlog, recipe
        self._link: Link | None = None
        self._residents: set[int] = set()
        self._to_forget: Channel[int] = Channel(math.inf, name="a worker's chores")
        self._window = 1
        self._is_busy = self._is_aborted = False

    def forget(self, resident: Resident) -> None:
        """From any thread, once none of its calls is unfinished."""
        if resident.slot in self._residents:
            self._to_forget.send(resident.slot)

    def abort(self) -> None:
        """From any thread, once the backlog is cancelled: kill the worker, unless it is idle."""
        self._is_aborted = True
        if self._is_busy and (link := self._link) is not None:
            link.child.kill()

    def run(self) -> None:
        try:
            failed_starts = 0
            while True:
                failure = self._employ_a_worker()
                failed_starts = 0 if failure is None else failed_starts + 1
                # Only a call is reason to start another, or one that cannot start would spin.
                if not self._wait_for_a_call(failure if failed_starts >= _FREE_STARTS else None):
                    return
        finally:
            self.ended.set()

    def _wait_for_a_call(self, failure: BaseException | None) -> bool:
        """Leave it in the backlog, or give it `failure`. Return false if none will ever come."""
        for call in filter(self._backlog.begin, self._backlog.queue):
            if failure is None:
                self._backlog.put_back(call)
            else:
                self._backlog.finish(call, False, failure)
            return True
        return False

    def _employ_a_worker(self) -> BaseException | None:
        """Serve until it dies or the backlog ends. If it could not even start, return why."""
        try:
            with self._new_worker() as link:
                try:
                    succeeded, error = self._ask(link, worker.initialize, *self._recipe[1:])
                except ChannelClosed:
                    return _death_of(link)
                if succeeded:
                    with suppress(ChannelClosed):
                        self._serve(link)
                    return None
        except (OSError, MemoryError, RuntimeError) as refusal:  # of a process, a file or a thread
            return refusal
        annotate(error, "in the initializer of a ProcessPool")
        while self._wait_for_a_call(error):
            pass
        return None

    @contextmanager
    def _new_worker(self) -> Iterator[Link]:
        self._is_busy, self._window = True, 1
        self._residents.clear()
        link = self._link = new_link(self._recipe.environment())
        try:
            if self._is_aborted:
                link.child.kill()
            link.child.start()
            yield link
        finally:
            self._link = None
            link.close()

    def _serve(self, link: Link) -> None:
        while True:
            self._is_busy = False
            outcome = select(self._to_forget, self._backlog.queue, biased=True)
            if not isinstance(outcome, Received):
                return
            self._is_busy = True
            if outcome.channel is self._to_forget:
                self._drop(link, outcome.value)
            else:
                self._run_calls(link, outcome.value)
            del outcome

    def _run_calls(self, link: Link, first: Call) -> None:
        backlog = self._backlog
        if not backlog.begin(first) or (self._lacks(first) and not self._install(link, first)):
            return
        sent: deque[Call] = deque()
        self._send(link, first, sent)
        if self._window > 1:
            share = min(self._window - 1, len(backlog.queue) // self._recipe.size)
            for call in filter(backlog.begin, backlog.take_more(share)):
                if self._lacks(call):
                    backlog.put_back(call)
                else:
                    self._send(link, call, sent)
        self._collect(link, sent)

    def _send(self, link: Link, call: Call, sent: deque[Call]) -> None:
        fn, is_item = call.fn, type(call.fn) is Resident
        try:
            link.send((fn.slot if is_item else shorthand(fn), call.args, call.kwargs), is_item)
        except BaseException as error:
            self._backlog.finish(call, False, error)
        else:
            sent.append(call)

    def _collect(self, link: Link, sent: deque[Call]) -> None:
        patience: float | None = _QUICK
        self._window = min(2 * self._window, link.depth)
        while sent:
            try:
                answer = link.recv(timeout=patience)
            except TimeoutError:
                patience, self._window = None, 1
                if len(sent) > 1:
                    self._take_back(link, sent)
            except ChannelClosed:
                self._bury(link, sent)
                raise
            else:
                self._backlog.finish(sent.popleft(), *_outcome(link, answer))

    def _take_back(self, link: Link, sent: deque[Call]) -> None:
        for call in [sent.pop() for _ in range(link.retract())][::-1]:
            self._backlog.put_back(call)

    def _bury(self, link: Link, sent: deque[Call]) -> None:
        self._take_back(link, sent)
        for call in sent:  # at most one
            self._backlog.finish(call, False, _death_of(link))

    def _lacks(self, call: Call) -> bool:
        return type(call.fn) is Resident and call.fn.slot not in self._residents

    def _install(self, link: Link, call: Call) -> bool:
        """Give the worker the call's function. If that fails, so does the call."""
        resident, reseeds = call.fn, self._recipe.initializer is None
        try:
            succeeded, error = self._ask(
                link, worker.keep, resident.slot, resident.pickled, resident.parts(), reseeds
            )
        except ChannelClosed:
            self._bury(link, deque([call]))
            raise
        link.trim()
        if succeeded:
            self._residents.add(resident.slot)
        else:
            self._backlog.finish(call, False, error)
        return succeeded

    def _drop(self, link: Link, slot: int) -> None:
        if slot in self._residents:  # else it was an earlier worker's
            self._residents.remove(slot)
            self._ask(link, worker.forget, slot)
            link.trim()

    def _ask(self, link: Link, fn: Callable[..., None], *args: object) -> Outcome:
        """Make a call of the pool's own, with no other under way."""
        try:
            link.send((fn, args, {}), False)
        except BaseException as error:
            return False, error
        return _outcome(link, link.recv(timeout=None))


def _outcome(link: Link, answer: object) -> Outcome:
    try:
        succeeded, value = link.open(answer)
        return succeeded, value if succeeded else errors.rebuilt(value)
    except BaseException as error:
        return False, error


def _death_of(link: Link) -> errors.ProcessDied:
    link.child.exited.wait()
    return link.child.death()
