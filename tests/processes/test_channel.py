"""A `ProcessChannel`'s calls, with the other end in another process."""

import asyncio
import copy
import inspect
import math
import pickle
import signal
from contextlib import suppress

import pytest

from chankit import (
    ArraySpec,
    Channel,
    ChannelClosed,
    Closed,
    Group,
    ProcessChannel,
    ProcessPool,
    Received,
    Receiver,
    Sender,
    Sent,
    after,
    dump,
    select,
)
from chankit.processes import support
from tests.channels.waits import (
    BLOCKING_RECEIVES,
    BLOCKING_SENDS,
    each,
    each_receive,
    each_send,
    entries,
    park,
    waiting,
)
from tests.core.test_interruption import (
    at_every_point,
    ctrl_c,
    drain,
    interrupted_at,
    main_thread_is_parked,
    on_the_main_thread,
    press_ctrl_c_when,
)
from tests.processes.peers import needs_rings
from tests.support import until

pytestmark = needs_rings


@pytest.fixture(scope="module")
def elsewhere():
    with ProcessPool(3) as pool:
        yield pool.submit


@pytest.fixture
def no_ticks(monkeypatch):
    """The watcher's rounds would make up for a wake that was lost."""
    monkeypatch.setattr("chankit.processes.watcher.review", lambda: None)


def full():
    channel = ProcessChannel(1)
    channel.send("first")
    return channel


@each_receive
def test_another_process_wakes_receivers_oldest_first(receive, elsewhere, no_ticks):
    channel = ProcessChannel(1)
    tasks = [park(receive, channel) for _ in range(3)]
    elsewhere(channel.send_many, range(3)).result()
    assert [task.result() for task in tasks] == [0, 1, 2]


@each_send
def test_another_process_wakes_senders_oldest_first(send, elsewhere, no_ticks):
    channel = full()
    tasks = [park(send, channel, n) for n in range(2)]
    assert elsewhere(lambda: [channel.recv() for _ in range(3)]).result() == ["first", 0, 1]
    assert [task.result() for task in tasks] == [None, None]


def test_one_change_after_another_wakes_receivers_on_many_channels(elsewhere, no_ticks):
    async def main():
        receives = asyncio.gather(*[channel.arecv() for channel in channels])
        await asyncio.sleep(0)
        elsewhere(lambda: [channel.send(n) for n, channel in enumerate(channels)])
        return await receives

    channels = [ProcessChannel(1) for _ in range(50)]
    assert asyncio.run(main()) == list(range(50))


@each_receive
def test_a_close_elsewhere_ends_a_receive_with_its_error(receive, elsewhere, no_ticks):
    channel = ProcessChannel(1)
    parked = park(receive, channel)
    elsewhere(channel.close, OSError(5, "disk")).result()
    channel.close(ValueError("too late"))
    assert type(error := parked.result().error) is OSError and error.args == (5, "disk")


@each_send
def test_a_close_elsewhere_fails_a_send_and_the_buffer_drains(send, elsewhere, no_ticks):
    channel = full()
    parked = park(send, channel, "refused")
    elsewhere(channel.close).result()
    assert isinstance(parked.result(), ChannelClosed)
    assert channel.closed and list(channel) == ["first"]


def test_a_with_block_passes_on_its_error_and_the_traceback(elsewhere):
    def fail(end):
        with end:
            end.send("before")
            raise KeyError("lost")

    channel = ProcessChannel(1)
    elsewhere(fail, channel.sender).exception()
    assert channel.recv() == "before"
    with pytest.raises(ChannelClosed) as raised:
        list(channel)
    assert isinstance(error := raised.value.error, KeyError) and error is raised.value.__cause__
    assert "in fail" in str(error.__cause__)


@pytest.mark.parametrize("trouble", ["pickling", "unpickling"])
def test_an_error_that_cannot_cross_becomes_a_runtime_error_with_its_text(trouble, elsewhere):
    def fail():
        class Odd(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")
                self.part = (n for n in ()) if trouble == "pickling" else None

        channel.close(Odd("this", "that"))

    channel = ProcessChannel(1)
    elsewhere(fail).result()
    assert type(error := select(channel).error) is RuntimeError
    assert "Odd: this and that" in str(error)


def test_questions_are_answered_for_all_processes(elsewhere):
    channel = ProcessChannel(1)
    assert (len(channel), channel.can_send(), channel.can_recv()) == (0, True, False)
    receiving = elsewhere(channel.recv)
    until(lambda: channel.stats() == (0, 0, 1, 0))
    channel.send("first")
    assert receiving.result() == "first"
    sending = elsewhere(channel.send_many, "ab")
    until(lambda: channel.stats() == (1, 1, 0, 0))
    assert (len(channel), channel.can_send(), channel.can_recv()) == (1, False, True)
    channel.close()
    assert sending.exception().sent == 1 and channel.stats() == (1, 0, 0, 0)


def test_its_settings_cross_with_it(elsewhere):
    def describe(end):
        with suppress(AttributeError):
            end.send("text")
        return type(end), end.capacity, end.name, end.element_type

    channel = ProcessChannel[int](3, name="jobs")
    assert elsewhere(describe, channel.receiver).result() == (Receiver, 3, "jobs", int)
    for end in channel, channel.sender, *channel.senders(1):
        with pytest.raises(TypeError, match="channel 'jobs' takes int, but got str"):
            elsewhere(describe, end).result()
    with pytest.raises(TypeError, match=r"made at test_channel\.py:\d+ takes ArraySpec"):
        elsewhere(describe, ProcessChannel(1, of=ArraySpec("uint8", 3))).result()


@each_send
def test_an_item_of_another_type_is_refused(send):
    channel = ProcessChannel(1, of=int)
    with pytest.raises(TypeError, match="takes int"):
        send(channel, "text")
    assert len(channel) == 0


def test_it_has_the_calls_of_a_channel_but_those_that_need_its_lock():
    def calls(of):
        return {name for name in dir(of) if not name.startswith("_")}

    channel = ProcessChannel(1)
    assert calls(channel) - calls(Channel()) == calls(channel.sender) - calls(Sender) == {"empty"}
    assert calls(Channel()) - calls(channel) == {
        "locked",
        "enqueue_send",
        "enqueue_recv",
        "withdraw",
    }
    assert calls(channel.receiver) == calls(Receiver)


def test_the_last_of_several_senders_closes_it_wherever_they_are(elsewhere):
    channel = ProcessChannel(4)
    first, second = channel.senders(2)
    elsewhere(lambda: (first.send(1), first.close())).result()
    first.close()  # it is the same end
    assert first.closed and not channel.closed
    with pytest.raises(ChannelClosed):
        first.send("late")
    elsewhere(lambda: (second.send(2), second.close()))
    assert list(channel) == [1, 2]


def test_the_first_sender_to_fail_closes_it_for_all(elsewhere):
    first, second = ProcessChannel(1).senders(2)
    elsewhere(first.close, KeyError()).result()
    with pytest.raises(ChannelClosed) as raised:
        second.send(1)
    assert isinstance(raised.value.error, KeyError)


@pytest.mark.parametrize(("overflow", "kept"), [("drop_oldest", [3, 4]), ("drop_newest", [0, 1])])
def test_overflow_elsewhere_drops_and_counts(overflow, kept, elsewhere):
    channel = ProcessChannel(2, overflow=overflow)
    elsewhere(channel.send_many, range(5)).result()
    assert channel.stats().dropped == 3 and channel.recv_many(5) == kept


@pytest.mark.parametrize("overflow", ["drop_oldest", "drop_newest"])
def test_nothing_is_dropped_while_a_receiver_here_waits_for_it(overflow):
    async def main():
        receives = asyncio.gather(*[channel.arecv(timeout=10) for _ in range(50)])
        await asyncio.sleep(0)
        for n in range(25):
            channel.send(n)
        channel.send_many(range(25, 50))
        assert channel.stats().dropped == 0
        return await receives

    channel = ProcessChannel(1, overflow=overflow)
    assert asyncio.run(main()) == list(range(50))


def test_each_item_is_received_or_counted_as_dropped(elsewhere):
    def send(end):
        with end:
            for n in range(5000):
                end.send([n] * 100)

    channel = ProcessChannel(2, overflow="drop_oldest")
    for end in channel.senders(2):
        elsewhere(send, end)
    alike = [len(set(item)) == 1 for item in channel]
    assert all(alike) and len(alike) + channel.stats().dropped == 10_000


def test_select_mixes_it_with_other_cases_and_does_only_one(elsewhere, no_ticks):
    def choose(_):
        return select(inbox=inbox, outbox=sending, local=Channel(), timer=after(3600))

    inbox, outbox = ProcessChannel(1), full()
    sending = outbox.sending("second")
    parked = park(choose, outbox)
    elsewhere(inbox.send, "item").result()
    assert parked.result() == Received("inbox", "item") and inbox.gave(parked.result())
    parked = park(choose, outbox)
    assert elsewhere(outbox.recv).result() == "first"
    assert parked.result() == Sent("outbox")
    parked = park(choose, outbox)
    elsewhere(inbox.close).result()
    assert parked.result() == Closed("inbox", None)
    assert drain(outbox) == ["second"] and entries(inbox) == entries(outbox) == 0


@pytest.mark.parametrize("capacity", [1, 32])
def test_impatient_processes_pass_each_item_once_and_in_order(capacity, elsewhere):
    def send(end, items):
        with end:
            while items:
                items = items[isinstance(select(end.sending(items[0]), timeout=1e-5), Sent) :]
                try:
                    end.send_many(items[:3], timeout=1e-5)
                    items = items[3:]
                except TimeoutError as error:
                    items = items[error.sent :]

    def receive():
        items = []
        with suppress(ChannelClosed):
            while True:
                with suppress(TimeoutError):
                    items += channel.recv_many(3, timeout=1e-5)
                with suppress(TimeoutError), Group(timeout=1e-4), suppress(ChannelClosed):
                    items.append(channel.recv())
        return items

    channel, count = ProcessChannel(capacity), 1000
    far = elsewhere(receive)
    for first, end in enumerate(channel.senders(2)):
        elsewhere(send, end, range(first, count, 2))
    shares = receive(), far.result()
    assert sorted(shares[0] + shares[1]) == list(range(count))
    for share in shares:
        for parity in 0, 1:
            assert (from_one := [n for n in share if n % 2 == parity]) == sorted(from_one)


@each_send
@pytest.mark.parametrize("ending", ["timeout", "cancellation"])
def test_a_send_that_is_cut_short_sends_nothing(send, ending):
    channel = full()
    if ending == "timeout":
        with pytest.raises(TimeoutError):
            send(channel, "never", timeout=0.001)
    else:
        with Group(cancel_on_exit=True) as group:
            group.go(send, channel, "never")
            until(lambda: waiting(channel))
    assert drain(channel) == ["first"] and entries(channel) == 0


async def test_an_item_handed_to_a_cancelled_coroutine_goes_to_another_process(elsewhere):
    channel = ProcessChannel(1)
    task = asyncio.create_task(channel.arecv())
    await asyncio.sleep(0)
    channel.send("item")
    assert len(channel) == 0
    far = elsewhere(channel.recv)
    until(lambda: waiting(channel))
    task.cancel()
    assert await asyncio.wrap_future(far) == "item"


@on_the_main_thread
@each("send", BLOCKING_SENDS)
def test_ctrl_c_ends_a_parked_send(send):
    channel = full()
    with pytest.raises(KeyboardInterrupt):
        presser = press_ctrl_c_when(main_thread_is_parked)
        send(channel, "never")
    presser.join()
    assert drain(channel) == ["first"] and entries(channel) == 0


@each("send", BLOCKING_SENDS)
def test_ctrl_c_in_a_send_never_strands_the_receiver(send, no_ticks):
    def scenario(point):
        channel = ProcessChannel(1)
        receiver = park(Receiver.recv, channel)
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            send(channel, range(3))
        if waiting(channel):
            channel.send(range(3), timeout=0)
        assert receiver.result(timeout=10) == range(3) and len(channel) == 0
        return struck

    at_every_point(scenario)


@each("receive", BLOCKING_RECEIVES)
def test_ctrl_c_in_a_receive_costs_at_most_its_own_item(receive, no_ticks):
    def scenario(point):
        channel = full()
        sender = park(Sender.send, channel, "second")
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            assert receive(channel) == "first"
        assert drain(channel) in (["first", "second"], ["second"])
        assert sender.result(timeout=10) is None
        return struck

    at_every_point(scenario)


class Rebuilt(str):
    """Unpickling it runs Python code, in which Ctrl-C can strike."""

    def __new__(cls, text):
        return super().__new__(cls, text)


@pytest.mark.parametrize("parked", [[], ["second"]], ids=["alone", "with a parked sender"])
def test_ctrl_c_costs_an_iteration_nothing(parked):
    def scenario(point):
        channel, received = ProcessChannel(1), []
        channel.send(Rebuilt("first"))
        for item in parked:
            park(Sender.send, channel, item)
        try:
            with interrupted_at(point, ctrl_c, ("chankit.", __name__)) as struck:
                for item in channel:
                    received.append(item)
                    break
        except KeyboardInterrupt:  # whose traceback must not hold the item
            received += drain(channel)
        else:
            received += drain(channel)
        assert received == ["first", *parked]
        return struck

    at_every_point(scenario)


@on_the_main_thread
def test_real_signals_cost_an_iteration_nothing(elsewhere):
    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    def send():
        with channel:
            for n in range(5000):
                channel.send(n)

    channel, received, armed = ProcessChannel(4), [], []
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    elsewhere(send)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4, 1e-4)
        while not channel.closed or len(channel):
            try:
                armed += [True]
                for item in channel:
                    received += [item]  # with no call, after which a handler could run
                armed.clear()
            except KeyboardInterrupt:
                pass
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert received == list(range(5000))


def test_dump_names_the_channel_and_the_line():
    def worker():
        jobs.recv()

    jobs = ProcessChannel(1, name="far jobs")
    line = inspect.getsourcelines(worker)[1] + 1
    with Group(cancel_on_exit=True) as group:
        group.go(worker)
        until(lambda: "'far jobs'" in dump())
        assert f"'worker' is parked in recv on channel 'far jobs' at {__file__}:{line}" in dump()
    assert "'far jobs'" not in dump()


@pytest.mark.parametrize("capacity", [0, -1, 1.5, True, math.inf, math.nan, "3", None, 2**24 + 1])
def test_bad_capacity(capacity):
    with pytest.raises((TypeError, ValueError), match="capacity"):
        ProcessChannel(capacity)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: ProcessChannel(1, overflow="drop"), "overflow"),
        (lambda: ProcessChannel(1, of=3), "of must"),
        (lambda: ProcessChannel(1).close("why"), "error"),
        (lambda: ProcessChannel(1).recv_many(0), "limit"),
        (lambda: ProcessChannel(1).senders(0), "n must"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises((TypeError, ValueError), match=name):
        call()


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy, ProcessChannel.send])
def test_any_other_pickling_names_the_ways_across(duplicate):
    channel = ProcessChannel(1)
    carrier = [channel] * (duplicate is ProcessChannel.send)
    for end in channel, channel.sender, channel.receiver, *channel.senders(1):
        with pytest.raises(TypeError, match=r"spawn.*ProcessPool.*multiprocessing\.Process"):
            duplicate(*carrier, end)


def test_it_refuses_clearly_where_there_are_no_rings(monkeypatch):
    monkeypatch.setattr(support, "has_rings", lambda: False)
    with pytest.raises(NotImplementedError, match="needs Linux"):
        ProcessChannel(1)
