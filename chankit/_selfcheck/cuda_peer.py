"""The timed work on a GPU, with Numba alone. It is imported only once a GPU has been opened."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from numba import cuda

from chankit.gpu.backends.cuda_linking import note_if_too_new

T = TypeVar("T")

_BLOCK_THREADS = 256


@cuda.jit  # type: ignore[untyped-decorator]
def axpy_by_hand(out: Any, x: Any, y: Any, a: Any) -> None:
    i = cuda.grid(1)
    if i < len(out):
        out[i] = a * x[i] + y[i]


class PlainCuda:
    def to_device(self, host: Any) -> Any:
        return cuda.to_device(host)

    def copy_in(self, target: Any, host: Any) -> None:
        target.copy_to_device(host)

    def copy_out(self, source: Any, host: Any) -> Any:
        return source.copy_to_host(host)

    def axpy(self, out: Any, x: Any, y: Any, a: Any) -> None:
        axpy_by_hand[-(-len(out) // _BLOCK_THREADS), _BLOCK_THREADS](out, x, y, a)

    def synchronize(self) -> None:
        cuda.synchronize()


def on(number: int, work: Callable[[PlainCuda], T]) -> T:
    """Numba can free its arrays only while their GPU is current, so all are freed here."""
    with cuda.gpus[number]:
        try:
            return work(PlainCuda())
        except Exception as error:
            note_if_too_new(error)
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            gc.collect()
            cuda.current_context().deallocations.clear()
