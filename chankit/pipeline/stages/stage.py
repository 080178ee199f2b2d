"""What all stages have in common. Nothing here recurses, so a pipeline can have any depth."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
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

# A stage being wired. It yields those before it, is sent their outputs, and returns its own.
Wires = Generator["Wires", Link, Link]


class Stage:
    """The description of a stage, which any number of runs share.

    Attributes:
        bulky: whether its items are batches or on a device, or were made from such.
        has_origins: whether they travel with their origins, even in a run that reports nothing.
        device: where it works, on a stream of its own.
        device_after: where its results are.
        seed: that of the `indexed` data set that feeds it, if one does.
        calls: how many `map` and `filter` stages an item has passed by its end.
        keeps_place: whether its last result tells how much of its input needs no second reading.
        refills: whether its worker refills an input that asks for that.
    """

    keeps_place = False
    refills = True

    def __init__(
        self, inputs: Sequence[Stage], name: str, capacity: int | None, *, bulky: bool = False
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a stage's name must be a string, not {name!r}")
        self.inputs = inputs
        self.name = name
        self.bulky: bool = bulky or any(stage.bulky for stage in inputs)
        self.has_origins: bool = bulky or any(stage.has_origins for stage in inputs)
        devices = {stage.device_after for stage in inputs}
        self.device_after: Any = devices.pop() if len(devices) == 1 else None
        self.device: Any = None
        self.seed: int | None = next((each.seed for each in inputs if each.seed is not None), None)
        self.calls: int = max((stage.calls for stage in inputs), default=0)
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

    def length(self, given: int) -> int | None:
        """How many items it gives for so many, if none fails and that is known beforehand."""
        return given

    def total(self, given: int) -> int | None:
        """Likewise, how much weight a run must account for up to here."""
        return given

    def wire(self, wiring: Wiring, may_refill: bool = False) -> Wires:
        """Add this stage and those before it to a run. Its reader `may_refill` its output."""
        inputs = []
        for stage in self.inputs:
            inputs.append((yield stage.wire(wiring, self.refills)))
        station = self.station(wiring, inputs)
        self.staff(station)
        return station.outbox

    def station(self, wiring: Wiring, inputs: Sequence[Link]) -> Station:
        return Station(wiring, self, inputs)

    def staff(self, station: Station) -> None:
        Worker(station).plan(self.work)

    async def work(self, worker: Worker) -> None:
        """Run until the input ends, whose `ChannelClosed` then ends the stage likewise."""
        while True:
            await worker.give(*await worker.take())


def output_of(last: Stage, wiring: Wiring) -> Link:
    """Add every stage to a run."""
    under_way = [last.wire(wiring)]
    link: Any = None
    while under_way:
        try:
            under_way.append(under_way[-1].send(link))
            link = None
        except StopIteration as wired:
            under_way.pop()
            link = wired.value
    return link  # type: ignore[no-any-return]


def count_through(last: Stage, count: Callable[[Stage, int], int | None]) -> int | Stage:
    """Apply `count` from the sources on. Return the result, or else a stage that has none."""
    counts: dict[Stage, int] = {}
    stages = [last]
    while stages:
        stage = stages[-1]
        if uncounted := [each for each in stage.inputs if each not in counts]:
            stages += uncounted
        elif (result := count(stage, sum(counts[each] for each in stage.inputs))) is None:
            return stage
        else:
            counts[stages.pop()] = result
    return counts[last]


def default_name(fn: object, name: str | None, kind: str) -> str:
    return name if name is not None else name_of(fn) if callable(fn) else kind


def check_callable(fn: object, what: str = "fn") -> None:
    if not callable(fn):
        raise TypeError(f"{what} must be callable, not a {type(fn).__name__}")
