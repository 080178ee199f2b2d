"""What the tests of `ProcessChannel` share.

They give other processes lambdas and inner functions. A module's own function would have each
child import that module, and pytest with it.
"""

import os
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from chankit.processes import support
from tests.support import ROOT

needs_rings = pytest.mark.skipif(not support.has_rings(), reason="a ProcessChannel needs Linux")


def holders(channel):
    """The pids of the processes that have `channel`."""
    from chankit.processes.shared import pid_of

    return {pid_of(abs(holder)) for _, holder in channel._state.ring.holders()}


def shared_bytes(channel):
    """How much memory the system has given to `channel`."""
    return os.fstat(channel._state.ring.fd).st_blocks * 512


def place_of(array):
    """The inode and the offset of `array` in a channel's memory, or `None` if it is elsewhere."""
    address = array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, offset, _, inode, *name = line.split()
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end and name[:1] == ["/memfd:chankit"]:
                return int(inode), int(offset, 16) + address - start
    return None


def memories():
    """The inodes of the channels' memories that this process has open or mapped."""
    with open("/proc/self/maps") as maps:
        inodes = {int(line.split()[4]) for line in maps if "/memfd:chankit" in line}
    for entry in os.scandir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if "/memfd:chankit" in os.readlink(entry):
                inodes.add(entry.stat().st_ino)
    return inodes


def run_script(folder, source, *args):
    """Run `source` from a file, which `multiprocessing` can import. Return what it printed."""
    (script := folder / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-W", "ignore::DeprecationWarning", script, *map(str, args)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    finished = subprocess.run(command, capture_output=True, text=True, timeout=90, env=environment)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout.splitlines()
