"""Waiting for a `concurrent.futures.Future`."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from chankit._core.compiled import Latch

if TYPE_CHECKING:
    from concurrent.futures import Future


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
