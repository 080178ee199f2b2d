"""The work of launching a user's own `@cuda.jit` kernel.

Numba compiles and loads it. An ordinary one is then launched as chankit's own kernels are, and
Numba launches those that need more: a debug build, a cooperative grid, or converted arguments.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from cuda.core import Stream as CoreStream
from numba import cuda

from chankit.gpu.backends.cuda_driver import driver
from chankit.gpu.backends.cuda_launcher import Launcher, flatten
from chankit.gpu.backends.cuda_linking import explaining_versions
from chankit.gpu.backends.interface import Backend, Kind, View

Dimensions = int | Sequence[int]


class HandWritten:
    """The hand-written kernels of one device."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._launchers: WeakKeyDictionary[Any, dict[Kind, Launcher | None]] = WeakKeyDictionary()

    def work(
        self, kernel: Any, grid: Dimensions, block: Dimensions, shared: int, kinds: Kind, args: Any
    ) -> Callable[[Any], object]:
        """Compile `kernel` if need be, and return what launches it on a queue.

        The work runs under the device's lock. Compiling there would hold up every other thread,
        and would hang on a kernel whose globals include a `DeviceArray`.
        """
        if not isinstance(kernel, cuda.dispatcher.CUDADispatcher):
            raise TypeError(f"kernel must be made by @cuda.jit, not {kernel!r}")
        grid, block = _three(grid, "grid"), _three(block, "block")
        if operator.index(shared) < 0:
            raise ValueError(f"shared_bytes must not be negative, got {shared}")
        launchers = self._launchers.setdefault(kernel, {})
        if kinds not in launchers:
            launchers[kinds] = self._load(kernel, kinds, args)
        if launcher := launchers[kinds]:
            configuration, values = (*grid, *block, shared), flatten(args, [])
            return lambda queue: launcher.launch(queue.stream, configuration, values)
        with self._backend:
            args = _for_numba(args)
        # Not `kernel[...]`, which would keep the streams of its last 128 configurations.
        configure = cuda.dispatcher._LaunchConfiguration
        return lambda queue: configure(
            kernel, grid, block, CoreStream.from_handle(queue.handle), shared
        )(*args)

    def _load(self, kernel: Any, kinds: Kind, args: Any) -> Launcher | None:
        with self._backend, explaining_versions():
            signature = tuple(map(kernel.typeof_pyval, _for_numba(args)))
            if kernel._can_compile and signature not in kernel.overloads:
                with contextlib.suppress(RuntimeError):  # It needs the grid, so the launch must.
                    kernel.compile(signature)
            built = kernel.overloads.get(signature)
            if built is None or built.debug or built.cooperative or built.extensions:
                return None
            if built.launch_config_sensitive:
                return None
            built.bind()  # It may have been compiled while another GPU was current.
            return Launcher(driver.CUfunction(int(built.library.get_cufunc().handle)), kinds)


def _three(dimensions: Dimensions, name: str) -> tuple[int, ...]:
    given = dimensions if isinstance(dimensions, tuple | list | Sequence) else (dimensions,)
    try:
        lengths = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name} must be integers, got {dimensions!r}") from None
    if not 1 <= len(lengths) <= 3 or min(lengths) < 1:
        raise ValueError(f"{name} must be one to three positive integers, got {dimensions!r}")
    return (*lengths, 1, 1)[:3]


def _for_numba(value: Any) -> Any:
    if type(value) is View:
        # With no stream in the interface, or Numba would make the host wait for it.
        return cuda.from_cuda_array_interface(value.interface(), sync=False)
    return tuple(map(_for_numba, value)) if type(value) is tuple else value
