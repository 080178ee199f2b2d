"""How a thread waits: it spins without the GIL for as long as that has been paying, then sleeps.

- A gate opens once, and stays open. Its semaphore is released only if its thread is `ASLEEP`.
- A woken thread that asks for the GIL at once falls asleep inside the GIL, at two system calls a
  hand-off. So it waits a moment for the *baton*, which a thread puts down as it parks.
- The baton and every spin are only guesses at what is quickest. Each spin has a limit, and nothing
  depends on how it ends.
"""

# Times are in nanoseconds.
cdef int64_t NEVER = <int64_t>1 << 62, HOUR = 3_600_000_000_000

# A signal that lands just before a thread sleeps, or on another thread, wakes nobody. So the main
# thread, which alone runs signal handlers, looks up this often.
cdef int64_t SIGNAL_INTERVAL = 50_000_000

cdef enum:
    # A peer on another core answers within this. Pausing is no use if it needs ours.
    PAUSE_FOR = 10_000
    # A peer that is asleep answers within this.
    PATIENCE = 50_000
    # While the GIL's holder is making channel calls, it will soon park. Wait this much more.
    MOST_EXTENSIONS = 4
    # A yield that takes this long gave a whole time slice to other work, as the next one would.
    LONG_YIELD = 1_000_000
    LONGEST_SLICE = 10_000_000
    MOST_SLICES_WITHOUT_YIELDING = 64
    # A spin that keeps failing is still tried once in 2 ** this many parks.
    MOST_MISSES = 8

cdef enum:
    WAITING
    ASLEEP
    OPEN


cdef struct Gate:
    int64_t state
    system.Semaphore semaphore  # made for the first real sleep


# A spinner keeps reading these, so each has a cache line to itself.
cdef struct SharedWord:
    char[128] before
    int64_t value
    char[128] after

cdef SharedWord baton_is_down, progress

cdef int64_t no_yield_until = 0, slices_without_yielding = 1


cdef inline bint is_worth_spinning(int64_t nap) noexcept:
    return nap > PAUSE_FOR + (1 + MOST_EXTENSIONS) * PATIENCE


cdef inline void open_gate(Gate *gate) noexcept:
    if system.swap(&gate.state, OPEN) == ASLEEP:
        system.release(gate.semaphore)


cdef bint wait_at(Gate *gate, int64_t deadline, bint spins) except -1:
    """Return whether it opened, by `deadline` and before a signal came."""
    cdef bint could_sleep = True
    with nogil:
        if not system.FREE_THREADED:
            system.store(&baton_is_down.value, True)
        if not (spins and spin(gate)):
            if not is_open(gate):
                could_sleep = sleep_at(gate, max(0, deadline - system.nanoseconds()))
            if is_open(gate) and not may_go(gate):
                yield_if_it_pays(gate, &system.this_thread.lingering)
    if system.load(&baton_is_down.value):
        system.store(&baton_is_down.value, False)
    if not could_sleep:
        raise MemoryError
    return is_open(gate)


cdef inline void show_progress() noexcept:
    """The caller holds the GIL, and is making a channel call."""
    system.store(&progress.value, progress.value + 1)


cdef inline bint is_open(Gate *gate) noexcept nogil:
    return system.load(&gate.state) == OPEN


cdef inline bint may_go(Gate *gate) noexcept nogil:
    """Whether the gate is open, and this thread has picked up the baton."""
    if system.FREE_THREADED:
        return is_open(gate)
    # The baton first, so as to leave the gate's cache line to the waker.
    cdef int64_t *baton = &baton_is_down.value
    return system.load(baton) and is_open(gate) and system.swap(baton, False)


cdef bint spin(Gate *gate) noexcept nogil:
    cdef system.Thread *me = &system.this_thread
    if is_due(&me.pausing) and note(&me.pausing, pause_at(gate)):
        return True
    return yield_if_it_pays(gate, &me.yielding)


cdef bint pause_at(Gate *gate) noexcept nogil:
    cdef int64_t now = system.nanoseconds()
    cdef int64_t end = now + (PAUSE_FOR if may_yield(now) else PATIENCE)
    while now < end:
        for _ in range(8):
            if may_go(gate):
                return True
            system.pause()
        now = system.nanoseconds()
    return False


cdef bint yield_if_it_pays(Gate *gate, system.Habit *habit) noexcept nogil:
    return may_yield(system.nanoseconds()) and is_due(habit) and note(habit, yield_at(gate))


cdef bint yield_at(Gate *gate) noexcept nogil:
    cdef int64_t before, now = system.nanoseconds(), end = now, seen = -1, latest
    for _ in range(1 + MOST_EXTENSIONS):
        latest = system.load(&progress.value)
        if latest == seen:
            break
        seen, end = latest, end + PATIENCE
        while now < end:
            before = now
            system.yield_core()
            now = system.nanoseconds()
            if now - before > LONG_YIELD:
                stop_yielding(before, now)
            if may_go(gate):
                return True
    return False


cdef inline bint may_yield(int64_t now) noexcept nogil:
    return now > system.load(&no_yield_until)


cdef void stop_yielding(int64_t began, int64_t ended) noexcept nogil:
    """For every thread, and for longer each time that it happens again straight away."""
    cdef int64_t lost = min(ended - began, LONGEST_SLICE), slices = 1
    if began - system.load(&no_yield_until) < 8 * lost:
        slices = min(4 * system.load(&slices_without_yielding), MOST_SLICES_WITHOUT_YIELDING)
    system.store(&slices_without_yielding, slices)
    system.store(&no_yield_until, ended + slices * lost)


cdef inline bint is_due(system.Habit *habit) noexcept nogil:
    if habit.rests == 0:
        return True
    habit.rests -= 1
    return False


cdef inline bint note(system.Habit *habit, bint paid) noexcept nogil:
    """Rest for twice as long after each miss but the first. Return `paid`."""
    habit.misses = 0 if paid else min(habit.misses + 1, MOST_MISSES + 2)
    habit.rests = (1 << habit.misses) >> 2
    return paid


cdef bint sleep_at(Gate *gate, int64_t nap) noexcept nogil:
    """Return false if there was no memory for it."""
    if gate.semaphore == NULL:
        gate.semaphore = new_shut_semaphore()
        if gate.semaphore == NULL:
            return False
    if system.swap_if(&gate.state, WAITING, ASLEEP):
        acquire_within(gate.semaphore, nap, True)
        system.swap_if(&gate.state, ASLEEP, WAITING)
    return True


cdef system.Semaphore new_shut_semaphore() noexcept nogil:
    cdef system.Semaphore semaphore = system.new_semaphore()
    if semaphore != NULL:
        system.acquire(semaphore, 0, False)
    return semaphore


cdef bint acquire_within(system.Semaphore semaphore, int64_t nap, bint signals) noexcept nogil:
    cdef long long microseconds = -1 if nap == NEVER else nap // 1000 + 1
    return system.acquire(semaphore, microseconds, signals) == system.ACQUIRED


cdef void dispose_of(system.Semaphore semaphore) noexcept:
    if semaphore != NULL:
        system.acquire(semaphore, 0, False)  # on some platforms, only a free one can be freed
        system.release(semaphore)
        system.free_semaphore(semaphore)


@cython.final
cdef class Turn:
    """A gate by itself, for the testing kit's threads. None of those runs signal handlers."""

    cdef Gate gate

    def __dealloc__(self):
        dispose_of(self.gate.semaphore)

    def give(self):
        open_gate(&self.gate)

    def wait(self):
        cdef bint spins = True
        while not wait_at(&self.gate, system.nanoseconds() + HOUR, spins):
            spins = False
