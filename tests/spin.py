"""Runs the spin model checker. A model is a path in the package, and `defines` are its switches."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import chankit

needs_spin = pytest.mark.skipif(shutil.which("spin") is None, reason="spin is not installed")


def assert_holds(folder, model, defines, *flags):
    report = search(folder, model, defines, "-Og", *flags)
    assert "errors: 0" in report, report
    assert not re.search("not completed|too small|out of memory", report), report


def assert_fails(folder, model, defines, *flags):
    report = search(folder, model, defines, "-O0", *flags)
    assert "assertion violated" in report, report


def search(folder, model, defines, *flags):
    """Search every state of the model, and return spin's report. `flags` are for the compiler."""
    switches = [f"-D{define}" for define in defines.split()]
    for command in (
        ["spin", *switches, "-a", Path(chankit.__file__).parent / model],
        ["cc", *flags, "-w", "-DSAFETY", "-DNOFAIR", "-o", "pan", "pan.c"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    # -E: threads may be left waiting. The models' own last step checks that they have reason to.
    return subprocess.run(
        [folder / "pan", "-E", "-n", "-m200000"], cwd=folder, capture_output=True, text=True
    ).stdout
