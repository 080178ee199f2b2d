"""Arrays that pass to and from other libraries, while the work on them is unfinished."""

import importlib
import importlib.util
from types import SimpleNamespace
from typing import Any

import numpy as np

from chankit._core.arrays import bfloat16
from chankit._selfcheck.material import delay, number_of, numbers, on_gpu, tripled, unfinished
from chankit._selfcheck.peers import Plain, with_numba
from chankit._selfcheck.verdicts import Skipped, expect
from chankit.gpu import Device
from chankit.gpu.pool import BUSY_BLOCKS
from chankit.pipeline import Pipeline
from chankit.tasks import go

_ENOUGH_TO_REUSE = 4 * BUSY_BLOCKS


def dlpack(device: Device) -> None:
    host = numbers(10_000)
    x = unfinished(device, host)
    foreign = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    with device.stream():
        expect("an array that came back through DLPack", device.asarray(foreign), host)
    expect("np.from_dlpack", np.from_dlpack(unfinished(device, host), device="cpu"), host)


def numba(device: Device) -> None:
    cuda, host = _gpu_library(device, "numba.cuda"), numbers(10_000)

    def work(plain: Plain) -> None:
        view = cuda.as_cuda_array(unfinished(device, host))
        expect("cuda.as_cuda_array", view.copy_to_host(), host)
        expect("a wrapped Numba array", device.asarray(plain.to_device(2 * host)), 2 * host)
        device.trim()  # It lets go of that array.

    with_numba(device, work)


def exported_memory_outlasts_its_readers(device: Device) -> None:
    cuda, host = _gpu_library(device, "numba.cuda"), numbers(3000)

    def work(plain: Plain) -> None:
        x, theirs = device.upload(host), device.stream()
        view = cuda.from_cuda_array_interface(x.__cuda_array_interface__)
        copied = plain.to_device(np.zeros_like(host))
        with theirs:
            delay(device)
        copied.copy_to_device(view, cuda.external_stream(theirs.handle))
        del x
        for _ in range(_ENOUGH_TO_REUSE):
            cuda.as_cuda_array(device.zeros(host.shape, host.dtype))
        theirs.synchronize()
        expect("Numba's copy of an array that was then dropped", copied.copy_to_host(), host)

    with_numba(device, work)


def pytorch(device: Device) -> None:
    torch, hosts = _torch(device), numbers((4, 10_000))
    place = device.name if on_gpu(device) else "cpu"
    expect("torch.from_dlpack", torch.from_dlpack(unfinished(device, hosts[0])).cpu(), hosts[0])
    tensor = torch.as_tensor(unfinished(device, hosts[1]), device=place)
    expect("torch.as_tensor", tensor.cpu(), hosts[1])
    tensor = torch.tensor(hosts[2], device=place)
    expect("a wrapped tensor", tripled(device.asarray(tensor + 1)), 3 * (hosts[2] + 1))
    expect("a bfloat16 tensor", device.asarray(tensor.bfloat16()), hosts[2].astype(bfloat16()))
    batches = numbers((_ENOUGH_TO_REUSE, 10_000))
    results = [each + 1 for each in Pipeline(batches).to(device).map(tripled).to_torch()]
    expect("a pipeline's tensors", torch.stack(results).cpu(), 3 * batches + 1)


def beside_a_graph_capture(device: Device) -> None:
    _gpu_library(device, "torch")
    torch, hosts = _torch(device), numbers((_ENOUGH_TO_REUSE, 10_000))

    def work() -> list[Any]:
        results = []
        for host in hosts:
            result = tripled(unfinished(device, host))
            torch.from_dlpack(result)
            results.append(result.to_host())
        return results

    with torch.cuda.device(number_of(device)):
        tensor, graph = torch.tensor(hosts[0], device=device.name), torch.cuda.CUDAGraph()
        tensor.mul(2)  # PyTorch loads a kernel at its first use, which is best not captured.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            doubled = tensor.mul(2)
            results = go(work).result()
        graph.replay()
        expect("work during a capture", results, 3 * hosts)
        expect("the captured graph's result", doubled.cpu(), 2 * hosts[0])


def cupy(device: Device) -> None:
    cupy, hosts = _gpu_library(device, "cupy"), numbers((3, 10_000))
    with cupy.cuda.Device(number_of(device)):
        expect("cupy.from_dlpack", cupy.from_dlpack(unfinished(device, hosts[0])).get(), hosts[0])
        expect("cupy.asarray", cupy.asarray(unfinished(device, hosts[1])).get(), hosts[1])
        expect("a wrapped CuPy array", device.asarray(cupy.asarray(hosts[2])), hosts[2])


def _library(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        raise Skipped(f"{name} is not installed")
    return importlib.import_module(name)


def _gpu_library(device: Device, name: str) -> Any:
    if not on_gpu(device):
        raise Skipped("it needs a GPU")
    return _library(name)


def _torch(device: Device) -> Any:
    torch = _library("torch")
    if on_gpu(device) and not torch.cuda.is_available():
        raise Skipped("this PyTorch has no CUDA")
    return torch


CHECKS = (
    dlpack,
    numba,
    exported_memory_outlasts_its_readers,
    pytorch,
    beside_a_graph_capture,
    cupy,
)
