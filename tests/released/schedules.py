"""Replay stored schedules. Run as a module, it records some for each program that has none."""

import json
import re
from pathlib import Path

from chankit.testing import Schedule
from tests.released.programs import PROGRAMS

RECORD = Path(__file__).with_name("schedules.json")
_SEEDS = range(12)


def play(schedule, program):
    """The program's result, and the printed schedule that the run says will replay it."""
    result = schedule.run(PROGRAMS[program])
    return result, re.search(r"To replay it: Schedule\('(.*)'\)", schedule.story)[1]


if __name__ == "__main__":
    runs = json.loads(RECORD.read_text())
    for program in sorted(PROGRAMS.keys() - {run["program"] for run in runs}):
        for seed in _SEEDS:
            result, printed = play(Schedule(seed=seed), program)
            runs.append({"program": program, "seed": seed, "printed": printed, "result": result})
    RECORD.write_text("[\n" + ",\n".join(map(json.dumps, runs)) + "\n]\n")
