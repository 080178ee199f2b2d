import asyncio
import dataclasses
import itertools
import math
import pickle
import pprint
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import Future

import pytest

from chankit import Channel, Closed, Group, Received, Sent, TimedOut, aselect, go, select
from chankit._core.futures import latch_of
from tests.channels.waits import entries, park, waiting
from tests.support import frequent_switches, until


def holding(*items):
    channel = Channel(math.inf)
    channel.send_many(items)
    return channel


def test_outcomes_match_by_key():
    jobs, results, stop, error = holding("job"), Channel(1), Channel(), OSError()
    match select(job=jobs, stop=stop, idle=None):
        case Received("job", job) as outcome:
            assert job == "job" and outcome.channel is jobs
            assert jobs.gave(outcome) and jobs.receiver.gave(outcome) and not stop.gave(outcome)
    assert select(None, jobs, results.sending(1)) == Sent(2)
    assert select({("any", "key"): results}) == Received(("any", "key"), 1)
    assert select(jobs, out=results.sending(2)).channel is results
    assert select(jobs, None, timeout=0) == select(timeout=0.001) == TimedOut()
    stop.close(error)
    assert select(jobs, stop=stop) == select(stop=stop.sending(1)) == Closed("stop", error)
    assert not stop.gave(select(stop))


@pytest.mark.parametrize("second", ["buffered", "send", "closed", "future", "callback"])
def test_ready_cases_are_equally_likely(second):
    closed, finished, called_back = Channel(), Future(), Channel()
    closed.close()
    finished.set_result(None)
    for item in range(10_000):
        called_back.enqueue_send(item, None, lambda action, item: True)
    case = {
        "buffered": holding(*range(10_000)),
        "send": holding().sending(0),
        "closed": closed,
        "future": finished,
        "callback": called_back,
    }[second]
    cases = Channel(), Channel(), holding(*range(10_000)), case
    chosen = Counter(select(*cases).key for _ in range(10_000))
    assert set(chosen) == {2, 3} and 4500 <= chosen[2] <= 5500


def test_parked_duplicates_are_equally_likely():
    channel = Channel()

    async def parked(*cases, **options):
        asyncio.get_running_loop().call_soon(channel.send, None)
        return (await aselect(*cases, **options)).key

    async def main():
        idle = Channel()
        chosen = Counter([await parked(channel, idle, channel) for _ in range(10_000)])
        assert set(chosen) == {0, 2} and 4500 <= chosen[0] <= 5500
        assert {await parked(channel, channel, biased=True) for _ in range(50)} == {0}

    asyncio.run(main())


def test_biased_takes_the_first_ready_case():
    first, second = holding(*range(50)), holding(*range(50))
    keys = [select(Channel(), first, second, biased=True).key for _ in range(100)]
    assert keys == [1] * 50 + [2] * 50


def test_a_select_does_not_meet_itself():
    channel = Channel()
    assert select(channel, channel.sending(1), timeout=0.001) == TimedOut()


def test_exactly_one_case_happens_and_no_entry_stays():
    a, b, c = Channel(), Channel(), Channel()
    task = park(lambda _: select(a, b, c.sending("unsent")), c)
    a.send("taken")
    assert not b.can_send() and not c.can_recv()
    assert task.result() == Received(0, "taken")
    assert entries(a) == entries(b) == entries(c) == 0


def test_a_callback_can_use_a_channel_that_a_waiting_select_has_passed():
    def relay(action, item):
        selects.append(task := go(select, b.sending("never"), a, biased=True, timeout=0))
        until(lambda: task._begun)
        return len(b) == 1

    channels, selects = [Channel(1), Channel(1)], []
    for a, b in itertools.permutations(channels):  # in one order, the select locks `b` first
        b.send("full")
        a.enqueue_recv(None, relay)
        a.send("item")
        assert selects.pop().result(timeout=10) == TimedOut() and b.recv() == "full"


def test_outcomes_are_dataclasses():
    outcome = Received("key", [1], "channel")
    assert dataclasses.asdict(outcome) == {"key": "key", "value": [1], "channel": "channel"}
    assert dataclasses.replace(outcome, value=2) == Received("key", 2) != Closed("key", 2)
    assert pprint.pformat(Sent(1), width=1) == repr(Sent(1)) == "Sent(key=1, channel=None)"
    assert pickle.loads(pickle.dumps(outcome)) == outcome and not isinstance(outcome, Hashable)


def test_a_zero_timeout_is_atomic():
    a, b = holding("token"), holding("token")

    def pass_tokens_around():
        # Each thread holds at most one of the two tokens, so one is always there for the other.
        for _ in range(3000):
            outcome = select(a, b, timeout=0)
            assert outcome != TimedOut()
            (b if outcome.channel is a else a).send("token")

    with frequent_switches(), Group() as group:
        group.go(pass_tokens_around)
        group.go(pass_tokens_around)
    assert len(a) + len(b) == 2


def test_futures():
    future, idle = Future(), Channel()
    for _ in range(1000):
        assert select(future, timeout=1e-9) == TimedOut()
    assert len(future._done_callbacks) == 1 and not latch_of(future).waiting
    task = park(lambda _: select(idle, done=future), idle)
    future.set_exception(OSError())
    assert task.result() == select(done=future) == Received("done", future)


async def test_aselect_takes_tasks_and_threads_sends():
    channel = Channel()
    task = go(lambda: (until(lambda: waiting(channel)), channel.send("item")))
    assert await aselect(item=channel, never=Future()) == Received("item", "item")
    assert await aselect(task) == Received(0, task)


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        (lambda ready: select(ready, 3), TypeError, "case 1 is a int"),
        (lambda ready: select(a=ready, b=[ready]), TypeError, r"case 'b'.*select\(\*cases\)"),
        (lambda ready: select(ready, ready.sender), TypeError, r"sending\(item\)"),
        (lambda ready: select(ready, timeout=math.nan), ValueError, "timeout"),
        (lambda ready: select(ready, biased=ready), TypeError, "biased"),
        (lambda ready: select(), ValueError, "no timeout"),
        (lambda ready: select(None, a=None, timeout=math.inf), ValueError, "never end"),
        (lambda ready: asyncio.run(aselect({})), ValueError, "never end"),
    ],
)
def test_bad_input_is_named_and_takes_nothing(call, error, name):
    ready = holding("item")
    with pytest.raises(error, match=name):
        call(ready)
    assert len(ready) == 1
