"""The shapes of a kernel's call: what it makes, what it runs over, and what it refuses."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from chankit.channels import ArraySpec
from chankit.gpu import transfer
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import Shape

if TYPE_CHECKING:
    from chankit.gpu.analysis import Indexing

Specs: TypeAlias = ArraySpec | tuple[ArraySpec, ...]
Out: TypeAlias = Specs | Callable[..., Specs] | None
Over: TypeAlias = str | Callable[..., int | Sequence[int]] | None


class ShapeRules:
    """The rules of one kernel, whose parameters after the index are called `names`."""

    def __init__(
        self, function: Callable[..., None], names: Sequence[str], out: Out, over: Over
    ) -> None:
        self._function = function
        self._name = function.__name__
        self._out_name, *self._names = names
        self._over = over
        self.out = out if out is None or callable(out) else _as_specs(out)
        self.has_functions = callable(out) or callable(over)  # Numbers may then decide shapes.
        if not (over is None or callable(over) or over in self._names):
            raise ValueError(f"over={over!r} is not an argument of kernel {self._name!r}")

    def declared(self, args: tuple[Any, ...]) -> Specs | None:
        return _as_specs(self.out(*args)) if callable(self.out) else self.out

    def layouts(self, specs: Specs | None, args: tuple[Any, ...]) -> list[tuple[Shape, Any]]:
        """Each new output's shape and dtype. The first array supplies what the specs leave open."""
        first = _first_array(args)
        if specs is None:
            if first is None:
                raise TypeError(f"kernel {self._name!r} was given no array, so it needs out=")
            return [(first.shape, first.dtype)]
        layouts = []
        for spec in specs if isinstance(specs, tuple) else (specs,):
            shape: Any = spec.shape
            if shape is None or None in shape:
                if first is None or (shape is not None and None in shape[len(first.shape) :]):
                    raise ValueError(f"out={spec} leaves open a length that no first array gives")
                if shape is None:
                    shape = first.shape
                shape = tuple(first.shape[at] if n is None else n for at, n in enumerate(shape))
            layouts.append((shape, transfer.device_dtype(spec.dtype, "out")))
        return layouts

    def check_out(self, out: Any, declared: Specs | None, args: tuple[Any, ...]) -> None:
        """Refuse a caller's `out` that differs from what the kernel declares or plainly needs."""
        given = out if isinstance(out, tuple) else (out,)
        if not given or not all(isinstance(array, DeviceArray) for array in given):
            raise TypeError(f"out must be a DeviceArray or a tuple of them, not {out!r}")
        if declared is not None:
            wanted = [shape for shape, _ in self.layouts(declared, args)]
            if isinstance(declared, tuple) != isinstance(out, tuple) or len(given) != len(wanted):
                form = f"a tuple of {len(wanted)}" if isinstance(declared, tuple) else "one array"
                raise ValueError(f"out of kernel {self._name!r} must be {form}")
        else:
            # With nothing declared any shape may be meant, unless the first array is only `x[i]`.
            first = _first_array(args)
            if first is None or self._over is not None or first.shape == given[0].shape:
                return
            if not any(
                a is first and self._indexing.always.get(n)
                for n, a in zip(self._names, args, strict=True)
            ):
                return
            wanted = [first.shape[: given[0].ndim] or first.shape] * len(given)
        for array, shape in zip(given, wanted, strict=True):
            if array.shape != shape:
                raise ValueError(
                    f"out has shape {array.shape}, but kernel {self._name!r} makes {shape}"
                )

    def over(self, args: tuple[Any, ...]) -> Shape | None:
        """The shape that `over=` gives, if the kernel has it."""
        if self._over is None:
            return None
        if callable(self._over):
            return self._checked_shape(self._over(*args))
        if not isinstance(array := args[self._names.index(self._over)], DeviceArray):
            raise TypeError(f"{self._over} must be a DeviceArray, since the kernel runs over it")
        return array.shape

    def domain(
        self, over: Shape | None, args: tuple[Any, ...], out: Any, outputs: Sequence[DeviceArray]
    ) -> Shape:
        """The shape to run over, which every array that is always indexed by `i` must cover."""
        shape = outputs[0].shape if over is None else over
        for array in outputs if over is None else ():
            if array.shape != shape:
                raise ValueError(f"out has shapes {shape} and {array.shape}; that needs over=")
        for name, array in zip((self._out_name, *self._names), (out, *args), strict=True):
            if type(array) is not DeviceArray or array.shape == shape:
                continue
            short = array.ndim < len(shape) or any(map(operator.lt, array.shape, shape))
            if short and name in self._indexing.always:
                source = "what over= gives" if callable(self._over) else self._over or "out"
                raise ValueError(
                    f"kernel {self._name!r} runs over {source}, of shape {shape}, "
                    f"and would index past {name}, of shape {array.shape}"
                )
        return shape

    def elementwise(self, shape: Shape, args: tuple[Any, ...], out: Any) -> tuple[bool, ...] | None:
        """If `i` only picks elements of arrays of `shape`, whether `out` and each argument is one.

        The call can then run over those as vectors. One program serves every rank, and needs no
        arithmetic to find an element.
        """
        if (elementwise := self._indexing.elementwise) is None:
            return None
        names = (self._out_name, *self._names)
        for name, value in zip(names, (out, *args), strict=True):
            if name not in elementwise:
                continue
            if elementwise[name] != isinstance(value, tuple):
                return None
            for array in value if elementwise[name] else (value,):
                if type(array) is not DeviceArray or array.shape != shape:
                    return None
        return tuple(name in elementwise for name in names)

    def is_plainly_inplace(self, shape: Shape, args: tuple[Any, ...], out: Any) -> bool:
        """Whether the code shows that this call keeps the promise of `inplace=True`."""
        if not self._indexing.reads_first or not (picked := self.elementwise(shape, args, out)):
            return False
        values = zip(picked, (out, *args), strict=True)
        return all(is_picked or _first_array([value]) is None for is_picked, value in values)

    def _checked_shape(self, given: Any) -> Shape:
        problem = f"over= of kernel {self._name!r} must give a length or a shape, not {given!r}"
        try:
            shape = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
        except TypeError:
            raise TypeError(problem) from None
        if min(shape, default=0) < 0 or math.prod(shape) >= 1 << 62:
            raise ValueError(problem)
        return shape

    @functools.cached_property
    def _indexing(self) -> Indexing:
        from chankit.gpu.analysis import indexing  # Loads Numba.

        return indexing(self._function)


def is_specs(value: object) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(isinstance(item, ArraySpec) for item in value)
    return isinstance(value, ArraySpec)


def _as_specs(value: Any) -> Specs:
    if not is_specs(value):
        raise TypeError(f"out must give an ArraySpec or a tuple of them, not {value!r}")
    specs: Specs = value
    return specs


def _first_array(args: Sequence[Any]) -> Any:
    for arg in args:
        if isinstance(arg, tuple):
            if (inner := _first_array(arg)) is not None:
                return inner
        elif type(arg) is DeviceArray or (hasattr(arg, "shape") and not np.isscalar(arg)):
            return arg
    return None
