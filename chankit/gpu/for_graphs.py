"""All that `chankit.graph` needs of arrays, events and kernels beyond their public names."""

from __future__ import annotations

from typing import Any

import numpy as np

from chankit.gpu import exchange
from chankit.gpu.array import DeviceArray
from chankit.gpu.backends.interface import WorkFailure
from chankit.gpu.event import Event
from chankit.gpu.kernel import Kernel
from chankit.gpu.shapes import Out
from chankit.gpu.stream import Stream


def is_array(value: object) -> bool:
    """Whether `value` is an array of any library, in any place."""
    return isinstance(value, np.ndarray | DeviceArray) or exchange.is_foreign(value)


def positional(kernel: Kernel, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """A call's arguments by position, defaults included. Raises `TypeError` if they do not fit."""
    return kernel._bind(args, keywords)


def declared_out(kernel: Kernel) -> Out:
    """What `@kernel(out=...)` was given."""
    return kernel._shapes.out


def settle(event: Event) -> None:
    """Wait for `event`, but do not raise its error."""
    event._settle()


def failure_of(event: Event) -> WorkFailure | None:
    """The same object for the work that failed and for all that needed its result."""
    return event._marker.failure


def mend(array: DeviceArray, stream: Stream) -> None:
    """If the last write of `array` failed and that was reported, let it be read as it is."""
    if failure_of(array.ready) is not None:
        stream._submit(None, lambda queue: None, writes=[array._memory])
