import asyncio
import errno
import multiprocessing
import os
import selectors
import socket
import sys
from contextlib import suppress

import pytest

from chankit import (
    Channel,
    Group,
    Received,
    TimedOut,
    aselect,
    deadline,
    dump,
    go,
    readable,
    select,
    writable,
)
from tests.support import run_python, until

files = sys.modules[readable.__module__]


@pytest.fixture
def pair():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


def park(case, choose=select, **timeout):
    before, task = len(case.waiting), go(choose, Channel(), case, **timeout)
    until(lambda: len(case.waiting) > before)
    return task


def fill(connection):
    connection.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            connection.send(bytes(1 << 16))


def test_a_file_is_ready_for_as_long_as_the_call_would_not_block(pair):
    near, far = pair
    case = readable(near)
    assert select(case, timeout=0) == TimedOut()
    far.send(b"x")
    assert [select(net=case, timeout=0) for _ in range(2)] == [Received("net", near)] * 2
    assert select(readable(near.fileno())).value == near.fileno()
    assert near.recv(9) == b"x"
    assert select(case, writable(near)) == Received(1, near)
    far.close()
    assert select(case, timeout=0) == Received(0, near)


@pytest.mark.parametrize("choose", [select, aselect])
def test_both_directions_of_one_socket_wake_their_own_waiters(pair, choose):
    near, far = pair
    fill(near)
    shared = readable(near)
    readers = [park(case, choose) for case in (shared, shared, readable(near))]
    writer = park(writable(near), choose)
    until(lambda: f"writable(descriptor {near.fileno()})" in dump())
    far.send(b"x")
    assert [reader.result(10) for reader in readers] == [Received(1, near)] * 3
    assert not writer.done()
    while select(readable(far), timeout=0) != TimedOut():
        far.recv(1 << 20)
    assert writer.result(10) == Received(1, near)


def test_pipes_and_plain_files(tmp_path):
    outlet, inlet = os.pipe()
    reader = park(readable(outlet))
    os.close(inlet)
    assert reader.result(10) == Received(1, outlet)
    os.close(outlet)
    with open(tmp_path / "file", "w+") as file:
        assert select(readable(file), timeout=0).value is file


def test_a_wait_that_ends_another_way_leaves_nothing_watched(pair):
    case, stop = readable(pair[0]), Channel()
    assert select(case, timeout=0.001) == TimedOut()
    with pytest.raises(TimeoutError), deadline(0.001):
        select(case)
    with Group() as group:
        group.go(lambda: until(lambda: case.waiting) or stop.send("stop"))
        assert select(case, stop) == Received(1, "stop")
    until(lambda: case.number not in files._watcher._cases)


def test_an_echo_through_many_waits(pair):
    async def echo(connection):
        while data := (await aselect(readable(connection))).value.recv(1):
            connection.send(data)

    near, far = pair
    with Group(timeout=60) as group:
        group.go(lambda: asyncio.run(echo(far)))
        for number in range(200):
            near.send(bytes([number]))
            assert select(readable(near)).value.recv(1)[0] == number
        near.shutdown(socket.SHUT_WR)


def test_a_closed_file_raises(pair):
    near, number = pair[0], pair[0].fileno()
    case = readable(near)
    near.close()
    for call in lambda: select(case), lambda: writable(near), lambda: readable(number):
        with pytest.raises(ValueError, match="is closed"):
            call()


@pytest.mark.parametrize("make", [socket.socketpair, multiprocessing.Pipe])
def test_closing_one_under_a_waiter_harms_no_other_wait(make, pair):
    near, far = make()
    twin, number = os.dup(near.fileno()), near.fileno()
    forsaken = park(readable(near))
    until(lambda: number in files._watcher._cases)
    near.close()
    far.close()  # the system still reports this, since the twin lives
    until(lambda: number not in files._watcher._cases)
    os.close(twin)
    reader = park(readable(pair[0]))
    pair[1].send(b"x")
    assert reader.result(10) == Received(1, pair[0])
    assert forsaken.cancel()


@pytest.mark.skipif(not hasattr(selectors, "EpollSelector"), reason="only epoll remembers them")
def test_a_closed_file_whose_number_is_reused_does_not_keep_the_watcher_busy(pair):
    near, far = socket.socketpair()
    with far, near.dup():
        forsaken, number = park(readable(near)), near.fileno()
        until(lambda: number in files._watcher._selector.get_map())
        selector = files._watcher._selector
        os.dup2(pair[0].fileno(), number)  # closes the old file, and reuses its number
        with near:
            reader = park(readable(near))
            far.send(b"x")
            until(lambda: files._watcher._selector is not selector)
            pair[1].send(b"x")
            assert reader.result(10) == forsaken.result(10) == Received(1, near)


def test_the_watcher_may_start_with_the_number_of_a_file_just_closed():
    done = run_python("""
        import socket
        from chankit import Received, go, readable, select

        socketpair = socket.socketpair
        near, far = socketpair()
        closing = socketpair()

        def close_first():
            for each in closing:
                each.close()
            return socketpair()

        socket.socketpair = close_first
        select(readable(closing[1]), timeout=0.001)
        for _ in range(2):
            case = readable(near)
            reader = go(select, case)
            while not case.watched:
                pass
            far.send(b"x")
            assert reader.result(10) == Received(0, near)
            near.recv(1)
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_file_that_the_system_will_not_watch_raises(pair, monkeypatch):
    register = selectors.DefaultSelector.register

    def refuse(selector, file, events):
        if file == pair[0].fileno():
            raise OSError(errno.ENOSPC, "too many watches")
        return register(selector, file, events)

    monkeypatch.setattr(selectors.DefaultSelector, "register", refuse)
    with pytest.raises(OSError, match="too many watches"):
        select(readable(pair[0]))


def test_a_forked_child_watches_for_itself():
    finished = run_python("""
        import os
        from chankit import go, readable, select, sleep

        def wait_for_a_byte():
            outlet, inlet = os.pipe()
            case = readable(outlet)
            reader = go(select, case)
            while not case.waiting:
                sleep(0.001)
            os.write(inlet, b"x")
            return reader.result(30).value == outlet

        assert wait_for_a_byte()
        if os.fork() == 0:
            os._exit(7 * wait_for_a_byte())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert finished.stdout == "7\n", finished.stderr


def test_bad_arguments(pair):
    with pytest.raises(TypeError, match="must be a descriptor or have fileno"):
        readable("a path")
    with pytest.raises(ValueError, match="at least 0"):
        writable(-1)
    with pytest.raises(TypeError, match=r"readable\(file\)"):
        select(pair[0])
