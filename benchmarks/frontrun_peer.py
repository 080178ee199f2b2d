"""frontrun's verdict, as JSON, on each program of the gallery that has no channel.

`benchmarks.gallery` runs this under frontrun's launcher. The search has its default settings, but
does not replay what it finds.
"""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import frontrun

from tests.testing.gallery_ordinary import ORDINARY

Script = Callable[[bool], Iterator[Any]]


def holds(script: Script, fixed: bool) -> bool | None:
    """Whether no interleaving fails, or `None` if the search could not finish."""

    def setup() -> tuple[Iterator[Any], Any]:
        steps = script(fixed)
        return steps, next(steps)

    def invariant(state: tuple[Iterator[Any], Any]) -> bool:
        return next(state[0], True)

    workers = [lambda state, index=index: state[1][index]() for index in range(len(setup()[1]))]
    try:
        return frontrun.explore(setup, workers, invariant, reproduce_on_failure=0).property_holds
    except AssertionError:
        return False


def verdict(script: Script) -> str:
    if holds(script, fixed=True) is not True:
        return "cannot finish the fixed twin"
    start = time.perf_counter()
    found = holds(script, fixed=False) is not True
    return f"{'found' if found else 'not found'}, {time.perf_counter() - start:.2f} s"


if __name__ == "__main__":
    scripts = [program.script for program in ORDINARY if hasattr(program, "script")]
    print(json.dumps({script.__name__: verdict(script) for script in scripts}))
