"""State machines hold channels, broadcasts and select to the model, parked calls included."""

import asyncio
import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from chankit import Broadcast, Channel, ChannelClosed
from chankit._core.compiled import seed_choices
from tests.channels.calls import acall, call
from tests.channels.model import BROADCAST, Model, ModelWithBroadcast, Wait
from tests.support import auntil

CHANNELS = st.integers(0, 2)
SIDES = st.lists(
    st.tuples(st.sampled_from(["send", "recv"]), CHANNELS), min_size=1, max_size=3, unique=True
)


class ChannelsAgainstModel(RuleBasedStateMachine):
    """Calls park as coroutines on a loop that runs only between rules, so nothing races."""

    @staticmethod
    def make(index, capacity):
        """The channel under test, for integers. Other kinds of channel override this."""
        return Channel(capacity)

    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.items = itertools.count()
        self.tasks = {}
        # Hypothesis replays its examples, so select must choose alike each time.
        seed_choices(0)

    @initialize(capacities=st.tuples(*[st.integers(0, 3)] * 3))
    def make_channels(self, capacities):
        self.model = Model(capacities)
        self.channels = [self.make(index, capacity) for index, capacity in enumerate(capacities)]

    def teardown(self):
        for task in self.tasks.values():
            task.cancel()
            self.finish(task)
        self.loop.close()

    def finish(self, task):
        self.loop.run_until_complete(auntil(task.done))
        return None if task.cancelled() else task.result()

    def cases(self, sides):
        return [(*side, next(self.items)) if side[0] == "send" else side for side in sides]

    def check(self, cases, ended):
        assert ended is not None, "a ready case was missed"
        index, result = ended
        assert self.model.ready(cases[index])
        assert self.model.do(cases[index]) == result

    @rule(sides=SIDES)
    def try_now(self, sides):
        cases = self.cases(sides)
        ended = call(self.channels, cases, timeout=0)
        if any(map(self.model.ready, cases)):
            self.check(cases, ended)
        else:
            assert ended is None

    @rule(sides=SIDES)
    def wait(self, sides):
        cases = self.cases(sides)
        task = self.loop.create_task(acall(self.channels, cases, timeout=None))
        if any(map(self.model.ready, cases)):
            self.check(cases, self.finish(task))
        else:
            self.loop.run_until_complete(asyncio.sleep(0))
            self.model.parked.append(wait := Wait(cases))
            self.tasks[wait] = task

    @precondition(lambda self: self.tasks)
    @rule(data=st.data())
    def cancel(self, data):
        wait = self.model.parked.pop(data.draw(st.integers(0, len(self.model.parked) - 1)))
        task = self.tasks.pop(wait)
        task.cancel()
        assert self.finish(task) is None

    @rule(channel=CHANNELS, count=st.integers(1, 5))
    def send_many(self, channel, count):
        items = list(itertools.islice(self.items, count))
        expected = 0
        while expected < count and self.model.can("send", channel):
            self.model.do(("send", channel, items[expected]))
            expected += 1
        if expected == count:
            self.channels[channel].send_many(items, timeout=0)
            return
        with pytest.raises(ChannelClosed if self.model.closed[channel] else TimeoutError) as raised:
            self.channels[channel].send_many(items, timeout=0)
        assert raised.value.sent == expected

    @rule(channel=CHANNELS, limit=st.integers(1, 5))
    def recv_many(self, channel, limit):
        if not self.model.can("recv", channel):
            with pytest.raises(ChannelClosed if self.model.closed[channel] else TimeoutError):
                self.channels[channel].recv_many(limit, timeout=0)
            return
        items = self.channels[channel].recv_many(limit, timeout=0)
        assert min(limit, max(1, len(self.model.buffers[channel]))) <= len(items) <= limit
        for item in items:
            assert self.model.do(("recv", channel)) == ("received", item)

    @rule(channel=CHANNELS, really=st.integers(0, 3))
    def sometimes_close(self, channel, really):
        if really == 3:
            self.channels[channel].close()
            self.model.close(channel)

    def the_same_waits_have_ended(self):
        for wait, task in list(self.tasks.items()):
            if wait.ended:
                assert self.finish(self.tasks.pop(wait)) == wait.ended
            else:
                assert not task.done()

    @invariant()
    def agrees(self):
        self.the_same_waits_have_ended()
        for index, channel in enumerate(self.channels):
            stats = channel.stats()
            assert len(channel) == len(self.model.buffers[index])
            assert channel.closed == self.model.closed[index]
            assert channel.can_send() == self.model.can("send", index)
            assert channel.can_recv() == self.model.can("recv", index)
            assert stats.waiting_senders == len(self.model.waiting("send", index))
            assert stats.waiting_receivers == len(self.model.waiting("recv", index))


TestChannelsAgainstModel = ChannelsAgainstModel.TestCase
TestChannelsAgainstModel.settings = settings(stateful_step_count=40)


PLAIN, SUBSCRIPTIONS = 1, [2, 3, 4]
TERMS = st.tuples(
    st.integers(1, 2),
    st.sampled_from(["block", "drop_oldest", "block", "drop_newest", "disconnect"]),
)
SENDERS, RECEIVERS = st.sampled_from([BROADCAST, PLAIN]), st.sampled_from([*SUBSCRIPTIONS, PLAIN])
MIXED_SIDES = st.lists(
    st.tuples(st.just("send"), SENDERS) | st.tuples(st.just("recv"), RECEIVERS),
    min_size=1,
    max_size=3,
    unique=True,
)


class BroadcastAgainstModel(ChannelsAgainstModel):
    """A broadcast, a plain channel and three subscriptions, which come and go."""

    @initialize(replay=st.integers(0, 3), capacity=st.integers(0, 1), terms=st.tuples(*[TERMS] * 3))
    def make_channels(self, replay, capacity, terms):
        self.model = ModelWithBroadcast([replay, capacity, 0, 0, 0])
        self.channels = [Broadcast(replay), Channel(capacity), None, None, None]
        for index, each in zip(SUBSCRIPTIONS, terms, strict=True):
            self.subscribe(index, each)

    def subscribe(self, index, terms):
        self.channels[index] = self.channels[BROADCAST].subscribe(*terms)
        self.model.subscribe(index, *terms)

    @rule(index=st.sampled_from(SUBSCRIPTIONS), terms=TERMS)
    def subscribe_again(self, index, terms):
        self.channels[index].close()
        self.model.close(index)
        self.subscribe(index, terms)

    @rule(sides=MIXED_SIDES)
    def try_now(self, sides):
        super().try_now(sides)

    @rule(sides=MIXED_SIDES)
    def wait(self, sides):
        super().wait(sides)

    @rule(count=st.integers(1, 5))
    def send_many(self, count):
        super().send_many(BROADCAST, count)

    @rule(channel=RECEIVERS, limit=st.integers(1, 5))
    def recv_many(self, channel, limit):
        super().recv_many(channel, limit)

    @rule(channel=RECEIVERS | SENDERS, really=st.integers(0, 3))
    def sometimes_close(self, channel, really):
        super().sometimes_close(channel, really)

    @invariant()
    def agrees(self):
        self.the_same_waits_have_ended()
        model, broadcast = self.model, self.channels[BROADCAST]
        assert [len(each) for each in self.channels] == [len(each) for each in model.buffers]
        assert [each.closed for each in self.channels] == model.closed
        assert broadcast.subscribers == len(model.overflows)
        assert broadcast.can_send() == model.can("send", BROADCAST)
        assert broadcast.stats().waiting_senders == len(model.waiting("send", BROADCAST))
        for index in SUBSCRIPTIONS:
            subscription = self.channels[index]
            assert subscription.can_recv() == model.can("recv", index)
            assert subscription.stats().waiting_receivers == len(model.waiting("recv", index))


TestBroadcastAgainstModel = BroadcastAgainstModel.TestCase
TestBroadcastAgainstModel.settings = settings(stateful_step_count=40)
