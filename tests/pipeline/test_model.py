"""Random pipelines, with random failures and early exits, against plain generators.

A schedule fails by itself if any task is left behind. Each item is a tuple of the source's
numbers that it stands for, so the totals can be checked from outside.
"""

import itertools
import math
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chankit import Channel, Pipeline, asleep, sleep
from chankit.testing import explore, schedules
from tests.pipeline.helpers import Numbers, drain, fails_at, same


class Bad(Exception):
    pass


OPTIONS = {
    "retried map": {"retries": 1, "rate": 9},
    "equipped map": {"resource": nullcontext, "rng": True},
    "timed map": {"timeout": 0.5},
    "timed batch": {"timeout": 0.5},
}


class Step(NamedTuple):
    kind: str
    number: int
    bad: frozenset
    awaits: bool
    workers: int
    capacity: int

    def check(self, item):
        if item[0] in self.bad:
            raise Bad(item)
        return item

    def function(self):
        return {
            "map": self.check,
            "filter": lambda item: self.check(item)[0] % 3 != self.number,
            "flat_map": lambda item: [(each,) for each in self.check(item)],
        }[self.kind.split()[-1]]

    def add_to(self, pipeline, ordered):
        if self.kind in ("batch", "timed batch"):
            collate = lambda items: self.check(sum(items, ()))  # noqa: E731
            options = {"capacity": self.capacity, **OPTIONS.get(self.kind, {})}
            return pipeline.batch(self.number + 1, collate=collate, **options)
        if self.kind == "timed list":
            lists = pipeline.batch(self.number + 2, timeout=0.5, capacity=self.capacity)
            return lists.map(lambda items: sleep(1) or sum(items, ()), capacity=0)
        if self.kind == "buffer":
            return pipeline.buffer(self.capacity)
        if self.kind == "lossy buffer":
            return pipeline.buffer(self.workers, "drop_oldest" if self.awaits else "drop_newest")
        if self.kind == "to_host":
            return pipeline.to_host(capacity=self.capacity)
        if self.kind in ("take", "skip"):
            return getattr(pipeline, self.kind)(2 * self.number, capacity=self.capacity)
        if self.kind == "shuffle":
            return pipeline.shuffle(1 if ordered else 3, capacity=self.capacity)
        if self.kind == "window":
            windows = pipeline.window(self.number + 1, self.workers, capacity=self.capacity)
            return windows.map(lambda items: sum(items, ()), capacity=0)
        if self.kind == "frames":
            frames = pipeline.frames(self.number + 1, self.workers, capacity=self.capacity)
            return frames.map(lambda rows: tuple(rows.tolist()), capacity=0)
        if self.kind == "through":
            return pipeline.through(arelay if self.awaits else relay, capacity=self.capacity)
        if self.kind == "merge":
            return Pipeline.merge(Pipeline([]), pipeline, capacity=self.capacity)
        if self.kind == "broadcast":
            return pipeline.broadcast(same, lambda branch: branch.through(lambda *_: None))
        fn = self.function()

        def plain(item, *extras):
            sleep(item[0] % 2)
            return fn(item)

        async def awaiting(item, *extras):
            await asleep(item[0] % 2)
            return fn(item)

        return getattr(pipeline, self.kind.split()[-1])(
            awaiting if self.awaits else plain,
            workers=self.workers,
            ordered=ordered,
            capacity=self.capacity,
            **OPTIONS.get(self.kind, {}),
        )

    def model(self, items, failures):
        """`failures` is a list if the run goes on after one, else `None`."""
        if self.kind.split()[-1] not in ("batch", "map", "filter", "flat_map"):
            yield from self.rearranged(items)
            return
        for item in batches(items, self.number + 1) if self.kind == "batch" else items:
            try:
                result = self.check(item) if self.kind == "batch" else self.function()(item)
            except Bad:
                if failures is None:
                    raise
                failures.append(item)
            else:
                yield from {"filter": [item] * bool(result), "flat_map": result}.get(
                    self.kind, [result]
                )

    def rearranged(self, items):
        if self.kind in ("take", "skip"):
            bounds = (0, 2 * self.number) if self.kind == "take" else (2 * self.number, None)
            return itertools.islice(items, *bounds)
        if self.kind == "frames":
            items = ((number,) for item in items for number in item)
        if self.kind in ("window", "frames"):
            return windows(items, self.number + 1, self.workers)
        return items


def windows(items, size, hop):
    seen = []
    for item in items:
        seen.append(item)
        if len(seen) >= size and (len(seen) - size) % hop == 0:
            yield sum(seen[-size:], ())


def batches(items, size):
    held = []
    try:
        for item in items:
            held.append(item)
            if len(held) == size:
                yield sum(held, ())
                held = []
    except Bad:
        yield from [sum(held, ())] * bool(held)
        raise
    yield from [sum(held, ())] * bool(held)


def relay(inbox, outbox):
    for item in inbox:
        outbox.send(item)


async def arelay(inbox, outbox):
    with outbox:
        async for item in inbox:
            await outbox.asend(item)


KINDS = "map", "filter", "flat_map", "batch", "buffer", "through", "merge", "broadcast"
KINDS += "retried map", "equipped map", "take", "skip", "shuffle", "window", "frames", "to_host"
UNPREDICTABLE = "timed map", "timed batch", "timed list", "lossy buffer"
NOT_ONE_FOR_ONE = "through", "broadcast", "window", "frames"
SOURCES = "list", "iterator", "async", "channel", "indexed"


def steps(*kinds):
    step = st.builds(
        Step,
        st.sampled_from(kinds),
        st.integers(0, 2),
        st.frozensets(st.integers(0, 11), max_size=2),
        st.booleans(),
        st.integers(1, 3),
        st.integers(0, 2),
    )
    return st.lists(step, min_size=1, max_size=4)


def source_of(kind, items):
    if kind == "indexed":
        return Pipeline.indexed(items, workers=2, capacity=1)
    if kind == "replacing":
        data = Numbers(len(items), lambda index: fails_at((1,), (4,))(items[index]))
        return Pipeline.indexed(data, shuffle=True, on_error="replace", workers=2, capacity=1)

    async def awaiting():
        for item in items:
            yield item

    def channel():
        with Channel(len(items)) as filled:
            filled.send_many(items)
        return filled

    sources = {"list": items, "iterator": iter(items), "async": awaiting, "channel": channel}
    return Pipeline(sources[kind], capacity=1)


def consume(pipeline, limit, survives):
    errors = Channel(math.inf)
    with pipeline.run(errors=errors if survives else None) as run:
        items, error = drain(itertools.islice(run, limit))
    errors.close()
    return items, error, [failure.error.args[0] for failure in errors], run.stats()


@settings(max_examples=max(150, settings().max_examples))
@given(
    schedule=schedules(),
    chain=steps(*KINDS),
    kind=st.sampled_from(SOURCES),
    length=st.integers(0, 9),
    limit=st.none() | st.integers(0, 6),
    survives=st.booleans(),
)
def test_ordered_pipelines_equal_the_model(schedule, chain, kind, length, limit, survives):
    source = [(number,) for number in range(length)]
    pipeline = source_of(kind, source)
    expected, failures = iter(source), [] if survives else None
    for step in chain:
        pipeline, expected = step.add_to(pipeline, True), step.model(expected, failures)
    wanted, wanted_error = drain(itertools.islice(expected, limit))

    items, error, reported, stats = schedule.run(consume, pipeline, limit, survives)

    assert (items, repr(error)) == (wanted, repr(wanted_error))
    kinds = {step.kind for step in chain}
    runs_through = limit is None and "take" not in kinds
    if survives and runs_through:
        assert sorted(reported) == sorted(failures)
    assert stats.abandoned >= 0
    if runs_through and error is None and "broadcast" not in kinds:
        assert stats.abandoned == 0
    if not kinds.intersection(NOT_ONE_FOR_ONE):
        assert stats.added == 0
        assert stats.delivered == sum(map(len, items))
        assert stats.failed == sum(map(len, reported)) + (len(error.args[0]) if error else 0)
        if runs_through and error is None:
            assert (stats.taken, stats.abandoned) == (length, 0)


@settings(max_examples=max(60, settings().max_examples))
@given(
    schedule=schedules(),
    chain=steps("map", "filter", "flat_map", "shuffle"),
    survives=st.booleans(),
)
def test_unordered_pipelines_lose_and_repeat_nothing(schedule, chain, survives):
    source = [(number,) for number in range(6)]
    pipeline, expected, failures = Pipeline(source), iter(source), []
    for step in chain:
        pipeline, expected = step.add_to(pipeline, False), step.model(expected, failures)
    wanted = list(expected)

    items, error, reported, _ = schedule.run(consume, pipeline, None, survives)

    if survives or not failures:
        assert (sorted(items), sorted(reported), error) == (wanted, sorted(failures), None)
    else:
        assert error.args[0] in failures
        assert len(set(items)) == len(items)
        assert set(items) <= set(wanted)
        if len(chain) == 1:
            assert {item for item in wanted if item < error.args[0]} <= set(items)


@settings(max_examples=max(100, settings().max_examples))
@given(
    schedule=schedules(),
    chain=steps(*[kind for kind in KINDS if kind not in NOT_ONE_FOR_ONE], *UNPREDICTABLE),
    kind=st.sampled_from([*SOURCES, "replacing"]),
    ordered=st.booleans(),
    limit=st.integers(0, 6),
    max_failures=st.sampled_from([0, 1, None]),
)
def test_each_item_comes_out_one_way(schedule, chain, kind, ordered, limit, max_failures):
    pipeline, failures, left = source_of(kind, [(number,) for number in range(9)]), [], []
    for step in chain:
        pipeline = step.add_to(pipeline, ordered)

    def consume():
        reports = {"errors": failures.append, "max_failures": max_failures}
        if max_failures == 0 and kind != "replacing":
            reports = {}  # so that links are bare
        with pipeline.run(on_abandon=left.append, **reports) as run:
            return *drain(itertools.islice(run, limit)), run

    def numbers(nested):
        return [nested] if type(nested) is int else [n for part in nested for n in numbers(part)]

    items, error, run = schedule.run(consume)

    stats, failed = run.stats(), [each.item for each in failures]
    assert (len(numbers(items)), len(numbers(left))) == (stats.delivered, stats.abandoned)
    if not isinstance(error, TimeoutError):  # which does not say its item
        failed += error.args if error else ()
        assert len(numbers(failed)) == stats.failed
    if kind != "replacing":
        assert Counter(numbers([items, failed, left])) <= Counter(range(stats.taken))
        assert stats.added == 0


@pytest.mark.parametrize("ordered", [True, False])
def test_every_schedule_of_two_workers_and_a_failure(ordered):
    def main():
        items, error = drain(Pipeline(range(2)).map(fails_at(1), workers=2, ordered=ordered))
        return items, error.args

    outcomes = explore(main, preemptions=0)
    assert len(outcomes) > 1
    assert {repr((each.result, each.error)) for each in outcomes} == {"(([0], (1,)), None)"}
