"""Python's half of each thread's native state: cancellation, signals and failures."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import NoReturn, Protocol

from chankit._core.caller import current_strand
from chankit._core.compiled import Shut
from chankit._core.strand import Strand
from chankit.native import layout, operations
from chankit.native.layout import NULL, address_of, allocate

_keep = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))

_NESTED_FAILURES = 8

_local = threading.local()
_spare: list[layout.Thread] = []


class RingOwner(Protocol):
    """What it takes to describe a wait on a channel, or a failure."""

    sides: tuple[layout.Side, layout.Side]

    def shut_result(self) -> Shut: ...
    def closed_error(self, shut: Shut, /) -> BaseException: ...


# Every channel, by the address of its ring, which is all that compiled code can say.
states: weakref.WeakValueDictionary[layout.Ring, RingOwner] = weakref.WeakValueDictionary()


def _new_shared() -> layout.Thread:
    shared, failures = allocate(layout.Thread), (layout.Failure * _NESTED_FAILURES)()
    _keep((shared, failures))  # For good: a peer may still wake it, even as the interpreter ends.
    for index, failure in enumerate(failures):
        previous = failures[index - 1]
        failure.previous, previous.next = address_of(previous), address_of(failure)
    shared.failure = address_of(failures[0])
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
        shared.watches_signals = threading.get_ident() == threading.main_thread().ident
        shared.random = int.from_bytes(os.urandom(8), signed=True)
        shared.parker = shared.parked_on = NULL  # A fork leaves other threads in mid-wait.
        shared.alert = True  # Code that finds its channels in a list skips `follow`.
        operations.adopt(self.address)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if finalizing():  # This module's names may be gone.
            return
        # A thread that calls back from C outlives its Python state, and may come again.
        operations.disown(self.address)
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


class NotedFailure(Exception):
    """What compiled code raises. Numba makes it once it has the GIL, and gets the real one."""

    def __new__(cls) -> NoReturn:
        raise this_thread().failure()


operations.set_reviewer(lambda: this_thread().review())
