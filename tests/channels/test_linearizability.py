"""Concurrent histories must be explained by some order of instants, one inside each call."""

import asyncio
import itertools
import random
import threading
from dataclasses import dataclass

import pytest

from chankit import Broadcast, Cancelled, Channel, Group
from tests.channels.calls import acall, call
from tests.channels.model import BROADCAST, CLOSED, SENT, Model, ModelWithBroadcast
from tests.support import frequent_switches

CANCELLED = "cancelled"
NEVER_WAIT = "close", "subscribe"


@dataclass(frozen=True)
class Call:
    began: int
    returned: int
    cases: tuple  # or a lone ("close", channel) or ("subscribe", channel, capacity, overflow)
    ended: object  # (index, result), None for a timeout, or CANCELLED


def explainable(capacities, history, kind=Model):
    """Search for an order of the calls that the model agrees with."""
    seen = set()

    def search(model, left):
        key = left, repr(vars(model))
        if not left or key in seen:
            return not left
        seen.add(key)
        horizon = min(each.returned for each in left)
        underway = [each for each in left if each.began < horizon]
        return any(search(after, left - done) for after, done in next_steps(model, underway))

    return search(kind(capacities), frozenset(c for c in history if c.ended != CANCELLED))


def next_steps(model, underway):
    for each in underway:
        after, (verb, *arguments) = model.copy(), each.cases[0]
        if verb in NEVER_WAIT:
            getattr(after, verb)(*arguments)
            yield after, {each}
        elif each.ended is None:
            if not any(map(model.ready, each.cases)):
                yield model, {each}
        elif model.ready(case := each.cases[each.ended[0]]):
            if after.do(case) == each.ended[1]:
                yield after, {each}
        elif each.ended[1] == SENT and model.capacities[case[1]] == 0:
            for other in underway:  # a rendezvous is one instant of two calls
                if other.ended and other.ended[1] == ("received", case[2]):
                    yield model, {each, other}


def record_history(seed, make=Channel):
    rng = random.Random(seed)
    capacities = [rng.choice([0, 1, 2]) for _ in range(2)]
    sides = list(itertools.product(["send", "recv"], range(2)))

    def choose(me):
        if rng.random() < 0.03:
            return [("close", rng.randrange(2))]
        return rng.sample(sides, rng.choice([1, 1, 2]))

    return capacities, record(rng, [make(capacity) for capacity in capacities], choose)


def record_broadcast_history(seed):
    """All share a broadcast, a channel and two subscriptions. Each caller may add its own."""
    rng = random.Random(seed)
    capacities = [rng.randrange(3), rng.randrange(2), *[0] * 6]
    channels = [Broadcast(capacities[0]), Channel(capacities[1]), *[None] * 6]
    readable = [[1, 2, 3] for _ in range(4)]

    def subscription(index):
        overflow = rng.choice(["block", "block", "drop_oldest", "drop_newest", "disconnect"])
        return "subscribe", index, rng.choice([1, 2]), overflow

    def choose(me):
        if 4 + me not in readable[me] and rng.random() < 0.1:
            readable[me].append(4 + me)
            return [subscription(4 + me)]
        if rng.random() < 0.05:
            return [("close", rng.choice([BROADCAST, *readable[me]]))]
        if rng.random() < 0.3:
            return [("send", BROADCAST)]
        sides = [("send", BROADCAST), ("send", 1), *[("recv", each) for each in readable[me]]]
        return rng.sample(sides, rng.choice([1, 1, 2]))

    first = [Call(-1 - n, -0.5 - n, (subscription(n),), (0, CLOSED)) for n in (2, 3)]
    for each in first:
        do_at_once(channels, *each.cases[0])
    return capacities, first + record(rng, channels, choose)


def do_at_once(channels, verb, index, *terms):
    if verb == "close":
        channels[index].close()
    else:
        channels[index] = channels[BROADCAST].subscribe(*terms)


def record(rng, channels, choose):
    """Two threads and two loops make the calls that they `choose`, while others cancel them."""
    clock, items, history, start = itertools.count(), itertools.count(), [], threading.Barrier(4)
    current_groups = {}

    def plan(me):
        cases = tuple((*side, next(items)) if side[0] == "send" else side for side in choose(me))
        if cases[0][0] in NEVER_WAIT:
            return cases, None, None
        return cases, rng.choice([0, 0, 1e-5, 1e-3]), rng.randrange(8)

    def begin(me, group, victim):
        if victim != me and victim in current_groups:
            current_groups[victim].cancel()
        current_groups[me] = group
        return next(clock)

    def at_once(cases):
        began = next(clock)
        do_at_once(channels, *cases[0])
        history.append(Call(began, next(clock), cases, (0, CLOSED)))

    def on_a_thread(me, calls):
        start.wait()
        for cases, timeout, victim in calls:
            if victim is None:
                at_once(cases)
                continue
            with Group() as group:
                began = begin(me, group, victim)
                try:
                    ended = call(channels, cases, timeout)
                except Cancelled:
                    ended = CANCELLED
                history.append(Call(began, next(clock), cases, ended))

    async def on_a_loop(me, calls):
        start.wait()
        for cases, timeout, victim in calls:
            if victim is None:
                at_once(cases)
                continue
            async with Group() as group:
                began = begin(me, group, victim)
                try:
                    ended = await acall(channels, cases, timeout)
                except Cancelled:
                    ended = CANCELLED
                history.append(Call(began, next(clock), cases, ended))

    plans = [[plan(me) for _ in range(10)] for me in range(4)]
    with frequent_switches(), Group() as group:
        for me in 0, 1:
            group.go(on_a_thread, me, plans[me])
            group.go(lambda me=me + 2: asyncio.run(on_a_loop(me, plans[me])))
    assert len(history) == 40
    return history


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(5000), marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    ("recorder", "kind"), [(record_history, Model), (record_broadcast_history, ModelWithBroadcast)]
)
@pytest.mark.timeout(600)
def test_histories_are_linearizable(seeds, recorder, kind):
    kinds = set()
    for seed in seeds:
        capacities, history = recorder(seed)
        assert explainable(capacities, history, kind), (seed, capacities, history)
        kinds |= {c.ended if c.ended in (None, CANCELLED) else c.ended[1][0] for c in history}
    assert kinds == {None, CANCELLED, "sent", "received", "closed"}


@pytest.mark.parametrize(
    "later",
    [
        [(("recv", 0), (0, ("received", "b")))],
        [(("recv", 0), None)],
        [(("recv", 0), (0, ("received", "a")))] * 2,
        [(("send", 0, "c"), (0, SENT))],
    ],
    ids=["overtaken", "missed", "repeated", "overfull"],
)
def test_the_checker_rejects_wrong_histories(later):
    calls = [(("send", 0, "a"), (0, SENT)), (("send", 0, "b"), (0, SENT)), *later]
    history = [Call(2 * n, 2 * n + 1, (case,), ended) for n, (case, ended) in enumerate(calls)]
    assert explainable([2], history[:2])
    assert not explainable([2], history)


@pytest.mark.parametrize(
    ("first", "second", "right"),
    [("ab", "ab", True), ("ba", "ba", True), ("ab", "ba", False), ("ab", "b", False)],
)
def test_the_checker_holds_subscribers_to_one_order(first, second, right):
    history = [Call(0, 1, (("subscribe", index, 2, "block"),), (0, CLOSED)) for index in (1, 2)]
    history += [Call(2, 3, (("send", BROADCAST, item),), (0, SENT)) for item in "ab"]
    reads = [(1, item) for item in first] + [(2, item) for item in second]
    for n, (index, item) in enumerate(reads, 2):
        history.append(Call(2 * n, 2 * n + 1, (("recv", index),), (0, ("received", item))))
    assert explainable([0, 0, 0], history, ModelWithBroadcast) == right
