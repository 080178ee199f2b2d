"""What holds the core together."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from functools import partial

import pytest

from chankit import Channel, go
from chankit.processes.support import has_rings
from tests.support import ROOT, calls_made_by

CORE = ROOT / "chankit" / "_core"


def test_the_core_has_no_import_circle_even_for_types():
    imports = {}
    for path in [*CORE.glob("*.py"), *CORE.glob("*.pyi"), *CORE.glob("parts/*.pyx")]:
        module = "compiled" if path.suffix != ".py" else path.stem
        found = re.findall(r"from chankit\._core(?:\.| import )(\w+)", path.read_text())
        imports.setdefault(module, set()).update(found)
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("errors") < order.index("compiled") < order.index("caller")


def test_the_stubs_match_the_extensions():
    pytest.importorskip("mypy")
    extensions = [
        "chankit._core.compiled",
        "chankit.native.operations",
        "chankit.testing.diversion",
    ]
    extensions += ["chankit.processes.shared"] * has_rings()
    command = [sys.executable, "-m", "mypy.stubtest", *extensions, "--concise"]
    command += ["--mypy-config-file", "pyproject.toml"]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert finished.returncode == 0, finished.stdout


@pytest.mark.parametrize("name", ["send", "send_many", "recv", "recv_many"])
def test_editors_and_help_show_the_same_text(name):
    stub = ast.parse((CORE / "compiled.pyi").read_text())
    (function,) = [node for node in ast.walk(stub) if getattr(node, "name", None) == name]
    assert inspect.getdoc(getattr(Channel, name)).strip() == ast.get_docstring(function)


def test_a_transfer_runs_no_python_code():
    def transfer(count):
        channel.send_many(range(count))
        list(map(channel.send, range(count)))
        channel.recv_many(count)
        list(zip(range(count), channel, strict=False))

    channel = Channel[int](200)
    counts = go(lambda: [calls_made_by(partial(transfer, count)) for count in (1, 1, 100)]).result()
    assert counts[1] == counts[2]
