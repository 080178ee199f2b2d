"""How a GPU's threads share out a shape: one for each element, in the order of memory.

So neighbouring threads touch neighbouring elements, however short the last axis is. A thread finds
its index by multiplying, since a GPU has no instruction that divides integers. That is exact for
threads numbered below 2**31, and a larger shape is cut into pieces, each with a launch of its own.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, types
from numba.extending import register_jitable

from chankit.gpu.backends.interface import Shape

BLOCK_THREADS = 256
MOST_THREADS = 1 << 31
_NATURAL = (1 << 62) - 1


class Piece(NamedTuple):
    """The parameters of one launch, which come before the kernel's own."""

    threads: int
    origin: Shape
    divisors: tuple[tuple[int, int, int], ...]  # For each axis but the first: see `divisor`.

    def parameters(self) -> list[int]:
        return [self.threads, *self.origin, *itertools.chain(*self.divisors)]

    def configuration(self) -> tuple[int, ...]:
        return -(-self.threads // BLOCK_THREADS), 1, 1, BLOCK_THREADS, 1, 1, 0


def piece_types(ndim: int) -> tuple[Any, ...]:
    divisor_type = types.UniTuple(types.uint32, 3)
    return types.uint32, types.Tuple([types.int64] * ndim), types.Tuple([divisor_type] * (ndim - 1))


def pieces(shape: Shape, origin: Shape = ()) -> Iterator[Piece]:
    """Boxes that cover the part of `shape` whose indices begin with `origin`."""
    if 0 in shape:
        return
    length, *inner = shape[len(origin) :] or (1,)
    if (row := math.prod(inner)) > MOST_THREADS:
        for position in range(length):
            yield from pieces(shape, (*origin, position))
        return
    for start in range(0, length, MOST_THREADS // row):
        rows = min(MOST_THREADS // row, length - start)
        box = (*[1] * len(origin), rows, *inner)
        corner = (*origin, start, *[0] * len(inner))[: len(shape)]
        yield Piece(rows * row, corner, tuple(map(divisor, box[1:])))


def divisor(length: int) -> tuple[int, int, int]:
    """`length`, and a multiplier and a shift with which to divide any `n` below 2**31 by it.

    Rounding the multiplier up adds less than `n / 2**shift`, and so less than `1 / length`.
    """
    shift = 31 + (length - 1).bit_length()
    return length, -(-(1 << shift) // length), shift


def over_grid(body: Any, ndim: int) -> Callable[..., None]:
    """The CUDA kernel that calls `body` for each index of a piece."""
    index_of = _only if ndim == 1 else _unraveller(ndim)

    def run(threads, origin, divisors, args):  # type: ignore[no-untyped-def]
        thread = np.uint32(cuda.grid(1))
        if thread < threads:
            body(index_of(thread, origin, divisors), *args)

    return run


@functools.cache
def _unraveller(ndim: int) -> Any:
    """A function from a thread's number to its index along the first `ndim` axes."""
    if ndim == 0:
        return register_jitable(lambda thread, origin, divisors: ())
    if ndim == 1:
        return register_jitable(lambda thread, origin, divisors: (_place(origin[0], thread),))
    outer, axis, number = _unraveller(ndim - 1), ndim - 1, ndim - 2

    def unravel(thread, origin, divisors):  # type: ignore[no-untyped-def]
        length, multiplier, shift = divisors[number]
        row = np.uint32((np.uint64(thread) * np.uint64(multiplier)) >> np.uint64(shift))
        column = _place(origin[axis], np.uint32(thread - row * length))
        return outer(row, origin, divisors) + (column,)  # noqa: RUF005

    return register_jitable(unravel)


@register_jitable
def _place(start, offset):  # type: ignore[no-untyped-def]
    # The mask shows that it is not negative, so that indexing needs no test for wrapping around.
    return (start & _NATURAL) + np.int64(offset)


_only = register_jitable(lambda thread, origin, divisors: _place(origin[0], thread))
