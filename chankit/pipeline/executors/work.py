"""What a stage gives an executor, and what it gets in return."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

from chankit._core.caller import shielded
from chankit._core.futures import latch_of
from chankit.pipeline.engine.failures import Fatal

F = TypeVar("F", bound=Future[Any])


class Work(NamedTuple):
    """With a `resource`, `fn` is a `Routine`. Only our own processes heed `timeout`."""

    fn: Callable[[Any], Any]
    workers: int
    timeout: float | None
    resource: Callable[[], Any] | None


class Remote(Protocol):
    def __call__(self, item: Any, began: Callable[[], object] = tuple) -> Any:
        """Return `fn(item)`. Call `began`, on any thread, as close to its start as can be seen."""


def remote_by(submit: Callable[[Any], Future[Any]]) -> Remote:
    def call(item: Any, began: Callable[[], object] = tuple) -> Any:
        future = submitted(submit, item)
        began()
        return waited_out(future).result()

    return call


def submitted(submit: Callable[..., F], *args: object) -> F:
    """An executor that has been shut down is no fault of the item's, and would refuse them all."""
    try:
        return submit(*args)
    except RuntimeError as refusal:
        if "shutdown" in str(refusal):  # executors have no other sign of it
            raise Fatal(refusal) from None
        raise


def waited_out(future: Future[Any]) -> Future[Any]:
    """Return it once it is done. A wait that is cut short leaves no call running."""
    done = latch_of(future, "a call in an executor")
    try:
        done.wait()
    except BaseException:
        if not future.cancel():
            with shielded():
                done.wait()
        raise
    return future
