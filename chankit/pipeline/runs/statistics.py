"""What a run has done, by stage and in all."""

from __future__ import annotations

from dataclasses import dataclass

from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.reports import printable
from chankit.pipeline.engine.tally import BACKED_UP, BUSY, STARVED
from chankit.pipeline.engine.wiring import Station, Wiring


@dataclass(frozen=True)
class StageStats:
    """One stage. Its times are in seconds, summed over its workers.

    Attributes:
        name: its `name=`, or else its function's.
        workers: how many calls it can run at once.
        items: how many it has passed on. A batch is one.
        failed: how many of its items have failed.
        dropped: how many of its items it has left out.
        rate: `items` per second, from the start of the run until the stage ended.
        busy: time in its function, and time that `to_host` waited for its work on a device.
        starved: time waiting for input.
        blocked: time waiting for room for its output.
        retried: how many calls it has made again.
    """

    name: str
    workers: int
    items: int
    failed: int
    dropped: int
    rate: float
    busy: float
    starved: float
    blocked: float
    retried: int = 0


@dataclass(frozen=True)
class RunStats:
    """A run at one instant. Printing it gives a table, and `stats[name]` gives one stage.

    The totals count a batch as the items in it. Once the run is left, `taken + added` equals
    `delivered + failed + dropped + abandoned`.

    Attributes:
        stages: each stage, after those that feed it.
        seconds: since the run began, until it was left.
        taken: items taken from the source.
        added: further items that stages made or repeated, less those that `through` combined or
            left out.
        delivered: items that the consumer has received.
        failed: items sent to `errors=`, and the one whose exception the consumer got.
        dropped: items that a stage such as `filter` or `skip` left out.
        abandoned: items that were still on their way when the run was left; 0 until then.
    """

    stages: tuple[StageStats, ...]
    seconds: float
    taken: int
    added: int
    delivered: int
    failed: int
    dropped: int
    abandoned: int

    @property
    def bottleneck(self) -> str:
        """The name of the stage with the most busy time per worker."""
        return max(self.stages, key=lambda stage: stage.busy / stage.workers).name

    def __getitem__(self, name: str) -> StageStats:
        """The first stage of that name."""
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise KeyError(f"no stage {name!r} among {[stage.name for stage in self.stages]}")

    def __str__(self) -> str:
        from tabulate import tabulate

        headers = ["stage", "workers", "items", "items/s", "busy s", "starved s", "blocked s"]
        rows = [
            [
                printable(stage.name),
                stage.workers,
                stage.items,
                f"{stage.rate:,.1f}",
                *(f"{seconds:.3f}" for seconds in (stage.busy, stage.starved, stage.blocked)),
                stage.failed,
                stage.dropped,
            ]
            for stage in self.stages
        ]
        table = tabulate(
            rows,
            [*headers, "failed", "dropped"],
            disable_numparse=True,
            colalign=["left"] + ["right"] * 8,
        )
        taken = f"{self.taken} taken" + (f" and {self.added} added" if self.added else "")
        return (
            f"{table}\n{taken} in {self.seconds:.3f} s: {self.delivered} delivered, "
            f"{self.failed} failed, {self.dropped} dropped, {self.abandoned} abandoned. "
            f"Bottleneck: {printable(self.bottleneck)}"
        )


def measure(
    wiring: Wiring, output: Link, raised: BaseException | None, left_at: float | None
) -> RunStats:
    """`raised` is the failure that the consumer got. `left_at` is `None` while the run is live."""
    now = wiring.runtime.now() if left_at is None else left_at
    stations = wiring.stations
    workers = [worker for station in stations for worker in station.workers]
    delivered = output.received()
    failed = sum(worker.failed for worker in workers)
    failed += next((weight for error, weight in wiring.fatal if error is raised), 0)
    dropped = sum(worker.dropped for worker in workers) + sum(link.dropped for link in wiring.links)
    taken = sum(worker.created for worker in wiring.sources)
    created = sum(station.created() for station in stations)
    return RunStats(
        stages=tuple(_measure_stage(station, now) for station in stations),
        seconds=now - wiring.started_at,
        taken=taken,
        added=created - taken,
        delivered=delivered,
        failed=failed,
        dropped=dropped,
        abandoned=0 if left_at is None else created - delivered - failed - dropped,
    )


def _measure_stage(station: Station, now: float) -> StageStats:
    workers, seconds = station.workers, station.seconds(now)
    items = station.outbox.items - station.outbox.dropped_items
    elapsed = (now if station.ended_at is None else station.ended_at) - station.wiring.started_at
    # While its stream was the hold-up, its thread was waiting, most likely for room.
    on_device = station.device_seconds
    return StageStats(
        name=station.name,
        workers=sum(worker.timed for worker in workers),
        items=items,
        failed=sum(worker.items_failed for worker in workers),
        dropped=sum(worker.items_dropped for worker in workers) + station.outbox.dropped_items,
        rate=items / elapsed if elapsed > 0 else 0.0,
        busy=seconds[BUSY] + on_device,
        starved=seconds[STARVED],
        blocked=max(0.0, seconds[BACKED_UP] - on_device),
        retried=sum(worker.retried for worker in workers),
    )
