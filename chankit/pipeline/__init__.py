"""Pipelines: stages of tasks, joined by bounded channels.

The folders import only those before them: `data`, `engine`, `executors`, `stages`, `runs`.

A `Pipeline` holds a tree of `Stage` descriptions. A `Run` has each of them add a `Station` to a
`Wiring`. A station's `Worker`s take from the `Link` before it and give to its own.
"""

from chankit._core.nested import nested
from chankit.pipeline.batcher import Batcher
from chankit.pipeline.data.stacking import stack
from chankit.pipeline.engine.failures import Failure
from chankit.pipeline.pipeline import Pipeline
from chankit.pipeline.runs.run import Run
from chankit.pipeline.runs.statistics import RunStats, StageStats

__all__ = ["Batcher", "Failure", "Pipeline", "Run", "RunStats", "StageStats", "nested", "stack"]
