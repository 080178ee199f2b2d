"""The life of a call that may wait. A send or a receive is a select with one case."""

from __future__ import annotations

import ctypes
from typing import Any

from chankit.native.atomics import load, store
from chankit.native.compiler import NULL, inlined, local, routine, view
from chankit.native.layout import PENDING, TIMED_OUT, Entry, Ring, Thread, Waiter
from chankit.native.meeting import PATIENCE, meet
from chankit.native.parking import await_verdict, linger, spin_until_done, wake_claimed
from chankit.native.ring import (
    BLOCKED,
    MOVED,
    attempt,
    attempt_alone,
    dequeue,
    enqueue,
    lock_both,
    unlock_both,
)

# From `attempt_each_alone`: only with both locks can the first ready case be done.
UNDECIDED = -100

_ENTRY_SIZE: Any = ctypes.sizeof(Entry)
_new_waiter, _as_ring = local(Waiter), view(Ring)


@routine
def entry_at(entries: Entry, index: int) -> Entry:
    entry: Entry = entries + index * _ENTRY_SIZE
    return entry


@routine
def shuffle(me: Thread, entries: Entry, count: int) -> None:
    """Put a select's cases in a random order, so that the first ready one is a uniform choice."""
    for index in range(1, count):
        me.random = me.random * 6364136223846793005 + 1442695040888963407  # Knuth's MMIX
        a = entry_at(entries, index)
        b = entry_at(entries, ((me.random >> 33) & 0x7FFFFFFF) * (index + 1) >> 31)
        a.side, b.side = b.side, a.side
        a.items, b.items = b.items, a.items
        a.key, b.key = b.key, a.key


@routine
def sift_down(entries: Entry, index: int, count: int) -> None:
    """Restore the heap of the first `count` rings, below `index`."""
    while 2 * index + 1 < count:
        child = 2 * index + 1
        if child + 1 < count:
            left, right = entry_at(entries, child), entry_at(entries, child + 1)
            child += right.ring_to_lock > left.ring_to_lock
        upper, lower = entry_at(entries, index), entry_at(entries, child)
        if upper.ring_to_lock >= lower.ring_to_lock:
            break
        upper.ring_to_lock, lower.ring_to_lock = lower.ring_to_lock, upper.ring_to_lock
        index = child


@routine
def order_rings(entries: Entry, count: int) -> None:
    """Fill `ring_to_lock` with each channel once, by rising address, and NULL for a repeat."""
    for index in range(count):
        entry: Any = entry_at(entries, index)
        entry.ring_to_lock = entry.side.ring
    for index in range(count // 2 - 1, -1, -1):  # A heapsort, which needs no memory.
        sift_down(entries, index, count)
    for index in range(count - 1, 0, -1):
        last = entry_at(entries, index)
        greatest, entries.ring_to_lock = entries.ring_to_lock, last.ring_to_lock
        sift_down(entries, 0, index)
        last.ring_to_lock = NULL if greatest == entries.ring_to_lock else greatest


@inlined
def attempt_each_alone(entries: Entry, count: int) -> int:
    """Return the first entry that moves without both locks, PENDING or UNDECIDED."""
    for index in range(count):
        entry: Any = entry_at(entries, index)
        outcome = attempt_alone(entry)
        if outcome != BLOCKED:
            return entry if outcome == MOVED else UNDECIDED
    return PENDING


@routine
def poll(me: Thread, entries: Entry, count: int, deadline: int) -> int:
    """Retry buffered cases for a moment, since a peer that is running will soon make one ready."""
    capacity = 0
    for index in range(count):
        side = entry_at(entries, index).side
        capacity = max(capacity, side.ring.capacity)
        if side.ring.capacity:
            store(side.stalls, load(side.stalls) + 1)
    if capacity == 0:
        return UNDECIDED  # Two sides that both polled would never meet.
    # Each look takes a cache line from the peer, so give it time to move a run of items. Batches
    # fill or drain the buffer much sooner.
    pauses, tries, verdict = min(1 + capacity // 8, 64 if entries.wanted == 1 else 16), 0, PENDING
    peers = entries.side.other
    while verdict == PENDING:
        stalls, no_yield_until = load(peers.stalls), me.no_yield_until
        if not linger(me, tries, pauses, deadline):
            break
        if me.no_yield_until != no_yield_until and load(peers.stalls) == stalls:
            me.no_yield_until = no_yield_until  # We were long gone, but nobody missed us.
        verdict = attempt_each_alone(entries, count)
        tries += 1
    return verdict


@routine
def attempt_or_enqueue(me: Thread, entries: Entry, count: int, waiter: Waiter) -> int:
    """At one instant, do the first ready entry and return it, or else queue all for `waiter`."""
    order_rings(entries, count)
    for index in range(count):
        if entry_at(entries, index).ring_to_lock:
            lock_both(me, _as_ring(entry_at(entries, index).ring_to_lock))
    verdict: Any = PENDING
    for index in range(count):
        if attempt(me, entry_at(entries, index)):
            verdict = entry_at(entries, index)
            break
    if waiter and verdict == PENDING:
        for index in range(count):
            enqueue(entry_at(entries, index), waiter)
    for index in range(count):
        if entry_at(entries, index).ring_to_lock:
            unlock_both(_as_ring(entry_at(entries, index).ring_to_lock))
    wake_claimed(me)
    return verdict  # type: ignore[no-any-return]


@routine
def withdraw(me: Thread, entries: Entry, count: int, verdict: int) -> None:
    """Take a decided waiter's entries out of their queues. The winning one is out already."""
    for index in range(count):
        entry: Any = entry_at(entries, index)
        if entry != verdict:
            lock_both(me, entry.side.ring)
            if entry.waiter:
                dequeue(entry)
            unlock_both(entry.side.ring)


@routine
def wait(me: Thread, entries: Entry, count: int, deadline: int, polls: bool) -> int:
    """Do one entry, parking until `deadline` if none is ready. Return the verdict."""
    polled, tries = UNDECIDED, 0
    if deadline and polls:
        if count == 1 and entries.wanted == 1 and entries.side.ring.meeting:
            if meet(me, entries, entries.side.ring.meeting):
                return entries  # type: ignore[return-value]
            tries = PATIENCE
        polled = poll(me, entries, count, deadline)
        if polled > 0:
            return polled
    waiter = _new_waiter()
    waiter.thread = me
    verdict = attempt_or_enqueue(me, entries, count, waiter if deadline else NULL)
    if verdict != PENDING:
        return verdict
    if not deadline:
        return TIMED_OUT
    if polled == UNDECIDED:
        spin_until_done(me, waiter, tries, deadline)
    store(me.parked_on, entries.side)
    verdict = await_verdict(me, waiter, deadline)
    store(me.parked_on, NULL)
    withdraw(me, entries, count, verdict)
    return verdict
