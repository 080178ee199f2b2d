"""A wait, and the one claim that decides how it ends.

- Delivery, close, timeout and cancellation all race through `claim`, and exactly one wins.
- The winner writes the verdict, then sets `done`, and later wakes the waiter. Nobody reads the
  verdict before `done` is set.
- A wake is safe from any thread, early, late and repeatedly.
- Whoever wakes a waiter holds a reference to it, and it is never on a stack: its thread may have
  returned by then, or be gone after a fork.
"""

# A verdict's key is the index of the port that acted, or one of these.
cdef enum:
    KEY_TIMED_OUT = -1
    KEY_CANCELLED = -2
    KEY_ABANDONED = -3

TIMED_OUT, CANCELLED, ABANDONED = KEY_TIMED_OUT, KEY_CANCELLED, KEY_ABANDONED

# The claim word is PENDING, CLAIMED_HERE, or a positive number from a compiled channel.
cdef int64_t PENDING = 0
cdef int64_t CLAIMED_HERE = -NEVER

CLAIMED = CLAIMED_HERE


cdef class Waiter:
    cdef int64_t *word
    cdef int64_t *done
    cdef int64_t own_word, own_done

    # The verdict. `ticket` keeps a received item's place in line, should it be put back.
    cdef Py_ssize_t key
    cdef object result
    cdef int64_t ticket

    cdef Gate gate
    cdef readonly object sleeper  # what sleeps and wakes in place of the gate, if anything does
    cdef readonly object shared  # the owner of `word` and `done`, if they are in native memory
    cdef bint collected  # whether a compiled channel's verdict has been copied from there
    # Each says whether nobody is left to take a delivery, although the wait is not claimed.
    cdef readonly tuple orphan_signs

    def __cinit__(self):
        self.word, self.done = &self.own_word, &self.own_done

    def __dealloc__(self):
        dispose_of(self.gate.semaphore)

    @cython.final
    cdef inline bint claim(self, Py_ssize_t key, result, int64_t ticket) noexcept:
        """Decide the wait, unless it is decided. Return whether we did."""
        if not system.swap_if(self.word, PENDING, CLAIMED_HERE):
            return False
        self.key, self.result, self.ticket = key, result, ticket
        system.store(self.done, True)
        return True

    @cython.final
    cdef int decide(self, Py_ssize_t otherwise) except -1:
        """For the waiter itself: make the verdict final and readable."""
        if system.load(self.word) == PENDING and self.claim(otherwise, None, 0):
            return 0
        if system.load(self.word) == CLAIMED_HERE:
            while not system.load(self.done):  # with no GIL, and for a few instructions
                system.yield_core()
        elif not self.collected:
            self.key, self.result, self.ticket = self.shared.verdict()
            self.collected = True
        return 0

    @cython.final
    cdef inline bint is_orphaned(self) except -1:
        if self.orphan_signs is not None:
            for is_gone in self.orphan_signs:
                if is_gone():
                    return True
        return False

    cpdef bint is_claimed(self) noexcept:
        return system.load(self.word) != PENDING

    cpdef bint is_live(self) except -1:
        """Whether someone would still take a delivery."""
        return not (self.is_claimed() or self.is_orphaned())

    cpdef wake(self):
        """End the sleep, if the wait is claimed."""
        if not self.is_claimed():
            return
        if self.sleeper is None:
            open_gate(&self.gate)
        else:
            self.sleeper.wake()

    def end(self, Py_ssize_t reason):
        """Claim it for `TIMED_OUT`, `CANCELLED` or `ABANDONED`. Return whether that won."""
        return self.claim(reason, None, 0)

    def cancel(self):
        """Claim it for a cancellation, and wake it whatever happens. Return whether one has won."""
        self.claim(KEY_CANCELLED, None, 0)
        if not (system.load(self.word) == CLAIMED_HERE and system.load(self.done)):
            return False
        if self.key != KEY_CANCELLED:
            return False
        error = wake_regardless(self)
        if error is not None:
            raise error
        return True

    def verdict(self):
        """The key and the result, or `None` so far. For a simulation, where nothing races."""
        if not self.is_claimed():
            return None
        self.decide(KEY_ABANDONED)
        return self.key, self.result

    def share(self, shared, size_t word, size_t done, sleeper):
        """Move the claim to where compiled channels can race for it too.

        Nobody else may be able to reach the waiter yet. If one of them wins, `shared.verdict()`
        gives the key, the result and the ticket.
        """
        self.shared, self.sleeper = shared, sleeper
        self.word, self.done = <int64_t *>word, <int64_t *>done


# How often to try something that has to happen, if Python keeps raising in it.
cdef enum:
    ATTEMPTS = 20


cdef object wake_regardless(Waiter waiter):
    """Wake it, even if signal handlers raise meanwhile. Return the last exception, if any."""
    error = None
    for _ in range(ATTEMPTS):
        try:
            waiter.wake()
            break
        except BaseException as raised:
            error = raised
    return error
