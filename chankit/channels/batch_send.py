"""The progress of one `send_many`, shared by its blocking and async forms."""

from collections.abc import Iterable, Iterator
from typing import Any

from chankit._core.errors import checked_timeout
from chankit._core.operation import Operation
from chankit._core.strand import current_strand, hint
from chankit.channels.operations import send_to
from chankit.channels.shortcuts import push_all
from chankit.channels.state import ChannelState


class BatchSend:
    __slots__ = ("_sent",)

    def __init__(self) -> None:
        self._sent = 0

    def waits(
        self, state: ChannelState, items: Iterable[Any], timeout: float | None, awaited: bool
    ) -> Iterator[tuple[Operation, float | None]]:
        """Send what fits. For each item that does not, yield its send and the time left."""
        timeout, batch = checked_timeout(timeout), state.batch(items)
        if not hint().alert and push_all(state, batch):
            return
        strand = current_strand()
        if awaited and strand.borrowed is not None:
            raise RuntimeError("cannot await send_many inside locked()")
        deadline = None if timeout is None else strand.runtime.now() + timeout
        while self._sent < len(batch):
            if strand.alert:
                strand.checkpoint("send_many", [state])
            self._sent = state.run(state.send_some, batch, self._sent)
            if self._sent < len(batch):
                left = None if deadline is None else max(0.0, deadline - strand.runtime.now())
                yield send_to(state, batch[self._sent]), left
                self._sent += 1

    def cut_short_by(self, error: BaseException) -> None:
        vars(error)["sent"] = self._sent
