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

TORCH_POOL_DRAWS = 64  # Twice round its pool for one priority, which leaves that as it was.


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
        torch: Any = sys.modules.get("torch.cuda")
        if not self._knows_torch and hasattr(torch, "Stream") and torch.is_initialized():
            self._streams.update(
                [
                    torch.Stream(self._number, priority).cuda_stream
                    for priority in (0, -1)
                    for _ in range(TORCH_POOL_DRAWS)
                ]
            )
            self._knows_torch = True
        return list(self._streams)

    def on_any(self, streams: Iterable[int]) -> bool:
        """Whether one of `streams` is capturing, or cannot be used for now."""
        status = ctypes.c_int()
        return any(self._ask(each, ctypes.addressof(status)) or status.value for each in streams)
