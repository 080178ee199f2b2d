"""Builds the compiled parts. The metadata is in setup.cfg."""

import sys
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup


def extension(package: str, name: str) -> Extension:
    return Extension(
        f"chankit.{package}.{name}",
        [f"chankit/{package}/{name}.pyx"],
        include_dirs=["chankit/_core", f"chankit/{package}"],
        depends=glob(f"chankit/{package}/parts/*.*") + glob("chankit/_core/parts/system.*"),
    )


extensions = [
    extension("_core", "compiled"),
    extension("native", "operations"),
    extension("testing", "diversion"),
]
if sys.platform == "linux":
    extensions.append(extension("processes", "shared"))
setup(ext_modules=cythonize(extensions, build_dir="build"))
