"""All that the kit uses of Hypothesis's private parts. `tests/testing/test_hooks.py` checks each.

Its public strategies cannot be told what to draw, and a schedule shrinks only because these can.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from hypothesis.strategies import SearchStrategy

if TYPE_CHECKING:
    from hypothesis.internal.conjecture.data import ConjectureData

T = TypeVar("T")


class Example:
    """The record of one example. A value that is `forced` is recorded as if it had been drawn."""

    def __init__(self, data: ConjectureData) -> None:
        self._data = data

    def is_over(self) -> bool:
        return self._data.frozen

    def boolean(self, odds: float = 0.5, *, forced: bool | None = None) -> bool:
        return self._data.draw_boolean(odds, forced=forced)

    def integer(self, largest: int, *, forced: int | None = None) -> int:
        return self._data.draw_integer(0, largest, forced=forced)


class Strategy(SearchStrategy[T]):
    """A strategy whose values may go on drawing from their example."""

    def draw_from(self, example: Example) -> T:
        raise NotImplementedError

    def do_draw(self, data: ConjectureData) -> T:
        return self.draw_from(Example(data))
