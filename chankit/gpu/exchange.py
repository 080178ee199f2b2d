"""Sharing memory with other libraries, through DLPack and `__cuda_array_interface__`.

Work is put in order at the moment of the exchange. On CUDA one stream waits for another, if the
consumer can be trusted to name its own. Otherwise, as on the CPU, the host waits.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from chankit.gpu import dlpack, transfer
from chankit.gpu.backends.interface import (
    DLPACK_CPU,
    DLPACK_CUDA,
    DLPACK_PINNED,
    Allocation,
    HostArray,
    View,
)
from chankit.gpu.engine import Engine
from chankit.gpu.pool import Memory
from chankit.gpu.region import Region

if TYPE_CHECKING:
    from chankit.gpu.backends.cuda import CudaBackend
    from chankit.gpu.backends.cuda_interop import CudaInterop

LEGACY_STREAM, NO_STREAM = 1, -1


def cuda_interop(engine: Engine) -> CudaInterop | None:
    on_cuda = engine.backend.dlpack_device[0] == DLPACK_CUDA
    return cast("CudaBackend", engine.backend).interop if on_cuda else None


def to_dlpack(array: Region, stream: int | None, options: dict[str, Any]) -> Any:
    engine, memory, view, usage = array._engine, array._memory, array._view, array._memory.usage
    wanted = options.pop("dl_device", None)  # cuda.core refuses any, even the array's own.
    if wanted is not None and tuple(wanted) != engine.backend.dlpack_device:
        if wanted[0] != DLPACK_CPU or options.get("copy") is False:
            raise BufferError(f"an array on {engine.name} cannot be shared with device {wanted}")
        return dlpack.from_numpy(transfer.download(array).result(), options)
    if options.pop("copy", None):
        return to_dlpack(transfer.duplicate(array, engine), stream, options)
    engine.check_process()
    if cuda := cuda_interop(engine):
        usage.exported = True
        if stream == 0:
            raise BufferError("DLPack forbids stream 0; the legacy default stream is 1")
        if stream != NO_STREAM:
            pending = [event._marker for event in array._pending()]
            if not cuda.make_wait(stream or LEGACY_STREAM, pending):
                array._settle()
        # Even an empty array needs an address within its allocation, by which its device is found.
        data = ((view if view.size else memory.allocation).address, not array._writeable)
        carried = View(memory.allocation, view.shape, dlpack.carrier(view.dtype))
        capsule = cuda.to_dlpack(carried.interface() | {"data": data}, array, options)
        return dlpack.labelled(capsule, view.dtype)
    array._settle()
    engine.backend.host_access(memory.allocation, write=False)
    shared = transfer.lend(memory, view)
    shared.flags.writeable = array._writeable
    return dlpack.from_numpy(shared, options)


def to_cuda_array_interface(array: Region) -> dict[str, Any]:
    engine, usage = array._engine, array._memory.usage
    if cuda_interop(engine) is None:
        raise AttributeError(f"an array on {engine.name} has no __cuda_array_interface__")
    engine.check_process()
    usage.exported = True
    array._settle()  # We could name a stream to follow, but PyTorch would ignore it.
    return array._view.interface(array._writeable) | {"stream": None}


def is_foreign(value: object) -> bool:
    """Whether `value` is an array of a library other than NumPy."""
    return not isinstance(value, np.ndarray | np.generic) and (
        hasattr(value, "__dlpack__")
        or hasattr(type(value), "__cuda_array_interface__")  # To read it may wait, or raise.
        or hasattr(value, "__cuda_array_interface__")
    )


def is_on_host(foreign: Any) -> bool:
    if not hasattr(foreign, "__dlpack_device__"):
        return False
    return foreign.__dlpack_device__()[0] in (DLPACK_CPU, DLPACK_PINNED)


def is_pageable(foreign: Any) -> bool:
    return is_on_host(foreign) and foreign.__dlpack_device__()[0] != DLPACK_PINNED


def adopt(engine: Engine, foreign: Any) -> tuple[Memory, View, bool] | None:
    """The memory of `foreign` and whether it is writeable, or `None` if it must be uploaded."""
    engine.check_process()
    cuda = cuda_interop(engine)
    if is_on_host(foreign):
        if cuda:
            return None
        shared = dlpack.to_numpy(foreign)
        if not (shared.flags.c_contiguous and shared.flags.aligned and shared.size):
            return None
        view = _view_of(shared, foreign)
        return engine.memory.adopt(view.allocation), view, shared.flags.writeable
    if cuda is None:
        raise ValueError(f"obj is on a GPU, not on {engine.name}")
    stream = engine.current_stream()
    foreign, may_write = dlpack.exportable(foreign)
    view, writeable = cuda.from_foreign(foreign, stream.handle)
    if transfer.device_dtype(view.dtype, "obj") != view.dtype:  # Kernels would misread it.
        raise ValueError(f"obj holds {view.dtype}, which is not in this machine's byte order")
    memory = engine.memory.adopt(view.allocation)
    # The producer has made `stream` wait. This passes that on to every other stream.
    stream._submit(None, lambda queue: None, writes=[memory])
    return memory, view, writeable and may_write


def for_upload(engine: Engine, foreign: Any) -> HostArray:
    """Another library's host array as NumPy's. If that library has pinned it, we know it so."""
    shared = dlpack.to_numpy(foreign)
    if is_pageable(foreign) or not (shared.flags.c_contiguous and shared.size):
        return shared
    view = _view_of(shared, foreign)
    return transfer.lend(engine.pinned.adopt(view.allocation), view)


def _view_of(shared: HostArray, owner: object) -> View:
    host = shared.reshape(-1).view(np.uint8)
    return View(Allocation(host.ctypes.data, host.nbytes, host, owner), shared.shape, shared.dtype)
