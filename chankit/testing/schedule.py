"""One way for tasks to interleave, which can be run, printed and run again."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, overload

from chankit.testing.choosers import (
    Chooser,
    Script,
    SeededChooser,
    format_script,
    parse_script,
)
from chankit.testing.footprints import Footprints
from chankit.testing.options import MAX_STEPS, STUCK_AFTER, Modules, Options, module_names
from chankit.testing.story import Story
from chankit.testing.trial import Trial

T = TypeVar("T")
P = ParamSpec("P")

_EARLY_TIMER = (
    "A timer fired early, as on a slow machine. If the code may count on beating its timers, "
    "pass eager_timers=False.\n"
)


class Schedule:
    """Decides each switch between tasks, each select and each early timer of a run.

    Args:
        script: a printed schedule. If the code has changed, it is followed as far as it fits.
        seed: choose at random instead, the same way each time. With neither, nothing is ever
            preempted, and time moves only when every task waits.
        eager_timers: whether a timer may fire while tasks can still run, as on a slow machine.
        max_steps: how many calls and waits a run may make.
        stuck_after: for how many real seconds it may wait on what is outside the simulation.
        stdlib: also simulate the threads, locks, queues, executors and clocks of the standard
            library.
        lines: modules or packages, or their names. Threads may switch inside their code, before
            each line and before each store to a global, closure variable, attribute or item.
    """

    def __init__(
        self,
        script: str = "",
        /,
        *,
        seed: int | None = None,
        eager_timers: bool = True,
        max_steps: int = MAX_STEPS,
        stuck_after: float = STUCK_AFTER,
        stdlib: bool = False,
        lines: Modules = (),
    ) -> None:
        if not isinstance(script, str):
            raise TypeError(f"give a printed schedule or seed=, not {script!r}")
        if seed is not None and not hasattr(seed, "__index__"):
            raise TypeError(f"seed must be a whole number, not {seed!r}")
        if script and seed is not None:
            raise ValueError("give a printed schedule or a seed, not both")
        self._script = parse_script(script)
        self._seed = None if seed is None else operator.index(seed)
        self._options = Options(eager_timers, max_steps, stuck_after, stdlib, module_names(lines))
        self._latest: tuple[Story, Script] | None = None

    @overload
    def run(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn(*args, **kwargs)`, plain or async, and the tasks it starts, one at a time.

        Return its result once all have ended, or raise its exception, with the story as a note.
        A task in no group that fails, and whose outcome nobody asks for, fails the run as well.

        Raises:
            Deadlock: every task waits, or one is left waiting after `fn` has returned.
            Stuck: a `Deadlock` on something outside the simulation, such as a real lock.
            TooManySteps: the run reached `max_steps`.
        """
        __tracebackhide__ = True
        run = self._execute(self._chooser(), fn, bind(fn, args, kwargs))
        if run.error is not None:
            raise run.error
        return run.result

    @property
    def story(self) -> str:
        """The latest run, call by call, and the schedule that replays it. A long one is cut."""
        return self._told(whole=False)

    @property
    def whole_story(self) -> str:
        """`story`, with no step left out."""
        return self._told(whole=True)

    def _told(self, whole: bool) -> str:
        if self._latest is None:
            return "This schedule has not been run."
        story, taken = self._latest
        replay = self._spelled(repr(format_script(taken)))
        advice = _EARLY_TIMER if story.has_early_timer else ""
        return f"The interleaving:\n{story.told(whole)}\n{advice}To replay it: {replay}.run(...)"

    def __repr__(self) -> str:
        if self._seed is not None:
            return self._spelled(f"seed={self._seed}")
        return self._spelled(repr(format_script(self._script)))

    def _spelled(self, first_argument: str) -> str:
        return f"Schedule({', '.join([first_argument, *self._options.keywords()])})"

    def _chooser(self) -> Chooser:
        return Chooser(self._script) if self._seed is None else SeededChooser(self._seed)

    def _execute(
        self,
        chooser: Chooser,
        fn: Callable[..., Any],
        call: Callable[[], Any],
        footprints: Footprints | None = None,
    ) -> Trial:
        run = Trial(chooser, self._options, footprints)
        self._latest = run.story, chooser.taken
        run.execute(fn, call)
        self._tell(run)
        return run

    def _tell(self, run: Trial) -> None:
        if run.error is not None:
            run.error.add_note(self.story)


def bind(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    if not callable(fn):
        if inspect.iscoroutine(fn):
            fn.close()
        raise TypeError(f"fn must be callable, not a {type(fn).__name__}: pass fn, not fn()")
    return functools.partial(fn, *args, **kwargs)
