import asyncio
import copy
import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from chankit import ArraySpec, Channel
from chankit._core.nested import flatten, map_leaves
from chankit.gpu import DeviceArray, Ragged, get_device
from chankit.testing import checked_device
from tests.gpu.kernels import held, scale

TABLE = np.arange(24, dtype="float32").reshape(4, 6)
LARGE = np.arange(3 << 20, dtype="int32").reshape(3, -1)
Pair = namedtuple("Pair", "first second")

AWKWARD = {
    "empty": np.empty((0, 3), "int16"),
    "zero-dimensional": np.array(2.5),
    "read-only": np.broadcast_to(np.arange(3), (2, 3)),
    "strided": TABLE[::-2, 1::2],
    "fortran": TABLE.T,
    "byte-swapped": TABLE.astype(">f4"),
    "unaligned": np.frombuffer(bytes(range(33)), "int64", offset=1),
    "records": np.array([(1, 2.5), (3, 4.5)], [("a", ">i2"), ("b", "f8")]),
    "text": np.array(["a", "bcd"]),
    "dates": np.array(["2020-01-01"], "datetime64[D]"),
    "half": TABLE.astype("float16"),
    "large": LARGE,
    "large and strided": LARGE.T,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_any_plain_array_makes_the_round_trip(device, name):
    array = AWKWARD[name]
    there = device.upload(array)
    back = there.to_host()
    assert (there.shape, there.ndim, there.size) == (array.shape, array.ndim, array.size)
    assert there.device is device
    assert back.dtype == there.dtype == array.dtype.newbyteorder("=")
    assert back.shape == array.shape
    assert back.flags.writeable
    assert_array_equal(back, array)


def test_the_caller_may_change_an_array_once_it_is_uploaded(device):
    pageable, pinned = np.ones(5), device.pinned(5)
    pinned[:] = 1
    with device.stream() as stream, held(stream):
        uploaded = [device.upload(pageable), device.upload(pinned)]
        pageable[:] = pinned[:] = 2
    assert [array.to_host().sum() for array in uploaded] == [5, 5]


def test_a_pinned_array_can_be_read_in_place_and_is_kept_until_then(device):
    pinned = device.pinned(8)
    pinned[:] = np.arange(8)
    with device.stream() as stream, held(stream):
        uploaded = device.upload(pinned[2:], snapshot=False)
        pinned[2] = -1  # Only to show that it was not copied.
        del pinned
        device.pinned(8)[:] = 99
    assert uploaded.to_host().tolist() == [-1, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_download_is_the_callers_own(device, size):
    x = device.upload(np.ones(size))
    first = x.to_host()
    first[0] = 7
    others = [device.zeros(size).to_host() for _ in range(8)]
    assert first.sum() == size + 6
    assert x.to_host().sum() == size
    assert not np.any(others)


def test_zeros_empty_and_lists(device):
    device.upload(np.ones((2, 3), "int32"))  # Leaves a dirty block in the pool.
    assert device.zeros((2, 3), "int32").to_host().tolist() == [[0] * 3] * 2
    assert (device.empty(5).shape, device.empty(5).dtype) == ((5,), np.float64)
    assert device.empty((), "uint8").ready.done()
    assert device.asarray([[1, 2]]).to_host().tolist() == [[1, 2]]


def test_bad_input_is_named(device):
    with pytest.raises(TypeError, match="array holds Python objects"):
        device.upload(np.array([None]))
    with pytest.raises(TypeError, match="obj holds Python objects"):
        device.asarray([object()])
    with pytest.raises(TypeError, match="dtype holds Python objects"):
        device.empty(3, object)
    with pytest.raises(TypeError, match="mask"):
        device.upload(np.ma.masked_equal([1, 2], 1))
    with pytest.raises(ValueError, match="shape must not be negative"):
        device.zeros((2, -1))
    with pytest.raises(TypeError, match="shape must be integers"):
        device.zeros((2.5,))


@pytest.mark.parametrize("misuse", [np.asarray, np.array, np.sum, bool, pickle.dumps])
def test_values_never_reach_the_host_by_accident(device, misuse):
    with pytest.raises(TypeError, match="to_host"):
        misuse(device.zeros(3))


def test_views_share_memory(device):
    x = device.upload(TABLE)
    assert_array_equal(x[1:3].to_host(), TABLE[1:3])
    assert_array_equal(x[-1][2].to_host(), TABLE[-1][2])
    assert_array_equal(x[1:].reshape(-1, 2).to_host(), TABLE[1:].reshape(-1, 2))
    assert [row.shape for row in x] == [(6,)] * 4
    assert x[3:1].shape == (0, 6)
    x[2].copy_from(np.zeros(6, "float32"))
    assert x.to_host().sum(axis=1).tolist() == [15, 51, 0, 123]
    with pytest.raises(IndexError):
        x[4]
    with pytest.raises(ValueError, match="step"):
        x[::2]
    with pytest.raises(TypeError, match="integer or a slice"):
        x[1, 2]
    with pytest.raises(ValueError, match="reshape"):
        x.reshape(5)


def test_a_read_only_view_refuses_writes(device):
    view = device.zeros(4).read_only()
    with pytest.raises(ValueError, match="read-only"):
        view[:2].copy_from(np.ones(2))
    with pytest.raises(ValueError, match="out is read-only"):
        scale(view, 2.0, out=view)
    assert scale(view, 2.0).writeable


def test_copies_on_one_device(device):
    x = device.upload(np.arange(6))
    copies = [x.copy(), copy.copy(x), copy.deepcopy(x)]
    x[1:].copy_from(x[:-1])
    assert x.to_host().tolist() == [0, 0, 1, 2, 3, 4]
    assert [each.to_host().tolist() for each in copies] == [[0, 1, 2, 3, 4, 5]] * 3
    with pytest.raises(ValueError, match="source has shape"):
        x.copy_from(np.arange(5))
    with pytest.raises(TypeError, match="source holds float64"):
        x.copy_from(np.zeros(6))


@pytest.mark.parametrize("other", [lambda: get_device("cpu:1"), checked_device])
def test_copies_between_devices(device, other):
    other = other()
    x = device.upload(TABLE)
    there = x.to(other)
    assert there.device is other
    assert x.to(device) is x is device.asarray(x)
    assert_array_equal(device.asarray(there).to_host(), TABLE)
    with pytest.raises(TypeError, match="device must come from get_device"):
        x.to("cpu:1")


def test_a_copy_between_like_devices_does_not_make_the_host_wait():
    source, target = checked_device(), checked_device()
    with source.stream() as stream, held(stream):
        x = source.upload(np.ones(4))
        there = x.to(target)
        x.copy_from(np.zeros(4))
        assert not there.ready.done()
    assert there.to_host().tolist() == [1] * 4
    assert source.stats().downloads == 0


def test_a_channel_checks_a_device_array(device):
    frames = Channel(1, of=ArraySpec("float32", (None, 6)))
    frames.send(device.upload(TABLE))
    with pytest.raises(TypeError):
        frames.send(device.zeros((4, 6), "int8"))


def test_a_nested_batch_keeps_its_form(device):
    here, elsewhere = device.zeros(2), get_device("cpu:1").upload(TABLE)
    ragged = Ragged.from_sequences([[1, 2], [3]])
    batch = {"z": Pair(TABLE, None), "a": [here, (elsewhere, "name", np.int8(3))], "r": ragged}
    before = device.stats().uploads
    moved = device.upload_batch(batch)
    assert list(moved) == ["z", "a", "r"]
    assert moved["z"].second is None
    assert moved["a"][0] is here
    assert moved["a"][1][1:] == ("name", 3)
    for array in (moved["z"].first, moved["a"][1][0]):
        assert array.device is device
        assert_array_equal(array.to_host(), TABLE)
    assert moved["r"].to_host()[1].tolist() == [3]
    assert device.stats().uploads - before == (3 if device.name == "cpu" else 4)
    assert isinstance(device.upload_batch(TABLE), DeviceArray)


def test_pinning_a_batch_copies_only_pageable_arrays(device):
    pinned, there = device.pinned(3), device.zeros(3)
    result = device.pin_batch([TABLE.T, pinned, there, Ragged([1, 2], [0, 2]), "name"])
    assert_array_equal(result[0], TABLE.T)
    assert result[1] is pinned
    assert result[2] is there
    assert all(map(device.is_pinned, [result[0], result[0][1:], result[3].values]))
    assert not device.is_pinned(TABLE)


def test_walking_a_batch():
    batch = OrderedDict(b=(1, None), a={"y": 2, "x": Pair(3, {4})})
    leaves, rebuild = flatten(batch)
    assert leaves == [1, None, 3, {4}, 2]
    assert repr(rebuild(leaves)) == repr(map_leaves(lambda leaf: leaf, batch)) == repr(batch)
    assert map_leaves(max, {"a": 1, "b": 5}, {"b": 2, "a": 3}) == {"a": 3, "b": 5}
    assert flatten(7)[1]([8]) == 8
    with pytest.raises(ValueError, match="arity"):
        map_leaves(max, [1], [1, 2])


@pytest.mark.parametrize("sequences", [[], [[]], [[1, 2], [], [3]], [np.ones((2, 3))] * 2])
def test_a_ragged_batch_travels_whole(device, sequences):
    there = device.upload(Ragged.from_sequences(sequences))
    assert (len(there), there.device) == (len(sequences), device)
    for back in (there.to_host(), asyncio.run(there.ato_host())):
        assert [each.tolist() for each in back] == [np.asarray(s).tolist() for s in sequences]


def test_an_empty_sequence_leaves_the_dtype_alone():
    assert Ragged.from_sequences([[], [1]]).values.dtype.kind == "i"


@pytest.mark.parametrize("offsets", [[], [1, 3], [0, 2], [0, 4], [0, 2, 1, 3], [[0, 3]], [0.0, 3]])
def test_ragged_refuses_bad_offsets(offsets):
    with pytest.raises((ValueError, TypeError), match="offsets must"):
        Ragged([1, 2, 3], offsets)


def test_ragged_is_in_one_place(device):
    with pytest.raises(ValueError, match="one device"):
        Ragged(device.zeros(3), [0, 3])


@pytest.mark.parametrize("wrong", ["cpu", None])
def test_a_ragged_batch_names_a_wrong_device(wrong):
    with pytest.raises(TypeError, match="device must come from get_device"):
        Ragged([1, 2], [0, 2]).to(get_device("cpu")).to(wrong)
