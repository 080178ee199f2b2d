"""A send or a receive, from the call to its result. Threads and coroutines share all of it.

- A call first tries `send_at_once` or `recv_at_once`, which allocate nothing. Whatever else it
  meets, a close included, it leaves to an operation.
- A subclass of the state is reached only through those two, `sending`, `receiving`, `batch`,
  `send_some` and `recv_some`, so it may keep its items anywhere.
"""

cdef object checked_count = errors.checked_count


@cython.final
cdef class Transfer(Operation):
    """It gives the item that was received, or `None`, and raises for a timeout or a close."""

    cdef object conclude(self):
        if self.key == KEY_TIMED_OUT:
            raise TimeoutError(f"{self} timed out")
        if type(self.result) is Shut:
            raise (<Port>self.ports[0]).monitor.closed_error(self.result)
        return (<Port>self.ports[0]).unwrap(self.result)


cdef Transfer new_transfer(str verb, Port port, double timeout):
    cdef Transfer transfer = Transfer.__new__(Transfer)
    transfer.prepare(verb, [port], timeout)
    return transfer


cdef Transfer send_to(ChannelState state, item, timeout):
    return new_transfer("send", state.sending(item), seconds_of(timeout))


cdef Transfer receive_from(ChannelState state, timeout):
    return new_transfer("recv", state.receiving(), seconds_of(timeout))


cdef inline bint has_time_to_spin(timeout) except -1:
    return seconds_of(timeout) > 0.001


cdef inline object receive(ChannelState state, timeout, str call):
    item = state.recv_at_once(has_time_to_spin(timeout))
    if item is not blocked:
        return item
    cdef Transfer transfer = receive_from(state, timeout)
    transfer.call = call
    return transfer.run()


cpdef Py_ssize_t checked_limit(limit) except -1:
    if type(limit) is not int or limit < 1:
        limit = checked_count(limit, "limit")
    return limit if limit < <object>PY_SSIZE_T_MAX else PY_SSIZE_T_MAX


cpdef list fill_batch(ChannelState state, first, Py_ssize_t limit):
    """Return `first`, and whatever else needs no waiting, up to `limit` in all."""
    items = [first]
    cdef Monitor guard = state.guard()
    guard.enter()
    try:
        state.recv_some(items, limit)
    finally:
        guard.leave()
    return items


@cython.final
cdef class BatchSend:
    """One `send_many`. `run` it or await it. If it is cut short, the exception gets `sent`."""

    cdef ChannelState state
    cdef object items, timeout
    cdef double deadline
    cdef Py_ssize_t sent
    cdef Transfer waiting  # the send of the item at `sent`, which did not fit

    def __cinit__(self, ChannelState state not None, items, timeout):
        self.state, self.items, self.timeout = state, items, timeout

    cdef int run(self) except -1:
        try:
            self.begin()
            while self.send_what_fits():
                self.waiting.run()
        except BaseException as error:
            self.cut_short_by(error)
            raise
        return 0

    def __await__(self):
        try:
            self.begin()
            if is_alert() and current_strand().borrowed is not None:
                raise RuntimeError("cannot await send_many inside locked()")
            is_trio = in_trio() and current_strand().is_trio
            if is_trio:
                yield from current_strand().raise_if_cancelled().__await__()
            while self.send_what_fits():
                yield from self.waiting.__await__()
                if is_trio and self.sent + 1 < len(self.items):
                    yield from current_strand().raise_if_cancelled().__await__()
            if is_trio:
                yield from current_strand().let_others_run(None)
        except BaseException as error:
            self.cut_short_by(error)
            raise

    cdef int begin(self) except -1:
        self.deadline = seconds_of(self.timeout)
        self.items = self.state.batch(self.items)
        if self.deadline != INFINITY:
            self.deadline += <double>current_strand().runtime.now()
        return 0

    cdef bint send_what_fits(self) except -1:
        """Return whether an item is left `waiting`."""
        cdef ChannelState state = self.state
        cdef double left = self.deadline
        self.count_the_waiting_item()
        if self.sent == len(self.items):
            return False
        if is_alert():
            current_strand().checkpoint("send_many", [state])
        state.enter()
        try:
            self.sent = state.send_some(self.items, self.sent)
        finally:
            state.leave()
        if self.sent == len(self.items):
            return False
        if left != INFINITY:
            left = max(0.0, left - <double>current_strand().runtime.now())
        self.waiting = new_transfer("send", state.sending(self.items[self.sent]), left)
        self.waiting.call = "send_many"
        return True

    cdef int count_the_waiting_item(self) except -1:
        if self.waiting is not None and self.waiting.is_claimed():
            self.waiting.decide(KEY_ABANDONED)
            self.sent += self.waiting.acted() is not None
        self.waiting = None
        return 0

    cdef int cut_short_by(self, error) except -1:
        self.count_the_waiting_item()
        vars(error)["sent"] = self.sent
        return 0
