"""Say who is waiting for what."""

from chankit._core.caller import all_strands
from chankit._core.frames import users_place
from chankit._core.strand import Strand


def dump() -> str:
    """Return a line for each parked thread and coroutine: its call, channels, file and line.

    A group that is waiting names its unfinished tasks.

    It takes no lock, so it is safe in a signal handler and in a program that hangs.
    """
    lines = [line for strand in all_strands() if (line := describe(strand)) is not None]
    return "\n".join(lines) or "nothing is parked"


def describe(strand: Strand) -> str | None:
    """What `strand` is parked on, if it is."""
    waiter = strand.waiter
    if waiter is not None and waiter.is_live():
        call: object = str(waiter) + "".join(port.monitor.detail() for port in waiter.ports)
    elif (call := strand.shadow and strand.shadow.parked_in(strand)) is None:
        return None
    place = users_place(strand.frames())
    where = f" at {place[0]}:{place[1]}" if place else ""
    return f"{strand.name()!r} is parked in {call}{where}"
