"""Time contenders side by side, and print ratios beside their targets.

It needs only the standard library, so that it runs on a bare GPU machine.
"""

import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

Samples = Sequence[float]


@dataclass(frozen=True)
class Row:
    """One figure. `low` and `high` are its extremes over the rounds."""

    work: str
    against: str
    value: float
    low: float
    high: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"
    note: str = ""

    def cells(self) -> list[str]:
        target, met = "", True
        if self.at_least is not None:
            target, met = f">= {self.at_least:g}", self.value >= self.at_least
        elif self.at_most is not None:
            target, met = f"<= {self.at_most:g}", self.value <= self.at_most
        return [
            self.work,
            self.against,
            f"{self.value:{'d' if isinstance(self.value, int) else '.2f'}}{self.unit}",
            f"{self.low:.2f} to {self.high:.2f}" if self.low != self.high else "",
            target + ("" if met else " SHORT"),
            self.note,
        ]


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    check: Callable[[object], bool],
    rounds: int = 7,
) -> dict[str, list[float]]:
    """Return each contender's seconds for each round, after one round of warming up.

    The contenders take turns, so that they meet the same noise. Every result must pass `check`.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            gc.collect()
            start = time.perf_counter()
            result = run()
            seconds[name].append(time.perf_counter() - start)
            if not check(result):
                raise AssertionError(f"{name} gave a wrong result")
    return {name: samples[1:] for name, samples in seconds.items()}


def ratio(
    work: str,
    against: str,
    theirs: Samples,
    ours: Samples,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    note: str = "",
) -> Row:
    """The ratio of the medians, `theirs` over `ours`: for seconds, how many times faster we are."""
    by_round = [their / our for their, our in zip(theirs, ours, strict=True)]
    value = statistics.median(theirs) / statistics.median(ours)
    return Row(work, against, value, min(by_round), max(by_round), at_least, at_most, note=note)


def figure(
    work: str, value: float, unit: str, *, at_most: float | None = None, note: str = ""
) -> Row:
    """A figure with no peer, such as a count of bytes."""
    return Row(work, "", value, value, value, at_most=at_most, unit=f" {unit}", note=note)


def table(rows: Iterable[Row], targets: bool = True) -> str:
    """The rows as a Markdown table. The manual's has no `targets`."""
    lines = [["work", "against", "result", "spread", "target", "note"], ["---"] * 6]
    lines += [row.cells() for row in rows]
    if not targets:
        lines = [[*first, note] for *first, _, note in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(*benchmarks: Callable[[], Iterable[Row]]) -> None:
    """Run the benchmarks named on the command line, or all of them, and print their table.

    If `BENCHMARK_ROWS` names a file, the rows are also saved there as JSON.
    """
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(by_name)}")
    rows = [row for name in sys.argv[1:] or by_name for row in by_name[name]()]
    print(table(rows))
    if path := os.environ.get("BENCHMARK_ROWS"):
        with open(path, "w", encoding="utf-8") as file:
            json.dump([asdict(row) for row in rows], file)
