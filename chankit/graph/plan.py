"""`Plan`: all that can be decided about a graph before its feeds are known."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from chankit.graph import dot
from chankit.graph.dependencies import Edge, Step, StepKind
from chankit.graph.graph import Operation, Role, Variable
from chankit.graph.lifetimes import Lifetimes, is_the_runs_own
from chankit.graph.stream_analyzer import StreamAnalyzer, Sync


class Plan:
    """The steps of a graph, their order, their streams and their memory. It never changes.

    Attributes:
        analyzer: the `StreamAnalyzer`, which tells each step's stream and each edge's wait.
        steps: the operations and the copies between them, in program order.
    """

    def __init__(self, analyzer: StreamAnalyzer, inplace: bool) -> None:
        program, ancestry = analyzer._program, analyzer._ancestry
        self.analyzer = analyzer
        self.steps = analyzer.steps
        self._lifetimes = Lifetimes(analyzer, inplace)
        self._inputs = [value for value in program.values if value.maker is None]
        self._fetches = program.fetches
        persistent = [each for each in program.values if each.variable._role is Role.PERSISTENT]
        self._persists = bool(persistent)
        self._stored = {value.variable for value in persistent if value.version}
        self._mutable_on_host = [
            value.variable
            for value in self._inputs
            if value.variable in self._stored and not (value.on_device or value.path)
        ]
        self._roots = [step for step in self.steps if not step._causes]
        self._awaited = list(map(len, ancestry.predecessors))
        # By index, each with whether it may stay on the worker that ran its predecessor.
        self._successors: list[dict[int, bool]] = [{} for _ in self.steps]
        for step, predecessors in zip(self.steps, ancestry.predecessors, strict=True):
            for index in predecessors:
                earlier = self.steps[index]
                alike = (earlier.kind is StepKind.HOST) == (step.kind is StepKind.HOST)
                stays = alike and analyzer._sync(earlier, step) is Sync.DIRECT
                self._successors[index][step._index] = stays
        for index, successors in enumerate(self._successors):
            if len(successors) > 1:
                self._successors[index] = _downloads_first(successors, self.steps)
        on_host = [step._index for step in self.steps if step.kind is StepKind.HOST]
        self._host_width = len({ancestry.chains[index] for index in on_host})
        self._launches = len(on_host) < len(self.steps)

    @property
    def edges(self) -> list[Edge]:
        """The dependencies that no others imply. A step starts once these have let it."""
        edges, predecessors = self._edges, self.analyzer._ancestry.predecessors
        return [edges[each, at] for at, sources in enumerate(predecessors) for each in sources]

    @property
    def waits(self) -> list[Edge]:
        """The dependencies at which a stream or the host waits for an event, implied or not."""
        edges = (self._edges[each, step._index] for step in self.steps for each in step._causes)
        return [edge for edge in edges if self.sync_for(edge) is not Sync.DIRECT]

    def sync_for(self, edge: Edge) -> Sync:
        """How `edge` is kept."""
        return self.analyzer.sync_for(edge.source, edge.target)

    def successors(self, operation: Operation | Step) -> list[Step]:
        """The targets of its `edges`."""
        successors = self._successors[self.analyzer.step_for(operation)._index]
        return [self.steps[index] for index in successors]

    def frees(self, operation: Operation | Step) -> list[Variable]:
        """The temporaries that go after it, or after the last of several such steps."""
        releases = self._lifetimes.releases[self.analyzer.step_for(operation)._index]
        values = [self.analyzer._program.values[slot] for slot in releases]
        return [value.variable for value in values if is_the_runs_own(value)]

    def reuses(self, operation: Operation | Step) -> list[Variable]:
        """The inputs of which its result overwrites one, if shape and dtype agree."""
        spares = self._lifetimes.spares.get(self.analyzer.step_for(operation), [])
        return [value.variable for value in spares]

    def to_dot(self) -> dot.Dot:
        """The plan in Graphviz's language: a string, which a notebook shows as a picture."""
        return dot.draw(self, self._inputs, self._fetches)

    def __repr__(self) -> str:
        return f"<Plan of {len(self.steps)} steps on {len(self.analyzer.streams)} streams>"

    @functools.cached_property
    def _edges(self) -> dict[tuple[int, int], Edge]:
        return self.analyzer._program.edges()


def _downloads_first(successors: dict[int, bool], steps: Sequence[Step]) -> dict[int, bool]:
    # One thread launches. If it went on with a long chain of kernels first, the host would wait
    # for that long, and the array would be held.
    downloads = [index for index in successors if steps[index].kind is StepKind.DOWNLOAD]
    return dict.fromkeys([*downloads, *successors], False) if downloads else successors
