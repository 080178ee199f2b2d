"""What a back end provides: memory, ordered queues of work, markers and a compiler.

A back end does as it is told and protects nobody. Which queue must wait for which marker, and
when memory may be reused, is decided once for all back ends in `stream.py` and `pool.py`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
HostArray: TypeAlias = NDArray[Any]
Values: TypeAlias = tuple[Any, ...]  # A kernel's `out` and arguments: views, numbers and tuples.
Launch: TypeAlias = Callable[[Values, Any], None]  # Queues a kernel on the given `Queue`.

# The type of a kernel's argument, in a form that is quick to build and to hash. A number is
# NumPy's character for its dtype ("f"); an array adds its dimensions ("f2"); a tuple is a tuple.
Kind: TypeAlias = "str | tuple[Kind, ...]"

# The kind of each type of number that both back ends compute with.
NUMBERS: dict[type, str] = {np.dtype(char).type: char for char in "?bhilqBHILQfdFD"}
NUMBERS |= {bool: "?", int: "q", float: "d", complex: "D"}

DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED = 1, 2, 3


@dataclass(slots=True, eq=False, weakref_slot=True)
class Allocation:
    """A run of bytes. `host` shows them, if the host can reach them."""

    address: int
    nbytes: int
    host: NDArray[np.uint8] | None = None
    owner: object = None  # Keeps another library's memory alive.
    tenancy: int = 0  # How often a pool has handed it out.


class View:
    """A C-contiguous array within an allocation. It does not keep the pool from reusing that."""

    __slots__ = ("address", "allocation", "dtype", "kind", "nbytes", "shape", "size")

    def __init__(
        self, allocation: Allocation, shape: Shape, dtype: np.dtype[Any], offset: int = 0
    ) -> None:
        self.allocation = allocation
        self.address = allocation.address + offset
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.kind = f"{dtype.char}{len(shape)}"

    @property
    def offset(self) -> int:
        return self.address - self.allocation.address

    def flat(self) -> View:
        return View(self.allocation, (self.size,), self.dtype, self.offset)

    def on_host(self) -> HostArray:
        return np.ndarray(self.shape, self.dtype, self.allocation.host, self.offset)

    def interface(self, writeable: bool = True) -> dict[str, Any]:
        """Its `__cuda_array_interface__`, but for the stream."""
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "strides": None,
            "data": (self.address if self.size else 0, not writeable),
        }


class WorkFailure:
    """An error in queued work, shared by all the work that needed its result."""

    def __init__(self, error: Exception) -> None:
        self._error = error
        self.reported = False

    def report(self) -> Exception:
        """A copy of the error, to be raised. The original would keep its catcher's arrays alive."""
        self.reported = True
        error = type(self._error).__new__(type(self._error), *self._error.args)
        vars(error).update(vars(self._error), __notes__=[*getattr(self._error, "__notes__", ())])
        return error


class Marker:
    """A point in a queue, which finishes once everything before it has."""

    __slots__ = ("_callbacks", "failure", "finished")

    def __init__(self) -> None:
        self.finished = False  # As far as the host knows; `poll` asks.
        self.failure: WorkFailure | None = None
        self._callbacks: list[Callable[[], object]] = []

    def poll(self) -> bool:
        """Whether it has finished. The host may touch memory only after hearing so from here."""
        return self.finished

    def then(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, on any thread, when it has finished."""
        self._callbacks.append(callback)
        if self.finished:
            self._call_back()

    def finish(self) -> None:
        self.finished = True
        self._call_back()

    def time(self) -> float:
        """When a finished, timed marker was reached, on the clock of `time.perf_counter`."""
        raise NotImplementedError

    def _call_back(self) -> None:
        # `then` and `finish` may both get here. Each callback goes to whichever pops it.
        while self._callbacks:
            try:
                callback = self._callbacks.pop()
            except IndexError:
                return
            callback()


class Signature(NamedTuple):
    """All that a kernel is compiled for."""

    ndim: int  # Of the shape that it runs over.
    out: Kind
    args: tuple[Kind, ...]
    fills_out: bool = False  # Whether each output has just the shape that it runs over.


class Program:
    """A compiled kernel. `typed` is Numba's result for the function of one element."""

    typed: Any

    def for_unchosen_out(self) -> Program:
        """The program for a call in which nobody chose the dtype of `out`."""
        return self

    def fixed_to(self, shape: Shape, values: Values) -> Launch | None:
        """A quick launch for just these shapes, if any. It takes only addresses from its views."""
        return None


class Queue(ABC):
    """Work that runs in order, apart from the host.

    Calls come under the device's lock and inside `with backend:`, and each run of them ends with
    `record`.
    """

    handle: int
    last: Marker | None = None
    failure: WorkFailure | None = None  # The oldest that began here and may be unreported.

    @abstractmethod
    def wait(self, marker: Marker) -> None:
        """Hold later work until `marker`, of this back end or a peer, has finished."""

    @abstractmethod
    def copy(self, target: View, source: View) -> None:
        """Copy between device memory, a peer's memory and pinned memory."""

    @abstractmethod
    def zero(self, target: View) -> None: ...

    @abstractmethod
    def launch(self, program: Any, shape: Shape, out: Any, args: tuple[Any, ...]) -> None:
        """Run `program` for each index of `shape`. Arrays come as views, perhaps in tuples."""

    @abstractmethod
    def record(self, causes: Sequence[Marker] = (), timed: bool = False) -> Marker:
        """Mark the end of the work so far, which fails if one of `causes` failed."""


class Backend(ABC):
    """One device. `with backend:` lets the calling thread use its queues."""

    name: str
    hardware: str  # For people to read.
    target: Hashable  # Back ends with equal targets share programs.
    cache_limit: int  # The default for how many idle bytes the pool may keep.
    dlpack_device: tuple[int, int]

    def __enter__(self) -> None:  # noqa: B027
        pass

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        pass

    def is_peer(self, other: Backend) -> bool:
        """Whether the queues here can wait for `other`'s markers and copy from its memory."""
        return type(other) is type(self)

    @abstractmethod
    def allocate(self, nbytes: int, pinned: bool) -> Allocation:
        """Raises `MemoryError` if there is too little."""

    @abstractmethod
    def free(self, allocation: Allocation, pinned: bool) -> None: ...

    @abstractmethod
    def open_queue(self) -> Queue:
        """A queue that lasts as long as the back end."""

    @abstractmethod
    def compile(self, function: Callable[..., None], signature: Signature) -> Program: ...

    def fence(self) -> Marker | None:
        """A marker after all that any library has queued here, or `None` if none can be had now.

        Only a back end on which other libraries queue work needs it.
        """
        raise NotImplementedError

    def connect(self, peer: Backend) -> None:  # noqa: B027
        """Prepare for copies between this back end and `peer`."""

    def host_access(self, allocation: Allocation, write: bool) -> None:  # noqa: B027
        """Hear that the host is about to touch this memory. Only a race checker cares."""

    def trim(self) -> None:  # noqa: B027
        """Give back whatever the back end itself has cached."""
