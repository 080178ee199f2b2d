import collections
import json

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import njit

from chankit import Channel, Pipeline, ProcessChannel, stack
from chankit.gpu import DeviceArray, Ragged, get_device, kernel, transfer
from chankit.testing import checked_device
from tests.pipeline.helpers import Counted, drain, fails_at, totals
from tests.support import run_python, until

Sample = collections.namedtuple("Sample", "x label")


@kernel
def double(i, out, x):
    out[i] = 2 * x[i]


def test_stack_keeps_the_nesting():
    items = [{"s": Sample(np.full(2, i, "f4"), i), "name": str(i), "n": [None]} for i in range(3)]
    batch = stack(items)
    assert list(batch) == ["s", "name", "n"]
    assert (batch["name"], batch["n"]) == (["0", "1", "2"], [[None] * 3])
    assert (batch["s"].x.shape, batch["s"].x.dtype) == ((3, 2), "f4")
    assert batch["s"].label.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("items", "kind", "message"),
    [
        ([np.ones(2), np.ones(3)], ValueError, r"shape \(3,\), in item 1 .* shape \(2,\)"),
        ([{"a": 1}, {"b": 1}], ValueError, "nested differently"),
        ([(1, 2), (1,)], ValueError, "nested differently"),
        ([np.ones(2), None], TypeError, "NoneType, in item 1"),
        (["a", ["b"]], TypeError, "list, in item 1"),
        ([get_device("cpu").zeros(1)], TypeError, "batch before to"),
    ],
)
def test_what_cannot_be_stacked_names_the_stage_and_the_cause(items, kind, message):
    with pytest.raises(kind, match=message) as caught:
        list(Pipeline(items).batch(2, collate=stack, name="gather"))
    assert "'gather'" in caught.value.__notes__[0]


def test_stack_keeps_masks_which_a_device_refuses():
    items = [np.ma.array([1, 99], mask=[0, 1], fill_value=-1), np.array([2, 3])]
    batch = stack([{"x": x} for x in items])["x"]
    assert (batch.mean(), batch.filled().tolist()) == (2, [[1, -1], [2, 3]])
    numbers = stack(items[0])
    assert (numbers.tolist(), numbers.dtype) == ([1, None], items[0].dtype)
    with pytest.raises(TypeError, match="mask would be lost"):
        list(Pipeline([batch]).to("cpu"))
    with pytest.raises(TypeError, match="mask would be lost"):
        Ragged.from_sequences(items)


@pytest.mark.parametrize("length", [3, 100_000])
def test_bfloat16_is_kept_by_stack_devices_and_process_channels(length):
    row, channel = np.arange(length).astype(bfloat16), ProcessChannel(1)
    (batch,) = Pipeline([(row, row[1])] * 2).batch(2, collate=stack).to("cpu").to_host()
    for sent, expected in zip(batch, [np.stack([row, row]), row[[1, 1]]], strict=True):
        channel.send(sent)
        np.testing.assert_array_equal(channel.recv(), expected, strict=True)


def test_to_takes_a_devices_name():
    (array,) = Pipeline([np.ones(1)]).to("cpu:2")
    assert array.device is get_device("cpu:2")
    with pytest.raises(ValueError, match="'to gpu': the device's name must be 'cpu'"):
        Pipeline([]).to("gpu")
    with pytest.raises(TypeError, match="'to None': give a device"):
        Pipeline([]).to(None)


def test_numbered_batches_at_depth_one_never_race_or_reuse_a_buffer_early():
    device, reused = checked_device(), np.empty(50_000, "f4")

    def number(i):
        return {"x": np.full_like(reused, i), "name": str(i)}

    pipeline = Pipeline(range(60)).map(number).to(device, capacity=1)
    pipeline = pipeline.map(double, at="x", capacity=1).map(double, at="x", workers=2)
    for i, batch in enumerate(pipeline.to_host(capacity=1)):
        assert batch["name"] == str(i)
        assert (batch["x"] == 4 * i).all()
    assert (device.stats().uploads, device.stats().downloads, i) == (60, 60, 59)
    assert device.stats().allocations < 40


def test_each_stage_has_its_own_stream():
    device = get_device("cpu")

    def note(batch):
        assert isinstance(batch[0], DeviceArray)
        return [*batch, device.current_stream()]

    async def anote(batch):
        return note(batch)

    pipeline = Pipeline([[np.ones(1)]]).to(device).map(note).map(anote).to_host()
    ((array, *streams, after),) = pipeline.map(lambda b: [*b, device.current_stream()])
    assert type(array) is np.ndarray
    assert [stream.name for stream in streams] == ["note", "anote"]
    assert all(stream.closed for stream in streams)
    assert after is device.current_stream()


def test_a_ragged_batch_goes_there_and_back_whole():
    pipeline = Pipeline([[1, 2], [], [3]]).batch(3, collate=Ragged.from_sequences)
    (batch,) = pipeline.to(get_device("cpu")).to_host()
    assert (batch.values.tolist(), batch.offsets.tolist()) == ([1, 2, 3], [0, 2, 2, 3])


def test_leaving_early_frees_the_devices_memory():
    device = checked_device()
    with Pipeline(Counted()).map(lambda _: np.ones(8, "f4")).to(device).map(double).run() as run:
        until(lambda: len(run) == 2)
    device.synchronize()
    assert device.stats().bytes_in_use == 0


def test_device_work_has_its_own_tracks_and_a_slow_kernel_is_the_bottleneck(tmp_path):
    @kernel
    def slow(i, out, x):
        total = x[i]
        for _ in range(30_000_000):
            total = np.sqrt(total + 1)
        out[i] = total

    device, path = get_device("cpu"), tmp_path / "trace.json"
    slow(device.zeros(2)).to_host()
    # Few and long, since on busy cores each download's wait for a core hides that much of a kernel.
    with Pipeline([np.zeros(2)] * 2).to(device).map(slow).to_host().run(trace=path) as run:
        list(run)
    assert run.stats().bottleneck == "slow"
    events = json.loads(path.read_text())["traceEvents"]
    named = [event for event in events if event["name"] == "thread_name"]
    tracks = {event["tid"]: event["args"]["name"] for event in named}
    work = [event for event in events if event.get("cat") == "device"]
    on_host = {event["tid"] for event in events if event.get("cat") == "busy"}
    counts = collections.Counter(tracks[event["tid"]] for event in work)
    assert counts == {f"to {device}": 2, "slow": 2, "to_host": 2}
    assert all(e["tid"] not in on_host and 0 <= e["ts"] <= run.stats().seconds * 2e6 for e in work)


def test_bare_arrays_need_neither_optree_nor_tqdm_nor_tabulate():
    process = run_python("""
        import sys
        sys.modules.update(optree=None, tqdm=None, tabulate=None)
        import numpy as np
        from chankit import Pipeline, stack
        from chankit.gpu import get_device

        pipeline = Pipeline(np.eye(2)).batch(2, collate=stack).to(get_device("cpu")).to_host()
        with pipeline.run() as run:
            batch = run.recv()
        print(batch.tolist(), run.stats().delivered)
    """)
    assert process.stdout == "[[1.0, 0.0], [0.0, 1.0]] 2\n", process.stderr


@pytest.mark.cuda
def test_host_arrays_are_staged_through_pinned_memory_on_a_gpu():
    if not (device := get_device()).name.startswith("cuda"):
        pytest.skip("there is no GPU")
    check_staging(device)


def test_host_arrays_are_staged_through_pinned_memory():
    check_staging(checked_device())


def check_staging(device):
    arrays = [np.full(1 << 18, i, "f4") for i in range(8)]
    assert [y[-1] for y in Pipeline(arrays).to(device).map(double).to_host()] == [*range(0, 16, 2)]
    assert device.stats().pinned_bytes_reserved >= arrays[0].nbytes


def test_a_stacked_batch_is_copied_once_on_the_host_straight_into_pinned_memory(monkeypatch):
    device, stacked_into, staged = checked_device(), [], []

    def spy_stack(arrays, *, out=None, stack=np.stack):
        stacked_into.append(out is not None and device.is_pinned(out))
        return stack(arrays, out=out)

    def spy_stage(engine, source, stage=transfer.stage):
        staged.append(source.shape)
        return stage(engine, source)

    monkeypatch.setattr(np, "stack", spy_stack)
    monkeypatch.setattr(transfer, "stage", spy_stage)
    samples = np.arange(4000.0).reshape(40, 100)
    batches = Pipeline({"x": x} for x in samples).batch(4, collate=stack)
    results = [batch["x"] for batch in batches.to(device).to_host()]
    assert (np.concatenate(results) == samples).all()
    assert (stacked_into, staged) == ([True] * 10, [])


def test_batches_that_the_user_sees_are_not_pinned_by_a_branch_to_a_device():
    device, batches = checked_device(), Pipeline(np.eye(4)).batch(2, collate=stack)
    assert len(list(batches.to(device))) == 2
    assert [device.is_pinned(batch) for batch in batches] == [False, False]


@pytest.mark.parametrize(
    "items",
    [
        [np.ones(2, "uint8"), np.full(2, 0.5, "float32")],
        [np.arange(6).reshape(2, 3).T] * 2,
        [np.arange(3, dtype=">i4")] * 2,
        [np.empty((0, 3))] * 2,
        [np.float32(1), 2],
        [np.array(1.5), np.array(2.5)],
        [np.ones(2, bfloat16)] * 2,
        [np.array(["a"]), np.array(["bcd"])],
    ],
)
def test_stacking_for_a_device_gives_what_stack_gives(items):
    [batch] = Pipeline(items).batch(2, collate=stack).to(checked_device()).to_host()
    np.testing.assert_array_equal(batch, stack(items), strict=True)


@njit(nogil=True)
def halve(inbox, outbox):
    for x in inbox:
        if x == 1000:
            return
        if x == 2000:
            raise KeyError("compiled")
        outbox.send(x / 2)


def halved(source):
    return source.through(halve, of="int64", gives="float64")


def test_a_compiled_function_gets_native_channels():
    assert list(halved(Pipeline(range(200)))) == [x / 2 for x in range(200)]
    assert len(list(halved(Pipeline(Counted())))) == 1000
    assert list(Pipeline(range(3)).map(njit(lambda x: x + 1))) == [1, 2, 3]


def test_failures_before_and_in_a_compiled_stage():
    items, error = drain(halved(Pipeline(range(9)).map(fails_at(2))))
    assert (items, type(error), len(error.__notes__)) == ([0, 0.5], ValueError, 1)
    items, error = drain(halved(Pipeline([2, 2000])))
    assert (items, type(error), error.__notes__) == ([1], KeyError, ["in pipeline stage 'halve'"])
    items, error = drain(halved(Pipeline([2, 0.5])))
    assert (items, type(error)) == ([1], TypeError)


def test_leaving_ends_a_parked_compiled_stage():
    channel = Channel()
    with halved(Pipeline(channel)).run() as run:
        channel.send(4)
        assert run.recv() == 2
    assert totals(run) == (1, 1, 0, 0, 0)


def test_a_compiled_stage_needs_a_native_type():
    with pytest.raises(TypeError, match="'halve': a compiled function needs of="):
        Pipeline([]).through(halve)
    with pytest.raises(TypeError, match="'halve'"):
        Pipeline([]).through(halve, of="O")
