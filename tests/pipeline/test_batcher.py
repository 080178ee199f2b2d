import asyncio
import concurrent.futures
import functools
import gc
import math
import re
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import CancelledError
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chankit import (
    Batcher,
    Cancelled,
    Channel,
    Group,
    asleep,
    dump,
    go,
    now,
    select,
    shielded,
    sleep,
)
from chankit.testing import Deadlock, Schedule, explore, schedules
from tests.core.test_interruption import at_every_point, ctrl_c, interrupted_at
from tests.support import PATIENCE, ROOT, auntil, until, until_freed


def simulated(test):
    """Run `test` on virtual time, which moves only when every task waits."""

    @functools.wraps(test)
    def run(**arguments):
        Schedule().run(test, **arguments)

    return run


def double(items):
    return [2 * item for item in items]


class Model:
    """It doubles numbers in `seconds`, refuses negative ones, and notes its calls."""

    def __init__(self, seconds=1):
        self.seconds, self.calls = seconds, []

    def plain(self, items):
        self.calls.append((now(), items.copy()))
        sleep(self.seconds)
        return self.results(items)

    async def coroutine(self, items):
        self.calls.append((now(), items.copy()))
        await asyncio.sleep(self.seconds)
        return self.results(items)

    def results(self, items):
        if min(items) < 0:
            raise ArithmeticError(min(items))
        return double(items)

    @property
    def batches(self):
        return [items for _, items in self.calls]


def of_kind(kind, fn):
    async def coroutine(items):
        return fn(items)

    return fn if kind == "plain" else coroutine


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return type(error)


both_kinds = pytest.mark.parametrize("kind", ["plain", "coroutine"])


@both_kinds
@simulated
def test_a_batch_is_cut_when_the_worker_is_free(kind):
    model = Model()
    with Batcher(getattr(model, kind), 3) as batcher:
        replies = [batcher.submit(0)]
        sleep(0.5)
        replies += [batcher.submit(n) for n in range(1, 5)]
    assert model.calls == [(0, [0]), (1, [1, 2, 3]), (2, [4])]
    assert [reply.result(0) for reply in replies] == [0, 2, 4, 6, 8]


@both_kinds
@simulated
def test_the_timeout_counts_from_the_first_request_even_while_the_worker_is_busy(kind):
    model = Model(seconds=10)
    with Batcher(getattr(model, kind), 3, timeout=4) as batcher:
        for at in 1, 3, 6, 23, 40, 41, 42:
            sleep(at - now())
            batcher.submit(at)
        sleep(100)
    assert model.calls == [(5, [1, 3]), (15, [6]), (27, [23]), (42, [40, 41, 42])]


@both_kinds
@simulated
def test_workers_run_at_once_and_do_not_split_a_batch(kind):
    model = Model(seconds=10)
    with Batcher(getattr(model, kind), 2, timeout=None, workers=2) as batcher:
        for n in range(7):
            sleep(1)
            batcher.submit(n)
    assert model.calls == [(2, [0, 1]), (4, [2, 3]), (12, [4, 5]), (14, [6])]


@pytest.mark.parametrize("fn", [tuple, np.array, lambda items: range(len(items))])
@simulated
def test_any_sequence_will_do(fn):
    with Batcher(fn, 3, timeout=None) as batcher:
        replies = [batcher.submit(n) for n in range(3)]
    assert [reply.result() for reply in replies] == [0, 1, 2]


class Falsy(Exception):
    def __bool__(self):
        return False


@both_kinds
@pytest.mark.parametrize(
    "error", [OSError, Falsy, TimeoutError, SystemExit, KeyboardInterrupt, GeneratorExit]
)
@simulated
def test_the_batch_gets_the_functions_own_exception_and_the_next_is_served(kind, error):
    def fn(items):
        if 0 in items:
            raise raised
        return items

    raised = error()
    with Batcher(of_kind(kind, fn), 2, timeout=None) as batcher:
        replies = [batcher.submit(n) for n in range(3)]
    depths = set()
    for reply in replies[:2]:
        with pytest.raises(error) as caught:
            reply.result()
        assert caught.value is raised
        assert caught.traceback[-1].name == "fn"
        depths.add(len(traceback.extract_tb(raised.__traceback__)))
    assert (len(depths), replies[2].result()) == (1, 2)


@simulated
def test_stop_iteration_is_an_exception_like_any_other():
    with Batcher(lambda items: next(iter(())), 1) as batcher:
        assert [outcome(batcher, n) for n in range(2)] == [StopIteration] * 2


@both_kinds
@pytest.mark.parametrize("error", [Cancelled, asyncio.CancelledError])
@simulated
def test_a_stray_cancellation_from_the_function_cancels_only_its_batch(kind, error):
    def fn(items):
        if 0 in items:
            raise error
        return items

    with Batcher(of_kind(kind, fn), 1) as batcher:
        assert [outcome(batcher, n) for n in range(2)] == [CancelledError, 1]


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (lambda items: items[1:], ValueError, "1 results for 2 requests"),
        (lambda items: items * 2, ValueError, "4 results for 2 requests"),
        (lambda items: items.clear() or items, ValueError, "0 results for 2 requests"),
        (lambda items: None, TypeError, "sequence, not a NoneType"),
        (lambda items: (item for item in items), TypeError, "sequence, not a generator"),
        (set, TypeError, "sequence, not a set"),
        (dict.fromkeys, TypeError, "sequence, not a dict"),
        (lambda items: np.array(1), TypeError, "0-d"),
        (lambda items: asyncio.sleep(0), TypeError, "give Batcher the async function"),
    ],
)
@simulated
def test_results_that_do_not_fit_fail_the_whole_batch(fn, error, words):
    with Batcher(fn, 2, timeout=None) as batcher:
        replies = [batcher.submit(n) for n in range(2)]
    for reply in replies:
        with pytest.raises(error, match=words):
            reply.result()


@simulated
def test_isolating_does_not_halve_a_batch_until_two_outputs_pass_for_its_results():
    with Batcher(lambda items: (items, items), 4, timeout=None, isolate=True) as batcher:
        replies = [batcher.submit(n) for n in range(4)]
    assert all("list(zip(*outputs))" in str(reply.exception()) for reply in replies)


@both_kinds
@simulated
def test_isolating_fails_only_the_bad_request(kind):
    model = Model()
    with Batcher(getattr(model, kind), 5, timeout=None, isolate=True) as batcher:
        replies = [batcher.submit(n) for n in [0, 1, 2, -3, 4]]
    assert [outcome(reply.result) for reply in replies] == [0, 2, 4, ArithmeticError, 8]
    assert model.batches == [[0, 1, 2, -3, 4], [0, 1], [2, -3, 4], [2], [-3, 4], [-3], [4]]
    assert replies[3].exception().__context__ is None


@simulated
def test_isolating_stops_when_the_block_raises():
    def fn(items):
        calls.append(items)
        with suppress(Cancelled):
            sleep(10)
        raise OSError

    calls = []
    with suppress(KeyError), Batcher(fn, 2, timeout=None, isolate=True) as batcher:
        replies = [batcher.submit(n) for n in range(2)]
        sleep(1)
        raise KeyError
    assert (calls, [reply.cancelled() for reply in replies]) == ([[0, 1]], [True, True])


@simulated
def test_a_cancelled_request_neither_fills_a_batch_nor_starts_its_clock():
    model = Model()
    with Batcher(model.plain, 2, timeout=10) as batcher:
        for n in 0, 10:
            first = batcher.submit(n)
            sleep(1)
            assert first.cancel()
            assert concurrent.futures.wait([first], timeout=0).done == {first}
            sleep(20 * (n == 10))
            second = batcher.submit(n + 1)
            sleep(10.5)
            assert not second.cancel()
    assert model.calls == [(11, [1]), (42.5, [11])]


@simulated
def test_a_caller_that_gives_up_is_left_out_whether_queued_or_waiting_for_room():
    async def impatient():
        with pytest.raises(TimeoutError, match="not answered"):
            await batcher.acall(2, timeout=1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batcher.acall(3), 1)

    model = Model(seconds=100)
    with Batcher(model.plain, 10, capacity=4) as batcher:
        batcher.submit(0)
        sleep(1)
        with pytest.raises(TimeoutError, match=r"a request to Batcher\(plain\) was not answered"):
            batcher(1, timeout=1)
        go(impatient).result()
        for n in 4, 5:
            with pytest.raises(TimeoutError), Group(timeout=1):
                batcher(n)
        for call in batcher, batcher.submit:
            with pytest.raises(TimeoutError, match="is full"):
                call(6, timeout=0)
        with pytest.raises(TimeoutError, match="is full"):
            asyncio.run(batcher.acall(6, timeout=1))
        assert batcher(7) == 14
    assert model.batches == [[0], [7]]


@simulated
def test_a_calls_timeout_includes_the_wait_for_room():
    with Batcher(Model(seconds=10).plain, 1, capacity=0) as batcher:
        batcher.submit(0)
        with pytest.raises(TimeoutError):
            batcher(1, timeout=15)
        assert now() == 15


@simulated
def test_giving_up_on_a_future_spares_its_request():
    with Batcher(Model(seconds=10).plain, 1) as batcher:
        reply = batcher.submit(1)
        with pytest.raises(TimeoutError):
            reply.result(1)
        with pytest.raises(TimeoutError), Group(timeout=1):
            reply.exception()
        assert (now(), select(reply).value.result(), now()) == (2, 2, 10)


@both_kinds
@pytest.mark.parametrize(
    ("how", "answers", "ends_at"),
    [
        ("returns", [0, 2, RuntimeError], 20),
        ("raises", [CancelledError, CancelledError, RuntimeError], 3),
        ("is cancelled while leaving", [CancelledError, CancelledError, RuntimeError], 5),
    ],
)
@pytest.mark.parametrize("entered", ["with", "async with"])
@simulated
def test_leaving_answers_the_running_the_queued_and_those_waiting_for_room(
    kind, how, answers, ends_at, entered
):
    async def block():
        for n in range(3):
            callers.append(go(outcome, batcher, n))
            await asleep(1)
        if how == "raises":
            raise KeyError

    async def enter():
        async with asyncio.timeout(timeout), batcher:
            await block()

    callers, timeout = [], 5 if "cancelled" in how else None
    batcher = Batcher(getattr(Model(seconds=10), kind), 1, capacity=1)

    def host():
        if entered == "async with":
            return asyncio.run(enter())
        with Group(timeout=timeout) as group:
            return group.go(outcome, plain).result()

    def plain():
        with batcher:
            asyncio.run(block())

    assert outcome(host) == {20: None, 3: KeyError, 5: TimeoutError}[ends_at]
    assert (now(), [caller.result() for caller in callers]) == (ends_at, answers)


@simulated
async def test_leaving_outwaits_a_function_that_finishes_regardless_and_keeps_its_results():
    def stubborn(items):
        with shielded():
            sleep(10)
        return items

    async def host():
        async with Batcher(stubborn, 1) as batcher:
            replies.extend(batcher.submit(n) for n in range(2))
            await asleep(100)

    replies = []
    task = asyncio.create_task(host())
    for _ in range(3):
        await asleep(1)
        task.cancel()
        await asleep(1)
        assert replies[1].cancelled()
    await asyncio.wait([task])
    assert (task.cancelled(), now(), await replies[0]) == (True, 10, 0)


@pytest.mark.parametrize("after", [None, 1])
@simulated
async def test_a_worker_that_asyncio_cancels_strands_nobody(after):
    async with Batcher(Model(seconds=10).coroutine, 1) as batcher:
        replies = [batcher.submit(n) for n in range(2)]
        if after:
            await asleep(after)
        (worker,) = asyncio.all_tasks() - {asyncio.current_task()}
        worker.cancel()
        for reply in replies:
            with pytest.raises(CancelledError):
                await reply
        with pytest.raises(RuntimeError, match="has stopped"):
            await batcher.acall(2)


@simulated
def test_it_serves_only_inside_its_one_block():
    batcher = Batcher(double, 1)
    calls = [batcher, batcher.submit, lambda item: asyncio.run(batcher.acall(item))]
    for call in calls:
        with pytest.raises(RuntimeError, match="only once its `with` block is entered"):
            call(1)
    with batcher:
        with pytest.raises(RuntimeError, match="entered only once"), batcher:
            pass
        assert batcher(1) == 2
    for call in calls:
        with pytest.raises(RuntimeError, match="has stopped"):
            call(1)


async def test_a_call_that_would_block_the_functions_loop_is_refused():
    async with Batcher(Model(seconds=0).coroutine, 1, capacity=1) as batcher:
        reply = batcher.submit(1)
        for call in reply.result, lambda: batcher(2), lambda: batcher.submit(2):
            with pytest.raises(RuntimeError, match="would block the loop"):
                call()
        assert await reply == 2
        assert await asyncio.to_thread(batcher, 3) == 6


@both_kinds
async def test_real_coroutines_share_batches(kind):
    model = Model(seconds=0)
    async with Batcher(getattr(model, kind), 4, timeout=None) as batcher:
        assert await asyncio.gather(*map(batcher.acall, range(8))) == double(range(8))
    assert model.batches == [[0, 1, 2, 3], [4, 5, 6, 7]]


async def test_a_plain_block_in_a_coroutine_runs_an_async_function_on_another_loop():
    with Batcher(Model(seconds=0).coroutine, 1) as batcher:
        assert batcher(1) == 2


async def test_every_wait_shows_in_the_dump():
    def held(items):
        gate.recv()
        return items

    gate = Channel(name="gate")
    batcher = Batcher(held, 1, capacity=0)
    batcher.__enter__()
    callers = [go(batcher, 1)]
    await auntil(lambda: "recv on channel 'gate'" in dump())
    callers.append(asyncio.create_task(batcher.acall(2)))
    await auntil(lambda: "send on channel 'queue of Batcher(held)'" in dump())
    await auntil(lambda: "wait on a request to Batcher(held)" in dump())
    leaving = go(batcher.__exit__, None, None, None)
    await auntil(lambda: "select on task 'held'" in dump())
    gate.send(None)
    await leaving
    first, second = await asyncio.gather(*callers, return_exceptions=True)
    assert (first, type(second)) == (1, RuntimeError)


def test_the_kit_names_a_batch_that_can_never_fill():
    def main():
        with Batcher(double, 2, timeout=None) as batcher:
            batcher(1)

    with pytest.raises(Deadlock, match=r"a request to Batcher\(double\) at .*test_batcher.py"):
        Schedule().run(main)


def test_an_idle_batcher_keeps_neither_requests_nor_results():
    with Batcher(list, 1) as batcher:
        gc.disable()
        try:
            kept = weakref.ref(batcher(Model()))
            until_freed(lambda: kept() is None)
        finally:
            gc.enable()


@pytest.mark.parametrize("raises", [False, True])
def test_a_request_that_races_the_exit_is_answered_or_refused(raises):
    def main():
        with suppress(KeyError), Batcher(double, 2) as batcher:
            caller = go(outcome, batcher, 1)
            if raises:
                raise KeyError
        return caller.result()

    found = {each.error or each.result for each in explore(main, preemptions=1)}
    assert found == {2, RuntimeError} | ({CancelledError} if raises else set())


def test_a_cancel_that_races_the_cut_succeeds_only_if_the_request_is_left_out():
    def main():
        seen = []
        with Batcher(lambda items: seen.extend(items) or items, 2) as batcher:
            reply = batcher.submit(1)
            cancelled = reply.cancel()
        return cancelled, tuple(seen), outcome(reply.result)

    found = {each.error or each.result for each in explore(main, preemptions=2)}
    assert found == {(True, (), CancelledError), (False, (1,), 1)}


@settings(max_examples=30)
@given(
    schedule=schedules(),
    kind=st.sampled_from(["plain", "coroutine"]),
    items=st.lists(st.integers(-2, 9), min_size=1, max_size=5, unique=True),
    size=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {
            "timeout": st.sampled_from([0, 1, None]),
            "workers": st.integers(1, 2),
            "capacity": st.integers(0, 2),
            "isolate": st.booleans(),
        }
    ),
    stays=st.sampled_from([0, 1, 100]),
    raises=st.booleans(),
)
def test_under_any_schedule_each_request_gets_its_own_answer(
    schedule, kind, items, size, options, stays, raises
):
    def main():
        with suppress(KeyError), Batcher(getattr(model, kind), size, **options) as batcher:
            calls = [batcher, lambda item: asyncio.run(batcher.acall(item))]
            callers = [go(outcome, calls[item % 2], item) for item in items]
            sleep(stays)
            if raises:
                raise KeyError
        return [caller.result() for caller in callers]

    model = Model()
    for item, answer in zip(items, schedule.run(main), strict=True):
        batches = [batch for batch in model.batches if item in batch]
        assert all(len(batch) <= size for batch in batches)
        assert len(batches) <= 1 or options["isolate"]
        if answer is RuntimeError:
            assert batches == []
        elif answer is CancelledError:
            assert raises
        elif answer is ArithmeticError:
            assert batches[-1] == [item] if options["isolate"] else min(batches[0]) < 0
        else:
            assert answer == 2 * item


@pytest.mark.parametrize("raised", [None, KeyError()])
def test_ctrl_c_at_any_point_of_leaving_strands_nobody(raised):
    def scenario(point):
        batcher = Batcher(double, 3, timeout=None).__enter__()
        replies = [batcher.submit(n) for n in range(2)]
        # Point 0 is the call of `__exit__` itself, which no Python code can guard.
        with suppress(KeyboardInterrupt), interrupted_at(point + 1, ctrl_c) as struck:
            batcher.__exit__(None, raised, None)
        for n, reply in enumerate(replies):
            assert outcome(reply.result, PATIENCE) in (2 * n, CancelledError)
        return struck

    at_every_point(scenario)


def test_ctrl_c_at_any_point_of_a_call_spares_the_batcher():
    def scenario(point):
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            batcher(1)
        assert batcher(point, timeout=PATIENCE) == 2 * point
        return struck

    with Batcher(double, 2) as batcher:
        at_every_point(scenario)


def test_a_real_ctrl_c_ends_a_call_and_the_function():
    def fn(items):
        until(lambda: "a request to Batcher(fn)" in dump())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        sleep(math.inf)

    with pytest.raises(KeyboardInterrupt), Batcher(fn, 1) as batcher:
        batcher(1)


def test_ctrl_c_inside_an_async_function_reaches_its_loop(capsys):
    async def fn(items):
        raise KeyboardInterrupt

    async def main():
        async with Batcher(fn, 1) as batcher:
            replies.extend(batcher.submit(n) for n in range(2))
            await asleep(PATIENCE)

    replies = []
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert [reply.cancelled() for reply in replies] == [True, True]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("fn", None, TypeError),
        ("size", 0, ValueError),
        ("size", 1.5, TypeError),
        ("timeout", -1, ValueError),
        ("timeout", math.nan, ValueError),
        ("timeout", "1", TypeError),
        ("workers", 0, ValueError),
        ("workers", True, TypeError),
        ("capacity", -1, ValueError),
        ("capacity", None, TypeError),
        ("isolate", "no", TypeError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name} must"):
        Batcher(**{"fn": double, "size": 1, name: value})


PROGRAM = """
from typing import assert_type

from chankit import Batcher

def lengths(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]

async def names(numbers: list[int]) -> tuple[str, ...]:
    return tuple(map(str, numbers))

def single(texts: list[str]) -> int:
    return 1

Batcher(single, 8)  # wrong
with Batcher(lengths, 8) as batcher:
    assert_type(batcher("a"), int)
    assert_type(batcher.submit("a").result(), int)
    batcher(1)  # wrong

async def main() -> None:
    async with Batcher(names, 8) as batcher:
        assert_type(await batcher.acall(1), str)
        assert_type(await batcher.submit(1), str)
        await batcher.acall("a")  # wrong
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    "checker", [["mypy", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]]
)
def test_checkers_infer_the_types_of_requests_and_results(checker, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", *checker, program]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+).* error", report)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert rejected == wrong, report
