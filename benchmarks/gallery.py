"""What the testing kit finds in the gallery of buggy programs, and what frontrun finds."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import chankit
from benchmarks.harness import Row, main
from tests.testing.gallery import GALLERY, examples_until_failure
from tests.testing.gallery_ordinary import ORDINARY

Program = Callable[[bool], None]


def _search(program: Program, beside: str, **keywords: object) -> Row:
    """On how many of 20 seeds Hypothesis finds the bug within its default 100 examples."""
    needed, seconds = [], []
    for seed in range(20):
        start = time.perf_counter()
        if count := examples_until_failure(program, seed, **keywords):
            needed.append(count)
        seconds.append(time.perf_counter() - start)
    note = (
        f"{statistics.median_low(needed)} examples, at most {max(needed)}; "
        f"{statistics.median(seconds):.2f} s{beside}"
    )
    found, work = len(needed), program.__name__.replace("_", " ")
    return Row(work, "", found, found, found, at_least=19, unit=" of 20 seeds", note=note)


def _fails_on_real_threads(program: Program) -> bool:
    """A hang, or a task left parked, is one that lasts for 20 ms."""
    parked = chankit.dump()
    task = chankit.go(_failure_of, program)
    deadline = time.monotonic() + 0.02
    while not task.done() or chankit.dump() != parked:
        if time.monotonic() > deadline and chankit.dump() != parked:
            task.cancel()
            return True
        time.sleep(0.001)
    return task.result()


def _failure_of(program: Program) -> bool:
    try:
        program(False)
    except Exception:
        return True
    return False


def channels() -> Iterator[Row]:
    """The programs that use only chankit, each also run 100 times on real threads."""
    for program in GALLERY:
        real = sum(_fails_on_real_threads(program) for _ in range(100))
        yield _search(program, f"; {real} real runs fail")


def ordinary() -> Iterator[Row]:
    """The programs that need `stdlib=True` or `lines=`. frontrun needs a process of its own."""
    launcher = Path(sys.executable).with_name("frontrun")
    command = [launcher, sys.executable, "-m", "benchmarks.frontrun_peer"]
    verdicts = json.loads(subprocess.check_output(command))
    for program, keywords in ORDINARY.items():
        verdict = verdicts.get(program.__name__)
        yield _search(program, f"; frontrun: {verdict}" if verdict else "", **keywords)


if __name__ == "__main__":
    main(channels, ordinary)
