"""What a run was asked to do, beyond its stages."""

from __future__ import annotations

from collections.abc import Callable
from types import CoroutineType
from typing import Any, NamedTuple

from chankit._core.errors import checked_count
from chankit.tasks.task import is_async


class RunOptions(NamedTuple):
    """`start` is the first position of the epoch that no rank has passed."""

    errors: Any
    max_failures: int | None
    on_abandon: Callable[[Any], object] | None
    epoch: int
    start: int

    def check(self) -> None:
        if not (self.errors is None or hasattr(self.errors, "asend")):
            _check_function(self.errors, "errors must be a channel to send to, or a plain function")
        if self.on_abandon is not None:
            _check_function(self.on_abandon, "on_abandon must be a plain function")
        if self.max_failures is not None:
            checked_count(self.max_failures, "max_failures", 0)


def _check_function(fn: object, rule: str) -> None:
    if not callable(fn):
        raise TypeError(f"{rule}, not a {type(fn).__name__}")
    if is_async(fn):
        raise TypeError(f"{rule}, not an async one")


def call_plain(fn: Callable[[Any], object], argument: object, option: str) -> None:
    """A lambda passes for a plain function until it returns a coroutine, which nobody would run."""
    if type(result := fn(argument)) is CoroutineType:
        result.close()
        raise TypeError(f"{option} must be a plain function, but it returned a coroutine")
