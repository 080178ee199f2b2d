"""Classes and functions that cannot be imported, such as a script's, and so cross as copies.

cloudpickle copies them, and knows a class again when it comes back. This adds what it lacks:
- A class that comes back to where it was defined keeps its own methods.
- An item's class is pickled once, and unpickled only where it is new.
- A pool's functions see the globals and the class attributes that its initializer has set.
"""

from __future__ import annotations

import pickle
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from cloudpickle import cloudpickle

Reduced = tuple[Any, ...]
Filler = Callable[[Any, Any], object]

is_importable: Callable[[object], bool] = cloudpickle._should_pickle_by_reference

_originals: weakref.WeakSet[type] = weakref.WeakSet()
_copies: weakref.WeakSet[type] = weakref.WeakSet()
_references: weakref.WeakKeyDictionary[type, Reduced] = weakref.WeakKeyDictionary()
# By module: an initializer's globals, and the names of those that it has only read.
_lasting_globals: dict[str | None, tuple[dict[str, Any], set[str]]] = {}
_lasting_attributes: dict[type, set[str]] = {}


def copy_of(definition: object, reduced: Reduced) -> Reduced:
    """Amend cloudpickle's recipe, which makes an empty class or function and then fills it."""
    make, arguments, state, _, _, fill = reduced
    if not isinstance(definition, type):
        return make, arguments, (fill, state), None, None, _fill_function
    if definition not in _copies:
        _originals.add(definition)
    return make, arguments, (fill, state), None, None, _fill_class


def _fill_class(cls: type, filling: tuple[Filler, Any]) -> None:
    if cls not in _originals:
        _copies.add(cls)
        fill, state = filling
        if lasting := _lasting_attributes.get(cls):
            attributes, rest = state
            state = {name: attributes[name] for name in attributes if name not in lasting}, rest
        fill(cls, state)


def _fill_function(function: FunctionType, filling: tuple[Filler, Any]) -> None:
    fill, state = filling
    fill(function, state)
    if lasting := _lasting_globals.get(_module_of(own := function.__globals__)):
        names, only_read = lasting
        own.update(item for item in names.copy().items() if item[0] not in only_read)


def _module_of(names: dict[str, Any]) -> Any:
    return names.get("__name__")  # `None` in a namespace that was made for `exec`


def is_copy(names: dict[str, Any]) -> bool:
    """Whether these globals came with a function, and are not those of a module here."""
    return names is not getattr(sys.modules.get(_module_of(names)), "__dict__", None)


def copied_classes() -> list[type]:
    return list(_copies)


def keep_globals(names: dict[str, Any], only_read: set[str]) -> None:
    """Show the others to every function of the same module that is unpickled from now on."""
    _lasting_globals[_module_of(names)] = names, only_read


def keep_attributes(cls: type, names: set[str]) -> None:
    """Leave them as they are when the class comes again."""
    _lasting_attributes[cls] = names


def reference_to(cls: type, dumps: Callable[[object], bytes]) -> Reduced:
    """A recipe that finds the receiver's own `cls`, and makes a copy only if there is none."""
    if (reference := _references.get(cls)) is None:
        name = cls.__qualname__ if _in_main(cls.__qualname__) is cls else None
        tracked_as = cloudpickle._get_or_create_tracker_id(cls)
        try:
            copy: bytes | str = dumps(cls)
        except (TypeError, pickle.PicklingError) as error:  # as when a method uses a global lock
            if name is None and cls not in _copies:  # then no other process can have it
                raise
            copy = f"this process has no class {cls.__qualname__}, nor could it be copied: {error}"
        reference = _references[cls] = _find_class, (tracked_as, name, copy)
    return reference


def _find_class(tracked_as: str, name: str | None, copy: bytes | str) -> Any:
    """`copy` is the class's pickle, or else why there is none."""
    cls = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(tracked_as)
    if cls is None and name is not None:
        cls = _in_main(name)  # a fork of the sender has it, and so has a child of `multiprocessing`
    if cls is None:
        if isinstance(copy, str):
            raise pickle.UnpicklingError(copy)
        cls = _arrived[tracked_as] = pickle.loads(copy)
    return cls


# The tracker is weak, and a class that it lost between two items would come back as another.
_arrived: dict[str, type] = {}


def _in_main(qualified_name: str) -> type | None:
    found: object = sys.modules.get("__main__")
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, type) else None
