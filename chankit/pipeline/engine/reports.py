"""Telling the user of a failure that the run survives."""

import warnings
from collections.abc import Awaitable, Callable
from typing import Any

from chankit._core.errors import ChannelClosed, annotate
from chankit.pipeline.engine.failures import Failure


async def report(
    failure: Failure, errors: Any, send: Callable[[Any, Any], Awaitable[None]]
) -> BaseException | None:
    """Return the failure's own error if a channel refuses it. A function's exception comes out."""
    if errors is None:
        where = "" if failure.position is None else f" at position {failure.position}"
        text = f"pipeline stage {failure.stage!r} failed{where}, and went on: {failure.error!r}"
        warnings.warn(printable(text), RuntimeWarning, stacklevel=1)
    elif not hasattr(errors, "asend"):
        errors(failure)
    else:
        try:
            await send(errors, failure)
        except (ChannelClosed, TypeError) as refusal:
            annotate(failure.error, f"it could not be sent to errors=, because {refusal}")
            return failure.error
    return None


def printable(text: str) -> str:
    """`text` with escapes for whatever a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
