"""Something that happens once, and that any number of operations can wait for.

- `is_set` never goes back, and may be read and raised without the lock.
- Whoever raises it then makes sure that a step ends, and that step serves everyone who waits.
"""


cdef class Latch(Monitor):
    """`external` says that work outside any simulation will set it: perhaps `future()`'s."""

    cdef int64_t raised
    cdef readonly str name
    cdef readonly bint external
    cdef readonly object future
    cdef readonly WaitQueue waiting

    def __init__(self, str name, bint external=False, future=None):
        self.name, self.external, self.future = name, external, future
        self.waiting = WaitQueue.__new__(WaitQueue)

    def __str__(self):
        return self.name

    @property
    def is_set(self):
        return system.load(&self.raised) != 0

    def set(self):
        """Safe from any thread, from a signal handler, and inside one of its own steps."""
        system.store(&self.raised, True)
        if is_simulated():
            current_strand().runtime.touch(self)
        self.settle_soon()

    cpdef settle(self):
        if system.load(&self.raised):
            self.give_to_all(self.waiting, None)

    cpdef Port port(self):
        cdef LatchPort port = LatchPort.__new__(LatchPort)
        port.monitor, port.queue, port.external = self, self.waiting, self.external
        return port

    def wait(self, timeout=None):
        """Return whether it was set in time."""
        return Operation("wait", self.port(), timeout).run()

    def await_(self, timeout=None):
        """`wait`, to be awaited."""
        return Operation("wait", self.port(), timeout)


@cython.final
@cython.internal
cdef class LatchPort(Port):
    cpdef bint ready(self) except -1:
        return system.load(&(<Latch>self.monitor).raised)

    cpdef object attempt(self):
        return None if self.ready() else blocked

    cpdef object outcome(self, key, case, result):
        return Received(key, case, case)
