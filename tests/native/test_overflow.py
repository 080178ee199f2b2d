"""A `NativeChannel` drops what a `Channel` would."""

import asyncio
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chankit import ArraySpec, Channel, ChannelClosed, Group
from chankit.native import NativeChannel
from tests.channels.waits import park
from tests.native import stages

each_overflow = pytest.mark.parametrize("overflow", ["drop_oldest", "drop_newest"])

SENDS = {
    "send": lambda channel, items: [channel.send(item) for item in items],
    "send_many": lambda channel, items: channel.send_many(items),
    "compiled send": lambda channel, items: [stages.send(channel, item) for item in items],
    "compiled send_many": lambda channel, items: stages.send_many(channel, np.array(items)),
}
STEPS = st.lists(st.tuples(st.sampled_from([*SENDS, "receive"]), st.integers(1, 40)), max_size=12)


@each_overflow
@given(capacity=st.integers(1, 5), steps=STEPS)
def test_it_agrees_with_a_channel(overflow, capacity, steps):
    native = NativeChannel(capacity, of="int64", overflow=overflow)
    plain, numbers = Channel(capacity, overflow=overflow), itertools.count()
    for step, count in steps:
        if step in SENDS:
            SENDS[step](native, items := list(itertools.islice(numbers, count)))
            plain.send_many(items)
        elif plain.can_recv():
            assert native.recv_many(1 + count % 3) == plain.recv_many(1 + count % 3)
        assert native.stats() == plain.stats() and native.can_send()
    native.close(), plain.close()
    assert list(native) == list(plain)
    with pytest.raises(ChannelClosed):
        native.send(0)


@each_overflow
def test_a_compiled_select_may_always_send(overflow):
    full = NativeChannel(1, of="int64", overflow=overflow)
    full.send(1)
    assert stages.send_or_receive(full, 2, stages.integers(), 0)[0] == 0
    assert full.recv() == (2 if overflow == "drop_oldest" else 1)


@pytest.mark.parametrize(("overflow", "kept"), [("drop_oldest", 3), ("drop_newest", 1)])
def test_a_parked_receiver_is_served_before_anything_is_dropped(overflow, kept):
    frames = NativeChannel(1, of=ArraySpec("float32", (100,)), overflow=overflow)
    receiver = park(NativeChannel.recv, frames)
    frames.send_many(np.full(100, number, "float32") for number in range(4))
    assert (receiver.result(10) == 0).all() and (frames.recv() == kept).all()
    assert frames.stats().dropped == 2


@each_overflow
async def test_an_item_that_was_put_back_counts_as_the_oldest(overflow):
    async def leftovers(channel):
        receiver = asyncio.create_task(channel.arecv())
        await asyncio.sleep(0)
        channel.send_many([0, 1, 2])
        receiver.cancel()
        await asyncio.wait([receiver])
        channel.send(3)
        return channel.stats(), channel.recv_many(9)

    native = NativeChannel(2, of="int64", overflow=overflow)
    assert await leftovers(native) == await leftovers(Channel(2, overflow=overflow))


@each_overflow
def test_under_a_race_each_item_is_received_in_order_or_counted(overflow):
    count, source = 200_000, stages.integers(1024)
    lossy = NativeChannel(4, of="int64", overflow=overflow)
    with Group(timeout=100) as group, source:
        group.go(stages.relay, source, lossy)
        reader = group.go(stages.drain, lossy)
        source.send_many(np.arange(count))
    received = reader.result()
    assert (np.diff(received) > 0).all()
    assert len(received) + lossy.stats().dropped == count
    assert received[-1] == count - 1 if overflow == "drop_oldest" else received[0] == 0


@pytest.mark.parametrize(
    ("capacity", "overflow", "message"), [(1, "drop", "overflow"), (0, "drop_oldest", "a buffer")]
)
def test_bad_arguments(capacity, overflow, message):
    with pytest.raises(ValueError, match=message):
        NativeChannel(capacity, of="int64", overflow=overflow)
