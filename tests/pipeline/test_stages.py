import asyncio
import collections
import math
import threading

import pytest

from chankit import Channel, Closed, Group, Pipeline, Received, asleep, go, now, select, sleep
from tests.pipeline.helpers import Counted, asame, drain, fails_at, in_virtual_time, same, totals
from tests.support import frequent_switches, until


async def agenerate():
    for item in range(3):
        await asleep(0)
        yield item


def filled():
    channel = Channel(3)
    with channel:
        channel.send_many(range(3))
    return channel.receiver


class Indexed:
    def __getitem__(self, index):
        return range(3)[index]


SOURCES = [
    lambda: [0, 1, 2],
    lambda: range(3),
    lambda: iter(range(3)),
    lambda: Pipeline(range(3)),
    Indexed,
    agenerate,
    filled,
]


@pytest.mark.parametrize("make", SOURCES)
def test_every_kind_of_source(make):
    assert list(Pipeline(make())) == list(Pipeline(make()).map(same)) == [0, 1, 2]
    per_run = Pipeline(make).batch(2)
    assert list(per_run) == list(per_run) == [[0, 1], [2]]


@pytest.mark.parametrize("make", [agenerate, lambda: iter(range(3))])
def test_a_spent_iterator_is_refused_by_every_pipeline_built_on_it(make):
    base = Pipeline(make())
    assert list(base.map(str)) == ["0", "1", "2"]
    with pytest.raises(RuntimeError, match="an earlier run has used"):
        list(base)


def test_a_pipeline_is_not_changed_by_adding_to_it():
    base = Pipeline([None, 1])
    assert list(base.map(str)) == ["None", "1"]
    assert list(base) == [None, 1]
    assert list(Pipeline([]).map(str, workers=3).batch(2)) == []


@pytest.mark.parametrize("capacity", [0, 1, None])
@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("fn", [same, asame])
def test_each_item_once_and_in_order(fn, workers, capacity):
    pipeline = Pipeline(range(300), capacity=capacity).map(fn, workers=workers, capacity=capacity)
    with frequent_switches():
        assert list(pipeline.map(same, capacity=capacity)) == list(range(300))


def test_workers_run_at_once():
    barrier = threading.Barrier(4, timeout=30)
    assert sorted(Pipeline(range(4)).map(lambda _: barrier.wait(), workers=4)) == [0, 1, 2, 3]


@in_virtual_time
def test_unordered_gives_the_first_done():
    def nap(seconds):
        sleep(seconds)
        return seconds

    assert list(Pipeline([3, 1, 2]).map(nap, workers=3, ordered=False)) == [1, 2, 3]
    assert list(Pipeline([3, 1, 2]).map(nap, workers=3)) == [3, 1, 2]


@pytest.mark.parametrize("ordered", [True, False])
@in_virtual_time
def test_read_ahead_is_within_the_stated_bound(ordered):
    source = Counted()
    with (
        Pipeline(source, capacity=3).map(same, workers=4, ordered=ordered, capacity=5).run() as run
    ):
        for _ in range(5):
            run.recv()
        sleep(1)
        assert 5 + 5 < source.taken <= 5 + (3 + 1) + 2 * (4 + 5)


@in_virtual_time
def test_a_slow_item_holds_up_a_bounded_number_behind_it():
    started, gate = [], Channel()

    def work(item):
        started.append(item)
        return gate.recv() if item == 3 else item

    with Pipeline(Counted()).map(work, workers=4, capacity=2).run() as run:
        sleep(1)
        assert [run.recv(timeout=1) for _ in range(3)] == [0, 1, 2]
        sleep(1)
        assert len(started) == 3 + 2 * 4 + 2
        gate.send("slow")
        assert [run.recv() for _ in range(2)] == ["slow", 4]


def test_a_vast_capacity_costs_nothing_until_it_is_used():
    pipeline = Pipeline(range(3), capacity=10**12).map(same, workers=2, capacity=10**12)
    assert list(pipeline) == [0, 1, 2]


def test_an_async_stage_feeds_a_thread_stage_at_capacity_one():
    pipeline = Pipeline(range(200)).map(asame, workers=5, capacity=1).map(same, capacity=1)
    assert list(pipeline) == list(range(200))


async def test_hundreds_in_flight_on_the_callers_loop_with_no_thread():
    barrier, threads = asyncio.Barrier(500), threading.active_count()

    async def meet(item):
        await barrier.wait()
        assert threading.active_count() <= threads
        return item

    assert [x async for x in Pipeline(range(1000)).map(meet, workers=500)] == list(range(1000))


async def test_a_plain_with_in_a_coroutine_runs_async_stages_elsewhere():
    assert list(Pipeline(agenerate).map(asame)) == [0, 1, 2]


def test_a_plain_with_on_the_shared_loop_is_refused():
    async def consume():
        with pytest.raises(RuntimeError, match="async with"):
            list(Pipeline(range(3)).map(asame))

    go(consume).result()


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    ("item", "at", "result"),
    [
        ({"a": 1, None: 2}, None, {"a": 1, None: "2"}),
        ([1, 2], -1, [1, "2"]),
        ((1, 2), 0, ("1", 2)),
        (Pair(1, 2), 1, Pair(1, "2")),
    ],
)
def test_at_works_on_one_entry_of_a_copy(item, at, result):
    before = repr(item)
    (got,) = Pipeline([item]).map(str, at=at)
    assert (got, type(got), repr(item)) == (result, type(result), before)


@pytest.mark.parametrize("workers", [1, 3])
def test_filter_counts_what_it_drops(workers):
    async def odd(item):
        return item % 2

    pipeline = Pipeline(range(10)).filter(odd, workers=workers).filter(lambda x: x > 1)
    with pipeline.run() as run:
        assert list(run) == [3, 5, 7, 9]
    assert totals(run) == (10, 4, 0, 6, 0)


async def arepeat(item):
    for _ in range(item):
        yield item


async def alist(item):
    return [item] * item


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("fn", [lambda x: [x] * x, lambda x: (x for _ in range(x)), arepeat, alist])
def test_flat_map(fn, workers):
    with Pipeline(range(4)).flat_map(fn, workers=workers).run() as run:
        assert list(run) == [1, 2, 2, 3, 3, 3]
    assert (*totals(run), run.stats().added) == (4, 6, 0, 1, 0, 3)


@pytest.mark.parametrize(("workers", "held"), [(1, 1), (2, 3)])
@in_virtual_time
def test_each_yield_waits_for_room_and_the_generator_is_closed(workers, held):
    pieces = Counted()
    with Pipeline([pieces]).flat_map(iter, workers=workers, capacity=4).run() as run:
        for taken in range(1, 4):
            run.recv()
            sleep(1)
            assert pieces.taken == taken + 4 + held
    assert pieces.closed


@pytest.mark.parametrize("wrap", [same, lambda channel: Pipeline(channel).map(asame)])
@in_virtual_time
def test_an_async_flat_map_reads_a_channel_without_blocking_its_loop(wrap):
    async def feed(channel):
        with channel:
            await channel.asend_many("ab")

    async def pieces(_):
        go(feed, channel := Channel())
        return wrap(channel)

    assert list(Pipeline(range(2)).flat_map(pieces)) == list("abab")


def test_drop_last():
    with Pipeline(range(7)).batch(3, drop_last=True, collate=tuple).run() as run:
        assert list(run) == [(0, 1, 2), (3, 4, 5)]
    assert totals(run) == (7, 6, 0, 1, 0)
    assert list(Pipeline(range(3)).batch(2, collate=asame)) == [[0, 1], [2]]


@in_virtual_time
def test_a_batch_timeout_starts_at_its_first_item():
    def feed(channel):
        with channel:
            for item, gap in enumerate([10, 0.75, 0.5, 0.25, 0.25, 5]):
                sleep(gap)
                channel.send(item)

    channel, start = Channel(), now()
    go(feed, channel)
    got = [(batch, now() - start) for batch in Pipeline(channel).batch(3, timeout=1)]
    assert got == [([0, 1], 11), ([2, 3, 4], 11.75), ([5], 16.75)]


@pytest.mark.parametrize(
    ("overflow", "kept", "dropped"),
    [("drop_oldest", [[6, 7, 8], [9]], 6), ("drop_newest", [[0, 1, 2], [3, 4, 5]], 4)],
)
@pytest.mark.parametrize("last", [True, False])
@in_virtual_time
def test_a_full_buffer_drops_and_counts(overflow, kept, dropped, last):
    pipeline = Pipeline(range(10)).batch(3).buffer(2, overflow)
    with (pipeline if last else pipeline.batch(1, collate=lambda b: sleep(1) or b[0])).run() as run:
        sleep(0.5)
        got = list(run)
    delivered = sum(map(len, got))
    assert totals(run) == (10, delivered, 0, 10 - delivered, 0)
    if last:
        assert (got, run.stats().dropped, run.stats()["buffer"].dropped) == (kept, dropped, 2)


def test_merge_keeps_each_inputs_order():
    merged = list(Pipeline.merge(Pipeline(range(100)), Pipeline("abc").batch(1), Pipeline([])))
    assert [x for x in merged if isinstance(x, int)] == list(range(100))
    assert [x for x in merged if isinstance(x, list)] == [["a"], ["b"], ["c"]]


def test_a_failure_passes_a_merge_whose_other_input_is_idle():
    with pytest.raises(ValueError, match="0"):
        list(Pipeline(Channel()).merge(Pipeline([0]).map(fails_at(0))))


def test_broadcast_gives_every_item_to_every_branch():
    pipeline = Pipeline(range(100)).broadcast(lambda p: p.map(str), lambda p: p.batch(100), same)
    got = list(pipeline)
    assert [x for x in got if type(x) is str] == list(map(str, range(100)))
    assert [x for x in got if type(x) is list] == [[x for x in got if type(x) is int]]
    assert len(list(pipeline)) == 201


def test_a_failure_before_a_broadcast_comes_after_every_branchs_items():
    pipeline = Pipeline(range(9)).map(fails_at(2)).broadcast(same, lambda p: p.batch(5))
    items, error = drain(pipeline)
    assert (sorted(items, key=str), type(error)) == ([0, 1, [0, 1]], ValueError)


def take(count):
    def head(inbox, outbox):
        for _ in range(count):
            outbox.send(inbox.recv())

    return head


def test_branches_can_end_early_and_the_last_stops_the_source():
    branches = [
        lambda p: p.through(take(1)),
        lambda p: p.through(take(99)),
        lambda _: Pipeline([-1]),
    ]
    assert sorted(Pipeline(Counted()).broadcast(*branches)) == [-1, 0, *range(99)]


def test_a_branch_cannot_read_its_input_twice():
    with pytest.raises(RuntimeError, match="only once"):
        list(Pipeline(range(3)).broadcast(lambda p: p.merge(p)))


def running_total(inbox, outbox):
    total = 0
    for item in inbox:
        total += item
        outbox.send(total)


async def arunning_total(inbox, outbox):
    total = 0
    with outbox:
        async for item in inbox:
            total += item
            await outbox.asend(total)


@pytest.mark.parametrize("fn", [running_total, arunning_total])
def test_through_passes_items_and_then_a_failure_unchanged(fn):
    assert list(Pipeline(range(4)).through(fn)) == [0, 1, 3, 6]
    items, error = drain(Pipeline(range(9)).map(fails_at(3)).through(fn))
    assert (items, type(error), len(error.__notes__)) == ([0, 1, 3], ValueError, 1)


def test_through_cannot_swallow_a_failure():
    def stubborn(inbox, outbox):
        while isinstance(outcome := select(inbox), Received):
            outbox.send(outcome.value)
        assert isinstance(outcome, Closed)

    items, error = drain(Pipeline(range(9)).map(fails_at(2)).through(stubborn))
    assert (items, type(error)) == ([0, 1], ValueError)


def test_when_through_returns_earlier_stages_stop():
    source = Counted()
    with Pipeline(source).map(same, workers=2).through(take(3)).run() as run:
        assert list(run) == [0, 1, 2]
        until(lambda: source.closed)
    assert totals(run) == (source.taken, 3, 0, 0, source.taken - 3)


def test_through_can_start_tasks_and_fail():
    def fan_out(inbox, outbox):
        with Group() as group:
            group.go(running_total, inbox, outbox)
        outbox.close(KeyError("late"))

    items, error = drain(Pipeline(range(3)).through(fan_out))
    assert (items, type(error)) == ([0, 1, 3], KeyError)
    assert error.__notes__ == ["in pipeline stage 'fan_out'"]


def test_through_checks_its_items():
    errors = Channel(1)
    with Pipeline([1, "x", 2]).through(running_total, of=int).run(errors=errors) as run:
        assert list(run) == [1, 3]
    assert errors.recv()[:2] == ("running_total", "x")


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda p: p.map(same, workers=0), ValueError, "'same': workers must be at least 1"),
        (lambda p: p.map(same, workers=1.5), TypeError, "'same': workers must be a whole"),
        (lambda p: p.map(3), TypeError, "'map': fn must be callable, not a int"),
        (lambda p: p.filter(None, name="f"), TypeError, "'f': fn must be callable"),
        (lambda p: p.flat_map("x"), TypeError, "'flat_map': fn must be callable"),
        (lambda p: p.through(1), TypeError, "'through': fn must be callable"),
        (lambda p: p.through(same, of=3), TypeError, "'same': of must be a type"),
        (lambda p: p.map(same, capacity=-1), ValueError, "'same': capacity must be at least 0"),
        (lambda p: p.map(same, name=1), TypeError, "name must be a string"),
        (lambda p: p.map(same, executor="gpus"), ValueError, "'same': executor must be"),
        (lambda p: p.map(asame, executor="processes"), TypeError, "'asame': an async function"),
        (lambda p: p.batch(0), ValueError, "'batch': size must be at least 1"),
        (lambda p: p.batch(2, timeout=math.nan), ValueError, "'batch': timeout"),
        (lambda p: p.batch(2, collate=1), TypeError, "'batch': collate must be callable"),
        (lambda p: p.buffer(math.inf), TypeError, "'buffer': capacity must be a whole"),
        (lambda p: p.buffer(0, "drop_oldest"), ValueError, "'buffer': overflow"),
        (lambda p: p.to(3), TypeError, "'to 3': give a device"),
        (lambda p: p.merge([1]), TypeError, "'merge': each argument must be a Pipeline"),
        (lambda p: p.broadcast(), ValueError, "'broadcast': it needs at least one"),
        (lambda p: p.broadcast(p), TypeError, "'broadcast': a branch must be callable"),
        (lambda p: p.broadcast(lambda _: None), TypeError, "'broadcast': what a branch returns"),
        (lambda p: p.run(errors=[]), TypeError, "errors must be a channel"),
        (lambda p: Pipeline(3), TypeError, "'source': the source must be an iterable"),
        (lambda p: list(Pipeline(lambda: 3)), TypeError, "'source': the source function must"),
    ],
)
def test_bad_input_names_the_stage_and_the_cause(build, kind, message):
    with pytest.raises(kind, match=message):
        build(Pipeline(range(3)))


@pytest.mark.parametrize("method", ["map", "filter", "flat_map"])
def test_a_lambda_that_returns_a_coroutine_is_refused(method):
    with pytest.raises(TypeError, match="async function itself"):
        list(getattr(Pipeline([1]), method)(lambda x: asame(x)))
