"""What tests of every part share."""

import asyncio
import gc
import itertools
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
PATIENCE = 30
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


def until(condition):
    """Wait for a state."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.0005)


def until_freed(condition):
    """Without the GIL, what a sleeping thread made is freed when it wakes, or by a collection."""
    until(condition if HAS_GIL else lambda: (gc.collect(), condition())[1])


async def auntil(condition):
    """Let the loop run until a state."""
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0)


@contextmanager
def frequent_switches():
    """Make threads take turns as often as the interpreter can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def calls_made_by(work):
    """How many functions this thread calls in `work()`, whatever the load on the machine."""
    count = itertools.count()
    gc.disable()  # or finalizers of other tests' garbage would count
    sys.setprofile(lambda frame, event, argument: next(count))
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(count)


def run_python(source, *args):
    """Run `source` as a program of its own, and return the finished process."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, cwd=ROOT)
