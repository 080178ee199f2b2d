"""Train a PyTorch network on two ranks, from image files, and resume after a kill.

    pip install torch
    python examples/train_digits.py [--folder FOLDER] [--workers 1] [--epochs 5]

The folder gets the digits as PNG files, one of them corrupt, and a checkpoint. Kill the program at
any moment, and start it again with the same folder and any number of workers. It ends with the
weights of an unbroken run, bit for bit. Without `--folder`, it works in a temporary one.

The data is the copy of UCI's "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak) that comes with scikit-learn.
"""

import argparse
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import distributed, nn
from torch.optim import SGD, Optimizer

from chankit import Failure, Group, Pipeline, ProcessPool, stack

RANKS, BATCH, SEED = 2, 16, 7
STEPS_PER_CHECKPOINT = 10
TRAINING_IMAGES, CORRUPT_IMAGE = 1400, 13
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class DigitFiles:
    """Files named NUMBER-DIGIT.png. A sample is 64 floats from 0 to 1, and the digit."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*.png"))  # An index must mean one file in every run.

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path = self.paths[index]
        with Image.open(path) as image:
            return np.asarray(image, np.float32).ravel() / 240, int(path.stem[-1])


def write_images(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    unfinished = folder.with_suffix(".part")
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        part = "training" if number < TRAINING_IMAGES else "held-out"
        path = unfinished / part / f"{number:04}-{digit}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels * 15)).save(path)
        if number == CORRUPT_IMAGE:
            os.truncate(path, 60)
    unfinished.rename(folder)


def add_noise(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return pixels + 0.1 * rng.standard_normal(pixels.shape, np.float32)


def network() -> nn.Module:
    torch.manual_seed(SEED)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def save(checkpoint: Path, model: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Replace the checkpoint in one step, so that a kill leaves the old one or the new."""
    unfinished = checkpoint.with_suffix(".part")
    contents = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": state}
    torch.save(contents, unfinished)
    unfinished.replace(checkpoint)


def train(rank: int, folder: Path, pool: ProcessPool, epochs: int) -> None:
    files, checkpoint = DigitFiles(folder / "images" / "training"), folder / "checkpoint.pt"
    # "replace" keeps the ranks in step: one that skipped a file could end an epoch a step early.
    samples = Pipeline.indexed(
        files, shuffle=True, seed=SEED, shard=(rank, RANKS), on_error="replace", executor=pool
    )
    loader = samples.map(add_noise, at=0, rng=True).batch(BATCH, collate=stack).to_torch()

    def report(failure: Failure) -> None:
        print(f"replaced {files.paths[failure.position].name}: {failure.error}", flush=True)

    model = network()
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)
    state = None
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        state = saved["loader"]
        if rank == 0:
            print(f"resuming epoch {state['epoch']} at position {state['position']}", flush=True)
    together = nn.parallel.DistributedDataParallel(model)

    for epoch in range(state["epoch"] if state else 0, epochs):
        with loader.run(epoch=epoch, resume=state, errors=report) as run:
            for step, (images, digits) in enumerate(run, 1):
                optimizer.zero_grad()
                nn.functional.cross_entropy(together(images), digits).backward()
                optimizer.step()
                # The ranks have taken equally many steps, so one rank's state serves both.
                if rank == 0 and step % STEPS_PER_CHECKPOINT == 0:
                    save(checkpoint, model, optimizer, run.state())
        state = None
        if rank == 0:
            save(checkpoint, model, optimizer, run.state())
            print(f"epoch {epoch}: {accuracy(model, folder):.1%} of held-out digits", flush=True)


@torch.no_grad()
def accuracy(model: nn.Module, folder: Path) -> float:
    files = DigitFiles(folder / "images" / "held-out")
    batches = Pipeline.indexed(files).batch(128, collate=stack).to_torch()
    right = sum(int((model(images).argmax(1) == digits).sum()) for images, digits in batches)
    return right / len(files)


def run_rank(rank: int, meeting: Path, folder: Path, workers: int, epochs: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=RANKS)
    try:
        with ProcessPool(workers) as pool:
            train(rank, folder, pool, epochs)
    finally:
        distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on two ranks, and resume after a kill.")
    parser.add_argument("--folder", type=Path, help="keeps the images and the checkpoint")
    parser.add_argument("--workers", type=int, default=1, help="loading processes for each rank")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.workers, arguments.epochs) < 1:
        parser.error("--workers and --epochs must be at least 1")

    with TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "images").exists():
            write_images(folder / "images")
        meeting = Path(scratch, "ranks")  # New each time: a killed run leaves its own stale.
        with Group() as ranks:
            for rank in range(RANKS):
                ranks.spawn(run_rank, rank, meeting, folder, arguments.workers, arguments.epochs)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")
