"""`errors=` as a function, `max_failures`, `Failure.position` and `on_abandon`."""

import pickle
import threading
import warnings

import pytest

from chankit import Channel, Group, Pipeline, sleep
from tests.pipeline.helpers import asame, drain, fails_at, in_virtual_time, same, totals
from tests.support import until


def test_a_failure_has_its_position_in_the_source_and_still_three_fields():
    failures = []
    odd = Pipeline(range(9)).filter(lambda n: n % 2).flat_map(lambda n: [n, -n])
    stats = odd.map(fails_at(-5), workers=2).drain(errors=failures.append)
    (failure,) = pickle.loads(pickle.dumps(failures))
    stage, item, error = failure
    assert (stage, item, error.args, failure.position, stats.failed) == ("check", -5, (-5,), 5, 1)


def test_an_exception_in_the_errors_function_ends_the_run():
    with Pipeline(range(9)).map(fails_at(2)).run(errors=lambda failure: 1 / 0) as run:
        items, error = drain(run)
    assert (items, type(error), run.stats().failed) == ([0, 1], ZeroDivisionError, 1)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_failure_after_max_failures_ends_the_run(workers):
    failures, pipeline = [], Pipeline(range(9)).map(fails_at(1, 3, 5, 7), workers=workers)
    with pipeline.run(errors=failures.append, max_failures=2) as run:
        items, error = drain(run)
    assert (items, [each.item for each in failures], error.args) == ([0, 2, 4], [1, 3], (5,))
    with pytest.warns(RuntimeWarning, match="'check' failed at position"):
        assert pipeline.drain(max_failures=4).failed == 4


@in_virtual_time
def test_a_failed_stage_abandons_each_request_in_the_form_that_it_has():
    requests, left = Channel(99), []
    requests.send_many(range(11))
    pipeline = Pipeline(requests).batch(3).map(lambda batch: sleep(1) or 1 / 0)
    with pipeline.run(on_abandon=left.append) as run:
        drain(run)
    assert (left, totals(run)) == ([[3, 4, 5], [6, 7, 8], 9, 10], (11, 0, 3, 0, 8))


@pytest.mark.parametrize(
    ("add", "expected"),
    [
        (lambda p: p.map(lambda n: sleep(9)), [0, 1, 2]),
        (lambda p: p.flat_map(lambda n: (sleep(9) for _ in "a")), [0, 1, 2]),
        (lambda p: p.through(lambda inbox, _: (inbox.recv(), sleep(9))), [1, 2]),
        (lambda p: p.window(2, 5).filter(lambda _: False), []),
        (lambda p: p.window(4), [0, 1, 2]),
        (lambda p: p.batch(3).flat_map(same, capacity=0), [0, 1, 2]),
        (lambda p: p.batch(3).flat_map(iter, capacity=0, workers=2), [0, 1, 2]),
        (lambda p: p.flat_map(lambda n: (n, n + 10), capacity=0), [0, 1, 2, 10]),
        (lambda p: p.filter(lambda n: n == 0 and sleep(9), workers=2), [0]),
        (lambda p: p.broadcast(same, same), [0, 0, 1, 1, 2, 2]),
    ],
)
@in_virtual_time
def test_what_a_stage_holds_is_abandoned(add, expected):
    source, left = Channel(3), []
    source.send_many(range(3))
    with add(Pipeline(source)).run(on_abandon=left.append):
        sleep(1)
    assert sorted(left) == expected


@in_virtual_time
def test_a_batch_that_a_generator_has_yet_to_take_apart_is_abandoned():
    left, pieces = [], Pipeline("abc").batch(3).flat_map(lambda b: (x for x in b), capacity=0)
    with pieces.run(on_abandon=left.append):
        sleep(1)
    assert left == ["a", ["a", "b", "c"]]


@in_virtual_time
def test_a_cancelled_consumer_can_requeue_what_it_abandons():
    again = Channel(9)
    with (
        pytest.raises(TimeoutError),
        Group(timeout=1),
        Pipeline("abc").run(on_abandon=again.send),
    ):
        sleep(9)
    assert again.recv_many(9, timeout=0) == ["a", "b", "c"]


@in_virtual_time
def test_a_function_that_only_returns_a_coroutine_has_handled_nothing():
    with pytest.raises(TypeError, match="errors must be a plain function"):
        Pipeline([0]).map(fails_at(0)).drain(errors=lambda failure: asame(failure))
    with (
        pytest.raises(TypeError, match="on_abandon must be a plain function"),
        Pipeline("a").run(on_abandon=lambda item: asame(item)),
    ):
        sleep(1)


def test_each_runs_failure_is_a_warning_though_its_text_is_the_same():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")  # which keeps every text that it is to leave out later
        for _ in range(2):
            Pipeline([0]).map(fails_at(0)).drain(max_failures=1)
    assert len(caught) == 2


def test_an_item_from_a_source_that_outlasts_the_run_is_abandoned():
    asked, release, left = threading.Event(), threading.Event(), []

    def stuck():
        asked.set()
        yield release.wait()

    with Pipeline(stuck).run(on_abandon=left.append):
        asked.wait()
    release.set()
    until(lambda: left == [True])


@in_virtual_time
def test_every_item_is_abandoned_although_the_function_raises():
    left = []
    with (
        pytest.raises(ZeroDivisionError),
        Pipeline("ab").run(on_abandon=lambda x: left.append(x) or 1 / 0),
    ):
        sleep(1)
    assert left == ["a", "b"]


@pytest.mark.parametrize(
    "options",
    [{"errors": asame}, {"max_failures": -1}, {"on_abandon": []}, {"epoch": 0.5}],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Pipeline([]).run(**options)
