"""The functions that a pool sends more cheaply than by a new pickle for each call."""

from __future__ import annotations

import functools
import itertools
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FunctionType, ModuleType
from typing import Any

from chankit.processes import definitions
from chankit.processes.pickling import Crossing, Pickler

_slots = itertools.count()
_loading: list[Any] = []  # in a worker, the parts of the function that it is unpickling


def shorthand(fn: Callable[..., Any]) -> object:
    """The pickle of a function that can hold no state, made once. Any other is left as it is."""
    if type(fn) is not FunctionType:
        return fn
    if not (fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__ or fn.__dict__):
        used = [fn.__globals__.get(name, sys) for name in _names_in(fn.__code__)]
        if all(type(each) is ModuleType for each in used):
            return _pickled(fn, *used)
    return _pickled(fn) if definitions.is_importable(fn) else fn


@functools.lru_cache(256)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(each) for each in code.co_consts if type(each) is CodeType)
    return tuple(itertools.chain(code.co_names, *inner))


@functools.lru_cache(256)
def _pickled(fn: FunctionType, *modules: ModuleType) -> bytes:
    return Pickler().dumps(fn)


class Resident:
    """A function that each worker gets once, and keeps in `slot` until it is told to forget it.

    There, `opener()` is a context manager that gives the function, and is left at that time. A call
    that takes more than `timeout` seconds is killed.

    It is pickled once. Its arrays, channels and random generators stay out of that pickle, as
    `parts`, and cross as a call's arguments do. `imports` names the modules that it refers to.
    """

    def __init__(
        self, opener: Callable[[], AbstractContextManager[Any]], timeout: float | None
    ) -> None:
        self.timeout, pickler = timeout, _ResidentPickler()
        self.slot, self.pickled, self._parts = next(_slots), pickler.dumps(opener), pickler.parts
        self.imports = list(pickler.imports)

    def parts(self) -> list[Any]:
        """For one worker, which gets generators of its own."""
        return [_offspring(part) if _is_generator(part) else part for part in self._parts]


def load_resident(pickled: bytes, parts: list[Any]) -> Any:
    _loading[:] = parts
    try:
        return pickle.loads(pickled)
    finally:
        _loading.clear()


def _part(index: int) -> Any:
    return _loading[index]


class _ResidentPickler(Pickler):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Any] = []
        self.imports: dict[str, None] = {}  # in the order in which unpickling comes to them

    def reducer_override(self, obj: Any) -> Any:
        kinds = ModuleType, FunctionType, type
        if issubclass(type(obj), kinds) and definitions.is_importable(obj):
            self.imports[obj.__name__ if isinstance(obj, ModuleType) else obj.__module__] = None
        return super().reducer_override(obj)

    def reduce_array(self, array: Any) -> Any:
        is_plain = not array.dtype.hasobject
        return self._leave_out(array) if is_plain else super().reduce_array(array)

    def reduce_other(self, obj: Any) -> Any:
        # Tensors are left to PyTorch, since a model's may share their storage.
        is_part = issubclass(type(obj), Crossing) or _is_generator(obj)
        return self._leave_out(obj) if is_part else NotImplemented

    def _leave_out(self, part: object) -> definitions.Reduced:
        self.parts.append(part)
        return _part, (len(self.parts) - 1,)


def _is_generator(obj: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    names = "Generator", "RandomState"
    return type(obj) in (random.Random, *(getattr(numpy, name, None) for name in names))


def _offspring(generator: Any) -> Any:
    kind = type(generator)
    if kind is random.Random:
        return kind(generator.getrandbits(128))
    if kind.__name__ == "RandomState":
        return kind(generator.randint(2**31, size=4))
    return kind(type(generator.bit_generator)(generator.integers(2**63, size=2)))
