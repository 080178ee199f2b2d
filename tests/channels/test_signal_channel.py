import asyncio
import signal
import threading
from signal import SIGINT, SIGUSR1, SIGUSR2

import pytest

from chankit import Channel, Group, Received, dump, go, select, signals
from tests.channels.waits import BLOCKING_RECEIVES, each, each_receive, park, waiting
from tests.core.test_interruption import at_every_point, drain, interrupted_at
from tests.support import until


@pytest.fixture
def heard():
    """What an earlier handler of SIGUSR1 is called with."""
    heard = []
    before = signal.signal(SIGUSR1, lambda number, frame: heard.append(number))
    yield heard
    signal.signal(SIGUSR1, before)


def test_signals_come_in_order_and_leaving_closes_and_restores(heard):
    with signals(SIGUSR1, int(SIGUSR2), SIGUSR1) as channel:
        for number in SIGUSR2, SIGUSR1, SIGUSR1:
            signal.raise_signal(number)
    assert [each.name for each in channel] == ["SIGUSR2", "SIGUSR1", "SIGUSR1"]
    assert signal.getsignal(SIGUSR2) is signal.SIG_DFL
    signal.raise_signal(SIGUSR1)
    assert heard == [SIGUSR1]


@each_receive
def test_any_thread_may_read(receive):
    with signals(SIGUSR1) as channel:
        reader = park(receive, channel)
        until(lambda: "signals(SIGUSR1)" in dump())
        signal.raise_signal(SIGUSR1)
        assert reader.result(10) is SIGUSR1


def signal_another_thread(channel):
    until(lambda: waiting(channel))
    signal.pthread_kill(threading.get_ident(), SIGUSR1)


def test_a_signal_that_lands_on_another_thread_wakes_the_main_one():
    with signals(SIGUSR1) as channel, Group() as group:
        group.go(signal_another_thread, channel)
        assert select(channel) == Received(0, SIGUSR1)


async def test_a_signal_that_lands_on_another_thread_wakes_the_main_loop():
    with signals(SIGUSR1) as channel:
        async with Group() as group:
            group.go(signal_another_thread, channel)
            assert await channel.arecv() is SIGUSR1


def test_a_block_may_span_several_loops():
    async def receive(channel):
        go(signal_another_thread, channel)
        return await channel.arecv()

    with signals(SIGUSR1) as channel:
        assert [asyncio.run(receive(channel)) for _ in range(2)] == [SIGUSR1] * 2


def test_none_is_lost_inside_locked_or_in_cancelled_code():
    with signals(SIGUSR1) as channel:
        with Channel().locked():
            signal.raise_signal(SIGUSR1)
        with Group() as group:
            group.cancel()
            signal.raise_signal(SIGUSR1)
        channel._state.run(signal.raise_signal, SIGUSR1)  # inside one of its own steps
    assert list(channel) == [SIGUSR1] * 3


@each("receive", BLOCKING_RECEIVES)
def test_none_is_lost_or_overtakes_at_any_point_of_a_receive(receive):
    def scenario(point):
        with signals(SIGUSR1, SIGUSR2) as channel:
            signal.raise_signal(SIGUSR1)
            with interrupted_at(point, lambda: signal.raise_signal(SIGUSR2)) as struck:
                first = receive(channel)
            assert [first, *drain(channel)] == [SIGUSR1] + [SIGUSR2] * len(struck)
        return struck

    at_every_point(scenario)


@pytest.mark.parametrize("chain", [False, True])
def test_chain_calls_the_earlier_handler_but_not_pythons_for_ctrl_c(heard, chain):
    with signals(SIGUSR1, SIGUSR2, SIGINT, chain=chain) as channel:
        for number in SIGUSR1, SIGUSR2, SIGINT:
            signal.raise_signal(number)
    assert list(channel) == [SIGUSR1, SIGUSR2, SIGINT]
    assert heard == [SIGUSR1] * chain
    assert signal.getsignal(SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("numbers", "kind", "message"),
    [
        ((), ValueError, "at least one signal"),
        ((SIGUSR2, signal.SIGKILL), ValueError, "SIGKILL cannot be caught"),
        ((SIGUSR2, 999), ValueError, "999 is not a valid"),
        (([SIGUSR2],), TypeError, "a signal must be a whole number"),
    ],
)
def test_bad_arguments_install_nothing(numbers, kind, message):
    with pytest.raises(kind, match=message), signals(*numbers):
        pass
    assert signal.getsignal(SIGUSR2) is signal.SIG_DFL


def test_only_the_main_thread_may_enter():
    with pytest.raises(RuntimeError, match="on the main thread"):
        go(signals(SIGUSR1).__enter__).result(10)
