import ast
import configparser
import re
import sys

from tests.support import ROOT

# Modules whose distributions have other names.
DISTRIBUTIONS = {
    "cuda.bindings": "cuda-bindings",
    "cuda.core": "cuda-core",
    "numba.cuda": "numba-cuda",
}


def imported_modules():
    for path in (ROOT / "chankit").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_package_that_chankit_imports_is_declared_with_a_floor():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    lists = [extras[name] for name in extras if name not in ("dev", "bench", "examples")]
    declared = re.findall(
        r"(?m)^([\w-]+)(?:\[.*\])?>=", "\n".join([setup["options"]["install_requires"], *lists])
    )
    parts = (module.split(".") for module in imported_modules())
    needed = {DISTRIBUTIONS.get(".".join(each[:2]), each[0]) for each in parts}
    assert needed - sys.stdlib_module_names - {"chankit"} == set(declared)
