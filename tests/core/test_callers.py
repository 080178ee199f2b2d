"""A call knows who is making it, and tells a coroutine that should not be."""

import asyncio
import contextvars
import inspect
import logging
import threading
from unittest import mock

import pytest

from chankit import Cancelled, Channel, Group, go, select, sleep
from chankit._core.caller import all_strands, current_strand
from chankit.native import NativeChannel
from tests.channels.waits import BLOCKING_SENDS, each, waiting
from tests.support import auntil, until


def context_of_a_calm_thread():
    return go(lambda: (sleep(0), contextvars.copy_context())[1]).result()


@each("send", BLOCKING_SENDS)
@pytest.mark.parametrize("make", [Channel, lambda size: NativeChannel(size, of="int64")])
def test_cancellation_reaches_a_thread_in_another_threads_context(send, make):
    channel, context = make(1000), context_of_a_calm_thread()

    def work():
        for item in range(1000):
            if item == 3:
                group.cancel()
            send(channel, item)

    with Group() as group:
        task = group.go(context.run, work)
    assert task.cancelled() and len(channel) == 3


async def test_cancellation_reaches_a_coroutine_in_another_coroutines_context():
    channel = Channel(2)

    async def calm():
        await channel.asend("calm")
        contexts.append(contextvars.copy_context())
        await finished.wait()

    contexts, finished = [], asyncio.Event()
    other = asyncio.create_task(calm())
    await auntil(lambda: contexts)
    async with Group() as group:
        group.cancel()
        for call in lambda: channel.send("late"), channel.recv, lambda: select(channel):
            with pytest.raises(Cancelled):
                contexts[0].copy().run(call)
    finished.set()
    await other
    assert channel.recv_many(2) == ["calm"]


async def test_tasks_that_ended_cancelled_do_not_keep_their_loop_on_the_slow_path():
    channel = Channel(1)
    async with Group(cancel_on_exit=True) as group:
        group.go(Channel().arecv)

    async def cancelled_and_kept():
        async with Group() as inner:
            inner.cancel()

    await (kept := asyncio.create_task(cancelled_and_kept()))
    for _ in range(1000):
        await channel.asend(None)
        await channel.arecv()
    assert kept.done() and not current_strand().alerted


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "chankit"]


def test_a_blocking_call_in_a_coroutine_is_logged_once_with_its_line_and_goes_on(caplog):
    def poll(channel):
        while select(channel, timeout=0.1).channel is None:
            pass

    calls = {
        "`await arecv(...)`": lambda channel: channel.recv(),
        "`await arecv_many(...)`": lambda channel: channel.recv_many(1),
        "`async for`": lambda channel: next(iter(channel)),
        "`await aselect(...)`": poll,
        "`await asend(...)`": lambda channel: channel.send(0),
        "`await asend_many(...)`": lambda channel: channel.send_many([0]),
        "`await task`": lambda channel: go(channel.recv).result(),
        "`await asleep(...)`": lambda channel: sleep(2.1),
    }

    async def mistaken(call, channel):
        call(channel)
        return "went on"

    async def lets_the_loop_run():
        for _ in range(12):
            sleep(0.1)
            await asyncio.sleep(0)

    channels = [Channel() for _ in calls] + [NativeChannel(of="int64")]
    mistakes = [*calls.values(), calls["`await arecv(...)`"]]
    with caplog.at_level(logging.WARNING), Group() as group:
        tasks = [group.go(asyncio.run, each) for each in map(mistaken, mistakes, channels)]
        group.go(select, Channel(), timeout=1.1)
        innocent = group.go(asyncio.run, lets_the_loop_run())
        until(lambda: len(warnings_in(caplog)) == len(tasks) and innocent.done())
        for channel in channels:
            select(channel, channel.sending(0), timeout=0)
    assert [task.result() for task in tasks] == ["went on"] * len(tasks)
    assert len(warnings := warnings_in(caplog)) == len(tasks)
    for advice, call in calls.items():
        place = f"{__file__}:{inspect.getsourcelines(call)[1] + (call is poll)} "
        assert any(place in warning and warning.endswith(advice) for warning in warnings)


@pytest.mark.parametrize("ending", ["send", "close", "cancel"])
def test_a_loop_is_woken_once_for_all_its_coroutines(ending):
    channels = [Channel() for _ in range(500)]

    def publish(group):
        if ending == "cancel":
            group.cancel()
        for channel in channels * (ending != "cancel"):
            channel.send("news") if ending == "send" else channel.close()

    async def read(channel):
        async for item in channel:
            return item

    async def main():
        loop = asyncio.get_running_loop()
        async with Group() as group:
            tasks = [group.go(read, channel) for channel in channels]
            await auntil(lambda: waiting(channels[-1]))
            with mock.patch.object(loop, "_write_to_self", wraps=loop._write_to_self) as wake:
                (publisher := threading.Thread(target=publish, args=[group])).start()
                publisher.join()  # the loop stands still meanwhile
        assert all(task.done() for task in tasks)
        return wake.call_count

    assert asyncio.run(main()) == 1


def test_a_task_around_a_loop_cancels_the_awaits_of_each_coroutine_that_made_a_call():
    async def wait(calls):
        for _ in range(calls):
            await log.asend(None)
        await asyncio.Event().wait()

    async def main():
        await asyncio.wait([asyncio.create_task(wait(calls)) for calls in (1000, 1)])

    log = Channel(1001)
    task = go(asyncio.run, main())
    until(lambda: len(log) == 1001)
    task.cancel()
    assert task.exception(timeout=10) is None  # every coroutine ended, so `main` returned


def test_a_finalizer_that_sends_as_its_thread_ends_leaves_no_strand():
    class Lease:
        def __del__(self):
            pool.send("connection")

    def work():
        local.lease = Lease()
        sleep(0)

    pool, local, before = Channel(1), threading.local(), set(all_strands())
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert pool.recv(timeout=10) == "connection"
    until(lambda: set(all_strands()) <= before | {current_strand()})
