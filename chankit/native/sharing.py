"""Lets a Python waiter stand in native queues, where compiled code can claim and wake it."""

from __future__ import annotations

import contextlib
import socket
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from chankit._core.caller import current_strand
from chankit._core.compiled import ABANDONED, CLAIMED, Waiter
from chankit.native import layout, operations
from chankit.native.layout import address_of
from chankit.native.threads import this_thread

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# The key of the port that acted, its result, and the ticket of an item.
Verdict = tuple[int, Any, int]

_SHARED_WORDS: Any = layout.Waiter.verdict, layout.Waiter.done


class Direction(Protocol):
    """What an `Attempt` needs of a port."""

    side: layout.Side

    def storage(self) -> NDArray[Any]: ...
    def result(self, items: NDArray[Any], closed: bool) -> Any: ...


class Attempt:
    """Native entries for some of an operation's ports, with the memory that they point to."""

    __slots__ = ("_entries", "_items", "_ports", "address", "count")

    def __init__(self, cases: Sequence[tuple[int, Direction]]) -> None:
        self._ports = dict(cases)
        self._items = {key: port.storage() for key, port in cases}
        self.count = len(cases)
        self._entries = entries = (layout.Entry * self.count)()
        self.address = address_of(entries[0])
        for entry, (key, port) in zip(entries, cases, strict=True):
            entry.side, entry.items = port.side, self._items[key].ctypes.data
            entry.key, entry.wanted = key, 1

    def verdict(self, address: int) -> Verdict:
        """What happened to the entry at `address`, which is done."""
        entry = layout.Entry.from_address(address)
        result = self._ports[entry.key].result(self._items[entry.key], bool(entry.closed))
        return entry.key, result, entry.ticket


class SharedClaim:
    """A waiter's claim, as native words, and the sleep of its thread. See `Waiter.share`."""

    __slots__ = ("_attempt", "_listed_in", "_shared", "_thread", "_wake", "address")

    def __init__(self, waiter: Waiter, attempt: Attempt) -> None:
        self._attempt = attempt
        self._shared = shared = layout.Waiter()
        self.address: Any = address_of(shared)
        self._listed_in: dict[Any, Waiter] = {}
        self._wake: object = None
        self._thread = this_thread().address
        strand, awaited = current_strand(), waiter.sleeper is not None
        dozes = not (awaited or strand.simulated)
        word, done = (self.address + each.offset for each in _SHARED_WORDS)
        waiter.share(self, word, done, self if dozes else waiter.sleeper)
        if dozes:
            shared.thread = self._thread
        elif awaited and (bell := _bell_of(strand)):
            shared.bell, self._listed_in = bell.address, bell.waiters
            bell.waiters[self.address] = waiter
        else:
            self._wake = waiter.wake
            shared.callback = id(self._wake)

    def verdict(self) -> Verdict:
        """What compiled code did, having claimed the waiter."""
        return self._attempt.verdict(self.settle())

    def settle(self, withdrawing: int = 0) -> int:
        """Wait until the claimant, if there is one, has finished. Return the claim word."""
        me = this_thread().address
        return operations.settle(me, self.address, self._attempt.address, withdrawing)

    def withdraw(self) -> None:
        """Leave every native queue. Afterwards only a doorbell can still refer to the waiter."""
        if self.settle(withdrawing=self._attempt.count) == CLAIMED:
            self.unlist()
        self._attempt.count, self._wake = 0, None

    def unlist(self) -> None:
        """Tell the doorbell, if there is one, that it will not ring for this waiter."""
        self._listed_in.pop(self.address, None)

    def sleep(self, nanoseconds: int) -> bool:
        return operations.doze(self._thread, self.address, nanoseconds)

    def wake(self) -> None:
        operations.rouse(self._thread, False)


def leave_native_queues(waiter: Waiter) -> None:
    """The waiter must be decided. Safe to repeat, from any thread."""
    if waiter.shared is not None:
        waiter.shared.withdraw()


_doorbells: weakref.WeakValueDictionary[int, Doorbell] = weakref.WeakValueDictionary()
_without_readers: set[type] = set()  # Kinds of loop, such as Windows' default one.


def _bell_of(strand: Any) -> Doorbell | None:
    if strand.simulated or strand.loop is None or type(strand.loop) in _without_readers:
        return None
    if (bell := _doorbells.get(id(strand.loop))) is None:
        try:
            bell = _doorbells[id(strand.loop)] = Doorbell(strand.loop)
        except NotImplementedError:
            _without_readers.add(type(strand.loop))
    return bell


class Doorbell:
    """A socket by which compiled code wakes an event loop, with no GIL and no helper thread.

    Only the loop refers to it, so it ends when the loop is closed.
    """

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self.waiters: dict[Any, Waiter] = {}
        self._inlet, self._outlet = socket.socketpair()
        self._outlet.setblocking(False)
        self._shared = layout.Bell(socket=self._inlet.fileno())
        self.address = address_of(self._shared)
        loop.add_reader(self._outlet, self._answer)

    def _answer(self) -> None:
        try:
            self._wake_the_stack()
        except BaseException:  # From a signal handler. Nobody would ring for these again.
            operations.take_woken(self.address)
            for waiter in list(self.waiters.values()):
                waiter.shared.settle()
                waiter.wake()
            raise

    def _wake_the_stack(self) -> None:
        # Bytes first: a waker that finds the stack empty after this sends another.
        with contextlib.suppress(BlockingIOError):
            self._outlet.recv(4096)
        woken, address = [], operations.take_woken(self.address)
        while address:
            woken.append(address)
            address = layout.Waiter.from_address(address).next  # type: ignore[assignment]
        for address in reversed(woken):
            self.waiters[address].shared.settle()  # The waker may still be using the socket.
            self.waiters[address].wake()
            del self.waiters[address]

    def __del__(self) -> None:
        # Nobody is left to take a delivery. If one has come, wait until its sender has rung.
        for waiter in list(self.waiters.values()):
            waiter.end(ABANDONED)
            waiter.shared.settle()
        self.waiters.clear()  # Else each would keep all the others alive.
        self._inlet.close()
        self._outlet.close()
