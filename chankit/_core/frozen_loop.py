"""The warning for a blocking call that holds up an event loop."""

from __future__ import annotations

import sys
import time
import weakref
from typing import TYPE_CHECKING, Final

from chankit._core.frames import Place, outwards, users_place

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_PATIENCE: Final = 1_000_000_000  # nanoseconds

# By call, or by the whole wait.
_ASYNC_FORMS: Final = {
    "for": "`async for`",
    "wait": "the call's async form, such as `await task`",
    "wait on the workers of a ProcessPool": "`async with pool`",
    "wait on a call in a ProcessPool": "`await asyncio.wrap_future(future)`",
}

_frozen_since: weakref.WeakKeyDictionary[AbstractEventLoop, int] = weakref.WeakKeyDictionary()
_warned_of: weakref.WeakKeyDictionary[AbstractEventLoop, set[Place | None]] = (
    weakref.WeakKeyDictionary()
)


def patience_left(loop: AbstractEventLoop) -> int:
    """A call is about to block `loop`. Return the nanoseconds until that is worth a warning.

    Short waits add up until the loop gets to run, as in a `while` around a select with a ticker.
    """
    now = time.monotonic_ns()
    if loop not in _frozen_since:
        loop.call_soon_threadsafe(_frozen_since.pop, loop, None)
    return max(0, _frozen_since.setdefault(loop, now) + _PATIENCE - now)


def warn(loop: AbstractEventLoop, wait: object, call: str) -> None:
    """Log it, once for each line."""
    import logging  # asyncio has loaded it

    place = users_place(outwards(sys._getframe()))
    if place not in (warned := _warned_of.setdefault(loop, set())):
        warned.add(place)
        logging.getLogger("chankit").warning(
            "%s%s has blocked its event loop for a second. In a coroutine, use %s",
            str(wait),
            " at {}:{}".format(*place) if place else "",
            _ASYNC_FORMS.get(str(wait)) or _ASYNC_FORMS.get(call, f"`await a{call}(...)`"),
        )
