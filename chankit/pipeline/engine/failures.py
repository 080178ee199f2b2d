"""What becomes of an exception in a stage."""

from types import CoroutineType
from typing import Any, NamedTuple, NoReturn

from chankit._core.caller import current_strand
from chankit._core.errors import Cancelled, ChannelClosed
from chankit.tasks.cancellation import is_cancellation

_MEANS_THE_END = (StopIteration, StopAsyncIteration, GeneratorExit, ChannelClosed)


class _Fields(NamedTuple):
    stage: str
    item: Any
    error: BaseException


class Failure(_Fields):
    """An item that a stage could not process.

    Attributes:
        stage: the stage's name.
        item: what the stage was given.
        error: what it raised.
        position: of the item in its source, or its index in an `indexed` data set. A batch has its
            first item's, and what `through` gives has `None`. It is not one of the tuple's fields.
    """

    position: int | None = None


class Fatal(BaseException):
    """Stands for an `error` that ends its stage, whatever the stage or the run would survive."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def unless_stopping(error: BaseException) -> BaseException:
    """Return what user code raised, if that is a failure. Raise if its task is being stopped."""
    strand = current_strand()
    if strand.scope is None:  # not its task: the collector is closing a coroutine with no loop
        raise error
    if strand.is_cancelled():
        raise Cancelled from error
    return error


def unmistakable(error: BaseException, stage: str) -> BaseException:
    """`error`, wrapped if a consumer would take it for the end or for its own cancellation."""
    if not isinstance(error, _MEANS_THE_END) and not is_cancellation(error):
        return error
    wrapped = RuntimeError(f"stage {stage!r} raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


def ending(error: BaseException | None) -> ChannelClosed:
    """What a stage raises to end. Its output then closes with `error`."""
    return ChannelClosed("the stage has ended", error)


def refuse(result: Any) -> NoReturn:
    """Fail an item for which a thread was given something to await."""
    if type(result) is CoroutineType:
        result.close()
    raise TypeError(
        f"a plain function returned this {type(result).__name__}, which a thread cannot await. "
        "Give the stage the async function itself, or a functools.partial of it"
    )
