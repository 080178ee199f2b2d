"""Spin finds no fault in the models of the protocol, and finds each one that is put there."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import chankit

pytestmark = pytest.mark.skipif(shutil.which("spin") is None, reason="spin is not installed")

MODELS = Path(chankit.__file__).parent / "native"


def check(folder, model, define, optimize="-O0"):
    """Search every state of the model, and return spin's report."""
    for command in (
        ["spin", f"-D{define}", "-a", MODELS / f"{model}.pml"],
        ["cc", optimize, "-w", "-DSAFETY", "-DNOFAIR", "-o", "pan", "pan.c"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    # -E: threads may be left waiting. The models' own last step checks that they have reason to.
    return subprocess.run(
        [folder / "pan", "-E", "-n"], cwd=folder, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize(
    ("model", "define"),
    [
        ("meeting", "INTACT"),
        ("parking", "INTACT"),
        ("protocol", "CAPACITY=0"),
        ("protocol", "CAPACITY=1"),
        pytest.param("protocol", "CAPACITY=2", marks=pytest.mark.heavy),
    ],
)
def test_the_protocol_holds(tmp_path, model, define):
    report = check(tmp_path, model, define, "-Og")
    assert "errors: 0" in report
    assert not re.search("not completed|too small|out of memory", report)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ("protocol", "NO_RECHECK"),
        ("protocol", "NO_CLAIM"),
        ("protocol", "EARLY_COUNT"),
        ("parking", "NO_RECHECK"),
        ("parking", "NO_SHUTTING"),
        ("meeting", "NO_CLAIM"),
        ("meeting", "EARLY_SERVED"),
        ("meeting", "NO_BAR"),
    ],
)
def test_a_broken_protocol_fails(tmp_path, model, fault):
    assert "assertion violated" in check(tmp_path, model, fault)
