"""The code that kernels become on CUDA: its instructions, its grid and its linking."""

import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.core.errors import NumbaError

from benchmarks import without_gpu as measured
from chankit.gpu import get_device, kernel
from chankit.gpu.backends import cuda_grid
from chankit.gpu.backends.cuda_linking import to_cubin
from tests.gpu.kernels import scale
from tests.gpu.without_gpu import SM_90, build_for_sm_90, indices_by_thread, run_as_cuda


def test_kernels_are_short_never_divide_and_store_side_by_side():
    rows = list(measured.instructions())
    assert len(rows) == 7
    assert [row for row in rows if row.value > row.at_most] == []


@kernel
def divide(i, out, x):
    out[i] = i // x[i]


def test_a_division_would_be_seen():
    assert measured.divisions(measured.ours(divide, np.ones(2, "int64")))


@pytest.mark.parametrize("most_threads", [1 << 31, 13, 3])
@pytest.mark.parametrize("shape", [(), (17,), (3, 1, 5), (2, 3, 2, 2), (2, 0)])
def test_threads_take_the_elements_in_order_however_they_are_cut(monkeypatch, shape, most_threads):
    monkeypatch.setattr(cuda_grid, "MOST_THREADS", most_threads)
    expected = list(range(*shape) if len(shape) == 1 else np.ndindex(shape))
    assert indices_by_thread(shape) == expected
    assert all(piece.threads <= most_threads for piece in cuda_grid.pieces(shape))


@given(st.integers(1, 1 << 31) | st.integers(0, 30).map(lambda bits: (1 << bits) + 1))
def test_multiplying_divides_exactly_up_to_the_last_thread(length):
    _, multiplier, shift = cuda_grid.divisor(length)
    assert multiplier < 1 << 32
    last_row = (1 << 31) // length * length
    for thread in (0, length - 1, last_row - 1, min(last_row, (1 << 31) - 1), (1 << 31) - 1):
        assert thread * multiplier >> shift == thread // length


def test_ptx_that_is_stamped_newer_than_the_linker_still_links():
    program = build_for_sm_90(scale, np.ones(2), 2.0)
    newer = re.sub(r"(?m)^\.version .*", ".version 99.0", program.ptx)
    assert measured.disassemble(to_cubin(newer, SM_90)) == measured.disassemble(program.cubin)
    with pytest.raises(NumbaError, match=r"older than nvidia-nvvm; run `pip install"):
        to_cubin(newer.replace("ret;", "unheard_of;"), SM_90)


@kernel
def floored(i, out, x):
    out[i] = x[math.floor(x[i])]


@kernel
def floored_portably(i, out, x):
    out[i] = max(x[int(math.floor(x[i]))], x[0])  # noqa: RUF046


def test_floor_and_max_differ_as_the_manual_says():
    cpu, x = get_device("cpu"), np.array([1.5, 0.5], "float32")
    assert floored(cpu.upload(x)).to_host().tolist() == [0.5, 1.5]
    with pytest.raises(TypeError, match=r"put int\(\) around it"):
        run_as_cuda(floored, x)
    assert "max.f32" in build_for_sm_90(floored_portably, x).ptx  # It passes over a NaN.

    @kernel
    def larger(i, out, x, y):
        out[i] = max(x[i], y[i])

    pair = cpu.upload_batch([np.array([np.nan, 1]), np.array([1, np.nan])])
    np.testing.assert_array_equal(larger(*pair).to_host(), [np.nan, 1])


def test_float16_is_converted_by_the_hardware():
    code = build_for_sm_90(scale, np.ones(2, "float16"), np.float32(2)).ptx
    assert "cvt.f32.f16" in code
    assert "cvt.rn.f16.f32" in code
    assert "f64" not in code
