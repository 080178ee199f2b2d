"""The calls that need not park, with no Python code between the caller and the ring.

- They stand aside while a call of this process is parked, and leave the work to a step. That keeps
  those calls in order, and serves one opposite before the caller goes on, as a `Channel` does.
- A wake from another process takes two threads and tens of microseconds. So a call first *lingers*,
  while that has been paying: it watches the ring, without the GIL, for about as long as a sleeping
  peer needs to wake up and answer.
"""

cdef object is_alert = compiled.is_alert

cdef enum:
    PAUSING_NS = 2_000  # then it yields, for a peer that needs this core
    LINGERING_NS = 200_000
    MOST_MISSES = 6
    MOST_PLAIN_PARTS = 64


@cython.final
cdef class Courier:
    """`check(item)` may refuse an item. `wrap(item, parcel)` fills a parcel with any item."""

    cdef Ring ring
    cdef object senders, receivers, wrap
    cdef public object check
    cdef system.Habit habits[2]

    def __cinit__(self, Ring ring not None, senders, receivers, wrap):
        self.ring, self.senders, self.receivers, self.wrap = ring, senders, receivers, wrap

    cpdef Parcel pack(self, item):
        if type(item) is Parcel:
            return item
        if self.check is not None:
            self.check(item)
        cdef Parcel parcel = self.pack_if_plain(item)
        if parcel is not None:
            return parcel
        parcel = Parcel.__new__(Parcel, self.ring.heap)
        try:
            return self.wrap(item, parcel)
        except BaseException:
            parcel.return_loans()  # now, since the traceback keeps the parcel
            raise

    cpdef Parcel pack_if_plain(self, item):
        if budget_after(item, MOST_PLAIN_PARTS) < 0:
            return None
        return (<Parcel>Parcel.__new__(Parcel, self.ring.heap)).fill(dumps(item, 5), None)

    def send_at_once(self, item, bint may_spin=False):
        return self.may_go(SENDING, may_spin) and self.ring.put(self.pack(item)) is None

    def take_at_once(self, bint may_spin=False):
        return self.take(may_spin)

    def recv_at_once(self, bint may_spin=False):
        delivery = self.take(may_spin)
        if delivery is blocked:
            return blocked
        try:
            return (<Delivery>delivery).open()
        except BaseException:
            (<Delivery>delivery).put_back()
            raise

    def send_some(self, list batch not None, Py_ssize_t start):
        while start < len(batch) and not self.has_parked():
            if self.ring.put(<Parcel?>batch[start]) is not None:
                break
            start += 1
        return start

    def recv_some(self, list items not None, Py_ssize_t limit):
        """An item that cannot be unpickled is left for the next call to raise."""
        cdef Delivery delivery
        while len(items) < limit and not len(self.receivers):
            taken = self.ring.take()
            if type(taken) is not Delivery:
                return
            delivery = taken
            try:
                items.append(unpickle(self.ring.heap, &delivery.slot))
                delivery.use_up()
            except Exception:
                return
            finally:
                delivery.put_back()

    cdef inline object take(self, bint may_spin):
        taken = self.ring.take() if self.may_go(RECEIVING, may_spin) else blocked
        return blocked if taken is closed else taken

    cdef inline bint has_parked(self) except -1:
        return len(self.senders) or len(self.receivers)

    cdef inline bint may_go(self, Side side, bint may_spin) except -1:
        if self.has_parked() or not self.ring.is_seated() or is_alert():
            return False
        if not self.ring.is_ready(side):
            if not (may_spin and self.linger(side)) or self.has_parked():
                return False
        return side == RECEIVING or not self.ring.is_closed()

    cdef bint linger(self, Side side) noexcept:
        """Return whether that side has become ready. Threads may race on a habit, harmlessly."""
        cdef system.Habit *habit = &self.habits[side]
        cdef int64_t spent = 0, start = system.nanoseconds()
        if habit.rests > 0:
            habit.rests -= 1
            return False
        with nogil:
            while spent < LINGERING_NS and not self.ring.is_ready(side):
                if spent < PAUSING_NS:
                    system.pause()
                else:
                    system.yield_core()
                spent = system.nanoseconds() - start
        # Beside busy processes a yield costs a time slice, which is a miss even if an item came.
        habit.misses = 0 if spent < LINGERING_NS else min(habit.misses + 1, MOST_MISSES)
        habit.rests = (1 << habit.misses) >> 2
        return self.ring.is_ready(side)


cdef int budget_after(item, int budget) except? -2:
    """Spend 1 for each part of `item`. Negative, unless it is small and plain `pickle` suits it."""
    kind = type(item)
    if budget <= 0:
        return -1
    budget -= 1
    if kind is int or kind is float or kind is str or kind is bytes or kind is bool or item is None:
        return budget
    if kind is dict:
        for key, value in (<dict>item).items():
            if (budget := budget_after(value, budget_after(key, budget))) < 0:
                break
    elif kind is tuple or kind is list:
        for part in item:
            if (budget := budget_after(part, budget)) < 0:
                break
    else:
        return -1
    return budget
