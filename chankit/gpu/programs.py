"""Compiling a kernel's function once for each signature, or saying why it cannot be."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from chankit._core.arrays import is_bfloat16
from chankit.gpu.backends.interface import NUMBERS, Backend, Program, Signature

Programs: TypeAlias = dict[tuple[Hashable, Signature], Program]

# What to do about some of Numba's complaints.
_ADVICE = {
    r"(setitem\(|cannot change a |Cannot modify )readonly": "it may write only to out",
    r"Unsupported array index type float|etitem\([^\n]*, [CA]\), \w*\(?float": (
        "an index must be an integer; on CUDA math.floor gives a float, so put int() around it"
    ),
}


def is_computable(dtype: np.dtype[Any]) -> bool:
    """Whether kernels take arrays of `dtype`."""
    return dtype.type in NUMBERS or dtype.type is np.float16 or is_bfloat16(dtype)


def program_for(
    function: Callable[..., None], known: Programs, backend: Backend, signature: Signature
) -> Program:
    """The program in `known`, which is compiled and added if it is missing."""
    key = (backend.target, signature)
    if program := known.get(key):
        return program
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.errors import NumbaError

    from chankit.gpu.analysis import misplaced_result

    name = function.__name__
    with global_compiler_lock:
        if key not in known:
            try:
                program = backend.compile(function, signature)
            except (NumbaError, NotImplementedError, KeyError) as error:
                # The last two are how Numba's CUDA target refuses what it lacks.
                refusal = f"kernel {name!r} does not compile for {backend.name}: {_explain(error)}"
                raise TypeError(refusal) from None
            if mistake := misplaced_result(program.typed):
                raise TypeError(
                    f"kernel {name!r} {mistake} and never writes out; write out[i] = value"
                )
            known[key] = program
        return known[key]


def _explain(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error} is not available; on numbers, use math's functions, not NumPy's"
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, str(error)):
            return f"{advice}\n{error}"
    return str(error)
