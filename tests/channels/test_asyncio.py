"""Exactness under asyncio's own cancellation, on its loop and on uvloop."""

import asyncio
import gc
import threading
import time
from contextlib import closing

import pytest

from chankit import Channel, ChannelClosed, Group, asleep, go, now
from tests.channels.waits import ASYNC_RECEIVES, ASYNC_SENDS, each, entries, waiting
from tests.support import auntil

each_receive, each_send = each("receive", ASYNC_RECEIVES), each("send", ASYNC_SENDS)


async def parked(channel, call):
    before, task = waiting(channel), asyncio.create_task(call)
    await auntil(lambda: waiting(channel) > before)
    return task


@each_receive
async def test_an_item_handed_to_a_cancelled_task_is_put_back(receive):
    channel = Channel()
    task = await parked(channel, receive(channel))
    channel.send("item", timeout=0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert await receive(channel, timeout=0) == "item"


@each_receive
async def test_items_go_back_in_order_ahead_of_the_buffer_and_past_the_close(receive):
    channel = Channel(1)
    tasks = [await parked(channel, receive(channel)) for _ in range(3)]
    channel.send_many(range(4), timeout=0)
    channel.close()
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert list(channel) == [0, 1, 2, 3]


@each_receive
async def test_an_item_goes_back_to_the_oldest_waiting_receiver(receive):
    channel = Channel()
    first, second, third = [await parked(channel, receive(channel)) for _ in range(3)]
    channel.send("item", timeout=0)
    first.cancel()
    assert await second == "item"
    channel.close()
    with pytest.raises(ChannelClosed):
        await third


@each_send
async def test_a_send_cancelled_first_is_not_delivered(send):
    channel = Channel()
    task = await parked(channel, send(channel, "item"))
    task.cancel()
    assert not channel.can_recv()
    await asyncio.wait([task])
    assert task.cancelled() and entries(channel) == 0


@each_send
@pytest.mark.parametrize("then", ["another send", "a foreign await"])
async def test_a_cancellation_that_lost_to_a_send_stays_owed(send, then):
    channel, roomy, log = Channel(), Channel(1), []

    async def sender():
        await send(channel, "item")
        log.append("sent")
        await (send(roomy, "too late") if then == "another send" else asyncio.Event().wait())
        log.append("outlived its cancellation")

    task = await parked(channel, sender())
    assert channel.recv(timeout=0) == "item"
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), task.cancelling(), log, len(roomy)) == (True, 1, ["sent"], 0)


@each_send
async def test_a_timeout_that_lost_to_a_send_leaves_no_stray_cancellation(send):
    channel, taken = Channel(), []

    def take_then_expire():
        taken.append(channel.recv(timeout=0))
        scope._on_timeout()

    async with asyncio.timeout(None) as scope:
        asyncio.get_running_loop().call_soon(take_then_expire)
        await send(channel, "item")
    assert scope.expired() and taken == ["item"]
    await asleep(0)
    await asyncio.sleep(0)
    assert asyncio.current_task().cancelling() == 0


@each_receive
async def test_asyncio_timeout_and_task_group_end_a_wait(receive):
    channel = Channel()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.001):
            await receive(channel)
    with pytest.raises(ExceptionGroup):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(receive(channel))
            await auntil(lambda: waiting(channel))
            raise KeyError
    assert entries(channel) == 0


@each_receive
async def test_a_timeout_is_never_early_and_needs_no_thread(receive):
    threads, start = set(threading.enumerate()), now()
    with pytest.raises(TimeoutError):
        await receive(Channel(), timeout=0.0104)
    assert now() - start >= 0.01039
    assert set(threading.enumerate()) <= threads


@each_receive
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_waiter_on_a_closed_loop_is_skipped(receive):
    channel, loop = Channel(1), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    loop.run_until_complete(parked(channel, receive(channel)))
    loop.close()
    channel.send("item")
    gc.collect()
    assert channel.recv_many(5, timeout=0) == ["item"]


@each_send
def test_a_sender_on_a_closed_loop_is_skipped(send):
    channel, loop = Channel(), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    loop.run_until_complete(parked(channel, send(channel, "item")))
    loop.close()
    with pytest.raises(TimeoutError):
        channel.recv(timeout=0)


def test_two_loops_share_a_channel():
    channel = Channel()

    async def receive():
        return [item async for item in channel]

    with Group() as group, channel:
        tasks = [group.go(lambda: asyncio.run(receive())) for _ in range(2)]
        channel.send_many(range(500))
    assert sorted(tasks[0].result() + tasks[1].result()) == list(range(500))


async def test_async_iteration_raises_the_close_error():
    channel = Channel()
    channel.close(OSError())
    with pytest.raises(ChannelClosed):
        await anext(aiter(channel))


@pytest.mark.parametrize("wait", [asleep, asyncio.sleep])
async def test_an_owed_cancellation_keeps_its_message(wait):
    async def sender():
        await channel.asend("item")
        with pytest.raises(asyncio.CancelledError, match="mine"):
            await wait(3600)

    channel = Channel()
    task = await parked(channel, sender())
    channel.recv(timeout=0)
    task.cancel("mine")
    await task


async def test_tasks_that_threads_keep_waking_do_not_starve_their_loop():
    async def pass_on(inbox, outbox):
        async for _ in inbox:
            steps.append(turns)
            go(outbox.send, None).result()

    ping, pong, steps, turns = Channel(1), Channel(1), [], 0
    async with Group(cancel_on_exit=True) as group:
        group.go(pass_on, ping, pong), group.go(pass_on, pong, ping)
        await asyncio.sleep(0)
        go(ping.send, None).result()
        while len(steps) < 20:
            turns += 1
            await asyncio.sleep(0)
    assert len(set(steps[:20])) == 20


async def test_a_tasks_timed_waits_each_keep_their_own_time():
    channel, loop = Channel(), asyncio.get_running_loop()
    for earlier in 3600, 0.005:
        loop.call_soon(channel.send, "item")
        assert await channel.arecv(timeout=earlier) == "item"
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            await channel.arecv(timeout=0.02)
        assert 0.02 <= time.monotonic() - start < 30


def test_a_tasks_timed_waits_share_one_timer_which_ends_with_it():
    async def listen():
        for _ in range(100):
            loop.call_soon(channel.send, None)
            await channel.arecv(timeout=3600)
        return len(loop._scheduled)

    channel = Channel()
    with closing(asyncio.new_event_loop()) as loop:
        assert loop.run_until_complete(listen()) == 1
        assert all(timer.cancelled() for timer in loop._scheduled)
