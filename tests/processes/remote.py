"""What the tests' children call. They import this, so it imports little.

Children and tests meet in a folder, which works without channels too.
"""

import os
import signal
import time


def check_in(folder):
    (folder / f"{os.getpid()}.pid").touch()


def present(folder):
    """The processes that have checked in."""
    return {int(path.stem) for path in folder.glob("*.pid")}


def meet(folder, count):
    """Return this process's id once `count` are here."""
    check_in(folder)
    while len(present(folder)) < count:
        time.sleep(0.001)
    return os.getpid()


def hold(folder):
    """Return this process's id once `release` is called. It makes no chankit call."""
    check_in(folder)
    while not (folder / "released").exists():
        time.sleep(0.001)
    return os.getpid()


def release(folder):
    (folder / "released").touch()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
