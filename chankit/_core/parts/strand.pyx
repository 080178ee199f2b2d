"""Who is calling, and whether the call needs care. `strand.py` has the rest of a strand.

- The caller is known by its thread and its running async task, never by its context, which
  any code may have copied from another strand.
- A strand's `alert` is its membership of its thread's `alerted`. An ordinary call reads only that
  this set is empty. Anyone may raise it. Only that thread lowers it, and looks again afterwards.
- A canceller raises `alert` and then reads `waiter`. The strand sets `waiter` and then reads
  `alert`. One of them sees the other.
"""

from cpython.method cimport PyMethod_Check, PyMethod_GET_FUNCTION

import sys

cdef dict modules = sys.modules
cdef object adopt_thread, adopt_task, adopt_trio_task
cdef list running_library = []  # once trio is loaded: where it says that a thread is running it
cdef set asyncios_hooks = set()  # one for each kind of loop, kept so that its address stays its own
cdef int64_t latest_hook = 0

cdef enum:
    CALLS_FOR_EACH_REVIEW = 64


cdef class StrandBase:
    cdef readonly object key  # its task's `id`, or `None` for a thread
    cdef readonly set alerted  # the keys of its thread's strands that are alert
    cdef Py_ssize_t calls_to_review
    cdef object parked  # guarded by the strand's critical section
    cdef readonly object borrowed  # the monitor whose `locked()` block it is in
    cdef readonly object runtime
    cdef readonly dict guests  # a thread's async tasks, by `id`
    cdef readonly bint simulated, on_main_thread
    cdef public bint is_trio  # then each awaited call is one of trio's checkpoints
    cdef object __weakref__

    def __init__(self, runtime, bint on_main_thread, StrandBase host, key):
        self.key = key
        self.guests, self.alerted = ({}, set()) if host is None else (None, host.alerted)
        self.runtime, self.simulated = runtime, runtime.simulated
        self.on_main_thread = on_main_thread
        self.alert = self.simulated

    @property
    def alert(self):
        return self.is_alert()

    @alert.setter
    def alert(self, bint raised):
        if raised:
            self.alerted.add(self.key)
        else:
            self.alerted.discard(self.key)

    @property
    def waiter(self):
        with cython.critical_section(self):
            return self.parked

    @cython.final
    cdef inline bint is_alert(self) except -1:
        return len(self.alerted) != 0 and self.key in self.alerted

    @cython.final
    cdef object swap_waiter(self, waiter):
        with cython.critical_section(self):
            earlier, self.parked = self.parked, waiter
        return earlier

    @cython.final
    cdef int park(self, waiter) except -1:
        """Make `waiter` the one that a cancellation claims."""
        self.swap_waiter(waiter)
        if waiter is not None and self.is_alert():  # one may have come since the checkpoint
            self.cancel_waiter()
        return 0


@cython.final
@cython.no_gc
@cython.internal
cdef class Lease:
    """Keeps a thread's strand alive for as long as the thread has a Python state."""

    cdef StrandBase strand

    def __dealloc__(self):
        # A thread that calls back from C outlives its Python state, and may come again.
        if system.this_thread.strand == <PyObject *>self.strand:
            system.this_thread.strand = NULL


def make_strands_with(for_thread, for_task, for_trio_task):
    """`for_thread()` calls `settle_in`. The others take `(host, task)`, and return a new guest."""
    global adopt_thread, adopt_task, adopt_trio_task
    adopt_thread, adopt_task, adopt_trio_task = for_thread, for_task, for_trio_task


def settle_in(StrandBase strand not None):
    """Make `strand` this thread's."""
    cdef Lease lease = Lease.__new__(Lease)
    lease.strand = strand
    (<dict>system.thread_dict())[Lease] = lease
    system.this_thread.strand = <PyObject *>strand
    system.this_thread.chance += <uint64_t>system.nanoseconds()


cpdef object running_loop():
    """This thread's running event loop, if any. It does not import asyncio to find out."""
    asyncio = modules.get("asyncio")
    if asyncio is None:
        return None
    find = getattr(asyncio, "_get_running_loop", None)  # another thread may be importing it
    return None if find is None else find()


cpdef inline bint in_trio() except -1:
    """Whether this thread is running trio. Many programs load it, and must not pay for that."""
    return not has_asyncios_hook() and sniffio_says_trio()


cdef bint sniffio_says_trio() except -1:
    if not running_library and "trio.lowlevel" in modules and "sniffio" in modules:
        running_library.append(modules["sniffio"].thread_local)
    return len(running_library) != 0 and running_library[0].name == "trio"


cdef inline bint has_asyncios_hook() except -1:
    """The quickest sign of asyncio: whoever runs a thread's loop hooks its async generators."""
    cdef PyObject *hook = system.thread_state().async_gen_firstiter
    if hook == NULL or not PyMethod_Check(<object>hook):
        return False
    cdef PyObject *function = PyMethod_GET_FUNCTION(<object>hook)
    if <int64_t><size_t>function != system.load(&latest_hook):
        if getattr(<object>function, "__name__", None) != "_asyncgen_firstiter_hook":
            return False
        asyncios_hooks.add(<object>function)
        system.store(&latest_hook, <int64_t><size_t>function)
    return True


cdef object trio_task():
    if not sniffio_says_trio():
        return None
    try:
        return modules["trio.lowlevel"].current_task()
    except RuntimeError:  # between two tasks, as in a signal handler
        return None


cpdef StrandBase current_strand():
    if system.this_thread.strand == NULL:
        adopt_thread()
    cdef StrandBase host = <StrandBase>system.this_thread.strand
    loop = running_loop()
    task = None if loop is None else modules["asyncio"].current_task(loop)
    adopt = adopt_task
    if task is None:
        task, adopt = trio_task(), adopt_trio_task
        if task is None:
            return host
    guest = host.guests.get(<size_t><PyObject *>task)
    return adopt(host, task) if guest is None else guest


cpdef inline bint is_alert() except -1:
    """The caller's `alert`. Finding the caller is slow, so it is skipped if nobody here has one."""
    cdef PyObject *host = system.this_thread.strand
    if host == NULL or len((<StrandBase>host).alerted) == 0:
        return False
    return is_alert_among_others()


cdef bint is_alert_among_others() except -1:
    if current_strand().is_alert():
        return True
    # A task that makes no more calls would never lower its own, and would slow all the others.
    cdef StrandBase host = <StrandBase>system.this_thread.strand
    host.calls_to_review -= 1
    if host.calls_to_review < 0:
        host.calls_to_review = CALLS_FOR_EACH_REVIEW * len(host.alerted)
        host.review_all()
    return False


cpdef bint is_simulated() noexcept:
    """Whether this thread belongs to a simulation. Safe in a finalizer."""
    cdef PyObject *host = system.this_thread.strand
    return host != NULL and (<StrandBase>host).simulated
