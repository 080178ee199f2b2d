"""Devices: pools, reading ahead, the CPU device's kernels, and a GPU's transfers and launches.

From a checkout, `python benchmarks/gpu.py` needs only NumPy, Numba and, for a GPU, numba-cuda.
"""

import importlib.util
import sys
import warnings
from collections import deque
from contextlib import nullcontext
from functools import partial
from pathlib import Path

if not __package__:  # Run as a script. Its own folder would shadow modules by benchmarks' names.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import numpy as np
from numba import cuda, njit, prange

from benchmarks.harness import figure, interleave, main, ratio
from benchmarks.reader import reading_ahead, vector_copies
from chankit import Pipeline
from chankit.gpu import BufferedReader, DeviceArray, get_device, kernel

SIDE = 4096
REPEATS = 5
IN_FLIGHT = 3
TWO, NINTH = np.float32(2), np.float32(1 / 9)


@kernel
def axpy(i, out, x, y, a):
    out[i] = a * x[i] + y[i]


@kernel
def scale(i, out, x, factor):
    out[i] = x[i] * factor


@kernel
def blur(i, out, image):
    row, column = i
    total = np.float32(0)
    for down in (-1, 0, 1):
        for across in (-1, 0, 1):
            r = min(max(row + down, 0), image.shape[0] - 1)
            c = min(max(column + across, 0), image.shape[1] - 1)
            total += image[r, c]
    out[i] = total * NINTH


def axpy_loop(out, x, y, a):
    for i in prange(len(out)):
        out[i] = a * x[i] + y[i]


def blur_loop(out, image):
    for row in prange(image.shape[0]):
        for column in range(image.shape[1]):
            total = np.float32(0)
            for down in (-1, 0, 1):
                for across in (-1, 0, 1):
                    r = min(max(np.int64(row) + down, 0), image.shape[0] - 1)
                    c = min(max(column + across, 0), image.shape[1] - 1)
                    total += image[r, c]
            out[row, column] = total * NINTH


def scale_by_hand(out, x, factor):
    i = cuda.grid(1)
    if i < len(out):
        out[i] = x[i] * factor


def compare_on_cpu(ours, loops, args, expected, rounds=7):
    """Seconds for `ours` and each of `loops`.

    All work on the very same memory, since where an array happens to lie is worth 10% either way.
    """
    cpu = get_device("cpu")
    out = cpu.zeros(expected.shape, "float32")
    there = [cpu.upload(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    views = [np.from_dlpack(arg) if isinstance(arg, DeviceArray) else arg for arg in (out, *there)]

    def run_kernel():
        for _ in range(REPEATS):
            ours(*there, out=out)
        return np.from_dlpack(out)

    def run_loop(loop):
        for _ in range(REPEATS):
            loop(*views)
        return views[0]

    def check(result):
        right = np.allclose(result, expected, atol=1e-5)
        result[...] = 0
        return right

    contenders = {name: partial(run_loop, loop) for name, loop in loops.items()}
    return interleave({"chankit": run_kernel} | contenders, check, rounds)


def elementwise():
    """`a * x + y` over 16 million float32s on the CPU device, beside the loop under `prange`.

    Here and in `stencil`, every contender reads and writes the same memory, and none transfers.
    """
    x, y = np.random.default_rng(0).random((2, SIDE * SIDE), "float32")
    loops = {"prange": njit(axpy_loop, parallel=True)}
    seconds = compare_on_cpu(axpy, loops, (x, y, TWO), TWO * x + y, rounds=21)
    yield ratio(
        "CPU device, a * x + y", "prange", seconds["prange"], seconds["chankit"], at_least=0.9
    )


def stencil():
    """A 3 by 3 mean with clamped edges, over a 4096 by 4096 float32 image on the CPU device.

    The peers are the same loop under `prange` and under plain `njit`, and SciPy if it is installed.
    """
    image = np.random.default_rng(0).random((SIDE, SIDE), "float32")
    padded = np.pad(image, 1, "edge")
    expected = sum(padded[r : r + SIDE, c : c + SIDE] for r in range(3) for c in range(3)) * NINTH
    loops = {"prange": njit(blur_loop, parallel=True), "one njit thread": njit(blur_loop)}
    if importlib.util.find_spec("scipy"):
        from scipy import ndimage

        weights = np.full((3, 3), NINTH)
        loops["SciPy"] = lambda out, image: ndimage.correlate(image, weights, out, "nearest")
    seconds = compare_on_cpu(blur, loops, (image,), expected)
    for name, target in zip(loops, (0.9, 1.5, 1), strict=False):
        yield ratio(
            "CPU device, 3x3 stencil", name, seconds[name], seconds["chankit"], at_least=target
        )


def steady_state(batches=300):
    """Batches of 260 kB to 1 MB go up, through a kernel and down, on the best device.

    After one run to warm the pools, a run of ten times the batches is compared with it: pool misses
    per batch, device and pinned together, and the memory that the pools hold.
    """
    device = get_device()
    ones = np.ones(1 << 18, "float32")

    def source(count):
        return (ones[:n] for n in np.random.default_rng(count).integers(1 << 16, 1 << 18, count))

    def by_reader(count):
        with BufferedReader(source(count), device) as reader:
            return sum(scale(x, TWO).to_host()[-1] for x in reader)

    def by_pipeline(count):
        stages = Pipeline(source(count)).to(device).map(lambda x: scale(x, TWO)).to_host()
        return sum(y[-1] for y in stages)

    for name, run in (("reader", by_reader), ("pipeline", by_pipeline)):
        device.trim()
        misses, held = [], []
        for count in (batches, 10 * batches):
            assert run(count) == 2 * count
            stats = device.stats()
            misses.append(stats.allocations + stats.pinned_allocations)
            held.append(stats.bytes_reserved + stats.pinned_bytes_reserved)
        work = f"{name} on {device}, shapes varying"
        each = (misses[1] - misses[0]) / (10 * batches)
        yield figure(
            work, each, "allocations a batch", at_most=0.01, note=f"{misses[1] - misses[0]} in all"
        )
        note = f"{held[0] / 1e6:.0f} MB, then {held[1] / 1e6:.0f} MB"
        yield figure(
            work, held[1] / held[0], "x the memory at 10x the batches", at_most=1.25, note=note
        )


def gpu_or_none(work):
    device = get_device()
    if device.name.startswith("cuda"):
        warnings.filterwarnings("ignore", "Grid size")
        return device
    print(f"{work}: not measured, for want of a GPU", file=sys.stderr)
    return None


def overlap(nbytes=64 << 20, batches=32):
    """Pageable 64 MB batches go up, through a kernel and down, each step on its own stream.

    The peers are the slowest of the three steps alone, and Numba's plain `to_device`, kernel and
    `copy_to_host`. Each batch's last element is checked.
    """
    if (device := gpu_or_none("upload, kernel and download")) is None:
        return
    host = np.ones(nbytes // 4, "float32")
    resident = scale(device.upload(host), TWO)
    up, compute, down = (device.stream() for _ in range(3))
    by_hand = cuda.jit(scale_by_hand)
    threads = min(256, len(host))

    def downloads(make):
        pending, total = deque(), 0
        for _ in range(batches):
            y = make()
            with down:
                pending.append(y.start_download())
            if len(pending) > IN_FLIGHT:
                total += pending.popleft().result()[-1]
        return total + sum(download.result()[-1] for download in pending)

    def upload_and_scale():
        with up:
            x = device.upload(host)
        with compute:
            return scale(x, TWO)

    def alone(step):
        for _ in range(batches):
            last = step()
        return last[-1:].to_host()[0] * batches

    def plain():
        total = 0
        for _ in range(batches):
            x = cuda.to_device(host)
            y = cuda.device_array_like(x)
            by_hand[-(-len(host) // threads), threads](y, x, TWO)
            total += y.copy_to_host()[-1]
        return total

    steps = {
        "upload": lambda: 2 * alone(lambda: device.upload(host)),
        "kernel": lambda: alone(lambda: scale(resident, np.float32(1))),
        "download": lambda: downloads(lambda: resident),
    }
    contenders = {"chankit": lambda: downloads(upload_and_scale), "plain": plain} | steps
    seconds = interleave(contenders, lambda total: total == 2 * batches, rounds=5)
    slowest = max(steps, key=lambda step: np.median(seconds[step]))
    work, ours = f"upload, kernel and download on {device}", seconds["chankit"]
    note = f"{nbytes * batches / np.median(ours) / 1e9:.1f} GB/s each way"
    yield ratio(work, f"{slowest} alone", seconds[slowest], ours, at_least=0.9, note=note)
    yield ratio(work, "a plain Numba loop", seconds["plain"], ours, at_least=2)


def launches(count=400, rounds=15, timed=nullcontext, where=None):
    """Host time to queue a small kernel, beside Numba's `kernel[grid, block, stream](...)`.

    All write an existing array on a stream of their own. The launches are timed inside `timed()`;
    one more, into zeros, is then waited for and checked.
    """
    if (device := gpu_or_none("host time per launch")) is None:
        return
    host = np.ones(32, "float32")
    x, out = device.upload(host), device.empty(32, "float32")
    their_x, their_out, stream = cuda.to_device(host), cuda.device_array_like(host), cuda.stream()
    by_hand = cuda.jit(scale_by_hand)

    def repeat(launch, fetch):
        with timed():
            for _ in range(count):
                launch()
        return launch, fetch

    def check(contender):
        launch, fetch = contender
        out.copy_from(0 * host)
        their_out.copy_to_device(0 * host)
        launch()
        stream.synchronize()
        return (fetch() == 2).all()

    calls = {
        "a kernel with out=": (lambda: scale(x, TWO, out=out), out.to_host),
        "device.launch": (lambda: device.launch(by_hand, 1, 32, out, x, TWO), out.to_host),
        "Numba": (lambda: by_hand[1, 32, stream](their_out, their_x, TWO), their_out.copy_to_host),
    }
    contenders = {name: partial(repeat, *each) for name, each in calls.items()}
    seconds = interleave(contenders, check, rounds)
    for name, target in (("a kernel with out=", 3), ("device.launch", 1)):
        ours, theirs = seconds[name], seconds["Numba"]
        note = "{:.1f} against {:.1f} us".format(*np.median([ours, theirs], 1) / count * 1e6)
        work = f"host time of {name}, on {where or device}"
        yield ratio(work, "Numba's launch", theirs, ours, at_least=target, note=note)


if __name__ == "__main__":
    main(
        steady_state,
        reading_ahead,
        vector_copies,
        elementwise,
        stencil,
        overlap,
        launches,
    )
