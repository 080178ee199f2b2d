"""Python's half of each thread's native state: cancellation, signals and failures."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from chankit._core.caller import current_strand
from chankit._core.strand import Strand
from chankit.native import layout, operations
from chankit.native.compiler import NULL, Atomic, address_of, allocate
from chankit.native.system import THREAD_KEY, python_api, reviewer

if TYPE_CHECKING:
    from chankit.native.state import NativeState


_set_thread_specific = python_api("PyThread_tss_set", ctypes.c_void_p, ctypes.c_void_p)
_thread_specific = python_api("PyThread_tss_get", ctypes.c_void_p)
_python_state = python_api("PyThreadState_Get")
_new_gate = python_api("PyThread_allocate_lock")
_shut_gate = python_api("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)
_keep = python_api("Py_IncRef", ctypes.py_object)
_release = python_api("Py_DecRef", ctypes.py_object)

_NESTED_FAILURES = 8

_local = threading.local()
_spare: list[layout.Thread] = []

# Every channel, by the address of its ring, which is all that compiled code can say.
states: weakref.WeakValueDictionary[layout.Ring, NativeState] = weakref.WeakValueDictionary()


def _new_shared() -> layout.Thread:
    shared, failures = allocate(layout.Thread), (layout.Failure * _NESTED_FAILURES)()
    _keep((shared, failures))  # For good: a peer may still wake it, even as the interpreter ends.
    for index, failure in enumerate(failures):
        previous = failures[index - 1]
        failure.previous, previous.next = address_of(previous), address_of(failure)
    shared.failure, shared.gate = address_of(failures[0]), _new_gate()
    _shut_gate(shared.gate, 0)
    return shared


def _saying(sent: int, error: BaseException) -> BaseException:
    if sent != layout.NOT_A_BATCH:
        vars(error)["sent"] = sent
    return error


class NativeThread:
    """The owner of one thread's `layout.Thread`, and the `Shadow` of strands that run there."""

    __slots__ = ("_strand_id", "address", "shared")

    def __init__(self) -> None:
        try:
            shared = _spare.pop()
        except IndexError:
            shared = _new_shared()
        self.shared, self.address, self._strand_id = shared, address_of(shared), 0
        shared.python_state = _python_state()
        shared.watches_signals = threading.get_ident() == threading.main_thread().ident
        shared.random = int.from_bytes(os.urandom(8), signed=True)
        shared.parker = shared.parked_on = NULL  # A fork leaves other threads in mid-wait.
        shared.alert = Atomic(1)  # Code that finds its channels in a list skips `follow`.
        _set_thread_specific(THREAD_KEY, self.address)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if finalizing():  # This module's names may be gone.
            return
        # A thread that calls back from C outlives its Python state, and may come again.
        if _thread_specific(THREAD_KEY) == self.address:
            _set_thread_specific(THREAD_KEY, None)
        _spare.append(self.shared)

    def review(self) -> None:
        """Raise what a signal handler raised, or else `follow`."""
        if address := self.shared.error:
            error: BaseException = ctypes.cast(address, ctypes.py_object).value
            self.shared.error = 0
            _release(error)
            raise _saying(self.shared.sent_before_error, error)
        self.follow()

    def follow(self) -> None:
        """Show compiled code the caller's cancellation, as it is now and as it changes."""
        strand = current_strand()
        strand.shadow, self._strand_id = self, id(strand)
        self.shared.cancelled = strand.is_cancelled()
        self.shared.known_closed = NULL

    def alert(self) -> None:
        operations.rouse(self.address, True)

    def parked_in(self, strand: Strand) -> str | None:
        address: object = self.shared.parked_on
        if address and id(strand) == self._strand_id:
            for reference in states.valuerefs():
                if (state := reference()) is not None and address in state.sides:
                    verb = "send" if address == state.sides[True] else "recv"
                    return f"compiled {verb} on {state}"
        return None

    def failure(self) -> BaseException:
        """The exception for the compiled call that has just failed."""
        self.review()
        failure = layout.Failure.from_address(self.shared.failure)  # type: ignore[arg-type]
        verdict, ring, sent = failure.verdict, failure.ring, failure.sent
        self.shared.failure = failure.previous
        if verdict == layout.INTERRUPTED:
            return _saying(sent, current_strand().cancellation())
        state = states[ring]
        if verdict == layout.TIMED_OUT:
            return _saying(sent, TimeoutError(f"a compiled call on {state} timed out"))
        return _saying(sent, state.closed_error(state.shut_result()))


def this_thread() -> NativeThread:
    try:
        thread: NativeThread = _local.thread
    except AttributeError:
        thread = _local.thread = NativeThread()
    return thread


class _Reviewer:
    """Compiled code tests its truth, since `PyObject_IsTrue` can also be a pending call."""

    def __bool__(self) -> bool:
        this_thread().review()
        return False


class NotedFailure(Exception):
    """What compiled code raises. Numba makes it once it has the GIL, and gets the real one."""

    def __new__(cls) -> NoReturn:
        raise this_thread().failure()


_keep(_reviewer := _Reviewer())
reviewer.value = id(_reviewer)
