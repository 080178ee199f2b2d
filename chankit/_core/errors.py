"""The exceptions that waits raise, and the checks of their arguments."""

import math
import numbers
import operator


class ChannelClosed(Exception):
    """A send met a closed channel, or a receive met one that is closed and drained.

    Attributes:
        error: what the channel was closed with, or `None`. It is also the `__cause__`.
        sent: from `send_many`, how many items went before the close.
    """

    sent: int

    def __init__(
        self, message: str = "the channel is closed", error: BaseException | None = None
    ) -> None:
        super().__init__(message)
        self.error = error
        if error is not None:
            self.__cause__ = error


class Cancelled(BaseException):
    """The task or group that made this call is cancelled. The call did nothing.

    Let it propagate: the group that was cancelled swallows it.

    Attributes:
        sent: from `send_many`, how many items went before the cancellation.
    """

    sent: int


def annotate(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, which a frozen dataclass would refuse."""
    vars(error).setdefault("__notes__", []).append(note)


def checked_seconds(value: float, name: str) -> float:
    """Return a duration as a float, with negative ones as 0."""
    if type(value) is not float and type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number of seconds, not {value!r}")
        value = float(value)
    if value != value:
        raise ValueError(f"{name} must be a number of seconds, not NaN")
    return float(value) if value > 0 else 0.0


def checked_timeout(timeout: float | None, name: str = "timeout") -> float | None:
    """Like `checked_seconds`, with `None` for a wait that has no end."""
    if timeout is None:
        return None
    seconds = checked_seconds(timeout, name)
    return None if seconds == math.inf else seconds


def checked_count(value: int, name: str, minimum: int = 1) -> int:
    """Return a whole number that is at least `minimum`."""
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return operator.index(value)


def checked_flag(value: bool, name: str) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)
