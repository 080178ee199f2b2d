"""The latency of `Batcher`, beside the loop that one would write by hand."""

import random
import statistics
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from benchmarks.harness import interleave, main, ratio
from chankit import Batcher, Channel, ChannelClosed, Group

RATE = 100
REQUESTS = 250
MODEL_SECONDS = 0.05
SIZE = 32


def model(numbers):
    time.sleep(MODEL_SECONDS)
    return [number * number for number in numbers]


@contextmanager
def by_hand():
    requests = Channel(1024)

    def serve():
        with suppress(ChannelClosed):
            while True:
                numbers, replies = zip(*requests.recv_many(SIZE), strict=True)
                for reply, result in zip(replies, model(numbers), strict=True):
                    reply.set_result(result)

    def submit(number):
        requests.send((number, reply := Future()))
        return reply

    with Group() as group, requests:
        group.go(serve)
        yield submit


@contextmanager
def with_batcher():
    with Batcher(model, SIZE) as batcher:
        yield batcher.submit


def latency():
    """Requests come at random times, the same for both, whether or not earlier ones are answered.

    A latency runs from when the request was due to when its future is done.
    """
    medians = {by_hand: [], with_batcher: []}

    def load(server):
        chance, replies, latencies = random.Random(len(medians[server])), [], []
        times = sorted(chance.uniform(0, REQUESTS / RATE) for _ in range(REQUESTS))
        with server() as submit:
            start = time.perf_counter()
            for number, due in enumerate(start + each for each in times):
                time.sleep(max(0, due - time.perf_counter()))
                replies.append(submit(number))
                replies[-1].add_done_callback(
                    lambda _, due=due: latencies.append(time.perf_counter() - due)
                )
        medians[server].append(statistics.median(latencies))
        return [reply.result(0) for reply in replies]

    contenders = {"by hand": lambda: load(by_hand), "Batcher": lambda: load(with_batcher)}
    interleave(contenders, lambda results: results == [n * n for n in range(REQUESTS)])
    ours, theirs = medians[with_batcher][1:], medians[by_hand][1:]  # the first round warms up
    note = f"{statistics.median(ours) * 1e3:.1f} against {statistics.median(theirs) * 1e3:.1f} ms"
    work = f"median latency at {RATE} requests a second, ours over theirs"
    yield ratio(work, "a recv_many loop", ours, theirs, at_most=1.2, note=note)


if __name__ == "__main__":
    main(latency)
