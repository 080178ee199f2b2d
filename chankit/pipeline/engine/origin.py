"""What travels beside an item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple


class Origin(NamedTuple):
    """Which of the source's items it stands for. A run that has no use for a field leaves it out.

    Attributes:
        weight: how many. A run accounts for each, so a batch weighs as much as its items.
        index: where the first of them is in its source or data set.
        first, last: their positions in the epoch, under `indexed`.
        piece: tells it from the other items that were made of the same.
    """

    weight: int
    index: int | None = None  # type: ignore[assignment]
    first: int | None = None
    last: int | None = None
    piece: tuple[int, ...] = ()

    def weighing(self, weight: int) -> Origin:
        return Origin(weight, *self[1:])

    def part(self, number: int, weight: int) -> Origin:
        return Origin(weight, self.index, self.first, self.last, (*self.piece, number))


ONE: Final = Origin(1)


def joined(origins: Sequence[Origin]) -> Origin:
    head, weight = origins[0], sum([origin.weight for origin in origins])
    return Origin(weight, head.index, head.first, origins[-1].last, head.piece)
