"""A shortcut by which a send and a receive meet on an unbuffered channel, with no lock.

A hand-off through the queues moves some seven cache lines between two cores, one after the other.
Here the state and the item share one line, which goes there and back.

A compiled call that finds nobody waits at the place for a moment, as its host, before it goes on
to the queues. Any call can be its guest. Both look at `barred` first, so at the later look both
are under way, and there is no close, waiter or put-back item for them to overtake. A call that
misses a host has merely come before it.

`meeting.pml` is its model.
"""

from __future__ import annotations

from chankit.native.atomics import load, pause, prefetch, store, swap_if
from chankit.native.compiler import inlined, routine
from chankit.native.layout import Entry, Meeting, Thread
from chankit.native.parking import back_off
from chankit.native.system import copy

LARGEST_ITEM = 48  # The rest of the line.
PATIENCE = 64  # In pauses.

# The first two are the host's `Side.sends`. Only a host makes the place vacant again.
RECEIVER_WAITS, SENDER_WAITS, VACANT, COPYING, SERVED = 0, 1, 2, 3, 4


@inlined
def is_open(place: Meeting) -> bool:
    """Whether calls may meet here. It fetches the line for writing, which is what comes next."""
    prefetch(place)
    return not load(place.barred)


@inlined
def exchange(entry: Entry, place: Meeting) -> None:
    """Copy the entry's next item into the place, or out of it."""
    size = entry.side.ring.item_size
    item = entry.items + entry.moved * size
    copy(place.item if entry.side.sends else item, item if entry.side.sends else place.item, size)


@routine
def visit(entry: Entry, place: Meeting) -> bool:
    """Move one item, if a peer is waiting at the place, which has just been found open."""
    peer_waits = entry.side.other.sends
    if not swap_if(place.state, peer_waits, COPYING):
        return False
    exchange(entry, place)
    store(place.state, SERVED)
    entry.moved += 1
    return True


@routine
def host(me: Thread, entry: Entry, place: Meeting, tries: int) -> bool:
    """Wait for a guest, at a place that we have taken. Return whether one came."""
    sends = entry.side.sends
    if sends:
        exchange(entry, place)
    store(place.state, sends)
    while load(place.state) != SERVED:
        pause()
        tries += 1
        if not is_open(place) or tries >= PATIENCE:
            if swap_if(place.state, sends, VACANT):
                return False
            back_off(me, max(0, tries - PATIENCE))  # A guest is copying.
    if not sends:
        exchange(entry, place)
    store(place.state, VACANT)
    entry.moved += 1
    return True


@routine
def meet(me: Thread, entry: Entry, place: Meeting) -> bool:
    """Move one item, as guest or as host, if a peer comes within a moment."""
    for tries in range(PATIENCE):
        if not is_open(place) or load(place.state) == entry.side.sends:
            break
        if visit(entry, place):
            return True
        if swap_if(place.state, VACANT, COPYING):
            return host(me, entry, place, tries)
        pause()
    return False
