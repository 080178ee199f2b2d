# The memory that Python, this extension and users' compiled code share.
#
# Every field is one word, or a `Gap`. `layout.py` repeats the names for Python, and a test holds
# the two together.

# A word that threads share with no lock. It is read and written only by atomic steps.
ctypedef int64_t Atomic
# A cache line's worth of padding, between words that different cores write.
ctypedef int64_t[8] Gap

cdef enum:
    # A waiter's verdict is one of these, or the address of the entry that a peer completed.
    # For a Python waiter it can also be the core's `CLAIMED`.
    PENDING = 0
    TIMED_OUT = -1
    INTERRUPTED = -2

    MET_CLOSE = -3  # Why else a compiled call can fail.
    NOT_A_BATCH = -1  # In place of a count of items sent.

    # The states of `Ring.closed`. The error itself is a Python object, and stays there.
    OPEN = 0
    CLOSED = 1
    CLOSED_WITH_ERROR = 2

    # The values of `Ring.overflow`.
    BLOCK = 0
    DROP_OLDEST = 1
    DROP_NEWEST = 2

    # The values of `Meeting.state`. The first two are the host's `Side.sends`.
    RECEIVER_WAITS = 0
    SENDER_WAITS = 1
    VACANT = 2
    COPYING = 3
    SERVED = 4

    # The values of `Thread.parker`.
    AWAKE = 0
    ASLEEP = 1
    NOTIFIED = 2

# A channel's buffer. Its fields change only under both of its sides' locks.
cdef struct Ring:
    Side *senders
    Side *receivers
    char *start
    char *end
    int64_t item_size
    int64_t capacity
    int64_t closed
    Entry *returned  # Items that were put back, by ticket. They come before the buffer's.
    Meeting *meeting  # Only if it has no buffer, and its items are small.
    int64_t overflow
    int64_t dropped

# What all the senders of a channel share, or all its receivers.
cdef struct Side:
    # Guards this side's other fields. Take the senders' before the receivers', and channels in
    # rising order of address. Nothing under it needs the GIL, and nobody is woken under it.
    Atomic lock
    int64_t limit  # `count` may rise to this without another look at the other side.
    # How far `count` may exceed the other side's: for receivers, 0; for senders, the capacity
    # less the items that were put back.
    int64_t lead
    char *cursor  # This side's next slot.
    # The parked operations of the *other* side, oldest first. They are kept here because this is
    # the side that must notice them. They change only under both locks.
    Entry *first_peer
    Entry *last_peer
    int64_t claims  # How many of them it has claimed.
    int64_t sends
    Side *other
    Ring *ring
    Gap before_count  # The other side reads what follows, and would take the lock's line with it.
    Atomic count  # Items that this side has put into the buffer, or taken out.
    Atomic stalls  # Changes whenever one of this side's calls finds that it must wait.

# Where two calls can pass an item without the locks.
cdef struct Meeting:
    Atomic barred  # Somebody is parked, an item was put back, or the channel is closed.
    Atomic state
    int64_t item  # Its first word. It is copied plainly, by whoever the state allows.
    Gap rest_of_item

# What compiled code holds: a whole channel, or one of `senders(n)`.
cdef struct End:
    Atomic ring  # Closing one of several senders turns it to their stand-in.
    Siblings *siblings
    Atomic pinned  # Compiled code has stored it where Python cannot see how long it is needed.

# The ends from one call of `senders(n)`. Guarded by their channel's locks.
cdef struct Siblings:
    int64_t still_open
    Ring *stand_in  # A closed channel.

# One send or receive, of one item or of several that lie in a row.
cdef struct Entry:
    Side *side
    char *items
    int64_t wanted
    int64_t key
    int64_t moved
    int64_t closed  # It ended because the channel is closed.
    int64_t ticket  # Its place among the claims, which an item that is put back keeps.
    Waiter *waiter  # Set exactly while the entry is in a queue.
    Entry *previous
    Entry *next
    Ring *ring_to_lock  # Over a call's entries, these are its rings in the order of locking.

# A blocked call. Exactly one of `thread`, `bell` and `callback` says how to wake it.
cdef struct Waiter:
    Atomic verdict
    Thread *thread
    Bell *bell
    PyObject *callback
    Waiter *next  # Links claimed waiters that have yet to be woken.
    Gap before_done
    Atomic done  # The peer that claimed it has finished with it and with its entries.
    Gap after_done

# How compiled code wakes the coroutines of one event loop.
cdef struct Bell:
    Atomic woken  # A stack of waiters.
    int64_t socket

# One thread's state. It is never freed, so a late wake-up is harmless.
cdef struct Thread:
    Atomic parker
    Semaphore gate  # Always held, except to pass on one wake-up.
    Gap after_parker
    Atomic alert  # `cancelled` may be out of date.
    Atomic parked_on  # For `dump()`: a side that it is parked on.
    # The rest is used by that thread alone.
    PyThreadState *python_state
    Waiter *woken  # Waiters that it has claimed, and will wake once it holds no lock.
    uint64_t random
    int64_t cancelled
    PyObject *error  # What a signal handler raised.
    int64_t sent_before_error
    int64_t watches_signals
    int64_t calls_to_clock
    int64_t clock_read
    int64_t signals_due
    int64_t no_yield_until
    int64_t shares_core  # Another thread ran during its last yield.
    int64_t idle  # Its last sleep was long, so the next wait probably will be.
    Ring *known_closed  # It has met this channel's close, and was not cancelled then.
    Failure *failure  # The newest that Python has yet to make an exception of.

# Why a compiled call is raising.
#
# Python runs signal handlers before it reads this, and their compiled calls can fail too. So a
# thread has a stack of them. It is a circle, since nobody pops a failure that is swallowed.
cdef struct Failure:
    int64_t verdict
    Ring *ring
    int64_t sent
    Failure *previous
    Failure *next


cdef inline void copy(void *target, void *source, int64_t size) noexcept nogil:
    if size == 8:  # Each of these is one instruction, in place of a call.
        memcpy(target, source, 8)
    elif size == 4:
        memcpy(target, source, 4)
    else:
        memcpy(target, source, size)
