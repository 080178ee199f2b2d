"""Calling a stage's function somewhere else.

Each worker has one call in flight, and waits for it as for any chankit event.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from chankit._core.futures import latch_of
from chankit.tasks.cancellation import shielded

Function = Callable[[Any], Any]


def check(executor: object, awaits: bool) -> None:
    if executor != "processes" and not (isinstance(executor, Executor) or _is_client(executor)):
        kind = ValueError if isinstance(executor, str) else TypeError
        raise kind(f"executor must be 'processes', an Executor or a Dask client, not {executor!r}")
    if awaits:
        raise TypeError("an async function runs on an event loop, and takes no executor")


def calling(
    executor: Any, fn: Function, end: Callable[[BaseException], None]
) -> AbstractContextManager[Function]:
    """A function that has `executor` call `fn`, for one worker. `end` ends its stage."""
    if executor == "processes":
        from chankit.pipeline.processes import Process

        return Process(fn, end)
    if _is_client(executor):
        submit = functools.partial(_submit_to_dask, executor, {}, fn)
    elif _is_client(getattr(executor, "_client", None)):
        # Dask's executor runs equal calls only once, and mistakes a result for an error if its
        # worker dies as it arrives. So go to the client, with the executor's options.
        submit = functools.partial(_submit_to_dask, executor._client, executor._kwargs, fn)
    else:
        submit = functools.partial(executor.submit, fn)
    return nullcontext(lambda item: _result(submit(item)))


def _is_client(executor: object) -> bool:
    return hasattr(executor, "get_executor")


def _submit_to_dask(client: Any, options: dict[str, Any], fn: Function, item: Any) -> Future[Any]:
    import asyncio

    # Inside a partial, Dask cannot take a tuple for a task.
    remote = client.submit(functools.partial(fn, item), **{**options, "pure": False})

    async def fetch() -> Any:
        try:
            return await remote
        finally:
            remote.release()

    return asyncio.run_coroutine_threadsafe(fetch(), client.loop.asyncio_loop)


def _result(future: Future[Any]) -> Any:
    done = latch_of(future, "a call in an executor")
    try:
        done.wait()
    except BaseException:
        if not future.cancel():
            with shielded():
                done.wait()
        raise
    return future.result()
