"""`Graph`: a program, as a list of operations over variables."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, overload

import numpy as np

from chankit._core.errors import checked_count
from chankit._core.frames import Place, callers_place
from chankit._core.nested import flatten
from chankit.channels import ArraySpec
from chankit.gpu import DeviceArray, Kernel
from chankit.gpu.for_graphs import declared_out, is_array, positional
from chankit.graph.arguments import Arguments
from chankit.graph.places import host_copy
from chankit.tasks.task import is_async, name_of


class Role(enum.Enum):
    """Where a variable's first value in a run comes from."""

    FEED = "feed"
    PERSISTENT = "variable"
    CONSTANT = "constant"  # An array or a list among a kernel's arguments.
    TEMPORARY = "result"


class Reference:
    """An argument that stands for a value which exists only during a run."""

    __slots__ = ()

    variable: Variable
    path: tuple[str, ...]

    @property
    def shape(self) -> Part:
        """The shape alone. Reading it copies no data, waits for none and keeps none alive."""
        return Part(self.variable, (*self.path, "shape"))

    @property
    def values(self) -> Part:
        """The values of a `Ragged`."""
        return Part(self.variable, (*self.path, "values"))

    @property
    def offsets(self) -> Part:
        """The offsets of a `Ragged`."""
        return Part(self.variable, (*self.path, "offsets"))

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} is one value; for several, add its operation with outputs=n")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(f"{self!r} has no values until a run; use graph.add(function, ...)")


class Variable(Reference):
    """A feed, a persistent variable or an operation's result. It belongs to one graph.

    As an operation's argument, `v.shape` stands for its shape alone, and `v.values` and
    `v.offsets` for the parts of a `Ragged`.

    Attributes:
        name: as given, or made from the name and position of its operation.
    """

    __slots__ = ("_initial", "_owner", "_role", "name")

    path = ()

    def __init__(self, graph: Graph, role: Role, name: str, initial: Any = None) -> None:
        self._owner = graph._identity
        self._role = role
        self._initial = initial
        self.name = name

    @property
    def variable(self) -> Variable:  # type: ignore[override]
        return self

    def __repr__(self) -> str:
        return f"<{self._role.value} {self.name!r}>"


class Part(Reference):
    """An attribute of a variable, as an argument."""

    __slots__ = ("path", "variable")

    def __init__(self, variable: Variable, path: tuple[str, ...]) -> None:
        self.variable = variable
        self.path = path

    def __repr__(self) -> str:
        return ".".join((repr(self.variable), *self.path))


@dataclass(slots=True, eq=False)
class Operation:
    """One call in a graph, as `Graph.operations` lists them.

    Attributes:
        name: as given, or the function's.
        function: the kernel or the host function.
        inputs: the variables, or parts of them, among its arguments.
        outputs: the variables that it makes or overwrites.
        place: the file and line that added it.
    """

    name: str
    function: Callable[..., Any] = field(repr=False)
    inputs: Sequence[Reference]
    outputs: Sequence[Variable]
    place: Place | None
    _arguments: Arguments[Reference] = field(repr=False)
    _several: bool = field(repr=False)  # Whether the function returns a tuple of the outputs.
    _overwrites: bool = field(repr=False)  # Whether the outputs were given as `out=`.
    _specs: Any = field(repr=False)  # The `ArraySpec` or specs that were given as `out=`.


class Graph:
    """A list of operations. Whatever runs in parallel, results are as if they ran in order."""

    def __init__(self) -> None:
        self._identity = object()  # Shared with its snapshots, and known to its variables.
        self._named: dict[str, Variable] = {}
        self._constants: dict[int, Variable] = {}
        self._operations: list[Operation] = []

    @property
    def feeds(self) -> tuple[Variable, ...]:
        """The feeds, in the order in which `run` takes them."""
        return self._having(Role.FEED)

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The persistent variables."""
        return self._having(Role.PERSISTENT)

    @property
    def operations(self) -> tuple[Operation, ...]:
        """The operations, in program order."""
        return tuple(self._operations)

    def feed(self, name: str) -> Variable:
        """A value that each run is given."""
        return self._declare(Role.FEED, name, None)

    def variable(self, name: str, initial: Any) -> Variable:
        """A value that is kept between runs, and starts as a copy of `initial`."""
        if isinstance(initial, Reference):
            raise TypeError(f"variable {name!r} must start from a value, not from {initial!r}")
        return self._declare(Role.PERSISTENT, name, host_copy(initial))

    @overload
    def add(
        self, function: Callable[..., Any], /, *args: Any, outputs: int, **keywords: Any
    ) -> tuple[Variable, ...]: ...
    @overload
    def add(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any: ...
    def add(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        out: Any = None,
        outputs: int | None = None,
        name: str | None = None,
        **keywords: Any,
    ) -> Any:
        """Append `function(*args, **keywords)`, and return its result, or a tuple of its results.

        A kernel runs on the device, and any other function on the host. Variables may be nested
        in tuples, lists and dicts; other arguments are constants. A kernel gets a list as an array.

        Args:
            out: a variable, or a tuple of them, to overwrite. A kernel writes into it, and a host
                function's result replaces it. A kernel also takes an `ArraySpec` or several.
            outputs: how many results the function returns, unless `out` or the kernel tells.
            name: how errors and drawings call the operation; by default, as the function.
        """
        if not callable(function) or is_async(function):
            raise TypeError(f"an operation must be a kernel or a plain function, not {function!r}")
        name = name_of(function) if name is None else _checked_name(name)
        declared = None
        if isinstance(function, Kernel):
            args, keywords = positional(function, args, keywords), {}
            declared = declared_out(function)
        arguments = Arguments(args, keywords, self._reference)

        targets = out if isinstance(out, tuple) else (out,)
        specs = None
        if isinstance(function, Kernel) and {type(each) for each in targets} == {ArraySpec}:
            declared = specs = out
        overwrites = out is not None and specs is None
        if overwrites:
            self._check_targets(targets)
        count = _count(name, outputs, out if overwrites else declared)

        # The graph changes only from here, so a mistake adds nothing.
        if isinstance(function, Kernel):
            arguments = Arguments(self._for_kernel(args), {}, self._reference)
        if not overwrites:
            stem = f"{name}#{len(self._operations)}"
            names = [stem] if count is None else [f"{stem}[{at}]" for at in range(count)]
            targets = tuple([Variable(self, Role.TEMPORARY, each) for each in names])
        place = callers_place()
        several = count is not None
        self._operations.append(
            Operation(
                name,
                function,
                arguments.references,
                targets,
                place,
                arguments,
                several,
                overwrites,
                specs,
            )
        )
        return targets if several else targets[0]

    def __repr__(self) -> str:
        return f"<Graph of {len(self._operations)} operations>"

    def _having(self, role: Role) -> tuple[Variable, ...]:
        return tuple(variable for variable in self._named.values() if variable._role is role)

    def _declare(self, role: Role, name: str, initial: Any) -> Variable:
        if _checked_name(name) in self._named:
            raise ValueError(f"the graph already has {self._named[name]!r}")
        self._named[name] = Variable(self, role, name, initial)
        return self._named[name]

    def _reference(self, leaf: object) -> Reference | None:
        if not isinstance(leaf, Reference):
            return None
        if leaf.variable._owner is not self._identity:
            raise ValueError(f"{leaf!r} belongs to another graph")
        return leaf

    def _for_kernel(self, argument: Any) -> Any:
        """`argument` with a variable for each array and list, which the plan will upload."""
        if isinstance(argument, Reference):
            return argument
        if isinstance(argument, tuple):
            return getattr(argument, "_make", tuple)(map(self._for_kernel, argument))
        if isinstance(argument, list):
            if any(isinstance(leaf, Reference) for leaf in flatten(argument)[0]):
                return self.add(np.array, argument)
            name = f"list[{len(argument)}]"
        elif is_array(argument):
            name = type(argument).__name__
            if isinstance(argument, np.ndarray | DeviceArray):
                name = f"{argument.dtype}{list(argument.shape)}"
        else:
            return argument
        return self._constants.setdefault(
            id(argument), Variable(self, Role.CONSTANT, name, argument)
        )

    def _check_targets(self, targets: tuple[Any, ...]) -> None:
        for target in targets or [()]:
            if not isinstance(target, Variable):
                raise TypeError(f"out must be a variable or a tuple of them, not {target!r}")
            self._reference(target)
        if len(set(targets)) < len(targets):
            raise ValueError(f"out names a variable twice: {targets!r}")

    def _checked_fetch(self, fetch: Sequence[Variable]) -> tuple[Variable, ...]:
        if not isinstance(fetch, list | tuple):
            raise TypeError(f"fetch must be a list of variables, not {fetch!r}")
        for variable in fetch:
            if not isinstance(variable, Variable):
                raise TypeError(f"cannot fetch {variable!r}, which is not a variable")
            if variable._owner is not self._identity:
                raise TypeError(f"cannot fetch {variable!r}, which belongs to another graph")
        return tuple(fetch)

    def _snapshot(self) -> Graph:
        """The program as it is now, for reading."""
        snapshot = copy.copy(self)
        snapshot._named, snapshot._operations = self._named.copy(), self._operations.copy()
        return snapshot


def _checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    return name


def _count(name: str, outputs: int | None, out: object) -> int | None:
    """How many results come in a tuple, or `None` for one alone. `out` may tell, or not."""
    told = len(out) if isinstance(out, tuple) else None
    if outputs is None:
        return told
    outputs = checked_count(outputs, "outputs")
    if out is not None and not callable(out) and outputs != told:
        raise ValueError(f"{name!r} has outputs={outputs}, but its out is {out!r}")
    return outputs
