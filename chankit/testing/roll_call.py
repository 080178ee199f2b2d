"""Who is left in a run, and where each of them is."""

from collections.abc import Iterable, Iterator
from typing import Final

from chankit._core.aio import CoroutineStrand
from chankit._core.dump import describe
from chankit._core.frames import users_place
from chankit._core.strand import Strand
from chankit.testing.actor import Actor, Wait
from chankit.testing.story import printable

_MOST_NAMED: Final = 20


def unfinished(actors: Iterable[Actor]) -> Iterator[Strand]:
    """Every task that has begun and not ended. An idle event loop is not one."""
    for actor in sorted(actors, key=lambda actor: actor.serial):
        if (host := actor.strand) is None:
            continue
        if actor.loop is None or actor.waiting_strand is host:
            yield host
            continue
        tasks = actor.loop.unfinished_tasks()
        if not tasks and not actor.loop.serving:
            yield host
        for task in tasks:
            yield host.guests.get(id(task)) or CoroutineStrand(host, task)


def roll_call(headline: str, actors: Iterable[Actor]) -> str:
    """`headline`, and under it a line for each unfinished task."""
    lines = [
        _parked(strand, actor.wait)
        if actor.wait and strand is actor.waiting_strand
        else describe(strand) or _whereabouts(strand)
        for actor in sorted(actors, key=lambda actor: actor.serial)
        if not (actor.wait and actor.wait.idle)
        for strand in unfinished([actor])
    ]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more"]
    return "\n  ".join(map(printable, [headline, *lines]))


def _parked(strand: Strand, wait: Wait) -> str:
    where = f" at {wait.place[0]}:{wait.place[1]}" if wait.place else ""
    holder = f", {wait.holder()}" if wait.holder else ""
    return f"{strand.name()!r} is parked in {wait.call}{where}{holder}"


def _whereabouts(strand: Strand) -> str:
    place = users_place(strand.frames())
    return f"{strand.name()!r} is " + (f"at {place[0]}:{place[1]}" if place else "in chankit")
