import augment
import numpy as np
import pytest

from chankit.gpu import get_device
from tests.gpu.conftest import real_gpu

IMAGES = np.random.default_rng(0).integers(0, 256, (11, 60, 70, 3), "uint8")


def augmented(device, seed, batch_size):
    return np.concatenate(list(augment.augmented(IMAGES, seed, batch_size, device).to_host()))


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_matches_numpy_with_any_batch_size(name):
    device = real_gpu() if name == "cuda" else get_device(name)
    expected = np.stack([augment.augmented_by_numpy(x, n, 3) for n, x in enumerate(IMAGES)])
    assert (expected.shape, expected.dtype) == ((11, 3, 56, 56), "float16")
    for batch_size in (4, 11):
        np.testing.assert_array_equal(augmented(device, 3, batch_size), expected, strict=True)
    assert (augmented(device, 4, 4) != expected).any()


def test_every_crop_and_both_flips_are_drawn():
    numbers = get_device("cpu").upload(np.arange(500))
    choices = augment.choose(numbers, 3, augment.CROP + 1, augment.CROP + 2).to_host()
    assert set(map(tuple, choices)) == set(np.ndindex(2, 3, 2))


@pytest.mark.heavy
def test_pytorch_gets_the_batches(capsys):
    pytest.importorskip("torch")
    augment.main()
    printed = capsys.readouterr().out
    assert "torch.float16 of shape (200, 3, 56, 56)" in printed
    assert printed.endswith("largest difference from NumPy 0.0\n")
