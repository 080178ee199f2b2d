"""What happened in a run, in the order that it happened, told briefly."""

from __future__ import annotations

import asyncio
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Final

from chankit._core.compiled import TIMED_OUT, Monitor, Operation, Port, Shut
from chankit._core.frames import Place, short, users_place
from chankit._core.strand import Strand
from chankit.testing.actor import Actor, Wait

# A longer story keeps only its end, and the lines around its last preemptions and early timers.
_WHOLE: Final = 30
_ENDING: Final = 10
_TURNING_POINTS: Final = 5

_ENDS: Final = {"return": "returns", "raise": "raises"}
_TO_THE_END: Final = " to the end"


@dataclass(slots=True)
class StoryLine:
    task: str
    text: str
    place: Place | None
    turning_point: bool = False


class Story:
    """It keeps text only, once closed, and so keeps no channel or item alive."""

    def __init__(self) -> None:
        self.lines: list[StoryLine] = []
        self.has_early_timer = False
        self._closed = False
        self._names: dict[Strand, str] = {}
        self._names_of_tasks: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self._resumption: StoryLine | None = None
        self._namesakes: Counter[str] = Counter()
        self._next_calls: dict[Actor, StoryLine] = {}
        self._latest: tuple[Strand, StoryLine] | None = None
        self._waits: dict[Strand, tuple[Operation, StoryLine, int]] = {}

    def announce(self, actor: Actor, strand: Strand, text: str) -> StoryLine:
        """Return the line of a call that `strand` will make when it has the turn."""
        self._notice_wait()
        if strand in self._waits:
            self._end_wait(strand)
        line = self._next_calls[actor] = StoryLine(self._name_of(strand), text, actor.site[1])
        return line

    def call(self, actor: Actor, strand: Strand, line: StoryLine) -> None:
        self._next_calls.pop(actor, None)
        switch = self._resumption
        if switch and switch.task == line.task and self.lines[-1] is switch:
            self.lines.pop()  # the call shows the switch as well
            self._resumption = None
        self._add(line)
        self._latest = None if self._closed else (strand, line)

    def task_resumes(self, task: asyncio.Task[Any]) -> None:
        """An event loop is about to run a step of `task`."""
        name = self._names_of_tasks.get(task) or self._name_task(task)
        if not self._closed and not (self.lines and self.lines[-1].task == name):
            awaited = task.get_coro()
            deed = "resumes" if getattr(awaited, "cr_suspended", True) else "starts"
            self._resumption = StoryLine(
                name, deed, users_place(reversed(list(_frames_of(awaited))))
            )
            self._add(self._resumption)

    def begin_wait(self, strand: Strand, wait: Wait) -> StoryLine:
        """Return the line of a wait in the standard library, which is its call's if it had one."""
        name = self._name_of(strand)
        line = self.lines[-1] if self.lines and not self._closed else None
        if line is None or (line.task, line.text) != (name, wait.call):
            self._add(line := StoryLine(name, wait.call, wait.place))
        line.text += ": waits" + _TO_THE_END
        return line

    def end_wait(self, line: StoryLine, timed_out: bool) -> None:
        if not self._closed:
            line.text = line.text.removesuffix(_TO_THE_END) + ", then times out" * timed_out

    def chose(self, port: Port) -> None:
        if self._latest is not None:
            self._latest[1].text += f": {_deed(port)}"

    def preempted(self, actor: Actor) -> None:
        if call := self._next_calls.get(actor):
            doing = f"it {call.text}" if call.text in _ENDS.values() else call.text
            self._add(StoryLine(call.task, f"-- preempted before {doing}", call.place, True))
        else:
            self._add(StoryLine(actor.name, "-- its event loop is preempted", None, True))

    def time_passed(self, now: float, early: bool) -> None:
        self.has_early_timer |= early
        aside = ", while tasks could still run" if early else ""
        self._add(StoryLine("", f"-- the clock reaches {now:g} s{aside}", None, early))

    def waits(self) -> Iterator[tuple[Operation, int]]:
        """Each wait that goes on, and how many lines have been added since it began."""
        self._notice_wait()
        for waiter, _, length in self._waits.values():
            if waiter.is_live():
                yield waiter, len(self.lines) - length

    def close(self) -> None:
        """What follows is only clean-up."""
        self._notice_wait()
        for strand in list(self._waits):
            self._end_wait(strand)
        self._closed, self._latest, self._resumption = True, None, None

    def release(self) -> None:
        self._names.clear()
        self._next_calls.clear()

    def told(self, whole: bool) -> str:
        shown = range(len(self.lines)) if whole else sorted(self._worth_showing())
        width = max((len(self.lines[index].task) for index in shown), default=0)
        rows, following = [], 0
        for index in shown:
            if index > following:
                rows.append(f"  {'':{width}}  ... {index - following} more")
            line, following = self.lines[index], index + 1
            where = f"  ({short(line.place)})" if line.place else ""
            rows.append(f"  {line.task:{width}}  {line.text}{where}")
        return "\n".join(map(printable, rows))

    def _worth_showing(self) -> Iterable[int]:
        every = range(len(self.lines))
        if len(every) <= _WHOLE:
            return every
        turns = [index for index in every if self.lines[index].turning_point][-_TURNING_POINTS:]
        near = {index for turn in turns for index in every[max(turn - 2, 0) : turn + 4]}
        return near.union(every[-_ENDING:])

    def _name_of(self, strand: Strand) -> str:
        """`strand` is the caller's."""
        if (name := self._names.get(strand)) is None:
            if strand.key is not None and (task := asyncio.current_task()):
                name = self._names_of_tasks.get(task) or self._name_task(task)
            else:
                name = self._unique(strand.name())
            self._names[strand] = name
        return name

    def _name_task(self, task: asyncio.Task[Any]) -> str:
        return self._names_of_tasks.setdefault(task, self._unique(task.get_name()))

    def _unique(self, name: str) -> str:
        self._namesakes[name] += 1
        count = self._namesakes[name]
        return f"{name} #{count}" if count > 1 else name

    def _add(self, line: StoryLine) -> None:
        if not self._closed:
            self._notice_wait()
            self.lines.append(line)

    def _notice_wait(self) -> None:
        # Nothing reports that a coroutine has parked. But the latest caller's strand shows it.
        if self._latest is not None and (waiter := self._latest[0].waiter) is not None:
            (strand, line), self._latest = self._latest, None
            line.text += ": waits"
            self._waits[strand] = waiter, line, len(self.lines)

    def _end_wait(self, strand: Strand) -> None:
        waiter, line, _ = self._waits.pop(strand)
        line.text += _ending(waiter)


def spelled(verb: str, subjects: Sequence[Monitor]) -> str:
    """A chankit call, as a story tells it."""
    if len(subjects) == 1:  # most calls, for which a join is slow
        return f"{verb} on {subjects[0]!s}"
    return f"{verb} on {', '.join(map(str, subjects))}" if subjects else _ENDS.get(verb, verb)


def _frames_of(awaited: Any) -> Iterator[FrameType]:
    """Those of a suspended coroutine, outermost first."""
    while frame := getattr(awaited, "cr_frame", None):
        yield frame
        awaited = awaited.cr_await


def _ending(operation: Operation) -> str:
    if (verdict := operation.verdict()) is None:
        return _TO_THE_END
    key, result = verdict
    if key == TIMED_OUT:
        return ", then times out" if operation.ports else ""
    if key < 0:
        return ", then is cancelled"
    if type(result) is Shut:
        return f", then finds {operation.ports[key].monitor} closed"
    return f", then {_deed(operation.ports[key])}" if operation.verb == "select" else ""


def _deed(port: Port) -> str:
    return f"{'sends on' if port.sends else 'takes'} {port.monitor}"


def printable(text: str) -> str:
    """`text` with its control characters spelled out: names and paths are the user's."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
