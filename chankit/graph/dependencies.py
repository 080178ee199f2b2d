"""From a graph to steps: the copies that its operations need, and what must follow what.

Each write gives a variable a new version, and each version has at most one `Value` on the host and
one on the device. A copy always makes a new array, so it overwrites nothing. A kernel overwrites
only the device's array, and a host function only the host's: each follows the users of that one.

The cycle collector's full passes would dominate the planning of a large graph, so a plan keeps few
objects that it tracks: most references are indices, and edges are made only when asked for.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from chankit.gpu import Kernel
from chankit.graph.graph import Graph, Operation, Reference, Role, Variable


class StepKind(enum.Enum):
    """What a step does. All but `HOST` only queue work on a stream."""

    HOST = "host"
    KERNEL = "kernel"
    UPLOAD = "upload"
    DOWNLOAD = "download"


class Hazard(enum.Flag):
    """Why one step follows another. An edge may have several, as flags."""

    READ_AFTER_WRITE = enum.auto()
    WRITE_AFTER_READ = enum.auto()
    WRITE_AFTER_WRITE = enum.auto()


class Value:
    """One version of a variable in one place or, given a `path`, just a shape. It has one slot."""

    __slots__ = (
        "maker",
        "on_device",
        "overwritten",
        "path",
        "slot",
        "users",
        "variable",
        "version",
    )

    def __init__(
        self, slot: int, variable: Variable, version: int, on_device: bool, maker: Step | None
    ) -> None:
        self.slot = slot
        self.variable = variable
        self.version = version
        self.on_device = on_device
        self.maker = maker  # `None` if it is there when the run starts.
        self.path: tuple[str, ...] = ()
        self.users: dict[int, None] = {}  # The steps that read or overwrite it, in order.
        self.overwritten = False  # By a kernel, whose `out` it is.


class Step:
    """An operation, or a copy that the plan inserted.

    Attributes:
        name: the operation's, or that of the variable which is copied.
        kind: a `StepKind`.
        operation: the graph's operation, or `None` for a copy.
    """

    __slots__ = (
        "_causes",
        "_index",
        "_reads",
        "_shapes",
        "_targets",
        "_writes",
        "kind",
        "name",
        "operation",
    )

    def __init__(self, kind: StepKind, name: str, operation: Operation | None = None) -> None:
        self.kind = kind
        self.name = name
        self.operation = operation
        self._index = -1
        self._reads: tuple[int, ...] = ()  # A slot for each of the operation's inputs.
        self._targets: tuple[int, ...] = ()  # The slots that a kernel writes into.
        self._writes: Sequence[Value] = ()
        self._shapes: tuple[Value, ...] = ()  # Taken from what it writes, as soon as it has.
        # The steps that it follows, redundant ones included, and whether that edge guards data.
        self._causes: dict[int, bool] = {}

    def __repr__(self) -> str:
        return f"<{self.kind.value} {self.name!r}>"


class Edge:
    """`target` follows `source`.

    Attributes:
        source: the earlier `Step`.
        target: the later one.
        hazards: why, as `Hazard` flags.
        guarded: the variables that link the two, and that `source` is still using on its stream
            after it has been launched. Only these can need an event.
    """

    __slots__ = ("guarded", "hazards", "source", "target")

    def __init__(self, source: Step, target: Step, hazards: Hazard) -> None:
        self.source = source
        self.target = target
        self.hazards = hazards
        self.guarded: tuple[Variable, ...] = ()

    def __repr__(self) -> str:
        return f"<Edge from {self.source!r} to {self.target!r}>"


class Dependencies:
    """The steps of `graph` in program order, and the values that they pass."""

    def __init__(self, graph: Graph, has_device: bool, fetch: Sequence[Variable]) -> None:
        self.steps: list[Step] = []
        self.values: list[Value] = []
        self._links: list[Any] = []  # The arguments of each `_link`, end to end.
        # Each variable, at the point of the program that has been reached:
        self._written: dict[Variable, Value] = {}  # Its newest version, as its writer left it.
        self._placed: tuple[dict[Variable, Value], ...] = ({}, {})  # That version, by `on_device`.
        self._shapes: dict[tuple[Variable, int, tuple[str, ...]], Value] = {}
        self._host_writer: dict[Variable, Step] = {}
        self._host_readers: defaultdict[Variable, list[Step]] = defaultdict(list)  # Since then.
        for operation in graph._operations:
            self._add_operation(operation, has_device)
        self.fetches = [self._value(variable, on_device=False) for variable in fetch]
        del self._written, self._placed, self._shapes, self._host_writer, self._host_readers

    def edges(self) -> dict[tuple[int, int], Edge]:
        """Every dependency, by the indices of its source and its target."""
        edges: dict[tuple[int, int], Edge] = {}
        for at in range(0, len(self._links), 4):
            source, target, hazard, guarded = self._links[at : at + 4]
            edge = edges.setdefault((source._index, target._index), Edge(source, target, hazard))
            edge.hazards |= hazard
            if guarded is not None and guarded not in edge.guarded:
                edge.guarded += (guarded,)
        return edges

    def _add_operation(self, operation: Operation, has_device: bool) -> None:
        is_kernel = isinstance(operation.function, Kernel)
        on_device = is_kernel and has_device
        step = Step(StepKind.KERNEL if on_device else StepKind.HOST, operation.name, operation)
        step._reads = tuple([self._read(step, each, on_device) for each in operation.inputs])
        if is_kernel and operation._overwrites:  # It may leave elements as they were.
            step._targets = tuple(self._target(step, each, on_device) for each in operation.outputs)
        step._writes = tuple([self._write(step, each, on_device) for each in operation.outputs])
        self._append(step)

    def _read(self, step: Step, reference: Reference, on_device: bool) -> int:
        variable = reference.variable
        if "shape" in reference.path:
            value = self._shape(variable, reference.path)
        else:
            value = self._value(variable, on_device)
            if not on_device:
                self._host_readers[variable].append(step)
        self._link(value.maker, step, Hazard.READ_AFTER_WRITE, None if value.path else variable)
        return value.slot

    def _target(self, step: Step, variable: Variable, on_device: bool) -> int:
        if not on_device:
            return self._read(step, variable, on_device)
        value = self._value(variable, on_device)
        for reader in value.users:
            self._link(self.steps[reader], step, Hazard.WRITE_AFTER_READ, variable)
        if not value.users and value.slot not in step._reads:  # A reader follows the writer.
            self._link(value.maker, step, Hazard.WRITE_AFTER_WRITE, variable)
        value.overwritten = True
        return value.slot

    def _write(self, step: Step, variable: Variable, on_device: bool) -> Value:
        if not on_device:
            # An upload has finished with the host's array when it returns, so nothing is guarded.
            for reader in self._host_readers.pop(variable, ()):
                self._link(reader, step, Hazard.WRITE_AFTER_READ, None)
            self._link(self._host_writer.get(variable), step, Hazard.WRITE_AFTER_WRITE, None)
            self._host_writer[variable] = step
        value = self._new_value(variable, self._version(variable) + 1, on_device, step)
        self._written[variable] = self._placed[on_device][variable] = value
        self._placed[not on_device].pop(variable, None)
        return value

    def _value(self, variable: Variable, on_device: bool) -> Value:
        """The newest version in that place, after a copy if this is the first to ask."""
        if (value := self._placed[on_device].get(variable)) is None:
            version = self._version(variable)
            # A feed starts on the host. What is kept between runs starts wherever it is wanted.
            at_hand = version == 0 and not (variable._role is Role.FEED and on_device)
            copy = None if at_hand else self._add_copy(variable, on_device)
            value = self._new_value(variable, version, on_device, copy)
            self._placed[on_device][variable] = value
            if copy is not None:
                copy._writes = (value,)
        return value

    def _add_copy(self, variable: Variable, to_device: bool) -> Step:
        step = Step(StepKind.UPLOAD if to_device else StepKind.DOWNLOAD, variable.name)
        step._reads = (self._read(step, variable, not to_device),)
        self._append(step)
        return step

    def _shape(self, variable: Variable, path: tuple[str, ...]) -> Value:
        version = self._version(variable)
        if (value := self._shapes.get((variable, version, path))) is None:
            writer = self._written[variable].maker if version else None
            value = self._new_value(variable, version, False, writer)
            value.path = path
            self._shapes[variable, version, path] = value
            if writer is not None:
                writer._shapes += (value,)
        return value

    def _version(self, variable: Variable) -> int:
        return self._written[variable].version if variable in self._written else 0

    def _new_value(
        self, variable: Variable, version: int, on_device: bool, maker: Step | None
    ) -> Value:
        self.values.append(Value(len(self.values), variable, version, on_device, maker))
        return self.values[-1]

    def _append(self, step: Step) -> None:
        step._index = len(self.steps)
        self.steps.append(step)
        for slot in step._reads + step._targets:
            self.values[slot].users[step._index] = None

    def _link(
        self, source: Step | None, target: Step, hazard: Hazard, guarded: Variable | None
    ) -> None:
        if source is None or source is target:
            return
        if source.kind is StepKind.HOST:
            guarded = None
        self._links += (source, target, hazard, guarded)
        causes = target._causes
        causes[source._index] = guarded is not None or causes.get(source._index, False)
