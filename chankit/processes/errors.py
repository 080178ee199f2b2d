"""A process's death, and an exception on its way from one process to another."""

from __future__ import annotations

import pickle
import signal
import traceback
from concurrent.futures import BrokenExecutor
from contextlib import suppress

from chankit.processes.pickling import ItemPickler

# An exception's pickle, its summary and its traceback. Any process can unpickle this much.
Raised = tuple[bytes, str, str]


class ProcessDied(BrokenExecutor):
    """A process was killed, or crashed.

    Attributes:
        pid: the process's.
        exitcode: its status, or minus the signal that ended it. `None` if that is not known.
    """

    def __init__(self, pid: int, exitcode: int | None = None) -> None:
        super().__init__(pid, exitcode)
        self.pid, self.exitcode = pid, exitcode

    def __repr__(self) -> str:
        return f"ProcessDied(pid={self.pid}, exitcode={self.exitcode})"

    def __str__(self) -> str:
        if self.exitcode is None:
            return f"process {self.pid} died"
        with suppress(ValueError):
            return f"process {self.pid} was killed by {signal.Signals(-self.exitcode).name}"
        return f"process {self.pid} died with exit code {self.exitcode}"


class RemoteTraceback(Exception):
    """The cause of an exception from another process: its traceback there, as text."""


def packed(error: BaseException) -> Raised:
    try:
        pickled = ItemPickler().dumps(error)
    except Exception:
        pickled = b""
    described = traceback.TracebackException.from_exception(error)
    text = "".join(described.format()) if error.__traceback__ else ""
    return pickled, f"{type(error).__name__}: {described}", text


def rebuilt(raised: Raised) -> BaseException:
    pickled, summary, text = raised
    error: object = None
    with suppress(Exception):
        error = pickle.loads(pickled)
    if not isinstance(error, BaseException):
        error = RuntimeError(f"{summary} (from another process; it cannot be pickled)")
    if text:  # not by assignment, which a frozen dataclass would refuse
        cause = RemoteTraceback(f"in the other process:\n{text}")
        BaseException.__setattr__(error, "__cause__", cause)
    return error


def twin_of(error: BaseException) -> BaseException:
    """For one of many callers, each of whom will add to its traceback and its notes."""
    pickled, summary, _ = packed(error)
    twin = rebuilt((pickled, summary, ""))
    BaseException.__setattr__(twin, "__cause__", error.__cause__)
    return twin.with_traceback(error.__traceback__)
