"""Wait for several things, and do exactly one.

- A select looks at its cases, and joins their queues, with all their monitors held. A port can then
  stop being ready, because the waiter opposite is claimed elsewhere, but none can start. So if no
  attempt succeeds, none was ready at the last instant. It looks again if another process has
  changed a port meanwhile, and volatile ports have the last word.
- It takes the locks in order of address, so that two selects seldom stand in each other's way. But
  order alone would not do, since a callback that holds one lock may want any other. So it never
  sleeps on a lock while it holds one.
- All that can be observed happens in the order of the cases, so that a simulation repeats.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdlib cimport qsort
from libc.string cimport memmove

from collections import abc

cdef object Mapping = abc.Mapping


@cython.final
cdef class Selection(Operation):
    """It gives the outcome. `port_of(key, case)` serves the cases that are not `Selectable`."""

    cdef list keys, cases  # of the live cases, as `ports` is
    cdef bint biased
    cdef PyObject **locks  # the distinct monitors, by address
    cdef Py_ssize_t lock_count
    cdef PyObject **candidates  # room for every port

    def __init__(self, tuple positional, dict named, timeout, biased, port_of):
        self.prepare("select", [], seconds_of(timeout))
        self.keys, self.cases = [], []
        if len(positional) == 1 and is_mapping(positional[0]):
            for key, case in list(positional[0].items()):
                self.add(key, case, port_of)
        else:
            for key, case in enumerate(positional):
                self.add(key, case, port_of)
        for key, case in named.items():
            self.add(key, case, port_of)
        if type(biased) is not bool:
            raise TypeError(f"biased must be True or False, not {biased!r}")
        if self.timeout == INFINITY and not self.ports:
            raise ValueError("select would never end: it has no cases but None, and no timeout")
        self.biased = biased
        self.order_locks()

    def __dealloc__(self):
        PyMem_Free(self.locks)

    cdef int add(self, key, case, port_of) except -1:
        cdef Port port
        if case is not None:
            port = case._port() if isinstance(case, Selectable) else port_of(key, case)
            port.key = len(self.ports)
            self.ports.append(port)
            self.keys.append(key)
            self.cases.append(case)
        return 0

    cdef int order_locks(self) except -1:
        cdef Py_ssize_t index, count = len(self.ports)
        self.locks = <PyObject **>PyMem_Malloc(2 * count * sizeof(PyObject *))
        if self.locks == NULL:
            raise MemoryError
        self.candidates = self.locks + count
        for index in range(count):
            self.locks[index] = <PyObject *>(<Port>self.ports[index]).monitor
        qsort(self.locks, count, sizeof(PyObject *), by_address)
        for index in range(count):
            if index == 0 or self.locks[index] != self.locks[index - 1]:
                self.locks[self.lock_count] = self.locks[index]
                self.lock_count += 1
        return 0

    cdef bint begin(self, StrandBase strand, bint waits) except -1:
        cdef Entry departed = None
        cdef Monitor monitor
        cdef list rivals = self.rivals() if self.lock_count < len(self.ports) else None
        error = None
        self.lock_all()
        try:
            while True:
                for port in self.ports:
                    monitor = (<Port>port).monitor
                    monitor.refresh()
                    departed = monitor.hand_on_departed(departed)
                if self.do_a_ready_case(strand):
                    return True
                if not self.any_has_stirred():
                    return self.wait_for_all(strand, waits, rivals)
        finally:
            for port in self.ports:
                monitor = (<Port>port).monitor
                if is_mine(&monitor.lock):  # unless an earlier case had it too
                    # Each is unlocked as soon as it has settled. Python in the next one's `settle`
                    # could otherwise set a latch that would never settle again.
                    raised = monitor.settle_regardless()
                    departed = monitor.hand_on_departed(departed)
                    unlock(&monitor.lock)
                    if raised is not None:
                        error = raised
            see_off(departed, error)

    cdef int lock_all(self) except -1:
        cdef Py_ssize_t index = 0, waited_for = -1
        cdef Monitor busy
        while index < self.lock_count:
            if index == waited_for or try_lock(&(<Monitor>self.locks[index]).lock):
                index += 1
                continue
            self.unlock_all(index, waited_for)
            busy = <Monitor>self.locks[index]
            if is_mine(&busy.lock):
                raise busy.reentered()
            wait_for(&busy.lock)
            waited_for, index = index, 0
        return 0

    cdef void unlock_all(self, Py_ssize_t count, Py_ssize_t also) noexcept:
        for index in range(count):
            unlock(&(<Monitor>self.locks[index]).lock)
        if also >= count:
            unlock(&(<Monitor>self.locks[also]).lock)

    cdef bint do_a_ready_case(self, StrandBase strand) except -1:
        cdef Py_ssize_t index, count = 0
        cdef PyObject **ready = self.candidates + len(self.ports)
        cdef Port port
        # Last first: whatever made a later port ready, an earlier one then shows what led to it.
        for index in reversed(range(len(self.ports))):
            if (<Port>self.ports[index]).ready():
                ready, count = ready - 1, count + 1
                ready[0] = <PyObject *>self.ports[index]
        while count:
            index = self.draw(strand, count)
            port = <Port>ready[index]
            if self.attempt(port):
                if strand.simulated:
                    strand.runtime.chose(port)
                return True
            count -= 1
            memmove(ready + index, ready + index + 1, (count - index) * sizeof(PyObject *))
        return False

    cdef bint any_has_stirred(self) except -1:
        for port in self.ports:
            if (<Port>port).has_stirred():
                return True
        return False

    cdef bint wait_for_all(self, StrandBase strand, bint waits, list rivals) except -1:
        if waits and rivals is None:
            for port in self.ports:
                (<Port>port).join(self)
        elif waits:  # of two entries in one queue the first would always win, so only one joins
            for ports in rivals:
                (<Port>ports[self.draw(strand, len(ports))]).join(self)
        for port in self.ports:
            if (<Port>port).volatile:
                cases = [case for case in enumerate(self.ports) if case[1].volatile]
                return self.confirm(cases, waits, not (self.biased or strand.simulated))
        return False

    cdef list rivals(self):
        """The ports, grouped by queue."""
        by_queue = {}
        for port in self.ports:
            by_queue.setdefault((<Port>port).queue, []).append(port)
        return list(by_queue.values())

    cdef Py_ssize_t draw(self, StrandBase strand, Py_ssize_t count) except -1:
        if self.biased or count == 1:
            return 0
        return strand.runtime.choose(count) if strand.simulated else random_below(count)

    cdef object conclude(self):
        if self.key == KEY_TIMED_OUT:
            return TimedOut()
        cdef Py_ssize_t index = self.key
        return (<Port>self.ports[index]).outcome(self.keys[index], self.cases[index], self.result)


cdef inline bint is_mapping(case) except -1:
    return not isinstance(case, Selectable) and isinstance(case, Mapping)


cdef int by_address(const void *a, const void *b) noexcept nogil:
    return ((<size_t *>a)[0] > (<size_t *>b)[0]) - ((<size_t *>a)[0] < (<size_t *>b)[0])


cdef inline Py_ssize_t random_below(Py_ssize_t count) noexcept:
    """From Knuth's linear congruential generator, whose high bits are the good ones."""
    cdef uint64_t *state = &system.this_thread.chance
    state[0] = state[0] * 6364136223846793005ULL + 1442695040888963407ULL
    return (state[0] >> 32) * <uint64_t>count >> 32


def seed_choices(uint64_t seed):
    """Make this thread's selects choose alike each time, for a test that is replayed."""
    current_strand()
    system.this_thread.chance = seed
