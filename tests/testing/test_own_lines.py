"""Chankit's own Python parts keep their promises when threads switch between any two lines."""

import concurrent.futures
from contextlib import suppress

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from chankit import Batcher, Broadcast, Channel, Group, deadline, go, sleep
from chankit.gpu.pool import size_class
from chankit.testing import checked_device, schedules
from tests.testing import test_chankit_itself as promises
from tests.testing.test_chankit_itself import Boom, buffers, counts, kinds, seconds, workers

TASKS = ["chankit.tasks", "chankit._core"]
OF_TASKS = schedules(lines=TASKS)
OF_PIPELINES = schedules(lines=[*TASKS, "chankit.pipeline"], max_steps=10**6)
flags = st.booleans()
plans = st.lists(st.tuples(st.sampled_from(["thread", "coroutine"]), seconds, flags), max_size=3)


def promise(name):
    return getattr(promises, f"test_{name}").hypothesis.inner_test


def a_batcher_answers_or_refuses_each_request(schedule, workers, is_async, fails, cancels):
    def double(numbers):
        served.extend(numbers)
        return [2 * number for number in numbers]

    async def adouble(numbers):
        return double(numbers)

    def ask(batcher, number):
        with suppress(RuntimeError):  # it has stopped
            replies[number] = reply = batcher.submit(number)
            if cancels and number == 0 and reply.cancel():
                assert number not in served

    def main():
        fn = adouble if is_async else double
        with (
            Group() as group,
            suppress(Boom),
            Batcher(fn, 2, workers=workers, capacity=1) as batcher,
        ):
            for number in range(3):
                group.go(ask, batcher, number)
            sleep(1)
            if fails:
                raise Boom
        assert not concurrent.futures.wait(replies.values(), timeout=0).not_done
        assert len(set(served)) == len(served)
        for number, reply in replies.items():
            assert (fails or cancels) if reply.cancelled() else reply.result() == 2 * number

    served, replies = [], {}
    schedule.run(main)


def a_group_runs_or_refuses_a_task_from_another_thread(schedule, cancels):
    def join_in(group):
        with suppress(RuntimeError):  # it is over
            return group.go(ran.append, True)

    def main():
        with Group(cancel_on_exit=cancels) as group:
            outsider = go(join_in, group)
            group.go(Channel().recv if cancels else bool)
        ran_by_then = list(ran)
        task = outsider.result()
        assert ran_by_then == ran == ([] if task is None else [True])

    ran = []
    schedule.run(main)


def subscribers_get_one_order_and_the_close(schedule, capacity, hurries):
    def listen():
        heard = []
        with news.subscribe(capacity) as feed, suppress(TimeoutError), deadline(hurries or None):
            for item in feed:
                heard.append(item)
        return heard

    def main():
        with Group() as listeners:
            late = [listeners.go(listen) for _ in range(2)]
            with news, Group(limit=2) as senders:
                for number in range(3):
                    senders.go(news.send, number)
        return [task.result() for task in late]

    news = Broadcast(replay=3)
    short, long = sorted(schedule.run(main), key=len)
    assert short == long[: len(short)] and len(set(long)) == len(long)
    assert (hurries or len(short) == 3) and news.subscribers == 0


def the_pool_lends_no_block_twice_and_counts_them_all(schedule, sizes, trims):
    def use(nbytes):
        for _ in range(2):
            memory = pool.take(nbytes, None)
            assert id(memory.allocation) not in lent
            lent.add(id(memory.allocation))
            sleep(0)
            lent.remove(id(memory.allocation))
            del memory

    def main():
        with Group() as group:
            for nbytes in sizes:
                group.go(use, nbytes)
            if trims:
                group.go(device.trim)

    device = checked_device()
    pool, lent = device._engine.memory, set()
    pool.limit = 1024
    schedule.run(main)
    pool.tidy()
    assert pool.in_use == 0 and pool.reserved == pool.cached <= pool.limit
    assert max(sizes) <= pool.peak <= sum(map(size_class, sizes))
    device.trim()
    assert pool.reserved == pool.cached == 0


CASES = [
    (
        promise("no_item_is_lost_or_doubled_by_timeouts_cancellation_or_close"),
        [OF_TASKS, promises.capacities, promises.timeouts, kinds, kinds, seconds, flags],
    ),
    (promise("a_cancelled_task_ends_one_way_and_cleans_up"), [OF_TASKS, kinds, seconds]),
    (
        promise("a_group_waits_for_all_and_loses_no_failure"),
        [OF_TASKS, plans, st.sampled_from([None, 0, 2]), flags],
    ),
    (
        promise("the_outer_of_two_timeouts_is_not_swallowed_by_the_inner"),
        [OF_TASKS, seconds, seconds],
    ),
    (a_group_runs_or_refuses_a_task_from_another_thread, [OF_TASKS, flags]),
    (
        promise("a_pipeline_delivers_each_item_once"),
        [OF_PIPELINES, counts, workers, buffers, flags, flags],
    ),
    (
        promise("a_failure_comes_after_the_items_before_it"),
        [OF_PIPELINES, counts, workers, buffers, flags],
    ),
    (
        promise("leaving_early_accounts_for_every_item"),
        [OF_PIPELINES, counts, workers, flags, flags],
    ),
    (promise("branches_and_merges_lose_nothing"), [OF_PIPELINES, st.integers(0, 3), flags]),
    (
        a_batcher_answers_or_refuses_each_request,
        [OF_PIPELINES, st.integers(1, 2), flags, flags, flags],
    ),
    (
        subscribers_get_one_order_and_the_close,
        [schedules(lines=[*TASKS, "chankit.channels"]), st.integers(1, 2), st.integers(0, 1)],
    ),
    (
        the_pool_lends_no_block_twice_and_counts_them_all,
        [
            schedules(lines=["chankit.gpu.pool"]),
            st.lists(st.sampled_from([100, 512, 1000]), min_size=2, max_size=3),
            flags,
        ],
    ),
]


@pytest.mark.parametrize("examples", [4, pytest.param(300, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("check", "arguments"), CASES, ids=[check.__name__ for check, _ in CASES])
def test_under_lines(check, arguments, examples):
    @settings(max_examples=examples, phases=[Phase.generate])  # shrinking would take minutes
    @given(st.tuples(*arguments))
    def test(drawn):
        check(*drawn)

    test()
