"""The functions of the standard library that a run's threads may handle for themselves.

Each has a name, by which a thread's handler is found. Other threads get the real function.
"""

import functools
import importlib.util
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Final

from chankit.testing.diversion import divert, handler_for, restore, undiverted
from chankit.testing.errors import Unwind
from chankit.testing.ordinary import stdlib_hooks as hooks

Handlers = dict[str, Callable[..., Any]]

CLOCKS: Final = ("monotonic", "perf_counter", "time")

_LOCK_METHODS: Final = {
    "acquire": ("acquire", "acquire_lock", "__enter__"),
    "release": ("release", "release_lock", "__exit__"),
    "locked": ("locked", "locked_lock"),
    "release all": (hooks.RELEASE_ALL,),
    "acquire again": (hooks.ACQUIRE_AGAIN,),
}
_QUEUE_METHODS: Final = ("get", "get_nowait", "put", "put_nowait", "empty", "qsize")
_PYTHON_FUNCTIONS: Final = {
    "Event.is_set": (threading.Event, "is_set"),
    "Barrier.broken": (threading.Barrier, "broken"),
    "Barrier.n_waiting": (threading.Barrier, "n_waiting"),
    "new Thread": (threading.Thread, "__init__"),
    "Thread.start": (threading.Thread, "start"),
    "Thread.join": (threading.Thread, "join"),
    "Thread.is_alive": (threading.Thread, "is_alive"),
    "name a thread": hooks.THREAD_NAMER,
    "new Future": (Future, "__init__"),
    "new Executor": (ThreadPoolExecutor, "__init__"),
    "number an executor": hooks.EXECUTOR_NAMER,
}


def install(undo: ExitStack) -> None:
    undo.callback(restore)
    for builtin, name in _builtins():
        divert(builtin, name)
    for name, (owner, attribute) in _PYTHON_FUNCTIONS.items():
        real = vars(owner)[attribute]
        undo.callback(setattr, owner, attribute, real)
        setattr(owner, attribute, _in_place_of(name, real))
    logger = logging.getLogger("concurrent.futures")
    undo.callback(logger.removeFilter, _is_news)
    logger.addFilter(_is_news)


@functools.cache
def _builtins() -> list[tuple[object, str]]:
    # A copy of the module has the same method table, and none of a test's mocks.
    clocks = importlib.util.module_from_spec(time.__spec__)
    functions = ["sleep", *CLOCKS, *(f"{name}_ns" for name in CLOCKS)]
    return [
        *(
            (getattr(lock, method), name)
            for lock in (threading.Lock(), threading.RLock())
            for name, methods in _LOCK_METHODS.items()
            for method in methods
            if hasattr(lock, method)
        ),
        *((getattr(queue.SimpleQueue(), name), f"SimpleQueue.{name}") for name in _QUEUE_METHODS),
        *((getattr(clocks, name), name) for name in functions),
    ]


def _in_place_of(name: str, real: Any) -> object:
    if isinstance(real, property) and real.fget:
        return real.getter(_detour(name, real.fget))
    detour = _detour(name, real)
    return detour if hasattr(real, "__get__") else staticmethod(detour)


def _detour(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    """What `divert` does, for a function that is written in Python."""

    @functools.wraps(real)
    def detour(*args: Any, **kwargs: Any) -> Any:
        if (handler := handler_for(name)) is not None:
            with undiverted:
                result = handler(sys._getframe(1), *args, **kwargs)
            if result is not NotImplemented:
                return result
        return real(*args, **kwargs)

    return detour


def _is_news(record: logging.LogRecord) -> bool:
    """An executor's thread logs whatever ends it."""
    return not (record.exc_info and isinstance(record.exc_info[1], Unwind))
