"""The testing kit: its speed, what `reduce=True` saves, and the cost of its seam."""

import asyncio
import importlib
import itertools
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from hypothesis import given, settings

import chankit
from benchmarks.harness import Row, interleave, main
from chankit.testing import Schedule, explore, schedules


def _three_tasks() -> int:
    """Ten sends, ten receives, five sends and five receives, besides starts and closes."""
    numbers, sums = chankit.Channel(1), chankit.Channel(1)

    def produce() -> None:
        for number in range(10):
            numbers.send(number)

    def add_pairs() -> None:
        for _ in range(5):
            sums.send(numbers.recv() + numbers.recv())

    chankit.go(produce)
    chankit.go(add_pairs)
    return sum(sums.recv() for _ in range(5))


def _bare_threads() -> int:
    """What the system alone takes of a run: three new threads pass a turn among them 18 times."""
    gates, turns = [threading.Lock() for _ in range(3)], []

    def take_turns(index: int) -> None:
        for _ in range(6):
            gates[index].acquire()
            turns.append(index)
            gates[(index + 1) % 3].release()

    threads = [threading.Thread(target=take_turns, args=(index,)) for index in range(3)]
    for gate in gates[1:]:
        gate.acquire()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return len(turns)


def speed() -> Iterator[Row]:
    """Schedules a second for three threads that make 30 sends and receives on channels of one.

    Each round runs 300 schedules. Under `@given`, Hypothesis's own work is included. The
    ceiling is bare threads that switch as often as these runs do on average.
    """
    count = 300

    def seeded() -> list[int]:
        return [Schedule(seed=seed).run(_three_tasks) for seed in range(count)]

    def drawn() -> list[int]:
        results = []

        @settings(max_examples=count, database=None, deadline=None)
        @given(schedules())
        def test(schedule: Schedule) -> None:
            results.append(schedule.run(_three_tasks))

        test()
        return results

    contenders = {
        "Schedule(seed=)": lambda: seeded() == [45] * count,
        "@given(schedules())": lambda: drawn() == [45] * count,
        "ceiling": lambda: all(_bare_threads() == 18 for _ in range(count)),
    }
    for name, seconds in interleave(contenders, bool, 5).items():
        rates = [count / each for each in seconds]
        work = f"schedules a second, 3 tasks and 30 operations, {name}"
        target = None if name == "ceiling" else 500
        yield Row(work, "", statistics.median(rates), min(rates), max(rates), target, unit="")


def _a_channel_each(sends: int) -> int:
    channels = [chankit.Channel(sends) for _ in range(3)]
    with chankit.Group() as group:
        for channel in channels:
            group.go(lambda channel: [channel.send(1) for _ in range(sends)], channel)
    return sum(map(len, channels))


def reduction() -> Iterator[Row]:
    """The schedules that `explore` runs, for three tasks that each send on a channel of their own.

    The full search grows with the sends, and the reduced one does not.
    """
    for sends in 3, 10:
        full, few = explore(_a_channel_each, sends), explore(_a_channel_each, sends, reduce=True)
        if {each.result for each in full + few} != {3 * sends}:
            raise AssertionError("a schedule gave a wrong result")
        work = f"fewer schedules with reduce=True, 3 tasks that send {sends} times each"
        fewer, note = len(full) / len(few), f"{len(few):,} against {len(full):,}"
        yield Row(work, "the full search", fewer, fewer, fewer, at_least=10, note=note)


# What turns the package into one with no seam. The `alert` that each call reads stays, since
# cancellation needs it.
_WITHOUT_SEAM = {
    r"(?<![\w.])(strand|(\w+\.)?runtime)\.simulated\b": "False",
    r"(?m)^( +)(self\.runtime\.switch|(strand\.)?visit|self\._runtime\.expect)\(.*$": r"\1pass",
}


@contextmanager
def _copy(name: str, edits: dict[str, str]) -> Iterator[ModuleType]:
    """Chankit under another name, with each pattern of `edits` replaced, and built afresh."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(chankit.__path__[0])
        built = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
        shutil.copytree(package, Path(folder, name), ignore=built)
        shutil.copy(package.parent / "setup.py", folder)
        paths = [*Path(folder).rglob("*.py"), *Path(folder).rglob("*.pyx")]
        sources = {path: path.read_text("utf-8") for path in paths}
        for pattern, replacement in {r"\bchankit\b": name, **edits}.items():
            edited = {path: re.sub(pattern, replacement, text) for path, text in sources.items()}
            if edited == sources:
                raise AssertionError(f"the seam no longer has {pattern}")
            sources = edited
        for path, text in sources.items():
            path.write_text(text, "utf-8")
        subprocess.run(
            [sys.executable, "setup.py", "-q", "build_ext", "-i"], cwd=folder, check=True
        )
        sys.path.insert(0, folder)
        try:
            yield importlib.import_module(name)
        finally:
            sys.path.remove(folder)


_ITEMS = 200


def _buffered(package: ModuleType) -> int:
    channel, total = package.Channel(1), 0
    for _ in range(10):
        for _ in range(_ITEMS):
            channel.send(1)
            total += channel.recv()
    return total // 10


def _selected(package: ModuleType) -> int:
    channel, idle, total = package.Channel(1), package.Channel(), 0
    for _ in range(_ITEMS):
        package.select(channel.sending(1), idle)
        total += package.select(channel, idle).value
    return total


def _between_threads(package: ModuleType) -> int:
    channel = package.Channel()
    with package.Group() as group:
        group.go(lambda: [channel.send(1) for _ in range(_ITEMS)])
        return sum(channel.recv() for _ in range(_ITEMS))


def _between_coroutines(package: ModuleType) -> int:
    async def run() -> int:
        channel = package.Channel()
        async with package.Group() as group:
            group.go(channel.asend_many, [1] * _ITEMS)
            return sum([await channel.arecv() for _ in range(_ITEMS)])

    return asyncio.run(run())


def _rounds(work: Callable[[ModuleType], int], *packages: ModuleType) -> list[list[float]]:
    """Each package's seconds in each round. The rounds go through every order of the packages."""
    seconds: dict[ModuleType, list[float]] = {package: [] for package in packages}
    for order in itertools.islice(itertools.cycle(itertools.permutations(packages)), 300):
        for package in order:
            start = time.perf_counter()
            total = work(package)
            seconds[package].append(time.perf_counter() - start)
            if total != _ITEMS:
                raise AssertionError(f"{package.__name__} gave a wrong result")
    return list(seconds.values())


def _median_ratio(ours: list[float], theirs: list[float]) -> tuple[float, float, float]:
    """The median of the rounds' ratios, and its 95% confidence interval by the sign test."""
    ratios = sorted(our / their for our, their in zip(ours, theirs, strict=True))
    outside = math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))) - 1
    return statistics.median(ratios), ratios[outside], ratios[-1 - outside]


def seam() -> Iterator[Row]:
    """Time with nothing simulated, over that of a copy of chankit with the seam cut out.

    The copy has no switch points and no tests of `simulated`.
    A machine's speed drifts by far more than 3%, but little within milliseconds. So the figure is
    the median ratio within 300 rounds that short, and the spread is its 95% confidence interval.
    The control is a copy with nothing cut, which shows the method's own error.
    """
    works: dict[str, Callable[[ModuleType], int]] = {
        "send and recv with a buffer": _buffered,
        "select": _selected,
        "unbuffered, two threads": _between_threads,
        "unbuffered, two coroutines": _between_coroutines,
    }
    with _copy("seamless", _WITHOUT_SEAM) as seamless, _copy("control", {}) as control:
        for name, work in works.items():
            ours, without, same = _rounds(work, chankit, seamless, control)
            cost, error = _median_ratio(ours, without), _median_ratio(ours, same)
            note = "{:.3f}x, {:.3f} to {:.3f}; control {:.3f}x".format(*cost, error[0])
            yield Row(f"time of {name}", "no seam", *cost, at_most=1.03, note=note)


if __name__ == "__main__":
    main(speed, reduction, seam)
