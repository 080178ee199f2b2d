"""The stages that move arrays to a device and back."""

from __future__ import annotations

import functools
from typing import Any

from chankit._core.nested import flatten, map_leaves
from chankit.pipeline.data.stacking import is_on_device
from chankit.pipeline.engine.worker import BUSY, STARVED, Worker
from chankit.pipeline.executors.placement import Function
from chankit.pipeline.stages.calls import Map
from chankit.pipeline.stages.stage import Stage


class ToDevice(Map):
    def __init__(self, before: Stage, device: Any, name: str, capacity: int | None) -> None:
        if not hasattr(device, "upload_batch"):
            raise TypeError(f"stage {name!r}: give a device from get_device(), not {device!r}")
        super().__init__(before, device.upload_batch, name, capacity, bulky=True)
        self.device = self.device_after = device


class ToHost(Map):
    def __init__(self, before: Stage, name: str, capacity: int | None) -> None:
        super().__init__(before, _download, name, capacity, bulky=True)
        self.device_after = None

    async def apply(self, fn: Function, worker: Worker) -> None:
        await super().apply(functools.partial(fn, worker), worker)


def _download(worker: Worker, batch: Any) -> Any:
    leaves = {id(leaf): leaf for leaf in flatten(batch)[0] if is_on_device(leaf)}
    downloads = {key: leaf.start_download() for key, leaf in leaves.items()}
    for leaf in leaves.values():
        _wait_for_maker(worker, getattr(leaf, "values", leaf).ready)
    arrived = {key: download.result() for key, download in downloads.items()}
    return map_leaves(lambda leaf: arrived.get(id(leaf), leaf), batch)


def _wait_for_maker(worker: Worker, ready: Any) -> None:
    """Charge the wait for an array's values to the stage whose stream is making them."""
    if ready.done():
        return
    stations = worker.station.wiring.stations
    maker = next((each for each in stations if each.stream and each.stream is ready.stream), None)
    if maker is not None:
        worker.switch(STARVED)
        since = worker.since
        try:
            ready.wait()
        finally:
            worker.switch(BUSY)
            maker.device_seconds += worker.since - since
