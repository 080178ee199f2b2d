"""Where in its epoch a run starts, and how far its consumer has come."""

from __future__ import annotations

from typing import Any

from chankit._core.errors import checked_count
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.observed import ObservedState
from chankit.pipeline.stages.indexed import Indexed
from chankit.pipeline.stages.stage import Stage, count_through


class Bookmark:
    """Only the consumer's receives move it, so what the stages have read ahead does not count."""

    def __init__(self, last: Stage, epoch: int | None, resume: object) -> None:
        stage = last
        while stage.keeps_place and stage.inputs:
            stage = stage.inputs[0]
        self._last, self._first = last, stage  # the source, or else the stage that is in the way
        self._identity = stage.sampler.identity() if isinstance(stage, Indexed) else None
        self._output: ObservedState | None = None
        self.epoch, self.start = 0 if epoch is None else checked_count(epoch, "epoch", 0), 0
        if resume is not None:
            self.epoch, self.start = self._source("resume").sampler.resumed(resume)
            if epoch not in (None, self.epoch):
                raise ValueError(
                    f"epoch is {epoch}, but the state to resume is in epoch {self.epoch}"
                )

    def expose(self, output: Link) -> None:
        """Make the run's last link give bare items."""
        if self._identity is None:
            output.expose()
        else:
            self._output = output.expose_and_follow()

    def state(self) -> dict[str, Any]:
        sampler, position = self._source("give a state").sampler, self.start
        assert self._identity is not None
        if self._output is not None and (latest := self._output.latest) is not None:
            assert latest.last is not None
            position = sampler.after(latest.last, self._identity["length"])
        return {**self._identity, "epoch": self.epoch, "position": position}

    def total(self) -> int | None:
        """The weight that the run must account for, if that is known."""
        if isinstance(self._first, Indexed):
            return len(self._first.sampler.positions(self.start))
        total = count_through(self._last, lambda stage, given: stage.total(given))
        return total if isinstance(total, int) else None

    def _source(self, purpose: str) -> Indexed:
        if isinstance(stage := self._first, Indexed):
            return stage
        why = (
            "only ordered map and filter, batch, a blocking buffer and transfers keep the place"
            if stage.inputs
            else "only Pipeline.indexed can start in the middle"
        )
        raise TypeError(f"this pipeline cannot {purpose}, because of stage {stage.name!r}: {why}")
