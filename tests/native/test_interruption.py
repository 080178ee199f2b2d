"""Wherever a signal handler runs, it strands nobody and changes no other call's outcome."""

import asyncio
import sys
from contextlib import suppress

import numpy as np
import pytest

from chankit import Channel, ChannelClosed, select
from chankit._core.mailbox import Mailbox
from chankit.native import layout
from tests.channels.waits import park, waiting
from tests.core.test_interruption import at_every_point, ctrl_c, interrupted_at
from tests.native import stages
from tests.native.stages import LikeWindows, compiled, integers
from tests.support import auntil, until


def is_asleep(waiter):
    return layout.Thread.from_address(waiter.shared._thread).parker == layout.ASLEEP


def test_a_mixed_select_can_be_cancelled_after_its_sender_was_interrupted():
    def scenario(point):
        channel = Channel()
        receiver = park(select, channel, integers())
        until(lambda: is_asleep(next(iter(channel._state.receivers)).waiter))
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            channel.send("item")
        receiver.cancel()
        until(receiver.done)
        assert receiver.cancelled() or receiver.result().value == "item"
        return struck

    at_every_point(scenario)


def test_a_loop_that_is_interrupted_as_it_is_woken_can_be_run_again():
    def scenario(point):
        channel = integers()
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            receiver = loop.create_task(channel.arecv())
            runner.run(auntil(lambda: waiting(channel)))
            channel.send(7)
            loop.stop()  # after one turn, in which it answers the doorbell
            with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
                loop.run_forever()
            runner.run(auntil(receiver.done))
        assert receiver.result() == 7
        return struck

    at_every_point(scenario)


@pytest.mark.parametrize("send", [stages.send, lambda channel, item, _: channel.send(item)])
def test_ctrl_c_in_the_waking_of_a_loop_that_watches_no_sockets(send, monkeypatch):
    def interrupted_once(mailbox, callback):
        interruptions.pop()() if interruptions else post(mailbox, callback)

    channel, interruptions, post = integers(), [ctrl_c], Mailbox.post
    monkeypatch.setattr(Mailbox, "post", interrupted_once)
    with asyncio.Runner(loop_factory=LikeWindows) as runner:
        receiver = runner.get_loop().create_task(channel.arecv())
        runner.run(auntil(lambda: waiting(channel)))
        with pytest.raises(KeyboardInterrupt):
            send(channel, 7, None)
            until(lambda: False)
        runner.run(auntil(receiver.done))
    assert receiver.result() == 7


@compiled
def swallow_a_timeout(channel):
    try:  # noqa: SIM105
        channel.recv(timeout=0)
    except Exception:
        pass


def test_a_handlers_compiled_calls_leave_another_calls_failure_alone():
    idle, closed = integers(), integers()
    closed.close()

    def handler():
        with pytest.raises(ChannelClosed) as raised:
            stages.recv(closed, None)
        assert not hasattr(raised.value, "sent")
        assert stages.either(idle, closed, None)[:2] == (1, False)
        swallow_a_timeout(idle)

    handler()  # compiles
    stages.send_many(integers(), np.arange(0), 0.0)
    channel = integers(2, name="samples")
    with pytest.raises(TimeoutError, match="samples") as raised:
        sys.setprofile(lambda *_: handler())  # at every call and return
        try:
            stages.send_many(channel, np.arange(5), 0.0)
        finally:
            sys.setprofile(None)
    assert raised.value.sent == 2
