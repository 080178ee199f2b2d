"""Compiled code keeps the promises that Python's calls make."""

import asyncio
import gc
import math
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit, types
from numba.core.runtime import _nrt_python, rtsys
from numba.experimental import structref
from numba.typed import List

from chankit import (
    ArraySpec,
    Cancelled,
    ChannelClosed,
    Group,
    aselect,
    dump,
    go,
    native,
    select,
    shielded,
)
from chankit._core.scope import CancelScope
from chankit.native import NativeChannel
from tests.channels.waits import each, each_receive, each_send, park, waiting
from tests.native import stages
from tests.native.stages import compiled, integers
from tests.support import auntil, until


def _unwrap(channel, outcome):
    key, ok, values = outcome
    if key < 0:
        raise TimeoutError
    if not ok:
        return channel.recv(timeout=0)  # raises, with the error
    return values[key]


def _recv_into(channel, timeout=None):
    array = np.zeros(1, "int64")
    if stages.recv_into(channel, array, timeout) == 0:
        raise ChannelClosed
    return array[0]


def _send_by_select(channel, item, timeout=None):
    key, ok, _ = stages.send_or_receive(channel, item, integers(), timeout)
    if not ok:
        raise TimeoutError if key < 0 else ChannelClosed


RECEIVES = {
    "recv": lambda channel, timeout=None: stages.recv(channel, timeout),
    "recv_into": _recv_into,
    "select": lambda ch, timeout=None: _unwrap(ch, stages.either(integers(), ch, timeout)),
}
SENDS = {
    "send": lambda channel, item, timeout=None: stages.send(channel, item, timeout),
    "send_many": lambda ch, item, timeout=None: stages.send_many(ch, np.array([item]), timeout),
    "select": _send_by_select,
}
each_compiled_receive, each_compiled_send = each("take", RECEIVES), each("give", SENDS)


@each_compiled_receive
@each_receive
def test_receivers_of_both_kinds_are_served_oldest_first(take, receive):
    channel = integers()
    tasks = [park(call, channel) for call in (take, receive, take, receive)]
    stages.send_many(channel, np.arange(4), 0.0)
    assert [task.result() for task in tasks] == [0, 1, 2, 3]


@each_compiled_send
@each_send
def test_a_parked_sender_is_not_overtaken(give, send):
    channel = integers(1, 0)
    tasks = [park(give, channel, 1), park(send, channel, 2)]
    assert stages.recv(channel, 0.0) == 0
    with pytest.raises(TimeoutError):
        give(channel, 3, 0.0)
    assert [stages.recv(channel, 0.0) for _ in tasks] == [1, 2]
    assert [task.result() for task in tasks] == [None, None]


@each_compiled_send
@pytest.mark.parametrize("capacity", [0, 1, 3, 100])
def test_capacity_is_exact(give, capacity):
    channel = integers(capacity)
    for _ in range(2):
        for item in range(capacity):
            give(channel, item, 0.0)
        with pytest.raises(TimeoutError):
            give(channel, -1, 0.0)
        assert [channel.recv(timeout=0) for _ in range(len(channel))] == list(range(capacity))


@each("call", RECEIVES | {"send": lambda channel, timeout: stages.send(channel, 1, timeout)})
def test_timeouts(call):
    channel = integers()
    with pytest.raises(TimeoutError):
        call(channel, -1.0)
    with pytest.raises(ValueError, match="NaN"):
        call(channel, math.nan)
    start = time.monotonic()
    with pytest.raises(TimeoutError):
        call(channel, 0.02)
    assert time.monotonic() - start >= 0.02
    assert waiting(channel) == 0
    tasks = [park(call, channel, timeout) for timeout in (1e300, math.inf)]
    channel.close()
    assert all(isinstance(task.result(), ChannelClosed) for task in tasks)


@each_compiled_send
def test_close_fails_a_parked_sender_and_the_buffer_drains(give):
    channel = integers(1, 7)
    task = park(give, channel, 8)
    stages.close(channel)
    assert isinstance(task.result(), ChannelClosed)
    assert channel.closed
    assert stages.drain(channel) == [7]


@each("take", RECEIVES | {"iteration": stages.drain})
def test_the_close_error_reaches_compiled_code(take):
    channel, error = integers(name="samples"), OSError("disk")
    task = park(take, channel)
    channel.close(error)
    stages.close(channel)
    assert task.result().error is task.result().__cause__ is error
    assert "samples" in str(task.result())


def test_compiled_senders_close_their_own_ends():
    channel = integers(4)
    first, second = channel.senders(2)
    stages.close(first)
    stages.close(first)
    assert (first.closed, channel.closed) == (True, False)
    with pytest.raises(ChannelClosed):
        stages.send(first, 1, None)
    stages.send(second, 2, None)
    second.close()
    assert stages.drain(channel) == [2]


def test_batches_wrap_around_and_say_how_many_went():
    channel, array = integers(5, -1, -2), np.zeros(9, "int64")
    assert channel.recv_many(2) == [-1, -2]
    with pytest.raises(TimeoutError) as raised:
        stages.send_many(channel, np.arange(18)[::2], 0.001)
    assert raised.value.sent == compiled(lambda channel: len(channel))(channel) == 5
    task = park(stages.send_many, channel, np.arange(100, 120), None)
    assert stages.recv_into(channel, array[:6], None) == 6
    assert array[:6].tolist() == [0, 2, 4, 6, 8, 100]
    until(lambda: len(channel) == 5 and waiting(channel))
    channel.close()
    assert task.result().sent == 6


@compiled
def count_keys(a, b, c, biased):
    counts = np.zeros(3, np.int64)
    for _ in range(10_000):
        counts[native.select(a, b, c, biased=biased)[0]] += 1
    return counts


@pytest.mark.parametrize("second", ["full", "closed", "the same"])
def test_ready_cases_are_equally_likely(second):
    a, b = integers(20_000, *range(20_000)), integers(10_000)
    b.send_many(range(10_000)) if second == "full" else b.close()
    b = a if second == "the same" else b
    idle, first, other = count_keys(integers(1), a, b, False)
    assert idle == 0 and abs(first - 5000) < 500 and first + other == 10_000
    assert count_keys(integers(1), a, b, True).tolist() == [0, 10_000, 0]


def test_parked_duplicates_are_equally_likely():
    channel = integers()
    task = go(count_keys, channel, channel, integers(), False)
    stages.send_many(channel, np.arange(10_000), None)
    assert abs(task.result()[0] - 5000) < 500


def test_select_mixes_types_and_directions():
    frames, flags = NativeChannel(1, of=ArraySpec("float32", (2,))), integers(1, 5)
    frame = np.array([1, 9, 2], "float32")[::2]
    frames.send(frame)
    assert stages.send_or_receive(frames, frame, flags, None)[:2] == (1, True)
    key, ok, (flag, received) = stages.either(flags, frames, None)
    assert (key, ok, flag, received.tolist()) == (1, True, 0, [1, 2])
    assert stages.send_or_receive(frames, frame, flags, None)[:2] == (0, True)
    assert frames.recv().tolist() == [1, 2]


def test_channels_can_come_as_a_tuple_but_not_as_globals():
    channels = integers(), integers(1, 5)
    select_among = compiled(lambda channels: native.select(channels, timeout=0))
    assert [select_among(channels) for _ in range(2)] == [(1, True, (0, 5)), (-1, False, (0, 0))]
    first = channels[0]
    with pytest.raises(TypeError, match="as an argument"):
        compiled(lambda: first.recv())()


def test_a_select_does_not_meet_itself():
    channel = integers()
    assert stages.send_or_receive(channel, 1, channel, 0.001)[:2] == (-1, False)
    assert waiting(channel) == 0


def test_a_case_can_turn_to_none():
    @compiled
    def merge(first, second):
        a, b, total = first, second, 0
        while a is not None or b is not None:
            key, ok, values = native.select(a, None, b)
            if ok:
                total += values[key]
            elif key == 0:
                a = None
            else:
                b = None
        return total, native.select(a, b, timeout=0)[0]

    a, b = integers(2, 1, 2), integers(1, 4)
    a.close(), b.close()
    assert merge(a, b) == (7, -1)
    with pytest.raises(ValueError, match="never end"):
        stages.either(None, None, None)
    with pytest.raises(TypeError, match="compiled code"):
        native.select(a)


@compiled
def keep_one_ready(a, b):
    while True:  # each is full in turn, and never both
        a.send(0)
        a.recv()
        b.send(0)
        b.recv()


@compiled
def count_misses(a, b, rounds):
    missed = 0
    for _ in range(rounds):
        key, _, _ = native.select(a.sending(0), b.sending(0), timeout=0)
        if key < 0:
            missed += 1
        else:
            (b if key else a).recv()
    return missed


def count_misses_in_python(a, b, rounds):
    missed = 0
    for _ in range(rounds):
        outcome = select(a.sending(0), b.sending(0), timeout=0)
        if outcome.channel is None:
            missed += 1
        else:
            outcome.channel.recv()
    return missed


@pytest.mark.parametrize(
    ("count", "rounds"), [(count_misses, 300_000), (count_misses_in_python, 5000)]
)
def test_a_zero_timeout_is_atomic_beside_compiled_code(count, rounds):
    a, b = integers(1), integers(1)
    with Group(cancel_on_exit=True) as group:
        group.go(keep_one_ready, a, b)
        until(lambda: len(a) or len(b))
        assert count(a, b, rounds) == 0


@each("call", RECEIVES | {"iteration": stages.drain, "send": lambda ch: stages.send(ch, 1, None)})
def test_cancellation_ends_a_wait(call):
    channel = integers()
    with Group(cancel_on_exit=True) as group:
        task = group.go(call, channel)
        until(lambda: waiting(channel))
    assert task.cancelled() and waiting(channel) == 0


@compiled
def churn(channel):
    while True:
        channel.send(1)
        channel.recv()


def test_a_groups_timeout_ends_code_that_never_waits():
    with pytest.raises(TimeoutError), Group(timeout=0.01):
        churn(integers(1))


def test_cancellation_beats_a_ready_call_except_under_a_shield():
    channel = integers(2, 1, 2)
    with Group() as group:
        group.cancel()
        with shielded():
            assert stages.recv(channel, None) == 1
        for _ in range(2):
            with pytest.raises(Cancelled):
                stages.recv(channel, None)
    assert stages.recv(channel, None) == 2


def test_a_close_that_a_cancellation_caused_is_not_the_end_of_the_stream(monkeypatch):
    channel = integers()
    task = park(stages.drain, channel)
    monkeypatch.setattr(CancelScope, "_poke_strands", lambda _: channel.close())
    task.cancel()
    until(task.done)
    assert task.cancelled()


def test_a_shielded_wait_sleeps_through_a_cancellation():
    channel = integers()
    task = park(shielded()(stages.recv), channel, None)
    task.cancel()
    channel.send(1)
    assert task.result() == 1


async def test_a_group_cancels_compiled_code_that_a_coroutine_calls():
    channel = integers()
    async with Group() as group:
        go(lambda: (until(lambda: waiting(channel)), group.cancel()))
        stages.recv(channel, None)
    assert waiting(channel) == 0


def test_forgetting_nogil_does_not_deadlock():
    source, target = integers(), integers(1)
    with Group() as group:
        group.go(njit(stages.relay.py_func), source, target)
        group.go(lambda: (source.send_many(range(100)), source.close()))
        assert list(target) == list(range(100))


async def test_compiled_code_wakes_threads_and_coroutines_without_the_gil():
    source, target = integers(2), integers()
    coroutine = asyncio.ensure_future(target.arecv())
    await auntil(lambda: waiting(target))
    thread = park(NativeChannel.recv, target)
    relay = park(stages.relay, source, target)
    held = integers(1)
    park(stages.relay, target, held)

    @njit
    def holding_the_gil(source, held):
        for item in range(3):
            source.send(item)
        while len(held) == 0:  # neither this nor a send that finds room lets go of the GIL
            pass

    holding_the_gil(source, held)
    assert (await coroutine, thread.result(), held.recv()) == (0, 1, 2)
    source.close()
    relay.result()


@pytest.mark.parametrize("loops", ["asyncio", "uvloop"])
def test_compiled_code_skips_a_coroutine_whose_loop_is_closed(loops):
    channel, loop = integers(1), pytest.importorskip(loops).new_event_loop()
    task = loop.create_task(channel.arecv())
    task._log_destroy_pending = False
    loop.run_until_complete(auntil(lambda: waiting(channel)))
    loop.close()
    stages.send(channel, 1, None)
    assert channel.recv(timeout=0) == 1


def abandon(loop, coroutine):
    """Park the coroutine on a loop that will never run again."""
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(coroutine)
    with ThreadPoolExecutor() as thread:  # a thread keeps its parked coroutines until it ends
        thread.submit(loop.run_until_complete, auntil(lambda: task._fut_waiter)).result()
    return weakref.ref(task)


@pytest.mark.parametrize("make_loop", [asyncio.new_event_loop, stages.LikeWindows])
@pytest.mark.parametrize(
    "wait", [NativeChannel.arecv, lambda ch: ch.asend(1), lambda ch: aselect(ch, integers())]
)
def test_coroutines_of_closed_loops_do_not_pile_up(make_loop, wait):
    channel, tasks = integers(), []
    for _ in range(3):
        tasks.append(abandon(loop := make_loop(), wait(channel)))
        loop.close()
    gc.collect()
    assert [task() for task in tasks[:2]] == [None, None]
    assert not channel.can_send() and not channel.can_recv()
    gc.collect()
    assert tasks[2]() is None and not any(channel._state.parked)


def test_an_item_handed_to_a_coroutine_whose_loop_then_closes_comes_back():
    channel, loop = integers(), asyncio.new_event_loop()
    abandon(loop, channel.arecv())
    stages.send(channel, 7, None)
    loop.close()
    assert waiting(channel) == 0
    gc.collect()
    assert channel.recv(timeout=0) == 7


async def test_compiled_code_receives_put_back_items_first():
    channel = integers(1)
    tasks = [asyncio.ensure_future(channel.arecv()) for _ in range(2)]
    await auntil(lambda: waiting(channel) == 2)
    for item in range(3):
        stages.send(channel, item, None)
    for task in reversed(tasks):
        task.cancel()
    await asyncio.wait(tasks)
    assert (len(channel), stages.recv(channel, None), stages.recv(channel, None)) == (3, 0, 1)
    assert not channel.can_send()
    assert stages.recv(channel, None) == 2
    assert channel.can_send()


def test_a_loop_that_watches_no_sockets_is_woken_too():
    channel = integers()
    go(lambda: (until(lambda: waiting(channel)), stages.send(channel, 1, None)))
    with asyncio.Runner(loop_factory=stages.LikeWindows) as runner:
        assert runner.run(channel.arecv()) == 1


def test_dump_shows_compiled_waits():
    channel = integers(name="samples")
    task = park(stages.recv, channel, None)
    until(lambda: "is parked in compiled recv on channel 'samples'" in dump())
    channel.send(1)
    assert task.result() == 1 and "samples" not in dump()


def test_a_channel_is_freed_even_after_compiled_code_raised():
    channel = integers()
    state = weakref.ref(channel._state)
    with pytest.raises(TimeoutError):
        stages.recv(channel, 0.0)
    del channel
    gc.collect()
    assert state() is None


@compiled
def recv_from_first(channels):
    return channels[0].recv()


def test_a_channel_that_compiled_code_has_stored_stays_alive():
    @compiled
    def items_of(channel):
        for item in channel:  # noqa: UP028 (Numba has no yield from)
            yield item

    first, second = integers(1, 7), integers(1, 8)
    states = [first._state.ring, second._state.ring]
    generator, listed = items_of(first), List([second])
    del first, second
    gc.collect()
    assert all(ring in native.threads.states for ring in states)
    assert next(generator) == 7
    # This thread is never shown a channel, and so is adopted by the call itself.
    assert go(recv_from_first, listed).result() == 8


@structref.register
class StageType(types.StructRef):
    pass


class Stage(structref.StructRefProxy):
    pass


structref.define_proxy(Stage, StageType, ["source", "others", "gains"])


def test_a_structref_keeps_its_channels_alive():
    @compiled
    def replace_source(stage, channel):
        stage.source = channel

    channels = [integers(1, item) for item in range(4)]
    states = [channel._state.ring for channel in channels]
    stage = Stage(channels[0], (channels[1], 5), np.ones(1))
    replace_source(stage, channels[2])
    del channels
    gc.collect()
    assert [ring in native.threads.states for ring in states] == [True, True, True, False]
    assert compiled(lambda stage: (stage.source.recv(), stage.others[0].recv()))(stage) == (2, 1)


def test_a_stored_channel_keeps_its_stand_in_through_the_cycle_collector():
    cycle = integers().senders(2)
    cycle[0]._native_end().pinned, stand_in = 1, cycle[0]._stand_in.ring
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert stand_in in native.threads.states


def test_cancellation_reaches_code_that_finds_its_channel_in_a_list(monkeypatch):
    monkeypatch.setattr(native.threads, "_spare", [])  # a used one may happen to be alert
    channel = integers()
    listed = List([channel])
    task = park(lambda channel: (len(channel), recv_from_first(listed)), channel)
    task.cancel()
    until(task.done)
    assert task.cancelled()


async def test_a_coroutine_is_not_cancelled_in_place_of_another():
    async def innocent():
        return recv_from_first(listed)

    listed = List([integers(1, 5)])
    task = asyncio.create_task(innocent())
    async with Group() as group:
        group.cancel()
        with pytest.raises(Cancelled):
            stages.recv(integers(), None)
        await asyncio.shield(task)
    assert await task == 5


def test_arrays_are_freed_however_a_call_ends():
    channel, frame = NativeChannel(1, of=ArraySpec("float32", (2,))), np.zeros(4, "float32")[::2]

    def calls():
        stages.send(channel, frame, 0.0)
        stages.recv(channel, 0.0)
        with pytest.raises(TimeoutError):
            stages.recv(channel, 0.0)
        stages.either(integers(), channel, 0.0)

    gc.collect()  # other tests' garbage would count as freed
    _nrt_python.memsys_enable_stats()
    try:
        before = rtsys.get_allocation_stats()
        calls()
        after = rtsys.get_allocation_stats()
    finally:
        _nrt_python.memsys_disable_stats()
    assert after.alloc - before.alloc == after.free - before.free > 0
