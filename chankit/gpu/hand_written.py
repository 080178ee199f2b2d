"""`Device.launch`: a user's own `@cuda.jit` kernel, put in order with the rest."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from chankit._core.arrays import is_bfloat16
from chankit.gpu import exchange
from chankit.gpu.arguments import kind_of, unwrap
from chankit.gpu.array import DeviceArray
from chankit.gpu.engine import Engine
from chankit.gpu.event import Event


def launch(
    engine: Engine,
    kernel: Any,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: tuple[Any, ...],
    writes: DeviceArray | Sequence[DeviceArray] | None,
    shared_bytes: int,
) -> Event:
    cuda = exchange.cuda_interop(engine)
    if cuda is None:
        raise TypeError(f"{engine.name} cannot run a @cuda.jit kernel; @kernel runs anywhere")
    stream = engine.current_stream()
    arrays: list[DeviceArray] = []
    names = _names(len(args))
    forms: list[object] = []
    values = unwrap(args, names, forms, arrays)
    for array in arrays:
        if array._engine is not engine:
            raise ValueError(f"args has an array on {array.device.name}, not on {engine.name}")
        if is_bfloat16(array._view.dtype):
            raise TypeError("args has a bfloat16 array, which only a @kernel can take")
    if writes is None:
        writes = [array for array in arrays if array._writeable]
    writes = [writes] if isinstance(writes, DeviceArray) else list(writes)
    reads = [array._memory for array in arrays]
    for array in writes:
        if not isinstance(array, DeviceArray) or array._memory not in reads:
            raise ValueError(f"writes has {array!r}, which is not an array among args")
        array._check_writeable("an array in writes")
    if (shared := operator.index(shared_bytes)) < 0:
        raise ValueError(f"shared_bytes must not be negative, got {shared}")
    configuration = (*_three(grid, "grid"), *_three(block, "block"), shared)
    kinds = tuple(map(kind_of, values, names))
    work = cuda.hand_written.work(kernel, configuration, values, kinds, tuple(forms))
    return stream._submit(kernel.__name__, work, reads, [array._memory for array in writes])


def _three(dimensions: Any, name: str) -> tuple[int, ...]:
    if type(dimensions) is int and dimensions > 0:
        return dimensions, 1, 1
    given = dimensions if isinstance(dimensions, Sequence) else (dimensions,)
    try:
        lengths = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name} must be integers, got {dimensions!r}") from None
    if not 1 <= len(lengths) <= 3 or min(lengths) < 1:
        raise ValueError(f"{name} must be one to three positive integers, got {dimensions!r}")
    return (*lengths, 1, 1)[:3]


@functools.cache
def _names(count: int) -> list[str]:
    return [f"args[{at}]" for at in range(count)]
