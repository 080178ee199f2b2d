from unittest import mock

import pytest

from chankit import Channel, ChannelClosed, Received, select
from chankit.channels import ChannelHolder
from tests.channels.waits import each_receive, each_send, park


@each_receive
@each_send
def test_an_empty_holder_refuses_transfers(receive, send):
    holder = ChannelHolder()
    for call in lambda: receive(holder), lambda: send(holder, 1), lambda: holder.element_type:
        with pytest.raises(RuntimeError, match="empty"):
            call()


def test_an_empty_holder_answers_no_and_does_nothing_else():
    holder, calls = ChannelHolder(), []
    holder.enqueue_send(1, "me", lambda *args: calls.append(args))
    holder.enqueue_recv("me", lambda *args: calls.append(args))
    holder.withdraw("me")
    with holder.locked():
        holder.close()
    assert not (holder.initialized or holder.closed or holder.can_send() or holder.can_recv())
    assert (holder.capacity, len(holder), calls) == (None, 0, [])


def test_it_forwards_to_its_channel():
    holder = ChannelHolder()
    holder.reset(2, of=int)
    with pytest.raises(TypeError, match="takes int"):
        holder.send("1")
    holder.send(1)
    holder.close()
    assert (holder.capacity, holder.element_type, holder.initialized) == (2, int, True)
    assert select(holder) == Received(0, 1)


@each_receive
def test_reset_ends_the_calls_on_the_old_channel(receive):
    holder = ChannelHolder()
    holder.reset(0, of=int)
    parked = park(receive, holder)
    holder.reset(1, of=str)
    assert isinstance(parked.result(), ChannelClosed)
    holder.send("new")
    assert receive(holder) == "new"


def test_a_bad_reset_keeps_the_channel():
    holder = ChannelHolder()
    holder.reset(1, of=int)
    with pytest.raises(ValueError, match="capacity"):
        holder.reset(-1, of=int)
    assert holder.can_send()


def test_locked_holds_the_channel_that_a_reset_installed_meanwhile():
    holder = ChannelHolder()
    holder.reset(1)
    old, locked = holder._state, Channel.locked

    def reset_first(channel):
        patch.stop()
        loan = locked(channel)
        holder.reset(2)
        return loan

    patch = mock.patch.object(Channel, "locked", reset_first)
    patch.start()
    with holder.locked():
        holder.send_many("ab")
    assert old.is_closed() and len(holder) == 2
