"""A kernel compiled for CUDA: Numba makes the PTX, nvJitLink the cubin, and the driver runs it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda 0.30 looks it up.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)

from numba import cuda, types
from numba.core.errors import NumbaError, TypingError
from numba.cuda.extending import intrinsic, overload

from chankit._core import numba_hooks
from chankit.gpu.atomic import atomic_add, refusal
from chankit.gpu.backends import numba_philox  # noqa: F401
from chankit.gpu.backends.cuda_driver import check, driver
from chankit.gpu.backends.cuda_grid import over_grid, piece_types, pieces
from chankit.gpu.backends.cuda_launcher import Launcher
from chankit.gpu.backends.cuda_linking import to_cubin
from chankit.gpu.backends.interface import Launch, Program, Shape, Signature, Values
from chankit.gpu.backends.numba_types import argument_types


def parameter_types(signature: Signature) -> tuple[Any, ...]:
    return *piece_types(signature.ndim), types.Tuple(argument_types(signature))


def to_ptx(
    function: Callable[..., None], signature: Signature, capability: tuple[int, int]
) -> tuple[str, Any]:
    """The kernel's PTX, and Numba's result for `function`."""
    body = cuda.jit(function, device=True)
    run = over_grid(body, signature.ndim)
    run.__name__ = run.__qualname__ = function.__name__  # For profilers.
    ptx, _ = cuda.compile_ptx(run, parameter_types(signature), cc=capability)
    typed = next(iter(body.overloads.values()))
    if typed.library.referenced_objects:  # No stream would wait for such an array.
        raise NumbaError("it uses a device array that is not an argument; pass it as one")
    return ptx, typed


class CudaProgram(Program):
    """A kernel loaded in the current context."""

    def __init__(
        self, function: Callable[..., None], signature: Signature, capability: tuple[int, int]
    ) -> None:
        ptx, self.typed = to_ptx(function, signature, capability)
        entry = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
        module = check("cuModuleLoadData", driver.cuModuleLoadData(to_cubin(ptx, capability)))
        found = driver.cuModuleGetFunction(module, entry.encode())
        self._function = check("cuModuleGetFunction", found)

    def fixed_to(self, shape: Shape, values: Values) -> Launch:
        launches: list[Launch] = []
        for piece in pieces(shape):
            launcher = Launcher(self._function, piece.parameters(), values)
            launches.append(partial(launcher.launch, piece.configuration()))
        return launches[0] if len(launches) == 1 else partial(_in_turn, launches)


def _in_turn(launches: Sequence[Launch], values: Values, queue: Any) -> None:
    for launch in launches:
        launch(values, queue)


@intrinsic  # type: ignore[untyped-decorator]
def _as_vector(typing: Any, array: Any) -> Any:
    """An array of no dimensions as a vector, to index by 0. `reshape` needs a C library."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.make_array(signature.return_type)(context, builder)
        vector.data = context.make_array(array)(context, builder, values[0]).data
        return numba_hooks.value_of(vector)

    return array.copy(ndim=1)(array), emit


@overload(atomic_add, target="cuda")
def _atomic_add_on_cuda(array, index, value):  # type: ignore[no-untyped-def]
    if reason := refusal(array, index):
        raise TypingError(reason)
    element = array.dtype
    if array.ndim == 0:  # Numba's own takes no empty index.
        return lambda array, index, value: cuda.atomic.add(_as_vector(array), 0, element(value))
    return lambda array, index, value: cuda.atomic.add(array, index, element(value))
