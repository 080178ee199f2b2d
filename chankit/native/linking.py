"""Emits the code by which users' functions reach the shared memory and the extension.

They call the extension by name. So they stay small and quick to compile, and can be cached.
"""

from __future__ import annotations

import ctypes
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba.core import cgutils

from chankit.native import operations

WORD = ir.IntType(64)

for _name, _address in operations.LINKED.items():
    llvmlite.binding.add_symbol(f"chankit_{_name}", _address)


def call_linked(builder: Any, name: str, *args: Any) -> Any:
    """Emit a call to one of `operations.LINKED`."""
    kind = ir.FunctionType(WORD, [WORD] * len(args))
    function = cgutils.get_or_insert_function(builder.module, kind, f"chankit_{name}")
    return builder.call(function, args)


def on_stack(builder: Any, struct: type[ctypes.Structure], count: int) -> Any:
    """Emit the address of `count` zeroed structs, which last until the function returns."""
    space = cgutils.alloca_once(builder, ir.ArrayType(WORD, count * ctypes.sizeof(struct) // 8))
    builder.store(space.type.pointee(None), space)
    return builder.ptrtoint(space, WORD)


def field_pointer(builder: Any, struct: type[ctypes.Structure], address: Any, field: str) -> Any:
    """Emit the pointer to one field of the struct at `address`."""
    index = getattr(struct, field).offset // 8
    return builder.gep(builder.inttoptr(address, WORD.as_pointer()), [WORD(index)])
