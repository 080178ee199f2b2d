"""Resume stored states. Run as a module, it records one for each case that has none."""

import itertools
import json
from pathlib import Path

from chankit import Pipeline

RECORD = Path(__file__).with_name("states.json")

# The length, the options of `indexed`, the epoch, and how many samples come before the state.
_CASES = {
    "in order": (10, {}, 0, 4),
    "short": (12, {"shuffle": True}, 0, 0),
    "two ranks": (21, {"shuffle": True, "seed": 7, "shard": [1, 2]}, 3, 4),
    "uneven": (20, {"shuffle": True, "shard": [1, 3], "even": False}, 1, 2),
    "longest that is sorted": (4096, {"shuffle": True, "seed": 1}, 2, 5),
    "shortest that is not": (4097, {"shuffle": True, "seed": 1}, 2, 5),
    "vast": (10**10, {"shuffle": True, "seed": 2**70, "shard": [5, 8]}, 99, 1030),
    "replaced": (30, {"shuffle": True, "on_error": "replace"}, 1, 3),
}


class _Numbers:
    def __init__(self, length, fails):
        self.length, self.fails = length, fails

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.fails and index % 3 == 0:
            raise OSError(index)
        return index


def _pipeline(length, options):
    return Pipeline.indexed(_Numbers(length, "on_error" in options), **options)


def following(state, options):
    with _pipeline(state["length"], options).run(resume=state, errors=id) as run:
        return list(itertools.islice(run, 12))


if __name__ == "__main__":
    cases = json.loads(RECORD.read_text())
    for name in sorted(_CASES.keys() - {case["name"] for case in cases}):
        length, options, epoch, before = _CASES[name]
        with _pipeline(length, options).run(epoch=epoch, errors=id) as run:
            list(itertools.islice(run, before))
            state, items = run.state(), list(itertools.islice(run, 12))
        cases.append({"name": name, "options": options, "state": state, "following": items})
    RECORD.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
