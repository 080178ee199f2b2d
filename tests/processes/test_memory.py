"""What a `ProcessChannel` takes from the system, and gives back."""

import gc
import os
import sys
import threading
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from chankit import Group, ProcessChannel, select
from tests.channels.waits import BLOCKING_SENDS, each
from tests.processes.peers import memories, needs_rings, place_of, run_script, shared_bytes
from tests.support import HAS_GIL, until, until_freed

pytestmark = needs_rings

ARRAY = np.ones(1 << 16, "uint8")


class Unopenable:
    def __reduce__(self):
        return int, ("text",)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def memory_of(channel):
    return os.fstat(channel._state.ring.fd).st_ino


def test_memory_and_descriptors_are_flat_at_ten_times_the_items():
    def child():
        for count in there:
            for n in range(count):
                back.send((n, bytes(1000), there.recv()))
            back.send(len(os.listdir("/proc/self/fd")))

    def trade(count):
        there.send(count)
        for n in range(count):
            there.send(ARRAY if n % 2 else there.empty(1000))
            back.recv()
        return back.recv(), shared_bytes(there) + shared_bytes(back)

    there, back = ProcessChannel(4), ProcessChannel(4)
    with Group() as group, there:
        group.spawn(child)
        descriptors, shared = trade(100)
        tracemalloc.start()
        try:
            later_descriptors, later_shared = trade(1000)
            # The interpreter's cache of attributes keeps some hundreds of their names.
            (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
            gc.collect()  # which empties the interpreter's lists of free tuples
            collectors_own = 0 if HAS_GIL else 12_000  # its buffers
            # The watcher holds about this much for a moment, while it reads /proc.
            until_freed(lambda: tracemalloc.get_traced_memory()[0] < 10_000 + collectors_own)
        finally:
            tracemalloc.stop()
    assert later_descriptors == descriptors
    assert later_shared < shared + 4 * ARRAY.nbytes  # a race may have a few more in use at once


def time_out(channel):
    with suppress(TimeoutError):
        channel.send_many([ARRAY, ARRAY], timeout=0)
    select(channel.sending(ARRAY), timeout=0)


def fail_to_pickle(channel):
    with pytest.raises(TypeError):
        channel.send([ARRAY, channel.empty(ARRAY.shape), threading.Lock()])


def fail_to_unpickle(channel):
    channel.send([Unopenable(), ARRAY])
    with pytest.raises(ValueError):
        channel.recv()


@pytest.mark.parametrize(
    ("overflow", "waste"),
    [
        ("drop_oldest", lambda channel: channel.send([ARRAY, bytes(10_000)])),
        ("drop_newest", lambda channel: channel.send([ARRAY, bytes(10_000)])),
        ("block", lambda channel: channel.empty(ARRAY.shape)),
        ("block", time_out),
        ("block", fail_to_pickle),
        ("block", fail_to_unpickle),
    ],
)
def test_what_is_never_received_is_reused_at_once(overflow, waste, no_collector):
    def waste_some(times):
        for _ in range(times):
            waste(channel)
        return shared_bytes(channel)

    channel = ProcessChannel(1, overflow=overflow)
    assert waste_some(3) == waste_some(30)


@each("send", BLOCKING_SENDS)
def test_a_channel_that_is_dropped_goes_at_once(send, no_collector):
    channel = ProcessChannel(1)
    memory = memory_of(channel)
    send(channel, ARRAY)
    with suppress(TimeoutError):
        send(channel, ARRAY, timeout=0.001)
    assert memory in memories()
    del channel
    until(lambda: memory not in memories())  # the watcher may be looking at it


def test_an_array_outlives_its_channel_and_then_frees_it(no_collector):
    channel = ProcessChannel(1)
    channel.send(ARRAY)
    array, memory = channel.recv(), memory_of(channel)
    del channel
    assert array.all() and place_of(array)[0] == memory
    del array
    until(lambda: memory not in memories())


def test_a_kept_array_does_not_keep_the_others_memory():
    channel = ProcessChannel(50)
    with channel:
        channel.send_many([ARRAY] * 50)
    kept, *others = channel
    witness = os.dup(channel._state.ring.fd)
    try:
        del others[25:], channel, others
        until(lambda: os.fstat(witness).st_blocks * 512 < 12 * kept.nbytes)
    finally:
        os.close(witness)


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_FSIZE"])
def test_memory_that_the_system_refuses_is_an_error_that_harms_nothing(limit, tmp_path):
    script = """
        import resource, sys
        import numpy as np
        from chankit import ProcessChannel

        channel, huge = ProcessChannel(1), np.broadcast_to(0, 1 << 27)
        with open("/proc/self/statm") as sizes:
            mapped = int(sizes.read().split()[0]) * resource.getpagesize()
        most = (256 << 20) + mapped * (sys.argv[1] == "RLIMIT_AS")
        resource.setrlimit(getattr(resource, sys.argv[1]), (most, most))
        for call, argument in (
            (channel.send, huge), (channel.empty, huge.shape), (ProcessChannel, 1 << 24)
        ):
            try:
                call(argument)
            except MemoryError as error:
                print("refused" in str(error))
        channel.send(np.ones(1 << 16))
        print(channel.recv().all())
    """
    assert run_script(tmp_path, script, limit) == ["True"] * 4
