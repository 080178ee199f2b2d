import asyncio
import itertools
import os
import signal
import socket
from contextlib import suppress

import pytest
import trio
from trio.testing import MockClock, assert_checkpoints, wait_all_tasks_blocked

from chankit import (
    Broadcast,
    Channel,
    ChannelClosed,
    Group,
    ProcessChannel,
    Received,
    aselect,
    asleep,
    deadline,
    dump,
    go,
    readable,
    signals,
)
from chankit.processes.support import has_rings
from tests.channels.waits import ASYNC_RECEIVES, ASYNC_SENDS, each, entries, waiting
from tests.support import PATIENCE, frequent_switches, run_python, until

each_receive, each_send = each("receive", ASYNC_RECEIVES), each("send", ASYNC_SENDS)


def run(main, **options):
    async def in_time():
        with trio.fail_after(PATIENCE):
            return await main()

    return trio.run(in_time, **options)


def native(capacity):
    return pytest.importorskip("chankit.native").NativeChannel(capacity, of="int64")


def between_processes(capacity):
    return ProcessChannel(capacity) if has_rings() else pytest.skip("it needs Linux")


@each_send
@each_receive
def test_two_tasks_meet(send, receive):
    async def main():
        channel = Channel()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send, channel, "to a parked receiver")
            first = await receive(channel)
            nursery.start_soon(send, channel, "from a parked sender")
            await wait_all_tasks_blocked()
            return first, await receive(channel)

    assert run(main) == ("to a parked receiver", "from a parked sender")


@pytest.mark.parametrize("make", [Channel, native, between_processes])
def test_items_pass_from_a_thread_through_two_trios_to_asyncio(make):
    first, second, third = make(1), make(2), make(1)

    async def relay(source, target):
        with target:
            async for item in source:
                await target.asend(item)

    async def collect():
        return [item async for item in third]

    with Group(timeout=PATIENCE) as group, first:
        group.go(trio.run, relay, first, second)
        group.go(trio.run, relay, second, third)
        collected = group.go(lambda: asyncio.run(collect()))
        first.send_many(range(200))
    assert collected.result() == list(range(200))


@each_send
@each_receive
def test_cancellation_beats_a_ready_call(send, receive):
    async def main():
        for call in lambda: send(channel, "new"), lambda: receive(channel), lambda: anext(channel):
            with trio.CancelScope() as scope:
                scope.cancel()
                await call()
            assert scope.cancelled_caught

    channel = Channel(2)
    channel.send("old")
    run(main)
    assert channel.recv_many(9) == ["old"]


@each_send
@each_receive
def test_a_ready_call_lets_other_tasks_run(send, receive):
    async def main():
        channel = Channel(1)
        for call in lambda: send(channel, 1), lambda: receive(channel), lambda: asleep(0):
            with assert_checkpoints():
                await call()

    run(main)


@pytest.mark.parametrize("delivered", [False, True])
@each_receive
def test_a_cancelled_receive_takes_nothing_unless_it_returns_it(receive, delivered):
    async def main():
        async def listen():
            received.append(await receive(channel))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            await wait_all_tasks_blocked()
            if delivered:  # its wake has yet to reach the loop
                go(channel.send, "item").result()
            nursery.cancel_scope.cancel()
            if not delivered:
                channel.send("item")

    channel, received = Channel(1), []
    run(main)
    assert (received, len(channel)) == ((["item"], 0) if delivered else ([], 1))
    assert entries(channel) == 0


@pytest.mark.parametrize("delivered", [False, True])
@each_send
def test_a_cancelled_send_sends_nothing_unless_it_returns(send, delivered):
    async def main():
        async def talk():
            await send(channel, "item")
            sent.append("item")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(talk)
            await wait_all_tasks_blocked()
            if delivered:
                assert go(channel.recv).result() == "item"
            nursery.cancel_scope.cancel()
            assert not channel.can_recv()

    channel, sent = Channel(), []
    run(main)
    assert sent == ["item"] * delivered and entries(channel) == 0


def test_a_cancelled_batch_says_how_many_went():
    async def main():
        with trio.move_on_after(1):
            try:
                await channel.asend_many(range(5))
            except trio.Cancelled as cancelled:
                return cancelled.sent

    channel = Channel(2)
    assert run(main, clock=MockClock(autojump_threshold=0)) == len(channel) == 2


@each_receive
def test_timeouts_and_sleeps_keep_trios_time(receive):
    async def main():
        for timeout in 0, 3:
            with pytest.raises(TimeoutError):
                await receive(Channel(), timeout=timeout)
        await asleep(4)
        with trio.move_on_after(1):
            await receive(Channel(), timeout=9)
        with trio.move_on_after(2):
            await asleep(9)
        return trio.current_time()

    assert run(main, clock=MockClock(autojump_threshold=0)) == 10


@pytest.mark.parametrize("make", [Channel, native])
def test_a_storm_of_cancellations_neither_loses_nor_repeats(make):
    async def main():
        received = []
        with suppress(ChannelClosed):
            for patience in itertools.cycle([0, 1e-5, 5e-5, 2e-4]):
                with trio.move_on_after(patience):
                    received.append(await channel.arecv())
        return received

    def produce():
        with channel:
            for number in range(1000):
                channel.send(number)

    channel = make(0)
    with frequent_switches(), Group() as group:
        group.go(produce)
        assert run(main) == list(range(1000))


def test_subscriptions_tasks_files_and_signals_are_cases_too():
    async def main():
        news, (near, far) = Broadcast(), socket.socketpair()
        with near, far, news.subscribe() as feed, signals(signal.SIGUSR1) as stop:
            for case, cause, value in [
                (feed, lambda: news.send("news"), "news"),
                (readable(near), lambda: far.send(b"x"), near),
                (stop, lambda: os.kill(os.getpid(), signal.SIGUSR1), signal.SIGUSR1),
            ]:
                task = go(lambda cause=cause: until(lambda: waiting(never)) or cause())
                assert await aselect(never, case) == Received(1, value)
                await task

    never = Channel()
    run(main)


def test_the_dump_shows_a_wait_and_a_group_around_trio_ends_it():
    async def listener():
        await channel.arecv()

    channel = Channel(name="quiet")
    with Group(cancel_on_exit=True) as group:
        task = group.go(trio.run, listener)
        until(lambda: "listener' is parked in recv on channel 'quiet' at " in dump())
        assert "test_trio.py:" in dump()
    assert task.cancelled() and entries(channel) == 0


def test_ctrl_c_ends_a_wait():
    channel = Channel()
    go(lambda: until(lambda: waiting(channel)) or os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises((KeyboardInterrupt, BaseExceptionGroup)) as raised:
        run(channel.arecv)
    assert raised.type is KeyboardInterrupt or raised.group_contains(KeyboardInterrupt)
    assert entries(channel) == 0


def test_each_may_run_inside_the_other():
    async def in_asyncio():
        await channel.asend("asyncio")
        return await channel.arecv()

    async def in_trio():
        with assert_checkpoints():
            await channel.asend("trio")
        return await channel.arecv(), asyncio.run(in_asyncio())

    async def as_a_host():
        outcome = asyncio.get_running_loop().create_future()
        trio.lowlevel.start_guest_run(
            guest,
            run_sync_soon_threadsafe=outcome.get_loop().call_soon_threadsafe,
            done_callback=outcome.set_result,
        )
        await channel.asend_many(["to", "the", "guest"])
        return (await outcome).unwrap()

    async def guest():
        with assert_checkpoints():
            first = await channel.arecv()
        return [first, await channel.arecv(), await channel.arecv()]

    channel = Channel(1)
    assert run(in_trio) == ("trio", "asyncio")
    assert asyncio.run(as_a_host()) == ["to", "the", "guest"]


def test_what_cannot_cancel_trios_awaits_is_refused():
    async def main():
        with pytest.raises(RuntimeError, match=r"trio\.fail_after"), deadline(1):
            pass
        with pytest.raises(RuntimeError, match="needs an asyncio task"):
            async with Group():
                pass

    run(main)


def test_trio_is_never_imported_for_a_program_that_does_not_run_it():
    finished = run_python("""
        import asyncio, sys
        from chankit import *

        async def main():
            news = Broadcast()
            with news.subscribe() as feed, deadline(30):
                async with Group(limit=1) as group:
                    group.go(news.asend_many, [1, 2])
                    await asleep(0)
                    return await feed.arecv(), (await aselect(feed)).value

        print(asyncio.run(main()), "trio" in sys.modules)
    """)
    assert finished.stdout == "(1, 2) False\n", finished.stderr
