# How compiled code learns of a cancellation or a signal. `threads.py` is Python's half.
#
# All calls into Python are here, and none is made with a channel's lock held.

cdef enum:
    SIGNAL_PERIOD = 50_000_000  # In nanoseconds.

# A function that gives the calling thread its state, raises its `error` if it has one, and else
# brings `cancelled` up to date. It is set once, on import.
cdef PyObject *reviewer = NULL


cdef bint call_python(PyObject *function) noexcept nogil:
    """Return whether the call raised. Needs the GIL."""
    cdef PyObject *result = machine.call_object(function)
    machine.release_object(result)
    return result == NULL


cdef inline Thread *this_thread() noexcept nogil:
    """The caller's state. A thread that Python has never shown a channel is given one now."""
    cdef machine.GilState gil
    while not machine.own_state:
        gil = machine.take_gil()
        machine.take_gil()  # Never undone, or a foreign thread would lose its state at once.
        if call_python(reviewer):
            machine.report_error(NULL)
        machine.give_gil(gil)
    return <Thread *>machine.own_state


cdef void put_error_aside(Thread *me) noexcept nogil:
    """Move the exception that Python has just raised to `me.error`. Needs the GIL."""
    cdef PyObject *kind = NULL
    cdef PyObject *error = NULL
    cdef PyObject *traceback = NULL
    machine.fetch_error(&kind, &error, &traceback)
    machine.normalize_error(&kind, &error, &traceback)
    me.error, me.sent_before_error = error, NOT_A_BATCH
    machine.release_object(kind)
    machine.release_object(traceback)


cdef int review(void *_unused) noexcept nogil:
    return -1 if call_python(reviewer) else 0


cdef void raise_when_python_runs() noexcept nogil:
    """Have the reviewer raise `error`: compiled code may swallow it, or call no channel again."""
    machine.add_pending_call(review, NULL)


cdef void consult_python(Thread *me) noexcept nogil:
    """Run the signal handlers, putting aside what they raise, and bring `cancelled` up to date."""
    swap(&me.alert, False)  # First, so that a later cancellation raises it again.
    cdef machine.GilState gil = machine.take_gil()
    if not me.error and (machine.check_signals() or call_python(reviewer)):
        put_error_aside(me)
        raise_when_python_runs()
    machine.give_gil(gil)


cdef void look_for_signals(Thread *me) noexcept nogil:
    """On the main thread, run the signal handlers if they are due."""
    cdef int64_t now = nanoseconds()
    # The clock costs more than a send, so a run of quick calls shares one reading.
    me.calls_to_clock = 16 if now - me.clock_read < 20_000 else 0
    me.clock_read = now
    if now >= me.signals_due:
        me.signals_due = now + SIGNAL_PERIOD
        consult_python(me)


cdef inline bint interrupted(Thread *me) noexcept nogil:
    """Whether the thread is cancelled, or a signal handler has raised."""
    if me.watches_signals:
        me.calls_to_clock -= 1
        if me.calls_to_clock < 0:
            look_for_signals(me)
    if load(&me.alert) or me.cancelled:  # That may have been another coroutine's cancellation.
        consult_python(me)
    return me.error != NULL or me.cancelled != 0


cdef void call_back(Thread *me, PyObject *wake) noexcept nogil:
    """Call a waiter's `wake`, and again if a signal handler cuts that short. Needs the GIL."""
    for _ in range(2):
        if not call_python(wake):
            break
        put_error_aside(me)
    if me.error:
        raise_when_python_runs()
