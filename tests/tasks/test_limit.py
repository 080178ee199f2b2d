import asyncio
import contextvars
import os
import threading
from unittest import mock

import pytest

from chankit import Channel, Group, dump, sleep
from chankit._core.runtime import Runtime
from tests.channels.waits import waiting
from tests.support import calls_made_by, until


def test_queued_tasks_hold_no_thread_and_start_in_order():
    gate, started = Channel(), []

    def work(number):
        started.append(number)
        gate.recv()

    threads = set(threading.enumerate())
    with Group(limit=2) as group:
        tasks = [group.go(work, number) for number in range(50)]
        until(lambda: waiting(gate) == 2)
        assert len(set(threading.enumerate()) - threads) == 2
        assert [task.running() for task in tasks] == [True] * 2 + [False] * 48
        assert repr(tasks[2]) == "<Task 'work', queued>"
        for count in range(3, 51):
            gate.send(None)
            until(lambda count=count: len(started) >= count)
            assert len(started) == count
        gate.send_many([None, None])
    assert started[2:] == list(range(2, 50))


async def test_threads_and_coroutines_share_it_and_keep_their_loop_and_context():
    variable, loop = contextvars.ContextVar("variable"), asyncio.get_running_loop()
    seen = []

    async def note():
        assert asyncio.get_running_loop() is loop
        seen.append(variable.get())

    async with Group(limit=1) as group:
        for number in range(20):
            variable.set(number)
            group.go(note if number % 3 else lambda: seen.append(variable.get()))
    assert seen == list(range(20))


def test_a_cancelled_queued_task_ends_at_once_and_frees_no_place():
    gate, ran = Channel(), []
    with Group(limit=1) as group:
        _, second, third = group.go(gate.recv), group.go(ran.append, 2), group.go(ran.append, 3)
        assert second.cancel()
        assert second.cancelled()
        assert not (third.running() or third.done())
        gate.send(None)
    assert ran == [3]


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_cancelling_the_group_ends_its_queue_while_a_task_still_runs(inside_a_step):
    stubborn, ran = threading.Event(), []
    with Group(limit=1) as group:
        group.go(stubborn.wait, 30)
        queued = [group.go(ran.append, number) for number in range(3)]
        if inside_a_step:  # as a signal handler might
            group._roster.over.run(group.cancel)
        else:
            group.cancel()
        queued.append(group.go(ran.append, "late"))
        until(lambda: all(task.cancelled() for task in queued))
        stubborn.set()
    assert ran == []


def test_nothing_queued_runs_after_a_failure():
    gate, ran = Channel(), []
    with pytest.raises(ExceptionGroup), Group(limit=1) as group:
        group.go(lambda: 1 / gate.recv())
        queued = [group.go(ran.append, number) for number in range(2000)]
        gate.send(0)
    assert ran == []
    assert all(task.cancelled() for task in queued)


def test_a_queued_task_that_cannot_start_fails_the_group():
    gate = Channel()
    refusal = mock.patch.object(Runtime, "start_thread", side_effect=RuntimeError("no threads"))
    with pytest.raises(ExceptionGroup) as raised, Group(limit=1) as group:
        _, second, third = group.go(gate.recv), group.go(int), group.go(int)
        with refusal:
            gate.send(None)
            until(third.done)
    assert raised.value.exceptions == (second.exception(),)
    assert third.cancelled()


def test_a_queued_process_starts_late_and_outlives_the_thread_that_started_it():
    gate = Channel()
    with Group(limit=1) as group:
        group.go(gate.recv)
        task = group.spawn(os.getpid)
        assert task.pid is None
        gate.send(None)
    assert task.result() == task.pid != os.getpid()


def test_cancelling_costs_the_same_for_each_queued_task():
    def cost(count):
        with Group(limit=1) as group:
            group.go(sleep, 60)
            for _ in range(count):
                group.go(int)
            return calls_made_by(group.cancel) / count

    assert cost(1000) < 1.2 * cost(100)


def test_the_dump_of_a_waiting_group_names_its_tasks():
    outside, expected = threading.Event(), "group ('wait', 2 of 'int' queued) at " + __file__

    def look():
        try:
            until(lambda: expected in dump())
        finally:
            outside.set()

    with Group() as outer, Group(limit=1) as group:
        group.go(outside.wait), group.go(int), group.go(int)
        outer.go(look)


@pytest.mark.parametrize(("limit", "kind"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_limits(limit, kind):
    with pytest.raises(kind, match="limit must be"):
        Group(limit=limit)
