"""A pool's unfinished calls.

- A call is `unfinished` from before it is queued until a driver is done with it.
- The queue closes only once the pool is closing and no call is unfinished. So every driver is still
  there for a call that another puts back.
- There is no lock for Ctrl-C to jam. Of two that race, each writes its own fact and then reads the
  other's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from chankit._core.caller import shielded
from chankit._core.errors import Cancelled, ChannelClosed
from chankit._core.runtime import REAL
from chankit.channels.channel import Channel
from chankit.processes.future import PoolFuture

_CALLBACK: Final = "a callback of a ProcessPool's future"


class PoolCall:
    __slots__ = ("args", "began", "deaths", "fn", "future", "kwargs", "serial")

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], serial: int) -> None:
        self.fn = fn  # a function, or a `Resident`
        self.args, self.kwargs, self.serial = args, kwargs, serial
        self.began: Callable[[], object] | None = None
        self.deaths = 0  # of the workers whose next call it was
        self.future: PoolFuture[Any] = PoolFuture()


class Backlog:
    def __init__(self) -> None:
        self.queue: Channel[PoolCall] = Channel(math.inf, name="a ProcessPool's calls")
        self.is_closing = self._cancels = False
        self._unfinished: set[PoolCall] = set()
        self._serials = itertools.count(1)

    def add(
        self,
        fn: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        began: Callable[[], object] | None,
    ) -> PoolFuture[Any]:
        """A driver calls `began` whenever it has sent the call to a worker that is ready for it."""
        call = PoolCall(fn, args, kwargs, next(self._serials))
        call.began = began
        try:
            self._unfinished.add(call)
            if self.is_closing:
                raise RuntimeError("cannot submit a call to a ProcessPool after its shutdown")
            if not self.queue._state.send_at_once(call, False):
                with shielded():  # it never waits
                    self.queue.send(call)
        except BaseException:
            if call.future.cancel():
                self._forget(call)
            raise
        return call.future

    def close(self, cancel: bool = False) -> None:
        """Take no more calls, and perhaps `cancel` those that no worker has."""
        self.is_closing = True
        if cancel:
            self._cancels = True
            for call in self._unfinished.copy():
                _cancel(call)
        if not self._unfinished:
            self.queue.close()

    # For the drivers.

    def take_more(self, most: int) -> list[PoolCall]:
        """Up to so many calls, if they are there."""
        with suppress(TimeoutError, ChannelClosed):
            return self.queue.recv_many(most, timeout=0) if most else []
        return []

    def begin(self, call: PoolCall) -> bool:
        """Return false if it is cancelled. Else the caller must `finish` it, or put it back."""
        if call.future.set_running_or_notify_cancel():
            return True
        self._forget(call)
        return False

    def put_back(self, call: PoolCall) -> None:
        call.future._be_pending()
        if self._cancels:
            _cancel(call)
        self.queue._port().put_back(call, call.serial)

    def finish(self, call: PoolCall, succeeded: bool, outcome: Any) -> None:
        call.fn = call.args = call.kwargs = None  # type: ignore[assignment]
        try:
            (call.future.set_result if succeeded else call.future.set_exception)(outcome)
        except BaseException as error:  # a driver must outlive `sys.exit` in a callback
            REAL.report(_CALLBACK, error)
        self._forget(call)

    def _forget(self, call: PoolCall) -> None:
        self._unfinished.discard(call)
        if self.is_closing and not self._unfinished:
            self.queue.close()


def _cancel(call: PoolCall) -> None:
    """Its callbacks run here, and must not keep the pool from ending."""
    try:
        call.future.cancel()
    except Cancelled:  # one made a chankit call, on a thread that ends the pool for that reason
        pass
    except SystemExit as error:
        REAL.report(_CALLBACK, error)
