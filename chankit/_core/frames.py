"""Find the user's line in a stack."""

import functools
import gc
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

Place = tuple[str, int]

_NOT_THE_USERS = frozenset(
    {"chankit", "asyncio", "concurrent", "contextlib", "threading", "trio", "typing"}
)

# What Python puts between an `await` and the generator or coroutine that it drives.
_GO_BETWEENS = frozenset(
    {"anext_awaitable", "async_generator_asend", "async_generator_athrow", "coroutine_wrapper"}
)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def awaiting(awaited: Any) -> list[FrameType]:
    """The frames of a suspended coroutine and of all that it awaits, innermost first."""
    frames: list[FrameType] = []
    while awaited is not None:
        if type(awaited).__name__ in _GO_BETWEENS:
            awaited = next(iter(gc.get_referents(awaited)), None)  # no attribute leads there
        elif frame := getattr(awaited, "cr_frame", None):
            frames.append(frame)
            awaited = awaited.cr_await
        elif frame := getattr(awaited, "ag_frame", None):
            frames.append(frame)
            awaited = awaited.ag_await
        else:
            break
    return frames[::-1]


def users_place(frames: Iterable[FrameType]) -> Place | None:
    """The file and line of the first frame that is neither chankit's nor its plumbing's."""
    for frame in frames:
        if _is_the_users(frame.f_globals.get("__name__")):
            return frame.f_code.co_filename, frame.f_lineno
    return None


def depth_of_user(frame: FrameType) -> int:
    """How many calls lie between `frame` and the user's line."""
    users = (_is_the_users(each.f_globals.get("__name__")) for each in outwards(frame))
    return next((depth for depth, found in enumerate(users) if found), 0)


def callers_place() -> Place | None:
    """`users_place` of the caller's own stack, cheaply enough for every new channel."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_the_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def _is_the_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _NOT_THE_USERS


@functools.cache
def short(place: Place) -> str:
    return f"{os.path.basename(place[0])}:{place[1]}"
