import asyncio
import math
import threading
import weakref
from unittest import mock

import pytest

from chankit import TimedOut, after, go, now, select, tick
from chankit._core.runtime import REAL
from chankit._core.timer_heap import TimerHeap
from tests.channels.waits import BLOCKING_RECEIVES, each, each_receive, entries, park
from tests.support import auntil, until


@each_receive
def test_after_fires_once_and_stays_open(receive):
    start, timer = now(), after(0.005)
    assert start + 0.005 <= receive(timer) <= now()
    assert select(timer, timeout=0.01) == TimedOut() and not timer.closed
    assert not hasattr(timer, "send")


def test_no_stale_tick_follows_a_reset_or_a_stop():
    for timer in after(0), tick(0.001):
        until(timer.can_recv)
        timer.reset(3600)
        assert not timer.can_recv()
        timer.reset(0.001)
        until(timer.can_recv)
        timer.stop()
        assert select(timer, timeout=0.005) == TimedOut()


async def test_a_tick_put_back_after_a_reset_is_discarded():
    timer = after(3600)
    task = asyncio.create_task(timer.arecv())
    await auntil(lambda: timer.stats().waiting_receivers)
    timer.reset(0)
    assert timer.stats().waiting_receivers == 0
    timer.reset(3600)
    task.cancel()
    await asyncio.wait([task])
    assert not timer.can_recv()


@each_receive
def test_a_reset_reaches_a_parked_receiver(receive):
    timer = after(math.inf)
    parked = park(receive, timer)
    timer.reset(0.001)
    assert parked.result() <= now()


def test_a_slow_reader_misses_ticks_and_the_rest_keep_to_the_grid(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(REAL, "now", lambda: clock[0])
    ticker = tick(1)
    clock[0] = 105.5
    assert ticker.recv_many(9) == [101]
    clock[0] = 106.25
    assert ticker.recv_many(9) == [106]


@each("receive", BLOCKING_RECEIVES)
def test_a_timer_thread_that_cannot_start_says_so_and_the_timer_still_works(receive, monkeypatch):
    monkeypatch.setattr(REAL, "_timers", TimerHeap())
    timer, refusal = after(3600), RuntimeError("can't start new thread")
    with (
        mock.patch.object(threading.Thread, "start", side_effect=refusal),
        pytest.raises(RuntimeError, match="can't start new thread"),
    ):
        receive(timer)
    assert entries(timer) == 0 and go(timer.stop).result(timeout=10) is None
    parked = park(receive, timer)
    timer.reset(0.001)
    assert parked.result(timeout=10) <= now()


def test_timers_need_no_thread_each_and_are_collected():
    after(0.001).recv()
    threads = set(threading.enumerate())
    timers = [tick(3600) for _ in range(500)]
    assert select(*timers, timeout=0.001) == TimedOut()
    assert set(threading.enumerate()) <= threads
    state = weakref.ref(timers[0]._state)
    del timers
    assert state() is None


@pytest.mark.parametrize(
    "call",
    [lambda: after(math.nan), lambda: after(None), lambda: tick(0), lambda: tick(1).reset(-1)],
)
def test_bad_seconds(call):
    with pytest.raises((TypeError, ValueError), match="seconds"):
        call()
