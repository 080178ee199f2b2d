"""A stage's calls on a Dask cluster.

- The function travels in a worker plugin. The scheduler gives that to the workers that it has, and
  to each later one before its first task. A task carries only its item.
- The cluster need not have chankit. So what runs there is defined inside functions, which makes
  Dask pickle it by value, and uses no global of this module but what is imported from elsewhere.
"""

from __future__ import annotations

import asyncio
import functools
import gc
import uuid
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Final

from distributed import SchedulerPlugin, WorkerPlugin, get_worker
from distributed.protocol.pickle import dumps, loads

from chankit._core.futures import latch_of

_RETRIES: Final = 4
_MOST_BYTES: Final = (1 << 32) - (1 << 20)  # a plugin is one msgpack string, and has our code too


@contextmanager
def submitting(executor: Any, fn: Callable[[Any], Any]) -> Iterator[Callable[[Any], Future[Any]]]:
    """Give a function that starts `fn(item)` on a client's cluster, or on that of its executor."""
    if hasattr(executor, "get_executor"):
        client, options = executor, {}
    else:
        # Dask's executor runs equal calls only once, and mistakes a result for an error if its
        # worker dies as it arrives. So go to the client, with the executor's options.
        client, options = executor._client, executor._kwargs
    name = f"chankit-{uuid.uuid4()}"
    call = _caller(name, getattr(fn, "__name__", type(fn).__name__))
    installed = _start(client, _install, name, _pickled(fn))

    def submit(item: Any) -> Future[Any]:
        latch_of(installed, "a function on its way to Dask's workers").wait()
        if (error := installed.exception()) is not None:
            raise RuntimeError("the function could not be sent to Dask's workers") from error
        # Inside a partial, Dask cannot take a tuple for a task.
        remote = client.submit(functools.partial(call, item), **{**options, "pure": False})
        return asyncio.run_coroutine_threadsafe(_fetch(remote), client.loop.asyncio_loop)

    try:
        yield submit
    finally:
        # Not waited for: a worker cannot answer while an abandoned call holds its GIL.
        with suppress(RuntimeError):  # the client is closed, which has removed it too
            _start(client, _remove, name, installed)


def _pickled(fn: object) -> bytes:
    pickled: bytes = dumps(fn)
    if len(pickled) > _MOST_BYTES:
        raise ValueError(
            f"the function takes {len(pickled):,} bytes when pickled, and Dask can send "
            f"{_MOST_BYTES:,}: have it load its data on the worker"
        )
    return pickled


def _start(
    client: Any, work: Callable[..., Coroutine[Any, Any, None]], *args: object
) -> Future[None]:
    """Run `work(client, *args)` on the client's loop, where its methods are awaitable."""
    if client.status in ("closing", "closed"):
        raise RuntimeError("the Dask client is closed")
    return asyncio.run_coroutine_threadsafe(work(client, *args), client.loop.asyncio_loop)


async def _install(client: Any, name: str, pickled: bytes) -> None:
    await client.register_plugin(_janitor(name, client.id), name)
    shelf = _shelf(pickled)
    for _ in range(_RETRIES):
        with suppress(OSError):  # a worker died meanwhile, and the others may not have it yet
            await client.register_plugin(shelf, name)
            return
    await client.register_plugin(shelf, name)


async def _remove(client: Any, name: str, installed: Future[None]) -> None:
    """If a worker dies meanwhile, the others still get the message."""
    with suppress(Exception):
        await asyncio.wrap_future(installed)
    with suppress(Exception):
        await client.unregister_worker_plugin(name)
    with suppress(Exception):
        await client.unregister_scheduler_plugin(name)


async def _fetch(remote: Any) -> Any:
    try:
        return await remote
    finally:
        remote.release()


# What runs on the cluster.


def _caller(name: str, label: str) -> Callable[[Any], Any]:
    def call(item: Any) -> Any:
        if (shelf := get_worker().plugins.get(name)) is None:
            raise RuntimeError("the stage has ended, or its client lost touch with the scheduler")
        return shelf.call(item)

    call.__name__ = label  # Dask shows tasks, and learns how long they take, by this name
    return call


def _shelf(pickled: bytes) -> Any:
    class Shelf(WorkerPlugin):  # type: ignore[misc]
        """A worker's copies of the function. Each is lent to one call at a time."""

        def __init__(self, pickled: bytes) -> None:
            self._pickled = pickled
            self._idle: list[Callable[[Any], Any]] = []

        def call(self, item: Any) -> Any:
            try:
                fn = self._idle.pop()
            except IndexError:
                fn = None
            if fn is None:
                fn = loads(self._pickled)
            try:
                return fn(item)
            finally:
                self._idle.append(fn)

        def teardown(self, worker: Any) -> None:
            if self._idle:
                self._idle.clear()
                gc.collect()  # a script's functions are in a cycle with their globals

    return Shelf(pickled)


def _janitor(name: str, owner: str) -> Any:
    class Janitor(SchedulerPlugin):  # type: ignore[misc]
        """Removes the function if its client goes first. Dask would keep it for ever."""

        def remove_client(self, scheduler: Any, client: str) -> None:
            if client == owner:
                scheduler.remove_plugin(name)
                scheduler.loop.add_callback(self._sweep, scheduler)

        async def _sweep(self, scheduler: Any) -> None:
            with suppress(ValueError, OSError):  # it is gone already, or a worker is
                await scheduler.unregister_worker_plugin(None, name)

    return Janitor()
