"""Joining a list of nested items into one batch."""

import functools
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from chankit._core.arrays import as_numpy
from chankit._core.nested import NestedDifferently, is_container, map_batch

Allocate = Callable[[tuple[int, ...], Any], Any]


def is_on_device(leaf: object) -> bool:
    return hasattr(type(leaf), "start_download") and getattr(leaf, "device", None) is not None


def stack(items: Iterable[Any]) -> Any:
    """Turn a list of items into one batch, nested as each item is.

    It walks tuples, lists, dicts, subclasses of `dict` and the types given to `nested`. Arrays,
    tensors and numbers become NumPy arrays with a new first axis, which keep any masks. Other
    leaves are gathered in lists.

    Raises:
        ValueError: there are no items, or they differ in nesting or in an array's shape.
        TypeError: an array is on a device, or some items have an array where others have none.
    """
    return stack_into(None, items)


def stack_into(allocate: Allocate | None, items: Iterable[Any]) -> Any:
    """`stack`, into arrays from `allocate(shape, dtype)` if that is given."""
    items = list(items)
    if not items:
        raise ValueError("cannot stack no items")
    try:
        return map_batch(functools.partial(_stack_leaves, allocate), *items)
    except NestedDifferently as error:
        raise ValueError(f"cannot stack items that are nested differently: {error}") from None


def _stack_leaves(allocate: Allocate | None, *leaves: Any) -> Any:
    import numpy as np

    kinds = set(map(type, leaves))
    if kinds == {np.ndarray}:
        return _stack_plain(allocate, _of_one_shape(leaves))
    if kinds in ({int}, {float}, {bool}):
        return np.array(leaves)
    if any(map(is_on_device, leaves)):
        raise TypeError("cannot stack arrays that are on a device: batch before to(device)")
    roles = [_role(leaf, np) for leaf in leaves]
    for index, role in enumerate(roles):
        if role != roles[0]:
            raise TypeError(
                f"cannot stack a {type(leaves[index]).__name__}, in item {index} of the batch, "
                f"with the {type(leaves[0]).__name__} in item 0"
            )
    if roles[0] != "array":
        return list(leaves)
    masked: Any = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
    arrays = [leaf if isinstance(leaf, masked) else as_numpy(leaf) for leaf in leaves]
    if any(issubclass(kind, masked) for kind in kinds):
        return _stack_masked(_of_one_shape(arrays))
    return _stack_plain(allocate, _of_one_shape(arrays))


def _role(leaf: object, np: Any) -> str:
    if is_container(leaf):
        return "container"
    if isinstance(leaf, numbers.Number | np.bool_):
        return "array"
    return "array" if hasattr(leaf, "__array__") and not isinstance(leaf, str | bytes) else "other"


def _of_one_shape(arrays: Sequence[Any]) -> Sequence[Any]:
    shape = arrays[0].shape
    for index, array in enumerate(arrays):
        if array.shape != shape:
            raise ValueError(
                f"cannot stack shape {array.shape}, in item {index} of the batch, "
                f"with shape {shape} in item 0"
            )
    return arrays


def _stack_plain(allocate: Allocate | None, arrays: Sequence[Any]) -> Any:
    import numpy as np

    if allocate is None or (dtype := np.result_type(*{each.dtype for each in arrays})).hasobject:
        return np.stack(arrays)
    return np.stack(arrays, out=allocate((len(arrays), *arrays[0].shape), dtype))


def _stack_masked(arrays: Sequence[Any]) -> Any:
    import numpy as np

    # `np.ma.masked` is a float64, but stands for a missing number of any type.
    present = [array for array in arrays if array is not np.ma.masked]
    missing = np.ma.array(np.zeros((), present[0].dtype if present else float), mask=True)
    batch = np.ma.stack([missing if array is np.ma.masked else array for array in arrays])
    first = next(filter(np.ma.isMaskedArray, present), batch)
    if first.dtype == batch.dtype and first.fill_value != batch.fill_value:
        batch.fill_value = first.fill_value
    return batch
