"""Other libraries on the same GPU: their streams, their arrays, and Numba's own kernels."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from cuda.core.utils import StridedMemoryView

from chankit.gpu.backends.cuda_captures import Captures, torch_is_capturing
from chankit.gpu.backends.cuda_driver import LEGACY_STREAM, check, driver
from chankit.gpu.backends.cuda_events import CudaMarker, EventPool, make_wait
from chankit.gpu.backends.cuda_hand_written import HandWritten
from chankit.gpu.backends.interface import Allocation, Backend, Marker, View

_CAPTURING = "obj cannot be shared while its stream is capturing a graph"


class CudaInterop:
    def __init__(self, backend: Backend, events: EventPool, captures: Captures) -> None:
        self._backend = backend
        self._events = events
        self._captures = captures
        self.hand_written = HandWritten(events.context)

    def make_wait(self, stream: int, markers: Sequence[Marker]) -> bool:
        """Make another library's stream wait, unless it is capturing a graph and so cannot."""
        with self._backend:
            if self._captures.on_any([stream]):
                return False
            for marker in markers:
                make_wait(stream, marker)
        return True

    def to_dlpack(self, interface: dict[str, Any], owner: object, options: dict[str, Any]) -> Any:
        """A capsule of the array that `interface` describes, which keeps `owner` alive."""
        described = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
        with self._backend:
            view = StridedMemoryView.from_cuda_array_interface(described, -1)
        return view.__dlpack__(**options)

    def from_foreign(self, foreign: Any, stream: int) -> tuple[View, bool]:
        """Another library's array and whether it is writeable. `stream` is made to wait for it."""
        if torch_is_capturing():  # It would draw `stream` into the capture.
            raise BufferError(_CAPTURING)
        with self._backend:
            if hasattr(foreign, "__dlpack__"):
                self._check_place(foreign.__dlpack_device__()[1])
                # In disguise, or cuda.core would read a tensor without PyTorch's own checks.
                producer = SimpleNamespace(
                    __dlpack__=foreign.__dlpack__, __dlpack_device__=foreign.__dlpack_device__
                )
                shared = StridedMemoryView.from_dlpack(producer, stream)
            else:
                shared = self._from_interface(foreign, stream)
        stride = 1
        for length, actual in zip(shared.shape[::-1], (shared.strides or ())[::-1], strict=False):
            if length > 1 and actual != stride and shared.size:
                raise ValueError("obj is not C-contiguous; make it so in its own library first")
            stride *= length
        allocation = Allocation(shared.ptr, shared.size * shared.dtype.itemsize, owner=shared)
        return View(allocation, tuple(shared.shape), shared.dtype), not shared.readonly

    def _from_interface(self, foreign: Any, stream: int) -> Any:
        try:
            interface = foreign.__cuda_array_interface__
        except TypeError as error:
            error.add_note("Numba cannot export an array whose stream is cuda.core's; use its own")
            raise
        described = SimpleNamespace(
            __cuda_array_interface__=interface | {"version": 3, "stream": None}, owner=foreign
        )
        shared = StridedMemoryView.from_cuda_array_interface(described, -1)
        if shared.size:
            self._check_place(shared.device_id)
        # Numba names no stream, or 0, for work on the legacy one, which ours do not follow.
        theirs = interface.get("stream") or LEGACY_STREAM
        if self._captures.on_any([theirs]):
            raise BufferError(_CAPTURING)
        marker = CudaMarker(self._events, None)
        check("cuEventRecord", driver.cuEventRecord(marker.event, theirs))
        make_wait(stream, marker)
        return shared

    def _check_place(self, number: int) -> None:
        if number != self._backend.dlpack_device[1]:
            raise ValueError(f"obj is on cuda:{number}, not on {self._backend.name}")
