"""The data and the work that several checks use."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chankit.gpu import Device, DeviceArray, kernel

TWO = np.float32(2)

_DELAY_COPIES, _DELAY_BYTES = 16, 8 << 20

# Never reseeded, so that pooled memory does not hold the right values from an earlier check.
_random = np.random.default_rng(0)


@kernel(inplace=True)
def axpy(i: Any, out: Any, x: Any, y: Any, a: Any) -> None:
    out[i] = a * x[i] + y[i]


def numbers(shape: int | tuple[int, ...], dtype: DTypeLike = "float32") -> NDArray[Any]:
    """New whole numbers from 1 to 100. Small sums of them are exact, however they are fused."""
    return _random.integers(1, 101, shape, "uint8").astype(dtype)


def tripled(x: DeviceArray) -> DeviceArray:
    result: DeviceArray = axpy(x, x, TWO)
    return result


def delay(device: Device) -> None:
    """Keep the current stream busy for milliseconds, so that a missing wait shows."""
    source = device.pinned(_DELAY_BYTES, "uint8")
    for _ in range(_DELAY_COPIES):
        device.upload(source, snapshot=False)


def unfinished(device: Device, values: NDArray[Any]) -> DeviceArray:
    """An array that will hold `values` only after a delay, on a stream of its own."""
    with device.stream():
        array = device.zeros(values.shape, values.dtype)
        array.ready.wait()
        delay(device)
        array.copy_from(values)
    return array


def on_gpu(device: Device) -> bool:
    return device.name.startswith("cuda")


def number_of(device: Device) -> int:
    return int(device.name.partition(":")[2] or 0)
