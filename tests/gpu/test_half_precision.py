"""`float16` and `bfloat16` in kernels, and `astype`."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import njit
from numpy.testing import assert_array_equal

from chankit import ArraySpec
from chankit.gpu import get_device, kernel
from tests.gpu.kernels import histogram, scale
from tests.gpu.test_exchange import Foreign

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")

halves = pytest.mark.parametrize("half", [np.float16, bfloat16])
back_ends = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


def every_value(half):
    return np.arange(1 << 16, dtype="uint16").view(half)


def around_ties(half, wide):
    """The points midway between neighbouring values, and the nearest `wide` on each side."""
    values = every_value(half)[: int(np.array(np.inf, half).view("uint16"))].astype("float64")
    values = np.append(values, 2 * values[-1] - values[-2])  # What rounds to this overflows.
    ties = ((values[:-1] + values[1:]) / 2).astype(wide)
    return np.nextafter(ties, wide(0)), ties, np.nextafter(ties, wide(np.inf))


def assert_same(actual, expected):
    """The same bits, except that any NaN stands for any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_array_equal(np.isnan(actual), is_nan := np.isnan(expected))
    bits = f"u{actual.itemsize}"
    assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@halves
@back_ends
def test_a_load_is_exact(device, half):
    x = every_value(half).reshape(256, 256)
    assert_same(device.upload(x).astype("float32").to_host(), x.astype("float32"))


@halves
@back_ends
def test_a_store_rounds_to_nearest_even(device, half):
    anything = np.random.default_rng(0).integers(1 << 32, size=50_000, dtype="uint32")
    x = np.concatenate([*around_ties(half, np.float32), anything.view("float32")])
    x = np.concatenate([x, -x, np.float32([0, -0.0, np.inf, -np.inf, np.nan])])
    assert_same(device.upload(x).astype(half).to_host(), x.astype(half))


@halves
def test_a_float64_is_rounded_only_once(half):
    below, ties, above = around_ties(half, np.float64)
    rounded = get_device("cpu").upload(np.stack([below, ties, above])).astype(half).to_host()
    lower = np.arange(len(ties))
    assert_array_equal(rounded.view("uint16"), [lower, lower + lower % 2, lower + 1])


@njit
def total(row):
    result = np.float32(0)
    for value in row:
        result += value
    return result


@kernel(out=lambda table, weight: ArraySpec(table.dtype, table.shape[:1]))
def weighted_means(i, out, table, weight):
    out[i] = total(table[i]) / table.shape[1]
    out[i] *= weight


def test_rows_helpers_and_numbers_compute_in_float32(device):
    table = device.upload(np.array([[60000, 60000], [1, 2]], "float16"))  # Their sum is too large.
    assert weighted_means(table, np.float16(0.5)).to_host().tolist() == [30000, 0.75]


def test_float16_crosses_dlpack(device):
    x = device.upload(np.array([0.5, 3], "float16"))
    assert_same(device.asarray(Foreign(x)).to_host(), x.to_host())


def test_what_halves_cannot_do_is_refused(device):
    with pytest.raises(TypeError, match="not of float16"):
        histogram(device.zeros(3, "uint8"), out=device.zeros(256, "float16"))
    with pytest.raises(TypeError, match="does not compile"):
        scale(device.zeros(3, "float16"), 1j)


@pytest.mark.parametrize(("source", "target"), [("f4", "i2"), ("i8", "u1"), ("c8", "?")])
def test_astype_converts_as_numpy_does(source, target):
    x = np.array([[0, 0.5], [-1.75, 300]]).astype(source)
    converted = get_device("cpu").upload(x).astype(target)
    assert_array_equal(converted.to_host(), x.astype(target), strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_astype_always_makes_a_new_array_of_the_same_shape(device, shape):
    x = device.upload(np.ones(shape, "float32"))
    same, half = x.read_only().astype("float32"), x.astype("bfloat16")
    x.copy_from(np.zeros(shape, "float32"))
    assert same.writeable
    assert_array_equal(same.to_host(), np.ones(shape, "float32"), strict=True)
    assert_array_equal(half.to_host(), np.ones(shape, bfloat16), strict=True)


def test_astype_refuses_to_lose_meaning(device):
    with pytest.raises(TypeError, match="imaginary"):
        device.zeros(1, "complex64").astype("float32")
    with pytest.raises(TypeError, match="between numbers"):
        device.zeros(1).astype("datetime64[s]")
