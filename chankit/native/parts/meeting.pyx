# A shortcut by which a send and a receive meet on an unbuffered channel, with no lock.
#
# A hand-off through the queues moves some seven cache lines between two cores, one after the other.
# Here the state and the item share one line, which goes there and back.
#
# A compiled call that finds nobody waits at the place for a moment, as its host, before it goes on
# to the queues. Any call can be its guest. Both look at `barred` first, so at the later look both
# are under way, and there is no close, waiter or put-back item for them to overtake. A call that
# misses a host has merely come before it.
#
# `meeting.pml` is its model, together with the queues.

cdef enum:
    PATIENCE = 64  # In pauses.


cdef inline bint is_open(Meeting *place) noexcept nogil:
    """Whether calls may meet here. It fetches the line for writing, which is what comes next."""
    prefetch(place)
    return not load(&place.barred)


cdef inline void exchange(Entry *entry, Meeting *place) noexcept nogil:
    """Copy the entry's next item into the place, or out of it."""
    cdef int64_t size = entry.side.ring.item_size
    cdef char *item = entry.items + entry.moved * size
    if entry.side.sends:
        copy(&place.item, item, size)
    else:
        copy(item, &place.item, size)


cdef bint visit(Entry *entry, Meeting *place) noexcept nogil:
    """Move one item, if a peer is waiting at the place, which has just been found open."""
    cdef int64_t peer_waits = RECEIVER_WAITS if entry.side.sends else SENDER_WAITS
    if not swap_if(&place.state, peer_waits, COPYING):
        return False
    exchange(entry, place)
    store(&place.state, SERVED)
    entry.moved += 1
    return True


cdef bint host(Thread *me, Entry *entry, Meeting *place, int64_t tries) noexcept nogil:
    """Wait for a guest, at a place that we have taken. Return whether one came.

    Only a host makes the place vacant again.
    """
    cdef int64_t sends = entry.side.sends
    if sends:
        exchange(entry, place)
    store(&place.state, sends)
    while load(&place.state) != SERVED:
        pause()
        tries += 1
        if not is_open(place) or tries >= PATIENCE:
            if swap_if(&place.state, sends, VACANT):
                return False
            back_off(me, max(0, tries - PATIENCE))  # A guest is copying.
    if not sends:
        exchange(entry, place)
    store(&place.state, VACANT)
    entry.moved += 1
    return True


cdef bint meet(Thread *me, Entry *entry, Meeting *place) noexcept nogil:
    """Move one item, as guest or as host, if a peer comes within a moment."""
    cdef int64_t tries
    for tries in range(PATIENCE):
        if not is_open(place) or load(&place.state) == entry.side.sends:
            break
        if visit(entry, place):
            return True
        if swap_if(&place.state, VACANT, COPYING):
            return host(me, entry, place, tries)
        pause()
    return False
