"""State that changes only in steps, one at a time.

- A step is `enter`, a transition and `leave`. However the transition ends, `leave` settles, unlocks
  and then wakes.
- Whatever leaves in a step, an entry or a dropped item, waits in `departed` until the lock is
  free. A thread woken sooner would run into the lock, and dropping an item runs user code.
- The core never waits for one monitor while it holds another. Only a callback's own calls can.
- A thread that already holds the monitor is refused, unless it has borrowed it by `locked()`.
"""

from cpython.version cimport PY_VERSION_HEX

import functools

cdef enum Tenure:
    FOR_A_STEP
    LENT
    LENT_AND_IN_A_STEP


cdef class Monitor:
    cdef Lock lock  # guards what follows, and whatever a subclass adds
    cdef Tenure tenure
    cdef Entry departed  # newest first
    cdef object __weakref__

    def __cinit__(self):
        init_lock(&self.lock)

    def __dealloc__(self):
        free_lock(&self.lock)

    cpdef refresh(self):
        """Catch up with the world. Begins every step."""

    cpdef settle(self):
        """Serve the waiters that the state now allows. Ends every step, and may be repeated."""

    cpdef Monitor guard(self):
        """The monitor in whose steps its state changes. It is another if they share a lock."""
        return self

    def run(self, step, *args):
        """Call `step(*args)` with the state to itself."""
        self.enter()
        try:
            if is_simulated():
                return current_strand().runtime.step(self, step, args)
            return step(*args)
        finally:
            self.leave()

    cpdef settle_soon(self):
        """See that a step ends. Safe from a signal handler or a finalizer, inside a step too."""
        if not is_mine(&self.lock):  # else the step that we are in has yet to settle
            self.enter()
            self.leave()

    def is_held_here(self):
        """Whether this thread is inside a step, as an interrupting signal handler may be."""
        return is_mine(&self.lock)

    def detail(self):
        """What `dump()` adds to the line of a wait on it. It must take no lock."""
        return ""

    def lend(self):
        """Hold the monitor for a block of user code, whose own steps then run inside."""
        return Loan(self)

    @cython.final
    cdef int free_for_child(self) except -1:
        """Replace the lock, whose holder and sleepers a fork has left behind."""
        self.lock.word = self.lock.holder = 0
        self.tenure, self.departed = FOR_A_STEP, None
        return init_lock(&self.lock)

    cpdef bint give_to_oldest(self, WaitQueue queue, result, int64_t ticket=0) except -1:
        """Hand `result` to the oldest entry that accepts it. Return whether one did."""
        cdef Entry entry
        cdef bint accepted = False
        while not accepted and queue.first is not None:
            entry = queue.first
            accepted = entry.give(result, ticket)
            self.dismiss(queue, entry)
        return accepted

    @cython.final
    cdef int give_to_all(self, WaitQueue queue, result) except -1:
        while queue.first is not None:
            self.give_to_oldest(queue, result)
        return 0

    @cython.final
    cdef Entry take_from_oldest(self, WaitQueue queue):
        """Remove and return the oldest sender's entry that gives up its item."""
        cdef Entry entry
        cdef bint accepted
        while queue.first is not None:
            entry = queue.first
            accepted = entry.take()
            self.dismiss(queue, entry)
            if accepted:
                return entry
        return None

    cpdef dismiss(self, WaitQueue queue, Entry entry):
        """Take `entry` out of `queue`, if it is there, and wake its waiter after the step."""
        if entry.queued:
            queue.remove(entry)
            entry.next, self.departed = self.departed, entry

    @cython.final
    cdef Entry new_departure(self):
        """Return an entry whose `item` is let go of after the step."""
        cdef Entry entry
        cdef bint collecting = hold_collector()
        try:
            entry = Entry.__new__(Entry)
        finally:
            release_collector(collecting)
        entry.next, self.departed = self.departed, entry
        return entry

    @cython.final
    cdef int enter(self) except -1:
        if try_lock(&self.lock):
            pass
        elif not is_mine(&self.lock):
            wait_for(&self.lock)
        elif self.tenure == LENT and current_strand().borrowed is self:
            self.tenure = LENT_AND_IN_A_STEP
        else:
            raise self.reentered()
        try:
            self.refresh()
        except BaseException:
            self.leave()
            raise
        return 0

    @cython.final
    cdef int leave(self) except -1:
        error = self.settle_regardless()
        cdef Entry departed = None
        if self.tenure == LENT_AND_IN_A_STEP:
            self.tenure = LENT
        else:
            departed = self.hand_on_departed(None)
            unlock(&self.lock)
        if departed is not None or error is not None:
            see_off(departed, error)
        return 0

    @cython.final
    cdef inline object settle_regardless(self):
        """Settle, even if callbacks or signal handlers raise. Return the last exception, if any."""
        cdef PyObject *progress
        cdef int attempts = 0
        error = None
        while attempts < ATTEMPTS:
            progress = <PyObject *>self.departed
            try:
                self.settle()
                break
            except BaseException as raised:
                error = raised
                attempts += progress == <PyObject *>self.departed
        return error

    @cython.final
    cdef inline Entry hand_on_departed(self, Entry earlier):
        """Return those who have departed, chained in front of `earlier`, and forget them."""
        if self.departed is None:
            return earlier
        cdef Entry newest = self.departed, oldest = newest
        self.departed = None
        if earlier is not None:
            while oldest.next is not None:
                oldest = oldest.next
            oldest.next = earlier
        return newest

    @cython.final
    cdef object reentered(self):
        return RuntimeError(
            f"this thread is already inside {self}: a finalizer, signal handler or callback "
            "cannot use the channel whose call it interrupted"
        )


cdef inline bint hold_collector() noexcept:
    """For an allocation in a step. Before Python 3.12, it could run finalizers."""
    return PY_VERSION_HEX < 0x030C0000 and system.disable_collector()


cdef inline void release_collector(bint held) noexcept:
    if held:
        system.enable_collector()


cdef int see_off(Entry newest, error) except -1:
    """Wake a chain of departed entries, oldest first. Then raise `error`, or a later one."""
    cdef Entry entry = None, chain
    while newest is not None:
        chain = newest.next
        newest.next = entry
        entry, newest = newest, chain
    chain = entry  # keeps them all, so that no finalizer runs before the last is awake
    while entry is not None:
        if entry.waiter is not None:
            raised = wake_regardless(entry.waiter)
            if raised is not None:
                error = raised
        entry = entry.next
    while chain is not None:
        entry, chain = chain, chain.next
        entry.next = entry.waiter = None
    if error is not None:
        raise error
    return 0


@cython.final
@cython.internal
cdef class Loan:
    """The context manager of `locked()`. Ctrl-C cannot come between its steps and the block."""

    cdef Monitor monitor
    cdef StrandBase borrower  # while the outermost block lasts

    def __cinit__(self, Monitor monitor not None):
        self.monitor = monitor

    def __enter__(self):
        cdef StrandBase strand = current_strand()
        if self.borrower is not None:
            raise RuntimeError("call locked() again for each block")
        self.monitor.enter()
        if self.monitor.tenure == LENT_AND_IN_A_STEP:
            self.monitor.leave()
        else:
            self.monitor.tenure, self.borrower, strand.borrowed = LENT, strand, self.monitor
            strand.alert = True

    def __exit__(self, kind, error, traceback):
        self.end()

    def __call__(self, function):
        """As a decorator, lock for each call."""
        @cython.binding(True)
        def locked(*args, **kwargs):
            with Loan(self.monitor):
                return function(*args, **kwargs)
        return functools.wraps(function)(locked)

    def __del__(self):
        self.end()

    cdef int end(self) except -1:
        if self.borrower is not None:
            self.monitor.tenure, self.borrower.borrowed = FOR_A_STEP, None
            self.borrower = None
            self.monitor.leave()
        return 0
