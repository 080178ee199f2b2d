"""When each value is let go, and which a kernel may write over.

Letting go drops a reference. The array's events then keep its memory from being used again until
every stream that touched it is done, so a step may do so as soon as it has been launched.
"""

from __future__ import annotations

from chankit.gpu import Kernel
from chankit.graph.dependencies import Step, StepKind, Value
from chankit.graph.graph import Role
from chankit.graph.stream_analyzer import StreamAnalyzer


class Lifetimes:
    """A value lasts until its last use, or if nothing uses it, until it has been written.

    Attributes:
        releases: for each step, the slots of the values of which it may be the last user, and
            whether other steps may be too.
        holders: for each value, how many steps release it. It goes with the last to get there.
        spares: for each step that has any, the inputs whose memory its result may take.
    """

    def __init__(self, analyzer: StreamAnalyzer, inplace: bool) -> None:
        program = analyzer._program
        self.releases: list[dict[int, bool]] = [{} for _ in program.steps]
        self.holders = [0] * len(program.values)
        self.spares: dict[Step, list[Value]] = {}
        fetched = set(program.fetches)
        for value in program.values:
            if value in fetched:
                continue
            users = value.users or ([] if value.maker is None else [value.maker._index])
            last_users = analyzer._ancestry.latest(users)
            self.holders[value.slot] = len(last_users)
            for index in last_users:
                self.releases[index][value.slot] = len(last_users) > 1
            if inplace and len(last_users) == 1:
                step = program.steps[last_users[0]]
                if _may_reuse(step, value, analyzer):
                    self.spares.setdefault(step, []).append(value)


def is_the_runs_own(value: Value) -> bool:
    """Whether letting go of `value` frees it: nobody else holds it, and no kernel takes it on."""
    if value.maker is None or value.path or value.overwritten:
        return False
    return value.variable._role is not Role.PERSISTENT


def _may_reuse(step: Step, value: Value, analyzer: StreamAnalyzer) -> bool:
    """Whether `step`, which follows every other user of `value`, may write over it."""
    if step.kind is not StepKind.KERNEL or step is value.maker or not is_the_runs_own(value):
        return False
    operation = step.operation
    assert operation is not None and isinstance(operation.function, Kernel)
    if not operation.function.inplace or operation._overwrites or operation._specs is not None:
        return False
    # A reader on another stream would cost a wait, and tie two streams together.
    stream = analyzer._streams[step._index]
    return all(analyzer._streams[user] == stream for user in value.users)
