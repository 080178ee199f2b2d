"""What the checks found: printed as each ends, and saved as JSON."""

from __future__ import annotations

import dataclasses
import platform
from dataclasses import dataclass, field
from typing import Any

from chankit._core.version import VERSION
from chankit._selfcheck.speeds import Speeds
from chankit.gpu.discovery import CUDA_PACKAGES, installed_versions

_PACKAGES = ("numpy", "numba", *CUDA_PACKAGES, "nvidia-nvvm", "nvidia-nvjitlink", "torch")
_NAME_WIDTH = 48


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    seconds: float
    error: str | None = None
    speeds: Speeds | None = None


@dataclass
class Report:
    device: str
    hardware: str
    checks: list[Outcome] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each.

    def __post_init__(self) -> None:
        self.versions = {"chankit": VERSION, "python": platform.python_version()}
        self.versions |= installed_versions(_PACKAGES)

    @property
    def passed(self) -> bool:
        return all(outcome.passed for outcome in self.checks)

    def open(self) -> None:
        print(f"Checking {self.device} ({self.hardware})")
        print(", ".join(f"{name} {version}" for name, version in self.versions.items()), end="\n\n")

    def begin(self, name: str) -> None:
        print(f"{name:<{_NAME_WIDTH}}", end="", flush=True)  # So that a crash shows its check.

    def skip(self, name: str, reason: str) -> None:
        self.skipped[name] = reason
        print(f"skipped: {reason}")

    def add(self, outcome: Outcome) -> None:
        self.checks.append(outcome)
        if speeds := outcome.speeds:
            figures = "; ".join(f"{name} {each:.3g}" for name, each in speeds.gb_per_second.items())
            print(f"ok\n    GB/s for {speeds.nbytes >> 10:,} KiB: {figures}")
        else:
            print("ok" if outcome.passed else f"FAILED\n    {outcome.error}")

    def close(self) -> None:
        failed = sum(not outcome.passed for outcome in self.checks)
        print(
            f"\n{self.device}: {len(self.checks) - failed} passed, {failed} failed and "
            f"{len(self.skipped)} skipped, in {sum(each.seconds for each in self.checks):.0f} s"
        )

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"passed": self.passed, "versions": self.versions}
