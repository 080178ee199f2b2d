"""Where in a function's code its thread may be switched out."""

from __future__ import annotations

import dis
import functools
import linecache
from types import CodeType
from typing import Final, NamedTuple

from chankit.testing.choosers import Site

_NAMED: Final = {"GLOBAL": "{}", "DEREF": "{}", "ATTR": ".{}", "SUBSCR": "an item"}
_STORES: Final = {
    **{f"STORE_{kind}": f"the store to {name}" for kind, name in _NAMED.items()},
    **{f"DELETE_{kind}": f"the deletion of {name}" for kind, name in _NAMED.items()},
    "STORE_SLICE": "the store to an item",
}
# No tracer hears of these on every version, so a line's point comes after them.
_UNHEARD: Final = frozenset({"RESUME", "END_FOR", "END_ASYNC_FOR", "NOT_TAKEN"})
_LONGEST_TEXT: Final = 60


class Point(NamedTuple):
    """A task is unwound only where a loop `repeats`, since elsewhere a `with` may be ending."""

    site: Site
    text: str
    repeats: bool


def points_of(code: CodeType) -> dict[int, Point]:
    """By offset: the start of each line, each store, and each jump to a loop's next round."""
    return _points_of(code, code.co_filename)  # equal code may be from two files


@functools.lru_cache(maxsize=4096)
def _points_of(code: CodeType, path: str) -> dict[int, Point]:
    points: dict[int, Point] = {}
    begun, previous_line, prefix = False, None, None
    for instruction in dis.get_instructions(code):
        name, line = instruction.opname, instruction.positions and instruction.positions.lineno
        if name == "EXTENDED_ARG":  # a tracer hears of the first, and perhaps not of the rest
            prefix = instruction.offset if prefix is None else prefix
            continue
        offset, prefix = instruction.offset if prefix is None else prefix, None
        begun = begun or name == "RESUME"
        if not begun or name in _UNHEARD or not line:
            continue
        repeats = "JUMP_BACKWARD" in name and name != "JUMP_BACKWARD_NO_INTERRUPT"
        if name in _STORES:
            text = _STORES[name].format(instruction.argval)
            points[offset] = Point(("store", (path, line)), text, False)
        elif repeats:
            points[offset] = Point(("line", (path, line)), "the loop's next round", True)
        elif line != previous_line:
            points[offset] = Point(("line", (path, line)), _source(path, line), False)
        previous_line = line
    return points


def _source(path: str, line: int) -> str:
    text = linecache.getline(path, line).strip()
    if len(text) > _LONGEST_TEXT:
        text = text[: _LONGEST_TEXT - 3] + "..."
    return f"`{text}`" if text else "a line"
