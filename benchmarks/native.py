"""Compiled channels beside the same programs in Go (benchmarks/go/channels.go).

Items are 64-bit integers, and every run's sum is checked. Go runs as one process that is already
started, with its default of a thread for each core. Times include starting the threads.
"""

import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numba import njit

import chankit
from benchmarks.harness import Row, figure, interleave, main, ratio
from chankit import Group, native
from chankit.native import NativeChannel

CAPACITY, BATCH, ITEMS = 1024, 256, 2**21

compiled = njit(nogil=True, cache=True)


@compiled
def produce(out, count):
    for item in range(count):
        out.send(item)
    out.close()


@compiled
def consume(items):
    total = 0
    for item in items:
        total += item
    return total


@compiled
def produce_batches(out, count):
    batch = np.empty(BATCH, np.int64)
    for start in range(0, count, BATCH):
        for index in range(BATCH):
            batch[index] = start + index
        out.send_many(batch)
    out.close()


@compiled
def consume_batches(items):
    batch, total = np.empty(BATCH, np.int64), 0
    while True:
        count = items.recv_into(batch)
        if count == 0:
            return total
        for index in range(count):
            total += batch[index]


@compiled
def fill(out, count):
    for item in range(count):
        out.send(item)


@compiled
def consume_four(a, b, c, d, count):
    total = 0
    for _ in range(count):
        key, _, values = native.select(a, b, c, d)
        total += values[key]
    return total


@compiled
def echo(ping, pong):
    for item in ping:
        pong.send(item)


@compiled
def serve(ping, pong, count):
    total = 0
    for item in range(count):
        ping.send(item)
        total += pong.recv()
    ping.close()
    return total


def pairs(width, count, sender=produce, receiver=consume):
    channel = NativeChannel(CAPACITY, of="int64")
    with Group() as group:
        sums = [group.go(receiver, channel) for _ in range(width)]
        for end in channel.senders(width):
            group.go(sender, end, count)
    return sum(task.result() for task in sums)


def fan_in(width, count):
    channels = [NativeChannel(CAPACITY, of="int64") for _ in range(width)]
    with Group() as group:
        for channel in channels:
            group.go(fill, channel, count)
        total = group.go(consume_four, *channels, width * count)
    return total.result()


def ping_pong(_, count):
    ping, pong = NativeChannel(of="int64"), NativeChannel(of="int64")
    with Group() as group:
        group.go(echo, ping, pong)
        total = group.go(serve, ping, pong, count)
    return total.result()


@contextmanager
def go_program() -> Iterator[tuple[str, Callable[[str, int, int], int]]]:
    """Build and start the Go program. Yield Go's version, and a function that runs one program."""
    if shutil.which("go") is None:
        sys.exit("Go is missing, so there is nothing to compare with: put `go` on the PATH")
    version = subprocess.check_output(["go", "env", "GOVERSION"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        binary, source = Path(folder, "channels.exe"), Path(__file__).parent / "go" / "channels.go"
        subprocess.run(["go", "build", "-o", binary, source], check=True)
        pipe = subprocess.PIPE
        with subprocess.Popen([binary], stdin=pipe, stdout=pipe, text=True) as process:

            def run(name, width, count):
                print(name, width, count, file=process.stdin, flush=True)
                return int(process.stdout.readline())

            yield version, run


def sums_to(width, count):
    return lambda total: total == width * count * (count - 1) // 2


def each(seconds, items):
    return f"{statistics.median(seconds) / items * 1e9:.1f} ns"


def against_go(ours, go, items):
    return f"{each(ours, items)} against {each(go, items)}"


def beside_go(work, program, width, items, at_least) -> Row:
    count = items // width
    with go_program() as (version, run):
        contenders = {
            "go": functools.partial(run, program.__name__, width, count),
            "ours": functools.partial(program, width, count),
        }
        go, ours = interleave(contenders, sums_to(width, count)).values()
    return ratio(work, version, go, ours, at_least=at_least, note=against_go(ours, go, items))


def buffered() -> Iterator[Row]:
    """Items through one channel of capacity 1024, with one and then four threads a side."""
    for width in 1, 4:
        yield beside_go(f"compiled, capacity 1024, {width}x{width}", pairs, width, ITEMS, 2)


def select() -> Iterator[Row]:
    """One thread selects over four channels of capacity 1024, each with its own sender."""
    yield beside_go("compiled select over 4 channels", fan_in, 4, ITEMS // 2, 2)


def rendezvous() -> Iterator[Row]:
    """Round trips between two threads, over two unbuffered channels."""
    yield beside_go("compiled rendezvous ping-pong", ping_pong, 1, ITEMS // 8, 0.5)


def batches() -> Iterator[Row]:
    """`send_many` and `recv_into`, 256 at a time, against slices of 256. Both buffer 1024 items."""
    count = 8 * ITEMS
    with go_program() as (version, run):
        contenders = {
            "new": functools.partial(run, "new_slices", 1, count),
            "reused": functools.partial(run, "reused_slices", 1, count),
            "ours": functools.partial(pairs, 1, count, produce_batches, consume_batches),
        }
        seconds = interleave(contenders, sums_to(1, count))
    ours = seconds.pop("ours")
    for slices, go in seconds.items():
        against, note = f"{version}, {slices} slices", against_go(ours, go, count)
        yield ratio("compiled batches of 256", against, go, ours, at_least=1, note=note)


def crowded() -> Iterator[Row]:
    """The same number of items with 16 threads a side, against one a side. Capacity 1024."""
    items = 4 * ITEMS

    def run(width):
        return sums_to(width, items // width)(pairs(width, items // width))

    one, many = interleave({"1x1": lambda: run(1), "16x16": lambda: run(16)}, bool).values()
    note = f"{each(many, items)} against {each(one, items)}"
    yield ratio("compiled, 16x16 threads", "its own 1x1", one, many, at_least=1 / 3, note=note)


def wide_select() -> Iterator[Row]:
    """From Python, selects over idle compiled channels that time out after a microsecond."""

    def select_over(cases: int) -> Callable[[], bool]:
        channels = [NativeChannel(of="int64") for _ in range(cases)]
        calls = range(10_000 // cases)
        return lambda: all(chankit.select(*channels, timeout=1e-6).key is None for _ in calls)

    few, many = interleave({"few": select_over(1000), "many": select_over(10_000)}, bool).values()
    work = "select's time per case, 10,000 compiled channels"
    yield ratio(work, "1,000 channels", many, few, at_most=1.5)


def parked() -> Iterator[Row]:
    """The process's CPU time over two seconds in which a compiled receiver is parked."""
    channel = NativeChannel(CAPACITY, of="int64")
    with Group() as group, channel:
        group.go(consume, channel)
        while not channel.stats().waiting_receivers:
            time.sleep(0.01)
        start, cpu = time.perf_counter(), time.process_time()
        time.sleep(2)
        share = (time.process_time() - cpu) / (time.perf_counter() - start)
    yield figure("a parked compiled receiver", 100 * share, "% of a core", at_most=1)


def first_import() -> Iterator[Row]:
    """`import chankit.native` in a new process with an empty Numba cache, Numba's own included."""
    program = (
        "from time import perf_counter as now; start = now(); import numba; middle = now(); "
        "import chankit.native; print(now() - start, middle - start)"
    )

    def run():
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            output = subprocess.check_output([sys.executable, "-c", program], env=environment)
        return map(float, output.split())

    whole, numba = zip(*(run() for _ in range(5)), strict=True)
    work, note = "a first `import chankit.native`", f"{statistics.median(numba):.2f} s is Numba's"
    middle = statistics.median(whole)
    yield Row(work, "", middle, min(whole), max(whole), at_most=1, unit=" s", note=note)


if __name__ == "__main__":
    main(buffered, select, rendezvous, batches, crowded, wide_select, parked, first_import)
