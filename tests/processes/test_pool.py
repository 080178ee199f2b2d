import asyncio
import concurrent.futures
import logging
import os
import pickle
import signal
import sys
import threading
import weakref
from concurrent.futures import Executor
from contextlib import nullcontext, suppress

import numpy as np
import psutil
import pytest

from chankit import (
    Cancelled,
    Channel,
    Group,
    Pipeline,
    ProcessChannel,
    ProcessDied,
    ProcessPool,
    dump,
    go,
    select,
    spawn,
)
from chankit._core import frozen_loop
from chankit.processes import driver, links, support
from chankit.processes.lanes import Lane
from chankit.testing import Schedule
from tests.core.test_interruption import (
    at_every_point,
    ctrl_c,
    interrupted_at,
    main_thread_is_parked,
    press_ctrl_c_when,
)
from tests.processes.conftest import belongings, held_in, leaving_nothing
from tests.processes.remote import check_in, die, hold, present, release
from tests.support import frequent_switches, until, until_freed


def occupy(pool, folder):
    """Hold every worker in a call, until `release`."""
    calls = [pool.submit(hold, folder) for _ in range(pool.workers)]
    until(lambda: len(present(folder)) == pool.workers)
    return calls


def test_it_is_an_executor_whose_processes_last(pool, workers_of):
    before = workers_of(pool)
    assert isinstance(pool, Executor) and len(before) == 2 and os.getpid() not in before
    assert pool.submit(lambda a, *, fn: a + fn, 1, fn=2).result() == 3
    assert list(pool.map(pow, range(500), [2] * 500, timeout=30)) == [n * n for n in range(500)]
    assert pool.submit(bytes.upper, b"x" * 3_000_000).result() == b"X" * 3_000_000
    assert workers_of(pool) == before


def test_its_futures_work_wherever_futures_do(pool):
    async def in_asyncio():
        return await asyncio.get_running_loop().run_in_executor(pool, abs, -1)

    calls = [pool.submit(abs, -n) for n in range(9)]
    assert {each.result() for each in concurrent.futures.as_completed(calls, 30)} == {*range(9)}
    assert select(Channel(), call := pool.submit(int)).value is call
    assert asyncio.run(in_asyncio()) == 1


def test_each_call_runs_once_whoever_submits_it(pool, tmp_path):
    def note(number):
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{number}\n")
        return number

    def client(numbers):
        assert list(pool.map(note, numbers)) == list(numbers)

    with frequent_switches(), Group() as group:
        for start in range(3):
            group.go(client, range(start, 300, 3))
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(300))


def test_a_function_is_sent_as_it_is_now(pool):
    names = {"__name__": "a_script"}
    exec("def read(): return factor", names)
    for names["factor"] in os, 1, 2:
        assert pool.submit(names["read"]).result() == names["factor"]


def test_whatever_goes_wrong_with_a_call_fails_only_that_call(pool, workers_of):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def throw(error):
        raise error

    def finish():
        (channel := Channel()).close()
        channel.recv()

    before, lock = workers_of(pool), threading.Lock()
    for kind, *call in [
        ("KeyError", throw, KeyError()),
        ("TimeoutError", throw, TimeoutError()),
        ("KeyboardInterrupt", throw, KeyboardInterrupt()),
        ("ChannelClosed", finish),
        ("SystemExit", sys.exit),
        ("TypeError", id, lock),
        ("TypeError", lambda: lock.locked()),
        ("TypeError", lambda: threading.Lock()),
        ("ValueError", id, Unloadable()),
        ("ValueError", Unloadable),
    ]:
        failed, next_one = pool.submit(*call), pool.submit(int)
        assert (type(failed.exception(timeout=30)).__name__, next_one.result()) == (kind, 0)
    assert "raise error" in str(pool.submit(throw, OSError()).exception().__cause__)
    assert workers_of(pool) == before


def test_bad_arguments_are_refused_at_once(pools):
    for kind, options in [
        (ValueError, {"workers": 0}),
        (TypeError, {"workers": 1.5}),
        (TypeError, {"initializer": 1}),
        (TypeError, {"initargs": 5}),
        (TypeError, {"initargs": "no comma"}),
    ]:
        with pytest.raises(kind, match=next(iter(options))):
            ProcessPool(**options)
    with pytest.raises(TypeError, match="callable"):
        pools("rings").submit(0)
    with pytest.raises(TypeError, match="cannot pickle or copy a ProcessPool"):
        pickle.dumps(pools("rings"))


def test_an_async_function_is_refused_by_name(pool, capfd):
    async def fetch():
        pass

    with ProcessPool(1, initializer=fetch) as other:
        for call in pool.submit(fetch), pool.submit(lambda: fetch()), other.submit(int):
            with pytest.raises(TypeError, match=r"fetch is an async function.*asyncio\.run"):
                call.result(timeout=30)
    assert capfd.readouterr().err == ""


def test_a_plain_channel_is_refused_with_advice(pool):
    channel = Channel(1)
    for cross in (
        lambda: spawn(print, channel),
        lambda: pool.submit(print, channel.sender).result(),
        lambda: list(Pipeline([0]).map(channel.send, executor=pool)),
    ):
        with pytest.raises(TypeError, match="between processes, use a ProcessChannel"):
            cross()


def test_the_default_is_a_worker_for_each_core(monkeypatch):
    monkeypatch.setattr(support, "core_count", lambda: 1)
    with ProcessPool() as pool:
        assert pool.workers == 1


def test_a_wait_for_a_call_times_out_is_cancelled_and_shows_in_a_dump(pool, tmp_path):
    call = pool.submit(hold, tmp_path)
    for wait in call.result, call.exception:
        with pytest.raises(TimeoutError):
            wait(timeout=0.001)
    with Group(cancel_on_exit=True) as group:
        waiter = group.go(call.result)
        until(lambda: "a call in a ProcessPool" in dump())
    release(tmp_path)
    assert waiter.cancelled() and call.result() == held_in(tmp_path)


def test_a_call_can_be_cancelled_until_a_worker_has_it(pool, tmp_path):
    running = occupy(pool, tmp_path)
    queued = pool.submit((tmp_path / "ran").touch)
    assert queued.cancel() and not any(call.cancel() for call in running)
    release(tmp_path)
    assert not concurrent.futures.wait([queued, *running], timeout=30).not_done
    assert pool.submit(int).result() == 0 and not (tmp_path / "ran").exists()


def test_a_callback_may_submit_and_may_exit(pool, tmp_path, capsys):
    later, call = Channel(1), pool.submit(hold, tmp_path)
    call.add_done_callback(lambda _: later.send(pool.submit(abs, -1)))
    call.add_done_callback(sys.exit)
    release(tmp_path)
    assert later.recv(timeout=30).result() == 1
    until(lambda: "a callback of a ProcessPool's future" in capsys.readouterr().err)


def test_a_callback_that_blocks_does_not_hold_up_a_wait_for_its_call(pool, tmp_path):
    done, call = Channel(), pool.submit(hold, tmp_path)
    call.add_done_callback(done.send)
    waiter = go(call.result)
    until(lambda: "a call in a ProcessPool" in dump())
    release(tmp_path)
    try:
        assert waiter.result(timeout=30) == held_in(tmp_path)
    finally:
        done.recv()


def test_a_generator_that_cannot_be_seeded_for_a_worker_fails_its_item(pool):
    class Fixed(np.random.PCG64):
        def __init__(self):
            super().__init__(1)

    generator = np.random.Generator(Fixed())
    with pytest.raises(TypeError, match="positional argument"):
        list(Pipeline([1]).map(lambda _: generator.random(), executor=pool))


# Deaths.


def test_a_death_fails_that_workers_call_alone_and_another_takes_over(pool, workers_of, tmp_path):
    before, bystander = workers_of(pool), pool.submit(hold, tmp_path)
    survivor = held_in(tmp_path)
    calls = [pool.submit(die if n == 60 else abs, n) for n in range(120)]
    error = calls.pop(60).exception(timeout=30)
    assert type(error) is ProcessDied
    assert ({error.pid}, error.exitcode) == (before - {survivor}, -signal.SIGKILL)
    assert [call.result(timeout=30) for call in calls] == [*range(60), *range(61, 120)]
    release(tmp_path)
    assert bystander.result() == survivor and workers_of(pool) & before == {survivor}


def test_an_idle_workers_death_fails_nothing(pool, workers_of):
    noticed, unnoticed = before = workers_of(pool)
    os.kill(noticed, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(noticed))
    os.kill(unnoticed, signal.SIGKILL)
    assert not workers_of(pool) & before


def test_a_channel_closes_when_the_worker_that_has_it_dies_and_not_afterwards():
    def use(end):
        end.send(os.getpid())
        (cycle := [end]).append(cycle)

    dropped, held = ProcessChannel(1), ProcessChannel(1)
    with ProcessPool(1, initializer=lambda end: setattr(sys, "end", end), initargs=[held]) as pool:
        pool.submit(use, dropped).result()
        assert pool.submit(die).exception().pid == dropped.recv()
    assert held.closed and not dropped.closed


# Calls that are sent ahead.


class Patience:
    """Stands in for the clock by which a pool finds a call slow. It lasts until `has_run_out`."""

    def __init__(self, monkeypatch):
        self.has_run_out, self._waits, recv = False, [], Lane.recv

        def wait(lane, *, timeout):
            if timeout == driver._QUICK:
                self._waits.append(lane)
                while not self.has_run_out:
                    with suppress(TimeoutError):
                        return recv(lane, timeout=timeout)
            return recv(lane, timeout=timeout)

        monkeypatch.setattr(Lane, "recv", wait)

    def hold_one(self, pool, folder):
        """Keep a worker in a call, to which no other can be added any more."""
        folder.mkdir()
        before = len(self._waits)
        pool.submit(hold, folder)
        until(lambda: len(self._waits) > before)

    def send_ahead(self, pool, folder):
        """Have a worker held in `folder` with calls behind it, and return all their futures."""
        for _ in range(6):
            pool.submit(int).result()
        self.hold_one(pool, folder / "gate")
        calls = [pool.submit(hold, folder), *(pool.submit(abs, n) for n in range(1, 9))]
        release(folder / "gate")
        until(lambda: calls[2].running() and present(folder))
        return calls


def test_calls_that_were_sent_ahead_of_a_slow_one_go_to_a_free_worker(monkeypatch, tmp_path):
    patience = Patience(monkeypatch)
    with ProcessPool(2) as pool:
        patience.hold_one(pool, tmp_path / "other")
        slow, *rest = patience.send_ahead(pool, tmp_path)
        patience.has_run_out = True
        release(tmp_path / "other")
        assert [call.result(timeout=30) for call in rest] == list(range(1, 9))
        assert slow.running()
        release(tmp_path)


def test_calls_that_were_sent_ahead_keep_their_order_and_can_be_cancelled(monkeypatch, tmp_path):
    patience, order = Patience(monkeypatch), []
    with ProcessPool(1) as pool:
        _, *rest = patience.send_ahead(pool, tmp_path)
        until(rest[-1].running)
        patience.has_run_out = True
        until(rest.pop().cancel)
        for call in rest:
            call.add_done_callback(lambda call: order.append(call.result()))
        release(tmp_path)
    assert order == list(range(1, 8))


def test_cancel_futures_reaches_the_calls_that_were_sent_ahead(monkeypatch, tmp_path):
    patience = Patience(monkeypatch)
    with ProcessPool(1) as pool:
        slow, *rest = patience.send_ahead(pool, tmp_path)
        pid = held_in(tmp_path)
        pool.shutdown(wait=False, cancel_futures=True)
        patience.has_run_out = True
        until(lambda: all(call.cancelled() for call in rest))
        release(tmp_path)
    assert slow.result(0) == pid


def test_a_death_spares_the_calls_that_were_sent_ahead(monkeypatch, tmp_path):
    patience = Patience(monkeypatch)
    with ProcessPool(1) as pool:
        slow, *rest = patience.send_ahead(pool, tmp_path)
        os.kill(held_in(tmp_path), signal.SIGKILL)
    assert type(slow.exception(0)) is ProcessDied
    assert [call.result(0) for call in rest] == list(range(1, 9))


# The initializer.


@pytest.mark.parametrize("transport", ["pipe"], indirect=True)
def test_a_call_that_kills_each_worker_as_it_arrives_fails(transport, tmp_path):
    def start():
        from chankit.processes.line import Line

        check_in(tmp_path)
        read = Line._recv_exactly
        Line._recv_exactly = lambda line, size: read(line, size) if size < 10_000 else die()

    with ProcessPool(1, initializer=start) as pool:
        fatal, after = pool.submit(len, bytes(10_000)), pool.submit(abs, -1)
        assert type(fatal.exception(timeout=30)) is ProcessDied
        assert (after.result(timeout=30), len(present(tmp_path))) == (1, 5)


def test_functions_from_exec_see_the_globals_that_their_initializer_set():
    exec("def load():\n global model\n model = 5\ndef use(): return model", names := {})
    with ProcessPool(1, initializer=names["load"]) as pool:
        assert pool.submit(names["use"]).result(timeout=30) == 5


def test_a_scripts_functions_see_the_globals_that_its_initializer_set(program):
    process = program("""
        import os
        from chankit import Pipeline, ProcessPool

        model = None

        def load(name):
            global model, only_there
            model, only_there = name, os.getpid()

        def helper():
            return model

        def check(_):
            return helper(), only_there == os.getpid()

        with ProcessPool(1, initializer=load, initargs=["loaded"]) as pool:
            print(pool.submit(check, 0).result(), pool.submit(lambda: only_there > 0).result())
            pool.submit(os._exit, 1).exception()
            print(*Pipeline([0]).map(check, executor=pool), model)
    """)
    assert (process.stdout, process.stderr) == (
        "('loaded', True) True\n('loaded', True) None\n",
        "",
    )


SCRIPT = """
import types
import numpy as np

class Lazy:
    model, scale = None, 1

    def __getstate__(self):
        return {}

model, zero, number, registry, lazy, filled = None, 0, 1, {}, Lazy(), np.zeros(2)
options, weights = types.SimpleNamespace(sizes=[1]), np.ones(2)

def helper():
    return number

def load():
    global model, zero
    model, zero = (helper(), options.sizes[0], weights[0], Lazy.scale), 0
    registry["model"] = lazy.model = filled[0] = 7
    Lazy.model = 8

def what_it_set():
    return model, zero, registry, lazy.model, Lazy.model, filled[0]

def what_it_read():
    return number, helper(), options.sizes[0], weights[0], Lazy.scale
"""


def test_what_an_initializer_sets_lasts_and_what_it_only_reads_does_not():
    exec(SCRIPT, names := {"__name__": "a_script"})
    with ProcessPool(1, initializer=names["load"]) as pool:
        assert pool.submit(names["what_it_read"]).result(timeout=30) == (1,) * 5
        exec("zero = number = options.sizes[0] = weights[0] = Lazy.scale = 2", names)
        assert pool.submit(names["what_it_read"]).result() == (2,) * 5
        assert pool.submit(names["what_it_set"]).result() == ((1,) * 4, 0, {"model": 7}, 7, 8, 7)


@pytest.mark.parametrize(
    ("initargs", "kind"), [(["text"], ValueError), ([threading.Lock()], TypeError)]
)
def test_a_failed_initializer_fails_the_calls(transport, initargs, kind):
    with ProcessPool(1, initializer=int, initargs=initargs) as pool:
        errors = [pool.submit(int).exception(timeout=30) for _ in range(3)]
    assert {type(error) for error in errors} == {kind}
    assert all(
        error.__notes__.count("in the initializer of a ProcessPool") == 1 for error in errors
    )
    assert len(set(errors)) == 3  # since whoever raises one adds to its traceback and its notes


def test_a_worker_that_dies_as_it_starts_is_tried_again_but_only_for_a_call(transport, tmp_path):
    def start():
        check_in(tmp_path)
        if len(present(tmp_path)) <= 3:
            os._exit(7)

    with ProcessPool(1, initializer=start) as pool:
        error = pool.submit(int).exception(timeout=30)
        assert (type(error), error.exitcode, len(present(tmp_path))) == (ProcessDied, 7, 3)
        assert pool.submit(int).result(timeout=30) == 0


@pytest.mark.parametrize(
    ("transport", "executable", "kind"),
    [("rings", None, TypeError), ("pipe", "missing", FileNotFoundError)],
    indirect=["transport"],
)
def test_workers_that_cannot_start_fail_the_calls_until_they_can(
    transport, monkeypatch, tmp_path, executable, kind
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", executable and str(tmp_path / executable))
        pool = ProcessPool(1)
        errors = [pool.submit(int).exception(timeout=30) for _ in range(2)]
    with pool:
        assert all(isinstance(error, kind) for error in errors)
        assert pool.submit(int).exception(timeout=30) is None


# The end.


def test_shutdown_runs_what_is_queued_and_then_takes_no_more(transport, tmp_path):
    before, pool = belongings(), ProcessPool(1)
    (running,), queued = occupy(pool, tmp_path), pool.submit(abs, -1)
    pool.shutdown(wait=False)
    with pytest.raises(RuntimeError, match="after its shutdown"):
        pool.submit(int)
    waiter = go(pool.shutdown)
    until(lambda: "the workers of a ProcessPool" in dump())
    release(tmp_path)
    waiter.result(timeout=30)
    assert (running.result(0), queued.result(0)) == (held_in(tmp_path), 1)
    assert belongings() <= before


def test_cancel_futures_spares_only_the_calls_that_run(transport, tmp_path):
    with ProcessPool(1) as pool:
        (running,), queued = occupy(pool, tmp_path), [pool.submit(int) for _ in range(3)]
        pool.shutdown(wait=False, cancel_futures=True)
        assert all(call.cancelled() for call in queued)
        release(tmp_path)
    assert running.result(0) == held_in(tmp_path)


def test_an_error_in_the_block_waits_for_the_calls():
    with pytest.raises(KeyError), ProcessPool(1) as pool:
        call = pool.submit(abs, -1)
        raise KeyError
    assert call.result(0) == 1


@pytest.mark.parametrize("where", ["in the block", "at its end"])
def test_ctrl_c_kills_the_calls(transport, tmp_path, where):
    before = belongings()
    with pytest.raises(KeyboardInterrupt), ProcessPool(1) as pool:
        (running,), queued = occupy(pool, tmp_path), pool.submit(int)
        presser = press_ctrl_c_when(main_thread_is_parked)
        if where == "in the block":
            running.result()
    presser.join()
    assert type(running.exception(0)) is ProcessDied and queued.cancelled()
    assert belongings() <= before


def test_a_cancellation_kills_the_calls(tmp_path):
    with Group() as group, pytest.raises(Cancelled), ProcessPool(1) as pool:
        (running,) = occupy(pool, tmp_path)
        group.cancel()
    assert not psutil.pid_exists(running.exception(0).pid)


@pytest.mark.parametrize("callback", [Channel().send, sys.exit], ids=["waits", "exits"])
def test_a_cancelled_calls_callback_does_not_stop_the_kill(tmp_path, callback):
    with Group() as group, ProcessPool(1) as pool:
        (running,), queued = occupy(pool, tmp_path), [pool.submit(int) for _ in range(2)]
        for call in queued:
            call.add_done_callback(callback)
        group.cancel()
    assert all(call.cancelled() for call in queued)
    assert type(running.exception(timeout=0)) is ProcessDied


def test_a_worker_that_has_answered_is_not_killed(transport, tmp_path):
    def work():
        sys.file = open(tmp_path / "file", "w")  # noqa: SIM115
        sys.file.write("flushed")
        hold(tmp_path)

    with pytest.raises(KeyboardInterrupt), ProcessPool(1) as pool:
        call = pool.submit(work)
        # This keeps the pool's thread where it is as the caller wakes.
        call.add_done_callback(lambda _: until(lambda: "workers of a ProcessPool" in dump()))
        release(tmp_path)
        until(call.done)
        raise KeyboardInterrupt
    assert (tmp_path / "file").read_text() == "flushed"


def test_a_worker_that_will_not_exit_is_killed_after_a_grace(monkeypatch):
    monkeypatch.setattr(links, "GRACE", 0.01)
    with ProcessPool(1) as pool:
        pid = pool.submit(os.getpid).result()
        pool.submit(lambda: threading.Thread(target=signal.pause).start()).result()
    assert not psutil.pid_exists(pid)


def test_a_dropped_pool_finishes_its_calls_and_ends():
    before, call = belongings(), ProcessPool(1).submit(abs, -1)
    assert call.result(timeout=30) == 1
    until(lambda: belongings() <= before)


def test_ctrl_c_anywhere_in_a_submit_or_a_wait_strands_nothing():
    def scenario(point):
        with suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c, modules) as struck:
            pool.submit(int).result()
        assert pool.submit(abs, -1).result(timeout=30) == 1
        return struck

    modules = "chankit.", "concurrent.", "threading"
    with ProcessPool(1) as pool:  # whose end waits for every call that is not accounted for
        at_every_point(scenario)


def test_ctrl_c_anywhere_in_a_pools_start_or_end_leaves_no_process(monkeypatch):
    def scenario(point):
        interrupted = interrupted_at(point, handler, modules)
        with suppress(KeyboardInterrupt), interrupted as struck, ProcessPool(1) as pool:
            pools.append(pool)  # or dropping it would make up for anything
        until(lambda: belongings() <= before)
        return struck

    def handler():
        # No Python code can guard its own first instruction.
        if sys._getframe(2).f_code.co_name not in ("__exit__", "shutdown"):
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "executable", "true")  # a worker that is quick to come and go
    before, pools = belongings(), []
    modules = tuple(f"chankit.processes.{name}" for name in ("pool", "staff", "backlog"))
    modules += ("chankit._core.threads",)
    at_every_point(scenario)


def test_a_handler_of_a_workers_log_may_shut_the_pool_down(monkeypatch):
    handler = logging.Handler()
    handler.emit = lambda _: pool.shutdown()
    monkeypatch.setattr(logging.getLogger("tests.fatal"), "handlers", [handler])
    with ProcessPool(1) as pool:
        assert pool.submit(logging.getLogger("tests.fatal").error, "").result(timeout=30) is None
        with pytest.raises(RuntimeError, match="after its shutdown"):
            pool.submit(int)


# In a coroutine.


@pytest.mark.parametrize("error", [None, KeyError])
def test_async_with_waits_for_the_calls_while_the_loop_runs(tmp_path, error):
    async def main():
        with suppress(KeyError):
            async with ProcessPool(1) as pool:
                call = pool.submit(hold, tmp_path)
                asyncio.get_running_loop().call_soon(release, tmp_path)
                if error:
                    raise error
        assert call.result(0) == held_in(tmp_path) and belongings() <= before

    before = belongings()
    asyncio.run(main())


@pytest.mark.parametrize("where", ["in the block", "at its end"])
@pytest.mark.parametrize("how", ["Ctrl-C", "a group"])
def test_async_with_kills_the_calls_on_the_first_interruption(tmp_path, where, how):
    async def main():
        async with Group() as group, ProcessPool(1) as pool:
            calls.extend([*occupy(pool, tmp_path), pool.submit(int)])
            stop = group.cancel if how == "a group" else lambda: signal.raise_signal(signal.SIGINT)
            asyncio.get_running_loop().call_soon(stop)
            if where == "in the block":
                await asyncio.Event().wait()

    before, calls = belongings(), []
    with pytest.raises(KeyboardInterrupt) if how == "Ctrl-C" else nullcontext():
        asyncio.run(main())
    assert type(calls[0].exception(0)) is ProcessDied and calls[1].cancelled()
    assert belongings() <= before


def test_a_coroutine_that_is_closed_in_async_with_ends_the_pool(tmp_path):
    async def use():
        async with ProcessPool(1) as pool:
            calls.extend(occupy(pool, tmp_path))
            await asyncio.sleep(0)

    before, calls = belongings(), []
    (coroutine := use()).send(None)
    coroutine.close()
    assert type(calls[0].exception(timeout=30)) is ProcessDied
    until(lambda: belongings() <= before)


@pytest.mark.parametrize("form", ["`async with pool`", "`await asyncio.wrap_future(future)`"])
def test_a_wait_that_blocks_a_loop_names_its_async_form(monkeypatch, caplog, tmp_path, form):
    async def main():
        with ProcessPool(1) as pool:
            call = pool.submit(hold, tmp_path)
            go(lambda: (until(lambda: caplog.records), release(tmp_path)))
            if "future" in form:
                call.result()

    monkeypatch.setattr(frozen_loop, "_PATIENCE", 0)
    asyncio.run(main())
    assert caplog.messages[0].endswith(f"In a coroutine, use {form}")


# What a pool keeps.


def test_a_finished_call_keeps_neither_its_arguments_nor_its_result(pool):
    call = pool.submit(set, argument := {1})
    references = weakref.ref(argument), weakref.ref(call.result())
    del argument
    until_freed(lambda: references[0]() is None)
    del call
    until_freed(lambda: references[1]() is None)


def test_descriptors_and_threads_are_flat(transport):
    with leaving_nothing(), ProcessPool(1) as pool:
        assert isinstance(pool.submit(die).exception(), ProcessDied)
        assert pool.submit(int).result() == 0


def test_a_workers_descriptors_are_flat_over_calls_with_channels(pools):
    def use(channel):
        channel.send(0)
        return len(os.listdir("/proc/self/fd"))

    pool = pools("rings")
    counts = {pool.submit(use, ProcessChannel(1)).result() for _ in range(30)}
    assert max(counts) - min(counts) < 10


def test_a_forked_child_cannot_use_the_pool_and_does_not_harm_it(program):
    process = program("""
        import os, sys, warnings
        from chankit import ProcessPool

        warnings.simplefilter("ignore", DeprecationWarning)
        with ProcessPool(1) as pool:
            worker = pool.submit(os.getpid).result()
            if not os.fork():
                try:
                    pool.submit(int)
                except RuntimeError as error:
                    sys.exit(print(error))
            os.wait()
            print(pool.submit(os.getpid).result() == worker)
    """)
    assert process.stderr == ""
    assert process.stdout == "a forked child cannot use its parent's ProcessPool\nTrue\n"


def test_a_simulation_waits_for_calls_that_no_worker_has_begun(transport):
    def main():
        with ProcessPool(1) as pool, Group() as group:
            tasks = [group.go(pool.submit(abs, -n).result) for n in range(3)]
        return [task.result() for task in tasks]

    assert Schedule(seed=1).run(main) == [0, 1, 2]
