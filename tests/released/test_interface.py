"""A program that was written against a release keeps working."""

import json

import pytest

from tests.released.interface import RECORD, breaks, describe


def test_every_released_name_and_parameter_is_still_there():
    current = describe()
    broken = {
        path: (released, current.get(path))
        for path, released in json.loads(RECORD.read_text()).items()
        if path not in current or breaks(released, current[path])
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        ("function item limit=1 *timeout=None", False),
        ("function item limit=1 more=2 *timeout=None *other=3", False),
        ("async item limit=1 *timeout=None", True),
        ("function thing limit=1 *timeout=None", True),
        ("function /item limit=1 *timeout=None", True),
        ("function item limit=2 *timeout=None", True),
        ("function item more=2 limit=1 *timeout=None", True),
        ("function item limit=1", True),
        ("function item limit=1 *timeout=None *required", True),
    ],
)
def test_what_counts_as_a_break(current, broken):
    assert breaks(["function", "item", "limit=1", "*timeout=None"], current.split()) is broken
