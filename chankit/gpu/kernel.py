"""`@kernel`: a function of one element, run over a whole array on any device."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Hashable
from functools import partial, update_wrapper
from typing import Any, NamedTuple, overload

from chankit.channels import ArraySpec
from chankit.gpu.arguments import apart_from, kind_of, overlaps, unwrap
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import Backend, Launch, Program, Queue, Shape, Signature, Values
from chankit.gpu.discovery import get_device
from chankit.gpu.engine import Engine
from chankit.gpu.programs import Programs, program_for
from chankit.gpu.shapes import Out, Over, ShapeRules, Specs, is_specs
from chankit.gpu.stream import entered_stream

MOST_PLANS = 256  # For each kernel.

# Where a call's `out` comes from: the caller, a spec, or the first array for want of either.
GIVEN, SPECIFIED, UNCHOSEN = range(3)


class LaunchPlan(NamedTuple):
    """How to run a call, found once for all calls with its dtypes and shapes."""

    launch: Launch
    outputs: int
    inplace: bool


class Kernel:
    """A function decorated with `@kernel`. Calling it queues the work and returns `out` at once.

    It is compiled by the first call with each combination of dtypes and dimensions.
    """

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., None], out: Out, over: Over, inplace: bool) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"@kernel takes a plain function, not {function!r}")
        update_wrapper(self, function)
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < 2 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
            raise TypeError(f"kernel {self.__name__!r} must take (i, out, ...), all by position")
        self.function = function
        self.over = over
        self.inplace = inplace
        self.__signature__ = inspect.Signature(parameters[2:])
        self._shapes = ShapeRules(function, [p.name for p in parameters[1:]], out, over)
        self._names = [parameter.name for parameter in parameters[2:]]
        self._labels = ["out", *self._names]
        self._programs: Programs = {}
        self._plans: dict[Hashable, LaunchPlan] = {}
        self._unnarrowed: set[Program] = set()
        if over is not None and inplace:
            raise ValueError("a kernel with over= starts from zeros, so it cannot be inplace")

    def __call__(self, *args: Any, out: Any = None, **keywords: Any) -> Any:
        """Queue the kernel on the current stream of its arrays' device.

        `out` is an array to write, or a tuple of them; an `ArraySpec` asks for a new one.
        """
        if keywords or len(args) != len(self._names):
            args = self._bind(args, keywords)
        if type(out) is DeviceArray and self._repeat(args, out):
            return out
        if out is None or is_specs(out):
            return self._make(args, out, None)
        return self._queue(args, out, GIVEN, self._shapes.declared(args))

    def reusing(self, spare: DeviceArray, *args: Any) -> Any:
        """As a call, but the result is `spare`, if the kernel is `inplace` and that fits."""
        return self._make(self._bind(args, {}), None, spare if self.inplace else None)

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

    def _repeat(self, args: tuple[Any, ...], out: DeviceArray) -> bool:
        """Queue a call that has a plan and needs no more care, or else return False.

        This is `_queue` for the commonest calls, and quicker. It makes the same key.
        """
        engine, target, view = out._engine, out._memory, out._view
        forms: list[object] = [engine.backend.target, view.dtype, view.shape]
        values, reads = [view], []
        for arg in args:
            if type(arg) is DeviceArray:
                if arg._engine is not engine or (memory := arg._memory) is target:
                    return False
                if (arg := arg._view).allocation.owner is not None:
                    return False
                reads.append(memory)
                forms += (arg.dtype, arg.shape)
            elif type(arg) is int and arg.bit_length() > 63:
                return False
            else:
                forms.append(type(arg))  # No plan has a type that needs converting.
            values.append(arg)
        plan = self._plans.get(tuple(forms))
        if plan is None or not out._writeable or view.allocation.owner is not None:
            return False
        work = partial(plan.launch, tuple(values))
        engine.current_stream()._submit(self.__name__, work, reads, (target,))
        return True

    def _make(self, args: tuple[Any, ...], specs: Specs | None, spare: DeviceArray | None) -> Any:
        """Queue a call that was given no array to write."""
        inputs: list[DeviceArray] = []
        unwrap(args, self._names, [], inputs)
        if inputs:
            engine = inputs[0]._engine
        else:
            engine = get_device(entered.device if (entered := entered_stream()) else None)._engine
        specs = specs or self._shapes.declared(args)
        stream, layouts = engine.current_stream(), self._shapes.layouts(specs, args)
        if spare is not None and _fits(spare, layouts, engine):
            made = [spare]
        else:
            made = [DeviceArray._new(engine, shape, dtype, stream) for shape, dtype in layouts]
        out = tuple(made) if isinstance(specs, tuple) else made[0]
        return self._queue(args, out, UNCHOSEN if specs is None else SPECIFIED, None)

    def _queue(self, args: tuple[Any, ...], out: Any, source: int, declared: Specs | None) -> Any:
        arrays: list[DeviceArray] = []  # The outputs, and then the inputs.
        over = None if self.over is None else self._shapes.over(args)
        forms: list[object] = []
        values = unwrap((out, *args), self._labels, forms, arrays)
        if not arrays:
            self._shapes.check_out(out, declared, args)
        engine, memories, is_shared = arrays[0]._engine, [], False
        for array in arrays:
            if array._engine is not engine:
                raise self._mixed_devices(args, out)
            # Only views of one allocation can overlap, or memory that another library has lent.
            if (memory := array._memory) in memories or memory.allocation.owner is not None:
                is_shared = True
            memories.append(memory)
        stream = engine.current_stream()

        key = (engine.backend.target, *forms)
        if source != GIVEN or self._shapes.has_functions:
            key += ((source, declared, over),)
        if (plan := self._plans.get(key)) is None:
            if source == GIVEN:
                self._shapes.check_out(out, declared, args)
            plan = self._plan(engine.backend, over, args, out, values, source)
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        launch, count, inplace = plan

        outputs = arrays[:count]
        for array in outputs:
            if not array._writeable:
                raise ValueError("out is read-only")
        reads, writes = memories[count:], memories[:count]
        if is_shared and overlaps(arrays[count:], outputs, inplace):
            # The copies are queued with the kernel, so no other thread's write comes between.
            apart, copies = apart_from(outputs, args, inplace, stream)
            writes += [target._memory for target, _ in copies]
            values = unwrap((out, *apart), self._labels, [], [])
            launch = partial(_after_copying, copies, launch)
        if over is not None and source != GIVEN:
            launch = partial(_from_zero, outputs, launch)
        stream._submit(self.__name__, partial(launch, values), reads, writes)
        return out

    def _mixed_devices(self, args: tuple[Any, ...], out: Any) -> ValueError:
        arrays: list[DeviceArray] = []
        for name, arg in zip((*self._names, "out"), (*args, out), strict=True):
            unwrap((arg,), (name,), [], arrays)
            if strays := [each for each in arrays if each._engine is not arrays[0]._engine]:
                break
        return ValueError(
            f"{name} is on {strays[0].device.name}, "
            f"but earlier arrays are on {arrays[0].device.name}"
        )

    def _plan(
        self,
        backend: Backend,
        over: Shape | None,
        args: tuple[Any, ...],
        out: Any,
        values: Values,
        source: int,
    ) -> LaunchPlan:
        outputs = out if isinstance(out, tuple) else (out,)
        kinds = list(map(kind_of, values[1:], self._names))  # Blame these before `out`.
        kinds.insert(0, kind_of(values[0], "out"))
        shape = self._shapes.domain(over, args, out, outputs)
        fills_out = all(array.shape == shape for array in outputs)
        inplace = self.inplace or self._shapes.is_plainly_inplace(shape, args, out)
        if flattened := None if len(shape) == 1 else self._shapes.elementwise(shape, args, out):
            shape, values = (math.prod(shape),), tuple(map(_flat_view, values, flattened))
            kinds = list(map(kind_of, values, self._labels))
            fills_out &= flattened[0]
        signature = Signature(len(shape), kinds[0], tuple(kinds[1:]), fills_out)
        program = program_for(self.function, self._programs, backend, signature)
        if source == UNCHOSEN:
            self._check_stores(program, outputs[0])
            program = program.for_unchosen_out()
        if 0 in shape:
            return LaunchPlan(_idle, len(outputs), inplace)
        if (launch := program.fixed_to(shape, values)) is None:
            launch = partial(_plain, program, shape)
            if flattened:
                launch = partial(_flattened, flattened, launch)
        return LaunchPlan(launch, len(outputs), inplace)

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
    decorate = partial(Kernel, out=out, over=over, inplace=inplace)
    return decorate if function is None else decorate(function)


def _fits(spare: DeviceArray, layouts: list[tuple[Shape, Any]], engine: Engine) -> bool:
    if spare._engine is not engine or not spare.writeable:
        return False
    return layouts == [(spare.shape, spare.dtype)]


def _idle(values: Values, queue: Queue) -> None:
    pass


def _from_zero(outputs: list[DeviceArray], launch: Launch, values: Values, queue: Queue) -> None:
    for array in outputs:
        queue.zero(array._view)
    launch(values, queue)


def _after_copying(
    copies: list[tuple[DeviceArray, DeviceArray]], launch: Launch, values: Values, queue: Queue
) -> None:
    for target, source in copies:
        queue.copy(target._view, source._view)
    launch(values, queue)


def _flattened(which: tuple[bool, ...], launch: Launch, values: Values, queue: Queue) -> None:
    launch(tuple(map(_flat_view, values, which)), queue)


def _plain(program: Program, shape: Shape, values: Values, queue: Queue) -> None:
    queue.launch(program, shape, values[0], values[1:])


def _flat_view(value: Any, flatten: bool) -> Any:
    if not flatten:
        return value
    return tuple([view.flat() for view in value]) if type(value) is tuple else value.flat()
