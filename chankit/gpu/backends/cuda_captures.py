"""Noticing that another library is capturing a CUDA graph.

The driver cannot say whether any stream of a context is capturing, except by failing a call and so
ruining the capture. It can be asked about one stream, so we ask about all that we can name.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from typing import Any

from chankit.gpu.backends.cuda_driver import LEGACY_STREAM, check, driver

# PyTorch deals out its streams in turn, from a pool of 32 for each priority.
TORCH_PRIORITIES = (0, -1, -2, -3)
TORCH_POOL_DRAWS = 64  # Twice round, which leaves a pool as it was.


def torch_is_capturing() -> bool:
    """Whether the caller's current stream in PyTorch is capturing."""
    return (torch := _torch_cuda()) is not None and bool(torch.is_current_stream_capturing())


def _torch_cuda() -> Any:
    """`torch.cuda`, if the program has begun to use it."""
    module: Any = sys.modules.get("torch.cuda")
    return module if hasattr(module, "Stream") and module.is_initialized() else None


class Captures:
    """Those on one GPU."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._streams = {LEGACY_STREAM}  # This answers for every blocking stream too.
        self._knows_torch = False
        # This call keeps the GIL. The bindings' own would wait to get it back after each stream.
        found = driver.cuGetProcAddress(b"cuStreamIsCapturing", 10000, 0)
        address = int(check("cuGetProcAddress", found[:2]))
        self._ask = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(address)

    def add(self, stream: int) -> None:
        """Watch a stream that is never destroyed."""
        self._streams.add(stream)

    def known_streams(self) -> list[int]:
        """Ours, the blocking ones and PyTorch's. It may call PyTorch, so push no context first."""
        if not self._knows_torch and (torch := _torch_cuda()) is not None:
            for priority in TORCH_PRIORITIES:
                for _ in range(TORCH_POOL_DRAWS):
                    self.add(torch.Stream(self._number, priority).cuda_stream)
            self._knows_torch = True
        return list(self._streams)

    def on_any(self, streams: Iterable[int]) -> bool:
        """Whether one of `streams` is capturing, or cannot be used for now."""
        status = ctypes.c_int()
        return any(self._ask(each, ctypes.addressof(status)) or status.value for each in streams)
