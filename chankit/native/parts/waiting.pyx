# The life of a call that may wait. A send or a receive is a select with one case.

cdef enum:
    # From `attempt_each_alone`: only with both locks can the first ready case be done.
    UNDECIDED = -100


cdef void shuffle(Thread *me, Entry *entries, int64_t count) noexcept nogil:
    """Put a select's cases in a random order, so that the first ready one is a uniform choice."""
    cdef int64_t index
    cdef Entry *a
    cdef Entry *b
    for index in range(1, count):
        me.random = me.random * 6364136223846793005ULL + 1442695040888963407ULL  # Knuth's MMIX
        a = &entries[index]
        b = &entries[(me.random >> 33) * (index + 1) >> 31]
        a.side, b.side = b.side, a.side
        a.items, b.items = b.items, a.items
        a.key, b.key = b.key, a.key


cdef void sift_down(Entry *entries, int64_t index, int64_t count) noexcept nogil:
    """Restore the heap of the first `count` rings, below `index`."""
    cdef int64_t child
    cdef Entry *upper
    cdef Entry *lower
    while 2 * index + 1 < count:
        child = 2 * index + 1
        if child + 1 < count:
            child += entries[child + 1].ring_to_lock > entries[child].ring_to_lock
        upper, lower = &entries[index], &entries[child]
        if upper.ring_to_lock >= lower.ring_to_lock:
            break
        upper.ring_to_lock, lower.ring_to_lock = lower.ring_to_lock, upper.ring_to_lock
        index = child


cdef void order_rings(Entry *entries, int64_t count) noexcept nogil:
    """Fill `ring_to_lock` with each channel once, by rising address, and NULL for a repeat."""
    cdef int64_t index
    cdef Entry *last
    cdef Ring *greatest
    for index in range(count):
        entries[index].ring_to_lock = entries[index].side.ring
    for index in range(count // 2 - 1, -1, -1):  # A heapsort, which needs no memory.
        sift_down(entries, index, count)
    for index in range(count - 1, 0, -1):
        last = &entries[index]
        greatest, entries.ring_to_lock = entries.ring_to_lock, last.ring_to_lock
        sift_down(entries, 0, index)
        last.ring_to_lock = NULL if greatest == entries.ring_to_lock else greatest


cdef inline int64_t attempt_each_alone(Entry *entries, int64_t count) noexcept nogil:
    """Return the first entry that moves without both locks, PENDING or UNDECIDED."""
    cdef int64_t index, outcome
    for index in range(count):
        outcome = attempt_alone(&entries[index])
        if outcome != NOT_READY:
            return <int64_t>&entries[index] if outcome == MOVED else UNDECIDED
    return PENDING


cdef int64_t poll(Thread *me, Entry *entries, int64_t count, int64_t deadline) noexcept nogil:
    """Retry buffered cases for a moment, since a peer that is running will soon make one ready."""
    cdef int64_t index, stalls, no_yield_until
    cdef Side *side
    cdef int64_t capacity = 0
    for index in range(count):
        side = entries[index].side
        capacity = max(capacity, side.ring.capacity)
        if side.ring.capacity:
            store(&side.stalls, load(&side.stalls) + 1)
    if capacity == 0:
        return UNDECIDED  # Two sides that both polled would never meet.
    # Each look takes a cache line from the peer, so give it time to move a run of items. Batches
    # fill or drain the buffer much sooner.
    cdef int64_t pauses = min(1 + capacity // 8, 64 if entries.wanted == 1 else 16)
    cdef int64_t tries = 0, verdict = PENDING
    cdef Side *peers = entries.side.other
    while verdict == PENDING:
        stalls, no_yield_until = load(&peers.stalls), me.no_yield_until
        if not linger(me, tries, pauses, deadline):
            break
        if me.no_yield_until != no_yield_until and load(&peers.stalls) == stalls:
            me.no_yield_until = no_yield_until  # We were long gone, but nobody missed us.
        verdict = attempt_each_alone(entries, count)
        tries += 1
    return verdict


cdef int64_t attempt_or_enqueue(
    Thread *me, Entry *entries, int64_t count, Waiter *waiter
) noexcept nogil:
    """At one instant, do the first ready entry and return it, or else queue all for `waiter`."""
    cdef int64_t index
    order_rings(entries, count)
    for index in range(count):
        if entries[index].ring_to_lock:
            lock_both(me, entries[index].ring_to_lock)
    cdef int64_t verdict = PENDING
    for index in range(count):
        if attempt(me, &entries[index]):
            verdict = <int64_t>&entries[index]
            break
    if waiter and verdict == PENDING:
        for index in range(count):
            enqueue(&entries[index], waiter)
    for index in range(count):
        if entries[index].ring_to_lock:
            unlock_both(entries[index].ring_to_lock)
    wake_claimed(me)
    return verdict


cdef void withdraw(Thread *me, Entry *entries, int64_t count, int64_t verdict) noexcept nogil:
    """Take a decided waiter's entries out of their queues. The winning one is out already."""
    cdef int64_t index
    cdef Entry *entry
    for index in range(count):
        entry = &entries[index]
        if <int64_t>entry != verdict:
            lock_both(me, entry.side.ring)
            if entry.waiter:
                dequeue(entry)
            unlock_both(entry.side.ring)


cdef int64_t wait_for_one(
    Thread *me, Entry *entries, int64_t count, int64_t deadline, bint polls
) noexcept nogil:
    """Do one entry, parking until `deadline` if none is ready. Return the verdict."""
    cdef int64_t verdict, polled = UNDECIDED, tries = 0
    cdef Waiter waiter
    if deadline and polls:
        if count == 1 and entries.wanted == 1 and entries.side.ring.meeting and not me.shares_core:
            if meet(me, entries, entries.side.ring.meeting):
                return <int64_t>entries
            tries = PATIENCE
        polled = poll(me, entries, count, deadline)
        if polled > 0:
            return polled
    waiter.verdict, waiter.done, waiter.thread = PENDING, False, me
    waiter.bell, waiter.callback = NULL, NULL
    verdict = attempt_or_enqueue(me, entries, count, &waiter if deadline else NULL)
    if verdict != PENDING:
        return verdict
    if not deadline:
        return TIMED_OUT
    if polled == UNDECIDED:
        spin_until_done(me, &waiter, tries, deadline)
    store(&me.parked_on, <int64_t>entries.side)
    verdict = await_verdict(me, &waiter, deadline)
    store(&me.parked_on, 0)
    withdraw(me, entries, count, verdict)
    return verdict
