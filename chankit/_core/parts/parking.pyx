"""placeholder"""

cdef enum:
    WAITING, ASLEEP, OPEN

cdef int64_t SIGNAL_INTERVAL = 50_000_000
cdef int64_t NEVER = 1LL << 62

cdef struct Gate:
    int64_t state
    system.Semaphore semaphore

cdef int64_t baton_down = 0

cdef system.Semaphore new_shut_semaphore() noexcept nogil:
    cdef system.Semaphore semaphore = system.new_semaphore()
    if semaphore != NULL:
        system.acquire(semaphore, 0, False)
    return semaphore


cdef void dispose_of(system.Semaphore semaphore) noexcept:
    if semaphore != NULL:
        system.acquire(semaphore, 0, False)  # on some platforms, only a free one can be freed
        system.release(semaphore)
        system.free_semaphore(semaphore)


cdef inline bint acquire_within(system.Semaphore semaphore, int64_t nap, bint signals) noexcept nogil:
    cdef long long microseconds = -1 if nap == NEVER else nap // 1000 + 1
    return system.acquire(semaphore, microseconds, signals) == system.ACQUIRED


cdef inline void open_gate(Gate *gate) noexcept:
    if system.swap(&gate.state, OPEN) == ASLEEP:
        system.release(gate.semaphore)


cdef bint wait_at(Gate *gate, int64_t nap, bint spins) except -1:
    cdef int64_t end
    with nogil:
        system.store(&baton_down, 1)
        end = system.nanoseconds() + min(nap, 20000)
        while spins and system.nanoseconds() < end:
            if system.load(&gate.state) == OPEN and (system.FREE_THREADED or system.load(&baton_down) and system.swap(&baton_down, 0)):
                break
            system.yield_core()
        if system.load(&gate.state) != OPEN:
            if gate.semaphore == NULL:
                gate.semaphore = new_shut_semaphore()
            if system.swap_if(&gate.state, WAITING, ASLEEP):
                if not acquire_within(gate.semaphore, nap, True):
                    system.swap_if(&gate.state, ASLEEP, WAITING)
    system.store(&baton_down, 0)
    return system.load(&gate.state) == OPEN
