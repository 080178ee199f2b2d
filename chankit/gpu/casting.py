"""`DeviceArray.astype`: a kernel of chankit's own, which converts each element."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from chankit.gpu.backends.interface import Signature
from chankit.gpu.programs import Programs, is_computable, program_for
from chankit.gpu.region import Region

R = TypeVar("R", bound=Region)

_programs: Programs = {}


def astype(i: int, out: Any, x: Any) -> None:
    out[i] = x[i]


def astype_bool(i: int, out: Any, x: Any) -> None:
    out[i] = x[i] != 0


def convert(source: R, dtype: np.dtype[Any]) -> R:
    """A new array of another dtype, queued on the current stream."""
    engine, x = source._engine, source._view.flat()
    if not (is_computable(x.dtype) and is_computable(dtype)):
        raise TypeError(f"astype converts between numbers, not from {x.dtype} to {dtype}")
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"astype from {x.dtype} to {dtype} would lose the imaginary parts")
    stream = engine.current_stream()
    signature = Signature(1, f"{dtype.char}1", (x.kind,), fills_out=True)
    function = astype_bool if dtype.kind == "b" else astype
    program = program_for(function, _programs, engine.backend, signature)
    target = source._new(engine, source._view.shape, dtype, stream)

    def work(queue: Any) -> None:
        if x.size:
            queue.launch(program, x.shape, target._view.flat(), (x,))

    stream._submit("astype", work, [source._memory], [target._memory])
    return target
