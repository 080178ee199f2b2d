"""Joining a list of nested items into one batch."""

import numbers
from collections.abc import Iterable
from typing import Any

from chankit._core.nested import is_leaf, map_leaves


def is_on_device(leaf: object) -> bool:
    return hasattr(leaf, "start_download") and getattr(leaf, "device", None) is not None


def stack(items: Iterable[Any]) -> Any:
    """Turn a list of items into one batch, nested as each item is.

    Arrays and numbers are stacked along a new first axis. Other leaves are gathered in lists.

    Raises:
        ValueError: there are no items, or they differ in nesting or in an array's shape.
        TypeError: an array is on a device, or some items have an array where others have none.
    """
    items = list(items)
    if not items:
        raise ValueError("cannot stack no items")
    if is_leaf(items[0]):
        return _stack_leaves(*items)
    try:
        columns = map_leaves(_Column, *items)
    except ValueError as error:
        raise ValueError(f"cannot stack items that are nested differently: {error}") from None
    return map_leaves(lambda column: _stack_leaves(*column.leaves), columns)


class _Column:
    """What the items have at one place, as a single leaf."""

    def __init__(self, *leaves: Any) -> None:
        self.leaves = leaves


def _stack_leaves(*leaves: Any) -> Any:
    import numpy as np

    if any(map(is_on_device, leaves)):
        raise TypeError("cannot stack arrays that are on a device: batch before to(device)")
    numeric = [
        isinstance(leaf, numbers.Number | np.bool_)
        or (hasattr(leaf, "__array__") and not isinstance(leaf, str | bytes))
        for leaf in leaves
    ]
    if not any(numeric) and all(map(is_leaf, leaves)):
        return list(leaves)
    if not all(numeric):
        kinds = list(zip(numeric, map(is_leaf, leaves), strict=True))
        odd = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
        raise TypeError(
            f"cannot stack a {type(leaves[odd]).__name__}, in item {odd} of the batch, "
            f"with the {type(leaves[0]).__name__} in item 0"
        )
    arrays = [np.asarray(leaf) for leaf in leaves]
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"cannot stack shape {array.shape}, in item {index} of the batch, "
                f"with shape {arrays[0].shape} in item 0"
            )
    return np.stack(arrays)
