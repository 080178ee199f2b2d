import itertools
import json
import os
import random
import re
import signal
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from chankit import Channel, Pipeline, ProcessDied, ProcessPool, select, sleep
from chankit.pipeline.data import order
from chankit.testing import schedules
from tests.pipeline.helpers import Numbers, drain, fails_at, in_virtual_time, same, totals


def epoch_of(pipeline, **options):
    with pipeline.run(**options) as run:
        return list(run)


@pytest.fixture(scope="module")
def pool():
    with ProcessPool(2) as pool:
        yield pool


@pytest.mark.parametrize("length", [0, 1, 2, 63, 4096, 4097, 20_000])
def test_an_epoch_has_each_sample_once_and_its_own_order(length):
    keys = (0, 0), (0, 1), (1, 0)
    orders = [list(order.shuffled(length, *key, range(length))) for key in keys]
    assert all(sorted(each) == list(range(length)) for each in orders)
    for first, second in itertools.combinations(orders, 2):
        assert sum(a == b for a, b in zip(first, second, strict=True)) < 8


def test_short_orders_are_uniform():
    counts = Counter(tuple(order.shuffled(4, 7, epoch, range(4))) for epoch in range(2400))
    assert len(counts) == 24
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_long_orders_do_not_keep_neighbours_together():
    indices = np.array(list(order.shuffled(50_000, 7, 0, range(50_000))))
    for other in np.arange(50_000), np.roll(indices, 1), np.roll(indices, 256):
        cells = np.bincount(indices // 5000 * 10 + other // 5000)
        assert chisquare(cells, ddof=18).pvalue > 0.001


@pytest.mark.parametrize("even", [True, False])
def test_ranks_take_turns_at_the_order(even):
    whole = list(Pipeline.indexed(range(11), shuffle=True))
    for rank in range(3):
        shard = Pipeline.indexed(range(11), shuffle=True, shard=(rank, 3), even=even, workers=2)
        assert list(shard) == whole[: 9 if even else 11][rank::3]
        assert len(shard) == len(list(shard))


def test_resuming_far_into_a_vast_data_set_loads_nothing_before_that():
    data = Numbers(10**10)
    pipeline = Pipeline.indexed(data, shuffle=True)
    state = pipeline.run().state() | {"position": 10**9}
    with pipeline.run(resume=state) as run:
        run.recv()
    expected = order.shuffled(10**10, 0, 0, range(10**9, 10**9 + len(data.loaded)))
    assert data.loaded == list(expected)
    assert run.state() == state | {"position": 10**9 + 1}


def training(workers, rank=0, world=1, even=True, executor=None):
    data = Numbers(14, fails_at(3))
    options = {"shard": (rank, world), "even": even, "workers": workers, "executor": executor}
    return (
        Pipeline.indexed(data, shuffle=True, seed=5, **options)
        .filter(lambda n: n % 5, workers=workers)
        .map(lambda n, rng: (n, int(rng.integers(1 << 40))), rng=True, workers=workers)
        .batch(2)
        .buffer(3)
        .map(lambda batch, rng: (batch, rng.random()), rng=True)
    )


@settings(max_examples=max(25, settings().max_examples // 4))
@given(
    schedules(),
    st.integers(0, 6),
    st.integers(1, 3),
    st.sampled_from([(0, 1), (1, 3)]),
    st.booleans(),
)
def test_a_resumed_run_gives_exactly_what_would_have_followed(schedule, stop, workers, shard, even):
    def interrupted():
        with training(workers, *shard, even).run(epoch=2, errors=id) as run:
            return list(itertools.islice(run, stop)), run

    seen, run = schedule.run(interrupted)
    state = json.loads(json.dumps(run.state()))
    rest = epoch_of(training(2, *shard, even), resume=state, errors=id)
    assert seen + rest == epoch_of(training(1, *shard, even), epoch=2, errors=id)


@pytest.mark.parametrize("read", [lambda run: select(run).value, lambda run: run.recv_many(3)[-1]])
def test_any_way_of_receiving_moves_the_state(read):
    with Pipeline.indexed(range(99)).run() as run:
        assert read(run) + 1 == run.state()["position"]
    assert run.stats().delivered == run.state()["position"]


def test_another_number_of_ranks_repeats_no_sample():
    def ranks(world):
        return [Pipeline.indexed(range(30), shuffle=True, shard=(r, world)) for r in range(world)]

    seen, states = [], []
    for pipeline in ranks(2):
        with pipeline.run(epoch=1) as run:
            seen += itertools.islice(run, 4)
        states.append(run.state())
    assert states[0] == states[1]
    shards = [epoch_of(pipeline, resume=states[0]) for pipeline in ranks(3)]
    assert [len(shard) for shard in shards] == [7, 7, 7]
    assert len({*seen, *itertools.chain(*shards)}) == 29


@pytest.mark.parametrize(
    "change",
    [
        {"length": 9},
        {"seed": 1},
        {"shuffle": False},
        {"version": 2},
        {"position": 11},
        {"epoch": "1"},
    ],
    ids=str,
)
def test_a_state_of_another_order_is_refused(change):
    pipeline = Pipeline.indexed(range(10), shuffle=True)
    with pytest.raises(ValueError, match=next(iter(change))):
        pipeline.run(resume=pipeline.run().state() | change)


def test_a_state_has_its_epoch():
    pipeline = Pipeline.indexed(range(10))
    state = pipeline.run(epoch=3).state()
    assert pipeline.run(resume=state, epoch=3).state() == state
    with pytest.raises(ValueError, match="epoch"):
        pipeline.run(resume=state, epoch=0)


@pytest.mark.parametrize(
    "add",
    [
        lambda p: Pipeline([1], name="it"),
        lambda p: p.map(same, ordered=False, name="it"),
        lambda p: p.flat_map(range, name="it"),
        lambda p: p.buffer(2, "drop_oldest", name="it"),
        lambda p: p.shuffle(2, name="it"),
        lambda p: p.take(2, name="it"),
        lambda p: p.merge(name="it"),
    ],
)
def test_a_stage_that_loses_the_place_is_named(add):
    source = Pipeline.indexed(range(4))
    pipeline = add(source).batch(2)
    for call in pipeline.run().state, lambda: pipeline.run(resume=source.run().state()):
        with pytest.raises(TypeError, match="stage 'it'"):
            call()


@in_virtual_time
def test_a_batch_that_timed_out_keeps_the_place():
    slow = Numbers(9, lambda n: sleep(10 * (n == 2)) or n)
    with Pipeline.indexed(slow).batch(4, timeout=1).run() as run:
        assert (run.recv(), run.state()["position"]) == ([0, 1], 2)


def test_a_failure_has_the_data_sets_index():
    failures = []
    pipeline = Pipeline.indexed(Numbers(9, fails_at(4)), shuffle=True)
    assert len(epoch_of(pipeline.map(str).map(fails_at("7")), errors=failures.append)) == 7
    assert sorted((each.position, each.item) for each in failures) == [(4, 4), (7, "7")]
    assert "at index 4 of the data set" in drain(pipeline)[1].__notes__[-1]


def test_a_replaced_sample_keeps_ranks_in_step(pool):
    def load(**options):
        return Pipeline.indexed(Numbers(12, fails_at(2, 5)), on_error="replace", **options)

    failures = []
    with load().run(errors=failures.append) as run:
        whole = list(run)
    assert [a == b for a, b in enumerate(whole)].count(False) == 2
    assert totals(run) == (12, 12, len(failures), 0, 0)
    assert {each.position for each in failures} == {2, 5}
    with pytest.warns(RuntimeWarning, match="index [25]"):
        assert [list(load(shard=(r, 2), executor=pool)) for r in (0, 1)] == [
            whole[::2],
            whole[1::2],
        ]


def test_a_data_set_that_only_fails_ends_the_run():
    data, failures = Numbers(5, lambda n: 1 / 0), []
    with Pipeline.indexed(data, on_error="replace").run(errors=failures.append) as run:
        items, error = drain(run)
    assert (items, type(error), len(failures)) == ([], ZeroDivisionError, 100)


def test_random_numbers_differ_by_seed_epoch_stage_position_and_piece():
    def draw(numbers, rng):
        return [*numbers, rng.random()]

    def numbers(seed, epoch):
        source = Pipeline.indexed([[]] * 3, seed=seed).flat_map(lambda x: [x, x])
        views = source.broadcast(*[lambda p: p.map(draw, rng=True)] * 2)
        return sorted(itertools.chain(*epoch_of(views.map(draw, rng=True), epoch=epoch)))

    assert numbers(0, 0) == numbers(0, 0)
    assert len({*numbers(0, 0), *numbers(0, 1), *numbers(1, 0)}) == 3 * 24


def test_processes_seed_the_global_generators_for_each_call(pool):
    def draw(before):
        return before, random.random(), np.random.random()

    def pipeline(**options):
        return Pipeline.indexed(Numbers(40, draw), **options).map(draw, **options)

    own = random.getstate()
    first = list(pipeline(executor=pool))
    assert first == list(pipeline(executor=pool, workers=1))
    assert len({n for (_, *a), *b in first for n in (*a, *b)}) == 160
    assert random.getstate() == own


def test_chunks_in_processes_give_what_threads_do(pool):
    assert epoch_of(training(2, executor=pool), errors=id) == epoch_of(training(1), errors=id)


def test_one_sample_of_a_chunk_fails_alone(pool):
    def load(index):
        if index == 700:
            os.kill(os.getpid(), signal.SIGKILL)
        return Channel() if index == 800 else fails_at(900)(index)

    failures = []
    with Pipeline.indexed(Numbers(1000, load), executor=pool).run(errors=failures.append) as run:
        assert list(run) == [n for n in range(1000) if n not in (700, 800, 900)]
    kinds = [(each.position, type(each.error)) for each in failures]
    assert kinds == [(700, ProcessDied), (800, TypeError), (900, ValueError)]


def test_chunks_that_are_left_are_accounted_for(pool):
    left = []
    with Pipeline.indexed(range(10**6), executor=pool).run(on_abandon=left.append) as run:
        seen = list(itertools.islice(run, 3000))
    assert sorted(seen + left) == list(range(run.stats().taken))
    assert len(left) == run.stats().abandoned <= 5 * 128 + 33


def test_large_samples_make_small_chunks(pool):
    with Pipeline.indexed(
        Numbers(999, lambda n: np.zeros(5 << 20, "u1")), executor=pool
    ).run() as run:
        for _ in range(8):
            run.recv()
    assert run.stats().taken <= 8 + 33 + 5


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": iter([])},
        {"shuffle": "no"},
        {"seed": 1.5},
        {"shard": (2, 2)},
        {"shard": 2},
        {"even": None},
        {"on_error": "skip"},
        {"retries": -1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=re.escape(f": {next(iter(options))}")):
        Pipeline.indexed(**{"dataset": [1]} | options)
