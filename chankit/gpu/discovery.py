"""`get_device`: finding devices by name, and choosing the best."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterable
from typing import Any, Protocol

from chankit.gpu.backends.cpu import CpuBackend
from chankit.gpu.backends.interface import Backend
from chankit.gpu.device import Device

CUDA_PACKAGES = ("numba-cuda", "cuda-core", "cuda-bindings")

_NAME = re.compile(r"(cpu|cuda)(?::([0-9]{1,4}))?")
_NO_GPU_CODES = (34, 100)  # The toolkit's stub of a driver, and a driver that sees no device.

_devices: dict[str | None, Device] = {}
_lock = threading.RLock()


class NoGpu(RuntimeError):
    """There is no GPU, as opposed to one that cannot be used."""


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


def get_device(name: str | Device | _TorchDevice | None = None) -> Device:
    """The device `"cpu"`, `"cpu:N"`, `"cuda"` or `"cuda:N"`; the same object each time.

    Without a name it is `cuda:0` if there is one, else `cpu`. A GPU that is present but unusable
    is passed over with a `RuntimeWarning` that says why.

    A `torch.device` stands for its name, except that `torch.device("cuda")` is the GPU that is
    current in PyTorch.

    Raises:
        ValueError: the name is unknown.
        RuntimeError: that GPU is missing or unusable; the message says why.
    """
    if isinstance(name, Device):
        return name
    if name is not None:
        name = _name_of(name)
        if not isinstance(name, str) or not (match := _NAME.fullmatch(name)):
            raise ValueError(f"name must be 'cpu', 'cpu:N', 'cuda' or 'cuda:N', got {name!r}")
        kind, number = match[1], int(match[2] or 0)
        name = f"{kind}:{number}"
    with _lock:
        if name not in _devices:
            _devices[name] = _best() if name is None else Device(_open(kind, number))
        return _devices[name]


def _name_of(device: Any) -> Any:
    torch: Any = sys.modules.get("torch")
    if type(device) is not getattr(torch, "device", None):
        return device
    if device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return str(device)


def _best() -> Device:
    try:
        return get_device("cuda:0")
    except NoGpu:
        pass
    except RuntimeError as error:
        warnings.warn(f"{error}; using the CPU instead", RuntimeWarning, stacklevel=3)
    return get_device("cpu")


def _open(kind: str, number: int) -> Backend:
    if kind == "cpu":
        return CpuBackend(f"cpu:{number}" if number else "cpu")
    if number >= (count := _count_gpus()):
        raise NoGpu(f"there is no cuda:{number}: the NVIDIA driver shows {count} GPUs")
    try:
        from chankit.gpu.backends.cuda import CudaBackend
    except ImportError as error:
        raise RuntimeError(f"cuda:{number} is present, but {_remedy()} ({error})") from error
    try:
        return CudaBackend(number)
    except (RuntimeError, MemoryError) as error:
        raise RuntimeError(f"cuda:{number} is present, but cannot be used: {error}") from error


def _remedy() -> str:
    """For CUDA's packages, which do not import. pip lets their versions disagree."""
    versions = installed_versions(CUDA_PACKAGES)
    if len(versions) < len(CUDA_PACKAGES):
        return "needs `pip install 'chankit[cuda]'`"
    return (
        f"{', '.join(f'{name} {version}' for name, version in versions.items())} do not import "
        f"together; run `pip install --upgrade {' '.join(CUDA_PACKAGES)}`, or, if another package "
        "pins cuda-bindings, install an older cuda-core"
    )


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    from importlib import metadata

    versions = {}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _count_gpus() -> int:
    """Ask the driver itself, so that a GPU is noticed even without the CUDA packages."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        kind = RuntimeError if os.path.exists("/dev/nvidiactl") else NoGpu
        raise kind(f"CUDA cannot be used: the NVIDIA driver did not load ({error})") from None
    count = ctypes.c_int()
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if code and code not in _NO_GPU_CODES:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(code, ctypes.byref(name))
        reason = name.value.decode() if name.value else f"error {code}"
        raise RuntimeError(f"CUDA cannot be used: the NVIDIA driver did not start ({reason})")
    return count.value


def _forget_devices() -> None:
    global _lock
    _lock = threading.RLock()
    _devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)
