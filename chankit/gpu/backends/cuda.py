"""A GPU, through the CUDA driver: non-blocking streams, pooled events and pinned memory."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import nvjitlink

from chankit.gpu.backends.cuda_captures import Captures
from chankit.gpu.backends.cuda_driver import CudaContext, CudaError, check, driver
from chankit.gpu.backends.cuda_events import (
    CudaMarker,
    EventClock,
    EventPool,
    WatchedQueue,
    make_wait,
)
from chankit.gpu.backends.cuda_interop import CudaInterop
from chankit.gpu.backends.cuda_linking import start_link
from chankit.gpu.backends.cuda_program import CudaProgram
from chankit.gpu.backends.interface import (
    DLPACK_CUDA,
    Allocation,
    Backend,
    Marker,
    Program,
    Queue,
    Shape,
    Signature,
    View,
)

STREAM_NON_BLOCKING = 1
HOST_PORTABLE = 1
CLOCK_SECONDS = 10.0  # The GPU gives times as float32 milliseconds since an event; renew that.


class CudaQueue(WatchedQueue):
    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend
        self.stream = check("cuStreamCreate", driver.cuStreamCreate(STREAM_NON_BLOCKING))
        self.handle = int(self.stream)
        backend.captures.add(self.handle)

    def wait(self, marker: Marker) -> None:
        make_wait(self.stream, marker)

    def copy(self, target: View, source: View) -> None:
        if source.allocation.host is not None:
            call = "cuMemcpyHtoDAsync"
        elif target.allocation.host is not None:
            call = "cuMemcpyDtoHAsync"
        else:
            call = "cuMemcpyAsync"  # It finds each side's device from its address.
        if nbytes := target.nbytes:
            check(call, getattr(driver, call)(target.address, source.address, nbytes, self.stream))

    def zero(self, target: View) -> None:
        if nbytes := target.nbytes:
            check("cuMemsetD8Async", driver.cuMemsetD8Async(target.address, 0, nbytes, self.stream))

    def launch(self, program: Any, shape: Shape, out: Any, args: tuple[Any, ...]) -> None:
        program.fixed_to(shape, (out, *args))((out, *args), self)

    def record(self, causes: Sequence[Marker] = (), timed: bool = False) -> Marker:
        # `causes` need no tracking: once a GPU's work has failed, all its later work does.
        marker = CudaMarker(self._backend.events, self, self._backend.clock() if timed else None)
        check("cuEventRecord", driver.cuEventRecord(marker.event, self.stream))
        self.last = marker
        return marker


class CudaBackend(Backend):
    def __init__(self, number: int) -> None:
        self.name = self.target = f"cuda:{number}"
        self.dlpack_device = (DLPACK_CUDA, number)
        check("cuInit", driver.cuInit(0))
        self._device = device = check("cuDeviceGet", driver.cuDeviceGet(number))

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check("cuDeviceGetAttribute", driver.cuDeviceGetAttribute(which, device)))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self._capability = (major, minor)
        _check_toolkit(self._capability)
        model = check("cuDeviceGetName", driver.cuDeviceGetName(256, device)).partition(b"\0")[0]
        self.hardware = f"{model.decode(errors='replace')}, compute capability {major}.{minor}"
        self.cache_limit = check("cuDeviceTotalMem", driver.cuDeviceTotalMem(device)) // 2
        self._context = CudaContext(self.name, device)
        self.events = EventPool(self._context)
        self.captures = Captures(number)
        self.interop = CudaInterop(self, self.events, self.captures)
        self._peers: set[Backend] = {self}
        self._clock: EventClock | None = None
        with self:
            self._idle_queue = CudaQueue(self)

    def __enter__(self) -> None:
        self._context.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._context.__exit__()

    def allocate(self, nbytes: int, pinned: bool) -> Allocation:
        with self._context.relaxed():
            if not pinned:
                return Allocation(int(check("cuMemAlloc", driver.cuMemAlloc(nbytes))), nbytes)
            address = int(check("cuMemHostAlloc", driver.cuMemHostAlloc(nbytes, HOST_PORTABLE)))
        first = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8))
        return Allocation(address, nbytes, np.ctypeslib.as_array(first, (nbytes,)))

    def free(self, allocation: Allocation, pinned: bool) -> None:
        call = "cuMemFreeHost" if pinned else "cuMemFree"
        with self._context.relaxed():
            check(call, getattr(driver, call)(allocation.address))

    def open_queue(self) -> Queue:
        with self:
            return CudaQueue(self)

    def compile(self, function: Callable[..., None], signature: Signature) -> Program:
        with self._context.relaxed():
            return CudaProgram(function, signature, self._capability)

    def connect(self, peer: Backend) -> None:
        assert isinstance(peer, CudaBackend)
        if peer not in self._peers:
            # No answer is an error: without access, the driver copies by way of the host.
            with self._context.relaxed():
                if driver.cuDeviceCanAccessPeer(self._device, peer._device)[1]:
                    driver.cuCtxEnablePeerAccess(peer._context.handle, 0)
            self._peers.add(peer)

    def fence(self) -> Marker | None:
        # A consumer's stream may be unknown, or gone by now. The context covers every stream, but
        # to record on it would ruin a capture.
        streams = self.captures.known_streams()
        try:
            with self:
                marker = CudaMarker(self.events, None)
                if self.captures.on_any(streams):
                    return None
                recorded = driver.cuCtxRecordEvent(self._context.handle, marker.event)
            check("cuCtxRecordEvent", recorded)
        except CudaError:
            return None
        return marker

    def trim(self) -> None:
        with self:
            self.events.trim()

    def clock(self) -> EventClock:
        if self._clock is None or time.perf_counter() - self._clock.started > CLOCK_SECONDS:
            self._clock = EventClock(self.events, self._idle_queue.stream)
        return self._clock


def _check_toolkit(capability: tuple[int, int]) -> None:
    """Refuse now a GPU that would take copies, and then fail at its first kernel."""
    toolkit = nvjitlink.version()[0]
    supported = check("cuDriverGetVersion", driver.cuDriverGetVersion()) // 1000
    if supported < toolkit:
        raise RuntimeError(f"its driver is for CUDA {supported}, and CUDA {toolkit} is installed")
    try:
        nvjitlink.destroy(start_link(capability))
    except nvjitlink.nvJitLinkError as error:
        raise RuntimeError(
            f"CUDA {toolkit} cannot compile for compute capability {capability[0]}.{capability[1]}"
        ) from error
