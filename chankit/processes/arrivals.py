"""In a child, the rings that its parent has sent beside a call, until its pickle claims them."""

from __future__ import annotations

import gc
import queue
import weakref

from chankit.processes import watcher
from chankit.processes.shared import Ring

_arrived: queue.SimpleQueue[tuple[int, Ring | OSError | MemoryError]] = queue.SimpleQueue()
claimed: list[weakref.ref[Ring]] = []


def admit(ticket: int, fd: int | None, capacity: int, seat: int | None) -> None:
    """With a `seat`, this process has had the channel since before it could know."""
    try:
        if fd is None:
            raise OSError("a ProcessChannel could not cross: this process has too many open files")
        ring = Ring(fd, capacity)
        if seat is not None:
            watcher.seat(ring, seat)
    except (OSError, MemoryError) as error:
        _arrived.put((ticket, error))
    else:
        _arrived.put((ticket, ring))


def claim(ticket: int) -> Ring:
    """Those before it were for calls that the parent took back, or that could not be unpickled."""
    while (arrival := _arrived.get())[0] != ticket:
        pass
    if not isinstance(ring := arrival[1], Ring):
        raise ring
    claimed.append(weakref.ref(ring))
    return ring


def let_go() -> None:
    """After a call. A cycle must not keep its channels, or a later death would close them."""
    for generation in 1, 2:
        if any(ring() for ring in claimed):
            gc.collect(generation)
    claimed.clear()
