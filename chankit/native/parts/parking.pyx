# How a thread waits: it spins, then offers its core to others, then sleeps.
#
# A wake-up is only a hint. It is remembered if it comes before the sleep, and it may be meant for
# an earlier wait, so every sleeper looks at its own condition again. `parking.pml` is its model.

# Times are in nanoseconds, or `NEVER`.
cdef int64_t LONGEST_SLEEP = 3_600_000_000_000

cdef enum:
    NAP = 50_000
    LONG_SLEEP = 500_000
    QUICK_YIELD = 2_000
    LONG_YIELD = 1_000_000

    PAUSES = 128
    YIELDS = 64


cdef inline bint let_go_of_gil(Thread *me) noexcept nogil:
    """Release the GIL if the caller holds it, and say whether it did."""
    cdef bint held = machine.attached_state() == me.python_state
    if held:
        machine.detach()
    return held


cdef inline int64_t deadline_after(int64_t duration) noexcept nogil:
    """The clock's reading after `duration`. The usual two, 0 and NEVER, stay as they are."""
    return duration if duration == 0 or duration == NEVER else nanoseconds() + duration


cdef void park(Thread *me, int64_t duration) noexcept nogil:
    """Sleep until `unpark`, a signal or the end of `duration`."""
    cdef bint opened
    if swap_if(&me.parker, AWAKE, ASLEEP):
        opened = system.acquire(me.gate, duration // 1000 + 1, True) == system.ACQUIRED
        if not opened and not swap_if(&me.parker, ASLEEP, AWAKE):
            # A waker saw us asleep and is about to open the gate. Shut it again.
            system.acquire(me.gate, -1, False)
    swap(&me.parker, AWAKE)  # Not a store: it must acquire from a waker that it overwrites.


cdef void unpark(Thread *thread) noexcept nogil:
    """End the thread's current sleep, or else its next."""
    if swap(&thread.parker, NOTIFIED) == ASLEEP:
        system.release(thread.gate)


cdef bint linger(Thread *me, int64_t tries, int64_t pauses, int64_t deadline) noexcept nogil:
    """Pass a moment without sleeping, after `tries` looks in vain. False means: sleep instead."""
    cdef int64_t start, end
    cdef bint early = tries * pauses < PAUSES
    if early and not me.shares_core:
        for _ in range(pauses):
            pause()
        return True
    # With more threads than cores, the peer may be waiting for this very core, and a yield is
    # much cheaper than a sleep and a wake-up.
    start = nanoseconds()
    if me.idle or tries >= PAUSES // pauses + YIELDS or not me.no_yield_until < start < deadline:
        me.shares_core = False
        return early
    system.yield_core()
    end = nanoseconds()
    me.shares_core = end - start > QUICK_YIELD  # Then a pause may only keep the peer waiting.
    if end - start > LONG_YIELD:
        # Unrelated work took a whole time slice, as it would at each yield. A sleeper, though,
        # gets the core back as soon as it is woken.
        me.no_yield_until = end + 16 * (end - start)
    return True


cdef void back_off(Thread *me, int64_t tries) noexcept nogil:
    """Give another thread time for a few instructions, after which it will wake nobody."""
    if not linger(me, tries, 4, NEVER):
        park(me, NAP)  # It has lost its core.


cdef void spin_until_done(
    Thread *me, Waiter *waiter, int64_t tries, int64_t deadline
) noexcept nogil:
    """Linger until a peer has finished with the waiter, or it is time to sleep."""
    while not load(&waiter.done) and linger(me, tries, 1, deadline):
        tries += 1
    if load(&waiter.done):
        me.idle = False


cdef void sleep_until(Thread *me, int64_t deadline) noexcept nogil:
    """Park once. A signal may go to another thread, so the main one wakes up to look."""
    cdef int64_t start = nanoseconds()
    cdef int64_t longest = <int64_t>SIGNAL_PERIOD if me.watches_signals else LONGEST_SLEEP
    park(me, max(0, min(deadline - start, longest)))
    me.idle = nanoseconds() - start > LONG_SLEEP


cdef int64_t await_verdict(Thread *me, Waiter *waiter, int64_t deadline) noexcept nogil:
    """Sleep until a peer has finished with the waiter, or the thread claims it for itself."""
    cdef int64_t reason
    while not load(&waiter.done):
        me.calls_to_clock = 0
        reason = INTERRUPTED if interrupted(me) else PENDING
        if reason == PENDING and nanoseconds() >= deadline:
            reason = TIMED_OUT
        if reason != PENDING:
            if swap_if(&waiter.verdict, PENDING, reason):
                break
            deadline = NEVER  # A peer won, so the call succeeds. It is about to wake us.
        # A signal handler may have slept too, and used up a wake-up.
        if not load(&waiter.done) and not load(&me.alert):
            sleep_until(me, deadline)
    return load(&waiter.verdict)


cdef void ring_bell(Bell *bell, Waiter *waiter) noexcept nogil:
    waiter.next = NULL
    cdef int64_t top = 0
    while not swap_if(&bell.woken, top, <int64_t>waiter):
        top = load(&bell.woken)
        waiter.next = <Waiter *>top
    if not top:  # Otherwise a byte is already on its way.
        machine.send_byte(bell.socket)


cdef void wake_claimed(Thread *me) noexcept nogil:
    """Wake the waiters that this thread has claimed. Call with no lock held."""
    cdef Waiter *waiter
    cdef Thread *thread
    cdef PyObject *callback
    cdef machine.GilState gil
    # Once its `done` is set, a waiter may be gone.
    while me.woken:
        waiter = me.woken
        me.woken, thread, callback = waiter.next, waiter.thread, waiter.callback
        if thread:
            store(&waiter.done, True)
            unpark(thread)
        elif waiter.bell:
            ring_bell(waiter.bell, waiter)
            store(&waiter.done, True)
        else:
            gil = machine.take_gil()
            machine.keep_object(callback)
            store(&waiter.done, True)
            call_back(me, callback)
            machine.release_object(callback)
            machine.give_gil(gil)
