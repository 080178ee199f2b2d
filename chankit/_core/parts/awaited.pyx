"""The two halves of `asend` and `arecv`: a first try, and what is awaited if that fails.

In trio every call is a checkpoint, so the first try always fails. The second half then asks trio
whether the task is cancelled, tries, and leaves only the letting of other tasks run to be awaited.
"""

cdef extern from "Python.h":
    ctypedef enum PySendResult:
        PYGEN_RETURN, PYGEN_ERROR, PYGEN_NEXT
    PySendResult PyIter_Send(object iterator, object value, PyObject **result) except PYGEN_ERROR
    void Py_DECREF(PyObject *)

cdef list trio_halves = []  # empty until a trio task has had an operation


def checkpoint_trio_with(raise_if_cancelled, let_others_run):
    """Both give awaitables, and `let_others_run(result)` gives that result."""
    trio_halves.append((raise_if_cancelled, let_others_run))


def asend_at_once(ChannelState state not None, item, timeout):
    seconds_of(timeout)
    return not in_trio() and state.send_at_once(item, False)


def arecv_at_once(ChannelState state not None, timeout):
    seconds_of(timeout)
    return blocked if in_trio() else state.recv_at_once(False)


def asend_later(ChannelState state not None, item, timeout):
    cdef bint may_try = trio_lets_it_try()
    if may_try and state.send_at_once(item, False):
        return trio_halves[0][1](None)
    cdef Transfer transfer = send_to(state, item, timeout)
    transfer.has_asked_trio = may_try
    return transfer


def arecv_later(ChannelState state not None, timeout):
    cdef bint may_try = trio_lets_it_try()
    if may_try and (item := state.recv_at_once(False)) is not blocked:
        return trio_halves[0][1](item)
    cdef Transfer transfer = receive_from(state, timeout)
    transfer.has_asked_trio = may_try
    return transfer


cdef bint trio_lets_it_try() except -1:
    """Whether this is a trio task that is not cancelled. If in doubt, an operation will ask."""
    cdef PyObject *result
    if not trio_halves or not in_trio() or running_loop() is not None:
        return False
    check = trio_halves[0][0]()
    cdef bint passed = PyIter_Send(check, None, &result) == PYGEN_RETURN
    Py_DECREF(result)
    if not passed:
        check.close()
    return passed
