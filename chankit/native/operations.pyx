# cython: language_level=3, auto_pickle=False, binding=False, freethreading_compatible=True
# cython: boundscheck=False, wraparound=False, cdivision=True, autotestdict=False
"""Every operation on a compiled channel's memory. `docs/architecture.md` gives the tour.

Each part uses only those above it. Each entry point below takes and releases the locks that it
needs. Python therefore never holds one, and neither the GIL, a signal handler nor a finalizer can
hold up compiled code that shares the channel.
"""

from cpython.object cimport PyObject
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

cimport chankit._core.parts.system as system
cimport chankit.native.parts.machine as machine
from chankit._core.parts.system cimport Semaphore, load, nanoseconds, pause, store, swap, swap_if
from chankit.native.parts.machine cimport NEVER, prefetch, prefetch_to_read

include "parts/layout.pyx"
include "parts/interruption.pyx"
include "parts/parking.pyx"
include "parts/meeting.pyx"
include "parts/ring.pyx"
include "parts/waiting.pyx"
include "parts/calls.pyx"

# What users' compiled functions call, by name. Each takes words, and returns one.
LINKED = {
    "perform": <size_t>perform_one,
    "note_failure": <size_t>note_failure,
    "close": <size_t>close_end,
    "size": <size_t>count_items,
}

# The rest is for Python, which gives each struct by its address. `me` is its thread's state.


def set_reviewer(function):
    """Name the function by which compiled code consults Python. It is kept for good."""
    global reviewer
    reviewer = <PyObject *>function
    machine.keep_object(reviewer)


def adopt(size_t me):
    """Make `me` the calling thread's state."""
    cdef Thread *thread = <Thread *>me
    if not thread.gate:
        thread.gate = system.new_semaphore()
        if not thread.gate:
            raise MemoryError
        system.acquire(thread.gate, 0, False)
    thread.python_state = machine.attached_state()
    machine.own_state = thread


def disown(size_t me):
    """Leave the calling thread with no state, if `me` is its state."""
    if machine.own_state == <void *>me:
        machine.own_state = NULL


def close(size_t end, int64_t state):
    """Close a channel, or one of its several senders. Return whether this closed the channel."""
    return <bint>close_end(<End *>end, state)


def census(size_t me, size_t ring, int64_t limit):
    """The channel at one instant, counting up to `limit` waiters a side."""
    cdef Ring *channel = <Ring *>ring
    lock_both(<Thread *>me, channel)
    cdef int64_t held = length(channel), closed = channel.closed, dropped = channel.dropped
    cdef int64_t senders = count_peers(channel.receivers, limit)
    cdef int64_t receivers = count_peers(channel.senders, limit)
    unlock_both(channel)
    return held, senders, receivers, closed, dropped


def begin(size_t me, size_t entries, int64_t count, size_t waiter, bint mix):
    """`attempt_or_enqueue`. If an entry is done at once, that is the waiter's verdict too."""
    if mix:
        shuffle(<Thread *>me, <Entry *>entries, count)
    cdef int64_t verdict = attempt_each_alone(<Entry *>entries, 1)
    if verdict <= 0:
        verdict = attempt_or_enqueue(<Thread *>me, <Entry *>entries, count, <Waiter *>waiter)
    if waiter and verdict != PENDING:
        store(&(<Waiter *>waiter).verdict, verdict)
        store(&(<Waiter *>waiter).done, True)
    return verdict


def settle(size_t me, size_t waiter, size_t entries, int64_t count):
    """Return the verdict, once its claimant has finished. Then withdraw `count` entries."""
    cdef Thread *thread = <Thread *>me
    cdef Atomic *done = &(<Waiter *>waiter).done
    cdef int64_t verdict = load(&(<Waiter *>waiter).verdict), tries = 0
    if verdict != PENDING and not load(done):
        wake_claimed(thread)  # We may be a finalizer that interrupted the claimant itself.
        with nogil:
            while not load(done):
                back_off(thread, tries)
                tries += 1
    withdraw(thread, <Entry *>entries, count, verdict)
    return verdict


def doze(size_t me, size_t waiter, int64_t duration):
    """Wait once, without the GIL, for the waiter's claimant. Return whether it has finished."""
    cdef Atomic *done = &(<Waiter *>waiter).done
    cdef int64_t deadline = deadline_after(duration)
    with nogil:
        spin_until_done(<Thread *>me, <Waiter *>waiter, 0, deadline)
        if not load(done):
            sleep_until(<Thread *>me, deadline)
    return load(done) != 0


def put_back(size_t me, size_t returned):
    """Undo a receive. Return whether all the entries put back before it have been received."""
    cdef Ring *ring = (<Entry *>returned).side.ring
    lock_both(<Thread *>me, ring)
    cdef bint alone = not ring.returned
    give_back(<Thread *>me, <Entry *>returned)
    unlock_both(ring)
    wake_claimed(<Thread *>me)
    return alone


def rouse(size_t thread, bint alert):
    """Wake a thread. With `alert`, its compiled code asks Python whether it is cancelled."""
    if alert:
        swap(&(<Thread *>thread).alert, True)
    unpark(<Thread *>thread)


def take_woken(size_t bell):
    """Empty the bell's stack of waiters, and return its top."""
    return swap(&(<Bell *>bell).woken, 0)
