import asyncio
import contextlib
import gc
import os
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chankit import Cancelled, Channel, Group, Received, TimedOut, aselect, go, select
from chankit.gpu import DeviceArray, get_device
from chankit.gpu import stream as streams
from chankit.testing import checked_device
from tests.core.test_interruption import at_every_point, ctrl_c, interrupted_at
from tests.gpu.kernels import add, held, refuse_negatives, scale, warm
from tests.support import frequent_switches, run_python, until


def waiters(event):
    return sum(len(latch.waiting) for latch in event._latches)


def test_an_array_crosses_threads_and_streams_while_the_host_goes_on(device):
    warm(device)
    arrays = Channel()

    def consume():
        with device.stream():
            return scale(arrays.recv(), 3.0)

    with Group() as group, device.stream() as producer, held(producer):
        consumer = group.go(consume)
        arrays.send(scale(device.upload(np.ones(4)), 2.0))
        result = consumer.result()
        assert not result.ready.done()
    assert result.to_host().tolist() == [6] * 4


def test_a_write_waits_for_every_reader(device):
    warm(device)
    x = device.upload(np.ones(4))
    slow, quick = device.stream(), device.stream()
    with held(slow):
        with slow:
            first = scale(x, 2.0)
        with quick:
            second = scale(x, 3.0)
        x.copy_from(np.zeros(4))
        assert not x.ready.done()
    assert [each.to_host()[0] for each in (x, first, second)] == [0, 2, 3]


def test_streams_wait_for_each_other_only_where_data_demand(device):
    warm(device)
    one, two = device.stream("one"), device.stream("two")
    with device._engine.watch_waits() as waits:
        with one:
            x = scale(device.upload(np.ones(4)), 2.0)
        with two:
            add(x, x).to_host()
        with one:
            scale(x, 2.0, out=x)
    seen = [(wait.waiter, wait.event.stream) for wait in waits if not wait.for_reuse]
    assert seen == [(two, one), (None, two), (one, two)]


steps = st.tuples(
    st.sampled_from(["upload", "overwrite", "new", "into", "copy", "download", "trim"]),
    *[st.integers(0, 2)] * 4,
)


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(program=st.lists(steps, min_size=10, max_size=60))
def test_work_on_any_streams_equals_program_order(device, program):
    lanes = [device.stream() for _ in range(3)]
    model = [np.full(4, float(n)) for n in range(3)]
    arrays = [device.upload(each) for each in model]
    downloads = []
    for number, (step, lane, a, b, c) in enumerate(program):
        with lanes[lane]:
            if step == "upload":
                arrays[a] = device.upload(fresh := np.full(4, float(number)))
            elif step == "overwrite":
                arrays[a].copy_from(fresh := np.full(4, float(number)))
            elif step in ("new", "into"):
                arrays[a] = add(arrays[b], arrays[c], out=arrays[a] if step == "into" else None)
                fresh = model[b] + model[c]
            elif step == "copy":
                arrays[a].copy_from(arrays[b])
                fresh = model[b]
            elif step == "download":
                downloads.append((arrays[a].start_download(), fresh := model[a]))
            else:
                device.trim()
                continue
            model[a] = fresh
    downloads += zip((array.start_download() for array in arrays), model, strict=True)
    for download, expected in downloads:
        assert_array_equal(download.result(), expected)


def test_threads_that_share_arrays_lose_no_update(device):
    total, one = device.zeros(4), device.upload(np.ones(4))

    def count():
        for _ in range(60):
            with device.stream():
                add(total, scale(one, 1.0), out=total)

    warm(device)
    with frequent_switches(), Group() as group:
        for _ in range(4):
            group.go(count)
    assert total.to_host().tolist() == [240] * 4


def test_an_event_is_a_case_for_select(device):
    with device.stream() as stream, held(stream):
        download = device.upload(np.ones(4)).start_download()
        assert isinstance(select(download.ready, Channel(), timeout=0.01), TimedOut)
        with pytest.raises(TimeoutError):
            download.result(timeout=0)
        assert waiters(download.ready) == 0
    outcome = select(idle=Channel(), copy=download.ready)
    assert isinstance(outcome, Received)
    assert (outcome.key, outcome.value) == ("copy", download.ready)
    assert download.result().sum() == 4


def test_an_earlier_event_is_not_held_up_by_a_wait_for_a_later_one(device):
    stream, earlier_gate = device.stream(), device.stream()
    with stream, Group() as group:
        gate = held(earlier_gate)
        gate.__enter__()
        with earlier_gate:
            x = device.zeros(4)
        earlier = x.copy().ready
        with held(stream):
            later = stream.record()
            group.go(later.wait)
            until(lambda: waiters(later))
            first = group.go(earlier.wait)
            until(lambda: waiters(earlier))
            gate.__exit__(None, None, None)
            first.result()


def test_asyncio_waits_without_blocking_its_loop(device):
    async def main():
        with device.stream() as stream, held(stream):
            x = device.upload(np.ones(4))
            tasks = [asyncio.create_task(x.ato_host()) for _ in range(3)]
            assert isinstance(await aselect(x.ready, timeout=0.01), TimedOut)
            with pytest.raises(TimeoutError):
                await x.ato_host(timeout=0)
            tasks.pop().cancel()
        await x.ready
        return await asyncio.gather(*tasks)

    assert np.sum(asyncio.run(main())) == 8


@pytest.mark.parametrize("wait", ["to_host", "synchronize", "trim"])
def test_cancellation_ends_a_wait_but_not_the_work(device, wait):
    with device.stream() as stream, held(stream):
        x = device.upload(np.ones(4))
        with pytest.raises(TimeoutError), Group(timeout=0.01):
            getattr(x if wait == "to_host" else device, wait)()
    assert x.to_host().sum() == 4


def test_ctrl_c_ends_a_wait(device):
    with device.stream() as stream, held(stream):
        event = device.zeros(4).ready

        def interrupt():
            until(lambda: waiters(event))
            os.kill(os.getpid(), signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            event.wait()
        assert waiters(event) == 0


def test_cancellation_beats_work_that_has_finished(device):
    x = device.zeros(4)
    x.ready.wait()

    async def main():
        async with Group() as group:
            group.cancel()
            with pytest.raises(asyncio.CancelledError):
                await x.ready

    asyncio.run(main())
    with Group() as group:
        group.cancel()
        for wait in (x.ready.wait, x.to_host, device.synchronize):
            with pytest.raises(Cancelled):
                wait()


@contextlib.contextmanager
def ctrl_c_at(point):
    with contextlib.suppress(KeyboardInterrupt), interrupted_at(point, ctrl_c, "chankit.gpu") as at:
        yield at


@pytest.mark.parametrize("write", [DeviceArray.copy_from, lambda x, y: scale(y, 1.0, out=x)])
def test_ctrl_c_at_any_point_leaves_queued_work_in_order(device, write):
    warm(device)
    device.trim()  # Old events may be the last to hold their streams, which have finalizers.
    slow, struck_on, other = device.stream(), device.stream(), device.stream()

    def scenario(point):
        x, y = device.zeros(4), device.upload(np.ones(4))
        with held(slow):
            with slow:
                x.copy_from(np.ones(4))
            with struck_on, ctrl_c_at(point) as struck:
                write(x, y)
            with other:
                y.copy_from(np.zeros(4))
                download = x.start_download()
            assert not download.ready.done()
        assert download.result().tolist() == [1] * 4
        struck_on.synchronize()
        assert x.to_host().tolist() == [1] * 4
        return struck

    at_every_point(scenario)


def test_ctrl_c_at_any_point_of_a_wait_holds_up_no_later_wait(device):
    stream = device.stream()

    def scenario(point):
        with held(stream):
            first, second = stream.record(), stream.record()
            with ctrl_c_at(point) as struck:
                select(first, timeout=0)
            waiter = go(second.wait)
            until(lambda: waiters(second))
        waiter.result(timeout=10)
        return struck

    at_every_point(scenario)


def test_the_host_runs_only_so_far_ahead(checked):
    queued = 0
    with checked.stream() as stream, held(stream):
        with pytest.raises(TimeoutError), Group(timeout=0.2):
            while True:
                stream.record()
                queued += 1
        assert queued == streams.LAP * streams.LAPS_AHEAD - 1


def test_a_stream_is_current_only_where_it_was_entered(device):
    default = device.current_stream()
    outer, inner = device.stream(), device.stream()
    assert len({default.handle, outer.handle, inner.handle}) == 3
    for _ in range(2):
        with outer, get_device("cpu:1").stream():
            with inner, Group() as group:
                assert device.current_stream() is inner
                assert group.go(device.current_stream).result() is default
            assert device.current_stream() is outer
    assert device.current_stream() is default


def test_a_closed_stream_finishes_its_work_and_takes_no_more(device):
    with device.stream("loader") as stream:
        with held(stream):
            x = device.upload(np.ones(4))
            stream.close()
            stream.close()
            assert device.stream().handle != stream.handle
        assert device.current_stream() is not stream
    assert x.to_host().sum() == 4
    with pytest.raises(RuntimeError, match="'loader' is closed"), stream:
        pass


def test_streams_cost_no_threads_and_are_recycled():
    device = get_device("cpu:7")
    threads = threading.active_count()
    for _ in range(300):
        with device.stream():
            scale(device.zeros(4), 2.0).to_host()
    assert len(device._engine.queues) < 10
    with device.stream() as first, held(first):
        x = device.zeros(4)
        for _ in range(100):
            with device.stream():
                x = scale(x, 2.0)
        assert threading.active_count() < threads + 20


def test_a_traced_stream_times_each_operation(device):
    warm(device)
    start = time.perf_counter()
    with device.stream("traced", traced=True) as stream:
        scale(device.upload(np.ones(1000)), 2.0).to_host()
    spans = stream.spans()
    assert [span[:2] for span in spans] == [(n, "traced") for n in ("upload", "scale", "download")]
    times = [moment for span in spans for moment in (span.start, span.end)]
    assert times == sorted(times)
    assert start - 0.01 < times[0] < times[-1] < time.perf_counter() + 0.01
    assert stream.spans() == []


@pytest.fixture(params=["cpu", "checked"])
def reporting(request):
    """A device whose kernels can raise."""
    return get_device("cpu:2") if request.param == "cpu" else checked_device()


def test_an_error_reaches_all_that_needs_the_result_and_nothing_else(reporting):
    good = reporting.upload(np.ones(4))
    bad = refuse_negatives(reporting.upload(-np.ones(4)))
    with reporting.stream():
        derived = add(good, bad).copy()
    assert scale(good, 2.0).to_host().sum() == 8
    assert isinstance(select(derived.ready), Received)
    for wait in (derived.to_host, bad.ready.wait, lambda: asyncio.run(bad.ato_host())):
        with pytest.raises(ValueError, match="a negative") as caught:
            wait()
    assert "in kernel 'refuse_negatives'" in caught.value.__notes__[0]
    reporting.synchronize()


def test_a_caught_error_keeps_no_array_alive(reporting):
    def fail():
        with contextlib.suppress(ValueError):
            refuse_negatives(reporting.upload(-np.ones(4))).to_host()

    gc.collect()
    before = reporting.stats().bytes_in_use
    fail()
    assert reporting.stats().bytes_in_use == before


def test_synchronize_reports_an_error_that_nobody_has_had_once(reporting):
    for whole in (reporting, reporting.current_stream()):
        refuse_negatives(reporting.upload(-np.ones(4)))
        with pytest.raises(ValueError, match="a negative"):
            whole.synchronize()
        whole.synchronize()


def test_overwriting_mends_a_failed_array_once_the_error_is_known(reporting):
    x = refuse_negatives(reporting.upload(-np.ones(4)))
    x.copy_from(np.ones(4))
    with pytest.raises(ValueError, match="a negative"):
        x.to_host()
    x.copy_from(np.ones(4))
    assert x.to_host().sum() == 4


def test_an_error_does_not_pass_to_the_next_tenant_of_its_memory(reporting):
    with reporting.stream() as stream:
        refuse_negatives(reporting.upload(-np.ones(4)))
        assert [reporting.zeros(4).to_host().sum() for _ in range(3)] == [0] * 3
    stream.close()
    reporting.synchronize()


def test_a_program_forks_and_exits_with_work_queued():
    finished = run_python("""
        import os, sys, warnings
        import numpy as np
        from chankit.gpu import get_device, kernel
        assert "numba" not in sys.modules

        @kernel
        def churn(i, out, x, rounds):
            value = x[i]
            for _ in range(rounds):
                value = value * 0.5 + 1
            out[i] = value

        device = get_device("cpu")
        x = device.zeros(64)
        churn(x, 10**5).to_host()
        endless = churn(churn(x, 10**15), 1)
        assert "optree" not in sys.modules

        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            for inherited in (endless.ready.wait, endless.to_host, lambda: device.zeros(1)):
                try:
                    inherited()
                except RuntimeError as error:
                    print("before a fork" in str(error))
            print(churn(get_device("cpu").zeros(64), 10**5).to_host().sum(), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.split() == ["True", "True", "True", "128.0"]
