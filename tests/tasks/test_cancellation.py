"""Where a group's cancellation meets closes, other groups, generators and asyncio's own."""

import asyncio
import gc
import threading
from contextlib import suppress
from unittest import mock

import pytest

from chankit import Cancelled, Channel, Group, asleep, shielded, sleep
from chankit._core.scope import CancelScope
from tests.channels.waits import each_receive, each_send, waiting
from tests.support import auntil, until
from tests.tasks.test_group import FOREVER, fail, fail_when_cancelled, foreign_await


def closed_by_a_peer_that_heard_first(wait):
    channel = Channel()
    with Group() as group:
        task = group.go(wait, channel)
        until(lambda: waiting(channel))
        with mock.patch.object(CancelScope, "_poke_strands"):  # it has yet to reach this task
            task._scope.parent.cancel()
        channel.close()
    assert task.cancelled()


@each_receive
def test_a_cancelled_receive_does_not_take_a_peers_close_for_the_end(receive):
    closed_by_a_peer_that_heard_first(receive)


@each_send
def test_a_cancelled_send_does_not_fail_of_a_peers_close(send):
    closed_by_a_peer_that_heard_first(lambda channel: send(channel, "item"))


def test_asking_a_task_that_the_same_timeout_ended_is_no_failure():
    with pytest.raises(TimeoutError), Group(timeout=0) as group:
        task = group.go(sleep, FOREVER)
        until(task.done)
        task.result()


def test_a_refused_start_does_not_end_the_group_early():
    group = Group()
    with pytest.raises(RuntimeError, match="`with` block"):
        group.go(sleep, 0)
    with group:
        task = group.go(sleep, 0.01)
    assert task.result(timeout=0) is None


def test_a_group_that_gives_up_prints_failures_early_and_late(capsys):
    def stubborn():
        release.wait()
        with pytest.raises(Cancelled):
            sleep(0)
        raise OSError("late")

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    release, group = threading.Event(), Group()
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch, group:
        late = group.go(stubborn)
        until(group.go(fail, OSError("early")).done)
        patch.setattr("chankit.tasks.group.Operation", interrupt)
    release.set()
    assert str(late.exception()) == "late"
    printed = capsys.readouterr().err
    assert "OSError: early" in printed and "OSError: late" in printed


async def test_a_group_in_shielded_clean_up_leaves_the_outer_cancellation_alone():
    with pytest.raises(TimeoutError):
        async with Group(timeout=0):
            try:
                await foreign_await()
            finally:
                with shielded():
                    async with Group() as clean_up:
                        clean_up.go(asleep, 0)
    assert asyncio.current_task().cancelling() == 0


async def test_catching_an_inner_groups_failure_does_not_lose_the_outer_cancellation():
    async with asyncio.timeout(10), Group() as outer:
        with pytest.raises(ExceptionGroup):
            async with Group() as inner:
                inner.go(fail_when_cancelled, OSError())
                outer.cancel()
                await foreign_await()
        await foreign_await()


async def test_a_failure_does_not_lose_asyncios_cancellation():
    async def body():
        with pytest.raises(ExceptionGroup):
            async with Group():
                try:
                    await channel.arecv()
                finally:
                    raise OSError
        await foreign_await()

    channel = Channel()
    task = asyncio.create_task(body())
    await auntil(lambda: waiting(channel))
    task.cancel()
    await auntil(task.done)
    assert task.cancelled()


async def test_a_failed_task_group_inside_leaves_no_stray_cancellation():
    async def broken():
        raise OSError

    async with Group():
        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(broken())
    await asleep(0)


async def test_a_plain_group_around_an_await_withdraws_its_request():
    with pytest.raises(TimeoutError), Group(timeout=0):
        await foreign_await()
    assert asyncio.current_task().cancelling() == 0


async def test_closing_an_abandoned_async_generator_spares_its_reader():
    async def generate():
        async with Group() as group:
            yield group.go(asleep, FOREVER)

    async for task in generate():  # noqa: B007
        break
    await auntil(task.cancelled)
    await asleep(0)


async def test_a_plain_group_in_a_loop_callback_does_not_wait_for_that_loop():
    def callback():
        with Group() as group:
            tasks.append(group.go(asleep, 0))

    tasks = []
    asyncio.get_running_loop().call_soon(callback)
    await auntil(lambda: tasks)
    assert tasks[0].done()


def test_a_group_around_a_loop_reaches_a_task_whose_maker_is_gone():
    async def child():
        await auntil(lambda: group.cancelled)
        with suppress(Cancelled):
            await channel.asend("item")

    async def maker():
        await asleep(0)
        return asyncio.create_task(child())

    async def main():
        task = await asyncio.create_task(maker())
        await asyncio.sleep(0)
        gc.collect()
        group.cancel()
        await task

    channel = Channel(1)
    with Group() as group:
        asyncio.run(main())
    assert len(channel) == 0


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_group_on_a_closed_loop_can_be_collected_in_another_loops_task():
    async def body():
        async with Group() as group:
            tasks.append(group.go(release.wait))
            await foreign_await()

    async def collect():
        gc.collect()

    loop, tasks, release = asyncio.new_event_loop(), [], threading.Event()
    loop.set_exception_handler(lambda *_: None)
    host = loop.create_task(body())
    loop.run_until_complete(auntil(lambda: tasks))
    loop.close()
    del host
    asyncio.run(collect())
    release.set()
    assert tasks[0].result()
