import dataclasses
import weakref

import pytest

from chankit import Channel, Group, go
from chankit.channels import ChannelAction
from tests.channels.waits import entries, park

SEND, RECEIVE, CLOSE = ChannelAction.SEND, ChannelAction.RECEIVE, ChannelAction.CLOSE


class Listener:
    def __init__(self, accepts=True):
        self.accepts, self.heard = accepts, []

    def __call__(self, action, item):
        self.heard.append((action, item))
        return self.accepts


def test_a_declined_item_goes_to_the_next_waiter():
    channel, declines, accepts = Channel(), Listener(False), Listener()
    channel.enqueue_recv("a", declines)
    channel.enqueue_recv("b", accepts)
    channel.send("item", timeout=0)
    assert declines.heard == accepts.heard == [(RECEIVE, "item")]
    assert entries(channel) == 0


@pytest.mark.parametrize("capacity", [0, 1])
def test_a_declined_send_delivers_nothing(capacity):
    channel, declines, accepts = Channel(capacity), Listener(False), Listener()
    channel.send_many(["first"] * capacity)
    channel.enqueue_send("no", "a", declines)
    channel.enqueue_send("yes", "b", accepts)
    assert [channel.recv() for _ in range(capacity + 1)] == ["first"] * capacity + ["yes"]
    assert (declines.heard, accepts.heard) == ([(SEND, "no")], [(SEND, "yes")])


def test_a_ready_channel_calls_back_at_once():
    channel, declines, accepts = Channel(1), Listener(False), Listener()
    channel.enqueue_send("no", "a", declines)
    channel.enqueue_send("yes", "a", accepts)
    channel.enqueue_recv("a", declines)
    assert len(channel) == 1
    channel.enqueue_recv("a", accepts)
    assert declines.heard == [(SEND, "no"), (RECEIVE, "yes")]
    assert accepts.heard == [(SEND, "yes"), (RECEIVE, "yes")]
    assert len(channel) == entries(channel) == 0


def test_the_item_of_a_parked_sender_survives_a_decline():
    channel = Channel()
    sender = park(Channel.send, channel, "item")
    channel.enqueue_recv("a", Listener(False))
    assert channel.recv(timeout=0) == "item"
    assert sender.result() is None


def test_an_accepted_send_survives_a_receiver_that_declines():
    channel = Channel()
    channel.enqueue_recv("a", Listener(False))
    channel.enqueue_send("item", "b", Listener())
    assert channel.recv(timeout=0) == "item"


def test_close_is_told_to_queued_and_later_entries():
    channel, listener = Channel(), Listener(False)
    channel.enqueue_send("item", "a", listener)
    channel.close()
    channel.enqueue_recv("a", listener)
    channel.enqueue_send("late", "a", listener)
    assert listener.heard == [(CLOSE, "item"), (CLOSE, None), (CLOSE, "late")]


def test_a_callback_that_raises_is_reported_and_removed(capsys):
    channel = Channel(1)
    channel.enqueue_recv("reentrant", lambda action, item: len(channel))
    channel.send("item")
    assert channel.recv() == "item" and entries(channel) == 0
    assert "already inside" in capsys.readouterr().err


def test_withdraw_takes_one_owner_and_one_side():
    channel, mine, theirs = Channel(), Listener(), Listener()
    channel.enqueue_recv("me", mine)
    channel.enqueue_recv("them", theirs)
    channel.enqueue_recv("me", mine)
    channel.withdraw("me", SEND)
    assert entries(channel) == 3
    channel.withdraw("me")
    channel.close()
    assert (mine.heard, theirs.heard) == ([], [(CLOSE, None)])
    with pytest.raises(ValueError, match="side"):
        channel.withdraw("me", CLOSE)


@pytest.mark.parametrize(
    ("owner", "equal"), [([1], [1]), ({1}, frozenset({1})), (frozenset({1}), {1}), (1, 1.0)]
)
def test_withdraw_finds_an_equal_owner_with_or_without_a_hash(owner, equal):
    channel = Channel()
    for each in owner, [2], 2:
        channel.enqueue_recv(each, Listener())
    channel.withdraw(equal)
    assert entries(channel) == 2


def test_queued_items_are_type_checked():
    with pytest.raises(TypeError, match="takes int"):
        Channel[int]().enqueue_send("1", "a", Listener())


def test_a_callback_is_not_cancelled_with_whoever_set_it_off():
    channel, wakes = Channel(), Channel(1)
    channel.enqueue_recv("me", lambda action, item: wakes.send(action, timeout=0))
    with Group() as group:
        group.cancel()
        channel.close()
    assert wakes.recv(timeout=0) is CLOSE


def test_no_number_of_interrupted_callbacks_leaves_the_channel_locked():
    def interrupted(action, item):
        raise KeyboardInterrupt

    channel = Channel()
    for owner in range(3):
        channel.enqueue_recv(owner, interrupted)
    receiver = park(Channel.recv, channel)
    with pytest.raises(KeyboardInterrupt):
        channel.close()
    assert go(len, channel).result(timeout=10) == 0 and receiver.result(timeout=10)


def test_withdraw_finds_an_owner_whose_hash_changes_or_fails():
    @dataclasses.dataclass(unsafe_hash=True)
    class Counter:
        count: int

    channel, owners = Channel(), [Counter(0), memoryview(bytearray(1))]
    for owner in owners:
        channel.enqueue_recv(owner, Listener())
    owners[0].count += 1
    for left, owner in zip((1, 0), owners, strict=True):
        channel.withdraw(owner)
        assert entries(channel) == left


def test_an_item_that_a_callback_takes_at_once_is_released_outside_the_lock():
    channel, seen = Channel(1), []
    channel.send(item := Listener())
    weakref.finalize(item, lambda: seen.append(len(channel)))
    del item
    channel.enqueue_recv("me", lambda action, item: True)
    assert seen == [0]
