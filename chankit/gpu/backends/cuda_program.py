"""A kernel compiled for CUDA: Numba makes the PTX, nvJitLink the cubin, and the driver runs it.

The launch packs Numba's parameter layout itself, which is quicker than Numba's own launch. That
layout is not promised to be stable, so a test compares the two byte for byte.
"""

from __future__ import annotations

import ctypes
import math
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda 0.30 looks it up.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)

from cuda.bindings import nvjitlink
from numba import cuda, types
from numba.core.errors import NumbaError, TypingError
from numba.cuda.extending import intrinsic, overload
from numba.extending import register_jitable

from chankit.gpu.atomic import atomic_add, refusal
from chankit.gpu.backends.cuda_driver import check, driver
from chankit.gpu.backends.interface import Kind, Program, Shape, Signature, View
from chankit.gpu.backends.numba_types import argument_types, shape_type

BLOCK_THREADS = 256
BLOCKS_PER_PROCESSOR = 32  # Beyond this, each thread takes several elements.


def grid_stride_loop(body: Any, ndim: int) -> Callable[..., None]:
    """The CUDA kernel that calls `body` for each index of a shape."""
    index_of = _first if ndim == 1 else _unraveller(ndim)

    def over_grid(size, shape, args):  # type: ignore[no-untyped-def]
        for flat in range(cuda.grid(1), size, cuda.gridsize(1)):
            body(index_of(flat, shape), *args)

    return over_grid


def _unraveller(ndim: int) -> Any:
    """A function from a flat index to a tuple, over the first `ndim` axes of a shape."""
    if ndim == 0:
        return register_jitable(lambda flat, shape: ())
    if ndim == 1:
        return register_jitable(lambda flat, shape: (flat,))
    outer, last = _unraveller(ndim - 1), ndim - 1
    return register_jitable(
        lambda flat, shape: outer(flat // shape[last], shape) + (flat % shape[last],)  # noqa: RUF005
    )


_first = register_jitable(lambda flat, shape: flat)


def to_ptx(
    function: Callable[..., None], signature: Signature, capability: tuple[int, int]
) -> tuple[str, Any]:
    """The kernel's PTX, and Numba's result for `function`."""
    body = cuda.jit(function, device=True)
    parameters = (types.int64, shape_type(signature.ndim), types.Tuple(argument_types(signature)))
    loop = grid_stride_loop(body, signature.ndim)
    loop.__name__ = loop.__qualname__ = function.__name__  # For profilers.
    ptx, _ = cuda.compile_ptx(loop, parameters, cc=capability)
    typed = next(iter(body.overloads.values()))
    if typed.library.referenced_objects:  # No stream would wait for such an array.
        raise NumbaError("it uses a device array that is not an argument; pass it as one")
    return ptx, typed


def start_link(capability: tuple[int, int]) -> Any:
    return nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])


def to_cubin(ptx: str, capability: tuple[int, int]) -> bytes:
    """Link here, since a driver rejects PTX that is newer than itself."""
    link = start_link(capability)
    try:
        source = ptx.encode()
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(link)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(link))
        nvjitlink.get_linked_cubin(link, cubin)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(link))
        nvjitlink.get_error_log(link, log)
        raise NumbaError(log.rstrip(b"\0").decode(errors="replace")) from None
    finally:
        nvjitlink.destroy(link)
    return bytes(cubin)


class CudaProgram(Program):
    """A kernel loaded in the current context. The device's lock guards its parameter buffer."""

    def __init__(
        self,
        function: Callable[..., None],
        signature: Signature,
        capability: tuple[int, int],
        processors: int,
    ) -> None:
        ptx, self.typed = to_ptx(function, signature, capability)
        entry = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
        module = check("cuModuleLoadData", driver.cuModuleLoadData(to_cubin(ptx, capability)))
        self._function = check(
            "cuModuleGetFunction", driver.cuModuleGetFunction(module, entry.encode())
        )
        self._most_blocks = processors * BLOCKS_PER_PROCESSOR

        codes = "q" * (1 + signature.ndim) + _struct_codes((signature.out, *signature.args))
        self._layout = struct.Struct(codes)
        self._values = ctypes.create_string_buffer(self._layout.size)
        offsets = [
            struct.calcsize(codes[: at + 1]) - struct.calcsize(code)
            for at, code in enumerate(codes)
        ]
        base = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(codes))(*(base + offset for offset in offsets))

    def launch(self, stream: Any, shape: Shape, args: tuple[Any, ...]) -> None:
        size = math.prod(shape)
        values = [size, *shape]
        _flatten(args, values)
        self._layout.pack_into(self._values, 0, *values)
        blocks = min(-(-size // BLOCK_THREADS), self._most_blocks)
        pointers = ctypes.addressof(self._pointers)
        launched = driver.cuLaunchKernel(
            self._function, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream, pointers, 0
        )
        check("cuLaunchKernel", launched)


def _struct_codes(kind: Kind) -> str:
    if isinstance(kind, tuple):
        return "".join(map(_struct_codes, kind))
    if len(kind) > 1:
        return "QQqqQ" + "qq" * int(kind[1:])
    return {"F": "ff", "D": "dd"}.get(kind, kind)


def _flatten(args: tuple[Any, ...], values: list[Any]) -> None:
    for arg in args:
        if type(arg) is View:
            # No owner and no parent; then the size, item size, address, shape and strides.
            stride = arg.dtype.itemsize
            values += (0, 0, arg.size, stride, arg.address, *arg.shape)
            end = len(values)
            for length in arg.shape[::-1]:
                values.insert(end, stride)
                stride *= length
        elif type(arg) is tuple:
            _flatten(arg, values)
        elif isinstance(arg, complex | np.complex64):
            values += (arg.real, arg.imag)
        else:
            values.append(arg)


@intrinsic  # type: ignore[untyped-decorator]
def _as_vector(typing: Any, array: Any) -> Any:
    """An array of no dimensions as a vector, to index by 0. `reshape` needs a C library."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.make_array(signature.return_type)(context, builder)
        vector.data = context.make_array(array)(context, builder, values[0]).data
        return vector._getvalue()

    return array.copy(ndim=1)(array), emit


@overload(atomic_add, target="cuda")
def _atomic_add_on_cuda(array, index, value):  # type: ignore[no-untyped-def]
    if reason := refusal(array, index):
        raise TypingError(reason)
    element = array.dtype
    if array.ndim == 0:  # Numba's own takes no empty index.
        return lambda array, index, value: cuda.atomic.add(_as_vector(array), 0, element(value))
    return lambda array, index, value: cuda.atomic.add(array, index, element(value))
