"""What a channel can tell of its state, and what it does when it is full."""

from typing import Literal, NamedTuple, get_args

Overflow = Literal["block", "drop_oldest", "drop_newest"]


def check_overflow(overflow: Overflow, capacity: float) -> None:
    if overflow not in (choices := get_args(Overflow)):
        raise ValueError(f"overflow must be one of {choices}, not {overflow!r}")
    if overflow != "block" and capacity == 0:
        raise ValueError(f"overflow={overflow!r} needs a buffer, but capacity is 0")


class ChannelStats(NamedTuple):
    """A channel at one instant."""

    buffered: int
    waiting_senders: int
    waiting_receivers: int
    dropped: int
