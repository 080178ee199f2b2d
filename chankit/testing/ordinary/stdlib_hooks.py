"""All that the kit uses of the private parts of `threading` and `concurrent.futures`.

`tests/testing/test_hooks.py` checks each.
"""

import concurrent.futures.thread
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty
from types import FrameType
from typing import Any, Final

# The owner and name of the functions that number threads and executors.
THREAD_NAMER: Final = threading, "_newname"
EXECUTOR_NAMER: Final = ThreadPoolExecutor, "_counter"

# The methods with which a condition lets go of an `RLock`, and takes it again.
RELEASE_ALL, ACQUIRE_AGAIN = "_release_save", "_acquire_restore"

# `Condition.wait` sleeps on a lock of its own making, which `Condition.notify` releases.
CONDITION_WAIT: Final = "Condition.wait"
# Locks that these use are parts of a call that has begun already.
MID_CALL: Final = frozenset(
    {
        CONDITION_WAIT,
        "Condition.notify",
        "Condition._acquire_restore",
        "Condition._is_owned",
        "Condition._release_save",
        "ThreadPoolExecutor._adjust_thread_count.<locals>.weakref_cb",
    }
)

_WORKER: Final = concurrent.futures.thread._worker.__code__
_SUBMIT: Final = ("ThreadPoolExecutor.submit", "ThreadPoolExecutor._adjust_thread_count")


def set_daemon(thread: Any, daemon: bool) -> None:
    """Change what a started thread says, and hands on. Python's exit goes by what it was before."""
    thread._daemonic = daemon


def is_worker(thread: Any) -> bool:
    """Whether `thread`, which has not run yet, is an executor's."""
    return getattr(thread._target, "__code__", None) is _WORKER


def executor_submitting(frame: FrameType) -> ThreadPoolExecutor | None:
    """The executor whose `submit` makes a future, or a thread, in that frame."""
    return frame.f_locals["self"] if frame.f_code.co_qualname in _SUBMIT else None


def future_submitted(frame: FrameType, item: Any) -> Future[Any] | None:
    """If `frame` queues a call for an executor's threads, which drop `item` after its callbacks."""
    return item.future if frame.f_code.co_qualname in _SUBMIT else None


def is_workers_loop(frame: FrameType) -> bool:
    """Whether `frame` is where an executor's thread asks a `SimpleQueue` for its next call."""
    return frame.f_code is _WORKER


def is_bookkeeping(frame: FrameType, entry: FrameType | None, verb: str) -> bool:
    """Whether an executor's thread is doing anything but take a call, run it or give its result."""
    if entry is None:
        return is_workers_loop(frame) and verb != "get"
    begins = entry.f_code.co_name == "set_running_or_notify_cancel"
    return begins or (entry.f_back is not None and is_workers_loop(entry.f_back))


def forget_workers(executor: Any) -> None:
    """Drop its threads, which have ended, and its calls. It starts others if it is used again."""
    executor._threads.clear()
    executor._idle_semaphore = threading.Semaphore(0)
    with suppress(Empty):
        while True:
            executor._work_queue.get_nowait()


def lock_inside(event_or_barrier: Any) -> object:
    return event_or_barrier._cond._lock


def lock_of_condition(wait: FrameType) -> object:
    """The lock of the condition whose `wait` is running in that frame."""
    return wait.f_locals["self"]._lock


def futures_awaited_by(frame: FrameType) -> Sequence[Future[Any]]:
    """Those of `Future.result`, `Future.exception`, `wait` or `as_completed`, in that frame."""
    name = frame.f_code.co_qualname
    if name in ("Future.result", "Future.exception"):
        return [frame.f_locals["self"]]
    return list(frame.f_locals["fs"]) if name in ("wait", "as_completed") else ()


def is_owned(rlock: Any) -> bool:
    """Whether this thread holds it."""
    return bool(rlock._is_owned())


def take_from_owner(rlock: Any) -> None:
    """Free it, though another thread holds it."""
    (getattr(rlock, "_at_fork_reinit", None) or rlock._release_save)()
