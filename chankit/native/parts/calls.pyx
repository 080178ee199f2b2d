# What users' compiled functions call. They may or may not hold the GIL.


cdef int64_t keep_trying(
    Thread *me, Entry *entries, int64_t count, int64_t timeout, bint biased
) noexcept nogil:
    """`perform_one`, in every case."""
    cdef int64_t verdict, deadline = deadline_after(timeout)
    cdef Entry *entry
    cdef bint had_gil
    if count > 1 and not biased:
        shuffle(me, entries, count)
    while not interrupted(me):
        # A busy lock counts as "not ready" here, which a biased select cannot allow.
        verdict = attempt_each_alone(entries, min(count, 1) if biased else count)
        if verdict <= 0:
            had_gil = let_go_of_gil(me)  # The caller may have forgotten nogil=True.
            verdict = wait_for_one(me, entries, count, deadline, verdict == PENDING and not biased)
            if had_gil:
                machine.attach(me.python_state)
        if verdict < 0:
            return verdict
        entry = <Entry *>verdict
        if entry.closed:
            if entry.side.ring.closed == CLOSED and me.known_closed != entry.side.ring:
                # A cancellation reaches its tasks one by one, and the first may have closed this
                # channel on its way out. That is not the end of the stream.
                consult_python(me)
                if interrupted(me):
                    break
                me.known_closed = entry.side.ring
            return verdict
        if entry.moved == entry.wanted or not entry.side.sends:
            return verdict
    return INTERRUPTED


cdef int64_t perform_one(
    Entry *entries, int64_t count, int64_t timeout, int64_t biased
) noexcept nogil:
    """Do one of the entries. Return it, or why the call fails.

    A send of several items goes on until all have gone.
    """
    cdef Thread *me = this_thread()
    if count == 1 and entries.wanted == 1 and entries.side.ring.capacity and not interrupted(me):
        if move_known(entries):  # The commonest call pays for nothing else.
            return <int64_t>entries
    return keep_trying(me, entries, count, timeout, biased)


cdef int64_t note_failure(Entry *entry, int64_t verdict, int64_t sent) noexcept nogil:
    """Tell Python why the caller is about to raise. A select raises only if it is interrupted."""
    cdef Thread *me = this_thread()
    if me.error:  # Python will raise that instead.
        me.sent_before_error = sent
    else:
        me.failure = me.failure.next
        me.failure.verdict, me.failure.sent = MET_CLOSE if verdict > 0 else verdict, sent
        if verdict != INTERRUPTED:
            me.failure.ring = entry.side.ring
    return 0


cdef int64_t close_end(End *end, int64_t state) noexcept nogil:
    """Close a channel, or one of its several senders. Return whether this closed the channel."""
    cdef Thread *me = this_thread()
    cdef Ring *ring = <Ring *>load(&end.ring)
    lock_both(me, ring)
    cdef bint closes = <Ring *>load(&end.ring) == ring and not ring.closed
    if closes and end.siblings and state == CLOSED:
        end.siblings.still_open -= 1
        if end.siblings.still_open:
            closes = False
            store(&end.ring, <int64_t>end.siblings.stand_in)
    if closes:
        shut(me, ring, state)
    unlock_both(ring)
    # Else two threads could each close a channel, miss the other's bar, and send on that channel.
    machine.fence()
    wake_claimed(me)
    return closes


cdef int64_t count_items(Ring *ring) noexcept nogil:
    lock_both(this_thread(), ring)
    cdef int64_t held = length(ring)
    unlock_both(ring)
    return held
