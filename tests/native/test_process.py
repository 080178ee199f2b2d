"""Signals, Numba's cache, and the end of the program."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest

from chankit import go
from tests.channels.waits import waiting
from tests.native import stages
from tests.native.stages import compiled, integers
from tests.support import run_python, until


def signal_when(condition, number=signal.SIGINT):
    """It goes to another thread, the hard case: the main thread's sleep is not interrupted."""
    return go(lambda: (until(condition), signal.raise_signal(number)))


@contextmanager
def handling(handler):
    before = signal.signal(signal.SIGINT, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@compiled
def busy(channel, started):
    started.close()
    while True:
        channel.send(1)
        channel.recv()


@compiled
def swallow(channel):
    try:  # noqa: SIM105
        channel.recv()
    except Exception:
        pass


@compiled
def stubborn(channel, roomy):
    swallow(channel)
    roomy.send(1)


def test_ctrl_c_ends_a_compiled_wait():
    channel = integers()
    signal_when(lambda: waiting(channel))
    with pytest.raises(KeyboardInterrupt):
        stages.recv(channel, None)
    assert waiting(channel) == 0
    assert stages.recv(integers(1, 5), None) == 5


def test_ctrl_c_in_a_compiled_batch_says_how_many_went():
    channel = integers(2)
    signal_when(lambda: waiting(channel))
    with pytest.raises(KeyboardInterrupt) as raised:
        stages.send_many(channel, np.arange(5), None)
    assert raised.value.sent == len(channel) == 2


def test_ctrl_c_ends_compiled_code_that_never_waits():
    started = integers()
    signal_when(lambda: started.closed)
    with pytest.raises(KeyboardInterrupt):
        busy(integers(1), started)


def test_a_swallowed_ctrl_c_is_raised_by_the_next_call_or_on_return():
    channel, roomy = integers(), integers(1)
    for call, *args in (stubborn, channel, roomy), (swallow, channel):
        signal_when(lambda: waiting(channel))
        with pytest.raises(KeyboardInterrupt):
            call(*args)
            until(lambda: False)
    assert len(roomy) == 0


def test_a_handler_may_use_the_channel_that_it_interrupted():
    channel = integers()

    def handler():
        with pytest.raises(TimeoutError):
            stages.recv(channel, 0.001)
        channel.send(7, timeout=0)  # the interrupted receive has kept its place

    with handling(handler):
        signal_when(lambda: waiting(channel))
        assert stages.recv(channel, None) == 7


def test_users_functions_are_cached_and_running_ones_do_not_hold_up_the_exit(tmp_path):
    (tmp_path / "user.py").write_text("""
from numba import njit
from chankit import native

@njit(nogil=True, cache=True)
def bounce(source, target):
    while True:
        _, _, (record,) = native.select(source)
        target.send((record.count + 1, record.level))
""")
    program = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from chankit import go
        from chankit.native import NativeChannel
        from user import bounce

        a, b, idle = (NativeChannel(of=[("count", "i8"), ("level", "f4")]) for _ in range(3))
        go(bounce, a, b), go(bounce, idle, idle)
        a.send((0, 0.5))
        print(b.recv(), sum(bounce.stats.cache_hits.values()))
        go(bounce, b, a)
        a.send((0, 0.5))
    """
    runs = [run_python(program, tmp_path) for _ in range(2)]
    assert [(run.returncode, run.stderr, run.stdout) for run in runs] == [
        (0, "", f"Record(count=1, level=0.5) {hits}\n") for hits in (0, 1)
    ]


def test_a_stored_channel_is_quiet_at_the_exit():
    run = run_python("""
        from numba import njit
        from chankit.native import NativeChannel

        @njit
        def store(channel):
            return len([channel])

        store(channel := NativeChannel(of="int64"))
    """)
    assert (run.returncode, run.stderr) == (0, "")


def test_neither_the_import_nor_a_call_from_python_compiles_anything(tmp_path):
    program = """
        import os, sys
        os.environ["NUMBA_CACHE_DIR"] = sys.argv[1]
        from numba.core import event

        with event.install_recorder("numba:compiler_lock") as compiler:
            from chankit import go
            from chankit.native import NativeChannel

            channel = NativeChannel(of="int64")
            go(channel.send, 7)
            print(channel.recv(), channel.close(), len(compiler.buffer))
    """
    run = run_python(program, tmp_path)
    assert (run.returncode, run.stderr, run.stdout) == (0, "", "7 None 0\n")
