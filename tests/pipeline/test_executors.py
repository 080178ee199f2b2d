import os
import random
import signal
import sys
import threading
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import numpy as np
import psutil

from chankit import Channel, Pipeline, sleep
from tests.pipeline.helpers import Counted, drain, in_virtual_time
from tests.support import run_python, until


def test_a_given_executor_has_bounded_work_and_stays_open():
    class Counting(ThreadPoolExecutor):
        submitted = 0

        def submit(self, *call):
            self.submitted += 1
            return super().submit(*call)

    release = threading.Event()
    with Counting(8) as pool:
        pipeline = Pipeline(Counted()).map(lambda x: release.wait() and x, workers=3, executor=pool)
        with pipeline.run() as run:
            until(lambda: pool.submitted == 3 and run.stats().taken > 32)
            assert pool.submitted == 3
            release.set()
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


def test_processes_run_lambdas_and_draw_different_numbers(tmp_path):
    held = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def draw(_):
        (tmp_path / str(os.getpid())).touch()
        until(lambda: len(list(tmp_path.iterdir())) == 2)
        return os.getpid(), random.random(), np.random.random(), *(rng.random() for rng in held)

    first, second = Pipeline(range(2)).map(lambda x: draw(x), workers=2, executor="processes")
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert not psutil.pid_exists(first[0])


def test_large_arrays_come_back_whole_and_writeable():
    def make(n):
        return {"c": np.arange(n), "f": np.asfortranarray(np.arange(2.0 * n).reshape(2, n))}

    sizes = [5, 100_000, 90_000, 100_000, 400_000, 0]
    results = list(Pipeline(sizes).map(make, executor="processes"))
    for size, result in zip(sizes, results, strict=True):
        np.testing.assert_equal(result, make(size))
        assert result["c"].flags.writeable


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
