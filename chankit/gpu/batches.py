"""What `Device.upload_batch` and `Device.pin_batch` make of each leaf of a batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from chankit.gpu import dlpack, exchange, transfer
from chankit.gpu.array import DeviceArray
from chankit.gpu.engine import Engine
from chankit.gpu.ragged import Ragged


def upload_leaf(engine: Engine, snapshot: bool, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return transfer.put(DeviceArray, engine, leaf, snapshot)
    if isinstance(leaf, DeviceArray | Ragged):
        return leaf.to(engine.device)
    if exchange.is_foreign(leaf):
        if exchange.is_on_host(leaf) or not (adopted := exchange.adopt(engine, leaf)):
            return transfer.put(DeviceArray, engine, exchange.for_upload(engine, leaf), snapshot)
        return DeviceArray(engine, *adopted)
    return leaf


def pin_leaf(engine: Engine, leaf: Any) -> Any:
    if isinstance(leaf, Ragged) and leaf.device is None:
        return Ragged(pin_leaf(engine, leaf.values), pin_leaf(engine, leaf.offsets))
    if exchange.is_foreign(leaf) and not isinstance(leaf, DeviceArray):
        leaf = dlpack.to_numpy(leaf) if exchange.is_pageable(leaf) else leaf
    if not isinstance(leaf, np.ndarray) or transfer.pinned_memory_of(leaf, engine):
        return leaf
    return transfer.lend(*transfer.stage(engine, transfer.host_array(leaf, "array")))
