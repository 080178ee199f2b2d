"""An operation's arguments, with holes where a run puts its values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from chankit._core.nested import flatten, is_leaf

Reference = TypeVar("Reference")


class Arguments(Generic[Reference]):
    """`refer` tells what a leaf stands for, or gives `None` for a constant."""

    __slots__ = ("_holes", "_keywords", "_template", "references")

    def __init__(
        self,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        refer: Callable[[object], Reference | None],
    ) -> None:
        template = (*args, *keywords.values())
        self._keywords = tuple(keywords)
        references: list[Reference] = []
        holes: list[tuple[int, Callable[[Iterator[Any]], Any]]] = []
        for position, argument in enumerate(template):
            if is_leaf(argument):
                if (reference := refer(argument)) is not None:
                    references.append(reference)
                    holes.append((position, next))
                continue
            leaves, nest = flatten(argument)
            found = {at: each for at, each in enumerate(map(refer, leaves)) if each is not None}
            if found:  # Otherwise the function gets the caller's own container.
                references += found.values()
                holes.append((position, partial(_nested, nest, leaves, tuple(found))))
        self.references = tuple(references)
        only_holes = not keywords and [take for _, take in holes] == [next] * len(args)
        self._holes = None if only_holes else tuple(holes)
        self._template = () if only_holes else template

    def fill(self, values: list[Any]) -> list[Any]:
        """The arguments, keywords' last, given a value for each reference."""
        if self._holes is None:
            return values
        filled, supply = list(self._template), iter(values)
        for position, take in self._holes:
            filled[position] = take(supply)
        return filled

    def call(self, function: Callable[..., Any], values: list[Any]) -> Any:
        filled = self.fill(values)
        if not self._keywords:
            return function(*filled)
        split = -len(self._keywords)
        return function(*filled[:split], **dict(zip(self._keywords, filled[split:], strict=True)))


def _nested(
    nest: Callable[[Iterable[Any]], Any],
    leaves: list[Any],
    holes: tuple[int, ...],
    supply: Iterator[Any],
) -> Any:
    leaves = leaves.copy()
    for at in holes:
        leaves[at] = next(supply)
    return nest(leaves)
