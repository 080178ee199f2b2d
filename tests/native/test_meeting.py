"""The shortcut by which two calls meet on an unbuffered channel."""

import ctypes

import numpy as np
import pytest

from chankit import ArraySpec, ChannelClosed, Group, go
from chankit.native import NativeChannel, layout, operations
from chankit.native.layout import address_of
from tests.channels.waits import each, park, waiting
from tests.native import stages
from tests.native.stages import integers
from tests.support import until


def stalled_receiver(channel):
    """Leave the place as a receiver does that loses its core there."""
    place = layout.Meeting.from_address(layout.Ring.from_address(channel._state.ring).meeting)
    place.state = layout.RECEIVER_WAITS
    return place


@each(
    "send",
    {
        "compiled": lambda channel, item: stages.send(channel, item, 0.0),
        "select": lambda channel, item: stages.send_or_receive(channel, item, integers(), 0.0),
        "python": lambda channel, item: channel.send(item, timeout=0),
    },
)
def test_a_send_meets_a_receiver_again_once_the_queues_are_empty(send):
    channel = integers()
    with pytest.raises(TimeoutError):
        channel.recv(timeout=0.001)
    place = stalled_receiver(channel)
    send(channel, 7)
    assert (place.state, place.item) == (layout.SERVED, 7)


def test_a_batch_gives_its_next_item():
    channel = integers()
    place = stalled_receiver(channel)
    with pytest.raises(TimeoutError) as raised:
        stages.send_many(channel, np.arange(5, 9), 0.0)
    assert (raised.value.sent, place.item) == (1, 5)


def test_a_parked_receiver_is_served_first():
    channel = integers()
    task, place = park(stages.recv, channel, None), stalled_receiver(channel)
    stages.send(channel, 7, None)
    assert (task.result(), place.state) == (7, layout.RECEIVER_WAITS)


def test_a_parked_sender_is_not_overtaken():
    channel = integers()
    task, place = park(stages.send, channel, 1, None), stalled_receiver(channel)
    with pytest.raises(TimeoutError):
        stages.send(channel, 2, 0.001)
    assert (channel.recv(), task.result(), place.state) == (1, None, layout.RECEIVER_WAITS)


def test_a_select_that_is_parked_on_one_channel_is_not_overtaken_on_another():
    # A select unlocks its channels by rising address, and with this many that takes a while.
    channels = sorted((integers() for _ in range(2000)), key=lambda channel: channel._state.ring)
    first, last, item = channels[0], channels[-1], np.zeros(1, "int64")
    cases = (layout.Entry * len(channels))(
        *[(channel._state.sides[False], item.ctypes.data, 1) for channel in channels]
    )
    place = stalled_receiver(last)
    perform = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(operations.LINKED["perform"])
    task = go(perform, address_of(cases), len(cases), layout.NEVER, False)
    until(lambda: waiting(first))
    last.send(7)
    last.close()
    task.result()
    assert (item[0], place.state) == (7, layout.RECEIVER_WAITS)


def test_a_put_back_item_is_not_overtaken():
    channel = integers()
    stalled_receiver(channel)
    channel._port().put_back(1, ticket=1)
    with pytest.raises(TimeoutError):
        stages.send(channel, 2, 0.001)


def test_nothing_is_sent_after_the_close():
    channel = integers()
    stalled_receiver(channel)
    channel.close()
    with pytest.raises(ChannelClosed):
        stages.send(channel, 7, None)


@pytest.mark.parametrize("size", [layout.LARGEST_MEETING_ITEM, layout.LARGEST_MEETING_ITEM + 1])
def test_items_pass_whole_and_in_order(size):
    items = np.random.default_rng(0).integers(256, size=(5000, size), dtype="uint8")
    source, middle, target = (
        NativeChannel(capacity, of=ArraySpec("uint8", (size,))) for capacity in (5000, 0, 5000)
    )
    with source:
        source.send_many(items)
    with Group() as group:
        group.go(stages.relay, source, middle)
        group.go(stages.relay, middle, target)
    np.testing.assert_array_equal(list(target), items)


def test_a_crowd_gets_each_item_once():
    channel, sources = integers(), [integers(20_000, *range(n, 60_000, 3)) for n in range(3)]
    with Group() as group:
        tasks = [group.go(stages.drain, channel) for _ in sources]
        for source, end in zip(sources, channel.senders(3), strict=True):
            source.close()
            group.go(stages.relay, source, end)
    assert sorted(item for task in tasks for item in task.result()) == list(range(60_000))
