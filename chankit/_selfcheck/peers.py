"""The work that is timed, as someone would write it with Numba alone."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba import cuda, njit, prange

from chankit._selfcheck.material import number_of, on_gpu
from chankit.gpu import Device

T = TypeVar("T")

_BLOCK_THREADS = 256


def _axpy_in_a_thread(out: Any, x: Any, y: Any, a: Any) -> None:
    i = cuda.grid(1)
    if i < len(out):
        out[i] = a * x[i] + y[i]


@njit(parallel=True)  # type: ignore[untyped-decorator]
def _axpy_in_a_loop(out: Any, x: Any, y: Any, a: Any) -> None:
    for i in prange(len(out)):
        out[i] = a * x[i] + y[i]


@functools.cache
def cuda_axpy() -> Any:
    return cuda.jit(_axpy_in_a_thread)


class PlainCpu:
    """Each call has finished when it returns, except a GPU's `axpy`."""

    def to_device(self, host: Any) -> Any:
        return host.copy()

    def copy_in(self, target: Any, host: Any) -> None:
        np.copyto(target, host)

    def copy_out(self, source: Any, host: Any) -> Any:
        np.copyto(host, source)
        return host

    def axpy(self, out: Any, x: Any, y: Any, a: Any) -> None:
        _axpy_in_a_loop(out, x, y, a)

    def synchronize(self) -> None:
        pass


class PlainCuda(PlainCpu):
    def to_device(self, host: Any) -> Any:
        return cuda.to_device(host)

    def copy_in(self, target: Any, host: Any) -> None:
        target.copy_to_device(host)

    def copy_out(self, source: Any, host: Any) -> Any:
        return source.copy_to_host(host)

    def axpy(self, out: Any, x: Any, y: Any, a: Any) -> None:
        cuda_axpy()[-(-len(out) // _BLOCK_THREADS), _BLOCK_THREADS](out, x, y, a)

    def synchronize(self) -> None:
        cuda.synchronize()


def with_numba(device: Device, work: Callable[[PlainCpu], T]) -> T:
    """Run `work` with `device` current in Numba. Its arrays must be freed while that holds."""
    if not on_gpu(device):
        return work(PlainCpu())
    with cuda.gpus[number_of(device)]:
        try:
            return work(PlainCuda())
        finally:
            gc.collect()
