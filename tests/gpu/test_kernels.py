import math
import pickle

import cloudpickle
import numpy as np
import pytest
from numba import njit
from numba.extending import register_jitable
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.gpu import blur
from chankit import ArraySpec
from chankit.gpu import Ragged, atomic_add, get_device, kernel
from tests.gpu.kernels import add, histogram, scale

random = np.random.default_rng(0)


@register_jitable
def clamp(value, low, high):
    return min(max(value, low), high)


@njit
def pixel(image, row, column):
    return image[clamp(row, 0, image.shape[0] - 1), clamp(column, 0, image.shape[1] - 1)]


@kernel(out=(ArraySpec("float32"), ArraySpec("bool")))
def slope(i, out, image, threshold=0.5):
    size, steep = out
    row, column = i
    across = pixel(image, row, column + 1) - pixel(image, row, column - 1)
    down = pixel(image, row + 1, column) - pixel(image, row - 1, column)
    size[i] = math.sqrt(across * across + down * down)
    steep[i] = size[i] > threshold


def slope_in_numpy(image):
    padded = np.pad(image, 1, "edge")
    return np.hypot(padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1])


@kernel(out=lambda values, offsets: ArraySpec(values.dtype, (offsets.shape[0] - 1,)))
def sums(i, out, values, offsets):
    out[i] = 0
    for at in range(offsets[i], offsets[i + 1]):
        out[i] += values[at]


@kernel
def row_total(i, out, table):
    out[i] = 0
    for value in table[i]:
        out[i] += value


@kernel(out=ArraySpec("float64", ()), over="x")
def total(i, out, x):
    atomic_add(out, (), x[i])


@kernel(out=ArraySpec("complex128", (2,)))
def mix(i, out, flag, small, single, pair, wide, z):
    out[i] = flag + small + single + pair[0] + pair[1][i] + wide + z


@pytest.mark.parametrize(
    "shape", [(), (0,), (1,), (200_003,), (3, 0, 2), (1, 1, 70_001), (2, 301, 3), (97, 5, 64)]
)
def test_each_element_is_visited_once(device, shape):
    x = np.asarray(random.random(shape))
    there = device.upload(x)
    for _ in range(2):  # The CPU cuts up the second run by the time that the first took.
        assert scale(there, 2.0, out=there) is there
    assert_array_equal(there.to_host(), 4 * x, strict=bool(shape))


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (5, 3), (40, 70), (2, 4099)])
def test_several_outputs_helpers_and_defaults(device, shape):
    image = random.random(shape, "float32")
    size, steep = slope(device.upload(image))
    assert_allclose(size.to_host(), slope_in_numpy(image), atol=1e-6)
    assert_array_equal(steep.to_host(), size.to_host() > 0.5)
    given = (size, steep)
    assert slope(threshold=9.0, image=device.upload(image), out=given) is given
    assert not steep.to_host().any()


@pytest.mark.parametrize("width", [5, 6, 7, 8, 50])
def test_arrays_of_other_widths_keep_their_own_edges(device, width):
    image = random.random((3, 20), "float32")
    size, _ = slope(
        device.upload(image), out=(ArraySpec("f4", (3, width)), ArraySpec("?", (3, width)))
    )
    widened = np.pad(image, ((0, 0), (0, 31)), "edge")
    assert_allclose(size.to_host(), slope_in_numpy(widened)[:, :width], atol=1e-6)


def test_a_clamped_stencil_is_vectorised_on_the_cpu():
    cpu = get_device("cpu")
    blur(cpu.zeros((2, 2), "float32"))
    (program,) = (each for (target, _), each in blur._programs.items() if target == "cpu")
    (code,) = program._dispatcher.inspect_llvm().values()
    assert " x float>" in code
    assert "gather" not in code


def test_out_can_follow_from_the_arguments(device):
    batch = device.upload(Ragged.from_sequences([[1, 2], [], [3, 4, 5]]))
    assert sums(batch.values, batch.offsets).to_host().tolist() == [3, 0, 12]


def test_a_call_can_choose_another_shape(device):
    table = device.upload(np.ones((3, 4)))
    for out in (device.empty(3), ArraySpec("float64", (None,))):
        assert row_total(table, out=out).to_host().tolist() == [4, 4, 4]


def test_a_new_out_starts_at_zero_and_a_given_one_does_not(device):
    image = random.integers(0, 256, (700, 500), "uint8")
    expected = np.bincount(image.ravel())
    counts = histogram(device.upload(image))
    assert_array_equal(counts.to_host(), expected)
    assert_array_equal(histogram(device.upload(image), out=counts).to_host(), 2 * expected)
    assert not histogram(device.upload(image[:0])).to_host().any()


@kernel(over=lambda x, rows: rows)
def softmax(i, out, x, rows):
    total = 0.0
    for j in range(x.shape[1]):
        total += math.exp(x[i, j])
    for j in range(x.shape[1]):
        out[i, j] = math.exp(x[i, j]) / total


def test_over_can_be_a_function_and_a_new_out_then_starts_at_zero(device):
    x = random.random((3, 5))
    expected, there = np.exp(x) / np.exp(x).sum(1, keepdims=True), device.upload(x)
    for rows in (3, 2, 0):
        assert_allclose(softmax(there, rows).to_host(), [*expected[:rows], *0 * x[rows:]])
    for rows in (1, 2):
        given = softmax(there, rows, out=device.upload(np.ones((3, 5)))).to_host()
        assert_allclose(given, [*expected[:rows], *np.ones((3 - rows, 5))])


def test_over_can_give_a_shape_but_nothing_else(checked):
    def corner(shape):
        return kernel(over=lambda x, y: shape)(add.function)

    x = checked.upload(np.ones((2, 3)))
    assert corner([1, 2])(x, x).to_host().tolist() == [[2, 2, 0], [0, 0, 0]]
    for error, words, shape in [
        (TypeError, "a length or a shape, not 1.5", 1.5),
        (ValueError, "a length or a shape, not -1", -1),
        (ValueError, "runs over what over= gives.* index past", (3, 3)),
    ]:
        with pytest.raises(error, match=words):
            corner(shape)(x, x)


def test_threads_that_add_to_one_float_lose_nothing(device):
    assert total(device.upload(np.ones(500_000))).to_host() == 500_000


def test_numbers_of_every_width_and_tuples(device):
    pair = (np.int16(-300), device.upload(np.array([1.0, 2.0])))
    result = mix(True, np.uint8(200), np.float32(0.5), pair, 1 << 40, np.complex64(2j))
    assert result.device is device
    assert result.to_host().tolist() == [(1 << 40) - 98.5 + n + 2j for n in (1, 2)]


def test_a_kernel_without_arrays_runs_on_the_entered_streams_device(device):
    with device.stream():
        assert count(out=ArraySpec("int32", 3)).device is device
    assert count(out=device.empty(3, "int32")).to_host().tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="needs out="):
        count()


@kernel
def count(i, out):
    out[i] = i


@register_jitable
def store(out, i, value):
    out[i] = value


@kernel
def halve_by_helper(i, out, x):
    store(out, i, x[i] / 2)


@kernel(over="x")
def halve_atomically(i, out, x):
    atomic_add(out, i, x[i] / 2)


def test_floats_are_not_stored_in_an_integer_out_that_nobody_chose(device):
    x = device.upload(np.array([1, 5]))
    for _ in range(2):
        with pytest.raises(TypeError, match="out="):
            scale(x, 0.5)
        assert scale(x, 0.5, out=device.empty(2, x.dtype)).to_host().tolist() == [0, 2]
    assert scale(x, 2).to_host().tolist() == [2, 10]
    for halve in (halve_by_helper, halve_atomically):
        with pytest.raises(TypeError, match="out="):
            halve(x)


@pytest.mark.filterwarnings("error")
def test_the_checked_device_warns_of_an_integer_that_overflows_an_out_that_nobody_chose(checked):
    small, large = checked.upload_batch([np.array([200], "uint8"), np.array([1000])])
    assert add(small, large, out=ArraySpec("uint8")).to_host() == 176
    assert add(small, checked.upload(np.array([55]))).to_host() == 255
    with pytest.warns(RuntimeWarning, match="overflow in kernel 'add'.* out="):
        assert add(small, large).to_host() == 176


@kernel
def returns(i, out, x):
    return x[i] + out[i]


@kernel
def renames(i, out, x):
    out = x[i]  # noqa: F841


@kernel
def returns_the_old_value(i, out, x):
    return atomic_add(out, i, x[i])


def test_a_result_that_never_reaches_out_is_refused(device):
    x = device.upload(np.ones(2))
    with pytest.raises(TypeError, match="'returns' returns a value and never writes out"):
        returns(x)
    with pytest.raises(TypeError, match="'renames' assigns to the name out"):
        renames(x)
    assert returns_the_old_value(x, out=x.copy()).to_host().tolist() == [2, 2]


@kernel
def write_input(i, out, x):
    x[i] = 1


@kernel
def add_to_input(i, out, x):
    atomic_add(x, i, 1)


@pytest.mark.parametrize("wrong", [write_input, add_to_input])
def test_a_kernel_can_write_only_out(device, wrong):
    with pytest.raises(TypeError, match="may write only to out"):
        wrong(device.zeros(3))


def test_atomic_add_takes_the_same_dtypes_everywhere(device):
    with pytest.raises(TypeError, match="not of uint8"):
        histogram(device.zeros(3, "uint8"), out=device.zeros(256, "uint8"))


def test_bad_arguments_are_named(device):
    x, elsewhere = device.zeros(4), get_device("cpu:1").zeros(4)
    image = device.zeros((2, 2), "float32")
    add(x, x, out=device.empty(4))  # A call that repeats an earlier one is checked no less.
    scale(x, 1, out=device.empty(4))
    for error, words, call in [
        (TypeError, "y is a host array", lambda: add(x, np.zeros(4))),
        (TypeError, "out is a host array", lambda: add(x, x, out=np.zeros(4))),
        (TypeError, "out must be a DeviceArray", lambda: add(x, x, out=3)),
        (TypeError, "y must be a DeviceArray, a number", lambda: add(x, [1])),
        (TypeError, "x is a Ragged", lambda: scale(Ragged([1], [0, 1]), 2)),
        (TypeError, "x holds datetime64", lambda: scale(device.zeros(1, "M8[s]"), 2)),
        (TypeError, "kernel 'add': missing .* 'y'", lambda: add(x)),
        (TypeError, "image must be a DeviceArray", lambda: histogram(3)),
        (OverflowError, "factor", lambda: scale(x, 1 << 63)),
        (OverflowError, "np.uint64", lambda: scale(x, 1 << 63, out=x.copy())),
        (ValueError, "read-only", lambda: add(x, x, out=x.copy().read_only())),
        (ValueError, "y is on cpu:1", lambda: add(x, elsewhere)),
        (ValueError, "y is on cpu:1", lambda: add(x, elsewhere, out=x.copy())),
        (ValueError, "out is on cpu:1", lambda: add(x, x, out=elsewhere)),
        (ValueError, "index past y", lambda: add(x, x[:3])),
        (ValueError, r"out has shape \(3,\)", lambda: add(x, x, out=x[:3])),
        (ValueError, r"out has shape \(5,\)", lambda: add(x, x, out=device.empty(5))),
        (ValueError, r"out has shape \(2, 2\)", lambda: add(x, x, out=image)),
        (ValueError, r"out has shape \(4,\)", lambda: scale(image, 2.0, out=x)),
        (ValueError, r"out has shape \(4,\)", lambda: histogram(x, out=x)),
        (ValueError, "out .* must be a tuple of 2", lambda: slope(image, out=image)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_guarded_index_is_the_kernels_own_business(checked):
    @kernel
    def pad(i, out, x):
        out[i] = x[i] if i < len(x) else -1

    assert pad(checked.zeros(2), out=checked.empty(3)).to_host().tolist() == [0, 0, -1]


def test_bad_definitions_are_refused_at_once():
    for error, words, options, function in [
        (TypeError, r"\(i, out, ...\)", {}, lambda i: None),
        (TypeError, "by position", {}, lambda i, out, *rest: None),
        (TypeError, "plain function", {}, print),
        (TypeError, "ArraySpec", {"out": "float32"}, lambda i, out: None),
        (ValueError, "over='y'", {"over": "y"}, lambda i, out, x: None),
        (ValueError, "inplace", {"over": "x", "inplace": True}, lambda i, out, x: None),
    ]:
        with pytest.raises(error, match=words):
            kernel(**options)(function)


def test_output_specs_need_no_device():
    image = ArraySpec("float32", (2, 3))
    assert scale.output_specs(image, np.float32(2)) == image
    assert slope.output_specs(np.empty((2, 3))) == (image, ArraySpec("bool", (2, 3)))
    assert sums.output_specs(image, ArraySpec("int64", 5)) == ArraySpec("float32", 4)


def test_only_an_inplace_kernel_reuses_an_input_and_only_one_that_fits(device):
    x = device.upload(np.ones(4))
    assert add.reusing(x, x, x) is not x
    assert scale.reusing(x[:2], x, 2.0).shape == (4,)
    assert scale.reusing(x, x, 3.0) is x
    assert x.to_host().tolist() == [3] * 4
    whole = device.upload(np.array([1, 5]))
    with pytest.raises(TypeError, match="out="):
        scale.reusing(whole, whole, 0.5)


def test_only_cuda_launches_hand_written_kernels(checked):
    with pytest.raises(TypeError, match=r"cannot run a @cuda\.jit kernel"):
        checked.launch(lambda: None, 1, 1)


def test_a_kernel_can_be_sent_to_another_process():
    @kernel(over="x")
    def local(i, out, x):
        out[i] = x[i]

    assert pickle.loads(pickle.dumps(scale)) is scale
    assert pickle.loads(cloudpickle.dumps(local)).over == "x"


def test_a_device_array_must_be_an_argument_or_nothing_would_wait_for_it(device):
    table = device.zeros(4)

    @kernel
    def look_up(i, out, x):
        out[i] = table[i]

    with pytest.raises(TypeError, match="kernel 'look_up' does not compile"):
        look_up(table)
