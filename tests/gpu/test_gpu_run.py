"""The steps of `.ci/gpu-run`, with a stand-in for Python. `gpu-run --fake` runs the real ones."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")


def gpu_run(folder, pattern, action):
    """The exit status and each step's verdict, if Python does `action` for matching arguments."""
    python = folder / "the python"
    python.write_text(f'#!/usr/bin/env bash\ncase "$*" in {pattern}) {action};; esac\n')
    python.chmod(0o755)
    finished = subprocess.run(
        [ROOT / ".ci/gpu-run", "the results"],
        env=os.environ | {"PYTHON": "./the python"},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=60,
    )
    verdicts = re.findall(r"(?m)^(build|check|tests|benchmarks): (.*), in", finished.stdout)
    return finished.returncode, [verdict for _, verdict in verdicts]


def test_each_step_leaves_its_log(tmp_path):
    assert gpu_run(tmp_path, "*", 'echo "$*"') == (0, ["passed"] * 4)
    assert "--device cuda" in (tmp_path / "the results/check.log").read_text()
    assert "tests/pipeline/test_arrays.py" in (tmp_path / "the results/tests.log").read_text()


@pytest.mark.parametrize(
    ("pattern", "action", "verdicts"),
    [
        ("setup.py*", "exit 1", ["FAILED"]),
        ("*chankit.gpu*", "exit 1", ["passed", "FAILED", "passed", "passed"]),
        ("*-m?pytest*", "exit 124", ["passed", "passed", "RAN OUT OF TIME", "passed"]),
        ("benchmarks*", "exit 1", ["passed", "passed", "passed", "FAILED"]),
        ("*--json*", """echo '"hardware": "unusable"' >"$6"; exit 1""", ["passed", "FAILED"]),
    ],
)
def test_a_failure_stops_only_the_steps_that_depend_on_it(tmp_path, pattern, action, verdicts):
    assert gpu_run(tmp_path, pattern, action) == (1, verdicts)
