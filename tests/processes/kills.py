"""Rounds that SIGKILL senders, receivers and a pool's workers, and then account for every item.

`python -m tests.processes.kills [kills [seed]]`. A seed repeats a round's cast, not its instant.
"""

import asyncio
import faulthandler
import itertools
import mmap
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil

from chankit import (
    Channel,
    ChannelClosed,
    Closed,
    ProcessChannel,
    ProcessDied,
    ProcessPool,
    Received,
    Sent,
    select,
)
from tests.support import PATIENCE, until

KILLS = 10_000
BATCH = 4
BRIEFLY = 2e-5  # so that timeouts race with arrivals
SHARED_LENGTH = 8192  # of the shortest array of int64 that goes through shared memory
MOST_OF_A_KIND = 3


# An item is its code and a cargo that follows from that. Sender `s` sends the codes `s`,
# `s + MOST_OF_A_KIND` and so on.


def plain(channel, code):
    return code, code


def spilled(channel, code):
    return code, np.full(40 + code % 900, code).tobytes()


def copied(channel, code):
    return code, np.full(SHARED_LENGTH + code % 900, code)


def loaned(channel, code):
    array = channel.empty(SHARED_LENGTH, "int64")
    array[:] = code
    return code, array


def is_whole(code, cargo):
    if isinstance(cargo, int):
        return cargo == code
    if isinstance(cargo, bytes):
        return cargo == spilled(None, code)[1]
    return len(cargo) >= SHARED_LENGTH and (cargo == code).all()


# The ways to send and to receive. Each calls `note` once a call has returned, until the close.


def send(channel, items, note):
    for item in items:
        channel.send(item)
        note(item)


def send_batches(channel, items, note):
    while batch := list(itertools.islice(items, BATCH)):
        try:
            channel.send_many(batch)
        except ChannelClosed as closed:
            del batch[closed.sent :]
            raise
        finally:
            for item in batch:
                note(item)


def send_by_select(channel, items, note):
    idle = Channel()
    for item in items:
        while not isinstance(select_briefly(channel.sending(item), idle), Sent):
            pass
        note(item)


def receive(channel, note):
    for item in channel:
        note(item)


def receive_batches(channel, note):
    while True:
        for item in channel.recv_many(BATCH):
            note(item)


def receive_by_select(channel, note):
    idle = Channel()
    while True:
        if isinstance(outcome := select_briefly(channel, idle), Received):
            note(outcome.value)


def receive_amid_cancellations(channel, note):
    """A call that is cancelled after it was served puts its item back."""

    async def main():
        for patience in itertools.cycle([0, 0, None]):
            if patience == 0:  # holds up the cancellation, so that an item may come first
                asyncio.get_running_loop().call_soon(time.sleep, random.uniform(0, 0.0005))
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    note(await channel.arecv())

    asyncio.run(main())


def select_briefly(*cases):
    outcome = select(*cases, timeout=random.choice([BRIEFLY, None]))
    if isinstance(outcome, Closed):
        raise ChannelClosed(error=outcome.error)
    return outcome


def doings():
    """Each child's state and seconds of CPU, which tell a hang from a machine that starves it."""
    children = psutil.Process().children()
    return {child.pid: (child.status(), sum(child.cpu_times())) for child in children}


class Party:
    """A sender or a receiver, with a record that outlives its process."""

    def __init__(self, way, *arguments):
        self.way, self._arguments = way, arguments
        self._words = memoryview(mmap.mmap(-1, 1 << 28)).cast("q")
        self._header, self._codes = self._words[:3], self._words[3:]  # count, spoilt, blamed
        self._kept = deque(maxlen=3)
        self._process = multiprocessing.get_context("fork").Process(target=self.play)
        self.was_killed = False

    @contextmanager
    def running(self):
        self._process.start()
        self.pid = self._process.pid
        try:
            yield
        finally:
            self._process.kill()
            self._process.join()
            self._process.close()

    def kill(self):
        self._process.kill()

    def wait(self):
        self._process.join(PATIENCE)
        assert self._process.exitcode is not None, f"{self.way.__name__} hangs: {doings()}"
        self.was_killed = self._process.exitcode == -signal.SIGKILL
        assert self.was_killed or self._process.exitcode == 0

    def play(self):
        try:
            self.way(*self._arguments, self._note)
        except ChannelClosed as closed:
            assert isinstance(closed.error, ProcessDied)
            assert closed.error.exitcode in (-signal.SIGKILL, None)
            self._header[2] = closed.error.pid

    def _note(self, item):
        count = self._header[0]
        self._codes[count] = item[0]
        self._header[0] = count + 1
        self._kept.append(item)
        # The oldest too, since its memory must not be reused while it is kept.
        self._header[1] += not (is_whole(*item) and is_whole(*self._kept[0]))

    @property
    def codes(self):
        return self._codes[: self._header[0]].tolist()

    @property
    def spoilt(self):
        return self._header[1]

    @property
    def blamed(self):
        return self._header[2]

    @property
    def unrecorded(self):
        """How many items it may have moved and not noted: those of the call that it died in."""
        if not self.was_killed:
            return 0
        return BATCH if self.way in (send_batches, receive_batches) else 1


def kill_parties(rng):
    """Survivors get the close, and before it every item that no victim had taken, once."""
    channel = ProcessChannel(rng.choice([1, 2, 8, 64]))
    cargoes = rng.sample([plain, spilled, copied, loaned], rng.choice([1, 1, 4]))

    def items(first):
        for code, make in zip(itertools.count(first, MOST_OF_A_KIND), itertools.cycle(cargoes)):
            yield make(channel, code)

    def ways(*choices):
        return rng.choices(choices, k=rng.choice([1, 1, 2, MOST_OF_A_KIND]))

    senders = [
        Party(way, channel, items(first))
        for first, way in enumerate(ways(send, send_batches, send_by_select))
    ]
    receivers = [
        Party(way, channel)
        for way in ways(receive, receive_batches, receive_by_select, receive_amid_cancellations)
    ]
    parties = [*receivers, *senders]
    kill_amid_traffic(rng, channel, parties)

    (heir := Party(receive, channel)).play()  # here, for what is left in the ring
    pids = {party.pid for party in parties if party.was_killed}
    for party in heir, *parties:
        assert not party.spoilt
        assert party.was_killed or party.blamed in pids
    return account(senders, [*receivers, heir])


def kill_amid_traffic(rng, channel, parties):
    """Kill some, one by one, and wait for the others to end of their own accord."""
    victims = rng.sample(parties, rng.randrange(1, len(parties)))
    with ExitStack() as cleanup:
        for party in parties:
            cleanup.enter_context(party.running())
        until(lambda: len(channel._state.ring.holders()) == 1 + len(parties))
        for victim in victims:
            time.sleep(rng.uniform(0, 0.003))
            if not channel.closed:
                victim.kill()
        victims[0].wait()
        if rng.random() < 0.9:
            from chankit.processes import watcher  # only Linux has it

            watcher.review()  # as after a child of `spawn`. Waiting for a tick is far slower.
        for party in parties:
            party.wait()


def account(senders, receivers):
    received = Counter(code for receiver in receivers for code in receiver.codes)
    assert received.total() == len(received), "an item came twice"

    sent, perhaps_sent = set(), set()
    for first, sender in enumerate(senders):
        following = itertools.count(first + MOST_OF_A_KIND * len(sender.codes), MOST_OF_A_KIND)
        sent.update(sender.codes)
        perhaps_sent.update(itertools.islice(following, sender.unrecorded))
    assert received.keys() <= sent | perhaps_sent, "an item came whose send had failed"
    lost = sent - received.keys()
    assert len(lost) <= sum(receiver.unrecorded for receiver in receivers), f"lost: {lost}"

    # While one receiver puts an item back, another may take a later one.
    if all(receiver.way is not receive_amid_cancellations for receiver in receivers):
        for receiver, first in itertools.product(receivers, range(len(senders))):
            codes = [code for code in receiver.codes if code % MOST_OF_A_KIND == first]
            assert codes == sorted(codes)
    return Counter(
        senders=sum(sender.was_killed for sender in senders),
        receivers=sum(receiver.was_killed for receiver in receivers),
        items=len(received),
        items_that_died=len(lost),
    )


def kill_workers(rng, kills=10):
    """Each call gives its result, or else was the one that a killed worker had. None runs twice."""
    cargoes = [plain, spilled, copied] if rng.random() < 0.25 else [plain, spilled]
    strangers, killed, blamed = set(psutil.Process().children()), set(), {}
    codes, calls = itertools.count(), 0

    def work(path, code, cargo):  # an inner function, so that workers need not import this module
        with open(path, "ab", buffering=0) as record:
            record.write(b"%d %d\n" % (code, os.getpid()))
        return os.getpid(), cargo

    def choose_a_victim(futures):
        """Mostly a worker in full flow. Else any, which may be idle or still starting."""
        cue = rng.choice(futures)
        assert wait([cue], PATIENCE).done, f"the pool hangs: {doings()}"
        workers = {each.pid for each in set(psutil.Process().children()) - strangers} - killed
        if cue.exception() is None and rng.random() < 0.8:
            return cue.result()[0]
        return rng.choice(sorted(workers)) if workers else choose_a_victim(futures)

    with tempfile.NamedTemporaryFile() as record, ProcessPool(rng.randint(1, 3)) as pool:
        try:
            for _ in range(kills):
                items = [rng.choice(cargoes)(None, next(codes)) for _ in range(100)]
                futures = [pool.submit(work, record.name, *item) for item in items]
                victim = psutil.Process(choose_a_victim(futures[:30]))
                time.sleep(rng.uniform(0, 0.001))
                victim.kill()
                killed.add(victim.pid)
                assert not wait(futures, PATIENCE).not_done, f"the pool hangs: {doings()}"
                until(lambda victim=victim: not victim.is_running())

                runs = [tuple(map(int, line.split())) for line in record]
                assert len(ran_in := dict(runs)) == len(runs), "a call ran twice"
                for (code, _), future in zip(items, futures, strict=True):
                    if (death := future.exception()) is None:
                        pid, cargo = future.result()
                        assert is_whole(code, cargo) and ran_in.pop(code) == pid
                    else:
                        assert isinstance(death, ProcessDied) and death.exitcode == -signal.SIGKILL
                        assert death.pid in killed and ran_in.pop(code, death.pid) == death.pid
                        assert blamed.setdefault(death.pid, code) == code, "it failed two calls"
                assert not ran_in
                calls += len(items)
        except AssertionError:
            pool._staff.abort()  # or leaving the block would wait for the calls that hang
            raise
    assert set(psutil.Process().children()) <= strangers
    return Counter(workers=kills, calls=calls, calls_that_died=len(blamed))


# A worker is spawned, so it costs many times as much as a forked party. A twentieth of the kills.
CYCLE = [kill_parties] * 100 + [kill_workers]


def kills_in(tally):
    return tally["senders"] + tally["receivers"] + tally["workers"]


def kill_many(kills, seed):
    """Play rounds until at least so many processes have been killed, and print the tally."""
    tally, rounds = Counter(), enumerate(itertools.cycle(CYCLE), seed)
    while kills_in(tally) < kills:
        round_seed, play = next(rounds)
        faulthandler.dump_traceback_later(4 * PATIENCE, exit=True)
        try:
            tally += play(random.Random(round_seed))
        except BaseException as error:
            error.add_note(f"in {play.__name__}(random.Random({round_seed}))")
            raise
    faulthandler.cancel_dump_traceback_later()
    print(f"{kills_in(tally)} kills, all accounted for: {dict(tally)}")


if __name__ == "__main__":
    given = [int(argument) for argument in sys.argv[1:]]
    defaults = [KILLS, random.randrange(10**9)]
    kill_many(*given, *defaults[len(given) :])
