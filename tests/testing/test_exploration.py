"""`explore` against programs whose outcomes can be counted by hand."""

import asyncio
import itertools
import threading

import pytest

from chankit import Channel, Group, after, asleep, go, select, sleep
from chankit.testing import (
    Deadlock,
    Stuck,
    TooManySchedules,
    TooManySteps,
    Unrepeatable,
    explore,
)
from tests.testing.support import outcomes


def two_writers():
    log = Channel(4)

    def write(word):
        for letter in word:
            log.send(letter)

    with Group() as group:
        group.go(write, "ab")
        group.go(write, "12")
    return "".join(log.recv_many(4))


@pytest.mark.parametrize(
    ("preemptions", "expected"),
    [
        (0, {"ab12", "12ab"}),
        (1, {"ab12", "12ab", "a12b", "1ab2"}),
        (2, {"ab12", "12ab", "a12b", "1ab2", "a1b2", "1a2b"}),
    ],
)
def test_each_preemption_adds_exactly_its_interleavings(preemptions, expected):
    assert outcomes(two_writers, preemptions=preemptions) == expected


def test_each_schedule_is_distinct_and_replays():
    explored = explore(two_writers)
    assert len({repr(schedule) for _, _, schedule in explored}) == len(explored)
    for result, _, schedule in explored:
        assert schedule.run(two_writers) == result


def test_a_lone_task_has_one_schedule():
    assert [each.result for each in explore(lambda n: Channel(1).send(n) or n, 7)] == [7]


def test_a_selects_choice_is_free():
    def main():
        channels = [Channel(1) for _ in range(3)]
        for channel in channels:
            channel.send(None)
        return tuple(select(*channels).key for _ in channels)

    results = [each.result for each in explore(main, preemptions=0)]
    assert sorted(results) == list(itertools.permutations(range(3)))


def by_timeout(reply):
    return select(reply, timeout=1).key == 0


def by_timer(reply):
    return select(reply, after(1)).key == 0


def by_group(reply):
    try:
        with Group(timeout=1):
            return reply.recv()
    except TimeoutError:
        return False


def by_asyncio(reply):
    async def main():
        try:
            async with asyncio.timeout(1):
                return await reply.arecv()
        except TimeoutError:
            return False

    return asyncio.run(main())


@pytest.mark.parametrize("answered", [by_timeout, by_timer, by_group, by_asyncio])
def test_an_early_timer_costs_one_preemption(answered):
    def main():
        reply = Channel(1)
        go(reply.send, True)
        return answered(reply)

    assert outcomes(main, preemptions=0) == {True}
    assert outcomes(main, preemptions=1) == {True, False}
    assert outcomes(main, eager_timers=False) == {True}


@pytest.mark.parametrize("answered", [by_timeout, by_timer, by_group])
def test_timers_that_are_due_together_fire_in_either_order(answered):
    def main():
        reply = Channel(1)
        go(lambda: (sleep(1), reply.send(True)))
        return answered(reply)

    assert outcomes(main, preemptions=1, eager_timers=False) == {True, False}


def test_a_timer_that_nobody_waits_for_can_be_found_due():
    assert outcomes(lambda: after(1).can_recv()) == {True, False}
    assert outcomes(lambda: after(1).can_recv(), eager_timers=False) == {False}


@pytest.mark.parametrize(("suspends", "expected"), [(False, {2}), (True, {1, 2})])
def test_one_loops_coroutines_switch_only_where_they_suspend(suspends, expected):
    async def main():
        noise, count = Channel(2), 0

        async def add():
            nonlocal count
            seen = count
            await noise.asend(None)
            if suspends:
                await asleep(0)
            count = seen + 1

        async with Group() as group:
            group.go(add)
            group.go(add)
        return count

    assert outcomes(main) == expected


def test_asyncios_tasks_keep_their_order_and_those_of_go_do_not():
    async def main(start):
        log = []

        async def write(letter):
            log.append(letter)

        for task in [start(write, letter) for letter in "ab"]:
            await task
        return "".join(log)

    assert outcomes(main, lambda fn, letter: asyncio.create_task(fn(letter))) == {"ab"}
    assert outcomes(main, go) == {"ab", "ba"}


def test_failures_are_returned():
    def main():
        reply = Channel()
        go(reply.send, 1)
        return select(reply, timeout=0).key

    assert outcomes(main) == {0, Deadlock}


def test_an_endless_loop_is_one_failure():
    def spin():
        while True:
            sleep(0)

    assert outcomes(lambda: (go(spin), spin()), max_steps=100) == {TooManySteps}


def test_the_limit_is_an_error_exactly_when_it_is_passed():
    count = len(explore(two_writers, preemptions=1))
    assert len(explore(two_writers, preemptions=1, limit=count)) == count
    with pytest.raises(TooManySchedules, match=f"limit={count - 1} ") as too_many:
        explore(two_writers, preemptions=1, limit=count - 1)
    assert too_many.value.explored[0].result == "ab12"


def test_code_that_does_not_repeat_itself():
    runs = itertools.count()

    def main():
        go(sleep, 0)
        if next(runs):
            Channel().close()
        else:
            sleep(0)

    with pytest.raises(Unrepeatable, match=r"came to sleep at .* next to close at"):
        explore(main)


def test_being_stuck_ends_the_exploration():
    gate = threading.Event()
    with pytest.raises(Stuck):
        explore(gate.wait, 0.5, stuck_after=0.1)
