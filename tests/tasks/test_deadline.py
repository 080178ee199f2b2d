import asyncio
import sys
from contextlib import suppress

import pytest

from chankit import Cancelled, Channel, Group, asleep, deadline, shielded, sleep
from chankit._core.caller import current_strand
from tests.channels.waits import (
    ASYNC_RECEIVES,
    BLOCKING_RECEIVES,
    as_the_wait_expires,
    each,
    entries,
)
from tests.core.test_interruption import at_every_point, ctrl_c, interrupted_at
from tests.support import until


@each("receive", BLOCKING_RECEIVES)
def test_it_ends_a_threads_wait(receive):
    channel = Channel()
    with pytest.raises(TimeoutError, match=r"deadline of 0\.001 s"), deadline(0.001):
        receive(channel)
    assert entries(channel) == 0
    sleep(0)


@each("wait", ASYNC_RECEIVES | {"foreign": lambda channel: asyncio.Event().wait()})
async def test_it_ends_any_await_and_leaves_no_request_behind(wait):
    with pytest.raises(TimeoutError), deadline(0.001):
        await wait(Channel())
    assert asyncio.current_task().cancelling() == 0
    await asyncio.sleep(0)


def test_a_block_that_reaches_its_end_has_succeeded():
    channel = Channel(1)
    channel.send("item")
    with deadline(None), deadline(0.001):
        with shielded():
            item = channel.recv()
        until(current_strand().is_cancelled)
    assert item == "item"
    sleep(0)


def test_an_item_that_came_first_is_kept():
    def deliver_and_expire():
        channel.send("item")
        limit._scope.cancel()

    channel, limit = Channel(), deadline(60)
    with as_the_wait_expires(deliver_and_expire), limit:
        item = channel.recv()
    assert item == "item"


async def test_an_item_that_came_first_is_kept_in_a_coroutine():
    channel, limit = Channel(), deadline(60)
    asyncio.get_running_loop().call_soon(lambda: channel.send("item") or limit._scope.cancel())
    with limit:
        item = await channel.arecv()
    await asyncio.sleep(0)
    assert (item, asyncio.current_task().cancelling()) == ("item", 0)


def test_a_passed_deadline_takes_nothing_and_says_how_many_were_sent():
    channel = Channel(2)
    with pytest.raises(TimeoutError) as raised, deadline(0.05):
        channel.send_many(range(5))
    assert raised.value.sent == len(channel)
    channel.send_many(range(2 - len(channel)))
    with pytest.raises(TimeoutError), deadline(0):
        channel.recv()
    assert len(channel) == 2


class NotFound(Exception):
    def __len__(self):  # an exception may be false
        return 0


@pytest.mark.parametrize("seconds", [None, 0, 60])
async def test_the_blocks_own_exception_comes_out_as_itself(seconds):
    with pytest.raises(NotFound), deadline(seconds):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        raise NotFound
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("inner", [0, 60])
@each("wait", {"ours": asleep, "foreign": asyncio.sleep})
async def test_an_outer_deadline_passes_an_inner_one(inner, wait):
    with pytest.raises(TimeoutError, match=r"0\.0 s"), deadline(0):
        with suppress(TimeoutError), deadline(inner):
            await wait(60)
        pytest.fail("the inner one took it for its own")
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("seconds", [0, 0.001])
@each("limit", {"deadline": deadline, "group": lambda seconds: Group(timeout=seconds)})
async def test_a_time_limit_ends_clean_up_code_that_awaits(limit, seconds):
    async with asyncio.timeout(10), Group() as group:
        group.cancel()
        try:
            await asyncio.Event().wait()
        finally:
            with limit(seconds):
                await asyncio.Event().wait()
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("by_asyncio", [False, True])
async def test_an_outer_cancellation_outlives_the_blocks_own_exception(by_asyncio):
    async def work():
        with deadline(None if by_asyncio else 0):
            with suppress(ConnectionError), deadline(0):
                if by_asyncio:
                    task.cancel()
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    raise ConnectionError from None
            await asyncio.Event().wait()

    task = asyncio.create_task(work())
    assert (await asyncio.wait([task], timeout=10))[0]
    assert task.cancelled() if by_asyncio else isinstance(task.exception(), TimeoutError)


def test_a_groups_cancellation_is_no_timeout():
    with Group() as group, pytest.raises(Cancelled), deadline(0):
        group.cancel()
        sleep(60)


async def test_asyncios_cancellation_is_no_timeout():
    async def wait():
        with deadline(0):
            asyncio.get_running_loop().call_soon(task.cancel)
            await asyncio.sleep(60)

    task = asyncio.create_task(wait())
    await asyncio.wait([task])
    assert task.cancelled()


async def test_it_reaches_the_tasks_of_groups_inside():
    with pytest.raises(TimeoutError), deadline(0.001):
        async with Group() as ours, asyncio.TaskGroup() as theirs:
            tasks = ours.go(sleep, 60), theirs.create_task(asyncio.sleep(60))
    assert [task.cancelled() for task in tasks] == [True, True]


def test_ctrl_c_never_leaves_the_thread_under_it():
    def scenario(point):
        limit = deadline(0)
        with suppress(KeyboardInterrupt), interrupted_at(point, interrupt) as struck, limit:
            pass
        assert current_strand().scope is None
        return struck

    def interrupt():
        if sys._getframe(2).f_code is not deadline.__exit__.__code__:  # Python cannot guard that
            ctrl_c()

    at_every_point(scenario)


def test_misuse():
    with pytest.raises(TypeError, match="seconds must be a number"):
        deadline("1")
    with pytest.raises(ValueError, match="NaN"):
        deadline(float("nan"))
    with (limit := deadline(60)):
        pass
    with pytest.raises(RuntimeError, match="only once"), limit:
        pass
