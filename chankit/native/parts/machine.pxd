"""The C that the other parts call. The GIL is taken by hand, so all of it is declared `nogil`."""

from cpython.object cimport PyObject
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t


cdef extern from "parts/machine.h" nogil:
    const int64_t NEVER "INT64_MAX"

    void fence "ck_fence" ()  # lets no later read pass an earlier write

    # Each starts to fetch a cache line. Atomic steps would fetch theirs one by one.
    void prefetch "ck_prefetch" (void *address)  # one that will be written
    void prefetch_to_read "ck_prefetch_to_read" (void *address)  # one that other cores may keep

    void send_byte "ck_send_byte" (int64_t socket)

    PyThreadState *attached_state "ck_attached_state" ()
    void *own_state "ck_own_state"  # this thread's `Thread`, or NULL


cdef extern from "Python.h" nogil:
    ctypedef int GilState "PyGILState_STATE"

    GilState take_gil "PyGILState_Ensure" ()
    void attach "PyEval_RestoreThread" (PyThreadState *)

    # These need the GIL.
    void give_gil "PyGILState_Release" (GilState)
    PyThreadState *detach "PyEval_SaveThread" ()
    int check_signals "PyErr_CheckSignals" ()
    void fetch_error "PyErr_Fetch" (PyObject **, PyObject **, PyObject **)
    void normalize_error "PyErr_NormalizeException" (PyObject **, PyObject **, PyObject **)
    void report_error "PyErr_WriteUnraisable" (PyObject *)
    int add_pending_call "Py_AddPendingCall" (int (*)(void *) noexcept nogil, void *)
    PyObject *call_object "PyObject_CallNoArgs" (PyObject *)
    void keep_object "Py_IncRef" (PyObject *)
    void release_object "Py_DecRef" (PyObject *)
