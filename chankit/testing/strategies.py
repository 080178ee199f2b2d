"""Hypothesis strategies for schedules and arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

from chankit._core.errors import checked_count
from chankit.channels.elements import ArraySpec
from chankit.testing.choosers import Chooser, Script
from chankit.testing.errors import Stuck
from chankit.testing.footprints import Footprints
from chankit.testing.options import MAX_STEPS, STUCK_AFTER, Modules, Options, module_names
from chankit.testing.schedule import Schedule
from chankit.testing.trial import Trial

try:
    from hypothesis import currently_in_test_context, note
    from hypothesis import strategies as st

    from chankit.testing.hypothesis_hooks import Example, Strategy
except ImportError as missing:
    raise ImportError(
        "schedules() and arrays() need Hypothesis: pip install 'chankit[testing]'"
    ) from missing

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LARGEST: Final = 2**28
# Shrinking a stuck run meets many more, and need not wait so long to know them.
_STUCK_AGAIN_AFTER: Final = 0.5


class _DrawnSchedule(Schedule):
    """Searches by seed, and shrinks by script.

    A seed finds bugs but cannot be shrunk, while a script shrinks well but is hard to guess. So
    Hypothesis records a seed, whether to use it, and a script. While the seed is in use, the script
    is *forced*, after the first run, to be what that run did. Shrinking the use of the seed away
    then leaves the very same run, now as a script, whose departures can be deleted one by one.

    Everything is drawn before or after the run, on the thread that called it.
    """

    def __init__(self, example: Example, source: _Schedules) -> None:
        super().__init__()
        self._example: Example | None = example
        self._source = source
        self._options = source.options
        # The seed is first, since each attempt to shrink it is a fresh search for a shorter script.
        seed = example.integer(2**64)
        self._seed = seed if example.boolean(0.99) else None

    def __repr__(self) -> str:
        return "<a schedule, told below>" if self._open_example() else super().__repr__()

    def _open_example(self) -> Example | None:
        """Where its script is yet to be recorded. Once its example is over, it is a plain one."""
        return None if self._example is None or self._example.is_over() else self._example

    def _chooser(self) -> Chooser:
        if self._seed is None and (example := self._open_example()):
            self._script, self._example = _draw_script(example), None
        return super()._chooser()

    def _execute(
        self,
        chooser: Chooser,
        fn: Callable[..., Any],
        call: Callable[[], Any],
        footprints: Footprints | None = None,
    ) -> Trial:
        is_first = self._latest is None
        run = super()._execute(chooser, fn, call, footprints)
        if is_first and self._seed is None:  # so that it prints as its story's last line does
            self._script = chooser.taken
        if example := self._open_example():
            self._example, self._seed, self._script = None, None, chooser.taken
            _force_script(example, chooser.taken)
        if isinstance(run.error, Stuck):
            self._source.lose_patience()
        return run

    def _tell(self, run: Trial) -> None:
        if currently_in_test_context():
            # Also if it returned: the test's assertions are yet to come.
            note(_Unwritten(lambda: self.story))
        else:
            super()._tell(run)


class _Unwritten:
    """Text that is put together only if Hypothesis prints it."""

    def __init__(self, write: Callable[[], str]) -> None:
        self._write = write

    def __repr__(self) -> str:
        return self._write()


def _draw_script(example: Example) -> Script:
    script: Script = {}
    while example.boolean():
        thread, calls, nth, option = (example.integer(_LARGEST) for _ in range(4))
        script[thread, calls, nth] = option
    return script


def _force_script(example: Example, script: Script) -> None:
    for moment, option in script.items():
        example.boolean(forced=True)
        for number in (*moment, option):
            example.integer(_LARGEST, forced=number)
    example.boolean(forced=False)


class _Schedules(Strategy[Schedule]):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options

    def draw_from(self, example: Example) -> Schedule:
        return _DrawnSchedule(example, self)

    def lose_patience(self) -> None:
        seconds = min(self.options.stuck_after, _STUCK_AGAIN_AFTER)
        self.options = dataclasses.replace(self.options, stuck_after=seconds)

    def __repr__(self) -> str:
        return f"schedules({', '.join(self.options.keywords())})"


def schedules(
    *,
    eager_timers: bool = True,
    max_steps: int = MAX_STEPS,
    stuck_after: float = STUCK_AFTER,
    stdlib: bool = False,
    lines: Modules = (),
) -> st.SearchStrategy[Schedule]:
    """Return a strategy for `Schedule`s, which shrinks toward the fewest switches.

    A failing test prints the story of its runs. The keywords are `Schedule`'s.
    """
    return _Schedules(Options(eager_timers, max_steps, stuck_after, stdlib, module_names(lines)))


def arrays(
    spec: ArraySpec, *, elements: Any = None, max_side: int = 8
) -> st.SearchStrategy[NDArray[Any]]:
    """Return a strategy for NumPy arrays that match `spec`.

    Args:
        elements: as for `hypothesis.extra.numpy.arrays`. By default any value, NaN included.
        max_side: the greatest length of an axis that `spec` leaves open. The least is 0.
    """
    from hypothesis.extra import numpy

    if not isinstance(spec, ArraySpec):
        raise TypeError(f"spec must be an ArraySpec, not {spec!r}")
    open_side = st.integers(0, checked_count(max_side, "max_side", 0))
    shapes: st.SearchStrategy[tuple[int, ...]]
    if spec.shape is None:
        shapes = st.lists(open_side, max_size=3).map(tuple)
    else:
        shapes = st.tuples(*(open_side if side is None else st.just(side) for side in spec.shape))
    return numpy.arrays(spec.dtype, shapes, elements=elements)
