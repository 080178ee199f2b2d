"""Copies to, from, within and between devices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from chankit._core.arrays import bfloat16
from chankit._selfcheck.material import number_of, numbers, on_gpu, unfinished
from chankit._selfcheck.verdicts import Skipped, expect
from chankit.gpu import Device, DeviceArray, get_device


def _uploaded(device: Device, host: NDArray[Any]) -> DeviceArray:
    """An upload whose staging memory is wiped. A download would find the right values there."""
    array = device.upload(host)
    array.ready.wait()
    device.pinned(host.nbytes, "uint8").fill(0)
    return array


def every_dtype_and_layout(device: Device) -> None:
    for dtype in [*map(np.dtype, "?bHiqefdD"), bfloat16()]:
        expect(f"an array of {dtype}", _uploaded(device, host := numbers(1001, dtype)), host)
    table = numbers((30, 70))
    for layout, host in {
        "an empty array": table[:0],
        "a single number": np.array(table[0, 0]),
        "a transposed array": table.T,
        "a reversed array": table[::-1, ::-3],
        "a byte-swapped array": table.astype(table.dtype.newbyteorder()),
    }.items():
        expect(layout, _uploaded(device, host), host)


def every_size(device: Device) -> None:
    for size in (1, 511, 4097, 65_537, 1_000_003, 20_000_001):
        host = numbers(size, "uint8")
        expect(f"a copy of {size:,} bytes", _uploaded(device, host).copy(), host)


def views_and_zeros(device: Device) -> None:
    host = numbers((50, 100))
    x = device.upload(host)
    x[10:40].copy_from(x[5:35])
    host[10:40] = host[5:35]
    expect("a copy between overlapping rows", x, host)
    del x  # The next array gets its memory.
    expect("an array of zeros", device.zeros(host.shape, host.dtype), np.zeros_like(host))


def pinned_memory(device: Device) -> None:
    host = numbers(1 << 19)
    pinned = device.pinned(host.shape, host.dtype)
    pinned[:] = host
    expect("an upload in place", device.upload(pinned[7:], snapshot=False), host[7:])
    snapshot = device.upload(pinned)
    pinned[:] = 0
    expect("an upload whose source was then changed", snapshot, host)


def between_devices(device: Device) -> None:
    try:
        other = get_device(f"{'cuda' if on_gpu(device) else 'cpu'}:{number_of(device) ^ 1}")
    except RuntimeError as reason:
        raise Skipped(reason) from None
    host = numbers(100_000)
    expect(f"a copy to {other} and back", unfinished(device, host).to(other).to(device), host)


CHECKS = (every_dtype_and_layout, every_size, views_and_zeros, pinned_memory, between_devices)
