"""`python -m chankit.gpu` on a GPU that behaves, and on one that does not.

`test_cuda.py` runs this under the fake.
"""

import gc
import json
import sys

import pytest

from chankit._selfcheck import command, speeds
from chankit.gpu import discovery, get_device
from chankit.gpu.backends.cuda_driver import check, driver
from tests.gpu.fake_driver.controls import failing, misbehaving

pytestmark = pytest.mark.cuda

ILLEGAL_ADDRESS = 700


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """Returns the exit status and the report. The GPU is new, so what it spoils stays here."""
    monkeypatch.setattr(discovery, "_devices", {})
    monkeypatch.setattr(speeds, "LENGTHS", (8,))
    monkeypatch.setitem(sys.modules, "torch", None)  # It is slow to load, and cannot use the fake.
    gpu = get_device("cuda")

    def run(*options):
        status = command.main(["--json", str(tmp_path / "report.json"), *options])
        return status, json.loads((tmp_path / "report.json").read_text())

    yield run
    with gpu._backend:  # Work that was wrongly left undone must run while its memory lasts.
        check("cuCtxSynchronize", driver.cuCtxSynchronize())
    gc.collect()
    for device in discovery._devices.values():  # The fake has only 1 GiB for all the tests.
        device.trim()


def errors_in(report):
    return {each["name"]: each["error"] for each in report["checks"] if not each["passed"]}


def test_a_gpu_that_behaves_passes(run_check, capsys):
    status, report = run_check()
    assert (status, errors_in(report)) == (0, {})
    assert (report["device"], report["passed"]) == ("cuda:0", True)
    assert {each["name"].partition(":")[0] for each in report["checks"]} == set(command.AREAS)
    assert all(reason.endswith("is not installed") for reason in report["skipped"].values())
    printed = capsys.readouterr().out
    assert "Fake GPU" in printed and "; link " in printed and "; Numba " in printed


@pytest.mark.parametrize(
    ("vice", "caught_by"),
    [
        ("drops a byte", "copies: every size"),
        ("skips zeroing", "copies: views and zeros"),
        ("finishes early", "copies: every dtype and layout"),
        ("skips launches", "kernels: elementwise"),
        ("skips launches", "speeds: kernel"),
        ("skips waits", "streams: a read follows its write"),
        ("skips waits", "streams: a write follows its readers"),
        ("skips waits", "streams: memory is reused in order"),
        ("skips waits", "pipelines: stacked batches"),
        ("skips waits", "exchange: dlpack"),
        ("fences nothing", "exchange: exported memory outlasts its readers"),
    ],
)
def test_a_driver_that_misbehaves_in_silence_is_caught(run_check, capsys, vice, caught_by):
    with misbehaving(vice):
        status, report = run_check("--only", caught_by.partition(":")[0])
    assert (status, report["passed"]) == (1, False)
    error = errors_in(report)[caught_by]
    assert " is wrong in " in error and error in capsys.readouterr().out


def test_an_error_fails_its_check_and_the_others_still_run(run_check):
    with failing("cuMemsetD8Async", ILLEGAL_ADDRESS):
        status, report = run_check("--only", "copies")
    assert status == 1
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in errors_in(report)["copies: views and zeros"]
    assert {"name": "copies: pinned memory", "passed": True}.items() <= report["checks"][3].items()


def test_work_that_never_ends_fails_its_check(run_check, monkeypatch):
    monkeypatch.setattr(command, "PATIENCE_SECONDS", 0.05)
    with misbehaving("hangs"):
        status, report = run_check("--only", "pipelines")
    assert status == 1
    assert ["TimeoutError" in error for error in errors_in(report).values()] == [True, True]


def test_an_unusable_gpu_fails_and_the_cpu_is_not_checked_instead(run_check, monkeypatch):
    discovery._devices.clear()
    monkeypatch.setenv("FAKE_CUDA_INIT", "803")
    status, report = run_check()
    assert (status, report["device"], report["hardware"]) == (1, "cuda:0", "unusable")
    assert "did not start" in errors_in(report)["opening the device"]
