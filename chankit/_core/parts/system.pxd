"""The C that the other parts call."""

from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int64_t, uint64_t


cdef extern from "parts/system.h" nogil:
    const bint FREE_THREADED "CK_FREE_THREADED"

    int64_t load "ck_load" (int64_t *word)
    void store "ck_store" (int64_t *word, int64_t value)
    int64_t swap "ck_swap" (int64_t *word, int64_t value)  # returns the old value
    bint swap_if "ck_swap_if" (int64_t *word, int64_t old, int64_t value)

    void pause "ck_pause" ()
    void yield_core "ck_yield" ()
    int64_t nanoseconds "ck_nanoseconds" ()

    void follow_parent "ck_follow_parent" (void *pid) noexcept

    ctypedef struct Habit "ck_habit":
        int misses  # how many times in a row it has not paid
        int rests  # how many more times it will be skipped

    ctypedef struct Thread "ck_thread":
        PyObject *strand  # borrowed from its lease, or NULL before its first call
        uint64_t chance  # the state of select's random choices
        Habit pausing, yielding, lingering  # the spins of `parking.pyx`

    Thread this_thread "ck_this_thread"


cdef extern from "Python.h":
    object take_reference "(PyObject *)" (PyObject *)  # one that the caller owns already
    ctypedef struct ThreadState "PyThreadState":
        PyObject *async_gen_firstiter

    ThreadState *thread_state "PyThreadState_Get" ()
    PyObject *thread_dict "PyThreadState_GetDict" ()
    void type_modified "PyType_Modified" (PyTypeObject *)
    bint disable_collector "PyGC_Disable" ()  # returns whether it was enabled
    bint enable_collector "PyGC_Enable" ()


cdef extern from "pythread.h" nogil:
    unsigned long start_thread "PyThread_start_new_thread" (void (*)(void *) noexcept, void *)

    # Any thread may release one of these, so it serves as a semaphore.
    ctypedef void *Semaphore "PyThread_type_lock"

    Semaphore new_semaphore "PyThread_allocate_lock" ()
    void free_semaphore "PyThread_free_lock" (Semaphore)
    void release "PyThread_release_lock" (Semaphore)
    int acquire "PyThread_acquire_lock_timed" (Semaphore, long long microseconds, bint signals)
    const int ACQUIRED "PY_LOCK_ACQUIRED"
