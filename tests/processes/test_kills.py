"""A few of the soak's SIGKILLs. Each round checks its own accounts."""

import random

import pytest

from tests.processes import kills
from tests.processes.peers import needs_rings

pytestmark = needs_rings


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", range(24))
def test_killed_senders_and_receivers_lose_only_what_they_had_taken(seed):
    assert kills.kills_in(kills.kill_parties(random.Random(seed))) >= 1


@pytest.mark.parametrize("seed", [0, 1])
def test_a_killed_worker_fails_only_its_own_call(seed):
    kills.kill_workers(random.Random(seed), kills=3)
