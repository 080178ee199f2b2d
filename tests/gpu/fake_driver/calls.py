"""What the CUDA back end asks of the driver. `test_cuda.py` runs this under the fake.

The fake also refuses, in every test, a call without a context, a wait for an event that was never
recorded, and an asynchronous copy of pageable memory.
"""

import ctypes
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import nvjitlink
from cuda.core import Stream
from numba import cuda

from chankit import Group
from chankit.gpu import Device, discovery, get_device, pool, transfer
from chankit.gpu.arguments import unwrap
from chankit.gpu.backends import cuda as backend
from chankit.gpu.backends import cuda_events, cuda_hand_written
from chankit.gpu.backends.cuda_driver import LEGACY_STREAM, CudaError, check, driver
from chankit.gpu.backends.interface import DLPACK_PINNED
from tests.gpu.fake_driver import emulation
from tests.gpu.fake_driver.controls import fail_next, named
from tests.gpu.fake_driver.emulation import library
from tests.gpu.kernels import held, scale, warm
from tests.gpu.test_cuda import shift
from tests.gpu.test_exchange import Foreign

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Grid size")]

BLOCKING = {"cuCtxSynchronize", "cuStreamSynchronize", "cuMemcpyHtoD", "cuMemcpyDtoH"}
CREATING = {"cuMemAlloc", "cuMemHostAlloc", "cuEventCreate", "cuStreamCreate", "cuModuleLoadData"}


def test_the_best_device_is_the_first_gpu(gpu):
    assert get_device() is gpu
    assert gpu.name == "cuda:0"


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [("fake_version", 12080, "driver is for CUDA 12"), ("fake_major", 7, "capability 7.0")],
)
def test_a_gpu_that_could_run_no_kernel_is_passed_over(monkeypatch, setting, value, reason):
    monkeypatch.setattr(discovery, "_devices", {})
    monkeypatch.setattr(ctypes.c_int.in_dll(library, setting), "value", value)
    with pytest.warns(RuntimeWarning, match=f"cuda:0 is present, but cannot be used.*{reason}"):
        assert get_device().name == "cpu"


def test_streams_do_not_block_events_sleep_and_transfers_are_pinned(fresh, logged):
    host = np.ones(100)
    with logged() as calls, fresh.stream() as stream:
        x = fresh.upload(host)
        x.to_host()
    assert named(calls, "cuStreamCreate") == [(1,)]
    assert set(named(calls, "cuEventCreate")) == {(3,)}
    assert set(named(calls, "cuMemHostAlloc")) == {(1024, 1)}
    [(target, staged, nbytes, handle)] = named(calls, "cuMemcpyHtoDAsync")
    assert (target, nbytes, handle) == (x._view.address, 800, stream.handle)
    assert staged != host.ctypes.data


def test_a_hand_over_is_a_record_and_then_a_wait_on_the_device(gpu, logged):
    warm(gpu)
    gpu.trim()
    one, two, out = gpu.stream(), gpu.stream(), gpu.empty(4)
    with logged() as calls:
        with one:
            x = gpu.upload(np.ones(4))
        with two:
            scale(x, 2.0, out=out)
    work = [call for call in calls if call[0] not in CREATING]
    assert [call[0] for call in work] == [
        "cuMemcpyHtoDAsync",
        "cuEventRecord",
        "cuStreamWaitEvent",
        "cuLaunchKernel",
        "cuEventRecord",
    ]
    event = work[1][1]
    assert (work[1][2], work[2][1:], work[3][-1]) == (one.handle, (two.handle, event), two.handle)


def test_steady_state_creates_nothing_and_never_synchronises(gpu, logged):
    up, compute, down = (gpu.stream() for _ in range(3))

    def batches(count):
        for number in range(count):
            with up:
                x = gpu.upload(np.ones(1100 + number % 7 * 100))
            with compute:
                y = scale(x, 2.0)
            with down:
                assert y.to_host()[-1] == 2

    batches(520)  # A stream keeps a few events of its last 512 operations.
    with logged() as calls:
        batches(100)
    names = {call[0] for call in calls}
    assert len(named(calls, "cuLaunchKernel")) == 100
    assert not names & (BLOCKING | CREATING | {"cuMemFree", "cuMemFreeHost"})


def test_each_thread_gets_the_right_context_and_keeps_its_own(gpu):
    other = get_device("cuda:1")

    def work():
        before = int(check("", driver.cuCtxGetCurrent()))
        values = scale(gpu.upload(np.ones(4)).to(other), 2.0).to_host().tolist()
        return values, before == int(check("", driver.cuCtxGetCurrent()))

    def work_in_a_context():
        with gpu._backend:
            return work()

    with Group() as group:
        tasks = [group.go(work), group.go(work_in_a_context)]
    assert [task.result() for task in tasks] == [([2] * 4, True)] * 2


def test_a_copy_between_gpus_stays_off_the_host(fresh, logged):
    gpu, other = fresh, Device(backend.CudaBackend(1))
    with gpu.stream() as stream, held(stream), logged() as calls:
        there = gpu.upload(np.arange(3)).to(other)
        there.to(gpu)
    streams = [call[-1] for call in named(calls, "cuMemcpyAsync")]
    assert streams == [other.current_stream().handle, stream.handle]
    assert sorted(named(calls, "cuCtxEnablePeerAccess")) == [(0, 1), (1, 0)]
    assert not named(calls, "cuMemcpyDtoHAsync")
    assert there.to_host().tolist() == [0, 1, 2]


@pytest.mark.parametrize(("size", "blocks"), [(1, 1), (256, 1), (257, 2), (3 << 20, 3 << 12)])
def test_the_grid_has_a_thread_for_each_element(gpu, size, blocks):
    scale(gpu.empty(size), 2.0)
    assert emulation.last_launch[:2] == ((blocks, 1, 1), (256, 1, 1))


def test_launch_parameters_are_numbas_byte_for_byte(gpu):
    pair = (np.int16(-3), gpu.zeros((2, 3, 4), "float32"))
    args = (gpu.zeros(2, "complex128"), True, np.uint8(200), np.float32(0.5), pair, 1 << 40)
    args += (np.complex64(2j), 1j, gpu.zeros(()), 0.25)

    @cuda.jit
    def takes(args):
        pass

    gpu.launch(takes, (2, 3), 4, args).wait()
    ours = emulation.last_launch
    with gpu._backend:
        takes[(2, 3), 4](cuda_hand_written._for_numba(unwrap(args, ["arg"] * len(args), [], [])))
    assert emulation.last_launch is not ours
    assert emulation.last_launch == ours
    assert next(iter(takes.inspect_asm().values())).count(".param .") == len(ours.parameters)


@pytest.mark.parametrize(
    "call",
    [
        "cuStreamCreate",
        "cuMemAlloc",
        "cuMemHostAlloc",
        "cuMemcpyHtoDAsync",
        "cuEventCreate",
        "cuEventRecord",
        "cuStreamWaitEvent",
        "cuMemsetD8Async",
        "cuMemcpyAsync",
        "cuMemcpyDtoHAsync",
        "cuMemFree",
        "cuMemFreeHost",
        "cuEventDestroy",
    ],
)
def test_every_return_code_is_checked(fresh, call):
    def use():
        with fresh.stream():
            x = fresh.upload(np.ones(4))
        fresh.zeros(4)
        assert x.copy().to_host().sum() == 4
        del x
        fresh.trim()

    fail_next(call, 1)
    with pytest.raises(CudaError, match=f"{call} failed with CUDA_ERROR_INVALID_VALUE"):
        use()
    use()


def test_a_refused_launch_raises_at_the_call(gpu):
    warm(gpu)
    fail_next("cuLaunchKernel", 701)
    with pytest.raises(CudaError, match="OUT_OF_RESOURCES"):
        scale(gpu.zeros(4), 2.0)


def test_a_fault_reaches_pollers_sleepers_and_synchronize(fresh):
    fault = ctypes.c_int.in_dll(library, "fake_fault")
    try:
        with fresh.stream() as stream:
            fault.value = 700
            with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"), held(stream):
                sleeper = threading.Event()
                slept_on = fresh.zeros(4).ready
                slept_on._marker.then(sleeper.set)
            assert sleeper.wait(30)
            for wait in (slept_on.wait, fresh.zeros(4).to_host):
                with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
                    wait()
            fresh.zeros(4)
            with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
                fresh.synchronize()
    finally:
        fault.value = 0


def test_out_of_memory_frees_the_cache_and_retries(fresh, logged):
    fresh.empty(600 << 20, "uint8")
    fresh.cache_limit = 1 << 30
    with logged() as calls:
        kept = fresh.empty(700 << 20, "uint8")
    assert [call[0] for call in calls] == ["cuMemAlloc", "cuMemFree", "cuMemAlloc"]
    with pytest.raises(MemoryError, match="734,003,200 in use"):
        fresh.empty(700 << 20, "uint8")
    del kept
    fresh.trim()


def test_spare_events_are_capped(fresh, monkeypatch):
    monkeypatch.setattr(cuda_events, "SPARE_EVENTS", 8)
    stream = fresh.current_stream()
    [stream.record() for _ in range(50)]
    stream.record()
    assert len(fresh._backend.events._spares[False]) == 8


def test_the_cuda_array_interface_is_given_only_for_finished_work(gpu):
    with gpu.stream() as producer, held(producer):
        x = gpu.upload(np.ones((2, 3), "float32"))
        with pytest.raises(TimeoutError), Group(timeout=0.01):
            x.__cuda_array_interface__  # noqa: B018
        assert gpu.upload_batch([x]) == [x]
    interface = gpu.upload(np.full(3, 7, "uint8")).read_only().__cuda_array_interface__
    address, read_only = interface["data"]
    assert ctypes.string_at(address, 3) == b"\7\7\7"  # As PyTorch would, with no wait of its own.
    assert (interface["stream"], read_only) == (None, True)
    assert cuda.as_cuda_array(x).copy_to_host().tolist() == [[1] * 3] * 2


@pytest.mark.parametrize(("given", "waiting"), [(None, [1]), (1, [1]), (2, [2]), (-1, [])])
def test_dlpack_makes_the_consumers_stream_wait(gpu, logged, given, waiting):
    with gpu.stream() as producer, held(producer), logged() as calls:
        x = gpu.zeros(4)
        x.__dlpack__(stream=given)
    consumers = [call[0] for call in named(calls, "cuStreamWaitEvent")]
    assert [handle for handle in consumers if handle != producer.handle] == waiting
    assert x.__dlpack_device__() == (2, 0)
    with pytest.raises(BufferError):
        x.__dlpack__(stream=0)


def test_exported_memory_is_not_reused_while_a_consumers_stream_may_read_it(fresh):
    theirs = Device(backend.CudaBackend(0))  # Stands for another library.
    x, addresses = fresh.upload(np.ones(4)), set()
    with theirs.stream() as stream, held(stream):
        copied = theirs.empty(4)
        address = x.__cuda_array_interface__["data"][0]
        x.ready.wait()
        with theirs._backend:
            check("", driver.cuMemcpyAsync(copied._view.address, address, 32, stream.handle))
        del x
        for _ in range(3 * pool.BUSY_BLOCKS):  # Exports make the pool fence.
            (last := fresh.zeros(4)).__dlpack__(stream=-1)
            addresses.add(last._view.address)
    assert address in addresses
    fresh.synchronize()
    stream.record().wait()
    assert copied.to_host().tolist() == [1] * 4


def test_a_stream_synchronises_with_what_another_library_queued_on_it(gpu):
    x, host = gpu.upload(np.ones(4)), gpu.pinned(4)
    x.ready.wait()
    host[:] = 0
    with gpu.stream() as stream, gpu._backend:
        check("", driver.cuMemcpyDtoHAsync(host.ctypes.data, x._view.address, 32, stream.handle))
    stream.synchronize()
    assert host.tolist() == [1] * 4


def test_a_foreign_array_is_wrapped_after_its_stream_and_kept_until_read(gpu, fresh):
    with fresh.stream() as producer, held(producer):
        x = fresh.upload(np.arange(6.0))
        interface = x._view.interface() | {"stream": producer.handle}
        described = SimpleNamespace(__cuda_array_interface__=interface, keep=x)
        wrapped = gpu.asarray(described)
        assert wrapped._view.address == x._view.address
        with gpu.stream():
            copied = wrapped.copy()
        del x, described, wrapped
        gpu.stats()
        assert fresh.stats().bytes_in_use == 48
        assert not copied.ready.done()
    assert copied.to_host().tolist() == [0, 1, 2, 3, 4, 5]
    gpu.stats()
    assert fresh.stats().bytes_in_use == 0


def test_a_foreign_array_must_be_contiguous_and_on_the_device(gpu):
    x = gpu.zeros((2, 3))
    strided = x.__cuda_array_interface__ | {"strides": (8, 16)}
    with pytest.raises(ValueError, match="not C-contiguous"):
        gpu.asarray(SimpleNamespace(__cuda_array_interface__=strided))
    for elsewhere in ("cuda:1", "cpu"):
        with pytest.raises(ValueError, match=f"not on {elsewhere}"):
            get_device(elsewhere).asarray(Foreign(x))


@pytest.mark.parametrize(
    ("typestr", "error", "reason"),
    [(">f8", ValueError, "byte order"), ("|O", TypeError, "Python objects")],
)
def test_a_foreign_array_must_hold_what_a_device_can(gpu, typestr, error, reason):
    x = gpu.zeros(4)
    interface = x.__cuda_array_interface__ | {"typestr": typestr, "descr": [("", typestr)]}
    with pytest.raises(error, match=reason):
        gpu.asarray(SimpleNamespace(__cuda_array_interface__=interface))


def test_a_numba_array_is_wrapped_after_the_legacy_stream(gpu, logged):
    with gpu._backend:
        arrays = [cuda.device_array(4), cuda.device_array(4, stream=cuda.default_stream())]
        refused = cuda.device_array(4, stream=Stream.from_handle(gpu.current_stream().handle))
    for array in arrays:
        with logged() as calls:
            gpu.asarray(array)
        event, stream = named(calls, "cuEventRecord")[0]
        assert stream == LEGACY_STREAM
        assert named(calls, "cuStreamWaitEvent") == [(gpu.current_stream().handle, event)]
        assert not {call[0] for call in calls} & BLOCKING
    with pytest.raises(TypeError, match=r"cuda\.core's; use its own"):
        gpu.asarray(refused)


def test_a_tensor_that_pytorch_has_pinned_is_not_staged_again(fresh, logged):
    host = fresh.pinned(transfer.IN_PLACE_FROM_BYTES, "uint8")
    host[:] = 3
    tensor = Foreign(host)
    tensor.__dlpack_device__ = lambda: (DLPACK_PINNED, 0)
    with logged() as calls:
        [x] = fresh.upload_batch([tensor])
    host[:] = 0
    assert [call[1] for call in named(calls, "cuMemcpyHtoDAsync")] == [host.ctypes.data]
    assert (x.to_host() == 3).all()


def test_an_array_that_is_already_pinned_is_not_staged_again(fresh, logged):
    host = fresh.pinned(transfer.IN_PLACE_FROM_BYTES, "uint8")
    host[:] = 3
    with logged() as calls:
        [x] = fresh.upload_batch([host])
    host[:] = 0
    assert [call[1] for call in named(calls, "cuMemcpyHtoDAsync")] == [host.ctypes.data]
    assert (x.to_host() == 3).all()


def test_a_tensor_is_asked_for_its_memory_so_that_its_own_checks_run(gpu):
    def refuse(self, **options):
        raise BufferError("its own refusal")

    # cuda.core knows a tensor by its type's module, and would then read it directly.
    methods = {"__dlpack__": refuse, "__dlpack_device__": lambda self: (2, 0), "data_ptr": None}
    with pytest.raises(BufferError, match="its own refusal"):
        gpu.asarray(type("Tensor", (), methods | {"__module__": "torch"})())


@pytest.mark.parametrize("signature", [None, "void(float64[:], float64[:], float64)"])
def test_a_hand_written_launch_neither_blocks_nor_keeps_its_stream(gpu, logged, signature):
    by_hand = cuda.jit(signature)(shift.py_func)  # Numba itself launches the second.
    x, out, stream = gpu.zeros(4), gpu.empty(4), gpu.stream()
    gpu.launch(by_hand, 1, 4, out, x, 0.0).wait()
    configurations = by_hand.configure.cache_info().currsize
    with stream, held(stream), logged() as calls:
        gpu.launch(by_hand, 1, 4, out, gpu.upload(np.ones(4)), 2.0)
    assert [call[-1] for call in named(calls, "cuLaunchKernel")] == [stream.handle]
    assert not {call[0] for call in calls} & BLOCKING
    assert by_hand.configure.cache_info().currsize == configurations
    assert out.to_host().tolist() == [3] * 4


@pytest.mark.parametrize(
    ("installed", "remedy"),
    [(2, r"pip install 'chankit\[cuda\]'"), (3, "cuda-core 1, cuda-bindings 1 do not import")],
)
def test_packages_that_do_not_import_are_named_with_a_remedy(monkeypatch, installed, remedy):
    versions = dict.fromkeys(discovery.CUDA_PACKAGES[:installed], "1")
    monkeypatch.setattr(discovery, "_devices", {})
    monkeypatch.setattr(discovery, "installed_versions", lambda packages: versions)
    monkeypatch.setitem(sys.modules, backend.__name__, None)
    with pytest.raises(RuntimeError, match=remedy):
        get_device("cuda")


def test_a_linker_too_old_for_a_hand_written_kernel_is_named_with_a_remedy(gpu, monkeypatch):
    def refuse(signature):  # As nvJitLink 13.0 refuses what NVVM 13.5 makes.
        raise nvjitlink.nvJitLinkError(nvjitlink.Result.ERROR_OUTDATED_LIBRARY)

    by_hand = cuda.jit(shift.py_func)
    monkeypatch.setattr(by_hand, "compile", refuse)
    with pytest.raises(nvjitlink.nvJitLinkError, match="pip install 'nvidia-nvvm=="):
        gpu.launch(by_hand, 1, 4, gpu.zeros(4), gpu.zeros(4), 1.0)
