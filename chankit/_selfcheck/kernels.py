"""Kernels of each form, whose compiled code only a real device can run."""

import math
from typing import Any

import numpy as np

from chankit._core.arrays import bfloat16
from chankit._selfcheck.material import TWO, axpy, numbers, on_gpu
from chankit._selfcheck.verdicts import Skipped, expect
from chankit.channels import ArraySpec
from chankit.gpu import Device, atomic_add, kernel, normal, uniform


@kernel
def _box_sum(i: Any, out: Any, image: Any) -> None:
    total = np.float32(0)
    for down in (-1, 0, 1):
        for across in (-1, 0, 1):
            row = min(max(i[0] + down, 0), image.shape[0] - 1)
            column = min(max(i[1] + across, 0), image.shape[1] - 1)
            total += image[row, column]
    out[i] = total


@kernel
def _to_planes(i: Any, out: Any, images: Any, gain: Any) -> None:
    number, channel, row, column = i
    out[i] = np.float32(images[number, row, column, channel]) * gain


@kernel(out=ArraySpec("int64", (256,)), over="image")
def _histogram(i: Any, out: Any, image: Any) -> None:
    atomic_add(out, image[i], 1)


@kernel(over=lambda x: x.shape[0])
def _softmax(row: Any, out: Any, x: Any) -> None:
    total = 0.0
    for column in range(x.shape[1]):
        total += math.exp(x[row, column])
    for column in range(x.shape[1]):
        out[row, column] = math.exp(x[row, column]) / total


@kernel
def _draw(i: Any, out: Any, seed: Any) -> None:
    out[0][i] = uniform(seed, i)
    out[1][i] = normal(seed, i)


def elementwise(device: Device) -> None:
    for shape in [(1,), (257,), (3, 5, 61, 1031)]:
        x, y = numbers(shape), numbers(shape)
        result = axpy(device.upload(x), device.upload(y), TWO)
        expect(f"a * x + y over {list(shape)}", result, TWO * x + y)


def overlapping_output(device: Device) -> None:
    host = numbers(100_001)
    x = device.upload(host)
    axpy(x[:-1], x[:-1], TWO, out=x[1:])
    host[1:] = 3 * host[:-1]
    expect("an output that overlaps its input", x, host)


def stencil(device: Device) -> None:
    image = numbers((301, 517))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3))
    expect("a 3 by 3 sum", _box_sum(device.upload(image)), windows.sum(axis=(2, 3)))


def half_floats(device: Device) -> None:
    images, gain = numbers((3, 37, 53, 3), "uint8"), np.float32(1 / 255)
    planes = (images.transpose(0, 3, 1, 2) * gain).astype("float16")
    result = _to_planes(device.upload(images), gain, out=ArraySpec("float16", planes.shape))
    expect("NHWC bytes as NCHW float16", result, planes)
    expect("float16 as bfloat16", result.astype("bfloat16"), planes.astype(bfloat16()))


def atomics(device: Device) -> None:
    image = numbers(1_000_003, "uint8")
    counts = np.bincount(image, minlength=256).astype("int64")
    expect("a histogram", _histogram(device.upload(image)), counts)


def by_rows(device: Device) -> None:
    x = numbers((300, 17)) / np.float32(20)
    softmax = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    expect("a softmax by rows", _softmax(device.upload(x)), softmax, tolerance=1e-5)


def random_numbers(device: Device) -> None:
    seed, count = 0x1234_5678_9ABC_DEF0, 1000
    uniforms, normals = _draw(seed, out=tuple(device.empty(count, "float32") for _ in range(2)))
    expect("uniform", uniforms, [uniform(seed, n) for n in range(count)])
    expect("normal", normals, [normal(seed, n) for n in range(count)], tolerance=1e-4)


def hand_written(device: Device) -> None:
    if not on_gpu(device):
        raise Skipped("it needs a GPU")
    from chankit._selfcheck.cuda_peer import axpy_by_hand

    x, y, out = numbers(300), numbers(300), device.zeros(300, "float32")
    device.launch(axpy_by_hand, 3, 128, out, device.upload(x), device.upload(y), TWO, writes=out)
    expect("a @cuda.jit kernel's a * x + y", out, TWO * x + y)


CHECKS = (
    elementwise,
    overlapping_output,
    stencil,
    half_floats,
    atomics,
    by_rows,
    random_numbers,
    hand_written,
)
