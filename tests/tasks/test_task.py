import asyncio
import concurrent.futures
import contextvars
import functools
import threading

import pytest

from chankit import Cancelled, Channel, Group, Task, asleep, dump, go, now, select, shielded, sleep
from tests.channels.waits import each_receive, each_send, entries, park, waiting
from tests.support import auntil, until


async def current_loop():
    return asyncio.get_running_loop()


def test_a_task_is_a_future():
    task = go(dict, fn=1)
    assert isinstance(task, concurrent.futures.Future) and isinstance(task, Task)
    assert concurrent.futures.wait([task]).done == {task}
    assert task.result() == {"fn": 1} and not task.cancel() and not task.cancelled()


@each_receive
def test_cancel_ends_a_parked_receive(receive):
    channel = Channel()
    task = park(receive, channel)
    with pytest.raises(TimeoutError):
        task.result(timeout=0)
    assert task.running() and task.cancel()
    assert concurrent.futures.wait([task]).done == {task}
    assert task.cancelled() and entries(channel) == 0
    with pytest.raises(concurrent.futures.CancelledError):
        task.result()


@each_send
def test_cancellation_beats_a_ready_send(send):
    channel = Channel(1)
    with Group() as group:
        group.cancel()
        send(channel, "item")
        pytest.fail("the send was not cancelled")
    assert len(channel) == 0


def test_cancellation_repeats_except_under_a_shield():
    log = Channel(9)

    def worker(channel):
        try:
            channel.recv()
        except Cancelled:
            with pytest.raises(Cancelled):
                sleep(0)
            with shielded():
                sleep(0.001)
                log.send("cleaned up")
            with pytest.raises(Cancelled):
                log.send("not sent")
            return "caught"

    task = park(worker, Channel())
    task.cancel()
    assert task.result() == "caught" and not task.cancelled()
    assert log.recv_many(9) == ["cleaned up"]


def test_cancelling_a_waiter_spares_the_task():
    channel = Channel()
    task = park(Channel.recv, channel)

    async def wait():
        await task

    for waiter in go(task.result), go(wait):
        until(lambda: task._latch().waiting)
        waiter.cancel()
        until(waiter.cancelled)
    channel.send("item")
    assert task.result() == "item"


def test_a_bare_failure_is_printed_and_kept(capsys):
    until((task := go(int, "x")).done)
    assert isinstance(task.exception(), ValueError)
    assert "task 'int'" in capsys.readouterr().err


def fail_once_waited_for(call):
    until(lambda: f"{call} on task 'fail_once_waited_for'" in dump())
    raise OSError


async def awaited(task):
    return await task


@pytest.mark.parametrize(
    "wait", [Task.result, Task.exception, lambda task: asyncio.run(awaited(task))]
)
def test_a_bare_failure_goes_only_to_a_caller_who_is_waiting(wait, capsys):
    try:
        failure = wait(go(fail_once_waited_for, "wait"))
    except OSError as raised:
        failure = raised
    assert isinstance(failure, OSError)
    assert capsys.readouterr().err == ""


def test_a_select_is_not_waiting_for_the_failure(capsys):
    select(go(fail_once_waited_for, "select"))
    assert "OSError" in capsys.readouterr().err


async def test_a_failure_is_printed_if_its_caller_gives_up_at_the_last_moment(capsys):
    gate = Channel()
    task = go(lambda: 1 / gate.recv())
    caller = asyncio.create_task(awaited(task))
    await asyncio.sleep(0)
    gate.send(0)
    until(task.done)
    assert capsys.readouterr().err == ""
    caller.cancel()
    await asyncio.wait([caller])
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


async def test_asyncio_wait_takes_tasks():
    gate = Channel()
    tasks = {go(gate.recv), go(gate.arecv), asyncio.create_task(gate.arecv())}
    assert await asyncio.wait(tasks, timeout=0) == (set(), tasks)
    assert not any(task._done_callbacks for task in tasks if isinstance(task, Task))
    for left in 2, 1, 0:
        go(gate.send, None)
        done, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert (len(done), len(tasks)) == (1, left)
    until((finished := go(int)).done)
    assert await asyncio.wait([finished]) == ({finished}, set())


def test_a_bare_task_inherits_context_but_no_cancellation():
    variable = contextvars.ContextVar("variable")
    variable.set("inherited")
    with Group() as group:
        group.cancel()
        task = go(lambda: (sleep(0.001), variable.get())[1])
    assert task.result() == "inherited"


def test_coroutines_without_a_loop_share_one():
    class Callable:
        async def __call__(self):
            return await current_loop()

    shared = go(current_loop).result()
    threads = set(threading.enumerate())
    tasks = [go(fn) for fn in [current_loop, functools.partial(current_loop), Callable()] * 300]
    assert {task.result() for task in tasks} == {shared}
    assert set(threading.enumerate()) <= threads


async def test_coroutines_run_on_the_callers_loop_and_any_task_can_be_awaited():
    assert await go(current_loop) is asyncio.get_running_loop()
    assert await asyncio.gather(go(abs, -1), go(abs, -2)) == [1, 2]


async def test_cancel_ends_a_foreign_await_once_but_not_under_a_shield():
    gate, log = Channel(), []

    async def worker():
        with shielded():
            await asyncio.ensure_future(gate.arecv())
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.001)
            log.append("cleaned up")

    task = go(worker)
    await auntil(lambda: waiting(gate))
    task.cancel()
    for _ in range(5):
        await asyncio.sleep(0)
    gate.send(None, timeout=0)
    await auntil(task.done)
    assert task.cancelled() and log == ["cleaned up"]


async def test_a_cancellation_that_lost_to_a_delivery_ends_the_next_await():
    channel, received = Channel(), []

    async def worker():
        received.append(await channel.arecv())
        await asyncio.Event().wait()

    task = go(worker)
    await auntil(lambda: waiting(channel))
    channel.send("item", timeout=0)
    task.cancel()
    await auntil(task.done)
    assert task.cancelled() and received == ["item"]


def test_tasks_end_as_cancelled_with_their_loop():
    async def main():
        started = go(Channel().arecv)
        await asyncio.sleep(0)
        return started, go(Channel().arecv)

    assert [task.cancelled() for task in asyncio.run(main())] == [True, True]


def test_mistakes_with_coroutines_are_named(capsys):
    with pytest.raises(TypeError, match=r"go\(fn, x\)"):
        go(current_loop())
    with pytest.raises(TypeError, match="async function"):
        go(lambda: current_loop()).result()


def test_sleep():
    start = now()
    sleep(0.005)
    asyncio.run(asleep(0.005))
    sleep(-1)
    assert now() - start >= 0.0099
    with pytest.raises(ValueError, match="seconds"):
        sleep(float("nan"))


async def test_blocking_on_a_coroutine_of_the_callers_own_loop_is_refused():
    task = go(asleep, 0)
    with pytest.raises(RuntimeError, match="await it"):
        task.result()
    await task


def test_no_coroutine_can_stop_the_shared_loop():
    async def stop():
        asyncio.get_running_loop().stop()

    async def interrupt():
        raise KeyboardInterrupt

    for culprit in stop, interrupt:
        go(culprit).exception(timeout=10)
        assert go(asleep, 0.001).result(timeout=10) is None
