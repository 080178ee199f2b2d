"""Other libraries on the same GPU: their streams, their arrays, and Numba's own kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from cuda.core import Stream as CoreStream
from cuda.core.utils import StridedMemoryView
from numba import cuda

from chankit.gpu.backends.cuda_events import make_wait
from chankit.gpu.backends.interface import Allocation, Backend, Marker, Queue, View


class CudaInterop:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def make_wait(self, stream: int, markers: Sequence[Marker]) -> None:
        """Make another library's stream wait."""
        with self._backend:
            for marker in markers:
                make_wait(stream, marker)

    def to_dlpack(self, interface: dict[str, Any], owner: object, options: dict[str, Any]) -> Any:
        """A capsule of the array that `interface` describes, which keeps `owner` alive."""
        described = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
        with self._backend:
            view = StridedMemoryView.from_cuda_array_interface(described, -1)
        return view.__dlpack__(**options)

    def from_foreign(self, foreign: object, stream: int) -> tuple[View, bool]:
        """Another library's array and whether it is writeable. `stream` is made to wait for it."""
        with self._backend:
            shared = StridedMemoryView.from_any_interface(foreign, stream)
        if shared.size and shared.device_id != self._backend.dlpack_device[1]:
            raise ValueError(f"obj is on cuda:{shared.device_id}, not on {self._backend.name}")
        stride = 1
        for length, actual in zip(shared.shape[::-1], (shared.strides or ())[::-1], strict=False):
            if length > 1 and actual != stride and shared.size:
                raise ValueError("obj is not C-contiguous; make it so in its own library first")
            stride *= length
        allocation = Allocation(shared.ptr, shared.size * shared.dtype.itemsize, owner=shared)
        return View(allocation, tuple(shared.shape), shared.dtype), not shared.readonly

    def hand_written(
        self, kernel: Any, grid: Any, block: Any, shared_bytes: int, args: tuple[Any, ...]
    ) -> Callable[[Queue], object]:
        """Compile a `@cuda.jit` kernel, and return the work of launching it, which Numba does.

        The work runs under the device's lock. Compiling there would hold up every other thread,
        and would hang on a kernel whose globals include a `DeviceArray`.
        """
        if not isinstance(kernel, cuda.dispatcher.CUDADispatcher):
            raise TypeError(f"kernel must be made by @cuda.jit, not {kernel!r}")
        grid, block = _hashable(grid), _hashable(block)
        with self._backend:
            args = _for_numba(args)
            signature = tuple(map(kernel.typeof_pyval, args))
            if kernel._can_compile and signature not in kernel.overloads:
                with contextlib.suppress(RuntimeError):  # It needs the grid, so the launch must.
                    kernel.compile(signature)

        def launch(queue: Queue) -> None:
            kernel[grid, block, CoreStream.from_handle(queue.handle), shared_bytes](*args)

        return launch


def _hashable(dimensions: Any) -> Any:
    return tuple(dimensions) if isinstance(dimensions, Sequence) else dimensions


def _for_numba(value: Any) -> Any:
    if type(value) is View:
        return cuda.from_cuda_array_interface(value.interface(), sync=False)
    return tuple(map(_for_numba, value)) if type(value) is tuple else value
