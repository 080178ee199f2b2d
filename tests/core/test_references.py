"""The compiled core counts its references, and lets the cycle collector see them."""

import asyncio
import gc
import itertools
import math
import sys
import tracemalloc
import weakref
from concurrent.futures import Future
from contextlib import closing, suppress

import pytest

from chankit import Cancelled, Channel, ChannelClosed, Group, after, aselect, go, select
from tests.channels.waits import park
from tests.support import auntil, run_python


class Item:
    pass


def buffered(item):
    channel = Channel(2)
    channel.send(item)
    channel.send_many([item])
    channel.recv(), channel.recv_many(9)
    select(channel.sending(item))
    select(a=channel, b=Channel())
    channel.send_many([item, item])
    channel.close()
    assert list(channel) == [item, item]


def left_in_a_grown_buffer(item):
    channel = Channel(math.inf)
    channel.send_many([item] * 5000)
    channel.recv_many(4990)


def dropped(item):
    for overflow in "drop_oldest", "drop_newest":
        Channel(1, overflow=overflow).send_many([item] * 3)


def refused(item):
    closed = Channel()
    closed.close(OSError(item))
    for channel in Channel(), Channel(of=int), closed:
        for send in channel.send, lambda *items, c=channel, **kw: c.send_many(items, **kw):
            with suppress(TimeoutError, TypeError, ChannelClosed):
                send(item, timeout=1e-9)
    with suppress(TypeError):
        select(Channel().sending(item), {item: item})
    select({item: after(1), 0: Future(), 1: closed.sending(item)}, timeout=1e-9)


def cancelled(item):
    with Group() as group, suppress(Cancelled):
        group.cancel()
        Channel(1).send(item)


def called_back(item):
    channel = Channel()
    channel.enqueue_send(item, item, lambda action, item: True)
    channel.enqueue_recv(item, lambda action, item: False)
    with channel.locked():
        channel.recv()
    channel.enqueue_send(item, item, print)
    channel.withdraw(item)
    channel.enqueue_send(item, item, print)


def between_threads(item):
    channel = Channel()
    with Group() as group:
        group.go(channel.send_many, [item] * 3)
        channel.recv(), select(channel, channel), next(iter(channel))


def put_back(item):
    async def main():
        channel = Channel()
        task = asyncio.create_task(aselect(channel, Channel()))
        await asyncio.sleep(0)
        await channel.asend(item)
        task.cancel()
        await channel.arecv()

    # Not `asyncio.run`, whose handling of signals leaves strings in Python's cache of attributes.
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(main())


USES = [
    buffered,
    left_in_a_grown_buffer,
    dropped,
    refused,
    cancelled,
    called_back,
    between_threads,
    put_back,
]


@pytest.mark.parametrize("use", USES)
def test_every_reference_that_is_taken_is_given_back_once(use):
    item = Item()
    spares = [item] * 1000  # so that one given back twice shows as a count, and not as a crash
    before = sys.getrefcount(item)
    for _ in range(20):
        use(item)
    gc.collect()
    assert sys.getrefcount(item) == before > len(spares)


@pytest.mark.parametrize("use", USES)
def test_no_memory_is_left_behind(use):
    def traced_after(rounds):
        for _ in range(rounds):
            use(Item())
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        # Python's own tables grow now and then. A leak grows every time, by 16 bytes or more.
        sizes = [traced_after(50) for _ in range(6)]
        assert min(b - a for a, b in itertools.pairwise(sizes)) < 50 * 16
    finally:
        tracemalloc.stop()


def test_a_buffer_shrinks_with_its_items():
    channel, items = Channel(math.inf), [None] * 1_000_000
    tracemalloc.start()
    try:
        channel.send_many(items)
        full = tracemalloc.get_traced_memory()[0]
        channel.recv_many(len(items) - 1)
        assert tracemalloc.get_traced_memory()[0] < 20_000 and full > 8 * len(items)
    finally:
        tracemalloc.stop()


def test_a_buffer_keeps_its_order_as_it_wraps_grows_and_shrinks():
    channel, sent, received = Channel(math.inf), 0, []
    for more, fewer in [(3, 2), (6, 5), (1500, 700), (9000, 9500), (1, 200), (5000, 5000)]:
        channel.send_many(range(sent, sent := sent + more))
        received += [channel.recv() for _ in range(fewer // 2)] + channel.recv_many(fewer // 2)
    assert received + channel.recv_many(sent) == list(range(sent))


def parked_on_a_closed_loop(channel, owner):
    async def wait():
        await channel.asend(owner)

    async def start():
        task = asyncio.create_task(wait())
        await auntil(lambda: task._fut_waiter)

    channel.send(None)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    thread = go(loop.run_until_complete, start())  # a thread keeps its parked coroutines
    thread.result(), thread._thread.join(), loop.close()


@pytest.mark.parametrize(
    "tie",
    [
        lambda channel, owner: channel.send(owner),
        lambda channel, owner: channel.send(iter(channel)) or channel.close(OSError(owner)),
        lambda channel, owner: channel.enqueue_recv(owner, print),
        lambda channel, owner: channel.enqueue_recv(None, lambda *_: owner),
        lambda channel, owner: channel.send([channel.sending(owner), channel.locked()]),
        lambda channel, owner: (channel.send(None), channel.enqueue_send(owner, None, print)),
        parked_on_a_closed_loop,
    ],
)
def test_a_cycle_through_a_channel_is_collected(tie):
    owner = Item()
    owner.channel = Channel(1)
    tie(owner.channel, owner)
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None


def test_finalizers_that_use_the_channel_are_never_refused():
    class Noisy:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            heard.append(len(channel))

    channel, heard, threshold = Channel(2, overflow="drop_oldest"), [], gc.get_threshold()
    receiver = park(lambda _: select(channel, channel), channel)
    gc.set_threshold(1, 1, 1_000_000)
    try:
        for _ in range(200):
            channel.send(Noisy())
            Noisy(), channel.send_many([1, 2, 3])
            Noisy(), channel.recv_many(5)
            Noisy(), select(channel, channel, timeout=1e-9)
    finally:
        gc.set_threshold(*threshold)
    del receiver
    gc.collect()
    assert len(heard) == 800


def test_long_chains_are_freed_without_deep_recursion():
    finished = run_python("""
        import threading
        from chankit import Channel

        def main():
            channel = Channel()
            for owner in range(50_000):
                channel.enqueue_recv(None, print)
            for _ in range(50_000):
                channel, inner = Channel(1, name="link"), channel
                channel.send(inner)
            del channel, inner
            print("freed")

        threading.stack_size(4 << 20)
        threading.Thread(target=main).start()
    """)
    assert finished.stdout == "freed\n", finished.stderr
