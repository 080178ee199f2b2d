"""What can be learnt from a kernel's code: to refuse a call that would go wrong in silence, and to
see that the shape of its arrays does not matter."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import compiler, errors

from chankit.gpu.backends.typed_code import TypedCode, is_a, is_store, operation


class Indexing(NamedTuple):
    """How a kernel uses its index `i`."""

    always: dict[str, bool]
    """The parameters `x` for which `x[i]` comes before any branch, and so for every `i`. Each maps
    to whether the kernel uses it in no other way."""
    elementwise: dict[str, bool] | None
    """If `i` is used only as `x[i]`, of arrays that are used in no other way, their parameters.
    Each maps to whether it is a tuple of such arrays."""
    reads_first: bool
    """Whether such a kernel has read all its inputs' elements before it writes."""


class Provenance(NamedTuple):
    parameter: str
    is_item: bool


def indexing(function: Callable[..., None]) -> Indexing:
    try:
        code = compiler.run_frontend(function)
    except errors.NumbaError:  # Compiling it will tell the user.
        return Indexing({}, None, False)
    statements = [statement for block in code.blocks.values() for statement in block.body]
    first_block = code.blocks[min(code.blocks)].body
    index, out, *_ = code.arg_names
    origins = _origins(index, statements)
    inputs = {variable for variable, origin in origins.items() if origin.parameter != out}
    return Indexing(
        _always(code.arg_names, statements, first_block),
        _elementwise(index, statements, origins),
        not _reads_after_writing(code.blocks, inputs),
    )


def _subscript(statement: Any) -> tuple[str, str] | tuple[None, None]:
    """The variables `x` and `k` of a statement that reads or writes `x[k]`."""
    if is_a(statement, "SetItem"):
        return statement.target.name, statement.index.name
    if operation(statement) == "getitem":
        return statement.value.value.name, statement.value.index.name
    return None, None


def _assignments(statements: list[Any]) -> Counter[str]:
    """How often each of the user's names is assigned. Receiving a parameter counts."""
    return Counter(each.target.name.split(".")[0] for each in statements if is_a(each, "Assign"))


def _always(names: list[str], statements: list[Any], first_block: list[Any]) -> dict[str, bool]:
    assigned = _assignments(statements)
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


def _origins(index: str, statements: list[Any]) -> dict[str, Provenance]:
    """The variables that are always one parameter, or one item of it."""
    definitions: dict[str, list[Any]] = defaultdict(list)
    for statement in statements:
        if is_a(statement, "Assign"):
            definitions[statement.target.name].append(statement)
    origins: dict[str, Provenance] = {}

    def origin_of(assignment: Any) -> Provenance | None:
        value, computed = assignment.value, operation(assignment)
        if is_a(value, "Arg"):
            return Provenance(value.name, is_item=False)
        if is_a(value, "Var"):
            return origins.get(value.name)
        if computed not in ("exhaust_iter", "static_getitem", "getitem"):
            return None
        whole = origins.get(value.value.name)
        if whole is None or whole.parameter == index or whole.is_item:
            return None
        if computed == "exhaust_iter":
            return whole
        is_item = computed == "static_getitem" or all(
            is_a(each.value, "Const") for each in definitions[value.index.name]
        )
        return Provenance(whole.parameter, is_item=True) if is_item else None

    for variable, (assignment, *others) in definitions.items():
        # A parameter that is assigned again counts, so that its uses are seen.
        if (not others or is_a(assignment.value, "Arg")) and (origin := origin_of(assignment)):
            origins[variable] = origin
    return origins


def _elementwise(
    index: str, statements: list[Any], origins: dict[str, Provenance]
) -> dict[str, bool] | None:
    indexed: set[Provenance] = set()
    otherwise: set[str] = set()
    defined: set[str] = set()
    for statement in statements:
        if is_a(statement, "Assign") and statement.target.name in origins.keys() - defined:
            defined.add(statement.target.name)
            continue
        used = [variable.name for variable in statement.list_vars()]
        array, place = _subscript(statement)
        if array in origins and origins.get(place or "") == (index, False):
            indexed.add(origins[array])
            used.remove(array)
            used.remove(place)
        otherwise.update(origins[name].parameter for name in used if name in origins)
    found = dict(indexed)
    return None if len(found) < len(indexed) or otherwise & {index, *found} else found


def _reads_after_writing(blocks: dict[int, Any], inputs: set[str]) -> bool:
    """Whether an element of one of these variables may be read after any element is written."""
    unseen, seen = [(min(blocks), False)], set()
    while unseen:
        seen.add(start := unseen.pop())
        label, written = start
        for statement in blocks[label].body:
            if written and _subscript(statement)[0] in inputs:
                return True
            written |= is_store(statement)
        unseen += {(after, written) for after in blocks[label].terminator.get_targets()} - seen
    return False


def misplaced_result(typed: Any) -> str | None:
    """What compiled code does with its result, if it has one and no way to write its `out`."""
    code, out = TypedCode.of(typed), typed.fndesc.args[1]
    if typed.signature.return_type != types.none:
        mistake = "returns a value"
    elif _assignments(code.statements)[out] > 1:
        mistake = f"assigns to the name {out}"
    else:
        return None
    return None if code.may_write(frozenset([out])) else mistake


def narrowing_store(typed: Any) -> str | None:
    """The type of a float that compiled code, or a helper of it, stores in an integer array."""
    for array, value in TypedCode.of(typed).stores():
        element = getattr(value, "dtype", value)
        is_whole = isinstance(getattr(array, "dtype", None), types.Integer | types.Boolean)
        if is_whole and isinstance(element, types.Float):
            return str(element)
    return None
