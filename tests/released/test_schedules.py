"""The schedules and seeds that users stored with a release replay as they did."""

import json

import pytest

from chankit.testing import Schedule
from tests.released.programs import PROGRAMS
from tests.released.schedules import RECORD, play


@pytest.mark.parametrize("program", PROGRAMS)
def test_stored_schedules_and_seeds_give_the_same_runs(program):
    runs = [run for run in json.loads(RECORD.read_text()) if run["program"] == program]
    assert len({str(run["result"]) for run in runs}) > 1  # or the schedule would not matter
    for run in runs:
        expected = run["result"], run["printed"]
        assert play(Schedule(run["printed"]), program) == expected
        assert play(Schedule(seed=run["seed"]), program) == expected
