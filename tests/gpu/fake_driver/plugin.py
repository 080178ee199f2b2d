"""The pytest plugin for a run under the fake driver."""

import ctypes
from contextlib import contextmanager

import pytest

from chankit.gpu import Device, get_device
from chankit.gpu.backends.cuda import CudaBackend
from tests.gpu.fake_driver.emulation import library


@pytest.fixture(autouse=True)
def nothing_would_stall_a_real_driver():
    stalls = ctypes.c_int.in_dll(library, "fake_stalls")
    stalls.value = 0
    yield
    assert not stalls.value, "it pinned, freed or loaded while a stream was held"


@pytest.fixture
def gpu():
    return get_device("cuda")


@pytest.fixture
def fresh():
    """A GPU with an empty pool and no history."""
    return Device(CudaBackend(0))


@pytest.fixture
def logged(tmp_path):
    """`with logged() as calls:` fills a list with `(name, *arguments)` as the block ends."""

    @contextmanager
    def log():
        calls = []
        library.fake_log_to(bytes(tmp_path / "log"))
        try:
            yield calls
        finally:
            library.fake_log_to(None)
        for name, *numbers in map(str.split, (tmp_path / "log").read_text().splitlines()):
            calls.append((name, *map(int, numbers)))

    return log
