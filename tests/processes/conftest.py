import gc
import textwrap
import threading
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from chankit import ProcessChannel, ProcessPool
from chankit.processes import support
from tests.processes.remote import meet, present
from tests.support import run_python, until

WITHOUT_RINGS = "import chankit.processes.support\nchankit.processes.support.has_rings = bool\n"


@pytest.fixture(params=["rings", "pipe"])
def transport(request, monkeypatch):
    """Run a test as on Linux, and as elsewhere."""
    if request.param == "pipe":
        monkeypatch.setattr(support, "has_rings", lambda: False)
    return request.param


@pytest.fixture
def program(transport):
    """`run_python` on each transport."""
    preamble = WITHOUT_RINGS if transport == "pipe" else ""
    return lambda source, *args: run_python(preamble + textwrap.dedent(source), *args)


@pytest.fixture(scope="module")
def pools():
    with ExitStack() as stack:
        made = {}
        yield lambda key: made.get(key) or made.setdefault(key, stack.enter_context(ProcessPool(2)))


@pytest.fixture
def pool(pools, transport, workers_of):
    """Two workers, both started, that a module's tests share."""
    workers_of(pool := pools(transport))
    return pool


@pytest.fixture
def workers_of(tmp_path_factory):
    """Give a pool's processes, by keeping all of them busy at once."""

    def workers_of(pool):
        folder = tmp_path_factory.mktemp("workers")
        calls = [pool.submit(meet, folder, pool.workers) for _ in range(pool.workers)]
        return {call.result(timeout=30) for call in calls}

    return workers_of


def held_in(folder):
    """Wait for a process to check in, and return its id."""
    until(lambda: present(folder))
    (pid,) = present(folder)
    return pid


def has_ended(pid):
    """Nobody may be there to reap an orphan."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def belongings():
    """This process's children, and its threads that serve them."""
    names = "chankit-child", "chankit-pool"
    threads = {each for each in threading.enumerate() if each.ident and each.name.startswith(names)}
    return threads | {child.pid for child in psutil.Process().children()}


@contextmanager
def leaving_nothing():
    """No process, thread or descriptor, even with no help from the garbage collector."""
    if support.has_rings():
        ProcessChannel(1)  # the first one opens a socket, for good
    gc.collect()
    before, descriptors = belongings(), psutil.Process().num_fds()
    gc.disable()
    try:
        yield
        assert belongings() <= before
        until(lambda: psutil.Process().num_fds() <= descriptors)
    finally:
        gc.enable()
