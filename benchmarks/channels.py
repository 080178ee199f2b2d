"""Channels, select and tasks beside the other Python queues."""

import asyncio
import dataclasses
import functools
import math
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

import anyio
import culsans
import janus

import chankit
from benchmarks.harness import Row, figure, interleave, main, ratio
from chankit import Channel, Group, select

with warnings.catch_warnings(action="ignore"):  # it warns of the GIL
    import pyroutine

PYGO = "pygo-routines"
ROUNDS = 5
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
FREE_THREADED_TARGETS = {("capacity 1024", "queue.Queue"): 3, ("capacity 1024", PYGO): 2}


def _ends(kind: str, capacity: int) -> tuple[Callable, Callable]:
    """A new queue's blocking put and get."""
    if kind in ("chankit", PYGO):
        channel = (Channel if kind == "chankit" else pyroutine.Chan)(capacity)
        return channel.send, channel.recv
    made = {
        "queue.Queue": lambda: queue.Queue(capacity),
        "SimpleQueue": queue.SimpleQueue,
        "janus": lambda: janus.Queue(capacity).sync_q,
        "culsans": lambda: culsans.Queue(capacity).sync_q,
    }[kind]()
    return made.put, made.get


def _in_threads(*bodies: Callable[[], int]) -> int:
    totals: list[int] = []
    threads = [threading.Thread(target=lambda b=body: totals.append(b())) for body in bodies]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sum(totals)


def _produce(put: Callable, count: int) -> int:
    for item in range(count):
        put(item)
    return 0


def _consume(get: Callable, count: int) -> int:
    total = 0
    for _ in range(count):
        total += get()
    return total


async def _aproduce(put: Callable, count: int) -> int:
    for item in range(count):
        await put(item)
    return 0


async def _aconsume(get: Callable, count: int) -> int:
    total = 0
    for _ in range(count):
        total += await get()
    return total


def _through_threads(kind: str, capacity: int, pairs: int, count: int) -> int:
    put, get = _ends(kind, capacity)
    each = count // pairs
    pair = [lambda: _produce(put, each), lambda: _consume(get, each)]
    return _in_threads(*pair * pairs)


def _compare(work: str, run: Callable, targets: dict, count: int, pairs: int = 1) -> Iterator[Row]:
    """Time `run(kind)` for chankit and each peer. All must return the sum of the items."""
    contenders = {kind: functools.partial(run, kind) for kind in ["chankit", *targets]}
    expected = pairs * sum(range(count // pairs))
    seconds = interleave(contenders, lambda total: total == expected, ROUNDS)
    ours = statistics.median(seconds["chankit"]) / count
    if not HAS_GIL:
        targets = {peer: FREE_THREADED_TARGETS.get((work.split(",")[0], peer)) for peer in targets}
    for peer, target in targets.items():
        note = f"{ours * 1e6:.2f} µs an item" + "; the peer is unbounded" * (peer == "SimpleQueue")
        yield ratio(work, peer, seconds[peer], seconds["chankit"], at_least=target, note=note)


def _threads(capacity: int, pairs: int, count: int, targets: dict) -> Iterator[Row]:
    run = functools.partial(_through_threads, capacity=capacity, pairs=pairs, count=count)
    name = f"capacity {capacity}" if capacity else "rendezvous"
    return _compare(f"{name}, {pairs}x{pairs} threads", run, targets, count, pairs)


def buffered() -> Iterator[Row]:
    """Producer threads send integers one at a time to as many consumer threads."""
    targets = {"queue.Queue": 10, "janus": 1, "culsans": 1, PYGO: 1, "SimpleQueue": 0.6}
    for pairs in 1, 4:
        yield from _threads(1024, pairs, 60_000, targets)


def small() -> Iterator[Row]:
    """As `buffered`, with buffers so small that the threads keep parking."""
    targets = {"queue.Queue": 1, "janus": 1, "culsans": 1, PYGO: 4}
    yield from _threads(1, 1, 4_000, targets)
    yield from _threads(16, 1, 16_000, targets)


def rendezvous() -> Iterator[Row]:
    """As `buffered`, with no buffer."""
    return _threads(0, 1, 10_000, {PYGO: 4})


def _small_and_none(setting: str, target: float) -> Iterator[Row]:
    for capacity, count in (0, 10_000), (16, 16_000):
        for row in _threads(capacity, 1, count, {PYGO: target}):
            yield dataclasses.replace(row, work=f"{row.work}, {setting}")


def one_core() -> Iterator[Row]:
    """As `small`, with both threads pinned to one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield from _small_and_none("one core", 2)
    finally:
        os.sched_setaffinity(0, cores)


def crowded() -> Iterator[Row]:
    """As `small`, on two cores that two other processes keep busy."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    others = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        for other in others:
            other.stdout.readline()
        yield from _small_and_none("beside two busy processes", 0.9)
    finally:
        for other in others:
            other.kill()
            other.communicate()
        os.sched_setaffinity(0, cores)


def idle() -> Iterator[Row]:
    """The processor time of a two-second wait. The main thread wakes to look for signals."""

    def wait() -> float:
        start = time.thread_time()
        assert select(Channel(), timeout=2).key is None
        return (time.thread_time() - start) / 2 * 100

    yield figure("a parked thread", chankit.go(wait).result(), "% of a core", at_most=1)
    yield figure("the parked main thread", wait(), "% of a core", at_most=1)


def selecting() -> Iterator[Row]:
    """Four producer threads each fill a channel of 1024, and one thread selects over them."""
    count = 60_000

    def run(kind: str) -> int:
        a, b, c, d = channels = [
            (Channel if kind == "chankit" else pyroutine.Chan)(1024) for _ in range(4)
        ]
        cases = [pyroutine.recv_case(channel) for channel in channels if kind == PYGO]

        def ours() -> int:
            return sum(select(a, b, c, d).value for _ in range(count))

        def theirs() -> int:
            return sum(pyroutine.select(*cases)[1] for _ in range(count))

        producers = [functools.partial(_produce, each.send, count // 4) for each in channels]
        return _in_threads(ours if kind == "chankit" else theirs, *producers)

    return _compare("select over 4 channels", run, {PYGO: 8}, count, 4)


def batches() -> Iterator[Row]:
    """`send_many` and `recv_many` of 256, against lists of 256 on a queue that holds as much."""
    count = 256 * 500

    def run(kind: str, capacity: int) -> int:
        if kind == "chankit":
            channel = Channel(capacity)
            put, get = channel.send_many, functools.partial(channel.recv_many, 256)
        else:
            put, get = _ends("queue.Queue", capacity // 256)

        def produce() -> int:
            for start in range(0, count, 256):
                put(list(range(start, start + 256)))
            return 0

        def consume() -> int:
            total = received = 0
            while received < count:
                batch = get()
                total, received = total + sum(batch), received + len(batch)
            return total

        return _in_threads(produce, consume)

    for capacity in 1024, 4096:
        work = f"256 at a time, capacity {capacity}"
        sized = functools.partial(run, capacity=capacity)
        yield from _compare(work, sized, {"queue.Queue of lists": 1}, count)


def bridging() -> Iterator[Row]:
    """A thread sends to a coroutine at capacity 1024, and the other way round."""
    count = 30_000

    async def run(kind: str, to_loop: bool) -> int:
        if kind == "chankit":
            channel = Channel(1024)
            put, get, aput, aget = channel.send, channel.recv, channel.asend, channel.arecv
        else:
            both = {"janus": janus, "culsans": culsans}[kind].Queue(1024)
            put, get, aput, aget = (
                both.sync_q.put,
                both.sync_q.get,
                both.async_q.put,
                both.async_q.get,
            )
        if to_loop:
            sides = asyncio.to_thread(_produce, put, count), _aconsume(aget, count)
        else:
            sides = asyncio.to_thread(_consume, get, count), _aproduce(aput, count)
        return sum(await asyncio.gather(*sides))

    for work, to_loop in ("thread to asyncio", True), ("asyncio to thread", False):
        targets = {"janus": 1.5, "culsans": 1.5}
        yield from _compare(work, lambda k, to=to_loop: asyncio.run(run(k, to)), targets, count)


def one_loop() -> Iterator[Row]:
    """One coroutine sends to another on the same loop."""

    async def run(kind: str, capacity: int, count: int) -> int:
        if kind == "chankit":
            channel = Channel(capacity)
            put, get = channel.asend, channel.arecv
        elif kind == "asyncio.Queue":
            plain = asyncio.Queue(capacity)
            put, get = plain.put, plain.get
        else:
            inlet, outlet = anyio.create_memory_object_stream(capacity)
            with inlet, outlet:
                sides = _aproduce(inlet.send, count), _aconsume(outlet.receive, count)
                return sum(await asyncio.gather(*sides))
        return sum(await asyncio.gather(_aproduce(put, count), _aconsume(get, count)))

    for capacity, count, target in (1024, 10_000, 2), (1, 4_000, 1.3):
        yield from _compare(
            f"one loop, capacity {capacity}",
            lambda kind, size=(capacity, count): asyncio.run(run(kind, *size)),
            {"asyncio.Queue": target, "anyio": 1},
            count,
        )


def scaling() -> Iterator[Row]:
    """Waits that time out after a microsecond, so that they enqueue, park and clean up."""

    def select_over(cases: int) -> Callable[[], int]:
        channels = [Channel() for _ in range(cases)]
        calls = 10_000 // cases
        return lambda: (
            sum(select(*channels, timeout=1e-6).key is None for _ in range(calls)) - calls
        )

    seconds = interleave({"10": select_over(10), "1000": select_over(1000)}, lambda n: n == 0)
    work = "select's time per case, 1,000 cases"
    yield ratio(work, "10 cases", seconds["1000"], seconds["10"], at_most=1.5)

    def time_out_behind(others: int) -> Callable[[], int]:
        channel = Channel()
        for owner in range(others):
            channel.enqueue_recv(owner, lambda action, item: True)

        def run() -> int:
            for _ in range(1000):
                with suppress(TimeoutError):
                    channel.recv(timeout=1e-6)
            return len(channel._state.receivers) - others

        return run

    seconds = interleave({"few": time_out_behind(10), "many": time_out_behind(10_000)}, (0).__eq__)
    work = "a timed-out wait's time, 10,000 other waiters"
    yield ratio(work, "10 others", seconds["many"], seconds["few"], at_most=1.25)


def parked_tasks() -> Iterator[Row]:
    """All that `tracemalloc` sees while 100,000 coroutine tasks wait on one channel."""
    count = 100_000

    async def run() -> float:
        channel = Channel(math.inf)

        async def wait() -> int:
            return await channel.arecv()

        async with Group() as group:
            tracemalloc.start()
            tasks = [group.go(wait) for _ in range(count)]
            await asyncio.sleep(0)
            assert channel.stats().waiting_receivers == count
            size, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            channel.send_many(range(count))
        assert [task.result() for task in tasks] == list(range(count))
        return size / count / 1000

    yield figure("a parked coroutine task, of 100,000", asyncio.run(run()), "KB", at_most=5)


def importing() -> Iterator[Row]:
    """Imports in a new interpreter, with the bytecode cached as an install leaves it.

    It skips `site`, whose hooks for other packages would load much of the standard library first.
    """
    root = os.path.dirname(chankit.__path__[0])
    targets = {"import chankit": 50, "from chankit import Channel, Group, select": 50}
    with tempfile.TemporaryDirectory() as cache:
        python = [sys.executable, "-I", "-S", "-X", f"pycache_prefix={cache}", "-c"]
        for statement, target in targets.items():
            program = (
                f"import os, sys, time; sys.path.insert(0, {root!r}); start = time.perf_counter()\n"
                f"{statement}; print(1000 * (time.perf_counter() - start))"
            )
            _, *times = (float(subprocess.check_output([*python, program])) for _ in range(10))
            spread = min(times), max(times)
            yield Row(statement, "", statistics.median(times), *spread, at_most=target, unit=" ms")


if __name__ == "__main__":
    main(
        buffered,
        small,
        rendezvous,
        one_core,
        crowded,
        idle,
        selecting,
        batches,
        bridging,
        one_loop,
        scaling,
        parked_tasks,
        importing,
    )
