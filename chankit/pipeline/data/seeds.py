"""Random numbers that repeat. Each depends on a key alone, and different keys' are unrelated."""

from __future__ import annotations

import hashlib
import random
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.random import Generator

Key = tuple[int | str, ...]


def digest(purpose: str, key: Key) -> bytes:
    """64 bytes. Stored states imply orders that come from these, so they must never change."""
    return hashlib.blake2b(f"{purpose} {' '.join(map(str, key))}".encode()).digest()


def number(purpose: str, key: Key) -> int:
    return int.from_bytes(digest(purpose, key)[:16], "little")


def generator(key: Key) -> Generator:
    import numpy as np

    return np.random.Generator(np.random.PCG64(number("rng", key)))


def seed_globals(key: Key) -> None:
    """Each differently, since all three are the same algorithm."""
    import numpy as np

    seeds = memoryview(digest("globals", key)).cast("Q")
    random.seed(seeds[0])
    np.random.seed(seeds[1] >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seeds[2])  # `torch.manual_seed` does every GPU's too
