"""`take`, `skip`, `shuffle`, `window`, `frames`, late batches, `len`, and very large pipelines."""

import functools
import itertools

import numpy as np
import pytest
from numba import njit

from chankit import Channel, Pipeline, Received, select, sleep
from tests.pipeline.helpers import Counted, asame, drain, fails_at, in_virtual_time, same, totals


@in_virtual_time
def test_take_stops_the_source_before_its_last_item_is_read():
    source = Counted()
    with Pipeline(source).take(1, capacity=0).run() as run:
        sleep(1)
        assert source.closed
        assert list(run) == [0]


def test_shuffle_has_an_order_for_each_seed_and_epoch():
    def order(seed, epoch):
        with Pipeline(range(50)).shuffle(10, seed).run(epoch=epoch) as run:
            return tuple(run)

    assert order(0, 0) == order(0, 0)
    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3
    assert sorted(order(0, 0)) == list(range(50))
    assert max(item - place for place, item in enumerate(order(0, 0))) == 9


@pytest.mark.parametrize(
    ("size", "hop", "added", "counts"), [(3, 2, 2, (8, 9, 0, 1, 0)), (2, 4, 0, (8, 4, 0, 4, 0))]
)
def test_a_window_counts_as_its_items(size, hop, added, counts):
    with Pipeline(range(8)).window(size, hop).run() as run:
        assert list(run) == [list(range(at, at + size)) for at in range(0, 9 - size, hop)]
    assert (run.stats().added, totals(run)) == (added, counts)


@pytest.mark.parametrize(("size", "hop"), [(4, 1), (4, 4), (2, 9), (11, 3)])
def test_frames_cross_borders_and_own_their_memory(size, hop):
    signal = np.arange(60, dtype="float32").reshape(30, 2)
    frames = list(Pipeline(np.split(signal, [1, 1, 3, 17, 18])).frames(size, hop))
    np.testing.assert_equal(frames, [signal[at : at + size] for at in range(0, 31 - size, hop)])
    assert all(frame.flags.owndata and frame.dtype == "float32" for frame in frames)


def test_frames_keep_masks_and_refuse_a_misfit_alone():
    blocks, failures = [np.ma.array([1, 2], mask=[0, 1]), 3, np.ones((2, 2)), [4]], []
    with Pipeline(blocks).frames(3, 1).run(errors=failures.append) as run:
        assert [frame.tolist() for frame in run] == [[1, None, 4]]
    assert [(f.position, type(f.error)) for f in failures] == [(1, TypeError), (2, ValueError)]


def poll(run):
    while not isinstance(outcome := select(run, timeout=0), Received):
        sleep(0.001)
    return outcome.value


def look(run):
    while not run.can_recv():
        sleep(0.001)
    return run.recv()


@pytest.mark.parametrize("read", [lambda run: run.recv(), poll, look])
@pytest.mark.parametrize("collate", [None, same, asame])
@pytest.mark.parametrize("capacity", [0, 2])
@in_virtual_time
def test_a_late_batch_fills_until_a_reader_asks(read, collate, capacity):
    source = Channel()
    options = {"timeout": 1, "collate": collate, "drop_last": True, "capacity": capacity}
    with Pipeline(source).batch(4, **options).run() as run:
        for items, batch in ([0, 1, 2], [0, 1, 2]), ([3, 4, 5, 6, 7], [3, 4, 5, 6]), ([8], [7, 8]):
            for item in items:
                source.send(item)
                sleep(5)
            if 8 in items:
                source.close()
            assert read(run) == batch
    assert totals(run) == (9, 9, 0, 0, 0)


@in_virtual_time
def test_the_first_poll_gets_a_late_list():
    with Pipeline(source := Channel()).batch(4, timeout=1).run() as run:
        source.send(0)
        sleep(2)
        assert (len(run), run.recv(timeout=0)) == (0, [0])


@pytest.mark.parametrize(
    "add",
    [
        lambda p: p.map(same).buffer(2).shuffle(3),
        lambda p: p.batch(3),
        lambda p: p.batch(3, drop_last=True),
        lambda p: p.skip(2).take(99),
        lambda p: p.skip(99),
        lambda p: p.window(4, 3),
        lambda p: p.merge(p.take(2)),
        lambda p: p.broadcast(same, lambda branch: branch.batch(5)),
    ],
)
def test_len_is_what_a_run_gives(add):
    pipeline = add(Pipeline(range(11)))
    assert len(pipeline) == sum(1 for _ in pipeline)
    assert pipeline


@pytest.mark.parametrize(
    "add",
    [
        lambda p: Pipeline(itertools.count(), name="it"),
        lambda p: p.filter(bool, name="it"),
        lambda p: p.batch(2, timeout=1, name="it"),
        lambda p: p.buffer(2, "drop_newest", name="it"),
        lambda p: p.frames(2, 1, name="it"),
    ],
)
def test_an_unknown_len_names_the_stage(add):
    with pytest.raises(TypeError, match="stage 'it'"):
        len(add(Pipeline([1])).map(same))


def test_through_passes_arguments_to_a_compiled_function():
    @njit(nogil=True)
    def amplify(inbox, outbox, gain):
        for sample in inbox:
            outbox.send(sample * gain)

    source = Pipeline([1, 2])
    assert list(source.through(amplify, "int64", args=(3,))) == [3, 6]
    assert list(source.through(functools.partial(amplify, gain=2), "int64")) == [2, 4]


@pytest.mark.parametrize("count", [1200, pytest.param(10_000, marks=pytest.mark.heavy)])
def test_a_pipeline_has_any_depth(count):
    pipeline = functools.reduce(lambda p, _: p.map(abs), range(count), Pipeline(range(99)))
    assert (len(pipeline), list(pipeline.take(1))) == (99, [0])


def test_a_wide_merge_gives_all_and_stops_at_a_failure():
    inputs = [Pipeline([(n, 0), (n, 1)]) for n in range(70)]
    assert sorted(Pipeline.merge(*inputs), key=lambda item: item[0]) == [
        (n, k) for n in range(70) for k in (0, 1)
    ]
    assert drain(Pipeline.merge(Pipeline(Channel()), *inputs, Pipeline([1]).map(fails_at(1))))[
        1
    ].args == (1,)


def test_a_failure_before_many_branches_comes_after_what_each_gives():
    items, error = drain(Pipeline([0, 1]).map(fails_at(1)).broadcast(*[same] * 70))
    assert (items, error.args) == ([0] * 70, (1,))
