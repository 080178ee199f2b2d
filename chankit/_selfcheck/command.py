"""The command line: choosing the device, running the checks, and the exit status."""

from __future__ import annotations

import argparse
import json
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from chankit._selfcheck import copies, exchange, kernels, pipelines, speeds, streams
from chankit._selfcheck.report import Outcome, Report
from chankit._selfcheck.verdicts import Mismatch, Skipped
from chankit.gpu import Device, get_device
from chankit.gpu.discovery import NoGpu
from chankit.tasks import Group

Check = Callable[[Device], speeds.Speeds | None]

AREAS: dict[str, Sequence[Check]] = {
    "copies": copies.CHECKS,
    "kernels": kernels.CHECKS,
    "streams": streams.CHECKS,
    "pipelines": pipelines.CHECKS,
    "exchange": exchange.CHECKS,
    "speeds": speeds.CHECKS,
}
PATIENCE_SECONDS = 60  # For each check.


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m chankit.gpu",
        description="Check a device against NumPy, and time it. Exit with 1 if any check fails.",
    )
    parser.add_argument("--device", help="cuda, cuda:N or cpu; by default, a GPU if there is one")
    parser.add_argument("--json", type=Path, metavar="PATH", help="save the report there")
    parser.add_argument("--only", nargs="+", choices=AREAS, default=AREAS, help="run only these")
    options = parser.parse_args(arguments)
    try:
        found = _find(options.device)
        if options.json:
            options.json.write_text("")  # Fail now, and leave no earlier report after a crash.
    except (ValueError, OSError) as error:
        parser.error(str(error))

    if isinstance(found, Device):
        report = Report(found.name, found._backend.hardware)
        report.open()
        for area in options.only:
            for check in AREAS[area]:
                _run(f"{area}: {check.__name__.replace('_', ' ')}", check, found, report)
    else:
        report = Report(options.device or "cuda:0", "unusable")
        report.open()
        report.begin(name := "opening the device")
        report.add(Outcome(name, False, 0, str(found)))
    report.close()
    if options.json:
        options.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    return 0 if report.passed else 1


def _find(name: str | None) -> Device | RuntimeError:
    """Unlike `get_device()`, this does not settle for the CPU where a GPU is unusable."""
    try:
        return get_device("cuda:0" if name is None else name)
    except RuntimeError as error:
        return get_device("cpu") if name is None and isinstance(error, NoGpu) else error


def _run(name: str, check: Check, device: Device, report: Report) -> None:
    report.begin(name)
    start, measured, reason = time.perf_counter(), None, None
    try:
        measured = _with_patience(check, device)
    except Skipped as skipped:
        report.skip(name, str(skipped))
        return
    except Mismatch as mismatch:
        reason = str(mismatch)
    except Exception:
        reason = traceback.format_exc().rstrip()
    report.add(Outcome(name, reason is None, time.perf_counter() - start, reason, measured))


def _with_patience(check: Check, device: Device) -> speeds.Speeds | None:
    try:
        with warnings.catch_warnings(), Group(timeout=PATIENCE_SECONDS):
            warnings.filterwarnings("ignore", ".*Grid size")
            measured = check(device)
    except ExceptionGroup as group:  # The group has no tasks, so this holds only the check's error.
        raise group.exceptions[0] from None
    return measured
