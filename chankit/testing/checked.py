"""A CPU device that shows what a GPU would hide.

The race checker sits beneath the streams and pools, and sees only what a driver would: queues,
waits, and the memory that each operation touches. Each queue carries a vector clock. An access
must follow every conflicting one by a chain of waits, however the work happened to be timed. The
host may touch or free memory only after it has seen the work on it finish.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest import mock
from weakref import WeakKeyDictionary

from chankit._core.arrays import is_bfloat16
from chankit._core.errors import checked_count
from chankit.gpu.backends.cpu import CpuBackend, CpuQueue, Job
from chankit.gpu.backends.interface import (
    Allocation,
    Marker,
    Program,
    Queue,
    Shape,
    Signature,
    View,
)
from chankit.gpu.device import Device

FLOAT_POISON = 0xFF  # Every byte so makes a NaN of any width.
OTHER_POISON = 0xA5


class StreamRace(RuntimeError):
    """Two accesses to one piece of memory, one of them a write, that nothing puts in order."""


def checked_device(*, memory: int | None = None) -> Device:
    """A new CPU device for tests, with at most `memory` bytes if that is given.

    A kernel's bad index is an `IndexError` for whoever waits on its result. New memory holds NaN
    for floats and the byte `0xA5` otherwise; pinned memory holds `0xFF`, which as a float is NaN.
    An unordered access or early reuse is a `StreamRace`. An integer that does not fit an `out`
    whose dtype nobody chose is a `RuntimeWarning`.
    """
    if memory is not None:
        memory = checked_count(memory, "memory", 0)
    return Device(CheckedBackend(f"checked:{next(_numbers)}", memory))


class Access(NamedTuple):
    queue: CheckedQueue
    tick: int
    what: str


@dataclass
class History:
    """The accesses to one allocation that a later one could conflict with."""

    tenancy: int = -1
    leftover: list[Access] = field(default_factory=list)  # Earlier tenants'.
    write: list[Access] = field(default_factory=list)  # At most one.
    reads: dict[Queue, Access] = field(default_factory=dict)

    def admit(
        self, allocation: Allocation, what: str, write: bool, follows: Callable[[Access], bool]
    ) -> bool:
        """Raise if this access races. Return whether it is a new tenant's first."""
        if fresh := self.tenancy != allocation.tenancy:
            self.leftover += [*self.write, *self.reads.values()]
            self.tenancy, self.write, self.reads = allocation.tenancy, [], {}
        for earlier in self.leftover:
            if not follows(earlier):
                raise StreamRace(f"early reuse: {what} does not wait for {earlier.what}")
        for earlier in [*self.write, *(self.reads.values() if write else ())]:
            if not follows(earlier):
                raise StreamRace(f"unordered access: {what} does not wait for {earlier.what}")
        if write:
            self.leftover, self.write, self.reads = [], [], {}
        return fresh and allocation.owner is None


_numbers = itertools.count()
_lock = threading.RLock()  # Guards the histories and each queue's `seen_by_host`.
_histories: WeakKeyDictionary[Allocation, History] = WeakKeyDictionary()


class CheckedJob(Job):
    __slots__ = ("clock",)

    clock: dict[CheckedQueue, int]

    def poll(self) -> bool:
        if not self.finished:
            return False
        with _lock:
            for queue, tick in self.clock.items():
                queue.seen_by_host = max(queue.seen_by_host, tick)
        return True


class CheckedQueue(CpuQueue):
    def __init__(self) -> None:
        super().__init__()
        self.seen_by_host = 0
        # The last job of each queue that new work here follows. What the host has seen is left
        # out on purpose: it depends on timing, and the streams never rely on it.
        self._clock: dict[CheckedQueue, int] = {self: 1}

    def wait(self, marker: Marker) -> None:
        assert isinstance(marker, CheckedJob)
        for queue, tick in marker.clock.items():
            self._clock[queue] = max(tick, self._clock.get(queue, 0))
        super().wait(marker)

    def copy(self, target: View, source: View) -> None:
        self._touch(source, "a copy", write=False)
        self._touch(target, "a copy", write=True)
        super().copy(target, source)

    def zero(self, target: View) -> None:
        self._touch(target, "zeroing", write=True)
        super().zero(target)

    def launch(self, program: Any, shape: Shape, out: Any, args: tuple[Any, ...]) -> None:
        for views, write in ((args, False), (out, True)):
            for view in _views(views):
                self._touch(view, f"kernel {program.name!r}", write)
        super().launch(program, shape, out, args)

    def record(self, causes: Sequence[Marker] = (), timed: bool = False) -> Marker:
        assert isinstance(self._next, CheckedJob)
        self._next.clock = self._clock.copy()
        self._clock[self] += 1
        return super().record(causes, timed)

    def _new_job(self) -> Job:
        return CheckedJob()

    def _touch(self, view: View, who: str, write: bool) -> None:
        what = f"the {'write' if write else 'read'} of {view.dtype}{list(view.shape)} by {who}"
        access = Access(self, self._clock[self], what)
        with _lock:
            history = _histories.setdefault(view.allocation, History())
            fresh = history.admit(view.allocation, what, write, self._follows)
            if write:
                history.write = [access]
            else:
                history.reads[self] = access
        if fresh:
            poison = (
                FLOAT_POISON if view.dtype.kind in "fc" or is_bfloat16(view.dtype) else OTHER_POISON
            )
            self._add(partial(_fill, view.allocation, poison), brief=False)

    def _follows(self, earlier: Access) -> bool:
        return self._clock.get(earlier.queue, 0) >= earlier.tick


class CheckedBackend(CpuBackend):
    target = "checked"

    def __init__(self, name: str, memory: int | None) -> None:
        super().__init__(name)
        self._capacity = memory
        self._allocated = 0

    def allocate(self, nbytes: int, pinned: bool) -> Allocation:
        with _lock:
            if not pinned and self._capacity is not None:
                if self._allocated + nbytes > self._capacity:
                    raise MemoryError
                self._allocated += nbytes
        return super().allocate(nbytes, pinned)

    def free(self, allocation: Allocation, pinned: bool) -> None:
        self._touch_on_host(allocation, "freeing", write=True)
        if not pinned:
            with _lock:
                self._allocated -= allocation.nbytes
        super().free(allocation, pinned)

    def open_queue(self) -> Queue:
        return CheckedQueue()

    def compile(self, function: Callable[..., None], signature: Signature) -> Program:
        from numba import config

        from chankit.gpu.backends.cpu_program import CpuProgram

        # The setting reaches the kernel's helpers too, where an option would not; the caller holds
        # Numba's compiler lock. Unaligned array types keep their checked and plain builds apart.
        with mock.patch.object(config, "BOUNDSCHECK", 1):
            return CpuProgram(function, signature, aligned=False, count_overflows=True)

    def host_access(self, allocation: Allocation, write: bool) -> None:
        if self._touch_on_host(allocation, f"the host's {'write' if write else 'read'}", write):
            _fill(allocation, FLOAT_POISON)

    def _touch_on_host(self, allocation: Allocation, what: str, write: bool) -> bool:
        with _lock:
            history = _histories.setdefault(allocation, History())
            return history.admit(allocation, what, write, lambda a: a.queue.seen_by_host >= a.tick)


def _fill(allocation: Allocation, byte: int) -> None:
    assert allocation.host is not None
    allocation.host.fill(byte)


def _views(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _views(item)
