"""Items that were put back may exceed the capacity, and each send then drops only one."""

import itertools

import pytest

from chankit import Channel
from chankit.native import NativeChannel


@pytest.mark.parametrize("overflow", ["drop_oldest", "drop_newest"])
def test_a_lossy_channel_drops_what_a_channel_does(overflow):
    def leftovers(channel, buffered, returned, sent):
        channel.send_many(range(10, 10 + buffered))
        for ticket in range(1, 1 + returned):
            channel._port().put_back(ticket, ticket=ticket)
        channel.send_many(range(20, 20 + sent))
        channel._port().put_back(9, ticket=9)
        channel.send(30)
        return channel.stats(), channel.recv_many(99)

    for counts in itertools.product(range(3), range(4), range(7)):
        native, plain = (
            NativeChannel(2, of="int64", overflow=overflow),
            Channel(2, overflow=overflow),
        )
        assert leftovers(native, *counts) == leftovers(plain, *counts), counts
