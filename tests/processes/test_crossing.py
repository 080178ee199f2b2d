"""The ways in which a `ProcessChannel` reaches another process."""

import functools
import os
import sys
from types import SimpleNamespace

import pytest

from chankit import Group, ProcessChannel, ProcessPool, select, spawn
from tests.processes.peers import holders, needs_rings, run_script
from tests.support import until

pytestmark = needs_rings


def test_it_crosses_at_any_depth_of_a_spawned_call():
    channel = ProcessChannel(9)

    def child(bound, nested, *, end, default=channel.sender):
        with end:
            for way in bound, nested["deep"][0].end.send, default.send, channel.send:
                way(os.getpid())
            end.send(channel.gave(select(channel.receiver)))

    with Group() as group:
        nested = {"deep": [SimpleNamespace(end=channel.sender)]}
        task = group.spawn(functools.partial(child, channel.send), nested, end=channel.sender)
    assert list(channel) == [task.pid] * 3 + [True]


def test_a_child_hands_it_on_to_its_own():
    def child(end):
        spawn(end.send, "from afar").result()

    channel = ProcessChannel(1)
    with Group() as group:
        group.spawn(child, channel.sender)
    assert channel.recv(timeout=0) == "from afar" and not channel.closed


def test_a_worker_keeps_its_initializers_and_drops_a_calls():
    kept, lent = ProcessChannel(1), ProcessChannel(1)
    with ProcessPool(1, initializer=lambda end: setattr(sys, "end", end), initargs=[kept]) as pool:
        pool.submit(lambda end: (sys.end.send(os.getpid()), end.send(None)), lent).result()
        worker = kept.recv()
        until(lambda: holders(lent) == {os.getpid()})
        assert holders(kept) == {os.getpid(), worker}
    assert not kept.closed and not lent.closed


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_processes_of_multiprocessing_use_it_and_close_it_only_by_dying(method, tmp_path):
    script = """
        import multiprocessing, os, signal, sys, threading
        from chankit import ProcessChannel, select
        from chankit.processes.watcher import review

        def child(ends, ending):
            ends["out"][0].send(ends["in"].recv() + 1)
            if ending == "exit":
                sys.exit(3)
            if ending == "raise":
                sys.stderr = None
                raise KeyError
            if ending == "thread":
                threading.Thread(target=outlive, args=[ends]).start()

        def outlive(ends):
            threading.main_thread().join()
            ends["out"][0].send("outlived")
            os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            there, back = ProcessChannel[int](1), ProcessChannel(2)
            ends = {"in": there.receiver, "out": back.senders(1)}
            for ending in "return", "exit", "raise", "thread":
                (process := context.Process(target=child, args=(ends, ending))).start()
                there.send(1)
                process.join()
                review()
                print(back.recv(), process.exitcode, back.closed, there.closed)
            print(back.recv(), select(back).error.pid == process.pid)
    """
    assert run_script(tmp_path, script, method) == [
        "2 0 False False",
        "2 3 False False",
        "2 1 False False",
        "2 -9 True True",
        "outlived True",
    ]


def test_a_forked_child_has_it_from_its_first_use(tmp_path):
    script = """
        import os, signal, sys
        from chankit import ProcessChannel
        from chankit.processes.watcher import review

        def die():
            os.kill(os.getpid(), signal.SIGKILL)

        def closes(use, ending):
            channel = ProcessChannel(1)
            if (pid := os.fork()) == 0:
                use(channel)
                ending()
            os.waitpid(pid, 0)
            review()
            return channel.closed

        uses = len, lambda c: c.send(1), lambda c: c.empty(1), lambda c: c.closed
        closed = [closes(use, die) for use in (id, *uses)] + [closes(len, sys.exit)]
        print(*closed)
    """
    assert run_script(tmp_path, script) == ["False True True True True False"]


def test_a_fork_copies_neither_waiters_nor_the_right_to_free_an_array(tmp_path):
    script = """
        import os, sys
        import numpy as np
        from chankit import ProcessChannel, go
        from tests.support import until

        channel, parked = ProcessChannel(1), ProcessChannel(1)
        channel.send(np.ones(1 << 16))
        array, task = channel.recv(), go(parked.recv)
        until(lambda: parked.stats().waiting_receivers)
        if (pid := os.fork()) == 0:
            del array
            parked.send("for the parent")
            channel.send(np.zeros(1 << 16))
            sys.exit()
        os.waitpid(pid, 0)
        print(task.result(timeout=30), array.all(), channel.recv().any())
    """
    assert run_script(tmp_path, script) == ["for the parent True False"]
