"""Atomic operations on an `Atomic` field, emitted as LLVM instructions.

The orderings are those of the C++ memory model, so they hold on Arm as on x86. Only a close
writes one word and then relies on reading another, so nothing else needs sequential consistency.
"""

from __future__ import annotations

import functools
import platform
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from chankit.native.compiler import WORD, Atomic, emitted_by


def _pointer(builder: Any, word: Any) -> Any:
    return builder.inttoptr(word, WORD.as_pointer())


def _load(context: Any, builder: Any, word: Any) -> Any:
    return builder.load_atomic(_pointer(builder, word), "acquire", 8, typ=WORD)


def _store(context: Any, builder: Any, word: Any, value: Any) -> None:
    builder.store_atomic(value, _pointer(builder, word), "release", 8)


def _swap(context: Any, builder: Any, word: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _pointer(builder, word), value, "acq_rel")


def _swap_if(context: Any, builder: Any, word: Any, old: Any, new: Any) -> Any:
    pair = builder.cmpxchg(_pointer(builder, word), old, new, "acq_rel", "acquire")
    return builder.extract_value(pair, 1)


def _fence(context: Any, builder: Any) -> None:
    builder.fence("seq_cst")


def _pause(context: Any, builder: Any) -> None:
    # Numba's CPU target aborts on inline assembly, so each hint is an LLVM intrinsic.
    match platform.machine().lower():
        case "x86_64" | "amd64":
            name, args = "llvm.x86.sse2.pause", []
        case "aarch64" | "arm64":
            name, args = "llvm.aarch64.isb", [ir.IntType(32)(15)]
        case _:
            return
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _prefetch(context: Any, builder: Any, address: Any, writes: bool = True) -> None:
    pointer, small = builder.inttoptr(address, cgutils.voidptr_t), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, small, small, small])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, small(int(writes)), small(3), small(1)])  # Soon, as data.


@emitted_by(_load)
def load(word: Atomic) -> int:
    """Read with acquire ordering: all that came before the matching `store` is visible."""
    raise NotImplementedError


@emitted_by(_store)
def store(word: Atomic, value: Any) -> None:
    """Write with release ordering."""
    raise NotImplementedError


@emitted_by(_swap)
def swap(word: Atomic, value: int) -> int:
    """Write, and return the old value, with acquire and release ordering."""
    raise NotImplementedError


@emitted_by(_swap_if)
def swap_if(word: Atomic, old: Any, new: Any) -> bool:
    """Write `new` if the word is `old`. It acquires either way, and releases if it writes."""
    raise NotImplementedError


@emitted_by(_fence)
def fence() -> None:
    """Let no later read pass an earlier write."""
    raise NotImplementedError


@emitted_by(_prefetch)
def prefetch(address: Any) -> None:
    """Start to fetch a line that will be written. Atomic steps would fetch theirs one by one."""
    raise NotImplementedError


@emitted_by(functools.partial(_prefetch, writes=False))
def prefetch_to_read(address: Any) -> None:
    """Start to fetch a line that other cores may keep."""
    raise NotImplementedError


@emitted_by(_pause)
def pause() -> None:
    """Tell the processor that this is a spin loop."""
    raise NotImplementedError
