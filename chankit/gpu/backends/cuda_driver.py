"""The CUDA driver's calls, with their return codes checked, and the context that they need."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

__all__ = ["CudaContext", "CudaError", "check", "driver"]

OUT_OF_MEMORY = 2
NOT_READY = 600
REFUSED_DURING_CAPTURE = 900

LEGACY_STREAM = 1
RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class CudaError(RuntimeError):
    """The driver refused a call. After a kernel's fault it refuses all, until the process ends."""


def check(call: str, returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, if it has one. Raises if its code is not success."""
    if code := returned[0]:
        kind = MemoryError if code == OUT_OF_MEMORY else CudaError
        raise kind(f"{call} failed with {code.name}")
    return returned[-1]


class CudaContext:
    """A GPU's primary context, which PyTorch, CuPy and Numba use too.

    `with` pushes it and pops it again, so any thread can call, and keeps its own current device.
    """

    def __init__(self, name: str, device: Any) -> None:
        self.name = name
        self.handle = check("cuDevicePrimaryCtxRetain", driver.cuDevicePrimaryCtxRetain(device))

    def __enter__(self) -> None:
        check("cuCtxPushCurrent", driver.cuCtxPushCurrent(self.handle))

    def __exit__(self, *exception: object) -> None:
        check("cuCtxPopCurrent", driver.cuCtxPopCurrent())

    @contextmanager
    def relaxed(self) -> Iterator[None]:
        """As `with self`, for calls that ask about events, allocate, free or load.

        While any thread captures a graph, the driver refuses those and ruins the capture, unless
        their thread has said that they are no part of it.
        """
        call = "cuThreadExchangeStreamCaptureMode"
        before = check(call, driver.cuThreadExchangeStreamCaptureMode(RELAXED))
        try:
            with self:
                yield
        finally:
            check(call, driver.cuThreadExchangeStreamCaptureMode(before))
