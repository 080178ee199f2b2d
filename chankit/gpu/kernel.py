"""`@kernel`: a function of one element, run over a whole array on any device."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Hashable
from typing import Any, overload

from chankit.channels import ArraySpec
from chankit.gpu.arguments import unwrap
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import Program, Shape, Signature
from chankit.gpu.device import Device
from chankit.gpu.discovery import get_device
from chankit.gpu.shapes import Out, ShapeRules, Specs, is_specs
from chankit.gpu.stream import entered_stream


class Kernel:
    """A function decorated with `@kernel`. Calling it queues the work and returns `out` at once.

    It is compiled by the first call with each combination of dtypes and dimensions.
    """

    __name__: str
    __qualname__: str

    def __init__(
        self, function: Callable[..., None], out: Out, over: str | None, inplace: bool
    ) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"@kernel takes a plain function, not {function!r}")
        functools.update_wrapper(self, function)
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < 2 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
            raise TypeError(f"kernel {self.__name__!r} must take (i, out, ...), all by position")
        self.function = function
        self.over = over
        self.inplace = inplace
        self.__signature__ = inspect.Signature(parameters[2:])
        self._shapes = ShapeRules(function, [p.name for p in parameters[1:]], out, over)
        self._names = [parameter.name for parameter in parameters[2:]]
        self._programs: dict[tuple[Hashable, Signature], Program] = {}
        self._unnarrowed: set[Program] = set()
        if over is not None and inplace:
            raise ValueError("a kernel with over= starts from zeros, so it cannot be inplace")

    def __call__(self, *args: Any, out: Any = None, **keywords: Any) -> Any:
        """Queue the kernel on the current stream of its arrays' device.

        `out` is an array to write, or a tuple of them; an `ArraySpec` asks for a new one.
        """
        return self._call(self._bind(args, keywords), out, None)

    def reusing(self, spare: DeviceArray, *args: Any) -> Any:
        """As a call, but the result is `spare`, if the kernel is `inplace` and that fits."""
        return self._call(self._bind(args, {}), None, spare if self.inplace else None)

    def output_specs(self, *args: Any) -> Specs:
        """What a call would return. Anything with `shape` and `dtype` can stand for an array."""
        args = self._bind(args, {})
        declared = self._shapes.declared(args)
        specs = [ArraySpec(dtype, shape) for shape, dtype in self._shapes.layouts(declared, args)]
        return tuple(specs) if isinstance(declared, tuple) else specs[0]

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...] | str:
        module = None if self.__module__ == "__main__" else sys.modules.get(self.__module__)
        if getattr(module, self.__qualname__, None) is self:
            return str(self.__qualname__)
        return Kernel, (self.function, self._shapes.out, self.over, self.inplace)

    def _call(self, args: tuple[Any, ...], out: Any, spare: DeviceArray | None) -> Any:
        inputs: list[DeviceArray] = []
        kinds, values = [], []
        device: Device | None = None
        for name, arg in zip(self._names, args, strict=True):
            known = len(inputs)
            kind, value = unwrap(arg, name, inputs)
            kinds.append(kind)
            values.append(value)
            for array in inputs[known:]:
                device = _same_device(device, array, name)

        outputs: list[DeviceArray] = []
        chosen = out is not None or self._shapes.out is not None
        given = out is not None and not is_specs(out)
        if given:
            out_kind, out_value = unwrap(out, "out", outputs)
            self._shapes.check_out(out, outputs, args)
            for array in outputs:
                device = _same_device(device, array, "out")
        if device is None:
            device = entered.device if (entered := entered_stream()) else get_device()
        stream = device.current_stream()
        if not given:
            specs = self._shapes.declared(args) if out is None else out
            layouts = self._shapes.layouts(specs, args)
            if spare is not None and _fits(spare, layouts, device):
                made = [spare]
            else:
                made = [device._new(shape, dtype, stream) for shape, dtype in layouts]
            out = tuple(made) if isinstance(specs, tuple) else made[0]
            out_kind, out_value = unwrap(out, "out", outputs)

        shape = self._shapes.domain(args, out, outputs)
        program = self._program(device, Signature(len(shape), out_kind, tuple(kinds)))
        if not chosen and program not in self._unnarrowed:
            self._check_stores(program, outputs[0])

        def work(queue: Any) -> None:
            if self.over is not None and not given:
                for array in outputs:
                    queue.zero(array._view)
            if 0 not in shape:
                queue.launch(program, shape, out_value, tuple(values))

        reads = [array._memory for array in inputs]
        stream._submit(self.__name__, work, reads, [array._memory for array in outputs])
        return out

    def _bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        if len(args) == len(self._names) and not keywords:
            return args
        try:
            bound = self.__signature__.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"kernel {self.__name__!r}: {error}") from None
        bound.apply_defaults()
        return bound.args

    def _program(self, device: Device, signature: Signature) -> Program:
        key = (device._backend.target, signature)
        if program := self._programs.get(key):
            return program
        from numba.core.compiler_lock import global_compiler_lock
        from numba.core.errors import NumbaError

        with global_compiler_lock:
            if key not in self._programs:
                try:
                    self._programs[key] = device._backend.compile(self.function, signature)
                except (NumbaError, NotImplementedError, KeyError) as error:
                    # The last two are how Numba's CUDA target refuses what it lacks.
                    raise self._refusal(device, error) from None
            return self._programs[key]

    def _refusal(self, device: Device, error: Exception) -> TypeError:
        reason = str(error)
        if isinstance(error, KeyError):
            reason = f"{reason} is not available; on numbers, use math's functions, not NumPy's"
        elif re.search(r"(setitem\(|cannot change a |Cannot modify )readonly", reason):
            reason = f"it may write only to out\n{reason}"
        return TypeError(f"kernel {self.__name__!r} does not compile for {device.name}: {reason}")

    def _check_stores(self, program: Program, out: DeviceArray) -> None:
        from chankit.gpu.analysis import narrowing_store

        if out.dtype.kind in "biu" and (stored := narrowing_store(program.typed)):
            raise TypeError(
                f"kernel {self.__name__!r} stores {stored} in an output that is {out.dtype} only "
                "because its first array is; choose the dtype with out="
            )
        self._unnarrowed.add(program)


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, out: Out = None, over: str | None = None, inplace: bool = False
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    out: Out = None,
    over: str | None = None,
    inplace: bool = False,
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Make `function(i, out, *args)` a kernel, which runs once for each index `i` of `out`.

    `i` is an integer for one dimension, else a tuple. The kernel can write only `out`.

    Args:
        out: an `ArraySpec`, a tuple of them, or a function of the arguments that returns either.
            By default `out` is like the first array argument, which also supplies any length
            that a spec leaves open.
        over: the name of the argument to run over instead. A new `out` then starts at zero.
        inplace: a promise that element `i` reads only element `i` of any array shaped like
            `out`, and does so before writing, which lets a graph write over an input.
    """
    decorate = functools.partial(Kernel, out=out, over=over, inplace=inplace)
    return decorate if function is None else decorate(function)


def _fits(spare: DeviceArray, layouts: list[tuple[Shape, Any]], device: Device) -> bool:
    if spare.device is not device or not spare.writeable:
        return False
    return layouts == [(spare.shape, spare.dtype)]


def _same_device(device: Device | None, array: DeviceArray, name: str) -> Device:
    if device is not None and array.device is not device:
        raise ValueError(
            f"{name} is on {array.device.name}, but earlier arrays are on {device.name}"
        )
    found: Device = array.device
    return found
