"""Which of a script's globals a pool's initializer has set, and which it has only read.

Those that it has set last in the worker. The others must not, or they would hide the values that
later calls bring. When in doubt, a global counts as set.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from chankit.processes import arrays, definitions, memmaps
from chankit.processes.pickling import Crossing


@contextmanager
def making_changes_last(initializer: Callable[..., object]) -> Iterator[None]:
    """Around its call."""
    copies = [
        (names, _sight_of(names), _assigned_in(names, function))
        for function in _layers_of(initializer)
        if definitions.is_copy(names := function.__globals__)
    ]
    classes = {cls: _sight_of(vars(cls)) for cls in definitions.copied_classes()}
    yield
    for names, before, assigned in copies:
        definitions.keep_globals(names, _unchanged(names, before) - assigned)
    for cls, before in classes.items():
        definitions.keep_attributes(cls, vars(cls).keys() - _unchanged(vars(cls), before))


def _layers_of(function: Any) -> Iterator[Any]:
    """The functions that are inside partials and decorators."""
    while isinstance(function, functools.partial):
        function = function.func
    if not hasattr(function, "__globals__"):
        function = type(function).__call__
    while hasattr(function, "__globals__"):
        yield function
        function = getattr(function, "__wrapped__", None)


def _assigned_in(names: dict[str, Any], function: Any) -> set[str]:
    """By `global x`. That may give it the value that it had, or happen later, on a thread."""
    helpers = (each for each in names.values() if type(each) is FunctionType)
    codes = [each.__code__ for each in (function, *helpers) if each.__globals__ is names]
    assigned = set()
    for code in codes:  # which grows
        codes += (each for each in code.co_consts if type(each) is CodeType)
        assigned |= {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL"}
    return assigned


class _Sight(NamedTuple):
    value: object
    size: float
    digest: bytes


def _sight_of(names: Mapping[str, object]) -> dict[str, _Sight]:
    found = {name: _look_at(value) for name, value in names.items() if name != "__builtins__"}
    return {name: sight for name, sight in found.items() if sight is not None}


def _unchanged(names: Mapping[str, object], before: dict[str, _Sight]) -> set[str]:
    return {
        name
        for name, old in before.items()
        if names.get(name) is old.value
        and (new := _look_at(old.value, old.size)) is not None
        and new.digest == old.digest
    }


def _look_at(value: object, most_bytes: float = math.inf) -> _Sight | None:
    """It gives up past `most_bytes`, so as not to read a whole model that was put in a dict."""
    try:
        _Looker(digest := _Digest(most_bytes), 5).dump(value)
    except Exception:
        return None
    return _Sight(value, digest.size, digest.hash.digest())


class _Digest:
    def __init__(self, most_bytes: float) -> None:
        self.hash, self.size, self._most_bytes = hashlib.sha256(), 0, most_bytes

    def write(self, data: Any) -> None:
        self.hash.update(raw := pickle.PickleBuffer(data).raw())
        self.size += len(raw)
        if self.size > self._most_bytes:
            raise OverflowError


class _Looker(pickle.Pickler):
    """Its pickles are only for comparing. They have the attributes that `__getstate__` drops."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is int:
            return NotImplemented
        if type(obj) is FunctionType:  # but not its globals, which are looked at one by one
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            return int, (id(obj),), (cells, obj.__defaults__, obj.__kwdefaults__, vars(obj))
        if isinstance(obj, classmethod | staticmethod):
            return int, (), obj.__func__
        if isinstance(obj, type | ModuleType | property | Crossing):
            return int, (id(obj),)
        if issubclass(type(obj), arrays.array_type()) and memmaps.reduce(obj):
            return int, (id(obj),)
        return int, (), (obj.__reduce_ex__(5), getattr(obj, "__dict__", None))
