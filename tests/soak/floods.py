"""Two senders flood a channel, until they are cancelled, interrupted or killed in mid-flow.

Sender `k` sends `k`, `k + 2` and so on, and counts what went. The receiver checks every item. In
the end it must have had exactly those that were sent, each sender's in order.
"""

import os
import signal
import tempfile
from contextlib import suppress

import numpy as np
from numba import njit

from chankit import Channel, ChannelClosed, Group, ProcessChannel, ProcessDied, asleep, sleep
from chankit.native import NativeChannel

BATCH = 500
MOST_SECONDS = 2


class Ledger:
    """`due[k]` is the next item that sender `k` owes."""

    def __init__(self):
        self.due, self._unchecked = np.arange(2), []

    def add(self, items):
        self._unchecked += items
        if len(self._unchecked) > 20_000:
            self.check()

    def check(self):
        items, self._unchecked = np.array(self._unchecked, "int64"), []
        assert _follow(items, self.due), f"an item is lost, repeated or late: {self.due} are due"

    def received(self):
        return self.due // 2


@njit(nogil=True)
def _follow(items, due):
    for item in items:
        if item != due[item & 1]:
            return False
        due[item & 1] += 2
    return True


def _next_batch(k, sent):
    start = k + 2 * int(sent[k])
    return range(start, start + 2 * BATCH, 2)


def send(channel, k, sent, singly):
    while True:
        if singly:
            for item in _next_batch(k, sent):
                channel.send(item)
                sent[k] += 1
        else:
            try:
                channel.send_many(_next_batch(k, sent))
            except BaseException as error:
                sent[k] += error.sent
                raise
            sent[k] += BATCH


async def asend(channel, k, sent, singly):
    while True:
        if singly:
            for item in _next_batch(k, sent):
                await channel.asend(item)
                sent[k] += 1
        else:
            try:
                await channel.asend_many(_next_batch(k, sent))
            except BaseException as error:
                sent[k] += error.sent
                raise
            sent[k] += BATCH
        await asleep(0)


@njit(nogil=True)
def send_compiled(channel, k, sent, singly):
    while True:
        channel.send(k + 2 * sent[k])
        sent[k] += 1


def receive(channel, ledger):
    with suppress(ChannelClosed):
        while True:
            ledger.add(channel.recv_many(BATCH))


async def areceive(channel, ledger):
    while True:
        ledger.add(await channel.arecv_many(BATCH))


def receive_compiled(channel, ledger):
    _receive_compiled(channel, ledger.due)


@njit(nogil=True)
def _receive_compiled(channel, due):
    items = np.empty(BATCH, np.int64)
    while True:
        assert _follow(items[: channel.recv_into(items)], due)


def _flood(rng, channel, sender, receiver, sent, may_kill=False):
    ledger, ending = Ledger(), rng.choice(["cancel", "Ctrl-C", "kill"][: 2 + may_kill])
    try:
        with suppress(KeyboardInterrupt), Group() as group:
            start = group.spawn if may_kill else group.go
            senders = [start(sender, channel, k, sent, rng.random() < 0.2) for k in range(2)]
            group.go(receiver, channel, ledger)
            while not sent.all():
                sleep(0.01)
            sleep(rng.uniform(0, MOST_SECONDS))
            if ending == "kill":
                os.kill(senders[0].pid, signal.SIGKILL)
                sleep(3600)  # its failure cancels this
            group.cancel() if ending == "cancel" else signal.raise_signal(signal.SIGINT)
    except* (ProcessDied, ChannelClosed):
        assert ending == "kill"
    channel.close()
    receive(channel, ledger)
    ledger.check()
    # A sender that is killed has no time to count the last of its items.
    uncounted = ledger.received() - sent
    assert 0 <= uncounted[0] <= (BATCH if ending == "kill" else 0)
    assert uncounted[1] == 0
    return int(ledger.received().sum())


def threads(rng):
    return _flood(rng, Channel(rng.choice([256, 4096])), send, receive, np.zeros(2, "int64"))


def loops(rng):
    receiver = rng.choice([areceive, areceive, receive])
    return _flood(rng, Channel(rng.choice([256, 4096])), asend, receiver, np.zeros(2, "int64"))


def compiled(rng):
    channel = NativeChannel(rng.choice([256, 4096]), of="int64")
    return _flood(rng, channel, send_compiled, receive_compiled, np.zeros(2, "int64"))


def processes(rng):
    with tempfile.NamedTemporaryFile() as file:
        sent = np.memmap(file.name, "int64", "w+", shape=2)
        return _flood(rng, ProcessChannel(rng.choice([256, 4096])), send, receive, sent, True)


KINDS = threads, loops, compiled, processes
