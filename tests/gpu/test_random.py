"""`uniform` and `normal`."""

from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from chankit.gpu import kernel, normal, philox, uniform

ONES = (1 << 64) - 1


@kernel
def draw(i, out, seed, first):
    flat, bell = out
    flat[i] = uniform(seed, first + i)
    bell[i] = normal(seed, first + i)


def drawn(device, seed, first, count):
    return [
        x.to_host()
        for x in draw(seed, first, out=(device.empty(count, "f4"), device.empty(count, "f4")))
    ]


@pytest.mark.parametrize(
    ("counter", "high_counter", "key", "words"),
    [  # The known answers of Random123, the generator's reference implementation.
        (0, 0, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (ONES, ONES, ONES, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            0x85A308D3243F6A88,
            0x0370734413198A2E,
            0x299F31D0A4093822,
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_the_generator_is_philox4x32_10(counter, high_counter, key, words):
    found = philox.philox(*np.array([counter, high_counter, key], "uint64"))
    assert " ".join(f"{word:08x}" for word in found) == words


def test_uniform_is_the_top_of_the_first_word():
    assert uniform(0, 0) == 0x6627E8 / (1 << 24)
    assert type(uniform(0, 0)) is type(normal(0, 0)) is np.float32


@pytest.mark.parametrize(("seed", "first"), [(0, 0), (-7, 1 << 40), (1 << 62, -20)])
def test_a_device_draws_what_the_host_does(device, seed, first):
    flat, bell = drawn(device, seed, first, 40)
    assert_array_equal(flat, [uniform(seed, first + n) for n in range(40)])
    assert_allclose(bell, [normal(seed, first + n) for n in range(40)], atol=1e-5)


def test_all_64_bits_of_both_arguments_count():
    pairs = [(0, 0), *[(1 << bit, 0) for bit in range(64)], *[(0, 1 << bit) for bit in range(64)]]
    assert len({uniform(*pair) for pair in pairs}) == len(pairs)
    assert uniform(-1, -1) == uniform(ONES, np.uint64(ONES))
    with pytest.raises(OverflowError, match="seed"):
        uniform(1 << 64, 0)


def test_the_draws_have_their_distributions_and_are_independent(device):
    flat, bell = drawn(device, 1, 0, 200_000)
    levels = np.linspace(0.001, 0.999, 50)
    assert_allclose([(flat < level).mean() for level in levels], levels, atol=0.004)
    below = [(bell < NormalDist().inv_cdf(level)).mean() for level in levels]
    assert_allclose(below, levels, atol=0.004)
    series = [flat, bell, abs(bell), np.roll(flat, 1), drawn(device, 2, 0, len(flat))[0]]
    assert_allclose(np.corrcoef(series), np.eye(len(series)), atol=0.01)


def test_the_extreme_words_stay_in_range():
    least, most = np.uint64(0), np.uint64(0xFFFF_FFFF)
    assert philox.fraction(least) == 0
    assert philox.fraction(most) < 1
    assert all(np.isfinite(philox.box_muller(a, b)) for a in (least, most) for b in (least, most))


def test_a_seed_must_be_an_integer(device):
    with pytest.raises(TypeError, match="uniform takes two integers"):
        drawn(device, 0.5, 0, 1)
