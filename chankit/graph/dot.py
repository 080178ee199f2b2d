"""Drawing a plan with Graphviz."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from chankit.graph.dependencies import Edge, Hazard, Step, StepKind, Value
from chankit.graph.graph import Variable
from chankit.graph.stream_analyzer import DOWNLOADS, UPLOADS, StreamAnalyzer, Sync

LONGEST_LINE = 60

_FILLS = {None: "#eeeeee", UPLOADS: "#d5f0d5", DOWNLOADS: "#fff2c2"}
_COMPUTE_FILLS = ("#cfe3fa", "#e4d6f5", "#c9f0ef", "#fadcc8", "#f7d4e6", "#dfe8c0")
_INKS = {Sync.DIRECT: "#444444", Sync.STREAM_WAIT: "#1558b0", Sync.HOST_WAIT: "#c5221f"}


class Dot(str):
    """Source in the DOT language. Making a picture of it needs Graphviz's `dot` program."""

    __slots__ = ()

    def render(self, path: str | os.PathLike[str]) -> None:
        """Write a picture, in the format that the suffix names: `.svg`, `.png`, `.pdf`."""
        file = Path(path)
        file.write_bytes(self._picture(file.suffix.removeprefix(".")))

    def _repr_svg_(self) -> str:
        return self._picture("svg").decode()

    def _picture(self, kind: str) -> bytes:
        import graphviz

        return bytes(graphviz.pipe("dot", kind, self.encode()))


class Drawable(Protocol):
    """What a picture shows of a plan."""

    analyzer: StreamAnalyzer

    @property
    def edges(self) -> list[Edge]: ...
    @property
    def waits(self) -> list[Edge]: ...
    def frees(self, operation: Step) -> list[Variable]: ...
    def reuses(self, operation: Step) -> list[Variable]: ...


def draw(plan: Drawable, inputs: Sequence[Value], fetches: Sequence[Value]) -> Dot:
    import graphviz

    font = {"fontname": "Helvetica", "fontsize": "10"}
    picture = graphviz.Digraph("plan", node_attr=font, edge_attr=font | {"fontsize": "9"})
    compute = [name for name in plan.analyzer.streams if name not in _FILLS]
    fills = _FILLS | dict(zip(compute, itertools.cycle(_COMPUTE_FILLS)))
    for step in plan.analyzer.steps:
        stream = plan.analyzer.stream_for(step)
        picture.node(
            _id(step),
            _label(_describe(plan, step, stream)),
            shape="box",
            style="filled,rounded" if step.operation else "filled",
            fillcolor=fills[stream],
        )
    for edge in dict.fromkeys(plan.edges + plan.waits):
        sync = plan.analyzer.sync_for(edge.source, edge.target)
        picture.edge(
            _id(edge.source),
            _id(edge.target),
            _label(_explain(edge, sync)),
            color=_INKS[sync],
            fontcolor=_INKS[sync],
            style="solid" if Hazard.READ_AFTER_WRITE in edge.hazards else "dashed",
        )

    def terminal(name: str, variable: Variable, role: str) -> str:
        picture.node(name, _label([f"{role} {variable.name}"]), shape="plaintext")
        return name

    sources: dict[Variable, str] = {}
    for value in inputs:
        if (variable := value.variable) not in sources:
            sources[variable] = terminal(f"in{value.slot}", variable, variable._role.value)
        for user in value.users:
            picture.edge(sources[variable], _id(plan.analyzer.steps[user]), color="#999999")
    for position, value in enumerate(fetches):
        source = sources[value.variable] if value.maker is None else _id(value.maker)
        target = terminal(f"out{position}", value.variable, "fetch")
        if value.maker is not None and value.maker.kind is StepKind.DOWNLOAD:
            ink = _INKS[Sync.HOST_WAIT]
            picture.edge(source, target, _label([Sync.HOST_WAIT.value]), color=ink, fontcolor=ink)
        else:
            picture.edge(source, target, color="#999999")
    return Dot(picture.source)


def _describe(plan: Drawable, step: Step, stream: str | None) -> Iterable[str]:
    if step.operation is None:
        yield f"{step.kind.value} {step.name}"
    else:
        outputs = _names(step.operation.outputs)  # A new result is named after its operation.
        yield f"{outputs} = {step.name}" if step.operation._overwrites else outputs
        yield f"on {stream or 'the host'}"
    reused = plan.reuses(step)
    if reused:
        yield f"may reuse {_names(reused)}"
    if freed := [variable for variable in plan.frees(step) if variable not in reused]:
        yield f"frees {_names(freed)}"


def _explain(edge: Edge, sync: Sync) -> Iterable[str]:
    if sync is not Sync.DIRECT:
        yield f" {sync.value}: {_names(edge.guarded)}"
    if Hazard.READ_AFTER_WRITE not in edge.hazards:
        for hazard in edge.hazards:
            yield f" {hazard.name}".lower().replace("_", " ")


def _id(step: Step) -> str:
    return f"step{step._index}"


def _names(variables: Iterable[Variable]) -> str:
    return ", ".join(variable.name for variable in variables)


def _label(lines: Iterable[str]) -> str:
    """Lines as plain text. Graphviz would read backslashes, entities and `<...>` as markup."""
    import graphviz

    def plain(line: str) -> str:
        line = line if len(line) <= LONGEST_LINE else f"{line[: LONGEST_LINE - 3]}..."
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        return str(graphviz.escape(line)).replace("&", "&amp;")

    label: str = graphviz.nohtml("\\n".join(map(plain, lines)))
    return label
