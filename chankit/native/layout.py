"""Python's view of the memory that `parts/layout.pyx` defines, and explains.

A struct's class also stands for its address, which is an `int` when the program runs.
"""

from __future__ import annotations

import ctypes
import inspect
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

S = TypeVar("S", bound=ctypes.Structure)

NULL: Any = 0
NEVER = 2**63 - 1

PENDING, TIMED_OUT, INTERRUPTED, MET_CLOSE = 0, -1, -2, -3
NOT_A_BATCH = -1
OPEN, CLOSED, CLOSED_WITH_ERROR = 0, 1, 2
BLOCK, DROP_OLDEST, DROP_NEWEST = 0, 1, 2
RECEIVER_WAITS, SENDER_WAITS, VACANT, COPYING, SERVED = 0, 1, 2, 3, 4
AWAKE, ASLEEP, NOTIFIED = 0, 1, 2

LARGEST_MEETING_ITEM = 48  # The rest of the meeting place's cache line.

# Processors fetch cache lines in pairs, so data that two cores write must lie this far apart.
_SPACING = 128

Gap = ctypes.Array[ctypes.c_int64]


def allocate_bytes(size: int) -> NDArray[np.uint8]:
    """Return zeroed memory that starts a cache line, and shares none with anything else."""
    memory = np.zeros(size + 2 * _SPACING, np.uint8)
    return memory[-memory.ctypes.data % _SPACING :][:size]


def allocate(cls: type[S]) -> S:
    """Return a struct in such memory."""
    return cls.from_buffer(allocate_bytes(ctypes.sizeof(cls)).data)


def address_of(value: S) -> S:
    """Return the address of a struct, which is how compiled code and other structs name it."""
    return cast(S, ctypes.addressof(value))


def _struct(cls: type[S]) -> type[S]:
    """Lay out one word for each annotation that is not a `Gap`."""
    cls._fields_ = [
        (name, ctypes.c_int64 * 8 if kind == "Gap" else ctypes.c_int64)
        for name, kind in inspect.get_annotations(cls).items()
    ]
    return cls


@_struct
class Ring(ctypes.Structure):
    senders: Side
    receivers: Side
    start: int
    end: int
    item_size: int
    capacity: int
    closed: int
    returned: Entry
    meeting: Meeting
    overflow: int
    dropped: int


@_struct
class Side(ctypes.Structure):
    lock: int
    limit: int
    lead: int
    cursor: int
    first_peer: Entry
    last_peer: Entry
    claims: int
    sends: int
    other: Side
    ring: Ring
    before_count: Gap
    count: int
    stalls: int


@_struct
class Meeting(ctypes.Structure):
    barred: int
    state: int
    item: int
    rest_of_item: Gap


@_struct
class End(ctypes.Structure):
    ring: int
    siblings: Siblings
    pinned: int


@_struct
class Siblings(ctypes.Structure):
    still_open: int
    stand_in: Ring


@_struct
class Entry(ctypes.Structure):
    side: Side
    items: int
    wanted: int
    key: int
    moved: int
    closed: int
    ticket: int
    waiter: Waiter
    previous: Entry
    next: Entry
    ring_to_lock: int


@_struct
class Waiter(ctypes.Structure):
    verdict: int
    thread: Thread
    bell: Bell
    callback: int
    next: Waiter
    before_done: Gap
    done: int
    after_done: Gap


@_struct
class Bell(ctypes.Structure):
    woken: int
    socket: int


@_struct
class Thread(ctypes.Structure):
    parker: int
    gate: int
    after_parker: Gap
    alert: int
    parked_on: int
    python_state: int
    woken: Waiter
    random: int
    cancelled: int
    error: int
    sent_before_error: int
    watches_signals: int
    calls_to_clock: int
    clock_read: int
    signals_due: int
    no_yield_until: int
    shares_core: int
    idle: int
    known_closed: Ring
    failure: Failure


@_struct
class Failure(ctypes.Structure):
    verdict: int
    ring: Ring
    sent: int
    previous: Failure
    next: Failure
