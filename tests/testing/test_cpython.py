"""CPython's own tests of locks and queues pass under simulation, where the interpreter has them.

They sleep to let other threads get somewhere, so timers are not eager.
"""

import threading
import unittest

import pytest

from chankit.testing import Schedule

lock_tests = pytest.importorskip("test.lock_tests")
test_queue = pytest.importorskip("test.test_queue")

pytestmark = pytest.mark.heavy

# As CPython's `test_threading` applies them.
LOCK_SUITES = [
    ("Lock", "LockTests", "locktype"),
    ("RLock", "RLockTests", "locktype"),
    ("_PyRLock", "RLockTests", "locktype"),
    ("Condition", "RLockTests", "locktype"),
    ("Condition", "ConditionTests", "condtype"),
    ("Event", "EventTests", "eventtype"),
    ("Semaphore", "SemaphoreTests", "semtype"),
    ("BoundedSemaphore", "BoundedSemaphoreTests", "semtype"),
    ("Barrier", "BarrierTests", "barriertype"),
]

LEFT_OUT = {
    "Condition.RLockTests.test_recursion_count": "CPython skips it: a Condition has no such method",
    "CSimpleQueueTest.test_reentrancy": "it waits for the cycle collector, which is off in a run",
}


def cases():
    suites = {
        f"{name}.{base}": type(
            base, (getattr(lock_tests, base),), {attribute: staticmethod(getattr(threading, name))}
        )
        for name, base, attribute in LOCK_SUITES
    }
    for name, suite in vars(test_queue).items():
        if isinstance(suite, type) and issubclass(suite, unittest.TestCase):
            suites[name] = suite
    for name, suite in suites.items():
        for method in unittest.defaultTestLoader.getTestCaseNames(suite):
            reason = LEFT_OUT.get(f"{name}.{method}")
            marks = [pytest.mark.skip(reason)] if reason else []
            yield pytest.param(suite, method, id=f"{name}.{method}", marks=marks)


def start_new_thread(function, arguments):
    """`_thread`'s threads are not simulated."""
    threading.Thread(target=function, args=arguments).start()


@pytest.mark.parametrize(("suite", "method"), list(cases()))
def test_it_passes(suite, method, monkeypatch):
    if hasattr(lock_tests, "start_new_thread"):
        monkeypatch.setattr(lock_tests, "start_new_thread", start_new_thread)
    for seed in [0] if "many_threads" in method else [None, *range(4)]:  # those take seconds each
        schedule = Schedule(seed=seed, stdlib=True, eager_timers=False, max_steps=10**6)
        schedule.run(suite(method).debug)
