"""What a GPU's kernels cost, as far as a machine without one can show.

Instructions are counted in the sm_90 cubin, by NVIDIA's disassembler. Launches are timed on the
fake driver of the tests, whose own calls do next to nothing.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
from numba import cuda, typeof

from benchmarks.gpu import TWO, blur, scale, scale_by_hand
from benchmarks.harness import Row, figure, main
from chankit import ArraySpec
from chankit.gpu import kernel
from chankit.gpu.backends.cuda_linking import to_cubin
from tests.gpu import fake_driver
from tests.gpu.without_gpu import SM_90, build_for_sm_90, indices_by_thread

WARP, SECTOR_BYTES = 32, 32


@kernel(out=lambda x, mean, factor: ArraySpec("float32", (len(x), x.shape[3], *x.shape[1:3])))
def normalise(i, out, x, mean, factor):
    image, channel, row, column = i
    out[i] = (np.float32(x[image, row, column, channel]) - mean[channel]) * factor[channel]


def disassemble(cubin):
    """The instructions, without the padding and the endless loop that end every kernel."""
    files = metadata.files("nvidia-cuda-nvdisasm")
    tool = next(file for file in files if file.stem == "nvdisasm").locate()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        listing = subprocess.run([tool, "-c", path], check=True, capture_output=True, text=True)
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing.stdout)
    return [each for each in found if each != "NOP"][:-1]


def divisions(code):
    """A GPU divides integers by a float's reciprocal, or in a subroutine that takes one."""
    return sum("MUFU.RCP" in each or "CALL" in each for each in code)


def ours(a_kernel, *args):
    return disassemble(build_for_sm_90(a_kernel, *args).cubin)


def by_hand(function, *args):
    ptx, _ = cuda.compile_ptx(function, tuple(map(typeof, args)), cc=SM_90)
    return disassemble(to_cubin(ptx, SM_90))


def store_sectors(a_kernel, *args):
    """The 32-byte sectors that each warp's `out[i] = ...` touches, over the fewest that hold `out`.

    The threads' indices come from the kernel's own grid, under Numba's simulator.
    """
    out = a_kernel.output_specs(*args)
    places = [np.ravel_multi_index(i, out.shape) for i in indices_by_thread(out.shape)]
    sectors = np.array(places) * out.dtype.itemsize // SECTOR_BYTES
    touched = sum(len(set(sectors[first : first + WARP])) for first in range(0, len(places), WARP))
    return touched / len(set(sectors))


def instructions():
    """All the instructions of a kernel, each of which runs at most once for an element."""
    vector = np.ones(3, "float32")
    flat = len(by_hand(scale_by_hand, vector, vector, TWO))
    for rank in (1, 2, 4):
        count = len(ours(scale, np.ones((2,) * rank, "float32"), TWO))
        work, value = f"instructions of x * factor, rank {rank}", count / flat
        note = f"{count} against {flat}"
        yield Row(work, "a flat kernel by hand", value, value, value, at_most=1.5, note=note)
    for work, call in {
        "3x3 stencil": (blur, np.ones((9, 7), "float32")),
        "normalise, NHWC to NCHW": (normalise, np.ones((2, 5, 7, 3), "uint8"), vector, vector),
    }.items():
        code = ours(*call)
        yield figure(
            work, divisions(code), "divisions", at_most=0, note=f"{len(code)} instructions"
        )
        yield figure(work, store_sectors(*call), "x the fewest sectors stored", at_most=1)


def launches():
    """`benchmarks.gpu.launches`, in a process that loads the fake driver."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "rows.json")
        environment = fake_driver.build(folder) | {"BENCHMARK_ROWS": os.fspath(saved)}
        command = [sys.executable, "-m", "tests.gpu.fake_driver.time_launches"]
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        return [Row(**row) for row in json.loads(saved.read_text(encoding="utf-8"))]


if __name__ == "__main__":
    main(instructions, launches)
