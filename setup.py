"""Builds the compiled core. The metadata is in setup.cfg."""

from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

core = Extension(
    "chankit._core.compiled",
    ["chankit/_core/compiled.pyx"],
    include_dirs=["chankit/_core"],
    depends=glob("chankit/_core/parts/*.*"),
)
setup(ext_modules=cythonize(core, build_dir="build"))
