"""`Broadcast` beside a queue for each subscriber, and channels beside trio's own."""

import asyncio
import functools
import gc
import math
import statistics
import threading
import tracemalloc
from collections.abc import Callable, Iterator

import trio

from benchmarks.harness import Row, figure, interleave, main, ratio
from chankit import Broadcast, Channel, Subscription

SUBSCRIBERS = 500
PATIENCE = 60


class Queues:
    """An unbounded `asyncio.Queue` for each subscriber, and one hop to the loop a message."""

    def __init__(self) -> None:
        self.loop, self.queues = asyncio.get_running_loop(), []

    def send(self, message: int) -> None:
        self.loop.call_soon_threadsafe(self._deliver, message)

    def subscribe(self, capacity: float) -> asyncio.Queue:
        self.queues.append(queue := asyncio.Queue())
        return queue

    def _deliver(self, message: int) -> None:
        for queue in self.queues:
            queue.put_nowait(message)


async def _arecv(feed: Subscription, count: int) -> list[int]:
    return [await feed.arecv() for _ in range(count)]


async def _arecv_in_time(feed: Subscription, count: int) -> list[int]:
    return [await feed.arecv(timeout=PATIENCE) for _ in range(count)]


async def _get(queue: asyncio.Queue, count: int) -> list[int]:
    return [await queue.get() for _ in range(count)]


async def _get_in_time(queue: asyncio.Queue, count: int) -> list[int]:
    messages = []
    for _ in range(count):
        async with asyncio.timeout(PATIENCE):
            messages.append(await queue.get())
    return messages


async def _fan_out(
    make: Callable, listen: Callable, capacity: float, paced: bool, count: int
) -> list[list[int]]:
    """If `paced`, the thread lets the loop run dry after each message."""
    hub, loop, dry = make(), asyncio.get_running_loop(), threading.Semaphore(0)
    feeds = [hub.subscribe(capacity) for _ in range(SUBSCRIBERS)]

    def publish() -> None:
        for message in range(count):
            hub.send(message)
            if paced:  # one turn delivers it, and by the next all have taken it
                loop.call_soon_threadsafe(loop.call_soon, dry.release)
                dry.acquire()

    listeners = [listen(feed, count) for feed in feeds]
    return (await asyncio.gather(*listeners, asyncio.to_thread(publish)))[:-1]


def _against_queues(
    work: str, against: str, ours: Callable, theirs: Callable, count: int
) -> Iterator[Row]:
    for pace, setting in {
        "flat out, unbounded": (math.inf, False, count),
        "flat out, capacity 64": (64, False, count),
        "paced": (64, True, 100),
    }.items():
        contenders = {
            name: lambda args=(*side, *setting): asyncio.run(_fan_out(*args))
            for name, side in {"ours": (Broadcast, ours), "theirs": (Queues, theirs)}.items()
        }
        seconds = interleave(contenders, ([list(range(setting[2]))] * SUBSCRIBERS).__eq__, rounds=5)
        note = _each(seconds, setting[2] * SUBSCRIBERS, "a delivery")
        yield ratio(
            f"{work}, {pace}", against, seconds["theirs"], seconds["ours"], at_least=1.5, note=note
        )


def _each(seconds: dict[str, list[float]], count: int, what: str) -> str:
    ours, theirs = (statistics.median(seconds[name]) / count * 1e6 for name in ("ours", "theirs"))
    return f"{ours:.2f} against {theirs:.2f} µs {what}"


def publishing() -> Iterator[Row]:
    yield from _against_queues(
        "a thread to 500 coroutines", "an asyncio.Queue for each", _arecv, _get, 1000
    )


def timeouts() -> Iterator[Row]:
    yield from _against_queues(
        "the same with arecv(timeout=)",
        "those, under asyncio.timeout",
        _arecv_in_time,
        _get_in_time,
        200,
    )


async def _between_trio_tasks(ours: bool, capacity: int, count: int) -> int:
    if ours:
        channel = Channel(capacity)
        send, receive = channel.asend, channel.arecv
    else:
        sender, receiver = trio.open_memory_channel(capacity)
        send, receive = sender.send, receiver.receive

    async def produce() -> None:
        for number in range(count):
            await send(number)

    total = 0
    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce)
        for _ in range(count):
            total += await receive()
    return total


def in_trio() -> Iterator[Row]:
    count = 5000
    for capacity in 0, 1024:
        contenders = {
            name: functools.partial(trio.run, _between_trio_tasks, name == "ours", capacity, count)
            for name in ("ours", "theirs")
        }
        seconds = interleave(contenders, sum(range(count)).__eq__)
        yield ratio(
            f"between trio tasks, capacity {capacity}",
            "trio's memory channel",
            seconds["theirs"],
            seconds["ours"],
            at_least=1,
            note=_each(seconds, count, "an item"),
        )


def _bytes_for_each(subscribers: int) -> float:
    news = Broadcast()
    tracemalloc.start()
    feeds = [news.subscribe() for _ in range(subscribers)]
    news.send("one message, so that each has a buffer")
    for feed in feeds:
        feed.recv()
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / subscribers


def _life(subscribers: int, repeats: int) -> int:
    """Each subscribes, gets 20 messages one at a time, and leaves."""
    total = 0
    for _ in range(repeats):
        news = Broadcast()
        feeds = [news.subscribe() for _ in range(subscribers)]
        for message in range(20):
            news.send(message)
            total += sum(feed.recv() for feed in feeds)
        for feed in feeds:
            feed.close()
    return total


def scaling() -> Iterator[Row]:
    yield figure("an idle subscriber, of 10,000", _bytes_for_each(10_000) / 1000, "KB", at_most=2)
    contenders = {"many": lambda: _life(10_000, 1), "few": lambda: _life(1000, 10)}
    seconds = interleave(contenders, (10_000 * sum(range(20))).__eq__)
    work = "time for each of 10,000 subscribers"
    yield ratio(work, "each of 1,000", seconds["many"], seconds["few"], at_most=1.5)


if __name__ == "__main__":
    main(publishing, timeouts, in_trio, scaling)
