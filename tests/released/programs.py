"""The programs that `schedules.json` was printed from. Add programs, but never edit one.

Each returns the order in which things happened, so a schedule that replays differently shows.
"""

import asyncio
from contextlib import suppress

from chankit import (
    Cancelled,
    Channel,
    ChannelClosed,
    Group,
    after,
    aselect,
    asleep,
    go,
    now,
    select,
    shielded,
    sleep,
    tick,
)
from chankit.channels import ChannelHolder

PROGRAMS = {}


def recorded(program):
    PROGRAMS[program.__name__] = program
    return program


@recorded
def workers():
    jobs, results, log = Channel(1), Channel(), []

    def work(name, end):
        with end:
            for job in jobs:
                end.send(f"{name}{job}")

    with Group() as group:
        for name, end in zip("ab", results.senders(2), strict=True):
            group.go(work, name, end)
        group.go(lambda: (jobs.send_many(range(5)), jobs.close()))
        log.extend(results)
    return log


@recorded
def batches_and_questions():
    channel, lossy, log = Channel(2), Channel(1, overflow="drop_oldest"), []

    def produce(first):
        try:
            channel.send_many(range(first, first + 4), timeout=1)
        except TimeoutError as error:
            log.append(f"sent {error.sent}")
        lossy.send_many([first, first + 1])

    with Group() as group:
        group.go(produce, 0)
        group.go(produce, 10)
        for _ in range(3):
            log.append([len(channel), channel.can_send(), channel.can_recv(), channel.closed])
            with suppress(TimeoutError):
                log.append(channel.recv_many(2, timeout=0.5))
    return [*log, list(lossy.stats()), lossy.recv()]


@recorded
def selects():
    a, b, out, log = Channel(), Channel(1), Channel(), []
    with Group(cancel_on_exit=True) as group:
        group.go(a.send_many, "xy")
        group.go(b.send_many, "pq")
        group.go(lambda: log.append(out.recv()))
        task = group.go(sleep, 1)
        for turn in range(6):
            cases = a, b, a, out.sending(turn), task if turn % 2 else None
            outcome = select(*cases, timeout=2, biased=turn == 3)
            log.append([type(outcome).__name__, outcome.key])
    return log


@recorded
def timers():
    beats, alarm, pokes, log = tick(1), after(2.5), Channel(), []

    def interfere():
        sleep(1.5)
        alarm.reset(2)
        select(pokes.sending(None), timeout=1)
        beats.stop()

    with Group() as group:
        group.go(interfere)
        for _ in range(5):
            log.append([select(beat=beats, alarm=alarm, poke=pokes, timeout=3).key, now()])
    return log


@recorded
def locks_callbacks_and_holders():
    channel, holder, log = Channel(2), ChannelHolder(), []
    holder.reset(0)

    def pair(name):
        with channel.locked():
            if len(channel) == 0:
                channel.send_many([name, name.upper()])
        with suppress(ChannelClosed, TimeoutError):
            holder.send(name, timeout=1)

    def listen():
        channel.enqueue_recv("me", lambda action, item: not log.append([action.name, item]))
        sleep(0)
        channel.withdraw("me")
        holder.reset(1)

    with Group() as group:
        group.go(pair, "a")
        group.go(listen)
        group.go(pair, "b")
        with suppress(TimeoutError):
            log.append(channel.recv(timeout=1))
    channel.close()
    return [*log, *channel, len(holder)]


@recorded
def failures_and_shields():
    channel, log = Channel(), []

    def wait(name):
        try:
            log.append([name, channel.recv()])
        except Cancelled:
            with shielded():
                sleep(1)
                log.append([name, "cleaned up"])
            raise

    def nest():
        with suppress(TimeoutError), Group(timeout=1) as inner:
            inner.go(wait, "inner")
        raise OSError("nest")

    try:
        with Group() as group:
            group.go(wait, "outer")
            group.go(nest)
            channel.send("item")
            sleep(5)
    except ExceptionGroup as errors:
        log.append(len(errors.exceptions))
    return [*log, now()]


@recorded
async def coroutines_and_threads():
    channels, results, log = [Channel() for _ in range(3)], Channel(1), []

    async def relay(index):
        async for item in channels[index]:
            log.append([index, item])
            await results.asend(item)

    def publish():
        for item in range(2):
            for channel in channels:
                channel.send(item)
        for channel in channels:
            channel.close()

    async with Group() as group:
        for index in range(3):
            group.go(relay, index)
        group.go(publish)
        count = 0
        while count < 6:
            count += len(batch := await results.arecv_many(2))
            log.append(batch)
    return log


@recorded
async def coroutines_that_fail_together():
    gate, log = Channel(), []

    async def fail(name, foreign):
        try:
            await (asyncio.sleep(1) if foreign else aselect(gate, timeout=1))
        except BaseException as error:
            log.append([name, type(error).__name__])
        with shielded():
            await asleep(0)
        log.append(name)
        raise OSError(name)

    try:
        async with Group() as group:
            for index, name in enumerate("abcd"):
                group.go(fail, name, index % 2)
            group.go(gate.send, None)
            await asleep(3)
    except ExceptionGroup as errors:
        log.append([str(error) for error in errors.exceptions])
    return log


@recorded
async def asyncio_cancels():
    channel, log = Channel(), []

    async def receive(name):
        log.append([name, await channel.arecv()])

    async def send():
        async with asyncio.timeout(1):
            await channel.asend_many("xy")
            log.append("sent")
            await asleep(0)

    receivers = [asyncio.create_task(receive(name)) for name in "ab"]
    thread = go(lambda: select(channel.sending("t"), timeout=1).key)
    sender = asyncio.create_task(send())
    await asleep(0)
    receivers[0].cancel()
    for _ in range(2):
        log.append(getattr(await aselect(channel, timeout=1), "value", None))
    receivers[1].cancel()
    ended = await asyncio.gather(sender, *receivers, return_exceptions=True)
    return [*log, [type(each).__name__ for each in ended], await thread]


@recorded
def two_loops():
    channel, log = Channel(), []

    async def receive(name):
        with suppress(ChannelClosed):
            while True:
                log.append([name, await channel.arecv()])

    with Group() as group, channel:
        group.go(receive, "shared")
        group.go(lambda: asyncio.run(receive("own")))
        group.go(receive, "shared too")
        channel.send_many(range(5))
    return log
