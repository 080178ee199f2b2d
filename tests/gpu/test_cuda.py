"""The CUDA back end, as far as a machine without a GPU can show."""

import re
import subprocess
import sys

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

from chankit.gpu import discovery, get_device, kernel
from tests.gpu import fake_driver
from tests.gpu.conftest import real_gpu
from tests.gpu.kernels import histogram, scale
from tests.gpu.test_kernels import slope, slope_in_numpy, sums, total
from tests.gpu.without_gpu import last_ptx, run_as_cuda
from tests.support import ROOT

SUITE = sorted(map(str, (ROOT / "tests/gpu").glob("test_*.py")))
ONLY_ON_FAKE = [f"tests/gpu/fake_driver/{name}.py" for name in ("calls", "captures", "selfcheck")]

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the fake driver is for Linux")


@pytest.fixture(scope="module")
def run_on_fake(tmp_path_factory):
    environment = fake_driver.build(tmp_path_factory.mktemp("driver"))

    def run(*args, **variables):
        command = [sys.executable, *args]
        finished = subprocess.run(
            command, env=environment | variables, cwd=ROOT, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stdout + finished.stderr
        return finished

    return run


@needs_linux
@pytest.mark.timeout(300)
def test_the_device_suite_and_the_drivers_rules_hold_on_the_fake_driver(run_on_fake):
    options = ["-q", "-m", "cuda and not heavy", "-p", "tests.gpu.fake_driver.plugin"]
    options += ["-p", "no:cacheprovider", "-Werror::pytest.PytestUnraisableExceptionWarning"]
    finished = run_on_fake("-m", "pytest", *options, *ONLY_ON_FAKE, *SUITE)
    summary = finished.stdout.splitlines()[-1]
    assert "skipped" not in summary
    assert int(re.search(r"(\d+) passed", summary)[1]) > 80


@needs_linux
def test_the_gpu_benchmarks_run_to_their_end_on_the_fake_driver(run_on_fake):
    source = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["optree", "tqdm", "tabulate", "graphviz"]))
        import tests.gpu.fake_driver.emulation
        from benchmarks import gpu, harness
        rows = [*gpu.overlap(nbytes=256, batches=2), *gpu.launches(count=2, rounds=1)]
        print(harness.table(rows))
    """
    assert run_on_fake("-c", source).stdout.count("cuda:0") == 4


@needs_linux
@pytest.mark.parametrize(
    ("init", "hidden", "warning"),
    [("100", "nothing", None), ("803", "nothing", "did not start"), ("0", "cuda", "pip install")],
)
def test_only_a_missing_gpu_is_passed_over_in_silence(run_on_fake, init, hidden, warning):
    source = f"import sys; sys.modules[{hidden!r}] = None; import chankit.gpu as gpu"
    finished = run_on_fake("-c", source + "; print(gpu.get_device())", FAKE_CUDA_INIT=init)
    assert finished.stdout == "cpu\n"
    assert (warning in finished.stderr) if warning else not finished.stderr


def test_there_is_one_device_for_each_name():
    assert get_device("cpu") is get_device("cpu:0") is get_device(get_device("cpu"))
    assert get_device("cpu:1") is not get_device("cpu")
    assert get_device() is get_device(get_device().name)


@pytest.mark.parametrize("name", ["gpu", "", "cuda:", "cuda:-1", "CPU", "cpu:1.5", 0])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match="name must be"):
        get_device(name)


def test_asking_for_a_missing_gpu_says_why(monkeypatch):
    with pytest.raises(RuntimeError, match="driver"):
        get_device("cuda:99")
    monkeypatch.setattr(discovery, "_count_gpus", lambda: 2)
    with pytest.raises(RuntimeError, match="no cuda:99: the NVIDIA driver shows 2 GPUs"):
        get_device("cuda:99")


@pytest.mark.parametrize("shape", [(), (20,), (2, 3, 4)])
def test_the_cuda_loop_visits_each_element_once(shape):
    x = np.arange(np.prod(shape) or 1, dtype=float).reshape(shape)
    assert_array_equal(run_as_cuda(scale, x, 2.0), 2 * x)
    assert "st.global" in last_ptx(scale)


def test_helpers_are_inlined_for_sm_90_and_give_the_right_values():
    image = np.random.default_rng(0).random((4, 5), "float32")
    assert_allclose(run_as_cuda(slope, image)[0], slope_in_numpy(image), atol=1e-6)
    assert not re.search(r"\bcall\b", last_ptx(slope))
    assert run_as_cuda(sums, np.arange(5), np.array([0, 2, 5])).tolist() == [1, 9]


def test_atomic_add_is_an_atomic_instruction():
    assert run_as_cuda(histogram, np.array([1, 1, 3], "uint8"))[:4].tolist() == [0, 2, 0, 1]
    assert run_as_cuda(total, np.ones(9)) == 9
    assert re.search(r"(atom|red)\.global\.add\.u64", last_ptx(histogram))
    assert re.search(r"(atom|red)\.global\.add\.f64", last_ptx(total))


@kernel
def numpy_root(i, out, x):
    out[i] = np.sqrt(x[i])


@kernel
def reshaped(i, out, x):
    out[i] = x.reshape(x.size // 2, 2)[0, 0]


@pytest.mark.parametrize("cpu_only", [numpy_root, reshaped])
def test_what_cuda_cannot_compile_is_a_type_error_that_names_the_kernel(cpu_only):
    with pytest.raises(TypeError, match=f"kernel '{cpu_only.__name__}' does not compile"):
        run_as_cuda(cpu_only, np.ones(4))


@cuda.jit
def shift(out, x, amount):
    out[cuda.grid(1)] = x[cuda.grid(1)] + amount


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Grid size")
def test_a_hand_written_kernel_runs_in_order_with_the_rest():
    device = real_gpu()
    x, out = scale(device.upload(np.arange(8.0)), 2.0), device.zeros(8)
    with device.stream():
        device.launch(shift, 2, 4, out, x, 1.0, writes=out)
    assert scale(out, 1.0).to_host().tolist() == [1, 3, 5, 7, 9, 11, 13, 15]
    for error, words, args, writes in [
        (TypeError, r"args\[1\] is a host array", (out, np.ones(8), 1.0), None),
        (ValueError, "array on cpu", (out, get_device("cpu").zeros(8), 1.0), None),
        (ValueError, "not an array among args", (out, out, 1.0), x),
        (ValueError, "read-only", (out, x, 1.0), [out.read_only()]),
    ]:
        with pytest.raises(error, match=words):
            device.launch(shift, 2, 4, *args, writes=writes)
    with pytest.raises(TypeError, match=r"@cuda\.jit"):
        device.launch(scale, 2, 4, out, x, 1.0)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Grid size")
def test_a_hand_written_kernel_is_compiled_once_and_outside_the_devices_lock():
    device = real_gpu()
    table, out = device.zeros(1), device.zeros(8)

    @cuda.jit
    def measure(out):
        if len(out) < 0:
            out[0] = table[0]  # To type this, Numba asks `table` to export itself.

    device.launch(measure, [2], [4], out).wait()
    assert len(measure.overloads) == 1

    fixed = cuda.jit("void(float64[:], float64[:], float64)")(shift.py_func)
    device.launch(fixed, 2, 4, out, device.zeros(8), 3)
    assert out.to_host().tolist() == [3] * 8
