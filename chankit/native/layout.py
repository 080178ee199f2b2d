"""The memory that Python and compiled code share."""

from __future__ import annotations

import ctypes

from chankit.native.compiler import Atomic, Gap, struct

# A waiter's verdict is one of these, or the address of the entry that a peer completed.
# For a Python waiter it can also be the core's `CLAIMED`.
PENDING, TIMED_OUT, INTERRUPTED = 0, -1, -2

# Why else a compiled call can fail.
MET_CLOSE = -3

# In place of a count of items sent.
NOT_A_BATCH = -1

# The states of `Ring.closed`. The error itself is a Python object, and stays there.
OPEN, CLOSED, CLOSED_WITH_ERROR = 0, 1, 2

# The values of `Ring.overflow`.
BLOCK, DROP_OLDEST, DROP_NEWEST = 0, 1, 2


@struct
class Ring(ctypes.Structure):
    """A channel's buffer. Its fields change only under both of its sides' locks."""

    senders: Side
    receivers: Side
    start: int
    end: int
    item_size: int
    capacity: int
    closed: int
    returned: Entry  # Items that were put back, by ticket. They come before the buffer's.
    meeting: Meeting  # Only if it has no buffer, and its items are small.
    overflow: int
    dropped: int


@struct
class Side(ctypes.Structure):
    """What all the senders of a channel share, or all its receivers."""

    # Guards this side's other fields. Take the senders' before the receivers', and channels in
    # rising order of address. Nothing under it needs the GIL, and nobody is woken under it.
    lock: Atomic
    limit: int  # `count` may rise to this without another look at the other side.
    # How far `count` may exceed the other side's: for receivers, 0; for senders, the capacity
    # less the items that were put back.
    lead: int
    cursor: int  # The address of this side's next slot.
    # The parked operations of the *other* side, oldest first. They are kept here because this is
    # the side that must notice them. They change only under both locks.
    first_peer: Entry
    last_peer: Entry
    claims: int  # How many of them it has claimed.
    sends: int
    other: Side
    ring: Ring
    before_count: Gap  # The other side reads what follows, and would take the lock's line with it.
    count: Atomic  # Items that this side has put into the buffer, or taken out.
    stalls: Atomic  # Changes whenever one of this side's calls finds that it must wait.


@struct
class Meeting(ctypes.Structure):
    """Where two calls can pass an item without the locks."""

    barred: Atomic  # Somebody is parked, an item was put back, or the channel is closed.
    state: Atomic
    item: Atomic  # Its first word. It is copied plainly, by whoever the state allows.
    rest_of_item: Gap


@struct
class End(ctypes.Structure):
    """What compiled code holds: a whole channel, or one of `senders(n)`."""

    ring: Atomic  # Closing one of several senders turns it to the crew's stand-in.
    crew: Crew
    pinned: Atomic  # Compiled code has stored it where Python cannot see how long it is needed.


@struct
class Crew(ctypes.Structure):
    """The ends from one call of `senders(n)`. Guarded by their channel's locks."""

    still_open: int
    stand_in: Ring  # A closed channel.


@struct
class Entry(ctypes.Structure):
    """One send or receive, of one item or of several that lie in a row."""

    side: Side
    items: int
    wanted: int
    key: int
    moved: int
    closed: int  # It ended because the channel is closed.
    ticket: int  # Its place among the claims, which an item that is put back keeps.
    waiter: Waiter  # Set exactly while the entry is in a queue.
    previous: Entry
    next: Entry
    ring_to_lock: int  # Over a call's entries, these are its rings in the order of locking.


@struct
class Waiter(ctypes.Structure):
    """A blocked call. Exactly one of `thread`, `bell` and `callback` says how to wake it."""

    verdict: Atomic
    thread: Thread
    bell: Bell
    callback: int
    next: Waiter  # Links claimed waiters that have yet to be woken.
    before_done: Gap
    done: Atomic  # The peer that claimed it has finished with it and with its entries.
    after_done: Gap


@struct
class Bell(ctypes.Structure):
    """How compiled code wakes the coroutines of one event loop."""

    woken: Atomic  # A stack of waiters.
    socket: int


@struct
class Thread(ctypes.Structure):
    """One thread's state. It is never freed, so a late wake-up is harmless."""

    parker: Atomic
    gate: int  # A CPython lock that is always held, except to pass on one wake-up.
    after_parker: Gap
    alert: Atomic  # `cancelled` may be out of date.
    parked_on: Atomic  # For `dump()`: a side that it is parked on.
    # The rest is used by that thread alone.
    python_state: int
    woken: Waiter  # Waiters that it has claimed, and will wake once it holds no lock.
    random: int
    cancelled: int
    error: int  # What a signal handler raised.
    sent_before_error: int
    watches_signals: int
    calls_to_clock: int
    clock_read: int
    signals_due: int
    no_yield_until: int
    idle: int  # Its last sleep was long, so the next wait probably will be.
    known_closed: Ring  # It has met this channel's close, and was not cancelled then.
    failure: Failure  # The newest that Python has yet to make an exception of.


@struct
class Failure(ctypes.Structure):
    """Why a compiled call is raising.

    Python runs signal handlers before it reads this, and their compiled calls can fail too. So a
    thread has a stack of them. It is a circle, since nobody pops a failure that is swallowed.
    """

    verdict: int
    ring: Ring
    sent: int
    previous: Failure
    next: Failure
