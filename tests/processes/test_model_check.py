"""Spin finds no fault in the model of the ring, and finds each one that is put there."""

import pytest

from tests.spin import assert_fails, assert_holds, needs_spin

pytestmark = needs_spin

MODEL = "processes/protocol.pml"


def heavy(defines):
    return pytest.param(defines, marks=[pytest.mark.heavy, pytest.mark.timeout(900)])


@pytest.mark.parametrize(
    "defines",
    [
        "CLOSES TIMES_OUT PUTS_BACK RETRACTS EXITS",
        "RECEIVERS=2",
        heavy("CAPACITY=2 DEATHS=2 CLOSES TIMES_OUT PUTS_BACK RETRACTS EXITS"),
        heavy("DROPS CLOSES TIMES_OUT PUTS_BACK EXITS"),
        heavy("SENDERS=2 CLOSES"),
        heavy("SENDERS=2 CAPACITY=2 DROPS"),
        heavy("RECEIVERS=2 DEATHS=2"),
        heavy("RECEIVERS=2 CAPACITY=2 PUTS_BACK"),
    ],
)
def test_the_protocol_holds(tmp_path, defines):
    assert_holds(tmp_path, MODEL, defines, "-DNOREDUCE")


# Those with `DEATHS=0` show that a lost wake is found where no tick makes up for it.
@pytest.mark.parametrize(
    "defines",
    [
        "NOT_ROBUST",
        "EARLY_TAIL",
        "LATE_CLOSED CLOSES",
        "NO_RECHECK DEATHS=0",
        "NO_ATTENDING",
        heavy("EARLY_HEAD"),
        heavy("EARLY_LINK RECEIVERS=2 PUTS_BACK"),
        heavy("LATE_CLAIM TIMES_OUT"),
        heavy("NO_LOCK RETRACTS"),
        heavy("EARLY_AWAITED DEATHS=0"),
        heavy("ONE_LOOK EXITS"),
    ],
)
def test_a_broken_protocol_fails(tmp_path, defines):
    assert_fails(tmp_path, MODEL, defines, "-DNOREDUCE")
