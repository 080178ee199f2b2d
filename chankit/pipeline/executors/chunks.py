"""Several of a data set's samples in one call to a process, so that cheap ones share its cost.

The process times them, since the parent's clock would count its own waits for the GIL.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, Final

from chankit.pipeline.executors.routine import Request
from chankit.processes import errors

MOST_SAMPLES: Final = 128
_SECONDS: Final = 0.05
_BYTES: Final = 8 << 20

# The results up to the first failure, that failure, and how many samples would suit a chunk.
Answer = tuple[list[Any], errors.Raised | None, int]


def call_each(routine: Callable[[Request], Any], requests: list[Request]) -> Answer:
    """It stops early if the samples have turned slow."""
    _keep_freed_memory()
    results, raised, start, seconds = [], None, time.perf_counter(), 0.0
    for request in requests:
        try:
            results.append(routine(request))
        except BaseException as error:
            raised = errors.packed(error)
        seconds = time.perf_counter() - start
        if raised or seconds > 2 * _SECONDS:
            break
    by_time = int(len(results) * _SECONDS / (seconds or 1e-9))
    by_size = _BYTES // max(1, _bytes_in(results[-1:]))
    return results, raised, max(1, min(by_time, by_size, MOST_SAMPLES))


def opened(answer: Answer) -> tuple[list[Any], BaseException | None, int]:
    results, raised, size = answer
    return results, None if raised is None else errors.rebuilt(raised), size


def call_one(in_chunks: Callable[[list[Request]], Answer], request: Request) -> Any:
    results, raised, _ = in_chunks([request])
    if raised is not None:
        raise errors.rebuilt(raised)
    return results[0]


@functools.cache
def _keep_freed_memory() -> None:
    """glibc returns a chunk's memory to the system, and the next chunk faults it in again, unless
    it has seen a larger block freed. This one is never touched."""
    bytes(2 * _BYTES)


def _bytes_in(sample: Any, depth: int = 5) -> int:
    """Roughly. A view of a large file costs nothing to make, and its full size to send."""
    if isinstance(sample, bytes | str):
        return len(sample)
    if type(size := getattr(type(sample), "nbytes", None) and sample.nbytes) is int:
        return size
    if not isinstance(sample, tuple | list | dict):
        sample = getattr(sample, "__dict__", ())
    parts = list(sample.values()) if isinstance(sample, dict) else sample
    if not depth or not isinstance(parts, tuple | list) or not parts:
        return 8
    some = parts[:16]
    return sum(_bytes_in(part, depth - 1) for part in some) * len(parts) // len(some)
