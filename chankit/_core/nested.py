"""Walking nested values. Results keep their containers' types and their dicts' order.

`map_leaves` and `flatten` walk tuples, named tuples, lists and dicts. `map_batch` also walks
subclasses of `dict`, and the types given to `nested`. Everything else is a leaf, `None` included.
optree does the work, and is not even imported for a value that is a single leaf.
"""

import copy
import dataclasses
import functools
import warnings
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from itertools import islice
from typing import Any, Final, TypeVar

T = TypeVar("T")

# The registration is a mark on the class, so it follows one that is pickled for another process.
_MARK: Final = "_chankit_nested_"
_unmarkable: set[type] = set()  # Registered built-in types.
_warned: weakref.WeakKeyDictionary[type, object] = weakref.WeakKeyDictionary()

_PLAIN_DICTS: Final = (dict, OrderedDict, defaultdict)
_ARRAY_PROTOCOLS: Final = ("__dlpack__", "__cuda_array_interface__", "start_download")


class NestedDifferently(ValueError):
    """Values that are walked together do not have the same containers."""


def nested(cls: type[T]) -> type[T]:
    """Have `stack`, `to`, `to_host` and `to_torch` walk a dataclass or a mapping type.

    It returns `cls`, so it is also a decorator, and it may be repeated. It covers no subclass.

    A dataclass is rebuilt without `__init__`, and a mutable mapping by setting the keys of a copy.
    Any other mapping type is called with a dict.

    Raises:
        TypeError: `cls` is not such a type.
    """
    if not isinstance(cls, type):
        raise TypeError(f"nested takes a class, not an instance of {type(cls).__name__}")
    if not _can_register(cls):
        raise TypeError(
            f"nested takes a dataclass or a mapping type, and {cls.__name__} is neither; "
            "as a decorator, it goes above @dataclass"
        )
    try:
        setattr(cls, _MARK, True)
    except TypeError:
        _unmarkable.add(cls)
    return cls


def is_leaf(value: object) -> bool:
    return not isinstance(value, tuple | list | dict)


def map_leaves(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """`value` with `function(leaf, *leaves of others)` in place of each leaf.

    Dicts are matched by key. Raises `NestedDifferently` if one of `others` lacks `value`'s nesting.
    """
    if is_leaf(value):
        return function(value, *others)
    import optree

    leaves, nesting = optree.tree_flatten(value, is_leaf=is_leaf, none_is_leaf=True)
    try:
        more = [nesting.flatten_up_to(other) for other in others]
    except ValueError as error:
        raise NestedDifferently(*error.args) from None
    return nesting.unflatten(list(map(function, leaves, *more)))


def flatten(value: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves, a dict's by sorted key, and a function that nests as many new ones alike."""
    if is_leaf(value):
        return [value], lambda leaves: next(iter(leaves))
    import optree

    leaves, nesting = optree.tree_flatten(value, is_leaf=is_leaf, none_is_leaf=True)
    return leaves, nesting.unflatten


def map_batch(function: Callable[..., Any], batch: Any, *others: Any) -> Any:
    """`map_leaves`, through users' containers too. It warns of arrays that it cannot reach."""
    return map_leaves(functools.partial(_map_inside, function), batch, *others)


def batch_leaves(batch: Any) -> list[Any]:
    """The leaves that `map_batch` would visit."""
    leaves: list[Any] = []
    for leaf in flatten(batch)[0]:
        leaves += batch_leaves(_parts(leaf)) if _is_users_container(type(leaf)) else [leaf]
    return leaves


def is_container(value: Any) -> bool:
    """Whether `map_batch` goes into `value`."""
    if is_leaf(value):
        return _is_users_container(type(value))
    import optree

    return isinstance(value, dict) or not optree.tree_is_leaf(value)


def _map_inside(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    kind = type(first)
    if not _is_users_container(kind):
        _warn_of_hidden_arrays(kind, (first, *others))
        return function(first, *others)
    for other in others:
        if type(other) is not kind:
            raise NestedDifferently(f"expected a {kind.__name__}, got a {type(other).__name__}")
    return _rebuilt(first, map_batch(function, _parts(first), *map(_parts, others)))


def _can_register(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, Mapping)


def _is_users_container(kind: type) -> bool:
    if issubclass(kind, dict):
        return kind not in _PLAIN_DICTS
    return _MARK in vars(kind) or kind in _unmarkable


def _parts(container: Any) -> dict[Any, Any]:
    """A mapping's items, or the fields that a dataclass has set."""
    if isinstance(container, Mapping):
        return dict(container.items())
    names = [field.name for field in dataclasses.fields(container)]
    return {name: getattr(container, name) for name in names if hasattr(container, name)}


def _rebuilt(old: Any, parts: dict[Any, Any]) -> Any:
    """A container like `old` that holds `parts`. `old` is left as it was."""
    if isinstance(old, dict):
        return _rebuilt_dict(old, parts)
    if isinstance(old, Mapping):
        return _rebuilt_mapping(old, parts)
    new = object.__new__(type(old))
    _set_attributes(new, _attributes(old) | parts)
    return new


def _rebuilt_dict(old: dict[Any, Any], parts: dict[Any, Any]) -> Any:
    # The subclass's own methods are not called: it may be frozen, or want other arguments.
    base: Any = OrderedDict if isinstance(old, OrderedDict) else dict
    new = base.__new__(type(old))
    for key, part in parts.items():
        base.__setitem__(new, key, part)
    if type(old).__dictoffset__ and vars(old) is old:
        object.__setattr__(new, "__dict__", new)
        return new
    attributes = _attributes(old)
    if isinstance(old, defaultdict):
        attributes["default_factory"] = old.default_factory
    # Some subclasses keep each item as an attribute too.
    for name in attributes.keys() & parts.keys():
        if attributes[name] is old[name]:
            attributes[name] = parts[name]
    _set_attributes(new, attributes)
    return new


def _rebuilt_mapping(old: Mapping[Any, Any], parts: dict[Any, Any]) -> Any:
    kind: Any = type(old)
    if isinstance(old, MutableMapping):
        # A default shallow copy would share the inner dict, and we would write into `old`.
        kept = {id(part): part for part in old.values()}
        new = copy.copy(old) if hasattr(kind, "__copy__") else copy.deepcopy(old, kept)
        for key, part in parts.items():
            new[key] = part
        return new
    try:
        return kind(parts)
    except TypeError as error:
        raise TypeError(f"cannot rebuild a {kind.__name__} from a dict: {error}") from error


def _attributes(instance: object) -> dict[str, Any]:
    """Those in its `__dict__` and its slots, less what it has cached of its old parts."""
    state: Any = object.__getstate__(instance)
    loose, slots = state if isinstance(state, tuple) else (state, None)
    return {
        name: value
        for name, value in {**(loose or {}), **(slots or {})}.items()
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }


def _set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)


def _warn_of_hidden_arrays(kind: type, leaves: Iterable[object]) -> None:
    if _is_array(kind) or not (_can_register(kind) or issubclass(kind, tuple | list)):
        return
    if kind in _warned or not any(map(_holds_arrays, leaves)):
        return
    if _warned.setdefault(kind, claim := object()) is claim:  # Stages may get here together.
        name = kind.__name__
        remedy = f"call chankit.nested({name})" if _can_register(kind) else "use a tuple or a list"
        message = f"{name} holds arrays, which are passed on as they are; to reach them, {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _is_array(kind: type) -> bool:
    return any(hasattr(kind, name) for name in _ARRAY_PROTOCOLS)


def _holds_arrays(value: object, depth: int = 4) -> bool:
    """A bounded look, since it is repeated for every item, and a value may be huge or circular."""
    if _is_array(kind := type(value)):
        return True
    inside: Iterable[object] = ()
    with suppress(Exception):  # A mapping may load its values, and fail. That is not our error.
        if isinstance(value, Mapping):
            inside = islice(value.values(), 64)
        elif isinstance(value, tuple | list):
            inside = value[:8]
        elif dataclasses.is_dataclass(kind):
            inside = _parts(value).values()
        return depth > 0 and any(_holds_arrays(each, depth - 1) for each in inside)
    return False
