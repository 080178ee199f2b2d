import copy
import gc
import math
import pickle
import tracemalloc
import weakref
from contextlib import suppress

import pytest

import chankit
from chankit import Channel, ChannelClosed, Group, Receiver, Sender, after, go, select
from tests.channels.waits import (
    BLOCKING_RECEIVES,
    BLOCKING_SENDS,
    as_the_wait_expires,
    each,
    each_receive,
    each_send,
    entries,
    park,
)


class Thing:
    pass


@each_receive
def test_receivers_are_served_oldest_first(receive):
    channel = Channel()
    tasks = [park(receive, channel) for _ in range(3)]
    channel.send_many([None, 1, 2], timeout=0)
    assert [task.result() for task in tasks] == [None, 1, 2]


@each_send
def test_a_parked_sender_is_not_overtaken(send):
    channel = Channel(1)
    channel.send("first")
    parked = park(send, channel, "A")
    assert channel.recv() == "first"
    with pytest.raises(TimeoutError):
        channel.send("B", timeout=0)
    assert parked.result() is None
    assert channel.recv() == "A"


@each_send
def test_a_send_with_room_beats_a_zero_timeout(send):
    channel = Channel(1)
    send(channel, "x", timeout=0)
    with pytest.raises(TimeoutError):
        send(channel, "y", timeout=0)
    assert channel.recv_many(5) == ["x"]


@each_send
def test_close_fails_a_parked_sender_and_the_buffer_drains(send):
    channel = Channel(1)
    channel.send("kept")
    parked = park(send, channel, "refused")
    channel.close()
    assert isinstance(parked.result(), ChannelClosed)
    with pytest.raises(ChannelClosed):
        send(channel, "late")
    assert list(channel) == ["kept"]


@each_receive
def test_close_gives_every_receiver_the_first_error(receive):
    channel, error = Channel(), OSError("disk")
    tasks = [park(receive, channel) for _ in range(2)]
    channel.close(error)
    channel.close(ValueError())
    for task in tasks:
        assert task.result().error is task.result().__cause__ is error


def test_iteration_drains_and_then_raises_only_an_error():
    channel = Channel(2)
    with pytest.raises(KeyError), channel:
        channel.send(1)
        raise KeyError
    items = iter(channel)
    assert next(items) == 1
    with pytest.raises(ChannelClosed) as raised:
        next(items)
    assert isinstance(raised.value.error, KeyError)


def test_with_passes_on_no_base_exception():
    with pytest.raises(SystemExit), Channel() as channel:
        raise SystemExit
    assert channel.closed and list(channel) == []


def test_an_unbounded_channel_never_blocks():
    channel = Channel(math.inf)
    channel.send_many(range(100_000), timeout=0)
    assert (len(channel), channel.capacity, channel.can_send()) == (100_000, math.inf, True)


@each("receive", BLOCKING_RECEIVES)
def test_an_item_sent_as_the_receive_expires_is_returned(receive):
    channel = Channel()
    with as_the_wait_expires(lambda: channel.send("late", timeout=0)):
        assert receive(channel, timeout=1) == "late"


@each("send", BLOCKING_SENDS)
def test_an_item_taken_as_the_send_expires_counts_as_sent(send):
    channel, taken = Channel(), []
    with as_the_wait_expires(lambda: taken.append(channel.recv(timeout=0))):
        send(channel, "late", timeout=1)
    assert taken == ["late"]


def test_timeouts_leave_nothing_behind():
    channel = Channel()

    def time_out(times):
        for _ in range(times):
            with suppress(TimeoutError):
                channel.recv(timeout=1e-9)
            with suppress(TimeoutError):
                channel.send(1, timeout=1e-9)
            select(channel, channel.sending(1), timeout=1e-9)

    time_out(100)
    tracemalloc.start()
    try:
        time_out(10_000)
        gc.collect()
        places = [tracemalloc.Filter(True, each) for each in (__file__, f"{chankit.__path__[0]}/*")]
        ours = tracemalloc.take_snapshot().filter_traces(places)  # other threads allocate too
    finally:
        tracemalloc.stop()
    assert entries(channel) == 0
    assert sum(trace.size for trace in ours.traces) < 50_000


@each_receive
@pytest.mark.parametrize("timeout", [1e300, math.inf])
def test_a_huge_timeout_waits(receive, timeout):
    channel = Channel()
    parked = park(receive, channel, timeout=timeout)
    channel.send("x")
    assert parked.result() == "x"


@each_receive
@each_send
def test_odd_timeouts(receive, send):
    channel = Channel(1)
    with pytest.raises(TimeoutError):
        receive(channel, timeout=-1)
    with pytest.raises(ValueError, match="timeout"):
        send(channel, 1, timeout=math.nan)
    channel.send(2, timeout=0)
    with pytest.raises(ValueError, match="timeout"):
        receive(channel, timeout=math.nan)
    with pytest.raises(TypeError, match="timeout"):
        receive(channel, timeout="1")
    assert channel.recv() == 2


@pytest.mark.parametrize("capacity", [-1, 1.5, True, math.nan, -math.inf, "3", None, int])
def test_bad_capacity(capacity):
    with pytest.raises((TypeError, ValueError), match="capacity"):
        Channel(capacity)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: Channel(1, overflow="drop"), "overflow"),
        (lambda: Channel(overflow="drop_oldest"), "needs a buffer"),
        (lambda: Channel(of=3), "of must"),
        (lambda: Channel().close("why"), "error"),
        (lambda: Channel().recv_many(0), "limit"),
        (lambda: Channel().senders(0), "n must"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises((TypeError, ValueError), match=name):
        call()


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
@pytest.mark.parametrize("make", [Channel, lambda: Channel().sender, lambda: after(1)])
def test_pickling_is_a_clear_error(make, duplicate):
    with pytest.raises(TypeError, match="one process"):
        duplicate(make())


@each_send
@pytest.mark.parametrize(("overflow", "kept"), [("drop_oldest", [3, 4]), ("drop_newest", [0, 1])])
def test_overflow_drops_and_counts(send, overflow, kept):
    channel = Channel(2, overflow=overflow)
    for item in range(5):
        send(channel, item)
    assert channel.can_send() and channel.stats().dropped == 3
    assert channel.recv_many(5) == kept


def test_a_dropped_item_is_released_outside_the_lock():
    channel, seen = Channel(1, overflow="drop_oldest"), []
    channel.send(thing := Thing())
    weakref.finalize(thing, lambda: seen.append(len(channel)))
    del thing
    channel.send("next")
    assert seen == [1]


@each("receive", BLOCKING_RECEIVES)
def test_nothing_keeps_a_delivered_item_or_its_channel_alive(receive):
    channel, thing = Channel(), Thing()
    references = weakref.ref(thing), weakref.ref(channel._state)
    gc.disable()
    try:
        with Group() as group:
            group.go(channel.send, thing)
            receive(channel)
        del thing, channel
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_one_way_ends():
    channel = Channel[int](1, name="jobs")
    sender, receiver = channel.sender, channel.receiver
    assert isinstance(channel, Sender) and isinstance(channel, Receiver)
    assert not hasattr(sender, "recv") and not hasattr(receiver, "send")
    with sender:
        sender.send(1)
    assert (receiver.name, receiver.element_type, list(receiver)) == ("jobs", int, [1])
    assert channel and "jobs" in repr(receiver)


def test_the_last_of_several_senders_closes_the_channel():
    channel = Channel(4)
    first, second = channel.senders(2)
    first.close()
    first.close()
    assert not channel.closed
    with pytest.raises(ChannelClosed):
        first.send(1)
    with second:
        second.send(2)
    assert list(channel) == [2]


def test_the_first_sender_to_fail_closes_the_channel():
    channel, error = Channel(), OSError()
    first, second = channel.senders(2)
    first.close(error)
    with pytest.raises(ChannelClosed) as raised:
        second.send(1)
    assert raised.value.error is error


@pytest.mark.parametrize("ending", ["close", "cancel"])
def test_send_many_says_how_many_went(ending):
    channel = Channel(2)

    def send(channel):
        try:
            channel.send_many(iter(range(9)))
        except BaseException as error:
            return error.sent

    task = park(send, channel)
    assert channel.recv() == 0
    channel.close() if ending == "close" else task.cancel()
    assert task.result() == 3
    assert channel.recv_many(9) == [1, 2]


def test_send_many_checks_every_item_first():
    channel = Channel[int](9)
    with pytest.raises(TypeError) as raised:
        channel.send_many([1, 2, "3"])
    assert raised.value.sent == len(channel) == 0


def test_recv_many_waits_for_the_first_item_only():
    channel = Channel(8)
    task = go(channel.recv_many, 5)
    channel.send("only")
    assert task.result() == ["only"]
