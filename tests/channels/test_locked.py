import asyncio
import time

import pytest

from chankit import Channel, Group, go, select, sleep
from tests.channels.waits import park
from tests.support import frequent_switches, until


def test_check_then_act_is_atomic():
    channel = Channel(8)

    def trade_pairs():
        for item in range(1000):
            with channel.locked():
                if len(channel) <= 6:
                    channel.send(item)
                    with channel.locked():
                        channel.send(item)
            with channel.locked():
                if channel.can_recv():
                    assert channel.recv() == channel.recv()

    with frequent_switches(), Group() as group:
        for _ in range(4):
            group.go(trade_pairs)
    assert len(channel) % 2 == 0


def test_other_threads_wait_even_with_no_timeout_to_spare():
    channel = Channel(1)
    with channel.locked():
        task = go(channel.recv, timeout=0)
        until(lambda: task._begun)
        channel.send("just in time")
    assert task.result() == "just in time"


def test_a_thread_that_locks_in_a_loop_starves_nobody():
    channel = Channel(1)
    sender = go(channel.send, "item")
    while not sender.done():
        with channel.locked():
            time.sleep(0.001)  # so it only ever lets go of the GIL with the lock held
    assert channel.recv() == "item"


def test_a_send_inside_reaches_a_parked_receiver():
    channel = Channel()
    task = park(Channel.recv, channel)
    with channel.locked():
        assert channel.can_send()
        channel.sender.send("item")
        assert not channel.can_send()
    assert task.result() == "item"


@pytest.mark.parametrize(
    "call",
    [
        lambda channel: channel.recv(),
        lambda channel: channel.recv(timeout=1),
        lambda channel: channel.send_many([1, 2]),
        lambda channel: select(channel.sending(1), timeout=0),
        lambda channel: sleep(1),
        lambda channel: Channel(1).send(1),
        lambda channel: Channel().close(),
        lambda channel: len(Channel()),
        lambda channel: Channel().locked(),
    ],
)
def test_what_could_hang_is_refused(call):
    channel = Channel(1)
    with channel.locked(), pytest.raises(RuntimeError, match=r"locked\(\)"):
        call(channel)
    assert go(len, channel).result() <= 1


async def test_async_calls_are_refused():
    channel = Channel(2)
    channel.send(1)
    with channel.locked():
        for call in channel.asend(1), channel.arecv(), channel.asend_many([1]):
            with pytest.raises(RuntimeError, match=r"locked\(\)"):
                await call
    assert await asyncio.wait_for(channel.arecv_many(5), None) == [1]


def test_a_zero_timeout_still_times_out():
    channel = Channel()
    with channel.locked(), pytest.raises(TimeoutError):
        channel.recv(timeout=0)


def test_a_group_cannot_be_entered_inside():
    with Channel().locked(), pytest.raises(RuntimeError, match="inside locked"), Group():
        pass


def test_a_long_line_for_the_lock_does_not_starve_the_main_thread():
    def take_turns():
        while not channel.closed:
            with channel.locked():
                turns.append(None)
                time.sleep(0.01)  # the line then takes longer than the main thread naps

    channel, turns = Channel(), []
    with Group() as group, channel:
        for _ in range(16):
            group.go(take_turns)
        until(lambda: turns)
        before = len(turns)
        len(channel)
        assert len(turns) - before < 200


def test_it_is_a_decorator_too():
    channel = Channel(2)

    @channel.locked()
    def refused():
        with pytest.raises(RuntimeError, match="inside locked"):
            sleep(1)

    refused(), refused()
