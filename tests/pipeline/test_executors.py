import fractions
import gc
import os
import random
import signal
import sys
import threading
import weakref
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from chankit import Channel, Pipeline, ProcessChannel, ProcessDied, ProcessPool, dump, go, sleep
from tests.pipeline.helpers import Counted, drain, in_virtual_time
from tests.processes import conftest as fixtures
from tests.processes.conftest import belongings, held_in
from tests.processes.remote import die, hold, meet, present, release
from tests.support import run_python, until

pool, pools = fixtures.pool, fixtures.pools
transport, workers_of = fixtures.transport, fixtures.workers_of
on_each_transport = pytest.mark.usefixtures("transport")


def test_a_given_executor_has_bounded_work_and_stays_open():
    class Counting(ThreadPoolExecutor):
        submitted = 0

        def submit(self, *call):
            self.submitted += 1
            return super().submit(*call)

    gate = threading.Event()
    with Counting(8) as pool:
        pipeline = Pipeline(Counted()).map(lambda x: gate.wait() and x, workers=3, executor=pool)
        with pipeline.run() as run:
            until(lambda: pool.submitted == 3 and run.stats().taken > 32)
            assert pool.submitted == 3
            gate.set()
            assert [run.recv() for _ in range(9)] == list(range(9))
        assert pool.submit(int).result() == 0


def test_an_executor_in_a_simulation():
    with ThreadPoolExecutor(2) as pool:

        @in_virtual_time
        def check():
            sleep(1)
            pipeline = Pipeline([(1, 2), (0, 3)]).map(lambda x: 2 // x, at=0, executor=pool)
            items, error = drain(pipeline)
            assert (items, type(error)) == ([(2, 2)], ZeroDivisionError)

        check()


@on_each_transport
def test_processes_run_lambdas_and_draw_different_numbers(tmp_path):
    held = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def draw(_):
        meet(tmp_path, 2)
        return os.getpid(), random.random(), np.random.random(), *(rng.random() for rng in held)

    first, second = Pipeline(range(2)).map(lambda x: draw(x), workers=2, executor="processes")
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert not psutil.pid_exists(first[0])


@on_each_transport
def test_large_arrays_come_back_whole_and_writeable():
    def make(n):
        return {"c": np.arange(n), "f": np.asfortranarray(np.arange(2.0 * n).reshape(2, n))}

    sizes = [5, 100_000, 90_000, 100_000, 400_000, 0]
    results = list(Pipeline(sizes).map(make, executor="processes"))
    for size, result in zip(sizes, results, strict=True):
        np.testing.assert_equal(result, make(size))
        assert result["c"].flags.writeable


@on_each_transport
def test_remote_failures_keep_their_traceback_and_text_and_a_crash_takes_one_item():
    class NeedsTwo(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def work(item):
        if item == "plain":
            raise KeyError(item)
        if item == "unloadable":
            raise NeedsTwo(1, 2)
        if item == "undumpable":
            raise OSError("holds a lock", threading.Lock())
        if item == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return threading.Lock() if item == "result" else np.ones(100_000)

    items, errors = [1, "plain", "unloadable", "undumpable", "result", "crash", 2], Channel(9)
    with Pipeline(items).map(work, executor="processes").run(errors=errors) as run:
        assert [array.sum() for array in run] == [100_000] * 2
    failed = {failure.item: failure.error for failure in errors.recv_many(9)}
    assert type(failed["plain"]) is KeyError
    assert "raise KeyError(item)" in str(failed["plain"].__cause__)
    assert "NeedsTwo: 1 and 2" in str(failed["unloadable"])
    assert "OSError: [Errno holds a lock]" in str(failed["undumpable"])
    assert "cannot pickle" in str(failed["result"])
    assert isinstance(failed["crash"], BrokenExecutor)
    assert all("'work'" in error.__notes__[-1] for error in failed.values())


def test_a_function_that_cannot_be_sent_names_the_stage():
    lock = threading.Lock()
    items, error = drain(Pipeline([1]).map(lambda _: lock.locked(), executor="processes", name="f"))
    assert (items, type(error), error.__notes__[-1]) == ([], TypeError, "in pipeline stage 'f'")


@on_each_transport
def test_leaving_kills_the_processes():
    def work(item):
        return threading.Event().wait() if item else (os.getpid(), np.ones(100_000))

    with Pipeline(range(3)).map(work, executor="processes").run() as run:
        pid, _ = run.recv()
    assert not psutil.pid_exists(pid)


def test_workers_are_spawned_so_they_inherit_no_driver(monkeypatch):
    monkeypatch.setattr(sys, "driver_started", True, raising=False)
    pipeline = Pipeline([1]).map(lambda _: hasattr(sys, "driver_started"), executor="processes")
    assert list(pipeline) == [False]


def test_a_script_needs_no_main_guard_and_ends_quietly():
    process = run_python("""
        import numpy as np
        from chankit import Pipeline

        def ones(n):
            return np.ones(n)

        print(sum(map(len, Pipeline([50_000] * 4).map(ones, workers=2, executor="processes"))))
    """)
    assert (process.stdout, process.stderr) == ("200000\n", "")


def test_a_program_can_end_in_the_middle_of_a_call():
    process = run_python("""
        import threading
        import numpy as np
        from chankit import Pipeline

        def work(item):
            return threading.Event().wait() if item else np.ones(50_000)

        items = iter(Pipeline(range(9)).map(work, workers=2, executor="processes"))
        print(len(next(items)))
    """)
    assert (process.returncode, process.stdout, process.stderr) == (0, "50000\n", "")


def test_a_thread_that_reads_on_after_the_main_one_gets_an_error():
    process = run_python("""
        import itertools, threading
        from chankit import Pipeline

        def read():
            for _ in Pipeline(itertools.count()).map(abs, executor="processes"):
                began.set()

        began = threading.Event()
        threading.Thread(target=read).start()
        began.wait()
    """)
    assert "cannot outlive the program's main thread" in process.stderr


def test_workers_end_with_a_program_that_is_killed():
    # They share its output, which therefore ends only once they have.
    process = run_python("""
        import os, signal
        from chankit import Pipeline

        for _ in Pipeline(range(999)).map(abs, executor="processes"):
            os.kill(os.getpid(), signal.SIGTERM)
    """)
    assert process.returncode == -signal.SIGTERM


def test_processes_default_to_one_worker_and_leave_nothing(transport):
    before = belongings()
    with Pipeline(Counted()).map(lambda _: os.getpid(), executor="processes").run() as run:
        assert {run.recv()} == {each for each in belongings() - before if type(each) is int}
    assert belongings() <= before


def test_a_worker_may_grow_by_400_mb_on_its_first_item():
    def work(_):
        if not model:
            model.append(b"x" * 400_000_000)
        return os.getpid(), id(model[0])

    model = []
    assert len(set(Pipeline(range(50)).map(work, executor="processes"))) == 1


# A pool as the executor.


def test_a_stage_has_as_many_workers_as_its_pool_unless_it_says(pool, workers_of, tmp_path):
    assert set(Pipeline([2, 2]).map(lambda n: meet(tmp_path, n), executor=pool)) == workers_of(pool)
    (folder := tmp_path / "one").mkdir()
    with Pipeline([folder] * 2).map(hold, workers=1, executor=pool).run() as run:
        busy = held_in(folder)
        assert pool.submit(os.getpid).result(timeout=30) != busy
        release(folder)
        assert len(list(run)) == 2


def test_stages_runs_and_submit_share_a_pool_call_by_call(pool, workers_of):
    before = workers_of(pool)
    pipeline = (
        Pipeline(Counted())
        .map(lambda n: n + 1, executor=pool)
        .filter(lambda n: n % 2, workers=5, executor=pool)
        .map(lambda n: -n, executor=pool)
    )
    with pipeline.run() as first, pipeline.run() as second:
        for n in range(1, 60, 2):
            assert first.recv() == second.recv() == pool.submit(int, -n).result() == -n
    assert workers_of(pool) == before


def test_a_function_is_sent_once_for_each_worker_and_run_and_dropped_afterwards(pool, tmp_path):
    def note(event):
        with open(tmp_path / event, "a") as file:
            file.write(f"{os.getpid()}\n")

    def noted(event):
        return sorted((tmp_path / event).read_text().split())

    class Model:
        def __getstate__(self):
            note("pickled")
            return True

        def __setstate__(self, _):
            note("loaded")
            self.cycle = self
            weakref.finalize(self, note, "dropped")

        def __call__(self, folder):
            return str(meet(folder, 2))

    (tmp_path / "dropped").touch()
    model, pids = Model(), []
    for run in "first", "second":
        (folder := tmp_path / run).mkdir()
        pids += set(Pipeline([folder] * 20).map(model, executor=pool))
        assert noted("loaded") == sorted(pids)
        until(lambda: noted("dropped") == noted("loaded"))
    assert len(noted("pickled")) == 2


def test_dropping_a_function_does_not_walk_the_libraries_that_it_imported():
    def is_walked(_):
        return any(each is fractions.Fraction for each in gc.get_objects())

    with ProcessPool(1) as pool:
        assert list(Pipeline([0]).map(is_walked, executor=pool)) == [False]
        assert pool.submit(is_walked, 0).result()


def test_a_function_that_cannot_be_loaded_fails_its_items_and_spares_the_pool(pool, workers_of):
    class Unloadable:
        __call__ = abs

        def __reduce__(self):
            return int, ("not a number",)

    before, errors = workers_of(pool), Channel(3)
    with Pipeline(range(3)).map(Unloadable(), executor=pool).run(errors=errors) as run:
        assert list(run) == []
    assert [type(failure.error) for failure in errors.recv_many(3)] == [ValueError] * 3
    assert workers_of(pool) == before


def test_leaving_early_waits_for_a_pools_calls_and_keeps_its_processes(pool, workers_of, tmp_path):
    def leave():
        with Pipeline([tmp_path] * 9).map(hold, executor=pool).run():
            until(lambda: len(present(tmp_path)) == 2)
        assert (tmp_path / "released").exists()

    before, leaver = workers_of(pool), go(leave)
    until(lambda: "'leave' is parked" in dump())
    release(tmp_path)
    leaver.result(timeout=30)
    assert workers_of(pool) == before


def test_leaving_early_does_not_wait_for_calls_that_are_queued(pool, tmp_path):
    others = [pool.submit(hold, tmp_path) for _ in range(2)]
    until(lambda: len(present(tmp_path)) == 2)
    with Pipeline([tmp_path / "ran"]).map(lambda path: path.touch(), executor=pool).run():
        until(lambda: "a call in an executor" in dump())
    release(tmp_path)
    assert all(call.result() for call in others) and pool.submit(int).result() == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", [ProcessPool, ThreadPoolExecutor])
def test_a_pool_that_is_shut_down_ends_the_run_and_blames_no_item(kind):
    (pool := kind(1)).shutdown()
    for pipeline in (
        Pipeline([1, 2]).map(abs, executor=pool, retries=1),
        Pipeline.indexed([1, 2], on_error="replace", executor=pool),
    ):
        with pytest.raises(RuntimeError, match="shutdown"):
            pipeline.drain(errors=pytest.fail)


def test_a_stages_function_may_hold_a_channel(pools):
    channel = ProcessChannel(3)
    list(Pipeline(range(3)).map(channel.send, workers=1, executor=pools("rings")))
    assert channel.recv_many(3) == [0, 1, 2]


@pytest.mark.parametrize("transport", ["rings"], indirect=True)
def test_results_of_37_mib_need_no_room_in_dev_shm(pool):
    def make(n):
        return np.full(37 << 20, n, "uint8")

    results = list(Pipeline(range(2)).map(make, executor=pool))
    assert [(each.min(), each.max(), each.size) for each in results] == [
        (n, n, 37 << 20) for n in range(2)
    ]
    with open("/proc/self/maps") as maps:
        assert not [line for line in maps if "/dev/shm" in line and "/sem." not in line]


@pytest.mark.parametrize("result", ["a reversed frame", "100 MB of bytes"])
def test_a_worker_that_is_killed_as_it_returns_fails_that_item(pool, result):
    def strike(frame, event, function):
        """Die once the answer is in shared memory, or half of it is in the pipe."""
        if event == "c_call" and function.__name__ == "sendall":
            whole = memoryview(frame.f_locals["frame"])
            die(function(whole[: len(whole) // 2]))
        if frame.f_code.co_name == "flush" and "answers" in frame.f_back.f_locals:
            die()

    def work(item):
        if item != "large":
            return item
        sys.setprofile(strike)
        if result == "100 MB of bytes":
            return bytes(100_000_000)
        return np.ones((1080, 1920, 3), "uint8")[:, :, ::-1]

    errors = Channel(1)
    with Pipeline([1, "large", 2]).map(work, executor=pool).run(errors=errors) as run:
        assert list(run) == [1, 2]
    failure = errors.recv(timeout=0)
    assert (failure.item, type(failure.error)) == ("large", ProcessDied)


def test_processes_in_a_simulation(pool):
    @in_virtual_time
    def check():
        pipeline = Pipeline(range(4)).map(str, executor=pool).map(int, executor="processes")
        assert list(pipeline) == [0, 1, 2, 3]

    check()
