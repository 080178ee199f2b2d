"""The benchmark of launches, for a process that has loaded the fake driver."""

import ctypes
from contextlib import contextmanager

from benchmarks import gpu, harness
from tests.gpu.fake_driver.emulation import library


@contextmanager
def launches_do_nothing():
    """Emulating a launch takes far longer than making it."""
    hook = ctypes.c_void_p.in_dll(library, "fake_capture")
    emulation, hook.value = hook.value, None
    try:
        yield
    finally:
        hook.value = emulation


def launches():
    return gpu.launches(2000, 31, timed=launches_do_nothing, where="the fake driver")


if __name__ == "__main__":
    harness.main(launches)
