"""Pipelines beside threads and queues wired by hand, streamable, SPDL and PyTorch's DataLoader."""

import importlib.util
import os
import queue
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks.harness import Row, figure, interleave, main, ratio
from chankit import Pipeline, stack

NO_OPS = 20_000
WORKERS = 2
BATCH = 16


def installed(peer: str) -> bool:
    return importlib.util.find_spec(peer) is not None


def missing(work: str, peer: str) -> Row:
    nan = float("nan")
    return Row(work, peer, nan, nan, nan, note=f"missing: {peer} is not installed")


def same(item):
    return item


def no_ops_chankit(count: int) -> int:
    return sum(Pipeline(range(count)).map(same).map(same).map(same))


def no_ops_from_generator(count: int) -> int:
    return sum(Pipeline(item for item in range(count)).map(same).map(same).map(same))


def no_ops_by_hand(count: int) -> int:
    queues = [queue.Queue(32) for _ in range(4)]

    def feed():
        for item in range(count):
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
    total = sum(iter(queues[3].get, None))
    for thread in threads:
        thread.join()
    return total


def no_ops_streamable(count: int) -> int:
    from streamable import stream

    items = stream(range(count))
    for _ in range(3):
        items = items.map(same, concurrency=2)
    return sum(items)


def no_ops_spdl(count: int) -> int:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(range(count)).pipe(same).pipe(same).pipe(same)
    pipeline = builder.add_sink(32).build(num_threads=3)
    with pipeline.auto_stop():
        return sum(pipeline)


def no_ops() -> Iterator[Row]:
    """Integers through three stages that do nothing, each stage off the consumer's thread.

    Times are per item and include starting and stopping. The queues hold 32, as chankit's channels
    do. streamable gets `concurrency=2`, the least at which it uses threads: at 1 it is a chain of
    generators. The slow peers get fewer items. chankit reads a `range` or a list without a thread,
    so the last row gives it a generator, which needs one.
    """
    work, by_hand = "three no-op stages, per item", "threads and queue.Queue"
    yield per_item(work, no_ops_chankit, by_hand, no_ops_by_hand, NO_OPS, target=2)
    for peer, run, count, rounds in [
        ("streamable", no_ops_streamable, 3_000, 11),
        ("SPDL", no_ops_spdl, 1_000, 3),
    ]:
        if installed(peer.lower()):
            yield per_item(work, no_ops_chankit, peer, run, count, target=10, rounds=rounds)
        else:
            yield missing(work, peer)
    work += ", from a generator"
    yield per_item(work, no_ops_from_generator, by_hand, no_ops_by_hand, NO_OPS, target=4)


def per_item(
    work: str,
    ours: Callable[[int], int],
    peer: str,
    theirs: Callable[[int], int],
    their_count: int,
    target: float | None = None,
    rounds: int = 11,
) -> Row:
    """Only two take turns, so that each pair of rounds meets the same drift in speed."""
    runs = {"chankit": (ours, NO_OPS), peer: (theirs, their_count)}
    seconds = interleave(
        {name: lambda run=run, n=n: (run(n), n) for name, (run, n) in runs.items()},
        lambda result: result[0] == sum(range(result[1])),
        rounds,
    )
    each = {name: [s / runs[name][1] for s in samples] for name, samples in seconds.items()}
    note = " against ".join(f"{statistics.median(each[who]) * 1e6:.1f}" for who in runs) + " us"
    return ratio(work, peer, each[peer], each["chankit"], at_least=target, note=note)


def photos(count: int) -> list[Path]:
    """An epoch of the JPEGs that scikit-image and scikit-learn ship, over and over."""
    roots = [Path(importlib.util.find_spec(name).origin).parent for name in ("skimage", "sklearn")]
    found = sorted([*roots[0].glob("data/*.jpg"), *roots[1].glob("datasets/images/*.jpg")])
    return (found * count)[:count]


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

    All run the same Pillow function. A round is one whole epoch, so it includes starting the
    workers, except for the DataLoader that keeps its own between epochs.
    """
    yield from epochs_of(64, rounds=9, loader_target=1.2)
    yield from epochs_of(192, rounds=5, loader_target=None)


def epochs_of(count: int, rounds: int, loader_target: float | None) -> Iterator[Row]:
    work, paths = f"decode, resize and batch {count} JPEGs", photos(count)
    expected = fingerprint(stack(map(load, paths[i : i + BATCH])) for i in range(0, count, BATCH))
    epochs: dict[str, Callable[[], Iterable]] = {"chankit": lambda: epoch_chankit(paths)}
    if installed("spdl"):
        epochs["SPDL"] = lambda: epoch_spdl(paths)
    if installed("torch"):
        persistent = epoch_torch(paths, persistent_workers=True)
        epochs["DataLoader"] = lambda: epoch_torch(paths)
        epochs["DataLoader, persistent workers"] = lambda: persistent
    seconds = interleave(
        {name: lambda epoch=epoch: fingerprint(epoch()) for name, epoch in epochs.items()},
        lambda result: result == expected,
        rounds,
    )
    note = f"{count / statistics.median(seconds['chankit']):.0f} photos/s"
    for name, target in {
        "SPDL": 1,
        "DataLoader": loader_target,
        "DataLoader, persistent workers": None,
    }.items():
        if name in seconds:
            yield ratio(work, name, seconds[name], seconds["chankit"], at_least=target, note=note)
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
    epochs = "[fingerprint(epoch_{}(photos(64))) for _ in range(3)]"
    if installed("torch"):
        ours, theirs = (peak_megabytes(epochs.format(who)) for who in ("chankit", "torch"))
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
