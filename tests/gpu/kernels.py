"""Kernels and tools that several test files share, so that each is compiled once."""

import threading
from contextlib import contextmanager

import numpy as np

from chankit.channels import ArraySpec
from chankit.gpu import atomic_add, kernel
from tests.support import PATIENCE


@kernel(inplace=True)
def scale(i, out, x, factor):
    out[i] = x[i] * factor


@kernel
def add(i, out, x, y):
    out[i] = x[i] + y[i]


@kernel(out=ArraySpec("int64", (256,)), over="image")
def histogram(i, out, image):
    atomic_add(out, image[i], 1)


@kernel
def refuse_negatives(i, out, x):
    if x[i] < 0:
        raise ValueError("a negative")
    out[i] = x[i]


def warm(device):
    """Load `scale` and `add` for vectors: a GPU may wait for every stream when it loads code."""
    x = device.upload(np.ones(4))
    add(scale(x, 2.0), x).to_host()


_holding = set()


@contextmanager
def held(stream, staged_bytes=512):
    """Keep `stream` from running anything that is queued inside the block.

    A real driver may wait for every stream when it pins or frees. So the pool is first stocked for
    transfers of `staged_bytes`, and the block must not make it free anything.
    """
    if stream.device.name.startswith("cuda"):
        from chankit.gpu.backends.cuda_driver import check, driver

        if not _holding:
            [stream.device.pinned(size, "uint8") for size in [512, staged_bytes] * 16]
        word = stream.device.pinned(1, "uint32")
        word[0] = 0

        def block(queue):
            check("wait", driver.cuStreamWaitValue32(queue.handle, word.ctypes.data, 1, 0))

        def release():
            word[0] = 1
    else:
        gate = threading.Event()
        release = gate.set

        def block(queue):
            queue._add(gate.wait, brief=False)

    passed = stream._submit(None, block)
    rescue = threading.Timer(PATIENCE, release)  # A host that waits by mistake fails, not hangs.
    rescue.start()
    _holding.add(rescue)
    try:
        yield
        assert not passed.done(), "the host waited for the device"
    finally:
        _holding.remove(rescue)
        rescue.cancel()
        release()
        passed.wait()
