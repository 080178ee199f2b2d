"""Bad indices on the plain CPU device. Each is far out of range, so one that is missed crashes."""

import operator

import numpy as np
import pytest
from numba import njit
from numba.extending import register_jitable

from chankit.gpu import get_device, kernel
from tests.gpu.kernels import histogram
from tests.gpu.test_kernels import sums

FAR = 1 << 40

cpu = get_device("cpu")
TABLE = np.array([10.0, 20.0, 30.0])


@njit
def at(array, index, offset=0):
    return array[index + offset]


@register_jitable
def look_up(array, index):
    return at(array, index=index)


@njit
def follow(array, index, steps):
    if steps == 0:
        return array[index]
    return follow(array, index, steps - 1)


@njit
def put(array, index, value):
    array[index] = value


def directly(i, out, x, places):
    out[i] = x[int(float(places[i]))]


def through_helpers(i, out, x, places):
    out[i] = look_up(x, at(places, i))


def through_recursion(i, out, x, places):
    out[i] = follow(x, places[i], 2)


def in_a_global(i, out, x, places):
    for position, place in enumerate(places):
        if position == i:
            out[i] = TABLE[place]


def zipped_with_rows(i, out, x, places):
    for _, (place, row) in enumerate(zip(places[i : i + 1], x.reshape(1, -1))):  # noqa: B905
        out[i] = row[place]


def by_operator(i, out, x, places):
    out[i] = operator.getitem(x, places[i])


@pytest.mark.parametrize(
    "function",
    [directly, through_helpers, through_recursion, in_a_global, zipped_with_rows, by_operator],
)
def test_an_index_from_an_arrays_values_is_checked(function):
    gather, x = kernel(function), cpu.upload(TABLE)
    assert gather(x, cpu.upload(np.array([2, -3, -1]))).to_host().tolist() == [30, 10, 30]
    for bad in (3, -4, FAR, -FAR):
        result = gather(x, cpu.upload(np.array([0, bad, 0])))
        with pytest.raises(IndexError) as caught:
            result.to_host()
        assert function.__name__ in caught.value.__notes__[0]


def test_an_index_from_a_range_of_values_is_checked():
    with pytest.raises(IndexError):
        sums(cpu.upload(np.arange(5)), cpu.upload(np.array([0, 2, FAR]))).to_host()


@kernel
def sum_while(i, out, x, lengths):
    total, k = 0.0, 0
    while k < lengths[i]:
        total += x[k]
        k += 1
    out[i] = total


@kernel
def sum_until(i, out, x, lengths):
    total, k = 0.0, 0
    while True:
        total += x[k]
        if k + 1 == lengths[i]:
            break
        k += 1
    out[i] = total


@pytest.mark.parametrize("summing", [sum_while, sum_until])
def test_a_counter_that_values_bound_is_checked(summing):
    x = cpu.upload(TABLE)
    assert summing(x, cpu.upload(np.array([1, 2, 3]))).to_host().tolist() == [10, 30, 60]
    with pytest.raises(IndexError):
        summing(x, cpu.upload(np.array([1, FAR, 3]))).to_host()


@kernel
def shifted(i, out, x, way, shift):
    row, column = i
    if way == 0:
        out[row, column + shift] = x[i]
    elif way == 1:
        out[row + shift, column] += x[i]
    elif way == 2:
        put(out[row], column + shift, x[i])
    elif way == 3:
        out.flat[row + shift] = x[i]
    else:
        operator.setitem(out, (row, column + shift), x[i])


@pytest.mark.parametrize("way", range(5))
def test_every_write_is_checked(way):
    x = cpu.upload(np.ones((3, 40)))
    assert shifted(x, way, 0, out=cpu.zeros(x.shape)).to_host().sum() == (3 if way == 3 else 120)
    for shift in (118 if way == 3 else 1, FAR, -FAR):
        with pytest.raises(IndexError):
            shifted(x, way, shift).to_host()


@pytest.mark.parametrize(("dtype", "bad"), [("uint16", 65535), ("uint64", (1 << 64) - 1)])
def test_a_histogram_refuses_a_value_that_has_no_bin(dtype, bad):
    with pytest.raises(IndexError):
        histogram(cpu.upload(np.array([[1, bad]], dtype))).to_host()
    assert histogram(cpu.upload(np.array([[1, 255]], dtype))).to_host().sum() == 2


@njit(boundscheck=True)
def careful_copy(target, source, index):
    target[0] = source[index]


def test_a_helper_keeps_the_checks_that_it_asked_for():
    @kernel
    def far(i, out, x):
        careful_copy(out, x, FAR)

    with pytest.raises(IndexError):
        far(cpu.zeros(1)).to_host()
