"""Which samples one rank takes in an epoch, and a place in that epoch as users store it.

A *position* counts through the epoch's order, over all ranks. From a `start`, rank `r` takes
`start + r` and then every `world`th.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from typing import Any, Final

from chankit._core.errors import checked_count, checked_flag
from chankit.pipeline.data import order

VERSION: Final = 1


class Sampler:
    def __init__(
        self, dataset: Sized, shuffle: bool, seed: int, shard: tuple[int, int], even: bool
    ) -> None:
        self._dataset = dataset
        self._shuffle, self._even = checked_flag(shuffle, "shuffle"), checked_flag(even, "even")
        self.seed = checked_count(seed, "seed", 0)
        if not isinstance(shard, tuple | list) or len(shard) != 2:
            raise TypeError(f"shard must be a pair (rank, world), not {shard!r}")
        self._rank = checked_count(shard[0], "shard's rank", 0)
        self._world = checked_count(shard[1], "shard's world")
        if self._rank >= self._world:
            raise ValueError(f"shard's rank must be less than its world, but it is {shard!r}")

    def positions(self, start: int) -> range:
        length = len(self._dataset)
        end = length - (length - start) % self._world if self._even else length
        return range(start + self._rank, end, self._world)

    def samples(self, epoch: int, start: int) -> Iterator[tuple[int, int]]:
        """Each one's position and index."""
        positions, length = self.positions(start), len(self._dataset)
        if not self._shuffle:
            return zip(positions, positions, strict=True)
        return zip(positions, order.shuffled(length, self.seed, epoch, positions), strict=True)

    def replacement(self, epoch: int, position: int, draw: int) -> int:
        return order.replacement(len(self._dataset), self.seed, epoch, position, draw)

    def identity(self) -> dict[str, Any]:
        """All that decides an order, but for the epoch."""
        return {
            "version": VERSION,
            "length": len(self._dataset),
            "seed": self.seed,
            "shuffle": self._shuffle,
        }

    def after(self, position: int, length: int) -> int:
        """The start that follows this rank's `position`, once every rank has come as far."""
        return min(position - self._rank + self._world, length)

    def resumed(self, state: object) -> tuple[int, int]:
        """The epoch and the start that `state` holds."""
        if not isinstance(state, Mapping):
            raise TypeError(f"resume must be a dict from run.state(), not a {type(state).__name__}")
        identity = self.identity()
        for key in *identity, "epoch", "position":
            if key not in state:
                raise ValueError(f"resume is not from run.state(): it has no {key!r}")
            if key in identity and state[key] != identity[key]:
                raise ValueError(
                    f"cannot resume: the state's {key} is {state[key]!r}, "
                    f"but this pipeline's is {identity[key]!r}"
                )
        epoch, start = _stored_count(state, "epoch"), _stored_count(state, "position")
        if start > identity["length"]:
            raise ValueError(f"cannot resume: the state's position, {start}, is past its length")
        return epoch, start


def _stored_count(state: Mapping[str, Any], key: str) -> int:
    try:
        return checked_count(state[key], f"the state's {key}", 0)
    except TypeError as error:
        raise ValueError(*error.args) from None
