"""chankit beside another library's graph capture. `test_cuda.py` runs this under the fake.

The fake refuses what a real driver refuses during a capture, and then ruins that capture.
"""

import itertools
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from chankit import Group, go
from chankit.gpu import Device, pool
from chankit.gpu.backends.cuda import CudaBackend
from chankit.gpu.backends.cuda_driver import REFUSED_DURING_CAPTURE, CudaError, check, driver
from tests.gpu.fake_driver.controls import fail_next, failing, named
from tests.gpu.kernels import held, scale
from tests.gpu.test_exchange import Foreign

pytestmark = pytest.mark.cuda

BLOCKING, NON_BLOCKING = 0, 1
GLOBAL = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def their_stream(device, flags=NON_BLOCKING):
    with device._backend:
        return int(check("cuStreamCreate", driver.cuStreamCreate(flags)))


@contextmanager
def capturing(stream):
    """Capture as `torch.cuda.graph` does. Raises at the end if the capture was ruined."""
    driver.cuThreadExchangeStreamCaptureMode(GLOBAL)  # A test of Ctrl-C may have left another.
    check("cuStreamBeginCapture", driver.cuStreamBeginCapture(stream, GLOBAL))
    try:
        yield
    finally:
        ended = driver.cuStreamEndCapture(stream)
    check("cuStreamEndCapture", ended)


@pytest.fixture
def torch_streams(fresh, monkeypatch):
    """The pool of a stand-in for `torch.cuda`, which deals out streams as PyTorch does."""
    streams = [their_stream(fresh) for _ in range(32)]
    turns = itertools.cycle(streams)

    def is_current_stream_capturing():
        with fresh._backend:
            return check("", driver.cuStreamIsCapturing(streams[0]))

    module = SimpleNamespace(
        Stream=lambda device, priority: SimpleNamespace(cuda_stream=next(turns)),
        is_initialized=lambda: True,
        is_current_stream_capturing=is_current_stream_capturing,
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", module)
    return streams


def export_and_drop(device, count):
    for _ in range(count):
        device.zeros(4).__dlpack__()


@pytest.mark.parametrize(
    "unsafe",
    [
        lambda event: driver.cuEventQuery(event),
        lambda event: driver.cuMemAlloc(8),
        lambda event: driver.cuCtxRecordEvent(driver.cuCtxGetCurrent()[1], event),
    ],
)
def test_the_fake_refuses_an_unsafe_call_from_any_thread(fresh, unsafe):
    marker = fresh.zeros(4).ready._marker

    def call():
        with fresh._backend:
            return unsafe(marker.event)[0]

    with pytest.raises(CudaError, match="INVALIDATED"), capturing(their_stream(fresh)):
        assert go(call).result() == REFUSED_DURING_CAPTURE


@pytest.mark.parametrize("on_thread", [lambda work: work(), lambda work: go(work).result()])
def test_work_goes_on_beside_a_capture_and_leaves_it_whole(fresh, on_thread):
    def work():
        with fresh.stream(traced=True) as stream:
            values = scale(fresh.upload(np.ones(4)), 2.0).to(Device(CudaBackend(1))).to_host()
        fresh.trim()
        return values.tolist(), len(stream.spans())

    with capturing(their_stream(fresh)):
        assert on_thread(work) == ([2] * 4, 2)
        with fresh._backend:  # The thread is as strict as it was.
            assert check("", driver.cuThreadExchangeStreamCaptureMode(GLOBAL)) == GLOBAL


@pytest.mark.parametrize("call", ["cuEventQuery", "cuEventSynchronize"])
@pytest.mark.parametrize(("code", "times"), [(900, 1), (900, 5), (901, 1)])
def test_a_refusal_to_answer_is_not_the_end_of_the_work(fresh, call, code, times):
    with fresh.stream() as stream, held(stream):
        download = fresh.upload(np.arange(4)).start_download()
        fail_next(call, code, times)
        assert not download.ready.done()
        with pytest.raises(TimeoutError):
            download.result(timeout=0.01)
    assert download.result().tolist() == [0, 1, 2, 3]
    fail_next("", 0)


def test_a_block_that_cannot_be_fenced_is_held_until_it_can(fresh):
    with failing("cuCtxRecordEvent", REFUSED_DURING_CAPTURE):
        export_and_drop(fresh, 10)
        fresh.empty(1)
        assert fresh.stats().allocations == 11
        fresh.trim()
        assert (fresh.stats().bytes_in_use, fresh.stats().bytes_reserved) == (0, 10 * 512)
    fresh.trim()
    assert fresh.stats().bytes_reserved == 0


@pytest.mark.parametrize("whose", ["torch's", "blocking", "ours"])
def test_no_fence_is_recorded_during_a_capture(fresh, torch_streams, logged, whose):
    ours = fresh.stream()
    streams = {"torch's": torch_streams[7], "blocking": their_stream(fresh, BLOCKING)}
    with logged() as calls, capturing(streams.get(whose, ours.handle)):
        export_and_drop(fresh, 10)
        fresh.trim()
    assert not named(calls, "cuCtxRecordEvent")
    fresh.trim()
    assert fresh.stats().bytes_reserved == 0


def test_a_dropped_export_alone_needs_no_fence(fresh):
    with capturing(their_stream(fresh)):  # On a stream that we cannot name.
        export_and_drop(fresh, pool.BUSY_BLOCKS - 1)
        fresh.empty(1)
        fresh.stats()


def test_exports_allocate_nothing_in_steady_state(fresh):
    export_and_drop(fresh, 20)
    before = fresh.stats().allocations
    export_and_drop(fresh, 200)
    assert fresh.stats().allocations == before


def test_the_host_waits_for_a_consumer_whose_stream_is_capturing(fresh):
    with capturing(theirs := their_stream(fresh)):
        with fresh.stream() as stream, held(stream):
            x = fresh.zeros(4)
            with pytest.raises(TimeoutError), Group(timeout=0.01):
                x.__dlpack__(stream=theirs)
        x.__dlpack__(stream=theirs)


def test_an_array_is_not_taken_from_a_stream_that_is_capturing(fresh, torch_streams):
    x = fresh.zeros(4)
    interface = x.__cuda_array_interface__ | {"stream": torch_streams[1]}
    described = SimpleNamespace(__cuda_array_interface__=interface)
    for stream, foreign in zip(torch_streams, [Foreign(x), described], strict=False):
        with capturing(stream), pytest.raises(BufferError, match="capturing a graph"):
            fresh.asarray(foreign)
