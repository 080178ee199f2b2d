"""The work that is timed, as someone would write it with Numba alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numba import njit, prange

from chankit._selfcheck.material import number_of, on_gpu
from chankit.gpu import Device

if TYPE_CHECKING:
    from chankit._selfcheck.cuda_peer import PlainCuda

T = TypeVar("T")
Plain: TypeAlias = "PlainCpu | PlainCuda"


@njit(parallel=True)  # type: ignore[untyped-decorator]
def _axpy_in_a_loop(out: Any, x: Any, y: Any, a: Any) -> None:
    for i in prange(len(out)):
        out[i] = a * x[i] + y[i]


class PlainCpu:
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


def with_numba(device: Device, work: Callable[[Plain], T]) -> T:
    """Run `work` with `device` current in Numba. It must keep none of Numba's arrays."""
    if not on_gpu(device):
        return work(PlainCpu())
    from chankit._selfcheck import cuda_peer

    return cuda_peer.on(number_of(device), work)
