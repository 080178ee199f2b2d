"""Spin finds no fault in the models of the protocol, and finds each one that is put there."""

import pytest

from tests.spin import assert_fails, assert_holds, needs_spin

pytestmark = needs_spin


@pytest.mark.parametrize(
    ("model", "define"),
    [
        ("meeting", "CALLS=1"),
        pytest.param("meeting", "CALLS=2", marks=pytest.mark.heavy),
        ("parking", "INTACT"),
        ("protocol", "CAPACITY=0"),
        ("protocol", "CAPACITY=1"),
        pytest.param("protocol", "CAPACITY=2", marks=pytest.mark.heavy),
    ],
)
def test_the_protocol_holds(tmp_path, model, define):
    assert_holds(tmp_path, f"native/{model}.pml", define)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ("protocol", "NO_RECHECK"),
        ("protocol", "NO_CLAIM"),
        ("protocol", "EARLY_COUNT"),
        ("parking", "NO_RECHECK"),
        ("parking", "NO_SHUTTING"),
        ("meeting", "NO_CLAIM"),
        ("meeting", "EARLY_SERVED"),
        ("meeting", "NO_BAR"),
        ("meeting", "LATE_BAR"),
        ("meeting", "EARLY_UNBAR"),
        ("meeting", "NO_RECHECK"),
    ],
)
def test_a_broken_protocol_fails(tmp_path, model, fault):
    assert_fails(tmp_path, f"native/{model}.pml", fault)
