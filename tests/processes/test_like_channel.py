"""Within one process, a `ProcessChannel` passes `Channel`'s own tests."""

import pytest
from hypothesis import settings

from chankit import Channel, ProcessChannel, Received, select
from tests.channels import test_asyncio, test_channel, test_linearizability, test_model, test_stress
from tests.channels.waits import entries
from tests.core import test_interruption
from tests.processes.peers import needs_rings
from tests.select import test_select
from tests.tasks import test_task

pytestmark = needs_rings

# The others need a capacity of 0, or that the receiver gets the very object that was sent.
BORROWED = {
    test_channel: """
        receivers_are_served_oldest_first a_parked_sender_is_not_overtaken
        a_send_with_room_beats_a_zero_timeout close_fails_a_parked_sender_and_the_buffer_drains
        close_gives_every_receiver_the_first_error iteration_drains_and_then_raises_only_an_error
        with_passes_on_no_base_exception an_item_sent_as_the_receive_expires_is_returned
        a_huge_timeout_waits odd_timeouts overflow_drops_and_counts
        the_last_of_several_senders_closes_the_channel the_first_sender_to_fail_closes_the_channel
        send_many_says_how_many_went recv_many_waits_for_the_first_item_only
    """,
    test_asyncio: """
        an_item_handed_to_a_cancelled_task_is_put_back
        items_go_back_in_order_ahead_of_the_buffer_and_past_the_close
        an_item_goes_back_to_the_oldest_waiting_receiver asyncio_timeout_and_task_group_end_a_wait
        a_waiter_on_a_closed_loop_is_skipped two_loops_share_a_channel
        async_iteration_raises_the_close_error
    """,
    test_select: "aselect_takes_tasks_and_threads_sends",
    test_task: "cancel_ends_a_parked_receive cancellation_beats_a_ready_send",
    test_interruption: """
        ctrl_c_in_a_close_wakes_everyone_or_no_one ctrl_c_around_a_wait_leaves_no_entry
        ctrl_c_in_the_close_of_the_last_sender_lets_it_be_repeated
        ctrl_c_in_a_parked_receive_puts_a_handed_item_back
    """,
}
for module, names in BORROWED.items():
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names.split()})


@pytest.fixture(autouse=True)
def process_channels(monkeypatch):
    def make(capacity=1, **options):
        return ProcessChannel(capacity, **options)

    for module in BORROWED:
        monkeypatch.setattr(module, "Channel", make)


def of_either_kind(capacity):
    return ProcessChannel(capacity) if capacity else Channel()


class MixedAgainstModel(test_model.ChannelsAgainstModel):
    @staticmethod
    def make(index, capacity):
        return of_either_kind(capacity)


TestAgainstModel = MixedAgainstModel.TestCase
TestAgainstModel.settings = settings(
    stateful_step_count=40, max_examples=settings().max_examples // 3
)


@pytest.mark.parametrize("capacity", [1, 64])
def test_every_kind_of_call_together(capacity):
    channel = ProcessChannel(capacity)
    test_stress.check_traffic(channel, each=300)
    assert entries(channel) == 0


def test_asyncio_cancellation_neither_loses_nor_repeats():
    test_stress.check_asyncio_cancellation(ProcessChannel(2), count=500)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(1000), marks=pytest.mark.heavy)])
@pytest.mark.timeout(600)
def test_histories_are_linearizable(seeds):
    for seed in seeds:
        capacities, history = test_linearizability.record_history(seed, of_either_kind)
        assert test_linearizability.explainable(capacities, history), (seed, capacities, history)


def test_a_select_does_not_time_out_between_two_cases_of_which_one_is_always_ready(monkeypatch):
    def fill_after_looking():
        monkeypatch.undo()
        state.ring.put(state.courier.pack("theirs"))  # as another process would
        return False

    state = (channel := ProcessChannel(1))._state
    monkeypatch.setattr(state, "can_recv", fill_after_looking)
    assert select(channel.sending("ours"), channel, timeout=0) == Received(1, "theirs")
