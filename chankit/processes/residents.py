"""The stages' functions that one worker has, as its driver knows them."""

from __future__ import annotations

import math
from contextlib import suppress

from chankit._core.errors import ChannelClosed
from chankit.channels.channel import Channel
from chankit.processes.functions import Resident
from chankit.processes.future import PoolFuture


class Residents:
    """The driver answers each of `departures` while the worker lives, and then `close` does."""

    def __init__(self) -> None:
        self.slots: set[int] = set()
        self.departures: Channel[tuple[int, PoolFuture[None]]]
        self.departures = Channel(math.inf, name="functions for a worker to drop")

    def dismiss(self, resident: Resident) -> PoolFuture[None] | None:
        """From any thread, once none of its calls is unfinished. `None` if there is no need."""
        if resident.slot in self.slots:
            with suppress(ChannelClosed):
                self.departures.send((resident.slot, dropped := PoolFuture[None]()))
                return dropped
        return None

    def close(self) -> None:
        """The worker has gone."""
        self.departures.close()
        for _, dropped in self.departures:
            dropped.set_result(None)
