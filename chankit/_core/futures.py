"""Waiting for a `concurrent.futures.Future`."""

import weakref
from concurrent.futures import Future
from typing import Any

from chankit._core.compiled import Latch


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
