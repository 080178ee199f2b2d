"""A `ProcessChannel` closes when a process that has it dies, and only then."""

import asyncio
import concurrent.futures
import ctypes
import os
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest

from chankit import ChannelClosed, ProcessChannel, ProcessDied, ProcessPool, select, spawn
from tests.channels.waits import BLOCKING_RECEIVES, park, waiting
from tests.processes.peers import holders, needs_rings, run_script
from tests.support import ROOT, until

pytestmark = needs_rings


def death_of(channel):
    with pytest.raises(ChannelClosed) as raised:
        channel.recv(timeout=30)
    assert isinstance(raised.value.error, ProcessDied)
    return raised.value.error


def test_a_death_ends_every_wait_on_every_channel_that_the_process_had():
    empty, full, unrelated = ProcessChannel(1), ProcessChannel(1), ProcessChannel(1)
    full.send("sent")
    task = spawn(lambda *ends: signal.pause(), empty.sender, full.receiver)
    waits = [park(receive, empty) for receive in BLOCKING_RECEIVES.values()]
    waits.append(park(lambda end: asyncio.run(end.arecv()), empty))
    waits.append(park(ProcessChannel.send, full, "never"))
    os.kill(task.pid, signal.SIGKILL)
    for wait in waits:
        assert isinstance(death := wait.result().error, concurrent.futures.BrokenExecutor)
        assert (type(death), death.pid, death.exitcode) == (ProcessDied, task.pid, -signal.SIGKILL)
    assert full.recv() == "sent" and death_of(full).pid == task.exception().pid
    assert not unrelated.closed


def test_a_child_has_it_from_when_spawn_returns():
    channel = ProcessChannel(1)
    os.kill((task := spawn(channel.recv)).pid, signal.SIGKILL)
    assert str(death_of(channel)) == f"process {task.pid} was killed by SIGKILL"
    task.exception()


@pytest.mark.parametrize(
    ("crash", "exitcode"),
    [(lambda: os._exit(3), 3), (lambda: ctypes.string_at(0), -signal.SIGSEGV)],
    ids=["_exit", "segfault"],
)
def test_a_crash_comes_after_the_items_that_were_sent(crash, exitcode):
    def child():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        channel.send_many(range(3))
        crash()

    channel = ProcessChannel(3)
    assert spawn(child).exception().exitcode == exitcode
    assert channel.recv_many(9) == [0, 1, 2] and death_of(channel).exitcode == exitcode


def test_an_orderly_end_closes_nothing_and_frees_the_seat():
    def child(ending):
        channel.send(None)
        ending()

    channel = ProcessChannel(3)
    tasks = [spawn(child, ending) for ending in (tuple, lambda: 1 / 0, lambda: sys.exit(3))]
    concurrent.futures.wait(tasks)
    assert holders(channel) == {os.getpid()} and not channel.closed and len(channel) == 3


def test_a_process_that_has_dropped_it_may_die():
    def keep_an_array(end):
        sys.kept = end.empty(3)
        return os.getpid()

    channel, witness = ProcessChannel(1), ProcessChannel(1)
    with ProcessPool(1, initializer=lambda: setattr(sys, "witness", witness)) as pool:
        worker = pool.submit(keep_an_array, channel).result()
        until(lambda: worker not in holders(channel))
        os.kill(worker, signal.SIGKILL)
        assert death_of(witness).pid == worker
    assert not channel.closed


def test_the_search_for_deaths_does_not_keep_a_channel_that_is_dropped(monkeypatch):
    from chankit.processes import watcher

    channels, fate_of, kept = [ProcessChannel(1)], watcher.fate_of, []
    ring, us = weakref.ref(channels[0]._state.ring), threading.current_thread()

    def drop_meanwhile(identity):
        if threading.current_thread() is us:
            channels.clear()
            until(lambda: ring() is None)
            kept.append(ring())
        return fate_of(identity)

    monkeypatch.setattr(watcher, "fate_of", drop_meanwhile)
    watcher.review()
    assert set(kept) == {None}


def test_the_errors_of_a_death_say_who_died_and_how():
    channel = ProcessChannel(1, name="frames")
    task = spawn(lambda _: os._exit(3), channel)
    with pytest.raises(ChannelClosed) as raised:
        channel.recv(timeout=30)
    assert str(raised.value).endswith(f"closed, because process {task.pid} died with exit code 3")
    assert repr(task.exception()) == f"ProcessDied(pid={task.pid}, exitcode=3)"


def test_a_death_does_not_replace_an_earlier_close():
    channel = ProcessChannel(1)
    spawn(lambda: (channel.close(), os._exit(1))).exception()
    assert select(channel).error is None


def test_a_death_wakes_the_other_children():
    channel = ProcessChannel(1)
    survivor, victim = spawn(lambda: select(channel).error.pid), spawn(channel.recv)
    until(lambda: waiting(channel) == 2)
    os.kill(victim.pid, signal.SIGKILL)
    assert survivor.result() == victim.exception().pid
    assert waiting(channel) == 0


def test_a_child_notices_the_death_of_its_parent(tmp_path):
    script = """
        import os
        from chankit import ProcessChannel, select
        from tests.support import until

        channel, parent = ProcessChannel(1), os.getpid()
        if os.fork() == 0:
            print(select(channel).error.pid == parent)
        else:
            until(lambda: channel.stats().waiting_receivers)
            os._exit(0)
    """
    assert run_script(tmp_path, script) == ["True"]


@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_a_kill_at_any_instant_leaves_every_item_whole_and_once(victim, tmp_path):
    script = """
        import itertools, mmap, os, random, signal, sys
        from contextlib import suppress
        import numpy as np
        from chankit import ChannelClosed, ProcessChannel
        from chankit.processes.watcher import review

        def item(n):
            return n, np.full([1, 1000, 20_000][n % 3], n)

        def receive():
            n, array = channel.recv()
            assert np.array_equal(array, item(n)[1])
            return n

        def send_for_ever():
            for n in itertools.count():
                channel.send(item(n))
                done[0] = n + 1

        def receive_for_ever():
            while True:
                done[0] = receive() + 1

        sends, rng = sys.argv[1] == "sender", random.Random(0)
        for _ in range(15):
            channel, got, count = ProcessChannel(8), [], rng.randrange(9, 60)
            done = np.frombuffer(mmap.mmap(-1, 8), "int64")
            if (pid := os.fork()) == 0:
                send_for_ever() if sends else receive_for_ever()
            for n in range(count):
                got.append(receive()) if sends else channel.send(item(n))
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            review()
            with suppress(ChannelClosed):
                while True:
                    got.append(receive())
            if sends:  # the last send may have committed, and not returned
                assert got in (list(range(done[0])), list(range(done[0] + 1)))
            else:  # and the last receive
                assert got in (list(range(done[0], count)), list(range(done[0] + 1, count)))
    """
    run_script(tmp_path, script, victim)


def test_nothing_is_left_when_every_process_is_killed_at_once():
    psutil = pytest.importorskip("psutil")
    program = """
        import signal
        from chankit import ProcessChannel, spawn
        from tests.support import until

        channel = ProcessChannel(2)
        channel.send(bytes(1 << 20))
        task = spawn(lambda: (channel.send(bytes(1 << 20)), signal.pause()))
        until(lambda: len(channel) == 2)
        print(task.pid, flush=True)
        signal.pause()
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT, process_group=0) as popen:
        try:
            child, parent = psutil.Process(int(popen.stdout.readline())), psutil.Process(popen.pid)
            assert parent.children(recursive=True) == [child]
            for process in parent, child:
                paths = [each.path for each in process.memory_maps() + process.open_files()]
                assert any(path.startswith("/memfd:chankit") for path in paths)
                assert not any(path.startswith(("/dev/shm", "/SYSV")) for path in paths)
        finally:
            os.killpg(popen.pid, signal.SIGKILL)
        assert popen.stdout.read() == b""  # which ends only when nobody has the pipe
