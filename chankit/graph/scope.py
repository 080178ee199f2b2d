"""`Scope`: the persistent variables, and whose turn it is to use them.

A run that writes them keeps the turn to its end. One that only reads takes the turn just to pick
up their arrays, and a writer that finds readers about works on copies. So every run sees the
variables as some whole number of runs left them, and readers overlap with everyone.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from chankit._core.compiled import Latch
from chankit.gpu import Device, DeviceArray
from chankit.graph.places import host_copy, to_device, to_target

T = TypeVar("T")

# The tickets of the runs whose operation the caller is, or was started by.
enclosing_runs: ContextVar[tuple[Latch, ...]] = ContextVar("enclosing_runs", default=())


def new_ticket() -> Latch:
    """A place in a scope's line, which is set when its turn comes."""
    return Latch("a turn at a graph's variables")


class Cell:
    """A value that outlasts a run, in each place that has asked since it was last written."""

    __slots__ = ("copies",)

    def __init__(self, value: Any) -> None:
        self.copies: dict[Device | None, Any] = {None: value}

    def anywhere(self) -> Any:
        return self.copies[None] if None in self.copies else next(iter(self.copies.values()))

    def at(self, place: Device | None) -> Any:
        if place not in self.copies:
            source = self.anywhere()
            self.copies[place] = host_copy(source) if place is None else to_device(place, source)
        return self.copies[place]

    def unshare(self, place: Device | None) -> None:
        """Leave the present array in `place` to those who hold it."""
        self.copies[place] = copy.deepcopy(self.at(place))

    def as_target(self, device: Device) -> DeviceArray:
        """The array on `device`, for a kernel to write into."""
        target = self.at(device)
        if not (isinstance(target, DeviceArray) and target.writeable):
            target = self.copies[device] = to_target(device, target)
        return target


class Scope(Mapping[str, Any]):
    """The values of persistent variables, by name. Interpreters may share one.

    Reading gives a host copy, and assigning stores one. Both wait for a run that is writing.

    Args:
        values: values that win over the graphs' initial ones, such as another scope's `snapshot()`.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._cells = {name: Cell(host_copy(value)) for name, value in (values or {}).items()}
        self._readers: set[Latch] = set()
        self._lock = threading.Lock()  # Guards the line.
        self._line: dict[Latch, None] = {}  # The first has the turn, which guards the cells.

    def __getitem__(self, name: str) -> Any:
        cell = self._cells[name]
        return self._in_turn(lambda: host_copy(cell.anywhere()))

    def __setitem__(self, name: str, value: Any) -> None:
        cell, copies = self._cells[name], {None: host_copy(value)}
        self._in_turn(lambda: setattr(cell, "copies", copies))

    def snapshot(self) -> dict[str, Any]:
        """Host copies of all the variables, as they were at one moment between runs."""
        return self._in_turn(
            lambda: {name: host_copy(cell.anywhere()) for name, cell in self._cells.copy().items()}
        )

    def __contains__(self, name: object) -> bool:
        return name in self._cells

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells.copy())

    def __len__(self) -> int:
        return len(self._cells)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<Scope of {list(self)}>"

    def _declare(self, name: str, initial: Any) -> None:
        if name not in self._cells:
            self._cells.setdefault(name, Cell(host_copy(initial)))

    def _in_turn(self, action: Callable[[], T]) -> T:
        ticket = new_ticket()
        try:
            self._take_turn(ticket)
            result = action()
            self._end_turn(ticket)
        except BaseException:
            self._end_turn(ticket)
            raise
        return result

    def _take_turn(self, ticket: Latch) -> None:
        """Wait for the turn. Whatever happens here, `_end_turn` cleans up."""
        with self._lock:
            if any(enclosing in self._line for enclosing in enclosing_runs.get()):
                raise RuntimeError(
                    "an operation cannot use the scope that its own run is writing; "
                    "pass it the variable as an argument"
                )
            self._line[ticket] = None
            first = next(iter(self._line))
        if first is not ticket:
            ticket.wait()

    def _end_turn(self, ticket: Latch) -> None:
        """Leave the line. Safe to repeat."""
        with self._lock:
            self._line.pop(ticket, None)
            first = next(iter(self._line), None)
        if first is not None:
            first.set()
