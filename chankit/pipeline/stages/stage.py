"""What all stages have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

from chankit._core.errors import checked_count
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.wiring import Station, Wiring
from chankit.pipeline.engine.worker import Worker
from chankit.tasks.task import name_of

# Small items need a deep buffer, to spread the cost of waking a thread. Batches and device arrays
# need only enough for stages to overlap.
ITEM_CAPACITY: Final = 32
BULK_CAPACITY: Final = 2


class Stage:
    """The description of a stage, which any number of runs share.

    Attributes:
        bulky: whether its items are batches or on a device, or were made from such.
        device: where it works, on a stream of its own.
        device_after: where its results are.
    """

    def __init__(
        self, inputs: Sequence[Stage], name: str, capacity: int | None, *, bulky: bool = False
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a stage's name must be a string, not {name!r}")
        self.inputs = inputs
        self.name = name
        self.bulky: bool = bulky or any(stage.bulky for stage in inputs)
        devices = {stage.device_after for stage in inputs}
        self.device_after: Any = devices.pop() if len(devices) == 1 else None
        self.device: Any = None
        if capacity is None:
            capacity = BULK_CAPACITY if self.bulky else ITEM_CAPACITY
        with self.checking():
            self.capacity = checked_count(capacity, "capacity", 0)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Name the stage in any complaint about its arguments."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise type(error)(f"stage {self.name!r}: {error}") from None

    def length(self) -> int | None:
        """How many items a run must account for up to here, if that is known beforehand."""
        lengths = [stage.length() for stage in self.inputs]
        return None if None in lengths else sum(filter(None, lengths))

    def wire(self, wiring: Wiring) -> Link:
        """Add this stage and those before it to a run, and return its output."""
        station = self.station(wiring, self.wire_inputs(wiring))
        self.staff(station)
        return station.outbox

    def wire_inputs(self, wiring: Wiring) -> list[Link]:
        return [stage.wire_for_worker(wiring) for stage in self.inputs]

    def wire_for_worker(self, wiring: Wiring) -> Link:
        """`wire`, for a reader that will refill the output if it is asked to."""
        return self.wire(wiring)

    def station(self, wiring: Wiring, inputs: Sequence[Link]) -> Station:
        return Station(wiring, self, inputs)

    def staff(self, station: Station) -> None:
        station.add(Worker(station), self.work)

    async def work(self, worker: Worker) -> None:
        """Run until the input ends, whose `ChannelClosed` then ends the stage likewise."""
        while True:
            await worker.give(*await worker.take())


def default_name(fn: object, name: str | None, kind: str) -> str:
    return name if name is not None else name_of(fn) if callable(fn) else kind


def check_callable(fn: object, what: str = "fn") -> None:
    if not callable(fn):
        raise TypeError(f"{what} must be callable, not a {type(fn).__name__}")
