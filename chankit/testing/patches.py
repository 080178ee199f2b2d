"""What a run changes in the whole process, for as long as any run lasts."""

from __future__ import annotations

import asyncio
import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from chankit._core.caller import current_strand
from chankit.tasks.task import Task
from chankit.testing.loop import VirtualLoop, wrap_future
from chankit.testing.simulation import Simulation

_real_new_event_loop = asyncio.new_event_loop
_lock = threading.Lock()
# For each patch that is in place, how to undo it, and the runs that need it.
_made: dict[Callable[[ExitStack], None], tuple[ExitStack, set[object]]] = {}


def _simulation() -> Simulation | None:
    runtime = current_strand().runtime
    return runtime if isinstance(runtime, Simulation) else None


def _new_event_loop() -> asyncio.AbstractEventLoop:
    simulation = _simulation()
    return VirtualLoop(simulation) if simulation else _real_new_event_loop()


def _wrap_future(future: Any, *, loop: Any = None) -> asyncio.Future[Any]:
    wrapper: asyncio.Future[Any] = wrap_future(future, loop=loop)
    if isinstance(future, Future) and not isinstance(future, Task) and (run := _simulation()):
        run.outside.watch(future, wrapper)
    return wrapper


def _patch(undo: ExitStack) -> None:
    """Make `asyncio.run` virtual on a simulation's threads, and hold off the cycle collector.

    The collector would run finalizers, and their chankit calls, at a different point each time.
    """
    if gc.isenabled():
        undo.callback(gc.enable)
        gc.disable()
    for module, name, ours in (
        (asyncio, "new_event_loop", _new_event_loop),
        (asyncio.events, "new_event_loop", _new_event_loop),
        (asyncio, "wrap_future", _wrap_future),
        (asyncio.futures, "wrap_future", _wrap_future),
    ):
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, ours)


@contextmanager
def patched(simulation: Simulation) -> Iterator[None]:
    """Make each change that `simulation` needs, unless another run has. The last undoes it."""
    run = object()
    patches = [_patch, *simulation.patches()]
    try:
        with _lock:
            for patch in patches:
                if patch not in _made:
                    _made[patch] = ExitStack(), {run}
                    patch(_made[patch][0])
                _made[patch][1].add(run)
        yield
    finally:
        with _lock:
            for patch, (undo, runs) in list(_made.items()):
                runs.discard(run)
                if not runs:
                    del _made[patch]
                    undo.close()
