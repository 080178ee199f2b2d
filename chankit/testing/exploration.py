"""Every schedule, up to a number of preemptions."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, overload

from chankit._core.errors import checked_count
from chankit._core.frames import short
from chankit.testing.choosers import Choice, Chooser, Script, format_script
from chankit.testing.errors import Stuck, TooManySteps, Unrepeatable
from chankit.testing.options import MAX_STEPS, STUCK_AFTER
from chankit.testing.schedule import Schedule, bind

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


class _Branch(NamedTuple):
    """A schedule that is to meet the first `shared` of an earlier run's `choices` again."""

    script: Script
    preemptions: int
    choices: list[Choice]
    shared: int


class _Recorder(Chooser):
    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.choices: list[Choice] = []

    def pick(self, choice: Choice) -> int:
        self.choices.append(choice)
        return super().pick(choice)


@overload
def explore(
    fn: Callable[..., Coroutine[Any, Any, T]],
    /,
    *args: Any,
    preemptions: int = ...,
    limit: int = ...,
    eager_timers: bool = ...,
    max_steps: int = ...,
    stuck_after: float = ...,
) -> list[Explored[T]]: ...
@overload
def explore(
    fn: Callable[..., T],
    /,
    *args: Any,
    preemptions: int = ...,
    limit: int = ...,
    eager_timers: bool = ...,
    max_steps: int = ...,
    stuck_after: float = ...,
) -> list[Explored[T]]: ...
def explore(
    fn: Callable[..., Any],
    /,
    *args: Any,
    preemptions: int = 2,
    limit: int = 100_000,
    eager_timers: bool = True,
    max_steps: int = MAX_STEPS,
    stuck_after: float = STUCK_AFTER,
) -> list[Explored[Any]]:
    """Run `fn(*args)` under every schedule with at most `preemptions`, the simplest first.

    Switching away from a task that could go on costs one preemption, and so does a timer that
    fires early. Who runs when a task waits, and which ready case a select takes, are free.
    Failures, `Deadlock` included, are returned, not raised. The other keywords are `Schedule`'s.

    Raises:
        TooManySchedules: there are more than `limit`. It is raised as soon as that is certain.
        Unrepeatable: `fn` depends on something besides the schedule.
        Stuck: a run waited on something outside the simulation.
    """
    call = bind(fn, args, {})
    preemptions, limit = checked_count(preemptions, "preemptions", 0), checked_count(limit, "limit")
    explored: list[Explored[Any]] = []
    pending = deque([_Branch({}, 0, [], 0)])
    while pending:
        branch = pending.popleft()
        schedule = Schedule(
            format_script(branch.script),
            eager_timers=eager_timers,
            max_steps=max_steps,
            stuck_after=stuck_after,
        )
        recorder = _Recorder(branch.script)
        run = schedule._execute(recorder, fn, call)
        if isinstance(run.error, Stuck | KeyboardInterrupt):
            raise run.error
        _check_repeated(branch, recorder.choices, schedule)
        if run.error is None:
            schedule._latest = None  # a story for each would be most of the memory
        explored.append(Explored(run.result if run.error is None else None, run.error, schedule))
        if isinstance(run.error, TooManySteps):
            continue  # it has failed already, and its branches are as endless as it is
        for further in _branches(branch, recorder.choices, preemptions):
            pending.append(further)
            if len(explored) + len(pending) > limit:
                failed = sum(each.error is not None for each in explored)
                raise TooManySchedules(
                    f"there are more than limit={limit} schedules with preemptions={preemptions} "
                    f"({failed} of the first {len(explored)} failed). Shrink the program, lower "
                    "preemptions, raise the limit, or sample with schedules()",
                    explored,
                )
    return explored


def _branches(parent: _Branch, choices: list[Choice], preemptions: int) -> Iterator[_Branch]:
    """Each schedule with one more departure than `parent`, after its last."""
    for index in range(parent.shared, len(choices)):
        moment, _, _, options, free = choices[index]
        for position in range(1, len(options) if parent.preemptions < preemptions else free):
            script = {**parent.script, moment: options[position]}
            yield _Branch(script, parent.preemptions + (position >= free), choices, index + 1)


def _check_repeated(branch: _Branch, choices: list[Choice], schedule: Schedule) -> None:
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
