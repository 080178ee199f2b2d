"""What `Device.upload_batch` and `Device.pin_batch` make of each leaf of a batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from chankit.gpu import dlpack, exchange, transfer
from chankit.gpu.array import DeviceArray
from chankit.gpu.ragged import Ragged

if TYPE_CHECKING:
    from chankit.gpu.device import Device


def upload_leaf(device: Device, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return device.upload(leaf)
    if isinstance(leaf, DeviceArray | Ragged):
        return leaf.to(device)
    if exchange.is_foreign(leaf):
        on_host = exchange.is_on_host(leaf)
        return device.upload(dlpack.to_numpy(leaf)) if on_host else device.asarray(leaf)
    return leaf


def pin_leaf(device: Device, leaf: Any) -> Any:
    if isinstance(leaf, Ragged) and leaf.device is None:
        return Ragged(pin_leaf(device, leaf.values), pin_leaf(device, leaf.offsets))
    if exchange.is_foreign(leaf) and not isinstance(leaf, DeviceArray):
        leaf = dlpack.to_numpy(leaf) if exchange.is_pageable(leaf) else leaf
    if not isinstance(leaf, np.ndarray) or device.is_pinned(leaf):
        return leaf
    return transfer.lend(*transfer.stage(device, transfer.host_array(leaf, "array")))
