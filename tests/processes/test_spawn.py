import asyncio
import contextvars
import os
import signal
import sys
import threading
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import suppress

import psutil
import pytest

from chankit import (
    Cancelled,
    Channel,
    ChannelClosed,
    Group,
    ProcessChannel,
    ProcessDied,
    asleep,
    dump,
    go,
    select,
    shielded,
    sleep,
    spawn,
)
from chankit.processes.surroundings import Surroundings
from chankit.tasks import spawning
from chankit.testing import Schedule, Stuck
from tests.core.test_interruption import at_every_point, ctrl_c, interrupted_at
from tests.processes.conftest import belongings, held_in, leaving_nothing
from tests.processes.remote import check_in, die, hold, release
from tests.support import until

colour = contextvars.ContextVar("colour", default="none")


def failure_of(task):
    """A bare task's failure is printed too, and pytest shows that only if the test fails."""
    return task.exception(timeout=30)


def test_a_task_has_its_pid_at_once_and_is_done_when_its_process_has_exited(transport, tmp_path):
    def work(first, *, fn):
        threading.Thread(target=hold, args=[tmp_path]).start()  # which the process waits for
        return first, fn(), os.getpid()

    task = spawn(work, b"x" * 3_000_000, fn=lambda: "lambda")
    assert task.pid == held_in(tmp_path) != os.getpid()
    assert task.name == "work" and not task.done()
    release(tmp_path)
    assert task.result() == (b"x" * 3_000_000, "lambda", task.pid)
    assert not psutil.pid_exists(task.pid)
    assert go(int).pid is None


async def test_an_async_function_gets_a_loop_and_its_task_can_be_awaited():
    async def work(number):
        await asyncio.sleep(0)
        return -number

    async with Group() as group:
        assert await group.spawn(work, 3) == -3


def test_an_exception_comes_back_with_its_type_and_its_traceback(transport):
    class Mine(Exception):
        pass

    def work():
        raise Mine("text")

    error = failure_of(spawn(work))
    assert (type(error), error.args) == (Mine, ("text",))
    assert 'raise Mine("text")' in str(error.__cause__)


@pytest.mark.parametrize(
    ("work", "kind", "text"),
    [
        (lambda: sys.exit(3), SystemExit, "3"),
        (lambda: threading.Lock(), TypeError, "cannot pickle"),
        (lambda: asleep(0), TypeError, "give spawn() the async function"),
        (lambda: os._exit(0), ProcessDied, "died with exit code 0"),
    ],
)
def test_other_ways_to_fail(work, kind, text):
    error = failure_of(spawn(work))
    assert type(error) is kind and text in str(error)


def test_a_crash_fails_the_group_and_cancels_the_rest(transport):
    with pytest.raises(ExceptionGroup) as raised, Group() as group:
        bystander, task = group.go(Channel().recv), group.spawn(die)
    (error,) = raised.value.exceptions
    assert isinstance(error, ProcessDied) and isinstance(error, BrokenExecutor)
    assert (error.pid, error.exitcode) == (task.pid, -signal.SIGKILL)
    assert str(error) == f"process {task.pid} was killed by SIGKILL"
    assert bystander.cancelled()


def test_what_cannot_be_sent_or_started_raises_at_the_caller(monkeypatch, tmp_path):
    before = belongings()
    with Group() as group:
        with pytest.raises(TypeError, match="cannot pickle"):
            group.spawn(print, threading.Lock())
        with pytest.raises(TypeError, match=r"write spawn\(fn, x\)"):
            group.spawn(asleep(0))
        monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
        with pytest.raises(FileNotFoundError):
            group.spawn(print)
    assert belongings() <= before


@pytest.mark.parametrize("grace", [None, float("nan"), "5"])
def test_a_bad_grace_is_refused(grace):
    with pytest.raises((TypeError, ValueError), match="grace"):
        Group(grace=grace)


def test_context_variables_do_not_cross():
    context = contextvars.copy_context()
    context.run(colour.set, "red")
    assert context.run(spawn, lambda: list(contextvars.copy_context().values())).result() == []


def test_cancelling_raises_at_the_childs_next_call_and_lets_it_clean_up(transport, tmp_path):
    def work():
        try:
            check_in(tmp_path)
            Channel().recv()
        except Cancelled:
            with shielded():
                sleep(0)
            (tmp_path / "cleaned").touch()
            raise

    with Group(grace=float("inf"), cancel_on_exit=True) as group:
        task = group.spawn(work)
        held_in(tmp_path)
    assert task.cancelled() and (tmp_path / "cleaned").exists()


def test_cancelling_reaches_a_coroutine_in_any_await(tmp_path):
    async def work():
        check_in(tmp_path)
        await asyncio.Event().wait()

    with Group(grace=3600, cancel_on_exit=True) as group:
        task = group.spawn(work)
        held_in(tmp_path)
    assert task.cancelled()


def test_a_child_that_is_cancelled_before_it_begins_may_still_answer():
    def work():
        with suppress(Cancelled):
            Channel().recv()
        return "answer"

    with Group(grace=3600) as group:
        group.cancel()
        task = group.spawn(work)
    assert task.result() == "answer"


def test_a_child_that_will_not_stop_is_killed_after_the_grace(transport, tmp_path):
    def work():
        check_in(tmp_path)
        sum(range(10**13))  # with the GIL

    with Group(grace=0.01, cancel_on_exit=True) as group:
        task = group.spawn(work)
        held_in(tmp_path)
    assert task.cancelled() and not psutil.pid_exists(task.pid)


def test_a_bare_task_has_a_grace_too_and_the_kill_closes_its_channels(monkeypatch, tmp_path):
    assert spawning.GRACE == Group()._grace == 5
    monkeypatch.setattr(spawning, "GRACE", 0.01)
    channel = ProcessChannel(1)
    task = spawn(lambda: (channel.send("sent"), hold(tmp_path)))
    held_in(tmp_path)
    assert task.cancel()
    with pytest.raises(CancelledError):
        task.result()
    assert channel.closed and channel.recv() == "sent"
    with pytest.raises(ChannelClosed) as raised:
        channel.recv()
    assert raised.value.__cause__.pid == task.pid


def test_a_cancellation_reaches_the_processes_of_a_childs_own_group(tmp_path):
    def grandchild():
        try:
            check_in(tmp_path)
            Channel().recv()
        finally:
            (tmp_path / "cleaned").touch()

    def child():
        with Group(grace=3600) as group:
            group.spawn(grandchild)

    with Group(grace=3600, cancel_on_exit=True) as group:
        task = group.spawn(child)
        pid = held_in(tmp_path)
    assert task.cancelled() and (tmp_path / "cleaned").exists() and not psutil.pid_exists(pid)


def test_a_wait_for_a_task_times_out_selects_and_shows_in_a_dump(tmp_path):
    with Group() as group:
        task = group.spawn(hold, tmp_path)
        with pytest.raises(TimeoutError):
            task.result(timeout=0.001)
        until(lambda: "'hold' is parked in wait on a child process" in dump())
        release(tmp_path)
        assert select(Channel(), task).value is task


def test_ctrl_c_anywhere_in_a_spawn_leaves_no_process(monkeypatch, tmp_path):
    def scenario(point):
        group = Group(grace=0, cancel_on_exit=True)
        with suppress(KeyboardInterrupt), group, interrupted_at(point, ctrl_c, modules) as struck:
            group.spawn(hold, tmp_path)
        until(lambda: belongings() <= before)
        return struck

    before, surroundings = belongings(), Surroundings.now()
    monkeypatch.setattr(Surroundings, "now", lambda: surroundings)  # a point for each variable
    modules = "chankit.processes.launch", "chankit.tasks", "chankit._core.threads"
    at_every_point(scenario)


def test_descriptors_and_threads_are_flat(transport):
    with leaving_nothing(), pytest.raises(ExceptionGroup), Group(grace=0) as group:
        group.spawn(int).result()
        group.spawn(sleep, 3600)
        group.spawn(die)


@pytest.fixture
def no_moment(monkeypatch):
    """A simulation would first hold still for a second, for the process to finish."""
    monkeypatch.setattr("chankit.testing.outside._TO_FINISH", 0)


def test_a_simulation_waits_for_a_process_and_does_not_call_that_a_deadlock(no_moment, tmp_path):
    def main():
        with Group() as group:
            task = group.spawn(hold, tmp_path)
            group.go(release, tmp_path)
        return task.result() == task.pid

    assert Schedule(seed=1).run(main)


def test_a_simulation_cancels_a_process_and_kills_it_in_real_time(no_moment, tmp_path):
    def main():
        with Group(grace=0.01, cancel_on_exit=True) as group:
            task = group.spawn(hold, tmp_path)
        return task

    task = Schedule().run(main)
    assert task.cancelled() and not psutil.pid_exists(task.pid)


def test_a_simulation_that_is_given_up_leaves_no_process(no_moment, tmp_path):
    def main():
        with Group(grace=3600) as group:
            pids.append(group.spawn(hold, tmp_path).pid)

    pids = []
    with pytest.raises(Stuck):
        Schedule(stuck_after=0.05).run(main)
    until(lambda: not psutil.pid_exists(pids[0]))
