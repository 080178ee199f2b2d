"""Pools of device and pinned memory, and the record of who last touched each piece.

Memory comes back when its last reference goes, which may be long before the device is done with
it. So it comes back with the events of its last use, and its next tenant inherits them: a stream
waits for them before its first access, and the host waits before it writes or frees.

Memory that another library has had may be in use on streams that we know nothing of. It is held
back until the back end can give a fence, an event after all work on the device.
"""

from __future__ import annotations

import gc
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chankit.gpu.backends.interface import Allocation, Queue
from chankit.gpu.context import Context
from chankit.gpu.event import Event

SMALLEST_CLASS = 512
FINE_CLASSES_FROM = 1 << 20
LARGEST_REQUEST = 1 << 60

# Taking a busy block ties one stream to another, so a class first grows by this many. The host
# waits for a busy block only if they also add up to `HOST_LEAD_BYTES`.
BUSY_BLOCKS = 4
HOST_LEAD_BYTES = 64 << 20


def size_class(nbytes: int) -> int:
    """Round up to a power of two or, above 1 MiB, to one of four steps between two powers."""
    power = max(SMALLEST_CLASS, 1 << (nbytes - 1).bit_length())
    step = power if power <= FINE_CLASSES_FROM else power // 8
    return max(step, -(-nbytes // step) * step)


class Usage(weakref.ref["Memory"]):
    """Who last touched a `Memory`. The device's lock guards `written`, `reads` and `inherited`.

    It is the pool's weak reference to that memory, so it outlives it. With a finalizer instead, the
    garbage collector would finalize the events too, and Ctrl-C could strike there and be lost.
    """

    __slots__ = ("allocation", "exported", "inherited", "nbytes", "reads", "written")

    allocation: Allocation
    nbytes: int
    inherited: Sequence[Event]  # The last tenant's use, until the first write here.
    written: Event | None
    reads: dict[Queue, Event]  # The last on each queue since `written`.
    exported: bool  # Whether another library may have queued work on it.

    def before_read(self) -> Sequence[Event]:
        """The events that a read must follow."""
        return self.inherited if self.written is None else (self.written,)

    def before_write(self) -> Sequence[Event]:
        """The events that a write must follow. Each read has itself followed the last write."""
        return tuple(self.reads.values()) or self.before_read()


class Memory:
    """One tenancy of an allocation, shared by all views of it."""

    __slots__ = ("__weakref__", "allocation", "pool", "usage")

    def __init__(
        self, pool: Pool, allocation: Allocation, nbytes: int, inherited: Sequence[Event] = ()
    ) -> None:
        self.pool = pool
        self.allocation = allocation
        # The callback can run anywhere, even under the pool's lock, so it only leaves a note.
        self.usage = usage = Usage(self, pool.returned.append)
        usage.allocation, usage.nbytes, usage.inherited = allocation, nbytes, inherited
        usage.written, usage.reads, usage.exported = None, {}, False
        pool.tenants.add(usage)


class PooledBlock(NamedTuple):
    """An allocation without a tenant."""

    allocation: Allocation
    last_use: Sequence[Event]

    def is_free_for(self, stream: object) -> bool:
        """Whether `stream`, or the host, could use it without waiting."""
        for event in self.last_use:
            if (stream is None or event.stream is not stream) and not event.done():
                return False
        return True


class Pool:
    """Allocations of one kind, by size class. Idle ones beyond `limit` bytes are freed."""

    def __init__(
        self, context: Context, reclaim: Callable[[], None], pinned: bool, limit: int
    ) -> None:
        self._context = context
        self._backend = context.backend
        self._reclaim = reclaim  # Frees all that the device has cached.
        self._pinned = pinned
        self.limit = limit
        self.tenants: set[Usage] = set()
        self.returned: deque[Usage] = deque()  # Tenants whose memory is gone.
        # Guards all below. Nothing waits for the device under it.
        self._lock = threading.Lock()
        self._shelves: dict[int, deque[PooledBlock]] = {}  # Oldest first.
        self._unfenced: dict[int, list[PooledBlock]] = {}
        self._adopted: list[
            PooledBlock
        ] = []  # Other libraries', to be let go once they are not busy.
        self.misses = 0
        self.in_use = 0  # As requested; the other counts are of whole blocks.
        self.peak = 0
        self.cached = 0  # On the shelves, or unfenced.
        self.reserved = 0

    def take(self, nbytes: int, stream: object) -> Memory:
        """Memory that `stream` will use first. If that is `None`, the host may write it at once."""
        size = size_class(nbytes)
        with self._lock:
            self._shelve_returned()
            block = self._pick(size, stream)
            if block is not None:
                self.cached -= size
                memory = self._lend(block, nbytes)
        # A fence could ruin a capture that we failed to notice, so one serves several blocks.
        if len(self._unfenced.get(size, ())) >= BUSY_BLOCKS:
            self._fence()
        if self._adopted or self.cached > self.limit:
            self.tidy()
        if block is None:
            allocation = self._allocate(size, nbytes)
            with self._lock:
                self.misses += 1
                self.reserved += size
                memory = self._lend(PooledBlock(allocation, ()), nbytes)
        if stream is None:
            for event in memory.usage.inherited:
                if not event.done():
                    event._settle()
            self._backend.host_access(memory.allocation, write=True)
            memory.usage.inherited = ()
        return memory

    def adopt(self, allocation: Allocation) -> Memory:
        """Another library's memory, whose owner is kept until the work on it has ended."""
        self.tidy()  # Or a loop that never allocates would keep every owner.
        return Memory(self, allocation, 0)

    def tidy(self, keep: int | None = None) -> None:
        """Bring the counts up to date, and free idle blocks beyond `keep` bytes, or the limit."""
        keep = self.limit if keep is None else keep
        with self._lock:
            self._shelve_returned()
        if self._unfenced and self.cached > keep:
            self._fence()
        with self._lock:
            adopted = self._adopted  # Their owners' finalizers must not run under the lock.
            self._adopted = [block for block in adopted if not block.is_free_for(None)]
            idle = self._evict(keep)
        for allocation in idle:
            self._backend.free(allocation, self._pinned)

    def settle(self) -> None:
        """Wait until no block without a tenant is busy, so that `tidy` can free them."""
        with self._lock:
            self._shelve_returned()
        if self._unfenced:
            self._fence()
        with self._lock:
            blocks = itertools.chain(self._adopted, *self._shelves.values())
            busy = [event for block in blocks for event in block.last_use]
        for event in busy:
            event._settle()

    def reset_peak(self) -> None:
        with self._lock:
            self._shelve_returned()
            self.peak = self.in_use

    def _shelve_returned(self) -> None:
        while self.returned:
            usage = self.returned.popleft()
            self.tenants.discard(usage)
            block = PooledBlock(usage.allocation, usage.before_write())
            if block.allocation.owner is not None:
                self._adopted.append(block)
                continue
            self.in_use -= usage.nbytes
            self.cached += block.allocation.nbytes
            if usage.exported:
                self._unfenced.setdefault(block.allocation.nbytes, []).append(block)
            else:
                self._shelve(block)

    def _shelve(self, block: PooledBlock) -> None:
        shelf = self._shelves.pop(block.allocation.nbytes, None) or deque()
        shelf.append(block)
        self._shelves[block.allocation.nbytes] = shelf

    def _fence(self) -> None:
        """Shelve the blocks that other libraries have had, if a fence can be had now."""
        with self._lock:
            held, self._unfenced = self._unfenced, {}  # Any that come later need a later fence.
        marker = None
        try:
            marker = self._backend.fence()
        finally:
            with self._lock:
                for size, blocks in held.items():
                    if marker is None:
                        self._unfenced.setdefault(size, []).extend(blocks)
                        continue
                    fence = Event(self._context, None, marker)
                    for allocation, last_use in blocks:
                        self._shelve(PooledBlock(allocation, (*last_use, fence)))

    def _evict(self, keep: int) -> list[Allocation]:
        """Take idle blocks off the shelves. Busy ones stay, since they hold back the host."""
        idle = []
        for size, shelf in self._shelves.items():  # The class longest unused is first.
            position = 0
            while position < len(shelf) and self.cached > keep:
                if shelf[position].is_free_for(None):
                    idle.append(shelf[position].allocation)
                    del shelf[position]
                    self.cached -= size
                    self.reserved -= size
                else:
                    position += 1
        return idle

    def _pick(self, size: int, stream: object) -> PooledBlock | None:
        if not (shelf := self._shelves.get(size)):
            return None
        # The newest block is the likeliest to be in a cache, and the oldest to be finished.
        if shelf[-1].is_free_for(stream):
            return shelf.pop()
        for position in range(min(len(shelf) - 1, BUSY_BLOCKS)):
            if (block := shelf[position]).is_free_for(stream):
                del shelf[position]
                return block
        if len(shelf) >= BUSY_BLOCKS and (stream or len(shelf) * size >= HOST_LEAD_BYTES):
            return shelf.popleft()
        return None

    def _lend(self, block: PooledBlock, nbytes: int) -> Memory:
        block.allocation.tenancy += 1
        self.in_use += nbytes
        self.peak = max(self.peak, self.in_use)
        return Memory(self, block.allocation, nbytes, block.last_use)

    def _allocate(self, size: int, nbytes: int) -> Allocation:
        if size <= LARGEST_REQUEST:
            try:
                return self._backend.allocate(size, self._pinned)
            except MemoryError:
                gc.collect()  # Arrays may be held only by cycles.
                self._reclaim()
            try:
                return self._backend.allocate(size, self._pinned)
            except MemoryError:
                pass
        raise MemoryError(
            f"{self._backend.name} is out of {'pinned ' if self._pinned else ''}memory: "
            f"{nbytes:,} bytes were asked for, with {self.in_use:,} in use"
        )
