"""The blocking calls of `Sender` and `Receiver`, which derive from these classes.

- They have no fields, so one Python class can derive from both, and from anything else. The state
  is the attribute `_state`, which each call reads once: a holder may replace it at any time.
- `recv_many` and iteration go through a subclass's own `recv`, if it has one.
- Iteration is exact. It runs signal handlers before it takes an item, and Python runs none between
  `__next__` and the store to the loop's variable.
"""

from cpython.object cimport PyTypeObject


cdef inline ChannelState state_of(end):
    return <ChannelState?>end._state


cdef class SendingCalls:
    @classmethod
    def __class_getitem__(cls, parameters):
        # Only to a type checker is this class generic. Its subclasses really are.
        if cls is SendingCalls:
            return cls
        return super(SendingCalls, cls).__class_getitem__(parameters)

    def send(self, item, *, timeout=None):
        """send($self, item, *, timeout=None)\n--\n
        Hand `item` to the oldest waiting receiver, else buffer it, else wait.

        If it returns, the item was delivered. If it raises one of these, it was not.

        Raises:
            ChannelClosed: the channel is closed, or was closed during the wait.
            TimeoutError: there was no room in time.
            TypeError: the item is not of the channel's type.
            Cancelled: the caller's task or group is cancelled.
        """
        cdef ChannelState state = state_of(self)
        if not state.send_at_once(item, has_time_to_spin(timeout)):
            send_to(state, item, timeout).run()

    def send_many(self, items, *, timeout=None):
        """send_many($self, items, *, timeout=None)\n--\n
        Send `items` in order, as many at a time as there is room for.

        They are all read and checked before any is sent. `timeout` is for the whole call. If it
        is cut short, the exception's `sent` says how many went.
        """
        BatchSend(state_of(self), items, timeout).run()


cdef class ReceivingCalls(Selectable):
    @classmethod
    def __class_getitem__(cls, parameters):
        if cls is ReceivingCalls:
            return cls
        return super(ReceivingCalls, cls).__class_getitem__(parameters)

    def recv(self, *, timeout=None):
        """recv($self, *, timeout=None)\n--\n
        Take the oldest item, waiting for one if need be. A call that raises has taken nothing.

        Raises:
            ChannelClosed: the channel is closed and drained.
            TimeoutError: no item came in time.
            Cancelled: the caller's task or group is cancelled.
        """
        return receive(state_of(self), timeout, "recv")

    def recv_many(self, limit, *, timeout=None):
        """recv_many($self, limit, *, timeout=None)\n--\n
        Take between one and `limit` items. It waits, and raises, as `recv` for the first.
        """
        cdef ChannelState state = state_of(self)
        cdef Py_ssize_t most = checked_limit(limit)
        recv = own_recv(self)
        first = receive(state, timeout, "recv_many") if recv is None else recv(timeout=timeout)
        return fill_batch(state, first, most)

    def __iter__(self):
        cdef Items items = Items.__new__(Items)
        items.end, items.recv = self, own_recv(self)
        return items

    def _port(self):
        return state_of(self).receiving()


cdef int leave_creation_to_object(type cls) except -1:
    """Cython's own `__new__` would hide a mixin's, and suits only a class that names it first."""
    cdef PyTypeObject *fields = <PyTypeObject *>cls
    fields.tp_new = (<PyTypeObject *>object).tp_new
    del (<dict>fields.tp_dict)["__new__"]
    system.type_modified(fields)
    return 0


leave_creation_to_object(Selectable)
leave_creation_to_object(SendingCalls)
leave_creation_to_object(ReceivingCalls)

cdef object compiled_recv = ReceivingCalls.recv


cdef object own_recv(end):
    """The `recv` that a subclass or a mock has given `end`, if any."""
    recv = end.recv
    return None if recv == compiled_recv.__get__(end) else recv


@cython.final
@cython.internal
cdef class Items:
    """Yields a channel's items until it is closed and drained. A close with an error raises."""

    cdef object end, recv
    cdef int64_t over

    def __iter__(self):
        return self

    def close(self):
        system.store(&self.over, True)

    def __next__(self):
        PyErr_CheckSignals()  # else nothing could end `list(channel)` while items keep coming
        if system.load(&self.over):
            raise StopIteration
        try:
            return receive(state_of(self.end), None, "for") if self.recv is None else self.recv()
        except ChannelClosed as closed:
            system.store(&self.over, True)
            if closed.error is not None:
                raise
        raise StopIteration
