"""Short, random programs. Each checks its own accounts, and returns how many items it moved."""

import asyncio
import itertools
import os
import signal
import sys
import threading
from contextlib import suppress

import numpy as np

from chankit import Channel, Group, Pipeline, Received, Sent, aselect, select, sleep, stack
from chankit.gpu import get_device, kernel
from chankit.native import NativeChannel
from tests.channels.test_stress import check_asyncio_cancellation, check_traffic


def any_channel(rng):
    capacity = rng.choice([0, 1, 3, 64])
    return Channel(capacity) if rng.random() < 0.6 else NativeChannel(capacity, of="int64")


def random_stages(pipeline, rng, breaks=()):
    """Add stages that pass integers through unchanged, and fail on those in `breaks`."""

    def check(item):
        if item in breaks:
            raise LookupError(item)
        return item

    async def acheck(item):
        await asyncio.sleep(0)
        return check(item)

    for _ in range(rng.randint(1, 4)):
        capacity = rng.choice([1, 4, 32])
        crew = {"workers": rng.randint(1, 4), "ordered": rng.random() < 0.5, "capacity": capacity}
        pipeline = pipeline.map(rng.choice([check, acheck]), **crew)
        if rng.random() < 0.3:
            pipeline = pipeline.batch(rng.randint(1, 9), timeout=1e-3).flat_map(iter)
        if rng.random() < 0.2:
            pipeline = pipeline.buffer(capacity)
    return pipeline


def pipelines(rng):
    count = rng.randint(1, 500)
    breaks, errors = set(rng.sample(range(count), min(count, 3))), Channel(3)
    wanted = rng.choice([None, rng.randrange(count)])
    with random_stages(Pipeline(range(count)), rng, breaks).run(errors=errors) as run:
        delivered = list(itertools.islice(run, wanted))
    errors.close()
    failed, stats = [failure.item for failure in errors], run.stats()
    assert len({*delivered, *failed}) == len(delivered) + len(failed) and set(failed) <= breaks
    assert (stats.delivered, stats.failed) == (len(delivered), len(failed))
    assert stats.taken == stats.delivered + stats.failed + stats.abandoned
    assert wanted is not None or len(delivered) + len(failed) == count
    return stats.taken


@kernel
def double(i, out, x):
    out[i] = 2 * x[i]


def device_pipelines(rng):
    count, size = rng.randint(1, 60), rng.randint(1, 5000)
    arrays = Pipeline(np.full(size, item, "float32") for item in range(count))
    batches = arrays.batch(4, collate=stack).to(get_device()).map(double).to_host()
    with batches.run() as run:
        rows = [row for batch in itertools.islice(run, rng.randint(1, 20)) for row in batch]
    assert all((row == 2 * item).all() for item, row in enumerate(rows))
    assert run.stats().taken == len(rows) + run.stats().abandoned
    return run.stats().taken


def cancelled_selects(rng):
    channels, items, sent, received = [any_channel(rng) for _ in "abc"], itertools.count(), [], []

    def cases(item):
        return *channels, *(channel.sending(item) for channel in channels)

    def note(outcome, item):
        if isinstance(outcome, Sent):
            sent.append(item)
        elif isinstance(outcome, Received):
            received.append(outcome.value)

    def trade():
        for item in items:
            note(select(*cases(item), timeout=1e-4), item)

    async def atrade():
        for item in items:
            note(await aselect(*cases(item), timeout=1e-4), item)
            await asyncio.sleep(0)

    with suppress(TimeoutError), Group(timeout=rng.uniform(0, 0.03)) as group:
        tasks = [group.go(rng.choice([trade, atrade])) for _ in range(4)]
        sleep(rng.uniform(0, 0.01))
        rng.choice(tasks).cancel()
    for channel in channels:
        assert channel.stats().waiting_senders == channel.stats().waiting_receivers == 0
        channel.close()
        received += channel
    assert sorted(received) == sorted(sent)
    return len(sent)


def traffic(rng):
    check_traffic(any_channel(rng), each=100)
    check_asyncio_cancellation(any_channel(rng), count=50)
    return 450


def worker_deaths(rng):
    fatal, errors = rng.randrange(20), Channel(20)

    def work(item):
        if item == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return item, bytearray(100_000)

    with Pipeline(range(20)).map(work, workers=2, executor="processes").run(errors=errors) as run:
        assert [item for item, _ in run] == [item for item in range(20) if item != fatal]
    assert [failure.item for failure in errors.recv_many(20)] == [fatal]
    return 20


def ctrl_c(rng):
    presses, delivered, bystander = [], [], any_channel(rng)

    def press():
        arguments = os.getpid(), signal.SIGINT
        presses.append(threading.Timer(rng.uniform(0.001, 0.02), os.kill, arguments))
        presses[-1].start()

    def press_again(ignored):
        # Python drops a KeyboardInterrupt that lands in a finalizer, such as a WeakSet's.
        press() if ignored.exc_type is KeyboardInterrupt else sys.__unraisablehook__(ignored)

    sys.unraisablehook = press_again
    with suppress(KeyboardInterrupt), Group() as group:
        group.go(bystander.recv)
        with random_stages(Pipeline(itertools.count()), rng).run() as run:
            press()
            delivered.extend(run)
    sys.unraisablehook = sys.__unraisablehook__
    while presses:
        presses.pop().join()
    stats = run.stats()
    # The one receive that Ctrl-C struck may have happened.
    assert len(set(delivered)) == len(delivered) and 0 <= stats.delivered - len(delivered) <= 1
    assert stats.taken == stats.delivered + stats.abandoned
    assert bystander.stats().waiting_receivers == 0
    return stats.taken


WEIGHTS = {
    pipelines: 40,
    device_pipelines: 10,
    cancelled_selects: 20,
    traffic: 5,
    worker_deaths: 1,
    ctrl_c: 20,
}
