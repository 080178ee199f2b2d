"""What can be learnt from a kernel's code: to refuse a call that would go wrong in silence, and to
see that the shape of its arrays does not matter."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import compiler, errors

from chankit.gpu.backends.typed_code import TypedCode, is_a, operation


class Indexing(NamedTuple):
    """How a kernel uses its index `i`."""

    always: dict[str, bool]
    """The parameters `x` for which `x[i]` comes before any branch, and so for every `i`. Each maps
    to whether the kernel uses it in no other way."""
    elementwise: dict[str, bool] | None
    """If `i` is used only as `x[i]`, of arrays that are used in no other way, their parameters.
    Each maps to whether it is a tuple of such arrays."""


def indexing(function: Callable[..., None]) -> Indexing:
    try:
        code = compiler.run_frontend(function)
    except errors.NumbaError:  # Compiling it will tell the user.
        return Indexing({}, None)
    statements = [statement for block in code.blocks.values() for statement in block.body]
    first_block = code.blocks[min(code.blocks)].body
    return Indexing(
        _always(code.arg_names, statements, first_block),
        _elementwise(code.arg_names[0], statements),
    )


def _subscript(statement: Any) -> tuple[str, str] | tuple[None, None]:
    """The variables `x` and `k` of a statement that reads or writes `x[k]`."""
    if is_a(statement, "SetItem"):
        return statement.target.name, statement.index.name
    if operation(statement) == "getitem":
        return statement.value.value.name, statement.value.index.name
    return None, None


def _always(names: list[str], statements: list[Any], first_block: list[Any]) -> dict[str, bool]:
    assigned = Counter(
        each.target.name.split(".")[0] for each in statements if is_a(each, "Assign")
    )
    index, *parameters = names
    if assigned[index] > 1:
        return {}
    always = set(map(_subscript, first_block))
    otherwise = {
        variable.name
        for statement in statements
        if not is_a(getattr(statement, "value", None), "Arg")
        for variable in statement.list_vars()
        if (variable.name, index) != _subscript(statement)
    }
    return {
        name: name not in otherwise
        for name in parameters
        if (name, index) in always and assigned[name] == 1
    }


def _elementwise(index: str, statements: list[Any]) -> dict[str, bool] | None:
    # A variable's origin is a parameter, and whether the variable is an item of that.
    origins: dict[str, tuple[str, bool]] = {}
    definitions: dict[str, list[Any]] = defaultdict(list)
    for statement in statements:
        if is_a(statement, "Assign"):
            definitions[statement.target.name].append(statement)

    def origin_of(assignment: Any) -> tuple[str, bool] | None:
        value = assignment.value
        if is_a(value, "Arg"):
            return value.name, False
        if is_a(value, "Var"):
            return origins.get(value.name)
        if operation(assignment) not in ("exhaust_iter", "static_getitem", "getitem"):
            return None
        whole = origins.get(value.value.name)
        if whole is None or whole[0] == index or whole[1]:
            return None
        if operation(assignment) == "exhaust_iter":
            return whole
        is_item = operation(assignment) == "static_getitem" or all(
            is_a(each.value, "Const") for each in definitions[value.index.name]
        )
        return (whole[0], True) if is_item else None

    indexed: set[tuple[str, bool]] = set()
    otherwise: set[str] = set()
    for statement in statements:
        if is_a(statement, "Assign") and (origin := origin_of(statement)):
            origins[statement.target.name] = origin
            if len(definitions[statement.target.name]) > 1:
                otherwise.add(origin[0])
            continue
        used = [variable.name for variable in statement.list_vars()]
        array, place = _subscript(statement)
        if array in origins and origins.get(place or "") == (index, False):
            indexed.add(origins[array])
            used.remove(array)
            used.remove(place)
        otherwise.update(origins[name][0] for name in used if name in origins)
    found = dict(indexed)
    return None if len(found) < len(indexed) or otherwise & {index, *found} else found


def only_returns(typed: Any) -> bool:
    """Whether compiled code returns a value, and has no way to write its `out`."""
    if typed.signature.return_type == types.none:
        return False
    return not TypedCode.of(typed).may_write(frozenset(typed.fndesc.args[1:2]))


def narrowing_store(typed: Any) -> str | None:
    """The type of a float that compiled code, or a helper of it, stores in an integer array."""
    for array, value in TypedCode.of(typed).stores():
        element = getattr(value, "dtype", value)
        is_whole = isinstance(getattr(array, "dtype", None), types.Integer | types.Boolean)
        if is_whole and isinstance(element, types.Float):
            return str(element)
    return None
