import asyncio

import pytest

from chankit import Channel, Received, TimedOut, aselect, dump, go, select
from tests.support import auntil


@pytest.mark.parametrize("end", ["set_result", "set_exception", "cancel"])
async def test_a_future_is_ready_however_it_ends(end):
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    assert await aselect(future, timeout=0) == TimedOut()
    loop.call_soon(getattr(future, end), OSError())
    assert await aselect(Channel(), future) == Received(1, future)
    assert future.cancelled() or (future.exception() is None) == (end == "set_result")


async def test_a_future_is_ready_before_its_callbacks_have_run():
    future = asyncio.get_running_loop().create_future()
    assert select(future, timeout=0) == TimedOut()
    future.set_result(1)
    assert select(future, timeout=0) == Received(0, future)


async def test_a_thread_may_select_on_a_task():
    event = asyncio.Event()
    task = asyncio.create_task(event.wait(), name="waiter")
    selector = go(select, task)
    await auntil(lambda: "select on asyncio task 'waiter'" in dump())
    event.set()
    assert await selector == Received(0, task)


async def test_selects_spare_the_task_and_leave_one_callback_in_all():
    task = asyncio.create_task(asyncio.Event().wait())
    for _ in range(5):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await aselect(task)
    assert len(task._callbacks) == 1
    assert task.cancel()


async def test_a_bare_coroutine_is_refused_with_advice():
    coroutine = asyncio.sleep(0)
    with pytest.raises(TypeError, match="make a task of it"):
        await aselect(coroutine)
    await coroutine
