"""In Python, a `NativeChannel` passes `Channel`'s own tests."""

import itertools

import numpy as np
import pytest
from hypothesis import settings

from chankit import Channel
from chankit.native import NativeChannel
from chankit.native.items import ItemType
from tests.channels import test_asyncio, test_channel, test_linearizability, test_model, test_stress
from tests.core import test_interruption
from tests.native.stages import integers
from tests.select import test_select
from tests.tasks import test_task

BORROWED = {
    test_channel: """
        receivers_are_served_oldest_first a_parked_sender_is_not_overtaken
        a_send_with_room_beats_a_zero_timeout close_fails_a_parked_sender_and_the_buffer_drains
        close_gives_every_receiver_the_first_error iteration_drains_and_then_raises_only_an_error
        an_item_sent_as_the_receive_expires_is_returned
        an_item_taken_as_the_send_expires_counts_as_sent a_huge_timeout_waits odd_timeouts
        the_last_of_several_senders_closes_the_channel the_first_sender_to_fail_closes_the_channel
        send_many_says_how_many_went recv_many_waits_for_the_first_item_only
        overflow_drops_and_counts
    """,
    test_asyncio: """
        an_item_handed_to_a_cancelled_task_is_put_back
        items_go_back_in_order_ahead_of_the_buffer_and_past_the_close
        an_item_goes_back_to_the_oldest_waiting_receiver a_send_cancelled_first_is_not_delivered
        a_cancellation_that_lost_to_a_send_stays_owed asyncio_timeout_and_task_group_end_a_wait
        a_timeout_is_never_early_and_needs_no_thread a_waiter_on_a_closed_loop_is_skipped
        a_sender_on_a_closed_loop_is_skipped two_loops_share_a_channel
        async_iteration_raises_the_close_error
    """,
    test_select: """
        parked_duplicates_are_equally_likely biased_takes_the_first_ready_case
        a_select_does_not_meet_itself exactly_one_case_happens_and_no_entry_stays
        a_zero_timeout_is_atomic aselect_takes_tasks_and_threads_sends
    """,
    test_task: "cancel_ends_a_parked_receive cancellation_beats_a_ready_send",
    test_interruption: """
        ctrl_c_in_a_send_never_strands_the_receiver ctrl_c_in_a_receive_costs_at_most_its_own_item
        ctrl_c_in_a_close_wakes_everyone_or_no_one ctrl_c_around_a_wait_leaves_no_entry
        ctrl_c_in_a_parked_receive_puts_a_handed_item_back
    """,
}
for module, names in BORROWED.items():
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names.split()})


class Numbered(ItemType):
    """Any object, as a number that stands for it."""

    def __init__(self):
        super().__init__("int64")
        self.plain = None
        self.objects, self.numbers = {}, itertools.count()

    def pack(self, items, channel):
        # A send_many passes on what it has packed already.
        return super().pack(
            [item if isinstance(item, np.int64) else self.number(item) for item in items], channel
        )

    def number(self, item):
        self.objects[number := next(self.numbers)] = item
        return number

    def unpack(self, items):
        return [self.objects[number] for number in super().unpack(items)]


class AnyObjects(NativeChannel):
    def __init__(self, capacity=0, **options):
        super().__init__(min(capacity, 10_000), of="int64", **options)
        self._state.retype(Numbered())


def entries(channel):
    return sum(map(len, channel._state.parked))


@pytest.fixture(autouse=True)
def native_channels(monkeypatch):
    for module in BORROWED:
        monkeypatch.setattr(module, "Channel", AnyObjects)
        monkeypatch.setattr(module, "entries", entries, raising=False)


class MixedAgainstModel(test_model.ChannelsAgainstModel):
    @staticmethod
    def make(index, capacity):
        return Channel(capacity) if index == 2 else integers(capacity)


TestAgainstModel = MixedAgainstModel.TestCase
TestAgainstModel.settings = settings(stateful_step_count=40)


@pytest.mark.parametrize("capacity", test_stress.CAPACITIES)
def test_every_kind_of_call_together(capacity):
    channel = integers(capacity)
    test_stress.check_traffic(channel)
    assert entries(channel) == 0


@pytest.mark.parametrize("capacity", [0, 3])
def test_asyncio_cancellation_neither_loses_nor_repeats(capacity):
    test_stress.check_asyncio_cancellation(integers(capacity))


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(3000), marks=pytest.mark.heavy)])
@pytest.mark.timeout(600)
def test_histories_are_linearizable(seeds):
    for seed in seeds:
        assert test_linearizability.explainable(
            *test_linearizability.record_history(seed, integers)
        )
