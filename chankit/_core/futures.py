"""Waiting for a future, of `concurrent.futures` or of asyncio."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from chankit._core.compiled import Latch, running_loop

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future


def latch_if_future(thing: object) -> Latch | None:
    # There is no future before its module is loaded, and that is slow.
    for module, latch_for in ("concurrent.futures", latch_of), ("asyncio", _latch_of_asyncios):
        if isinstance(thing, getattr(sys.modules.get(module), "Future", ())):
            return latch_for(thing)  # type: ignore[arg-type]
    return None


def latch_of(future: Future[Any], name: str = "a future", *, external: bool = True) -> Latch:
    """The one latch that `future` sets. A callback for each wait could never be removed."""
    latch: Latch | None = vars(future).get("_chankit_latch")
    if latch is None:
        new = Latch(name, external, weakref.ref(future))
        future.add_done_callback(lambda _: new.set())
        latch = vars(future).setdefault("_chankit_latch", new)
    if not latch.is_set and future.done():  # a future is done before its callbacks have run
        latch.set()
    return latch


def _latch_of_asyncios(future: asyncio.Future[Any]) -> Latch:
    """Likewise, from any thread. Two that race each get a latch, and both are set."""
    latch: Latch | None = getattr(future, "_chankit_latch", None)
    if latch is None:
        loop, get_name = future.get_loop(), getattr(future, "get_name", None)
        name = f"asyncio task {get_name()!r}" if get_name else "an asyncio future"
        latch = Latch(name, not getattr(loop, "simulated", False))
        if loop is running_loop():
            _watch(future, latch)
        else:
            with suppress(RuntimeError):  # a closed loop finishes no more futures
                loop.call_soon_threadsafe(_watch, future, latch)
        future._chankit_latch = latch  # type: ignore[attr-defined]
    if not latch.is_set and future.done():
        latch.set()
    return latch


def _watch(future: asyncio.Future[Any], latch: Latch) -> None:
    if future.done():  # its loop may stop before it gets to another callback
        latch.set()
    else:
        future.add_done_callback(lambda _: latch.set())
