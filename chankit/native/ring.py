"""The buffer and the wait queues of one channel.

Senders share one lock and receivers another, so while nobody is parked a send and a receive run
side by side, and meet only in the two counts. Whatever involves a parked operation, or the close,
takes both locks, and is then Go's algorithm. With both locks held:

- no live receiver is parked unless the buffer is empty,
- no live sender is parked unless the buffer is full and drops nothing, and
- nobody is parked once the channel is closed.

`protocol.pml` is a model of this file and `waiting.py`, for a channel that drops nothing, and
without the shortcut of `meeting.py`.
"""

from __future__ import annotations

from chankit.native.atomics import load, prefetch, prefetch_to_read, store, swap, swap_if
from chankit.native.compiler import NULL, inlined, routine
from chankit.native.layout import BLOCK, DROP_NEWEST, PENDING, Entry, Ring, Side, Thread, Waiter
from chankit.native.meeting import is_open, visit
from chankit.native.parking import back_off
from chankit.native.system import copy

MOVED, BLOCKED, NEEDS_BOTH_LOCKS = 0, 1, 2

# In bytes.
_LINE, _BULK, _LARGEST_PREFETCH = 64, 256, 4096


@routine
def lock(me: Thread, side: Side) -> None:
    """Take one side's lock. It is held so briefly that nobody is woken when it is released."""
    tries = 0
    while swap(side.lock, 1):
        back_off(me, tries)
        tries += 1


@routine
def lock_both(me: Thread, ring: Ring) -> None:
    prefetch(ring.receivers)
    lock(me, ring.senders)
    lock(me, ring.receivers)


@routine
def unlock_both(ring: Ring) -> None:
    if ring.meeting:
        queued = ring.senders.first_peer or ring.receivers.first_peer or ring.returned
        store(ring.meeting.barred, 1 if queued or ring.closed else 0)
    store(ring.receivers.lock, 0)
    store(ring.senders.lock, 0)


@routine
def length(ring: Ring) -> int:
    """The number of items held, put-back ones included. Needs both locks."""
    returned = ring.capacity - ring.senders.lead
    return load(ring.senders.count) - load(ring.receivers.count) + returned


@routine
def available(side: Side, wanted: int) -> int:
    """How many of `wanted` items the buffer can take from this side, or give. Needs its lock."""
    count = load(side.count)
    if side.limit - count < wanted:
        side.limit = load(side.other.count) + side.lead
    return min(wanted, side.limit - count)


@inlined
def transfer(entry: Entry) -> bool:
    """Copy what can be copied between the entry and the buffer. Needs the entry's side's lock."""
    side = entry.side
    count = available(side, entry.wanted - entry.moved)
    if count <= 0:
        return False
    ring = side.ring
    items, left = entry.items + entry.moved * ring.item_size, count * ring.item_size
    while left:
        slot = side.cursor
        size = min(left, ring.end - slot)
        copy(slot if side.sends else items, items if side.sends else slot, size)
        side.cursor = ring.start if slot + size == ring.end else slot + size
        items += size
        left -= size
    entry.moved += count
    store(side.count, load(side.count) + count)  # This gives the slots to the other side.
    return True


@routine
def prefetch_slots(side: Side, wanted: int) -> None:
    """Start to fetch this side's next slots, but none that may still be the peer's."""
    ring, slot = side.ring, side.cursor
    for _ in range(min(available(side, wanted) * ring.item_size, _LARGEST_PREFETCH) // _LINE):
        if side.sends:
            prefetch(slot)
        else:
            prefetch_to_read(slot)
        slot = slot + _LINE if slot + _LINE < ring.end else ring.start


@routine
def transfer_in_bulk(entry: Entry) -> bool:
    """`transfer`, fetching the slots all at once, and then the next ones while the caller works."""
    prefetch_slots(entry.side, entry.wanted - entry.moved)
    if not transfer(entry):
        return False
    prefetch_slots(entry.side, entry.wanted)
    return True


@inlined
def attempt_alone(entry: Entry) -> int:
    """Try the entry at the meeting place, or under its own side's lock if that is free."""
    side = entry.side
    if not side.ring.capacity:
        place = side.ring.meeting
        if place and is_open(place):
            return MOVED if visit(entry, place) else BLOCKED
        prefetch(side.other)
    if swap(side.lock, 1):
        return BLOCKED
    if side.first_peer or side.ring.closed or side.ring.returned:
        outcome = NEEDS_BOTH_LOCKS
    elif entry.wanted * side.ring.item_size >= _BULK:
        outcome = MOVED if transfer_in_bulk(entry) else BLOCKED
    else:
        outcome = MOVED if transfer(entry) else BLOCKED
    store(side.lock, 0)
    if outcome == BLOCKED and side.sends and side.ring.overflow != BLOCK:
        return NEEDS_BOTH_LOCKS
    return outcome


# All that follows needs both locks.


@routine
def enqueue(entry: Entry, waiter: Waiter) -> None:
    queue = entry.side.other
    entry.waiter, entry.previous, entry.next = waiter, queue.last_peer, NULL
    if queue.last_peer:
        queue.last_peer.next = entry
    else:
        queue.first_peer = entry
    queue.last_peer = entry
    if queue.ring.meeting:  # Now, since a select is seen to wait once it unlocks its first channel.
        store(queue.ring.meeting.barred, 1)


@routine
def dequeue(entry: Entry) -> None:
    queue = entry.side.other
    if entry.previous:
        entry.previous.next = entry.next
    else:
        queue.first_peer = entry.next
    if entry.next:
        entry.next.previous = entry.previous
    else:
        queue.last_peer = entry.previous
    entry.waiter = NULL


@routine
def claim_peer(me: Thread, side: Side) -> Entry:
    """Claim the oldest live operation that waits for this side, if any. It must be completed."""
    peer = side.first_peer
    while peer:
        waiter = peer.waiter
        prefetch(waiter)
        prefetch(peer.items)
        dequeue(peer)
        if swap_if(waiter.verdict, PENDING, peer):
            waiter.next, me.woken = me.woken, waiter
            peer.ticket = side.claims = side.claims + 1
            break
        peer = side.first_peer
    return peer


@routine
def serve_peers(me: Thread, side: Side) -> None:
    """Complete the operations that wait for this side, for as long as the buffer allows."""
    while side.first_peer and available(side.other, 1) > 0:
        peer = claim_peer(me, side)
        if peer:
            transfer(peer)


@routine
def hand_over(sender: Entry, receiver: Entry) -> None:
    """Copy items from one operation to the other, past the buffer."""
    size = sender.side.ring.item_size
    count = min(sender.wanted - sender.moved, receiver.wanted - receiver.moved)
    copy(receiver.items + receiver.moved * size, sender.items + sender.moved * size, count * size)
    sender.moved += count
    receiver.moved += count


@routine
def drop_for(sender: Entry) -> None:
    """The buffer is full. Discard the rest of the sender's items, or some of the oldest."""
    ring, count = sender.side.ring, sender.wanted - sender.moved
    if ring.overflow == DROP_NEWEST:
        sender.moved += count
    elif ring.returned:
        ring.returned, count = ring.returned.next, 1
        ring.senders.lead += 1
    else:
        receivers, count = ring.receivers, min(count, ring.capacity)
        offset = receivers.cursor - ring.start + count * ring.item_size
        receivers.cursor = ring.start + offset % (ring.end - ring.start)
        store(receivers.count, load(receivers.count) + count)
    ring.dropped += count


@routine
def attempt(me: Thread, entry: Entry) -> bool:
    """Move what can be moved now. False means that the entry would have to wait."""
    side, before = entry.side, entry.moved
    ring = side.ring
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


@routine
def give_back(me: Thread, returned: Entry) -> None:
    """Hand an item to the oldest parked receiver, else keep it in front, beyond the capacity."""
    senders = returned.side
    peer = claim_peer(me, senders)
    if peer:
        hand_over(returned, peer)
        peer.ticket = returned.ticket
        return
    ring = senders.ring
    link = ring.returned
    if not link or returned.ticket < link.ticket:
        returned.next, ring.returned = link, returned
    else:
        while link.next and link.next.ticket <= returned.ticket:
            link = link.next
        returned.next, link.next = link.next, returned
    senders.lead -= 1
    senders.limit -= 1


@routine
def count_peers(side: Side, limit: int) -> int:
    """How many live operations wait for this side, up to `limit`."""
    count, peer = 0, side.first_peer
    while peer and count < limit:
        count += load(peer.waiter.verdict) == PENDING
        peer = peer.next
    return count


@routine
def shut(me: Thread, ring: Ring, state: int) -> None:
    """Close the channel, and end every parked operation."""
    ring.closed = state
    for side in ring.senders, ring.receivers:
        while side.first_peer:
            peer = claim_peer(me, side)
            if peer:
                peer.closed = 1
