"""What a thing must offer for operations to wait on it.

- A port serves one call. It is also that call's entry in the thing's queue.
- `ready`, `attempt` and `join` are transitions: the caller holds the monitor.
- While the monitor is held, a port may stop being ready but cannot start, unless it is `volatile`
  or says that it `has_stirred`.
- A result is the received item, `None` for a send, or a `Shut`.
"""

from chankit._core import outcomes

cdef type Received = outcomes.Received
cdef object Sent = outcomes.Sent
cdef object Closed = outcomes.Closed, TimedOut = outcomes.TimedOut

cdef object blocked = object()

BLOCKED = blocked


@cython.final
cdef class Shut:
    """The result of an operation on a closed channel."""

    cdef readonly object error

    def __cinit__(self, error):
        self.error = error


cdef class Port(Entry):
    """One thing to wait for, such as a receive, the send of one item, or a latch."""

    cdef readonly Monitor monitor
    cdef readonly WaitQueue queue
    cdef Py_ssize_t key  # its index among its operation's ports
    cdef int64_t ticket  # of the item that `attempt` took
    cdef public bint sends
    cdef public bint external  # it waits for work that a simulation cannot see, such as a device's
    cdef public bint volatile  # compiled code changes its state without the monitor

    def __init__(self, Monitor monitor not None, WaitQueue queue not None):
        self.monitor, self.queue = monitor, queue

    cpdef bint ready(self) except -1:
        raise NotImplementedError

    cpdef bint has_stirred(self) except -1:
        """Whether it may have been ready at some instant since `ready` was last asked."""
        return False

    cpdef object attempt(self):
        """Act if that needs no waiting, and return the result. Else return `BLOCKED`."""
        raise NotImplementedError

    cpdef join(self, Waiter waiter):
        """Stand in the queue for `waiter`."""
        self.waiter = waiter
        self.queue.append(self)

    def confirm(self, cases, waiter, shuffle):
        """End the step of an operation that found nothing ready, and has volatile ports.

        `cases` are all of those, with their keys. At one instant, either one of them acts or
        `waiter` joins their real queues. With no waiter, return the key, the result and the ticket
        of one that acts.
        """
        raise NotImplementedError

    cpdef withdraw(self, Waiter waiter):
        """Leave the queue. `waiter` is decided."""
        self.monitor.enter()
        if self.queued:
            self.queue.remove(self)
            self.waiter = None
        self.monitor.leave()

    cpdef put_back(self, item, int64_t ticket):
        """Undo a receive whose caller was interrupted before it could return."""

    cpdef object unwrap(self, result):
        """The item in what `attempt` received. The last thing that a call does, outside a step."""
        return result

    cpdef object outcome(self, key, case, result):
        """What a select returns if this port, which `case` gave, acts."""
        if type(result) is Shut:
            return Closed(key, (<Shut>result).error, case.channel if self.sends else case)
        if self.sends:
            return Sent(key, case.channel)
        received = new_received(key, case)
        received.value = self.unwrap(result)
        return received

    def again(self):
        """For a send, return a new port that sends the same item."""
        raise NotImplementedError

    def accept(self, result):
        """`give` to a waiter that was live a moment ago. It runs no Python code."""
        return self.waiter.claim(self.key, result, 0)

    cpdef bint is_live(self) except -1:
        return self.waiter.is_live()

    cpdef bint give(self, result, int64_t ticket) except -1:
        return not self.waiter.is_orphaned() and self.waiter.claim(self.key, result, ticket)

    cpdef bint take(self) except -1:
        return self.give(None, 0)


cdef inline object new_received(key, case):
    """A `Received` with no value yet. It skips `__init__`, in which Ctrl-C could strike."""
    received = Received.__new__(Received)
    received.key, received.channel = key, case
    return received


cdef class Selectable:
    """Something that can be a case of `select`."""

    def _port(self):
        """Return a new port."""
        raise NotImplementedError
