"""Starting, forking and ending a program."""

import os
from importlib import metadata

import pytest

from tests.support import run_python


def test_import_loads_nothing_heavy():
    finished = run_python("""
        import sys
        before = set(sys.modules)  # other packages' start-up hooks load some
        from chankit import Channel, Group, select
        print({"concurrent.futures", "dataclasses", "inspect"} & set(sys.modules) - before)
        print({"numpy", "numba", "asyncio", "tqdm", "optree"} & set(sys.modules))
    """)
    assert finished.stdout == "set()\n" * 2, finished.stderr


@pytest.mark.parametrize(
    "first",
    [
        "pass",
        "import chankit.select.cases",
        "from chankit import *",
        "import chankit, importlib; importlib.reload(chankit)",
    ],
)
def test_names_that_load_on_first_use_are_the_same_whatever_loads_first(first):
    finished = run_python(f"""
        {first}
        import chankit
        print(chankit.tasks.go is chankit.go, chankit.select(timeout=0) == chankit.TimedOut())
    """)
    assert finished.stdout == "True True\n", finished.stderr


def test_a_clone_whose_core_is_not_built_says_so():
    finished = run_python(
        "import sys; sys.modules['chankit._core.compiled'] = None; import chankit"
    )
    assert "compiled core is not built" in finished.stderr.splitlines()[-1]


def test_a_finalizer_can_shield_its_clean_up_when_nothing_can_be_imported_any_more():
    finished = run_python("""
        import chankit

        class Owner:
            def __del__(self):
                with chankit.shielded():
                    print(chankit.Cancelled.__name__)

        owner = Owner()
    """)
    assert finished.stdout == "Cancelled\n", finished.stderr


def test_a_program_exits_with_tasks_still_parked():
    finished = run_python("""
        import asyncio
        from chankit import Channel, Group, after, go

        channel = Channel()

        async def in_a_group():
            async with Group(timeout=3600) as group:
                group.go(channel.arecv)

        async def main():
            task = asyncio.create_task(channel.arecv())
            await asyncio.sleep(0)
            task.cancel()

        go(channel.recv), go(channel.arecv), go(in_a_group), go(after(3600).recv)
        while channel.stats().waiting_receivers < 3:
            pass
        asyncio.run(main())
    """)
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_fresh_timers_and_tasks():
    finished = run_python("""
        import os
        from chankit import Channel, Group, after, asleep, go

        def use_everything():
            channel = Channel()
            with Group(timeout=20) as group:
                group.go(asleep, 0.001)
                group.go(channel.asend, after(0.001).recv())
                channel.recv()

        use_everything()
        with Group() as group:
            group.cancel()
            if (child := os.fork()) == 0:
                use_everything()
                os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert finished.stdout == "7\n", finished.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_warned_once_of_sending_on_its_copy_of_a_channel():
    finished = run_python("""
        import asyncio, os, warnings
        from chankit import Channel, select

        sends = [
            lambda channel: channel.send(1),
            lambda channel: channel.send_many([1]),
            lambda channel: select(channel.sending(1)),
            lambda channel: asyncio.run(channel.asend(1)),
            lambda channel: channel.enqueue_send(1, None, lambda *_: True),
        ]
        channels = [Channel(9) for _ in sends]
        if os.fork():
            os.wait()
        for send, inherited in zip(sends, channels):
            with warnings.catch_warnings(record=True, action="always") as caught:
                send(inherited), send(inherited), send(Channel(1))
            print([(w.category.__name__, "ProcessChannel" in str(w.message)) for w in caught])
    """)
    assert finished.stdout == "[('RuntimeWarning', True)]\n" * 5 + "[]\n" * 5, finished.stderr


def test_a_signal_handler_wakes_a_sleeping_loop():
    finished = run_python("""
        import asyncio, signal
        from chankit import Channel

        async def main():
            stop = Channel(1)
            signal.signal(signal.SIGALRM, lambda *_: stop.close())
            asyncio.get_running_loop().call_soon(signal.setitimer, signal.ITIMER_REAL, 0.02)
            print([item async for item in stop])

        asyncio.run(main())
    """)
    assert finished.stdout == "[]\n", finished.stderr


def test_a_second_ctrl_c_gives_up_on_a_task_that_will_not_stop():
    finished = run_python("""
        import signal, threading, time
        from chankit import Group, dump

        def stubborn():
            for cancelled in False, True:
                while group.cancelled != cancelled or "tasks of a group" not in dump():
                    time.sleep(0.001)
                signal.raise_signal(signal.SIGINT)
            threading.Event().wait()

        with Group() as group:
            group.go(stubborn)
    """)
    assert finished.stderr.rstrip().endswith("KeyboardInterrupt")


def test_the_module_reports_versions_and_devices():
    finished = run_python("import runpy; runpy.run_module('chankit', run_name='__main__')")
    report = dict(line.split(maxsplit=1) for line in finished.stdout.splitlines())
    assert report["numpy"] == metadata.version("numpy") and report["cpu"].startswith("available")
    assert "cuda:0" in report or "NVIDIA driver" in report["cuda"]
