"""`Execution`: one pass over a plan. The caller starts it and waits; workers do the steps.

A run is idle for good once no worker is inside it, and it is complete or stopped. Steps that are
still in a channel then do nothing, so stopping never waits for workers that are busy elsewhere.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Mapping
from typing import Any

from chankit._core.caller import current_strand
from chankit._core.compiled import Latch
from chankit._core.errors import Cancelled
from chankit._core.frames import short
from chankit._core.scope import CancelScope
from chankit.channels import Channel
from chankit.graph.dependencies import Step, StepKind
from chankit.graph.frame import DeviceFailed, Frame
from chankit.graph.plan import Plan
from chankit.graph.scope import Scope, enclosing_runs, new_ticket
from chankit.graph.workers import Job, Workers, take_if_ready
from chankit.tasks import now, shielded

NOTED_ERRORS = 8


class Execution:
    """`ticket` is its place in the scope's line. To cancel `caller` ends it from outside."""

    def __init__(self, plan: Plan, frame: Frame, scope: Scope, workers: Workers) -> None:
        self.ticket = new_ticket()
        self.caller = CancelScope()
        self.thread = threading.get_ident()
        self.idle = Latch("the operations of a graph")
        self.left = Latch("a graph's run")  # By its caller.
        self.seconds = 0.0
        self._plan = plan
        self._frame = frame
        self._scope = scope if plan._persists else None
        self._workers = workers
        self._context = contextvars.copy_context()
        self._context.run(enclosing_runs.set, (*enclosing_runs.get(), self.ticket))
        self._lock = threading.Lock()  # Guards all below. No chankit call is made under it.
        self._awaited = plan._awaited.copy()
        self._unfinished = len(plan.steps)
        self._inside: set[CancelScope] = set()  # One for each worker.
        self._stopped = False
        self._errors: list[tuple[Step, BaseException]] = []

    def execute(self, feeds: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return the fetches. Whatever happens here, `leave` cleans up."""
        strand = current_strand()
        try:
            self.caller.attach(strand.scope)
            strand.enter(self.caller)
            strand.checkpoint("run")
            self._load_kept()
            start = now()
            self._frame.load_feeds(feeds)
            for step in self._plan._roots:
                self._ready_for(step).send((self, step))
            self._note_if_idle()
            self.idle.wait()
            self._settle()
            results = () if self._errors else self._frame.fetch()
            self.seconds = now() - start
        except BaseException as interruption:
            self._cancel()
            with shielded():  # A second Ctrl-C gives up on operations that will not stop.
                self.idle.wait()
                self._settle()
            self._note_errors_on(interruption)
            raise
        if self._errors:
            raise self._first_error()
        return results

    def work(self, step: Step) -> Job | None:
        """For a worker that has taken `step`. Return another run's job, if it took one too."""
        return self._context.copy().run(self._work, step)

    def leave(self) -> None:
        """Safe to repeat."""
        if not self.idle.is_set:
            self._cancel()
        self._frame.clear()
        if self._scope is not None:
            self._scope._readers.discard(self.ticket)
            self._scope._end_turn(self.ticket)
            self._scope = None  # A worker may hold this run a moment longer, but not its arrays.
        current_strand().leave(self.caller)
        self.left.set()

    def _load_kept(self) -> None:
        scope = self._scope
        if scope is not None:
            scope._take_turn(self.ticket)
        self._frame.load_kept(shared=scope is not None and bool(scope._readers))
        if scope is not None and not self._plan._stored:
            scope._readers.add(self.ticket)
            scope._end_turn(self.ticket)

    def _ready_for(self, step: Step) -> Channel[Job]:
        return self._workers.host if step.kind is StepKind.HOST else self._workers.launch

    def _work(self, step: Step) -> Job | None:
        """Perform `step`, and more for as long as some are ready without waiting.

        Entering a run costs more than a small step, which is why the worker stays inside.
        """
        strand, scope = current_strand(), CancelScope()
        with self._lock:
            if self._stopped:
                return None
            self._inside.add(scope)
        perform, ready = self._frame.perform, self._ready_for(step)
        finished, foreign = 0, None
        scope.attach(strand.scope)
        strand.enter(scope)
        try:
            while not self._stopped:
                perform(step)
                finished += 1
                if (successor := self._release_successors(step)) is not None:
                    step = successor
                elif (job := take_if_ready(ready)) is not None and job[0] is self:
                    step = job[1]
                else:
                    foreign = job
                    break
        except BaseException as error:
            with self._lock:
                self._stopped = True
                if not (isinstance(error, Cancelled) and scope.cancelled):
                    self._errors.append((step, error))
        strand.leave(scope)
        with self._lock:
            self._unfinished -= finished
            self._inside.remove(scope)
        self._note_if_idle()
        return foreign

    def _release_successors(self, step: Step) -> Step | None:
        plan, staying = self._plan, None
        for index, stays in plan._successors[step._index].items():
            if plan._awaited[index] > 1:
                with self._lock:
                    self._awaited[index] -= 1
                    if self._awaited[index]:
                        continue
            successor = plan.steps[index]
            if stays and staying is None:
                staying = successor
            else:
                self._ready_for(successor).send((self, successor))
        return staying

    def _cancel(self) -> None:
        with self._lock:
            self._stopped = True
            inside = list(self._inside)
        for scope in inside:
            scope.cancel()
        self._note_if_idle()

    def _note_if_idle(self) -> None:
        with self._lock:
            idle = not self._inside and (self._stopped or not self._unfinished)
        if idle:
            self.idle.set()

    def _settle(self) -> None:
        """Wait for the device. A kernel's error is the kernel's, whichever step came upon it."""
        on_device = self._frame.settle()
        on_host = [each for each in self._errors if type(each[1]) is not DeviceFailed]
        host_was_first = bool(on_host) and on_host[0] is self._errors[0]
        self._errors = [*on_host, *on_device] if host_was_first else [*on_device, *on_host]

    def _first_error(self) -> BaseException:
        step, error = self._errors.pop(0)
        _note(error, f"in {_describe(step, self._plan)}")
        self._note_errors_on(error)
        return error

    def _note_errors_on(self, raised: BaseException) -> None:
        errors, self._errors = self._errors, []  # Their tracebacks refer to this run.
        for step, error in errors[:NOTED_ERRORS]:
            if error is not raised and not isinstance(error, Cancelled):
                _note(raised, f"{_describe(step, self._plan)} also failed: {error!r}")


def _describe(step: Step, plan: Plan) -> str:
    if step.operation is None:
        users = (plan.steps[index] for index in step._writes[0].users)
        user = next((each for each in users if each.operation), None)
        purpose = "" if user is None else f" for {_describe(user, plan)}"
        return f"the {step.kind.value} of {step.name!r}{purpose}"
    function = getattr(step.operation.function, "__name__", step.name)
    alias = "" if function == step.name else f" ({function!r})"
    place = step.operation.place
    return f"operation {step.name!r}{alias}" + (f", added at {short(place)}" if place else "")


def _note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):  # A function may raise one object every time.
        error.add_note(note)
