"""Interrupt a call at every point where Python can run a signal handler, one point at a time.

The compiled core has no such points of its own, so `test_signals.py` uses real signals too.
"""

import asyncio
import gc
import itertools
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from unittest import mock

import pytest

from chankit import (
    Cancelled,
    Channel,
    ChannelClosed,
    Group,
    Receiver,
    Sender,
    after,
    dump,
    go,
    select,
    shielded,
    sleep,
)
from chankit._core.caller import current_strand
from chankit._core.frames import outwards
from chankit._core.runtime import Runtime
from chankit.channels import ChannelHolder
from tests.channels.waits import BLOCKING_RECEIVES, BLOCKING_SENDS, each, entries, park, waiting
from tests.support import until


@contextmanager
def interrupted_at(point, handler, modules="chankit."):
    """Call `handler` on entering a function or leaving a C one, for the `point`th time."""
    points, struck = itertools.count(), []

    def profile(frame, event, argument):
        inside = frame.f_globals["__name__"].startswith(modules)
        if isinstance(getattr(argument, "__self__", None), Sender | Receiver):
            inside, event = True, event.replace("exception", "return")  # a compiled call
        if getattr(argument, "__name__", None) == "__enter__" != frame.f_code.co_name:
            return  # Python 3.14 makes this call for a `with` statement, which is its to guard
        if inside and event in ("call", "c_return") and next(points) == point:
            struck.append(True)
            handler()

    if not current_strand().is_cancelled() and current_strand().borrowed is None:
        sleep(0)  # lower the alert that an earlier round raised, or the quick path would be skipped
    gc.disable()  # a finalizer of some earlier test's garbage would take the interruption
    sys.setprofile(profile)
    try:
        yield struck
    finally:
        sys.setprofile(None)
        gc.enable()


def ctrl_c():
    raise KeyboardInterrupt


def at_every_point(scenario):
    """Run `scenario(point)` until it reports that the call ended before that point."""
    points = len(list(itertools.takewhile(scenario, itertools.count())))
    assert points > 0


def receive_on_a_loop(channel):
    return asyncio.run(channel.arecv())


def drain(channel):
    items = []
    with suppress(TimeoutError, ChannelClosed):
        while True:
            items.append(channel.recv(timeout=0))
    return items


@each("send", BLOCKING_SENDS)
@pytest.mark.parametrize("peer", [Channel.recv, BLOCKING_RECEIVES["select"], receive_on_a_loop])
def test_ctrl_c_in_a_send_never_strands_the_receiver(send, peer):
    def scenario(point):
        channel = Channel()
        receiver = park(peer, channel)
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            send(channel, "item")
        if waiting(channel):
            channel.send("item", timeout=0)
        assert receiver.result(timeout=10) == "item"
        return struck

    at_every_point(scenario)


@each("receive", BLOCKING_RECEIVES)
@pytest.mark.parametrize("capacity", [0, 2])
def test_ctrl_c_in_a_receive_costs_at_most_its_own_item(receive, capacity):
    def scenario(point):
        channel = Channel(capacity)
        channel.send_many(range(capacity))
        senders = [park(Channel.send, channel, capacity + n) for n in range(2)]
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            assert receive(channel) == 0
        assert len(channel) == capacity
        assert drain(channel) in (list(range(capacity + 2)), list(range(1, capacity + 2)))
        assert [sender.result(timeout=10) for sender in senders] == [None, None]
        return struck

    at_every_point(scenario)


@each("receive", BLOCKING_RECEIVES)
def test_ctrl_c_in_a_receive_never_loses_the_item_of_the_sender_that_it_admits(receive):
    def scenario(point):
        channel = Channel(1)
        channel.send("first")
        sender = park(Channel.send, channel, "second")
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            receive(channel)
        channel.close()
        assert drain(channel) == ["first" if sender.result(timeout=10) else "second"]
        return struck

    at_every_point(scenario)


@pytest.mark.parametrize("capacity", [0, 1])
@pytest.mark.parametrize("sender", ["coroutine", "callback"])
def test_ctrl_c_in_the_python_code_of_a_step_costs_an_iteration_nothing(sender, capacity):
    def scenario(point):
        channel, received = Channel(capacity), []
        channel.send_many(["first"] * capacity)
        if sender == "callback":
            channel.enqueue_send("last", None, lambda action, item: True)
        else:
            park(lambda _: asyncio.run(channel.asend("last")), channel)
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            for item in channel:
                received.append(item)
                break
        assert received + drain(channel) == ["first"] * capacity + ["last"]
        return struck

    at_every_point(scenario)


@pytest.mark.parametrize("peer", [Channel.recv, receive_on_a_loop])
def test_ctrl_c_in_a_close_wakes_everyone_or_no_one(peer):
    def scenario(point):
        channel = Channel()
        receivers = [park(peer, channel) for _ in range(2)]
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            channel.close()
        if not channel.closed:
            assert waiting(channel) == 2
            channel.close()
        assert all(isinstance(task.result(timeout=10), ChannelClosed) for task in receivers)
        return struck

    at_every_point(scenario)


@each("call", BLOCKING_RECEIVES | {"send": lambda c, **timeout: c.send(1, **timeout)})
def test_ctrl_c_around_a_wait_leaves_no_entry(call):
    def scenario(point):
        channel = Channel()
        with suppress(KeyboardInterrupt, TimeoutError), interrupted_at(point, ctrl_c) as struck:
            call(channel, timeout=1e-9)
        assert go(entries, channel).result(timeout=10) == go(waiting, channel).result(10) == 0
        return struck

    at_every_point(scenario)


@pytest.mark.parametrize("outer", ["send", "recv", "select", "len"])
@pytest.mark.parametrize("inner", ["send", "close"])
def test_a_handler_can_use_the_channel_whose_call_it_interrupted(outer, inner):
    def scenario(point):
        channel, sent, received = Channel(2), ["first"], []
        channel.send("first")

        def handler():
            try:
                channel.close() if inner == "close" else channel.send("inner", timeout=0)
                sent.extend(["inner"] * (inner == "send"))
            except TimeoutError:
                pass

        with suppress(TimeoutError, ChannelClosed), interrupted_at(point, handler) as struck:
            if outer == "send":
                channel.send("outer", timeout=0)
                sent.append("outer")
            elif outer == "len":
                len(channel)
            else:
                received.append(BLOCKING_RECEIVES[outer](channel))
        assert len(channel) <= 2
        assert sorted(received + drain(channel)) == sorted(sent)
        return struck

    at_every_point(scenario)


def test_ctrl_c_in_the_close_of_the_last_sender_lets_it_be_repeated():
    def scenario(point):
        channel = Channel()
        (end,) = channel.senders(1)
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            end.close()
        end.close()
        assert channel.closed
        return struck

    at_every_point(scenario)


def test_ctrl_c_in_a_reset_strands_nobody():
    def scenario(point):
        holder = ChannelHolder()
        holder.reset(0)
        receiver = park(Channel.recv, holder)
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            holder.reset(0)
        holder.close()
        assert isinstance(receiver.result(timeout=10), ChannelClosed)
        return struck

    at_every_point(scenario)


def test_ctrl_c_around_a_locked_block_leaves_it_unlocked():
    def scenario(point):
        channel = Channel()
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck, channel.locked():
            pass
        assert go(len, channel).result(timeout=10) == 0
        return struck

    at_every_point(scenario)


def test_ctrl_c_around_a_shielded_block_leaves_no_shield():
    def scenario(point):
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck, shielded():
            pass
        assert current_strand().scope is None
        return struck

    at_every_point(scenario)


def test_ctrl_c_does_not_make_a_cancellation_forgotten():
    def scenario(point):
        with Group() as group:
            group.cancel()
            with suppress(KeyboardInterrupt, Cancelled), interrupted_at(point, ctrl_c) as struck:
                sleep(0)
            with pytest.raises(Cancelled):
                sleep(0)
        return struck

    at_every_point(scenario)


def test_ctrl_c_anywhere_in_a_group_leaves_no_task_and_no_scope():
    def scenario(point):
        channel, group, tasks = Channel(), Group(timeout=3600, cancel_on_exit=True), []

        def handler():
            # No Python code can guard its own first instruction.
            if sys._getframe(2).f_code is not Group.__exit__.__code__:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt), interrupted_at(point, handler) as struck, group:
            tasks.append(group.go(channel.recv))
        assert all(task.cancelled() for task in tasks) and entries(channel) == 0
        assert current_strand().scope is None
        return struck

    at_every_point(scenario)


def test_ctrl_c_in_a_question_to_a_task_lets_it_finish():
    def scenario(point):
        channel = Channel()
        task = park(Channel.recv, channel)
        modules = "chankit.", "concurrent.", "threading"
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c, modules) as struck:
            task.running()
        channel.send("item")
        assert task.result(timeout=10) == "item"
        return struck

    at_every_point(scenario)


def test_ctrl_c_in_the_start_of_a_thread_comes_out_as_itself_and_strands_nothing():
    def scenario(point):
        group, before = Group(), set(threading.enumerate())
        with suppress(KeyboardInterrupt), group, interrupted_at(point, ctrl_c, modules) as struck:
            group.go(bool)
        started = [thread for thread in set(threading.enumerate()) - before if thread.ident]
        until(lambda: not any(thread.is_alive() for thread in started))
        return struck

    modules = "threading", "chankit._core.threads"
    at_every_point(scenario)


def test_a_helper_thread_that_failed_to_start_is_started_by_its_next_user():
    runtime, rung = Runtime(), Channel(1)
    with mock.patch.object(threading.Thread, "start", side_effect=KeyboardInterrupt):
        for use in lambda: runtime.call_at(0, bool), runtime.shared_loop:
            with pytest.raises(KeyboardInterrupt):
                use()
    runtime.call_at(0, lambda: rung.send("rung"))
    assert rung.recv(timeout=10) == "rung"
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), runtime.shared_loop()).result(timeout=10)


def press_ctrl_c_when(condition):
    # The signal goes to the pressing thread, which is the hard case: nothing wakes the main one.
    thread = threading.Thread(target=lambda: (until(condition), signal.raise_signal(signal.SIGINT)))
    thread.start()
    return thread


on_the_main_thread = pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals need the main thread"
)


@on_the_main_thread
@each("receive", BLOCKING_RECEIVES)
def test_ctrl_c_in_a_parked_receive_puts_a_handed_item_back(receive):
    channel = Channel()

    def hand_over_and_interrupt(*_):
        channel.send("item", timeout=0)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, hand_over_and_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            presser = press_ctrl_c_when(main_thread_is_parked)
            receive(channel)
    finally:
        signal.signal(signal.SIGINT, previous)
    presser.join()
    assert drain(channel) == ["item"]


def main_thread_is_parked():
    return "'MainThread' is parked" in dump()


@on_the_main_thread
@pytest.mark.parametrize("where", ["in the block", "at its end"])
def test_ctrl_c_cancels_a_group_and_comes_out_as_itself(where):
    channel = Channel()
    with pytest.raises(KeyboardInterrupt), Group() as group:
        task = group.go(channel.recv)
        presser = press_ctrl_c_when(lambda: waiting(channel) and main_thread_is_parked())
        if where == "in the block":
            select(Channel())
    presser.join()
    assert task.cancelled() and entries(channel) == 0


def test_ctrl_c_in_a_send_leaves_a_callback_called_or_withdrawable():
    def scenario(point):
        channel, heard = Channel(2), []
        channel.enqueue_recv("me", lambda action, item: not heard.append(item))
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            channel.send("early")
        channel.withdraw("me")
        channel.send("late")
        assert "late" not in heard
        return struck

    at_every_point(scenario)


def test_a_select_sees_a_future_that_a_handler_finishes_at_any_point():
    def scenario(point):
        future, idle = Future(), Channel()
        bystander = park(select, idle, future)
        with interrupted_at(point, lambda: future.set_result(None)) as struck:
            select(future, after(3600), timeout=0)
        if not struck:
            future.set_result(None)
        assert bystander.result(timeout=10).value is future
        return struck

    at_every_point(scenario)


def test_a_loop_that_ctrl_c_stopped_as_it_was_woken_can_be_woken_again():
    def scenario(point):
        channel = Channel()
        with closing(asyncio.new_event_loop()) as loop:
            tasks = [loop.create_task(channel.arecv()) for _ in range(2)]
            loop.run_until_complete(asyncio.sleep(0))
            channel.send("first")
            loop.stop()  # after one turn
            modules = "chankit._core.mailbox", "asyncio.events"
            with (
                suppress(KeyboardInterrupt),
                interrupted_at(point, in_a_handle, modules) as struck,
            ):
                loop.run_forever()
            channel.send("second")
            done = loop.run_until_complete(asyncio.wait_for(asyncio.gather(*tasks), 10))
        assert done == ["first", "second"]
        return struck

    def in_a_handle():
        # Elsewhere it could break the loop itself, or the future that is scheduling its task.
        names = [frame.f_code.co_name for frame in outwards(sys._getframe())]
        if "_run" in names and "_resolve" not in names:
            raise KeyboardInterrupt

    at_every_point(scenario)


def test_a_handler_can_wait_for_a_coroutine_while_it_interrupts_the_waking_of_its_loop():
    async def echo():
        async for item in questions:
            await answers.asend(item)

    def handler():
        questions.send("ping", timeout=10)
        assert answers.recv(timeout=10) == "ping"

    def scenario(point):
        receiver = go(channel.arecv)
        until(lambda: waiting(channel) and waiting(questions))
        with interrupted_at(point, handler) as struck:
            channel.send("item")
        assert receiver.result(timeout=10) == "item"
        return struck

    channel, questions, answers = Channel(), Channel(), Channel()
    with questions:
        go(echo)
        at_every_point(scenario)


@on_the_main_thread
def test_a_cancellation_during_a_handlers_shielded_wait_ends_the_interrupted_one():
    def handler(*_):
        with shielded():
            go(lambda: (until(lambda: waiting(inner)), group.cancel(), inner.send(None)))
            inner.recv()

    outer, inner, previous = Channel(), Channel(), signal.signal(signal.SIGINT, handler)
    try:
        with Group() as group, pytest.raises(Cancelled):
            presser = press_ctrl_c_when(main_thread_is_parked)
            outer.recv(timeout=30)
    finally:
        signal.signal(signal.SIGINT, previous)
    presser.join()
