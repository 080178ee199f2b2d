"""A channel's state, and every transition of it. `tests/channels/model.py` is the same in Python.

Between steps, counting only live entries:
- no receiver waits while an item is held;
- no sender waits while there is room, so a new sender cannot overtake one;
- nobody waits once it is closed;
- the buffer is within the capacity. Items that were put back come on top of that, and first.
"""

from cpython.list cimport PyList_GET_SIZE
from cpython.pyport cimport PY_SSIZE_T_MAX

from chankit._core import forks, frames

cdef object callers_place = frames.callers_place, short = frames.short
cdef object ChannelClosed = errors.ChannelClosed

cdef enum WhenFull:
    BLOCK
    DROP_OLDEST
    DROP_NEWEST


cdef class ChannelState(Monitor):
    """The methods are transitions, to be called inside a step, unless they say otherwise."""

    cdef Ring buffer
    cdef list returned  # of (ticket, item): by the order in which they were first handed over
    cdef readonly WaitQueue senders, receivers
    cdef Shut shut
    cdef int64_t closed  # whether there is a `shut`, to be read with no lock
    cdef int64_t tickets, last_stale_ticket, drops
    cdef int64_t generation  # of the process that made it, or that was last warned
    cdef public object owners  # `callbacks.py` keeps its index here

    # These are fixed before the channel is shared.
    cdef Py_ssize_t limit
    cdef WhenFull when_full
    cdef object classes
    cdef readonly object element, name, overflow
    cdef public object capacity, made_at

    def __init__(self, capacity, element, name=None, overflow="block"):
        self.buffer, self.returned, self.generation = Ring(), [], generation
        self.senders, self.receivers = WaitQueue(), WaitQueue()
        self.capacity, self.limit = capacity, min(capacity, <object>PY_SSIZE_T_MAX)
        self.overflow = overflow
        self.when_full = <WhenFull><int>("block", "drop_oldest", "drop_newest").index(overflow)
        self.name, self.made_at = name, None if name else callers_place()
        self.retype(element)

    def __str__(self):
        if self.name:
            return f"channel {self.name!r}"
        return f"the channel made at {short(self.made_at)}" if self.made_at else "a channel"

    def __reduce__(self):
        raise TypeError(
            f"cannot pickle or copy {self}: a channel joins the threads and coroutines of one "
            "process. Pass its items to other processes instead"
        )

    # None of these is a transition.

    def retype(self, element):
        self.element, self.classes = element, element.classes

    cpdef Port sending(self, item):
        """Check `item`, and return the port that sends it."""
        self.check(item)
        return send_port(self, item)

    cpdef Port receiving(self):
        cdef ReceivePort port = ReceivePort.__new__(ReceivePort)
        port.monitor, port.queue = self, self.receivers
        return port

    cpdef object batch(self, items):
        """Check all of `items`, and return them in a form for `send_some`."""
        batch = list(items)
        self.warn_if_inherited()
        if self.classes is not None:
            self.element.check_all(batch, self)
        return batch

    @cython.final
    cdef inline int check(self, item) except -1:
        if self.generation != generation:
            self.warn_if_inherited()
        if self.classes is not None and not isinstance(item, self.classes):
            self.element.check(item, self)
        return 0

    cpdef warn_if_inherited(self):
        """Before a send: warn, once, if this is a forked child's copy of its parent's channel."""
        if system.load(&self.generation) != generation:
            if system.swap(&self.generation, generation) != generation:
                forks.warn_of_copy(self)

    def start_afresh(self):
        """In a forked child, forget the parent's waiters, and any step that it was in."""
        cdef WaitQueue queue
        self.free_for_child()
        for queue in self.senders, self.receivers:
            for entry in list(queue):
                queue.remove(entry)

    def is_closed(self):
        return system.load(&self.closed) != 0

    def closed_error(self, Shut shut not None):
        """What a call raises on meeting the close."""
        return ChannelClosed(f"{self} is closed", shut.error)

    @cython.final
    cdef inline bint seems_to_have_items(self) noexcept:
        return (
            system.load(&self.buffer.count) or system.load(&self.senders.length)
            or PyList_GET_SIZE(self.returned)
        )

    @property
    def buffered(self):
        """How many items the buffer held a moment ago, apart from any that were put back."""
        return system.load(&self.buffer.count)

    @property
    def dropped(self):
        return system.load(&self.drops)

    # The questions.

    @cython.final
    cdef inline Py_ssize_t held(self) noexcept:
        return self.buffer.count + PyList_GET_SIZE(self.returned)

    def size(self):
        return self.held()

    def stats(self):
        senders = self.senders.count_live(PY_SSIZE_T_MAX)
        return self.held(), senders, self.receivers.count_live(PY_SSIZE_T_MAX), self.drops

    cpdef bint can_send(self) except -1:
        return self.shut is None and (
            self.held() < self.limit or self.when_full != BLOCK or self.receivers.count_live(1) > 0
        )

    cpdef bint can_recv(self) except -1:
        return self.held() > 0 or self.senders.count_live(1) > 0

    # The changes.

    @cython.final
    cdef inline object send(self, item):
        """Return `None`, a `Shut` or `BLOCKED`."""
        if self.shut is not None:
            return self.shut
        if self.receivers.first is not None:
            if self.give_to_oldest(self.receivers, item, self.new_ticket()):
                return None
        if self.held() < self.limit:
            self.buffer.make_room()
            self.buffer.push(item)
        elif self.when_full == BLOCK:
            return blocked
        else:
            self.overflow_with(item)
        return None

    @cython.final
    cdef int overflow_with(self, item) except -1:
        cdef Entry departure
        if self.when_full == DROP_OLDEST:
            self.buffer.make_room()
            departure = self.new_departure()
            departure.item = self.recv(NULL)
            self.buffer.push(item)
        system.store(&self.drops, self.drops + 1)
        return 0

    @cython.final
    cdef inline object recv(self, int64_t *ticket):
        """Return an item, a `Shut` or `BLOCKED`. If the item has a ticket, that is stored."""
        if self.returned:
            if ticket != NULL:
                ticket[0] = self.returned[0][0]
            return self.returned.pop(0)[1]
        if self.buffer.count:
            return self.buffer.pop()
        cdef Entry sender = self.take_from_oldest(self.senders)
        if sender is not None:
            return sender.item
        return blocked if self.shut is None else self.shut

    cpdef Py_ssize_t send_some(self, items, Py_ssize_t start) except -1:
        """Send from `items[start:]` for as long as that needs no waiting. Return the new start.

        The items that went may be gone from `items`.
        """
        cdef list batch = items
        cdef Py_ssize_t count
        while start < len(batch):
            count = min(len(batch) - start, self.limit - self.held())
            if count > 0 and self.shut is None and self.receivers.first is None:
                self.buffer.push_from(batch, start, count)
                start += count
            elif self.send(batch[start]) is None:
                start += 1
            else:
                break
        return start

    cpdef recv_some(self, list items, Py_ssize_t limit):
        """Add items that need no waiting to `items`, until it has `limit`."""
        while len(items) < limit:
            if self.buffer.count and not self.returned:
                self.buffer.pop_into(items, min(limit - len(items), self.buffer.count))
            elif is_item(item := self.recv(NULL)):
                items.append(item)
            else:
                break

    def close(self, error):
        cdef bint collecting = hold_collector()
        try:
            shut = Shut(error) if self.shut is None else self.shut
        finally:
            release_collector(collecting)
        self.shut_with(shut)

    cdef object shut_with(self, Shut shut):
        self.shut = shut
        system.store(&self.closed, True)

    def forget(self):
        """Drop every item, and any that is on its way back. They must have no finalizers."""
        while self.held():
            self.recv(NULL)
        self.last_stale_ticket = self.tickets

    def enqueue_send(self, Entry sender not None):
        """Queue an entry that has no waiter, or take its item at once if the send could happen."""
        if not self.can_send():
            self.senders.append(sender)  # on a closed channel, settling tells it so
        elif sender.take() and self.send(sender.item) is blocked:
            # The receiver that we saw has timed out since, or declined. The sender has been told
            # that the item went, so the channel keeps it, like one that was put back.
            self.restore((self.new_ticket(), sender.item))

    def enqueue_recv(self, Entry receiver not None):
        """Likewise. An item that the receiver declines stays first in line."""
        cdef Entry sender = None if self.held() else self.take_from_oldest(self.senders)
        if sender is not None:
            # Were the receiver asked first, the sender could time out with its item delivered.
            self.restore((self.new_ticket(), sender.item))
        if not self.held():
            self.receivers.append(receiver)
        elif receiver.give(self.returned[0][1] if self.returned else self.buffer.at(0), 0):
            self.recv(NULL)

    @cython.final
    cdef int restore(self, tuple returned) except -1:
        cdef int64_t ticket = returned[0]
        cdef Py_ssize_t index = len(self.returned)
        while index and <int64_t>self.returned[index - 1][0] > ticket:
            index -= 1
        if ticket > self.last_stale_ticket:
            self.returned.insert(index, returned)
        return 0

    cpdef settle(self):
        cdef Entry sender
        while self.returned and self.receivers.first is not None:
            ticket, item = <tuple>self.returned[0]
            if self.give_to_oldest(self.receivers, item, ticket):
                del self.returned[0]
        if self.shut is not None:
            self.give_to_all(self.senders, self.shut)
            self.give_to_all(self.receivers, self.shut)
        while self.senders.first is not None and self.held() < self.limit:
            self.buffer.make_room()
            sender = self.take_from_oldest(self.senders)
            if sender is not None:
                self.buffer.push(sender.item)
        self.buffer.trim()

    # Whole steps, for a caller that does not wait.

    cpdef bint send_at_once(self, item, bint may_spin) except -1:
        """Send, if this is a plain channel and the call needs no care. Return whether it did.

        A subclass whose peers are slow to wake it may first spin for a moment, if `may_spin`.
        """
        if type(self) is not ChannelState or is_alert():
            return False
        self.check(item)
        self.enter_plain()
        try:
            return self.send(item) is None
        finally:
            if not self.leave_if_quiet():
                self.leave()

    cpdef object recv_at_once(self, bint may_spin):
        """Likewise. Return the item, or `BLOCKED`."""
        return blocked if type(self) is not ChannelState or is_alert() else self.take_one()

    def post(self, item):
        """Add `item` whatever the capacity, even from a signal handler that interrupts a step.

        Python runs in a step only while the state is whole. The item waits among those that were
        put back, which that step will hand out as it settles.
        """
        cdef bint enters = not is_mine(&self.lock)
        if enters:
            self.enter()
        cdef bint collecting = hold_collector()
        try:
            self.restore((self.new_ticket(), item))
        finally:
            release_collector(collecting)
            if enters:
                self.leave()

    def poll(self):
        """`recv_at_once` on a plain channel, whatever the caller's alert."""
        return self.take_one()

    @cython.final
    cdef inline object take_one(self):
        cdef int64_t ticket = 0
        item = blocked
        self.enter_plain()
        try:
            item = self.recv(&ticket)
        finally:
            if not self.leave_if_quiet():
                self.leave_or_put_back(item, ticket)
        return blocked if type(item) is Shut else item

    @cython.final
    cdef int leave_or_put_back(self, item, int64_t ticket) except -1:
        ticket = ticket or self.new_ticket()
        try:
            return self.leave()
        except BaseException:
            if is_item(item):
                self.undo_recv(item, ticket)
            raise

    @cython.final
    cdef int undo_recv(self, item, int64_t ticket) except -1:
        returned = ticket, item
        self.enter()
        try:
            return self.restore(returned)
        finally:
            self.leave()

    @cython.final
    cdef inline int enter_plain(self) except -1:
        """`enter`, for a channel with nothing to refresh."""
        if lock_if_free(&self.lock):
            return 0
        if system.FREE_THREADED:
            stand_back(&self.buffer.count)
        return self.enter()

    @cython.final
    cdef inline bint leave_if_quiet(self) noexcept:
        """`leave`, if that would only unlock. Return whether it did."""
        if (
            self.tenure != FOR_A_STEP or self.departed is not None
            or self.senders.first is not None or self.receivers.first is not None
            or self.buffer.is_oversized()
        ):
            return False
        unlock(&self.lock)
        return True

    @cython.final
    cdef inline int64_t new_ticket(self) noexcept:
        self.tickets += 1
        return self.tickets


cdef inline bint is_item(result) noexcept:
    return result is not blocked and type(result) is not Shut


@cython.final
@cython.internal
cdef class SendPort(Port):
    cpdef bint ready(self) except -1:
        cdef ChannelState state = <ChannelState>self.monitor
        return state.shut is not None or state.can_send()

    cpdef object attempt(self):
        return (<ChannelState>self.monitor).send(self.item)

    def again(self):
        return send_port(<ChannelState>self.monitor, self.item)


cdef SendPort send_port(ChannelState state, item):
    cdef SendPort port = SendPort.__new__(SendPort)
    port.monitor, port.queue, port.item, port.sends = state, state.senders, item, True
    return port


cdef class ReceivePort(Port):
    def __init__(self, ChannelState state not None):
        self.monitor, self.queue = state, state.receivers

    cpdef bint ready(self) except -1:
        return (<ChannelState>self.monitor).can_recv() or (<ChannelState>self.monitor).closed

    cpdef object attempt(self):
        self.ticket = (<ChannelState>self.monitor).new_ticket()
        return (<ChannelState>self.monitor).recv(&self.ticket)

    cpdef put_back(self, item, int64_t ticket):
        (<ChannelState>self.monitor).undo_recv(item, ticket)
