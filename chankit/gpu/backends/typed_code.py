"""What the typed code of a kernel, and of its helpers, does with arrays.

Numba's CUDA target has its own copies of the classes of its IR, so nodes are told by their names.
"""

from __future__ import annotations

import inspect
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from numba import njit, types
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.registry import CPUDispatcher
from numba.core.typing import fold_arguments

from chankit._core import numba_hooks
from chankit.gpu.atomic import atomic_add
from chankit.gpu.backends.numba_types import as_stored

Names: TypeAlias = frozenset[str]

_KEPT_OPTIONS = ("boundscheck", "error_model", "fastmath")


class Store(NamedTuple):
    """The types of an array that is written, and of the value."""

    array: Any
    value: Any


class Helper(NamedTuple):
    """A user's compiled function, as one call reaches it."""

    dispatcher: Any
    signature: Any
    code: TypedCode
    given: dict[str, set[str]]  # For each parameter, the caller's variables.

    def parameters_among(self, variables: Names) -> Names:
        return frozenset(name for name, given in self.given.items() if given & variables)


class TypedCode:
    def __init__(self, blocks: dict[int, Any], kinds: Any, signatures: Any) -> None:
        self.statements = [statement for block in blocks.values() for statement in block.body]
        self.kinds = kinds
        self._blocks = blocks
        self._signatures = signatures
        self._helpers: dict[Any, Helper | None] = {}
        self._derived: dict[Names, Names] = {}

    @classmethod
    def of(cls, compiled: Any) -> TypedCode:
        notes = compiled.type_annotation
        return cls(notes.blocks, notes.typemap, notes.calltypes)

    def helper(self, statement: Any) -> Helper | None:
        """The helper that `statement` calls, if it calls one."""
        if operation(statement) != "call":
            return None
        if statement not in self._helpers:
            self._helpers[statement] = self._find_helper(statement.value)
        return self._helpers[statement]

    def stores(self) -> Iterator[Store]:
        """Each assignment to an array's element and each `atomic_add`, in helpers too."""
        for statement in self.statements:
            if is_store(statement):
                yield Store(self.kinds[statement.target.name], self.kinds[statement.value.name])
            elif helper := self.helper(statement):
                yield from helper.code.stores()
            elif self._callee(statement) is atomic_add:
                array, _, value = self._signatures[statement.value].args
                yield Store(array, value)

    def may_write(self, parameters: Names) -> bool:
        """Whether an array among these parameters, or a view of one, may be written."""
        views = self._spread(parameters, carries=self._has_arrays)
        for statement in self.statements:
            if is_store(statement):
                written = statement.target.name in views
            elif helper := self.helper(statement):
                written = helper.code.may_write(helper.parameters_among(views))
            elif operation(statement) == "inplace_binop":
                written = statement.value.lhs.name in views
            else:
                called = operation(statement) == "call" and self._callee(statement) is not len
                written = called and bool(views & _operands(statement))
            if written:
                return True
        return False

    def from_values(self, parameters: Names) -> Names:
        """The variables that are computed from arrays' values, if these parameters are."""
        if any(isinstance(kind, types.RecursiveCall) for kind in self.kinds.values()):
            # It may pass values on to itself.
            sources = (each.value for each in self.statements if is_a(each, "Assign"))
            parameters = frozenset(each.name for each in sources if is_a(each, "Arg"))
        if parameters not in self._derived:
            counters: set[str] = set()

            def is_source(statement: Any) -> bool:
                return statement.target.name in counters or self._reads_values(statement)

            found = self._spread(parameters, sources=is_source)
            while more := self._counters(found) - found - counters:
                counters |= more
                found = self._spread(parameters, sources=is_source)
            self._derived[parameters] = found
        return self._derived[parameters]

    def is_risky(self, statement: Any, from_values: Names) -> bool:
        """Whether `statement` writes an array, or reads one at a place that values decide.

        Reading an array that can be written counts too, since `out[k] += 1` reads first.
        """
        if is_store(statement) or self._callee(statement) in (operator.getitem, operator.setitem):
            return True
        if helper := self.helper(statement):
            inner = helper.code.from_values(helper.parameters_among(from_values))
            return any(helper.code.is_risky(each, inner) for each in helper.code.statements)
        if operation(statement) not in ("getitem", "static_getitem"):
            return False
        array, operands = statement.value.value.name, _operands(statement)
        by_array = any(map(self._has_arrays, operands - {array}))
        if not self._has_arrays(array) or isinstance(self.kinds[array], types.BaseTuple):
            return False
        return by_array or bool(operands & from_values) or "readonly" not in str(self.kinds[array])

    def _counters(self, from_values: Names) -> set[str]:
        """The integers that are carried round a loop whose end these variables decide."""
        assigned = Counter(each.target.name for each in self.statements if is_a(each, "Assign"))
        found = set()
        for loop in compute_cfg_from_blocks(self._blocks).loops().values():
            body = [each for label in loop.body for each in self._blocks[label].body]
            branches = (each for each in body if is_a(each, "Branch"))
            exits = {each.cond.name for each in branches if loop.exits & {*each.get_targets()}}
            if exits & from_values:
                found |= {each.target.name for each in body if is_a(each, "Assign")}
        return {
            name
            for name in found
            if assigned[name] > 1 and isinstance(self.kinds[name], types.Integer)
        }

    def _reads_values(self, statement: Any) -> bool:
        if helper := self.helper(statement):
            found = helper.code.from_values(frozenset())
            returns = (each for each in helper.code.statements if is_a(each, "Return"))
            return any(each.value.name in found for each in returns)
        if operation(statement) in (None, "getattr") or self._callee(statement) is len:
            return False
        arrays = [self.kinds[name] for name in _operands(statement) if self._holds_values(name)]
        if operation(statement) in ("getitem", "static_getitem", "exhaust_iter"):
            arrays = [kind for kind in arrays if not isinstance(kind, types.BaseTuple)]
        elif operation(statement) == "pair_second":  # Whether a loop goes on.
            return False
        elif operation(statement) == "iternext" and any(map(_yields_values, arrays)):
            return True  # Even if they come in a tuple with an array.
        return bool(arrays) and not self._has_arrays(statement.target.name)

    def _spread(
        self,
        parameters: Names,
        carries: Callable[[str], bool] = lambda variable: True,
        sources: Callable[[Any], bool] = lambda statement: False,
    ) -> Names:
        """The variables that follow from `parameters` and `sources`, through those that carry."""
        assignments = [each for each in self.statements if is_a(each, "Assign")]
        known = {
            each.target.name
            for each in assignments
            if (each.value.name in parameters if is_a(each.value, "Arg") else sources(each))
        }
        while more := {
            each.target.name
            for each in assignments
            if each.target.name not in known
            and known & _operands(each)
            and carries(each.target.name)
        }:
            known |= more
        return frozenset(known)

    def _has_arrays(self, variable: str) -> bool:
        # The name of a tuple, an iterator or a bound method includes that of its array.
        return "array(" in str(self.kinds[variable])

    def _holds_values(self, variable: str) -> bool:
        """Anything may have been put in a list or the like."""
        return self._has_arrays(variable) or self.kinds[variable].mutable

    def _callee(self, statement: Any) -> object:
        if operation(statement) != "call":
            return None
        return getattr(self.kinds[statement.value.func.name], "typing_key", None)

    def _find_helper(self, call: Any) -> Helper | None:
        signature = self._signatures.get(call)
        if signature is None or signature.pysig is None:
            return None
        if isinstance(signature.return_type, types.Generator):  # Its type names its one build.
            return None
        for dispatcher in _dispatchers(self.kinds[call.func.name]):
            if (compiled := dispatcher.overloads.get(signature.args)) is None:
                continue
            if isinstance(compiled.type_annotation, str):  # All that a cache on disk keeps.
                compiled = recompile(dispatcher, signature)
            given = _given(dispatcher.py_func, call)
            return Helper(dispatcher, signature, TypedCode.of(compiled), given)
        return None


def recompile(dispatcher: Any, signature: Any, **options: Any) -> Any:
    """Compile a helper afresh for the CPU, to be called only by compiled code."""
    kept = {name: dispatcher.targetoptions.get(name) for name in _KEPT_OPTIONS}
    options |= {name: value for name, value in kept.items() if value}
    options |= {"locals": dispatcher.locals, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    fresh = njit(dispatcher.py_func, **options)
    fresh.compile(signature.return_type(*signature.args))
    return fresh.overloads[signature.args]


def is_a(node: object, name: str) -> bool:
    return type(node).__name__ == name


def is_store(statement: Any) -> bool:
    return is_a(statement, "SetItem") or is_a(statement, "StaticSetItem")


def operation(statement: Any) -> str | None:
    """What an assignment computes, such as `"call"` or `"getitem"`."""
    is_computed = is_a(statement, "Assign") and is_a(statement.value, "Expr")
    return str(statement.value.op) if is_computed else None


def _operands(assignment: Any) -> set[str]:
    value = assignment.value
    if is_a(value, "Expr"):
        return {variable.name for variable in value.list_vars()}
    return {value.name} if is_a(value, "Var") else set()


def _yields_values(iterator: Any) -> bool:
    """Whether some part of what an iterator yields may be an array's element."""
    if isinstance(iterator, types.EnumerateType):
        return _yields_values(iterator.source_type)
    if isinstance(iterator, types.ZipType):
        return any(map(_yields_values, iterator.source_types))
    has_arrays = "array(" in str(iterator)
    return has_arrays and not isinstance(as_stored(iterator.yield_type), types.Array)


def _dispatchers(callee: Any) -> Iterator[Any]:
    """What `njit` has made of a user's function, or Numba of one that is registered with it."""
    if hasattr(callee, "dispatcher"):
        found = [callee.dispatcher]
    else:
        caches = [numba_hooks.implementations(each) for each in getattr(callee, "templates", ())]
        found = [dispatcher for cache in caches for dispatcher, _ in cache.values() if dispatcher]
    # A registered function has a dispatcher for each target, and only the CPU's can be recompiled.
    for dispatcher in sorted(found, key=lambda each: not isinstance(each, CPUDispatcher)):
        if not (dispatcher.py_func.__module__ or "").startswith(("numba.", "chankit.gpu.backends")):
            yield dispatcher


def _given(function: Callable[..., Any], call: Any) -> dict[str, set[str]]:
    parameters = inspect.signature(function, follow_wrapped=False)
    if call.vararg:
        everything = {variable.name for variable in call.list_vars()}
        return dict.fromkeys(parameters.parameters, everything)
    given = fold_arguments(
        parameters,
        call.args,
        dict(call.kws),
        lambda position, parameter, variable: {variable.name},
        lambda position, parameter, default: set(),
        lambda position, parameter, variables: {variable.name for variable in variables},
    )
    return dict(zip(parameters.parameters, given, strict=True))
