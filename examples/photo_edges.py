"""Find the edges in a folder of photos, on a GPU if there is one.

    python examples/photo_edges.py [--photos FOLDER] [--results FOLDER]

Threads decode and save while the device computes, and bounded channels between them keep memory
flat however many photos there are. Reading and writing the files is in photo_files.py.
"""

import argparse
import math
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import photo_files
from photo_files import Photo, reason
from tqdm import tqdm

from chankit import (
    ArraySpec,
    Channel,
    Closed,
    Failure,
    Pipeline,
    Received,
    RunStats,
    go,
    select,
    stack,
)
from chankit.gpu import Device, get_device, kernel

SIZE = 512  # Larger photos are shrunk to fit in this square.
MARGIN = 2  # Each of the two kernels uses up one pixel on every side.
WORKERS = min(8, os.cpu_count() or 1)


def inner(frames: Any, dtype: str) -> ArraySpec:
    count, height, width = frames.shape
    return ArraySpec(dtype, (count, height - 2, width - 2))


# A kernel computes one element of `out`. The same code is compiled for CUDA or for the CPU.
@kernel(out=lambda f: inner(f, "float32"))
def blur(i, out, f):
    n, y, x = i
    above = f[n, y, x] + 2.0 * f[n, y, x + 1] + f[n, y, x + 2]
    level = f[n, y + 1, x] + 2.0 * f[n, y + 1, x + 1] + f[n, y + 1, x + 2]
    below = f[n, y + 2, x] + 2.0 * f[n, y + 2, x + 1] + f[n, y + 2, x + 2]
    out[i] = (above + 2 * level + below) / 16


@kernel(out=lambda f: inner(f, "uint8"))
def sobel(i, out, f):
    n, y, x = i
    left = f[n, y, x] + 2 * f[n, y + 1, x] + f[n, y + 2, x]
    right = f[n, y, x + 2] + 2 * f[n, y + 1, x + 2] + f[n, y + 2, x + 2]
    above = f[n, y, x] + 2 * f[n, y, x + 1] + f[n, y, x + 2]
    below = f[n, y + 2, x] + 2 * f[n, y + 2, x + 1] + f[n, y + 2, x + 2]
    out[i] = min(255.0, math.sqrt((right - left) ** 2 + (below - above) ** 2))


def load(photo: Photo) -> dict[str, Any]:
    """Photos stack only if they have one shape, so each is padded with its own border."""
    grey = photo_files.read_grey(photo.source, SIZE)
    photo.height, photo.width = grey.shape
    padding = [(MARGIN, MARGIN + SIZE - length) for length in grey.shape]
    return {"photo": photo, "pixels": np.pad(grey, padding, mode="edge")}


def unstack(batch: dict[str, Any]) -> Iterator[tuple[Photo, np.ndarray]]:
    for photo, pixels in zip(batch["photo"], batch["pixels"], strict=True):
        yield photo, pixels[: photo.height, : photo.width]


def save(result: tuple[Photo, np.ndarray]) -> Photo:
    photo, edges = result
    photo_files.write_png(edges, photo.target)
    return photo


def edge_pipeline(photos: list[Photo], device: Device) -> Pipeline[Photo]:
    return (
        Pipeline(photos)
        .map(load, workers=WORKERS)
        .batch(8, collate=stack)
        .to(device)
        .map(blur, at="pixels")
        .map(sobel, at="pixels")
        .to_host()
        .flat_map(unstack)
        .map(save, workers=WORKERS)
    )


def find_edges(
    photos: list[Photo], device: Device, stop: Channel[None]
) -> tuple[list[Photo], RunStats]:
    """Work until all is done or `stop` is closed. Return the saved photos and the statistics."""
    saved: list[Photo] = []
    failures = Channel[Failure]()
    with (
        edge_pipeline(photos, device).run(errors=failures) as run,
        tqdm(total=len(photos), unit="photo", disable=None) as bar,
    ):
        while True:
            match select(stop=stop, saved=run, failed=failures, biased=True):
                case Received("saved", photo):
                    saved.append(photo)
                case Received("failed", Failure("load", photo, error)):
                    bar.write(f"Cannot read {str(photo.source)!r}: {reason(error)}", sys.stderr)
                case Received("failed", Failure("save", (photo, _), error)):
                    bar.write(f"Cannot write {str(photo.target)!r}: {reason(error)}", sys.stderr)
                case Received("failed", Failure(error=error)) | Closed(_, BaseException() as error):
                    raise error  # No photo is to blame.
                case Closed():
                    break
            bar.update()
    return saved, run.stats()


def main() -> int:
    parser = argparse.ArgumentParser(description="Find the edges in a folder of photos.")
    parser.add_argument("--photos", type=Path, metavar="FOLDER", help="default: scikit-image's")
    parser.add_argument("--results", type=Path, metavar="FOLDER", default=Path("results"))
    options = parser.parse_args()
    results = options.results.expanduser()
    photos = photo_files.plan(options.photos, results)

    device = get_device()
    print(f"Compiling the kernels for {device}...", flush=True)
    sobel(blur(device.zeros((1, 8, 8), "uint8"))).to_host()

    # A handler may interrupt the select, which then holds `stop`. So another task closes it.
    stop = Channel[None]()
    signal.signal(signal.SIGINT, lambda *_: go(stop.close))
    saved, stats = find_edges(photos, device, stop)
    if saved and not stop.closed:
        photo_files.write_contact_sheet(saved, results)

    print(f"\n{stats}\n")
    print(f"Saved {len(saved)} of {len(photos)} photos in {str(results)!r}.")
    print(f"Device: {device}. {len(saved) / stats.seconds:.1f} photos per second.")
    return 130 if stop.closed else 1 if stats.failed else 0


if __name__ == "__main__":
    photo_files.exit_with(main)
