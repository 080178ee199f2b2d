# cython: language_level=3, auto_pickle=False, binding=False, freethreading_compatible=True
# cython: autotestdict=False
"""Sends one thread's calls of built-in functions to handlers of its own.

A built-in function is called through a pointer in its C method table, which every reference to it
shares. So changing that pointer reaches `from time import sleep`, default arguments, bound methods
and `with lock:`, however long ago they were made.

- A thread with no handlers, or inside `with undiverted:`, goes straight on to the real function.
- A handler runs undiverted. It gets the calling frame, the function's `self` and the arguments. If
  it returns `NotImplemented`, the real function is called.
- A function keeps its slot for good, since a thread may be on its way through when it is restored.
"""

cimport cython
from cpython.object cimport PyObject

from types import BuiltinFunctionType


cdef extern from "Python.h":
    ctypedef void *PyCFunction

    ctypedef struct PyMethodDef:
        PyCFunction ml_meth
        int ml_flags

    ctypedef struct PyCFunctionObject:
        PyMethodDef *m_ml

    PyObject *calling_frame "(PyObject *)PyEval_GetFrame" ()
    PyObject *thread_dict "PyThreadState_GetDict" ()


cdef extern from "parts/trampolines.h":
    enum:
        SLOTS "CK_SLOTS"

    ctypedef PyObject **Vector "ck_vector"

    PyCFunction real "ck_real" [SLOTS]
    object (*detour "ck_detour") (int, object, Vector, Py_ssize_t, PyObject *)
    PyObject *own_handlers "ck_handlers"  # this thread's, borrowed from its `thread_dict`
    int suspensions "ck_suspensions"  # how many `with undiverted:` this thread is in

    PyCFunction trampoline "ck_trampoline" (int slot, int flags)


cdef PyMethodDef *tables[SLOTS]
cdef list names = []  # of the handler for each slot


def divert(builtin, str name not None):
    """Until `restore`, send calls of `builtin` to the calling thread's handler called `name`."""
    if not isinstance(builtin, BuiltinFunctionType):
        raise TypeError(f"{builtin!r} is not a built-in function")
    cdef PyMethodDef *table = (<PyCFunctionObject *>builtin).m_ml
    cdef int slot = 0
    while slot < len(names) and tables[slot] != table:
        slot += 1
    if slot == SLOTS or trampoline(slot, table.ml_flags) == NULL:
        raise RuntimeError(f"the testing kit cannot divert {builtin!r} on this Python")
    if slot == len(names):
        tables[slot], real[slot] = table, table.ml_meth
        names.append(name)
    table.ml_meth = trampoline(slot, table.ml_flags)


def restore():
    """Undo every `divert`."""
    for slot in range(len(names)):
        tables[slot].ml_meth = real[slot]


def set_handlers(dict handlers):
    """Give this thread its handlers, by name, or `None`."""
    global own_handlers
    own_handlers = NULL if handlers is None else <PyObject *>handlers
    (<dict>thread_dict())[Undiverted] = handlers


cpdef object handler_for(str name):
    """This thread's handler called `name`, unless it has none or is undiverted."""
    return None if own_handlers == NULL or suspensions else (<dict>own_handlers).get(name)


@cython.final
cdef class Undiverted:
    """A block in which this thread's calls are real. Such blocks nest."""

    def __enter__(self):
        global suspensions
        suspensions += 1

    def __exit__(self, kind, error, traceback):
        global suspensions
        suspensions -= 1


undiverted = Undiverted()


cdef object call_handler(int slot, owner, Vector items, Py_ssize_t count, PyObject *keywords):
    """`keywords` is a dictionary, or the names of the values that follow `items`, or NULL."""
    global suspensions
    handler = handler_for(names[slot])
    cdef PyObject *frame = calling_frame()
    if handler is None or frame == NULL:
        return NotImplemented
    arguments = [<object>items[index] for index in range(count)]
    named = {} if keywords == NULL else <object>keywords
    if isinstance(named, tuple):
        named = {name: <object>items[count + index] for index, name in enumerate(named)}
    suspensions += 1
    try:
        return handler(<object>frame, owner, *arguments, **named)
    finally:
        suspensions -= 1


detour = call_handler
