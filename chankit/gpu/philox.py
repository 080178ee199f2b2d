"""`uniform` and `normal`: random numbers that are a function of a seed and a position.

The generator is Philox4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2,
3" (2011). The seed is its key, and the position is the low half of its counter. `uniform` takes
the first word of the result and `normal` the last two, so they are independent of each other.

The functions of words run as Python on the host, and `backends/numba_philox.py` gives the same
code to both compilers. Each word has 32 bits, and is held in a `uint64`.
"""

import math
import operator
from typing import Any

import numpy as np

_WORD, _BITS = np.uint64(0xFFFF_FFFF), np.uint64(32)
_MULTIPLIERS = np.uint64(0xD251_1F53), np.uint64(0xCD9E_8D57)
_KEY_STEPS = np.uint64(0x9E37_79B9), np.uint64(0xBB67_AE85)


def uniform(seed: int, n: int) -> np.float32:
    """The `n`th `float32` in [0, 1) of `seed`'s sequence: the same on the host and every device.

    Both are integers of 64 bits, and a negative one stands for its two's complement.
    """
    return uniform_of(_as_bits(seed, "seed"), _as_bits(n, "n"))


def normal(seed: int, n: int) -> np.float32:
    """As `uniform`, but from the standard normal distribution, and independent of it.

    It is always finite. Devices may differ in its last bits.
    """
    return normal_of(_as_bits(seed, "seed"), _as_bits(n, "n"))


def philox(counter: Any, high_counter: Any, key: Any) -> Any:
    """The four words for a counter of two `uint64`s and a key of one."""
    a, b, c, d = counter & _WORD, counter >> _BITS, high_counter & _WORD, high_counter >> _BITS
    low_key, high_key = key & _WORD, key >> _BITS
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, c = (second >> _BITS) ^ b ^ low_key, (first >> _BITS) ^ d ^ high_key
        b, d = second & _WORD, first & _WORD
        low_key, high_key = (low_key + _KEY_STEPS[0]) & _WORD, (high_key + _KEY_STEPS[1]) & _WORD
    return a, b, c, d


def fraction(word: Any) -> np.float32:
    """The first 24 bits of a word, which a `float32` holds exactly, as a number in [0, 1)."""
    return np.float32(np.uint32(word >> np.uint64(8))) * np.float32(2.0**-24)


def uniform_of(seed: Any, n: Any) -> np.float32:
    return fraction(philox(n, np.uint64(0), seed)[0])


def normal_of(seed: Any, n: Any) -> np.float32:
    _, _, reach, turn = philox(n, np.uint64(0), seed)
    return box_muller(reach, turn)


def box_muller(reach: Any, turn: Any) -> np.float32:
    above_zero = (np.float32(np.uint32(reach)) + np.float32(0.5)) * np.float32(2.0**-32)
    radius = math.sqrt(np.float32(-2) * np.float32(math.log(above_zero)))
    return np.float32(radius) * np.float32(math.cos(np.float32(2 * math.pi) * fraction(turn)))


def _as_bits(value: int, name: str) -> np.uint64:
    if not -(1 << 63) <= (number := operator.index(value)) < 1 << 64:
        raise OverflowError(f"{name} does not fit in 64 bits")
    return np.uint64(number % (1 << 64))
