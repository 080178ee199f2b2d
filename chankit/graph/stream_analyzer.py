"""`StreamAnalyzer`: a stream for each step, and the waits between steps.

It only predicts. Each array carries the events of its last write and of the reads since, and
streams wait for those, so a mistake here could cost overlap but never cause a race.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from chankit._core.errors import checked_count
from chankit.gpu import Device
from chankit.graph.ancestry import Ancestry
from chankit.graph.dependencies import Dependencies, Step, StepKind
from chankit.graph.graph import Graph, Operation, Variable

UPLOADS, DOWNLOADS = "upload", "download"
COMPUTE_STREAMS = 4

Node = TypeVar("Node", bound=Operation | Step)


class Sync(enum.Enum):
    """How an edge is kept: with no event, or by a stream or a thread that waits for one."""

    DIRECT = "direct"
    STREAM_WAIT = "stream wait"
    HOST_WAIT = "host wait"


class Successors(NamedTuple, Generic[Node]):
    """An operation's successors, each in exactly one list."""

    direct: list[Node]
    stream_wait: list[Node]
    host_wait: list[Node]


class StreamAnalyzer:
    """A pure function of a graph, its fetches, and whether there is a device. It opens no stream.

    Its methods take the graph's operations and its own `steps`, which include the copies.

    Args:
        streams: the most compute streams to spread independent branches over.
    """

    def __init__(
        self,
        graph: Graph,
        device: Device | str | None = None,
        fetch: Sequence[Variable] = (),
        *,
        streams: int = COMPUTE_STREAMS,
    ) -> None:
        limit = checked_count(streams, "streams")
        self._program = Dependencies(graph, device is not None, graph._checked_fetch(fetch))
        self.steps: Sequence[Step] = self._program.steps
        self._ancestry = Ancestry(self.steps)
        self._by_operation = {step.operation: step for step in self.steps if step.operation}
        self._streams = _assign_streams(self.steps, self._ancestry, limit)

    @property
    def streams(self) -> list[str]:
        """The names of the streams in use."""
        return [name for name in dict.fromkeys(self._streams) if name is not None]

    def step_for(self, operation: Operation | Step) -> Step:
        """The step that runs an operation."""
        if isinstance(operation, Operation) and operation in self._by_operation:
            return self._by_operation[operation]
        if (
            isinstance(operation, Step)
            and operation in self.steps[(at := operation._index) : at + 1]
        ):
            return operation
        raise ValueError(f"{operation!r} is not an operation of this plan")

    def stream_for(self, operation: Operation | Step) -> str | None:
        """`"upload"`, `"download"`, `"compute N"`, or `None` for the host."""
        return self._streams[self.step_for(operation)._index]

    def sync_for(self, operation: Operation | Step, successor: Operation | Step) -> Sync:
        """What `successor` must do to follow `operation`."""
        return self._sync(self.step_for(operation), self.step_for(successor))

    def schedule(self, operation: Operation | Step, successors: Iterable[Node]) -> Successors[Node]:
        """Class each of `successors` by what it must do to follow `operation`."""
        classes: dict[Sync, list[Node]] = {sync: [] for sync in Sync}
        for successor in successors:
            classes[self.sync_for(operation, successor)].append(successor)
        return Successors(*classes.values())

    def _sync(self, source: Step, target: Step) -> Sync:
        first, second = self._streams[source._index], self._streams[target._index]
        if first is None or first == second or not target._causes.get(source._index, True):
            return Sync.DIRECT
        return Sync.HOST_WAIT if second is None else Sync.STREAM_WAIT


def _assign_streams(steps: Sequence[Step], ancestry: Ancestry, limit: int) -> list[str | None]:
    """Each kernel hands its stream on to one later kernel, so the other branches get others."""
    fixed = {StepKind.HOST: None, StepKind.UPLOAD: UPLOADS, StepKind.DOWNLOAD: DOWNLOADS}
    streams: list[str | None] = []
    heirless: dict[int, str] = {}
    last_on: dict[str, int] = {}
    in_turn = (f"compute {number % limit}" for number in itertools.count())
    for index, step in enumerate(steps):
        if step.kind is not StepKind.KERNEL:
            streams.append(fixed[step.kind])
            continue
        forebears = itertools.chain(
            ancestry.predecessors[index],
            (last for last in last_on.values() if ancestry.follows(index, last)),
        )
        forebear = next((each for each in forebears if each in heirless), None)
        stream = next(in_turn) if forebear is None else heirless.pop(forebear)
        heirless[index], last_on[stream] = stream, index
        streams.append(stream)
    return streams
