"""The life of one call that may wait: try, enqueue, sleep, clean up.

- An operation runs once. It is its own waiter, and is claimed even if it never waits.
- It has left every queue by the time that it returns or raises.
- If it raises, no port acted, or the item has been put back. Only a send that was taken cannot be
  undone: Ctrl-C then comes out anyway, and asyncio's cancellation waits for the next `await`.
"""

from chankit._core import errors, frozen_loop

cdef object checked_seconds = errors.checked_seconds

cdef int64_t LONGEST_NAP = 3600 * <int64_t>1_000_000_000


cpdef inline double seconds_of(timeout) except -1:
    """Check a timeout."""
    return INFINITY if timeout is None else given_seconds(timeout)


cdef double given_seconds(timeout) except -1:
    if type(timeout) is float and <double>timeout >= 0:
        return timeout
    return 0 if type(timeout) is int and not timeout else checked_seconds(timeout, "timeout")


cdef class Operation(Waiter):
    """A wait on one port, or on none, which is a sleep. `run` it or await it.

    It gives whether a port acted in time. If it is not `cancellable`, only Ctrl-C and asyncio can
    cut it short.
    """

    cdef readonly str verb
    cdef str call  # how the user spelled it, which may say more than `verb`
    cdef readonly list ports
    cdef readonly object scope  # the cancel scope that it waits under
    cdef double timeout
    cdef bint cancellable
    cdef bint has_asked_trio  # whether it is cancelled

    def __init__(self, str verb, Port port, timeout=None, bint cancellable=True):
        self.prepare(verb, [] if port is None else [port], seconds_of(timeout))
        self.cancellable = cancellable

    def __str__(self):
        subjects = ", ".join([str(port.monitor) for port in self.ports])
        return f"{self.verb} on {subjects}" if subjects else self.verb

    @cython.final
    cdef inline void prepare(self, str verb, list ports, double timeout) noexcept:
        self.verb = self.call = verb
        self.ports, self.timeout, self.cancellable = ports, timeout, True

    cpdef object run(self):
        """Block the thread until it ends."""
        cdef StrandBase strand = current_strand()
        cdef bint waits = self.timeout > 0
        if strand.is_alert():
            if strand.borrowed is not None:
                if self.verb not in ("send", "recv"):
                    raise RuntimeError(f"cannot call {self.verb} inside locked()")
                waits = False
            self.check_in(strand)
        try:
            if not self.begin(strand, waits):
                if waits:
                    self.block(strand)
                elif self.timeout > 0:
                    raise RuntimeError(
                        f"{self} would block inside locked(), where nobody could end it"
                    )
            return self.finish(strand)
        except BaseException:
            self.abandon()
            raise

    def __await__(self):
        cdef StrandBase strand = current_strand()
        cdef bint waits = self.timeout > 0
        if strand.is_alert():
            if strand.borrowed is not None:
                raise RuntimeError(f"cannot await {self.verb} inside locked()")
            self.check_in(strand)
        if strand.is_trio and self.cancellable and not self.has_asked_trio:
            yield from strand.raise_if_cancelled().__await__()
        suspension = None
        if waits:
            self.sleeper = suspension = strand if strand.is_trio else strand.suspension(self.verb)
            self.orphan_signs = suspension.orphan_signs
        try:
            if not self.begin(strand, waits) and waits:
                self.park(strand)
                yield from suspension.suspend(self, self.timeout)
            elif strand.is_trio:
                yield from strand.let_others_run(None)
            return self.finish(strand)
        except BaseException as error:
            if self.abandon() and waits and suspension.postpone(error):
                return self.conclude()
            raise
        finally:
            if waits:
                strand.swap_waiter(None)
                if not strand.is_trio:
                    (<Suspension?>suspension).resume()

    cdef bint begin(self, StrandBase strand, bint waits) except -1:
        """Act now if possible, and return true. Else, if it `waits`, stand in the queue."""
        if not self.ports:
            return False
        cdef Port port = <Port>self.ports[0]
        port.monitor.enter()
        try:
            if self.attempt(port):
                return True
            if waits:
                port.join(self)
            return port.volatile and self.confirm([(0, port)], waits, False)
        finally:
            port.monitor.leave()

    cdef object conclude(self):
        """What the call returns, given a verdict that is no cancellation."""
        return self.key != KEY_TIMED_OUT

    @cython.final
    cdef inline bint attempt(self, Port port) except -1:
        result = port.attempt()
        return result is not blocked and self.claim(port.key, result, port.ticket)

    @cython.final
    cdef bint confirm(self, list cases, bint waits, bint shuffle) except -1:
        verdict = cases[0][1].confirm(cases, self if waits else None, shuffle)
        if verdict is None:
            return False
        key, result, ticket = verdict
        return self.claim(key, result, ticket)

    @cython.final
    cdef int check_in(self, StrandBase strand) except -1:
        check = strand.checkpoint if self.cancellable else strand.visit
        check(self.verb, [(<Port>port).monitor for port in self.ports])
        return 0

    @cython.final
    cdef inline int park(self, StrandBase strand) except -1:
        if self.cancellable:
            self.scope = strand.scope
        return strand.park(self)

    @cython.final
    cdef int block(self, StrandBase strand) except -1:
        interrupted = strand.swap_waiter(None)  # not None if we are a signal handler
        try:
            self.park(strand)
            if strand.simulated:
                strand.runtime.sleep(self, self.timeout)
            else:
                self.sleep(strand)
        finally:
            strand.swap_waiter(interrupted)
            if interrupted is not None:  # a cancellation may have found only the handler's wait
                strand.cancel_waiter()
        return 0

    @cython.final
    cdef int sleep(self, StrandBase strand) except -1:
        """Sleep until woken or timed out, running signal handlers meanwhile and at the end."""
        cdef int64_t nap, start = system.nanoseconds(), slept = 0
        cdef int64_t duration = <int64_t>min(self.timeout * 1e9 + 1, <double>NEVER)
        cdef int64_t longest_nap = SIGNAL_INTERVAL if strand.on_main_thread else LONGEST_NAP
        loop = running_loop() if self.cancellable else None
        cdef int64_t warn_after = NEVER if loop is None else frozen_loop.patience_left(loop)
        cdef bint spins, woken
        while slept < duration:
            if slept >= warn_after:
                warn_after = NEVER
                frozen_loop.warn(loop, self, self.call)
            nap = min(duration - slept, warn_after - slept, longest_nap)
            if self.sleeper is None:
                spins = slept == 0 and len(self.ports) > 0 and is_worth_spinning(nap)
                woken = wait_at(&self.gate, start + slept + nap, spins)
            else:
                woken = self.sleeper.sleep(nap)
            PyErr_CheckSignals()  # while an item that has come can still be put back
            if woken:
                break
            slept = system.nanoseconds() - start
        return 0

    @cython.final
    cdef object finish(self, StrandBase strand):
        # A delivery can claim us just after the deadline. It has then happened, and it stands.
        self.decide(KEY_TIMED_OUT)
        self.leave_queues()
        # A cancellation reaches its strands one by one, and the first may close a channel on its
        # way out. The others must not take that for the end of the stream, or fail of it.
        if self.key == KEY_CANCELLED or (
            type(self.result) is Shut and (<Shut>self.result).error is None
            and strand.is_cancelled()
        ):
            raise strand.cancellation()
        return self.conclude()

    @cython.final
    cdef bint abandon(self) except -1:
        """Give up, putting back an item that was handed over. Return whether a send was taken."""
        self.decide(KEY_ABANDONED)
        cdef Port acted = self.acted()
        try:
            self.leave_queues()
        finally:
            if acted is not None and not acted.sends:
                acted.put_back(self.result, self.ticket)
        return acted is not None and acted.sends

    @cython.final
    cdef inline Port acted(self):
        """The port that moved an item, if one did. The wait is decided."""
        return None if self.key < 0 or type(self.result) is Shut else self.ports[self.key]

    @cython.final
    cdef inline int leave_queues(self) except -1:
        for port in self.ports:
            if system.load(&(<Port>port).queued):
                (<Port>port).withdraw(self)
        return 0
