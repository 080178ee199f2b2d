"""Pipelines with PyTorch's tensors."""

import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from chankit import Pipeline, ProcessChannel, stack
from chankit.gpu import Ragged, get_device
from chankit.testing import checked_device
from tests.gpu.kernels import held, refuse_negatives
from tests.support import until

heavy = pytest.mark.heavy


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def wrapped(item):
    (result,) = Pipeline([item]).to_torch()
    return result


def test_a_missing_pytorch_is_reported_when_the_pipeline_is_described(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"to_torch\(\) needs PyTorch"):
        Pipeline([]).to_torch()


@heavy
@pytest.mark.parametrize("dtype", [*"?bhilqBHILQefdFD", bfloat16])
def test_host_and_device_arrays_are_wrapped_without_a_copy(torch, dtype):
    host = np.arange(6).reshape(2, 3).astype(dtype).T
    there = get_device("cpu").upload(host)
    batch = wrapped({"host": host, "there": [there]})
    for tensor, address in (
        (batch["host"], host.ctypes.data),
        (*batch["there"], there._view.address),
    ):
        assert (tensor.data_ptr(), tensor.dtype) == (address, getattr(torch, host.dtype.name))
        assert tensor.tolist() == host.tolist()


@heavy
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3)[:, ::-1],
        np.arange(3).astype(bfloat16)[::-1],
        np.arange(3, dtype=np.dtype("i4").newbyteorder()),
        np.array([(1, 2), (3, 4)], "i4,i1")["f0"],
        np.array(1.5, bfloat16),
        np.empty((0, 2)),
    ],
)
def test_any_layout_keeps_its_values(torch, array):
    tensor = wrapped(array)
    assert (tensor.shape, tensor.tolist()) == (array.shape, array.tolist())
    assert tensor.dtype == getattr(torch, array.dtype.name)


@heavy
def test_what_is_no_array_of_numbers_passes_unchanged(torch):
    cpu = get_device("cpu")
    leaves = [np.array(["a"], dtype) for dtype in "USOT"]
    leaves += [cpu.upload(leaves[0]), cpu.upload(Ragged([1], [0, 1])), torch.ones(1), "a", 1, None]
    assert list(map(id, wrapped(leaves))) == list(map(id, leaves))
    with pytest.raises(TypeError, match="mask would be lost"):
        wrapped(np.ma.array([1]))


@heavy
def test_a_tensor_is_given_only_after_all_work_on_its_array_and_keeps_the_memory(torch):
    device = checked_device()
    x = device.upload(np.ones(4))
    with device.stream() as stream, held(stream):
        copy = x.copy()
        with Pipeline([x]).to_torch().run() as run:
            until(lambda: copy.ready._latches)  # The host is waiting for it.
            assert len(run) == 0
    (tensor,) = Pipeline([np.ones(4)]).to(device).to_torch()
    device.zeros(4).ready.wait()
    assert tensor.tolist() == [1] * 4
    with pytest.raises(ValueError, match="a negative"):
        list(Pipeline([-np.ones(4)]).to(device).map(refuse_negatives).to_torch())


@heavy
def test_to_takes_a_torch_device(torch, monkeypatch):
    (array,) = Pipeline([np.ones(1)]).to(torch.device("cpu"))
    assert array.device is get_device("cpu")
    with pytest.raises(ValueError, match="'meta'"):
        Pipeline([]).to(torch.device("meta"))

    monkeypatch.setattr("chankit.gpu.discovery._count_gpus", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 77)
    with pytest.raises(RuntimeError, match="no cuda:77"):
        Pipeline([]).to(torch.device("cuda"))


@heavy
def test_bfloat16_tensors_go_through_stack_devices_and_process_channels(torch):
    rows = torch.tensor([[1.5, -2], [3e38, 1e-30]], dtype=torch.bfloat16).T
    cpu, channel = get_device("cpu"), ProcessChannel(1)
    assert stack(rows).dtype == cpu.upload(rows).dtype == cpu.pin_batch(rows).dtype == bfloat16
    channel.send(rows)
    results = [channel.recv(), torch.from_dlpack(cpu.asarray(rows))]
    results += Pipeline(rows).batch(2, collate=stack).to("cpu").to_torch()
    results += Pipeline([rows]).to("cpu").to_host().to_torch()
    results += Pipeline([rows[:1], rows[1:]]).frames(2, 2).to_torch()
    assert [(each.dtype, each.tolist()) for each in results] == [(rows.dtype, rows.tolist())] * 5
    whole = rows.contiguous()
    assert torch.from_dlpack(cpu.asarray(whole)).data_ptr() == whole.data_ptr()
