"""A broadcast, and its subscribers' buffers. `tests/channels/model.py` has both in Python.

- The broadcast's monitor guards its subscriptions too. So a send reaches all of them at one
  instant, and a receive costs the same however many there are.
- A subscription is a channel that only its broadcast sends on, and in which no sender waits.
- `holding_up` counts the subscriptions that are full and block. No sender waits while it is 0.
- The broadcast's own buffer holds the items to replay.
"""

import weakref


@cython.final
cdef class BroadcastState(ChannelState):
    cdef WaitQueue members  # an entry for each open subscription, which is its `item`
    cdef Py_ssize_t holding_up
    cdef list deserters  # subscriptions that were dropped; anyone may append, with no lock

    def __init__(self, replay, element, name):
        ChannelState.__init__(self, replay, element, name)
        self.members, self.deserters = WaitQueue(), []

    def __str__(self):
        return ChannelState.__str__(self).replace("channel", "broadcast", 1)

    cpdef Port sending(self, item):
        self.check(item)
        return broadcast_port(self, item)

    def closed_error(self, Shut shut not None):
        closed = self if shut is self.shut else f"the subscription to {self}"
        return ChannelClosed(f"{closed} is closed", shut.error)

    cpdef bint send_at_once(self, item, bint may_spin) except -1:
        if is_alert():
            return False
        self.check(item)
        self.enter()
        try:
            return self.publish(item) is None
        finally:
            self.leave()

    # The transitions.

    def stats(self):
        cdef Py_ssize_t receivers = 0
        cdef Entry member = self.members.first
        while member is not None:
            receivers += (<SubscriptionState>member.item).receivers.count_live(PY_SSIZE_T_MAX)
            member = member.next
        return self.held(), self.senders.count_live(PY_SSIZE_T_MAX), receivers, self.drops

    def count_subscribers(self):
        return len(self.members)

    cpdef bint can_send(self) except -1:
        return self.shut is None and self.holding_up == 0

    cpdef Py_ssize_t send_some(self, items, Py_ssize_t start) except -1:
        cdef list batch = items
        while start < len(batch) and self.publish(batch[start]) is None:
            start += 1
        return start

    def subscribe(self, SubscriptionState subscription not None):
        cdef Py_ssize_t index
        for index in range(self.buffer.count):
            subscription.buffer.make_room()
            subscription.buffer.push(self.buffer.at(index))
        subscription.make_allowance(self.buffer.count)
        if self.shut is None:
            subscription.membership.item = subscription
            self.members.append(subscription.membership)
        else:
            self.unsubscribe(subscription, self.shut)

    cdef object shut_with(self, Shut shut):
        while self.members.first is not None:
            self.unsubscribe(self.members.first.item, shut)
        ChannelState.shut_with(self, shut)

    cpdef settle(self):
        cdef Entry sender
        while self.deserters:
            self.unsubscribe(self.deserters.pop(), plain_close)
        if self.shut is not None:
            self.give_to_all(self.senders, self.shut)
        while self.senders.first is not None and self.holding_up == 0:
            self.make_room_everywhere()
            sender = self.take_from_oldest(self.senders)
            if sender is not None:
                self.deliver(sender.item)

    cdef object publish(self, item):
        """Return `None`, a `Shut` or `BLOCKED`."""
        if not self.can_send():
            return blocked if self.shut is None else self.shut
        self.make_room_everywhere()
        self.deliver(item)
        return None

    cdef int make_room_everywhere(self) except -1:
        """So that a buffer that cannot grow fails the send before it has reached anyone."""
        cdef Entry member = self.members.first
        while member is not None:
            (<SubscriptionState>member.item).buffer.make_room()
            member = member.next
        return self.buffer.make_room()

    cdef int deliver(self, item) except -1:
        cdef SubscriptionState subscription
        cdef Entry member = self.members.first
        while member is not None:
            subscription, member = <SubscriptionState>member.item, member.next
            self.drops -= subscription.drops
            if subscription.send(item) is blocked:  # none that blocks was full
                self.unsubscribe(subscription, subscription.too_slow)
            self.drops += subscription.drops
            self.catch_up_with(subscription)
        if self.limit:
            if self.buffer.count == self.limit:
                departure = self.new_departure()
                departure.item = self.buffer.pop()
            self.buffer.push(item)
        return 0

    cdef int unsubscribe(self, SubscriptionState subscription, Shut shut) except -1:
        if subscription.shut is None:
            departure = self.new_departure()  # this may be the last reference to its items
            departure.item = subscription
            self.dismiss(self.members, subscription.membership)
            subscription.membership = subscription.owner = None
            subscription.shut_with(shut)
            subscription.settle()
            self.catch_up_with(subscription)
        return 0

    cdef inline void catch_up_with(self, SubscriptionState subscription) noexcept:
        """End every transition of a subscription."""
        cdef bint holds_up = (
            subscription.held() >= subscription.limit and subscription.when_full == BLOCK
            and subscription.too_slow is None and subscription.shut is None
        )
        self.holding_up += holds_up - subscription.holds_up
        subscription.holds_up = holds_up
        if subscription.departed is not None:
            self.departed = subscription.hand_on_departed(self.departed)


cdef Shut plain_close = Shut(None)


@cython.final
cdef class SubscriptionState(ChannelState):
    """It lasts as long as `owner`. If it has an error for being `too_slow`, it never blocks."""

    cdef BroadcastState broadcast
    cdef Entry membership
    cdef object owner
    cdef Shut too_slow
    cdef Py_ssize_t allowance  # the part of `limit` that is for replayed items
    cdef bint holds_up

    def __init__(self, BroadcastState broadcast not None, owner, capacity, overflow, too_slow):
        ChannelState.__init__(self, capacity, broadcast.element, broadcast.name, overflow)
        self.broadcast, self.membership = broadcast, Entry()
        self.owner = weakref.ref(owner, self.desert)
        self.too_slow = None if too_slow is None else Shut(too_slow)

    def __str__(self):
        return f"a subscription to {self.broadcast}"

    cpdef Monitor guard(self):
        return self.broadcast

    def run(self, step, *args):
        return self.broadcast.run(step, *args)

    def desert(self, owner):
        """Unsubscribe. The collector may call it anywhere, inside a step too."""
        self.broadcast.deserters.append(self)
        self.broadcast.settle_soon()

    cpdef Port receiving(self):
        cdef SubscriptionPort port = SubscriptionPort.__new__(SubscriptionPort)
        port.monitor, port.queue, port.subscription = self.broadcast, self.receivers, self
        return port

    cpdef object recv_at_once(self, bint may_spin):
        cdef int64_t ticket = 0
        if is_alert():
            return blocked
        item = blocked
        self.broadcast.enter()
        try:
            item = self.take(&ticket)
        finally:
            try:
                self.broadcast.leave()
            except BaseException:
                if is_item(item):
                    self.put_back(item, ticket)
                raise
        return blocked if type(item) is Shut else item

    cdef int put_back(self, item, int64_t ticket) except -1:
        returned = ticket, item
        self.broadcast.enter()
        try:
            self.restore(returned)
            self.settle()
        finally:
            self.broadcast.catch_up_with(self)
            self.broadcast.leave()
        return 0

    # The transitions.

    cpdef recv_some(self, list items, Py_ssize_t limit):
        cdef Py_ssize_t before = len(items)
        ChannelState.recv_some(self, items, limit)
        self.note_taken(len(items) - before)

    def close(self, error):
        self.broadcast.unsubscribe(self, plain_close)

    cdef inline object take(self, int64_t *ticket):
        ticket[0] = self.new_ticket()
        result = self.recv(ticket)
        if is_item(result):
            self.note_taken(1)
        return result

    cdef inline int note_taken(self, Py_ssize_t count) except -1:
        if self.allowance:
            self.make_allowance(-min(count, self.allowance))
        self.broadcast.catch_up_with(self)
        return self.buffer.trim()

    cdef inline void make_allowance(self, Py_ssize_t more) noexcept:
        more = min(more, PY_SSIZE_T_MAX - self.limit)
        self.allowance += more
        self.limit += more


@cython.final
@cython.internal
cdef class BroadcastPort(Port):
    cpdef bint ready(self) except -1:
        cdef BroadcastState broadcast = <BroadcastState>self.monitor
        return broadcast.shut is not None or broadcast.can_send()

    cpdef object attempt(self):
        return (<BroadcastState>self.monitor).publish(self.item)

    def again(self):
        return broadcast_port(<BroadcastState>self.monitor, self.item)


cdef BroadcastPort broadcast_port(BroadcastState broadcast, item):
    cdef BroadcastPort port = BroadcastPort.__new__(BroadcastPort)
    port.monitor, port.queue, port.item, port.sends = broadcast, broadcast.senders, item, True
    return port


@cython.final
@cython.internal
cdef class SubscriptionPort(Port):
    cdef SubscriptionState subscription

    cpdef bint ready(self) except -1:
        return self.subscription.held() > 0 or self.subscription.shut is not None

    cpdef object attempt(self):
        return self.subscription.take(&self.ticket)

    cpdef put_back(self, item, int64_t ticket):
        self.subscription.put_back(item, ticket)
