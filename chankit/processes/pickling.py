"""The picklers of items and of calls. Each pickles one object, and `pickle.loads` undoes it.

With a `Parcel`, large arrays go into its blocks. With none, everything is in the pickle.
"""

from __future__ import annotations

import functools
import io
import itertools
import marshal
import pickle
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, cast

import cloudpickle

from chankit._core.compiled import ChannelState
from chankit.processes import arrays, definitions, imports, memmaps
from chankit.processes.definitions import Reduced

if TYPE_CHECKING:
    from chankit.processes.shared import Block, Parcel, Ring

# The rings that must cross beside a call's pickle, each with the ticket by which that claims it.
Luggage = list[tuple[int, "Ring"]]

_tickets = itertools.count()


class Crossing:
    """What can cross only in a call, since its ring has to be sent too."""

    ring: Ring

    def reduce_with(self, ticket: int) -> Reduced:
        raise NotImplementedError


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, parcel: Parcel | None = None) -> None:
        self._parcel, self._stream = parcel, io.BytesIO()
        self._offered: dict[int, Block] = {}  # by the `id` of the buffer that stands for it
        self._blocks: list[Block] = []
        # Not a method: a cycle would keep the blocks until the next collection.
        stays = functools.partial(_stays_in_pickle, self._offered, self._blocks)
        super().__init__(self._stream, 5, stays)

    def dumps(self, obj: object) -> bytes:
        self.dump(obj)
        return self._stream.getvalue()

    def filled_with(self, obj: object) -> Parcel:
        assert self._parcel is not None
        return self._parcel.fill(self.dumps(obj), self._blocks or None)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is FunctionType or issubclass(kind, type):
            return self.reduce_definition(obj)
        if kind is CodeType:  # cloudpickle would leave out the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if issubclass(kind, arrays.array_type()):
            return self.reduce_array(obj)
        if kind is ChannelState:
            raise TypeError(
                f"cannot pickle {obj}, which joins the threads and coroutines of one process: "
                "between processes, use a ProcessChannel"
            )
        return self.reduce_other(obj)

    def reduce_definition(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            return imports.by_name(obj)
        return definitions.copy_of(obj, reduced) if len(reduced) == 6 else reduced

    def reduce_array(self, array: Any) -> Any:
        if type(array) is not arrays.array_type():
            return arrays.reduce_subclass(array)
        if self._parcel is not None and (shared := arrays.shared(array, self._parcel)):
            block, order = shared
            buffer = pickle.PickleBuffer(cast("Any", block))  # no `__buffer__` before Python 3.12
            self._offered[id(buffer)] = block
            return arrays.over(buffer, array.shape, array.dtype, order)
        if array.flags.carray and array.dtype.kind in "biufc":  # NumPy's own way is twice as slow
            return arrays.over(pickle.PickleBuffer(array), array.shape, array.dtype, "C")
        return NotImplemented if array.flags.writeable else array.copy("A").__reduce_ex__(5)

    def reduce_other(self, obj: Any) -> Any:
        return arrays.reduce_tensor(obj) if arrays.is_plain_tensor(obj) else NotImplemented


def _stays_in_pickle(
    offered: dict[int, Block], blocks: list[Block], buffer: pickle.PickleBuffer
) -> bool:
    if (block := offered.pop(id(buffer), None)) is not None:
        blocks.append(block)
    return block is None


class ItemPickler(Pickler):
    """For a channel's items, a stage's items, and results."""

    def reduce_definition(self, obj: Any) -> Any:
        if type(obj) is FunctionType or obj.__module__ == "builtins":
            return super().reduce_definition(obj)
        if definitions.is_importable(obj):
            return imports.by_name(obj)
        return definitions.reference_to(obj, lambda cls: Pickler().dumps(cls))


class CallPickler(Pickler):
    """For a function and its arguments, which may hold channels and maps of files."""

    def __init__(self, parcel: Parcel | None = None) -> None:
        super().__init__(parcel)
        self.luggage: Luggage = []

    def reduce_array(self, array: Any) -> Any:
        return memmaps.reduce(array) or super().reduce_array(array)

    def reduce_other(self, obj: Any) -> Any:
        if not issubclass(type(obj), Crossing):
            return super().reduce_other(obj)
        self.luggage.append((ticket := next(_tickets), obj.ring))
        return obj.reduce_with(ticket)


def wrap(item: Any, parcel: Parcel) -> Parcel:
    """Fill `parcel` with an item."""
    is_bare = type(item) is arrays.array_type() and item.dtype.isbuiltin == 1
    if is_bare and (shared := arrays.shared(item, parcel)):
        block, order = shared
        return parcel.fill(arrays.pickle_of_bare(item.shape, item.dtype.char, order), [block])
    return ItemPickler(parcel).filled_with(item)
