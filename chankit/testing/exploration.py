"""Every schedule, up to a number of preemptions."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

from chankit._core.errors import checked_count
from chankit._core.frames import short
from chankit.testing.choosers import Choice, format_script
from chankit.testing.errors import Stuck, TooManySteps, Unrepeatable
from chankit.testing.options import MAX_STEPS, STUCK_AFTER, Modules, Options, module_names
from chankit.testing.schedule import Schedule, bind
from chankit.testing.search import Branch, ReducedSearch, Search

T = TypeVar("T")


class Explored(NamedTuple, Generic[T]):
    """How one schedule ended: with `result`, or with `error`. `schedule.run(fn)` replays it."""

    result: T | None
    error: BaseException | None
    schedule: Schedule


class TooManySchedules(RuntimeError):
    """There are more schedules than `explore` may run.

    Attributes:
        explored: those that had been run when this became certain.
    """

    def __init__(self, message: str, explored: Sequence[Explored[Any]] = ()) -> None:
        super().__init__(message)
        self.explored = explored


@overload
def explore(
    fn: Callable[..., Coroutine[Any, Any, T]],
    /,
    *args: Any,
    preemptions: int = ...,
    limit: int = ...,
    reduce: bool = ...,
    eager_timers: bool = ...,
    max_steps: int = ...,
    stuck_after: float = ...,
    stdlib: bool = ...,
    lines: Modules = ...,
) -> list[Explored[T]]: ...
@overload
def explore(
    fn: Callable[..., T],
    /,
    *args: Any,
    preemptions: int = ...,
    limit: int = ...,
    reduce: bool = ...,
    eager_timers: bool = ...,
    max_steps: int = ...,
    stuck_after: float = ...,
    stdlib: bool = ...,
    lines: Modules = ...,
) -> list[Explored[T]]: ...
def explore(
    fn: Callable[..., Any],
    /,
    *args: Any,
    preemptions: int = 2,
    limit: int = 100_000,
    reduce: bool = False,
    eager_timers: bool = True,
    max_steps: int = MAX_STEPS,
    stuck_after: float = STUCK_AFTER,
    stdlib: bool = False,
    lines: Modules = (),
) -> list[Explored[Any]]:
    """Run `fn(*args)` under every schedule with at most `preemptions`, the simplest first.

    Switching away from a task that could go on costs one preemption, and so does a timer that
    fires early. Who runs when a task waits, and which ready case a select takes, are free.
    Failures, `Deadlock` included, are returned, not raised. The other keywords are `Schedule`'s.

    With `reduce`, it skips schedules that differ only in the order of steps that touch different
    channels, locks and tasks. Tasks must share nothing else, except in the modules of `lines`.

    Raises:
        TooManySchedules: there are more than `limit`. It is raised as soon as that is certain.
        Unrepeatable: `fn` depends on something besides the schedule.
        Stuck: a run waited on something outside the simulation.
    """
    call = bind(fn, args, {})
    preemptions, limit = checked_count(preemptions, "preemptions", 0), checked_count(limit, "limit")
    if not isinstance(reduce, bool):
        raise TypeError(f"reduce must be True or False, not {reduce!r}")
    options = Options(eager_timers, max_steps, stuck_after, stdlib, module_names(lines))
    explored: list[Explored[Any]] = []
    search = ReducedSearch(preemptions) if reduce else Search(preemptions)
    while search.pending:
        branch = search.pending.popleft()
        schedule = Schedule(format_script(branch.script))
        schedule._options = options
        recorder = search.recorder(branch)
        run = schedule._execute(recorder, fn, call, recorder.footprints)
        if isinstance(run.error, Stuck | KeyboardInterrupt):
            raise run.error
        _check_repeated(branch, recorder.choices, schedule)
        if run.error is None:
            schedule._latest = None  # a story for each would be most of the memory
        explored.append(Explored(run.result if run.error is None else None, run.error, schedule))
        # A run that reached the limit has failed already, and its branches are as endless as it is.
        for further in search.branches(branch, recorder, isinstance(run.error, TooManySteps)):
            search.pending.append(further)
            if len(explored) + len(search.pending) > limit:
                failed = sum(each.error is not None for each in explored)
                raise TooManySchedules(
                    f"there are more than limit={limit} schedules with preemptions={preemptions} "
                    f"({failed} of the first {len(explored)} failed). Shrink the program, lower "
                    f"preemptions, raise the limit, {'' if reduce else 'pass reduce=True, '}"
                    "or sample with schedules()",
                    explored,
                )
    return sorted(explored, key=lambda each: len(each.schedule._script))


def _check_repeated(branch: Branch, choices: list[Choice], schedule: Schedule) -> None:
    for index, before in enumerate(branch.choices[: branch.shared]):
        if index >= len(choices) or choices[index] != before:
            after = _told(choices[index]) if index < len(choices) else "its end"
            raise Unrepeatable(
                f"the code does not repeat itself under one schedule: one run came to "
                f"{_told(before)}, and the next to {after}. Does it use real time, unseeded random "
                f"numbers, plain threads, or state left by an earlier run?\n{schedule.story}"
            )


def _told(choice: Choice) -> str:
    verb, place = choice.site
    return f"{verb}{f' at {short(place)}' if place else ''} with {len(choice.options)} options"
