"""Gives the fake driver's launches their effect. Importing this, under the fake, turns it on.

The parameters are read from the raw launch, as Numba lays them out, and the kernel then runs on
the CPU. So right values show that a launch was right, though not that its cubin is.
"""

import ctypes
import itertools
import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from chankit.gpu.backends import cuda_grid, cuda_program
from chankit.gpu.backends.cpu_program import CpuProgram
from chankit.gpu.backends.half_arrays import HalfArray
from tests.gpu.without_gpu import simulate

library = ctypes.CDLL("libcuda.so.1")


class Launch(NamedTuple):
    grid: tuple
    block: tuple
    parameters: list  # The bytes of each.


last_launch = None
_kernels = {}  # By handle: its parameters' types, and a function of grid, block and arguments.
_queued = {}
_tickets = itertools.count(1)


def _decode(kind, read):
    kind = kind.bits if isinstance(kind, HalfArray) else kind
    name = type(kind).__name__  # Numba's CUDA target may have classes of its own.
    if "Tuple" in name:
        return tuple(_decode(item, read) for item in kind)
    if name == "Complex":
        return complex(*(read(str(kind.underlying_float)) for _ in "ri"))
    if name != "Array":
        return read(str(kind))
    owner, parent, size, itemsize, address, *rest = (
        int(read("int64")) for _ in range(5 + 2 * kind.ndim)
    )
    shape, strides, dtype = rest[: kind.ndim], rest[kind.ndim :], np.dtype(str(kind.dtype))
    assert (owner, parent, size, itemsize) == (0, 0, math.prod(shape), dtype.itemsize)
    memory = (ctypes.c_char * (size * itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=strides if size else None)


@ctypes.CFUNCTYPE(
    ctypes.c_long, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_uint)
)
def _capture(function, pointers, dimensions):
    global last_launch
    raw = []

    def read(dtype):
        raw.append(ctypes.string_at(pointers[len(raw)], np.dtype(dtype).itemsize))
        return np.frombuffer(raw[-1], dtype)[0]

    kinds, run = _kernels[function]
    args = [_decode(kind, read) for kind in kinds]
    last_launch = Launch(tuple(dimensions[:3]), tuple(dimensions[3:6]), raw)
    _queued[ticket := next(_tickets)] = partial(run, last_launch.grid, last_launch.block, args)
    return ticket


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _execute(ticket):
    _queued.pop(ticket)()


_on_cpu = cache(CpuProgram)


def _load_ours(program, function, signature, *rest, load=cuda_program.CudaProgram.__init__):
    load(program, function, signature, *rest)
    on_cpu = _on_cpu(function, signature)

    def run(grid, block, args):
        *piece, arguments = args
        threads, origin, divisors = piece
        inner = [int(length) for length, _, _ in divisors]
        shape = (int(threads) // math.prod(inner), *inner)[: len(origin)]
        assert [tuple(piece)] == list(cuda_grid.pieces(shape))
        assert threads <= grid[0] * block[0]
        on_cpu.bind(shape, arguments)()

    _kernels[int(program._function)] = cuda_program.parameter_types(signature), run


def _load_numbas(kernel, bind=cuda_program.cuda.dispatcher._Kernel.bind):
    bind(kernel)
    run = partial(simulate, kernel.py_func)
    _kernels[int(kernel.library.get_cufunc().handle)] = kernel.argument_types, run


cuda_program.CudaProgram.__init__ = _load_ours
cuda_program.cuda.dispatcher._Kernel.bind = _load_numbas
for _name, _callback in (("fake_capture", _capture), ("fake_execute", _execute)):
    ctypes.c_void_p.in_dll(library, _name).value = ctypes.cast(_callback, ctypes.c_void_p).value
