"""`Device.launch`: a user's own `@cuda.jit` kernel, put in order with the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from chankit.gpu import exchange
from chankit.gpu.arguments import unwrap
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
    kinds, values = unwrap(args, "args", arrays)
    for array in arrays:
        if array._engine is not engine:
            raise ValueError(f"args has an array on {array.device.name}, not on {engine.name}")
    if writes is None:
        writes = [array for array in arrays if array.writeable]
    writes = [writes] if isinstance(writes, DeviceArray) else list(writes)
    reads = [array._memory for array in arrays]
    for array in writes:
        if not isinstance(array, DeviceArray) or array._memory not in reads:
            raise ValueError(f"writes has {array!r}, which is not an array among args")
        array._check_writeable("an array in writes")
    work = cuda.hand_written.work(kernel, grid, block, shared_bytes, kinds, values)
    return stream._submit(kernel.__name__, work, reads, [array._memory for array in writes])
