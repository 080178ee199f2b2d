"""A monitor's lock. With the GIL it is a plain flag, found set only if its holder runs Python.

- `word` is HELD, WANTED, both or neither, and can be taken only when it is neither.
- Threads that cannot take it line up at `turnstile`. The first sets WANTED, which reserves the
  next turn: a thread that locks in a loop cannot starve it.
- Whoever unlocks a word that is WANTED releases `bell`, and the first in line acquires it, once.
- A thread is never in line while it runs a signal handler, which may want the same lock.
"""

cdef enum:
    HELD = 1
    WANTED = 2

cdef enum:
    LOCK_SPINS = 400
    FIRST_STAND = 1_000  # in nanoseconds
    LAST_STAND = 16_000


cdef struct Lock:
    int64_t word
    int64_t holder  # the address of its `system.this_thread`
    system.Semaphore turnstile, bell


cdef int init_lock(Lock *lock) except -1:
    lock.turnstile, lock.bell = system.new_semaphore(), new_shut_semaphore()
    if lock.turnstile == NULL or lock.bell == NULL:
        raise MemoryError
    return 0


cdef void free_lock(Lock *lock) noexcept:
    dispose_of(lock.turnstile)
    dispose_of(lock.bell)


cdef inline bint is_mine(Lock *lock) noexcept:
    return system.load(&lock.holder) == <int64_t><size_t>&system.this_thread


cdef inline bint lock_if_free(Lock *lock) noexcept:
    if system.FREE_THREADED:
        if not system.swap_if(&lock.word, 0, HELD):
            return False
    elif lock.word == 0:
        lock.word = HELD
        show_progress()
    else:
        return False
    system.store(&lock.holder, <int64_t><size_t>&system.this_thread)
    return True


cdef inline bint try_lock(Lock *lock) noexcept:
    """Take it, unless that would mean sleeping."""
    if lock_if_free(lock):
        return True
    if system.FREE_THREADED:
        for _ in range(LOCK_SPINS):
            system.pause()
            if system.load(&lock.word) == 0 and lock_if_free(lock):
                return True
    return False


cdef void stand_back(int64_t *count) noexcept:
    """With no GIL, leave a busy buffer to the other core for as long as its `count` keeps moving.

    Two cores that took turns item by item would miss their caches at every one.
    """
    cdef int64_t seen, end, period = FIRST_STAND
    while period <= LAST_STAND:
        seen, end = system.load(count), system.nanoseconds() + period
        while system.nanoseconds() < end:
            system.pause()
        if system.load(count) == seen:
            break
        period *= 2


cdef int wait_for(Lock *lock) except -1:
    """Take it, however long that is. Only a signal handler's exception ends the wait."""
    cdef int64_t nap = SIGNAL_INTERVAL if current_strand().on_main_thread else NEVER
    while not take_turn(lock, nap):
        PyErr_CheckSignals()
    system.store(&lock.holder, <int64_t><size_t>&system.this_thread)
    return 0


cdef bint take_turn(Lock *lock, int64_t nap) noexcept:
    if not sleep_on(lock.turnstile, nap):
        return False
    cdef bint ours = system.add(&lock.word, WANTED) != HELD or sleep_on(lock.bell, nap)
    if not ours and not system.swap_if(&lock.word, HELD | WANTED, HELD):
        ours = sleep_on(lock.bell, NEVER)  # it was unlocked just as we gave up
    if ours:
        system.store(&lock.word, HELD)
    system.release(lock.turnstile)
    return ours


cdef bint sleep_on(system.Semaphore semaphore, int64_t nap) noexcept:
    cdef bint acquired = system.acquire(semaphore, 0, False) == system.ACQUIRED
    if not acquired:
        with nogil:
            acquired = acquire_within(semaphore, nap, False)
    return acquired


cdef inline void unlock(Lock *lock) noexcept:
    cdef int64_t was
    system.store(&lock.holder, 0)
    if system.FREE_THREADED:
        was = system.add(&lock.word, -HELD)
    else:
        was = lock.word
        lock.word = was - HELD
    if was & WANTED:
        system.release(lock.bell)
