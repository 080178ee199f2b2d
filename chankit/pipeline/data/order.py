"""The order of a data set's indices in one epoch, at any position, in constant memory.

Stored states mean places in these orders, so they must never change. They use only BLAKE2b and
integer arithmetic, and no library's generator, whose stream could.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final

from chankit.pipeline.data import seeds

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Words = NDArray[Any]  # of uint64

# A Feistel network on a few bits reaches some orders more often than others. So a short data set
# is sorted by random keys instead.
_MOST_SORTED: Final = 4096
_BLOCK: Final = 1024


def shuffled(length: int, seed: int, epoch: int, positions: range) -> Iterator[int]:
    """Yield the index at each of `positions`."""
    import numpy as np

    keys = np.frombuffer(seeds.digest("order", (seed, epoch, length)), "<u8")
    if length <= _MOST_SORTED:
        lots = _mixed(_mixed(np.arange(length, dtype=np.uint64) ^ keys[0]) ^ keys[1])
        yield from map(np.argsort(lots).tolist().__getitem__, positions)  # no two lots are equal
        return
    half = ((length - 1).bit_length() + 1) // 2
    for start in range(0, len(positions), _BLOCK):
        indices = _permuted(np.array(positions[start : start + _BLOCK], np.uint64), half, keys)
        # It permutes up to four times as many. Those past the end go round until they are within.
        while (beyond := np.flatnonzero(indices >= length)).size:
            indices[beyond] = _permuted(indices[beyond], half, keys)
        yield from indices.tolist()


def replacement(length: int, seed: int, epoch: int, position: int, draw: int) -> int:
    """The index to try in place of a sample that has failed."""
    return seeds.number("replacement", (seed, epoch, position, draw)) % length


def _permuted(values: Words, half: int, keys: Words) -> Words:
    """A Feistel network on `2 * half` bits, with a round for each of the eight keys."""
    mask = (1 << half) - 1
    left, right = values >> half, values & mask
    for key in keys:
        left, right = right, (left + _mixed(right ^ key)) & mask
    return left << half | right


def _mixed(words: Words) -> Words:
    """SplitMix64's finalizer: one to one, and each bit affects every other."""
    words = (words ^ words >> 30) * 0xBF58476D1CE4E5B9
    words = (words ^ words >> 27) * 0x94D049BB133111EB
    mixed: Words = words ^ words >> 31
    return mixed
