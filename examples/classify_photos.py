"""Name what is in a folder of photos, with a ResNet-18 that was trained on ImageNet.

    pip install timm
    python examples/classify_photos.py [--photos FOLDER]

timm brings PyTorch, and fetches the weights (47 MB) on first use. Threads decode the next photos
while the model works, and PyTorch reads each batch where it lies, through DLPack.
"""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import photo_files
import timm
import timm.data
import torch

from chankit import Channel, Closed, Failure, Pipeline, Received, select, stack
from chankit.gpu import get_device

MODEL = "hf_hub:timm/resnet18.a1_in1k"
DECODE_SIZE = 512  # Well above the 224 pixels that the model sees.
WORKERS = min(8, os.cpu_count() or 1)


class Label(NamedTuple):
    path: Path
    name: str
    probability: float


def labelling(paths: Iterable[Path]) -> Pipeline[Label]:
    device = get_device() if torch.cuda.is_available() else get_device("cpu")
    model = timm.create_model(MODEL, pretrained=True).eval().to(device.name)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    classes = timm.data.ImageNetInfo()

    def load(path: Path) -> dict[str, Any]:
        return {"path": path, "pixels": prepare(photo_files.read(path, "RGB", DECODE_SIZE))}

    @torch.inference_mode()
    def classify(batch: dict[str, Any]) -> Iterator[Label]:
        best = model(torch.from_dlpack(batch["pixels"])).softmax(1).max(1)
        names = [classes.index_to_description(index) for index in best.indices.tolist()]
        return map(Label, batch["path"], names, best.values.tolist())

    return (
        Pipeline(paths)
        .map(load, workers=WORKERS)
        .batch(16, collate=stack)
        .to(device)
        .flat_map(classify)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description="Name what is in a folder of photos.")
    parser.add_argument("--photos", type=Path, metavar="FOLDER", help="default: scikit-image's")
    paths = photo_files.find(parser.parse_args().photos).values()

    failures = Channel[Failure]()
    with labelling(paths).run(errors=failures) as run:
        while True:
            match select(label=run, failed=failures):
                case Received("label", Label(path, name, probability)):
                    print(f"{probability:4.0%}  {name.split(',')[0]:24}  {str(path)!r}")
                case Received("failed", Failure("load", path, error)):
                    reason = photo_files.reason(error)
                    print(f"Cannot read {str(path)!r}: {reason}", file=sys.stderr)
                case Received("failed", Failure(error=error)) | Closed(_, BaseException() as error):
                    raise error  # No photo is to blame.
                case Closed():
                    break
    print(f"\n{run.stats()}", file=sys.stderr)
    return 1 if run.stats().failed else 0


if __name__ == "__main__":
    photo_files.exit_with(main)
