"""Augment batches of images on the device, and hand them to PyTorch.

The images go up as bytes, in NHWC order. One kernel draws a crop and a flip for each. Another
applies them, normalises, and writes float16 in NCHW order. The draws depend only on the seed and
the image's number, so they are the same with any batch size, and on any device.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chankit import ArraySpec, Pipeline, stack
from chankit.gpu import Device, DeviceArray, get_device, kernel, uniform

CROP = 56
MEAN = 255 * np.array([0.485, 0.456, 0.406], "float32")
DEVIATION = 255 * np.array([0.229, 0.224, 0.225], "float32")

Image = NDArray[np.uint8]


@kernel(out=ArraySpec("int32", (None, 3)), over="numbers")
def choose(i, out, numbers, seed, height, width):
    """The top and left of image `i`'s crop, and whether it is flipped."""
    first = 3 * numbers[i]
    out[i, 0] = int(uniform(seed, first) * (height - CROP + 1))
    out[i, 1] = int(uniform(seed, first + 1) * (width - CROP + 1))
    out[i, 2] = uniform(seed, first + 2) < 0.5


@kernel(out=ArraySpec("float16", (None, 3, CROP, CROP)))
def crop_and_normalise(i, out, images, choices, mean, deviation):
    image, channel, row, column = i
    if choices[image, 2]:
        column = CROP - 1 - column
    pixel = images[image, choices[image, 0] + row, choices[image, 1] + column, channel]
    out[i] = (np.float32(pixel) - mean[channel]) / deviation[channel]


def augmented(images: Iterable[Image], seed: int, batch_size: int, device: Device) -> Pipeline[Any]:
    """Batches on `device`. Pass another seed for each epoch."""
    mean, deviation = device.upload(MEAN), device.upload(DEVIATION)

    def augment(batch: tuple[DeviceArray, DeviceArray]) -> DeviceArray:
        numbers, pixels = batch
        _, height, width, channels = pixels.shape
        if min(height, width) < CROP or channels != 3:  # A GPU would not check the indices.
            raise ValueError(f"images must be RGB, and at least {CROP} pixels each way")
        return crop_and_normalise(pixels, choose(numbers, seed, height, width), mean, deviation)

    return Pipeline(enumerate(images)).batch(batch_size, collate=stack).to(device).map(augment)


def augmented_by_numpy(image: Image, number: int, seed: int) -> NDArray[np.float16]:
    """The same for one image. On the host, `uniform` gives the numbers that it gives a kernel."""
    down, across, flip = (float(uniform(seed, 3 * number + draw)) for draw in range(3))
    height, width, _ = image.shape
    top, left = int(down * (height - CROP + 1)), int(across * (width - CROP + 1))
    crop = image[top : top + CROP, left : left + CROP]
    if flip < 0.5:
        crop = crop[:, ::-1]
    return ((crop - MEAN) / DEVIATION).astype("float16").transpose(2, 0, 1)


def main() -> None:
    import torch

    images = np.random.default_rng(0).integers(0, 256, (200, 64, 80, 3), "uint8")
    seed, device = 7, get_device()
    tensors = torch.cat(list(augmented(images, seed, 32, device).to_torch()))
    print(f"PyTorch has {tensors.dtype} of shape {tuple(tensors.shape)}, on {tensors.device}")
    expected = np.stack([augmented_by_numpy(image, n, seed) for n, image in enumerate(images)])
    print(f"largest difference from NumPy {np.abs(tensors.cpu().numpy() - expected).max()}")


if __name__ == "__main__":
    main()
