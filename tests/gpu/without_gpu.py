"""Check any kernel's CUDA form on a machine without a GPU.

    result = run_as_cuda(scale, np.arange(4.0), 2.0)

compiles `scale` to PTX and a cubin for sm_90, and gets its values from Numba's CUDA simulator.
That runs some thousands of elements a second, so keep the arrays small.
"""

import threading
from functools import partial
from types import FunctionType
from unittest import mock

from chankit._core.nested import map_leaves
from chankit.gpu import Device
from chankit.gpu.backends import cuda_grid, cuda_program
from chankit.gpu.backends.cpu import CpuBackend
from chankit.gpu.backends.interface import Program

SM_90 = (9, 0)
_simulator = threading.Lock()  # It can run only one kernel at a time.


def compile_for_sm_90(function, signature):
    """The PTX, the cubin and Numba's typed result."""
    # To compile a callee, Numba asks the current device for its capability.
    with mock.patch("numba.cuda.dispatcher.get_current_device") as current:
        current.return_value.compute_capability = SM_90
        ptx, typed = cuda_program.to_ptx(function, signature, SM_90)
    cubin = cuda_program.to_cubin(ptx, SM_90)
    assert ".target sm_90" in ptx
    assert cubin.startswith(b"\x7fELF")
    return ptx, cubin, typed


def simulate(function, grid, block, args):
    """Run a CUDA kernel under the simulator, one thread after another.

    Left to itself the simulator spins, which starves a thread that is compiling a helper. It also
    replaces `cuda` in the function's globals, which would break a compile, so it gets a copy.
    """
    from numba.cuda.simulator.kernel import BlockThread, FakeCUDAKernel

    def run_to_the_end(thread):
        threading.Thread.start(thread)
        thread.join()

    copy = FunctionType(function.__code__, dict(function.__globals__), closure=function.__closure__)
    with _simulator, mock.patch.object(BlockThread, "start", run_to_the_end):
        FakeCUDAKernel(copy, device=False)[grid, block](*args)


class SimulatedProgram(Program):
    def __init__(self, function, signature):
        self.ptx, self.cubin, self.typed = compile_for_sm_90(function, signature)
        self._over_grid = cuda_grid.over_grid(function, signature.ndim)

    def bind(self, shape, args):
        return partial(self._run, shape, args)

    def _run(self, shape, args):
        for piece in cuda_grid.pieces(shape):
            simulate(self._over_grid, piece.threads // 4 + 1, 4, (*piece, args))


class SimulatedBackend(CpuBackend):
    target = "simulated"

    def compile(self, function, signature):
        return SimulatedProgram(function, signature)


simulated = Device(SimulatedBackend("simulated"))
"""A device on which each kernel is built for sm_90 and run by the simulator. Pipelines take it."""


def run_as_cuda(kernel, *args, **keywords):
    """Call `kernel` on `simulated`, with host arrays for its arguments, `out=` and results."""
    result = kernel(*simulated.upload_batch(args), **simulated.upload_batch(keywords))
    return map_leaves(lambda array: array.to_host(), result)


def build_for_sm_90(kernel, *args):
    """The program that this call would run, with its `ptx` and `cubin`. Nothing runs."""
    with mock.patch.object(SimulatedProgram, "bind", autospec=True) as bind:
        kernel(*simulated.upload_batch(args)).ready.wait()
    return bind.call_args.args[0]


def indices_by_thread(shape):
    """The index that each of a GPU's threads takes, in the order of the threads."""
    taken = []
    run = cuda_grid.over_grid(taken.append, len(shape))
    for piece in cuda_grid.pieces(shape):
        simulate(run, piece.threads, 1, (*piece, ()))
    return taken


def last_ptx(kernel):
    """The PTX of the last form of `kernel` that was built for `simulated`."""
    built = [each for each in kernel._programs.values() if isinstance(each, SimulatedProgram)]
    return built[-1].ptx
