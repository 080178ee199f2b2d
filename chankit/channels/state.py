"""What a channel can tell of its state, and what it does when it is full."""

from typing import Literal, NamedTuple

Overflow = Literal["block", "drop_oldest", "drop_newest"]


class ChannelStats(NamedTuple):
    """A channel at one instant."""

    buffered: int
    waiting_senders: int
    waiting_receivers: int
    dropped: int
