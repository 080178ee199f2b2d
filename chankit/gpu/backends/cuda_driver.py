"""The CUDA driver's calls, with their return codes checked, and the context that they need."""

from __future__ import annotations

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
        if (returned := driver.cuCtxPushCurrent(self.handle))[0]:  # Every launch pays for this.
            check("cuCtxPushCurrent", returned)

    def __exit__(self, *exception: object) -> None:
        if (returned := driver.cuCtxPopCurrent())[0]:
            check("cuCtxPopCurrent", returned)

    def relaxed(self) -> Relaxed:
        """As `with self`, for calls that ask about events, allocate, free or load.

        While any thread captures a graph, the driver refuses those and ruins the capture, unless
        their thread has said that they are no part of it.
        """
        return Relaxed(self)


class Relaxed:
    """A class, not a generator, since every poll of an event pays for it."""

    __slots__ = ("_before", "_context")

    def __init__(self, context: CudaContext) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._context.__enter__()
        try:
            self._before = _exchange_capture_mode(RELAXED)
        except BaseException:
            self._context.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            _exchange_capture_mode(self._before)
        finally:
            self._context.__exit__()


def _exchange_capture_mode(mode: Any) -> Any:
    call = "cuThreadExchangeStreamCaptureMode"
    return check(call, driver.cuThreadExchangeStreamCaptureMode(mode))
