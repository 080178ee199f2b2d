"""`@kernel`: a function of one element, run over a whole array on any device."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, overload

from chankit.channels import ArraySpec
from chankit.gpu.arguments import apart_from, overlaps, unwrap
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import Backend, Kind, Program, Shape, Signature
from chankit.gpu.discovery import get_device
from chankit.gpu.engine import Engine
from chankit.gpu.programs import Programs, program_for
from chankit.gpu.shapes import Out, Over, ShapeRules, Specs, is_specs
from chankit.gpu.stream import entered_stream

MOST_PLANS = 256  # For each kernel.


class Plan(NamedTuple):
    """How to run a call, found once for all calls with its dtypes and shapes."""

    program: Program
    shape: Shape
    flattened: tuple[bool, ...] | None


class Kernel:
    """A function decorated with `@kernel`. Calling it queues the work and returns `out` at once.

    It is compiled by the first call with each combination of dtypes and dimensions.
    """

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., None], out: Out, over: Over, inplace: bool) -> None:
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
        self._programs: Programs = {}
        self._plans: dict[Hashable, Plan] = {}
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
        outputs: list[DeviceArray] = []
        kinds, values = self._unwrap(args, inputs)
        chosen = out is not None or self._shapes.out is not None
        given = out is not None and not is_specs(out)
        declared = self._shapes.declared(args) if given or out is None else out
        if given:
            out_kind, out_value = unwrap(out, "out", outputs)
            for array in outputs:
                array._check_writeable("out")
        engine = self._engine_for(inputs + outputs, args, out)
        stream = engine.current_stream()
        if not given:
            layouts = self._shapes.layouts(declared, args)
            if spare is not None and _fits(spare, layouts, engine):
                made = [spare]
            else:
                made = [DeviceArray._new(engine, shape, dtype, stream) for shape, dtype in layouts]
            out = tuple(made) if isinstance(declared, tuple) else made[0]
            out_kind, out_value = unwrap(out, "out", outputs)

        over = self._shapes.over(args)
        shapes = [array._view.shape for array in inputs + outputs]
        key = (engine.backend.target, chosen, given, declared, over, out_kind, *kinds, *shapes)
        if (plan := self._plans.get(key)) is None:
            if given:
                self._shapes.check_out(out, declared, args)
            shape = self._shapes.domain(over, args, out, outputs)
            plan = self._plan(engine.backend, shape, args, out, chosen)
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan

        if (given or spare is not None) and overlaps(inputs, outputs, self.inplace):
            inputs = []
            _, values = self._unwrap(apart_from(outputs, args, self.inplace), inputs)
        if plan.flattened:
            out_value, *values = map(_flat_view, (out_value, *values), plan.flattened)

        def work(queue: Any) -> None:
            if over is not None and not given:
                for array in outputs:
                    queue.zero(array._view)
            if 0 not in plan.shape:
                queue.launch(plan.program, plan.shape, out_value, tuple(values))

        reads = [array._memory for array in inputs]
        stream._submit(self.__name__, work, reads, [array._memory for array in outputs])
        return out

    def _unwrap(
        self, args: tuple[Any, ...], arrays: list[DeviceArray]
    ) -> tuple[list[Kind], list[Any]]:
        kinds, values = [], []
        for name, arg in zip(self._names, args, strict=True):
            kind, value = unwrap(arg, name, arrays)
            kinds.append(kind)
            values.append(value)
        return kinds, values

    def _engine_for(self, arrays: list[DeviceArray], args: tuple[Any, ...], out: Any) -> Engine:
        if not arrays:
            return get_device(entered.device if (entered := entered_stream()) else None)._engine
        engine = arrays[0]._engine
        for array in arrays:
            if array._engine is not engine:
                named = zip((*self._names, "out"), (*args, out), strict=True)
                name = next(name for name, arg in named if _holds(arg, array))
                raise ValueError(
                    f"{name} is on {array.device.name}, but earlier arrays are on {engine.name}"
                )
        return engine

    def _plan(
        self, backend: Backend, shape: Shape, args: tuple[Any, ...], out: Any, chosen: bool
    ) -> Plan:
        outputs: list[DeviceArray] = []
        kinds = [unwrap(out, "out", outputs)[0], *self._unwrap(args, [])[0]]
        fills_out = all(array.shape == shape for array in outputs)
        if flattened := self._shapes.flattened(shape, args, out):
            shape, kinds = (math.prod(shape),), list(map(_flat_kind, kinds, flattened))
            fills_out &= flattened[0]
        signature = Signature(len(shape), kinds[0], tuple(kinds[1:]), fills_out)
        program = program_for(self.function, self._programs, backend, signature)
        if not chosen:
            self._check_stores(program, outputs[0])
            program = program.for_unchosen_out()
        return Plan(program, shape, flattened)

    def _bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        if len(args) == len(self._names) and not keywords:
            return args
        try:
            bound = self.__signature__.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"kernel {self.__name__!r}: {error}") from None
        bound.apply_defaults()
        return bound.args

    def _check_stores(self, program: Program, out: DeviceArray) -> None:
        if out.dtype.kind not in "biu" or program in self._unnarrowed:
            return
        from chankit.gpu.analysis import narrowing_store

        if stored := narrowing_store(program.typed):
            raise TypeError(
                f"kernel {self.__name__!r} stores {stored} in an output that is {out.dtype} only "
                "because its first array is; choose the dtype with out="
            )
        self._unnarrowed.add(program)


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, out: Out = None, over: Over = None, inplace: bool = False
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    out: Out = None,
    over: Over = None,
    inplace: bool = False,
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Make `function(i, out, *args)` a kernel, which runs once for each index `i` of `out`.

    `i` is an integer for one dimension, else a tuple. The kernel can write only `out`.

    Args:
        out: an `ArraySpec`, a tuple of them, or a function of the arguments that returns either.
            By default `out` is like the first array argument, which also supplies any length
            that a spec leaves open.
        over: what to run over instead: the name of an argument, or a function of the arguments
            that returns a length or a shape. A new `out` then starts at zero.
        inplace: a promise that element `i` reads only element `i` of any array shaped like
            `out`, and does so before writing, so that it can write over an input in place.
    """
    decorate = functools.partial(Kernel, out=out, over=over, inplace=inplace)
    return decorate if function is None else decorate(function)


def _fits(spare: DeviceArray, layouts: list[tuple[Shape, Any]], engine: Engine) -> bool:
    if spare._engine is not engine or not spare.writeable:
        return False
    return layouts == [(spare.shape, spare.dtype)]


def _holds(arg: Any, array: DeviceArray) -> bool:
    return arg is array or (isinstance(arg, tuple) and any(_holds(item, array) for item in arg))


def _flat_view(value: Any, flatten: bool) -> Any:
    if not flatten:
        return value
    return tuple([view.flat() for view in value]) if type(value) is tuple else value.flat()


def _flat_kind(kind: Kind, flatten: bool) -> Kind:
    if not flatten:
        return kind
    return f"{kind[0]}1" if isinstance(kind, str) else tuple(f"{each[0]}1" for each in kind)
