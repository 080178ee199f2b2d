"""Real signals, at instants that nobody chooses. Each test is a program, so as to own its timer."""

import signal
import textwrap

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")

# `struck(work)` calls `work` until it returns, and Ctrl-C keeps landing in it.
STORM = """
import asyncio, itertools, random, signal, threading
from chankit import *

chance, armed, strikes = random.Random(0), False, 0

def strike(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt

def struck(work):
    global armed, strikes
    while True:
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 2e-4))
            result = work()
            armed = False
            return result
        except KeyboardInterrupt:
            strikes += 1

def from_a_thread(channel, items):
    for item in items:
        channel.send(item)

def by_select(channel, items):
    for item in items:
        select(channel.sending(item), Channel())

def from_a_loop(channel, items, loops=[]):
    with asyncio.Runner() as runner:
        loops.append(runner.get_loop())  # Python would drop a Ctrl-C in the loop's finalizer.
        runner.run(channel.asend_many(items))

def until_enough_strikes():
    for start in itertools.count(0, 50):
        if strikes >= 300:
            return
        yield range(start, start + 50)

signal.signal(signal.SIGALRM, strike)
"""


def in_a_storm(source, fewest_strikes=300):
    finished = run_python(STORM + textwrap.dedent(source) + "print(strikes)")
    assert finished.stderr == "" and int(finished.stdout) >= fewest_strikes


@pytest.mark.parametrize("send", ["from_a_thread", "by_select", "from_a_loop"])
def test_iteration_is_exact(send):
    in_a_storm(f"""
        def produce():
            with channel:
                for items in until_enough_strikes():
                    {send}(channel, items)
                    sent.extend(items)

        def consume():
            for item in channel:
                received.append(item)

        for capacity in 0, 1, 16:
            channel, sent, received, strikes = Channel(capacity), [], [], 0
            producer = go(produce)
            struck(consume)
            producer.result()
            assert received == sent
    """)


def test_an_interrupted_send_happens_at_most_once_and_strands_nobody():
    in_a_storm("""
        async def on_a_loop():
            return [item async for item in channel]

        def produce():
            while strikes < 300:
                channel.send(item := next(numbers))
                sent.append(item)
                select(channel.sending(item := next(numbers)), Channel())
                sent.append(item)

        channel, numbers, sent = Channel(), itertools.count(), []
        readers = go(on_a_loop), go(list, channel), go(lambda: asyncio.run(on_a_loop()))
        struck(produce)
        channel.close()
        received = [item for reader in readers for item in reader.result(timeout=30)]
        assert len(received) == len(set(received)) and set(sent) <= set(received)
        assert not channel._state.senders and not channel._state.receivers
    """)


def test_a_handler_can_send_on_the_channel_that_it_interrupts():
    in_a_storm("""
        def send_too(*_):
            global strikes
            channel.send("handler")
            strikes += 1

        channel, sent, received = Channel(float("inf")), 0, []
        signal.signal(signal.SIGALRM, send_too)
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        while strikes < 300:
            channel.send_many(["main"])
            select(channel.sending("main"), Channel())
            received += channel.recv_many(9)
            sent += 2
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        channel.close()
        received += channel
        assert (received.count("main"), received.count("handler")) == (sent, strikes)
    """)


def test_ctrl_c_ends_the_list_of_a_channel_that_is_never_empty():
    in_a_storm(
        """
        channel, items = Channel(float("inf")), []
        channel.send_many(range(3_000_000))
        channel.close()
        struck(lambda: items.extend(channel))  # no Python code runs in this loop
        assert items == list(range(3_000_000))
    """,
        fewest_strikes=10,
    )


def test_ctrl_c_ends_the_wait_for_a_locked_channel():
    in_a_storm(
        """
        def hold():
            with channel.locked():
                held.set()
                release.wait()

        channel, held, release = Channel(1), threading.Event(), threading.Event()
        holder = go(hold)
        held.wait()
        struck(lambda: strikes < 3 and channel.send("never"))
        release.set()
        assert len(channel) == 0 and holder.result() is None
    """,
        fewest_strikes=3,
    )
