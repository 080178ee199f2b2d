"""Arrays and kernels on a GPU, or on the CPU as an asynchronous device."""

from chankit.gpu.array import DeviceArray
from chankit.gpu.atomic import atomic_add
from chankit.gpu.device import Device, DeviceStats
from chankit.gpu.discovery import get_device
from chankit.gpu.event import Event
from chankit.gpu.kernel import Kernel, kernel
from chankit.gpu.philox import normal, uniform
from chankit.gpu.ragged import Ragged
from chankit.gpu.reader import BufferedReader
from chankit.gpu.stream import Span, Stream
from chankit.gpu.transfer import Download
from chankit.gpu.vector import Vector

__all__ = [
    "BufferedReader",
    "Device",
    "DeviceArray",
    "DeviceStats",
    "Download",
    "Event",
    "Kernel",
    "Ragged",
    "Span",
    "Stream",
    "Vector",
    "atomic_add",
    "get_device",
    "kernel",
    "normal",
    "uniform",
]
