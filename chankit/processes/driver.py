"""The thread that stands for one of a pool's workers: it starts it, feeds it and replaces it.

- Drivers share nothing but the backlog, so one worker's death cannot hold up another.
- While calls are quick, it sends several at a time. As soon as one is not, it takes the rest back,
  so no call waits behind a slow one while another worker is free.
- An abort kills only a busy worker. That is one that owes an answer, so it stops being busy before
  the caller can know. Of an abort and a send, each writes its own fact and then reads the other's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final, NamedTuple

from chankit._core.compiled import Latch
from chankit._core.errors import ChannelClosed, annotate
from chankit._core.outcomes import Received
from chankit.processes import errors, support, worker
from chankit.processes.backlog import Backlog, PoolCall
from chankit.processes.functions import Resident, shorthand
from chankit.processes.future import PoolFuture
from chankit.processes.launch import GRACE, Child
from chankit.processes.links import WorkerLink, new_link
from chankit.processes.residents import Residents
from chankit.processes.surroundings import Surroundings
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
    surroundings: Surroundings
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]


def surroundings_for(size: int) -> Surroundings:
    """In which the threads of so many workers share the cores."""
    surroundings = Surroundings.now()
    if "OMP_NUM_THREADS" not in surroundings.environment:  # the others would overrule it
        for name in _THREAD_COUNTS:
            surroundings.environment.setdefault(name, str(max(1, support.core_count() // size)))
    return surroundings


class Driver:
    def __init__(self, backlog: Backlog, recipe: Recipe) -> None:
        self.ended = Latch("the workers of a ProcessPool", external=True)
        self._backlog, self._recipe = backlog, recipe
        self._child: Child | None = None
        self.residents = Residents()
        self._window = 1
        self._is_busy = self._is_aborted = False

    def abort(self) -> None:
        """From any thread, once the backlog is cancelled: kill the worker, unless it is idle."""
        self._is_aborted = True
        if self._is_busy and (child := self._child) is not None:
            child.kill()

    def needs_this_thread(self) -> bool:
        return (child := self._child) is not None and child.needs_this_thread()

    def run(self, is_lazy: bool) -> None:
        try:
            if is_lazy and not self._wait_for_a_call():
                return
            failed_starts = 0
            while True:
                failure = self._employ_a_worker()
                failed_starts = 0 if failure is None else failed_starts + 1
                if failure is not None and failed_starts >= _FREE_STARTS:
                    # Only one that waits now: a later call may find that workers can start again.
                    for call in filter(self._backlog.begin, self._backlog.take_more(1)):
                        self._backlog.finish(call, False, failure)
                # Only a call is reason to start another, or one that cannot start would spin.
                if not self._wait_for_a_call():
                    return
        finally:
            self.ended.set()

    def _wait_for_a_call(self, failure: BaseException | None = None) -> bool:
        """Leave it in the backlog, or give it `failure`. Return false if none will ever come."""
        for call in filter(self._backlog.begin, self._backlog.queue):
            if failure is None:
                self._backlog.put_back(call)
            else:
                self._backlog.finish(call, False, errors.twin_of(failure))
            return True
        return False

    def _employ_a_worker(self) -> BaseException | None:
        """Serve until it dies or the backlog ends. If it could not even start, return why."""
        setup = worker.initialize, self._recipe.initializer, self._recipe.initargs
        try:
            with self._new_worker() as link:
                try:
                    succeeded, error = self._ask(link, *setup)
                except ChannelClosed:
                    return _death_of(link)
                if succeeded:
                    with suppress(ChannelClosed):
                        self._serve(link)
                    return None
        except Exception as refusal:  # of a process, a file, a thread or memory
            return refusal
        annotate(error, "in the initializer of a ProcessPool")
        while self._wait_for_a_call(error):
            pass
        return None

    @contextmanager
    def _new_worker(self) -> Iterator[WorkerLink]:
        self._window, self.residents = 1, Residents()
        link = new_link(self._recipe.surroundings)
        self._child = link.child
        try:
            self._be_busy(link)
            link.child.start()
            yield link
        finally:
            self._is_busy = False
            link.close()
            self._child = None
            self.residents.close()

    def _be_busy(self, link: WorkerLink) -> None:
        self._is_busy = True
        if self._is_aborted:
            link.child.kill()

    def _serve(self, link: WorkerLink) -> None:
        while True:
            outcome = select(self.residents.departures, self._backlog.queue, biased=True)
            if not isinstance(outcome, Received):
                return
            if outcome.channel is self.residents.departures:
                self._drop(link, *outcome.value)
            else:
                self._run_calls(link, outcome.value)
            del outcome

    def _run_calls(self, link: WorkerLink, first: PoolCall) -> None:
        backlog = self._backlog
        if not backlog.begin(first) or (self._lacks(first) and not self._install(link, first)):
            return
        sent: deque[PoolCall] = deque()
        self._send(link, first, sent)
        if (limit := _limit_of(first)) is not None:
            self._collect_within(limit, link, sent)
            return
        if self._window > 1:
            share = min(self._window - 1, len(backlog.queue) // self._recipe.size)
            for call in filter(backlog.begin, backlog.take_more(share)):
                if self._lacks(call) or _limit_of(call) is not None:
                    backlog.put_back(call)
                else:
                    self._send(link, call, sent)
        self._collect(link, sent)

    def _send(self, link: WorkerLink, call: PoolCall, sent: deque[PoolCall]) -> None:
        fn, is_item = call.fn, type(call.fn) is Resident
        if not sent:
            self._be_busy(link)
        try:
            link.send((fn.slot if is_item else shorthand(fn), call.args, call.kwargs), is_item)
        except BaseException as error:
            self._is_busy = bool(sent)
            self._backlog.finish(call, False, error)
        else:
            sent.append(call)
            if call.began is not None:
                call.began()

    def _collect(self, link: WorkerLink, sent: deque[PoolCall]) -> None:
        patience: float | None = _QUICK
        self._window = min(2 * self._window, link.depth)
        while sent:
            try:
                answer = link.recv(timeout=patience)
            except TimeoutError:
                patience, self._window = None, 1
                if len(sent) > 1:
                    self._take_back(link.retract(), sent)
            except ChannelClosed:
                self._bury(link, sent)
                raise
            else:
                self._is_busy = len(sent) > 1
                self._backlog.finish(sent.popleft(), *_outcome(link, answer))

    def _collect_within(self, limit: float, link: WorkerLink, sent: deque[PoolCall]) -> None:
        """For a call that was sent alone, if it could be. Past the limit, its worker is killed."""
        try:
            if sent:
                answer = link.recv(timeout=limit)
                self._is_busy = False
                self._backlog.finish(sent.pop(), *_outcome(link, answer))
        except TimeoutError:
            link.child.kill()
            link.child.exited.wait()
            late = TimeoutError(f"the call did not finish within {limit} s, and was killed")
            self._backlog.finish(sent.pop(), False, late)
            raise ChannelClosed from None
        except ChannelClosed:
            self._bury(link, sent)
            raise

    def _take_back(self, count: int, sent: deque[PoolCall]) -> None:
        for call in [sent.pop() for _ in range(count)][::-1]:
            self._is_busy = bool(sent)
            self._backlog.put_back(call)

    def _bury(self, link: WorkerLink, sent: deque[PoolCall]) -> None:
        # A call may find every worker dead. If new ones die too, sending it may be what kills them.
        sent[0].deaths += 1
        is_suspect = sent[0].deaths >= self._recipe.size + _FREE_STARTS
        self._take_back(min(link.retract(), len(sent) - is_suspect), sent)
        for call in sent:  # at most one
            self._backlog.finish(call, False, _death_of(link))

    def _lacks(self, call: PoolCall) -> bool:
        return type(call.fn) is Resident and call.fn.slot not in self.residents.slots

    def _install(self, link: WorkerLink, call: PoolCall) -> bool:
        """Give the worker the call's function. If that fails, so does the call."""
        resident, reseeds = call.fn, self._recipe.initializer is None
        try:
            function = resident.imports, resident.pickled, resident.parts()
        except BaseException as refusal:  # as of a generator that cannot be seeded
            self._backlog.finish(call, False, refusal)
            return False
        try:
            succeeded, error = self._ask(link, worker.keep, resident.slot, *function, reseeds)
        except ChannelClosed:
            self._bury(link, deque([call]))
            raise
        link.trim()
        if succeeded:
            self.residents.slots.add(resident.slot)
        else:
            call.future._lacked_its_function = True
            self._backlog.finish(call, False, error)
        return succeeded

    def _drop(self, link: WorkerLink, slot: int, dropped: PoolFuture[None]) -> None:
        self.residents.slots.remove(slot)
        error = None
        try:  # with grace, since a program may end with its run
            _, error = self._ask(link, worker.forget, slot, grace=GRACE)
            link.trim()
        except ChannelClosed:
            error = None if link.retract() else _death_of(link)
            raise
        finally:
            dropped.set_result(None) if error is None else dropped.set_exception(error)

    def _ask(
        self, link: WorkerLink, fn: Callable[..., None], *args: object, grace: float = 0
    ) -> Outcome:
        """Make a call of the pool's own, with no other under way. An abort gives it `grace`."""
        try:
            link.send((fn, args, {}), False)
        except BaseException as error:
            return False, error
        try:
            answer = link.recv(timeout=grace)
        except TimeoutError:
            self._be_busy(link)
            answer = link.recv(timeout=None)
        self._is_busy = False
        return _outcome(link, answer)


def _limit_of(call: PoolCall) -> float | None:
    return call.fn.timeout if type(call.fn) is Resident else None


def _outcome(link: WorkerLink, answer: object) -> Outcome:
    try:
        succeeded, value = link.open(answer)
        return succeeded, value if succeeded else errors.rebuilt(value)
    except BaseException as error:
        return False, error


def _death_of(link: WorkerLink) -> errors.ProcessDied:
    link.child.exited.wait()
    return link.child.death()
