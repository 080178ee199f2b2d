"""Channels between processes, and the pool, beside the other ways across (Linux).

Every contender has a partner process, which is started beforehand and sleeps between its turns.
"""

import ctypes
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection

import faster_fifo
import iceoryx2 as iox2
import numpy as np
import psutil
import zmq

from benchmarks.harness import Row, figure, interleave, main, ratio
from chankit import Pipeline, ProcessChannel, ProcessPool, spawn

SPAWN = multiprocessing.get_context("spawn")
MIB = 1 << 20
ITEMS, ARRAYS = 1000, 4  # capacities; the first is ZeroMQ's default

iox2.set_log_level_from_env_or(iox2.LogLevel.Error)


# A *way* carries items in one direction. Each side opens its own end, as a function.


class Way:
    def __init__(self, send: Callable, recv: Callable) -> None:
        self._send, self._recv = send, recv

    def sender(self) -> Callable:
        return self._send

    def receiver(self) -> Callable:
        return self._recv


class Ours:
    def __init__(self, capacity: int) -> None:
        self.channel = ProcessChannel(capacity)

    def sender(self) -> Callable:
        return self.channel.send

    def receiver(self) -> Callable:
        return self.channel.recv


class ZeroMQ:
    """PUSH and PULL over `ipc`, with pickles."""

    def __init__(self, folder: str) -> None:
        self._address = f"ipc://{tempfile.mkdtemp(dir=folder)}/socket"

    def sender(self) -> Callable:
        (socket := zmq.Context.instance().socket(zmq.PUSH)).connect(self._address)
        return socket.send_pyobj

    def receiver(self) -> Callable:
        (socket := zmq.Context.instance().socket(zmq.PULL)).bind(self._address)
        return socket.recv_pyobj


def _ways_for_tuples(folder: str) -> dict:
    reader, writer = SPAWN.Pipe(duplex=False)
    queue, fifo = SPAWN.Queue(ITEMS), faster_fifo.Queue()
    return {
        "chankit": Ours(ITEMS),
        "pyzmq": ZeroMQ(folder),
        "multiprocessing.Pipe": Way(writer.send, reader.recv),
        "multiprocessing.Queue": Way(queue.put, queue.get),
        "faster-fifo": Way(fifo.put, fifo.get),
    }


def _obey(orders: Connection, prepare: Callable, *args: object) -> None:
    turn = prepare(*args)
    orders.send("ready")
    while orders.recv():
        turn()


@contextmanager
def _partner(prepare: Callable, *args: object) -> Iterator[Callable[[], None]]:
    """Give a function that starts a turn: a call, over there, of what `prepare(*args)` returned."""
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=_obey, args=(theirs, prepare, *args), daemon=True)
    process.start()
    theirs.close()
    ours.recv()
    yield lambda: ours.send(True)
    ours.send(False)
    process.join()


def _race(turns: dict[str, Callable[[], bool]], count: int) -> dict[str, list[float]]:
    """Each contender's seconds for an item. A turn returns whether every item was right."""
    seconds = interleave(turns, lambda all_right: all_right is True)
    return {name: [each / count for each in rounds] for name, rounds in seconds.items()}


def _rows(work: str, seconds: dict, target: float | None, rivals: list[str]) -> Iterator[Row]:
    """A row for each peer. The target is against the fastest of the `rivals`."""
    medians = {name: statistics.median(rounds) * 1e6 for name, rounds in seconds.items()}
    fastest = min(rivals, key=medians.__getitem__)
    for peer in list(seconds)[1:]:
        note = f"{medians['chankit']:,.2f} against {medians[peer]:,.2f} µs"
        at_least = target if peer == fastest else None
        yield ratio(work, peer, seconds[peer], seconds["chankit"], at_least=at_least, note=note)


def _producer(way: Way, count: int) -> Callable[[], None]:
    send = way.sender()

    def turn() -> None:
        for n in range(count):
            send((n, 0.5, "label"))

    return turn


def _consume(start: Callable, recv: Callable, count: int) -> bool:
    start()
    wrong = 0
    for n in range(count):
        wrong += recv() != (n, 0.5, "label")
    return not wrong


def one_way() -> Iterator[Row]:
    """The partner sends tuples of an integer, a float and a string, one at a time."""
    count, turns = 30_000, {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as partners:
        for name, way in _ways_for_tuples(folder).items():
            start = partners.enter_context(_partner(_producer, way, count))
            turns[name] = functools.partial(_consume, start, way.receiver(), count)
        seconds = _race(turns, count)
    return _rows("small tuples, one way", seconds, 2, ["pyzmq", "multiprocessing.Pipe"])


def _echoer(there: Way, back: Way, count: int) -> Callable[[], None]:
    recv, send = there.receiver(), back.sender()

    def turn() -> None:
        for _ in range(count):
            send(recv())

    return turn


def _ask(start: Callable, send: Callable, recv: Callable, count: int) -> bool:
    start()
    wrong = 0
    for n in range(count):
        send(item := (n, 0.5, "label"))
        wrong += recv() != item
    return not wrong


def round_trip() -> Iterator[Row]:
    """The partner returns each tuple before it gets the next."""
    count, turns = 3_000, {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as partners:
        backs = _ways_for_tuples(folder)
        for name, there in _ways_for_tuples(folder).items():
            start = partners.enter_context(_partner(_echoer, there, backs[name], count))
            ends = there.sender(), backs[name].receiver()
            turns[name] = functools.partial(_ask, start, *ends, count)
        seconds = _race(turns, count)
    return _rows("small tuples, a round trip", seconds, 3, ["pyzmq", "multiprocessing.Pipe"])


# A way for arrays has three functions: `send(array)` copies one, `lend(write)` sends one that it
# has had written in place, and `read(check)` shows the next one to `check`, in place.


class OurArrays:
    def __init__(self, size: int) -> None:
        self._channel, self._size = ProcessChannel(ARRAYS), size

    def open_sender(self) -> None:
        self.send = self._channel.send

    def open_receiver(self) -> None:
        pass

    def lend(self, write: Callable, n: int) -> None:
        write(array := self._channel.empty(self._size, np.uint8), n)
        self.send(array)

    def read(self, check: Callable, n: int) -> bool:
        return check(self._channel.recv(), n)


class Iceoryx:
    """Slices of bytes, with a publisher that waits for room instead of overwriting.

    A subscriber cannot wait. It either `polls`, or sleeps on an event that follows each sample.
    """

    def __init__(self, size: int, polls: bool) -> None:
        self._name, self._size, self._polls = f"benchmark {os.urandom(8).hex()}", size, polls

    def _open(self) -> None:
        signals = iox2.SignalHandlingMode.Disabled
        self._node = (
            iox2.NodeBuilder.new().signal_handling_mode(signals).create(iox2.ServiceType.Ipc)
        )
        name = iox2.ServiceName.new(self._name)
        self._events = self._node.service_builder(name).event().open_or_create()
        self._samples = (
            self._node.service_builder(name)
            .publish_subscribe(iox2.Slice[ctypes.c_uint8])
            .payload_alignment(iox2.Alignment.new(64))
            .max_subscribers(1)
            .subscriber_max_buffer_size(ARRAYS)
            .enable_safe_overflow(False)
            .open_or_create()
        )

    def open_sender(self) -> None:
        self._open()
        self._publisher = (
            self._samples.publisher_builder().initial_max_slice_len(self._size).create()
        )
        self._notifier = self._events.notifier_builder().create()

    def open_receiver(self) -> None:
        self._open()
        self._subscriber = self._samples.subscriber_builder().create()
        self._listener = self._events.listener_builder().create()

    def send(self, array: np.ndarray) -> None:
        sample = self._publisher.loan_slice_uninit(self._size)
        ctypes.memmove(sample.payload_ptr, array.ctypes.data, self._size)
        self._publish(sample)

    def lend(self, write: Callable, n: int) -> None:
        sample = self._publisher.loan_slice_uninit(self._size)
        write(np.frombuffer(sample.payload().as_memory_view(), np.uint8), n)
        self._publish(sample)

    def _publish(self, sample: iox2.SampleMutUninit) -> None:
        sample.assume_init().send()
        if not self._polls:
            self._notifier.notify()

    def read(self, check: Callable, n: int) -> bool:
        while (sample := self._subscriber.receive()) is None:
            if not self._polls:
                self._listener.blocking_wait()
        return check(np.frombuffer(sample.payload().as_memory_view(), np.uint8), n)


def _fill(array: np.ndarray, n: int) -> None:
    array.fill(n % 256)


def _stamp(array: np.ndarray, n: int) -> None:
    array[0] = array[-1] = n % 256


def _is_stamped(array: np.ndarray, n: int) -> bool:
    return array[0] == array[-1] == n % 256


def _array_producer(way: OurArrays, write: Callable | None, size: int, count: int) -> Callable:
    way.open_sender()
    source = np.ones(size, np.uint8)

    def copy() -> None:
        for n in range(count):
            _stamp(source, n)
            way.send(source)

    def lend() -> None:
        for n in range(count):
            way.lend(write, n)

    return copy if write is None else lend


def _consume_arrays(start: Callable, way: OurArrays, count: int) -> bool:
    start()
    return sum(not way.read(_is_stamped, n) for n in range(count)) == 0


def _arrays(
    work: str, write: Callable | None, size: int, count: int, target: float
) -> Iterator[Row]:
    turns = {}
    ways = {
        "chankit": OurArrays(size),
        "iceoryx2, polling": Iceoryx(size, polls=True),
        "iceoryx2, with events": Iceoryx(size, polls=False),
    }
    with ExitStack() as partners:
        for name, way in ways.items():
            start = partners.enter_context(_partner(_array_producer, way, write, size, count))
            way.open_receiver()
            turns[name] = functools.partial(_consume_arrays, start, way, count)
        seconds = _race(turns, count)
    return _rows(f"{size // MIB} MiB arrays, {work}", seconds, target, list(ways)[1:])


def copied() -> Iterator[Row]:
    """The partner sends an array of its own, which is copied once."""
    for size in MIB, 16 * MIB:
        yield from _arrays("copied once", None, size, 2048 * MIB // size, 1)


def loaned() -> Iterator[Row]:
    """The partner writes in shared memory: all of an array, or just its ends, to show the rest."""
    for size in MIB, 16 * MIB:
        yield from _arrays("filled in place", _fill, size, 2048 * MIB // size, 0.9)
    yield from _arrays("only their ends written", _stamp, MIB, 10_000, 0.9)


def nothing(n: int) -> int:
    return n


def _all_at_once(pool: Executor, count: int) -> bool:
    futures = [pool.submit(nothing, n) for n in range(count)]
    return [future.result() for future in futures] == list(range(count))


def _one_by_one(pool: Executor, count: int) -> bool:
    return all(pool.submit(nothing, n).result() == n for n in range(count))


def calls() -> Iterator[Row]:
    """Calls that return their argument, in pools that are already running."""
    peer = "ProcessPoolExecutor"
    for work, run, workers, count in [
        ("submitted together, one worker", _all_at_once, 1, 3_000),
        ("submitted together, two workers", _all_at_once, 2, 3_000),
        ("each awaited before the next", _one_by_one, 1, 1_000),
    ]:
        with ProcessPool(workers) as ours, ProcessPoolExecutor(workers, SPAWN) as theirs:
            pools = {"chankit": ours, peer: theirs}
            turns = {name: functools.partial(run, pool, count) for name, pool in pools.items()}
            seconds = _race(turns, count)
        yield from _rows(f"no-op calls, {work}", seconds, 5, [peer])


def _with_torch(n: int) -> int:
    import torch

    return int(torch.tensor(n))


def second_run() -> Iterator[Row]:
    """From building a pipeline to its first item, straight after another run on the same pool."""
    times = []
    with ProcessPool(2, initializer=_with_torch, initargs=[0]) as pool:
        for _ in range(8):
            start, items = time.perf_counter(), []
            for item in Pipeline(range(100)).map(_with_torch, executor=pool):
                if not items:
                    times.append((time.perf_counter() - start) * 1e3)
                items.append(item)
            assert items == list(range(100))
    work, later = "the first item of a later run on a pool, with PyTorch", times[1:]
    spread, note = (min(later), max(later)), f"the first run's took {times[0]:,.0f} ms"
    yield Row(work, "", statistics.median(later), *spread, at_most=50, unit=" ms", note=note)


def _wait(channel: ProcessChannel) -> float:
    channel.recv()
    start, used = time.perf_counter(), time.process_time()
    channel.recv()
    return (time.process_time() - used) / (time.perf_counter() - start) * 100


def idle() -> Iterator[Row]:
    """The processor time of all the threads of a process that waits three seconds for an item."""
    channel = ProcessChannel(1)
    task = spawn(_wait, channel)
    channel.send(None)
    while len(channel):
        time.sleep(0.01)
    time.sleep(3)
    channel.send(None)
    yield figure("an idle receiver's process", task.result(), "% of a core", at_most=1)


def _send_mixed(channel: ProcessChannel, counts: ProcessChannel) -> None:
    sources = [np.ones(size, np.uint8) for size in (100, 100_000, MIB)]
    for count in counts:
        for n in range(count):
            _stamp(source := sources[n % len(sources)], n)
            channel.send((n, source))


def flat() -> Iterator[Row]:
    """Both processes' proportional set size and descriptors, as arrays of three sizes pass."""
    channel, counts = ProcessChannel(ARRAYS), ProcessChannel(1)
    task = spawn(_send_mixed, channel, counts)
    both, megabytes, descriptors = [psutil.Process(), psutil.Process(task.pid)], [], []
    with counts:
        for count in 3_000, 27_000:
            counts.send(count)
            for n in range(count):
                number, array = channel.recv()
                assert number == n and _is_stamped(array, n)
            megabytes.append(sum(each.memory_full_info().pss for each in both) / 1e6)
            descriptors.append(sum(each.num_fds() for each in both))
    task.result()
    for what, (few, many), unit, target in [
        ("memory", megabytes, " MB", 1.1),
        ("descriptors", descriptors, "", 1),
    ]:
        work, note = f"{what} after 30,000 items", f"{many:.0f} against {few:.0f}{unit}"
        yield ratio(work, "3,000 items", [many], [few], at_most=target, note=note)


if __name__ == "__main__":
    main(one_way, round_trip, copied, loaned, calls, second_run, idle, flat)
