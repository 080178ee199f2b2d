"""Who has made a diverted call, as its stack shows, and so how to treat it."""

from __future__ import annotations

import enum
import functools
import sys
from types import FrameType
from typing import Final, NamedTuple

from chankit._core.caller import current_strand
from chankit._core.frames import Place


class CallerKind(enum.Enum):
    USER = enum.auto()  # its calls are simulated, and tasks may switch before each
    LIBRARY = enum.auto()  # its calls are simulated, but switch only if they have to wait
    OUTSIDE = enum.auto()  # it deals with real threads and processes, in real time
    PLUMBING = enum.auto()  # it acts for its caller


_ROLES: Final = {
    CallerKind.PLUMBING: (
        "chankit.testing.ordinary.detours concurrent.futures._base concurrent.futures.thread "
        "contextlib queue threading"
    ),
    CallerKind.OUTSIDE: (
        "asyncio.unix_events bdb chankit._core chankit.gpu.backends chankit.native "
        "chankit.pipeline.engine.trace chankit.processes concurrent.futures.process coverage "
        "distributed hypothesis llvmlite multiprocessing numba pdb subprocess tqdm"
    ),
    CallerKind.USER: "chankit.testing",  # undiverted, except where it calls the user's function
    CallerKind.LIBRARY: "_pytest chankit",
}
_ROLE_OF: Final = {module: role for role, modules in _ROLES.items() for module in modules.split()}

_IMPORTER: Final = vars(sys.modules["_frozen_importlib"])
# Chankit's Python methods that run with a monitor held.
_IN_A_STEP: Final = frozenset(
    {"ask", "attempt", "confirm", "give", "ready", "refresh", "settle", "take"}
    | {"can_recv", "recv_some"}
)
_MONITORS: Final = (
    "chankit.channels",
    "chankit.native",
    "chankit.pipeline.engine.observed",
    "chankit.pipeline.runs.outlet",
    "chankit.processes",
    "chankit.select.files",
)
_SPELLED: Final = {"__enter__": "acquire", "__exit__": "release"}


class DivertedCall(NamedTuple):
    """Attributes:
    frame: the one that called the diverted function.
    entry: that of the outermost public function of the plumbing, such as `Queue.put`, if any.
    place: the user's line.
    pinned: whether it holds a monitor, so that no other task may run.
    """

    frame: FrameType
    entry: FrameType | None
    role: CallerKind
    place: Place | None
    pinned: bool

    def spelled(self, kind: str, verb: str) -> tuple[str, str]:
        """The class and method that the user called, given those of the diverted function."""
        if self.entry is None:
            return kind, verb
        kind, _, verb = self.entry.f_code.co_qualname.rpartition(".")
        return kind, _SPELLED.get(verb, verb)


def call_from(frame: FrameType) -> DivertedCall:
    entry, caller = None, frame
    while (role := role_of(caller.f_globals.get("__name__"))) is CallerKind.PLUMBING:
        if _is_entry(caller.f_code.co_qualname):
            entry = caller
        if caller.f_back is None:
            break
        caller = caller.f_back
    if is_importing(caller):  # only one run would make these calls
        role = CallerKind.OUTSIDE
    pinned = holds_a_monitor(caller)
    if pinned and role is CallerKind.USER:
        role = CallerKind.LIBRARY
    return DivertedCall(frame, entry, role, _users_place(caller), pinned)


def is_importing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals is not _IMPORTER:
        frame = frame.f_back
    return frame is not None


def holds_a_monitor(frame: FrameType | None) -> bool:
    """Whether the thread is in `locked()`, or in code that a channel calls, such as a callback."""
    while frame is not None:
        if frame.f_code.co_name in _IN_A_STEP and _has_monitors(frame.f_globals.get("__name__")):
            return True
        frame = frame.f_back
    return current_strand().borrowed is not None


@functools.cache
def role_of(module: str | None) -> CallerKind:
    name = str(module)
    while name not in _ROLE_OF and "." in name:
        name = name.rpartition(".")[0]
    return _ROLE_OF.get(
        name, CallerKind.LIBRARY if name in sys.stdlib_module_names else CallerKind.USER
    )


@functools.cache
def _is_entry(qualname: str) -> bool:
    kind, _, name = qualname.rpartition(".")
    if name in _SPELLED:
        return kind == "Condition"
    private = name.startswith("_") or kind.startswith("_") or "<" in qualname
    return not (private or name in ("run", "detour") or "Stack" in kind)


@functools.cache
def _has_monitors(module: str | None) -> bool:
    return str(module).startswith(_MONITORS)


@functools.cache
def _is_the_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    return package != "chankit" and package not in sys.stdlib_module_names


def _users_place(frame: FrameType | None) -> Place | None:
    while frame is not None and not _is_the_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)
