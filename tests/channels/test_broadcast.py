"""What the model does not cover: errors, lifetimes, interruptions and other kinds of caller."""

import asyncio
import gc
import math
import tracemalloc
import weakref
from contextlib import suppress

import pytest

from chankit import (
    Broadcast,
    Channel,
    ChannelClosed,
    Closed,
    Group,
    Pipeline,
    SlowSubscriber,
    dump,
    select,
)
from tests.channels.waits import (
    ASYNC_RECEIVES,
    BLOCKING_RECEIVES,
    BLOCKING_SENDS,
    each,
    each_receive,
    each_send,
    park,
)
from tests.core.test_interruption import at_every_point, ctrl_c, drain, interrupted_at
from tests.support import auntil, frequent_switches, until


class Item:
    pass


@each_send
@each_receive
def test_a_send_reaches_every_parked_subscriber(send, receive):
    news = Broadcast()
    readers = [park(receive, news.subscribe()) for _ in range(2)]
    assert news.stats().waiting_receivers == 2
    send(news, "item")
    assert [reader.result(10) for reader in readers] == ["item", "item"]


@each_send
def test_a_send_that_times_out_reached_nobody(send):
    news = Broadcast(replay=5)
    roomy, full, later = news.subscribe(), news.subscribe(1), news.subscribe()
    news.send(1)
    with pytest.raises(TimeoutError):
        send(news, 2, timeout=0.001)
    assert [drain(each) for each in (roomy, full, later, news.subscribe())] == [[1]] * 4


def test_the_replay_comes_on_top_of_the_capacity():
    news = Broadcast(replay=3)
    news.send_many(range(10))
    feed = news.subscribe(1)
    news.send(10, timeout=0)
    assert not news.can_send()
    assert feed.recv_many(3) == [7, 8, 9]
    assert not news.can_send()
    assert feed.recv() == 10


def test_a_close_comes_after_the_buffer_and_after_a_late_subscribers_replay():
    news, error = Broadcast(replay=1, name="news"), OSError()
    early = news.subscribe()
    news.send_many("ab")
    news.close(error)
    for feed, items in (early, ["a", "b"]), (news.subscribe(), ["b"]):
        assert feed.recv_many(9) == items
        assert select(feed) == Closed(0, error)
        with pytest.raises(ChannelClosed, match="broadcast 'news' is closed") as raised:
            list(feed)
        assert raised.value.error is error
    assert news.subscribers == 0


def test_each_overflow_is_its_own_subscribers_affair():
    news = Broadcast()
    oldest, newest, slow = (
        news.subscribe(2, overflow) for overflow in ("drop_oldest", "drop_newest", "disconnect")
    )
    whole = news.subscribe(math.inf)
    news.send_many(range(5), timeout=0)
    assert [each.stats().dropped for each in (oldest, newest, whole, news)] == [3, 3, 0, 6]
    assert [drain(each) for each in (oldest, newest, whole)] == [[3, 4], [0, 1], [0, 1, 2, 3, 4]]
    assert news.subscribers == 3
    assert slow.recv_many(9) == [0, 1]
    with pytest.raises(ChannelClosed, match="the subscription to") as raised:
        list(slow)
    assert isinstance(raised.value.error, SlowSubscriber)


@each_send
@pytest.mark.parametrize("how", ["close", "with", "drop", "collect"])
def test_unsubscribing_frees_a_blocked_sender(send, how):
    news = Broadcast()
    slow, other = news.subscribe(1), news.subscribe()
    news.send(1)
    sender = park(send, news, 2)
    if how == "close":
        slow.close()
    elif how == "with":
        with slow:
            pass
    elif how == "drop":
        del slow
    else:
        slow.cycle = slow
        del slow
        gc.collect()
    assert sender.result(10) is None
    assert (drain(other), news.subscribers) == ([1, 2], 1)


def test_a_subscription_may_be_dropped_inside_a_step():
    news = Broadcast()
    feeds = [news.subscribe(1)]
    news.send(1)
    sender = park(Broadcast.send, news, 2)
    news._state.run(feeds.clear)
    assert sender.result(10) is None


def test_a_dropped_items_finalizer_may_use_the_broadcast():
    news, counts = Broadcast(replay=1), []
    feed = news.subscribe(1, "drop_oldest")
    news.send(item := Item())
    weakref.finalize(item, lambda: counts.append(news.subscribers))
    del item
    news.send("next")
    assert (counts, feed.recv()) == ([1], "next")


def test_nothing_keeps_an_item_that_nobody_can_read():
    news = Broadcast()
    feed = news.subscribe()
    news.send(item := Item())
    gone = weakref.ref(item)
    del item, feed
    assert gone() is None
    feed = news.subscribe()
    news.send(item := Item())
    item.cycle, gone = (news, feed), weakref.ref(item)
    del item, news, feed
    gc.collect()
    assert gone() is None


@each("receive", ASYNC_RECEIVES)
async def test_an_item_handed_to_a_cancelled_task_goes_back_to_its_own_subscription(receive):
    news = Broadcast()
    feed, other = news.subscribe(1), news.subscribe()
    reader = asyncio.ensure_future(receive(feed))
    await auntil(lambda: feed.stats().waiting_receivers)
    news.send_many([1, 2], timeout=0)
    reader.cancel()
    await auntil(reader.done)
    assert feed.recv() == 1
    assert not news.can_send()
    assert (drain(feed), drain(other)) == ([2], [1, 2])
    assert news.can_send()


@each("send", BLOCKING_SENDS)
def test_ctrl_c_in_a_send_reaches_all_or_none(send):
    def scenario(point):
        news = Broadcast()
        idle, parked = news.subscribe(), news.subscribe()
        reader = park(lambda feed: asyncio.run(feed.arecv()), parked)
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            send(news, "first")
        news.send("second")
        assert reader.result(10) == idle.recv()
        return struck

    at_every_point(scenario)


@each("receive", BLOCKING_RECEIVES)
def test_ctrl_c_in_a_receive_never_strands_the_sender(receive):
    def scenario(point):
        news = Broadcast()
        feed = news.subscribe(1)
        news.send(1)
        sender = park(lambda news: asyncio.run(news.asend(2)), news)
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c) as struck:
            receive(feed)
        assert drain(feed) in ([1, 2], [2])
        assert sender.result(10) is None
        return struck

    at_every_point(scenario)


def test_many_senders_give_every_subscriber_one_order():
    async def read(feed):
        return [item async for item in feed]

    news = Broadcast()
    with frequent_switches(), Group() as group, news:
        readers = [group.go(kind, news.subscribe(n)) for kind in (list, read) for n in (1, 7)]
        with Group() as senders:
            for start in 0, 1, 2:
                senders.go(news.send_many, range(start, 900, 3))
    first, *others = [reader.result() for reader in readers]
    assert others == [first] * 3
    assert sorted(first, key=lambda n: n % 3) == sorted(range(900), key=lambda n: n % 3)


def test_a_subscription_feeds_a_pipeline():
    with Broadcast() as news:
        feed = news.subscribe()
        news.send_many(range(3))
    assert list(Pipeline(feed).map(str)) == ["0", "1", "2"]


def test_waits_show_in_the_dump():
    news = Broadcast(name="news")
    with news:
        reader = park(Channel.recv, news.subscribe())
        until(lambda: "parked in recv on broadcast 'news'" in dump())
    assert isinstance(reader.result(10), ChannelClosed)


@each_send
@pytest.mark.parametrize("make", [Broadcast[int], lambda: Broadcast(of=int)])
def test_a_wrong_item_reaches_nobody(send, make):
    feed = (news := make()).subscribe()
    with pytest.raises(TypeError, match="int"):
        send(news, "text")
    assert (len(feed), feed.element_type) == (0, int)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda news: Broadcast(-1), ValueError, "replay must be at least 0"),
        (lambda news: Broadcast(math.inf), TypeError, "replay must be a whole number"),
        (lambda news: news.subscribe(0), ValueError, "capacity must be at least 1"),
        (lambda news: news.subscribe(1.5), TypeError, "capacity must be a whole number"),
        (lambda news: news.subscribe(1, "drop"), ValueError, "overflow must be one of"),
        (select, TypeError, r"subscribe\(\)"),
    ],
)
def test_bad_arguments(call, kind, message):
    news = Broadcast()
    with pytest.raises(kind, match=message):
        call(news)
    assert news.subscribers == 0


def test_an_idle_subscriber_is_small_and_one_that_left_costs_nothing():
    news = Broadcast()
    tracemalloc.start()
    try:
        feeds = [news.subscribe(10**6, "disconnect") for _ in range(1000)]
        news.send(1)
        assert tracemalloc.get_traced_memory()[0] < 2000 * len(feeds)
        feeds.clear()
        gc.collect()  # which empties the interpreter's free lists
        assert tracemalloc.get_traced_memory()[0] < 50_000
    finally:
        tracemalloc.stop()
