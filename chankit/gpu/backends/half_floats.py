"""Conversions between `float32` and the bits of `float16` or `bfloat16`, as LLVM code.

They are written in integers and without branches. So they vectorise, and need neither a
processor's support nor a library call. Only `float16` on CUDA uses the hardware's own.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

I16, I32, F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()

SIGN, INFINITY = 0x8000_0000, 0x7F80_0000  # Of a float32.
DROPPED = 13  # A float16 has so many fewer bits of fraction,
REBIAS = (127 - 15) << 23  # and so much less in its exponent.
SMALLEST_NORMAL, TOO_LARGE = REBIAS + (1 << 23), REBIAS + (31 << 23)  # 2**-14 and 2**16.


def widen(builder: Any, name: str, bits: Any) -> Any:
    """The `float32` that equals these bits of the type called `name`."""
    if name == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), F32)
    if _is_cuda(builder):
        return builder.asm(
            ir.FunctionType(F32, [I16]), "cvt.f32.f16 $0, $1;", "=f,h", [bits], False
        )
    bits = builder.zext(bits, I32)
    size = builder.add(builder.shl(builder.and_(bits, I32(0x7FFF)), I32(DROPPED)), I32(REBIAS))
    # A subnormal is read with a leading one, which is then taken away.
    with_one = builder.bitcast(builder.add(size, I32(1 << 23)), F32)
    subnormal = builder.bitcast(builder.fsub(with_one, F32(2.0**-14)), I32)
    size = builder.select(_below(builder, size, SMALLEST_NORMAL), subnormal, size)
    size = builder.select(_below(builder, size, TOO_LARGE), size, builder.or_(size, I32(INFINITY)))
    sign = builder.shl(builder.and_(bits, I32(0x8000)), I32(16))
    return builder.bitcast(builder.or_(size, sign), F32)


def narrow(context: Any, builder: Any, name: str, value: Any, kind: Any) -> Any:
    """The bits of the `name` that is nearest to `value`, a real number; a tie goes to even."""
    if getattr(kind, "bitwidth", 1) <= 16 or kind == types.float32:
        value = context.cast(builder, value, kind, types.float32)
    else:
        value = _round_to_odd(builder, context.cast(builder, value, kind, types.float64))
    if name == "float16" and _is_cuda(builder):
        code = "cvt.rn.f16.f32 $0, $1;"
        return builder.asm(ir.FunctionType(I16, [F32]), code, "=h,f", [value], False)
    bits = builder.bitcast(value, I32)
    is_nan = builder.fcmp_unordered("uno", value, value)
    if name == "bfloat16":
        return builder.trunc(builder.select(is_nan, I32(0x7FC0), _shorten(builder, bits, 16)), I16)
    size = builder.and_(bits, I32(SIGN - 1))
    # The last place of one half is that of a subnormal float16, so adding it does the rounding.
    lifted = builder.bitcast(builder.fadd(builder.bitcast(size, F32), F32(0.5)), I32)
    normal = _shorten(builder, builder.sub(size, I32(REBIAS)), DROPPED)
    result = builder.select(_below(builder, size, SMALLEST_NORMAL), lifted, normal)
    beyond = builder.select(is_nan, I32(0x7E00), I32(0x7C00))
    result = builder.select(_below(builder, size, TOO_LARGE), result, beyond)
    sign = builder.and_(builder.lshr(bits, I32(16)), I32(0x8000))
    return builder.trunc(builder.or_(result, sign), I16)


def _shorten(builder: Any, bits: Any, count: int) -> Any:
    """`bits` without its last `count`, rounded to nearest even."""
    odd = builder.and_(builder.lshr(bits, I32(count)), I32(1))
    almost_half = I32((1 << count - 1) - 1)
    return builder.lshr(builder.add(builder.add(bits, almost_half), odd), I32(count))


def _round_to_odd(builder: Any, double: Any) -> Any:
    """A `float32` that is odd if it is inexact, so that a second rounding sees no false tie."""
    single = builder.fptrunc(double, F32)
    back = builder.fpext(single, double.type)
    # With equal signs, floats are ordered by size as their bits are.
    as_bits = [builder.bitcast(each, ir.IntType(64)) for each in (back, double)]
    overshot = builder.zext(builder.icmp_unsigned(">", *as_bits), I32)
    bits = builder.bitcast(single, I32)
    odd = builder.or_(builder.sub(bits, overshot), I32(1))
    return builder.bitcast(builder.select(builder.fcmp_ordered("!=", back, double), odd, bits), F32)


def _below(builder: Any, value: Any, limit: int) -> Any:
    return builder.icmp_signed("<", value, I32(limit))


def _is_cuda(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))
