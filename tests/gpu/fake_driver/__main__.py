"""Run a module or a script on the fake driver, with its kernels emulated.

python -m tests.gpu.fake_driver -m chankit.gpu
python -m tests.gpu.fake_driver benchmarks/gpu.py
"""

import os
import runpy
import subprocess
import sys
import tempfile
from functools import partial, update_wrapper

from benchmarks import harness
from tests.gpu import fake_driver

# These launch Numba's own kernels, and its simulator runs only some thousands of threads a second.
SMALL = {"overlap": {"nbytes": 256, "batches": 2}, "launches": {"count": 2}}


def run_small(*benchmarks, main=harness.main):
    small = (partial(each, **SMALL.get(each.__name__, {})) for each in benchmarks)
    main(*map(update_wrapper, small, benchmarks))


if "FAKE_CUDA" not in os.environ:  # The loader reads its path only as a process starts.
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __package__, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=fake_driver.build(folder)).returncode != 0)

import tests.gpu.fake_driver.emulation  # noqa: E402, F401

harness.main = run_small
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
