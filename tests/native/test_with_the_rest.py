"""Compiled channels in pipelines, and in the testing kit."""

import asyncio
import random

import pytest
from hypothesis import given

from chankit import Channel, Group, Pipeline, Received, go, select
from chankit.testing import Deadlock, Schedule, explore, schedules
from tests.channels.waits import waiting
from tests.native import stages
from tests.native.stages import compiled, integers
from tests.support import until


@compiled
def running_total(inbox, outbox):
    total = 0
    for item in inbox:
        if item < 0:
            raise ValueError("a negative item")
        total += item
        outbox.send(total)


def test_through_runs_a_compiled_function():
    pipeline = Pipeline(range(100)).through(running_total, of="int64")
    assert list(pipeline) == [n * (n + 1) // 2 for n in range(100)]


def test_its_failure_comes_after_the_items_before_it():
    received = []
    with pytest.raises(ValueError, match="negative"):
        received.extend(Pipeline([1, 2, -1, 4]).through(running_total, of="int64"))
    assert received == [1, 3]


def test_an_earlier_failure_passes_through_it():
    with pytest.raises(ZeroDivisionError):
        list(Pipeline([1, 0]).map(lambda n: 1 // n).through(running_total, of="int64"))


def test_leaving_a_run_stops_it_and_spares_a_native_source():
    source = integers(1, 5)
    with Pipeline(source).through(running_total, of="int64").run() as run:
        assert run.recv() == 5
    assert (source.closed, waiting(source)) == (False, 0)
    stages.send(source, 1, 0.0)


def fan_in():
    numbers, words, received = integers(), Channel(), []

    async def send_two():
        await numbers.asend(1)
        await numbers.asend(2)

    with Group() as group:
        group.go(lambda: asyncio.run(send_two()))
        group.go(words.send, "a")
        while len(received) < 3:
            if isinstance(outcome := select(numbers, words), Received):
                received.append(outcome.value)
    return tuple(received)


@given(schedules())
def test_hypothesis_schedules_its_python_calls(schedule):
    assert schedule.run(fan_in) in {("a", 1, 2), (1, "a", 2), (1, 2, "a")}


def test_explore_finds_every_order():
    results = {explored.result for explored in explore(fan_in, preemptions=1)}
    assert results == {("a", 1, 2), (1, "a", 2), (1, 2, "a")}


def test_time_is_virtual_and_a_hang_is_named():
    with pytest.raises(TimeoutError):
        Schedule(seed=0).run(lambda: integers().recv(timeout=3600))
    with pytest.raises(Deadlock, match="samples"):
        Schedule(seed=0).run(lambda: integers(name="samples").recv())


def test_a_select_locks_each_of_many_channels_once_in_any_order():
    channels = [integers(1) for _ in range(2000)]
    cases = random.Random(0).choices(channels, k=10_000)
    for count in *range(1, 9), len(cases):
        task = go(select, *cases[:count])
        until(lambda count=count: cases[count - 1].stats().waiting_receivers)
        cases[count - 1].send(count)
        assert task.result().value == count
