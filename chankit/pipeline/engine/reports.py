"""Telling the user of a failure that the run survives."""

import warnings
from collections.abc import Awaitable, Callable
from typing import Any

from chankit._core.errors import ChannelClosed, annotate
from chankit.pipeline.engine.failures import Failure
from chankit.pipeline.engine.options import call_plain


async def report(
    failure: Failure, unit: str, errors: Any, send: Callable[[Any, Any], Awaitable[None]]
) -> BaseException | None:
    """Return the failure's own error if a channel refuses it. A function's exception comes out."""
    if errors is None:
        where = "" if failure.position is None else f" at {unit} {failure.position}"
        text = f"pipeline stage {failure.stage!r} failed{where}, and went on: {failure.error!r}"
        # `warn` would remember each text for good, and leave out the next epoch's like failure.
        warnings.warn_explicit(printable(text), RuntimeWarning, __file__, 0, __name__)
    elif not hasattr(errors, "asend"):
        call_plain(errors, failure, "errors")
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
