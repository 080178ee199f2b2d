"""A stage's calls on a Dask cluster."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any


@contextmanager
def submitting(executor: Any, fn: Callable[[Any], Any]) -> Iterator[Callable[[Any], Future[Any]]]:
    """Give a function that starts `fn(item)` on a client's cluster, or on that of its executor."""
    if hasattr(executor, "get_executor"):
        yield functools.partial(_submit, executor, {}, fn)
    else:
        # Dask's executor runs equal calls only once, and mistakes a result for an error if its
        # worker dies as it arrives. So go to the client, with the executor's options.
        yield functools.partial(_submit, executor._client, executor._kwargs, fn)


def _submit(
    client: Any, options: dict[str, Any], fn: Callable[[Any], Any], item: Any
) -> Future[Any]:
    # Inside a partial, Dask cannot take a tuple for a task.
    remote = client.submit(functools.partial(fn, item), **{**options, "pure": False})

    async def fetch() -> Any:
        try:
            return await remote
        finally:
            remote.release()

    return asyncio.run_coroutine_threadsafe(fetch(), client.loop.asyncio_loop)
