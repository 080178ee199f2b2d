"""`python -m chankit.gpu` on the CPU. `fake_driver/selfcheck.py` has it on a GPU."""

import json

import numpy as np
import pytest

from chankit._selfcheck import command
from chankit._selfcheck.verdicts import Mismatch, expect
from tests.support import run_python

WITHOUT_EXTRAS = """
    import runpy, sys
    sys.modules.update(dict.fromkeys(["torch", "cupy", "cuda", "numba.cuda", "pytest"]))
    from chankit._selfcheck import speeds
    speeds.LENGTHS = speeds.LENGTHS[: int(sys.argv.pop(1))]
    runpy.run_module("chankit.gpu", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("areas", "lengths"),
    [
        pytest.param(["streams", "exchange", "speeds"], 2, id="quick"),
        pytest.param(list(command.AREAS), 99, id="whole", marks=pytest.mark.heavy),
    ],
)
def test_the_cpu_passes_with_no_extra_installed(tmp_path, areas, lengths):
    saved = tmp_path / "report.json"
    options = ["--device", "cpu", "--json", saved, "--only", *areas]
    process = run_python(WITHOUT_EXTRAS, lengths, *options)
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads(saved.read_text())
    assert (report["device"], report["passed"]) == ("cpu", True)
    assert {each["name"].partition(":")[0] for each in report["checks"]} == set(areas)
    assert report["checks"][-1]["speeds"]["gb_per_second"].keys() == {"chankit", "Numba"}
    assert report["skipped"]["exchange: pytorch"] == "torch is not installed"
    assert f"cpu: {len(report['checks'])} passed, 0 failed" in process.stdout


def test_a_missing_gpu_that_was_asked_for_is_a_failure(capsys):
    assert command.main(["--device", "cuda:99"]) == 1
    assert "driver" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--device", "gpu"], "name must be"), (["--json", "no/such/folder.json"], "No such file")],
)
def test_a_bad_option_is_refused_before_any_check(capsys, options, words):
    with pytest.raises(SystemExit, match="2"):
        command.main(options)
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


@pytest.mark.parametrize("tolerance", [0, 1e-5])
@pytest.mark.parametrize("got", [[1.0, 2.1], [1.0, np.nan], [1, 2], [[1.0, 2.0]], [1.0]])
def test_a_wrong_value_dtype_or_shape_is_a_mismatch(got, tolerance):
    with pytest.raises(Mismatch):
        expect("it", got, [1.0, 2.0], tolerance)
