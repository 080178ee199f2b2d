"""Who is left in a run, and where each of them is."""

from collections.abc import Iterable, Iterator
from typing import Final

from chankit._core.aio import CoroutineStrand
from chankit._core.dump import describe
from chankit._core.frames import users_place
from chankit._core.strand import Strand
from chankit.testing.actor import Actor
from chankit.testing.story import printable

_MOST_NAMED: Final = 20


def unfinished(actors: Iterable[Actor]) -> Iterator[Strand]:
    """Every task that has begun and not ended. An idle event loop is not one."""
    for actor in sorted(actors, key=lambda actor: actor.serial):
        if (host := actor.strand) is None:
            continue
        if actor.loop is None:
            yield host
            continue
        tasks = actor.loop.unfinished_tasks()
        if not tasks and not actor.loop.serving:
            yield host
        for task in tasks:
            yield host.guests.get(id(task)) or CoroutineStrand(host, task)


def roll_call(headline: str, actors: Iterable[Actor]) -> str:
    """`headline`, and under it a line for each unfinished task."""
    lines = [describe(strand) or _whereabouts(strand) for strand in unfinished(actors)]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more"]
    return "\n  ".join(map(printable, [headline, *lines]))


def _whereabouts(strand: Strand) -> str:
    place = users_place(strand.frames())
    return f"{strand.name()!r} is " + (f"at {place[0]}:{place[1]}" if place else "in chankit")
