"""Who is calling. Each thread and async task gets its strand here, at its first call."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from chankit._core import compiled
from chankit._core.compiled import Monitor, is_alert
from chankit._core.runtime import REAL, Runtime
from chankit._core.scope import CancelScope
from chankit._core.strand import Strand, ThreadStrand
from chankit._core.weak import hold_weakly

current_strand = cast("Callable[[], Strand]", compiled.current_strand)

_threads: dict[int, weakref.ref[ThreadStrand]] = {}


def visit(verb: str, *subjects: Monitor) -> None:
    """`Strand.visit` for the caller, at no cost unless it matters."""
    if is_alert():
        current_strand().visit(verb, [subject.guard() for subject in subjects])


@contextmanager
def shielded() -> Iterator[None]:
    """Hold off the cancellation of enclosing tasks and groups for a block, to clean up in.

    A group opened inside can still time out and be cancelled. Ctrl-C and asyncio's own
    `Task.cancel()` are not held off, nor is trio's cancellation.
    """
    strand, scope = current_strand(), CancelScope(shields=True)
    scope.attach(strand.scope)
    try:
        strand.enter(scope)
        yield
    finally:
        try:
            strand.leave(scope)
        except BaseException:  # Ctrl-C must not leave the strand shielded for good
            strand.leave(scope)
            raise


def adopt_thread(runtime: Runtime = REAL) -> ThreadStrand:
    """Give this thread a new strand, which lives in `runtime`."""
    strand = hold_weakly(_threads, threading.get_ident(), ThreadStrand(runtime))
    compiled.settle_in(strand)
    return strand


def _adopt_task(host: ThreadStrand, task: Any) -> Strand:
    # Programs that never import asyncio do not pay for its import.
    from chankit._core.aio import CoroutineStrand

    return CoroutineStrand(host, task)


def _adopt_trio_task(host: ThreadStrand, task: Any) -> Strand:
    from chankit._core.trio_strand import TrioStrand

    return TrioStrand(host, task)


def all_strands() -> list[Strand]:
    hosts = [host for reference in _threads.copy().values() if (host := reference()) is not None]
    return [strand for host in hosts for strand in (host, *host.guests.copy().values())]


def _start_afresh() -> None:
    _threads.clear()
    adopt_thread()


compiled.make_strands_with(adopt_thread, _adopt_task, _adopt_trio_task)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
