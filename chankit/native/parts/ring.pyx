# The buffer and the wait queues of one channel.
#
# Senders share one lock and receivers another, so while nobody is parked a send and a receive run
# side by side, and meet only in the two counts. Whatever involves a parked operation, or the close,
# takes both locks, and is then Go's algorithm. With both locks held:
#
# - no live receiver is parked unless the buffer is empty,
# - no live sender is parked unless the buffer is full and drops nothing, and
# - nobody is parked once the channel is closed.
#
# `protocol.pml` is a model of this file and `waiting.pyx`, for a channel that drops nothing, and
# without the shortcut of `meeting.pyx`.

cdef enum:
    # How an attempt under one lock ends.
    MOVED = 0
    NOT_READY = 1
    NEEDS_BOTH_LOCKS = 2

    # In bytes.
    LINE = 64
    BULK = 256
    LARGEST_PREFETCH = 4096


cdef void lock(Thread *me, Side *side) noexcept nogil:
    """Take one side's lock. It is held so briefly that nobody is woken when it is released."""
    cdef int64_t tries = 0
    while swap(&side.lock, 1):
        back_off(me, tries)
        tries += 1


cdef void lock_both(Thread *me, Ring *ring) noexcept nogil:
    prefetch(ring.receivers)
    lock(me, ring.senders)
    lock(me, ring.receivers)


cdef void unlock_both(Ring *ring) noexcept nogil:
    cdef bint queued
    if ring.meeting:
        queued = ring.senders.first_peer != NULL or ring.receivers.first_peer != NULL
        store(&ring.meeting.barred, queued or ring.returned != NULL or ring.closed != OPEN)
    store(&ring.receivers.lock, 0)
    store(&ring.senders.lock, 0)


cdef int64_t length(Ring *ring) noexcept nogil:
    """The number of items held, put-back ones included. Needs both locks."""
    cdef int64_t returned = ring.capacity - ring.senders.lead
    return load(&ring.senders.count) - load(&ring.receivers.count) + returned


cdef int64_t available(Side *side, int64_t wanted) noexcept nogil:
    """How many of `wanted` items the buffer can take from this side, or give. Needs its lock."""
    cdef int64_t count = load(&side.count)
    if side.limit - count < wanted:
        side.limit = load(&side.other.count) + side.lead
    return min(wanted, side.limit - count)


cdef inline void move_one(Side *side, char *item) noexcept nogil:
    """Copy an item into this side's next slot, or out of it. Needs its lock, and the slot."""
    cdef Ring *ring = side.ring
    cdef char *slot = side.cursor
    cdef int64_t size = ring.item_size
    copy(slot if side.sends else item, item if side.sends else slot, size)
    side.cursor = ring.start if slot + size == ring.end else slot + size
    store(&side.count, load(&side.count) + 1)


cdef inline bint transfer(Entry *entry) noexcept nogil:
    """Copy what can be copied between the entry and the buffer. Needs the entry's side's lock."""
    cdef int64_t size
    cdef char *slot
    cdef Side *side = entry.side
    cdef int64_t count = available(side, entry.wanted - entry.moved)
    if count <= 0:
        return False
    cdef Ring *ring = side.ring
    cdef char *items = entry.items + entry.moved * ring.item_size
    cdef int64_t left = count * ring.item_size
    while left:
        slot = side.cursor
        size = min(left, ring.end - slot)
        copy(slot if side.sends else items, items if side.sends else slot, size)
        side.cursor = ring.start if slot + size == ring.end else slot + size
        items += size
        left -= size
    entry.moved += count
    store(&side.count, load(&side.count) + count)  # This gives the slots to the other side.
    return True


cdef void prefetch_slots(Side *side, int64_t wanted) noexcept nogil:
    """Start to fetch this side's next slots, but none that may still be the peer's."""
    cdef Ring *ring = side.ring
    cdef char *slot = side.cursor
    for _ in range(min(available(side, wanted) * ring.item_size, LARGEST_PREFETCH) // LINE):
        if side.sends:
            prefetch(slot)
        else:
            prefetch_to_read(slot)
        slot = slot + LINE if slot + LINE < ring.end else ring.start


cdef bint transfer_in_bulk(Entry *entry) noexcept nogil:
    """`transfer`, fetching the slots all at once, and then the next ones while the caller works."""
    prefetch_slots(entry.side, entry.wanted - entry.moved)
    if not transfer(entry):
        return False
    prefetch_slots(entry.side, entry.wanted)
    return True


cdef inline bint needs_both_locks(Side *side) noexcept nogil:
    return side.first_peer != NULL or side.ring.closed != OPEN or side.ring.returned != NULL


cdef inline bint move_known(Entry *entry) noexcept nogil:
    """Move the entry's one item, if its side's lock is free and it already knows of a slot."""
    cdef Side *side = entry.side
    if swap(&side.lock, 1):
        return False
    cdef bint moves = load(&side.count) < side.limit and not needs_both_locks(side)
    if moves:
        move_one(side, entry.items)
        entry.moved = 1
    store(&side.lock, 0)
    return moves


cdef inline int64_t attempt_alone(Entry *entry) noexcept nogil:
    """Try the entry at the meeting place, or under its own side's lock if that is free."""
    cdef int64_t outcome
    cdef Side *side = entry.side
    if not side.ring.capacity:
        place = side.ring.meeting
        if place and is_open(place):
            return MOVED if visit(entry, place) else NOT_READY
        prefetch(side.other)
    if swap(&side.lock, 1):
        return NOT_READY
    if needs_both_locks(side):
        outcome = NEEDS_BOTH_LOCKS
    elif entry.wanted * side.ring.item_size >= BULK:
        outcome = MOVED if transfer_in_bulk(entry) else NOT_READY
    else:
        outcome = MOVED if transfer(entry) else NOT_READY
    store(&side.lock, 0)
    if outcome == NOT_READY and side.sends and side.ring.overflow != BLOCK:
        return NEEDS_BOTH_LOCKS
    return outcome


# All that follows needs both locks.


cdef void enqueue(Entry *entry, Waiter *waiter) noexcept nogil:
    cdef Side *queue = entry.side.other
    entry.waiter, entry.previous, entry.next = waiter, queue.last_peer, NULL
    if queue.last_peer:
        queue.last_peer.next = entry
    else:
        queue.first_peer = entry
    queue.last_peer = entry
    if queue.ring.meeting:  # Now, since a select is seen to wait once it unlocks its first channel.
        store(&queue.ring.meeting.barred, 1)


cdef void dequeue(Entry *entry) noexcept nogil:
    cdef Side *queue = entry.side.other
    if entry.previous:
        entry.previous.next = entry.next
    else:
        queue.first_peer = entry.next
    if entry.next:
        entry.next.previous = entry.previous
    else:
        queue.last_peer = entry.previous
    entry.waiter = NULL


cdef Entry *claim_peer(Thread *me, Side *side) noexcept nogil:
    """Claim the oldest live operation that waits for this side, if any. It must be completed."""
    cdef Waiter *waiter
    cdef Entry *peer = side.first_peer
    while peer:
        waiter = peer.waiter
        prefetch(waiter)
        prefetch(peer.items)
        dequeue(peer)
        if swap_if(&waiter.verdict, PENDING, <int64_t>peer):
            waiter.next, me.woken = me.woken, waiter
            side.claims += 1
            peer.ticket = side.claims
            break
        peer = side.first_peer
    return peer


cdef void serve_peers(Thread *me, Side *side) noexcept nogil:
    """Complete the operations that wait for this side, for as long as the buffer allows."""
    cdef Entry *peer
    while side.first_peer and available(side.other, 1) > 0:
        peer = claim_peer(me, side)
        if peer:
            transfer(peer)


cdef void hand_over(Entry *sender, Entry *receiver) noexcept nogil:
    """Copy items from one operation to the other, past the buffer."""
    cdef int64_t size = sender.side.ring.item_size
    cdef int64_t count = min(sender.wanted - sender.moved, receiver.wanted - receiver.moved)
    copy(receiver.items + receiver.moved * size, sender.items + sender.moved * size, count * size)
    sender.moved += count
    receiver.moved += count


cdef void drop_returned_for(Entry *sender) noexcept nogil:
    """Discard the first item that was put back, and take one of the sender's in its stead.

    The buffer may have no slot for that one, so the freed entry goes to the end of the put-back
    ones, and holds the item that comes after them.
    """
    cdef Ring *ring = sender.side.ring
    cdef Entry *freed = ring.returned
    cdef Entry *last = freed
    cdef char *item = sender.items + sender.moved * ring.item_size
    while last.next:
        last = last.next
    last.next = freed
    ring.returned = freed.next
    freed.next, freed.ticket = NULL, NEVER
    if load(&ring.senders.count) == load(&ring.receivers.count):
        copy(freed.items, item, ring.item_size)
    else:
        move_one(ring.receivers, freed.items)
        move_one(ring.senders, item)
    sender.moved += 1


cdef void drop_for(Entry *sender) noexcept nogil:
    """The buffer is full. Discard the rest of the sender's items, or some of the oldest."""
    cdef int64_t offset
    cdef Ring *ring = sender.side.ring
    cdef Side *receivers = ring.receivers
    cdef int64_t count = sender.wanted - sender.moved
    if ring.overflow == DROP_NEWEST:
        sender.moved += count
    elif ring.returned:
        drop_returned_for(sender)
        count = 1
    else:
        count = min(count, ring.capacity)
        offset = receivers.cursor - ring.start + count * ring.item_size
        receivers.cursor = ring.start + offset % (ring.end - ring.start)
        store(&receivers.count, load(&receivers.count) + count)
    ring.dropped += count


cdef bint attempt(Thread *me, Entry *entry) noexcept nogil:
    """Move what can be moved now. False means that the entry would have to wait."""
    cdef Entry *peer
    cdef Entry *returned
    cdef Side *side = entry.side
    cdef int64_t before = entry.moved
    cdef Ring *ring = side.ring
    while entry.moved < entry.wanted and not (side.sends and ring.closed):
        if length(ring) == 0 and side.first_peer:
            peer = claim_peer(me, side)
            if peer:
                hand_over(entry if side.sends else peer, peer if side.sends else entry)
        elif ring.returned and not side.sends:
            returned = ring.returned
            ring.returned = returned.next
            ring.senders.lead += 1
            hand_over(returned, entry)
            serve_peers(me, side)
        elif transfer(entry):
            serve_peers(me, side)
        elif side.sends and ring.overflow != BLOCK:
            drop_for(entry)
        else:
            break
    if entry.moved == before and ring.closed:
        entry.closed = 1
    return entry.moved > before or entry.closed != 0


cdef void give_back(Thread *me, Entry *returned) noexcept nogil:
    """Hand an item to the oldest parked receiver, else keep it in front, beyond the capacity."""
    cdef Side *senders = returned.side
    cdef Entry *peer = claim_peer(me, senders)
    if peer:
        hand_over(returned, peer)
        peer.ticket = returned.ticket
        return
    cdef Ring *ring = senders.ring
    cdef Entry *link = ring.returned
    if not link or returned.ticket < link.ticket:
        returned.next, ring.returned = link, returned
    else:
        while link.next and link.next.ticket <= returned.ticket:
            link = link.next
        returned.next, link.next = link.next, returned
    senders.lead -= 1
    senders.limit -= 1


cdef int64_t count_peers(Side *side, int64_t limit) noexcept nogil:
    """How many live operations wait for this side, up to `limit`."""
    cdef int64_t count = 0
    cdef Entry *peer = side.first_peer
    while peer and count < limit:
        count += load(&peer.waiter.verdict) == PENDING
        peer = peer.next
    return count


cdef void dismiss_peers(Thread *me, Side *side) noexcept nogil:
    cdef Entry *peer
    while side.first_peer:
        peer = claim_peer(me, side)
        if peer:
            peer.closed = True


cdef void shut(Thread *me, Ring *ring, int64_t state) noexcept nogil:
    """Close the channel, and end every parked operation."""
    ring.closed = state
    dismiss_peers(me, ring.senders)
    dismiss_peers(me, ring.receivers)
