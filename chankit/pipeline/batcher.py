"""Serve single requests with a function that takes many at once.

Every request is answered, because it always has an owner. Until its batch begins, it is in
`Batcher._unanswered`, where `_abort` finds it. From then on, its worker answers it. A worker ends
only when the queue is closed and empty, or else it aborts the batcher.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED, PENDING, RUNNING
from contextlib import suppress
from dataclasses import dataclass
from types import CoroutineType, TracebackType
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, overload

from chankit._core.caller import current_strand, visit
from chankit._core.compiled import running_loop
from chankit._core.errors import checked_count, checked_timeout
from chankit._core.futures import latch_of
from chankit._core.threads import Condition
from chankit.channels import Channel, ChannelClosed
from chankit.select.algorithm import aselect, select
from chankit.tasks import asleep, now, shielded, sleep
from chankit.tasks.cancellation import failure_in, is_cancellation
from chankit.tasks.task import Task, is_async, name_of, prepare

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class _Results(Protocol[R_co]):
    """A sequence. Arrays and tensors are among them, though they are no `Sequence`."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[R_co]: ...
    def __getitem__(self, index: int, /) -> object: ...


class Reply(Future[R]):
    """The answer to a request: a `concurrent.futures.Future` that can also be awaited.

    Waiting for it is a chankit wait, so cancelling the waiter ends the wait and spares the request.
    """

    def __init__(self, name: str, loop: AbstractEventLoop | None) -> None:
        super().__init__()
        self._condition = Condition()
        self._loop = loop
        self._traceback: TracebackType | None = None
        self._latch = latch_of(self, name, external=False)

    def cancel(self) -> bool:
        """Leave the request out, unless its batch has begun. Return whether it is cancelled."""
        visit("cancel")
        try:
            return super().cancel()
        finally:  # also after Ctrl-C, which may have kept the callbacks from running
            with self._condition:
                if self._state == CANCELLED:  # or `concurrent.futures.wait` would not hear of it
                    self.set_running_or_notify_cancel()
            if self.done():
                self._latch.set()

    def result(self, timeout: float | None = None) -> R:
        """Wait for the answer, and return the result or raise the function's exception.

        Raises:
            TimeoutError: there is no answer after `timeout` seconds.
            concurrent.futures.CancelledError: the request was cancelled.
        """
        self._wait(checked_timeout(timeout))
        return self._outcome()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait as `result` does, and return the exception or `None`."""
        self._wait(checked_timeout(timeout))
        return self._failure()

    def __await__(self) -> Generator[Any, None, R]:
        return self._aresult(None).__await__()

    async def _aresult(self, timeout: float | None) -> R:
        if not self.done() and not await self._latch.await_(timeout):
            raise TimeoutError(f"{self._latch} was not answered in time")
        return self._outcome()

    def _wait(self, timeout: float | None) -> None:
        if not self.done():
            if timeout is None and _is_running(self._loop):
                raise RuntimeError(f"this would block the loop that serves {self._latch}: await it")
            if not self._latch.wait(timeout):
                raise TimeoutError(f"{self._latch} was not answered in time")

    def _failure(self) -> BaseException | None:
        if self.cancelled() and (strand := current_strand()).is_cancelled():
            raise strand.cancellation()  # one cancellation may have ended both: that is no failure
        return super().exception()

    def _outcome(self) -> R:
        if (failure := self._failure()) is not None:
            # A batch shares one exception, which would collect the frames of all its callers.
            raise failure.with_traceback(self._traceback)
        return super().result()

    def _begin(self) -> bool:
        """Return whether the worker has it now. If not, it was cancelled first."""
        with self._condition:
            return not self.done() and self.set_running_or_notify_cancel()

    def _fail(self, failure: BaseException, traceback: TracebackType | None) -> None:
        self._traceback = traceback
        self.set_exception(failure)

    def _give_up(self) -> None:
        """For its worker: cancel it although it has begun, unless it is answered."""
        if self._state == RUNNING:
            self._state = PENDING
            self.cancel()


@dataclass(slots=True)
class _Request(Generic[T, R]):
    item: T
    reply: Reply[R]
    made_at: float


class Batcher(Generic[T, R]):
    """Gathers single requests, from any threads and coroutines, into batches for `fn`.

    It serves inside a `with` or `async with` block. A batch is cut when a worker is free, so
    batches grow with the load. Each request gets its result, or the exception that `fn` raised.

    Leaving the block answers what is queued, and refuses callers who still wait for room. If the
    block raised, or Ctrl-C or a cancellation cuts the leaving short, what is queued is cancelled,
    and so is `fn`. A second Ctrl-C gives up on an `fn` that will not stop.

    Args:
        fn: takes a list of requests, and returns a sequence of as many results, in their order.
            It is plain or async. Another length is a `ValueError`, and no sequence a `TypeError`.
        size: the most requests in one batch.
        timeout: how many seconds a batch may wait to fill, from when its first request was made.
            With `None`, it waits until it is full or the block is left.
        workers: how many calls of `fn` run at once, on threads or as coroutines.
        capacity: how many requests the queue holds. Further callers wait for room.
        isolate: call a failed batch again in halves, so that only its bad requests fail.
    """

    @overload
    def __init__(
        self,
        fn: Callable[[list[T]], Coroutine[Any, Any, _Results[R]]],
        size: int,
        *,
        timeout: float | None = 0,
        workers: int = 1,
        capacity: float = 1024,
        isolate: bool = False,
    ) -> None: ...

    @overload
    def __init__(
        self,
        fn: Callable[[list[T]], _Results[R]],
        size: int,
        *,
        timeout: float | None = 0,
        workers: int = 1,
        capacity: float = 1024,
        isolate: bool = False,
    ) -> None: ...

    def __init__(
        self,
        fn: Callable[[list[T]], Any],
        size: int,
        *,
        timeout: float | None = 0,
        workers: int = 1,
        capacity: float = 1024,
        isolate: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, not a {type(fn).__name__}")
        self._fn, self._name = fn, name_of(fn)
        self._size = checked_count(size, "size")
        self._timeout = _seconds(timeout)
        if timeout is not None and timeout < 0:
            raise ValueError(f"timeout must be at least 0, not {timeout}")
        self._worker_count = checked_count(workers, "workers")
        if not isinstance(isolate, bool):
            raise TypeError(f"isolate must be True or False, not {isolate!r}")
        self._isolate = isolate
        self._queue: Channel[_Request[T, R]] = Channel(capacity, name=f"queue of {self}")
        # One worker gathers at a time, or idle ones would split a batch between them.
        self._turn: Channel[None] = Channel(1, name=f"turn to gather for {self}")
        self._unanswered: dict[Future[R], None] = {}
        self._workers: list[Task[None]] = []
        self._loop: AbstractEventLoop | None = None  # where `fn` runs, if it is async
        self._entered = self._aborted = False

    def __call__(self, item: T, /, *, timeout: float | None = None) -> R:
        """Make a request, and return its result or raise `fn`'s exception.

        If the wait is cut short, the request is left out, unless its batch has begun.

        Raises:
            TimeoutError: there was no answer within `timeout` seconds, waiting for room included.
            RuntimeError: the batcher's block has not been entered, or has been left.
            concurrent.futures.CancelledError: the block raised before there was an answer.
        """
        if _is_running(self._loop):
            raise RuntimeError(f"this would block the loop that runs {self}: await its acall()")
        deadline, request = now() + _seconds(timeout), self._request(item)
        try:
            self._enqueue(request, timeout)
            return request.reply.result(deadline - now())
        except BaseException:
            request.reply.cancel()
            raise

    async def acall(self, item: T, /, *, timeout: float | None = None) -> R:
        """`batcher(item)` for coroutines."""
        deadline, request = now() + _seconds(timeout), self._request(item)
        try:
            self._register(request.reply)
            try:
                await self._queue.asend(request, timeout=timeout)
            except (ChannelClosed, TimeoutError) as error:
                raise self._refusal(error) from None
            return await request.reply._aresult(deadline - now())
        except BaseException:
            request.reply.cancel()
            raise

    def submit(self, item: T, /, *, timeout: float | None = None) -> Reply[R]:
        """Queue a request, waiting for room if need be, and return the future of its answer.

        Raises:
            TimeoutError: there was no room within `timeout` seconds. At 0, that sheds load.
            RuntimeError: the batcher's block has not been entered, or has been left.
        """
        request = self._request(item)
        try:
            self._enqueue(request, timeout)
            return request.reply
        except BaseException:
            request.reply.cancel()
            raise

    def __repr__(self) -> str:
        return f"Batcher({self._name})"

    def __enter__(self) -> Self:
        loop = None
        if is_async(self._fn):  # not on the caller's loop, which leaving would block
            loop = current_strand().runtime.shared_loop()
            if _is_running(loop):
                raise RuntimeError(f"in a coroutine, enter {self} with `async with`")
        self._start(loop)
        return self

    async def __aenter__(self) -> Self:
        if (loop := running_loop()) is None:
            raise RuntimeError("`async with Batcher()` needs an asyncio task")
        self._start(loop if is_async(self._fn) else None)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self._queue.close()
                self._join()
            else:
                self._abort()
        except BaseException:
            self._abort()
            raise
        finally:
            with shielded():
                self._join()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self._queue.close()
                await self._ajoin()
            else:
                self._abort()
        except BaseException:
            self._abort()
            raise
        finally:
            if running_loop() is not None:  # else it is gone, and we are in the garbage collector
                await self._ajoin_regardless()

    # The callers' side

    def _request(self, item: T) -> _Request[T, R]:
        if not self._entered:
            raise RuntimeError(f"{self} takes requests only once its `with` block is entered")
        return _Request(item, Reply(f"a request to {self}", self._loop), now())

    def _register(self, reply: Reply[R]) -> None:
        # Before the send, and `_abort` looks after its close: so it finds all that were queued.
        reply.add_done_callback(lambda done: self._unanswered.pop(done, None))
        self._unanswered[reply] = None

    def _enqueue(self, request: _Request[T, R], timeout: float | None) -> None:
        would_hang = checked_timeout(timeout) is None and _is_running(self._loop)
        self._register(request.reply)
        try:
            self._queue.send(request, timeout=0 if would_hang else timeout)
        except (ChannelClosed, TimeoutError) as error:
            if would_hang and isinstance(error, TimeoutError):
                advice = "waiting for room would block the loop that runs it: await its acall()"
                raise RuntimeError(f"the queue of {self} is full, and {advice}") from None
            raise self._refusal(error) from None

    def _refusal(self, error: ChannelClosed | TimeoutError) -> Exception:
        if isinstance(error, TimeoutError):
            return TimeoutError(f"the queue of {self} is full")
        return RuntimeError(f"{self} has stopped, and takes no more requests")

    # Starting and stopping

    def _start(self, loop: AbstractEventLoop | None) -> None:
        if self._entered:
            raise RuntimeError("a Batcher can be entered only once")
        try:
            self._loop, self._entered = loop, True
            for _ in range(self._worker_count):
                # In no group, which would wrap the block's own exception in an `ExceptionGroup`.
                worker = prepare(self._fn, None)
                worker.add_done_callback(self._worker_ended)
                self._workers.append(worker)
                work = self._work if loop else functools.partial(_run_blocking, self._work)
                worker._start(work, loop)
        except BaseException:  # no `__exit__` will come
            self._abort()
            raise

    def _worker_ended(self, worker: Future[None]) -> None:
        if not self._aborted and (worker.cancelled() or worker._exception is not None):
            self._abort()

    def _abort(self) -> None:
        """Cancel the workers, and each request whose batch has not begun. Safe to repeat."""
        for worker in self._workers:  # first, or the close would cut the batch that is gathering
            worker.cancel()
        self._queue.close()
        with shielded():  # the replies' callbacks run here
            for reply in self._unanswered.copy():
                reply.cancel()
        self._aborted = True

    def _join(self) -> None:
        for worker in self._workers:
            if not worker.done():
                select(worker)
            _see_off(worker)

    async def _ajoin(self) -> None:
        for worker in self._workers:
            if not worker.done():
                await aselect(worker)
            _see_off(worker)

    async def _ajoin_regardless(self) -> None:
        """No shield holds off asyncio's cancellation, so it is raised after the wait."""
        import asyncio

        postponed = None
        with shielded():
            while True:
                try:
                    await self._ajoin()
                    break
                except asyncio.CancelledError as cancellation:
                    postponed = cancellation
        if postponed is not None:
            raise postponed

    # The workers' side. It is written once, as coroutines. With no loop, they block instead.

    async def _work(self) -> None:
        while await self._serve(await self._gather()):
            pass

    async def _gather(self) -> list[_Request[T, R]]:
        """Wait for the next batch, which is empty only if the queue is closed and drained."""
        if self._loop:
            await self._turn.asend(None)
        else:
            self._turn.send(None)
        batch: list[_Request[T, R]] = []
        while True:
            with suppress(TimeoutError, ChannelClosed):
                while room := self._size - len(batch):
                    left = batch[0].made_at + self._timeout - now() if batch else None
                    if self._loop:
                        batch += await self._queue.arecv_many(room, timeout=left)
                    else:
                        batch += self._queue.recv_many(room, timeout=left)
            gathered = len(batch)
            batch = [request for request in batch if not request.reply.cancelled()]
            if len(batch) == gathered:
                self._turn.recv()  # never waits; after an exception, the abort frees the others
                return batch

    async def _serve(self, batch: list[_Request[T, R]]) -> bool:
        """Answer `batch`, and return whether there was one."""
        try:
            if begun := [request for request in batch if request.reply._begin()]:
                await self._answer(begun)
        finally:
            for request in batch:
                request.reply._give_up()
        return bool(batch)

    async def _answer(self, batch: list[_Request[T, R]]) -> None:
        requests_before, may_halve = self._cancel_requests(), self._isolate and len(batch) > 1
        try:
            returned = self._fn([request.item for request in batch])
            returned = await returned if self._loop else returned
            # A tuple of whole outputs, halved until its length fits, would pass for the results.
            may_halve = may_halve and not isinstance(returned, tuple)
            results = self._checked(returned, len(batch))
        except BaseException as error:
            if self._ends_the_worker(error, requests_before):
                raise
            failure = failure_in(error)
        else:
            for request, result in zip(batch, results, strict=True):
                request.reply.set_result(result)
            return await self._pause()
        # Outside the `except`, so that the halves' exceptions do not get this one as their context.
        if may_halve and isinstance(failure, Exception):
            del failure  # its frames may hold the very memory that the batch ran out of
            await self._pause()
            await self._answer(batch[: len(batch) // 2])
            return await self._answer(batch[len(batch) // 2 :])
        traceback = None if failure is None else failure.__traceback__
        for request in batch:
            if failure is None:  # a caller would take `fn`'s cancellation for its own
                request.reply._give_up()
            else:
                request.reply._fail(failure, traceback)
        await self._pause()

    async def _pause(self) -> None:
        """Heed a cancellation, and let callers on the loop have their answers."""
        if self._loop:
            await asleep(0)
        else:
            sleep(0)

    def _cancel_requests(self) -> int:
        """How often asyncio has been asked to cancel this worker."""
        if self._loop is None:
            return 0
        import asyncio

        task = asyncio.current_task(self._loop)
        return task.cancelling() if task else 0

    def _ends_the_worker(self, error: BaseException, requests_before: int) -> bool:
        """Whether `error` struck `fn` from outside. Our own cancellation recurs at `_pause`."""
        if isinstance(error, KeyboardInterrupt):
            return current_strand().on_main_thread
        if isinstance(error, GeneratorExit):
            return running_loop() is not self._loop
        return is_cancellation(error) and self._cancel_requests() > requests_before

    def _checked(self, returned: Any, count: int) -> list[R]:
        kind = type(returned)
        if kind is CoroutineType:
            returned.close()
            raise TypeError(f"{self._name} returned a coroutine: give Batcher the async function")
        is_sequence = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
        if not is_sequence or isinstance(returned, Mapping):
            raise TypeError(f"{self._name} must return a sequence, not a {kind.__name__}")
        results = list(returned)
        if len(results) != count:
            fault = f"{self._name} returned {len(results)} results for {count} requests"
            if isinstance(returned, tuple):
                fault += ": for several outputs, return list(zip(*outputs))"
            raise ValueError(fault)
        return results


def _seconds(timeout: float | None) -> float:
    seconds = checked_timeout(timeout)
    return math.inf if seconds is None else seconds


def _is_running(loop: AbstractEventLoop | None) -> bool:
    """Whether the caller is on `loop`."""
    return loop is not None and loop is running_loop()


def _run_blocking(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run a coroutine function that never suspends."""
    with suppress(StopIteration):
        work().send(None)


def _see_off(worker: Task[None]) -> None:
    if worker._thread is not None:
        worker._runtime.join_thread(worker._thread)
