"""One function running on its own thread, or one coroutine on a loop."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from types import CodeType, CoroutineType
from typing import TYPE_CHECKING, Any, Final, ParamSpec, Protocol, TypeVar, cast, overload

from chankit._core.caller import current_strand, visit
from chankit._core.compiled import Latch, Port, Selectable, running_loop
from chankit._core.errors import Cancelled, checked_timeout
from chankit._core.futures import latch_of
from chankit._core.runtime import Runtime
from chankit._core.scope import CancelScope
from chankit._core.threads import Condition
from chankit.tasks.cancellation import failure_in
from chankit.tasks.waitable import AsyncioWaitable

if TYPE_CHECKING:
    import asyncio

    from chankit._core.strand import Strand

T = TypeVar("T")
P = ParamSpec("P")

_CO_COROUTINE: Final = 0x80

# A loop holds its tasks weakly, and a parked one may have no other reference.
_running: dict[asyncio.Task[None], Task[Any]] = {}


class Supervisor(Protocol):
    """Whoever answers for a task."""

    def _task_failed(self, task: Task[Any], error: BaseException) -> None:
        """Called before the task is done."""

    def _task_ended(self, task: Task[Any]) -> None:
        """Called after the task is done, and its callbacks have run."""


class Task(AsyncioWaitable[T], Selectable):
    """A running function: a `concurrent.futures.Future` that can also be awaited.

    Waiting for it is a chankit wait, so cancelling the waiter ends the wait and spares the task.

    Attributes:
        name: the function's name.
        pid: its process's, if `spawn` started it, or else `None`.
    """

    pid: int | None = None

    _queued = False  # whether it is waiting for a place in its group
    _starts_late = False  # whether it ever was
    # How many callers are waiting for its outcome, and the failure of a bare task that was left to
    # them. If they all give up, the last one prints it.
    _callers = 0
    _unheard: BaseException | None = None

    def __init__(self, name: str, runtime: Runtime, supervisor: Supervisor | None) -> None:
        super().__init__()
        self._condition = Condition()
        self.name = name
        self._runtime = runtime
        self._supervisor = supervisor
        self._scope = CancelScope()
        self._thread: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._begun = False

    def cancel(self) -> bool:
        """Ask it to stop, at its current or next chankit call. Return false if it is done."""
        visit("cancel")
        if self.done():
            return False
        self._scope.cancel()
        return True

    def running(self) -> bool:
        # To the base class it stays pending, the only state from which it can end as cancelled.
        return not (self._queued or self.done())

    def result(self, timeout: float | None = None) -> T:
        """Wait for it, and return its result or raise its exception.

        Raises:
            TimeoutError: it is still running after `timeout` seconds.
            concurrent.futures.CancelledError: it ended by being cancelled.
        """
        self._wait(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait as `result` does, and return its exception or `None`."""
        self._wait(timeout)
        return super().exception()

    def __await__(self) -> Generator[Any, None, T]:
        return self._awaited().__await__()

    def __repr__(self) -> str:
        state = "queued" if self._queued else "running"
        state = "cancelled" if self.cancelled() else "done" if self.done() else state
        return f"<Task {self.name!r}, {state}>"

    async def _awaited(self) -> T:
        if not self.done():
            with self._as_caller():
                await self._latch().await_()
        self._collect()
        return super().result()

    def _wait(self, timeout: float | None) -> None:
        timeout = checked_timeout(timeout)
        if not self.done():
            if timeout is None and self._loop is not None and self._loop is running_loop():
                raise RuntimeError(f"this would block the loop that runs {self!r}: await it")
            with self._as_caller():
                if not self._latch().wait(timeout):
                    raise TimeoutError(f"task {self.name!r} is still running")
        self._collect()

    @contextmanager
    def _as_caller(self) -> Iterator[None]:
        """Around a wait for the outcome, which raises unless the caller is about to get that."""
        with self._condition:
            self._callers += 1
        try:
            yield
            self._unheard = None
        finally:
            with self._condition:
                self._callers -= 1
            self._print_if_unheard()

    def _print_if_unheard(self) -> None:
        with self._condition:
            if self._callers or (failure := self._unheard) is None:
                return
            self._unheard = None
        self._runtime.report(f"task {self.name!r}", failure)

    def _collect(self) -> None:
        if self._exception is not None:
            self._runtime.collected(self._exception)
        elif self.cancelled() and (strand := current_strand()).is_cancelled():
            raise strand.cancellation()  # one cancellation may have ended both: that is no failure

    def _latch(self) -> Latch:
        return latch_of(self, f"task {self.name!r}", external=False)

    def _port(self) -> Port:
        return self._latch().port()

    def _start(self, call: Callable[[], Any], loop: asyncio.AbstractEventLoop | None) -> None:
        """Run `call` on a thread, or await it on `loop`, in a copy of the caller's context."""
        self._loop = loop
        if loop is None:
            body = functools.partial(contextvars.copy_context().run, self._run, [call])
            self._runtime.start_thread(body, self.name)
        elif loop is running_loop():
            self._create_coroutine(call, loop)
        else:
            loop.call_soon_threadsafe(self._create_coroutine, call, loop)

    def _begin(self) -> bool:
        """True for the first to ask: the task's first step, or `_abort`."""
        with self._condition:
            first, self._begun = not self._begun, True
        return first

    def _abort(self) -> None:
        """End it as cancelled, unless it has begun, as it may have if Ctrl-C hit `_start`."""
        if self._begin():
            self._end(None, Cancelled())

    def _failed_to_start(self, error: BaseException) -> bool:
        """End it, unless it has begun, and return whether this did.

        `error` becomes its own if it was queued, since its `go` has long returned.
        """
        if ends := self._begin():
            self._end(None, error if self._starts_late else Cancelled())
        return ends

    def _run(self, calls: list[Callable[[], Any]]) -> None:
        if not self._begin():
            return
        self._thread = threading.current_thread()
        current_strand().enter(self._scope)
        try:
            result = calls.pop()()  # popped, so that its arguments are gone when it is done
            if isinstance(result, CoroutineType):
                result.close()
                raise TypeError(f"{self.name} returned a coroutine: give go() the async function")
        except BaseException as error:
            self._end(None, error)
        else:
            self._end(result, None)

    def _create_coroutine(self, call: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> None:
        task = loop.create_task(self._arun(call), name=self.name)
        _running[task] = self
        task.add_done_callback(_coroutine_ended)

    async def _arun(self, call: Callable[[], Any]) -> None:
        if not self._begin():
            return
        current_strand().enter(self._scope)
        try:
            coroutine = call()
            del call
            result = await coroutine
        except GeneratorExit:  # its loop is gone, and we are in the garbage collector
            raise
        except BaseException as error:
            self._end(None, error)
            if self._supervisor is None and isinstance(error, KeyboardInterrupt):
                raise  # with no group to raise it, Ctrl-C must reach the loop
        else:
            self._end(result, None)

    def _end(self, result: Any, error: BaseException | None) -> None:
        if (strand := cast("Strand | None", self._scope.strand)) is not None:
            strand.visit("return" if error is None else "raise")
            strand.leave(self._scope)
        self._scope.detach()
        failure = failure_in(error)
        try:
            if error is None:
                self.set_result(result)
            elif failure is None:
                super().cancel()
                self.set_running_or_notify_cancel()
            else:
                self._fail(failure)
        finally:
            if self._supervisor is not None:
                self._supervisor._task_ended(self)

    def _fail(self, failure: BaseException) -> None:
        try:
            if self._supervisor is not None:
                self._supervisor._task_failed(self, failure)
            else:
                self._unheard = failure
                self._print_if_unheard()
        finally:
            self.set_exception(failure)


def _coroutine_ended(task: asyncio.Task[None]) -> None:
    _running.pop(task)._abort()  # asyncio may have cancelled it before its first step
    if not task.cancelled():
        task.exception()  # Ctrl-C, which has been printed: asyncio need not log it too


def is_async(fn: object) -> bool:
    """Whether calling `fn` gives a coroutine."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return _is_coroutine_function(fn) or _is_coroutine_function(type(fn).__call__)


def _is_coroutine_function(fn: object) -> bool:
    # `inspect` is slow to import. Until it is loaded, no function can have been marked by it.
    if hasattr(inspect := sys.modules.get("inspect"), "signature"):
        return bool(inspect.iscoroutinefunction(fn))  # type: ignore[union-attr]
    code = getattr(fn, "__code__", None)
    return isinstance(code, CodeType) and bool(code.co_flags & _CO_COROUTINE)


def name_of(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def prepare(fn: object, supervisor: Supervisor | None, verb: str = "go") -> Task[Any]:
    """Check `fn`, and return its task, not yet started."""
    if not callable(fn):
        advice = ""
        if isinstance(fn, CoroutineType):
            fn.close()
            advice = f": write {verb}(fn, x), not {verb}(fn(x))"
        raise TypeError(f"fn must be callable, not a {type(fn).__name__}{advice}")
    visit(verb)
    return Task(name_of(fn), current_strand().runtime, supervisor)


@overload
def go(
    fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
) -> Task[T]: ...
@overload
def go(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
def go(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
    """Start `fn(*args, **kwargs)`, in no group: nothing waits for it.

    Its failure is printed, unless a caller is then waiting for its outcome.

    A plain function gets a daemon thread. A coroutine function runs on the caller's event loop,
    or on one shared loop if the caller has none.
    """
    task = prepare(fn, None)
    loop = (running_loop() or task._runtime.shared_loop()) if is_async(fn) else None
    task._start(functools.partial(fn, *args, **kwargs), loop)
    return task
