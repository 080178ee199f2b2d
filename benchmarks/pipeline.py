"""Pipelines beside threads and queues wired by hand, streamable, SPDL and PyTorch's DataLoader."""

import importlib.util
import itertools
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks.harness import Row, figure, interleave, main, ratio
from chankit import Pipeline, stack

WORKERS = 2
BATCH = 16


def installed(peer: str) -> bool:
    return importlib.util.find_spec(peer) is not None


def missing(work: str, peer: str) -> Row:
    nan = float("nan")
    return Row(work, peer, nan, nan, nan, note=f"missing: {peer} is not installed")


def same(item):
    return item


def no_ops_chankit(source: Iterator[int]) -> Iterable[int]:
    return Pipeline(source).map(same).map(same).map(same)


def no_ops_by_hand(source: Iterator[int]) -> Iterator[int]:
    queues = [queue.Queue(32) for _ in range(4)]

    def feed():
        for item in source:
            queues[0].put(item)
        queues[0].put(None)

    def work(inbox, outbox):
        while (item := inbox.get()) is not None:
            outbox.put(same(item))
        outbox.put(None)

    threads = [threading.Thread(target=work, args=queues[i : i + 2]) for i in range(3)]
    threads.append(threading.Thread(target=feed))
    for thread in threads:
        thread.start()
    yield from iter(queues[3].get, None)
    for thread in threads:
        thread.join()


def no_ops_streamable(source: Iterator[int]) -> Iterable[int]:
    from streamable import stream

    items = stream(source)
    for _ in range(3):
        items = items.map(same, concurrency=2)
    return items


def no_ops_spdl(source: Iterator[int]) -> Iterator[int]:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(source).pipe(same).pipe(same).pipe(same)
    pipeline = builder.add_sink(32).build(num_threads=3)
    with pipeline.auto_stop():
        yield from pipeline


def no_ops() -> Iterator[Row]:
    """Integers from a generator, through three stages that do nothing, each on its own threads.

    The queues hold 32, as chankit's channels do. streamable gets `concurrency=2`, the least at
    which it uses threads: at 1 it is a chain of generators.
    """
    yield per_item("threads and queue.Queue", no_ops_by_hand, 20_000, target=4, rounds=11)
    for peer, run, count, rounds in [
        ("streamable", no_ops_streamable, 5_000, 7),
        ("SPDL", no_ops_spdl, 3_000, 3),
    ]:
        if installed(peer.lower()):
            yield per_item(peer, run, count, target=10, rounds=rounds)
        else:
            yield missing("three no-op stages", peer)


def per_item(peer: str, theirs: Callable, count: int, target: float, rounds: int) -> Row:
    """The clock runs from the first item to the last, so starting and stopping are left out.

    Only two take turns, so that each pair of rounds meets the same drift in speed.
    """
    seconds: dict[Callable, list[float]] = {theirs: [], no_ops_chankit: []}

    def turn(build: Callable) -> int:
        items = iter(build(item for item in range(count)))
        total, start = next(items), time.perf_counter()
        total += sum(itertools.islice(items, count - 1))
        seconds[build].append((time.perf_counter() - start) / (count - 1))
        return total + sum(items)

    turns = {peer: lambda: turn(theirs), "chankit": lambda: turn(no_ops_chankit)}
    interleave(turns, sum(range(count)).__eq__, rounds)
    their_times, our_times = (times[1:] for times in seconds.values())  # the first round warms up
    ours, others = (statistics.median(times) * 1e6 for times in (our_times, their_times))
    work, note = f"three no-op stages, {count:,} items", f"{ours:.1f} against {others:.1f} µs"
    return ratio(work, peer, their_times, our_times, at_least=target, note=note)


def make_photos(count: int, folder: str) -> list[Path]:
    """Distinct JPEGs of about ImageNet's size, each another part of a photo from a package."""
    import numpy as np
    from PIL import Image

    roots = [Path(importlib.util.find_spec(name).origin).parent for name in ("skimage", "sklearn")]
    sources = sorted([*roots[0].glob("data/*.jpg"), *roots[1].glob("datasets/images/*.jpg")])
    chance = np.random.default_rng(0)
    for n, source in zip(range(count), itertools.cycle(sources)):
        with Image.open(source) as photo:
            margins = chance.uniform(0, 0.25, 4) * [1, 1, -1, -1] + [0, 0, 1, 1]
            part = photo.convert("RGB").resize((500, 375), box=tuple(margins * (photo.size * 2)))
            part.save(Path(folder, f"{n}.jpg"), quality=90)
    return photos_in(folder)


def photos_in(folder: str) -> list[Path]:
    return sorted(Path(folder).iterdir())


def load(path: Path):
    import numpy as np
    from PIL import Image

    with Image.open(path) as image:
        image.draft("RGB", (224, 224))
        return np.array(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))


def epoch_chankit(paths: list[Path]) -> Iterable:
    return Pipeline(paths).map(load, workers=WORKERS).batch(BATCH, collate=stack)


def epoch_spdl(paths: list[Path]) -> Iterable:
    import numpy as np
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(paths)
    builder = builder.pipe(load, concurrency=WORKERS, output_order="input")
    pipeline = builder.aggregate(BATCH).pipe(np.stack).add_sink(2).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield from pipeline


class Photos:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int):
        return load(self.paths[index])


def epoch_torch(paths: list[Path], **options) -> Iterable:
    from torch.utils.data import DataLoader

    return DataLoader(Photos(paths), BATCH, num_workers=WORKERS, **options)


def fingerprint(batches: Iterable) -> list[list[int]]:
    return [batch[:, 100, 100, 0].tolist() for batch in batches]


def jpegs() -> Iterator[Row]:
    """Decode, resize to 224 by 224 and batch JPEGs in order, with two workers.

    All run the same Pillow function, and a round is one epoch. The DataLoader keeps its processes
    between epochs, while the others start their threads in each.
    """
    with tempfile.TemporaryDirectory() as folder:
        yield from epochs_of(make_photos(384, folder))


def epochs_of(paths: list[Path]) -> Iterator[Row]:
    work = f"decode, resize and batch {(count := len(paths))} distinct JPEGs"
    expected = fingerprint(stack(map(load, paths[i : i + BATCH])) for i in range(0, count, BATCH))
    epochs: dict[str, Callable[[], Iterable]] = {"chankit": lambda: epoch_chankit(paths)}
    if installed("spdl"):
        epochs["SPDL"] = lambda: epoch_spdl(paths)
    if installed("torch"):
        persistent = epoch_torch(paths, persistent_workers=True)
        epochs["DataLoader"] = lambda: persistent
    seconds = interleave(
        {name: lambda epoch=epoch: fingerprint(epoch()) for name, epoch in epochs.items()},
        lambda result: result == expected,
    )
    note = f"{count / statistics.median(seconds['chankit']):.0f} photos/s"
    for name in "SPDL", "DataLoader":
        if name in seconds:
            yield ratio(work, name, seconds[name], seconds["chankit"], at_least=1, note=note)
        else:
            yield missing(work, name)


def peak_megabytes(statement: str, **environment: str) -> float:
    """The most memory that a new interpreter and its children hold, shared pages counted once."""
    import psutil

    process = psutil.Popen(
        [sys.executable, "-c", f"from benchmarks.pipeline import *; {statement}"],
        env=os.environ | environment,
    )
    peak = 0
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        except psutil.Error:  # one of them has just ended
            pass
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, statement)
    return peak / 1e6


def large_items(count: int) -> None:
    pipeline = Pipeline(range(count)).map(lambda _: b"x" * 200_000, workers=WORKERS).batch(8)
    for _ in pipeline:
        time.sleep(0.001)


def memory() -> Iterator[Row]:
    """The peak proportional set size of a whole program, sampled every 20 ms (Linux).

    The JPEG programs run three epochs of 64, and the DataLoader's includes PyTorch itself. The
    other makes items of 200 kB faster than its consumer takes them. glibc keeps an arena for each
    thread, and each has a peak of its own, which a short run may not reach. Hence two rows.
    """
    work = "peak memory for JPEGs, ours over theirs"
    epochs = "[fingerprint(epoch_{}(photos_in({!r}))) for _ in range(3)]"
    if installed("torch"):
        with tempfile.TemporaryDirectory() as folder:
            make_photos(64, folder)
            ours, theirs = (
                peak_megabytes(epochs.format(by, folder)) for by in ("chankit", "torch")
            )
        note = f"{ours:.0f} against {theirs:.0f} MB"
        yield ratio(work, "DataLoader", [ours], [theirs], at_most=0.5, note=note)
    else:
        yield missing(work, "DataLoader")
    for work, arenas, target in [
        ("peak memory for 30,000 items", {}, None),
        ("peak memory for 30,000 items, one arena", {"MALLOC_ARENA_MAX": "1"}, 1.1),
    ]:
        few, many = (peak_megabytes(f"large_items({n})", **arenas) for n in (3_000, 30_000))
        note = f"{many:.0f} against {few:.0f} MB"
        yield ratio(work, "3,000 items", [many], [few], at_most=target, note=note)


def collatz_steps(start: int) -> int:
    steps = 0
    for n in range(start, start + 5_000):
        while n > 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


def processes() -> Iterator[Row]:
    """A pure-Python stage of 64 items, on two processes and on one, start and stop included."""
    starts = range(100_000, 164_000, 1_000)
    expected = list(map(collatz_steps, starts))
    seconds = interleave(
        {
            name: lambda n=n: list(
                Pipeline(starts).map(collatz_steps, workers=n, executor="processes")
            )
            for name, n in {"one": 1, "two": 2}.items()
        },
        lambda result: result == expected,
        rounds=3,
    )
    work = "a pure-Python stage on two processes"
    yield ratio(work, "one worker", seconds["one"], seconds["two"], at_least=1.7)
    yield figure(
        "one item of that stage", statistics.median(seconds["one"]) / len(starts) * 1e3, "ms"
    )


if __name__ == "__main__":
    main(no_ops, jpegs, memory, processes)
