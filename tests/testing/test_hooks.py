"""Each private part of asyncio and Hypothesis that the kit uses, named by the test that fails."""

from collections import deque

import pytest
from hypothesis import given, settings

from chankit.testing.asyncio_hooks import OpenLoop, failed_unnoticed, task_behind
from chankit.testing.hypothesis_hooks import Strategy


@pytest.fixture
def loop():
    loop = OpenLoop()
    yield loop
    loop.close()


def run_once(loop):
    loop.call_soon(loop.stop)
    loop.run_forever()


def test_asyncio_BaseEventLoop_ready_and_Handle_callback(loop):
    class Ready(deque):
        def popleft(self):
            owners.append(task_behind(self[0]))
            return super().popleft()

    async def nothing():
        pass

    owners = []
    loop.queue_callbacks_in(Ready())
    assert not loop.has_callbacks()
    task = loop.create_task(nothing())
    assert loop.has_callbacks()
    run_once(loop)
    assert owners == [task, None]


def test_asyncio_BaseEventLoop_scheduled(loop):
    assert loop.next_timer() == float("inf")
    loop.call_at(9e9, print)
    loop.call_at(8e9, print)
    assert loop.next_timer() == 8e9


def test_asyncio_BaseEventLoop_stopping(loop):
    assert not loop.is_stopping()
    loop.stop()
    assert loop.is_stopping()


def test_asyncio_BaseEventLoop_clock_resolution(loop):
    due = []
    loop.time = lambda: 1e12
    loop.call_at(1e12, due.append, True)
    loop.make_timers_exact()
    run_once(loop)
    assert due


def test_asyncio_BaseEventLoop_write_to_self(loop):
    posts = []
    loop.posted = lambda: posts.append(True)
    loop.call_soon_threadsafe(print)
    assert posts


def test_asyncio_Task_log_traceback(loop):
    async def fail():
        raise KeyError

    task = loop.create_task(fail())
    run_once(loop)
    assert failed_unnoticed(task)
    task.exception()
    assert not failed_unnoticed(task)


class Examples(Strategy):
    def draw_from(self, example):
        return example


def test_hypothesis_SearchStrategy_do_draw_and_ConjectureData_frozen():
    @settings(max_examples=1)
    @given(Examples())
    def test(example):
        seen.append((example, example.is_over()))

    seen = []
    test()
    assert [(during, example.is_over()) for example, during in seen] == [(False, True)]


@settings(max_examples=10)
@given(Examples())
def test_hypothesis_ConjectureData_draw_integer_and_draw_boolean_with_forced(example):
    assert 0 <= example.integer(99) <= 99
    assert example.integer(99, forced=42) == 42
    assert example.boolean(0.01, forced=True) is True
