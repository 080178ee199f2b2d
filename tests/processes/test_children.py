"""What is promised of every process that chankit starts."""

import itertools
import logging
import os
import signal
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from chankit import Pipeline, ProcessPool, spawn
from chankit.processes import support
from tests.processes.conftest import has_ended, held_in
from tests.processes.remote import die, present
from tests.support import ROOT, run_python, until


@contextmanager
def in_a_terminal(source, *args):
    """Run a program in a process group of its own."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, text=True, cwd=ROOT, process_group=0) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


# Their start.


def test_a_script_needs_no_guard_no_psutil_and_no_pgrep_and_may_be_run_from_anywhere(tmp_path):
    (tmp_path / "signal.py").write_text("raise SystemExit('imported from the working directory')")
    (folder := tmp_path / "program").mkdir()
    (folder / "psutil.py").write_text("raise ImportError")
    (folder / "beside.py").write_text("import sys\ndef argument(_): return sys.argv[1]")
    (folder / "script.py").write_text(
        textwrap.dedent("""
            from beside import argument
            from chankit import Pipeline, spawn

            print(spawn(argument, 0).result(), *Pipeline([0]).map(argument, executor="processes"))
        """)
    )
    command = [sys.executable, "-X", "dev", folder / "script.py", "hello"]
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": ""}, "timeout": 90}
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert (process.returncode, process.stdout, process.stderr) == (0, "hello hello\n", "")


def test_a_pools_workers_are_all_as_the_parent_was_when_it_made_the_pool(monkeypatch, tmp_path):
    def look():
        level = logging.getLogger("tests.early").level
        return os.environ.get("COLOUR"), os.getcwd(), sys.path[0], level

    with monkeypatch.context() as patch:
        patch.setenv("COLOUR", "red")
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        patch.setattr(logging.getLogger("tests.early"), "level", 7)
        pool = ProcessPool(1)
    with pool:
        first, _, second = (pool.submit(fn) for fn in (look, die, look))
    assert first.result() == second.result() == ("red", str(tmp_path), str(tmp_path), 7)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"OMP": "1", "OPENBLAS": "1", "MKL": "1"}),
        ({"MKL": "3"}, {"OMP": "1", "OPENBLAS": "1", "MKL": "3"}),
        ({"OMP": "3"}, {"OMP": "3", "OPENBLAS": None, "MKL": None}),
    ],
)
def test_a_pools_threads_share_the_cores_unless_told_otherwise(monkeypatch, given, expected):
    def counts():
        return {name: os.environ.get(f"{name}_NUM_THREADS") for name in expected}

    for name in expected:
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    for name, count in given.items():
        monkeypatch.setenv(f"{name}_NUM_THREADS", count)
    monkeypatch.setattr(support, "core_count", lambda: 1)
    before = counts()
    with ProcessPool(1) as pool:
        assert (pool.submit(counts).result(), counts()) == (expected, before)


def test_blas_heeds_its_share(monkeypatch):
    def threads(_):
        from threadpoolctl import threadpool_info

        np.linalg.solve(np.eye(2), np.ones(2))
        return {library["num_threads"] for library in threadpool_info()}

    for name in "OMP", "OPENBLAS", "MKL":
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    monkeypatch.setattr(support, "core_count", lambda: 3)
    assert list(Pipeline([0]).map(threads, workers=2, executor="processes")) == [{1}]


def test_ctrl_c_is_ignored_from_the_first_instant():
    source = """
        import os, signal, threading, time
        from chankit import Pipeline, spawn

        def press():
            while not done.wait(0.001):
                os.killpg(0, signal.SIGINT)

        signal.signal(signal.SIGINT, lambda *_: None)
        done = threading.Event()
        threading.Thread(target=press).start()
        try:
            print(spawn(int).result(), *Pipeline([-1]).map(abs, executor="processes"))
        finally:
            done.set()
    """
    with in_a_terminal(source) as process:
        assert process.communicate(timeout=90) == ("0 1\n", "")


@pytest.mark.parametrize("how", ["subprocess", "fork"])
def test_ctrl_c_ends_the_programs_that_a_child_has_started(tmp_path, how):
    source = """
        import os, pathlib, subprocess, sys
        from chankit import spawn
        from tests.processes.remote import hold

        def work(folder, how):
            if how == "subprocess":
                subprocess.run(["sh", "-c", ": > $$.pid; exec sleep 1000"], cwd=folder)
            elif not os.fork():
                hold(folder)
            os.wait()

        spawn(work, pathlib.Path(sys.argv[1]), sys.argv[2]).result()
    """
    with in_a_terminal(source, tmp_path, how) as process:
        pid = held_in(tmp_path)
        os.killpg(process.pid, signal.SIGINT)
        until(lambda: has_ended(pid))


def test_a_child_hands_on_its_parents_wish_to_ignore_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        assert spawn(signal.getsignal, signal.SIGINT).result(timeout=30) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_is_ignored_to_the_last_instant(capfd):
    def work():
        press, number, write = signal.raise_signal, signal.SIGINT, os.write

        class Last:
            def __del__(self):
                press(number)
                write(1, b"survived")

        sys.last = Last()

    spawn(work).result(timeout=30)
    assert capfd.readouterr().out == "survived"


# Their end.


@pytest.mark.parametrize("how", ["the parent alone", "the terminal closes", "the whole group"])
def test_nothing_is_left_of_a_program_that_is_killed(tmp_path, how):
    source = """
        import os, pathlib, signal, sys, warnings
        from chankit import ProcessChannel, ProcessPool, spawn
        from tests.processes.remote import check_in

        def work(folder, channel):
            channel.send(bytes(1 << 20))
            check_in(folder)
            sum(range(10**13))  # with the GIL

        arguments, pool = (pathlib.Path(sys.argv[1]), ProcessChannel(2)), ProcessPool(1)
        spawn(work, *arguments), pool.submit(work, *arguments)
        arguments[1].recv(), arguments[1].recv()
        warnings.simplefilter("ignore")
        if os.fork():  # which has a copy of everything that leads to the children
            print("forked", flush=True)
        signal.pause()
    """
    with in_a_terminal(source, tmp_path) as process:
        assert process.stdout.readline() == "forked\n"
        until(lambda: len(present(tmp_path)) == 2)
        family = [process.pid, *(each.pid for each in psutil.Process(process.pid).children(True))]
        assert len(family) == 4  # so there is no helper
        for folder in (Path("/proc", str(pid)) for pid in family):
            assert "/dev/shm" not in (folder / "maps").read_text()
            assert not any("/dev/shm" in os.path.realpath(fd) for fd in folder.glob("fd/*"))
        if how == "the parent alone":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL if how == "the whole group" else signal.SIGHUP)
        until(lambda: all(map(has_ended, present(tmp_path))))


@pytest.mark.parametrize("status", [3, None], ids=["exits", "returns"])
def test_a_fork_of_a_call_does_not_answer_for_it(pool, status):
    def fork():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return sys.exit(status) if status else "the fork's answer"

    assert spawn(fork).result(timeout=30) == (status or 0)
    assert pool.submit(fork).result(timeout=30) == (status or 0)


def test_open_pools_bare_tasks_and_their_runs_do_not_keep_a_program_alive(program, tmp_path):
    source = """
        import pathlib, sys
        from chankit import Pipeline, ProcessPool, spawn
        from tests.processes.remote import hold, meet

        folder, pool = pathlib.Path(sys.argv[1]), ProcessPool(1)
        spawn(hold, folder)
        items = iter(Pipeline([0, 1]).map(lambda n: n and hold(folder), executor=pool))
        next(items)
        meet(folder, 3)
        pool.submit(print, "queued")
    """
    process = program(source, tmp_path)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert not any(map(psutil.pid_exists, present(tmp_path)))


def test_after_a_clean_finish_they_exit_in_order(program, monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    source = """
        import atexit, sys
        from chankit import Pipeline, ProcessPool, spawn

        def work(name):
            print(name)
            sys.file = open(f"{sys.argv[1]}/{name}", "w")
            sys.file.write("flushed")
            atexit.register(print, name, "exits", end=".")

        spawn(work, "task").result()
        list(Pipeline(["stage"]).map(work, executor="processes"))
        left_open = ProcessPool(1)
        list(Pipeline(["pool"]).map(work, executor=left_open))
    """
    process = program(source, tmp_path)
    names = "task", "stage", "pool"
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout == "".join(f"{name}\n{name} exits." for name in names)
    assert [(tmp_path / name).read_text() for name in names] == ["flushed"] * 3


def test_a_kill_loses_no_line_and_nothing_that_an_earlier_call_printed(monkeypatch, capfd):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with ProcessPool(1) as pool:
        pool.submit(print, "half", end=" ").result()
        assert capfd.readouterr().out == "half "
        pool.submit(lambda: die(print("last words")))
    assert capfd.readouterr().out == "last words\n"


# Logging.


def test_each_record_reaches_the_parents_handlers_once_at_the_parents_levels(tmp_path):
    (tmp_path / "library.py").write_text(
        "import logging, sys\n"
        "(log := logging.getLogger('library')).addHandler(logging.StreamHandler(sys.stdout))"
    )
    source = """
        import logging, sys
        from chankit import Pipeline, spawn

        sys.path.append(sys.argv[1])
        import library

        def work(name):
            logging.debug("too low")
            logging.getLogger("quiet").warning("too low")
            logging.info("in a %s", name)
            library.log.info(name)

        logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
        logging.getLogger("quiet").setLevel(logging.ERROR)
        spawn(work, "task").result()
        list(Pipeline(["stage"]).map(work, executor="processes"))
    """
    process = run_python(source, tmp_path)
    assert process.stdout == "task\nstage\n"
    assert process.stderr == "root: in a task\nlibrary: task\nroot: in a stage\nlibrary: stage\n"


def test_with_no_handler_in_the_parent_a_child_logs_as_any_program_would():
    process = run_python("""
        import logging
        from chankit import spawn

        def work():
            (log := logging.getLogger("work")).warning("last resort")
            logging.basicConfig(level=logging.INFO, format="mine: %(message)s")
            log.info("configured")

        spawn(work).result()
    """)
    assert sorted(process.stderr.splitlines()) == ["last resort", "mine: configured"]


def test_a_record_is_handled_whole_before_its_call_is_done(pool, caplog):
    def work():
        extra = {"shape": (1, 2), "lock": threading.Lock()}
        try:
            raise KeyError("key")
        except KeyError:
            logging.getLogger("tests.work").exception("%s", threading.Lock, extra=extra)
        return os.getpid()

    seen, call = [], pool.submit(work)
    call.add_done_callback(lambda _: seen.append(list(caplog.records)))
    until(lambda: seen)
    ((record,),) = seen
    assert (record.name, record.process, record.funcName) == ("tests.work", call.result(), "work")
    assert record.processName == f"chankit-{record.process}"
    assert (record.getMessage(), record.shape) == (str(threading.Lock), (1, 2))
    assert "lock" in record.lock and "KeyError: 'key'" in caplog.text


def test_a_handler_that_raises_is_reported_and_fails_no_call(pool, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("tests.broken"), "handlers", [logging.Handler()])
    assert pool.submit(lambda: logging.getLogger("tests.broken").error("text")).result() is None
    assert "NotImplementedError" in capsys.readouterr().err


# Maps of files.


VIEWS = {
    "whole": lambda array: array,
    "reversed": lambda array: array[::-1, 1::2],
    "transposed": lambda array: array.T[2:],
    "plain": lambda array: np.asarray(array)[1],
    "one element": lambda array: array[1, 2, ...],
    "bytes": lambda array: array.view("uint8")[2, 4:8],
    "windows": lambda array: sliding_window_view(array[0], 2, writeable=True),
}


def test_a_memmap_or_its_view_crosses_as_a_map_of_the_same_file(pool, tmp_path):
    def fill(array):
        found = array.copy()
        array[...] = 77
        return type(array), found

    for name, view in VIEWS.items():
        array = np.memmap(tmp_path / name, "int32", "w+", offset=5000, shape=(3, 4))
        array[:] = expected = np.arange(12, dtype="int32").reshape(3, 4)
        kind, found = pool.submit(fill, view(array)).result()
        assert (kind, found.tolist()) == (type(view(array)), view(expected).tolist()), name
        view(expected)[...] = 77
        assert np.fromfile(tmp_path / name, "int32", offset=5000).tolist() == [*expected.flat], name


def test_a_memmap_in_a_closure_is_written_by_tasks_stages_and_initializers(pool, tmp_path):
    def write(index):
        array[index] = index
        array.flush()

    array = np.memmap(tmp_path / "file", "uint8", "w+", shape=5)
    pool.submit(write, 1).result()
    list(Pipeline([2]).map(write, executor=pool))
    with ProcessPool(1, initializer=write, initargs=[3]) as other:
        spawn(write, 4).result()
        other.submit(int).result()
    assert (tmp_path / "file").read_bytes() == bytes(range(5))


def test_a_read_only_memmap_stays_so(pool, tmp_path):
    np.save(path := tmp_path / "file.npy", np.arange(3))
    look = pool.submit(lambda a: (a.filename, a.flags.writeable, a.sum()), np.load(path, "r"))
    assert look.result() == (path, False, 3)


@pytest.mark.parametrize(
    ("transport", "kind"),
    [
        *itertools.product(["rings", "pipe"], ["copy-on-write", "unlinked", "an item"]),
        ("rings", "replaced"),  # only Linux can tell
    ],
    indirect=["transport"],
)
def test_other_memmaps_are_copied(pool, tmp_path, kind):
    def change(array):
        found, array[:] = array.tolist(), 9
        return found

    (path := tmp_path / "file").write_bytes(bytes(2))
    array = np.memmap(path, mode="c" if kind == "copy-on-write" else "r+")
    array[:] = 1
    if kind in ("unlinked", "replaced"):
        path.unlink()
    if kind == "replaced":
        path.write_bytes(bytes(2))
    if kind == "an item":
        (found,) = Pipeline([array]).map(change, executor=pool)
    else:
        found = pool.submit(change, array).result()
    assert found == array.tolist() == [1, 1]
