"""The loops around a kernel on the CPU, written so that LLVM can vectorise them.

A stencil's care for its edges, by clamps or by branches, would keep every element scalar. So where
the arrays are as wide as the shape that is swept, the middle of each row gets its own copy of the
kernel. In that copy LLVM can see that the index is far from both ends, and drops the care.

The check on a write would do the same. So LLVM is also told that the index lies within the shape
that is swept and, if it is so, that `out` has that shape. It then drops the check on `out[i]`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from chankit._core import numba_hooks
from chankit.gpu.backends.interface import Signature
from chankit.gpu.backends.numba_types import as_stored, shape_type

MARGIN = 3  # Enough for a stencil of 7 by 7.


def sweeper(body: Any, compiled_for: Signature) -> Any:
    """An intrinsic that calls `body` for each index whose `axis` lies in `range(low, high)`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        context.add_linking_libs([body.library])
        loops = _Sweep(context, builder, body, signature.args[-1], values[-1])
        loops.emit(compiled_for, *values[:-1])

    @intrinsic  # type: ignore[untyped-decorator]
    def sweep(typing: Any, low: Any, high: Any, axis: Any, shape: Any, args: Any) -> Any:
        return types.void(low, high, axis, shape, args), emit

    return sweep


class _Sweep:
    def __init__(self, context: Any, builder: Any, body: Any, kind: Any, args: Any) -> None:
        self.context, self.builder, self.body = context, builder, body
        self.kind = kind
        # Disowned arrays need no counting of references inside the loop.
        self.args = self.edit(kind, args, lambda _, a: setattr(a, "meminfo", a.meminfo.type(None)))

    def emit(self, signature: Signature, low: Any, high: Any, axis: Any, shape: Any) -> None:
        builder, ndim = self.builder, signature.ndim
        if ndim == 0:
            self.call([], self.args)
            return
        lengths = list(map(self.natural, cgutils.unpack_tuple(builder, shape, ndim)))
        if signature.fills_out:
            self.pin_out(cgutils.pack_array(builder, lengths))
        ranges = []
        for number, length in enumerate(lengths):
            cut = builder.icmp_signed("==", axis, _int(number))
            ranges.append((builder.select(cut, low, _int(0)), builder.select(cut, high, length)))
        (start, stop), width = ranges.pop(), lengths[-1]
        alike, narrowed = self.as_wide_as(ndim, width)
        first = self.larger(start, _int(MARGIN))
        last = self.smaller(stop, builder.sub(width, _int(MARGIN)))
        has_middle = builder.and_(alike, builder.icmp_signed("<", first, last))

        with ExitStack() as outer:
            row = [outer.enter_context(self.loop(*each)) for each in ranges]
            # One copy of the kernel serves both ends of the row, or else the whole of it.
            with self.loop(_int(0), builder.select(has_middle, _int(2), _int(1))) as side:
                left = builder.icmp_signed("==", side, _int(0))
                end = builder.select(builder.and_(left, has_middle), first, stop)
                with self.loop(builder.select(left, start, last), end) as column:
                    self.assume_inside([*row, column], lengths, 0)
                    self.call([*row, column], self.args)
            with builder.if_then(has_middle), self.loop(first, last) as column:
                self.assume_inside(row, lengths[:-1], 0)
                self.assume_inside([column], [width], MARGIN)
                self.call([*row, column], narrowed)

    def pin_out(self, shape: Any) -> None:
        out = self.builder.extract_value(self.args, 0)
        out = self.edit(self.kind[0], out, lambda _, array: setattr(array, "shape", shape))
        self.args = self.builder.insert_value(self.args, out, 0)

    def assume_inside(self, index: list[Any], lengths: list[Any], margin: int) -> None:
        for place, length in zip(index, lengths, strict=True):
            self.builder.call(_assume_inside(self.builder.module, margin), [place, length])

    def as_wide_as(self, ndim: int, width: Any) -> tuple[Any, Any]:
        """Whether each array of `ndim` dimensions is `width` wide, and arguments that say so."""
        builder, alike = self.builder, cgutils.true_bit

        def pin_width(kind: Any, array: Any) -> None:
            nonlocal alike
            if kind.ndim == ndim:
                actual = builder.extract_value(array.shape, ndim - 1)
                alike = builder.and_(alike, builder.icmp_signed("==", actual, width))
                array.shape = builder.insert_value(array.shape, width, ndim - 1)

        args = self.edit(self.kind, self.args, pin_width)
        return alike, args

    def edit(self, kind: Any, value: Any, change: Callable[[Any, Any], None]) -> Any:
        """`value` with `change` made to each array in it."""
        context, builder = self.context, self.builder
        if isinstance(kind, types.BaseTuple):
            items = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
            return context.make_tuple(builder, kind, [self.edit(*item, change) for item in items])
        if isinstance(kind := as_stored(kind), types.Array):
            array = context.make_array(kind)(context, builder, value)
            change(kind, array)
            return numba_hooks.value_of(array)
        return value

    def call(self, index: list[Any], args: Any) -> None:
        context, builder, body = self.context, self.builder, self.body
        i = (
            index[0]
            if len(index) == 1
            else context.make_tuple(builder, shape_type(len(index)), index)
        )
        values = [i, *cgutils.unpack_tuple(builder, args, len(self.kind))]
        context.call_internal(builder, body.fndesc, body.signature, values)

    @contextmanager
    def loop(self, start: Any, stop: Any) -> Iterator[Any]:
        start = self.natural(start)
        with cgutils.for_range(self.builder, self.builder.sub(stop, start)) as loop:
            yield self.add(start, loop.index)

    def natural(self, value: Any) -> Any:
        """`value`, shown not to be negative: such an index needs no test for wrapping around."""
        return self.builder.and_(value, _int((1 << 62) - 1))

    def add(self, a: Any, b: Any) -> Any:
        return self.builder.add(a, b, flags=["nsw", "nuw"])

    def larger(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed(">", a, b), a, b)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)


def _assume_inside(module: Any, margin: int) -> Any:
    """A function that tells LLVM that a column is at least `margin` from both ends of a width.

    Written in the loop itself, that would be hoisted out before the kernel is inlined beside it.
    """
    name = f"assume_inside_{margin}"
    if name in module.globals:
        return module.globals[name]
    kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
    function = ir.Function(module, kind, name)
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    builder, (column, width) = ir.IRBuilder(function.append_basic_block()), function.args
    builder.assume(builder.icmp_signed(">=", column, _int(margin)))
    builder.assume(
        builder.icmp_signed("<", builder.add(column, _int(margin), flags=["nsw"]), width)
    )
    builder.ret_void()
    return function


def _int(value: int) -> Any:
    return ir.IntType(64)(value)
