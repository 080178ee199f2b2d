"""The checked device finds kernels' faults, and the library's own when a guard is taken out."""

import numpy as np
import pytest
from numba import njit

from chankit.gpu import atomic_add, kernel, pool
from chankit.gpu.event import Event
from chankit.gpu.stream import Stream
from chankit.testing import StreamRace, checked_device
from tests.gpu.kernels import scale


@pytest.fixture
def device():
    return checked_device()


@njit
def following(x, i):
    return x[i + 1]


@kernel
def read_past(i, out, x):
    out[i] = x[i + 1]


@kernel
def read_past_in_helper(i, out, x):
    out[i] = following(x, i)


@kernel
def write_past(i, out, x):
    out[i + 1] = x[i]


@kernel
def add_past(i, out, x):
    atomic_add(out, i + 1, x[i])


@kernel
def keep_positives(i, out, x):
    if x[i] > 0:
        out[i] = x[i]


@pytest.mark.parametrize("faulty", [read_past, read_past_in_helper, write_past, add_past])
def test_a_bad_index_is_an_error_that_names_the_kernel(device, faulty):
    with pytest.raises(IndexError, match=f"in kernel '{faulty.__name__}'"):
        faulty(device.zeros(4)).to_host()


def test_an_unwritten_output_shows_even_in_reused_memory(device):
    x = device.upload(np.array([1.0, -1.0]))
    device.zeros(2)
    np.testing.assert_array_equal(keep_positives(x).to_host(), [1, np.nan])
    assert device.empty(1, "uint16").to_host() == 0xA5A5
    assert np.isnan(device.pinned(2)).all()
    assert device.pinned(1, "uint8") == 0xFF


@pytest.mark.parametrize(("memory", "kind"), [("1 GB", TypeError), (-1, ValueError)])
def test_a_bad_memory_cap(memory, kind):
    with pytest.raises(kind, match="memory must be"):
        checked_device(memory=memory)


def read_after_write(device):
    x = device.zeros(4)
    device.synchronize()  # The timing could not be luckier.
    with device.stream():
        scale(x, 2.0)


def write_after_read(device):
    x = device.zeros(4)
    x.to_host()
    with device.stream():
        x.copy_from(np.ones(4))


def write_after_write(device):
    x = device.zeros(4)
    device.synchronize()
    with device.stream():
        x.copy_from(np.ones(4))


def between_devices(device):
    x = device.zeros(4)
    device.synchronize()
    x.to(checked_device())


@pytest.mark.parametrize(
    "program", [read_after_write, write_after_read, write_after_write, between_devices]
)
def test_a_missing_wait_is_a_race_however_lucky_the_timing(monkeypatch, program):
    program(checked_device())
    monkeypatch.setattr(Stream, "_wait_for", lambda *args: None)
    with pytest.raises(StreamRace, match="does not wait for"):
        program(checked_device())


def test_waiting_for_the_writer_but_not_the_readers_is_a_race(device, monkeypatch):
    monkeypatch.setattr(pool.Usage, "before_write", pool.Usage.before_read)
    x = device.zeros(4)
    with device.stream():
        kept = scale(x, 2.0)
    kept.ready.wait()
    with pytest.raises(
        StreamRace, match=r"unordered .* the read of float64\[4\] by kernel 'scale'"
    ):
        x.copy_from(np.ones(4))


def reuse_on_another_stream(device):
    device.zeros(4).ready.wait()
    with device.stream():
        device.zeros(4)


def reuse_for_staging(device):
    return [device.upload(np.ones(4)) for _ in range(2)]


def free(device):
    device.zeros(4)
    device.trim()


@pytest.mark.parametrize("program", [reuse_on_another_stream, reuse_for_staging, free])
def test_a_pool_that_forgets_its_events_is_caught(monkeypatch, program):
    program(checked_device())
    block = pool.PooledBlock
    monkeypatch.setattr(pool, "PooledBlock", lambda allocation, last_use: block(allocation, ()))
    with pytest.raises(StreamRace, match="does not wait for"):
        program(checked_device())


def test_a_host_that_reads_without_waiting_is_caught(device, monkeypatch):
    x = device.zeros(4)
    monkeypatch.setattr(Event, "done", lambda event: True)
    with pytest.raises(StreamRace, match="the host's read"):
        x.to_host()
