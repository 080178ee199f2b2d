"""`lines=`: switches inside the code of the modules that it names."""

import asyncio
import re
import sys
import threading
import types

import cachetools
import pytest
from hypothesis import given, settings

from chankit import Channel, Group
from chankit.testing import Schedule, TooManySteps, schedules
from tests.testing.gallery import examples_until_failure
from tests.testing.support import failures, outcomes, together

HERE = [__name__]
count = 0


@pytest.fixture(autouse=True)
def leaves_no_tracer():
    yield
    if sys.version_info >= (3, 12):
        assert "chankit" not in map(sys.monitoring.get_tool, range(6))


def twice(function):
    with Group() as group:
        group.go(function)
        group.go(function)


def of_a_global():
    def add():
        global count
        count += 1

    globals()["count"] = 0
    twice(add)
    return count


def of_a_closure_variable():
    def add():
        nonlocal total
        total += 1

    total = 0
    twice(add)
    return total


def of_an_attribute():
    def add():
        counter.total += 1

    counter = types.SimpleNamespace(total=0)
    twice(add)
    return counter.total


def of_an_item():
    def add():
        totals[0] += 1

    totals = [0]
    twice(add)
    return totals[0]


def of_a_slice():
    def add():
        marks[:] = [*marks, None]

    marks = []
    twice(add)
    return len(marks)


def between_two_lines():
    def add():
        total = totals[-1]
        totals.append(total + 1)

    totals = [0]
    twice(add)
    return totals[-1]


def in_a_generator():
    def adds():
        yield
        totals[0] += 1

    totals = [0]
    twice(lambda: list(adds()))
    return totals[0]


def in_two_event_loops():
    async def add():
        totals[0] += 1

    totals = [0]
    twice(lambda: asyncio.run(add()))
    return totals[0]


@pytest.mark.parametrize(
    "lost_update",
    [
        of_a_global,
        of_a_closure_variable,
        of_an_attribute,
        of_an_item,
        of_a_slice,
        between_two_lines,
        in_a_generator,
        in_two_event_loops,
    ],
)
def test_it_finds_a_lost_update(lost_update):
    assert outcomes(lost_update, preemptions=1) == {2}
    assert outcomes(lost_update, preemptions=1, lines=HERE) == {1, 2}
    assert outcomes(lost_update, preemptions=1, lines=HERE, reduce=True) == {1, 2}


def test_a_package_stands_for_its_modules_and_no_others():
    assert outcomes(of_an_item, preemptions=1, lines=["tests"]) == {1, 2}
    assert outcomes(of_an_item, preemptions=1, lines=["tests.testing.support"]) == {2}


def test_a_module_object_and_a_store_with_a_long_argument():
    module = types.ModuleType("made_here")
    unused = ", ".join(f"name{number}" for number in range(300))
    source = f"def add(never=False):\n global total\n if never: {unused}\n total += 1"
    exec(source, vars(module))

    def main():
        module.total = 0
        twice(module.add)
        return module.total

    assert outcomes(main, preemptions=1, lines=[module]) == {1, 2}


@pytest.mark.parametrize("stdlib", [False, True])
@pytest.mark.parametrize("guard", [threading.Lock, threading.RLock, Channel])
def test_a_lock_or_locked_mends_it(guard, stdlib):
    def main():
        def add():
            with lock.locked() if guard is Channel else lock:
                totals[0] += 1

        lock, totals = guard(), [0]
        twice(add)
        return totals[0]

    assert outcomes(main, preemptions=1, lines=HERE, stdlib=stdlib) == {2}


def test_the_story_shows_the_lines_and_its_schedule_replays():
    def main():
        assert of_a_global() == 2

    story = failures(main, preemptions=1, lines=[sys.modules[__name__]])[0].schedule.story
    place = f"(test_lines.py:{of_a_global.__code__.co_firstlineno + 3})"
    assert f"`count += 1`  {place}" in story
    assert f"-- preempted before the store to count  {place}" in story
    printed = re.search(r"Schedule\(.*\)(?=\.run)", story)[0]
    assert printed.endswith(f", lines=['{__name__}'])")
    assert eval(printed).run(of_a_global) == 1


def test_a_loop_on_one_line_lets_others_run_and_can_be_unwound():
    def main(raised):
        flags = []
        with Group() as group:
            group.go(flags.extend, raised)
            while not flags: pass  # noqa: E701  # fmt: skip

    Schedule(lines=HERE).run(main, [True])
    with pytest.raises(TooManySteps) as caught:
        Schedule(lines=HERE, max_steps=500).run(main, [])
    assert "remain" not in "".join(caught.value.__notes__)


@pytest.mark.parametrize(
    ("lines", "kind", "words"),
    [
        ("json", TypeError, "a list of modules"),
        (None, TypeError, "a list of modules"),
        ([len], TypeError, "modules or their names"),
        (["no.such.module"], ValueError, "'no.such.module', which cannot be found"),
        ([""], ValueError, "cannot be found"),
        (["sys"], ValueError, "compiled"),
    ],
)
def test_bad_lines(lines, kind, words):
    for make in (Schedule, schedules, lambda **keywords: outcomes(bool, **keywords)):
        with pytest.raises(kind, match=words):
            make(lines=lines)


def a_shared_cache(locked):
    cache = cachetools.LRUCache(2)
    square = cachetools.cached(cache, lock=threading.Lock() if locked else None)(lambda n: n * n)
    together(lambda: [square(1), square(2)], lambda: [square(3), square(1)])
    assert len(cache) == cache.currsize == 2


CACHETOOLS = {"stdlib": True, "lines": ["cachetools"]}


def test_it_finds_the_race_in_a_cachetools_cache():
    assert all(examples_until_failure(a_shared_cache, seed, **CACHETOOLS) for seed in range(3))


@settings(max_examples=50)
@given(schedules(**CACHETOOLS))
def test_and_none_with_its_lock(schedule):
    schedule.run(a_shared_cache, True)
