import weakref
from functools import partial

import numpy as np
import pytest

from chankit import Group, dump
from chankit.gpu import Ragged, get_device
from chankit.testing import checked_device
from tests.gpu.kernels import held, refuse_negatives, scale
from tests.support import until


class Foreign:
    """Another library's array, which speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


@pytest.fixture(params=["cpu", "checked"])
def cpu(request):
    return get_device("cpu:3") if request.param == "cpu" else checked_device()


def test_numpy_gets_a_finished_view_that_keeps_the_memory(cpu):
    x = scale(cpu.upload(np.ones(100_000)), 2.0)
    view = np.from_dlpack(x[10:])
    assert (view == 2).all()
    assert np.shares_memory(view, np.from_dlpack(x))
    assert not np.shares_memory(view, np.from_dlpack(x, copy=True))
    assert not np.from_dlpack(x.read_only()).flags.writeable
    assert not hasattr(x, "__cuda_array_interface__")
    del x
    assert cpu.stats().bytes_in_use == 800_000
    del view
    assert cpu.stats().bytes_in_use == 0


def test_a_writeable_export_waits_for_readers_too(cpu):
    x = cpu.zeros(4)
    with cpu.stream() as stream, held(stream):
        x.copy()
        np.from_dlpack(x.read_only())
        with pytest.raises(TimeoutError), Group(timeout=0.01):
            np.from_dlpack(x)


def test_an_export_raises_the_error_of_its_kernel(cpu):
    with pytest.raises(ValueError, match="a negative"):
        np.from_dlpack(refuse_negatives(cpu.upload(-np.ones(4))))


def test_asarray_wraps_a_foreign_array_and_copies_numpys(cpu):
    host = np.ones(4)
    copied, wrapped = cpu.asarray(host), cpu.asarray(Foreign(host))
    batched = cpu.upload_batch([Foreign(host)])[0]
    scale(wrapped, 3.0, out=wrapped).ready.wait()
    assert host.tolist() == [3] * 4
    assert copied.to_host().tolist() == batched.to_host().tolist() == [1] * 4
    host.flags.writeable = False
    assert not cpu.asarray(Foreign(host)).writeable


def test_a_loop_that_only_wraps_arrays_lets_go_of_them(cpu):
    total, owners = cpu.zeros(4), weakref.WeakSet()
    for _ in range(10):
        owners.add(foreign := Foreign(np.ones(4)))
        total.copy_from(cpu.asarray(foreign))
        total.ready.wait()
    assert len(owners) == 1


def test_a_foreign_array_on_the_host_is_pinned(device):
    x = device.zeros(2)
    pinned, passed = device.pin_batch([Foreign(np.arange(3)), x])
    assert device.is_pinned(pinned) and pinned.tolist() == [0, 1, 2]
    assert passed is x


def test_a_ragged_batch_is_never_taken_for_a_matrix(device):
    with pytest.raises(TypeError, match="not one array"):
        device.asarray(Ragged([1, 2], [0, 1, 2]))


def test_a_consumer_may_name_the_arrays_own_device_or_take_an_empty_end(device):
    x = device.zeros(64)
    assert "dltensor" in repr(x.__dlpack__(dl_device=x.__dlpack_device__()))
    assert device.asarray(Foreign(x[64:])).shape == (0,)


@pytest.mark.parametrize("host", [np.arange(6.0)[::2], np.array(1.5), np.empty((0, 2))])
def test_asarray_takes_any_layout_from_the_host(device, host):
    np.testing.assert_array_equal(device.asarray(Foreign(host)).to_host(), host, strict=True)


def test_an_array_comes_back_through_dlpack_without_a_copy(device):
    x = scale(device.upload(np.ones((2, 1, 3))), 2.0)
    with device.stream():
        again = device.asarray(Foreign(x))
        assert again._view.address == x._view.address
        del x
        device.zeros((2, 1, 3))
        assert again.to_host().sum() == 12


def test_a_consumer_can_ask_for_a_copy_on_the_host(device):
    assert np.from_dlpack(device.upload([1, 2]), device="cpu", copy=True).tolist() == [1, 2]
    with pytest.raises(BufferError):
        device.zeros(2).__dlpack__(dl_device=(2, 9))


@pytest.mark.parametrize("lazy", ["conj", "neg"])
def test_an_array_whose_memory_does_not_hold_its_values_is_refused(device, lazy):
    tensor = Foreign(device.zeros(2))
    vars(tensor).update({f"is_{lazy}": lambda: True, f"resolve_{lazy}": None})
    for take in (device.asarray, device.upload_batch):
        with pytest.raises(BufferError, match=f"pass its resolve_{lazy}"):
            take(tensor)


def test_an_array_that_requires_a_gradient_is_wrapped_read_only(device):
    x = device.upload([1.0, 2.0])
    tensor = Foreign(x)
    tensor.requires_grad, tensor.detach = True, lambda: Foreign(x)
    wrapped = device.asarray(tensor)
    assert (wrapped.writeable, wrapped._view.address) == (False, x._view.address)


def torch_and_place(device):
    torch = pytest.importorskip("torch")
    place = device.name if device.name.startswith("cuda") else "cpu"
    if place != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch, place


@pytest.mark.heavy
def test_pytorchs_lazy_tensors_are_refused_and_its_parameters_are_read_only(device):
    torch, place = torch_and_place(device)
    tensor = torch.tensor([1 + 2j], device=place)
    for lazy in (tensor.conj(), tensor.conj().imag):
        with pytest.raises(BufferError, match="pass its resolve_"):
            device.asarray(lazy)
    assert device.asarray(tensor.conj().resolve_conj()).to_host() == [1 - 2j]
    wrapped = device.asarray(torch.ones(2, requires_grad=True, device=place))
    assert (wrapped.writeable, wrapped.to_host().tolist()) == (False, [1, 1])


@pytest.mark.heavy
@pytest.mark.parametrize("convert", ["as_tensor", "asarray", "tensor"])
def test_pytorch_never_converts_unfinished_data(device, convert):
    torch, place = torch_and_place(device)
    convert = partial(getattr(torch, convert), device=place)
    convert(device.zeros(3))  # PyTorch's first use of a GPU may wait for every stream.
    with Group() as group, device.stream() as stream, held(stream):
        converting = group.go(convert, device.upload([1.0, 2.0, 3.0]))
        until(lambda: f"work on {device.name}" in dump())
    assert converting.result().tolist() == [1, 2, 3]


@pytest.mark.heavy
def test_pytorch_shares_memory_both_ways(device):
    torch, place = torch_and_place(device)
    tensor = torch.arange(4.0, dtype=torch.float64, device=place)
    wrapped = device.asarray(tensor)
    back = torch.from_dlpack(scale(wrapped, 2.0, out=wrapped))
    assert back.data_ptr() == tensor.data_ptr()
    assert back.tolist() == [0, 2, 4, 6]

    result = torch.from_dlpack(scale(wrapped, 2.0))
    del tensor, wrapped, back
    device.zeros(4).ready.wait()
    result += 1
    assert device.asarray(result).to_host().tolist() == [1, 5, 9, 13]
    assert device.upload_batch({"x": torch.ones(2, 3).T})["x"].shape == (3, 2)
    with pytest.raises(TypeError, match=r"device\.asarray\(x\)"):
        scale(result, 2.0)
