"""A moment of each of the soak's floods. Each checks its own accounts."""

import random

import pytest

from chankit.processes.support import has_rings
from tests.soak import floods


@pytest.mark.parametrize("kind", floods.KINDS)
def test_a_flood_that_is_cut_short_loses_nothing(kind, monkeypatch):
    if kind is floods.processes and not has_rings():
        pytest.skip("ProcessChannel needs Linux")
    monkeypatch.setattr(floods, "MOST_SECONDS", 0.02)
    assert kind(random.Random(0)) > 0


@pytest.mark.parametrize("items", [[0, 4], [0, 0], [3, 1]], ids=["lost", "repeated", "late"])
def test_the_ledger_notices(items):
    (ledger := floods.Ledger()).add(items)
    with pytest.raises(AssertionError):
        ledger.check()
