"""The stages that move arrays to a device and back, and hand them to PyTorch."""

from __future__ import annotations

import functools
import sys
from typing import Any

from chankit._core.nested import batch_leaves, map_batch
from chankit.pipeline.data.stacking import is_on_device
from chankit.pipeline.data.tensors import as_tensor, import_torch
from chankit.pipeline.engine.tally import BUSY, STARVED
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.executors.placement import Function
from chankit.pipeline.stages.batching import Batch
from chankit.pipeline.stages.mapping import Map
from chankit.pipeline.stages.stage import Stage


class ToDevice(Map):
    def __init__(self, before: Stage, device: Any, name: str, capacity: int | None) -> None:
        if not hasattr(device, "upload_batch"):
            device = _find_device(device, name)
        upload = device.upload_batch
        if isinstance(before, Batch) and (pinning := before.stacking_into(device.pinned)):
            # Only this stage sees those batches, so the device can read them where they lie.
            before, upload = pinning, functools.partial(upload, snapshot=False)
        super().__init__(before, upload, name, capacity, bulky=True)
        self.device = self.device_after = device


class ToHost(Map):
    def __init__(self, before: Stage, name: str, capacity: int | None) -> None:
        super().__init__(before, _download, name, capacity, bulky=True)
        self.device_after = None

    def function_for(self, worker: Worker) -> Function:
        return functools.partial(_download, worker)


class ToTorch(Map):
    def __init__(self, before: Stage, name: str, capacity: int | None) -> None:
        import_torch()
        super().__init__(before, _wrap, name, capacity, bulky=True)
        self.device_after = None

    def function_for(self, worker: Worker) -> Function:
        return functools.partial(_wrap, worker)


def _find_device(device: Any, stage: str) -> Any:
    torch_device: Any = getattr(sys.modules.get("torch"), "device", ())
    if not isinstance(device, (str, torch_device)):
        raise TypeError(
            f"stage {stage!r}: give a device from get_device(), its name or a torch.device, "
            f"not {device!r}"
        )
    from chankit.gpu import get_device  # Loads NumPy.

    try:
        return get_device(device)
    except ValueError as error:
        raise ValueError(f"stage {stage!r}: the device's {error}") from None


def _wrap(worker: Worker, batch: Any) -> Any:
    for leaf in filter(is_on_device, batch_leaves(batch)):
        _wait_for_maker(worker, leaf)
    return map_batch(as_tensor, batch)


def _download(worker: Worker, batch: Any) -> Any:
    leaves = {id(leaf): leaf for leaf in batch_leaves(batch) if is_on_device(leaf)}
    downloads = {key: leaf.start_download() for key, leaf in leaves.items()}
    for leaf in leaves.values():
        _wait_for_maker(worker, leaf)
    arrived = {key: download.result() for key, download in downloads.items()}
    return map_batch(lambda leaf: arrived.get(id(leaf), leaf), batch)


def _wait_for_maker(worker: Worker, array: Any) -> None:
    """Charge the wait for an array's values to the stage whose stream is making them."""
    ready = getattr(array, "values", array).ready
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
