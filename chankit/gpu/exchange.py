"""Sharing memory with other libraries, through DLPack and `__cuda_array_interface__`.

Work is put in order at the moment of the exchange. On CUDA one stream waits for another; on the
CPU, where other libraries have no streams, the host waits.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from chankit.gpu import dlpack, transfer
from chankit.gpu.backends.interface import DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED, Allocation, View
from chankit.gpu.pool import Memory

if TYPE_CHECKING:
    from chankit.gpu.array import DeviceArray
    from chankit.gpu.backends.cuda import CudaBackend
    from chankit.gpu.backends.cuda_interop import CudaInterop
    from chankit.gpu.device import Device

LEGACY_STREAM, NO_STREAM = 1, -1


def cuda_interop(device: Device) -> CudaInterop | None:
    on_cuda = device._backend.dlpack_device[0] == DLPACK_CUDA
    return cast("CudaBackend", device._backend).interop if on_cuda else None


def to_dlpack(array: DeviceArray, stream: int | None, options: dict[str, Any]) -> Any:
    device, memory, usage = array.device, array._memory, array._memory.usage
    wanted = options.pop("dl_device", None)  # cuda.core refuses any, even the array's own.
    if wanted is not None and tuple(wanted) != array.__dlpack_device__():
        if wanted[0] != DLPACK_CPU or options.get("copy") is False:
            raise BufferError(f"an array on {device.name} cannot be shared with device {wanted}")
        return dlpack.from_numpy(array.to_host(), options)
    if options.pop("copy", None):
        return to_dlpack(array.copy(), stream, options)
    device._check_process()
    with device._lock:
        usage.exported = True
    if cuda := cuda_interop(device):
        if stream == 0:
            raise BufferError("DLPack forbids stream 0; the legacy default stream is 1")
        if stream != NO_STREAM:
            cuda.make_wait(stream or LEGACY_STREAM, [event._marker for event in array._pending()])
        # Even an empty array needs an address within its allocation, by which its device is found.
        data = ((array._view if array.size else memory.allocation).address, not array.writeable)
        carried = View(memory.allocation, array.shape, dlpack.carrier(array.dtype))
        capsule = cuda.to_dlpack(carried.interface() | {"data": data}, array, options)
        return dlpack.labelled(capsule, array.dtype)
    array._settle()
    device._backend.host_access(memory.allocation, write=False)
    shared = transfer.lend(memory, array._view)
    shared.flags.writeable = array.writeable
    return dlpack.from_numpy(shared, options)


def to_cuda_array_interface(array: DeviceArray) -> dict[str, Any]:
    device, usage = array.device, array._memory.usage
    if cuda_interop(device) is None:
        raise AttributeError(f"an array on {device.name} has no __cuda_array_interface__")
    usage.exported = True
    # The consumer gets one stream that covers all pending work. Its handle outlives the stream.
    stream = device.current_stream()
    with device._lock, device._backend:
        pending = [event for event in usage.before_write() if not event.done()]
        for event in pending:
            if event.stream is not stream:
                stream._wait_for(event, for_reuse=False)
    return array._view.interface(array.writeable) | {"stream": stream.handle if pending else None}


def is_foreign(value: object) -> bool:
    """Whether `value` is an array of a library other than NumPy."""
    return not isinstance(value, np.ndarray | np.generic) and (
        hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    )


def is_on_host(foreign: Any) -> bool:
    if not hasattr(foreign, "__dlpack_device__"):
        return False
    return foreign.__dlpack_device__()[0] in (DLPACK_CPU, DLPACK_PINNED)


def is_pageable(foreign: Any) -> bool:
    return is_on_host(foreign) and foreign.__dlpack_device__()[0] != DLPACK_PINNED


def adopt(device: Device, foreign: Any) -> tuple[Memory, View, bool] | None:
    """The memory of `foreign` and whether it is writeable, or `None` if it must be uploaded."""
    cuda = cuda_interop(device)
    if is_on_host(foreign):
        if cuda:
            return None
        shared = dlpack.to_numpy(foreign)
        if not (shared.flags.c_contiguous and shared.flags.aligned and shared.size):
            return None
        host = shared.reshape(-1).view(np.uint8)
        allocation = Allocation(host.ctypes.data, host.nbytes, host, owner=foreign)
        view = View(allocation, shared.shape, shared.dtype)
        return device._memory.adopt(allocation), view, shared.flags.writeable
    if cuda is None:
        raise ValueError(f"obj is on a GPU, not on {device.name}")
    stream = device.current_stream()
    view, writeable = cuda.from_foreign(foreign, stream.handle)
    memory = device._memory.adopt(view.allocation)
    # The producer has made `stream` wait. This passes that on to every other stream.
    stream._submit(None, lambda queue: None, writes=[memory])
    return memory, view, writeable
