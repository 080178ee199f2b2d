"""A blocked operation, and the one claim that decides how it ends."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Any, Final

from chankit._core.wait_queue import Entry

if TYPE_CHECKING:
    from chankit._core.operation import Operation
    from chankit._core.strand import Strand

# How an operation ended: the index of the port that acted, its result, and the ticket that
# keeps a received item's place in line should it have to be put back.
Verdict = tuple[int, Any, int]

TIMED_OUT: Final[Verdict] = (-1, None, 0)
CANCELLED: Final[Verdict] = (-2, None, 0)
ABANDONED: Final[Verdict] = (-3, None, 0)
_SENT: Final[Verdict] = (0, None, 0)

# A signal that lands just before a thread sleeps, or on another thread, wakes nobody. So the main
# thread, which alone runs signal handlers, looks up this often.
SIGNAL_INTERVAL: Final = 0.05
_FOREVER: Final = threading.TIMEOUT_MAX


class Waiter(Entry):
    """One wait. Delivery, close, timeout and cancellation all race through `claim`.

    Kinds of waiter differ only in how they sleep and are woken. A plain send or receive puts its
    waiter in the queue as it is. Other operations give it a `WaiterEntry` for each port.
    """

    __slots__ = ("_cell", "operation", "scope")

    # Whether it can stop being live without being claimed.
    mortal = False
    only_claims = True

    def __init__(self, strand: Strand, operation: Operation) -> None:
        self._cell: dict[None, Verdict] = {}
        self.operation = operation
        self.scope = strand.scope if operation.cancellable else None

    def claim(self, verdict: Verdict) -> bool:
        """Decide the wait, unless it is decided. Return whether `verdict` is what stands."""
        # One atomic step, with or without the GIL, so no interrupt can leave it half done.
        return self._cell.setdefault(None, verdict) is verdict

    def decide(self, otherwise: Verdict) -> Verdict:
        """Return the verdict, which is `otherwise` if there was none."""
        while (verdict := self._cell.get(None)) is None:
            self.claim(otherwise)
        return verdict

    def verdict(self) -> Verdict | None:
        return self._cell.get(None)

    def give(self, result: Any, ticket: int = 0, key: int = 0) -> bool:
        if self.mortal and not self.is_live():
            return False
        return self.claim((key, result, ticket))

    def take(self, sent: Verdict = _SENT) -> bool:
        # True again for an entry that already won: if Ctrl-C struck between the claim and the
        # item's move into the buffer, the next attempt finishes the move.
        if self.mortal and not self.is_live():
            return self.verdict() is sent
        return self.claim(sent)

    def share(self, cell: Any) -> None:
        """Move the claim where compiled code can race for it. Nobody else knows the waiter yet.

        `cell` stands in for the dictionary, and for a thread's gate.
        """
        self._cell = cell

    def is_live(self) -> bool:
        """Whether someone would still take a delivery."""
        return not self._cell

    def wake(self) -> None:
        """End the sleep, if it is claimed. Safe from any thread, early, late and repeatedly."""
        raise NotImplementedError


class WaiterEntry(Entry):
    """The entry of a waiter, for its port at index `key`."""

    __slots__ = ("_sent", "_waiter")

    only_claims = True

    def __init__(self, waiter: Waiter, key: int, item: Any = None) -> None:
        self.item = item
        self._waiter = waiter
        self._sent: Verdict = (key, None, 0)

    def is_live(self) -> bool:
        return self._waiter.is_live()

    def give(self, result: Any, ticket: int = 0) -> bool:
        return self._waiter.give(result, ticket, self._sent[0])

    def take(self) -> bool:
        return self._waiter.take(self._sent)

    def wake(self) -> None:
        self._waiter.wake()


class ThreadWaiter(Waiter):
    """A waiter that blocks its thread."""

    __slots__ = ("_gate", "_longest_nap")

    def __init__(self, strand: Strand, operation: Operation) -> None:
        Waiter.__init__(self, strand, operation)
        self._longest_nap = SIGNAL_INTERVAL if strand.on_main_thread else _FOREVER
        self._gate = gate = threading.Lock()
        gate.acquire()

    def share(self, cell: Any) -> None:
        self._cell = self._gate = cell

    def wake(self) -> None:
        try:
            if self._cell:
                self._gate.release()
        except RuntimeError:  # someone else woke it first
            pass

    def sleep(self, timeout: float | None) -> None:
        """Block until woken, or for `timeout` seconds."""
        if timeout is None:
            nap = -1 if self._longest_nap is _FOREVER else self._longest_nap
            while not self._gate.acquire(True, nap):
                pass
            return
        deadline = time.monotonic() + timeout
        while timeout > 0 and not self._gate.acquire(True, min(timeout, self._longest_nap)):
            timeout = deadline - time.monotonic()
