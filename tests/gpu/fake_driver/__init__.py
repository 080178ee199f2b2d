"""A fake CUDA driver, built from `libcuda.c`, for a process that is started to use it."""

import os
import subprocess
from pathlib import Path


def build(folder):
    """Build it in `folder`, and return the environment of a process that will load it."""
    library = Path(folder) / "libcuda.so.1"
    source = Path(__file__).with_name("libcuda.c")
    options = ["-shared", "-fPIC", "-O1", "-pthread", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
    subprocess.run(["cc", *options, source, "-o", library, "-ldl"], check=True)
    paths = {"LD_LIBRARY_PATH": str(folder), "NUMBA_CUDA_DRIVER": str(library)}
    return os.environ | paths | {"FAKE_CUDA": "1"}
