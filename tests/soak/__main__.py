"""Run chankit hard, for a long time: `python -m tests.soak [seconds [seed [kills [items]]]]`.

First come random programs, for those seconds. Then come the SIGKILLs of `tests.processes.kills`,
and then floods of each kind in turn, until they have moved that many items. Every item must be
accounted for, and threads, descriptors and memory must stay flat under a cap on memory. A round
that hangs dumps all stacks and fails.
"""

import faulthandler
import gc
import itertools
import multiprocessing
import random
import resource
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil

from chankit import aselect, go
from chankit.native import NativeChannel
from chankit.processes.support import has_rings
from tests.processes import kills
from tests.soak import floods
from tests.soak.rounds import WEIGHTS
from tests.support import until

MEMORY_CAP = 2 << 30
ALLOWED_GROWTH = 32 << 20
HANG_SECONDS = 120


def footprint():
    # multiprocessing keeps a pipe to the last worker that was killed, until someone asks.
    assert not multiprocessing.active_children()
    gc.collect()
    process = psutil.Process()
    return threading.active_count(), process.num_fds(), process.memory_info().rss


def soak(seconds, seed, kill_count, flood_items):
    seeds, rounds, items = itertools.count(seed), Counter(), Counter()
    kinds = [kind for kind in floods.KINDS if has_rings() or kind is not floods.processes]

    def play(scenario):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            items[scenario] += scenario(random.Random(round_seed := next(seeds)))
        except BaseException as error:
            error.add_note(f"in {scenario.__name__}(random.Random({round_seed}))")
            raise
        rounds[scenario] += 1

    # The shared loop gets a pair of sockets, for good, when it first waits on a native channel.
    go(aselect, NativeChannel(of="int64"), timeout=0.001).result()
    # Start the lasting threads, compile, and fill the pools.
    for scenario in Counter(WEIGHTS | dict.fromkeys(kinds, 1)).elements():
        play(scenario)
    threads, descriptors, memory = footprint()
    chooser, deadline = random.Random(seed), time.monotonic() + seconds
    while time.monotonic() < deadline:
        play(*chooser.choices(list(WEIGHTS), list(WEIGHTS.values())))
    if has_rings():
        kills.kill_many(kill_count, seed)
    while sum(map(items.get, kinds)) < flood_items:
        for kind in kinds:
            play(kind)
    with suppress(AssertionError):  # the device's idle threads take a moment to leave
        until(lambda: footprint()[0] <= threads and footprint()[1] <= descriptors)
    faulthandler.cancel_dump_traceback_later()
    after = footprint()
    for scenario, count in rounds.items():
        print(f"{scenario.__name__}: {items[scenario]:,} items in {count:,} rounds")
    print(f"{items.total():,} items, all accounted for")
    print(f"threads {threads} to {after[0]}, descriptors {descriptors} to {after[1]}, ", end="")
    print(f"memory {memory >> 20} to {after[2] >> 20} MiB")
    assert after[0] <= threads and after[1] <= descriptors and after[2] <= memory + ALLOWED_GROWTH


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    given = [int(argument) for argument in sys.argv[1:]]
    defaults = [600, random.randrange(10**9), kills.KILLS, 10**9]
    soak(*given, *defaults[len(given) :])
