"""A monitor's lock. With the GIL it is a plain flag, found set only if its holder runs Python.

- `word` can be taken only when it is 0. Whoever finds it HELD may add a flag, and sleep on a bell.
- Unlocking a word that has a flag hands the lock, still HELD, to that sleeper: it takes the flag
  away and rings the bell, once. So a thread that locks in a loop starves nobody.
- Only one thread at a time uses WANTED, and the others line up at `turnstile`. The main thread has
  a flag of its own, since it must step out to run signal handlers, which may want the same lock.
- With the GIL, only its holder touches `word`.
"""

cdef enum:
    HELD = 1
    WANTED = 2
    WANTED_BY_MAIN = 4

cdef enum:
    LOCK_SPINS = 400
    FIRST_STAND = 1_000  # in nanoseconds
    LAST_STAND = 16_000


cdef struct Lock:
    int64_t word
    int64_t holder  # the address of its `system.this_thread`
    system.Semaphore turnstile, bell, main_bell


cdef int init_lock(Lock *lock) except -1:
    lock.turnstile = system.new_semaphore()
    lock.bell, lock.main_bell = new_shut_semaphore(), new_shut_semaphore()
    if lock.turnstile == NULL or lock.bell == NULL or lock.main_bell == NULL:
        raise MemoryError
    return 0


cdef void free_lock(Lock *lock) noexcept:
    dispose_of(lock.turnstile)
    dispose_of(lock.bell)
    dispose_of(lock.main_bell)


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
    if current_strand().on_main_thread:
        while not take_turn(lock, WANTED_BY_MAIN, lock.main_bell, SIGNAL_INTERVAL):
            PyErr_CheckSignals()
    else:
        sleep_on(lock.turnstile, NEVER)
        take_turn(lock, WANTED, lock.bell, NEVER)
        system.release(lock.turnstile)
    system.store(&lock.holder, <int64_t><size_t>&system.this_thread)
    return 0


cdef bint take_turn(Lock *lock, int64_t flag, system.Semaphore bell, int64_t nap) noexcept:
    cdef int64_t word = system.load(&lock.word)
    while not system.swap_if(&lock.word, word, word | flag if word else HELD):
        word = system.load(&lock.word)
    if word == 0 or sleep_on(bell, nap):
        return True
    # If the flag has gone, the lock was handed to us just as we gave up.
    return not take_away(lock, flag) and sleep_on(bell, NEVER)


cdef bint take_away(Lock *lock, int64_t flag) noexcept:
    """Return whether the word had `flag`."""
    cdef int64_t word = system.load(&lock.word)
    while word & flag and not system.swap_if(&lock.word, word, word - flag):
        word = system.load(&lock.word)
    return word & flag != 0


cdef bint sleep_on(system.Semaphore semaphore, int64_t nap) noexcept:
    cdef bint acquired = system.acquire(semaphore, 0, False) == system.ACQUIRED
    if not acquired:
        with nogil:
            acquired = acquire_within(semaphore, nap, False)
    return acquired


cdef inline void unlock(Lock *lock) noexcept:
    system.store(&lock.holder, 0)
    if not system.FREE_THREADED and lock.word == HELD:
        lock.word = 0
    elif not system.swap_if(&lock.word, HELD, 0):
        hand_over(lock)


cdef void hand_over(Lock *lock) noexcept:
    while True:
        if take_away(lock, WANTED_BY_MAIN):
            system.release(lock.main_bell)
            return
        if take_away(lock, WANTED):
            system.release(lock.bell)
            return
        if system.swap_if(&lock.word, HELD, 0):  # the main thread has given up
            return
