"""An `out` that shares memory with an input gives what NumPy would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.gpu import blur
from chankit.gpu import kernel
from chankit.gpu.analysis import indexing
from tests.gpu.kernels import add, scale
from tests.gpu.test_exchange import Foreign


@kernel
def total_by_steps(i, out, x, y):
    out[i] = x[i]
    out[i] += y[i]


def bytes_copied(device, call):
    """What `call` needs beyond the arrays that it is given. The pool keeps that afterwards."""
    device.trim()
    before = device.stats().bytes_reserved
    call().ready.wait()
    return device.stats().bytes_reserved - before


@pytest.mark.parametrize("lent", [False, True])
@pytest.mark.parametrize(("source", "target"), [np.s_[:-1, 1:], np.s_[1:, :-1], np.s_[:9, 8:17]])
def test_a_shifted_view_is_read_before_it_is_written(device, source, target, lent):
    expected = np.arange(5000.0)
    x = device.upload(expected)
    scale(x[source], 2.0, out=device.empty(x[source].shape))  # The next call finds a plan.
    scale(device.asarray(Foreign(x[source])) if lent else x[source], 2.0, out=x[target])
    expected[target] = 2 * expected[source]
    assert_array_equal(x.to_host(), expected)


@pytest.mark.parametrize("lent", [False, True])
def test_a_device_is_never_asked_for_a_copy_that_overlaps(device, lent):
    x = device.upload(np.arange(4.0))
    source = device.asarray(Foreign(x[:-1])) if lent else x[:-1]
    with device.stream(traced=True) as stream:
        x[1:].copy_from(source)
    stream.synchronize()
    assert [span.name for span in stream.spans()] == ["copy", "copy"]
    assert x.to_host().tolist() == [0, 0, 1, 2]


def test_a_stencil_can_write_over_its_input(device):
    x = device.upload(np.random.default_rng(0).random((30, 40), "float32"))
    expected = blur(x, out=device.empty(x.shape, x.dtype)).to_host()
    assert blur(x, out=x) is x
    assert_allclose(x.to_host(), expected)


def test_an_input_that_is_read_after_a_write_keeps_its_value(device):
    x, y = device.upload(np.ones(4)), device.upload(np.full(4, 10.0))
    assert total_by_steps(x, y, out=y).to_host().tolist() == [11] * 4


def test_only_what_could_change_is_copied_and_only_once(checked):
    whole = checked.zeros(2048)
    x, y, shifted = whole[:1024], whole[1024:], whole[1:1025]
    assert bytes_copied(checked, lambda: total_by_steps(x, x, out=y)) == 0
    assert bytes_copied(checked, lambda: scale(x, 2.0, out=x)) == 0  # It is inplace.
    assert bytes_copied(checked, lambda: add(x, y, out=x)) == 0  # Its code shows that it is.
    assert bytes_copied(checked, lambda: total_by_steps(x, y, out=y)) == y.nbytes
    assert bytes_copied(checked, lambda: total_by_steps(y, y, out=y)) == y.nbytes
    assert bytes_copied(checked, lambda: scale(shifted, 2.0, out=x)) == x.nbytes


def test_a_copy_and_its_kernel_are_one_step_that_no_other_write_can_enter(checked):
    x = checked.zeros(4)
    with checked.stream(traced=True) as stream:
        total_by_steps(x, x, out=x).ready.wait()
    assert [span.name for span in stream.spans()] == ["total_by_steps"]


def branches(i, out, x):
    if x[i] > 0:
        out[i] = x[i]
    else:
        out[i] = -x[i]


def loops(i, out, x):
    for _ in range(2):
        out[i] = x[i] + 1


def swaps(i, out, x, y):
    first, second = out
    first[i] = y[i]
    second[i] = x[i]


def neighbours(i, out, x):
    out[i] = x[i] + x[0]


def chooses(i, out, x, y):
    z = x if y[i] else y
    out[i] = z[0] + x[i]


def reverses(i, out, x):
    if x[i]:
        x = x[::-1]
    out[i] = x[i]


def counts(i, out, x):
    out[i] = x[i] + i


@pytest.mark.parametrize(
    ("function", "elementwise", "reads_first"),
    [
        (branches, True, True),
        (loops, True, False),
        (swaps, True, False),
        *[(each, False, True) for each in (neighbours, chooses, reverses, counts)],
    ],
)
def test_what_the_code_shows(function, elementwise, reads_first):
    found = indexing(function)
    assert (found.elementwise is not None, found.reads_first) == (elementwise, reads_first)


@kernel
def minus_first(i, out, x, y):
    out[i] = x[i] - y[0]


def test_an_input_that_is_not_indexed_by_i_is_copied(checked):
    x = checked.upload(np.arange(1.0, 5.0))
    assert minus_first(x, x[:], out=x).to_host().tolist() == [0, 1, 2, 3]
