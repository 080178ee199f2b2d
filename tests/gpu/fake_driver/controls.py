"""What a test can make the fake driver do."""

import ctypes
from contextlib import contextmanager

from tests.gpu.fake_driver.emulation import library


def named(calls, name):
    """The arguments of each logged call of that name."""
    return [call[1:] for call in calls if call[0] == name]


def fail_next(call, code, times=1):
    ctypes.c_int.in_dll(library, "fake_failure").value = code
    ctypes.c_int.in_dll(library, "fake_failures").value = times - 1
    (ctypes.c_char * 64).in_dll(library, "fake_failing").value = call.encode()


@contextmanager
def failing(call, code):
    """Refuse every such call."""
    fail_next(call, code, times=1 << 30)
    try:
        yield
    finally:
        fail_next("", 0)


@contextmanager
def misbehaving(vice):
    """Break one of the driver's promises, in silence. `libcuda.c` has their names."""
    setting = (ctypes.c_char * 64).in_dll(library, "fake_vice")
    setting.value = vice.encode()
    try:
        yield
    finally:
        setting.value = b""
