"""Broadcasts, deadlines, limits and asyncio's futures under the kit."""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chankit import (
    Broadcast,
    Channel,
    Group,
    Received,
    aselect,
    asleep,
    deadline,
    go,
    now,
    select,
    sleep,
)
from chankit.testing import Deadlock, Schedule, explore, schedules


def results(main, **options):
    explored = list(explore(main, **options))
    assert [each.error for each in explored if each.error] == []
    return {each.result for each in explored}


def test_subscribers_agree_on_every_order_that_senders_can_give():
    def main():
        news = Broadcast()
        first, second = news.subscribe(1), news.subscribe(2)
        with Group() as group:
            group.go(news.send, "a")
            group.go(news.asend, "b")
            return first.recv() + first.recv(), second.recv() + second.recv()

    assert results(main, preemptions=1) == {("ab", "ab"), ("ba", "ba")}


def test_a_late_subscriber_gets_the_replay_and_all_that_follows():
    def publish(news):
        with news:
            for letter in "abc":
                news.send(letter)

    def main():
        news = Broadcast(replay=1)
        with Group() as group:
            group.go(publish, news)
            return "".join(news.subscribe(1))

    assert results(main, preemptions=2) == {"abc", "bc", "c"}


def test_a_subscriber_that_never_reads_is_a_deadlock_until_it_leaves():
    def main(leaves):
        news = Broadcast(name="news")
        feed = news.subscribe(1)
        with Group() as group:
            group.go(news.send_many, "abc")
            if leaves:
                del feed
        return news.subscribers

    with pytest.raises(Deadlock, match="send on broadcast 'news'"):
        Schedule().run(main, False)
    assert results(lambda: main(True), preemptions=1) == {0}


@pytest.mark.parametrize("in_a_coroutine", [False, True])
def test_a_deadline_that_races_a_send_never_drops_the_item(in_a_coroutine):
    def receive(channel):
        with suppress(TimeoutError), deadline(1):
            return channel.recv()

    async def areceive(channel):
        with suppress(TimeoutError), deadline(1):
            return await channel.arecv()

    def main():
        channel = Channel(1)
        with Group() as group:
            receiver = group.go(areceive if in_a_coroutine else receive, channel)
            sleep(1)
            channel.send("item")
        return receiver.result(), len(channel)

    assert results(main, preemptions=2) == {("item", 0), (None, 1)}


def test_a_deadline_keeps_virtual_time_in_any_await():
    async def main():
        with pytest.raises(TimeoutError), deadline(3600):
            await asyncio.Event().wait()
        return now()

    assert Schedule().run(main) == 3600


@given(schedules(), st.integers(1, 2), st.lists(st.booleans(), max_size=4), st.integers(0, 4))
def test_a_limit_holds_whichever_task_is_cancelled(schedule, limit, kinds, victim):
    def main():
        running, begun = set(), []

        def begin(number):
            running.add(number), begun.append(number)
            assert len(running) <= limit

        def work(number):
            begin(number)
            try:
                sleep(1)
            finally:
                running.remove(number)

        async def awork(number):
            begin(number)
            try:
                await asleep(1)
            finally:
                running.remove(number)

        with Group(limit=limit) as group:
            tasks = [group.go(awork if kind else work, n) for n, kind in enumerate(kinds)]
            for task in tasks[victim : victim + 1]:
                task.cancel()
        assert set(begun) | {victim} == set(range(len(kinds))) | {victim}
        assert limit > 1 or begun == sorted(begun)

    schedule.run(main)


@given(schedules(eager_timers=False))
def test_asyncios_futures_and_our_tasks_wait_for_each_other_in_virtual_time(schedule):
    async def main():
        theirs = asyncio.create_task(asyncio.sleep(60))
        ours = go(select, theirs)
        assert await aselect(Channel(), theirs, timeout=90) == Received(1, theirs)
        assert await asyncio.wait([ours]) == ({ours}, set())
        return ours.result() == Received(0, theirs), now()

    assert schedule.run(main) == (True, 60)


def test_a_future_that_nobody_will_finish_is_a_deadlock():
    async def main():
        await aselect(asyncio.get_running_loop().create_future())

    with pytest.raises(Deadlock, match="an asyncio future"):
        Schedule().run(main)
