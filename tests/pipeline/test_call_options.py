import asyncio
import contextvars
import itertools
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext

import psutil
import pytest

from chankit import Channel, Group, Pipeline, ProcessPool, now, sleep
from tests.pipeline.helpers import drain, fails_at, in_virtual_time, same, totals
from tests.support import until

either_kind = pytest.mark.parametrize("awaits", [False, True])
any_crew = pytest.mark.parametrize("workers", [1, 3])


@pytest.fixture(scope="module")
def pool():
    with ProcessPool(2) as pool:
        yield pool


@pytest.fixture(params=["own", "shared"])
def processes(request, pool):
    return "processes" if request.param == "own" else pool


def of_kind(fn, awaits):
    async def awaiting(*args):
        return fn(*args)

    return awaiting if awaits else fn


@either_kind
@in_virtual_time
def test_retries_back_off_and_start_afresh(awaits):
    calls = []

    def flaky(item, rng):
        calls.append((now(), rng.random()))
        if len(calls) < 4:
            raise OSError
        return item

    with Pipeline([7]).map(of_kind(flaky, awaits), retries=3, backoff=1, rng=True).run() as run:
        assert list(run) == [7]
    times, numbers = zip(*calls, strict=True)
    for (earlier, later), least in zip(itertools.pairwise(times), [1, 2, 4], strict=True):
        assert least < later - earlier < 1.5 * least
    assert (len(set(numbers)), run.stats().stages[1].retried) == (1, 3)


def test_only_the_named_errors_are_retried_and_the_last_comes_out():
    calls, failures = Counter(), []

    def fail(kind):
        calls[kind] += 1
        raise kind(calls[kind])

    pipeline = Pipeline([KeyError, StopIteration, OSError])
    pipeline.map(fail, retries=2, retry_on=(LookupError, StopIteration), backoff=0).drain(
        errors=failures.append
    )
    assert [repr(each.error) for each in failures] == [
        "KeyError(3)",
        "StopIteration(3)",
        "OSError(1)",
    ]


@in_virtual_time
def test_leaving_ends_a_backoff_and_abandons_its_item():
    left = []
    with Pipeline([1]).map(fails_at(1), retries=1, backoff=99).run(on_abandon=left.append):
        sleep(1)
        start = now()
    assert (left, now()) == ([1], start)


@either_kind
@any_crew
@in_virtual_time
def test_a_timeout_fails_one_attempt(awaits, workers):
    async def anap(seconds):
        return await asyncio.sleep(seconds, seconds)

    fn, failures = anap if awaits else lambda seconds: sleep(seconds) or seconds, []
    pipeline = Pipeline([1, 99, 1]).map(
        fn, timeout=2, retries=1, backoff=5, rate=0.1, workers=workers
    )
    with pipeline.run(errors=failures.append) as run:
        assert list(run) == [1, 1]
    assert [(each.item, type(each.error)) for each in failures] == [(99, TimeoutError)]
    assert run.stats().seconds < 40


@pytest.mark.parametrize("executor", [nullcontext, ThreadPoolExecutor])
def test_a_late_result_still_fails(executor):
    def late(item):
        start = time.monotonic()
        until(lambda: time.monotonic() > start + 0.02)

    with executor() as pool:
        items, error = drain(Pipeline([1]).map(late, timeout=0.01, executor=pool))
    assert (items, type(error)) == ([], TimeoutError)


def test_a_timeout_kills_and_replaces_a_process(processes, tmp_path):
    def work(item):
        if item:
            (tmp_path / str(os.getpid())).touch()
            threading.Event().wait()
        return item

    failures = []
    pipeline = Pipeline([0, 1, 0]).map(work, timeout=1, executor=processes, workers=1)
    with pipeline.run(errors=failures.append) as run:
        assert list(run) == [0, 0]
    assert [type(each.error) for each in failures] == [TimeoutError]
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False]


@either_kind
@in_virtual_time
def test_the_rate_counts_every_workers_calls_and_retries(awaits):
    times = []

    def fail(item):
        times.append(now())
        raise OSError

    pipeline = Pipeline(range(5)).map(
        of_kind(fail, awaits), rate=4, workers=3, retries=1, backoff=0
    )
    pipeline.drain(errors=id)
    assert [b - a for a, b in itertools.pairwise(times)] == pytest.approx([0.25] * 9)


def test_a_rate_survives_a_call_that_never_begins(pool):
    pipeline = Pipeline([1, threading.Lock(), 2]).map(same, rate=1000, executor=pool)
    assert totals_of(pipeline) == (3, 2, 1, 0, 0)


def totals_of(pipeline):
    with pipeline.run(errors=id) as run:
        list(run)
    return totals(run)


@either_kind
@any_crew
@pytest.mark.parametrize("limit", [1, None])
def test_each_worker_enters_and_leaves_one_resource(awaits, workers, limit):
    entered, left = [], []

    @contextmanager
    def connect():
        entered.append(thread := threading.current_thread())
        yield thread
        left.append(threading.current_thread())

    @asynccontextmanager
    async def aconnect():
        with connect() as thread:
            yield thread
            await asyncio.sleep(0)

    def use(item, thread, rng):
        return thread is threading.current_thread()

    options = {"resource": aconnect if awaits else connect, "rng": True, "workers": workers}
    with Pipeline(range(200)).map(of_kind(use, awaits), **options).run() as run:
        assert all(itertools.islice(run, limit))
    assert (Counter(left), len(entered)) == (Counter(entered), workers)


@pytest.mark.parametrize("where", ["one thread", "threads", "own", "shared"])
@pytest.mark.parametrize("step", ["enter", "leave"])
def test_a_resources_error_ends_the_run(where, step, pool):
    @contextmanager
    def connect():
        yield fails_at("enter")(step)
        raise ValueError(step)

    options = {
        "one thread": {},
        "threads": {"workers": 3},
        "own": {"executor": "processes"},
        "shared": {"executor": pool},
    }[where]
    pipeline = Pipeline(range(9)).map(lambda item, _: item, resource=connect, retries=9, **options)
    with pipeline.run(errors=id) as run:
        items, error = drain(run)
    assert (items, error.args) == ([] if step == "enter" else list(range(9)), (step,))


@any_crew
@in_virtual_time
def test_a_task_that_fails_in_a_resource_ends_the_run_with_its_error(workers):
    @contextmanager
    def kept_alive():
        with Group() as group:
            group.go(lambda: sleep(1) or 1 / 0)
            yield

    pipeline = Pipeline("abc").map(lambda *_: sleep(9), resource=kept_alive, workers=workers)
    with pytest.raises(ExceptionGroup) as caught:
        pipeline.drain(errors=id)
    assert caught.group_contains(ZeroDivisionError)


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_process_leaves_its_resource_by_the_end_of_the_block(processes, stops_early, tmp_path):
    @contextmanager
    def connect():
        (path := tmp_path / str(os.getpid())).touch()
        yield os.getpid()
        path.unlink()

    source = Channel(1)
    source.send(0)
    with (
        Pipeline(source).map(lambda _, pid: pid, resource=connect, executor=processes).run() as run
    ):
        assert run.recv() != os.getpid()
        if not stops_early:
            source.close()
            assert list(run) == []
    assert list(tmp_path.iterdir()) == []


def test_another_source_has_seed_zero_and_the_inputs_position():
    def numbers(source, **options):
        with source.map(lambda _, rng: rng.random(), rng=True, **options).run(epoch=4) as run:
            return list(run)

    first = numbers(Pipeline("abc"))
    assert first == numbers(Pipeline(range(9)).skip(6), workers=2)
    assert len(set(first)) == 3


def test_a_pool_of_threads_sees_the_callers_context():
    variable = contextvars.ContextVar("variable", default="default")
    variable.set("ours")
    with ThreadPoolExecutor(2) as threads:
        assert list(Pipeline([1]).map(lambda _: variable.get(), executor=threads)) == ["ours"]


@pytest.mark.parametrize(
    "options",
    [
        {"retries": 1.5},
        {"retry_on": OSError()},
        {"backoff": -1},
        {"timeout": 0},
        {"rate": float("nan")},
        {"resource": threading.Lock()},
        {"resource": contextmanager(lambda: (yield))()},
        {"resource": nullcontext, "executor": ThreadPoolExecutor()},
        {"rng": 7},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"stage 'same': {next(iter(options))}"):
        Pipeline([1]).map(same, **options)
