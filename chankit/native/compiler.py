"""Lets the core be written as plain Python over shared structs, and compiled by Numba.

A `@struct` is a run of 64-bit words that Python reaches through ctypes and compiled code through
a bare address. A `@routine` can be called only from compiled code. An `@exported` function is
compiled once, cached on disk, and called from Python. A `@linked` one is called by name from
users' functions, which therefore stay small and quick to compile, and can be cached too.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils, typeconv
from numba.core.compiler import Flags
from numba.core.typing import templates
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound=ctypes.Structure)

NULL: Any = 0
WORD = ir.IntType(64)

# Processors fetch cache lines in pairs, so data that two cores write must lie this far apart.
_SPACING = 128
_FIELDS: dict[str, dict[str, str]] = {}
_STRUCTS: dict[str, type] = {}
_PLAIN = {
    "int": types.int64,
    "Any": types.int64,
    "float": types.float64,
    "bool": types.boolean,
    "None": types.void,
    "Census": types.UniTuple(types.int64, 5),
}

# Numba sees a change only in a cached function's own file, not in the routines that it calls.
SOURCES = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:8]


class Atomic(int):
    """Marks a word that threads share with no lock. Compiled code gets its address."""


class Gap:
    """Marks a cache line's worth of padding, between words that different cores write."""


class Ref(types.Type):  # type: ignore[misc]
    """The Numba type of a struct's address. It converts to and from an integer."""

    def __init__(self, struct_name: str) -> None:
        super().__init__(f"chankit.{struct_name}")
        self.struct_name = struct_name

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return typeconv.Conversion.promote if other == types.int64 else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return typeconv.Conversion.safe if isinstance(other, types.Integer) else None


def _same_word(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return value


extending.register_model(Ref)(lambda dmm, ref: extending.models.PrimitiveModel(dmm, ref, WORD))
extending.lower_cast(Ref, types.int64)(_same_word)
extending.lower_cast(types.Integer, Ref)(_same_word)
extending.unbox(Ref)(lambda ref, number, c: c.unbox(types.int64, number))
extending.type_callable(bool)(lambda _: lambda ref: types.boolean if isinstance(ref, Ref) else None)
extending.lower_builtin(bool, Ref)(lambda c, builder, s, args: cgutils.is_not_null(builder, *args))


def struct(cls: type[S]) -> type[S]:
    """Lay out one word for each annotation. In Python, every field reads as an `int`."""
    _FIELDS[cls.__name__] = inspect.get_annotations(cls)
    cls._fields_ = [
        (name, ctypes.c_int64 * 8 if kind == "Gap" else ctypes.c_int64)
        for name, kind in _FIELDS[cls.__name__].items()
    ]
    _STRUCTS[cls.__name__] = cls
    return cls


def allocate_bytes(size: int) -> NDArray[np.uint8]:
    """Return zeroed memory that starts a cache line, and shares none with anything else."""
    memory = np.zeros(size + 2 * _SPACING, np.uint8)
    return memory[-memory.ctypes.data % _SPACING :][:size]


def allocate(cls: type[S]) -> S:
    """Return a struct in such memory."""
    return cls.from_buffer(allocate_bytes(ctypes.sizeof(cls)).data)


def address_of(value: S) -> S:
    """Return the address of a struct, which is how compiled code and other structs name it."""
    return cast(S, ctypes.addressof(value))


def on_stack(builder: Any, cls: type[S], count: int = 1) -> Any:
    """Emit the address of `count` zeroed structs, which last until the function returns."""
    space = cgutils.alloca_once(builder, ir.ArrayType(WORD, count * ctypes.sizeof(cls) // 8))
    builder.store(space.type.pointee(None), space)
    return builder.ptrtoint(space, WORD)


def field_pointer(builder: Any, struct_name: str, address: Any, field: str) -> Any:
    """Emit the pointer to one field of the struct at `address`."""
    index = getattr(_STRUCTS[struct_name], field).offset // 8
    return builder.gep(builder.inttoptr(address, WORD.as_pointer()), [WORD(index)])


def _numba_type(annotation: str) -> Any:
    return _PLAIN.get(annotation) or Ref(annotation)


def _signature(function: Callable[..., Any]) -> Any:
    *arguments, result = map(_numba_type, inspect.get_annotations(function).values())
    return result(*arguments)


@templates.infer_getattr
class _FieldTypes(templates.AttributeTemplate):  # type: ignore[misc]
    key = Ref

    def generic_resolve(self, ref: Ref, field: str) -> Any:
        annotation = _FIELDS.get(ref.struct_name, {}).get(field)
        return annotation and _numba_type(annotation)


@imputils.lower_getattr_generic(Ref)  # type: ignore[untyped-decorator]
def _get_field(context: Any, builder: Any, ref: Ref, address: Any, field: str) -> Any:
    pointer = field_pointer(builder, ref.struct_name, address, field)
    if _FIELDS[ref.struct_name][field] == "Atomic":
        return builder.ptrtoint(pointer, WORD)
    return builder.load(pointer)


@imputils.lower_setattr_generic(Ref)  # type: ignore[untyped-decorator]
def _set_field(context: Any, builder: Any, signature: Any, args: Any, field: str) -> None:
    ref, given = signature.args
    value = context.cast(builder, args[1], given, types.int64)
    builder.store(value, field_pointer(builder, ref.struct_name, args[0], field))


def emitted_by(emit: Callable[..., Any]) -> Callable[[F], F]:
    """Give an annotated function its LLVM code, `emit(context, builder, *arguments)`."""

    def declare(function: F) -> F:
        signature = _signature(function)
        members = {"key": function, "cases": [signature]}
        template = type(function.__name__, (templates.ConcreteTemplate,), members)
        templates.infer_global(function, types.Function(template))

        @imputils.lower_builtin(function, *signature.args)  # type: ignore[untyped-decorator]
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            result = emit(context, builder, *args)
            return context.get_dummy_value() if signature.return_type == types.void else result

        return function

    return declare


def local(cls: type[S]) -> Callable[[], S]:
    """Return a function that gives its compiled caller a zeroed struct on the stack."""

    def make() -> Any:
        raise NotImplementedError

    make.__annotations__["return"] = cls.__name__
    return emitted_by(lambda context, builder: on_stack(builder, cls))(make)


def view(cls: type[S]) -> Callable[[int], S]:
    """Return a function by which compiled code takes an address for a struct's."""

    def convert(address: int) -> Any:
        raise NotImplementedError

    convert.__annotations__["return"] = cls.__name__
    return emitted_by(lambda context, builder, address: address)(convert)


def routine(function: F, inline: bool = False) -> F:
    """Compile `function` for its annotations, when compiled code first calls it."""

    def emit(context: Any, builder: Any, *args: Any) -> Any:
        signature, flags = _signature(function), Flags()
        flags.forceinline = inline
        compiled = context.compile_subroutine(builder, function, signature, flags=flags)
        return context.call_internal(builder, compiled.fndesc, signature, args)

    return emitted_by(emit)(function)


def inlined(function: F) -> F:
    """A `routine` on the path of every item."""
    return routine(function, inline=True)


def exported(function: F) -> F:
    """Compile `function` now, for Python to call. It keeps the GIL unless it lets go itself."""
    function.__qualname__ += f"_{SOURCES}"
    signature = _signature(function)
    dispatcher = numba.njit(signature, cache=True, no_cfunc_wrapper=True)(function)
    # The entry point skips dispatch by type, and so takes plain integers for addresses.
    return cast(F, dispatcher.get_overload(signature))


def linked(function: F) -> F:
    """Like `exported`, and any compiled code can call it through `call_linked`."""
    function.__qualname__ += f"_{SOURCES}"
    compiled = numba.cfunc(_signature(function), cache=True)(function)
    llvmlite.binding.add_symbol(f"chankit_{function.__name__}", compiled.address)
    call = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * function.__code__.co_argcount)
    return cast(F, functools.update_wrapper(call(compiled.address), function))


def call_linked(builder: Any, function: Callable[..., int], *args: Any) -> Any:
    """Emit a call to a `linked` function. Its arguments and result are words."""
    kind = ir.FunctionType(WORD, [WORD] * len(args))
    name = f"chankit_{function.__name__}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
