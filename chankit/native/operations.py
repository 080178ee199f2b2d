"""The core's entry points. Importing this module compiles them, or loads them from the cache.

Each takes and releases the locks that it needs. Python therefore never holds one, and neither
the GIL, a signal handler nor a finalizer can hold up compiled code that shares the channel.
"""

from __future__ import annotations

from chankit.native import system
from chankit.native.atomics import fence, load, store, swap
from chankit.native.compiler import NULL, exported, linked, routine, view
from chankit.native.layout import (
    CLOSED,
    INTERRUPTED,
    MET_CLOSE,
    PENDING,
    Bell,
    End,
    Entry,
    Ring,
    Thread,
    Waiter,
)
from chankit.native.parking import (
    back_off,
    consult_python,
    deadline_after,
    interrupted,
    let_go_of_gil,
    sleep_until,
    spin_until_done,
    this_thread,
    unpark,
    wake_claimed,
)
from chankit.native.ring import (
    count_peers,
    give_back,
    length,
    lock_both,
    shut,
    unlock_both,
)
from chankit.native.waiting import attempt_each_alone, attempt_or_enqueue, shuffle, wait, withdraw

# Items held, senders waiting, receivers waiting, `Ring.closed` and items dropped.
Census = tuple[int, int, int, int, int]

_as_entry, _as_ring = view(Entry), view(Ring)


@routine
def keep_trying(me: Thread, entries: Entry, count: int, timeout: int, biased: int) -> int:
    """`perform`, in every case."""
    deadline = deadline_after(timeout)
    if count > 1 and not biased:
        shuffle(me, entries, count)
    while not interrupted(me):
        # A busy lock counts as "not ready" here, which a biased select cannot allow.
        verdict = attempt_each_alone(entries, min(count, 1) if biased else count)
        if verdict <= 0:
            had_gil = let_go_of_gil(me)  # The caller may have forgotten nogil=True.
            verdict = wait(me, entries, count, deadline, verdict == PENDING and not biased)
            if had_gil:
                system.attach(me.python_state)
        if verdict < 0:
            return verdict
        entry = _as_entry(verdict)
        if entry.closed:
            ring = entry.side.ring
            if ring.closed == CLOSED and me.known_closed != ring:
                # A cancellation reaches its tasks one by one, and the first may have closed this
                # channel on its way out. That is not the end of the stream.
                consult_python(me)
                if interrupted(me):
                    break
                me.known_closed = ring
            return verdict
        if entry.moved == entry.wanted or not entry.side.sends:
            return verdict
    return INTERRUPTED


@linked
def perform(entries: Entry, count: int, timeout: int, biased: int) -> int:
    """Do one of the entries, as compiled code asks. Return it, or why the call fails.

    A send of several items goes on until all have gone.
    """
    me = this_thread()
    if count == 1 and entries.wanted == 1 and not interrupted(me):
        verdict = attempt_each_alone(entries, 1)  # The commonest call pays for nothing else.
        if verdict > 0:
            return verdict
    return keep_trying(me, entries, count, timeout, biased)


@linked
def note_failure(entry: Entry, verdict: int, sent: int) -> int:
    """Tell Python why the caller is about to raise. A select raises only if it is interrupted."""
    me = this_thread()
    if me.error:  # Python will raise that instead.
        me.sent_before_error = sent
    else:
        failure = me.failure = me.failure.next
        failure.verdict, failure.sent = MET_CLOSE if verdict > 0 else verdict, sent
        if verdict != INTERRUPTED:
            failure.ring = entry.side.ring
    return 0


@linked
def close(end: End, state: int) -> int:
    """Close a channel, or one of its several senders. Return whether this closed the channel."""
    me, crew = this_thread(), end.crew
    ring = _as_ring(load(end.ring))
    lock_both(me, ring)
    closes = _as_ring(load(end.ring)) == ring and not ring.closed
    if closes and crew and state == CLOSED:
        crew.still_open -= 1
        if crew.still_open:
            closes = False
            store(end.ring, crew.stand_in)
    if closes:
        shut(me, ring, state)
    unlock_both(ring)
    # Else two threads could each close a channel, miss the other's bar, and send on that channel.
    fence()
    wake_claimed(me)
    return closes


@linked
def size(ring: Ring) -> int:
    """The number of items held."""
    lock_both(this_thread(), ring)
    held = length(ring)
    unlock_both(ring)
    return held


# The rest is for Python, which passes its thread's state.


@exported
def census(me: Thread, ring: Ring, limit: int) -> Census:
    """The channel at one instant, counting up to `limit` waiters a side."""
    lock_both(me, ring)
    senders, receivers = count_peers(ring.receivers, limit), count_peers(ring.senders, limit)
    counts = length(ring), senders, receivers, ring.closed, ring.dropped
    unlock_both(ring)
    return counts


@exported
def begin(me: Thread, entries: Entry, count: int, waiter: Waiter, mix: bool) -> int:
    """`attempt_or_enqueue`. If an entry is done at once, that is the waiter's verdict too."""
    if mix:
        shuffle(me, entries, count)
    verdict = attempt_each_alone(entries, 1)
    if verdict <= 0:
        verdict = attempt_or_enqueue(me, entries, count, waiter)
    if waiter and verdict != PENDING:
        store(waiter.verdict, verdict)
        store(waiter.done, 1)
    return verdict


@exported
def settle(me: Thread, waiter: Waiter, entries: Entry, count: int) -> int:
    """Return the verdict, once its claimant has finished. Then withdraw `count` entries."""
    verdict = load(waiter.verdict)
    if verdict != PENDING and not load(waiter.done):
        wake_claimed(me)  # We may be a finalizer that interrupted the claimant itself.
        had_gil, tries = let_go_of_gil(me), 0
        while not load(waiter.done):
            back_off(me, tries)
            tries += 1
        if had_gil:
            system.attach(me.python_state)
    withdraw(me, entries, count, verdict)
    return verdict


@exported
def doze(me: Thread, waiter: Waiter, duration: int) -> bool:
    """Wait once, without the GIL, for the waiter's claimant. Return whether it has finished."""
    deadline = deadline_after(duration)
    system.detach()
    spin_until_done(me, waiter, 0, deadline)
    if not load(waiter.done):
        sleep_until(me, deadline)
    system.attach(me.python_state)
    return load(waiter.done) != 0


@exported
def put_back(me: Thread, returned: Entry) -> bool:
    """Undo a receive. Return whether all the entries put back before it have been received."""
    ring = returned.side.ring
    lock_both(me, ring)
    alone = not ring.returned
    give_back(me, returned)
    unlock_both(ring)
    wake_claimed(me)
    return alone


@exported
def rouse(thread: Thread, alert: bool) -> None:
    """Wake a thread. With `alert`, its compiled code asks Python whether it is cancelled."""
    if alert:
        swap(thread.alert, 1)
    unpark(thread)


@exported
def take_woken(bell: Bell) -> int:
    """Empty the bell's stack of waiters, and return its top."""
    return swap(bell.woken, NULL)
