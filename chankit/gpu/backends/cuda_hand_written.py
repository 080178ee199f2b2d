"""The work of launching a user's own `@cuda.jit` kernel.

Numba compiles and loads it. An ordinary one is then launched as chankit's own kernels are, and
Numba launches those that need more: a debug build, a cooperative grid, or converted arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from cuda.core import Stream as CoreStream
from numba import cuda

from chankit._core import numba_hooks
from chankit.gpu.backends.cuda_driver import CudaContext, driver
from chankit.gpu.backends.cuda_launcher import Configuration, Launcher
from chankit.gpu.backends.cuda_linking import note_if_too_new
from chankit.gpu.backends.interface import Kind, View

MOST_LAUNCHERS = 256  # For each kernel.


class HandWritten:
    """The hand-written kernels of one device."""

    def __init__(self, context: CudaContext) -> None:
        self._context = context
        self._known: WeakKeyDictionary[Any, _Known] = WeakKeyDictionary()

    def work(
        self,
        kernel: Any,
        configuration: Configuration,
        args: tuple[Any, ...],
        kinds: Kind,
        forms: Hashable,
    ) -> Callable[[Any], object]:
        """Compile `kernel` if need be, and return what launches it on a queue.

        The work runs under the device's lock. Compiling there would hold up every other thread,
        and would hang on a kernel whose globals include a `DeviceArray`.
        """
        if not isinstance(kernel, cuda.dispatcher.CUDADispatcher):
            raise TypeError(f"kernel must be made by @cuda.jit, not {kernel!r}")
        if (known := self._known.get(kernel)) is None:
            known = self._known[kernel] = _Known({}, {})
        if kinds not in known.functions:
            known.functions[kinds] = self._load(kernel, args)
        if (function := known.functions[kinds]) is None:
            return self._by_numba(kernel, configuration, args)
        if (launcher := known.launchers.get(forms)) is None:
            if len(known.launchers) >= MOST_LAUNCHERS:
                known.launchers.clear()
            launcher = known.launchers[forms] = Launcher(function, (), args)
        return partial(launcher.launch, configuration, args)

    def _load(self, kernel: Any, args: tuple[Any, ...]) -> Any:
        """The loaded function, or `None` if Numba must launch it."""
        with self._context.relaxed():
            signature = tuple(map(kernel.typeof_pyval, _for_numba(args)))
            if numba_hooks.may_compile(kernel) and signature not in kernel.overloads:
                try:
                    kernel.compile(signature)
                except Exception as error:
                    if note_if_too_new(error) or not isinstance(error, RuntimeError):
                        raise
                    return None  # It needs the grid, so the launch must compile it.
            built = kernel.overloads.get(signature)
            if built is None or built.debug or built.cooperative or built.extensions:
                return None
            if built.launch_config_sensitive:
                return None
            built.bind()  # It may have been compiled while another GPU was current.
            return driver.CUfunction(int(built.library.get_cufunc().handle))

    def _by_numba(
        self, kernel: Any, configuration: Configuration, args: tuple[Any, ...]
    ) -> Callable[[Any], object]:
        grid, block, shared_bytes = configuration[:3], configuration[3:6], configuration[6]
        with self._context:
            args = _for_numba(args)
        # Not `kernel[...]`, which would keep the streams of its last 128 configurations.
        configure = cuda.dispatcher._LaunchConfiguration
        return lambda queue: configure(
            kernel, grid, block, CoreStream.from_handle(queue.handle), shared_bytes
        )(*args)


class _Known(NamedTuple):
    functions: dict[Kind, Any]
    launchers: dict[Hashable, Launcher]


def _for_numba(value: Any) -> Any:
    if type(value) is View:
        # With no stream in the interface, or Numba would make the host wait for it.
        return cuda.from_cuda_array_interface(value.interface(), sync=False)
    return tuple(map(_for_numba, value)) if type(value) is tuple else value
