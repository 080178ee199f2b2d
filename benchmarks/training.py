"""`Pipeline.indexed` beside PyTorch's DataLoader, each with two processes that last.

A round is one shuffled epoch of the same data set, as batches of tensors. The round that warms up
starts the workers of both.
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.harness import Row, interleave, main, ratio
from benchmarks.pipeline import load, photos
from chankit import Pipeline, ProcessPool, stack

WORKERS = 2


class Samples:
    """A sample is an image and its index, by which the image is checked."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.image(index), index

    def image(self, index: int) -> np.ndarray:
        raise NotImplementedError


class Large(Samples):
    def image(self, index: int) -> np.ndarray:
        return np.full((3, 224, 224), index, np.float32)


class Small(Samples):
    def __init__(self, length: int) -> None:
        self.length = length
        self.pixels = np.random.default_rng(0).integers(256, size=(length, 3, 32, 32), dtype="u1")

    def image(self, index: int) -> np.ndarray:
        return self.pixels[index, :, :, ::-1] * np.float32(1 / 255)


class Jpegs(Samples):
    """Each file is another part of a photo, at about the size of ImageNet's."""

    def __init__(self, length: int, folder: str) -> None:
        self.length, self.paths = length, [Path(folder, f"{n}.jpg") for n in range(length)]
        chance = np.random.default_rng(0)
        for path, source in zip(self.paths, photos(length), strict=True):
            with Image.open(source) as photo:
                margins = chance.uniform(0, 0.25, 4) * [1, 1, -1, -1] + [0, 0, 1, 1]
                part = tuple(margins * (photo.size * 2))
                photo.convert("RGB").resize((500, 375), box=part).save(path, quality=90)

    def image(self, index: int) -> np.ndarray:
        return load(self.paths[index])


def _corners(batches: Iterable) -> dict[int, float]:
    """The last value of each image, by its index."""
    found = {}
    for images, indices in batches:
        found.update(zip(indices.tolist(), images[:, -1, -1, -1].tolist(), strict=True))
    return found


def _epochs(work: str, dataset: Samples, batch: int, target: float) -> Iterator[Row]:
    expected = {index: dataset.image(index)[-1, -1, -1].item() for index in range(len(dataset))}
    theirs = DataLoader(dataset, batch, shuffle=True, num_workers=WORKERS, persistent_workers=True)
    with ProcessPool(WORKERS) as pool:
        samples, epochs = Pipeline.indexed(dataset, shuffle=True, executor=pool), itertools.count()
        ours = samples.batch(batch, collate=stack).to_torch()

        def our_epoch() -> dict[int, float]:
            with ours.run(epoch=next(epochs)) as run:
                return _corners(run)

        contenders = {"DataLoader": lambda: _corners(theirs), "chankit": our_epoch}
        seconds = interleave(contenders, expected.__eq__)
    rates = [len(dataset) / statistics.median(seconds[who]) for who in ("chankit", "DataLoader")]
    note = "{:,.0f} against {:,.0f} samples/s".format(*rates)
    yield ratio(work, "DataLoader", *seconds.values(), at_least=target, note=note)


def large() -> Iterator[Row]:
    return _epochs("3x224x224 float32 samples, in batches of 32", Large(1024), 32, 2)


def small() -> Iterator[Row]:
    return _epochs("3x32x32 samples, flipped and scaled, in batches of 64", Small(10_000), 64, 1)


def jpegs() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        work = "distinct JPEGs, decoded and resized, in batches of 32"
        yield from _epochs(work, Jpegs(384, folder), 32, 1)


def resuming() -> Iterator[Row]:
    """From `run` to the first batch, in a shuffled epoch of ten billion samples."""
    loader = Pipeline.indexed(range(10**10), shuffle=True).batch(64)
    with loader.run() as run:
        start = run.state()
    seconds: dict[int, list[float]] = {10**9: [], 0: []}
    for _ in range(101):
        for position, rounds in seconds.items():
            began = time.perf_counter()
            with loader.run(resume=start | {"position": position}) as run:
                next(iter(run))
                rounds.append(time.perf_counter() - began)
                assert run.state()["position"] == position + 64
    note = f"{statistics.median(seconds[10**9]) * 1e3:.1f} ms"
    work = "time to the first batch, resuming at sample 10⁹"
    yield ratio(work, "starting", *seconds.values(), at_most=1.1, note=note)


if __name__ == "__main__":
    main(large, small, jpegs, resuming)
